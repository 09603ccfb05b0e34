"""Chooses the checks of each call: all of them, or as many as ACCCHECK_BUDGET affords.

The replay of a CUDA graph runs no Python, so there the choice is which calls go past Inductor's
graph trees. By default all do. A capture by the program itself cannot be avoided.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from time import perf_counter
from typing import Any

from ..base.copies import has_memory
from ..base.devices import wait_for
from ..base.errors import ignoring
from ..base.locks import fork_safe_lock
from ..base.log import logger, printable
from ..base.sampling import CountSampler, Novelty, TimeSampler
from ..base.skips import Reason, SkipReason
from ..session.state import Session
from ..settings import Fallback, Settings
from .checking import KernelChecking
from .launch_loop import LaunchHooks, LaunchLoop, Listener
from .schedule import KernelCheck, LaunchSchedule, LaunchSite, SelectedChecks
from .stray_writes import MemoryChecking

# A launch that overwrites another's value nearly always does so at every call of those sizes, and
# checksums cost several passes over every argument. So they are kept in the first calls, at the
# first few sizes, and then so seldom that they add about 1% to the cost of checking.
_FIRST_CALLS, _WATCHED_SIZES, _WATCH_PERIOD = 2, 8, 256
# Under a budget, a call is checked whole at each of the watched sizes. At up to this many later
# ones it is too, unless the graph is in debt by more than one such call.
_LATER_SIZES = 1024
# The whole-graph check takes the rest of the budget, if it is on.
_PART_OF_BUDGET = 1 / 2
# Each launch of a sampled call costs something, checked or not. With at least this part of the
# checks in a sample, that stays below about a fifth of its cost.
_LEAST_SAMPLE = 1 / 8
_UNSAMPLED = SkipReason(Reason.BUDGET)


class WholeCalls:
    """Begins the calls that run every check, and has some of them watched for stray writes."""

    def __init__(self, schedule: LaunchSchedule) -> None:
        self._schedule = schedule
        self._selection: SelectedChecks | None = None
        self._watched = CountSampler(_FIRST_CALLS, _WATCH_PERIOD)
        self._sizes = Novelty(_WATCHED_SIZES)

    def checking(self, sizes: Hashable) -> KernelChecking:
        if (selection := self._selection) is None or not selection.lasts:
            selection = self._selection = SelectedChecks(self._schedule)
        is_due = self._watched.takes(self._sizes.is_new(sizes))
        is_watched = is_due and self._schedule.settings.mode == "check"
        return _checking(selection, sizes if is_watched else None)


def _checking(selection: SelectedChecks, watched_sizes: Hashable | None = None) -> KernelChecking:
    if watched_sizes is None and not selection.interpreted:
        return KernelChecking(selection)
    return MemoryChecking(selection, watched_sizes)


class BudgetedCalls:
    """Chooses which checks a call can afford, so that checking adds about `share` to its time.

    The first calls are checked whole and cost nothing, since they also compile the references. A
    call with new sizes is checked whole on credit. Any other call that the budget affords runs the
    next few checks in turn: only a few, because the ranks of a job wait for the slowest, and each
    samples at its own time. The sample doubles whenever two calls in a row can afford one.

    Each graph keeps its own account. A shared one would go to whichever graph is called most.
    """

    def __init__(self, schedule: LaunchSchedule, share: float, whole: WholeCalls) -> None:
        self._schedule, self._whole = schedule, whole
        self._time = TimeSampler(share * (_PART_OF_BUDGET if schedule.settings.stages else 1))
        self._sizes, self._lock = Novelty(_LATER_SIZES), fork_safe_lock()
        self._sizes_on_credit = _WATCHED_SIZES
        self._groups = _groups(check for check in schedule.checks if not check.skip_reason)
        self._least = self._sample = math.ceil(_LEAST_SAMPLE * len(self._groups))
        self._calls = self._last_sampled = self._next = 0
        self._own = self._whole_cost = self._last_call = 0.0  # in seconds
        self._has_fallback = schedule.settings.fallback.failed or any(
            check.replaces for check in schedule.checks
        )
        launches = [site for site in schedule.sites if site.record]
        records = {id(site.record): site.record for site in launches}
        counts = Counter((id(s.record), s.standing_skip or _UNSAMPLED) for s in launches)
        self._unsampled = [
            (record, reason, times)
            for (key, reason), times in counts.items()
            if (record := records[key])
        ]

    def begin(self, sizes: Hashable, others: Sequence[Listener]) -> LaunchHooks | None:
        """None for a call with no listener, whose launches are then counted already."""
        sites, paid = self._schedule.sites, self._choose(sizes)
        replacing = self._replacing() if self._has_fallback else []
        if not (paid or replacing):
            self._schedule.session.count_skips(self._unsampled)
            return LaunchLoop(sites, others) if others else None
        if paid:
            _wait(paid[0])  # the work of earlier graphs is not this one's
        started = perf_counter()
        checking = self._checking({*paid, *replacing}, sizes)
        loop = LaunchLoop(sites, [checking, *others])
        if not paid:
            return loop
        free = {step for check in replacing for step in check.unit.steps}
        is_free, is_whole = self._calls <= _FIRST_CALLS, len(paid) == sum(map(len, self._groups))

        def pay(cost: float, own: float) -> None:
            self._own, self._last_call = own, self._last_call + cost
            self._whole_cost = cost if is_whole else self._whole_cost
            self._time.pay(0.0 if is_free else cost)

        return _Timed(loop, sites, checking, free, perf_counter() - started, pay)

    def _choose(self, sizes: Hashable) -> list[KernelCheck]:
        with self._lock:
            self._calls += 1
            # The graph may have been timed at larger sizes, but it cannot outlast the clock.
            now, time = perf_counter(), self._time
            time.earn(max(0.0, min(self._own, now - self._last_call)))
            self._last_call = now
            is_first = self._calls <= _FIRST_CALLS
            overdraft = math.inf if self._sizes_on_credit > 0 else self._whole_cost
            if not (is_first or time.affords(overdraft)):
                return []
            if (is_new := self._sizes.is_new(sizes)) or is_first:
                self._sizes_on_credit -= is_new
                return [check for group in self._groups for check in group]
            if not (time.affords() and self._groups):
                return []
            count = len(self._groups)
            sample = (
                2 * self._sample if self._calls == self._last_sampled + 1 else self._sample // 2
            )
            self._sample, self._last_sampled = min(max(sample, self._least), count), self._calls
            first, self._next = self._next, (self._next + self._sample) % count
            return [c for at in range(self._sample) for c in self._groups[(first + at) % count]]

    def _checking(self, wanted: set[KernelCheck], sizes: Hashable) -> KernelChecking:
        checks = self._schedule.checks
        if all(check in wanted or check.skip_reason for check in checks):
            return self._whole.checking(sizes)
        left_out = {c: c.skip_reason or _UNSAMPLED for c in checks if c not in wanted}
        return _checking(SelectedChecks(self._schedule, left_out))

    def _replacing(self) -> list[KernelCheck]:
        """A fallback that applied only now and then would let wrong values through."""
        on_failure = self._schedule.settings.fallback.failed

        def replaces(check: KernelCheck) -> bool:
            has_failed = any(site.record and site.record.failed for site in check.sites)
            return check.replaces or (on_failure and has_failed)

        return [check for group in self._groups if any(map(replaces, group)) for check in group]


class _Timed:
    """Goes around a call's loop, and tells our time from the graph's own.

    Our time at the `free` steps is left out. `pay` gets the two times when the last launch ends.
    """

    def __init__(
        self,
        loop: LaunchLoop,
        sites: Sequence[LaunchSite],
        checking: KernelChecking,
        free: set[int],
        spent: float,
        pay: Callable[[float, float], None],
    ) -> None:
        self._loop, self._sites, self._running = loop, sites, checking.needs
        self._free, self._pay = free, pay
        self._last = next(site.index for site in reversed(sites) if site.kernel)
        self._spent, self._own, self._resumed = spent, 0.0, perf_counter()

    def before(self, index: int, *arguments: Any) -> None:
        self._time(self._loop.before, index, arguments, earns=True)

    def after(self, index: int, *results: Any) -> None:
        site = self._sites[index]
        if site.ending and site.ending in self._running:
            _wait(site.ending)  # the check would, and be charged for the job's own kernels
        # The body of a loop or branch earns for itself.
        self._time(self._loop.after, index, results, earns=site.kernel is not None)
        if index == self._last:
            self._pay(self._spent, self._own)

    def _time(self, hook: Any, index: int, values: Sequence[Any], *, earns: bool) -> None:
        paused = perf_counter()
        self._own += paused - self._resumed if earns else 0.0
        hook(index, *values)
        self._resumed = perf_counter()
        self._spent += 0.0 if index in self._free else self._resumed - paused


def _wait(check: KernelCheck) -> None:
    # A device that has failed will tell the job so itself.
    with ignoring(RuntimeError):
        wait_for(check.unit.device)


def _groups(checks: Iterable[KernelCheck]) -> list[list[KernelCheck]]:
    """Checks that share a launch run together, or one would take another's blame."""
    groups: list[list[KernelCheck]] = []
    at_step: dict[int, list[KernelCheck]] = {}
    for check in checks:
        met = {id(at_step[step]): at_step[step] for step in check.unit.steps if step in at_step}
        group = [*(member for other in met.values() for member in other), check]
        for other in met.values():
            other.clear()
        groups.append(group)
        at_step.update({step: group for member in group for step in member.unit.steps})
    return [group for group in groups if group]


