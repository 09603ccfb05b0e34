import json

import pytest

from acccheck.base.skips import Reason
from acccheck.cli import main
from acccheck.report.results import Report
from tests.report.reports import (
    MINIMAL,
    UNDECIDED,
    failure,
    finished,
    kernel,
    of_rank,
    saved,
    skipped,
)


@pytest.fixture
def report(capsys):
    return lambda *args: (main(["report", *map(str, args)]), *capsys.readouterr())


def test_a_clean_run(report, tmp_path):
    saved(Report([kernel(passed=3)]), tmp_path)
    status, out, _ = report(tmp_path, "--kernels")
    assert status == 0
    assert "       3        0        0  add-1 (forward)" in out


def test_a_failure_is_printed_once_and_as_text(report, tmp_path):
    wrong = failure(message="wrong\x1b[2J\nsecond line")
    saved(Report([kernel(failed=2)], failures=[wrong, wrong]), tmp_path)
    status, out, _ = report(tmp_path)
    assert status == 1
    assert out.startswith("wrong\\x1b[2J\nsecond line\nSummary")


def test_only_the_documented_fields_are_needed(report, tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(MINIMAL))
    status, out, _ = report(tmp_path, "--html")
    assert status == 1
    assert "FAILED kernel triton_poi_fused_relu_0 at model.py:41" in out
    assert "data_fail_3.pth is missing" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "ker', "not valid JSON"),
        ("{}", "not a report"),
        ('{"format": 9}', "upgrade"),
    ],
)
def test_a_bad_report_gives_one_line(report, tmp_path, content, message):
    (tmp_path / "report.json").write_text(content)
    status, out, err = report(tmp_path)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(("fails", "expected"), [(False, 2), (True, 1)])
def test_a_damaged_rank_hides_no_other_and_never_reads_as_clean(report, tmp_path, fails, expected):
    paths = [saved(of_rank(n, fails=fails), tmp_path / str(n)) for n in range(4)]
    paths[2].write_text("{")
    status, out, err = report(tmp_path)
    assert status == expected
    assert "NO REPORT from rank 2:" in out
    assert str(paths[2]) in err


def test_a_thousand_ranks_and_an_older_job(report, tmp_path):
    for rank in set(range(1000)) - {5, 6, 7, 999}:
        saved(of_rank(rank, fails=rank == 617, world_size=1000), tmp_path / f"new_rank{rank}")
    for rank in range(4):
        saved(of_rank(rank, fails=True, started=10), tmp_path / f"old_rank{rank}")
    status, out, _ = report(tmp_path)
    old, new = out.split("\n\n")
    assert status == 1
    assert "add-1 failed on all 4 ranks that checked it: suspect the compiler" in old
    assert "995 passed, 1 failed" in new
    assert "Reports from 996 of 1,000 ranks\nNO REPORT from ranks 5-7,999:" in new
    assert "only on rank 617 of the 996 that checked it (host node77)" in new
    assert f"evidence: {tmp_path / 'new_rank617'}" in new
    assert len(new.splitlines()) < 12


@pytest.mark.parametrize(
    ("args", "page"),
    [
        (["run", "--html"], "run/report.html"),
        (["--html", "run"], "run/report.html"),
        (["--html", "run/report.json"], "run/report.html"),
        (["run", "--html", "out.html"], "out.html"),
    ],
)
def test_where_the_page_goes(report, tmp_path, monkeypatch, args, page):
    monkeypatch.chdir(tmp_path)
    saved(Report([kernel(passed=1)]), tmp_path / "run")
    assert report(*args)[0] == 0
    assert "No mismatch found" in (tmp_path / page).read_text()


@pytest.mark.parametrize(("page", "message"), [("no/a.html", "cannot write"), ("report.json", "")])
def test_a_page_that_cannot_go_there(report, tmp_path, page, message):
    before = saved(Report(), tmp_path).read_bytes()
    status, _, err = report(tmp_path, "--html", tmp_path / page)
    assert status == 2
    assert message in err and page in err
    assert (tmp_path / "report.json").read_bytes() == before


def test_json_is_the_merged_result_and_all_that_is_on_stdout(report, tmp_path):
    for rank in range(3):
        saved(of_rank(rank, fails=rank == 1), tmp_path / str(rank))
    status, out, _ = report(tmp_path, "--json", "--html")
    data = json.loads(out)
    assert (status, data["status"], data["conclusion"]) == (1, 1, "failed")
    assert [(f["name"], f["rank"], f["folder"]) for f in data["failures"]] == [
        ("add", 1, str(tmp_path / "1"))
    ]
    assert [(k["passed"], k["failed"]) for k in data["kernels"]] == [(2, 1)]
    assert data["jobs"][0]["missing_ranks"] == [3]


@pytest.mark.parametrize(("ranks", "conclusion", "strict"), [(4, "verified", 0), (3, "partial", 2)])
def test_a_missing_rank_is_partial(report, tmp_path, monkeypatch, ranks, conclusion, strict):
    for rank in range(ranks):
        own = finished(kernel(passed=1), rank=rank, environment=of_rank(rank).environment)
        saved(own, tmp_path / str(rank))
    status, out, _ = report(tmp_path)
    assert (status, f"Conclusion: {conclusion}." in out) == (0, True)
    assert ("missing: rank 3 wrote no report" in out) == (ranks == 3)
    monkeypatch.setenv("ACCCHECK_STRICT", " Yes ")
    assert report(tmp_path)[0] == strict
    monkeypatch.setenv("ACCCHECK_STRICT", "very")
    assert "ACCCHECK_STRICT='very' is not understood" in report(tmp_path)[2]


@pytest.mark.parametrize(
    ("reason", "conclusion"), [(UNDECIDED, "undecided"), (Reason.MEMORY.text(), "unchecked")]
)
def test_a_good_run_in_the_same_folder_does_not_cover_for_another(
    report, tmp_path, reason, conclusion
):
    saved(finished(kernel(passed=1)), tmp_path / "old")
    saved(finished(skipped(reason)), tmp_path / "new")
    status, out, _ = report(tmp_path, "--json")
    assert (status, json.loads(out)["conclusion"]) == (2, conclusion)
    assert report(tmp_path / "old")[0] == 0


OLD_MEMORY_SKIP = "not enough memory for the check: it differs from eager, and a replay needs 9 GiB"


@pytest.mark.parametrize(
    ("reasons", "conclusion", "expected"),
    [({}, "partial", 0), ({OLD_MEMORY_SKIP: 1}, "undecided", 2)],
)
def test_a_report_from_before_conclusions(report, tmp_path, reasons, conclusion, expected):
    counts = {"passed": 2, "skipped": len(reasons), "skip_reasons": reasons}
    old = {"format": 1, "kernels": [{"name": "k", "backend": "cpp", **counts}], "failures": []}
    (tmp_path / "report.json").write_text(json.dumps(old))
    status, out, _ = report(tmp_path)
    assert (status, f"Conclusion: {conclusion}." in out) == (expected, True)
    assert "an older acccheck wrote this report" in out
