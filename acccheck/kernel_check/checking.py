"""The kernel check of one call: each launch is judged against its reference, and counted once.

Of this folder, a launch that passes needs only this file and the loop that calls it. What is rare
lies elsewhere: `failures.py` describes a wrong launch, and `statistics.py` measures a few launches.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..base.guard import guard, swallowed
from ..base.launch_watch import Race
from ..base.log import logger
from ..base.sampling import CountSampler
from ..base.skips import Reason, Skip, SkipReason
from ..trace.graph_recorder import error_text
from ..verdict import Verdict
from . import dumping, failures, statistics
from .checked_launch import CheckedLaunch
from .launch_loop import Listener, SavedInputs
from .schedule import KernelCheck, LaunchSite, SelectedChecks

# A failing verdict costs 100 to 200 passing ones, and the same failure tells nothing new. So after
# this many in a row, one launch in this period or less is judged, until one of them passes.
_REPEATS, _REPEAT_PERIOD = 16, 256
# Launches with these skips are taken to be wrong, so that no later check gets their blame.
_PRESUMED_WRONG = (SkipReason(Reason.UPSTREAM), SkipReason(Reason.REPEATED))


@dataclass(slots=True)
class LaunchResult:
    """What is known of one launch so far. A failure outweighs a skip, and a skip a pass."""

    invocation: int
    waiting: int  # for this many answers: one from each check, and one from the launch itself
    skip: SkipReason | None = None
    failed: bool = False
    ill_conditioned: str | None = None

    def add_skip(self, reason: SkipReason) -> None:
        """The first reason stays, but another check's ordinary skip must not hide an undecided."""
        if not self.skip or (reason.is_undecided and not self.skip.is_undecided):
            self.skip = reason


