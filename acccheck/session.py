"""A stretch of checking under one set of settings, with its report and its folder."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

from . import __version__
from .errors import AccuracyError
from .report import store
from .report.folder import RunFolder
from .report.jobs import placement
from .report.log import logger, printable, rank
from .report.results import Failure, GraphRecord, KernelRecord, Report, Tally
from .report.summary import summary
from .settings import Settings
from .skips import is_chosen

# Names a file for any process to create on a failure: `acccheck run` answers for children too.
FAILURE_FLAG = "_ACCCHECK_FAILURE_FLAG"


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.report = Report(rank=rank())
        self.folder = RunFolder(settings.dir, settings.max_disk)
        # Held to change the report: a backward pass runs on a thread of its own.
        self.lock = threading.RLock()
        # What the checkers keep from call to call, by the graph that they keep it for.
        self.state: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.closing = contextlib.ExitStack()  # what they clean up when the session ends
        # Failed launches so far, repeats included: a change tells that a call went wrong.
        self.failed_launches = 0
        self._kernels: dict[tuple[str, str], KernelRecord] = {}
        self._graphs: dict[str, GraphRecord] = {}
        self._unraised: list[Failure] = []

    def kernel(self, new: KernelRecord) -> KernelRecord:
        """The report's entry for a kernel; `new` becomes it if there is none."""
        with self.lock:
            record = self._kernels.setdefault((new.graph, new.id), new)
            if record is new:
                self.report.kernels.append(new)
            return record

    def graph(self, name: str) -> GraphRecord:
        with self.lock:
            if name not in self._graphs:
                self._graphs[name] = GraphRecord(name=name)
                self.report.graphs.append(self._graphs[name])
            return self._graphs[name]

    def skip(self, record: Tally, subject: str, reason: str) -> None:
        """Counts a skip, and logs it the first time. `subject` is kernel=<name> or graph=<name>."""
        with self.lock:
            new = record.count_skip(reason)
        if new:
            say = logger.debug if is_chosen(reason) else logger.warning
            say(printable(f"{subject} skipped: {reason}"))

    def note(self, graph: str, text: str) -> None:
        """Says, once, what limits the coverage of a graph."""
        with self.lock:
            notes = self.graph(graph).notes
            if text not in notes:
                notes.append(text)
                logger.warning(printable(f"graph={graph} {text}"))

    def fail(self, failure: Failure) -> None:
        """Adds a failure that the caller has logged and counted."""
        with self.lock:
            self.report.failures.append(failure)
            self.fail_again(failure)
            self.save()
        if flag := os.environ.get(FAILURE_FLAG):
            with contextlib.suppress(OSError):
                Path(flag).touch()

    def fail_again(self, failure: Failure) -> None:
        """A repeat is not stored, but it still raises."""
        with self.lock:
            if self.settings.on_fail == "raise" and failure not in self._unraised:
                self._unraised.append(failure)

    def raise_pending(self) -> None:
        """Called when a graph has returned: raising inside it would strand other ranks."""
        if self._unraised:
            with self.lock:
                failures, self._unraised = self._unraised, []
            raise AccuracyError(failures)

    def save(self) -> None:
        with self.lock, self.folder.writing():
            self.report.environment = environment()
            if self.report.rank is None:
                self.report.rank = rank()
            store.save(self.report, self.folder.path())
            self.report.folder = self.folder.path()

    def close(self, *, quiet: bool = False) -> None:
        self.closing.close()
        if self.report.kernels or self.report.graphs:
            self.save()
        self.state.clear()
        if not quiet:
            for line in summary(self.report):
                logger.warning(line)


def environment() -> dict[str, Any]:
    import torch

    return {
        "acccheck": __version__,
        "torch": str(torch.__version__),
        "triton": getattr(sys.modules.get("triton"), "__version__", None),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        **placement(),
    }
