"""A printed graph can be run in eager, traced by Dynamo again, and judged."""

from unittest import mock

import pytest
import torch
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint

from acccheck.dumps.graph_dump import ONES, GraphSpec, Subject
from acccheck.graph_check.printed_graph import PrintedGraph
from acccheck.graphs.graph import GraphCopy
from acccheck.workflows.minimize.evaluation import defined
from acccheck.workflows.minimize.script import Aspect, Candidate
from tests.backends import INTERPRETER, on
from tests.workflows.minimize.subjects import LocalRunner


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.sin(ctx.saved_tensors[0])


@torch.compiler.allow_in_graph
def tripled(x):
    return x * 3


def scanned(x):
    return scan(lambda carry, row: (torch.sin(carry + row), carry * 2), torch.zeros(4), x.detach())


def checkpointed(x):
    return checkpoint(lambda y: torch.sin(y * 2), x, use_reentrant=False)


def written_through_data(x):
    x.data.copy_(torch.sin(x.detach()))
    return x * 0


def with_own_backward(x):
    return Scaled.apply(x)


def two_conds(x):
    def inner(y):
        return torch.cond(y.sum() < 99, lambda z: torch.sin(z), lambda z: z + 1, (y,))

    return torch.cond(x.sum() < 99, inner, lambda y: y * 2, (x.detach(),))


def printed(fn):
    graphs = []

    def backend(module, _):
        graphs.append(GraphCopy.of(module))
        return module

    torch.compile(fn, backend=backend, fullgraph=True)(torch.randn(3, 4, requires_grad=True))
    return PrintedGraph(graphs[0].module), graphs[0].names


def with_cos_for_sin(module, _):
    for graph in module.modules():
        for node in graph.graph.find_nodes(op="call_function", target=torch.sin):
            node.target = torch.cos
        graph.recompile()
    return module


@pytest.mark.parametrize(
    ("fn", "wrong"),
    [
        (scanned, "out[0]"),
        (checkpointed, "out"),
        (written_through_data, "a"),
        (with_own_backward, "a.grad"),
        (two_conds, "out"),
    ],
)
def test_a_fault_inside_shows_in_the_script(fn, wrong):
    graph, (name,) = printed(fn)
    grad = {} if fn in (scanned, two_conds) else {"requires_grad": (name,), "backward": ONES}
    spec = GraphSpec(graph.ops, graph.outputs, tuple(graph.definitions), **grad)
    candidate = Candidate.of(Subject(spec, {name: torch.randn(3, 4)}))
    real = torch.compile

    def miscompile(function, **keywords):
        return real(function, **{"backend": with_cos_for_sin, **keywords})

    with mock.patch("torch.compile", miscompile), LocalRunner() as runner:
        assert runner.run(candidate, [Aspect.VALUES])[0].seen.expression == wrong


def test_a_function_of_the_users_is_called_through_its_module():
    graph, _ = printed(lambda x: tripled(x))
    assert graph.ops[0].call.startswith(f"{__name__}.tripled(")
    assert [callee.owner.module for callee in graph.callees] == [__name__]


@on(INTERPRETER)
def test_a_triton_kernel_is_copied_into_the_script(backend):
    from tests.cases import triton_same_tensor_twice as case

    graph, (name,) = printed(lambda x: case.fn(x.detach().flatten().repeat(3)[:32]))
    spec = GraphSpec(graph.ops, graph.outputs, tuple(graph.definitions))
    x = torch.randn(3, 4)
    source = Candidate.of(Subject(spec, {name: x})).for_trial()
    assert spec.launches_triton and "tests" not in source
    torch.testing.assert_close(
        defined(source, "cpu")["fn"](x), x.flatten().repeat(3)[:32].sin() * 3 + 1
    )
