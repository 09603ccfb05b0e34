"""Programs whose buffers are not simply the values of nodes. Every launch must be checked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import acccheck
from tests.backends import CPP, CUDA, everywhere, on
from tests.harness import assert_all_checked, generated, launches_in, wrappers

PROGRAMS = {}


def program(**options):
    def register(function):
        PROGRAMS[function.__name__] = (function, options)
        return function

    return register


@program()
def mutation():
    def fn(a, b, c, rows):
        before = a * 2
        a.add_(b)
        b[:, 1:3] *= a[:, :2]
        c[rows] = c[rows] + a[:2]
        c.t()[0].zero_()
        return before, a.sum(0), b + c

    torch.compile(fn)(*torch.randn(3, 4, 6).clone().unbind(), torch.tensor([3, 0]))


@program()
def written_then_laid_out():
    """The result of the in-place `index_add` is copied, to get the strides of an output."""

    def fn(x, columns):
        twice = x + x
        x.t().sub_(twice.sum(0))
        x.index_add_(1, columns, twice[:, 1:4] + 1)
        return x + 1

    x = torch.randn(6, 6, requires_grad=True)
    torch.compile(fn)(x * 1, torch.tensor([4, 0, 2])).sum().backward()


@program()
def scatters():
    def fn(x, index, source):
        spread = index[:, None].expand_as(source)
        return (
            x.index_add(0, index, source),
            x.scatter(0, spread[:2], 2.5),
            (x * 2).scatter_reduce(0, spread, source, "amax", include_self=False),
            x.index_put((index,), source, accumulate=True),
            torch.select_scatter(x, source[0], 0, 1),
        )

    torch.compile(fn)(torch.randn(5, 8), torch.tensor([0, 3, 3, 1]), torch.randn(4, 8))


@program()
def concat():
    def fn(a, b, w):
        inner = torch.cat([a.sum(1, keepdim=True), a @ w, b.half()], 1)
        outer = torch.cat([inner, inner.softmax(1)], 0)
        return outer, outer.amax(0), torch.stack([a, b.cumsum(1)])

    torch.compile(fn)(torch.randn(6, 16), torch.randn(6, 16), torch.randn(16, 8))


@program()
def layouts():
    def fn(strided, last, broadcast, w):
        return (
            strided.t() * broadcast.t(),
            F.conv2d(last.relu(), w).flatten(1),
            F.conv1d(last[:, :, 0].sin(), w[:, :, 0]),
            (strided + 1).as_strided((3, 3), (2, 1), 1) * 2,
            strided.view(torch.int32) + 1,
        )

    last = torch.randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    strided, broadcast = torch.randn(9, 16)[1:, ::2], torch.randn(8).expand(8, 8)
    torch.compile(fn)(strided, last, broadcast, torch.randn(4, 4, 3, 3))


@program()
def split_reductions():
    def fn(x):
        moments = torch.var_mean(x, 1)
        return x.sum(), x.mean(1) * 2, x.amax(1), x.argmax(), (x > 4).any(), *moments, x.std()

    torch.compile(fn)(torch.randn(2, 20001))
    torch.compile(fn)(torch.randn(2, 20001).bfloat16())
    # Each part of this sum wraps. In int8, torch gets it wrong: cases/int8_long_sum_avx2.py.
    narrow = torch.randint(100, (2, 20001), dtype=torch.int16)
    torch.compile(lambda x: x.sum(1, dtype=x.dtype))(narrow)


@program()
def convolutional_training():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2)
    )
    torch.compile(model.forward)(torch.randn(4, 3, 12, 12)).square().mean().backward()


@program()
def optimizer():
    parameters = [nn.Parameter(torch.randn(n, 5)) for n in (3, 4, 7)]
    adam = torch.optim.AdamW(parameters, foreach=True, capturable=parameters[0].is_cuda)
    step = torch.compile(lambda: adam.step())
    for _ in range(2):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        step()


@program()
def randomness():
    def fn(x):
        return F.dropout(x, 0.3).sum(1), torch.randn_like(x), torch.randint_like(x, 100)

    torch.compile(fn)(torch.randn(7, 33))


@program()
def autocast():
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8))
    x = torch.randn(5, 16)
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = torch.compile(lambda x, y: F.cross_entropy(model(x), y))(x, torch.arange(5))
    loss.backward()


@program(freezing=True)
def freezing():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 8)
    ).eval()
    with torch.no_grad():
        torch.compile(lambda x: model(x.sin()).softmax(1))(torch.randn(2, 3, 6, 6))


@program()
def odd_tensors():
    def fn(complex_, empty, scalar, x):
        return (
            complex_ + complex_,
            complex_.real * scalar,
            empty.sum(0) + x,
            torch.cat([empty, x[None]]) * torch.tensor([1.0, 2.0, 3.0], device=x.device),
            scalar.exp(),
            x * 0 + x.to(torch.float8_e5m2).float(),
        )

    arguments = torch.randn(4, dtype=torch.complex64), torch.randn(0, 3), torch.randn(())
    torch.compile(fn)(*arguments, torch.randn(3))


@program()
def dynamic_shapes():
    def fn(x, n):
        y = torch.cat([x, x * x.size(0)]).flatten()
        return y[1:] + torch.arange(y.numel() - 1, device=x.device) * n, F.layer_norm(
            x.t(), x.shape[:1]
        )

    compiled = torch.compile(fn, dynamic=True)
    for rows in (3, 11):
        compiled(torch.randn(rows, 5), rows + 2)


@program()
def unbacked_sizes():
    def fn(x):
        kept = x[x > 0]
        return kept.cos() * x.sum().item(), x[: (x > 0).sum().item()] + 1

    options = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(options):
        for x in (torch.randn(20), -torch.ones(20)):
            torch.compile(fn)(x)


@program()
def sorting():
    def fn(x):
        values, places = x.sort(1)
        return values + places, x.topk(3).indices, x.max(0), x.cumprod(1), x.cummax(1).values

    torch.compile(fn)(torch.randn(6, 12))


@program()
def read_and_recomputed():
    """The matmul gets `h` a buffer after `early` has inlined it: one kernel has it both ways."""

    def fn(x, w):
        h = x * x + 1
        early = h.float() * 3
        product = h.t() @ w
        return early - h.t().t().double() + product

    torch.compile(fn)(
        torch.randn(16, 16).bfloat16().requires_grad_(), torch.randn(16, 16).bfloat16()
    )


@program()
def undefined_and_asserted():
    def fn(x, labels):
        return F.pad(x, (2, 3, 1, 2), "circular"), F.one_hot(labels, 16)

    torch.compile(fn)(torch.randn(1, 2, 4, 5), torch.tensor([3, 15, 0]))


@program()
def lowering_patterns():
    def fn(a, b):
        joined = torch.cat([a.sin(), b], 1)
        return torch.cat([joined, joined[:, :3]], 1), (a @ b.t() + b @ a.t()).relu()

    torch.compile(fn)(torch.randn(8, 16), torch.randn(8, 16))


def _forget_overloads(graph):
    for node in graph.nodes:
        if node.target in (torch.ops.aten.cat.default, torch.ops.aten.mean.dim):
            node.target = node.target.overloadpacket


@program(post_grad_custom_post_pass=_forget_overloads)
def ops_without_overloads():
    """Inductor's batch fusions and its fusion of all-reduces write `aten.cat` in this way."""

    def fn(a, w):
        return torch.cat([a.sum(1, keepdim=True), a @ w], 1), a.mean(0)

    torch.compile(fn)(torch.randn(6, 16), torch.randn(16, 8))


