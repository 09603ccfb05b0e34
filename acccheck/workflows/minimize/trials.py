"""Runs candidates in the worker process, and a finished script in a fresh process."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...base import formats
from ...base.devices import cap_from_environment
from ...base.worker import Worker, WorkerDied
from ...dumps.graph_dump import Subject
from ...plan.slicing import reads_storage
from .evaluation import EagerFacts, InputBlock, blocks_of, evaluate
from .script import Observation, Script
from .worker import WrongOutput

# Seconds. A small function compiles in a few; a wrong loop may never end.
_PATIENCE = 600
# What is tried must really be compiled, and the tries are of no use to later programs.
_NO_CACHES = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}


@dataclass(frozen=True)
class Candidate:
    """A subject that eager can run, with its inputs in the form that a script makes them."""

    subject: Subject
    facts: EagerFacts
    blocks: tuple[InputBlock, ...]
    seed: int = 0

    @classmethod
    def of(cls, subject: Subject) -> Candidate:
        """Runs the subject eagerly, and raises `InvalidCandidate` if that fails."""
        whole = reads_storage(subject.spec.ops)
        return cls(subject, evaluate(subject), tuple(blocks_of(subject.values, whole=whole)))

    @property
    def script(self) -> Script:
        return Script(self.subject, self.facts, self.blocks)


class Trials:
    """Compiles and judges candidates in a child process, which a wrong kernel may crash.

    Use it as a context manager. `tolerance` is the user's, if the failing run had a fixed one.
    """

    def __init__(self, tolerance: str = "") -> None:
        self.count, self.last_error = 0, ""
        self._tolerance = tolerance
        self._folder = tempfile.TemporaryDirectory(prefix="acccheck_minimize_")
        command, log = [sys.executable, "-m", f"{__package__}.worker"], Path(os.devnull)
        # By whether Triton is interpreted, which a process cannot switch once it has started.
        self._workers = {way: Worker(command, _environment(way), log) for way in (False, True)}

    def __enter__(self) -> Trials:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers.values():
            worker.stop()
            worker.close()
        self._folder.cleanup()

    def run(self, candidate: Candidate) -> list[tuple[Observation, WrongOutput]]:
        """Returns what is wrong with the candidate. If it cannot run, `last_error` says why."""
        observations = candidate.script.observations()
        self.count += 1
        found = self._try(candidate, observations).get("wrong", ())
        wrong = [formats.from_data(WrongOutput, data) for data in found]
        return [(observations[own.index], own) for own in wrong]

    def ablation(self, candidate: Candidate, seen: Observation) -> list[list[str]]:
        """A row for plain eager and for each backend: its name, and its two greatest errors."""
        return self._try(candidate, [seen], ablate=True).get("rows", [])  # type: ignore[no-any-return]

    def _try(self, candidate: Candidate, observations: list[Observation], **more: bool) -> Any:
        script, spec = candidate.script, candidate.subject.spec
        path = Path(self._folder.name, "blocks.pth")
        torch.save([block.data for block in candidate.blocks], path)
        forms = [(block.data.shape, block.data.dtype) for block in candidate.blocks]
        request = {
            # Other shapes must not be a recompilation, which Dynamo would make dynamic.
            "source": f"{script.for_trial()}\n# {forms}",
            "blocks": str(path),
            "device": spec.device,
            "tolerance": self._tolerance,
            "max_bytes": cap_from_environment(spec.device),
            "observations": [(seen.aspect.value, seen.expression) for seen in observations],
        }
        answer = self._ask(request | more, spec.interpreted)
        self.last_error = answer.get("error", "")
        if self.last_error and spec.device != "cpu" and "CUDA" in self.last_error:
            # A failed assert on the device spoils every later launch.
            self._workers[spec.interpreted].close()
        return answer

    def _ask(self, request: dict[str, Any], interpreted: bool) -> Any:
        self._workers[not interpreted].close()
        try:
            return self._workers[interpreted].ask(request, _PATIENCE)
        except WorkerDied as how:
            return {"error": str(how)}


def assertion_of(script: Path, *, interpreted: bool) -> str | None:
    """What `assert_close` says when a fresh process runs the script; None if it does not fail so.

    Unless the script asks for our interpreter, acccheck stays out of that process.
    """
    environment = _environment(False) | {"TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(interpreted))}
    try:
        done = subprocess.run(
            [sys.executable, script], env=environment, capture_output=True, timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        return None
    trace, found, message = done.stderr.decode(errors="replace").rpartition("\nAssertionError: ")
    from_comparison = "assert_close" in "".join(trace.splitlines()[-3:])
    return message.strip() if done.returncode == 1 and found and from_comparison else None


def _environment(interpreted: bool) -> dict[str, str]:
    foreign = ("ACCCHECK", "INDUCTOR_ASCEND", "TRITON_INTERPRET")
    environment = {k: v for k, v in os.environ.items() if not any(word in k for word in foreign)}
    environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if interpreted:
        environment.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
        environment["ACCCHECK_INTERPRET"] = "1"
    return environment | _NO_CACHES
