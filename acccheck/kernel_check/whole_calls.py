"""Calls that run every check, and which of them keep checksums too."""

from __future__ import annotations

from collections.abc import Hashable

from ..base.locks import fork_safe_lock
from .call import WrapperCall
from .schedule import LaunchSchedule
from .selection import SelectedChecks

# A launch that overwrites another's value nearly always does so at every call of those sizes, and
# checksums cost several passes over every argument. So they are kept in the first calls, at the
# first few sizes, and then so seldom that they add about 1% to the cost of checking.
_FIRST_CALLS, _FIRST_SIZES, _PERIOD = 2, 8, 256


class WholeCalls:
    def __init__(self, schedule: LaunchSchedule) -> None:
        self._schedule = schedule
        self._selection: SelectedChecks | None = None
        self._calls = 0
        self._sizes: set[Hashable] = set()
        self._lock = fork_safe_lock()

    def begin(self, sizes: Hashable) -> WrapperCall:
        with self._lock:
            if (selection := self._selection) is None or not selection.lasts:
                selection = self._selection = SelectedChecks(self._schedule)
            self._calls += 1
            due = self._calls <= _FIRST_CALLS or self._calls % _PERIOD == 0
            if len(self._sizes) < _FIRST_SIZES and sizes not in self._sizes:
                self._sizes.add(sizes)
                due = True
        watched = due and self._schedule.settings.mode == "check"
        return WrapperCall(selection, watched=watched, sizes=sizes)
