"""Finds a launch that goes where it should not in memory, although its own outputs may be right."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..base.copies import has_memory, storage_key
from ..base.errors import OutOfBoundsError
from ..base.guard import guard, swallowed
from ..base.interrupts import ignoring
from ..base.isolation import plain_modes
from ..base.launch_watch import LaunchWatch, Race
from ..base.skips import Reason, SkipReason
from ..plan.slicing import scatters
from ..replay.launcher import find_overruns
from . import failures
from .check import KernelCheck, LaunchSchedule, LaunchSite
from .checked_launch import CheckedLaunch
from .checksums import BufferChecksums, Clobbered
from .launch_loop import SavedInput, SavedInputs
from .launch_results import LaunchResults


class StrayWrites:
    """Watches the memory round the launches of one call, in two ways.

    A kernel is rehearsed on copies that lie between guard bands, which shows a write past a buffer
    before it can corrupt the heap. And the values that wait for a later launch are checksummed,
    which shows a write into one of them.
    """

    def __init__(self, schedule: LaunchSchedule, outcomes: LaunchResults, sizes: Hashable) -> None:
        self._schedule, self._outcomes, self._sizes = schedule, outcomes, sizes
        self._checksums: BufferChecksums | None = BufferChecksums()

    def before(self, site: LaunchSite, arguments: Sequence[Any]) -> None:
        self._audit(lambda checksums: checksums.before(site.index, site.step, arguments))

    def after(self, site: LaunchSite) -> None:
        self._audit(lambda checksums: checksums.after(site.index))

    def record(self, site: LaunchSite, results: Sequence[Any]) -> None:
        """Takes the checksums of a launch's results, once a fallback has had its turn."""
        self._audit(lambda checksums: checksums.record(site.index, site.step, results))

    def rehearse(self, check: KernelCheck, kept: Sequence[SavedInput]) -> None:
        """A unit of several launches is left out: its last one needs what the others have made.

        So is a user's kernel, which may write through addresses that no copy would replace.
        """
        site, *others = check.sites
        if others or not (check.is_generated and check.judges) or self._sizes in check.guarded_at:
            return
        if site.kernel and site.kernel.user:
            return
        check.guarded_at.add(self._sizes)
        # A kernel that raises will do so in the real launch too, where the program sees it.
        with guard(f"launching {site.name} between guard bands"), ignoring(RuntimeError):
            launch = CheckedLaunch.ahead(check, self._outcomes[site].invocation, kept)
            arguments = {**check.sizes(launch.arguments), **launch.arguments}
            run = functools.partial(check.launch, filler=1)
            if found := find_overruns(run, arguments, launch.written(), check.memory_cap):
                launch.arguments |= check.block()  # autotuning has chosen it by now
                self._outcomes.fail(site)
                failures.misplaced_access(self._schedule, site, launch, found, on_copies=True)

    def _audit(self, action: Callable[[BufferChecksums], Sequence[Clobbered] | None]) -> None:
        try:
            for clobbered in (self._checksums and action(self._checksums)) or ():
                self._blame(clobbered)
        except Exception as error:
            reason = swallowed("keeping checksums", error)
            self._checksums = None
            self._schedule.session.note(self._schedule.graph, f"has no checksums: {reason}")

    def _blame(self, clobbered: Clobbered) -> None:
        sites = [self._schedule.sites[index] for index in clobbered.suspects]
        launches = [site for site in sites if site.kernel]
        # Of several, a generated kernel is likelier than a library.
        launches.sort(key=lambda site: site.is_generated)
        if launches and launches[-1].disabled_reason != SkipReason(Reason.FILTERED):
            outcome = self._outcomes[launches[-1]]
            if not outcome.failed:
                self._outcomes.fail(launches[-1])
                failures.clobbering(self._schedule, launches, outcome.invocation, clobbered)


def watch_launch(
    schedule: LaunchSchedule,
    outcomes: LaunchResults,
    site: LaunchSite,
    arguments: Sequence[Any],
    check: KernelCheck,
    saved: SavedInputs,
) -> LaunchWatch:
    """Has the interpreter watch the real launch for races, and for accesses outside its tensors."""

    def on_stray(error: OutOfBoundsError) -> None:
        with guard(f"reporting a stray access of {site.name}"), plain_modes():
            fail_launch(schedule, outcomes, site, check, saved[check], error)
            outcomes.count_now(site)  # the launch raises, and so never ends

    written = {storage_key(arguments[at]) for at in site.written if has_memory(arguments[at])}
    watch = LaunchWatch(written, scatters(check.unit.slice.ops), on_stray)
    watch.start()
    return watch


def fail_launch(
    schedule: LaunchSchedule,
    outcomes: LaunchResults,
    site: LaunchSite,
    check: KernelCheck,
    kept: Sequence[SavedInput],
    found: Race | OutOfBoundsError,
) -> None:
    """Reports what the interpreter found, unless the launch has failed already."""
    if not outcomes[site].failed:
        outcomes.fail(site)
        launch = CheckedLaunch.ahead(check, outcomes[site].invocation, kept)
        failures.misplaced_access(schedule, site, launch, [found], on_copies=False)
