"""The check around real calls: what it covers, and what it leaves as it was."""

import contextlib
from unittest import mock

import pytest
import torch
import torch._inductor.compile_fx as inductor
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import acccheck
from acccheck.base.skips import Reason
from acccheck.graph_check import beside, call_comparison, not_finite, schedule
from acccheck.graphs import call
from acccheck.hooks import whole_graph
from acccheck.replay import graph_replay
from tests.graph_check.programs import checking, replacing, tally, without_codegen
from tests.harness import uncached

aten = torch.ops.aten


def doubled_gradients(outputs, _, is_backward):
    return [None if value is None else value * 2 for value in outputs] if is_backward else outputs


def compiled(fn, tamper=None, **options):
    return torch.compile(fn, backend=without_codegen(tamper), **options)


def training_run(backend):
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.25))
    heard = []
    model[0].weight.register_hook(lambda gradient: heard.append(gradient.clone()))
    step = torch.compile(lambda x: (model(x), model[0](x).sin()), backend=backend, dynamic=True)
    inputs = [torch.randn(rows, 4, requires_grad=True) for rows in (6, 7)]
    with torch.autograd.graph.save_on_cpu():
        outputs = [output for x in inputs for output in step(x)]
    sum(output.sum() for output in outputs).backward()
    tensors = [*inputs, *model.parameters(), *model.buffers()]
    versions = [tensor._version for tensor in tensors]
    counts = [counters["stats"]["unique_graphs"], counters["aot_autograd"]["total"]]
    gradients = [tensor.grad for tensor in tensors]
    return outputs, tensors, gradients, heard, versions, counts, torch.get_rng_state()


def test_a_run_is_the_same_with_checking_even_when_it_is_blamed():
    backend = without_codegen(
        post_grad_custom_post_pass=replacing(aten.sin.default, aten.cos.default)
    )
    with uncached():
        plain = training_run(backend)
    with checking() as report:
        checked = training_run(backend)
    assert [failure.name for failure in report.failures] == ["post_grad"]
    torch.testing.assert_close(checked, plain, rtol=0, atol=0)


def updates_its_input(x, y):
    y.add_(x.sin())
    return y * 2


def views_of_an_intermediate(x, y):
    product = x * y
    return product[0], product[1:].t()


def recomputes(x, y):
    return checkpoint(lambda a: (a * y).sin(), x, use_reentrant=False)


def branches(x, y):
    return torch.cond(x.sum() > 0, lambda a, b: a * b, lambda a, b: a - b.sin(), (x, y))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "fn",
    [
        updates_its_input,
        views_of_an_intermediate,
        recomputes,
        branches,
        lambda x, y: (Square.apply(x), x * y, x[0]),
    ],
)
@pytest.mark.parametrize("tamper", [None, doubled_gradients])
def test_gradients_are_compared_when_the_program_asks_for_them(fn, tamper):
    x, y = (torch.randn(3, 3, requires_grad=True) for _ in range(2))
    with checking() as report:
        step = compiled(fn, tamper)
        step(x, y * 1)
        assert tally(report) == (1, 0, [])
        outputs = step(x, y * 1)
        (outputs[0] if isinstance(outputs, tuple) else outputs).sum().backward()
    assert tally(report) == ((2, 1, []) if tamper else (3, 0, []))
    assert all(failure.details["backward"] for failure in report.failures)


