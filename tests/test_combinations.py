"""Checking leaves a job as it is, whatever set-ups it combines. The benchmark runs many more."""

import gc
import json

import pytest
import torch

from acccheck.base.guard import FAULT_FILE, guard
from benchmarks.combinations import choices, trials
from benchmarks.combinations.job import Job
from benchmarks.combinations.running import Runner, changes, left_in
from tests.backends import why_not_simulated
from tests.forks import needs_fork

# Between them: capture, CUDA graph trees, overflows, draws, effects, checkpoints and offloading.
NUMBERS = [0, 10, 22]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("combinations")) as runner:
        yield runner


def runnable(combination):
    """Where the simulated device cannot be had, the same job runs on CPU tensors."""
    if why_not_simulated():
        return combination | {"device": "interpreter", "mode": "default"}
    return combination | {"device": "cuda"}


@needs_fork
@pytest.mark.parametrize("number", NUMBERS)
def test_a_right_job_is_unchanged_and_verified(runner, number):
    row = trials.right(runner, runnable(choices.combination(number)), number)
    assert not row["trouble"]
    assert row["uncompared"] > 0


@needs_fork
def test_a_planted_fault_fails_and_the_status_is_compared(runner):
    combination = runnable(choices.plain())
    fault = trials.draw_fault(combination, 0)
    fault |= {"kind": "scale", "stage": "post_grad", "backward": False, "node": "tanh"}
    unchecked = runner.unchecked(combination, fault)
    assert 1e-4 < trials.effect(runner.unchecked(combination), unchecked) < 0.1
    checked = runner.checked(combination, fault, ACCCHECK_ON_FAIL="exit")
    assert checked["conclusion"] == "failed"
    assert checked["bits"] == unchecked["bits"]
    assert list(changes(combination, unchecked, checked)) == ["status"]


def harmless(module, x, kept):
    return module(x)


def runs_it_again(module, x, kept):
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        module(x)
    return module(x)


def runs_its_backward_again(module, x, kept):
    with torch.random.fork_rng(devices=[]):
        torch.autograd.grad(module(x)[0].sum(), x)
    return module(x)


def draws_a_number(module, x, kept):
    outputs = module(x)
    torch.rand(())
    return outputs


def nudges_a_gradient(module, x, kept):
    x.register_hook(lambda gradient: gradient.nextafter(gradient * 2))
    return module(x)


def leaks_the_input(module, x, kept):
    kept.append(x.detach())
    return module(x)


def holds_the_input_until_the_backward(module, x, kept):
    outputs, held = module(x), x.detach()
    outputs[0].grad_fn.metadata["held"] = held
    return outputs


def leaves_a_copy_in_a_cycle(module, x, kept):
    cycle = [x.detach().clone()]
    cycle.append(cycle)
    return module(x)


def swallows_an_error(module, x, kept):
    with guard("meddling"):
        raise KeyError("a planted error")
    return module(x)


@pytest.fixture
def seen_with(tmp_path, monkeypatch):
    """Runs a job in this process and without compiling, with `meddle` round each model call."""

    def run(combination, meddle):
        folder, kept = tmp_path / str(len(list(tmp_path.iterdir()))), []
        folder.mkdir()
        monkeypatch.setenv(FAULT_FILE, str(folder / "faults"))
        job = Job(combination, lambda module, *_, **__: lambda x: meddle(module, x, kept))
        gc.collect()
        (folder / "seen.json").write_text(json.dumps(job.run()))
        (folder / "log").touch()
        return left_in(folder) | {"status": 0}

    gc.freeze()  # so that the job's collections need not walk what other tests have left
    yield run
    gc.enable()


@pytest.mark.parametrize(
    ("meddle", "set_ups", "kind", "example"),
    [
        (runs_it_again, {"custom_op": "forward"}, "counts", "custom op: 10, not 5"),
        (runs_it_again, {"collective": "forward"}, "counts", "collective: 10, not 5"),
        (runs_it_again, {"writes": "average"}, "bits", "step 0, 0.average"),
        (runs_its_backward_again, {"custom_op": "backward"}, "counts", "custom op: 10, not 5"),
        (runs_its_backward_again, {"collective": "backward"}, "counts", "collective: 10, not 5"),
        (runs_its_backward_again, {"writes": "in backward"}, "bits", "step 0, 0.average"),
        (draws_a_number, {}, "bits", "step 0, RNG state"),
        (nudges_a_gradient, {}, "bits", "step 0, gradient of gain"),
        (leaks_the_input, {}, "alive", "after step 0"),
        (holds_the_input_until_the_backward, {"offload": "own hooks"}, "alive", "after forward"),
        (leaves_a_copy_in_a_cycle, {}, "garbage", "5, not 0"),
        (swallows_an_error, {}, "error of acccheck", "a planted error"),
    ],
)
def test_each_kind_of_harm_shows(seen_with, meddle, set_ups, kind, example):
    combination = choices.plain(**set_ups)
    unchecked = seen_with(combination, harmless)
    assert not changes(combination, unchecked, seen_with(combination, harmless))
    found = changes(combination, unchecked, seen_with(combination, meddle))
    assert list(found) == [kind]
    assert example in found[kind]


def test_only_a_compared_call_may_hold_its_input(seen_with):
    combination = choices.plain(outer_checkpoint="yes")
    unchecked = seen_with(combination, harmless)
    checked = seen_with(combination, holds_the_input_until_the_backward)
    checked["forwards"] = dict.fromkeys(checked["forwards"], True)
    assert not changes(combination, unchecked, checked)
    checked["forwards"]["step 3, after forward 0"] = False
    assert list(changes(combination, unchecked, checked)) == ["alive"]


def test_a_job_that_torch_cannot_run_does_not_count(runner, monkeypatch):
    monkeypatch.setattr(runner, "unchecked", lambda *_: {"status": 1, "error": "it raised"})
    for trial in (trials.right, trials.with_fault):
        assert "conclusion" not in trial(runner, choices.plain(), 0)


def test_every_value_is_drawn_and_an_override_changes_no_other():
    drawn = [choices.combination(number) for number in range(300)]
    for name, values in choices.CHOICES.items():
        assert {combination[name] for combination in drawn} == set(values)
    for number, combination in enumerate(drawn):
        assert choices.combination(number, mask="inside") == combination | {"mask": "inside"}
    with pytest.raises(ValueError, match="draw is one of"):
        choices.combination(0, draw="dice")
