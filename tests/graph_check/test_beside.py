"""Running beside a call leaves the job as it would be without us."""

import dataclasses
import gc
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import acccheck
from acccheck.graph_check import call_comparison
from acccheck.graph_check.schedule import WaitingCalls
from acccheck.session import activation
from tests.graph_check.programs import checking, tally, without_codegen


def compiled(fn, tamper=None):
    return torch.compile(fn, backend=without_codegen(tamper))


@pytest.fixture
def without_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def watched(tensor, references):
    references.append(StorageWeakRef(tensor.untyped_storage()))
    return tensor


def alive(references):
    return sum(not reference.expired() for reference in references)


def test_compiled_code_runs_once_for_each_call_whatever_it_returns():
    def counted(outputs, _, is_backward):
        runs[is_backward] += 1
        return outputs

    runs, position = [0, 0], torch.zeros(1)
    with checking():
        step = compiled(lambda x: (x + position.add_(1)).sqrt().sum(), counted)
        for number in range(1, 9):
            step(torch.tensor([-6.0, 1.0], requires_grad=True)).backward()
            assert runs == [number, number] and position == number


def test_checkpointing_still_frees_the_activations(without_gc):
    def segment(x):
        for _ in range(4):
            x = watched(block(x), references)
        return x

    weight = torch.randn(8, requires_grad=True)
    with checking() as report:
        block = compiled(lambda x: x + (x * weight).tanh())
        block(torch.randn(2, 8, requires_grad=True))  # compiling keeps its example for a while
        for _ in range(3):
            references, x = [], torch.randn(2, 8, requires_grad=True)
            for _ in range(3):
                x = checkpoint(segment, x, use_reentrant=False)
            assert alive(references) == 3
            x.sum().backward()
    assert report.conclusion == "verified" and tally(report)[2] == []


def test_a_written_input_without_a_backward_is_freed_with_our_copies(without_gc):
    weight, references = torch.randn(8, requires_grad=True), []
    with checking():
        add = compiled(lambda h: h.add_(weight).sin())
        add(torch.randn(8) * weight)
        gc.collect()
        for _ in range(5):
            add(watched(torch.randn(8) * weight, references))
        assert alive(references) == 0
        assert not WaitingCalls.of(activation.current())._calls


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def test_what_a_users_function_saved_in_the_eager_run_is_freed(without_gc):
    def count():
        return sum(type(own) is torch.Tensor and own.shape == (37,) for own in gc.get_objects())

    x = torch.randn(37, requires_grad=True)
    with checking(stages="all") as report:
        step, counts = compiled(lambda x: Square.apply(x.sin()).sum()), []
        for _ in range(3):
            step(x).backward()
            counts.append(count())
    assert counts[1] == counts[2] and tally(report) == (6, 0, [])


def test_waiting_calls_share_one_allowance():
    x = torch.randn(1000, requires_grad=True)
    with checking(max_memory="40KB") as report:
        blocks = [compiled(eval(f"lambda x: x.sin() * {n}")) for n in range(2, 10)]
        waiting = WaitingCalls.of(activation.current())
        for _ in range(5):
            y = x
            for block in blocks:
                y = block(y)
            sizes = [size for _, size in waiting._calls.values()]
            assert sum(sizes) <= 40_000 * 3 / 4 and len(sizes) < len(blocks)
            y.sum().backward()
    assert tally(report)[1:] == (0, [])
    assert all(graph.passed > graph.compared_calls for graph in report.graphs)


def test_the_allowance_follows_a_change_of_the_settings():
    with checking(max_memory="40KB"):
        session = activation.current()
        waiting = WaitingCalls.of(session)
        before = waiting.allowance({})
        session.settings = dataclasses.replace(session.settings, max_memory=before // 2)
        assert waiting.allowance({}) == before // 2


def test_compiled_autograd_sees_nothing_of_ours():
    def train():
        torch.compiler.reset()
        counters.clear()
        model = compiled(torch.nn.Linear(8, 8))
        for _ in range(6):
            loss = model(torch.ones(4, 8)).sum()
            model.zero_grad()
            backend = torch.compile(backend="eager", fullgraph=True)
            with torch._dynamo.compiled_autograd._enable(backend):
                loss.backward()
        return dict(counters["compiled_autograd"])

    plain = train()
    with checking(budget="1%"):
        assert train() == plain


def test_meta_tensors_pass_through():
    with acccheck.checking() as report:
        result = torch.compile(lambda x: x @ x.t())(torch.empty(4, 8, device="meta"))
    assert result.shape == (4, 4) and not report.failures


@pytest.mark.parametrize(
    "target",
    [
        "hooks.whole_graph.CallSchedule",
        "hooks.whole_graph.CallComparison",
        "hooks.whole_graph.ResultScan",
        "graph_check.beside.InputHistories",
        "graph_check.beside.BackwardNode",
        "graph_check.beside.BackwardPass",
        "graph_check.not_finite.extremes",
        "graph_check.call_comparison.WriteWatch",
    ],
)
@pytest.mark.plants_fault("planted")
def test_no_fault_of_ours_reaches_the_job(target):
    x = torch.zeros(2, requires_grad=True)
    with checking(), mock.patch(f"acccheck.{target}", side_effect=KeyError("planted")):
        compiled(lambda x: x.sin())(x).sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_a_large_graph_is_recorded_once_for_each_form_of_its_inputs():
    def deep(x):
        for _ in range(40):
            x = (x * 0.9).sin()
        return x.sum()

    trace = call_comparison.GraphCall.trace
    with (
        checking(stages="all") as report,
        mock.patch.object(call_comparison.GraphCall, "trace", autospec=True) as traced,
    ):
        traced.side_effect, step = trace, compiled(deep)
        for batch in torch.randn(4, 5):  # each starts at another place in the storage
            step(batch.requires_grad_()).backward()
    assert traced.call_count == 2 and tally(report) == (8, 0, [])
