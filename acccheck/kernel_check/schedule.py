"""A wrapper's plan made runnable under one session's settings: its launch sites and their checks.

Everything here lasts from call to call, and keeps no tensor. `checking.py` uses it for one call.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..base.boxes import narrowed
from ..base.copies import copy_values, like_a_kernel
from ..base.devices import has_float64
from ..base.sampling import CountSampler
from ..base.skips import STAGES_OFF, UNSEEN, Reason, Skip, SkipReason
from ..base.sources import shorten
from ..plan import BLOCK, Kernel, LaunchStep, Op, Plan, Unit, Variable, code
from ..plan.slicing import drawn_values, sizes_to_pin, user_kernels
from ..reference import registry
from ..replay import launcher
from ..report.findings import Finding, Place
from ..report.records import FailureKind, KernelRecord, is_backward_wrapper
from ..session.state import Session
from ..settings import Settings
from ..trace.effects import WAIT
from ..verdict import Judge
from ..verdict.roundings import reloaded

Arguments = dict[str, Any]  # the wrapper's variables that a check takes, by name
UNSAMPLED = SkipReason(Reason.BUDGET)
_NO_KERNEL = "a loop or branch"


@dataclass(eq=False)
class LaunchSite:
    """One place in a wrapper that launches a kernel, with the checks that pass through it.

    A loop or a branch is a site too, since it may write. It has no kernel, and its record is in no
    report.
    """

    index: int
    step: LaunchStep
    kernel: Kernel | None
    disabled_reason: SkipReason | None  # why the settings leave its launches unchecked, if they do
    replaced: bool  # named by ACCCHECK_FALLBACK
    record: KernelRecord = field(default_factory=lambda: KernelRecord(name=_NO_KERNEL, backend=""))
    checks: list[KernelCheck] = field(default_factory=list)
    # The variables that checks take here, and the check whose last launch this is.
    before: list[tuple[KernelCheck, Variable]] = field(default_factory=list)
    after: list[tuple[KernelCheck, Variable]] = field(default_factory=list)
    ending: KernelCheck | None = None
    # An integer has no NaN, so its poison alternates: no store can be missing unseen twice.
    fillers: Iterator[int] = field(default_factory=lambda: itertools.cycle((1, 0)))

    def __post_init__(self) -> None:
        step, kernel = self.step, self.kernel
        self.name = kernel.name if kernel else _NO_KERNEL
        self.is_triton = kernel is not None and kernel.backend == "triton"
        self.is_generated = kernel is not None and kernel.backend != "extern"  # and no library
        self.written = (*step.updated, *step.fresh)
        # Why its checks leave out one of its outputs, if the planner found that they do.
        self.uncovered = SkipReason.parse(step.skip) if step.skip else None
        self.last_step = self.index  # at which the last of its checks ends

    @property
    def standing_skip(self) -> SkipReason | None:
        """Why no launch of it can pass, if that is known in advance."""
        reasons = (check.skip_reason for check in self.checks)
        return self.disabled_reason or next(filter(None, reasons), self.uncovered)

    @property
    def ops(self) -> Sequence[Op]:
        return self.checks[0].unit.slice.ops if self.checks else ()

    def finding(
        self, kind: FailureKind, invocation: int, ops: Sequence[Op], **facts: Any
    ) -> Finding:
        """A fault of one of its launches. It is placed at the last of these ops that has a line."""
        last = max(reversed(ops), key=lambda op: (bool(op.source), bool(op.module)), default=None)
        return Finding(
            kind=kind,
            name=self.name,
            invocation=invocation,
            graph=self.record.graph,
            id=self.record.id,
            place=self.place_of(last or Op("", "")),
            ops=_targets(ops),
            **facts,
        )

    def place_of(self, op: Op) -> Place:
        is_backward = is_backward_wrapper(self.record.graph)
        return Place(shorten(op.source) or None, op.code, op.module, is_backward)


def _targets(ops: Sequence[Op]) -> list[str]:
    return list(dict.fromkeys(op.target for op in ops if op.target))


class KernelCheck:
    """A unit of the plan made runnable: one launch, or the few that together give a graph's value.

    The plan holds Python text. This class compiles it, on first use, into the reference and into
    functions that read the reference's inputs and the kernel's outputs from the wrapper's
    variables. It lasts from call to call, and keeps no tensor.
    """

    def __init__(self, unit: Unit, schedule: LaunchSchedule) -> None:
        self.unit, self.schedule, self.session = unit, schedule, schedule.session
        self.sites = sites = [schedule.sites[step] for step in unit.steps]
        wanted = [site for site in sites if not site.disabled_reason]
        # A failure is named after the last launch that Inductor generated.
        self.blamed_site = max(reversed(wanted or sites), key=lambda site: site.is_generated)
        self.judges, self.replaces = bool(wanted), any(site.replaced for site in sites)
        self.is_generated = all(site.is_generated for site in sites)
        # Why it never runs, if so.
        self.skip_reason = SkipReason.parse(unit.skip) if unit.skip else None
        if not (self.judges or self.replaces):
            self.skip_reason = self.blamed_site.disabled_reason
        # From the first step that it takes something at.
        self.span = range(min([*unit.steps, *(v.step for v in unit.variables)]), unit.steps[-1] + 1)
        self.user_kernels = user_kernels(unit.slice.ops)
        self.results = [name for name, _ in sites[-1].step.results]
        self._lacks_sizes = bool(dict(unit.recipes).keys() - {v.name for v in unit.variables})
        self.lacks_symbols = self._lacks_sizes or BLOCK in unit.slice.symbols  # see `complete`
        self._judged_on_cpu = not has_float64(unit.device)
        # What its launches have shown so far.
        self.is_placed = unit.device == "cpu"
        self.folder: Path | None = None  # its dump, once it has one
        self.has_had_both_fillers = False
        self.guarded_at: set[object] = set()  # the sizes at which it has run between guard bands
        self.repeats: CountSampler | None = None  # while it fails at every launch
        self.failing_seconds = 0.0  # what the latest failing verdict took

    def place(self, arguments: Iterable[Any]) -> None:
        """Takes the device from the first launch: one wrapper may serve every rank of a job."""
        kind = torch.device(self.unit.device).type
        devices = {a.device for a in arguments if torch.is_tensor(a) and a.device.type == kind}
        if len(devices) == 1:
            self.unit = dataclasses.replace(self.unit, device=str(devices.pop()))
        self.is_placed = True

    def reason_to_skip(self) -> SkipReason | None:
        """For the call that begins: a dump is made only once, and a reference may come late."""
        if self.schedule.settings.mode == "dump" and not self.replaces:
            record = self.blamed_site.record
            if (record.folder or record.launches) and not self.session.context().recording:
                return SkipReason(Reason.DUMP_ONLY)
        try:
            for name in self.user_kernels:
                registry.lookup(name)
        except Skip as skip:
            return skip.reason
        return None

    @cached_property
    def draws(self) -> tuple[str, ...]:
        return drawn_values(self.unit.slice.ops)

    def has_op(self, names: Collection[str]) -> bool:
        """Whether the slice has an op of one of these names, such as `mm` for aten.mm.default."""
        targets = (op.target.partition(".")[2] for op in self.unit.slice.ops)
        return any(target.partition(".")[0] in names for target in targets)

    @property
    def was_autotuned(self) -> bool:
        """Whether this process has timed several versions of one of its kernels."""
        kernels = (self.schedule.names.get(site.name) for site in self.sites)
        return any(
            getattr(kernel, "autotune_time_taken_ns", 0) or hasattr(kernel, "picked_kernel")
            for kernel in kernels
        )

    @cached_property
    def judge(self) -> Judge:
        source, settings = code.reference_source(self.unit.marked_slice), self.schedule.settings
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
            will_repeat=True,
        )

    @property
    def memory_cap(self) -> int:
        return self.schedule.settings.memory_cap(self.unit.device)

    def complete(self, arguments: Arguments) -> Arguments:
        """Adds the symbols for which the wrapper has no variable."""
        if self._lacks_sizes:
            arguments = {**self.sizes(arguments), **arguments}
        if BLOCK in self.unit.slice.symbols:  # its random numbers depend on the block size
            arguments = {**arguments, BLOCK: self.schedule.launch_config(self.sites[-1])[BLOCK]}
        return arguments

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
        """Runs the wrapper's own kernels once more, on these arguments and the current stream."""
        names = self.schedule.names | code.namespace(self.unit.device)
        for name in {site.name for site in self.sites if site.is_triton}:
            stream = launcher.raw_stream(torch.device(self.unit.device))
            names[name] = SimpleNamespace(run=partial(names[name].run, stream=stream))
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


