"""Chooses the checks of each call: all of them, or as many as ACCCHECK_BUDGET affords.

The replay of a CUDA graph runs no Python, so there the choice is which calls go past Inductor's
graph trees. By default all do. A capture by the program itself cannot be avoided.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from time import perf_counter
from typing import Any

from ..base.copies import has_memory
from ..base.devices import wait_for
from ..base.errors import ignoring
from ..base.launch_watch import is_served
from ..base.locks import fork_safe_lock
from ..base.sampling import CountSampler, Novelty, TimeSampler
from ..settings import Fallback, Settings
from .checking import KernelChecking
from .launch_loop import LaunchLoop, Listener
from .schedule import KernelCheck, LaunchSchedule, LaunchSite, skip_counts
from .stray_writes import MemoryChecking

# A launch that overwrites another's value nearly always does so at every call of those sizes, and
# checksums cost several passes over every argument. So they are kept in the first calls, at the
# first few sizes, and then so seldom that they add about 1% to the cost of checking.
_FIRST_CALLS, _WATCHED_SIZES, _WATCH_PERIOD = 2, 8, 256
# Under a budget, a call is checked whole and for free at each of the watched sizes. At up to this
# many later ones it is checked whole too, unless the graph is in debt by more than one such call.
_LATER_SIZES = 1024
# The whole-graph check takes the rest of the budget, if it is on.
_PART_OF_BUDGET = 1 / 2
# Each launch of a sampled call costs something, checked or not. With at least this part of the
# checks in a sample, that stays below about a fifth of its cost.
_LEAST_SAMPLE = 1 / 8


class CallSampler:
    """Begins the calls of one function of a wrapper, each with the checks that it is to run.

    Without a budget that is all of them. Some calls that run all are watched for stray writes too.
    """

    def __init__(self, schedule: LaunchSchedule) -> None:
        self.schedule = schedule
        self._watched = CountSampler(_FIRST_CALLS, _WATCH_PERIOD)
        self._sizes = Novelty(_WATCHED_SIZES)
        share = None if schedule.settings.mode == "dump" else schedule.settings.budget
        self._budget = None if share is None else GraphBudget(schedule, share)
        self._unsampled = skip_counts(schedule.sites)
        self._has_triton = any(site.is_triton for site in schedule.sites)

    def begin(self, sizes: Hashable, others: list[Listener], is_paid: bool) -> LaunchLoop | None:
        """None for a call with no listener, whose launches are then counted already.

        `is_paid` says that another budget, that of a CUDA graph tree, pays for all its checks.
        """
        sites, budget = self.schedule.sites, None if is_paid else self._budget
        if budget is None:
            return LaunchLoop(sites, self._listeners(None, sizes, others))
        sampled, is_free = budget.choose(sizes)
        replacing = budget.replacing() if self.schedule.has_fallback else []
        if not (sampled or replacing):
            self.schedule.session.count_skips(self._unsampled)
            return LaunchLoop(sites, others) if others else None
        if sampled:
            _wait(sampled[0])  # the work of earlier graphs is not this one's
        started, chosen = perf_counter(), {*sampled, *replacing}
        listeners = self._listeners(None if len(chosen) == budget.count else chosen, sizes, others)
        if not sampled:
            return LaunchLoop(sites, listeners)
        free = {step for check in replacing for step in check.unit.steps}
        pay = functools.partial(budget.pay, len(sampled), is_free)
        return _TimedLoop(sites, listeners, free, started, pay)

    def _listeners(
        self, chosen: set[KernelCheck] | None, sizes: Hashable, others: list[Listener]
    ) -> list[Listener]:
        is_watched = chosen is None and self._watched.takes(self._sizes.is_new(sizes))
        is_interpreted = self._has_triton and is_served.is_set()
        if self.schedule.settings.mode == "check" and (is_watched or is_interpreted):
            return [MemoryChecking(self.schedule, chosen, sizes if is_watched else None), *others]
        checking = KernelChecking(self.schedule, chosen)
        if not others:
            checking.count_idle_launches()
        return [checking, *others]


class GraphBudget:
    """Chooses which checks a call can afford, so that checking adds about `share` to its time.

    The first calls, and one at each of the first sizes, are checked whole and are not charged. They
    do what is done only once: they compile the references, rehearse the kernels between guard
    bands, and prepare the fast path for all sizes. That can take as long as hundreds of calls,
    and to repay it at 1% would leave tens of thousands unchecked.

    A call at a later new size is checked whole on credit. Any other call that the budget affords
    runs the next few checks in turn: only a few, because the ranks of a job wait for the slowest,
    and each samples at its own time. The sample doubles whenever two calls in a row can afford one.

    Each graph keeps its own account. A shared one would go to whichever graph is called most.
    """

    def __init__(self, schedule: LaunchSchedule, share: float) -> None:
        self._settings = schedule.settings
        self._time = TimeSampler(share * (_PART_OF_BUDGET if schedule.settings.stages else 1))
        self._sizes, self._lock = Novelty(_LATER_SIZES), fork_safe_lock()
        self._free_sizes = _WATCHED_SIZES
        self._checks = [check for check in schedule.checks if not check.skip_reason]
        self._groups, self.count = deque(_groups(self._checks)), len(self._checks)
        self._least = self._sample = math.ceil(_LEAST_SAMPLE * len(self._groups))
        self._calls = self._last_sampled = 0
        self._own = self._whole_cost = self._last_call = 0.0  # in seconds

    def choose(self, sizes: Hashable) -> tuple[list[KernelCheck], bool]:
        """Counts a call. Gives the checks that it can afford, and whether they are free."""
        with self._lock:
            self._calls += 1
            # The graph may have been timed at larger sizes, but it cannot outlast the clock.
            now, time = perf_counter(), self._time
            time.earn(max(0.0, min(self._own, now - self._last_call)))
            self._last_call = now
            is_first, has_free_size = self._calls <= _FIRST_CALLS, self._free_sizes > 0
            if not (is_first or time.affords(math.inf if has_free_size else self._whole_cost)):
                return [], False
            if self._sizes.is_new(sizes):
                self._free_sizes -= 1
                return self._checks, has_free_size
            if is_first:
                return self._checks, True
            return self._next_sample() if time.affords() else [], False

    def _next_sample(self) -> list[KernelCheck]:
        sample = 2 * self._sample if self._calls == self._last_sampled + 1 else self._sample // 2
        self._sample = min(max(sample, self._least), len(self._groups))
        self._last_sampled = self._calls
        chosen = [check for group in islice(self._groups, self._sample) for check in group]
        self._groups.rotate(-self._sample)
        return chosen

    def pay(self, count: int, is_free: bool, cost: float, own: float) -> None:
        """A call has spent `cost` seconds on so many checks, and `own` on the graph's work."""
        self._own, self._last_call = own, self._last_call + cost
        if count == self.count:
            self._whole_cost = cost
        if not is_free:
            self._time.pay(cost)

    def replacing(self) -> list[KernelCheck]:
        """These run at every call: a fallback that applied now and then would let faults by."""

        def replaces(check: KernelCheck) -> bool:
            has_failed = any(site.record.failed for site in check.sites)
            return check.replaces or (self._settings.fallback.failed and has_failed)

        with self._lock:
            return [check for group in self._groups if any(map(replaces, group)) for check in group]