# For a capture that is not Inductor's: the framework's module, and its switch.
_SWITCHES = {
    "vllm": "Run vLLM with -cc.cudagraph_mode=NONE (not --enforce-eager, which stops compiling)",
    "sglang": "Run SGLang with --debug-cuda-graph (turning its graphs off stops compiling)",
    "torchtitan": "Set torchtitan's training.disable_cuda_graphs",
}
_SAMPLED = "runs as a CUDA graph. The replays that ACCCHECK_BUDGET leaves out are not counted."


def allows_replays(settings: Settings) -> bool:
    """A fallback that applied only now and then would let wrong values through."""
    is_sampled = settings.mode == "dump" or settings.budget is not None
    return is_sampled and settings.fallback == Fallback()


class ReplaySampler:
    """Spends the budget of one graph tree on calls that go past it, and run as Python.

    Once a call has, so does the rest of its step. The tree expects the results of one function at
    fixed addresses, and would record the next function anew each time that they were elsewhere.
    """

    def __init__(self, share: float) -> None:
        self._time = TimeSampler(share)
        self._known: set[Hashable] = set()
        self._last_call = perf_counter()
        # Of the step that is going past the tree, if one is.
        self._step: int | None = None
        self._results: list[Callable[[], Any]] = []
        self._spent, self._is_free = 0.0, False

    def chooses(self, function: Hashable, step: int, may_end: bool, is_compared: bool) -> bool:
        """`may_end` says that no backward pass is awaited. A function's first call is free."""
        now = perf_counter()
        if self._step is None:
            self._time.earn(now - self._last_call)
        elif step != self._step and (may_end or all(own() is None for own in self._results)):
            if not self._is_free:
                self._time.pay(self._spent)
            self._step, self._results, self._spent, self._is_free = None, [], 0.0, False
        self._last_call = now
        is_new = function not in self._known
        self._known.add(function)
        if is_new or is_compared or self._step is not None or self._time.affords():
            self._step, self._is_free = step, self._is_free or is_new
        return self._step is not None

    def run(self, function: Callable[[Any], Any], inputs: Any) -> Any:
        started = perf_counter()
        results = function(inputs)
        self._results = [own for own in self._results if own() is not None]
        self._results += (weakref.ref(own.untyped_storage()) for own in results if has_memory(own))
        self._spent += perf_counter() - started
        return results


def note_replays(session: Session, graph: str) -> None:
    session.note(graph, _SAMPLED)


def note_capture(session: Session, graph: str, *, has_fallback: bool) -> None:
    """Says what the replays of a graph that the program is capturing will lack."""
    default = "Run some real steps without that capture"
    switch = next((text for name, text in _SWITCHES.items() if name in sys.modules), default)
    name = f"{graph} (as replayed)"
    if has_fallback and not session.graph(name).notes:
        logger.error(
            printable(
                f"ACCCHECK_FALLBACK DOES NOT APPLY to graph {graph}: the program captures it as a "
                f"CUDA graph, whose replays use the compiled kernels. {switch}."
            )
        )
    session.skip_kernels(name, SkipReason(Reason.CAPTURE, f"its replays run no Python. {switch}"))
