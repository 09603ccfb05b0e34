"""What the runs of a program come to. They share this process, and few of them need Inductor."""

import contextlib
import itertools
import runpy
import time
from collections import OrderedDict
from pathlib import Path

import numpy
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn

import acccheck
from acccheck.report.conclusion import Conclusion
from tests import cases
from tests.program.in_process import against_eager, calls_of

SCRIPTS = Path(cases.__file__).with_name("scripts")


@pytest.fixture
def against(tmp_path):
    return lambda program, **options: against_eager(program, tmp_path / "runs", **options)


def blame(report):
    (failure,) = report.failures
    return failure.details["stage"], failure.invocation, failure.details["differences"][0]


def conclusion(report):
    return Conclusion.of(report).name


def gaps(report):
    return " ".join(Conclusion.of(report).missing)


def traced(graph, inputs):
    """A backend for the real run that costs nothing."""
    return graph


def altering(change):
    """A backend for the real run, which gets the graph's outputs wrong in the way given."""
    return lambda graph, _: lambda *args: change(*graph(*args))


def on_dynamo(program):
    """The same program, where the real run needs no Inductor."""

    def run():
        original = torch.compile
        torch.compile = lambda fn, **options: original(fn, **{"backend": traced, **options})
        program()

    return run


@pytest.mark.parametrize("name", cases.names("trace") + cases.names("autograd"))
def test_a_case_gets_its_blame(against, name):
    case = cases.load(name)
    found, outputs = against(on_dynamo(calls_of(case))), []
    for backend in (None, "aot_eager"):
        torch.compiler.reset()
        fn = torch.compile(case.fn, backend=backend, **case.COMPILE) if backend else case.fn
        outputs.append([result(case, fn, args) for args in case.inputs()])
    if all(map(torch.equal, *outputs)):
        pytest.skip("this torch does not have the bug")
    assert blame(found)[0] == {"trace": "dynamo", "autograd": "aot_autograd"}[case.KIND]
    assert name in found.failures[0].source


def result(case, fn, args):
    value = fn(*args)
    return torch.autograd.grad(value.sum(), args[0])[0] if hasattr(case, "BACKWARD") else value


@pytest.mark.parametrize(
    ("name", "stage", "said"),
    [
        ("closure_counter_lost", "dynamo", "<steps>['taken'] is 0, and 1 in eager"),
        ("late_forward_hook_ignored", "dynamo", "the result"),
        ("hook_on_returned_intermediate", "aot_autograd", "the gradient of args[0]"),
        ("autocast_leaks_into_backward", "aot_autograd", "the gradient of args[1]"),
        ("unused_head_decays", "aot_autograd", "of zeros, and None in eager"),
        ("queued_tensor_overwritten", "inductor", "<KEPT>[0]"),
    ],
)
def test_a_script_gets_its_blame(against, capsys, name, stage, said):
    def program():
        runpy.run_path(f"{SCRIPTS}/{name}.py", run_name="__main__")

    found = against(program if stage == "inductor" else on_dynamo(program))
    if not found.failures:  # only a run with nothing of ours in it may excuse that
        capsys.readouterr()
        torch.compiler.reset()
        program()
        assert capsys.readouterr().out.split() == ["same"]
        pytest.skip("this torch does not have the bug")
    assert blame(found)[0] == stage and said in blame(found)[2]


@pytest.mark.parametrize(
    "name",
    [
        "benign_floor_cos_half",
        "benign_inverse_singular",
        "benign_sum_overflows",
        "nan_sign_through_copysign",
    ],
)
def test_numbers_that_rounding_may_set_far_apart_are_left_out(against, name):
    case = cases.load(name)
    found = against(calls_of(case))
    torch.compiler.reset()
    (args,) = case.inputs()
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(torch.compile(case.fn)(*args), case.fn(*args), equal_nan=True)
        pytest.skip("compiled and eager agree on this machine")
    assert not found.failures and "1 of 1 call left out" in gaps(found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_that_grows_over_many_steps_raises_no_alarm(against, dtype):
    def program():
        # The norm leaves the bias before it a gradient of pure noise, which Adam blows up.
        layer = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16, affine=False)).to(dtype)
        optimizer = torch.optim.AdamW(layer.parameters(), lr=0.05)
        model, step = torch.compile(layer), torch.compile(lambda: optimizer.step())
        for _ in range(10):
            model(torch.randn(10, 16, dtype=dtype)).sin().mean().backward()
            step()
            optimizer.zero_grad()

    found = against(on_dynamo(program))
    assert conclusion(found) in ("verified", "partial")
    assert sum(graph.passed for graph in found.graphs) >= 2