class KernelChecking(Listener):
    """Compares the launches of one call with their references, as each check's last launch ends.

    Several checks may share a launch. It is counted when the last of them has answered, as a pass,
    a failure or a skip.
    """

    judges, turn = True, 0

    def __init__(self, selection: SelectedChecks) -> None:
        self._schedule = selection.schedule
        self._session, self._settings = self._schedule.session, self._schedule.settings
        self.needs = self._running = selection.running
        self._skips, self._busy = dict(selection.skips), selection.busy
        self._results: dict[LaunchSite, LaunchResult] = {}
        self._uncounted: dict[int | None, int] = {}  # by kernel, its launches that still wait

    def before(self, site: LaunchSite, arguments: Sequence[Any], saved: SavedInputs) -> None:
        record, skip, waiting = site.record, None, 1
        for check in site.checks:
            skip = skip or self._skips.get(check)
            waiting += check in self._running
        if site.index in self._busy:
            number = self._uncounted[site.step.kernel] = (
                self._uncounted.get(site.step.kernel, 0) + 1
            )
            number += record.passed + record.failed + record.skipped if record else 0
            self._results[site] = LaunchResult(number, waiting, skip)
        elif record and (reason := site.disabled_reason or skip or site.uncovered):
            self._session.skip(record, reason)

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        if site.index in self._busy:
            self._conclude(site.ending, results, saved)
            self._answer(site)

    def give_up(self, site: LaunchSite, reason: SkipReason) -> None:
        for check in self._running:
            if site.index in check.span:
                self._skips.setdefault(check, reason)

    def _conclude(
        self,
        check: KernelCheck | None,
        results: Sequence[Any],
        saved: SavedInputs,
        race: Race | None = None,
    ) -> None:
        """Runs the check, if any, whose last launch has just given these results."""
        if check is None or check not in self._running:
            return
        try:
            if check not in self._skips:
                kept, number = saved[check], self._results[check.blamed_site].invocation
                before = {item.variable.name: item.value for item in kept}
                before = check.complete(before) if check.lacks_symbols else before
                made = dict(zip(check.results, results, strict=True))
                operands = check.inputs(**before), check.outputs(**before | made)
                self._run(
                    CheckedLaunch(check, number, kept, before, *operands, made, saved.filler, race)
                )
        except Exception as error:
            self._skips[check] = swallowed(f"checking {check.blamed_site.name}", error)
        for site in check.sites:
            self._answer(site, self._skips.get(check))

    def _run(self, launch: CheckedLaunch) -> None:
        check, is_wrong = launch.check, False
        if self._settings.mode == "dump":
            self._skips[check] = SkipReason(Reason.DUMP_ONLY)
            dumping.dump_first_launch(self._schedule, launch)
            if observer := self._session.observer:
                observer.launched(self._schedule, launch, None)
        elif check.repeats and self._passes_over(check, check.repeats):
            self._skips[check] = SkipReason(Reason.REPEATED)
        elif check.judges:
            is_wrong = self._is_wrong(launch)
        if check.replaces or (is_wrong and self._settings.fallback.failed):
            check.replace(launch.inputs, launch.arguments | launch.results)
            for site in check.sites:
                if site.record:
                    self._session.count_replaced(site.record)

    def _passes_over(self, check: KernelCheck, repeats: CountSampler) -> bool:
        """For a kernel that keeps failing. It is judged wherever a verdict has consequences."""
        record = check.blamed_site.record
        if repeats.takes() or not record or self._session.observer:
            return False
        return not self._settings.fallback.failed and self._session.presume_failed(record)

    def _is_wrong(self, launch: CheckedLaunch) -> bool:
        check, session = launch.check, self._session
        launch, verdict = self._verdict(launch)
        if record := check.blamed_site.record:
            is_due = session.count_judged(record) in statistics.MEASURED
            if is_due or verdict.maybe_nan or not verdict.passed:
                statistics.observe(session, record, launch, verdict, is_due)
        if session.observer:
            session.observer.launched(
                self._schedule, launch, [m.output for m in verdict.mismatches]
            )
        if verdict.passed:
            check.repeats = None
            self._results[check.sites[-1]].ill_conditioned = verdict.ill_conditioned
        elif self._follows_a_failure(check):
            self._skips[check] = SkipReason(Reason.UPSTREAM)
        else:
            check.repeats = check.repeats or CountSampler(_REPEATS, _REPEAT_PERIOD)
            for site in check.sites:
                if not site.disabled_reason:
                    self._fail(site)
            failures.mismatch(self._schedule, launch, verdict)
        return not verdict.passed

    def _verdict(self, launch: CheckedLaunch) -> tuple[CheckedLaunch, Verdict]:
        """A pass or a failure, with the launch that it is of. Raises Skip if there is neither."""
        check = launch.check
        try:
            verdict = check.judge(launch.inputs, launch.actual)
            # Once for each check: in a program's only launch, a missing store must not go unseen.
            if verdict.passed and check.is_generated and not check.has_had_both_fillers:
                check.has_had_both_fillers, again = True, None
                with guard(f"launching {check.blamed_site.name} again"):
                    again = launch.with_other_filler()
                if again:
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
        return launch, verdict

    def _follows_a_failure(self, check: KernelCheck) -> bool:
        """Whether one of its launches, or one whose result its reference recomputes, was wrong."""
        steps = (*check.unit.steps, *check.unit.trusts)
        return any(
            site.index in steps and (result.failed or result.skip in _PRESUMED_WRONG)
            for site, result in self._results.items()
        )

    def _answer(self, site: LaunchSite, skip: SkipReason | None = None) -> None:
        result = self._results[site]
        if skip:
            result.add_skip(skip)
        result.waiting -= 1
        if result.waiting == 0:
            self._count(site)

    def _count(self, site: LaunchSite) -> None:
        self._uncounted[site.step.kernel] -= 1
        if (record := site.record) is None:
            return
        result = self._results[site]
        if result.failed:
            self._session.count_failed(record)
        elif reason := site.disabled_reason or result.skip or site.uncovered:
            self._session.skip(record, reason)
        else:
            passed = self._session.count_pass(record, result.ill_conditioned)
            if logger.level <= (level := logging.INFO if passed == 1 else logging.DEBUG):
                logger.log(level, "kernel=%s invocation=#%d PASS", record.name, result.invocation)

    def _fail(self, site: LaunchSite) -> bool:
        """Returns whether that is news. The launch may have been counted as something else."""
        result = self._results[site]
        is_news, result.failed = not result.failed, True
        if is_news and result.waiting == 0 and site.record:
            skip = site.disabled_reason or result.skip or site.uncovered
            self._session.recount_as_failed(site.record, skip, result.ill_conditioned)
        return is_news
