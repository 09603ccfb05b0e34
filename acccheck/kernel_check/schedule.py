"""A wrapper's plan made runnable under one session's settings: its launch sites and their checks.

Everything here lasts from call to call, and keeps no tensor. `checking.py` uses it for one call.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..base import launch_watch
from ..base.boxes import narrowed
from ..base.copies import copy_values, like_a_kernel
from ..base.devices import has_float64
from ..base.sampling import CountSampler
from ..base.skips import STAGES_OFF, UNSEEN, Reason, Skip, SkipReason
from ..base.sources import shorten
from ..plan import BLOCK, Kernel, LaunchStep, Plan, Unit, Variable, code
from ..plan.slicing import drawn_values, sizes_to_pin, user_kernels
from ..reference import registry
from ..replay import launcher
from ..report.records import KernelRecord, is_backward_wrapper
from ..session.state import Session
from ..settings import Settings
from ..trace.effects import WAIT
from ..verdict import Judge
from ..verdict.roundings import reloaded

Arguments = dict[str, Any]  # the wrapper's variables that a check takes, by name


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


class KernelCheck:
    """A unit of the plan made runnable: one launch, or the few that together give a graph's value.

    The plan holds Python text. This class compiles it, on first use, into the reference and into
    functions that read the reference's inputs and the kernel's outputs from the wrapper's
    variables. It lasts from call to call, and keeps no tensor.
    """

    def __init__(
        self, unit: Unit, sites: list[LaunchSite], settings: Settings, names: dict[str, Any]
    ) -> None:
        self.unit, self.sites, self.names = unit, sites, names
        self.replaces = any(site.replaced for site in sites)
        self.is_generated = all(site.is_generated for site in sites)
        self.judges = any(not site.disabled_reason for site in sites)
        # Why it never runs, if so.
        self.skip_reason = SkipReason.parse(unit.skip) if unit.skip else None
        if not (self.judges or self.replaces):
            self.skip_reason = self.blamed_site.disabled_reason
        # From the first step that it takes something at.
        self.span = range(min([*unit.steps, *(v.step for v in unit.variables)]), unit.steps[-1] + 1)
        self.folder: Path | None = None  # its dump, once it has one
        self.has_had_both_fillers = False
        self.guarded_at: set[object] = set()  # the sizes at which it has run between guard bands
        self.repeats: CountSampler | None = None  # while it fails at every launch
        self._settings = settings
        self.user_kernels = user_kernels(unit.slice.ops)
        given = {variable.name for variable in unit.variables}
        self._by_recipe = [symbol for symbol, _ in unit.recipes if symbol not in given]
        self.results = [name for name, _ in sites[-1].step.results]
        self.lacks_symbols = bool(self._by_recipe) or BLOCK in unit.slice.symbols
        self.is_placed = unit.device == "cpu"
        self._judged_on_cpu = not has_float64(unit.device)

    def place(self, arguments: Iterable[Any]) -> None:
        """Takes the device from the first launch: one wrapper may serve every rank of a job."""
        kind = torch.device(self.unit.device).type
        devices = {a.device for a in arguments if torch.is_tensor(a) and a.device.type == kind}
        if len(devices) == 1:
            self.unit = dataclasses.replace(self.unit, device=str(devices.pop()))
        self.is_placed = True

    @cached_property
    def blamed_site(self) -> LaunchSite:
        """The launch that a failure is named after: the last that Inductor generated."""
        wanted = [site for site in self.sites if not site.disabled_reason] or self.sites
        generated = [site for site in wanted if site.is_generated]
        return (generated or wanted)[-1]

    @cached_property
    def draws(self) -> tuple[str, ...]:
        return drawn_values(self.unit.slice.ops)

    def has_op(self, names: Collection[str]) -> bool:
        """Whether the slice has an op of one of these names, such as `mm` for aten.mm.default."""
        return any(
            op.target.partition(".")[2].partition(".")[0] in names for op in self.unit.slice.ops
        )

    @property
    def was_autotuned(self) -> bool:
        """Whether this process has timed several versions of one of its kernels."""
        kernels = (self.names.get(site.name) for site in self.sites)
        return any(
            getattr(kernel, "autotune_time_taken_ns", 0) or hasattr(kernel, "picked_kernel")
            for kernel in kernels
        )

    def require_references(self) -> None:
        """Raises Skip for a user's kernel that has none, before anything is copied for it."""
        for name in self.user_kernels:
            registry.lookup(name)

    @cached_property
    def judge(self) -> Judge:
        source, settings = code.reference_source(self.unit.marked_slice), self._settings
        device = "cpu" if self._judged_on_cpu else self.unit.device
        names = {**code.namespace(device), "reloaded": reloaded}
        reference = code.define(source, names)["reference"]
        literals = self.unit.literals if self.unit.in_float32 else None
        return (registry.HandwrittenJudge if self.user_kernels else Judge)(
            reference,
            settings.tolerance,
            settings.comparator,
            settings.max_memory,
            literals,
            pinned=sizes_to_pin(self.unit.slice),
        )

    @property
    def memory_cap(self) -> int:
        return self._settings.memory_cap(self.unit.device)

    def complete(self, arguments: Arguments) -> Arguments:
        """Adds the symbols for which the wrapper has no variable."""
        if self._by_recipe:
            arguments = {**self.sizes(arguments), **arguments}
        return arguments | self.block()

    def block(self) -> Arguments:
        """The kernel's block size, if its random numbers depend on that."""
        if BLOCK not in self.unit.slice.symbols:
            return {}
        return {BLOCK: launcher.launch_config(self.names[self.sites[-1].name])[BLOCK]}

    def sizes(self, arguments: Arguments) -> Mapping[str, int]:
        return self._functions["sizes"](**arguments)  # type: ignore[no-any-return]

    @cached_property
    def inputs(self) -> Callable[..., Sequence[Any]]:
        """`inputs(**arguments)` gives the arguments of the reference."""
        return self._for_judge(self._functions["inputs"])

    @cached_property
    def outputs(self) -> Callable[..., Sequence[torch.Tensor]]:
        """`outputs(**variables)` reads the kernel's outputs from the variables that it left."""
        return self._for_judge(self._functions["outputs"])

    def replace(self, inputs: Sequence[Any], variables: Arguments) -> None:
        """Puts the reference's values where the launch left its outputs.

        Those of a large launch are written in place, a box at a time.
        """
        values = list(self._functions["outputs"](**variables))
        for at, box, value in self.judge.expected_boxes(inputs):
            if box:
                with like_a_kernel():
                    narrowed(values[at], box).copy_(value)
            else:  # It may be a view of the very memory that is about to change.
                values[at] = value.clone()
        with like_a_kernel():
            self._functions["store"](values, **variables)

    def launch(self, arguments: Arguments, filler: int) -> Sequence[torch.Tensor]:
        """Runs the wrapper's own kernels once more, on these arguments."""
        launchers = {
            site.name: _OnCurrentStream(self.names[site.name], self.unit.device)
            for site in self.sites
            if site.kernel and site.kernel.backend == "triton"
        }
        names = {**self.names, **code.namespace(self.unit.device), **launchers}
        launch = code.define(code.launch_source(self.unit), names)["launch"]
        return self._for_judge(launch)(**arguments, filler=filler)

    def _for_judge(self, read: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
        """A verdict may need float64, so the values of a device that lacks it go to the CPU."""
        if self._judged_on_cpu:
            return lambda **variables: copy_values(read(**variables), device="cpu")
        return read

    @cached_property
    def _functions(self) -> dict[str, Any]:
        source = (
            code.sizes_source(self.unit)
            + code.inputs_source(self.unit)
            + code.outputs_source(self.unit, self.results)
        )
        return code.define(source, code.namespace(self.unit.device))


class _OnCurrentStream:
    def __init__(self, kernel: Any, device: str) -> None:
        self._kernel, self._device = kernel, torch.device(device)

    def run(self, *args: Any) -> None:
        self._kernel.run(*args, stream=launcher.raw_stream(self._device))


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
