"""A trace as a graph of values that never change, so that any part of it can run by itself.

In a trace, a name stands for a view of some memory, and later steps may write to that memory. Here
a *value* is one version of a whole storage. Views are no values: each node makes the views that it
needs, and a write is a change to a copy.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..base.skips import Reason, Skip
from . import ops
from .graph_trace import Effect, Form, NameRef, Origin, Trace, TraceStep, renamed_step

aten = torch.ops.aten


class View(NamedTuple):
    """How a tensor of the trace is read from a value."""

    value: str
    steps: tuple[TraceStep, ...]
    name: str  # of the last step's result, or of the value itself

    @classmethod
    def whole(cls, value: str) -> View:
        return cls(value, (), value)

    def of(self, tensor: Any) -> Any:
        return perform(self.steps, {self.value: tensor})[self.name]


@dataclass(frozen=True, eq=False)
class FlowNode:
    """One step that computes, with the views before it; or one effect."""

    index: int
    steps: tuple[TraceStep, ...]
    reads: tuple[str, ...]
    makes: tuple[str, ...]
    origin: Origin
    sizes: tuple[int, ...]  # the bytes of each tensor that it makes
    is_guess: bool = False  # see `Trace.guessed_from`
    effect: Effect | None = None
    operands: tuple[View, ...] = ()  # of the effect

    @property
    def op(self) -> Any:
        return self.steps[-1].op if self.steps else None

    @functools.cached_property
    def is_library(self) -> bool:
        return self.op is not None and ops.is_library(self.op)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        values = perform(self.steps, dict(zip(self.reads, operands, strict=True)))
        return [values[name] for name in self.makes]


class Dataflow:
    """The nodes of a trace, and the tensors that they start from in one call.

    The whole-graph check swaps eager's values for the compiled call's, one at a time. That is only
    sound for a value that nothing writes to later. So `x.add_(1)` becomes a node that reads `x` and
    makes `x_v1`, and later nodes read that.
    """

    @classmethod
    def of(cls, trace: Trace, arguments: Mapping[str, Any]) -> Dataflow:
        """The same as the constructor gives, with the nodes made only once for each trace."""
        given = {**{name: arguments[name] for name in trace.inputs}, **trace.constants}
        if cls not in trace.derived:
            flow = cls(trace, arguments)
            if flow.given.keys() != given.keys():  # its nodes depend on where the inputs lie
                return flow
            trace.derived[cls], flow.given = flow, {}
        flow = copy.copy(trace.derived[cls])
        flow.given = given
        return flow

    def __init__(self, trace: Trace, arguments: Mapping[str, Any]) -> None:
        self.derived: dict[Any, Any] = {}  # as `Trace.derived`
        self.nodes: list[FlowNode] = []
        self.forms = dict(trace.forms)
        self.makers: dict[str, FlowNode] = {}
        self.given = {**{name: arguments[name] for name in trace.inputs}, **trace.constants}
        self._memory = trace.memory
        # For each name: the first name of its storage, and the views that lead from that to it.
        self._views: dict[str, View] = {name: View.whole(name) for name in self.given}
        self._versions: Counter[str] = Counter()
        self._is_guess = False
        self._share_written_inputs(trace)
        waiting = list(reversed(trace.effects))
        for position, step in enumerate((*trace.steps, None)):
            self._is_guess |= position == trace.guessed_from
            while waiting and waiting[-1].position <= position:
                self._add_effect(waiting.pop())
            if step is not None:
                for part in _one_tensor_each(step):
                    self._add_step(part)
        self.outputs = {label: self._read(name) for label, name in trace.outputs.items()}

    def needed(self, values: Iterable[str], known: Collection[str] = ()) -> list[FlowNode]:
        """The nodes that compute these values from the `known` ones, in the trace's order."""
        found: dict[int, FlowNode] = {}
        todo = list(values)
        while todo:
            name = todo.pop()
            node = self.makers.get(name)
            if node and name not in known and node.index not in found:
                found[node.index] = node
                todo += node.reads
        return [found[index] for index in sorted(found)]

    def live(self, labels: Iterable[str] | None = None) -> list[FlowNode]:
        """The nodes that these outputs need, or all do, and the effects that return nothing."""
        labels = tuple(self.outputs if labels is None else labels)
        if (key := (FlowNode, labels)) not in self.derived:
            sinks = [node for node in self.nodes if node.effect and not node.makes]
            wanted = [self.outputs[label].value for label in labels]
            needed = self.needed([*wanted, *(name for node in sinks for name in node.reads)])
            self.derived[key] = sorted({*needed, *sinks}, key=lambda node: node.index)
        return self.derived[key]  # type: ignore[no-any-return]

    def _share_written_inputs(self, trace: Trace) -> None:
        """Inputs that share a storage and are written become views of one value: all of it."""
        groups: dict[int, list[str]] = {}
        for name in self.given:
            if name in trace.written:
                groups.setdefault(trace.memory[name], []).append(name)
        by_address = groups and any(ops.base_name(s.op) in ops.BY_ADDRESS for s in trace.steps)
        for names in groups.values():
            if len(names) == 1 and not by_address:
                continue
            tensors = [self.given[name] for name in names]
            if len({tensor.dtype for tensor in tensors}) > 1:
                raise Skip(Reason.GRAPH_INPUT, "written inputs of two dtypes share a storage")
            first, whole = tensors[0], f"{names[0]}_storage"
            count = first.untyped_storage().nbytes() // first.element_size()
            self.given[whole] = first.as_strided((count,), (1,), 0)
            self.forms[whole] = Form.of(self.given[whole])
            for name, tensor in zip(names, tensors, strict=True):
                layout = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
                view = TraceStep(aten.as_strided.default, (NameRef(whole), *layout), {}, (name,))
                self._views[name] = View(whole, (view,), name)

    def _read(self, name: str) -> View:
        view = self._views[name]
        if not (version := self._versions[view.value]):
            return view
        names = {view.value, *(result for step in view.steps for result in step.results if result)}
        names.update(used for step in view.steps for used in step.uses)
        renamed = {own: f"{own}_v{version}" for own in names}
        steps = tuple(renamed_step(step, renamed) for step in view.steps)
        return View(renamed[view.value], steps, renamed[view.name])

    def _add_effect(self, effect: Effect) -> None:
        operands = tuple(map(self._read, effect.operands))
        self._views.update((name, View.whole(name)) for name in effect.results)
        reads = [view.value for view in operands]
        self._append((), reads, effect.results, effect.origin, effect=effect, operands=operands)

    def _add_step(self, step: TraceStep) -> None:
        memory = self._memory
        results = [name for name in step.results if name]
        sharing = {memory[name]: name for name in reversed((*step.writes, *step.uses))}
        if not step.writes and results and all(memory[name] in sharing for name in results):
            for name in results:
                base = self._views[source := sharing[memory[name]]]
                own = renamed_step(step, {source: base.name})
                self._views[name] = View(base.value, (*base.steps, own), name)
            return
        steps, reads, makes = [], [], []
        for root in dict.fromkeys(self._views[name].value for name in step.writes):
            old = self._current(root)
            self._versions[root] += 1
            new = self._current(root)
            steps.append(
                TraceStep(aten.clone.default, (NameRef(old),), {}, (new,), origin=step.origin)
            )
            reads.append(old)
            makes.append(new)
            if root in self.forms:
                self.forms[new] = self.forms[root]
        views = {name: self._read(name) for name in step.uses}
        steps += {own.results: own for view in views.values() for own in view.steps}.values()
        reads += (view.value for view in views.values() if view.value not in makes)
        for name in results:
            # The result of an in-place op is the tensor that it wrote to.
            target = next((w for w in step.writes if memory[w] == memory[name]), None)
            self._views[name] = self._views[target] if target else View.whole(name)
            makes += () if target else (name,)
        own = renamed_step(step, {name: view.name for name, view in views.items()})
        own = dataclasses.replace(
            own, results=tuple(r if r in makes else None for r in own.results)
        )
        self._append((*steps, own), reads, makes, step.origin)

    def _current(self, root: str) -> str:
        return f"{root}_v{version}" if (version := self._versions[root]) else root

    def _append(
        self,
        steps: tuple[TraceStep, ...],
        reads: Iterable[str],
        makes: Iterable[str],
        origin: Origin,
        **effect: Any,
    ) -> None:
        reads, makes, index = tuple(dict.fromkeys(reads)), tuple(makes), len(self.nodes)
        sizes = tuple(self.forms[name].nbytes for name in makes if name in self.forms)
        node = FlowNode(index, steps, reads, makes, origin, sizes, self._is_guess, **effect)
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(makes, node))


