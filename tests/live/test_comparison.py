"""References of Functions and custom ops. Those of Triton kernels: test_triton_launches.py."""

import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import acccheck
from acccheck.reference import registry

_numbers = itertools.count()


@pytest.fixture(autouse=True)
def own_registry():
    with mock.patch.dict(registry._references, clear=True):
        yield


def scaled_tanh(x, weight):
    return x.tanh() * weight


def function_with(fault=None, calls=None, **options):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, unused=3):
            if calls is not None:
                calls.append("forward")
            ctx.save_for_backward(y := x.float().tanh(), weight)
            if fault == "input":
                x.data.zero_()
            return (y * weight * (1.03 if fault == "result" else 1)).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            if calls is not None:
                calls.append("backward")
            y, weight = ctx.saved_tensors
            dx, dw = dy * (1 - y * y) * weight, (dy * y)[: -1 if fault == "gradient" else None]
            if fault == "incoming":
                dy.zero_()
            return dx, None if fault == "no gradient" else dw.sum(0), None

    acccheck.register_reference(Scaled, options.pop("reference", scaled_tanh), **options)
    return Scaled


def step(call, dtype=torch.float32):
    torch.manual_seed(0)
    x, weight = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((8, 32), (32,)))
    y = call(x, weight)
    return (y, *torch.autograd.grad(y, (x, weight), torch.randn_like(y), allow_unused=True))


def counts(report):
    return {k.name: (k.passed, k.failed, k.skipped) for k in report.kernels}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_function_is_verified_and_runs_once_with_the_same_bits(dtype):
    function = function_with(calls=(calls := []))
    plain, state = step(function.apply, dtype), torch.get_rng_state()
    with acccheck.checking() as report:
        checked = step(function.apply, dtype)
    assert counts(report) == {"Scaled": (1, 0, 0), "Scaled (backward)": (1, 0, 0)}
    assert report.conclusion == "verified"
    assert all(map(torch.equal, plain, checked)) and torch.equal(state, torch.get_rng_state())
    assert calls == ["forward", "backward"] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("fault", "label", "backward"),
    [
        ("result", "the result", False),
        ("input", "x (overwritten; `overwrites=` allows that)", False),
        ("gradient", "the gradient of weight", True),
        ("no gradient", "the gradient of weight", True),
        ("incoming", "grad_output (overwritten; `overwrites=` allows that)", True),
    ],
)
def test_a_fault_is_named_in_the_users_words(fault, label, backward, dtype):
    function = function_with(fault)
    with acccheck.checking() as report:
        step(function.apply, dtype)
        step(function.apply, dtype)
    (failure,) = report.failures
    assert ([m["label"] for m in failure.mismatches], failure.backward) == ([label], backward)
    assert f"Wrong in {label}" in failure.message and "weight=" in failure.message
    assert counts(report)[failure.name] == (0, 2, 0)


@pytest.mark.parametrize(("fault", "name"), [("input", "x"), ("incoming", "grad_output")])
def test_what_may_be_overwritten_is_not_compared(fault, name):
    function = function_with(fault, overwrites=name)
    with acccheck.checking() as report:
        step(function.apply)
    assert report.conclusion == "verified"


def test_a_reference_with_other_names_gets_the_arguments_in_order():
    function = function_with(reference=lambda a, b: a.tanh() * b)
    with acccheck.checking() as report:
        step(function.apply)
    assert report.conclusion == "verified"


@pytest.mark.parametrize(
    ("reference", "why"),
    [
        (lambda x, weight: None, "writes and returns no tensor"),
        (lambda x, weight: (x, x), "a tensor too many"),
        (lambda x, weight: 1 / 0, "ZeroDivisionError"),
        (lambda x, weight: F.dropout(x), "draws random numbers"),
    ],
)
def test_a_reference_that_proves_nothing_is_a_skip(reference, why):
    function = function_with(reference=reference)
    x, weight, state = torch.ones(8, 32), torch.ones(32), torch.get_rng_state()
    with acccheck.checking() as report:
        function.apply(x, weight)
    assert report.conclusion == "unchecked" and why in str(report.kernels[0].skip_reasons)
    assert torch.equal(state, torch.get_rng_state())


def test_a_reference_without_gradients_leaves_the_backward_unchecked():
    function = function_with(reference=lambda x, weight: scaled_tanh(x, weight).detach())
    with acccheck.checking() as report:
        step(function.apply)
    assert report.conclusion == "partial" and "results have none" in report.missing[0]


def test_an_unused_reference_or_an_unseen_backward_makes_the_run_partial():
    function = function_with()
    with acccheck.checking() as report:
        function.apply(torch.ones(2, 32, requires_grad=True), torch.ones(32))
    assert report.conclusion == "partial" and "Scaled (backward)" in report.missing[0]
    acccheck.register_reference("misspelt", print)
    with acccheck.checking() as report:
        step(function.apply)
    assert report.conclusion == "partial" and "misspelt" in report.missing[0]


def test_a_backward_that_autograd_hides_behind_a_view_is_a_gap():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, dy):
            return 2 * dy

    acccheck.register_reference(Double, lambda x: x.mul_(2))
    for view, conclusion in ((lambda x: x, "verified"), (lambda x: x[1:], "partial")):
        with acccheck.checking() as report:
            Double.apply(view(torch.ones(4, requires_grad=True) + 1)).sum().backward()
        assert report.conclusion == conclusion


