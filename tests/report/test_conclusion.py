import json
import pickle

import pytest

import acccheck
from acccheck.api import block_settings
from acccheck.base.skips import PARTLY_RANDOM, STAGES_OFF, Reason, SkipReason
from acccheck.report import merge
from acccheck.report.conclusion import Conclusion
from acccheck.report.records import REPORT_FILE, GraphRecord
from acccheck.report.results import Report
from acccheck.report.summary import summary
from acccheck.session import activation
from tests.acting import launch
from tests.report.reports import UNDECIDED, failure, finished, kernel, saved, skipped

PASSED = kernel("mul", passed=1)
MEMORY, BUDGET = Reason.MEMORY.text(), Reason.BUDGET.text()
CPP_WRAPPER = GraphRecord(
    name="g", notes=[f"skipped: NONE OF ITS KERNELS IS CHECKED: {Reason.WRAPPER.text()}"]
)


def wrapper(gap, name="forward-1"):
    return GraphRecord(name=name, compared=not gap, gap=gap, part_of="f#0/0")


# Each has the conclusion, its status, and what the summary must say.
RUNS = {
    "all passed": (finished(PASSED), "verified", 0, "Every checked launch agrees"),
    "sampled": (finished(skipped(BUDGET, passed=1)), "verified", 0, ""),
    "library calls": (
        finished(PASSED, skipped(Reason.LIBRARY.text(), backend="extern")),
        *("verified", 0, ""),
    ),
    "a kernel skipped": (finished(PASSED, skipped(MEMORY)), "partial", 0, "Raise ACCCHECK_MAX_MEM"),
    "stages off": (finished(PASSED, graphs=[wrapper(STAGES_OFF.text)]), "partial", 0, "STAGES=0"),
    "dropout": (
        finished(PASSED, graphs=[wrapper(PARTLY_RANDOM.text)]),
        "partial",
        0,
        "without that random draw",
    ),
    "backward": (
        finished(PASSED, graphs=[wrapper(""), wrapper(Reason.GRADIENTS.text(), "backward-1")]),
        *("partial", 0, "the backward of f#0/0 was never compared"),
    ),
    "uncounted": (finished(PASSED, graphs=[CPP_WRAPPER]), "partial", 0, "without cpp_wrapper"),
    "killed": (finished(PASSED, finished=False), "partial", 0, "did not finish"),
    "nothing compiled": (finished(graphs=[]), "unchecked", 0, "ran no graph"),
    "excluded": (
        finished(skipped(Reason.FILTERED.text()), graphs=[wrapper(STAGES_OFF.text)]),
        *("unchecked", 0, "excluded by ACCCHECK_KERNELS"),
    ),
    "only skips": (finished(skipped(MEMORY)), "unchecked", 2, "NOTHING WAS CHECKED"),
    "only uncounted": (finished(graphs=[CPP_WRAPPER]), "unchecked", 2, ""),
    "killed in its first call": (finished(kernel(), finished=False), "unchecked", 2, ""),
    "undecided": (finished(skipped(UNDECIDED, passed=9)), "undecided", 2, "by up to 0.25"),
    "undecided graph": (
        finished(PASSED, graphs=[GraphRecord(name="f", skipped=1, skip_reasons={UNDECIDED: 1})]),
        *("undecided", 2, "UNDECIDED graph f"),
    ),
    "failed": (finished(skipped(UNDECIDED), failures=[failure()]), "failed", 1, "MISMATCH FOUND"),
}


@pytest.mark.parametrize(("report", "name", "status", "said"), RUNS.values(), ids=RUNS)
def test_a_run_has_one_conclusion_everywhere(tmp_path, report, name, status, said):
    path = saved(report, tmp_path)
    assert report.conclusion == json.loads(path.read_text())["conclusion"] == name
    conclusion = Conclusion.of(Report.load(path))
    assert conclusion == Conclusion.of(report)
    assert conclusion.status() == status
    assert conclusion.status(strict=True) == {"verified": 0, "failed": 1}.get(name, 2)
    lines = summary(report)
    assert lines[-1].endswith(f"Conclusion: {name}.")
    assert said in "\n".join(lines)
    assert ("slice of the graph." in lines[-1]) == (name == "verified")


