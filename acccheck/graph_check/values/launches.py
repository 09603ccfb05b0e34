"""The values of generated code: what its launches really left in memory.

A launch's outputs are named after nodes of the post-grad graph. A trace of that graph tells what
each is to Dynamo's graph, and which other values are views of it. Nothing else is computed.
"""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...base.sources import shorten
from ...plan import Op
from ...plan.slicing import ancestors, copied_value, tuple_item
from ...trace.graph_trace import Trace, TraceStep
from ...trace.ops import BY_ADDRESS, UNINITIALIZED, base_name, leaves
from .pairing import describe, is_view, named_results
from .store import RESULT, Store, ValueEntry

if TYPE_CHECKING:
    from ...kernel_check.checked_launch import CheckedLaunch
    from ...kernel_check.schedule import LaunchSchedule

aten = torch.ops.aten

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?")
_MUTATED = re.compile(r"(.*)_v(\d+)")
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_Place = tuple[str, str]  # a node's name, and the user's line


@dataclass(frozen=True)
class _StoredValue:
    """An output of a launch, and which value of the post-grad graph it is."""

    value: ValueEntry
    place: _Place  # of the node that made it
    item: int = 0  # of that node's results
    writes: int = 0  # to its memory since then


class Launches:
    """Stores the outputs of one pass's launches, and then finds their places in the graph."""

    def __init__(self, store: Store, *, backward: bool) -> None:
        self._store, self._backward = store, backward
        self._outputs: list[_StoredValue] = []
        self._kernels: dict[_Place, str] = {}  # for every node of the plan, a kernel that has it
        self._sources: dict[str, str] = {}
        self._schedules: set[int] = set()

    def add(
        self, schedule: LaunchSchedule, launch: CheckedLaunch, wrong: Iterable[int] | None
    ) -> None:
        """`wrong` has the outputs that failed; it is None if the launch was not judged."""
        self._learn(schedule)
        part = launch.check.unit.slice
        ops = {op.name: op for op in part.ops}
        for index, (name, tensor) in enumerate(zip(part.outputs, launch.actual, strict=True)):
            # What `empty` leaves in an output may be our own poison.
            targets = (word for op in ancestors(part.ops, name) for word in op.target.split("."))
            if name in ops and UNINITIALIZED.isdisjoint(targets):
                op = ops[name]
                value = ValueEntry(
                    *(name, RESULT, name, op.target, shorten(op.source), self._backward),
                    kernel=launch.check.blamed_site.name,
                    passed=None if wrong is None else index not in wrong,
                )
                self._outputs.append(self._output(op, ops, self._store.put(value, tensor)))

    def unplaced(self) -> list[ValueEntry]:
        """For want of a trace, each output counts as a node of its own."""
        return [output.value for output in self._outputs]

    def placed(self, trace: Trace) -> list[ValueEntry]:
        """The values of the post-grad trace, each with its tensor if that was in memory."""
        values = describe(trace, backward=self._backward)
        runs = _runs(step for step in trace.steps if step.origin.backward == self._backward)
        renamed = _renamed(self._kernels, runs)
        kernels = {renamed[p]: kernel for p, kernel in self._kernels.items() if p in renamed}
        found = dict(self._read(trace, dict(self._named(trace, runs, renamed)), values))
        for step in trace.steps:
            for _, name in named_results(step):
                if name in values and name not in found:
                    why = _why_absent(step, kernels.get(_place(step)))
                    found[name] = dataclasses.replace(values[name], missing=why)
        return [found[name] for name in values]

    def _learn(self, schedule: LaunchSchedule) -> None:
        if id(schedule) not in self._schedules:
            self._schedules.add(id(schedule))
            for check in schedule.checks:
                for op in check.unit.slice.ops:
                    self._sources[op.name] = shorten(op.source)
                    self._kernels.setdefault((op.name, shorten(op.source)), check.blamed_site.name)

    def _output(self, op: Op, ops: Mapping[str, Op], value: ValueEntry) -> _StoredValue:
        if source := copied_value(op):
            op = ops.get(source, op)
        if mutated := _MUTATED.fullmatch(op.name):
            place = mutated[1], self._sources.get(mutated[1], "")
            return _StoredValue(value, place, writes=int(mutated[2]))
        if item := tuple_item(op):
            return _StoredValue(value, (item[0], self._sources.get(item[0], "")), item[1])
        return _StoredValue(value, (op.name, shorten(op.source)))

    def _named(
        self, trace: Trace, runs: Mapping[_Place, list[TraceStep]], renamed: Mapping[_Place, _Place]
    ) -> Iterator[tuple[str, ValueEntry]]:
        """Each output under its name in the trace. The body of a loop runs many times."""
        turns: Counter[tuple[_Place, int, int]] = Counter()
        for output in self._outputs:
            steps = runs.get(renamed.get(output.place, ("", "")), [])
            turn = turns[key := (output.place, output.item, output.writes)]
            turns[key] += 1
            if turn < len(steps) and output.item < len(steps[turn].results):
                name = steps[turn].results[output.item]
                if name and output.writes:
                    name = _after_writes(trace, name, output.writes)
                if name:
                    yield name, output.value

    def _read(
        self, trace: Trace, launched: Mapping[str, ValueEntry], wanted: Mapping[str, ValueEntry]
    ) -> Iterator[tuple[str, ValueEntry]]:
        # For each value that is in memory: the output that holds it, and the views that lead there.
        held: dict[str, tuple[ValueEntry, tuple[tuple[TraceStep, int], ...]]] = {}
        for step in trace.steps:
            if changed := {trace.memory[name] for name in step.writes}:
                held = {k: v for k, v in held.items() if trace.memory[k] not in changed}
            base = held.get(step.uses[0]) if _follows_elements(step) else None
            for index, name in named_results(step):
                if name in launched:
                    held[name] = launched[name], ()
                elif step.op is aten.copy_.default and step.uses[-1] in held:
                    held[name] = held[step.uses[-1]]
                elif base:
                    held[name] = base[0], (*base[1], (step, index))
                elif name in wanted and step.op is aten.cat.default and held.keys() >= {*step.uses}:
                    pieces = [self._viewed(wanted[name], *held[use]) for use in step.uses]
                    held[name] = self._joined(step, pieces), ()
                if name in held and name in wanted:
                    yield name, self._viewed(wanted[name], *held[name])

    def _joined(self, step: TraceStep, pieces: list[ValueEntry]) -> ValueEntry:
        """Launches write the pieces of a concatenation side by side, and none makes the whole."""
        if lacking := next((piece for piece in pieces if not piece.file), None):
            return lacking
        whole = step.op(list(map(self._store.get, pieces)), *step.args[1:], **step.kwargs)
        last = min(reversed(pieces), key=lambda piece: bool(piece.passed))
        return self._store.put(last, whole)

    def _viewed(
        self, value: ValueEntry, output: ValueEntry, views: tuple[tuple[TraceStep, int], ...]
    ) -> ValueEntry:
        value = dataclasses.replace(value, kernel=output.kernel, passed=output.passed)
        if not (views and output.file):
            stored = {key: getattr(output, key) for key in ("shape", "dtype", "file", "missing")}
            return dataclasses.replace(value, **stored)
        tensor = self._store.get(output)
        try:
            for step, index in views:
                tensor = _view(step, tensor)[index]
        except (RuntimeError, IndexError):
            return dataclasses.replace(value, missing=f"an output of {output.kernel} does not fit")
        return self._store.put(value, tensor)


