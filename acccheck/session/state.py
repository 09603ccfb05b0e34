"""A stretch of checking under one set of settings, with its report and its folder."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import platform
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from ..base.guard import guard
from ..base.log import logger, printable, rank
from ..base.skips import SkipReason
from ..base.version import __version__
from ..dumps.run_folder import RunFolder
from ..report import store
from ..report.conclusion import Conclusion
from ..report.jobs import placement
from ..report.records import (
    AccuracyError,
    Failure,
    GraphRecord,
    KernelRecord,
    Tally,
    uncounted_note,
    undecided_entry,
)
from ..report.results import Report
from ..report.summary import findings, summary
from ..settings import Globs, Settings
from . import process_tree

# Past this many failures a run is plainly broken, and each further one gets less log and disk.
MANY_FAILURES = 50
# The most seconds of counts that a killed job loses. A thousand ranks write 17 reports a second.
_LONGEST_PAUSE = 60.0
# Whole-graph checks that are saved at once, so that a short job that is killed still shows them.
_FIRST_GRAPHS = 8
# Of a session's failures and gaps, those that it passes on to the process that started it.
_POSTED = 3


class CallListener(Protocol):
    """Hears of each call of a graph, and of its launches. `intermediates.Observer` is one."""

    def call(self, checker: Any, run: Callable[[], Any], args: Sequence[Any]) -> Any: ...

    def wants(self, schedule: Any) -> bool: ...

    def launched(self, schedule: Any, launch: Any, wrong: Iterable[int] | None, /) -> None: ...


class Session:
    def __init__(self, settings: Settings, *, is_block: bool = True) -> None:
        """A session that is no block lasts until the process ends."""
        self.settings, self._is_block = settings, is_block
        self.report = Report(rank=rank(), finished=False, strict=settings.strict)
        self.folder = RunFolder(settings.dir, settings.max_disk)
        # Held to change the report: a backward pass runs on a thread of its own.
        self.lock = threading.RLock()
        # What the checkers keep from call to call, by the graph that they keep it for.
        self.state: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.closing = contextlib.ExitStack()  # what they clean up when the session ends
        # Failed launches so far, repeats included: a change tells that a call went wrong.
        self.failed_launches = 0
        self.undecided_checks = 0  # likewise, of launches and graphs that could not be judged
        # `.wrapper` is the one that this thread entered last; the whole-graph check asks.
        self.entered = threading.local()
        self.observer: CallListener | None = None
        self._kernels: dict[tuple[str, str], KernelRecord] = {}
        self._graphs: dict[str, GraphRecord] = {}
        self._unraised: list[tuple[threading.Thread, Failure]] = []
        # Held while a failed launch is looked into, so that two threads do not both do it.
        self.inquiry = threading.RLock()
        self._provisional: list[Failure] = []
        self._next_save, self._pause = 0.0, 1.0
        self._covered = 0
        self._token = process_tree.token()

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
                if len(self._graphs) == 1:
                    self._post()  # a worker that is killed in its first call has not finished
            return self._graphs[name]

    def skip(self, record: KernelRecord | GraphRecord, reason: SkipReason) -> None:
        """Counts a skip, and logs it the first time."""
        if reason.is_undecided:
            self._undecided(record, reason)
            return
        with self.lock:
            new = record.count_skip(reason)
        if new:
            say = logger.debug if reason.is_chosen else logger.warning
            level = "kernel" if isinstance(record, KernelRecord) else "graph"
            say(printable(f"{level}={record.name} skipped: {reason}"))

    def _undecided(self, record: KernelRecord | GraphRecord, reason: SkipReason) -> None:
        """It may be a bug, so it is logged, saved and raised as a failure is."""
        with self.lock:
            new = record.count_skip(reason)
            self.undecided_checks += 1
            self.fail_again(undecided_entry(record, record.differences[0]))
            if new and reason.text in record.skip_reasons:  # else it is one of many
                logger.error(undecided_entry(record, reason.text).message)
                if self.undecided_checks <= MANY_FAILURES:
                    self._try_to_save()
                self._next_save = 0.0  # in any case, when its graph returns

    def note(self, graph: str, text: str) -> None:
        """Says, once, what limits the coverage of a graph."""
        with self.lock:
            notes = self.graph(graph).notes
            if text not in notes:
                notes.append(text)
                logger.warning(printable(f"graph={graph} {text}"))

    def cover(self, wrapper: GraphRecord, graph: str, gap: SkipReason | None) -> None:
        """Notes that a whole-graph check of `graph` saw this wrapper run, and what it left out."""
        with self.lock:
            if not wrapper.compared:
                wrapper.part_of = graph
                wrapper.cover(gap)
                self._covered += 1
                if self._covered <= _FIRST_GRAPHS:
                    self._try_to_save()

    @contextlib.contextmanager
    def suspecting(self, record: GraphRecord, reason: SkipReason) -> Iterator[None]:
        """A difference is undecided until the body has looked into it, should a kill come first."""
        with self.lock:
            record.count_skip(reason)
            self._try_to_save()
        try:
            yield
        except Exception:
            self._withdraw(record, reason)
            raise
        self._withdraw(record, reason)

    def _withdraw(self, record: GraphRecord, reason: SkipReason) -> None:
        with self.lock:
            record.take_back(reason, None)
            self._try_to_save()

    def skip_kernels(self, graph: str, reason: SkipReason) -> None:
        """For a graph whose launches are neither checked nor counted."""
        self.note(graph, uncounted_note(reason))

    def fail(self, failure: Failure) -> None:
        """Adds a failure that the caller has logged and counted."""
        with self.lock:
            self.report.failures.append(failure)
            self._provisional.clear()
            self.fail_again(failure)
            if len(self.report.failures) <= MANY_FAILURES:
                self.save()
            self._next_save = 0.0  # its launch is counted by the time that the graph returns

    @contextlib.contextmanager
    def describing(self, failure: Failure, record: Tally | None) -> Iterator[None]:
        """Stands in for the failure that the body adds, should a kill or Ctrl-C come first."""
        self._provisional = [failure]
        if len(self.report.failures) < MANY_FAILURES:
            self.save()
        try:
            yield
        except BaseException as error:
            if record and not isinstance(error, Exception):
                record.failed += 1  # the launch will not get as far as being counted
            if self._provisional:
                self.fail(failure)
            raise

    def fail_again(self, failure: Failure) -> None:
        """A repeat is not stored, but it still raises."""
        with self.lock:
            entry = threading.current_thread(), failure
            if self.settings.on_fail == "raise" and entry not in self._unraised:
                self._unraised.append(entry)

    def raise_pending(self) -> None:
        """Called when a graph has returned: raising inside it would strand other ranks."""
        if not self._unraised:
            return
        with self.lock:
            # Another thread that is still in its graph will raise its own.
            me = threading.current_thread()
            mine = [entry for entry in self._unraised if entry[0] is me or not entry[0].is_alive()]
            self._unraised = [entry for entry in self._unraised if entry not in mine]
        if mine:
            raise AccuracyError([failure for _, failure in mine])

    def checkpoint(self) -> None:
        """Saves at growing intervals: long jobs end by a signal, which runs no exit handler."""
        if (now := time.monotonic()) >= self._next_save:
            self._next_save, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
            self._try_to_save()

    def _try_to_save(self) -> None:
        with guard("saving the report"):  # the user's call must not pay for a lack of memory
            self.save()

    def save(self) -> None:
        with self.lock:
            with self.folder.writing():
                known = self.report.environment  # the process group may be gone by now
                self.report.environment = {k: v or known.get(k) for k, v in environment().items()}
                if self.report.rank is None:
                    self.report.rank = rank()
                store.save(self._as_it_stands(), self.folder.path())
                self.report.folder = self.folder.path()
            self._post()

    def _as_it_stands(self) -> Report:
        failures = [*self.report.failures, *self._provisional]
        return dataclasses.replace(self.report, failures=failures)

    def _post(self) -> None:
        """Tells the processes that answer for this one, even if the report cannot be written."""
        if relatives := process_tree.joined():
            report = self._as_it_stands()
            whole = Conclusion.of(report)
            gaps = sorted(whole.gaps, key=lambda gap: not gap.unasked)[:_POSTED]
            standing = process_tree.ProcessResult(
                Conclusion(whole.name, tuple(gaps)),
                binding=sets_status(self.settings, is_block=self._is_block),
                finished=bool(report.finished),
                findings=list(itertools.islice(findings(report), _POSTED)),
                report=str(report.folder / store.FILE_NAME) if report.folder else None,
            )
            relatives.post(self._token, standing)

    def close(self, *, quiet: bool = False, finished: bool = True) -> None:
        self.closing.close()
        self.report.finished = finished
        if self.report.kernels or self.report.graphs:
            self.save()
        else:
            self._post()
        self.state.clear()
        if not quiet:
            for line in summary(self.report):
                logger.warning(line)
            for line in self._idle_fallbacks():
                logger.warning(printable(line))

    def _idle_fallbacks(self) -> Iterator[str]:
        """The user counts on these for right results, and an id changes with its kernel's code."""
        named = self.settings.fallback.named
        for glob in named.include if named and self.report.kernels else ():
            kernels = [k for k in self.report.kernels if Globs((glob,)).matches(k.name, k.id)]
            if not kernels:
                yield (
                    f"ACCCHECK_FALLBACK: {glob} names no kernel of this run, so nothing was "
                    "replaced. An id changes with the kernel's code; ACCCHECK=1 gives the new one."
                )
            elif not any(kernel.replaced for kernel in kernels):
                yield f"ACCCHECK_FALLBACK: no launch of {glob} could be replaced; see the skips."


def sets_status(settings: Settings, *, is_block: bool) -> bool:
    """A run is known to be partial only at its end, when a process can no longer raise."""
    too_late = settings.on_fail == "raise" and settings.strict and not is_block
    return settings.on_fail == "exit" or too_late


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
        "family": process_tree.name(),
        **placement(),
    }