@pytest.mark.parametrize(
    "mode",
    [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")],
)
def test_a_wrong_pass_is_found_in_every_mode(mode):
    layer = nn.Linear(4, 4)
    wrong = replacing(aten.sin.default, aten.cos.default)
    with checking() as report, mode():
        backend = without_codegen(post_grad_custom_post_pass=wrong)
        torch.compile(lambda x: layer(x).tanh(), backend=backend)(torch.randn(2, 4))
        assert tally(report) == (1, 0, [])
        torch.compile(lambda x: layer(x).sin(), backend=backend)(torch.randn(2, 4))
    assert [failure.name for failure in report.failures] == ["post_grad"]


def test_overlapping_inputs_with_history_are_blamed_but_their_gradients_skipped():
    wrong = replacing(aten.sin.default, aten.cos.default)
    pool = torch.randn(9, requires_grad=True) * 1
    with checking() as report:
        backend = without_codegen(post_grad_custom_post_pass=wrong)
        step = torch.compile(lambda a, b: (a.mul_(2) + b).sin(), backend=backend)
        step(pool[:4], pool[2:6]).sum().backward()
    assert [failure.name for failure in report.failures] == ["post_grad"]
    assert tally(report)[0] == 0 and "gradients cannot be compared" in tally(report)[2][0]


def test_a_gradient_that_the_compiler_cuts_off_is_a_failure():
    def detach_second(graph):
        (add,) = (node for node in graph.nodes if node.target is torch.add)
        with graph.inserting_before(add):
            add.update_arg(1, graph.call_method("detach", (add.args[1],)))

    x, y, unused = (torch.ones(3, requires_grad=True) for _ in range(3))
    for wrong, failures in ((None, 0), (detach_second, 1)):
        with checking() as report:
            step = torch.compile(
                lambda x, y, z: torch.add(x.sin(), y) * (z > 0),
                backend=without_codegen(pre_grad_custom_pass=wrong),
            )
            step(x, y, unused).sum().backward()
        assert tally(report) == (2 - failures, failures, [])
    assert report.failures[0].details["differences"][0].startswith("gradient of l_y_")


def test_of_a_cell_that_is_called_many_times_one_call_waits_for_its_backward():
    state = torch.randn(3, requires_grad=True) * 1
    with checking() as report:
        cell = compiled(lambda x: x.sin())
        for _ in range(32):
            state = cell(state)
        state.sum().backward()
    (graph,) = report.graphs
    assert (graph.calls, graph.compared_calls) == (32, 5)
    assert tally(report) == (graph.compared_calls + 1, 0, [])


def test_new_sizes_are_compared_up_to_a_bound_and_then_new_magnitudes(monkeypatch):
    monkeypatch.setattr(schedule, "PATTERNS", 6)
    monkeypatch.setattr(schedule, "PERIOD", 1000)
    with checking() as report:
        fn = compiled(lambda x: x * x.shape[0], dynamic=True)
        for size in [16, 16, 16, 16, *range(17, 32)]:
            fn(torch.ones(size))
        assert tally(report) == (schedule.FIRST_CALLS + 5, 0, [])
        fn(torch.ones(500))
    assert tally(report) == (schedule.FIRST_CALLS + 6, 0, [])


def wrong_at(*positions):
    return lambda outputs, args, _: [outputs[0] + (args[0].item() in positions)]


@pytest.mark.parametrize(
    ("stages", "wrong"), [(True, range(300, 316)), (True, range(6, 400, 3)), ("ALL", [77])]
)
def test_calls_are_compared_all_through_the_run(stages, wrong):
    with checking(stages=stages) as report:
        step = compiled(lambda x: x * 2, wrong_at(*wrong))
        for position in range(1, 400):
            step(torch.tensor([float(position)]))
    (failure,) = report.failures
    assert failure.invocation in wrong
    compared = report.graphs[0].compared_calls
    assert f"{compared} of 399 calls compared with eager, the last was call" in str(report)
    assert report.graphs[0].last_compared == failure.invocation


def two_losses(x):
    return x.tanh().sum(), x.sin().sum()


def second_loss_in_a_second_backward(step, x):
    first, second = step(x)
    first.backward(retain_graph=True)
    second.backward()


def second_loss_in_two_late_steps(step, x):
    for number in range(1, 8):
        first, second = step(x)
        (first + second * (number in (5, 7))).backward()


def backward_only_in_late_steps(step, x):
    for number in range(1, 7):
        losses = step(x)
        if number > 4:
            sum(losses).backward()


@pytest.mark.parametrize(
    "train",
    [second_loss_in_a_second_backward, second_loss_in_two_late_steps, backward_only_in_late_steps],
)
@pytest.mark.parametrize("is_wrong", [False, True])
def test_each_new_kind_of_backward_is_compared(train, is_wrong):
    wrong = replacing(aten.cos.default, aten.sin.default) if is_wrong else None
    with checking() as report:
        step = torch.compile(two_losses, backend=without_codegen(post_grad_custom_post_pass=wrong))
        train(step, torch.randn(4, requires_grad=True))
    assert report.conclusion == ("failed" if is_wrong else "verified"), str(report)


def test_the_one_block_whose_second_output_is_used_gets_compared(monkeypatch):
    monkeypatch.setattr(schedule, "PERIOD", 1000)
    x = torch.randn(4, requires_grad=True)
    with checking() as report:
        block = compiled(lambda x: (x.tanh(), x.sin().sum()))
        for _ in range(2):
            y, losses = x * 1, []
            for _ in range(7):
                y, loss = block(y)
                losses.append(loss)
            (y.sum() + losses[4]).backward()
    assert report.conclusion == "verified", str(report)


def test_an_output_whose_gradient_was_never_compared_is_a_gap():
    with checking() as report:
        step, x = compiled(two_losses), torch.randn(4, requires_grad=True)
        for number in range(1, 6):
            step(x)[number == 5].backward()
    (missing,) = report.missing
    assert missing.startswith("the backward of two_losses#0/0 from output 1 was never compared")


def test_a_gap_that_is_closed_later_does_not_pass_for_the_forward():
    with checking() as report:
        step = torch.compile(two_losses, backend=without_codegen())
        second_loss_in_two_late_steps(step, torch.randn(4, requires_grad=True))
    compared = [graph.title for graph in report.graphs if graph.compared]
    assert "the backward of two_losses#0/0 from output 1" in compared


def test_later_calls_wait_for_the_budget():
    with checking(budget="0%") as report:
        step = compiled(lambda x: x * 2)
        for _ in range(20):
            step(torch.ones(2))
    assert tally(report) == (1, 0, [])


def test_calls_that_a_budget_passes_over_are_counted_and_pay_for_later_ones(monkeypatch):
    def slow(outputs, *_):
        clock[0] += 1.0
        return outputs

    def now():
        clock[0] += 0.25  # so that every look at a call costs more than a call earns
        return clock[0]

    clock, chosen = [0.0], mock.Mock(wraps=whole_graph._listeners)
    for module in (whole_graph, beside, call_comparison, not_finite):
        monkeypatch.setattr(module, "time", mock.Mock(perf_counter=now))
    monkeypatch.setattr(whole_graph, "_listeners", chosen)
    with checking(budget="10%") as report:
        step = compiled(lambda x: x * 2, slow)
        for _ in range(400):
            step(torch.ones(2))
    (graph,) = report.graphs
    assert graph.calls == 400 and graph.last_compared > 200
    assert chosen.call_count < 200


def test_a_new_offset_is_checked_where_the_graph_can_see_it():
    pool = torch.arange(9.0)
    for fn, checks in [(lambda x: x[::2] + 1, 3), (lambda x: x.as_strided((2,), (2,), 1) + 1, 4)]:
        with checking() as report:
            step = compiled(fn)
            step(pool[:4]), step(pool[:4]), step(pool[:4]), step(pool[1:5])
        assert tally(report) == (checks, 0, [])


def test_large_parameters_are_not_copied_unless_written(monkeypatch):
    monkeypatch.setattr(call, "_COPY_ALL_BYTES", 0)
    weight = nn.Parameter(torch.ones(1000))
    with checking(max_memory=3000) as report, torch.no_grad():
        compiled(lambda x: weight[:10] * x)(torch.ones(10))
        assert tally(report) == (1, 0, [])
        compiled(lambda x: weight.add_(x).sum())(torch.ones(1))
    assert "ACCCHECK_MAX_MEMORY" in tally(report)[2][0]
    with checking() as report, torch.no_grad():
        compiled(lambda x: weight.add_(x).sum())(torch.ones(1))
    assert tally(report) == (1, 0, [])
    assert weight[0] == 3


@torch.library.custom_op("acccheck_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [(lambda x: opaque(x) * 2, "a custom op"), (lambda x: F.dropout(x), "depends on random")],
)
def test_an_effect_that_no_wrapper_has_shown_is_a_skip(fn, reason):
    with checking() as report:
        compiled(fn)(torch.ones(4))
    (graph,) = report.graphs
    assert graph.launches == graph.skipped == 1
    assert reason in next(iter(graph.skip_reasons))


@pytest.mark.parametrize(
    "target",
    [
        "acccheck.hooks.whole_graph.StageCompiler",
        "acccheck.graphs.call.GraphCall.capture",
        "acccheck.graph_check.comparing.compare",
    ],
)
@pytest.mark.plants_fault("planted")
def test_a_fault_of_ours_is_a_skip(target):
    with checking() as report, mock.patch(target, side_effect=KeyError("planted")):
        assert compiled(lambda x: x + 1)(torch.ones(2)).tolist() == [2, 2]
    passed, failed, (reason,) = tally(report)
    assert (passed, failed) == (0, 0) and "acccheck itself failed" in reason


@pytest.mark.plants_fault("planted")
def test_a_mismatch_stands_when_the_stages_cannot_be_rebuilt():
    broken = mock.patch(
        "acccheck.inductor.stage_compiler.StageCompiler.build",
        side_effect=KeyError("planted"),
    )
    with checking() as report, broken:
        compiled(lambda x: x + 1, lambda outputs, *_: [outputs[0] + 1])(torch.ones(2))
    assert [failure.name for failure in report.failures] == ["unknown_stage"]


def test_a_mismatch_that_a_kernel_explains_is_not_reported_again():
    def failing_kernel(outputs, *_):
        acccheck.session.activation.current().failed_launches += 1
        return [outputs[0] + 1]

    with checking() as report:
        compiled(lambda x: x + 1, failing_kernel)(torch.ones(2))
    assert tally(report) == (0, 0, [Reason.GRAPH_EXPLAINED.text()])


def test_on_fail_raise_raises_from_the_backward():
    with checking(on_fail="raise"):
        output = compiled(lambda x: x.sin(), doubled_gradients)(torch.ones(2, requires_grad=True))
        with pytest.raises(acccheck.AccuracyError, match="gradient of l_x_"):
            output.sum().backward()


def test_a_direct_caller_keeps_its_attributes_and_its_module():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    x = torch.randn(4, 3)
    with checking() as report:
        function = without_codegen()(torch.fx.symbolic_trace(model), [x])
        function(x).square().mul(x).sum().backward()
    assert tally(report) == (2, 0, [])
    assert model[1].num_batches_tracked == 1


def test_the_wrapper_can_be_serialized_and_checks_on_a_warm_cache():
    def backend(module, examples):
        made.append(inductor.compile_fx(module, examples))
        return made[-1]

    made = []
    for _ in range(2):
        counters.clear()
        with acccheck.checking() as report:
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(8))
        assert tally(report) == (1, 0, [])
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert all(hasattr(function, "serialize") for function in made)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_training_on_a_gpu(mode):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()).cuda()
    with acccheck.checking() as report:
        step = torch.compile(model, mode=mode)
        for _ in range(4):
            model.zero_grad()
            with torch.autocast("cuda"):
                loss = step(torch.randn(4, 8, device="cuda")).square().sum()
            loss.backward()
    assert tally(report) == (2 * schedule.FIRST_CALLS, 0, [])


