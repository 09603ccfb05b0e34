"""Bounds checks for index tensors: on a GPU a bad index is an assert that ends the process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .ops import argument, base_name

_INDEX_LISTS = ("index", "_unsafe_index", "index_put", "_unsafe_index_put", "_index_put_impl")
_ALONG_DIM = (
    "gather",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "index_select",
    "index_add",
    "index_copy",
    "index_fill",
    "index_reduce",
)
_LOOKUPS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
_LOSSES = ("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
_FLAT = ("take", "put")
_WRAPS_NEGATIVES = ("index_fill", *_FLAT)

INDEXING = frozenset((*_INDEX_LISTS, *_ALONG_DIM, *_LOOKUPS, *_LOSSES, *_FLAT)) | {
    "embedding_dense_backward"
}


def guard(op: Any, args: Sequence[Any], alarms: list[Tensor]) -> Sequence[Any]:
    """The arguments with every index forced into range.

    For each index tensor a 0-d flag joins ``alarms``, true if it had to change. Nothing here waits
    for the device, so the caller can read all flags at once.
    """
    name = base_name(op)
    if name not in INDEXING or getattr(op, "namespace", None) != "aten":
        return args
    safe = list(args)
    if name in _INDEX_LISTS:
        safe[1] = _guard_list(args[0], args[1], alarms)
    elif name in _LOSSES:
        at = 2 if name.endswith("backward") else 1
        scores, ignored = args[at - 1], argument(op, args, {}, "ignore_index")
        classes = scores.size(min(1, scores.dim() - 1))
        counted = args[at] != ignored
        safe[at] = torch.where(counted, _confine(args[at] * counted, 0, classes, alarms), args[at])
    else:
        at, size = _extent(name, args)
        safe[at] = _confine(args[at], -size if name in _WRAPS_NEGATIVES else 0, size, alarms)
    return safe


def _extent(name: str, args: Sequence[Any]) -> tuple[int, int]:
    """The position of the index among the arguments, and the size of what it indexes."""
    if name in _ALONG_DIM:
        return 2, args[0].size(args[1]) if args[0].dim() else 1
    if name in _LOOKUPS:
        return 1, args[0].size(0)
    return 1, args[0].numel() if name in _FLAT else args[2]


def _guard_list(
    source: Tensor, indices: Sequence[Tensor | None], alarms: list[Tensor]
) -> list[Tensor | None]:
    safe, dim = list(indices), 0
    for position, index in enumerate(indices):
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim()
            continue
        if index is not None:
            safe[position] = _confine(index, -source.size(dim), source.size(dim), alarms)
        dim += 1
    return safe


def _confine(index: Tensor, low: int, size: int, alarms: list[Tensor]) -> Tensor:
    if not index.numel():
        return index
    if not size:
        raise IndexError("the reference indexes a dimension of size 0")
    limits = torch.iinfo(index.dtype)
    confined = index.clamp(max(low, limits.min), min(size - 1, limits.max))
    alarms.append((confined != index).any())
    return confined
