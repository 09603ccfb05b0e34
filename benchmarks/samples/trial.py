"""What a worker process does: it compiles some samples as one graph, and says what came of it."""

import collections
import contextlib
import dataclasses
import faulthandler
import functools
import json
import os
import tempfile
import warnings
from unittest import mock

import torch

import acccheck
from acccheck.base.guard import FAULT_FILE
from acccheck.base.skips import Reason

from . import draw, evidence

# A worker that takes longer than this over one graph ends, which counts as a crash.
_PATIENCE_SECONDS = 600


@dataclasses.dataclass
class Trial:
    """The outcome of the samples that shared a graph."""

    samples: list[str]
    not_run: str = ""  # why torch itself cannot run them
    only_together: bool = False  # they have also run alone, without this trouble
    launches: int = 0  # of generated kernels that were checked
    graphs: int = 0  # whole-graph checks, where a forward and a backward each count
    failures: list[str] = dataclasses.field(default_factory=list)
    evidence: str = ""  # how plain torch.compile is wrong, if it is
    errors: list[str] = dataclasses.field(default_factory=list)  # ours
    undecided: list[str] = dataclasses.field(default_factory=list)
    unchecked_launches: dict[str, int] = dataclasses.field(default_factory=dict)  # by reason
    unchecked_graphs: dict[str, int] = dataclasses.field(default_factory=dict)
    raised: str = ""  # while it is not known whose fault that is
    seconds: float = 0.0  # of CPU, the C++ compiler's included

    @property
    def troubles(self) -> set[str]:
        kinds = ("failures", "errors", "undecided", "raised")
        return {kind for kind in kinds if getattr(self, kind)}


def timed(function, *args):
    """The result of a job, and its CPU seconds."""
    warnings.simplefilter("ignore")
    start = sum(os.times()[:4])
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
    try:
        return function(*args), sum(os.times()[:4]) - start
    finally:
        faulthandler.cancel_dump_traceback_later()


def refusal(sample: draw.Sample) -> str:
    """Why eager or Dynamo cannot run the sample, if so. One such would spoil a shared graph."""
    try:
        draw.results([sample])
    except Exception as error:
        return f"eager raises: {_message(error)}"
    if sample.database == "optim":
        return ""
    torch.compiler.reset()
    try:
        draw.results([sample], _compiler(sample, backend="eager"))
    except Exception as error:
        return f"Dynamo cannot trace it as one graph: {_message(error)}"
    return ""


def unchecked(samples: list[draw.Sample]) -> str:
    """What plain torch.compile raises, if anything."""
    torch.compiler.reset()
    try:
        draw.results(samples, _compiler(samples[0]))
    except Exception as error:
        return _message(error)
    return ""


def confirm(sample: draw.Sample) -> str:
    torch.compiler.reset()
    return evidence.measure(sample, _compiler(sample))


def checked(samples: list[draw.Sample], folder: str) -> Trial:
    trial = Trial([str(sample) for sample in samples])
    with _swallowed_faults(trial.errors), acccheck.checking(dir=folder) as report:
        try:
            draw.results(samples, _compiler(samples[0]))
        except Exception as error:
            trial.raised = _message(error)
    trial.launches = sum(kernel.checked for kernel in report.kernels)
    trial.graphs = sum(graph.checked for graph in report.graphs)
    trial.failures = [f"{f.level} {f.name}" for f in report.distinct_failures()]
    trial.unchecked_launches = _skips(report.kernels, trial)
    trial.unchecked_graphs = _skips(report.graphs, trial)
    notes = [note for graph in report.graphs for note in graph.notes]
    trial.errors += [note for note in notes if Reason.INTERNAL.value in note]
    return trial


def _compiler(sample: draw.Sample, **options):
    # Dynamo breaks the graph on purpose around an optimizer's step.
    whole = sample.database != "optim"
    return functools.partial(torch.compile, fullgraph=whole, dynamic=False, **options)


def _skips(records, trial: Trial) -> dict[str, int]:
    """Counts the skips by reason, and files those that are errors or undecided as such too."""
    counts = collections.Counter()
    for record in records:
        counts.update(record.skips())
    trial.errors += [skip.text for skip in counts if skip.kind is Reason.INTERNAL]
    trial.undecided += [skip.text for skip in counts if skip.is_undecided]
    return {skip.text: count for skip, count in counts.items()}


@contextlib.contextmanager
def _swallowed_faults(found: list[str]):
    """Collects the faults of ours that were caught, whether or not they led to a skip."""
    with (
        tempfile.NamedTemporaryFile() as file,
        mock.patch.dict(os.environ, {FAULT_FILE: file.name}),
    ):
        yield
        for lines in (json.loads(line).splitlines() for line in file):
            found.append(f"{lines[0]} {lines[-1]}")


def _message(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
