"""A stretch of checking under one set of settings, with its report and its running passes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import math
import os
import platform
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

from ..base import __version__
from ..base.errors import calling_thread, reraise_interrupt
from ..base.guard import guard
from ..base.locks import fork_safe_lock
from ..base.log import logger, printable, rank
from ..base.skips import SkipReason
from ..dumps import RunFolder
from ..report.conclusion import Conclusion
from ..report.findings import undecided_entry
from ..report.merge import placement, world_size
from ..report.records import (
    REPORT_FILE,
    AccuracyError,
    Failure,
    GraphRecord,
    KernelRecord,
    Tally,
    uncounted_note,
)
from ..report.results import Report
from ..report.summary import findings, summary
from ..settings import Globs, Settings
from . import exit_status

# Past this many failures a run is plainly broken, and each further one gets less log and disk.
MANY_FAILURES = 50
# The most seconds of counts that a killed job loses. A thousand ranks write 17 reports a second.
_LONGEST_INTERVAL = 60.0
# Whole-graph checks that are saved at once, so that a short job that is killed still shows them.
_FIRST_GRAPHS = 8
# Of a session's failures and gaps, those that it passes on to the process that started it.
_POSTED = 3
# Seconds. A collective times out after 100 in torchtitan, and a compilation may overrun this.
_PAUSE_IN_A_JOB = 45.0

Kept = TypeVar("Kept")


class CallObserver(Protocol):
    """Records chosen calls of graphs, and their launches. `graph_check/values/` has them."""

    def listener(self, checker: Any) -> Any: ...

    def launched(self, schedule: Any, launch: Any, wrong: Iterable[int] | None, /) -> None: ...


class LaunchChoice(Enum):
    """Which launches of a wrapper are checked under ACCCHECK_BUDGET."""

    SAMPLED = auto()  # those that the wrapper's own budget chooses
    ALL = auto()  # a CUDA graph tree has been bypassed for this call, and its budget pays
    NONE = auto()  # a CUDA graph tree is warming up or recording, in a memory pool of its own


class KernelNaN(NamedTuple):
    """A launch that made a NaN where the eager replay of its slice has a number."""

    kernel: str
    op: str | None
    source: str | None
    has_halves: bool


@dataclass(eq=False)
class PassContext:
    """One forward or backward pass of a compiled graph, as the wrappers inside it see it.

    AOTAutograd stands between the whole-graph check and Inductor's wrappers, and passes on no
    argument of ours. So the check makes its context the thread's current one while the pass runs
    (`Session.entering`), and a wrapper asks the session for it. A compiled function that is called
    in the middle of a pass, by a custom op or by checkpointing, gets a context of its own.
    """

    # From the caller, for the wrappers.
    is_backward: bool = False
    is_compared: bool = False  # so it must run launch by launch, and not as a CUDA graph
    logs: list[Any] = field(default_factory=list)  # each `ValueLog` that the launches write to
    recording: Any = None  # of the session's observer
    rejection: str | None = None  # what eager has raised for this call
    is_twin: bool = False  # of a graph with a C++ wrapper; see `graph_check/twin.py`
    launches: LaunchChoice = LaunchChoice.SAMPLED
    # When work beside the pass began, and the seconds that the compiled code itself took.
    started: float = 0.0
    own_time: float = 0.0
    # From the wrappers, for the caller.
    wrapper: GraphRecord | None = None  # the one that was entered last
    compiled: Any = None  # gives the `CompiledFxGraph` that returned last
    kernel_nan: KernelNaN | None = None  # the first


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.context = PassContext()  # for wrappers that no whole-graph check has called


class _Entering:
    """A class, since every call of every graph pays for it and a generator costs thrice as much."""

    def __init__(self, current: _ThreadState, context: PassContext) -> None:
        self._current, self._context = current, context

    def __enter__(self) -> None:
        self._outer, self._current.context = self._current.context, self._context

    def __exit__(self, *_: object) -> None:
        self._current.context = self._outer


class Session:
    """Collects the results of one `checking()` block, or of a process run under ACCCHECK=1.

    The checks tell it what they found. It counts that in the report, logs it, saves report.json
    and, under ACCCHECK_ON_FAIL=raise, raises once the graph has returned.

    Any thread may call it: a server runs one model from many, and autograd runs a GPU's backward
    pass on its own. So anyone may read `report`, but its counts change only under `lock`, which
    these methods take themselves.
    """

    def __init__(self, settings: Settings, *, is_block: bool = True) -> None:
        """A session that is no block lasts until the process ends."""
        self.settings, self._is_block = settings, is_block
        self.report = Report(rank=rank(), finished=False, strict=settings.strict)
        self.folder = RunFolder(settings.dir, settings.max_disk)
        self.observer: CallObserver | None = None
        self.is_closed = False
        self._current = _ThreadState()
        # A thread that needs both takes `_investigation` first.
        self.lock, self._investigation = fork_safe_lock(), fork_safe_lock()
        self._state: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._closing = contextlib.ExitStack()
        self._kernels: dict[tuple[str, str], KernelRecord] = {}
        self._graphs: dict[str, GraphRecord] = {}
        # How often a launch has failed, repeats included. A rise shows that a call went wrong.
        self.failed_launches = 0
        self._undecided_checks = self._covered = self._taken = 0
        self._unraised: list[tuple[threading.Thread, Failure]] = []
        self._untaken: dict[tuple[bool, str], Failure] = {}  # see `take_findings`
        self._provisional: dict[int, Failure] = {}  # by thread; see `describing`
        self._next_save, self._save_interval = 0.0, 1.0
        self._paused = 0.0  # the seconds that searches for a culprit have taken
        self._token, self._started = exit_status.token(), time.monotonic()

    # What the checks keep for the length of a session.

    def context(self) -> PassContext:
        """That of the pass that is running on this thread."""
        return self._current.context

    def entering(self, context: PassContext) -> contextlib.AbstractContextManager[None]:
        return _Entering(self._current, context)

    def state_for(self, key: object, make: Callable[[], Kept]) -> Kept:
        """What a check keeps from call to call. It is made once, and lives no longer than `key`."""
        kept: Kept | None = self._state.get(key)
        if kept is None:
            with self.lock:
                kept = self._state.setdefault(key, make())
        return kept

    def forget_state(self) -> None:
        """The next call of each graph is then checked as if it were its first."""
        with self.lock:
            self._state.clear()

    def on_close(self, action: Callable[[], object]) -> None:
        self._closing.callback(action)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """For writing to the run's folder, one thread at a time. A full disk is only logged."""
        with self.lock, self.folder.writing():
            yield

    # The report's records, and their counts.

    def kernel(self, new: KernelRecord) -> KernelRecord:
        """The report's record of a kernel; `new` becomes it if there is none."""
        with self.lock:
            record = self._kernels.setdefault((new.graph, new.id), new)
            if record is new:
                self.report.kernels.append(new)
            return record

    def own_kernel(self, name: str, source: str | None = None) -> KernelRecord:
        """The record of a user's kernel, Function or custom op that no wrapper launches itself.

        Count its launches with `count_pass`, `count_failed` and `skip`. Until one is checked the
        run is at best partial, so make the record as soon as a check is promised.
        """
        return self.kernel(KernelRecord(name=name, backend="handwritten", id=name, source=source))

    def graph(self, name: str) -> GraphRecord:
        """The report's record of a graph, which is added if there is none."""
        with self.lock:
            if name not in self._graphs:
                self._graphs[name] = GraphRecord(name=name)
                self.report.graphs.append(self._graphs[name])
                if len(self._graphs) == 1:
                    self._post()  # a worker that is killed in its first call has not finished
            return self._graphs[name]

    def expect(self, name: str, gap: SkipReason, branch_kernels: Sequence[str] = ()) -> GraphRecord:
        """Lists a graph that must be compared with eager before the run counts as verified.

        `gap` is the reason that the report gives until then. `branch_kernels` must be checked too,
        although a call may not reach them.
        """
        with self.lock:
            record = self.graph(name)
            if record.compared is None:
                record.cover(gap)
            record.branch_kernels = list(branch_kernels) or record.branch_kernels
            return record

    def cover(
        self, wrapper: GraphRecord, graph: str, gap: SkipReason | None, share: float = 0.0
    ) -> None:
        """Notes that a whole-graph check of `graph` saw this wrapper run, and what it left out."""
        with self.lock:
            if not wrapper.compared:
                wrapper.part_of = graph
                wrapper.cover(gap, share)
                self._covered += 1
                if self._covered <= _FIRST_GRAPHS:
                    self.save()

    def count_call(self, graph: GraphRecord) -> int:
        """Returns the number of this call of the graph."""
        with self.lock:
            graph.calls += 1
            return graph.calls

    def count_compared(self, graph: GraphRecord, number: int) -> None:
        with self.lock:
            graph.compared_calls += 1
            graph.last_compared = max(graph.last_compared, number)

    def count_pass(self, record: Tally, ill_conditioned_op: str | None = None) -> int:
        """Returns how many have passed now."""
        with self.lock:
            record.passed += 1
            if ill_conditioned_op:
                record.ill_conditioned += 1
                if ill_conditioned_op not in record.ill_conditioned_ops:
                    record.ill_conditioned_ops.append(ill_conditioned_op)
            return record.passed

    def count_failed(self, record: KernelRecord) -> None:
        with self.lock:
            record.failed += 1

    def skip(self, record: KernelRecord | GraphRecord, reason: SkipReason) -> None:
        """Counts a skip, and logs it the first time."""
        if reason.is_undecided:
            self._undecided(record, reason)
        else:
            self.count_skips([(record, reason, 1)])

    def count_skips(
        self, skips: Iterable[tuple[KernelRecord | GraphRecord, SkipReason, int]]
    ) -> None:
        """Counts each of these ordinary skips so many times, and logs those that are new."""
        with self.lock:
            for record, reason, times in skips:
                # Nearly every call under a budget ends here, and `count_skip` costs thrice this.
                if (text := reason.text) in record.skip_reasons:
                    record.skipped += times
                    record.skip_reasons[text] += times
                elif record.count_skip(reason, times):
                    say = logger.debug if reason.is_chosen else logger.warning
                    level = "kernel" if isinstance(record, KernelRecord) else "graph"
                    say(printable(f"{level}={record.name} skipped: {reason}"))

    def skip_kernels(self, graph: str, reason: SkipReason) -> None:
        """For a graph whose launches are neither checked nor counted."""
        self.note(graph, uncounted_note(reason))

    def note(self, graph: str, text: str) -> None:
        """Says, once, what limits the coverage of a graph."""
        with self.lock:
            notes = self.graph(graph).notes
            if text not in notes:
                notes.append(text)
                logger.warning(printable(f"graph={graph} {text}"))

    # Failures, and differences that could not be judged.

    @property
    def has_many_failures(self) -> bool:
        return len(self.report.failures) >= MANY_FAILURES

    def investigating(self) -> contextlib.AbstractContextManager[object]:
        """Held from asking whether a failure is new until it is published, so that it is once."""
        return self._investigation

    @contextlib.contextmanager
    def diagnosing(self) -> Iterator[Callable[[], bool]]:
        """Times a search for a culprit. It gives a function that tells whether time is left.

        The other ranks of a job wait meanwhile, and their collectives time out in the end. So the
        searches of one session share ACCCHECK_MAX_PAUSE.
        """
        limit, started = self.settings.max_pause, time.monotonic()
        if limit is None:
            limit = _PAUSE_IN_A_JOB if (world_size() or 1) > 1 else math.inf
        try:
            yield lambda: self._paused + time.monotonic() - started < limit
        finally:
            with self.lock:
                self._paused += time.monotonic() - started

    def publish(self, failure: Failure, *, log: Sequence[str] | None = None) -> None:
        """Logs a new failure, stores it in report.json, and has it raised if the settings say so.

        `log` is for a caller who has logged a part of the message already, and gives the rest.
        """
        for line in failure.message.split("\n") if log is None else log:
            logger.error(printable(line))
        with self.lock:
            self.report.failures.append(failure)
            self._provisional.pop(threading.get_ident(), None)
            self.repeat(failure)
            if len(self.report.failures) <= MANY_FAILURES:
                self.save()
            self._next_save = 0.0  # its launch is counted by the time that the graph returns

    def repeat(self, failure: Failure) -> None:
        """A published failure has happened again. It counts and raises, but is not stored twice.

        A kernel's record is left to `count_failed`, since one check may span several launches.
        """
        with self.lock:
            if failure.level == "graph":
                self.graph(failure.graph).failed += 1
            else:
                self.failed_launches += 1
            self._queue(failure, is_undecided=False)

    def presume_failed(self, record: KernelRecord) -> bool:
        """Whether a launch of a failed kernel may go unjudged, since a failure would be no news.

        If so, the launch explains a wrong result of its graph as a failed one would.
        """
        with self.lock:
            is_known = self.settings.on_fail != "raise" and (False, record.id) in self._untaken
            self.failed_launches += is_known
            return is_known

    @contextlib.contextmanager
    def describing(self, failure: Failure, record: KernelRecord | None = None) -> Iterator[None]:
        """Saves a short form of the failure that the body will publish, in case it never does.

        A dump and a diagnosis can take minutes, and a kill or Ctrl-C may come first.
        """
        with self.lock:
            self._provisional[threading.get_ident()] = failure
            if not self.has_many_failures:
                self.save()
        try:
            yield
        except BaseException as error:
            if record and _is_interrupt(error):
                self.count_failed(record)  # the launch will not get as far as being counted
            if threading.get_ident() in self._provisional:
                self.publish(failure, log=())
            raise

    @contextlib.contextmanager
    def suspecting(self, record: GraphRecord, reason: SkipReason) -> Iterator[None]:
        """Saves a difference as undecided while the body looks into it, in case a kill comes."""
        with self.lock:
            record.count_skip(reason)
            self.save()
        is_interrupted = False
        try:
            yield
        except BaseException as error:
            is_interrupted = _is_interrupt(error)
            raise
        finally:
            if not is_interrupted:
                with self.lock:
                    record.take_back(reason, None)
                    self.save()

    def _undecided(self, record: KernelRecord | GraphRecord, reason: SkipReason) -> None:
        """It may be a bug, so it is logged, saved and raised as a failure is."""
        with self.lock:
            new = record.count_skip(reason)
            self._undecided_checks += 1
            self._queue(undecided_entry(record, record.differences[0]), is_undecided=True)
            if new and reason.text in record.skip_reasons:  # else it is one of many
                logger.error(undecided_entry(record, reason.text).message)
                if self._undecided_checks <= MANY_FAILURES:
                    self.save()
                self._next_save = 0.0  # in any case, when its graph returns

    def _queue(self, finding: Failure, *, is_undecided: bool) -> None:
        self._untaken.setdefault((is_undecided, finding.stable_id), finding)
        entry = calling_thread(), finding
        if self.settings.on_fail == "raise" and entry not in self._unraised:
            self._unraised.append(entry)

    def take_findings(self, test: str | None) -> tuple[list[Failure], list[Failure]]:
        """The failures since the last call, repeats included, and the undecided checks.

        Those that are new get `test` in their details, as the test in which they happened.
        """
        with self.lock:
            new, self._taken = self.report.failures[self._taken :], len(self.report.failures)
            untaken, self._untaken = self._untaken.items(), {}
            repeats = [entry for (is_undecided, _), entry in untaken if not is_undecided]
            undecided = [entry for (is_undecided, _), entry in untaken if is_undecided]
            for entry in (*new, *undecided):
                entry.details["test"] = test
            return new + repeats, undecided

    def raise_pending(self) -> None:
        """Called when a graph has returned: raising inside it would strand other ranks."""
        if not self._unraised or self.context().is_twin:
            return
        with self.lock:
            # Another thread that is still in its graph will raise its own.
            me = calling_thread()
            mine = [entry for entry in self._unraised if entry[0] is me or not entry[0].is_alive()]
            self._unraised = [entry for entry in self._unraised if entry not in mine]
        if mine:
            raise AccuracyError([failure for _, failure in mine])

    # Saving and closing.

    def checkpoint(self) -> None:
        """Saves at growing intervals: long jobs end by a signal, which runs no exit handler."""
        if (now := time.monotonic()) >= self._next_save:
            self._next_save = now + self._save_interval
            self._save_interval = min(2 * self._save_interval, _LONGEST_INTERVAL)
            self.save()

    def save(self) -> None:
        """It does not raise, since the user's call must not pay for a lack of memory."""
        with self.lock, guard("saving the report"):
            with self.folder.writing():
                known = self.report.environment  # the process group may be gone by now
                self.report.environment = {k: v or known.get(k) for k, v in environment().items()}
                if self.report.rank is None:
                    self.report.rank = rank()
                self._as_it_stands().save(self.folder.path())
                self.report.folder = self.folder.path()
            self._post()

    @property
    def is_used(self) -> bool:
        """Whether it has met any compiled code. Until then it writes nothing to disk."""
        return bool(self.report.kernels or self.report.graphs)

    def report_so_far(self) -> Report:
        """A copy of the report, as if the session ended now."""
        with self.lock:
            if self.is_used:
                self.save()
            return dataclasses.replace(copy.deepcopy(self.report), finished=True)

    def _as_it_stands(self) -> Report:
        failures = [*self.report.failures, *self._provisional.values()]
        return dataclasses.replace(self.report, failures=failures)

    def _post(self) -> None:
        """Passes the conclusion up to the parent processes, even if no report can be written."""
        if relatives := exit_status.joined():
            report = self._as_it_stands()
            whole = Conclusion.of(report)
            gaps = sorted(whole.gaps, key=lambda gap: not gap.unasked)[:_POSTED]
            standing = exit_status.ProcessResult(
                Conclusion(whole.name, tuple(gaps)),
                binding=sets_status(self.settings, is_block=self._is_block),
                finished=bool(report.finished),
                findings=tuple(itertools.islice(findings(report), _POSTED)),
                report=str(report.folder / REPORT_FILE) if report.folder else None,
            )
            relatives.post(self._token, standing)

    def close(self, *, quiet: bool = False, finished: bool = True) -> None:
        """Saves the report for the last time and, unless `quiet`, logs the summary."""
        self._closing.close()
        self._list_unused_references()
        self.is_closed = True
        with self.lock:
            self.report.finished = finished
            if self.is_used:
                self.save()
            else:
                self._post()
        self.forget_state()
        if not quiet:
            for line in summary(self.report, brief=True):
                logger.warning(line)
            for line in self._idle_fallbacks():
                logger.warning(printable(line))

    def _list_unused_references(self) -> None:
        """A reference that never ran is a gap. Whoever has registered one has imported this."""
        registry = sys.modules.get("acccheck.reference.registry")
        if registry and self.settings.mode == "check":
            for registration in registry.unused_since(self._started):
                self.own_kernel(registration.name, registration.source)

    def _idle_fallbacks(self) -> Iterator[str]:
        """Warns of names in ACCCHECK_FALLBACK that replaced nothing: the user relies on them."""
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


def _is_interrupt(error: BaseException) -> bool:
    """Whether it passes through the guard, as Ctrl-C does and what a signal handler raises."""
    try:
        reraise_interrupt(error)
    except BaseException:
        return True
    return not isinstance(error, Exception)


def sets_status(settings: Settings, *, is_block: bool) -> bool:
    """Whether the session's conclusion becomes the exit status of the process.

    That is so under on_fail="raise" too if it is strict: a run is known to be partial only at its
    end, when a process can no longer raise.
    """
    too_late = settings.on_fail == "raise" and settings.strict and not is_block
    return settings.on_fail == "exit" or too_late


def environment() -> dict[str, Any]:
    """The versions, hardware and place in a job that a report records of its process."""
    import torch

    from ..base.devices import accelerator_name

    script = os.path.basename(sys.argv[0]) if sys.argv else None
    package = getattr(sys.modules.get("__main__"), "__package__", None)  # under `python -m`
    return {
        "acccheck": __version__,
        "torch": str(torch.__version__),
        "triton": getattr(sys.modules.get("triton"), "__version__", None),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "gpu": accelerator_name(),
        "script": package if script == "__main__.py" and package else script,
        "family": exit_status.name(),
        **placement(),
    }
