"""Cuts a tensor down along one axis, and keeps its memory layout and its indices valid."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

# A view with gaps stays one, unless it would keep more memory than this alive.
_MAX_SHARED_BYTES = 1 << 20


@dataclass(frozen=True)
class Crop:
    """Of `old` places along an axis, `new` are kept, from `start` on."""

    old: int
    new: int
    start: int = 0


def cropped(tensor: Tensor, dims: Mapping[int, int], cut: Crop, *, is_index: bool) -> Tensor:
    """The kept part of a tensor, laid out like the whole.

    A dimension may have other axes folded into it, as the rows of a matmul have the batch and the
    sequence. So `dims` gives, for each dimension that holds the axis, the length of what is folded
    in inside it: 1 where the dimension is the axis itself. If the tensor `is_index`, its values
    are places along the axis, and they are folded into the new range.
    """
    part = tensor
    for dim, inner in dims.items():
        folded = part.unflatten(dim, (-1, cut.old, inner))
        part = folded.narrow(dim + 1, cut.start, cut.new).flatten(dim, dim + 2)
    if is_index:
        # A permutation must stay one: eager too is free to order writes to one place.
        if part.numel() <= cut.new and len(tensor.unique()) == tensor.numel():
            places = part.flatten().argsort().argsort().view_as(part).to(part.dtype)
        else:
            places = (part - cut.start) % cut.new
        part = torch.where(part < 0, part, places)  # such as a loss's ignore_index
    unusual = dense_order(tensor) is None or tensor.is_neg() or tensor.is_conj()
    if part is tensor or (unusual and part.untyped_storage().nbytes() <= _MAX_SHARED_BYTES):
        return part
    order = dense_order(tensor) or _by_stride(tensor)
    return plain_copy(part.permute(order)).permute(inverse(order))


def plain_copy(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)


def dense_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from the outermost in memory; None if there are gaps or repeats."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    order = _by_stride(tensor)
    return order if tensor.permute(order).is_contiguous() else None


def inverse(order: list[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def _by_stride(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
