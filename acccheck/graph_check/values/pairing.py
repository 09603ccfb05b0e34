"""Pairs the values of two runs of one graph by where they came from, never by their numbers.

Each stage of the compiler names its values afresh, splits some nodes and merges others. What stays
is the node of Dynamo's graph that an op serves. So `describe` says of each value of a trace which
node made it and which nodes take it, and `pair` matches two such lists. The table of
`acccheck.check`, `acccheck compare` and the search for a wrong pass all pair values in this way.
"""

from __future__ import annotations

import difflib
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...trace import graph_trace
from ...trace.graph_trace import Origin, Trace, TraceStep
from ...trace.ops import base_name, is_uninitialized, names
from . import INNER, INPUT, OUTPUT, RANDOM, RESULT, SUMMED, TANGENT, Node, ValueEntry

# Two unrelated tensors of one size differ by 1.4 times either, as a norm. A guess is believed
# only well below that.
RELATED = 0.5
_PARTS = names("select slice unbind split split_with_sizes")
_COPIES = names("clone _to_copy convert_element_type constant_pad_nd")
_Group = list[tuple[int, ValueEntry]]  # values, each with its position in the whole list
_Pair = tuple[int, int]  # a position on each side


# Describing the values of a trace


def describe(trace: Trace, *, backward: bool) -> dict[str, ValueEntry]:
    """The values of one pass, in order, by their names in the trace. None has a tensor yet."""
    needed = trace.only(seen_labels(trace, backward=backward))
    steps = _with_sums_apart(_from_tangents(needed)) if backward else needed.steps
    return _entries(steps, needed.outputs, backward)


def seen_labels(trace: Trace, *, backward: bool) -> list[str]:
    """What the caller sees of the pass: its gradients, or its outputs and the inputs it changed."""
    if backward:
        return [label for label in trace.outputs if label.startswith(graph_trace.GRADIENT)]
    written = {trace.memory[name] for name in trace.written}
    return [
        label
        for label, name in trace.outputs.items()
        if label.startswith(graph_trace.OUTPUT)
        or (label.startswith(graph_trace.INPUT) and trace.memory[name] in written)
    ]


def is_view(step: TraceStep) -> bool:
    return bool(step.op.is_view) or step.op is torch.ops.aten._unsafe_view.default


def named_results(step: TraceStep) -> list[tuple[int, str]]:
    return [(index, name) for index, name in enumerate(step.results) if name]


def _entries(
    steps: Sequence[TraceStep], outputs: Mapping[str, str], backward: bool | None = None
) -> dict[str, ValueEntry]:
    """Unless `backward` is given, each step says which pass it belongs to."""
    users: defaultdict[str, set[str]] = defaultdict(set)
    for step in steps:
        for name in step.uses:
            users[name].add(step.origin.node)
    for label, name in outputs.items():
        users[name].add(label)
    values = {}
    computed: set[tuple[str, str | None]] = set()
    for step in steps:
        node, op = step.origin.node, base_name(step.op)
        moves = is_view(step) or op in _COPIES
        moved = moves and computed.isdisjoint((node, name) for name in step.uses)
        computed.update(() if moved else ((node, name) for name in step.results))
        for index, name in named_results(step):
            if name not in users or not node or is_uninitialized(step.op):
                continue
            if (others := users[name] - {node}) or not is_view(step) or op in _PARTS:
                values[name] = ValueEntry(
                    step.node if len(step.results) == 1 else f"{step.node}[{index}]",
                    RESULT if others else INNER,
                    node,
                    str(step.op),
                    step.origin.source or "",
                    step.origin.backward if backward is None else backward,
                    tuple(sorted(others)),
                    step.random,
                    is_view(step),
                    moved,
                    missing=RANDOM if step.random else "",
                )
    return values


def _from_tangents(trace: Trace) -> Iterator[TraceStep]:
    """The steps that compute gradients. What else a backward pass computes, and where, varies."""
    reached = {trace.memory[name] for name in trace.inputs if name.startswith(TANGENT)}
    for step in trace.steps:
        if any(trace.memory[name] in reached for name in step.uses):
            reached.update(trace.memory[name] for name in (*step.results, *step.writes) if name)
            yield step


