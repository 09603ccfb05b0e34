"""The checks that one call runs, and the steps at which there is work for them."""

from __future__ import annotations

from collections.abc import Mapping

from ..skips import Reason, Skip
from .check import Check
from .schedule import Schedule
from .shortcut import Shortcut


class Lineup:
    def __init__(self, schedule: Schedule, left_out: Mapping[Check, str] | None = None) -> None:
        """`left_out` has the reason for each check to go without."""
        self.schedule = schedule
        self.skips = dict(left_out or ())
        self.running: set[Check] = set()
        self.busy: set[int] = set()  # at the other steps a launch is only counted
        self.shortcuts: dict[int, Shortcut] = {}
        # Whether it serves for later calls too: a dump is made once, and a reference may come late.
        self.lasts = schedule.settings.mode != "dump"
        for check in schedule.checks:
            if check not in self.skips:
                self._admit(check)

    def _admit(self, check: Check) -> None:
        if why := check.excuse or self._excuse(check):
            self.skips[check] = why
            return
        self.running.add(check)
        self.busy.update(check.span)
        if self.schedule.settings.mode == "check" and (shortcut := Shortcut.of(check)):
            self.shortcuts[shortcut.station.index] = shortcut

    def _excuse(self, check: Check) -> str:
        if self.schedule.settings.mode == "dump" and not check.replaces:
            record, observer = check.accused.record, self.schedule.session.observer
            is_first = record is not None and not (record.folder or record.launches)
            if not (is_first or (observer and observer.wants(self.schedule))):
                return Reason.DUMP_ONLY.text()
        try:
            check.require_references()
        except Skip as skip:
            self.lasts = False
            return str(skip)
        return ""
