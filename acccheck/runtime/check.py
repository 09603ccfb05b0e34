"""A unit made runnable: its functions, and its judge."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import kernels, program
from ..plan import BLOCK, Unit
from ..reference import registry
from ..settings import Settings
from ..verdict import Judge, Verdict
from ..verdict.boxes import narrowed
from ..verdict.literals import reloaded
from .isolation import like_a_kernel

if TYPE_CHECKING:
    from .schedule import Station

Arguments = dict[str, Any]


class Check:
    def __init__(
        self, unit: Unit, stations: list[Station], settings: Settings, names: dict[str, Any]
    ) -> None:
        self.unit, self.stations, self.names = unit, stations, names
        self.replaces = any(station.replaced for station in stations)
        self.judges = any(not station.excused for station in stations)
        # Why it never runs, if so.
        self.excuse = unit.skip if self.judges or self.replaces else self.accused.excused
        # From the first step that it takes something at.
        self.span = range(min([*unit.steps, *(v.step for v in unit.variables)]), unit.steps[-1] + 1)
        self.folder: Path | None = None  # its dump, once it has one
        self.has_had_both_fillers = False
        self.failures = 0  # that were reported
        self._settings = settings
        self._user_kernels = registry.named_in(" ".join(op.call for op in unit.slice.ops))
        given = {variable.name for variable in unit.variables}
        self._by_recipe = [symbol for symbol, _ in unit.recipes if symbol not in given]
        self._results = [name for name, _ in stations[-1].step.results]

    @cached_property
    def accused(self) -> Station:
        """The launch that a failure is named after: the last that Inductor generated."""
        wanted = [station for station in self.stations if not station.excused] or self.stations
        generated = [s for s in wanted if s.kernel and s.kernel.backend != "extern"]
        return (generated or wanted)[-1]

    def require_references(self) -> None:
        """Raises Skip for a user's kernel that has none, before anything is copied for it."""
        for name in self._user_kernels:
            registry.lookup(name)

    @cached_property
    def judge(self) -> Judge:
        source, settings = program.reference_source(self.unit.marked_slice), self._settings
        names = {**program.namespace(self.unit.device), "reloaded": reloaded}
        reference = program.define(source, names)["reference"]
        literals = self.unit.literals if self.unit.in_float32 else None
        return Judge(
            reference, settings.tolerance, settings.comparator, settings.max_memory, literals
        )

    @property
    def memory_cap(self) -> int:
        return self._settings.memory_cap(self.unit.device)

    def verdict(self, inputs: Sequence[Any], actual: Sequence[torch.Tensor]) -> Verdict:
        """Once all of a kernel's snapshots are saved, its failures are only counted."""
        if self.failures >= max(1, self._settings.max_snapshots):
            return self.judge.again(inputs, actual)
        return self.judge(inputs, actual)

    def complete(self, arguments: Arguments) -> Arguments:
        """Adds the symbols for which the wrapper has no variable."""
        if self._by_recipe:
            arguments = {**self.sizes(arguments), **arguments}
        if BLOCK in self.unit.slice.symbols:
            arguments[BLOCK] = kernels.launch_config(self.names[self.stations[-1].name])[BLOCK]
        return arguments

    def sizes(self, arguments: Arguments) -> Mapping[str, int]:
        return self._functions["sizes"](**arguments)  # type: ignore[no-any-return]

    def inputs(self, arguments: Arguments) -> Sequence[Any]:
        return self._functions["inputs"](**arguments)  # type: ignore[no-any-return]

    def outputs(self, arguments: Arguments, results: Sequence[Any]) -> Sequence[torch.Tensor]:
        return self._functions["outputs"](**self._with(arguments, results))  # type: ignore[no-any-return]

    @property
    def operands(self) -> Callable[..., tuple[Sequence[Any], Sequence[torch.Tensor]]]:
        """For a unit of one step: gives `inputs` and `outputs` from its arguments and results."""
        return self._functions["operands"]  # type: ignore[no-any-return]

    def replace(self, inputs: Sequence[Any], arguments: Arguments, results: Sequence[Any]) -> None:
        """Puts the reference's values where the launch left its outputs.

        Those of a large launch are written in place, a box at a time.
        """
        values = list(self.outputs(arguments, results))
        for at, box, value in self.judge.expected_boxes(inputs):
            if box:
                with like_a_kernel():
                    narrowed(values[at], box).copy_(value)
            else:  # It may be a view of the very memory that is about to change.
                values[at] = value.clone()
        with like_a_kernel():
            self._functions["store"](values, **self._with(arguments, results))

    def launch(self, arguments: Arguments, filler: int) -> Sequence[torch.Tensor]:
        """Runs the wrapper's own kernels once more, on these arguments."""
        launchers = {
            station.name: _OnCurrentStream(self.names[station.name], self.unit.device)
            for station in self.stations
            if station.kernel and station.kernel.backend == "triton"
        }
        names = {**self.names, **program.namespace(self.unit.device), **launchers}
        launch = program.define(program.launch_source(self.unit), names)["launch"]
        return launch(**arguments, filler=filler)  # type: ignore[no-any-return]

    def _with(self, arguments: Arguments, results: Sequence[Any]) -> Arguments:
        return {**arguments, **dict(zip(self._results, results, strict=True))}

    @cached_property
    def _functions(self) -> dict[str, Any]:
        source = (
            program.sizes_source(self.unit)
            + program.inputs_source(self.unit)
            + program.outputs_source(self.unit, self._results)
            + program.operands_source(self.unit, self._results)
        )
        return program.define(source, program.namespace(self.unit.device))


class _OnCurrentStream:
    def __init__(self, kernel: Any, device: str) -> None:
        self._kernel, self._device = kernel, torch.device(device)

    def run(self, *args: Any) -> None:
        on_gpu = self._device.type == "cuda"
        stream = torch.cuda.current_stream(self._device).cuda_stream if on_gpu else 0
        self._kernel.run(*args, stream=stream)
