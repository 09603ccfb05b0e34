"""One function's plan under one session's settings: what to do at each of its steps."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ..base.skips import STAGES_OFF, UNSEEN, Reason, SkipReason
from ..base.sources import shorten
from ..plan import Kernel, LaunchStep, Plan
from ..report.records import KernelRecord
from ..session.state import Session
from ..settings import Settings
from ..trace.effects import WAIT
from .check import KernelCheck, LaunchSite

# How a wrapper spells the library calls that only compute.
_PURE = ("aten.", "prims.", "extern_kernels.", "mkl", "onednn.", "quantized", "buf", "library call")


class LaunchSchedule:
    def __init__(self, session: Session, plan: Plan, function: int, names: dict[str, Any]) -> None:
        self.session, self.settings, self.graph = session, session.settings, plan.graph
        self._plan = plan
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
        generated = kernel.backend != "extern" or self.settings.library
        replaced = generated and self.settings.fallback.names(kernel.name, kernel.id)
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
