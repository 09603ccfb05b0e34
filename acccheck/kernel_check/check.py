"""The kernel check: each launch is judged against its reference, and counted once.

A launch that passes needs only this file and the loop that calls it. What is rare lies elsewhere:
`failures.py` describes a wrong launch, and `statistics.py` measures a few of the right ones.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..base.boxes import narrowed
from ..base.copies import copy_values, like_a_kernel
from ..base.devices import has_float64
from ..base.guard import guard, swallowed
from ..base.launch_watch import Race
from ..base.log import logger
from ..base.sampling import CountSampler
from ..base.skips import Reason, Skip, SkipReason
from ..plan import BLOCK, Unit, code
from ..plan.slicing import drawn_values, sizes_to_pin, user_kernels
from ..reference import registry
from ..replay import launcher
from ..settings import Settings
from ..trace.graph_recorder import error_text
from ..verdict import Judge, Verdict
from ..verdict.roundings import reloaded
from . import dumping, failures, statistics
from .checked_launch import Arguments, CheckedLaunch
from .launch_loop import Listener, SavedInputs

if TYPE_CHECKING:
    from .schedule import LaunchSchedule, LaunchSite, SelectedChecks

# A failing verdict costs many times a passing one, and the same failure tells nothing new. So after
# this many in a row, about one launch in as many is judged, until one of them passes.
_REPEATS = 16
# Launches with these skips are taken to be wrong, so that no later check gets their blame.
_PRESUMED_WRONG = (SkipReason(Reason.UPSTREAM), SkipReason(Reason.REPEATED))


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
        self._results = [name for name, _ in sites[-1].step.results]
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
        return arguments | self.block() if BLOCK in self.unit.slice.symbols else arguments

    def block(self) -> Arguments:
        """The kernel's block size, if its random numbers depend on that."""
        if BLOCK not in self.unit.slice.symbols:
            return {}
        return {BLOCK: launcher.launch_config(self.names[self.sites[-1].name])[BLOCK]}

    def sizes(self, arguments: Arguments) -> Mapping[str, int]:
        return self._functions["sizes"](**arguments)  # type: ignore[no-any-return]

    def inputs(self, arguments: Arguments) -> Sequence[Any]:
        return self._for_judge(self._functions["inputs"](**arguments))

    def outputs(self, arguments: Arguments, results: Sequence[Any]) -> Sequence[torch.Tensor]:
        return self._for_judge(self._functions["outputs"](**self._with(arguments, results)))

    def replace(self, inputs: Sequence[Any], arguments: Arguments, results: Sequence[Any]) -> None:
        """Puts the reference's values where the launch left its outputs.

        Those of a large launch are written in place, a box at a time.
        """
        variables = self._with(arguments, results)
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
        return self._for_judge(launch(**arguments, filler=filler))

    def _for_judge(self, values: Sequence[Any]) -> Sequence[Any]:
        """A verdict may need float64, so the values of a device that lacks it go to the CPU."""
        return copy_values(values, device="cpu") if self._judged_on_cpu else values

    def _with(self, arguments: Arguments, results: Sequence[Any]) -> Arguments:
        return {**arguments, **dict(zip(self._results, results, strict=True))}

    @cached_property
    def _functions(self) -> dict[str, Any]:
        source = (
            code.sizes_source(self.unit)
            + code.inputs_source(self.unit)
            + code.outputs_source(self.unit, self._results)
        )
        return code.define(source, code.namespace(self.unit.device))


class _OnCurrentStream:
    def __init__(self, kernel: Any, device: str) -> None:
        self._kernel, self._device = kernel, torch.device(device)

    def run(self, *args: Any) -> None:
        self._kernel.run(*args, stream=launcher.raw_stream(self._device))


@dataclass(slots=True)
class LaunchResult:
    """What is known of one launch so far. A failure outweighs a skip, and a skip a pass."""

    invocation: int
    waiting: int  # for this many answers: one from each check, and one from the launch itself
    skip: SkipReason | None = None
    failed: bool = False
    ill_conditioned: str | None = None

    def add_skip(self, reason: SkipReason) -> None:
        """The first reason stays, but another check's ordinary skip must not hide an undecided."""
        if not self.skip or (reason.is_undecided and not self.skip.is_undecided):
            self.skip = reason


