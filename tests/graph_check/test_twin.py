import pytest
import torch

import acccheck
from acccheck.base.skips import Skip
from acccheck.graph_check.twin import CheckedKernels, Twin, require_no_effects
from acccheck.graphs import call
from acccheck.graphs.graph import GraphCopy
from acccheck.session import activation
from acccheck.trace.recorder import PrivateDraws
from tests.harness import generated, relu_bug

CPP_WRAPPER = {"cpp_wrapper": True}
KERNEL = 'extern "C" void {}(float* out)\n{{ out[0] = {}; }}'
TWIN = f"cpp_fused_a_0 = async_compile.cpp_pybinding(['float*'], {KERNEL.format('kernel', 1)!r})"


def test_a_kernel_counts_as_checked_only_if_its_twin_has_the_same_text():
    kernels = CheckedKernels()
    kernels.add(TWIN)
    assert kernels.gap(KERNEL.format("cpp_fused_b_0", 1)) is None
    both = KERNEL.format("cpp_fused_b_0", 1) + KERNEL.format("cpp_fused_b_1", 2)
    assert "1 of its 2 kernels" in kernels.gap(both).text


def test_a_source_in_which_no_kernel_is_recognised_is_a_gap_unless_the_twin_has_none():
    kernels = CheckedKernels()
    kernels.add(TWIN)
    assert "no kernel of its twin" in kernels.gap(KERNEL.format("renamed", 1)).text
    kernels.add("extern_kernels.mm(a, b, out=c)")
    assert kernels.gap("aoti_torch_cpu_mm_out(c, a, b);") is None


@torch.library.custom_op("twin_test::count", mutates_args=())
def count(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def test_a_graph_with_a_custom_op_gets_no_twin_unless_the_op_is_named_pure():
    graph = torch.fx.symbolic_trace(lambda x: torch.ops.twin_test.count(x))
    with pytest.raises(Skip, match="twin_test::count"):
        require_no_effects(graph, [], ())
    require_no_effects(graph, [], ("twin_test::*",))


count.register_fake(torch.empty_like)
heard = []


@torch.library.custom_op("twin_test::send", mutates_args=())
def send(x: torch.Tensor) -> torch.Tensor:
    heard.append(1)
    return x.clone()


send.register_fake(torch.empty_like)
count.register_autograd(lambda ctx, gradient: send(gradient))


class CountsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.state = state
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.state.add_(1)
        return gradient, None


def beside_a_twin(fn, *args, **settings):
    """Eager stands in for the twin's compiled code, which is all that these tests need."""

    def backend(module, examples):
        twin = Twin("f", GraphCopy.of(module), module)
        return lambda *inputs: twin.run_beside(activation.current(), inputs) or module(*inputs)

    with acccheck.checking(**settings) as report:
        torch.compile(fn, backend=backend, fullgraph=True)(*args).sum().backward()
    return report


def test_a_twin_gets_a_copy_of_a_parameter_that_only_the_backward_writes(monkeypatch):
    monkeypatch.setattr(call, "_COPY_ALL_BYTES", 0)
    state = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
    x = torch.ones(2, requires_grad=True)
    report = beside_a_twin(lambda x: CountsInBackward.apply(x * 2, state), x)
    assert state.item() == 1 and "NONE OF ITS KERNELS" not in str(report)


def test_a_twin_does_not_run_if_only_the_backward_has_an_effect():
    heard.clear()
    x = torch.ones(2, requires_grad=True)
    report = beside_a_twin(lambda x: count(x * 2), x, pure_ops="twin_test::count")
    assert heard == [1] and "twin_test::send" in str(report)


def test_a_wrong_kernel_under_a_cpp_wrapper_is_named_and_the_call_is_unchanged():
    def step():
        torch.manual_seed(0)
        x, calls = torch.randn(40, requires_grad=True), torch.zeros(1)

        def fn(x, calls):
            calls += 1
            return (x.relu() * x).sum()

        (loss := torch.compile(fn, options=CPP_WRAPPER)(x, calls)).backward()
        return loss, x.grad, calls, torch.rand(1)

    with relu_bug():
        plain = step()
        with acccheck.checking() as report:
            torch.testing.assert_close(step(), plain, rtol=0, atol=0)
    assert report.failures[0].level == "kernel"
    assert "relu" in report.failures[0].name
    assert {kernel.graph.partition("-")[0] for kernel in generated(report)} == {
        "forward",
        "backward",
    }
    assert "NONE OF ITS KERNELS" not in str(report)


@pytest.mark.parametrize("other_numbers", [False, True])
def test_a_cpp_wrappers_draws_are_taken_from_its_twin(other_numbers, monkeypatch):
    if other_numbers:
        monkeypatch.setattr(PrivateDraws, "_generator", lambda *_: torch.Generator())
    with acccheck.checking() as report:
        step = torch.compile(lambda x: torch.rand_like(x) + x, options=CPP_WRAPPER)
        step(torch.ones(8))
    assert report.conclusion == ("partial" if other_numbers else "verified"), str(report)
