"""Runs candidates in the worker process, and finished scripts in a fresh process."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...base import formats
from ...base.devices import cap_from_environment
from ...base.worker import Worker, WorkerDied
from ...dumps.graph_dump import Subject
from ...plan.slicing import reads_storage
from ...report.records import REPORT_FILE, FailureKind
from ...report.results import Report
from .evaluation import EagerFacts, InputBlock, InvalidCandidate, blocks_of, evaluate
from .script import INPUTS, REPRO, Aspect, Observation, Script, TritonSetup
from .worker import WrongOutput

# Seconds. A small function compiles in a few; a wrong loop may never end.
_PATIENCE = 600
# What is tried must really be compiled, and the tries are of no use to later programs.
_NO_CACHES = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
_STRAY = Observation(Aspect.STRAY, "out")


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

    @property
    def own_setup(self) -> TritonSetup:
        """The setup that gives the kind of kernels that the failing run had."""
        return TritonSetup.CORRECTED if self.subject.spec.interpreted else TritonSetup.NATIVE

    def save_inputs(self, folder: Path) -> None:
        """Writes the data that the script cannot make by itself, if there is any."""
        if saved := [block.data for block in self.blocks if not block.text]:
            with formats.atomic(folder / INPUTS) as file:
                torch.save(saved, file)


@dataclass(frozen=True)
class FailingCandidate:
    """A candidate that shows the bug, with the observation that is wrong and how."""

    candidate: Candidate
    seen: Observation
    wrong: WrongOutput

    @property
    def needs_our_interpreter(self) -> bool:
        return self.seen.aspect is Aspect.STRAY or self.candidate.subject.spec.launches_triton

    def text(self, setup: TritonSetup, setting: str = "") -> str:
        limits = self.wrong.rtol, self.wrong.atol
        return self.candidate.script.repro(self.seen, *limits, self.candidate.seed, setup, setting)


class CandidateRunner:
    """Compiles and judges candidates in child processes, which a wrong kernel may crash.

    Use it as a context manager. `tolerance` is the user's, if the failing run had a fixed one.
    A candidate that cannot be compiled, run or judged raises `InvalidCandidate`, so that it is
    never taken for one that agrees with eager.
    """

    def __init__(self, tolerance: str = "") -> None:
        self._tolerance = tolerance
        self._folder = tempfile.TemporaryDirectory(prefix="acccheck_minimize_")
        self._worker: Worker | None = None
        self._state: object = None  # what the worker's process has done, and cannot undo

    def __enter__(self) -> CandidateRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_worker()
        self._folder.cleanup()

    def run(self, candidate: Candidate, aspects: Collection[Aspect]) -> list[FailingCandidate]:
        """Returns each way in which the candidate is wrong, among these aspects."""
        if Aspect.STRAY in aspects:  # it may corrupt the heap, so each try has its own process
            trial = FailingCandidate(candidate, _STRAY, WrongOutput(0, ""))
            return [trial] if self.run_script(trial, candidate.own_setup) else []
        observations = candidate.script.observations(aspects)
        found = self._try(candidate, observations)["wrong"]
        wrong = [formats.from_data(WrongOutput, data) for data in found]
        return [FailingCandidate(candidate, observations[own.index], own) for own in wrong]

    def ablation(self, failing: FailingCandidate) -> list[list[str]]:
        """A row for plain eager and for each backend: its name, and its two greatest errors."""
        try:
            return list(self._try(failing.candidate, [failing.seen], ablate=True)["rows"])
        except InvalidCandidate:
            return []

    def run_script(self, failing: FailingCandidate, setup: TritonSetup, setting: str = "") -> str:
        """Runs `repro.py` in a fresh process. Returns how the bug showed, or "" if it exits 0.

        Unless the script asks for our interpreter, acccheck stays out of that process.
        """
        autoload = {"TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(setup is TritonSetup.CORRECTED))}
        with tempfile.TemporaryDirectory(dir=self._folder.name) as name:
            folder = Path(name)
            failing.candidate.save_inputs(folder)
            formats.write_text(folder / REPRO, failing.text(setup, setting))
            environment = _environment(False) | autoload | {"ACCCHECK_DIR": name}
            try:
                command = [sys.executable, str(folder / REPRO)]
                done = subprocess.run(
                    command, env=environment, capture_output=True, timeout=_PATIENCE
                )
            except subprocess.TimeoutExpired:
                raise InvalidCandidate(f"did not end in {_PATIENCE} s") from None
            stderr = done.stderr.decode(errors="replace")
            if not done.returncode:
                return ""
            if failing.seen.aspect is Aspect.STRAY:
                shown = _stray_access(folder, failing.candidate.subject, done.returncode)
            else:
                shown = _failed_comparison(stderr) if done.returncode == 1 else ""
        if not shown:
            last = stderr.strip().rpartition("\n")[2][:200]
            raise InvalidCandidate(f"ends in another way, with status {done.returncode} ({last})")
        return shown

    def _try(self, candidate: Candidate, observations: list[Observation], **more: bool) -> Any:
        spec, path = candidate.subject.spec, Path(self._folder.name, "blocks.pth")
        torch.save([block.data for block in candidate.blocks], path)
        request = {
            "imports": "\n".join(spec.imports),
            "source": candidate.script.for_trial(),
            "blocks": str(path),
            "device": spec.device,
            "tolerance": self._tolerance,
            "is_opaque": spec.launches_triton,
            "max_bytes": cap_from_environment(spec.device),
            "observations": [(seen.aspect.value, seen.expression) for seen in observations],
        }
        answer = self._ask(request | more, spec.interpreted)
        if "error" in answer:
            if spec.device != "cpu":  # a failed assert on the device spoils every later launch
                self._end_worker()
            raise InvalidCandidate(f"cannot be compiled and compared ({answer['error']})")
        return answer

    def _ask(self, request: dict[str, Any], interpreted: bool) -> Any:
        if self._worker is None or self._state != (interpreted, request["imports"]):
            self._end_worker()
            command = [sys.executable, "-m", f"{__package__}.worker"]
            self._worker = Worker(command, _environment(interpreted), Path(os.devnull))
            self._state = interpreted, request["imports"]
        try:
            return self._worker.ask(request, _PATIENCE)
        except WorkerDied as how:
            return {"error": str(how)}

    def _end_worker(self) -> None:
        if self._worker:
            self._worker.stop()
            self._worker.close()
        self._worker = None


def _failed_comparison(stderr: str) -> str:
    """What `assert_close` said, if that is how the script ended."""
    trace, found, message = stderr.rpartition("\nAssertionError: ")
    return message.strip() if found and "assert_close" in "".join(trace.splitlines()[-3:]) else ""


def _stray_access(folder: Path, subject: Subject, status: int) -> str:
    """What the script's own report says of a stray access or a race, or else of how it died."""
    # A race in a kernel of the user's is there in eager too, where nothing watches for it.
    is_all_torchs = not (subject.spec.launches_triton or subject.spec.imports)
    kinds = [FailureKind.STRAY_ACCESS, *([FailureKind.RACE] if is_all_torchs else [])]
    for path in folder.glob(f"*/{REPORT_FILE}"):
        for failure in Report.load(path).failures:
            if failure.kind in kinds:
                return failure.message.partition("\n")[0]
    return f"the process was killed by signal {-status}" if status < 0 else ""


def _environment(interpreted: bool) -> dict[str, str]:
    foreign = ("ACCCHECK", "INDUCTOR_ASCEND", "TRITON_INTERPRET")
    environment = {k: v for k, v in os.environ.items() if not any(word in k for word in foreign)}
    environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if interpreted:
        environment.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
        environment["ACCCHECK_INTERPRET"] = "1"
    return environment | _NO_CACHES