def test_it_raises_after_the_call_if_asked():
    function = function_with("gradient")
    raises = pytest.raises(acccheck.AccuracyError, match="gradient of weight")
    with raises, acccheck.checking(on_fail="raise"):
        step(function.apply)


def test_checkpointing_frees_what_it_would_unchecked_and_repeats_are_not_counted():
    function, inner = function_with(), []

    def block(x, weight):
        inner.append(weakref.ref((hidden := x * 2).untyped_storage()))
        return function.apply(hidden, weight)

    def model(x, weight):
        y = checkpoint(block, x, weight, use_reentrant=False)
        assert inner[0]() is None
        return y

    gc.disable()
    try:
        with acccheck.checking() as report:
            step(model)
    finally:
        gc.enable()
    assert counts(report) == {"Scaled": (1, 0, 0), "Scaled (backward)": (1, 0, 0)}


def test_the_reference_runs_under_the_calls_autocast():
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return x @ weight

    acccheck.register_reference(Linear, torch.matmul)
    with acccheck.checking() as report, torch.autocast("cpu"), torch.inference_mode():
        Linear.apply(torch.randn(8, 32), torch.randn(32, 16))
    assert report.conclusion == "verified"


@pytest.mark.parametrize(("momentum", "labels"), [(0.1, []), (0.2, ["mean"])])
def test_a_write_of_the_reference_that_no_version_counter_shows(momentum, labels):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, mean, variance):
            mean.lerp_(x.mean(0), momentum)
            variance.lerp_(x.var(0), 0.1)
            return F.batch_norm(x, None, None, training=True)

    acccheck.register_reference(Norm, lambda x, m, v: F.batch_norm(x, m, v, training=True))
    with acccheck.checking() as report:
        Norm.apply(torch.randn(16, 4), torch.ones(4), torch.ones(4))
    assert [m["label"] for failure in report.failures for m in failure.mismatches] == labels
    assert report.conclusion == ("failed" if labels else "verified")


@pytest.mark.parametrize(("factor", "conclusion"), [(1, "verified"), (1.1, "failed")])
def test_an_argument_may_be_sparse(factor, conclusion):
    class Spread(torch.autograd.Function):
        @staticmethod
        def forward(ctx, edges, x):
            ctx.edges = edges.to_dense()
            return ctx.edges @ x

        @staticmethod
        def backward(ctx, dy):
            return None, factor * ctx.edges.T @ dy

    acccheck.register_reference(Spread, lambda edges, x: edges @ x)
    torch.manual_seed(0)
    edges, x = torch.randn(2, 8, 8)
    with acccheck.checking() as report:
        Spread.apply(edges.relu().to_sparse(), x.requires_grad_()).sum().backward()
    assert report.conclusion == conclusion and report.kernels[0].passed == 1


def op_with(fault=None):
    @torch.library.custom_op(f"live_test::scaled{next(_numbers)}", mutates_args=())
    def op(x: torch.Tensor, weight: torch.Tensor, *, shift: float = 1.0) -> torch.Tensor:
        return x.tanh() * weight + (0 if fault == "result" else shift)

    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return dy * weight * (1 - x.tanh() ** (1 if fault == "gradient" else 2)), (
            dy * x.tanh()
        ).sum(0)

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        ctx.save_for_backward(*inputs)

    op.register_fake(lambda x, weight, shift=1.0: torch.empty_like(x))
    op.register_autograd(backward, setup_context=setup_context)
    acccheck.register_reference(op, lambda x, weight, shift: scaled_tanh(x, weight) + shift)
    return op


@pytest.mark.parametrize(
    ("fault", "labels"),
    [(None, []), ("result", ["the result"]), ("gradient", ["the gradient of x"])],
)
def test_a_custom_op_is_checked_forward_and_backward(fault, labels):
    op = op_with(fault)
    with acccheck.checking() as report:
        step(op)
    assert [m["label"] for failure in report.failures for m in failure.mismatches] == labels
    assert [kernel.launches for kernel in report.kernels] == [1, 1]


def test_an_op_of_torch_library_that_writes_to_its_argument():
    with torch.library._scoped_library("live_test_low", "DEF") as library:
        library.define("double(Tensor(a!) out, Tensor x) -> ()")
        library.impl("double", lambda out, x: [out[1:].copy_(2 * x[1:]), None][1], "CPU")
        acccheck.register_reference(torch.ops.live_test_low.double, lambda out, x: out.copy_(2 * x))
        with acccheck.checking() as report:
            torch.ops.live_test_low.double(torch.zeros(4), torch.arange(4.0))
            torch.ops.live_test_low.double(torch.zeros(4), torch.ones(4))
    assert counts(report) == {"live_test_low::double": (1, 1, 0)}


def test_dynamo_makes_the_same_graphs_and_a_traced_backward_is_a_gap():
    function, op = function_with(), op_with()
    stored, graphs = function.apply, []

    def model(x, weight):
        return op(stored(x.sin(), weight), weight).cos()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with acccheck.checking() as report:
        step(torch.compile(model, backend=backend, fullgraph=True))
    name = op._opoverload.name()
    assert counts(report) == {name: (1, 0, 0), f"{name} (backward)": (0, 0, 0), "Scaled": (0, 0, 0)}
    assert len(graphs) == 1 and report.conclusion == "partial"