def wrong_when_compiled(fault, dtype=torch.float32):
    """A function that is right in its first two calls."""

    def fn(x, state):
        if state["calls"] == 2 and torch.compiler.is_compiling():
            x = fault(x, state)
        state["calls"] += 1
        return x * 2

    def program():
        compiled = torch.compile(fn, backend=traced)
        state = {"calls": 0, "table": OrderedDict(a=1, b=2)}
        for _ in range(4):
            compiled(torch.randn(5000, dtype=dtype), state)

    return program


def reorder(x, state):
    state["table"] = OrderedDict(b=2, a=1)
    return x


def tag(x, state):
    x.scale = 2
    return x


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda x, state: x.roll(13), "Sample values: [flat index 0: actual="),
        (lambda x, state: x * 1.001, "differs by about"),
        (lambda x, state: x.double(), "is float64 [5000], and float32 [5000] in eager"),
        (lambda x, state: x.add_(1) - 1, "args[0] (float32 [5000]) differs"),
        (reorder, "is the keys 'b', 'a', and the keys 'a', 'b' in eager"),
        (tag, "args[0].scale is 2, and missing in eager"),
    ],
)
def test_the_first_wrong_call_is_named(against, fault, said):
    stage, call, difference = blame(against(wrong_when_compiled(fault)))
    assert (stage, call) == ("dynamo", 3) and said in difference


def test_unrelated_16_bit_values_are_far_apart(against):
    program = wrong_when_compiled(lambda x, state: x.flip(0), torch.bfloat16)
    assert blame(against(program))[:2] == ("dynamo", 3)


def test_a_fault_after_the_runs_have_drifted_apart_is_found(against):
    def program():
        weight = torch.ones(100)
        nudge = torch.compile(lambda: weight.add_(1e-6 * torch.compiler.is_compiling()))
        scale = torch.compile(lambda: weight * (2 + torch.compiler.is_compiling()))
        nudge(), scale()

    assert blame(against(on_dynamo(program)))[:2] == ("dynamo", 2)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda a, b: (a, b.flip(0)), "the result[1] (float32 [64], which requires grad) differs"),
        (lambda a, b: (a, a), "the memory of the result[1] is that of the very tensor"),
        (lambda a, b: (a, a[:]), "is shared with the result[0], and its own in eager"),
        (lambda a, b: (a, b.detach()), "is float32 [64], and float32 [64], which requires grad"),
        (lambda a, b: (a, b[64]), "it raises IndexError, and eager returns"),
        (lambda a, b: (a, b + (b - b.detach())), "the gradient of args[0] of call 1"),
    ],
)
def test_the_real_run_is_compared(against, change, said):
    def program():
        fn = torch.compile(lambda x: (x.sin(), x.sin()), backend=altering(change))
        with contextlib.suppress(IndexError):
            sum(fn(torch.randn(64, requires_grad=True))).sum().backward()

    stage, _, difference = blame(against(program))
    assert stage == "backend" and said in difference


def test_numbers_that_the_whole_graph_check_has_passed_are_undecided(against):
    def behind_its_back(graph, inputs):
        compiled = torch._inductor.compile_fx.compile_fx(graph, inputs)
        return lambda *args: [-result for result in compiled(*args)]

    def program():
        torch.compile(lambda x: x + 1, backend=behind_its_back)(torch.ones(3))

    found = against(program, checked=True)
    assert conclusion(found) == "undecided"
    assert "the whole-graph check passed that very call" in found.graphs[-1].differences[0]


def test_the_real_runs_own_random_stream_is_no_fault_and_is_noted(against):
    def program():
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
        optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model)
        for _ in range(3):
            compiled(torch.randn(4, 8)).square().sum().backward()
            optimizer.step()

    found = against(program)
    assert conclusion(found) == "verified"
    assert "in 3 calls the real run's numbers" in found.graphs[-1].notes[0]


def test_a_random_draw_does_not_pass_off_more_than_numbers(against):
    def program():
        fn = torch.compile(lambda x: x + torch.rand(3), backend=altering(lambda y: (y[:2],)))
        fn(torch.ones(3))

    assert "1 of 1 call left out" in gaps(against(program))


