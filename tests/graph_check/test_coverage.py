"""When a real run is verified, and what it is said to lack when it is not."""

import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import acccheck
from acccheck.graph_check import blame
from tests.backends import INTERPRETER, on
from tests.graph_check.programs import checking, replacing, without_codegen


def network(x):
    return x.sin() * 2


def training(function=network):
    torch.compile(function)(torch.randn(4, requires_grad=True)).sum().backward()


def backward_of_a_later_call():
    compiled, x = torch.compile(network), torch.randn(4, requires_grad=True)
    [compiled(x) for _ in range(20)].pop().sum().backward()


def with_hooks(pack):
    with torch.autograd.graph.saved_tensors_hooks(pack, torch.Tensor.float):
        training()


def compiled_autograd():
    with torch._dynamo.compiled_autograd._enable(torch.compile()):
        training()


def branches(*predicates):
    compiled = torch.compile(lambda p, x: torch.cond(p, network, torch.cos, (x,)))
    for predicate in predicates:
        compiled(torch.tensor(predicate), torch.ones(4))


def rewritten_draw(function):
    """A pass puts another library draw in the place of eager's, which eager cannot follow."""
    other = replacing(torch.ops.aten.poisson.default, torch.ops.aten._standard_gamma.default)
    with torch._inductor.config.patch(post_grad_custom_post_pass=other):
        torch.compile(function)(torch.ones(4))


def two_graphs_of_one_name():
    for function in (lambda x: x.sin(), lambda x: torch.poisson(x) + 1):
        torch.compiler.reset()
        rewritten_draw(function)


PROGRAMS = {
    "training": (training, None),
    "no backward": (lambda: torch.compile(network)(torch.ones(4, requires_grad=True)), None),
    "only a view": (lambda: torch.compile(lambda x: x.t())(torch.ones(2, 3)), None),
    "both branches": (lambda: branches(True, False), None),
    "one branch": (lambda: branches(True), "no call reached it"),
    "dropout": (lambda: training(lambda x: F.dropout(x) + 1), None),
    "partly random": (
        lambda: rewritten_draw(lambda x: (torch.poisson(x), x.sin())),
        "leaves out the values that depend on random numbers",
    ),
    "late backward": (backward_of_a_later_call, "no whole-graph check saw it run"),
    "own hooks": (lambda: with_hooks(torch.Tensor.double), None),
    "lossy hooks": (lambda: with_hooks(torch.Tensor.bfloat16), "saved-tensor hooks may have"),
    "compiled autograd": (compiled_autograd, None),
    "one name": (two_graphs_of_one_name, "random numbers"),
}


@on(INTERPRETER)
@pytest.mark.parametrize("name", PROGRAMS)
def test_verified_needs_every_kernel_and_every_graph_with_its_backward(backend, name):
    run, missing = PROGRAMS[name]
    with acccheck.checking() as report:
        run()
    assert report.conclusion == ("partial" if missing else "verified"), str(report)
    assert (missing or "") in "".join(report.missing), str(report)


@on(INTERPRETER)
def test_without_the_whole_graph_check_a_run_is_partial(backend):
    with acccheck.checking(stages=False) as report:
        training()
    assert report.conclusion == "partial"
    (missing,) = report.missing
    assert missing.startswith("2 graphs") and "ACCCHECK_STAGES=0" in missing


@on(INTERPRETER)
@pytest.mark.parametrize("has_break", [False, True])
def test_a_wrong_backward_that_compiled_autograd_takes_over_is_found(backend, has_break):
    aten = torch.ops.aten
    wrong = {"joint_custom_post_pass": replacing(aten.cos.default, aten.sin.default)}
    with checking() as report:
        loss = torch.compile(network, options=wrong)(torch.randn(4, requires_grad=True)).sum()
        if has_break:
            loss.register_hook(torch._dynamo.disable(lambda gradient: gradient * 2))
        with torch._dynamo.compiled_autograd._enable(torch.compile()):
            loss.backward()
    assert [(f.name, f.details["backward"]) for f in report.failures] == [("joint_graph", True)]


def test_a_difference_is_undecided_while_it_is_looked_into_and_if_that_fails():
    def no_memory(*_, **__):
        stored.update(json.loads((report.folder / "report.json").read_text()))
        raise MemoryError

    aten, stored = torch.ops.aten, {}
    wrong = without_codegen(
        post_grad_custom_post_pass=replacing(aten.sin.default, aten.cos.default)
    )
    with checking() as report, mock.patch.object(blame.PassBisector, "blame", no_memory):
        torch.compile(network, backend=wrong)(torch.ones(4))
    assert stored["conclusion"] == report.conclusion == "undecided"
    assert sum(graph.undecided for graph in report.graphs) == 1
    assert "Greatest Abs Diff" in report.undecided()[0].message
