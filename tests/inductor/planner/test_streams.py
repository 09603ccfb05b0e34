"""Inductor wraps a node in `control_deps` to order it, and kernels round it are still checked."""

import pytest
import torch
from torch._inductor.custom_graph_pass import CustomGraphPass

from tests.backends import CUDA, on, on_triton
from tests.harness import assert_all_checked, checked, generated, relu_bug, wrappers


def with_a_side_stream(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with side:
        a = x.relu() * 2
    b = x.cos() + 1
    torch.cuda.current_stream().wait_stream(side)
    return (a @ b).tanh() + a


def with_events(x):
    side, hidden = torch.cuda.Stream(), x.exp()
    view, made = hidden.t(), torch.cuda.Event()
    made.record()
    with side:
        made.wait()
        a = (view - 1).relu()
        done = side.record_event()
    b = hidden.cos()
    done.wait()
    return a + b


@on(CUDA)
@pytest.mark.skipif(not hasattr(torch.ops.streams, "wait_stream"), reason="streams are not traced")
@pytest.mark.parametrize("fn", [with_a_side_stream, with_events])
def test_kernels_on_two_streams_are_checked_and_a_wrong_one_is_named(backend, fn):
    x = torch.randn(16, 16, device=backend.device)
    with wrappers() as sources:
        report, _ = checked(fn, x, stages=True)
    assert "torch.ops.streams." in sources[0]
    assert_all_checked(report)
    assert report.conclusion == "verified"
    with relu_bug():
        report, _ = checked(fn, x)
    assert ["relu" in kernel.name for kernel in generated(report) if kernel.failed] == [True]


class InOrder(CustomGraphPass):
    """Orders each node after the one before, as overlapping collectives with compute does."""

    def uuid(self):
        return "in order"

    def __call__(self, graph):
        from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering

        aten = torch.ops.aten
        wanted = (aten.mm.default, aten.relu.default, aten.permute.default, aten.sort.default)
        nodes = [node for node in graph.nodes if node.target in wanted]
        first = graph.find_nodes(op="placeholder")[0]
        preserve_node_ordering(graph, {node: [first] for node in nodes})


@on_triton
def test_nodes_that_a_pass_has_ordered_are_checked(backend):
    def fn(x):
        a, b = x @ x, x.sin() @ x
        return (a.t() - b).relu().sort()[0] * 2

    x, options = torch.randn(8, 8, device=backend.device), {"post_grad_custom_post_pass": InOrder()}
    report, _ = checked(fn, x, compile={"options": options}, library=True)
    assert_all_checked(report)
    assert not any(kernel.skipped for kernel in report.kernels)
    with relu_bug():
        report, _ = checked(fn, x, compile={"options": options})
    assert ["aten.relu.default" in failure.ops for failure in report.failures] == [True]
