"""Faults are planted in other processes, since one may crash or break the GPU's context."""

import contextlib
import dataclasses
import multiprocessing
import os
import queue
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

from .planting import false_alarms, plant


class Worker:
    """A process that is replaced when a call fails, and killed at the deadline."""

    def __init__(self, deadline):
        self._deadline, self._pool, self._pid = deadline, None, None

    @property
    def late(self):
        return self._deadline is not None and time.monotonic() >= self._deadline

    def call(self, function, *args):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._pid = self._pool.submit(os.getpid).result()
        timeout = self._deadline and max(self._deadline - time.monotonic(), 0)
        try:
            return self._pool.submit(function, *args).result(timeout)
        except Exception:
            for child in multiprocessing.active_children():
                if child.pid == self._pid:
                    child.kill()
            self.close()
            raise

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = self._pid = None


@dataclasses.dataclass
class Results:
    faults: list = dataclasses.field(default_factory=list)
    clean: list = dataclasses.field(default_factory=list)  # dtype, and `false_alarms`
    broken: list = dataclasses.field(default_factory=list)


def work(tasks, options, deadline, results):
    with contextlib.closing(Worker(deadline)) as worker, contextlib.suppress(queue.Empty):
        while not worker.late:
            run_workload(worker, *tasks.get_nowait(), options, results)


def run_workload(worker, workload, numbers, options, results):
    def attempt(what, function, *args):
        try:
            return worker.call(function, workload, *args)
        except Exception as error:
            if not worker.late:
                results.broken.append(f"{workload}, {what}: {error!r:.300}")
                print(traceback.format_exc()[-3000:], file=sys.stderr, flush=True)

    start = time.monotonic()
    if (counts := attempt("the unedited model", false_alarms)) is None:
        return
    results.clean.append((workload.dtype, counts))
    print(workload, f"ready in {time.monotonic() - start:.0f} s:", dict(counts), flush=True)
    for number in numbers:
        if not worker.late and (fault := attempt(f"fault {number}", plant, options, number)):
            results.faults.append(fault)
