"""Pairs the graphs, nodes and inputs of two dumps, or tells that they are of different code."""

from __future__ import annotations

import difflib
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from ...intermediates.catalogue import INPUT, SUMMED, Node
from ...trace import graph_outputs
from .dumps import Side


class Unrelated(Exception):
    """Two graphs cannot be compared. The message says why."""


def paired(first: Sequence[Side], second: Sequence[Side]) -> list[tuple[Side | None, Side | None]]:
    """Pairs graphs by name. If both sides have equally many left over, those pair up in order."""
    ours, theirs = _by_name(first), _by_name(second)
    left = [key for key in ours if key not in theirs], [key for key in theirs if key not in ours]
    if len(left[0]) == len(left[1]):
        theirs |= {own: theirs.pop(other) for own, other in zip(*left, strict=True)}
    return [(ours.get(key), theirs.get(key)) for key in {**ours, **theirs}]


def renaming(first: Side, second: Side) -> dict[str, str]:
    """Maps the first's names of nodes, inputs and labels to the second's. Raises `Unrelated`."""
    for side in (first, second):
        if all(value.role == INPUT for value in side.stage.values):
            why = side.stage.missing or "the graph computes nothing"
            raise Unrelated(f"it has no values at stage {side.stage.stage}: {why}")
    names = _nodes(first.nodes, second.nodes)
    names |= {own + SUMMED: other + SUMMED for own, other in names.items()}
    for own, other in _inputs(first, second).items():
        names |= {
            kind + own: kind + other for kind in ("", graph_outputs.INPUT, graph_outputs.GRADIENT)
        }
    return names


def _by_name(sides: Sequence[Side]) -> dict[tuple[str, int], Side]:
    """Keys each graph by name and occurrence, since names repeat after Dynamo is reset."""
    turns: Counter[str] = Counter()
    found = {}
    for side in sides:
        found[side.graph, turns[side.graph]] = side
        turns[side.graph] += 1
    return found


def _nodes(ours: Sequence[Node], theirs: Sequence[Node]) -> dict[str, str]:
    """Names change with the version of torch and with dynamic shapes; the order of ops does not."""
    if [(n.name, n.op) for n in ours] == [(n.name, n.op) for n in theirs]:
        return {}
    by_line = _aligned(ours, theirs, lambda node: (node.op, os.path.basename(node.source)))
    shared = max(by_line, _aligned(ours, theirs, lambda node: node.op), key=len)
    if 2 * len(shared) < min(len(ours), len(theirs)):
        raise Unrelated(
            f"the two graphs are of different code: of their {len(ours)} and {len(theirs)} nodes, "
            f"only {len(shared)} are the same ops in the same order"
        )
    return {node.name: shared.get(node.name, f"{node.name} of the first") for node in ours}


def _aligned(
    ours: Sequence[Node], theirs: Sequence[Node], key: Callable[[Node], Hashable]
) -> dict[str, str]:
    matcher = difflib.SequenceMatcher(None, list(map(key, ours)), list(map(key, theirs)), False)
    return {
        ours[own + at].name: theirs[other + at].name
        for own, other, count in matcher.get_matching_blocks()
        for at in range(count)
    }


def _inputs(first: Side, second: Side) -> dict[str, str]:
    ours, theirs = (
        [value.name for value in side.stage.values if value.role == INPUT and not value.backward]
        for side in (first, second)
    )
    left = [name for name in ours if name not in theirs], [n for n in theirs if n not in ours]
    if len(left[0]) == len(left[1]):
        return dict(zip(*left, strict=True))
    if left[0] and left[1]:
        raise Unrelated(
            f"the two graphs take different inputs: only the first has {left[0][0]}, "
            f"and only the second has {left[1][0]}"
        )
    return {}