class Counter:
    __slots__ = ("count",)


def counts_in_a_slot():
    (counter := Counter()).count = 0

    def fn(x):
        counter.count += 1 + torch.compiler.is_compiling()
        return x + 1

    torch.compile(fn)(torch.ones(3))


def hook_that_only_collects():
    net, seen = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), []
    net[0].register_forward_hook(lambda *_: seen.append(torch.compiler.is_compiling()))
    torch.compile(net)(torch.ones(4))


def hidden_and_loss():
    x = torch.randn(8, requires_grad=True)
    return torch.compile(lambda x: (h := x.tanh(), h.square().sum()))(x)


def retains_a_gradient():
    hidden, loss = hidden_and_loss()
    hidden.retain_grad()
    loss.backward()


def asks_for_a_gradient():
    hidden, loss = hidden_and_loss()
    torch.autograd.grad(loss, hidden, allow_unused=True)


@pytest.mark.parametrize(
    ("program", "said"),
    [
        (counts_in_a_slot, "<counter>.count is 2, and 1 in eager"),
        (hook_that_only_collects, "<seen>[0] is True, and False in eager"),
        (retains_a_gradient, "the gradient of the result[0] of call 1 is None"),
        (asks_for_a_gradient, "the gradient of input 0 of autograd.grad is None"),
    ],
)
def test_state_and_gradients_count_wherever_they_lie(against, program, said):
    assert said in blame(against(on_dynamo(program)))[2]


def test_a_retained_gradient_is_blamed_on_the_call_that_made_the_tensor(against):
    def program():
        hidden, loss = hidden_and_loss()
        hidden.retain_grad()
        hidden_and_loss()
        loss.backward()

    (failure,) = against(on_dynamo(program)).failures
    assert failure.invocation == 1


def test_a_lost_tangent_counts(against):
    tangents = []

    def loses_tangent():
        fn = torch.compile(lambda x: x.detach() * 1 if torch.compiler.is_compiling() else x * 1)
        with forward_ad.dual_level():
            result = fn(forward_ad.make_dual(torch.ones(3), torch.ones(3)))
            tangents.append(forward_ad.unpack_dual(result).tangent)

    found = against(on_dynamo(loses_tangent))
    if all(tangent is not None for tangent in tangents):
        pytest.skip("this torch does not trace a call on dual tensors")
    assert "the tangent of the result" in blame(found)[2]


def test_a_lost_exception_counts(against):
    def swallows():
        fn = torch.compile(lambda x: x if torch.compiler.is_compiling() else x[9])
        with contextlib.suppress(IndexError):
            fn(torch.ones(3))

    assert "eager raises IndexError" in blame(against(on_dynamo(swallows)))[2]


def numpy_draws():
    torch.compile(lambda x: x + torch.from_numpy(numpy.random.rand(3)))(torch.ones(3))


def dropout_that_is_off():
    torch.compile(lambda x: (x + 1, nn.functional.dropout(x, training=False)))(torch.ones(3))


def result_that_feeds_another_call():
    x = torch.randn(8, requires_grad=True)
    hidden, penalty = torch.compile(lambda x: (h := x.tanh(), h.square().sum()))(x)
    (torch.compile(lambda h: h.sum())(hidden) + penalty).backward()


def checkpoint_round_a_call():
    fn = torch.compile(lambda x: x.sin().cos() + 1)
    x = torch.randn(8, requires_grad=True)
    torch.utils.checkpoint.checkpoint(fn, x, use_reentrant=False).sum().backward()


def uninitialized_result():
    torch.compile(lambda x: (x + 1, torch.empty(100)))(torch.ones(3))


def lazy_module():
    model = torch.compile(nn.LazyLinear(4))
    model(torch.randn(3)), model(torch.randn(3))


def transform_after_a_call():
    torch.func.grad(torch.sum)(torch.compile(lambda x: x + 1)(torch.ones(3)))


