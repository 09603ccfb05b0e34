import pytest

from acccheck.base.skips import Reason
from acccheck.report.conclusion import Coverage
from acccheck.report.records import GraphRecord
from acccheck.report.results import Report
from acccheck.report.summary import NOTHING_CHECKED, summary
from tests.report.reports import failure, finished, first_nan, kernel, output

LIBRARY = kernel("mm", backend="extern", skipped=9, skip_reasons={Reason.LIBRARY.text(): 9})


def test_library_calls_are_counted_apart():
    lines = summary(Report([kernel(passed=3), LIBRARY]))
    assert lines[0] == "Summary: 3 launches of 1 kernel: 3 passed, 0 failed, 0 skipped"
    assert lines[1] == "  library calls: 0 passed, 0 failed, 9 skipped"
    assert "Every checked launch agrees" in lines[-1]


@pytest.mark.parametrize(
    "report", [Report(), Report([LIBRARY]), Report(graphs=[GraphRecord(name="g", passed=1)])]
)
def test_a_run_that_checked_no_kernel_says_so(report):
    assert NOTHING_CHECKED in summary(report)[-1]


def test_repeats_of_a_failure_share_a_line():
    failures = [failure(source="model.py:4", invocation=n) for n in (1, 2)]
    lines = summary(Report([kernel(passed=1, failed=5)], failures=failures))
    assert [line for line in lines if "FAILED" in line] == [
        "  FAILED kernel add at model.py:4, in the forward pass, 5 of 6 launches"
    ]


def test_a_failed_launch_with_no_entry_is_still_a_mismatch():
    assert "MISMATCH FOUND" in summary(Report([kernel(passed=1, failed=1)]))[-1]


def test_details_are_capped_and_stay_on_their_lines():
    lines = summary(Report(failures=[failure(f"k{n}\n[ACC-DEBUG]") for n in range(25)]))
    assert "  ... and 15 more" in lines
    assert not any("\n" in line for line in lines)


def test_the_first_nan_is_the_earliest_in_time_not_in_launch_order():
    kernels = [kernel("embed", first_nan=first_nan(9)), kernel("loss", first_nan=first_nan(2))]
    assert (
        "  first NaN: output 0 of launch 40000 of loss, made by aten.log.default at loss.py:7"
    ) in summary(Report(kernels))


def test_coverage_leaves_out_library_calls_and_rounds_down():
    coverage = Coverage(Report([kernel(passed=99_998, failed=1, skipped=1), LIBRARY]))
    assert str(coverage) == "99.9% of kernel launches checked (99,999 of 100,000)"
    assert Coverage(Report()).percent == 0


def test_one_line_works_round_all_failures_and_a_part_of_it_is_no_repair():
    kernels = [kernel("a", failed=2, replaced=2), kernel("b", failed=2)]
    lines = summary(
        Report(kernels, failures=[failure(n, details={"fallback": True}) for n in "ab"])
    )
    assert f"  Workaround for all of it: ACCCHECK_FALLBACK={kernels[0].id},{kernels[1].id}" in lines
    assert "  NOT REPAIRED: the fallback leaves out b, which failed too" in lines


def test_a_workaround_that_was_not_tried_is_not_advised():
    failures = [failure("a", details={"fallback": True}), failure("b")]
    kernels = [kernel("a", failed=1), kernel("b", failed=1)]
    assert "  Workaround for a part of it: ACCCHECK_FALLBACK=a-1" in summary(
        Report(kernels, [], failures)
    )
    assert "Workaround" not in str(Report(kernels, [], failures[1:]))


@pytest.mark.parametrize("replaced", [1, 2])
def test_a_fallback_says_that_it_worked_if_it_reached_every_launch(replaced):
    off = {"skipped": 2, "skip_reasons": {Reason.CHECKING_OFF.text(): 2}}
    lines = summary(finished(kernel("a", replaced=replaced, **off), kernel("b", **off)), brief=True)
    assert ("The fallback worked" in lines[-1]) == (len(lines) == 2) == (replaced == 2)
    assert (NOTHING_CHECKED in lines[-1]) == (replaced == 1)
    tried = [failure("a", details={"fallback": True})]
    checked = finished(kernel("a", failed=2, replaced=replaced), failures=tried)
    assert ("The fallback worked" in str(checked)) == (replaced == 2)


def test_a_clean_run_ends_in_three_lines(tmp_path):
    weak = {"ill_conditioned": 1, "ill_conditioned_ops": ["aten.floor"]}
    graph = GraphRecord(name="f#0/0", passed=1, calls=1, compared_calls=1, last_compared=1)
    kernels = kernel(passed=1, outputs=[output(dtype="bfloat16")], **weak), LIBRARY
    counts, words, _ = summary(finished(*kernels, graphs=[graph], folder=tmp_path), brief=True)
    assert counts.startswith(
        "Summary: 1 launch of 1 kernel: 1 passed, 0 failed, 0 skipped; 1 of 1 call "
    )
    assert "1 was ill-conditioned" in words and words.endswith("Conclusion: verified.")