@everywhere
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_launch_is_checked(backend, name):
    function, options = PROGRAMS[name]
    torch.manual_seed(0)
    with (
        torch._inductor.config.patch(options),
        torch.device(backend.device),
        wrappers() as sources,
        acccheck.checking(stages=False) as report,
    ):
        function()
    assert_all_checked(report)
    assert sum(kernel.launches for kernel in generated(report)) == launches_in(sources)


@on(CPP, CUDA)
def test_library_calls_are_checked_on_request(backend):
    def fn(x, w):
        heads = F.conv2d(x, w)
        return F.scaled_dot_product_attention(heads, heads, heads).flatten(1) @ heads.flatten(1).t()

    arguments = [
        torch.randn(*size, device=backend.device) for size in ((2, 3, 10, 10), (4, 3, 3, 3))
    ]
    for library in (False, True):
        with acccheck.checking(stages=False, library=library) as report:
            torch.compile(fn)(*arguments)
        calls = [kernel for kernel in report.kernels if kernel.backend == "extern"]
        assert len(calls) >= 3
        assert all(call.launches and call.passed == call.launches * library for call in calls), (
            calls
        )


@on(CPP)
def test_an_op_with_side_effects_runs_once(backend):
    calls = []

    @torch.library.custom_op("acccheck_tests::noisy", mutates_args=["state"])
    def noisy(x: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        state += 1
        return x + len(calls)

    noisy.register_fake(lambda x, state: torch.empty_like(x))
    fn = torch.compile(lambda x, state: noisy(x.sin(), state).cos() + state)
    with acccheck.checking(library=True) as report:
        fn(torch.randn(4), torch.zeros(4))
    assert calls == [1]
    assert_all_checked(report)
    (call,) = (kernel for kernel in report.kernels if kernel.backend == "extern")
    assert all(reason.startswith("cannot be run twice") for reason in call.skip_reasons)
    assert call.skipped == 1
