"""The kernel check of one call: each launch is judged against its reference, and counted once.

Of this folder, a launch that passes needs only this file and the loop that calls it. What is rare
lies elsewhere: `failures.py` describes a wrong launch, and `statistics.py` measures a few launches.
"""

from __future__ import annotations

import logging
from collections.abc import Container, Sequence
from time import perf_counter
from typing import Any

from ..base.guard import guard, swallowed
from ..base.launch_watch import Race
from ..base.log import logger
from ..base.sampling import CountSampler
from ..base.skips import Reason, Skip, SkipReason
from ..trace.graph_recorder import error_text
from ..verdict import Verdict
from . import dumping, failures, statistics
from .launch_loop import CheckedLaunch, Listener, SavedInputs
from .schedule import UNSAMPLED, KernelCheck, LaunchSchedule, LaunchSite

# A failing verdict costs 100 to 200 passing ones, and the same failure tells nothing new. So after
# this many in a row, or as many as take this many seconds, one launch in this period or less is
# judged, until one of them passes.
_REPEATS, _REPEAT_SECONDS, _REPEAT_PERIOD = 16, 5.0, 256


class KernelChecking(Listener):
    """Compares the launches of one call with their references, as each check's last launch ends.

    Several checks may share a launch. It is counted when the last of them has ended: as a failure
    if one of them failed, else as a skip if one was skipped, and else as a pass.
    """

    judges, turn = True, 0

    def __init__(self, schedule: LaunchSchedule, chosen: Container[KernelCheck] | None) -> None:
        """`chosen` has the checks that the budget affords, or is None for all of them."""
        self._schedule, self._session = schedule, schedule.session
        self._running: set[KernelCheck] = set()
        self._skips: dict[KernelCheck, SkipReason] = {}
        for check in schedule.checks:
            is_chosen = chosen is None or check in chosen
            if reason := check.skip_reason or (check.reason_to_skip() if is_chosen else UNSAMPLED):
                self._skips[check] = reason
            else:
                self._running.add(check)
        self.needs = self._running
        self._invocations: dict[LaunchSite, int] = {}  # each launch's number among its kernel's
        self._uncounted: list[LaunchSite] = []
        self._failed: set[LaunchSite] = set()
        self._ill_conditioned: dict[LaunchSite, str | None] = {}
        # The steps that failed or are taken to be wrong, so that no later check gets their blame.
        self._wrong_steps: set[int] = set()

    def count_idle_launches(self) -> None:
        """Counts them all at once, as the call begins. The loop then passes over their steps.

        They can only be skips, so a call that raises halfway overstates nothing but those.
        """
        self.ignores = self._schedule.idle_steps
        self._session.count_skips(self._schedule.idle_skips)

    def before(self, site: LaunchSite, arguments: Sequence[Any], saved: SavedInputs) -> None:
        record = site.record
        self._invocations[site] = record.passed + record.failed + record.skipped + 1
        for other in self._uncounted:
            self._invocations[site] += other.record is record
        self._uncounted.append(site)

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        self._conclude(site.ending, results, saved)
        self._count_until(site.index)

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
        if check is None or check in self._skips:
            return
        try:
            kept, number = saved[check], self._invocations[check.blamed_site]
            before = {item.variable.name: item.value for item in kept}
            before = check.complete(before) if check.lacks_symbols else before
            made = dict(zip(check.results, results, strict=True))
            operands = check.inputs(**before), check.outputs(**before | made)
            self._run(
                CheckedLaunch(check, number, kept, before, *operands, made, saved.filler, race)
            )
        except Exception as error:
            self._skips[check] = swallowed(f"checking {check.blamed_site.name}", error)

    def _run(self, launch: CheckedLaunch) -> None:
        check, settings, is_wrong = launch.check, self._schedule.settings, False
        if settings.mode == "dump":
            self._skips[check] = SkipReason(Reason.DUMP_ONLY)
            dumping.dump_first_launch(launch)
            self._record(launch, None)
        elif check.repeats and self._passes_over(check, check.repeats):
            self._presume_wrong(check, Reason.REPEATED)
        elif check.judges:
            is_wrong = self._is_wrong(launch)
        if check.replaces or (is_wrong and settings.fallback.failed):
            check.replace(launch.inputs, launch.arguments | launch.results)
            with self._session.lock:
                for site in check.sites:
                    site.record.replaced += 1

    def _record(self, launch: CheckedLaunch, verdict: Verdict | None) -> None:
        """Shows the launch to `acccheck.check`, `explain` or a dump of the graph's values."""
        if observer := self._session.observer:
            wrong = None if verdict is None else [m.output for m in verdict.mismatches]
            observer.launched(self._schedule, launch, wrong)

    def _passes_over(self, check: KernelCheck, repeats: CountSampler) -> bool:
        """For a kernel that keeps failing. It is judged wherever a verdict has consequences."""
        settings, failed = self._schedule.settings, repeats.calls + 1  # in a row
        # A first verdict says little of the cost, since it also imports and compiles.
        is_cheap = failed == 1 or failed * check.failing_seconds < _REPEAT_SECONDS
        if repeats.takes(failed < settings.max_snapshots or (is_cheap and failed < _REPEATS)):
            return False
        if self._session.observer or settings.fallback.failed:
            return False
        return self._session.presume_failed(check.blamed_site.record)

    def _is_wrong(self, launch: CheckedLaunch) -> bool:
        check, record, started = launch.check, launch.check.blamed_site.record, perf_counter()
        launch, verdict = self._verdict(launch)
        seconds = perf_counter() - started
        with self._session.lock:
            record.judged += 1
            is_due = record.judged in statistics.MEASURED
        if is_due or verdict.maybe_nan or not verdict.passed:
            statistics.observe(launch, verdict, is_due)
        self._record(launch, verdict)
        if verdict.passed:
            check.repeats = None
            self._ill_conditioned[check.sites[-1]] = verdict.ill_conditioned
        # One of its launches has failed already, or one whose result its reference recomputes.
        elif self._wrong_steps.intersection([*check.unit.steps, *check.unit.trusts]):
            self._presume_wrong(check, Reason.UPSTREAM)
        else:
            check.repeats = check.repeats or CountSampler(0, _REPEAT_PERIOD)
            check.failing_seconds = seconds
            for site in check.sites:
                if not site.disabled_reason:
                    self._fail(site)
            failures.mismatch(launch, verdict)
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

    def _presume_wrong(self, check: KernelCheck, reason: Reason) -> None:
        self._skips[check] = SkipReason(reason)
        self._wrong_steps.update(check.unit.steps)

    def _fail(self, site: LaunchSite) -> bool:
        """Returns whether that is news. The launch may have been counted as something else."""
        if site in self._failed:
            return False
        self._failed.add(site)
        self._wrong_steps.add(site.index)
        if site not in self._uncounted:
            with self._session.lock:
                site.record.take_back(self._skip_of(site), self._ill_conditioned.get(site))
                site.record.failed += 1
        return True

    def _count_until(self, step: int) -> None:
        """Counts the launches whose checks have all ended by this step."""
        for site in self._uncounted.copy():
            if site.last_step <= step:
                self._count(site)

    def _count(self, site: LaunchSite) -> None:
        self._uncounted.remove(site)
        if site in self._failed:
            self._session.count_failed(site.record)
        elif not (reason := self._skip_of(site)):
            passed = self._session.count_pass(site.record, self._ill_conditioned.get(site))
            if logger.level <= (level := logging.INFO if passed == 1 else logging.DEBUG):
                number = self._invocations[site]
                logger.log(level, "kernel=%s invocation=#%d PASS", site.name, number)
        elif site.kernel:
            self._session.skip(site.record, reason)

    def _skip_of(self, site: LaunchSite) -> SkipReason | None:
        """The first reason stays, but another check's ordinary skip must not hide an undecided."""
        if site.disabled_reason or self._skips.keys().isdisjoint(site.checks):
            return site.disabled_reason or site.uncovered
        reasons = [self._skips[check] for check in site.checks if check in self._skips]
        return max(reasons, key=lambda reason: reason.is_undecided)