@pytest.mark.cuda
def test_a_wrong_gradient_on_a_gpu_is_blamed():
    wrong = replacing(aten.cos.default, aten.sin.default)
    with checking() as report:
        step = torch.compile(
            lambda x: x.sin(), backend=without_codegen(post_grad_custom_post_pass=wrong)
        )
        step(torch.randn(8, device="cuda", requires_grad=True)).sum().backward()
    assert [failure.name for failure in report.failures] == ["post_grad"]


def test_an_output_that_has_lost_its_gradient_fails():
    def function(x, y):
        return x * 2, x.detach(), x.t(), x > 0, y.detach().copy_(x)

    x, y = (torch.randn(3, 3, requires_grad=True) * 1 for _ in range(2))
    with checking() as report:
        outputs = torch.compile(function, backend=without_codegen())(x, y)
    if outputs[-1].requires_grad:
        pytest.skip("this torch keeps the gradient")
    (graph,) = report.graphs
    assert graph.notes == [
        "LOSES A GRADIENT: output 4 requires grad in eager, but not when compiled"
    ]
    (failure,) = report.failures
    assert (failure.name, failure.details["kinds"]) == ("aot_and_decompositions", ["HISTORY"])
    assert graph_replay.main((report.folder / failure.script).parent, []) == 1


