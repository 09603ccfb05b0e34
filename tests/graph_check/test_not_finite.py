"""A NaN that only the compiled graph has is a failure, at whichever call it comes."""

import pytest
import torch
import torch.nn.functional as F

import acccheck
from tests.harness import python


def angle(x):
    """Eager rounds 1 + 2**-9 to 1 in bfloat16, and a kernel does not."""
    return (x + 2**-9).acos().sum()


def with_dropout(x):
    return (F.dropout(x, 0.5) / 2 + 2**-9).acos().sum()


def batches(bad):
    return [torch.full((32,), 1.0 if step == bad else 0.5).bfloat16() for step in range(7)]


@pytest.mark.parametrize(("fn", "budget"), [(angle, None), (angle, "0%"), (with_dropout, None)])
def test_it_names_the_call_the_op_the_line_and_the_cure(fn, budget):
    with acccheck.checking(budget=budget) as report:
        compiled = torch.compile(fn)
        results = [compiled(x) for x in batches(bad=5)]
    assert results[5].isnan()
    (failure,) = report.failures
    assert (failure.name, failure.invocation) == ("not_finite", 6)
    assert failure.culprit == "aten.acos.default" and "test_not_finite.py" in failure.source
    assert "legal rounding" in failure.message and "EMULATE_PRECISION_CASTS" in failure.message
    assert "as in eager" not in str(report)
    if budget:
        assert python(report.folder / failure.script).returncode == 1


def test_a_gradient_counts_too():
    def fn(x):
        """The root is of 0 in a kernel, and of 2**-9 in eager."""
        return (1 - (x + 2**-9) + 2**-9).sqrt().sum()

    with acccheck.checking() as report:
        compiled = torch.compile(fn)
        for x in batches(bad=5):
            compiled(x.requires_grad_()).backward()
    (failure,) = report.failures
    assert (failure.name, failure.invocation) == ("not_finite", 6)
    assert failure.details["backward"]


def test_what_eager_has_too_is_no_failure():
    with acccheck.checking() as report:
        compiled = torch.compile(lambda x: (x.log(), x.masked_fill(x < 0, -torch.inf)))
        for _ in range(3):
            compiled(torch.tensor([1.0, -1.0]))
    assert report.conclusion == "verified"
    assert "as in eager" in str(report)


def test_check_does_not_pass_it_and_explain_calls_it_rounding():
    x = batches(bad=0)[0]
    report = acccheck.check(angle, x)
    assert [row.status for row in report.nodes if row.name == "output 0"] == ["FAIL"]
    found = acccheck.explain(angle, x)
    assert found.verdict == "rounding"
    if torch.__version__ >= (2, 13):  # before, the option leaves this C++ kernel as it is
        assert found.options == {"emulate_precision_casts": True}


def written_in_place(x, total):
    total.add_((x + 2**-9).acos())


def after_honest_nans(x, total):
    return (x + 2**-9).acos()


def beside_a_mask(x, total):
    return (x + 2**-9).acos().masked_fill(total == 1, torch.finfo(x.dtype).min)


@pytest.mark.parametrize("fn", [written_in_place, after_honest_nans, beside_a_mask])
def test_nothing_else_in_the_call_hides_it(fn):
    total = torch.arange(32).bfloat16()
    with acccheck.checking() as report:
        compiled = torch.compile(fn)
        for step, x in enumerate(batches(bad=5)):
            x[0] = torch.nan if fn is after_honest_nans else 0.0
            compiled(x, total)
            assert len(report.failures) == (step >= 5)
    (failure,) = report.failures
    assert (failure.name, failure.culprit) == ("not_finite", "aten.acos.default")


def test_where_eager_cannot_be_asked_it_says_so_and_compares_the_next_call():
    total = torch.zeros(2)
    with acccheck.checking() as report:
        compiled = torch.compile(lambda x: total.add_(x.log()))
        for step in range(7):
            compiled(torch.tensor([1.0, -1.0 if step == 4 else 1.0]))
    assert report.conclusion == "verified"
    assert "whether eager would is not known" in str(report)
    assert max(graph.last_compared for graph in report.graphs) == 6
