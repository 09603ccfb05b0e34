import pytest

from acccheck import plan
from acccheck.base import formats
from acccheck.report.records import KernelRecord
from acccheck.report.results import Report
from acccheck.workflows.sweep.contract import violations


def disagreements(written, planned, reported):
    kernels = (plan.Kernel("k", "id", "cpp"), plan.Kernel("mm", "id", "extern"))
    steps = (plan.LaunchStep(1), plan.LaunchStep(None), *[plan.LaunchStep(0)] * planned)
    literal = formats.to_json(plan.Plan("graph", kernels, (plan.Function(steps, ()),)))
    source = f"k = async_compile.cpp_pybinding([], '{{}}')\nplan = load({literal!r})\n"
    records = [
        KernelRecord(name="k", backend="cpp", passed=reported),
        KernelRecord(name="mm", backend="extern", skipped=1),
    ]
    return violations([source + "k()\n" * written], Report(kernels=records))


def test_agreement_is_no_breach():
    assert disagreements(2, 2, 2) == []


@pytest.mark.parametrize("counts", [(2, 1, 1), (1, 2, 1), (1, 1, 0), (0, 1, 1), (1, 0, 0)])
def test_any_disagreement_gives_the_three_counts(counts):
    text = "launches of k: {} in the wrapper, {} in the plan, {} in the report".format(*counts)
    assert disagreements(*counts) == [text]
