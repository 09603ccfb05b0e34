"""Runs the cells of `acccheck stress` in a child process, and replaces it after a crash."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from ...base.errors import InputError
from ...base.worker import Worker, WorkerDied
from ...dumps.kernel_dump import LoadedDump
from .cells import StressCell, cells_of
from .inputs import Unsuitable, snapshot_for
from .roles import reference_starts_earlier
from .worker import CRASHED, PASSED, SKIPPED, Result, save

# Seconds for one cell, a compilation included. A wrong loop may never end.
_PATIENCE = 600
# Each crash costs a new process. By then the table has made its point.
_MAX_CRASHES = 5


def stress(dumped: LoadedDump, seed: int) -> Iterator[tuple[StressCell, Result]]:
    """Yields each cell with its result, and saves the inputs of those that crash."""
    if reference_starts_earlier(dumped):
        raise InputError(
            f"{dumped.dump.kernel} cannot be given other values: its reference starts further back "
            "in the graph than the kernel does. Try acccheck minimize"
        )
    cells, done = cells_of(dumped), 0
    for _ in range(_MAX_CRASHES):
        for cell, result in zip(cells[done:], _results(dumped, seed, done), strict=False):
            done += 1
            yield cell, _saved(dumped, cell, seed, result) if result.status == CRASHED else result
        if done == len(cells):
            return
    for cell in cells[done:]:
        yield cell, Result(SKIPPED, f"not tried, after {_MAX_CRASHES} crashes")


def _results(dumped: LoadedDump, seed: int, first: int) -> Iterator[Result]:
    """The results of one process, from cell `first` up to and including its crash."""
    arguments = [dumped.path.absolute(), seed, first]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ACCCHECK")}
    command = [sys.executable, "-m", f"{__package__}.worker", *map(str, arguments)]
    with Worker(command, environment) as worker:
        if (ready := _next(worker)).status != PASSED:
            raise InputError(f"the folder's replay.py cannot run: {ready.detail}")
        while (result := _next(worker)).status != CRASHED:
            yield result
        yield result


def _next(worker: Worker) -> Result:
    try:
        return Result(**worker.ask("next", _PATIENCE))
    except WorkerDied as how:
        return Result(CRASHED, str(how))


def _saved(dumped: LoadedDump, cell: StressCell, seed: int, crash: Result) -> Result:
    """Saves the inputs of a crash, by drawing them again from the same seed."""
    trouble = " (NOT SAVED: the reference needs the device)"
    with contextlib.suppress(Unsuitable):
        trouble = save(dumped, cell, snapshot_for(dumped, cell, seed, "cpu"))
    return Result(CRASHED, crash.detail + trouble)
