"""The gradients of a run's outputs, without touching any `.grad`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...graphs.call import random_tangents
from ...trace.graph_outputs import GRADIENT


def gradients(
    outputs: Sequence[Tensor], leaves: Mapping[str, Tensor], others: dict[int, Tensor], first: int
) -> dict[str, Tensor]:
    """Backpropagates fixed random tangents from the outputs, and returns the gradients by label.

    `first` is the sequence number of the run's first autograd node; older nodes are the caller's.
    `others` collects the leaves that are no argument or parameter, such as globals, so that every
    run numbers them alike.
    """
    ends = [tensor for tensor in outputs if tensor.requires_grad and tensor.layout == torch.strided]
    own = set(map(id, leaves.values()))
    reached = {id(leaf): leaf for leaf in _leaves_of(ends, first) if id(leaf) not in own}
    others.update(reached)
    roots = dict(leaves) | {
        f"outside tensor {number}": leaf
        for number, (key, leaf) in enumerate(others.items())
        if key in reached
    }
    if not (ends and roots):
        return {}
    with torch.autograd.set_multithreading_enabled(False):
        tangents = random_tangents(ends)
        found = torch.autograd.grad(ends, list(roots.values()), tangents, allow_unused=True)
    return {
        GRADIENT + name: torch.zeros_like(root) if gradient is None else gradient
        for (name, root), gradient in zip(roots.items(), found, strict=True)
    }


def _leaves_of(ends: Sequence[Tensor], first: int) -> list[Tensor]:
    """The leaves of `ends`, except those behind the caller's graph, which backward would free."""
    new = _reachable((end.grad_fn for end in ends), first)
    older = [node for node in new if not _is_leaf(node) and node._sequence_nr() < first]
    behind = set(_reachable(older, 0))
    return [node.variable for node in new if _is_leaf(node) and node not in behind]


def _reachable(starts: Iterable[Any], first: int) -> list[Any]:
    found: dict[Any, None] = {}
    stack = list(starts)
    while stack:
        if (node := stack.pop()) is not None and node not in found:
            found[node] = None
            if node._sequence_nr() >= first:
                stack += (following for following, _ in node.next_functions)
    return list(found)


def _is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"
