"""One function's plan under one session's settings: what to do at each of its steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..plan import Kernel, Plan, Step, Variable
from ..report.results import KernelRecord
from ..report.sources import shorten
from ..session import Session
from ..settings import Settings
from ..skips import STAGES_OFF, UNSEEN, Reason
from .check import Check


@dataclass(eq=False)
class Station:
    """A step, with the checks that pass through it."""

    index: int
    step: Step
    kernel: Kernel | None
    excused: str  # why the settings leave its launches unchecked, if they do
    replaced: bool  # named by ACCCHECK_FALLBACK
    checks: list[Check] = field(default_factory=list)
    before: list[tuple[Check, Variable]] = field(default_factory=list)
    after: list[tuple[Check, Variable]] = field(default_factory=list)
    ending: Check | None = None
    record: KernelRecord | None = None
    poisonings: int = 0

    @cached_property
    def written(self) -> tuple[int, ...]:
        return (*self.step.updated, *self.step.fresh)

    @property
    def standing_skip(self) -> str:
        """Why no launch of it can pass, if that is known in advance."""
        return self.excused or next((c.excuse for c in self.checks if c.excuse), self.step.skip)

    @property
    def name(self) -> str:
        return self.kernel.name if self.kernel else "a loop or branch"


class Schedule:
    def __init__(self, session: Session, plan: Plan, function: int, names: dict[str, Any]) -> None:
        self.session, self.settings, self.graph = session, session.settings, plan.graph
        self.stations = [
            self._station(index, step, None if step.kernel is None else plan.kernels[step.kernel])
            for index, step in enumerate(plan.functions[function].steps)
        ]
        self.checks = [
            Check(unit, [self.stations[step] for step in unit.steps], self.settings, names)
            for unit in plan.functions[function].units
        ]
        for check in self.checks:
            self._route(check)
        for station in self.stations:
            if station.kernel:
                station.record = session.kernel(self._record(station, station.kernel))
        self.record = session.graph(self.graph)
        self._list_graph(plan)

    def _list_graph(self, plan: Plan) -> None:
        """What the run must still check before it is verified."""
        with self.session.lock:
            if self.record.compared is None:
                self.record.cover(_why_not_compared(self.settings))
            if len(plan.functions) > 1:
                self.record.branch_kernels = [k.id for k in plan.kernels if k.backend != "extern"]

    def _station(self, index: int, step: Step, kernel: Kernel | None) -> Station:
        if kernel is None:
            return Station(index, step, None, Reason.FILTERED.text(), replaced=False)
        generated = kernel.backend != "extern" or self.settings.library
        replaced = generated and self.settings.fallback.names(kernel.name, kernel.id)
        return Station(index, step, kernel, _excuse(self.settings, kernel), replaced)

    def _route(self, check: Check) -> None:
        for station in check.stations:
            station.checks.append(check)
        check.stations[-1].ending = check
        for variable in check.unit.variables:
            station = self.stations[variable.step]
            (station.after if variable.after else station.before).append((check, variable))

    def _record(self, station: Station, kernel: Kernel) -> KernelRecord:
        ops = station.checks[0].unit.slice.ops if station.checks else ()
        sources = [op.source for op in ops if op.source]
        return KernelRecord(
            name=kernel.name,
            backend=kernel.backend,
            id=kernel.id,
            graph=self.graph,
            ops=list(dict.fromkeys(op.target for op in ops if op.target)),
            source=shorten(sources[-1]) if sources else None,
        )


def _why_not_compared(settings: Settings) -> str:
    """The reason that stands until a whole-graph check sees the graph run."""
    if settings.mode != "check":
        return (Reason.DUMP_ONLY if settings.mode == "dump" else Reason.CHECKING_OFF).text()
    return UNSEEN if settings.stages else STAGES_OFF


def _excuse(settings: Settings, kernel: Kernel) -> str:
    # A dump holds the values of library calls, though not their folders.
    if kernel.backend == "extern" and not (settings.library or settings.mode == "dump"):
        return Reason.LIBRARY.text()
    if not settings.kernels.matches(kernel.name, kernel.id):
        return Reason.FILTERED.text()
    if settings.mode == "off" and not settings.fallback.failed:
        return Reason.CHECKING_OFF.text()
    return ""