# How a wrapper spells the library calls that only compute.
_PURE = ("aten.", "prims.", "extern_kernels.", "mkl", "onednn.", "quantized", "buf", "library call")


class LaunchSchedule:
    """One function of a wrapper under one session's settings: its launch sites and their checks.

    It is built at the function's first checked call, and adds the kernels to the report. It holds
    nothing of any one call, so threads share it.
    """

    def __init__(self, session: Session, plan: Plan, function: int, names: dict[str, Any]) -> None:
        self.session, self.settings, self.graph = session, session.settings, plan.graph
        self.names, self._plan = names, plan  # the names are the wrapper's globals
        self.is_backward = is_backward_wrapper(plan.graph)
        self.sites = [
            self._site(index, step) for index, step in enumerate(plan.functions[function].steps)
        ]
        self.checks = [KernelCheck(unit, self) for unit in plan.functions[function].units]
        # At these steps, mostly library calls, the settings leave nothing to do but to count.
        self.idle_steps = {site.index for site in self.sites if site.disabled_reason}
        for check in self.checks:
            self._route(check)
        for site in self.sites:
            if site.kernel:
                site.record = session.kernel(self._record(site, site.kernel))
        self.idle_skips = skip_counts(self.sites[index] for index in sorted(self.idle_steps))
        self.has_fallback = self.settings.fallback.failed or any(s.replaced for s in self.sites)
        generated = [kernel.id for kernel in plan.kernels if kernel.backend != "extern"]
        in_branches = generated if len(plan.functions) > 1 else ()
        self.record = session.expect(self.graph, _why_not_compared(self.settings), in_branches)

    @property
    def options(self) -> dict[str, Any]:
        """Inductor's changed settings, which the wrapper has kept since it was compiled."""
        return dict(self.names.get("_acccheck_options", {}))

    def launch_config(self, site: LaunchSite) -> dict[str, Any]:
        """A Triton kernel's block sizes and the like. Other kernels have none."""
        return launcher.launch_config(self.names[site.name]) if site.is_triton else {}

    @cached_property
    def effects(self) -> set[str]:
        """What the wrapper may call besides torch's own computing ops, in any of its functions."""
        steps = [step for function in self._plan.functions for step in function.steps]
        others = (
            self._plan.kernels[s.kernel] for s in steps if s.kernel is not None and not s.effect
        )
        unknown = {k.name for k in others if k.backend == "extern" and not k.name.startswith(_PURE)}
        return {step.effect for step in steps if step.effect not in ("", WAIT)} | unknown

    def _site(self, index: int, step: LaunchStep) -> LaunchSite:
        if step.kernel is None:
            return LaunchSite(index, step, None, SkipReason(Reason.FILTERED), replaced=False)
        kernel, fallback = self._plan.kernels[step.kernel], self.settings.fallback
        # A pattern such as `all` leaves the libraries alone, unless they are being checked.
        is_meant = kernel.backend != "extern" or self.settings.library or fallback.spells(kernel.id)
        replaced = is_meant and fallback.names(kernel.name, kernel.id)
        return LaunchSite(index, step, kernel, _disabled_reason(self.settings, kernel), replaced)

    def _route(self, check: KernelCheck) -> None:
        for site in check.sites:
            site.checks.append(check)
        check.sites[-1].ending = check
        if check.judges or check.replaces:
            self.idle_steps.difference_update(check.span)
            for site in check.sites:
                site.last_step = max(site.last_step, check.unit.steps[-1])
        for variable in check.unit.variables:
            site = self.sites[variable.step]
            (site.after if variable.after else site.before).append((check, variable))

    def _record(self, site: LaunchSite, kernel: Kernel) -> KernelRecord:
        sources = [op.source for op in site.ops if op.source]
        return KernelRecord(
            name=kernel.name,
            backend=kernel.backend,
            id=kernel.id,
            graph=self.graph,
            ops=_targets(site.ops),
            source=shorten(sources[-1]) if sources else None,
        )


def skip_counts(sites: Iterable[LaunchSite]) -> list[tuple[KernelRecord, SkipReason, int]]:
    """What one launch at each of these sites adds to the counts, if no check of it is chosen."""
    launches = [site for site in sites if site.kernel]
    records = {site.record.id: site.record for site in launches}
    counts = Counter((site.record.id, site.standing_skip or UNSAMPLED) for site in launches)
    return [(records[key], reason, times) for (key, reason), times in counts.items()]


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
