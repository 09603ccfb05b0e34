"""A Triton kernel's reference applies wherever the kernel is launched."""

from unittest import mock

import pytest
import torch

import acccheck
from acccheck.reference import registry
from tests.backends import on_triton


@pytest.fixture(autouse=True)
def own_registry():
    with mock.patch.dict(registry._references, clear=True):
        yield


def launcher(factor=2, stride=16):
    import triton
    import triton.language as tl

    @triton.jit
    def times(source, target, factor, stride, BLOCK: tl.constexpr):
        at = tl.program_id(0) * stride + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at) * factor + (16 - stride) * tl.program_id(0))

    def launch(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        times[(2,)](x, y, factor, stride, BLOCK=16, num_warps=2)
        return y

    acccheck.register_reference(times, lambda source, target: target.copy_(2 * source))
    return times, launch


@on_triton
@pytest.mark.parametrize("factor", [2, 3])
def test_eagerly_in_a_custom_op_and_in_a_graph(backend, factor):
    _, launch = launcher(factor)
    op = torch.library.custom_op(f"live_test::times{factor}", launch, mutates_args=())
    op.register_fake(torch.empty_like)
    with acccheck.checking() as report:
        x = torch.randn(32, device=backend.device)
        launch(x)
        torch.compile(lambda x: op(launch(x + 1)), fullgraph=True)(x)
    records = {k.name: (k.passed, k.failed) for k in report.kernels if k.name.startswith("times")}
    right = factor == 2
    assert records == {"times": (2 * right, 2 * (not right)), "times_0": (right, not right)}
    assert len(report.failures) == (0 if right else 2)
    for failure in report.failures:
        assert "Wrong in target" in failure.message
        assert failure.kind.value == "handwritten"
        assert "minimize" not in failure.message and not failure.culprit


@on_triton
def test_a_kernel_of_the_same_name_is_left_alone_and_in_place_is_right(backend):
    import triton
    import triton.language as tl

    kernel, _ = launcher()

    @triton.jit
    def times(source, target):
        tl.store(target, 0.0)

    x = torch.randn(32, device=backend.device)
    with acccheck.checking() as report:
        times[(1,)](x, x)
        kernel[(2,)](x, x, 2, 16, 16)
    assert (report.conclusion, report.kernels[0].launches) == ("verified", 1)


@on_triton
def test_a_capture_is_left_alone(backend):
    if backend.device == "cpu":
        pytest.skip("needs a cuda device")
    _, launch = launcher()
    x, graph = torch.ones(32, device="cuda"), torch.cuda.CUDAGraph()
    with acccheck.checking() as report:
        launch(x)
        with torch.cuda.graph(graph):
            y = launch(x)
        x += 1
        graph.replay()
    assert y.tolist() == [4] * 32
    assert report.kernels[0].skip_reasons == {"launched during CUDA graph capture": 1}


@on_triton
def test_the_interpreter_finds_a_race_in_an_eager_launch(backend):
    from acccheck.base import launch_watch

    _, launch = launcher(stride=8)
    if not launch_watch.is_served.is_set():
        pytest.skip("needs the interpreter")
    with acccheck.checking() as report:
        launch(torch.ones(32, device=backend.device))
    assert "has a race on element 8 of target" in report.failures[0].message
