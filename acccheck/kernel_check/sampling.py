"""Calls under ACCCHECK_BUDGET: the budget chooses their checks, and they are timed to pay it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from ..base.devices import wait_for
from ..base.interrupts import ignoring
from ..base.skips import Reason, SkipReason
from .budget import Budget
from .call import LaunchHooks, WrapperCall
from .check import KernelCheck, LaunchSite
from .schedule import LaunchSchedule
from .selection import SelectedChecks
from .whole_calls import WholeCalls

_UNSAMPLED = SkipReason(Reason.BUDGET)


@dataclass(frozen=True)
class _Group:
    """Checks that share a launch. They run together, or one would take another's blame."""

    checks: tuple[KernelCheck, ...]
    steps: frozenset[int]


class Sampler:
    def __init__(self, schedule: LaunchSchedule, share: float, whole: WholeCalls) -> None:
        self._schedule, self._whole = schedule, whole
        self._groups = _groups([check for check in schedule.checks if not check.skip_reason])
        self._budget = Budget(share, len(self._groups))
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

    def begin(self, sizes: Hashable) -> LaunchHooks | None:
        """None for a call with nothing to check, whose launches are then counted already."""
        chosen = self._budget.choose(sizes, entered := perf_counter())
        replacing = self._replacing() if self._has_fallback else set()
        if replacing and not chosen:
            return self._call(replacing, sizes)
        if not chosen:
            self._schedule.session.skip_call(self._unsampled)
            self._budget.pay_for_none(perf_counter() - entered)
            return None
        _wait(self._groups[0].checks[0])  # earlier graphs' work is not this one's
        started = perf_counter()
        paid = [number for number in chosen if number not in replacing]
        call = self._call({*chosen, *replacing}, sizes)
        return _Timed(call, self._schedule.sites, started, lambda *t: self._pay(paid, *t))

    def _call(self, numbers: set[int], sizes: Hashable) -> WrapperCall:
        if len(numbers) == len(self._groups):
            return self._whole.begin(sizes)
        wanted = {check for number in numbers for check in self._groups[number].checks}
        left_out = {
            c: c.skip_reason or _UNSAMPLED for c in self._schedule.checks if c not in wanted
        }
        return WrapperCall(SelectedChecks(self._schedule, left_out))

    def _replacing(self) -> set[int]:
        """A fallback that applied only now and then would let wrong values through."""
        on_failure = self._schedule.settings.fallback.failed
        return {
            number
            for number, group in enumerate(self._groups)
            for check in group.checks
            if check.replaces
            or (on_failure and any(s.record and s.record.failed for s in check.sites))
        }

    def _pay(self, numbers: Sequence[int], spent: Sequence[float], own: float) -> None:
        """`spent` has our time at each step, and then that before the first."""

        def cost(number: int) -> float:
            return sum(spent[step] for step in self._groups[number].steps)

        costs = {number: cost(number) for number in numbers}
        replacing = sum(map(cost, self._replacing())) if self._has_fallback else 0.0
        self._budget.pay(costs, max(0.0, sum(spent) - sum(costs.values()) - replacing), own)


class _Timed:
    """Tells our time from the graph's own."""

    def __init__(
        self,
        call: WrapperCall,
        sites: Sequence[LaunchSite],
        started: float,
        report: Callable[[Sequence[float], float], None],
    ) -> None:
        self._call, self._sites, self._report = call, sites, report
        self._last = next(site.index for site in reversed(sites) if site.kernel)
        self._spent = [0.0] * len(sites)
        self._own, self._resumed = 0.0, perf_counter()
        self._spent.append(self._resumed - started)

    def before(self, index: int, *arguments: Any) -> None:
        paused = perf_counter()
        self._own += paused - self._resumed
        self._call.before(index, *arguments)
        self._resumed = perf_counter()
        self._spent[index] += self._resumed - paused

    def after(self, index: int, *results: Any) -> None:
        site = self._sites[index]
        if site.ending and self._call.runs(site.ending):
            _wait(site.ending)  # the check would, and be charged for the job's own kernels
        paused = perf_counter()
        if site.kernel:  # the body of a loop or branch earns for itself
            self._own += paused - self._resumed
        self._call.after(index, *results)
        self._resumed = perf_counter()
        self._spent[index] += self._resumed - paused
        if index == self._last:
            self._report(self._spent, self._own)


def _wait(check: KernelCheck) -> None:
    # A device that has failed will tell the job so itself.
    with ignoring(RuntimeError):
        wait_for(check.unit.device)


def _groups(checks: Sequence[KernelCheck]) -> list[_Group]:
    """In the order of their last launches."""
    at_step: dict[int, _Group] = {}
    for check in checks:
        met = {id(at_step[step]): at_step[step] for step in check.unit.steps if step in at_step}
        group = _Group(
            (*(member for other in met.values() for member in other.checks), check),
            frozenset(check.unit.steps).union(*(other.steps for other in met.values())),
        )
        at_step.update(dict.fromkeys(group.steps, group))
    return [group for step, group in sorted(at_step.items()) if step == max(group.steps)]
