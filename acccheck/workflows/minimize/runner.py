"""Runs candidates in the `worker` process, and finished scripts in a fresh process."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from ...base import formats
from ...base.devices import cap_from_environment
from ...base.worker import Worker, WorkerDied
from ...dumps.graph_dump import GraphSpec
from ...report.records import REPORT_FILE, FailureKind
from ...report.results import Report
from . import script
from .evaluation import InvalidCandidate
from .script import Aspect, Candidate, FailingCandidate, Observation, TritonSetup, WrongOutput

_WORKER = (sys.executable, "-m", f"{__package__}.worker")
# Seconds. A small function compiles in a few; a wrong loop may never end.
_PATIENCE = 600
# What is tried must really be compiled, and the tries are of no use to later programs.
_NO_CACHES = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}


class CandidateRunner(contextlib.ExitStack):
    """Compiles and judges candidates in child processes, which a wrong kernel may crash.

    As a context manager, it ends its worker on the way out. `tolerance` is the user's, if the
    failing run had a fixed one. A candidate that cannot be compiled, run or judged raises
    `InvalidCandidate`, so that it is never taken for one that agrees with eager.
    """

    def __init__(self, tolerance: str = "") -> None:
        super().__init__()
        self._tolerance = tolerance
        self._state: object = None  # what the worker's process has done, and cannot undo

    def run(self, candidate: Candidate, aspects: Collection[Aspect]) -> list[FailingCandidate]:
        """Returns each way in which the candidate is wrong, among these aspects."""
        if Aspect.STRAY in aspects:  # it may corrupt the heap, so each try has its own process
            trial = candidate.failing(Observation(Aspect.STRAY, "out"), WrongOutput())
            return [trial] if self.run_script(trial) else []
        observations = candidate.observations(aspects)
        found = formats.from_data(list[tuple[int, WrongOutput]], self._try(candidate, observations))
        return [candidate.failing(observations[index], wrong) for index, wrong in found]

    def ablation(self, failing: FailingCandidate) -> Sequence[Sequence[str]]:
        """A row for plain eager and for each backend: its name, and its two greatest errors."""
        with contextlib.suppress(InvalidCandidate):
            return self._try(failing, [failing.seen], ablate=True)
        return []

    def run_script(self, failing: FailingCandidate, setting: str = "") -> str:
        """Runs `repro.py` in a fresh process. Returns how the bug showed, or "" if it exits 0.

        Unless the script asks for our interpreter, acccheck stays out of that process.
        """
        autoload = str(int(failing.setup is TritonSetup.CORRECTED))
        with tempfile.TemporaryDirectory(prefix="acccheck_minimize_") as name:
            command = [sys.executable, str(write_script(failing, Path(name), setting))]
            env = _environment(TORCH_DEVICE_BACKEND_AUTOLOAD=autoload, ACCCHECK_DIR=name)
            try:
                done = subprocess.run(command, env=env, capture_output=True, timeout=_PATIENCE)
            except subprocess.TimeoutExpired:
                raise InvalidCandidate(f"did not end in {_PATIENCE} s") from None
            stderr, status = done.stderr.decode(errors="replace"), done.returncode
            if not status:
                return ""
            if failing.seen.aspect is Aspect.STRAY:
                shown = _stray_access(Path(name), failing.spec, status)
            else:
                shown = _failed_comparison(stderr) if status == 1 else ""
        if not shown:
            last = stderr.strip().rpartition("\n")[2][:200]
            raise InvalidCandidate(f"ends in another way, with status {status} ({last})")
        return shown

    def _try(
        self, candidate: Candidate, observations: list[Observation], *, ablate: bool = False
    ) -> list[Any]:
        spec = candidate.spec
        with tempfile.TemporaryDirectory(prefix="acccheck_minimize_") as name:
            torch.save([block.data for block in candidate.blocks], path := f"{name}/blocks.pth")
            request = {
                "text": ["\n".join(spec.imports), candidate.for_trial(), spec.device],
                "blocks": path,
                "tolerance": self._tolerance,
                "is_opaque": spec.launches_triton,
                "max_bytes": cap_from_environment(spec.device),
                "observations": [(seen.aspect.name, seen.expression) for seen in observations],
                "ablate": ablate,
            }
            reply = self._ask(request, spec)
        if isinstance(reply, list):
            return reply
        if spec.device != "cpu":  # a failed assert on the device spoils every later launch
            self.close()
            self._state = None
        raise InvalidCandidate(f"cannot be compiled and compared ({reply})")

    def _ask(self, request: dict[str, Any], spec: GraphSpec) -> Any:
        if self._state != (spec.interpreted, spec.imports):
            self.close()
            interpreter = {"ACCCHECK_INTERPRET": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
            environment = _environment(**interpreter if spec.interpreted else {})
            self._worker = self.enter_context(Worker(_WORKER, environment, Path(os.devnull)))
            self._state = spec.interpreted, spec.imports
        try:
            return self._worker.ask(request, _PATIENCE)
        except WorkerDied as how:
            return str(how)


def write_script(failing: FailingCandidate, folder: Path, setting: str = "") -> Path:
    """Writes `repro.py`, with the data that it cannot make by itself, and returns its path."""
    if saved := [block.data for block in failing.blocks if not block.text]:
        with formats.atomic(folder / script.INPUTS) as file:
            torch.save(saved, file)
    formats.write_text(folder / script.REPRO, failing.repro(setting))
    return folder / script.REPRO


def _failed_comparison(stderr: str) -> str:
    """What `assert_close` said, if that is how the script ended."""
    trace, found, message = stderr.rpartition("\nAssertionError: ")
    return message.strip() if found and "assert_close" in "".join(trace.splitlines()[-3:]) else ""


def _stray_access(folder: Path, spec: GraphSpec, status: int) -> str:
    """What the script's own report says of a stray access or a race, or else of how it died."""
    # A race in a kernel of the user's is there in eager too, where nothing watches for it.
    races = [] if spec.launches_triton or spec.imports else [FailureKind.RACE]
    for path in folder.glob(f"*/{REPORT_FILE}"):
        for failure in Report.load(path).failures:
            if failure.kind in (FailureKind.STRAY_ACCESS, *races):
                return failure.message.partition("\n")[0]
    return f"the process was killed by signal {-status}" if status < 0 else ""


def _environment(**own: str) -> dict[str, str]:
    foreign = ("ACCCHECK", "INDUCTOR_ASCEND", "TRITON_INTERPRET")
    kept = {k: v for k, v in os.environ.items() if not any(word in k for word in foreign)}
    return {"TORCHINDUCTOR_COMPILE_THREADS": "1", **kept, **_NO_CACHES, **own}
