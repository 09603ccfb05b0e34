"""The values, sizes and memory layouts that a kernel is tried on.

Those here need no example, and any generated kernel must take them. A hand-written kernel has a
contract that nobody wrote down, so `example.py` derives its inputs from one call of it. `call.py`
runs a user's function on such inputs.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Collection, Sequence

import torch
from torch import Generator, Tensor

from ..base.launch_watch import UNWRITTEN_BYTE

# The distributions that suit any kernel. `_Distributions` has some more.
DISTRIBUTIONS = ("normal", "wide", "tiny", "sparse", "constant", "ties", "inf", "nan")
# One element in this many is non-zero in a sparse tensor, or is not finite.
_RARITY = 10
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


def draw(name: str, count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Draws `count` values from the named distribution, as a flat tensor on the CPU."""
    if dtype.is_complex:
        parts = draw(name, 2 * count, dtype.to_real(), generator)
        return torch.view_as_complex(parts.view(count, 2))
    numbers: Tensor = getattr(_Distributions(count, dtype, generator), name)()
    if dtype == torch.bool:
        return numbers > 0
    if dtype.is_floating_point:
        return numbers.to(dtype)
    limits = torch.iinfo(dtype)
    low, high = max(limits.min, -(2**53)), min(limits.max, 2**53)  # exact in float64
    return numbers.nan_to_num(0, high, low).round().clamp(low, high).to(dtype)


class _Distributions:
    """Each public method is a distribution. It gives `count` float64 numbers that suit `dtype`."""

    def __init__(self, count: int, dtype: torch.dtype, generator: Generator) -> None:
        self._count, self._dtype, self._generator = count, dtype, generator
        self._is_float = dtype.is_floating_point

    def normal(self) -> Tensor:
        noise = torch.randn(self._count, dtype=torch.float64, generator=self._generator)
        return noise if self._is_float else _RARITY * noise

    def wide(self) -> Tensor:
        """Over a quarter of the exponents each way, so that a product of a few is in range."""
        info = torch.finfo if self._is_float else torch.iinfo
        reach = 0 if self._dtype == torch.bool else math.log2(info(self._dtype).max) / 4
        return (self._uniform(-1, 2) * reach).exp2() * self.normal()

    def tiny(self) -> Tensor:
        """Far below one, yet a square is no subnormal number, which a GPU may flush to zero."""
        scale = torch.finfo(self._dtype).tiny ** (1 / 4) if self._is_float else 1 / _RARITY
        return self.normal() * scale

    def sparse(self) -> Tensor:
        return self.normal().where(self._rare(), 0)

    def constant(self) -> Tensor:
        return _Distributions(1, self._dtype, self._generator).normal().repeat(self._count)

    def ties(self) -> Tensor:
        """A few values that repeat, among them halves, which rounding must break one way."""
        return self._integers(-3, 4).double() / 2

    def inf(self) -> Tensor:
        return self._normal_with(math.inf, -math.inf)

    def nan(self) -> Tensor:
        return self._normal_with(math.nan)

    # The rest are for the operands of single ops, each of which has its own domain.

    def moderate(self) -> Tensor:
        """Integers stay below ten, so that a cast or a product of a few is in range."""
        low, high = (0, 2) if self._dtype == torch.bool else (-9 * self._dtype.is_signed, 10)
        return 2 * self.normal() if self._is_float else self._integers(low, high).double()

    def unit(self) -> Tensor:
        values = self._uniform(0.02, 0.96)
        return values if self._is_float else values.round()

    def positive(self) -> Tensor:
        values = self._uniform(0.02, 0.96)
        return 4 * values if self._is_float else (6 * values).ceil()

    def nonzero(self) -> Tensor:
        signs = self._integers(0, 2) * 2 - 1 if self._dtype.is_signed else 1
        return self.positive() * signs

    def special(self) -> Tensor:
        """Half of the floats are among those at which ops change their behaviour."""
        edges = math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 1e-3, -40, 100
        picks, values = self._integers(0, 2 * len(edges)), self.moderate()
        picked = values.new_tensor(edges)[picks % len(edges)]
        return picked.where(picks < len(edges), values) if self._is_float else values

    def _normal_with(self, *specials: float) -> Tensor:
        picks, normal = self._integers(0, len(specials)), self.normal()
        picked = normal.new_tensor(specials)[picks]
        return picked.where(self._rare(), normal) if self._is_float else normal

    def _uniform(self, low: float, width: float) -> Tensor:
        return torch.rand(self._count, dtype=torch.float64, generator=self._generator) * width + low

    def _integers(self, low: int, high: int) -> Tensor:
        return torch.randint(low, high, (self._count,), generator=self._generator)

    def _rare(self) -> Tensor:
        """A mask of one element in `_RARITY`, and of at least one."""
        places = torch.randperm(self._count, generator=self._generator)
        return places < max(1, self._count // _RARITY)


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
        # Between the elements a kernel finds NaN, or for an index the harmless zero.
        memory = tensor.new_zeros((*tensor.shape[:-1], 2 * width + 1 + _OFFSET))
        if tensor.is_floating_point():
            memory.view(torch.uint8).fill_(UNWRITTEN_BYTE)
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
