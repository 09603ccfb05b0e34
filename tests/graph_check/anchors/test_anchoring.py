"""The anchored comparison, with a second eager run in the compiled call's place."""

import functools

import pytest
import torch
import torch.nn.functional as F

from acccheck.graph_check.anchors import Anchoring
from acccheck.graph_check.anchors.following import StageRun
from acccheck.graph_check.anchors.segments import Scope
from acccheck.graphs.value_log import Logged, ValueLog
from acccheck.verdict.decide import Criteria
from tests.graph_check.programs import call_of

LAYERS = 24


def compared(reference, other, *args):
    call = call_of(*args)
    eager, labels = call.run(reference), ["output 0"]
    real = StageRun(call.run(other).trace, call.values, eager.trace, (), 1 << 30)
    anchoring = Anchoring(eager, call.values, real.log, Scope(labels, Criteria()))
    return anchoring.finish(real.run(labels))


def network(norm):
    def function(x, *weights):
        for layer, weight in enumerate(weights):
            x = x + (norm(x, layer) @ weight).tanh()
        return x

    return function


def eagers_norm(x, layer):
    return x * (x * x).mean(-1, keepdim=True).rsqrt()


def kernels_norm(factor):
    """It rounds once, as a kernel does, and is off by `factor` in one middle layer."""

    def norm(x, layer):
        return (eagers_norm(x.float(), layer) * (factor if layer == LAYERS // 2 else 1)).to(x.dtype)

    return norm


def inputs(dtype):
    torch.manual_seed(0)
    return torch.randn(16, 32, dtype=dtype), *(torch.randn(LAYERS, 32, 32) / 4).to(dtype).clone()


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.03), (torch.float32, 1.0001)])
def test_a_small_fault_in_a_deep_network_fails_where_it_is(dtype, factor):
    right, wrong = (
        compared(network(eagers_norm), network(kernels_norm(f)), *inputs(dtype))
        for f in (1, factor)
    )
    assert not (right.differences or right.undecided or right.gap)
    finding = wrong.excerpts[0]
    assert "an operand of mm" in wrong.labels[0]
    assert len(finding.eager.trace.steps) < 10


def test_a_factor_that_a_pass_moves_across_a_matmul_is_no_fault():
    torch.manual_seed(0)
    x, w = torch.randn(8, 8), torch.randn(8, 8)

    def eager(x, w):
        return (((x.sin() * 3) @ w).sin() @ w).cos()

    def moved(factor):
        return lambda x, w: (((x.sin() @ w) * factor).sin() @ w).cos()

    assert not compared(eager, moved(3), x, w).differences
    assert compared(eager, moved(3.01), x, w).differences


def test_a_value_that_is_written_through_a_view_is_followed():
    def function(factor):
        def written(x):
            y = x.sin()
            y[1:].mul_(factor)
            y.t()[0] += y[2]
            return F.dropout(y, 0.5) @ y

        return written

    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    assert not compared(function(2), function(2), x).differences
    assert compared(function(2), function(2.01), x).differences


@pytest.mark.parametrize(("factor", "is_right"), [(1.0, True), (1.2, False)])
def test_an_output_is_right_even_if_a_look_alike_became_its_anchor(factor, is_right, monkeypatch):
    def kernels(x):
        wide = x.float() * 1.01
        alike = [(wide + wide.abs() * k * 4e-5).sum(0).bfloat16() for k in range(1, 6)]
        return (wide.sum(0) * factor).bfloat16(), *alike

    nearest = ValueLog.nearest
    monkeypatch.setattr(ValueLog, "nearest", lambda *args: nearest(*args)[::-1])
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    call = call_of(x)
    eager = call.run(lambda x: (x * 1.01).sum(0))
    real = StageRun(call.run(kernels).trace, call.values, eager.trace, (), 1 << 30)
    anchoring = Anchoring(eager, call.values, real.log, Scope(["output 0"], Criteria()))
    assert anchoring.finish(real.run([f"output {k}" for k in range(6)])).is_wrong != is_right


