"""Runs of one program compared call by call. They share this process, and need no Inductor."""

import contextlib
import runpy
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn

import acccheck
from acccheck.program.comparing import compare
from acccheck.program.recording import Recorder
from acccheck.program.runs import AOT, DYNAMO, PLAIN, Request
from tests import cases

SCRIPTS = Path(cases.__file__).with_name("scripts")


@pytest.fixture
def against(tmp_path):
    def record(program, backend, name):
        torch.compiler.reset()
        (folder := tmp_path / name).mkdir()
        with mock.patch.object(torch, "compile", torch.compile):
            Recorder(Request(backend, str(folder))).install()
            program()
        return folder

    def run(program, backend=DYNAMO):
        folders = record(program, PLAIN, f"for {backend}"), record(program, backend, backend)
        return compare(*folders, values=backend != AOT)

    return run


def calls_of(case):
    def program():
        compiled = torch.compile(case.fn, **case.COMPILE)
        return [compiled(*args) for args in case.inputs()]

    return program


@pytest.mark.parametrize("name", cases.names("trace"))
def test_a_fault_in_tracing_is_found(against, name):
    case = cases.load(name)
    torch.compiler.reset()
    traced = torch.compile(case.fn, backend="eager", **case.COMPILE)
    if all(map(torch.equal, *([fn(*args) for args in case.inputs()] for fn in (case.fn, traced)))):
        pytest.skip("this torch does not have the bug")
    parting = against(calls_of(case)).parting
    assert parting.call["function"] == "fn" and name in parting.call["source"]


@pytest.mark.parametrize(
    ("name", "backend", "said"),
    [
        ("closure_counter_lost", DYNAMO, "<steps>['taken'] is 0, and 1 in eager"),
        ("hook_on_returned_intermediate", AOT, "the gradient of args[0]"),
    ],
)
def test_state_and_gradients_count(against, capsys, name, backend, said):
    parting = against(
        lambda: runpy.run_path(SCRIPTS / f"{name}.py", run_name="__main__"), backend
    ).parting
    if "differs" not in capsys.readouterr().out:
        pytest.skip("this torch does not have the bug")
    assert parting.call["call"] == 1 and said in parting.differences[0]


@pytest.mark.parametrize("backend", [DYNAMO, AOT])
@pytest.mark.parametrize("name", cases.names("benign"))
def test_no_benign_case_parts(against, name, backend):
    assert against(calls_of(cases.load(name)), backend).parting is None


@pytest.mark.parametrize("backend", [DYNAMO, AOT])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_that_grows_over_many_steps_raises_no_alarm(against, backend, dtype):
    def program():
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to(dtype)
        optimizer = torch.optim.AdamW(layer.parameters(), lr=0.05)
        model, step = torch.compile(layer), torch.compile(lambda: optimizer.step())
        for _ in range(30):
            model(torch.randn(2, 5, 16, dtype=dtype)).square().mean().backward()
            step()
            optimizer.zero_grad()

    outcome = against(program, backend)
    assert outcome.parting is None and (outcome.compared or backend == AOT)


def wrong_when_compiled(fault):
    """A function that is right in its first two calls."""

    def fn(x, state):
        if state["calls"] == 2 and torch.compiler.is_compiling():
            x = fault(x, state)
        state["calls"] += 1
        return x * 2

    def program():
        compiled, state = torch.compile(fn), {"calls": 0, "table": OrderedDict(a=1, b=2)}
        for _ in range(4):
            with forward_ad.dual_level():
                compiled(torch.randn(5000), state)

    return program


def reorder(x, state):
    state["table"] = OrderedDict(b=2, a=1)
    return x


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda x, state: x.roll(1), "Sample values: [flat index 0: actual="),
        (lambda x, state: x.double(), "is float64 [5000], and float32 [5000] in eager"),
        (lambda x, state: x.add_(1) - 1, "args[0] (float32 [5000]) differs"),
        (reorder, "is the keys 'b', 'a', and the keys 'a', 'b' in eager"),
    ],
)
def test_the_first_wrong_call_is_named(against, fault, said):
    parting = against(wrong_when_compiled(fault)).parting
    assert parting.call["call"] == 3 and said in parting.differences[0]


def test_a_lost_tangent_counts(against):
    tangents = []

    def loses_tangent():
        fn = torch.compile(lambda x: x.detach() * 1 if torch.compiler.is_compiling() else x * 1)
        with forward_ad.dual_level():
            result = fn(forward_ad.make_dual(torch.ones(3), torch.ones(3)))
            tangents.append(forward_ad.unpack_dual(result).tangent)

    found = against(loses_tangent)
    if all(tangent is not None for tangent in tangents):
        pytest.skip("this torch does not trace a call on dual tensors")
    assert "the tangent of the result" in found.parting.differences[0]


def test_a_lost_exception_counts(against):
    def swallows():
        fn = torch.compile(lambda x: x if torch.compiler.is_compiling() else x[9])
        with contextlib.suppress(IndexError):
            fn(torch.ones(3))

    assert "eager raises IndexError" in against(swallows, AOT).parting.differences[0]


def test_numpys_random_stream_is_no_fault(against):
    def program():
        torch.compile(lambda x: x + torch.from_numpy(numpy.random.rand(3)))(torch.ones(3))

    assert against(program).parting is None


def test_check_sees_the_order_of_a_container_and_the_state_of_a_closure():
    steps = {"taken": 0}

    def fn(x, table):
        steps["taken"] += not torch.compiler.is_compiling()
        table["a" if torch.compiler.is_compiling() else "b"] = 1
        return x + 1

    (failure,) = acccheck.check(fn, torch.ones(3), {}).failures
    assert failure.name == "dynamo" and steps == {"taken": 0}
    assert "<steps>['taken'] is 0, and 1" in failure.message and "the keys 'a'" in failure.message