class _TimedLoop(LaunchLoop):
    """Tells our time from the graph's own, and gives both to `pay` when the last launch ends.

    Our time at the `free` steps is left out.
    """

    def __init__(
        self,
        sites: Sequence[LaunchSite],
        listeners: Sequence[Listener],
        free: set[int],
        started: float,
        pay: Callable[[float, float], None],
    ) -> None:
        super().__init__(sites, listeners)
        self._free, self._pay = free, pay
        self._last = next(site.index for site in reversed(sites) if site.kernel)
        self._resumed = perf_counter()
        self._spent, self._own = self._resumed - started, 0.0

    def before(self, index: int, *arguments: Any) -> None:
        self._time(super().before, index, arguments, earns=True)

    def after(self, index: int, *results: Any) -> None:
        site = self._sites[index]
        if site.ending and site.ending in self._judged:
            _wait(site.ending)  # the check would, and be charged for the job's own kernels
        # The body of a loop or branch earns for itself.
        self._time(super().after, index, results, earns=site.kernel is not None)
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


def _groups(checks: Iterable[KernelCheck]) -> list[frozenset[KernelCheck]]:
    """Checks that share a launch run together, or one would take another's blame."""
    at_step: dict[int, frozenset[KernelCheck]] = {}
    for check in checks:
        group = frozenset([check]).union(*(at_step.get(step, ()) for step in check.unit.steps))
        at_step.update({step: group for member in group for step in member.unit.steps})
    return list(dict.fromkeys(at_step.values()))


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