@pytest.mark.parametrize(("factor", "is_right"), [(1.0, True), (0.5, False)])
def test_a_kernel_may_go_on_with_a_value_that_it_stored_as_a_float16_zero(factor, is_right):
    def adam(gradient, wide=lambda x: x, factor=1.0):
        moment = wide(gradient).square() * 0.001
        update = wide(gradient) * factor / (moment.sqrt() * 30 + 1e-3)
        return update.half(), moment.half()

    call, labels = call_of(torch.logspace(-3, 0, 64).half()), ["output 0", "output 1"]
    eager = call.run(adam)
    kernel = call.run(lambda gradient: adam(gradient, torch.Tensor.float, factor))
    real = StageRun(kernel.trace, call.values, eager.trace, (), 1 << 30)
    anchoring = Anchoring(eager, call.values, real.log, Scope(labels, Criteria()))
    assert anchoring.finish(real.run(labels)).is_wrong != is_right


@pytest.mark.parametrize(
    "then", [lambda y: y, lambda y: y * 1 + 0, torch.square], ids=["output", "echo", "later"]
)
@pytest.mark.parametrize(
    "step", [lambda y, size: y / size, lambda y, size: y + 1.5 * (1 - size)], ids=["scale", "shift"]
)
def test_an_anchor_that_was_only_a_neighbour_is_undone(step, then):
    """The log has only the value after a small step, which passes as the value before it.

    Eager's roundings bring some of its elements nearer to that neighbour than to the truth.
    """
    torch.manual_seed(0)
    args = [torch.rand(64, 64) + 1.5, *(1 + torch.randn(14, 64, 64) / 50)]
    args = [tensor.bfloat16() for tensor in args]

    def eager(*factors):
        return then(step(functools.reduce(torch.mul, factors), 0.9778))

    def fused(size):
        def kernels(*factors):
            product = functools.reduce(torch.mul, [factor.float() for factor in factors])
            return then(step(product, size).bfloat16())

        return kernels

    assert not compared(eager, fused(0.9778), *args).differences
    assert compared(eager, fused(0.85), *args).differences


@pytest.mark.parametrize(("factor", "is_right"), [(1.0, True), (1.001, False)])
def test_eager_goes_on_from_the_real_order_of_ties(factor, is_right):
    """Tokens are sorted by their expert. With the order left open, any row could pass for any."""
    torch.manual_seed(0)
    experts, x, weight = torch.randint(4, (32,)), torch.randn(32, 8), torch.randn(8, 8)

    def eager(experts, x, weight):
        return x[experts.sort().indices].sin() @ weight

    def unstable(experts, x, weight):
        order = (experts * 32 - torch.arange(32)).sort().indices
        return (x[order].sin() * factor) @ weight

    found = compared(eager, unstable, experts, x, weight)
    assert found.is_wrong != is_right and not found.ill_conditioned


def test_an_output_may_round_differently_from_a_library_result_that_equals_eagers():
    """As the gradient of a bias does, if a convolution's bias has the same one."""
    torch.manual_seed(0)
    x, ones = torch.randn(2, 16).bfloat16(), torch.ones(1, 2).bfloat16()

    def fused(factor):
        return lambda x, ones: (ones @ x)[0].float() * 0 + x.float().sum(0) * factor

    def eager(x, ones):
        return x.sum(0).float()

    assert not compared(eager, fused(1), x, ones).differences
    assert compared(eager, fused(1.03), x, ones).differences


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.complex128])
@pytest.mark.parametrize("rows", [0, 3, 40])
def test_a_dropped_copy_is_found_again_until_its_elements_change(dtype, rows):
    """A collective with no tokens gives an empty result."""
    tensor = torch.arange(rows * 4).reshape(rows, 4).to(dtype)
    logged = Logged(tensor).without_copy()
    assert torch.equal(logged.revisit(), tensor)
    tensor.copy_(tensor.flip(0))
    assert (logged.revisit() is None) == (rows > 0)