class KernelChecking(Listener):
    """Compares the launches of one call with their references, as each check's last launch ends.

    Several checks may share a launch. It is counted when the last of them has answered, as a pass,
    a failure or a skip.
    """

    judges, turn = True, 0

    def __init__(self, selection: SelectedChecks) -> None:
        self._schedule: LaunchSchedule = selection.schedule
        self._session, self._settings = self._schedule.session, self._schedule.settings
        self.needs = self._running = selection.running
        self._skips, self._busy = dict(selection.skips), selection.busy
        self._results: dict[LaunchSite, LaunchResult] = {}
        self._uncounted: dict[int | None, int] = {}  # by kernel, its launches that still wait

    def before(self, site: LaunchSite, arguments: Sequence[Any], saved: SavedInputs) -> None:
        record, skip, waiting = site.record, None, 1
        for check in site.checks:
            skip = skip or self._skips.get(check)
            waiting += check in self._running
        if site.index in self._busy:
            number = self._uncounted[site.step.kernel] = (
                self._uncounted.get(site.step.kernel, 0) + 1
            )
            number += record.passed + record.failed + record.skipped if record else 0
            self._results[site] = LaunchResult(number, waiting, skip)
        elif record and (reason := site.disabled_reason or skip or site.uncovered):
            self._session.skip(record, reason)

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        if site.index in self._busy:
            self._conclude(site.ending, results, saved)
            self._answer(site)

    def give_up(self, site: LaunchSite, reason: SkipReason) -> None:
        for check in self._running:
            if site.index in check.span:
                self._skips.setdefault(check, reason)

    def _conclude(
        self,
        check: KernelCheck | None,
        results: Sequence[Any],
        saved: SavedInputs,
        race: Race | None = None,
    ) -> None:
        """Runs the check, if any, whose last launch has just given these results."""
        if check is None or check not in self._running:
            return
        try:
            if check not in self._skips:
                kept, number = saved[check], self._results[check.blamed_site].invocation
                arguments = check.complete({item.variable.name: item.value for item in kept})
                operands = check.inputs(arguments), check.outputs(arguments, results)
                self._run(
                    CheckedLaunch(
                        check, number, kept, arguments, *operands, results, saved.filler, race
                    )
                )
        except Exception as error:
            self._skips[check] = swallowed(f"checking {check.blamed_site.name}", error)
        for site in check.sites:
            self._answer(site, self._skips.get(check))

    def _run(self, launch: CheckedLaunch) -> None:
        check, is_wrong = launch.check, False
        if self._settings.mode == "dump":
            self._skips[check] = SkipReason(Reason.DUMP_ONLY)
            dumping.dump_first_launch(self._schedule, launch)
            if observer := self._session.observer:
                observer.launched(self._schedule, launch, None)
        elif check.repeats and self._passes_over(check, check.repeats):
            self._skips[check] = SkipReason(Reason.REPEATED)
        elif check.judges:
            is_wrong = self._is_wrong(launch)
        if check.replaces or (is_wrong and self._settings.fallback.failed):
            check.replace(launch.inputs, launch.arguments, launch.results)
            for site in check.sites:
                if site.record:
                    self._session.count_replaced(site.record)

    def _passes_over(self, check: KernelCheck, repeats: CountSampler) -> bool:
        """For a kernel that keeps failing. It is judged wherever a verdict has consequences."""
        record = check.blamed_site.record
        if repeats.takes() or not record or self._session.observer:
            return False
        return not self._settings.fallback.failed and self._session.presume_failed(record)

    def _is_wrong(self, launch: CheckedLaunch) -> bool:
        check, session = launch.check, self._session
        launch, verdict = self._verdict(launch)
        if record := check.blamed_site.record:
            is_due = session.count_judged(record) in statistics.MEASURED
            if is_due or verdict.maybe_nan or not verdict.passed:
                statistics.observe(session, record, launch, verdict, is_due)
        if session.observer:
            session.observer.launched(
                self._schedule, launch, [m.output for m in verdict.mismatches]
            )
        if verdict.passed:
            check.repeats = None
            self._results[check.sites[-1]].ill_conditioned = verdict.ill_conditioned
        elif self._follows_a_failure(check):
            self._skips[check] = SkipReason(Reason.UPSTREAM)
        else:
            check.repeats = check.repeats or CountSampler(_REPEATS, _REPEATS)
            for site in check.sites:
                if not site.disabled_reason:
                    self._fail(site)
            failures.mismatch(self._schedule, launch, verdict)
        return not verdict.passed

    def _verdict(self, launch: CheckedLaunch) -> tuple[CheckedLaunch, Verdict]:
        """A pass or a failure, with the launch that it is of. Raises Skip if there is neither."""
        check = launch.check
        try:
            verdict = check.judge(launch.inputs, launch.actual)
            # Once for each check: in a program's only launch, a missing store must not go unseen.
            if verdict.passed and check.is_generated and not check.has_had_both_fillers:
                check.has_had_both_fillers, again = True, None
                with guard(f"launching {check.blamed_site.name} again"):
                    again = launch.with_other_filler()
                if again:
                    launch, verdict = again, check.judge(again.inputs, again.actual)
        except IndexError as error:
            raise Skip(Reason.BAD_INDEX, error) from None
        except MemoryError as error:
            raise Skip(Reason.MEMORY, error) from None
        except RuntimeError as error:
            # The whole-graph check reports a call that eager rejects.
            if error_text(error) != self._session.context().rejection:
                raise
            raise Skip(Reason.NO_REFERENCE, error_text(error)) from None
        if verdict.undecided:
            raise Skip(Reason.UNDECIDED, verdict.undecided)
        return launch, verdict

    def _follows_a_failure(self, check: KernelCheck) -> bool:
        """Whether one of its launches, or one whose result its reference recomputes, was wrong."""
        steps = (*check.unit.steps, *check.unit.trusts)
        return any(
            site.index in steps and (result.failed or result.skip in _PRESUMED_WRONG)
            for site, result in self._results.items()
        )

    def _answer(self, site: LaunchSite, skip: SkipReason | None = None) -> None:
        result = self._results[site]
        if skip:
            result.add_skip(skip)
        result.waiting -= 1
        if result.waiting == 0:
            self._count(site)

    def _count(self, site: LaunchSite) -> None:
        self._uncounted[site.step.kernel] -= 1
        if (record := site.record) is None:
            return
        result = self._results[site]
        if result.failed:
            self._session.count_failed(record)
        elif reason := site.disabled_reason or result.skip or site.uncovered:
            self._session.skip(record, reason)
        else:
            passed = self._session.count_pass(record, result.ill_conditioned)
            if logger.level <= (level := logging.INFO if passed == 1 else logging.DEBUG):
                logger.log(level, "kernel=%s invocation=#%d PASS", record.name, result.invocation)

    def _fail(self, site: LaunchSite) -> bool:
        """Returns whether that is news. The launch may have been counted as something else."""
        result = self._results[site]
        is_news, result.failed = not result.failed, True
        if is_news and result.waiting == 0 and site.record:
            skip = site.disabled_reason or result.skip or site.uncovered
            self._session.recount_as_failed(site.record, skip, result.ill_conditioned)
        return is_news
