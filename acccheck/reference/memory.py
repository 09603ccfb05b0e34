"""Layout and mutation, as the generated reference and launch functions spell them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ..base import copies
from ..base.copies import poison as poison  # stored launch code calls `memory.poison`


def view(
    buffer: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int = 0
) -> torch.Tensor:
    """Another tensor on a buffer's memory, counted from the buffer's first element."""
    return buffer.as_strided(size, stride, buffer.storage_offset() + offset)


def with_strides(tensor: torch.Tensor, stride: Sequence[int]) -> torch.Tensor:
    """A copy laid out as eager would have it, for ops whose meaning depends on the layout."""
    if 0 in stride:
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def mutated(
    tensor: torch.Tensor,
    change: Callable[[torch.Tensor], object],
    stride: Sequence[int] | None = None,
    *,
    whole_storage: bool = False,
) -> torch.Tensor:
    """The value that `change` would leave in the tensor, which stays as it is.

    `whole_storage` is for `as_strided`, which counts its offset from the start of the storage.
    """
    if whole_storage:
        copy = copies.same_view(copies.whole_storage(tensor).clone(), tensor)
    else:
        copy = tensor.clone() if stride is None else with_strides(tensor, stride)
    change(copy)
    return copy