def _with_sums_apart(steps: Iterator[TraceStep]) -> list[TraceStep]:
    """Autograd adds up the gradients of a tensor, and each stage books that sum to another node.

    Here it goes to the node that made the later term, apart from that node's own results.
    """
    makers: dict[str | None, tuple[int, Origin]] = {}
    placed = []
    for position, step in enumerate(steps):
        terms = [
            makers.get(name, (-1, Origin(name, backward=True)))
            for name in step.uses
            if name in makers or name.startswith(TANGENT)
        ]
        if step.op._schema.name in ("aten::add", "aten::add_") and len(terms) == 2:
            earlier, later = (origin for _, origin in sorted(terms, key=lambda term: term[0]))
            apart = replace(later, node=later.node.removesuffix(SUMMED) + SUMMED)
            step = replace(step, origin=later if earlier.node == later.node else apart)
        makers.update(dict.fromkeys(step.results, (position, step.origin)))
        placed.append(step)
    return placed


# Pairing them


def pair(
    first: Sequence[ValueEntry],
    second: Sequence[ValueEntry],
    renamed: Mapping[str, str] | None = None,
) -> dict[int, int]:
    """Maps positions in `first` to positions in `second`. `renamed` translates the first's names.

    Results are paired by the node that made them and the nodes that take them. The values on the
    way to a result are paired only where both sides compute it by the same ops.
    """
    if renamed:
        first = [_translated(value, renamed) for value in first]
    candidates, theirs = [], _groups(second)
    for key, ours in _groups(first).items():
        candidates += [*_results(ours, theirs[key]), *_same_ops(ours, theirs[key])]
    candidates += _parts_of_batches(first, second)
    candidates += ((own, other) for other, own in _parts_of_batches(second, first))
    # The surest candidates come first, and each value is paired once at most.
    pairs, taken = {}, set()
    for own, other in candidates:
        if own not in pairs and other not in taken:
            pairs[own] = other
            taken.add(other)
    return pairs


def paired_results(
    before: Trace, after: Trace, arguments: Mapping[str, Any]
) -> Iterator[tuple[TraceStep, Tensor, Tensor]]:
    """Runs two traces of one call, or two excerpts of them, and pairs the results of their nodes.

    It yields a step of `after`, its result, and the value of that shape which `before` had for it.
    """

    def entries(trace: Trace) -> dict[str, ValueEntry]:
        forward = [step for step in trace.steps if not step.origin.backward]
        backward = _with_sums_apart(step for step in trace.steps if step.origin.backward)
        found = _entries([*forward, *backward], trace.outputs)
        return {name: value for name, value in found.items() if value.role == RESULT}

    def by_name(ours: dict[str, ValueEntry]) -> dict[str, str]:
        own, others = list(ours), list(old)
        return {own[a]: others[b] for a, b in pair([*ours.values()], [*old.values()]).items()}

    old, new = entries(before), entries(after)
    # A backward graph may compute a forward value again.
    with_gradients = {value.node for value in old.values() if value.backward}
    again = {
        name: replace(value, backward=False)
        for name, value in new.items()
        if value.backward and value.node not in with_gradients
    }
    pairs = by_name(new) | {a: b for a, b in by_name(again).items() if new[a].op == old[b].op}
    kept = {
        name: value.clone()
        for _, name, value in before.intermediates(arguments)
        if name in old and isinstance(value, Tensor)
    }
    for step, name, value in after.intermediates(arguments):
        was = kept.get(pairs.get(name, ""))
        if was is not None and isinstance(value, Tensor) and value.shape == was.shape:
            yield step, value, was


