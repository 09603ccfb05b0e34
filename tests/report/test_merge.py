import dataclasses

import pytest

from acccheck.report.merge import Job, combine, name_ranks
from acccheck.report.records import GraphRecord
from acccheck.report.results import Report
from tests.report.reports import failure, first_nan, kernel, of_rank, output


def spread(reports):
    (fault,) = Job(reports).faults()
    return fault.spread


@pytest.mark.parametrize(
    ("size", "failing", "expected"),
    [
        (4, range(4), "on all 4 ranks that checked it: suspect the compiler"),
        (4, [2], "only on rank 2 of the 4 that checked it: suspect its data or hardware"),
        (16, [8, 9], "only on ranks 8-9 of the 16 that checked it (host node1): suspect its data"),
        (16, [0, 9], "on ranks 0,9 of the 16 that checked it: suspect a compiler bug that only"),
        (1, [0], "on rank 0; no other rank checked it"),
    ],
)
def test_what_the_failing_ranks_suggest(size, failing, expected):
    assert spread(of_rank(n, fails=n in failing) for n in range(size)).startswith(expected)


def test_a_rank_that_did_not_check_the_kernel_does_not_clear_it():
    skipping, other_stage = of_rank(2), of_rank(3)
    skipping.kernels, other_stage.kernels = [kernel(skipped=5)], [kernel("mul", passed=5)]
    reports = [of_rank(0, fails=True), of_rank(1, fails=True), skipping, other_stage]
    assert spread(reports).startswith("on all 2 ranks that checked it")


def test_a_failure_that_does_not_repeat_points_to_hardware():
    odd = of_rank(1, fails=True)
    odd.failures = [failure(details={"repeatable": False})]
    assert spread([of_rank(0), odd]).endswith("suspect its hardware, or a race")


def test_a_graphs_failure_is_compared_with_the_ranks_that_checked_that_graph():
    reports = [of_rank(rank) for rank in range(3)]
    reports[0].graphs = [GraphRecord(name="forward", passed=1)]
    reports[1].graphs = [GraphRecord(name="forward", failed=1)]
    reports[1].failures = [failure("post_grad", level="graph", id="", culprit="decompose_mm")]
    assert reports[1].failures[0].stable_id == "post_grad:decompose_mm"
    assert spread(reports).startswith("only on rank 1 of the 2 that checked it")


def test_counts_add_up_and_the_reports_stay_as_they_were():
    counts = {"passed": 2, "skipped": 1, "skip_reasons": {"why": 1}, "measured": 1}
    late = kernel(**counts, outputs=[output(nan=8, min=None, max=None)], first_nan=first_nan(9))
    early = kernel(**counts, outputs=[output(nan=1, error=0.5)], first_nan=first_nan(3))
    (total,) = combine([Report([late], rank=0), Report([early], rank=1)]).kernels
    assert (total.launches, total.skip_reasons, total.measured) == (6, {"why": 2}, 2)
    assert total.outputs == [output(elements=16, nan=9, error=0.5)]
    assert total.first_nan["rank"] == 1
    assert (late.launches, late.outputs[0]["nan"]) == (3, 8)


def test_ranks_are_named_briefly():
    assert name_ranks({7, 0, 4, 5, 6}) == "ranks 0,4-7"
    assert name_ranks(range(0, 1000, 2)).endswith(",22 and 488 more")


def test_every_count_of_a_record_is_merged():
    for field, record in (("kernels", kernel()), ("graphs", GraphRecord(name="g"))):
        counts = {name: 1 for name, value in vars(record).items() if type(value) is int}
        counted = dataclasses.replace(record, **counts)
        total = combine([Report(**{field: [own]}) for own in (record, counted)])
        assert getattr(total, field) == [counted]
