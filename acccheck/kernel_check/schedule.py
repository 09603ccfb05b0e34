"""A wrapper's plan under one session's settings: what to do at each of its launches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..base import launch_watch
from ..base.skips import STAGES_OFF, UNSEEN, Reason, Skip, SkipReason
from ..base.sources import shorten
from ..plan import Kernel, LaunchStep, Plan, Variable
from ..report.records import KernelRecord, is_backward_wrapper
from ..session.state import Session
from ..settings import Settings
from ..trace.effects import WAIT
from .check import KernelCheck


@dataclass(eq=False)
class LaunchSite:
    """One place in a wrapper that launches a kernel, with the checks that pass through it."""

    index: int
    step: LaunchStep
    kernel: Kernel | None
    disabled_reason: SkipReason | None  # why the settings leave its launches unchecked, if they do
    replaced: bool  # named by ACCCHECK_FALLBACK
    checks: list[KernelCheck] = field(default_factory=list)
    before: list[tuple[KernelCheck, Variable]] = field(default_factory=list)
    after: list[tuple[KernelCheck, Variable]] = field(default_factory=list)
    ending: KernelCheck | None = None
    record: KernelRecord | None = None
    # An integer has no NaN, so its poison alternates: no store can be missing unseen twice.
    fillers: Iterator[int] = field(default_factory=lambda: itertools.cycle((1, 0)))

    @cached_property
    def written(self) -> tuple[int, ...]:
        return (*self.step.updated, *self.step.fresh)

    @cached_property
    def uncovered(self) -> SkipReason | None:
        """Why its checks leave out one of its outputs, if the planner found that they do."""
        return SkipReason.parse(self.step.skip) if self.step.skip else None

    @property
    def standing_skip(self) -> SkipReason | None:
        """Why no launch of it can pass, if that is known in advance."""
        return self.disabled_reason or next(
            (c.skip_reason for c in self.checks if c.skip_reason), self.uncovered
        )

    @property
    def is_generated(self) -> bool:
        """Whether it launches a Triton or C++ kernel, and not a library."""
        return self.kernel is not None and self.kernel.backend != "extern"

    @cached_property
    def name(self) -> str:
        return self.kernel.name if self.kernel else "a loop or branch"


# How a wrapper spells the library calls that only compute.
_PURE = ("aten.", "prims.", "extern_kernels.", "mkl", "onednn.", "quantized", "buf", "library call")


class LaunchSchedule:
    """One function of a wrapper under one session's settings: its launch sites and their checks.

    It is built at the function's first checked call, and adds the kernels to the report. It holds
    nothing of any one call, so threads share it.
    """

    def __init__(self, session: Session, plan: Plan, function: int, names: dict[str, Any]) -> None:
        self.session, self.settings, self.graph = session, session.settings, plan.graph
        self.is_backward, self._plan = is_backward_wrapper(plan.graph), plan
        self.sites = [
            self._site(index, step, None if step.kernel is None else plan.kernels[step.kernel])
            for index, step in enumerate(plan.functions[function].steps)
        ]
        self.checks = [
            KernelCheck(unit, [self.sites[step] for step in unit.steps], self.settings, names)
            for unit in plan.functions[function].units
        ]
        for check in self.checks:
            self._route(check)
        for site in self.sites:
            if site.kernel:
                site.record = session.kernel(self._record(site, site.kernel))
        generated = [kernel.id for kernel in plan.kernels if kernel.backend != "extern"]
        in_branches = generated if len(plan.functions) > 1 else ()
        self.record = session.expect(self.graph, _why_not_compared(self.settings), in_branches)

    @cached_property
    def effects(self) -> set[str]:
        """What the wrapper may call besides torch's own computing ops, in any of its functions."""
        steps = [step for function in self._plan.functions for step in function.steps]
        others = (
            self._plan.kernels[s.kernel] for s in steps if s.kernel is not None and not s.effect
        )
        unknown = {k.name for k in others if k.backend == "extern" and not k.name.startswith(_PURE)}
        return {step.effect for step in steps if step.effect not in ("", WAIT)} | unknown

    def _site(self, index: int, step: LaunchStep, kernel: Kernel | None) -> LaunchSite:
        if kernel is None:
            return LaunchSite(index, step, None, SkipReason(Reason.FILTERED), replaced=False)
        fallback = self.settings.fallback
        # A pattern such as `all` leaves the libraries alone, unless they are being checked.
        is_meant = kernel.backend != "extern" or self.settings.library or fallback.spells(kernel.id)
        replaced = is_meant and fallback.names(kernel.name, kernel.id)
        return LaunchSite(index, step, kernel, _disabled_reason(self.settings, kernel), replaced)

    def _route(self, check: KernelCheck) -> None:
        for site in check.sites:
            site.checks.append(check)
        check.sites[-1].ending = check
        for variable in check.unit.variables:
            site = self.sites[variable.step]
            (site.after if variable.after else site.before).append((check, variable))

    def _record(self, site: LaunchSite, kernel: Kernel) -> KernelRecord:
        ops = site.checks[0].unit.slice.ops if site.checks else ()
        sources = [op.source for op in ops if op.source]
        return KernelRecord(
            name=kernel.name,
            backend=kernel.backend,
            id=kernel.id,
            graph=self.graph,
            ops=list(dict.fromkeys(op.target for op in ops if op.target)),
            source=shorten(sources[-1]) if sources else None,
        )


def _why_not_compared(settings: Settings) -> SkipReason:
    """The reason that stands until a whole-graph check sees the graph run."""
    if settings.mode != "check":
        return SkipReason(Reason.DUMP_ONLY if settings.mode == "dump" else Reason.CHECKING_OFF)
    return UNSEEN if settings.stages else STAGES_OFF


def _disabled_reason(settings: Settings, kernel: Kernel) -> SkipReason | None:
    # A dump holds the values of library calls, though not their folders.
    if kernel.backend == "extern" and not (settings.library or settings.mode == "dump"):
        return SkipReason(Reason.LIBRARY)
    if not settings.kernels.matches(kernel.name, kernel.id):
        return SkipReason(Reason.FILTERED)
    if settings.mode == "off" and not settings.fallback.failed:
        return SkipReason(Reason.CHECKING_OFF)
    return None


class SelectedChecks:
    """The checks that a call runs, and the steps at which there is work for them."""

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
