"""Graphs with what real jobs have in them: each ends verified, and a faulty pass is named."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import acccheck
from acccheck.replay import graph_replay
from benchmarks.passes import setups
from tests.backends import INTERPRETER, on
from tests.harness import uncached

aten = torch.ops.aten


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        first, middle, last = self.layers
        return last(middle(first(x).sin()).erf())


def scaling(op, factor):
    """A pass that multiplies the first result of this op."""

    def wrong_pass(graph):
        for node in graph.find_nodes(op="call_function", target=op)[:1]:
            with graph.inserting_after(node):
                scaled = graph.call_function(aten.mul.Tensor, (node, factor))
            scaled.meta.update(node.meta)
            node.replace_all_uses_with(scaled)
            scaled.update_arg(0, node)

    return wrong_pass


def train(setup, wrong=None, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    model, x = Network().to(dtype), torch.randn(4, 16, dtype=dtype, requires_grad=True)
    options = {"post_grad_custom_post_pass": wrong} if wrong else {}
    try:
        restoring = torch._dynamo.config.patch(capture_scalar_outputs=False)
        with restoring, uncached(), acccheck.checking(**settings) as report:
            setups.SETUPS[setup](model.layers[:2])
            dynamic = setup == "symbolic_float"
            torch.compile(model, options=options, dynamic=dynamic)(x).square().sum().backward()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
            setups.mesh.cache_clear()
    return report


NAMES = [name for name in setups.SETUPS if name not in ("plain", "torchao")]


@on(INTERPRETER)
@pytest.mark.parametrize("setup", NAMES)
def test_a_right_step_is_verified(backend, setup):
    report = train(setup, dtype=torch.bfloat16)
    assert report.conclusion == "verified", str(report)
    assert {graph.share for graph in report.graphs if graph.compared} == {1.0}


@on(INTERPRETER)
@pytest.mark.parametrize("setup", NAMES)
def test_a_faulty_pass_is_named_and_its_dump_replays(backend, setup):
    backward = bool(NAMES.index(setup) % 2)
    report = train(setup, scaling(aten.cos.default if backward else aten.erf.default, 1.002))
    (failure,) = report.failures
    assert (failure.name, failure.details["backward"]) == ("post_grad", backward), str(report)
    assert "wrong_pass" in failure.culprit and "test_real_jobs.py" in failure.source
    assert graph_replay.main((report.folder / failure.script).parent, []) == 1


calls = []


@torch.library.custom_op("acccheck_test::counted", mutates_args=("total",))
def counted(x: torch.Tensor, total: torch.Tensor, step: float) -> torch.Tensor:
    calls.append(step)
    total.add_(step)
    return x + total


counted.register_fake(lambda x, total, step: torch.empty_like(x))


def with_effects(x, total):
    return F.dropout(counted(x.sin(), total, 1.0), 0.25).erf()


def three_calls(wrong):
    torch.manual_seed(0)
    torch.compiler.reset()
    calls.clear()
    step = torch.compile(with_effects, options={"post_grad_custom_post_pass": wrong})
    total = torch.zeros(8)
    with uncached():
        return [step(torch.randn(8), total) for _ in range(3)], total, torch.get_rng_state()


@on(INTERPRETER)
def test_no_effect_runs_twice_and_results_keep_their_bits(backend):
    wrong = scaling(aten.erf.default, 1.01)
    plain = three_calls(wrong)
    with acccheck.checking() as report:
        checked = three_calls(wrong)
    assert len(calls) == 3 and [failure.name for failure in report.failures] == ["post_grad"]
    torch.testing.assert_close(checked, plain, rtol=0, atol=0)


def other_number(old, new):
    def wrong_pass(graph):
        for node in graph.nodes:
            node.args, node.kwargs = tree_map_only(
                float, lambda number: new if number == old else number, (node.args, node.kwargs)
            )

    return wrong_pass


@on(INTERPRETER)
@pytest.mark.parametrize(
    ("old", "new", "text"), [(1.0, 2.0, "argument step of acccheck_test::counted"), (0.25, 0.9, "")]
)
def test_the_scalars_of_effects_and_draws_are_compared(backend, old, new, text):
    with acccheck.checking() as report:
        three_calls(other_number(old, new))
    (failure,) = report.failures
    assert "wrong_pass" in failure.culprit and text in failure.message


@on(INTERPRETER)
@pytest.mark.parametrize("wrong", [False, True])
def test_a_users_triton_kernel_is_served(backend, wrong):
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, target, BLOCK: tl.constexpr):
        places = tl.arange(0, BLOCK)
        tl.store(target + places, tl.load(source + places) * 2)

    def function(x):
        y = torch.empty_like(x)
        double[(1,)](x.sin(), y, BLOCK=16)
        return y.erf()

    options = {"post_grad_custom_post_pass": scaling(aten.sin.default, 1.002)} if wrong else {}
    with uncached(), acccheck.checking() as report:
        torch.compile(function, options=options)(torch.randn(16))
    assert [failure.name for failure in report.failures] == ["post_grad"] * bool(wrong), str(report)
    assert any(graph.compared for graph in report.graphs)


@on(INTERPRETER)
def test_a_fault_below_bfloat16_rounding_is_found_in_float32(backend):
    report = train("plain", scaling(aten.erf.default, 1.001), torch.bfloat16)
    (failure,) = report.failures
    assert "wrong_pass" in failure.culprit and "run in float32" in failure.message
    assert graph_replay.main((report.folder / failure.script).parent, []) == 1


def deep(x, weights):
    for weight in weights:
        x = x + F.dropout((x @ weight).sin(), 0.1)
    return x


@on(INTERPRETER)
@pytest.mark.parametrize("wrong", [None, "sin", "cos"])
def test_activations_of_many_times_the_cap_are_compared_in_one_call(backend, wrong):
    torch.manual_seed(0)
    x = torch.randn(256, 8, requires_grad=True)
    weights = [nn.Parameter(torch.randn(8, 8) / 16) for _ in range(24)]
    options = {"post_grad_custom_post_pass": wrong and scaling(getattr(aten, wrong).default, 1.002)}
    # Eager saves three tensors of x's size for each layer.
    with uncached(), acccheck.checking(max_memory=16 * x.nbytes, kernels="none_") as report:
        torch.compile(deep, options=options)(x, weights).sum().backward()
    assert len(report.failures) == bool(wrong), str(report)
    assert wrong or [graph.share for graph in report.graphs if graph.part_of] == [1, 1], str(report)


@on(INTERPRETER)
def test_an_optimizer_that_does_not_fit_is_compared_over_several_calls(backend):
    def update(weights, gradients):
        torch._foreach_add_(weights, gradients, alpha=-0.1)

    weights, gradients = ([torch.randn(1024) for _ in range(8)] for _ in range(2))
    shares = []
    with acccheck.checking(max_memory=5 * weights[0].nbytes, kernels="none_") as report:
        step = torch.compile(update)
        for _ in range(4):
            step(weights, gradients)
            shares += [graph.share for graph in report.graphs if graph.part_of]
    assert shares == [0.25, 0.5, 0.75, 1.0] and not report.failures, str(report)


def test_a_dropout_that_is_switched_off_may_return_a_copy():
    def idle(x):
        doubled = x * 2
        return F.dropout(x, training=False), doubled, F.dropout(doubled, p=0.0).view(-1)

    with acccheck.checking() as report:
        torch.compile(idle)(torch.randn(2, 4))
    assert report.conclusion == "verified"
