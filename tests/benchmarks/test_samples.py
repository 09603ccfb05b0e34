"""The benchmark on PyTorch's samples must not flatter us. Nothing is compiled here."""

from concurrent.futures.process import BrokenProcessPool

import torch

from benchmarks.samples import evidence, tables, trial
from benchmarks.samples.__main__ import Runner
from benchmarks.samples.draw import Sample
from benchmarks.samples.trial import Trial

A, B, C = (Sample("op", name, "float32", 0) for name in ("sin", "cos", "nn.functional.avg_pool1d"))


class FakeWorker:
    """`checked` and `unchecked` say what happens to a list of samples."""

    def __init__(self, checked, unchecked=lambda samples: "", confirm=""):
        self._jobs = {
            trial.refusal: lambda sample: "",
            trial.checked: lambda samples, _: Trial(list(map(str, samples)), **checked(samples)),
            trial.unchecked: unchecked,
            trial.confirm: lambda sample: confirm,
        }

    def call(self, _timed, function, *args):
        return self._jobs[function](*args), 0.0


def figures(tmp_path, **behaviour):
    return tables.figures(Runner(FakeWorker(**behaviour), tmp_path).run([A, B, C]))


def failing(sample):
    return lambda samples: {"failures": ["kernel"]} if sample in samples else {}


def crashing(samples):
    if B in samples:
        raise BrokenProcessPool
    return {}


def test_a_miscompile_needs_both_a_measurement_and_a_known_cause(tmp_path):
    for sample, confirm, real in [(C, "differs", 1), (C, "", 0), (A, "differs", 0)]:
        found = figures(tmp_path, checked=failing(sample), confirm=confirm)
        assert (found["real miscompiles"], found["false alarms"]) == (real, 1 - real)
        assert found["samples run"] == 3


def test_a_failure_that_needs_the_shared_graph_still_counts(tmp_path):
    found = figures(tmp_path, checked=lambda s: {"failures": ["graph"]} if len(s) > 1 else {})
    assert (found["false alarms"], found["samples run"]) == (1, 3)


def test_a_crash_is_ours_unless_torch_crashes_too(tmp_path):
    ours = figures(tmp_path, checked=crashing)
    assert (ours["our own errors"], ours["samples run"]) == (1, 3)
    theirs = figures(tmp_path, checked=crashing, unchecked=crashing)
    assert (theirs["our own errors"], theirs["samples run"]) == (0, 2)


def test_the_measurement_does_not_take_rounding_for_a_miscompile():
    exact = torch.linspace(-3, 3, 100, dtype=torch.float64).exp()
    eager = exact.bfloat16()
    assert not evidence.difference(eager.nextafter(eager * 2), eager, exact)
    assert evidence.difference(eager * 1.3, eager, exact)
    assert evidence.difference(eager.where(eager > 1, torch.nan), eager, exact)
    assert evidence.difference(eager.float(), eager, exact)