def perform(steps: Iterable[TraceStep], values: dict[str, Any]) -> dict[str, Any]:
    """Runs the steps, and adds their results to `values`, with zeros for undefined memory."""
    for step in steps:
        step.run(values)
        if ops.is_uninitialized(step.op):
            values[step.results[0]].zero_()
    return values


def segment_trace(nodes: Iterable[FlowNode], outputs: Mapping[str, View]) -> Trace:
    """These nodes as a trace. Its inputs are the values that they read and do not make."""
    steps = [step for node in nodes for step in node.steps]
    steps += (step for view in outputs.values() for step in view.steps)
    inputs: list[str] = []
    memory: dict[str, int] = {}
    kept: list[TraceStep] = []
    for step in steps:
        if step.results and all(name in memory for name in step.results):
            continue  # a view that an earlier node has made
        kept.append(dataclasses.replace(step, random=False))
        for name in step.uses:
            if name not in memory:
                inputs.append(name)
                memory[name] = len(memory)
        is_view = step.op.is_view or step.op is aten._unsafe_view.default
        for name in filter(None, step.results):
            memory[name] = memory[step.uses[0]] if is_view else len(memory)
    for view in outputs.values():
        if view.name not in memory:
            inputs.append(view.name)
            memory[view.name] = len(memory)
    return Trace(tuple(inputs), tuple(kept), {k: v.name for k, v in outputs.items()}, memory)


def _one_tensor_each(step: TraceStep) -> list[TraceStep]:
    """A foreach op as one step for each of its tensors, which do not depend on each other."""
    lists = [arg for arg in step.args if isinstance(arg, (list, tuple))]
    count = len(lists[0]) if lists else 0
    if (
        not ops.is_foreach(step.op)
        or any(len(part) != count for part in (*lists, step.writes or step.results))
        or step.op._overloadname == "Tensor"
    ):
        return [step]
    return [
        dataclasses.replace(
            step,
            args=tuple([arg[at]] if isinstance(arg, (list, tuple)) else arg for arg in step.args),
            results=(None,) if step.writes else (step.results[at],),
            writes=step.writes[at : at + 1],
        )
        for at in range(count)
    ]
