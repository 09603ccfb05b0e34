"""Which value of one stage is which of another. It goes by provenance, never by the numbers.

What each value of a trace is to Dynamo's graph, whose nodes are the same at every stage.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...trace import graph_trace
from ...trace.graph_trace import Origin, Trace, TraceStep
from ...trace.ops import is_uninitialized
from .store import INNER, INPUT, OUTPUT, RANDOM, RESULT, SUMMED, Store, ValueEntry

# Two unrelated tensors of one size differ by 1.4 times either, as a norm. A guess is believed
# only well below that.
RELATED = 0.5
_Group = list[tuple[int, ValueEntry]]


def match(
    first: Sequence[ValueEntry],
    second: Sequence[ValueEntry],
    renamed: Mapping[str, str] | None = None,
) -> dict[int, int]:
    """From positions in `first` to those in `second`. `renamed` translates the first's names.

    Results are paired by the node that made them and the nodes that take them. The values on the
    way to a result are paired only where both stages compute it by the same ops.
    """
    renamed, pairs = renamed or {}, {}
    theirs = _groups(second, {})
    for key, ours in _groups(first, renamed).items():
        others = theirs.get(key, [])
        found = dict(_results(ours, others, renamed))
        for own, other in _same_ops(ours, others):
            if own not in found and other not in found.values():
                found[own] = other
        pairs.update(found)
    pairs.update(_parts_of_batches(first, second, pairs, renamed))
    back = {other: own for own, other in renamed.items()}
    inverse = {other: own for own, other in pairs.items()}
    return pairs | {own: other for other, own in _parts_of_batches(second, first, inverse, back)}


def is_guess(a: ValueEntry, b: ValueEntry, renamed: Mapping[str, str]) -> bool:
    """Whether a pair may be two different things, so that only a likeness shows it to be one.

    A node whose op went into another's kernel or library call is left with views and casts: of
    its result, as in a batch of matmuls, or of its operands, as in `addmm`.
    """
    return (a.shape, a.moved, renamed.get(a.node, a.node)) != (b.shape, b.moved, b.node)


def is_slice(part: Sequence[int], whole: Sequence[int]) -> bool:
    return len(part) == len(whole) and all(0 < p <= w for p, w in zip(part, whole, strict=True))


def _groups(
    values: Sequence[ValueEntry], renamed: Mapping[str, str]
) -> dict[tuple[bool, bool, str], _Group]:
    groups = defaultdict(list)
    for index, value in enumerate(values):
        at_edge = value.role in (INPUT, OUTPUT)
        name = value.name if at_edge else value.node
        groups[value.backward, at_edge, renamed.get(name, name)].append((index, value))
    return groups


def _results(ours: _Group, others: _Group, renamed: Mapping[str, str]) -> Iterator[tuple[int, int]]:
    """The best pairs first; of equal ones the later, since a node's result is its last value."""
    ours, others = ([pair for pair in group if pair[1].role != INNER] for group in (ours, others))
    ranked = []
    for own, a in ours:
        users = {renamed.get(user, user) for user in a.users}
        for other, b in others:
            shared = not users.isdisjoint(b.users)
            only = len(ours) == len(others) == 1 and not a.backward
            if a.role != RESULT or ((shared or only) and _may_be_one(a, b)):
                form = a.shape == b.shape, a.dtype == b.dtype
                ranked.append(
                    (
                        users == set(b.users),
                        shared,
                        form if _known(a, b) else (True, True),
                        own,
                        other,
                    )
                )
    taken: set[tuple[bool, int]] = set()
    for *_, own, other in sorted(ranked, reverse=True):
        if taken.isdisjoint(both := {(False, own), (True, other)}):
            taken |= both
            yield own, other


def _same_ops(ours: _Group, others: _Group) -> Iterator[tuple[int, int]]:
    ours, others = ([pair for pair in group if not pair[1].view] for group in (ours, others))
    if [a.op for _, a in ours] == [b.op for _, b in others]:
        for (own, a), (other, b) in zip(ours, others, strict=True):
            if a.shape == b.shape or not _known(a, b):
                yield own, other


def _parts_of_batches(
    values: Sequence[ValueEntry],
    others: Sequence[ValueEntry],
    pairs: Mapping[int, int],
    renamed: Mapping[str, str],
) -> list[tuple[int, int]]:
    """Batch fusion makes many results as one. Its slices are known only by the nodes they go to."""
    taken, found = set(pairs.values()), []
    parts = defaultdict(list)
    for at, b in enumerate(others):
        for user in (b.users or [b.node]) if b.view else ():
            parts[b.backward, user].append(at)
    for own, a in enumerate(values):
        if a.role == RESULT and not a.moved and own not in pairs:
            near = (at for user in a.users for at in parts[a.backward, renamed.get(user, user)])
            fitting = (at for at in near if at not in taken and _may_be_one(a, others[at]))
            if (other := next(fitting, None)) is not None:
                taken.add(other)
                found.append((own, other))
    return found


def _known(a: ValueEntry, b: ValueEntry) -> bool:
    return bool(a.dtype and b.dtype)


def _may_be_one(a: ValueEntry, b: ValueEntry) -> bool:
    return (
        not _known(a, b)
        or math.prod(a.shape) == math.prod(b.shape)
        or is_slice(a.shape, b.shape)
        or is_slice(b.shape, a.shape)
    )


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
        return [label for label in trace.outputs if label.startswith(graph_trace.GRADIENT)]
    return [
        label
        for label, name in trace.outputs.items()
        if label.startswith(graph_trace.OUTPUT)
        or (label.startswith(graph_trace.INPUT) and _is_written(trace, name))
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
            ValueEntry(k, OUTPUT, backward=k.startswith(graph_trace.GRADIENT), random=k in random),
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
