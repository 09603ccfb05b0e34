"""Describes input tensors as a script can make them: blocks of data, and views of those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.copies import raw_bytes, span, storage_key
from ...plan.cropping import dense_order, inverse


@dataclass(frozen=True)
class InputBlock:
    """One allocation in a script, and the inputs that are views of it.

    Inputs that share a storage share a block, so their strides and overlaps survive when the data
    is replaced by random numbers.
    """

    data: Tensor  # contiguous, and with a storage of its own
    views: dict[str, str]  # for each input, an expression with {} for the block
    text: str = ""  # makes the data; without it, the data comes from a file
    seeded: bool = False


def blocks_of(values: Mapping[str, Any], *, whole: bool) -> list[InputBlock]:
    """A block for each storage. `whole` keeps the memory around the tensors, for `as_strided`."""
    groups: defaultdict[object, dict[str, Tensor]] = defaultdict(dict)
    for name, value in values.items():
        if isinstance(value, Tensor):
            groups[(value.device, storage_key(value)) if value.numel() else name][name] = value
    return [_block(group, whole) for group in groups.values()]


def _block(tensors: dict[str, Tensor], whole: bool) -> InputBlock:
    (name, first), *others = tensors.items()
    start = min(span(tensor)[0] for tensor in tensors.values())
    end = max(span(tensor)[1] for tensor in tensors.values())
    everything = 0, first.untyped_storage().nbytes()
    order = dense_order(first)
    if not others and order is not None and (not whole or (start, end) == everything):
        shape = [first.size(dim) for dim in order]
        data = raw_bytes(first, start, end).clone().view(first.dtype) if end > start else first
        view = "{}" if order == sorted(order) else f"{{}}.permute({inverse(order)})"
        return InputBlock(data.reshape(shape), {name: _with_bits(view, first)})
    widest = max(tensors.values(), key=Tensor.element_size)
    start, end = everything if whole else (start, end)
    start -= start % widest.element_size()
    memory = raw_bytes(first, start, end)
    data = torch.cat([memory, memory.new_zeros(-len(memory) % widest.element_size())])
    views = {name: _strided(tensor, widest.dtype, start) for name, tensor in tensors.items()}
    return InputBlock(data.view(widest.dtype), views)


def _strided(tensor: Tensor, dtype: torch.dtype, start: int) -> str:
    base = "{}" if tensor.dtype == dtype else f"{{}}.view({tensor.dtype})"
    offset = (span(tensor)[0] - start) // tensor.element_size()
    if tensor.dim() == 1 and tensor.stride(0) == 1:
        return _with_bits(f"{base}[{offset}:{offset + len(tensor)}]", tensor)
    form = f"{list(tensor.shape)}, {list(tensor.stride())}" + (f", {offset}" if offset else "")
    return _with_bits(f"{base}.as_strided({form})", tensor)


def _with_bits(view: str, tensor: Tensor) -> str:
    view = f"{view}.conj()" if tensor.is_conj() else view
    return f"torch._neg_view({view})" if tensor.is_neg() else view
