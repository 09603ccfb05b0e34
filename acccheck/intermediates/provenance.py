"""What each value of a trace is to Dynamo's graph, whose nodes are the same at every stage."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ..trace import graph_outputs
from ..trace.graph_trace import Origin, Trace, TraceStep
from ..trace.ops import is_uninitialized
from .catalogue import INNER, INPUT, OUTPUT, RANDOM, RESULT, SUMMED, ValueEntry
from .store import Store

_TANGENT = "tangent_"
_PARTS = re.compile("aten::(select|slice|unbind|split|split_with_sizes)")
_SUMS = ("aten::add", "aten::add_")
_COPIES = ("aten::clone", "aten::_to_copy", "prims::convert_element_type", "aten::constant_pad_nd")


def is_view(step: TraceStep) -> bool:
    return bool(step.op.is_view) or step.op is torch.ops.aten._unsafe_view.default


def named_results(step: TraceStep) -> list[tuple[int, str]]:
    return [(index, name) for index, name in enumerate(step.results) if name]


def seen_labels(trace: Trace, *, backward: bool) -> list[str]:
    """What the caller sees of the pass: its gradients, or its outputs and the inputs it changed."""
    if backward:
        return [label for label in trace.outputs if label.startswith(graph_outputs.GRADIENT)]
    return [
        label
        for label, name in trace.outputs.items()
        if label.startswith(graph_outputs.OUTPUT)
        or (label.startswith(graph_outputs.INPUT) and _is_written(trace, name))
    ]


def describe(trace: Trace, *, backward: bool) -> dict[str, ValueEntry]:
    """The values of one pass, in order, by their names in the trace. None has a tensor yet."""
    needed = trace.only(seen_labels(trace, backward=backward))
    steps = _with_sums_apart(_from_tangents(needed)) if backward else needed.steps
    users: defaultdict[str, set[str]] = defaultdict(set)
    for step in steps:
        for name in step.uses:
            users[name].add(step.origin.node)
    for label, name in needed.outputs.items():
        users[name].add(label)
    values = {}
    computed: set[tuple[str, str | None]] = set()
    for step in steps:
        node = step.origin.node
        moves = is_view(step) or step.op._schema.name in _COPIES
        moved = moves and computed.isdisjoint((node, name) for name in step.uses)
        computed.update(() if moved else ((node, name) for name in step.results))
        for index, name in named_results(step):
            if name not in users or not node or is_uninitialized(step.op):
                continue
            others = users[name] - {node}
            if others or not is_view(step) or _PARTS.fullmatch(step.op._schema.name):
                value = _value(step, index, others, backward)
                values[name] = dataclasses.replace(value, moved=moved)
    return values


def evaluate(
    trace: Trace, arguments: Mapping[str, Any], values: Mapping[str, ValueEntry], store: Store
) -> list[ValueEntry]:
    """Runs the trace, and stores these of its values as they are made."""
    stored = {
        name: store.put(values[name], tensor)
        for _, name, tensor in trace.intermediates(arguments)
        if name in values and isinstance(tensor, Tensor)
    }
    # What is neither stored nor random is a number, from `item()`.
    return [stored.get(k, value) for k, value in values.items() if k in stored or value.random]


def inputs_of(arguments: Mapping[str, Any], store: Store, *, backward: bool) -> list[ValueEntry]:
    return [
        store.put(ValueEntry(name, INPUT, backward=backward), tensor)
        for name, tensor in arguments.items()
        if isinstance(tensor, Tensor) and name.startswith(_TANGENT) == backward
    ]


def outputs_of(
    tensors: Mapping[str, Tensor], random: Collection[str], store: Store
) -> list[ValueEntry]:
    return [
        store.put(
            ValueEntry(
                k, OUTPUT, backward=k.startswith(graph_outputs.GRADIENT), random=k in random
            ),
            tensor,
        )
        for k, tensor in tensors.items()
    ]


def _is_written(trace: Trace, name: str) -> bool:
    return any(trace.memory[name] == trace.memory[other] for other in trace.written)


def _value(step: TraceStep, index: int, users: set[str], backward: bool) -> ValueEntry:
    value = ValueEntry(
        step.node if len(step.results) == 1 else f"{step.node}[{index}]",
        RESULT if users else INNER,
        step.origin.node,
        str(step.op),
        step.origin.source or "",
        backward,
        tuple(sorted(users)),
        view=is_view(step),
    )
    return dataclasses.replace(value, random=True, missing=RANDOM) if step.random else value


def _from_tangents(trace: Trace) -> tuple[TraceStep, ...]:
    """The steps that compute gradients. What else a backward pass computes, and where, varies."""
    reached = {trace.memory[name] for name in trace.inputs if name.startswith(_TANGENT)}
    steps = []
    for step in trace.steps:
        if any(trace.memory[name] in reached for name in step.uses):
            reached.update(trace.memory[name] for name in (*step.results, *step.writes) if name)
            steps.append(step)
    return tuple(steps)


def _with_sums_apart(steps: tuple[TraceStep, ...]) -> tuple[TraceStep, ...]:
    """Autograd adds up the gradients of a tensor, and each stage books that to another node.

    Here it goes to the node that made the later term, as a sum apart from that node's own results.
    """
    makers: dict[str | None, tuple[int, Origin]] = {}
    placed = []
    for position, step in enumerate(steps):
        terms = [
            makers.get(name, (-1, Origin(name)))
            for name in step.uses
            if name in makers or name.startswith(_TANGENT)
        ]
        if step.op._schema.name in _SUMS and len(terms) == 2:
            earlier, later = (origin for _, origin in sorted(terms, key=lambda term: term[0]))
            node = later.node.removesuffix(SUMMED) + SUMMED
            apart = dataclasses.replace(later, node=node)
            step = dataclasses.replace(step, origin=later if earlier.node == later.node else apart)
        makers.update(dict.fromkeys(step.results, (position, step.origin)))
        placed.append(step)
    return tuple(placed)
