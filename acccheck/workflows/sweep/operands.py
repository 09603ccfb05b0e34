"""The tensors that an op is given. The name of its parameter says what kind it takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Values = Callable[[tuple[int, ...], torch.dtype, torch.Generator], Tensor]

# 67 columns fill a vector of 64 int8 lanes and leave a tail at every width. The second sizes,
# for a dynamic graph's second call, are on the same side of Inductor's thresholds.
_ROWS, _COLUMNS = (11, 13), (67, 75)
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 1e-3, -40.0, 100.0)


def _signed(shape: tuple[int, ...], dtype: torch.dtype, source: torch.Generator) -> Tensor:
    if dtype.is_complex:
        return torch.randn(shape, dtype=dtype, generator=source)
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64, generator=source) * 2
    low, high = (0, 2) if dtype == torch.bool else (-9 if dtype.is_signed else 0, 10)
    return torch.randint(low, high, shape, generator=source)


def _positive(shape: tuple[int, ...], dtype: torch.dtype, source: torch.Generator) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.rand(shape, dtype=torch.float64, generator=source) * 4 + 0.1
    return torch.randint(1, 7, shape, generator=source)


def _nonzero(shape: tuple[int, ...], dtype: torch.dtype, source: torch.Generator) -> Tensor:
    signs = torch.randint(0, 2, shape, generator=source) * 2 - 1 if dtype.is_signed else 1
    return _positive(shape, dtype, source) * signs


def _unit(shape: tuple[int, ...], dtype: torch.dtype, source: torch.Generator) -> Tensor:
    values = torch.rand(shape, dtype=torch.float64, generator=source) * 0.96 + 0.02
    return values if dtype.is_floating_point or dtype.is_complex else values.round()


def _special(shape: tuple[int, ...], dtype: torch.dtype, source: torch.Generator) -> Tensor:
    """Ordinary values, half of them replaced by those at which ops change their behaviour."""
    values = _signed(shape, dtype, source)
    if not dtype.is_floating_point:
        return values
    picks = torch.randint(0, 2 * len(_SPECIAL), shape, generator=source)
    special = torch.tensor(_SPECIAL, dtype=torch.float64)[picks % len(_SPECIAL)]
    # Every other row stays finite, so that a reduction has more to show than NaN.
    special[::2] = special[::2].nan_to_num(0, 0, 0)
    return torch.where(picks < len(_SPECIAL), special, values)


def _below(limit: int) -> Values:
    return lambda shape, _, source: torch.randint(0, limit, shape, generator=source)


@dataclass(frozen=True)
class _OperandKind:
    values: Values
    sizes: tuple[tuple[int, int], ...] = (_ROWS, _COLUMNS)  # in the first and the second call
    dtype: torch.dtype | None = None  # None for the cell's


_MATRIX = _OperandKind(_signed)
_IMAGE = _OperandKind(_signed, ((2, 3), (4, 4), (10, 10), (18, 18)))
KINDS = {
    **dict.fromkeys("xyz", _MATRIX),
    **dict.fromkeys("st", _OperandKind(_special)),
    **dict.fromkeys("pq", _OperandKind(_positive)),
    **dict.fromkeys("uv", _OperandKind(_unit)),
    "d": _OperandKind(_nonzero),
    **dict.fromkeys(("row", "bias"), _OperandKind(_signed, (_COLUMNS,))),
    "column": _OperandKind(_signed, (_ROWS, (1, 1))),
    "scalar": _OperandKind(_signed, ()),
    "image": _IMAGE,
    "channel": _OperandKind(_positive, ((4, 4),)),
    # Wide enough for a looped reduction, and long enough for a split one.
    "wide": _OperandKind(_signed, ((3, 5), (2100, 2300))),
    "long": _OperandKind(_signed, ((20_011, 21_013),)),
    "mask": _OperandKind(_below(2), dtype=torch.bool),
    # In range along either dimension of a matrix.
    "index": _OperandKind(_below(_ROWS[0]), dtype=torch.int64),
    "labels": _OperandKind(_below(_ROWS[0]), (_ROWS,), torch.int64),
}


def make(
    name: str,
    dtype: torch.dtype,
    device: str,
    source: torch.Generator,
    *,
    second_call: bool = False,
) -> Tensor:
    kind = KINDS[name]
    shape = tuple(sizes[second_call] for sizes in kind.sizes)
    return kind.values(shape, dtype, source).to(kind.dtype or dtype).to(device)


def strided(tensor: Tensor, position: int) -> Tensor:
    """The same values, by turns in transposed memory and with gaps and an offset."""
    if tensor.dim() == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    if tensor.dim() == 2 and position % 2 == 0:
        return tensor.mT.contiguous().mT
    if tensor.dim() == 0:
        return tensor.new_zeros(2)[1].copy_(tensor)
    return tensor.new_zeros(*tensor.shape[:-1], 2 * tensor.size(-1) + 1)[..., 1::2].copy_(tensor)
