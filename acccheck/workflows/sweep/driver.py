"""Hands batches of ops to worker processes, and records each as it is done.

Many ops share a compilation. A batch is split only to find which of them is at fault.
"""

from __future__ import annotations

import dataclasses
import importlib.metadata
import os
import queue
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from ...base import __version__
from ...base.errors import InputError
from ...base.worker import Worker, WorkerDied
from .results import BatchResult, Cell, CellResult, Status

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


# With one bad op in sixteen, four parts compile 36 ops in 9 graphs; halves take 46 in 9.
_PARTS = 4


def batched(cells: Iterable[Cell], size: int) -> list[list[Cell]]:
    """Runs of at most `size` cells of one dtype and layout."""
    columns: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        columns.setdefault((cell.dtype, cell.layout), []).append(cell)
    return [batch for column in columns.values() for batch in _chunks(column, size)]


def resolve(
    batch: Sequence[Cell], attempt: Callable[[Sequence[Cell]], BatchResult]
) -> dict[Cell, CellResult]:
    """Finds each cell's outcome, by splitting the batch for as long as it is not clean.

    If no part shows the trouble of the whole, every op of the batch gets the finding.
    """
    trial = attempt(batch)
    refusals = dict(trial.unsupported)
    outcomes = {
        c: CellResult(Status.UNSUPPORTED, refusals[c.op]) for c in batch if c.op in refusals
    }
    rest = [cell for cell in batch if cell not in outcomes]
    if trial.outcome.status.clean or len(rest) <= 1:
        return outcomes | dict.fromkeys(rest, trial.outcome)
    for part in _chunks(rest, -(-len(rest) // _PARTS)):
        outcomes |= resolve(part, attempt)
    if _explained(trial.outcome.status, {outcome.status for outcome in outcomes.values()}):
        return outcomes
    detail = f"only in one graph of {', '.join(cell.op for cell in rest)}: {trial.outcome.detail}"
    together = dataclasses.replace(trial.outcome, detail=detail)
    return outcomes | {c: together for c in rest if outcomes[c].status is not Status.UNSUPPORTED}


def _explained(whole: Status, parts: set[Status]) -> bool:
    """Whether the parts account for the batch's trouble. A mismatch is never dropped."""
    if whole is Status.FAIL:
        return whole in parts
    # The parts of a skipped batch have now been checked.
    return whole is Status.SKIP or not all(part.clean for part in parts)


def _chunks(cells: Sequence[Cell], size: int) -> list[list[Cell]]:
    return [list(cells[start : start + size]) for start in range(0, len(cells), size)]


def _attempt(batch: Sequence[Cell], worker: Worker, target: Target, folder: Path) -> BatchResult:
    request = {"batch": batch, "device": target.device, "seed": target.seed, "folder": str(folder)}
    try:
        reply = worker.ask(request, target.timeout)
    except WorkerDied as how:
        assert worker.log is not None
        return BatchResult(CellResult(Status.CRASH, f"{how}; see {worker.log.name}"))
    outcome = CellResult(Status(reply["outcome"]["status"]), reply["outcome"]["detail"])
    return BatchResult(outcome, tuple(map(tuple, reply["unsupported"])))


# Variables that can change an outcome, and so must be the same when a sweep resumes.
_VERDICT_VARIABLES = ("ACCCHECK_TOLERANCE", "ACCCHECK_STAGES")


def choose_device(asked: str | None, interpret: bool) -> torch.device:
    if asked is None:
        return torch.device("cuda" if torch.cuda.is_available() and not interpret else "cpu")
    kind, colon, number = asked.strip().lower().partition(":")
    if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
        raise InputError(f"--device {asked!r} is not understood: it takes cpu, cuda or cuda:N")
    if kind == "cpu":
        return torch.device(kind)
    if interpret:
        raise InputError("the interpreter runs on the CPU; drop --device or the interpreter")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {asked}: this torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(kind + colon + number)


def backend(device: torch.device, interpret: bool) -> str:
    return "interpreter" if interpret else "cpp" if device.type == "cpu" else "cuda"


def describe(device: torch.device, interpret: bool) -> dict[str, Any]:
    """What the outcomes depend on. A sweep resumes only if all of it is unchanged."""
    on_cpu = device.type == "cpu"
    return {
        "backend": backend(device, interpret),
        "hardware": torch.backends.cpu.get_cpu_capability()
        if on_cpu
        else torch.cuda.get_device_name(device),
        "torch": str(torch.__version__),
        "triton": _triton_version() if interpret or not on_cpu else None,
        "acccheck": __version__,
        **{name: os.environ[name] for name in _VERDICT_VARIABLES if os.environ.get(name)},
    }


def worker_environment(interpret: bool, jobs: int) -> dict[str, str]:
    """The workers share the cores, unless the user has said how many threads to use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = str(max(1, (cores or 1) // jobs))
    threads = {"OMP_NUM_THREADS": share, "TORCHINDUCTOR_COMPILE_THREADS": share} if jobs > 1 else {}
    return {**threads, **os.environ, "ACCCHECK": "0", "ACCCHECK_INTERPRET": str(int(interpret))}


def _triton_version() -> str | None:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None
