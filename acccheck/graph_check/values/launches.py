"""The values of generated code: what its launches really left in memory.

A launch's outputs are named after nodes of the post-grad graph. A trace of that graph tells what
each is to Dynamo's graph, and which other values are views of it. Nothing else is run.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch

from ...base.sources import shorten
from ...kernel_check.launch_loop import CheckedLaunch
from ...kernel_check.schedule import LaunchSchedule
from ...plan import Op
from ...plan.slicing import ancestors, copied_value, tuple_item
from ...trace.graph_trace import Trace, TraceStep
from ...trace.ops import BY_ADDRESS, UNINITIALIZED, base_name, leaves
from . import RESULT, Store, ValueEntry
from .pairing import describe, is_view, named_results

aten = torch.ops.aten

_MUTATED = re.compile(r"(.*)_v(\d+)")  # how a plan names a value after so many writes
_OF_THE_TENSOR = ("shape", "dtype", "file", "missing", "kernel", "passed")
_NO_LAUNCH = "no checked launch wrote it"
_Place = tuple[str, str]  # a node's name, and the user's line


class LaunchedValues:
    """Stores the outputs of one pass's launches, and then finds their places in the graph."""

    def __init__(self, store: Store, *, backward: bool) -> None:
        self.outputs: list[ValueEntry] = []  # each as a node of its own, for want of a trace
        self._store, self._backward = store, backward
        self._makers: list[Op] = []  # of the outputs, in the plan
        self._schedules: dict[LaunchSchedule, None] = {}

    def add(self, launch: CheckedLaunch, wrong: Iterable[int] | None) -> None:
        """`wrong` has the outputs that failed; it is None if the launch was not judged."""
        self._schedules[launch.check.schedule] = None
        part, kernel = launch.check.unit.slice, launch.check.blamed_site.name
        ops = {op.name: op for op in part.ops}
        for index, (name, tensor) in enumerate(zip(part.outputs, launch.actual, strict=True)):
            # What `empty` leaves in an output may be our own poison.
            targets = (word for op in ancestors(part.ops, name) for word in op.target.split("."))
            if (op := ops.get(name)) and UNINITIALIZED.isdisjoint(targets):
                source, passed = shorten(op.source), None if wrong is None else index not in wrong
                value = ValueEntry(name, RESULT, name, op.target, source, self._backward)
                value = replace(value, kernel=kernel, passed=passed)
                self.outputs.append(self._store.put(value, tensor))
                self._makers.append(ops.get(copied_value(op) or name, op))

    def placed(self, trace: Trace) -> Iterator[ValueEntry]:
        """The values of the post-grad trace, each with its tensor if that was in memory."""
        kernels: dict[_Place, str] = {}  # for every node of the plan, a kernel that has it
        for check in (check for schedule in self._schedules for check in schedule.checks):
            for op in check.unit.slice.ops:
                kernels.setdefault((op.name, shorten(op.source)), check.blamed_site.name)
        runs = _runs(step for step in trace.steps if step.origin.backward == self._backward)
        steps = {real: runs[rebuilt] for real, rebuilt in _renamed(kernels, runs).items()}
        fused = {_place(own[0]): f"fused into {kernels[real]}" for real, own in steps.items()}
        values = describe(trace, backward=self._backward)
        launched = dict(self._named(trace, steps, sources=dict(kernels.keys())))
        found = dict(self._read(trace, launched, values))
        makers = {name: step for step in trace.steps for name in step.results}
        for name, value in values.items():
            if held := found.get(name):
                yield replace(value, **{key: getattr(held, key) for key in _OF_THE_TENSOR})
            elif value.view:
                yield replace(value, missing="a view of a value that no launch wrote")
            else:
                yield replace(value, missing=fused.get(_place(makers[name]), _NO_LAUNCH))

    def _named(
        self, trace: Trace, steps: Mapping[_Place, list[TraceStep]], sources: Mapping[str, str]
    ) -> Iterator[tuple[str, ValueEntry]]:
        """Gives each output with its name in the trace. The body of a loop runs many times."""
        turns: dict[tuple[_Place, int, int], Iterator[TraceStep]] = {}
        for op, value in zip(self._makers, self.outputs, strict=True):
            place, item, writes = (op.name, shorten(op.source)), 0, 0
            if mutated := _MUTATED.fullmatch(op.name):
                place, writes = (mutated[1], sources.get(mutated[1], "")), int(mutated[2])
            elif picked := tuple_item(op):
                place, item = (picked[0], sources.get(picked[0], "")), picked[1]
            step = next(turns.setdefault((place, item, writes), iter(steps.get(place, ()))), None)
            name = step.results[item] if step and item < len(step.results) else None
            if name := _after_writes(trace, name, writes) if name and writes else name:
                yield name, value

    def _read(
        self, trace: Trace, launched: Mapping[str, ValueEntry], wanted: Iterable[str]
    ) -> Iterator[tuple[str, ValueEntry]]:
        """The values that were in memory: the launches' outputs, and rearrangements of those."""
        needed = set(wanted)
        for step in filter(_rearranges, reversed(trace.steps)):
            needed.update(step.uses if needed.intersection(step.results) else ())
        held: dict[str, ValueEntry] = {}
        for step in trace.steps:
            if changed := {trace.memory[name] for name in step.writes}:
                held = {k: v for k, v in held.items() if trace.memory[k] not in changed}
            for index, name in named_results(step):
                if name in launched:
                    held[name] = launched[name]
                elif step.op is aten.copy_.default and step.uses[-1] in held:
                    held[name] = held[step.uses[-1]]
                elif name in needed and _rearranges(step) and held.keys() >= set(step.uses):
                    held[name] = self._rearranged(step, index, [held[use] for use in step.uses])
                if name in held:
                    yield name, held[name]

    def _rearranged(self, step: TraceStep, index: int, parts: list[ValueEntry]) -> ValueEntry:
        worst = min(reversed(parts), key=lambda part: (bool(part.file), bool(part.passed)))
        if not worst.file:
            return worst
        args, kwargs = step.bind(dict(zip(step.uses, map(self._store.get, parts), strict=True)))
        try:
            return self._store.put(worst, leaves(step.op(*args, **kwargs))[index])
        except (RuntimeError, IndexError):
            return replace(worst, file="", missing=f"an output of {worst.kernel} does not fit")


def _place(step: TraceStep) -> _Place:
    return step.node, step.origin.source or ""


def _runs(steps: Iterable[TraceStep]) -> dict[_Place, list[TraceStep]]:
    """For each node, the last step of each of its runs. A node in a loop has several."""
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
    """Groups nodes by their op and line, each group in the order of its numbers."""
    families = defaultdict(list)
    for name, source in sorted(places, key=lambda place: (len(place[0]), place[0])):
        families[re.sub(r"_\d+$", "", name), source].append((name, source))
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


def _rearranges(step: TraceStep) -> bool:
    """A concatenation, whose pieces launches write side by side, or a view that ignores layout."""
    by_elements = is_view(step) and len(step.uses) == 1 and base_name(step.op) not in BY_ADDRESS
    return by_elements or step.op is aten.cat.default