def paired_nodes(ours: Sequence[Node], theirs: Sequence[Node]) -> dict[str, str]:
    """Maps names in one of Dynamo's graphs to those in another that it traced from the same code.

    Names change with the version of torch and with dynamic shapes. The order of the ops does not.
    """

    def aligned(key: Callable[[Node], Hashable]) -> dict[str, str]:
        matcher = difflib.SequenceMatcher(None, [*map(key, ours)], [*map(key, theirs)], False)
        return {
            ours[own + at].name: theirs[other + at].name
            for own, other, count in matcher.get_matching_blocks()
            for at in range(count)
        }

    if [(n.name, n.op) for n in ours] == [(n.name, n.op) for n in theirs]:
        return {node.name: node.name for node in ours}
    by_line = aligned(lambda node: (node.op, os.path.basename(node.source)))
    return max(by_line, aligned(lambda node: node.op), key=len)


def is_guess(a: ValueEntry, b: ValueEntry, node: str, *, resized: bool = False) -> bool:
    """Whether a pair may be two different things, so that only a likeness shows it to be one.

    A node whose op went into another's kernel or library call is left with views and casts: of
    its result, as in a batch of matmuls, or of its operands, as in `addmm`. `node` is the name of
    `a`'s node on `b`'s side. If the inputs were `resized`, the results of one op may be too.
    """
    has_form = a.shape == b.shape or (resized and a.op == b.op)
    return not (has_form and a.moved == b.moved and node == b.node)


def is_slice(part: Sequence[int], whole: Sequence[int]) -> bool:
    return len(part) == len(whole) and all(0 < p <= w for p, w in zip(part, whole, strict=True))


def _translated(value: ValueEntry, renamed: Mapping[str, str]) -> ValueEntry:
    name, node, *users = (renamed.get(n, n) for n in (value.name, value.node, *value.users))
    return replace(value, name=name, node=node, users=tuple(users))


def _groups(values: Sequence[ValueEntry]) -> defaultdict[tuple[bool, bool, str], _Group]:
    groups = defaultdict(list)
    for index, value in enumerate(values):
        at_edge = value.role in (INPUT, OUTPUT)
        key = value.backward, at_edge, value.name if at_edge else value.node
        groups[key].append((index, value))
    return groups


def _results(ours: _Group, others: _Group) -> list[_Pair]:
    """The best pair comes first, and of equals the later: a node's result is its last value."""
    ours, others = ([item for item in group if item[1].role != INNER] for group in (ours, others))
    ranked = []
    for own, a in ours:
        for other, b in others:
            shared = not set(a.users).isdisjoint(b.users)
            only = len(ours) == len(others) == 1 and not a.backward
            if a.role != RESULT or ((shared or only) and _may_be_one(a, b)):
                form = (a.shape == b.shape, a.dtype == b.dtype) if _known(a, b) else (True, True)
                ranked.append((set(a.users) == set(b.users), shared, form, own, other))
    return [(own, other) for *_, own, other in sorted(ranked, reverse=True)]


def _same_ops(ours: _Group, others: _Group) -> Iterator[_Pair]:
    ours, others = ([item for item in group if not item[1].view] for group in (ours, others))
    if [a.op for _, a in ours] == [b.op for _, b in others]:
        for (own, a), (other, b) in zip(ours, others, strict=True):
            if a.shape == b.shape or not _known(a, b):
                yield own, other


def _parts_of_batches(ours: Sequence[ValueEntry], others: Sequence[ValueEntry]) -> Iterator[_Pair]:
    """Batch fusion makes many results as one. Its slices are known only by the nodes they go to."""
    parts = defaultdict(list)
    for at, b in enumerate(others):
        for user in (b.users or [b.node]) if b.view else ():
            parts[b.backward, user].append(at)
    for own, a in enumerate(ours):
        if a.role == RESULT and not a.moved:
            near = (at for user in a.users for at in parts[a.backward, user])
            yield from ((own, at) for at in near if _may_be_one(a, others[at]))


def _known(a: ValueEntry, b: ValueEntry) -> bool:
    """A value has a shape and a dtype only once it has been computed."""
    return bool(a.dtype and b.dtype)


def _may_be_one(a: ValueEntry, b: ValueEntry) -> bool:
    is_part = is_slice(a.shape, b.shape) or is_slice(b.shape, a.shape)
    return not _known(a, b) or math.prod(a.shape) == math.prod(b.shape) or is_part
