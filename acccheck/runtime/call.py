"""One call of a wrapper's function: what happens before and after each launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..reference.memory import poison
from ..report.log import logger
from ..skips import Reason, Skip, reason_for
from . import failures, statistics
from .check import Check
from .dumping import dump_first_launch
from .evidence import Evidence
from .isolation import is_capturing, isolated, like_a_kernel
from .keeper import Keeper
from .ledger import Clobbered, Ledger
from .outcomes import Outcomes
from .schedule import Schedule, Station

# A launch that overwrites another's value does so at every call, and checksums cost a pass over
# every argument. So they are kept in the first calls, and ever more rarely after that.
_WATCHED_CALLS = 2

_CAPTURED = (
    "was captured as a CUDA graph. Its replays run no Python, so they are neither checked nor "
    "counted, and ACCCHECK_FALLBACK does not apply to them."
)


class Call:
    """`before` and `after` never raise: a fault of ours becomes a skip."""

    def __init__(self, schedule: Schedule, excuse: str = "") -> None:
        self._schedule, self._session = schedule, schedule.session
        self._settings = schedule.settings
        self._keeper, self._outcomes = Keeper(), Outcomes(schedule.session)
        self._skips = {c: why for c in schedule.checks if (why := excuse or self._excuse(c))}
        calls = schedule.calls
        watched = calls <= _WATCHED_CALLS or calls.bit_count() == 1
        self._ledger = (
            Ledger() if watched and not excuse and self._settings.mode == "check" else None
        )

    @classmethod
    def begin(cls, schedule: Schedule) -> Call:
        schedule.calls += 1
        if is_capturing():
            schedule.session.note(schedule.graph, _CAPTURED)
            return cls(schedule, Reason.CAPTURE.text())
        return cls(schedule)

    def before(self, index: int, *arguments: Any) -> None:
        station = self._schedule.stations[index]
        self._outcomes.open(station)
        try:
            with isolated():
                self._prepare(station, arguments)
        except Exception as error:
            # Whatever was kept may now go unprotected.
            for check in self._schedule.checks:
                if self._keeper.peek(check) or check in station.checks:
                    self._give_up(check, error)
            self._ledger = None

    def after(self, index: int, *results: Any) -> None:
        station = self._schedule.stations[index]
        with isolated():
            for check, variable in station.after:
                if check not in self._skips:
                    self._keeper.keep(check, variable, results[variable.position])
            # First, since a launch that wrote to its inputs has spoiled them for the reference.
            self._audit(lambda ledger: self._blame(ledger.after(index)))
            if station.ending:
                self._conclude(station.ending, results)
            self._audit(lambda ledger: ledger.record(index, station.step, results))
        self._outcomes.answer(station)

    def _excuse(self, check: Check) -> str:
        if not (check.judges or check.replaces):
            return check.accused.excused
        if check.unit.skip:
            return check.unit.skip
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
        self._keeper.protect([arguments[i] for i in (*step.updated, *step.fresh)], station.name)
        if step.fresh and any(check not in self._skips for check in station.checks):
            # An integer has no NaN, so the value alternates: no store can be missing unseen twice.
            with like_a_kernel():
                for position in step.fresh:
                    poison(arguments[position], self._schedule.calls % 2)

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