def hidden_choice_in_16_bits():
    fn = torch.compile(lambda x: x[x.argmax()], backend=altering(lambda y: (-y,)))
    fn(torch.randn(9, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "program",
    [
        numpy_draws,
        dropout_that_is_off,
        result_that_feeds_another_call,
        checkpoint_round_a_call,
        uninitialized_result,
        lazy_module,
        transform_after_a_call,
        hidden_choice_in_16_bits,
    ],
)
def test_what_a_compiler_is_free_to_change_is_no_fault(against, program):
    assert conclusion(against(on_dynamo(program))) not in ("failed", "undecided")


@pytest.mark.parametrize("way", ["course", "argument", "state", "inside", "loss"])
@pytest.mark.parametrize("slow_run", [3, 4], ids=["extra run", "real run"])
def test_the_clock_is_never_a_failure(against, way, slow_run):
    """The pause stands for a compilation, which eager runs do not make."""
    runs = itertools.count(1)

    def program():
        is_late, state = slow_run <= next(runs) <= 4, nn.Module()
        state.elapsed, deadline = 1.0 + is_late, time.time() + (-100 if is_late else 100)
        x = torch.ones(3, requires_grad=True)
        if way == "course":
            torch.compile(torch.sin if is_late else torch.cos)(x)
        elif way == "argument":
            torch.compile(lambda x, is_late: x * 2 if is_late else x * 3)(x, is_late)
        elif way == "state":
            torch.compile(lambda x: x * 2 if state.elapsed > 1.5 else x * 3)(x)
        elif way == "inside":
            torch.compile(lambda x: x * 2 if time.time() > deadline else x * 3)(x)
        else:
            (torch.compile(lambda x: x * 2)(x).sum() * state.elapsed).backward()

    assert conclusion(against(on_dynamo(program))) not in ("failed", "verified")


def test_a_time_that_no_code_reads_does_not_hide_a_fault(against):
    def program():
        state = nn.Module()
        state.created, state.scale = time.time(), 2
        torch.compile(lambda x: x * state.scale + torch.compiler.is_compiling())(torch.ones(3))

    assert blame(against(on_dynamo(program)))[0] == "dynamo"


def test_a_program_that_does_not_repeat_itself_is_undecided(against):
    def program():
        torch.compile(lambda x: x * 2)(torch.from_numpy(numpy.random.default_rng().random(4)))

    found = against(on_dynamo(program))
    assert conclusion(found) == "undecided"
    assert "Two eager runs differ at call 1 (<lambda>)" in found.graphs[-1].differences[0]


@pytest.mark.parametrize("crashing", [1, 3], ids=["eager", "aot_eager"])
@pytest.mark.parametrize("crashes", [True, False], ids=["crash", "early end"])
def test_calls_that_an_extra_run_did_not_make_are_counted(against, crashing, crashes):
    runs = itertools.count(1)

    def program():
        fn, is_short = torch.compile(lambda x: x + 1), next(runs) == crashing
        for _ in range(1 if is_short else 10):
            fn(torch.ones(3))
        if is_short and crashes:
            raise FileExistsError("checkpoint_0")

    found = against(on_dynamo(program))
    assert conclusion(found) == "partial" and "9 of 10 calls left out" in gaps(found)
    assert ("after 1 call: FileExistsError: checkpoint_0" in gaps(found)) == crashes


def test_saving_a_tensor_does_not_warn_of_our_hook(against, tmp_path, recwarn):
    def program():
        model = nn.Linear(2, 2)
        torch.compile(model)(torch.ones(2)).sum().backward()
        torch.save(model.weight, tmp_path / "weight.pt")

    assert conclusion(against(on_dynamo(program))) == "verified"
    assert not [warning for warning in recwarn if "hook" in str(warning.message)]


@pytest.mark.cuda
def test_training_on_a_device_agrees(against):
    def program():
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        compiled = torch.compile(model, mode="reduce-overhead")
        step = torch.compile(lambda: optimizer.step())
        for _ in range(4):
            optimizer.zero_grad()
            compiled(torch.randn(4, 8, device="cuda")).square().sum().backward()
            step()

    found = against(program)
    assert conclusion(found) == "verified", (found.failures, gaps(found))


def test_check_sees_the_order_of_a_container_and_the_state_of_a_closure():
    steps = {"taken": 0}

    def fn(x, table):
        steps["taken"] += not torch.compiler.is_compiling()
        table["a" if torch.compiler.is_compiling() else "b"] = 1
        return x + 1

    (failure,) = acccheck.check(fn, torch.ones(3), {}).failures
    assert failure.name == "dynamo" and steps == {"taken": 0}
    assert "<steps>['taken'] is 0, and 1" in failure.message and "the keys 'a'" in failure.message
