"""One call of a wrapper's function: what happens before and after each launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..guard import guard, swallowed
from ..reference.memory import poison
from ..skips import Reason, Skip
from ..verdict import Verdict
from . import failures, statistics
from .check import Check
from .dumping import dump_first_launch
from .evidence import Evidence
from .isolation import is_isolated, isolated, like_a_kernel
from .keeper import Keeper
from .ledger import Clobbered, Ledger
from .lineup import Lineup
from .outcomes import Outcomes
from .schedule import Station
from .shortcut import Shortcut


class Hooks(Protocol):
    """What a wrapper calls round each launch. Neither raises: a fault of ours becomes a skip."""

    def before(self, index: int, *arguments: Any) -> None: ...

    def after(self, index: int, *results: Any) -> None: ...


class Call:
    def __init__(self, lineup: Lineup, *, watched: bool = False) -> None:
        """A `watched` call keeps checksums too."""
        self._schedule = schedule = lineup.schedule
        self._session, self._settings = schedule.session, schedule.settings
        self._keeper, self._outcomes = Keeper(), Outcomes(schedule.session)
        self._running, self._skips = lineup.running, dict(lineup.skips)
        self._ledger = Ledger() if watched else None
        self._busy = range(len(schedule.stations)) if watched else lineup.busy
        long_way = watched or self._session.observer or not is_isolated()
        self._shortcuts = {} if long_way else lineup.shortcuts
        self._held: Sequence[Any] | None = None  # during a launch that has taken its shortcut

    def runs(self, check: Check) -> bool:
        return check not in self._skips

    def before(self, index: int, *arguments: Any) -> None:
        station = self._schedule.stations[index]
        if index not in self._busy:
            self._outcomes.pass_over(station, station.excused or self._skip_at(station))
        elif not (index in self._shortcuts and self._cut_short(self._shortcuts[index], arguments)):
            self._open(station)
            try:
                with isolated():
                    self._prepare(station, arguments)
            except Exception as error:
                reason = swallowed(f"preparing {station.name}", error)
                # Whatever was kept may now go unprotected.
                for check in self._running:
                    if self._keeper.peek(check) or check in station.checks:
                        self._give_up(check, reason)
                self._ledger = None

    def after(self, index: int, *results: Any) -> None:
        if index not in self._busy:
            return
        station = self._schedule.stations[index]
        if self._held is None:
            self._finish(station, results)
        else:
            held, self._held = self._held, None
            self._finish_short(station, held, results)

    def _cut_short(self, shortcut: Shortcut, arguments: Sequence[Any]) -> bool:
        """False leaves the launch to the long way, which will also tell of an error."""
        station = shortcut.station
        try:
            if (held := shortcut.hold(arguments)) is None:
                return False
            if self._keeper:
                self._keeper.protect([arguments[i] for i in station.written], station.name)
            _poison(station, arguments)
        except Exception as error:
            swallowed(f"preparing the fast path of {station.name}", error)
            return False
        self._held = held
        return True

    def _finish_short(self, station: Station, held: Sequence[Any], results: Sequence[Any]) -> None:
        check, verdict = station.checks[0], None
        try:
            inputs, actual = check.operands(held, results)
            verdict = check.verdict(inputs, actual)
        except IndexError:
            pass  # the full check makes a skip of it
        except Exception as error:  # not `guard`, whose cost would show at every launch
            swallowed(f"taking the fast path of {station.name}", error)
        if verdict is not None and verdict.passed:
            invocation = self._outcomes.next_invocation(station)
            evidence = Evidence(check, invocation, (), {}, inputs, actual)
            statistics.observe(self._session, evidence, verdict)
            self._outcomes.count_pass(station, invocation, verdict.ill_conditioned)
            return
        self._open(station)
        for _, variable in station.before:
            self._keeper.keep(check, variable, held[variable.position])
        self._finish(station, results, verdict)

    def _open(self, station: Station) -> None:
        running = len(self._running.intersection(station.checks))
        self._outcomes.open(station, running, self._skip_at(station))

    def _skip_at(self, station: Station) -> str:
        for check in station.checks:
            if check in self._skips:
                return self._skips[check]
        return ""

    def _prepare(self, station: Station, arguments: Sequence[Any]) -> None:
        if self._ledger:
            self._blame(self._ledger.before(station.index, station.step, arguments))
        for check, variable in station.before:
            if check not in self._skips:
                self._keeper.keep(check, variable, arguments[variable.position])
        self._keeper.protect([arguments[i] for i in station.written], station.name)
        if any(check not in self._skips for check in station.checks):
            _poison(station, arguments)

    def _finish(
        self, station: Station, results: Sequence[Any], verdict: Verdict | None = None
    ) -> None:
        """`verdict` is that of the check that ends here, if it has been judged already."""
        with isolated():
            for check, variable in station.after:
                if check not in self._skips:
                    self._keeper.keep(check, variable, results[variable.position])
            # First, since a launch that wrote to its inputs has spoiled them for the reference.
            self._audit(lambda ledger: self._blame(ledger.after(station.index)))
            if station.ending and station.ending in self._running:
                self._conclude(station.ending, results, verdict)
            self._audit(lambda ledger: ledger.record(station.index, station.step, results))
        self._outcomes.answer(station)

    def _conclude(self, check: Check, results: Sequence[Any], verdict: Verdict | None) -> None:
        outcomes = [self._outcomes[station] for station in check.stations]
        try:
            if check not in self._skips:
                self._run(check, results, verdict)
        except Exception as error:
            self._give_up(check, swallowed(f"checking {check.accused.name}", error))
        for station, outcome in zip(check.stations, outcomes, strict=True):
            outcome.skip = outcome.skip or self._skips.get(check, "")
            self._outcomes.answer(station)

    def _run(self, check: Check, results: Sequence[Any], verdict: Verdict | None) -> None:
        kept = self._keeper.release(check)
        arguments = check.complete({item.variable.name: item.value for item in kept})
        evidence = Evidence(
            check,
            self._outcomes[check.accused].invocation,
            kept,
            arguments,
            check.inputs(arguments),
            check.outputs(arguments, results),
            check.stations[-1].poisonings % 2,
        )
        if self._settings.mode == "dump":
            self._skips[check] = Reason.DUMP_ONLY.text()
            dump_first_launch(self._schedule, evidence)
            if observer := self._session.observer:
                observer.launched(self._schedule, evidence, None)
        wrong = check.judges and check not in self._skips and self._is_wrong(evidence, verdict)
        if check.replaces or (wrong and self._settings.fallback.failed):
            check.replace(evidence.inputs, arguments, results)
            with self._session.lock:
                for station in check.stations:
                    if station.record:
                        station.record.replaced += 1

    def _is_wrong(self, evidence: Evidence, verdict: Verdict | None) -> bool:
        check = evidence.check
        try:
            if verdict is None:
                # An observer wants to know which outputs are wrong in this very launch.
                judge = check.judge if self._session.observer else check.verdict
                verdict = judge(evidence.inputs, evidence.actual)
            if verdict.passed and (again := _with_other_filler(evidence)):
                evidence, verdict = again, check.judge(again.inputs, again.actual)
        except IndexError as error:
            raise Skip(Reason.BAD_INDEX, error) from None
        except MemoryError as error:
            raise Skip(Reason.MEMORY, error) from None
        if verdict.undecided:
            raise Skip(Reason.UNDECIDED, verdict.undecided)
        statistics.observe(self._session, evidence, verdict)
        if observer := self._session.observer:
            observer.launched(self._schedule, evidence, [m.output for m in verdict.mismatches])
        outcomes = [self._outcomes[station] for station in check.stations]
        if verdict.passed:
            outcomes[-1].ill_conditioned = verdict.ill_conditioned
        elif self._outcomes.any_wrong((*check.unit.steps, *check.unit.trusts)):
            self._skips[check] = Reason.UPSTREAM.text()
        else:
            for station in check.stations:
                if not station.excused:
                    self._outcomes.fail(station)
            check.failures += 1
            failures.mismatch(self._schedule, evidence, verdict)
        return not verdict.passed

    def _audit(self, action: Callable[[Ledger], None]) -> None:
        try:
            if self._ledger:
                action(self._ledger)
        except Exception as error:
            reason = swallowed("keeping checksums", error)
            self._ledger = None
            self._session.note(self._schedule.graph, f"has no checksums: {reason}")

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

    def _give_up(self, check: Check, reason: str) -> None:
        self._keeper.release(check)
        self._skips[check] = reason


def _poison(station: Station, arguments: Sequence[Any]) -> None:
    if station.step.fresh:
        # An integer has no NaN, so the value alternates: no store can be missing unseen twice.
        station.poisonings += 1
        with like_a_kernel():
            for position in station.step.fresh:
                poison(arguments[position], station.poisonings % 2)


def _with_other_filler(evidence: Evidence) -> Evidence | None:
    """Once for each check: in a program's only launch, a missing store must not go unseen."""
    check = evidence.check
    generated = all(s.kernel and s.kernel.backend != "extern" for s in check.stations)
    if check.has_had_both_fillers or not generated:
        return None
    check.has_had_both_fillers = True
    with guard(f"launching {check.accused.name} again"):
        return evidence.with_other_filler()
    return None
