"""Hands batches of ops to worker processes, and records each as it is done.

Many ops share a compilation. A batch is split only to find which of them is at fault.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...base import __version__
from ...base.errors import InputError
from ...base.worker import Worker, WorkerDied
from . import Cell, CellResult, Outcomes, Status

_WORKER = (sys.executable, "-m", f"{__package__}.worker")
# If this gets no verdict, the installation is at fault and not an op.
_SIMPLEST = Cell("neg", "float32", "contiguous")
# With one bad op in sixteen, four parts compile 36 ops in 9 graphs; halves take 46 in 9.
_PARTS = 4
# Variables that can change an outcome, and so must be the same when a sweep resumes.
_VERDICT_VARIABLES = ("ACCCHECK_TOLERANCE", "ACCCHECK_STAGES")


@dataclass(frozen=True)
class Sweep:
    """How every batch is compiled and run, and the folder for the evidence and the logs."""

    folder: Path
    device: str
    interpret: bool
    seed: int
    timeout: float  # seconds for one graph

    def run(self, batches: list[list[Cell]], jobs: int, record: Callable[[Outcomes], None]) -> None:
        """Runs the batches on up to `jobs` worker processes, each driven by a thread.

        `record` is called with the outcomes of each batch, one call at a time. An error or Ctrl-C
        stops all the workers, and loses only the batches under way.
        """
        logs = (self.folder / f"worker{n}.log" for n in range(min(jobs, len(batches))))
        workers = [Worker(_WORKER, self._environment(jobs), log, detached=True) for log in logs]
        pending, lock = iter(batches), threading.Lock()  # each thread takes the next batch
        (self.folder / "evidence").mkdir(exist_ok=True)

        def work(worker: Worker) -> None:
            with contextlib.closing(worker):
                status, detail, _ = self._outcomes([_SIMPLEST], worker)[_SIMPLEST]
                if status not in (Status.PASS, Status.FAIL):
                    raise InputError(
                        f"even `-x` cannot be compiled and checked here ({status.value}): "
                        f"{detail}. The workers' logs are in {self.folder}"
                    )
                for batch in pending:
                    outcomes = self._outcomes(batch, worker)
                    with lock:
                        record(outcomes)

        with ThreadPoolExecutor(jobs) as threads:
            try:
                for done in as_completed([threads.submit(work, worker) for worker in workers]):
                    done.result()
            finally:
                for worker in workers:
                    worker.stop()

    def _environment(self, jobs: int) -> dict[str, str]:
        """The workers share the cores, unless the user has said how many threads to use."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        names = ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS") if jobs > 1 else ()
        threads = dict.fromkeys(names, str(max(1, (cores or 1) // jobs)))
        ours = {"ACCCHECK": "0", "ACCCHECK_INTERPRET": str(int(self.interpret))}
        return {**threads, **os.environ, **ours}

    def _outcomes(self, batch: Sequence[Cell], worker: Worker) -> Outcomes:
        """Gives each attempt a folder, and keeps those that a mismatch refers to."""
        made, root = set(), self.folder / "evidence"

        def attempt(cells: Sequence[Cell]) -> Outcomes:
            folder = tempfile.mkdtemp(prefix=f"{'-'.join(cells[0])}-", dir=root)
            made.add(evidence := f"{root.name}/{Path(folder).name}")
            request = {"batch": cells, "device": self.device, "seed": self.seed, "folder": folder}
            try:
                reply = worker.ask(request, self.timeout)
            except WorkerDied as how:
                assert worker.log is not None
                reply = [(Status.CRASH, f"{how}; see {worker.log.name}")] * len(cells)
            return {
                cell: CellResult(Status(status), detail, evidence if status == Status.FAIL else "")
                for cell, (status, detail, *_) in zip(cells, reply, strict=True)
            }

        try:
            outcomes = resolve(batch, attempt)
            made.difference_update(outcome.evidence for outcome in outcomes.values())
            return outcomes
        finally:
            for name in made:
                shutil.rmtree(self.folder / name, ignore_errors=True)


def batched(cells: Iterable[Cell], size: int) -> list[list[Cell]]:
    """Runs of at most `size` cells of one dtype and layout."""
    columns: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        columns.setdefault((cell.dtype, cell.layout), []).append(cell)
    return [own[at : at + size] for own in columns.values() for at in range(0, len(own), size)]


def resolve(batch: Sequence[Cell], attempt: Callable[[Sequence[Cell]], Outcomes]) -> Outcomes:
    """Finds each cell's outcome, by splitting the batch for as long as it has a finding.

    If no part shows the trouble of the whole, every op of the batch gets the finding.
    """
    outcomes = dict(attempt(batch))
    suspects = [cell for cell in batch if outcomes[cell].status.is_finding]
    if len(suspects) <= 1:
        return outcomes
    whole = outcomes[suspects[0]]
    for part in batched(suspects, -(-len(suspects) // _PARTS)):
        outcomes |= resolve(part, attempt)
    found = {outcomes[cell].status for cell in suspects if outcomes[cell].status.is_finding}
    # A mismatch is never dropped. The parts of a skipped batch have now been checked.
    is_explained = Status.FAIL in found if whole.status is Status.FAIL else bool(found)
    if is_explained or whole.status is Status.SKIP:
        return outcomes
    detail = f"only in one graph of {', '.join(cell.op for cell in suspects)}: {whole.detail}"
    blamed = (cell for cell in suspects if outcomes[cell].status is not Status.UNSUPPORTED)
    return outcomes | dict.fromkeys(blamed, whole._replace(detail=detail))


def choose_device(asked: str | None, interpret: bool) -> str:
    if asked is None:
        return "cuda" if torch.cuda.is_available() and not interpret else "cpu"
    kind, colon, number = asked.strip().lower().partition(":")
    if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
        raise InputError(f"--device {asked!r} is not understood: it takes cpu, cuda or cuda:N")
    if kind == "cpu":
        return kind
    if interpret:
        raise InputError("the interpreter runs on the CPU; drop --device or the interpreter")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {asked}: this torch sees {torch.cuda.device_count()} GPUs")
    return kind + colon + number


def setup(device: str, interpret: bool) -> dict[str, Any]:
    """What the outcomes depend on. A sweep resumes only if all of it is unchanged."""
    on_cpu = device == "cpu"
    name = torch.backends.cpu.get_cpu_capability() if on_cpu else torch.cuda.get_device_name(device)
    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    return {
        "backend": "interpreter" if interpret else "cpp" if on_cpu else "cuda",
        "hardware": name,
        "torch": str(torch.__version__),
        "triton": triton.version if triton and (interpret or not on_cpu) else None,
        "acccheck": __version__,
        **{name: os.environ[name] for name in _VERDICT_VARIABLES if os.environ.get(name)},
    }
