"""Recording leaves alone what the program's other threads share with it."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from acccheck.trace import graph_recorder
from acccheck.trace.record import record, record_shapes
from acccheck.trace.recorder import PrivateDraws


def taped(function, x):
    outputs, tape = record(lambda x: (function(x),), [x])
    return outputs[0], tape.random


def traced(function, x):
    run = graph_recorder.record(lambda values: {"output 0": function(values["x"])}, {"x": x})
    assert run.error is None
    return run.outcome.values["output 0"], bool(run.random)


def shapes_only(function, x):
    record_shapes(lambda x: (function(x),), [x])


def on_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.mark.parametrize("recorder", [taped, traced])
@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.rand(3, device=x.device) + torch.rand(3, device=x.device),
        lambda x: torch.randn_like(x),
        lambda x: torch.randint(2, 9, (3,), device=x.device),
        lambda x: torch.randperm(9, device=x.device),
        lambda x: x.clone().uniform_(),
        lambda x: torch.multinomial(x, 2),
        lambda x: F.rrelu(-x, training=True),
        lambda x: inductor_prims.seeds(2, x.device),
        lambda x: inductor_prims.random([3], x.long()[0], "randn"),
        lambda x: inductor_prims.randint(0, 99, [3], x.long()[0]),
    ],
)
def test_a_draw_gets_eagers_numbers_and_moves_no_generator(recorder, draw):
    x = torch.ones(8)
    drawn, is_random = recorder(draw, x)
    assert is_random
    assert torch.equal(drawn, draw(x))


def test_private_dropout_scales_what_it_keeps():
    state = torch.get_rng_state()
    with PrivateDraws():
        result, mask = torch.native_dropout(torch.ones(1000), 0.75, True)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(result, mask * 4.0)
    assert 150 < mask.sum() < 350


@pytest.mark.parametrize("recorder", [taped, traced])
def test_what_another_thread_draws_meanwhile_is_not_drawn_again(recorder):
    drawn = []

    def program(x):
        noise = torch.rand(2)
        on_another_thread(lambda: drawn.append(torch.rand(()).item()))
        return x + noise + torch.rand(2)

    torch.manual_seed(0)
    recorder(program, torch.ones(2))
    drawn.append(torch.rand(()).item())
    torch.manual_seed(0)
    assert drawn == [torch.rand(()).item(), torch.rand(()).item()]


@pytest.mark.parametrize("recorder", [taped, traced, shapes_only])
def test_another_thread_does_not_see_a_dispatch_mode(recorder):
    seen = []

    def program(x):
        y = x + 1
        on_another_thread(lambda: seen.append(is_in_torch_dispatch_mode()))
        return y

    recorder(program, torch.ones(2))
    assert seen == [False]


def test_a_compiled_function_is_recorded_op_by_op():
    calls = []

    def backend(module, _):
        return lambda *args: calls.append(1) or module(*args)

    compiled, x = torch.compile(lambda x: x.sin(), backend=backend), torch.ones(2)
    compiled(x)
    tape = record(lambda x: (compiled(x),), [x])[1]
    assert [step.name for step in tape.steps] == ["sin"]
    assert len(calls) == 1
