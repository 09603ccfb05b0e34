"""Counting each launch once, as pass, fail or skip, when all of its checks have spoken."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from ..report.log import logger
from ..session import Session
from ..skips import Reason, is_undecided
from .schedule import Station


@dataclass(slots=True)
class Outcome:
    """A failure outweighs a skip, and a skip a pass."""

    invocation: int
    waiting: int  # checks that have yet to speak
    skip: str = ""
    failed: bool = False
    ill_conditioned: str | None = None

    def add_skip(self, reason: str) -> None:
        """The first reason stays, but another check's ordinary skip must not hide an undecided."""
        if not self.skip or (is_undecided(reason) and not is_undecided(self.skip)):
            self.skip = reason


class Outcomes:
    """Of the launches of one call."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._all: dict[Station, Outcome] = {}
        self._open: defaultdict[int, int] = defaultdict(int)

    def __getitem__(self, station: Station) -> Outcome:
        return self._all[station]

    def any_wrong(self, steps: Collection[int]) -> bool:
        """Whether one of these launches failed, or went wrong because an earlier one did."""
        return any(
            station.index in steps and (outcome.failed or outcome.skip == Reason.UPSTREAM.text())
            for station, outcome in self._all.items()
        )

    def open(self, station: Station, checks: int, skip: str) -> None:
        """Waits for this many checks, and for the launch itself."""
        self._all[station] = Outcome(self.next_invocation(station), checks + 1, skip)
        self._open[id(station.record)] += 1

    def next_invocation(self, station: Station) -> int:
        launches = station.record.launches if station.record else 0
        return launches + self._open[id(station.record)] + 1

    def count_pass(self, station: Station, invocation: int, ill_conditioned: str | None) -> None:
        record = station.record
        assert record is not None
        with self._session.lock:
            record.count_pass(ill_conditioned)
        if logger.level <= (level := logging.INFO if record.passed == 1 else logging.DEBUG):
            logger.log(level, "kernel=%s invocation=#%d PASS", record.name, invocation)

    def pass_over(self, station: Station, skip: str) -> None:
        """Counts a launch that no check has anything to say of."""
        if (record := station.record) is not None:
            reason = station.excused or skip or station.step.skip
            self._session.skip(record, f"kernel={record.name}", reason)

    def answer(self, station: Station) -> None:
        outcome = self._all[station]
        outcome.waiting -= 1
        if outcome.waiting == 0 and station.record is not None:
            self._open[id(station.record)] -= 1
            with self._session.lock:
                self._count(station, outcome)

    def fail(self, station: Station) -> None:
        """Even after it was counted: that it clobbered a value may come out later."""
        outcome, record = self._all[station], station.record
        if outcome.waiting == 0 and record is not None and not outcome.failed:
            with self._session.lock:
                record.take_back(_skip(station, outcome), outcome.ill_conditioned)
                record.failed += 1
        outcome.failed = True
        self._session.failed_launches += 1

    def _count(self, station: Station, outcome: Outcome) -> None:
        record = station.record
        assert record is not None
        if outcome.failed:
            record.failed += 1
        elif reason := _skip(station, outcome):
            self._session.skip(record, f"kernel={record.name}", reason)
        else:
            self.count_pass(station, outcome.invocation, outcome.ill_conditioned)


def _skip(station: Station, outcome: Outcome) -> str:
    return station.excused or outcome.skip or station.step.skip
