import pytest

from acccheck.base.skips import Reason
from acccheck.report.coverage import Coverage
from acccheck.report.records import GraphRecord
from acccheck.report.results import Report
from acccheck.report.summary import NOTHING_CHECKED, summary
from tests.report.reports import failure, first_nan, kernel

LIBRARY = kernel("mm", backend="extern", skipped=9, skip_reasons={Reason.LIBRARY.text(): 9})


def test_library_calls_are_counted_apart():
    lines = summary(Report([kernel(passed=3), LIBRARY]))
    assert lines[0] == "Summary: 3 launches of 1 kernels: 3 passed, 0 failed, 0 skipped"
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
        "  FAILED kernel add at model.py:4, 5 of 6 launches"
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
    coverage = Coverage.of(Report([kernel(passed=99_998, failed=1, skipped=1), LIBRARY]))
    assert str(coverage) == "99.9% of kernel launches checked (99,999 of 100,000)"
    assert Coverage.of(Report()).percent == 0


def test_one_line_works_round_all_failures_and_a_part_of_it_is_no_repair():
    kernels = [kernel("a", failed=2, replaced=2), kernel("b", failed=2)]
    lines = summary(
        Report(kernels, failures=[failure(n, details={"fallback": True}) for n in "ab"])
    )
    assert f"  Workaround for all of it: ACCCHECK_FALLBACK={kernels[0].id},{kernels[1].id}" in lines
    assert "  NOT REPAIRED: the fallback leaves out b, which failed too" in lines
    unchecked = Report([kernel("a", skipped=2, replaced=2), kernel("b", skipped=2)])
    assert "NOT KNOWN TO BE REPAIRED" in str(unchecked)
