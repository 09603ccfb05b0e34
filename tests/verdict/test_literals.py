"""A kernel that is known to compute in float32 is allowed none of eager's 16-bit roundings."""

import pytest
import torch

from acccheck.trace.record import record
from acccheck.verdict.roundings import drop_impossible_roundings, reloaded
from tests.verdict.kernels import aten, computed_in, randn, verdict

X, Y = (randn(8, 64, seed=seed, dtype=torch.bfloat16) for seed in (0, 1))


def scaled(x, y, factor=1.0):
    return (x * y * factor + y).sum(0)


def test_a_small_error_in_the_middle_does_not_hide():
    wrong = computed_in(torch.float32, lambda x, y: scaled(x, y, 1.001), X, Y)
    assert verdict(scaled, [X, Y], *wrong).passed
    assert not verdict(scaled, [X, Y], *wrong, literals=()).passed
    assert verdict(scaled, [X, Y], *computed_in(torch.float64, scaled, X, Y), literals=()).passed


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, c: (x * c + y).sum(0),
        lambda x, y, c: (x / c + y).sum(0),
        lambda x, y, c: (torch.full_like(x, c) * x + y).sum(0),
        lambda x, y, c: (x.masked_fill(y > 0, c) * y).sum(0),
        lambda x, y, c: torch.add(x, y, alpha=c).square().sum(0),
    ],
)
@pytest.mark.parametrize("constant", [0.3, 0.30078125])
def test_a_constant_is_as_the_source_has_it(function, constant):
    actual = computed_in(torch.float32, lambda x, y: function(x, y, constant), X, Y)
    assert verdict(lambda x, y: function(x, y, 0.3), [X, Y], *actual, literals=[constant]).passed


def centred(x, y, store=reloaded, factor=1.0):
    stored = store(x * y + x)
    return ((-stored.t() * factor).sum(1) * y.float().mean(0),)


def test_only_a_value_that_is_marked_as_reloaded_may_be_rounded():
    def kernel(**options):
        return centred(X.float(), Y.float(), lambda value: value.bfloat16().float(), **options)

    assert verdict(centred, [X, Y], *kernel(), literals=()).passed
    assert not verdict(
        lambda x, y: centred(x, y, lambda v: v), [X, Y], *kernel(), literals=()
    ).passed
    _, tape = record(centred, [X, Y])
    drop_impossible_roundings(tape, ())
    assert [tape.steps[index].name for index, _ in tape.rounding_points] == ["mul"]


def adam(p, m, v):
    for _ in range(3):
        (v,) = aten._foreach_addcmul.Scalar([v], [m], [m], 0.001)
    (root,) = aten._foreach_sqrt.default([v])
    (p,) = aten._foreach_addcdiv.ScalarList([p], [m], [root], [-0.01])
    aten._foreach_lerp_.Scalar([p], [m], 0.1)
    (power,) = aten._foreach_pow.ScalarAndTensor(0.9, [v])
    return (*aten._foreach_add.List([p, power], [m, v], alpha=2),)


def test_an_optimizers_foreach_ops_are_recorded_as_plain_ones():
    inputs = [randn(50, seed=0), randn(50, seed=1), randn(50, seed=2).abs()]
    outputs, tape = record(adam, inputs)
    torch.testing.assert_close(outputs, adam(*inputs), rtol=0, atol=0)
    assert not any("foreach" in str(step.op) for step in tape.steps)
    assert not tape.is_deep