def test_other_strides_are_noted_with_their_line():
    def transposed(outputs, *_):
        return [outputs[0].t().contiguous().t()]

    with checking() as report:
        compiled(lambda x: x.sin(), transposed)(torch.ones(2, 3))
    (note,) = report.graphs[0].notes
    assert note.startswith("HAS OTHER STRIDES: output 0, from") and "test_checker.py:" in note
    assert tally(report) == (1, 0, [])


def test_other_strides_of_an_inputs_gradient_are_noted_but_not_a_parameters():
    def transposed(outputs, _, is_backward):
        return [v.t().contiguous().t() if is_backward else v for v in outputs]

    weight = nn.Parameter(torch.ones(2, 3))
    with checking() as report:
        step = compiled(lambda x: x.sin() * weight, transposed)
        step(torch.ones(2, 3, requires_grad=True)).backward(torch.ones(2, 3))
    (note,) = report.graphs[0].notes
    assert note.startswith("HAS OTHER STRIDES: gradient of l_x_")


def test_a_call_that_eager_rejects_fails_and_quotes_eager():
    with checking() as report:
        lenient = {aten.binary_cross_entropy.default: lambda x, y, *rest: (x - y).sum()}
        step = torch.compile(
            F.binary_cross_entropy, backend=without_codegen(decompositions=lenient)
        )
        step(torch.rand(4), torch.full((4,), 2.0))
    (failure,) = report.failures
    assert "should be between 0 and 1" in failure.message
    assert failure.culprit == "aten.binary_cross_entropy.default decomposition"
    assert graph_replay.main((report.folder / failure.script).parent, []) == 1


def test_a_kernel_that_eager_lacks_for_a_float_type_is_a_skip():
    with checking() as report:
        backend = without_codegen(decompositions={aten._pdist_forward.default: lambda x, p=2: x[0]})
        torch.compile(lambda x: F.pdist(x), backend=backend)(torch.rand(3, 3).bfloat16())
    passed, failed, (reason,) = tally(report)
    assert (passed, failed) == (0, 0) and "not implemented for 'BFloat16'" in reason
