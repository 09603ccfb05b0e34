"""The kinds of values that a kernel is tried on."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor

RECORDED = "recorded"
# One element in this many is non-zero in a sparse tensor, or is not finite.
_RARITY = 10
# From a count and a generator to float64 numbers that suit a dtype.
_Draw = Callable[[int, torch.dtype, Generator], Tensor]


def draw(name: str, count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Draws `count` values from the named distribution, as a flat tensor on the CPU."""
    if dtype.is_complex:
        parts = draw(name, 2 * count, dtype.to_real(), generator)
        return torch.view_as_complex(parts.view(count, 2))
    numbers = _DRAWS[name](count, dtype, generator)
    if dtype == torch.bool:
        return numbers > 0
    if dtype.is_floating_point:
        return numbers.to(dtype)
    limits = torch.iinfo(dtype)
    low, high = max(limits.min, -(2**53)), min(limits.max, 2**53)  # exact in float64
    return numbers.nan_to_num(0, high, low).round().clamp(low, high).to(dtype)


def _normal(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    scale = 1 if dtype.is_floating_point else _RARITY
    return scale * torch.randn(count, dtype=torch.float64, generator=generator)


def _wide(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Over a quarter of the exponents each way, so that a product of a few does not overflow."""
    info = torch.finfo if dtype.is_floating_point else torch.iinfo
    reach = 0 if dtype == torch.bool else math.log2(info(dtype).max) / 4
    exponents = (2 * torch.rand(count, dtype=torch.float64, generator=generator) - 1) * reach
    return _normal(count, dtype, generator) * exponents.exp2()


def _tiny(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Far below one, yet a square is no subnormal number, which a GPU may flush to zero."""
    scale = torch.finfo(dtype).tiny ** (1 / 4) if dtype.is_floating_point else 1 / _RARITY
    return _normal(count, dtype, generator) * scale


def _sparse(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    return _normal(count, dtype, generator).where(_rare(count, generator), 0)


def _constant(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    return _normal(1, dtype, generator).repeat(count)


def _ties(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """A few values that repeat, among them halves, which rounding must break one way."""
    return torch.randint(-3, 4, (count,), generator=generator).double() / 2


def _with(*specials: float) -> _Draw:
    def mixed(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
        choices = torch.tensor(specials, dtype=torch.float64)
        picked = choices[torch.randint(len(specials), (count,), generator=generator)]
        normal = _normal(count, dtype, generator)
        return picked.where(_rare(count, generator), normal) if dtype.is_floating_point else normal

    return mixed


def _rare(count: int, generator: Generator) -> Tensor:
    """A mask of one element in `_RARITY`, and of at least one."""
    return torch.randperm(count, generator=generator) < max(1, count // _RARITY)


_DRAWS: dict[str, _Draw] = {
    "normal": _normal,
    "wide": _wide,
    "tiny": _tiny,
    "sparse": _sparse,
    "constant": _constant,
    "ties": _ties,
    "inf": _with(math.inf, -math.inf),
    "nan": _with(math.nan),
}
NAMES = (RECORDED, *_DRAWS)