def _place(step: TraceStep) -> _Place:
    return step.node, step.origin.source or ""


def _runs(steps: Iterable[TraceStep]) -> dict[_Place, list[TraceStep]]:
    """For each node, the last step of each time that it ran."""
    runs: defaultdict[_Place, list[TraceStep]] = defaultdict(list)
    previous = "", ""
    for step in steps:
        if _place(step) == previous and runs[previous]:
            runs[previous].pop()
        runs[previous := _place(step)].append(step)
    return runs


def _renamed(real: Iterable[_Place], rebuilt: Iterable[_Place]) -> dict[_Place, _Place]:
    """Arithmetic on symbolic sizes uses up numbers, so that `add_7` may be rebuilt as `add_9`.

    The nodes of one op and line still come in the same order.
    """
    by_name = {place[0]: place for place in rebuilt}
    others, renamed = _families(rebuilt), {}
    for family, places in _families(real).items():
        theirs = others.get(family, [])
        if not family[1]:  # a node that a pass left without a line
            renamed.update({p: by_name[p[0]] for p in places if p[0] in by_name})
        elif len(places) == len(theirs):
            renamed.update(zip(places, theirs, strict=True))
        elif set(places) <= set(theirs) or set(theirs) <= set(places):
            renamed.update({place: place for place in places if place in theirs})
    return renamed


def _families(places: Iterable[_Place]) -> dict[_Place, list[_Place]]:
    numbered = []
    for name, source in places:
        match = _NUMBERED.fullmatch(name)
        assert match is not None
        numbered.append((int(match[2] or 0), match[1], name, source))
    families = defaultdict(list)
    for _, stem, name, source in sorted(numbered):
        families[stem, source].append((name, source))
    return families


def _after_writes(trace: Trace, name: str, count: int) -> str | None:
    """The result of that write to a tensor, if the write is to the tensor itself and not a view."""
    memory = trace.memory[name]
    writers = [s for s in trace.steps if any(trace.memory[n] == memory for n in s.writes)]
    for step in writers[:count]:
        if step.writes != (name,) or not step.results or not step.results[0]:
            return None
        name = step.results[0]
    return name if count <= len(writers) else None


def _follows_elements(step: TraceStep) -> bool:
    """A view whose value does not depend on how its base lies in memory."""
    return is_view(step) and len(step.uses) == 1 and base_name(step.op) not in BY_ADDRESS


def _view(step: TraceStep, base: Tensor) -> list[Tensor]:
    op = aten.reshape.default if step.op in _RESHAPES else step.op
    return leaves(op(base, *step.args[1:], **step.kwargs))


def _why_absent(step: TraceStep, kernel: str | None) -> str:
    if is_view(step):
        return "a view of a value that no launch wrote"
    return f"fused into {kernel}" if kernel else "no checked launch wrote it"
