"""The kernel check itself: it judges each launch of one call, and counts the result."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..base.guard import guard, swallowed
from ..base.launch_watch import LaunchWatch, Race
from ..base.skips import Reason, Skip, SkipReason
from ..trace.graph_recorder import error_text
from . import failures, statistics
from .check import KernelCheck, LaunchSite, SelectedChecks
from .checked_launch import CheckedLaunch
from .failures import dump_first_launch
from .launch_loop import Listener, SavedInputs
from .launch_results import LaunchResults
from .stray_writes import StrayWrites, fail_launch, watch_launch


class KernelChecking(Listener):
    """Compares the launches of one call with their references, as each check's last launch ends.

    Every launch is counted once, as a pass, a failure or a skip. A call that is given
    `watched_sizes` is also searched for writes outside a launch's own outputs, which costs more.
    """

    judges, turn = True, 0

    def __init__(self, selection: SelectedChecks, watched_sizes: Hashable | None = None) -> None:
        self._schedule = schedule = selection.schedule
        self._session, self._settings = schedule.session, schedule.settings
        self._running, self._skips = selection.running, dict(selection.skips)
        self._interpreted = selection.interpreted
        self.needs = self._running.union(self._interpreted.values())
        self._watch: LaunchWatch | None = None  # while an interpreted launch runs
        self._outcomes = LaunchResults(schedule.session)
        self._strays = None
        if watched_sizes is not None:
            self._strays = StrayWrites(schedule, self._outcomes, watched_sizes)
        self._busy = range(len(schedule.sites)) if self._strays else selection.busy

    def before(self, site: LaunchSite, arguments: Sequence[Any], saved: SavedInputs) -> None:
        skip = next((self._skips[c] for c in site.checks if c in self._skips), None)
        if site.index not in self._busy:
            self._outcomes.pass_over(site, skip)
            return
        self._outcomes.open(site, sum(check in self._running for check in site.checks), skip)
        if self._strays:
            self._strays.before(site, arguments)
            if site.ending and site.ending not in self._skips:
                self._strays.rehearse(site.ending, saved[site.ending])
        if check := self._interpreted.get(site):
            self._watch = watch_launch(
                self._schedule, self._outcomes, site, arguments, check, saved
            )

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        if site.index not in self._busy:
            return
        race = self._watch.stop() if self._watch else None
        self._watch = None
        if self._strays:  # first, since a launch that wrote to its inputs has spoiled them
            self._strays.after(site)
        if site.ending and site.ending in self._running:
            self._conclude(site.ending, results, saved, race)
        if race:
            check = self._interpreted[site]
            fail_launch(self._schedule, self._outcomes, site, check, saved[check], race)
        if self._strays:
            self._strays.record(site, results)
        self._outcomes.answer(site)

    def give_up(self, site: LaunchSite, reason: SkipReason) -> None:
        for check in self._running:
            if site.index in check.span:
                self._skips.setdefault(check, reason)

    def _conclude(
        self, check: KernelCheck, results: Sequence[Any], saved: SavedInputs, race: Race | None
    ) -> None:
        try:
            if check not in self._skips:
                invocation = self._outcomes[check.blamed_site].invocation
                launch = CheckedLaunch.ended(check, invocation, saved[check], results, saved.filler)
                launch.race = race
                self._run(launch, results)
        except Exception as error:
            self._skips[check] = swallowed(f"checking {check.blamed_site.name}", error)
        for site in check.sites:
            self._outcomes.answer(site, self._skips.get(check))

    def _run(self, launch: CheckedLaunch, results: Sequence[Any]) -> None:
        check = launch.check
        if self._settings.mode == "dump":
            self._skips[check] = SkipReason(Reason.DUMP_ONLY)
            dump_first_launch(self._schedule, launch)
            if observer := self._session.observer:
                observer.launched(self._schedule, launch, None)
        wrong = check.judges and check not in self._skips and self._is_wrong(launch)
        if check.replaces or (wrong and self._settings.fallback.failed):
            check.replace(launch.inputs, launch.arguments, results)
            for site in check.sites:
                if site.record:
                    self._session.count_replaced(site.record)

    def _is_wrong(self, launch: CheckedLaunch) -> bool:
        check, observer = launch.check, self._session.observer
        try:
            # An observer wants to know which outputs are wrong in this very launch.
            verdict = (check.judge if observer else check.verdict)(launch.inputs, launch.actual)
            if verdict.passed and (again := _with_other_filler(launch)):
                launch, verdict = again, check.judge(again.inputs, again.actual)
        except IndexError as error:
            raise Skip(Reason.BAD_INDEX, error) from None
        except MemoryError as error:
            raise Skip(Reason.MEMORY, error) from None
        except RuntimeError as error:
            # The whole-graph check reports a call that eager rejects.
            if error_text(error) != self._session.context().rejection:
                raise
            raise Skip(Reason.NO_REFERENCE, error_text(error)) from None
        if verdict.undecided:
            raise Skip(Reason.UNDECIDED, verdict.undecided)
        statistics.observe(self._session, launch, verdict)
        if observer:
            observer.launched(self._schedule, launch, [m.output for m in verdict.mismatches])
        if verdict.passed:
            self._outcomes[check.sites[-1]].ill_conditioned = verdict.ill_conditioned
        elif self._outcomes.any_wrong((*check.unit.steps, *check.unit.trusts)):
            self._skips[check] = SkipReason(Reason.UPSTREAM)
        else:
            for site in check.sites:
                if not site.disabled_reason:
                    self._outcomes.fail(site)
            failures.mismatch(self._schedule, launch, verdict)
        return not verdict.passed


def _with_other_filler(launch: CheckedLaunch) -> CheckedLaunch | None:
    """Once for each check: in a program's only launch, a missing store must not go unseen."""
    check = launch.check
    if check.has_had_both_fillers or not check.is_generated:
        return None
    check.has_had_both_fillers = True
    with guard(f"launching {check.blamed_site.name} again"):
        return launch.with_other_filler()
    return None
