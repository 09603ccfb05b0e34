"""Counting each launch once, as pass, fail or skip, when all of its checks have spoken."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from ..base.log import logger
from ..base.skips import Reason, SkipReason
from ..session.state import Session
from .check import LaunchSite


@dataclass(slots=True)
class LaunchResult:
    """A failure outweighs a skip, and a skip a pass."""

    invocation: int
    waiting: int  # checks that have yet to speak
    skip: SkipReason | None = None
    failed: bool = False
    ill_conditioned: str | None = None

    def add_skip(self, reason: SkipReason) -> None:
        """The first reason stays, but another check's ordinary skip must not hide an undecided."""
        if not self.skip or (reason.is_undecided and not self.skip.is_undecided):
            self.skip = reason


class LaunchResults:
    """Collects each launch's result during one wrapper call."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._all: dict[LaunchSite, LaunchResult] = {}
        self._open: defaultdict[int, int] = defaultdict(int)

    def __getitem__(self, site: LaunchSite) -> LaunchResult:
        return self._all[site]

    def any_wrong(self, steps: Collection[int]) -> bool:
        """Whether one of these launches failed, or went wrong because an earlier one did."""
        return any(
            site.index in steps and (outcome.failed or outcome.skip == SkipReason(Reason.UPSTREAM))
            for site, outcome in self._all.items()
        )

    def open(self, site: LaunchSite, checks: int, skip: SkipReason | None) -> None:
        """Waits for this many checks, and for the launch itself."""
        self._open[id(site.record)] += 1
        launches = site.record.launches if site.record else 0
        self._all[site] = LaunchResult(launches + self._open[id(site.record)], checks + 1, skip)

    def pass_over(self, site: LaunchSite, skip: SkipReason | None) -> None:
        """Counts a launch that no check has anything to say of."""
        reason = site.disabled_reason or skip or site.uncovered
        if site.record and reason:
            self._session.skip(site.record, reason)

    def answer(self, site: LaunchSite, skip: SkipReason | None = None) -> None:
        """One of those that the launch waits for has spoken."""
        outcome = self._all[site]
        if skip:
            outcome.add_skip(skip)
        outcome.waiting -= 1
        if outcome.waiting == 0:
            self.count_now(site)

    def count_now(self, site: LaunchSite) -> None:
        outcome = self._all[site]
        if site.record is not None:
            self._open[id(site.record)] -= 1
            self._count(site, outcome)

    def fail(self, site: LaunchSite) -> None:
        """Even after it was counted: that it clobbered a value may come out later."""
        outcome, record = self._all[site], site.record
        if outcome.waiting == 0 and record is not None and not outcome.failed:
            self._session.recount_as_failed(record, _skip(site, outcome), outcome.ill_conditioned)
        outcome.failed = True

    def _count(self, site: LaunchSite, outcome: LaunchResult) -> None:
        record = site.record
        assert record is not None
        if outcome.failed:
            self._session.count_failed(record)
        elif reason := _skip(site, outcome):
            self._session.skip(record, reason)
        else:
            passed = self._session.count_pass(record, outcome.ill_conditioned)
            if logger.level <= (level := logging.INFO if passed == 1 else logging.DEBUG):
                logger.log(level, "kernel=%s invocation=#%d PASS", record.name, outcome.invocation)


def _skip(site: LaunchSite, outcome: LaunchResult) -> SkipReason | None:
    return site.disabled_reason or outcome.skip or site.uncovered