def test_a_graph_that_any_process_compared_is_compared():
    gap, whole = (finished(PASSED, graphs=[wrapper(gap)]) for gap in (PARTLY_RANDOM.text, ""))
    assert merge.combine([gap, gap]).conclusion == "partial"
    assert merge.combine([gap, whole, gap]).conclusion == "verified"
    assert merge.combine([whole, Report(finished=False)]).conclusion == "partial"


def block(**settings):
    return activation.block(block_settings(**settings))


def test_undecided_launches_are_loud_bounded_saved_at_once_and_never_other_reasons(capsys):
    with block() as session:
        record = session.kernel(kernel())
        for number in range(30):
            record.count_skip(SkipReason(Reason.INTERNAL, str(number)))
        session.skip(record, SkipReason(Reason.UNDECIDED, "by 0.5"))
        stored = json.loads((session.report.folder / REPORT_FILE).read_text())
        assert (stored["conclusion"], stored["finished"]) == ("undecided", False)
        for number in range(999):
            session.skip(record, SkipReason(Reason.UNDECIDED, f"by {number}"))
    log = capsys.readouterr().err
    assert (record.undecided, record.skip_reasons["other reasons"]) == (1000, 10)
    assert (log.count("CHECK ACCURACY UNDECIDED! Kernel: add"), len(record.differences)) == (3, 4)
    assert "UNDECIDED kernel add, 1000 of 1030 launches: rounding cannot" in log
    assert not session.report.ok
    with pytest.raises(acccheck.AccuracyError, match=r"by 0\.5"):
        session.report.raise_on_failure()


def test_every_undecided_launch_raises_when_asked():
    with block(on_fail="raise"):
        for _ in range(2):
            with pytest.raises(acccheck.AccuracyError, match=r"UNDECIDED.*by up to 0\.25"):
                launch("undecided")
        launch("passed")


def test_strict_raises_for_a_run_that_is_not_verified():
    with acccheck.checking(strict=True) as report:
        launch("passed")
        report.raise_on_failure()
    assert (report.conclusion, report.finished) == ("verified", True)
    with pytest.raises(acccheck.AccuracyError) as raised:  # noqa: SIM117
        with acccheck.checking(strict=True, on_fail="raise"):
            launch("passed")
            launch("skipped", "mul")
    assert "kernel mul was never checked" in str(pickle.loads(pickle.dumps(raised.value)))
    finished(PASSED, skipped(MEMORY)).raise_on_failure()


def test_a_block_that_an_error_ended_did_not_finish():
    with pytest.raises(KeyError), block() as session:
        launch("passed")
        raise KeyError
    assert (session.report.conclusion, session.report.finished) == ("partial", False)


def test_a_name_gets_a_noun_and_a_phrase_does_not():
    own = skipped(MEMORY, "my_kernel", backend="handwritten", graph="")
    program = GraphRecord(name="the program", compared=False, gap="it crashed")
    graphs = [program, wrapper(BUDGET), GraphRecord(name="forward", compared=False, gap=MEMORY)]
    report = finished(own, skipped(BUDGET, "the_sum"), graphs=graphs)
    subjects = [text.partition(" was never ")[0] for text in report.missing]
    assert subjects[:2] == ["kernel my_kernel", "kernel the_sum"]
    assert subjects[2:] == ["the program", "graph f#0/0", "graph forward"]


def test_a_gap_gives_its_own_share_and_not_that_of_a_namesake():
    half, whole = wrapper(BUDGET), wrapper("", "forward-2")
    half.share, whole.share = 0.5, 1.0
    (missing,) = finished(PASSED, graphs=[half, whole]).missing
    assert missing.startswith("graph f#0/0 (50% compared) was never compared")
