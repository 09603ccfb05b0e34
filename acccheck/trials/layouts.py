"""The sizes and the memory layouts that a kernel is tried at."""

from __future__ import annotations

import mmap
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..base.launch_watch import UNWRITTEN_BYTE

# Each layout, with the fewest dimensions that it takes and the words for it.
LAYOUTS = {
    "padded": (1, "a slice of a wider tensor"),
    "transposed": (2, "transposed in memory"),
    "stepped": (1, "every second element of a wider tensor"),
    "permuted": (3, "stored with its outer dimensions in another order"),
    "channels_last": (4, "channels-last"),
    "distant": (2, "spread over more than 2**31 elements"),
}
# A padded tensor starts this many elements into its rows, so that it is not aligned.
_OFFSET = 3
_INT32 = 2**31
# Linux's flag for address space that needs no memory until it is touched.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def edges(blocks: Collection[int]) -> list[int]:
    """Sizes at and beside the edges of a kernel's blocks, where masks and tails go wrong."""
    beside = {block + step for block in blocks for step in (-1, 0, 1)}
    return sorted({1, 3, 2 * max(blocks) + 1, *beside})


def repeated(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The tensor cut or repeated to this shape, which keeps indices and masks valid."""
    for dim, size in enumerate(shape):
        if size != tensor.size(dim):
            places = torch.arange(size, device=tensor.device) % tensor.size(dim)
            tensor = tensor.index_select(dim, places)
    return tensor


def laid_out(tensor: Tensor, layout: str) -> Tensor:
    """A copy in one of the `LAYOUTS`. Raises ValueError if the tensor cannot have it."""
    order, last = list(range(tensor.dim())), tensor.dim() - 1
    if layout == "distant":
        # The stride fits in 32 bits, and the offset of the last row does not.
        if len(tensor) < 3 or not tensor.is_cpu:
            raise ValueError("that takes three rows, in the memory of a CPU")
        stride = -(-_INT32 // (len(tensor) - 1))
        return with_strides(tensor, (stride, *tensor.contiguous().stride()[1:]))
    if layout in ("padded", "stepped"):
        width = tensor.size(-1)
        memory = _unwritten(tensor, (*tensor.shape[:-1], 2 * width + 1 + _OFFSET))
        step = 2 if layout == "stepped" else 1
        return memory[..., _OFFSET::step][..., :width].copy_(tensor)
    if layout == "channels_last":
        order.append(order.pop(1))
    else:
        first = last - 1 if layout == "transposed" else last - 2
        order[first], order[first + 1] = order[first + 1], order[first]
    return in_order(tensor, order)


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A dense copy whose dimensions lie in memory in this order, the outermost first."""
    memory = torch.empty_permuted(tensor.shape, [*order], dtype=tensor.dtype, device=tensor.device)
    return memory.copy_(tensor)


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy on the CPU with strides that may span gigabytes. Only its own pages take memory.

    An offset that wraps at 2**31 elements still lies inside the mapping, and ends no process.
    """
    reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
    try:
        flags = mmap.MAP_PRIVATE | _NO_RESERVE
        memory = mmap.mmap(-1, (_INT32 + reach) * tensor.element_size(), flags=flags)
    except OSError as error:
        raise ValueError(f"there is no address space for it: {error}") from None
    flat = torch.frombuffer(memory, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tuple(strides), _INT32).copy_(tensor)


def _unwritten(like: Tensor, shape: Sequence[int]) -> Tensor:
    """What a kernel finds between the elements: NaN, or for an index the harmless zero."""
    memory = like.new_zeros(tuple(shape))
    if like.is_floating_point():
        memory.view(torch.uint8).fill_(UNWRITTEN_BYTE)
    return memory
