"""Puts candidates to the worker, and a finished script to a fresh process."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ... import plan
from ...base.memory_cap import cap_from_environment
from ...plan.slicing import reads_storage
from ...plan.subject import Subject
from .evaluation import Facts, evaluate
from .memory import InputBlock, blocks_of
from .script import Observation, Script
from .worker import WrongOutput

# Seconds. A small function compiles in a few; a wrong loop may never end.
_PATIENCE = 600
# What is tried must really be compiled, and the tries are of no use to later programs.
_NO_CACHES = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}


@dataclass(frozen=True)
class Candidate:
    subject: Subject
    facts: Facts
    blocks: tuple[InputBlock, ...]
    seed: int = 0

    @classmethod
    def of(cls, subject: Subject) -> Candidate:
        """Raises Invalid."""
        whole = reads_storage(subject.recipe.ops)
        return cls(subject, evaluate(subject), tuple(blocks_of(subject.values, whole=whole)))

    @property
    def script(self) -> Script:
        return Script(self.subject, self.facts, self.blocks)


class Trials:
    """A context manager. `tolerance` is the user's, if the run had a fixed one."""

    def __init__(self, tolerance: str = "") -> None:
        self.count, self.last_error = 0, ""
        self._tolerance = tolerance
        self._folder = tempfile.TemporaryDirectory(prefix="acccheck_minimize_")
        self._worker: subprocess.Popen[str] | None = None
        self._interpreted = False

    def __enter__(self) -> Trials:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._folder.cleanup()

    def run(self, candidate: Candidate) -> list[tuple[Observation, WrongOutput]]:
        """What is wrong with it, if it compiles and runs at all."""
        script, recipe = candidate.script, candidate.subject.recipe
        observations, path = script.observations(), Path(self._folder.name, "blocks.pth")
        torch.save([block.data for block in candidate.blocks], path)
        forms = [(block.data.shape, block.data.dtype) for block in candidate.blocks]
        request = {
            # Other shapes must not be a recompilation, which Dynamo would make dynamic.
            "source": f"{script.for_trial()}\n# {forms}",
            "blocks": str(path),
            "device": recipe.device,
            "tolerance": self._tolerance,
            "max_bytes": cap_from_environment(recipe.device),
            "observations": [(seen.aspect.value, seen.expression) for seen in observations],
        }
        self.count += 1
        answer = self._ask(request, recipe.interpreted)
        self.last_error = answer.get("error", "")
        if self.last_error and recipe.device != "cpu" and "CUDA" in self.last_error:
            self._stop()  # a failed assert on the device spoils every later launch
        found = [plan.from_data(WrongOutput, data) for data in answer.get("wrong", ())]
        return [(observations[wrong.index], wrong) for wrong in found]

    def _ask(self, request: dict[str, Any], interpreted: bool) -> Any:
        if self._worker is None or interpreted != self._interpreted:
            self._start(interpreted)
        worker = self._worker
        assert worker and worker.stdin and worker.stdout
        timer = threading.Timer(_PATIENCE, worker.kill)
        timer.start()
        try:
            print(json.dumps(request), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())
        except (OSError, ValueError):
            self._stop()
            return {"error": f"the process that ran it ended with status {worker.returncode}"}
        finally:
            timer.cancel()

    def _start(self, interpreted: bool) -> None:
        self._stop()
        self._interpreted = interpreted
        self._worker = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_environment(interpreted),
            text=True,
        )

    def _stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.kill()
            with contextlib.suppress(OSError, ValueError), worker:
                pass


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
