"""One call of a wrapper's function: what happens before and after each launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ..reference.memory import poison
from ..report.log import logger
from ..skips import Reason, Skip, reason_for
from . import failures, statistics
from .check import Check
from .dumping import dump_first_launch
from .evidence import Evidence
from .isolation import isolated, like_a_kernel
from .keeper import Keeper
from .ledger import Clobbered, Ledger
from .outcomes import Outcomes
from .schedule import Schedule, Station

# A launch that overwrites another's value does so at every call, and checksums cost a pass over
# every argument. So they are kept in the first calls, and ever more rarely after that.
_WATCHED_CALLS = 2


class Hooks(Protocol):
    """What a wrapper calls round each launch. Neither raises: a fault of ours becomes a skip."""

    def before(self, index: int, *arguments: Any) -> None: ...

    def after(self, index: int, *results: Any) -> None: ...


class Call:
    def __init__(self, schedule: Schedule, left_out: Mapping[Check, str] | None = None) -> None:
        """`left_out` has the reason for each check to go without; None makes a whole call."""
        self._schedule, self._session = schedule, schedule.session
        self._settings = schedule.settings
        self._keeper, self._outcomes = Keeper(), Outcomes(schedule.session)
        self._skips = dict(left_out or ())
        self._running: set[Check] = set()
        self._busy: set[int] = set()  # at the other steps a launch is only counted
        self._ledger: Ledger | None = None
        if left_out is None:
            self._watch_if_due()
        for check in schedule.checks:
            if check not in self._skips:
                self._admit(check)

    def runs(self, check: Check) -> bool:
        return check not in self._skips

    def before(self, index: int, *arguments: Any) -> None:
        station = self._schedule.stations[index]
        running, skip = 0, ""
        for check in station.checks:
            running += check in self._running
            skip = skip or self._skips.get(check, "")
        if index not in self._busy:
            self._outcomes.pass_over(station, skip)
            return
        self._outcomes.open(station, running, skip)
        try:
            with isolated():
                self._prepare(station, arguments)
        except Exception as error:
            # Whatever was kept may now go unprotected.
            for check in self._running:
                if self._keeper.peek(check) or check in station.checks:
                    self._give_up(check, error)
            self._ledger = None

    def after(self, index: int, *results: Any) -> None:
        if index not in self._busy:
            return
        station = self._schedule.stations[index]
        with isolated():
            for check, variable in station.after:
                if check not in self._skips:
                    self._keeper.keep(check, variable, results[variable.position])
            if self._ledger:
                # First, since a launch that wrote to its inputs has spoiled them for the reference.
                self._audit(lambda ledger: self._blame(ledger.after(index)))
            if station.ending and station.ending in self._running:
                self._conclude(station.ending, results)
            if self._ledger:
                self._audit(lambda ledger: ledger.record(index, station.step, results))
        self._outcomes.answer(station)

    def _watch_if_due(self) -> None:
        self._schedule.whole_calls = calls = self._schedule.whole_calls + 1
        if self._settings.mode == "check" and (calls <= _WATCHED_CALLS or calls.bit_count() == 1):
            self._ledger = Ledger()
            self._busy.update(range(len(self._schedule.stations)))

    def _admit(self, check: Check) -> None:
        if why := check.excuse or self._excuse(check):
            self._skips[check] = why
        else:
            self._running.add(check)
            self._busy.update(check.span)

    def _excuse(self, check: Check) -> str:
        """The reasons that may change from call to call."""
        if self._settings.mode == "dump" and not check.replaces:
            record = check.accused.record
            if record is None or record.folder or record.launches:
                return Reason.DUMP_ONLY.text()
        try:
            check.require_references()
        except Skip as skip:
            return str(skip)
        return ""

    def _prepare(self, station: Station, arguments: Sequence[Any]) -> None:
        step = station.step
        if self._ledger:
            self._blame(self._ledger.before(station.index, step, arguments))
        for check, variable in station.before:
            if check not in self._skips:
                self._keeper.keep(check, variable, arguments[variable.position])
        self._keeper.protect([arguments[i] for i in station.written], station.name)
        if step.fresh and any(check not in self._skips for check in station.checks):
            # An integer has no NaN, so the value alternates: no store can be missing unseen twice.
            station.poisonings += 1
            with like_a_kernel():
                for position in step.fresh:
                    poison(arguments[position], station.poisonings % 2)

    def _conclude(self, check: Check, results: Sequence[Any]) -> None:
        outcomes = [self._outcomes[station] for station in check.stations]
        try:
            if check not in self._skips:
                self._run(check, results)
        except Exception as error:
            self._give_up(check, error)
        for station, outcome in zip(check.stations, outcomes, strict=True):
            outcome.skip = outcome.skip or self._skips.get(check, "")
            self._outcomes.answer(station)

    def _run(self, check: Check, results: Sequence[Any]) -> None:
        kept = self._keeper.release(check)
        arguments = check.complete({item.variable.name: item.value for item in kept})
        evidence = Evidence(
            check,
            self._outcomes[check.accused].invocation,
            kept,
            arguments,
            check.inputs(arguments),
            check.outputs(arguments, results),
        )
        if self._settings.mode == "dump":
            self._skips[check] = Reason.DUMP_ONLY.text()
            dump_first_launch(self._schedule, evidence)
        wrong = check.judges and check not in self._skips and self._is_wrong(evidence)
        if check.replaces or (wrong and self._settings.fallback.failed):
            expected = check.judge.expected(evidence.inputs)
            with like_a_kernel():
                check.store(expected, arguments, results)

    def _is_wrong(self, evidence: Evidence) -> bool:
        check = evidence.check
        try:
            verdict = check.judge(evidence.inputs, evidence.actual)
        except IndexError as error:
            raise Skip(Reason.BAD_INDEX, error) from None
        if verdict.undecided:
            raise Skip(Reason.MEMORY, verdict.undecided)
        statistics.observe(self._session, evidence, verdict)
        outcomes = [self._outcomes[station] for station in check.stations]
        if verdict.passed:
            outcomes[-1].ill_conditioned = verdict.ill_conditioned
        elif any(outcome.failed for outcome in outcomes):
            self._skips[check] = Reason.UPSTREAM.text()
        else:
            for station in check.stations:
                if not station.excused:
                    self._outcomes.fail(station)
            failures.mismatch(self._schedule, evidence, verdict)
        return not verdict.passed

    def _audit(self, action: Callable[[Ledger], None]) -> None:
        try:
            if self._ledger:
                action(self._ledger)
        except Exception as error:
            logger.debug("keeping checksums", exc_info=True)
            self._ledger = None
            self._session.note(self._schedule.graph, f"has no checksums: {reason_for(error)}")

    def _blame(self, found: Sequence[Clobbered]) -> None:
        for clobbered in found:
            stations = [self._schedule.stations[index] for index in clobbered.suspects]
            launches = [station for station in stations if station.kernel]
            # Of several, a generated kernel is likelier than a library.
            launches.sort(key=lambda s: s.kernel is not None and s.kernel.backend != "extern")
            if launches and launches[-1].excused != Reason.FILTERED.text():
                outcome = self._outcomes[launches[-1]]
                if not outcome.failed:
                    self._outcomes.fail(launches[-1])
                    failures.clobbering(self._schedule, launches, outcome.invocation, clobbered)

    def _give_up(self, check: Check, error: Exception) -> None:
        if not isinstance(error, Skip):
            logger.debug("checking %s", check.accused.name, exc_info=True)
        self._keeper.release(check)
        self._skips[check] = reason_for(error)
