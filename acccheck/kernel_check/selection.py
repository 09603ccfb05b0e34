"""The checks that one call runs, and the steps at which there is work for them."""

from __future__ import annotations

from collections.abc import Mapping

from ..base import launch_watch
from ..base.skips import Reason, Skip, SkipReason
from .check import KernelCheck, LaunchSite
from .schedule import LaunchSchedule


class SelectedChecks:
    def __init__(
        self, schedule: LaunchSchedule, left_out: Mapping[KernelCheck, SkipReason] | None = None
    ) -> None:
        """`left_out` has the reason for each check to go without."""
        self.schedule = schedule
        self.skips = dict(left_out or ())
        self.running: set[KernelCheck] = set()
        self.busy: set[int] = set()  # at the other steps a launch is only counted
        # The launches that the interpreter is to watch, each with the check that can dump it. A
        # user's kernel is among them even without a reference.
        self.interpreted: dict[LaunchSite, KernelCheck] = {}
        # Whether it serves for later calls too: a dump is made once, and a reference may come late.
        self.lasts = schedule.settings.mode != "dump"
        for check in schedule.checks:
            if check not in self.skips:
                self._admit(check)

    def _admit(self, check: KernelCheck) -> None:
        if why := check.skip_reason or self._disabled_reason(check):
            self.skips[check] = why
            if check.skip_reason or why.kind is not Reason.USER_KERNEL:
                return
        else:
            self.running.add(check)
        if launch_watch.is_served.is_set() and self.schedule.settings.mode == "check":
            for site in check.sites:
                if site.kernel and site.kernel.backend == "triton" and not site.disabled_reason:
                    self.interpreted.setdefault(site, check)
        elif why:
            return
        self.busy.update(check.span)

    def _disabled_reason(self, check: KernelCheck) -> SkipReason | None:
        if self.schedule.settings.mode == "dump" and not check.replaces:
            record, observer = check.blamed_site.record, self.schedule.session.observer
            is_first = record is not None and not (record.folder or record.launches)
            if not (is_first or (observer and observer.wants(self.schedule))):
                return SkipReason(Reason.DUMP_ONLY)
        try:
            check.require_references()
        except Skip as skip:
            self.lasts = False
            return skip.reason
        return None
