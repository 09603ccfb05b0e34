"""Hands batches to worker processes and records each as it is done."""

from __future__ import annotations

import dataclasses
import queue
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from ...base.errors import InputError
from ...base.worker import Worker, WorkerDied
from .batches import resolve
from .cells import BatchResult, Cell, CellResult, Status

Record = Callable[[Mapping[Cell, CellResult]], None]

# If this gets no verdict, the installation is at fault and not an op.
_SIMPLEST = Cell("neg", "float32", "contiguous")


@dataclasses.dataclass(frozen=True)
class Target:
    """The device, seed and environment with which every batch is compiled and run."""

    device: str
    seed: int
    timeout: float  # seconds for one graph
    environment: Mapping[str, str] | None = None
    command: Sequence[str] = (sys.executable, "-m", f"{__package__}.worker")


def sweep(
    batches: Sequence[Sequence[Cell]], target: Target, folder: Path, jobs: int, record: Record
) -> None:
    """Runs the batches on up to `jobs` worker processes, each driven by a thread.

    `record` is called with the outcomes of each batch, one call at a time. An error or Ctrl-C stops
    all the workers, and loses only the batches under way.
    """
    pending: queue.SimpleQueue[Sequence[Cell] | None] = queue.SimpleQueue()
    workers = [
        Worker(target.command, target.environment, folder / f"worker{n}.log", detached=True)
        for n in range(min(jobs, len(batches)))
    ]
    for batch in (*batches, *[None] * len(workers)):
        pending.put(batch)
    lock = threading.Lock()

    def work(worker: Worker) -> None:
        try:
            _check_installation(worker, target, folder)
            while (batch := pending.get()) is not None:
                outcomes = _resolve_with_evidence(batch, worker, target, folder)
                with lock:
                    record(outcomes)
        finally:
            worker.close()

    with ThreadPoolExecutor(jobs) as threads:
        try:
            for done in as_completed([threads.submit(work, worker) for worker in workers]):
                done.result()
        finally:
            for worker in workers:
                worker.stop()


def _check_installation(worker: Worker, target: Target, folder: Path) -> None:
    outcome = _resolve_with_evidence([_SIMPLEST], worker, target, folder)[_SIMPLEST]
    if outcome.status not in (Status.PASS, Status.FAIL):
        raise InputError(
            f"even `-x` cannot be compiled and checked here ({outcome.status.value}): "
            f"{outcome.detail}. The workers' logs are in {folder}"
        )


def _resolve_with_evidence(
    batch: Sequence[Cell], worker: Worker, target: Target, folder: Path
) -> dict[Cell, CellResult]:
    """Gives each attempt a folder, and keeps those that a mismatch refers to."""
    root = folder / "evidence"
    root.mkdir(exist_ok=True)
    made, outcomes = [], {}

    def attempt(cells: Sequence[Cell]) -> BatchResult:
        evidence = Path(tempfile.mkdtemp(prefix=f"{'-'.join(cells[0])}-", dir=root))
        made.append(f"{root.name}/{evidence.name}")
        trial = _attempt(cells, worker, target, evidence)
        if trial.outcome.status is not Status.FAIL:
            return trial
        outcome = dataclasses.replace(trial.outcome, evidence=made[-1])
        return dataclasses.replace(trial, outcome=outcome)

    try:
        outcomes = resolve(batch, attempt)
    finally:
        for name in set(made) - {outcome.evidence for outcome in outcomes.values()}:
            shutil.rmtree(folder / name, ignore_errors=True)
    return outcomes


def _attempt(batch: Sequence[Cell], worker: Worker, target: Target, folder: Path) -> BatchResult:
    request = {"batch": batch, "device": target.device, "seed": target.seed, "folder": str(folder)}
    try:
        reply = worker.ask(request, target.timeout)
    except WorkerDied as how:
        assert worker.log is not None
        return BatchResult(CellResult(Status.CRASH, f"{how}; see {worker.log.name}"))
    outcome = CellResult(Status(reply["outcome"]["status"]), reply["outcome"]["detail"])
    return BatchResult(outcome, tuple(map(tuple, reply["unsupported"])))
