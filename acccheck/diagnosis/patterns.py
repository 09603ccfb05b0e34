"""What the wrong elements of an output have in common: where they are, and what they hold."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

# The vectors of C++ kernels, and the blocks of Triton's where the launch does not tell.
_BLOCKS = tuple(2**power for power in range(2, 13))
_PERIODS = (2, 3, 4, 8, 16, 32)
# A region is named if wrong elements strewn at random would all fall inside it this rarely.
_CHANCE = 1e-3
# Any one or two elements are off by "a constant".
_FEW = 3
# Offsets or factors that agree to 1% are one, even in bfloat16.
_AGREEMENT = 1e-2
# Wrong elements looked at, evenly spaced: bounds the memory for their positions.
_SAMPLE = 2**20

# Its size, its name, and which of the wrong elements are inside.
_Region = tuple[float, str, Tensor]


def describe(
    wrong: Tensor | None, actual: Tensor, expected: Tensor, blocks: Collection[int] = ()
) -> str:
    """`wrong` is the verdict's mask, and `blocks` are the launch's block sizes, if it has any."""
    if actual.shape != expected.shape:
        return f"the shape is {list(actual.shape)}, not {list(expected.shape)}"
    if wrong is None or actual.dtype != expected.dtype:
        return f"the dtype is {actual.dtype}, not {expected.dtype}"
    if wrong.dim() > actual.dim():  # the parts of complex numbers
        wrong = wrong.any(-1)
    where = _where(wrong, [size for size in blocks if size > 1])
    what = None if actual.is_complex() else _what(actual[wrong], expected[wrong], expected)
    return f"{where}; {what}" if what else where


def _where(wrong: Tensor, blocks: Collection[int]) -> str:
    count, total = int(wrong.sum()), wrong.numel()
    if count == total:
        return "every element"
    flat = wrong.flatten().nonzero().flatten()[:: max(1, count // _SAMPLE)].cpu()
    axes = torch.unravel_index(flat, wrong.shape)
    regions = []
    for dim, (positions, length) in enumerate(zip(axes, wrong.shape, strict=True)):
        if 1 < length < total:
            regions.append(_one_index(positions, dim, wrong.shape))
            regions += _along(positions, length, blocks, f" along dimension {dim}")
    regions += _along(flat, total, blocks, "")
    fitting = [
        (share, name)
        for share, name, inside in regions
        if share < 1 and inside.all() and (round(share * total) == count or share**count < _CHANCE)
    ]
    if count == 1 and not any("partial block" in name for _, name in fitting):
        return f"one element, at {[int(axis) for axis in axes]}"
    if fitting:
        return min(fitting, key=lambda region: region[0])[1]
    return f"{count} of {total} elements, with no pattern in their places"


def _one_index(positions: Tensor, dim: int, shape: torch.Size) -> _Region:
    index = int(positions[0])
    name = "column" if dim == len(shape) - 1 else "row" if dim == len(shape) - 2 else "slice"
    return 1 / shape[dim], f"one {name} (index {index} of dimension {dim})", positions == index


def _along(positions: Tensor, length: int, blocks: Collection[int], axis: str) -> Iterator[_Region]:
    """Regions as shares of the whole. Of two that are equally large, the earlier is named."""
    known, blocks = bool(blocks), blocks or _BLOCKS
    for block in sorted(blocks, reverse=True):
        if length > block and (tail := length % block):
            name = (
                f"the last partial block{axis} (the last {tail} of {length}, in blocks of {block})"
            )
            yield tail / length, name, positions >= length - tail
    for block in sorted(blocks):
        if length > block and known:
            yield block / length, f"the first block of {block}{axis}", positions < block
            rest = f"all but the first block of {block}{axis}"
            yield (length - block) / length, rest, positions >= block
    for period in _PERIODS:
        if length >= 2 * period and len(positions.unique()) > 1:
            phase = int(positions[0]) % period
            every = "every other element" if period == 2 else f"one element in every {period}"
            share = len(range(phase, length, period)) / length
            yield share, f"{every}{axis}, from {phase}", positions % period == phase
    low, high = int(positions.min()), int(positions.max())
    if len(positions.unique()) == high - low + 1 > 1:
        yield (high - low + 1) / length, f"elements {low} to {high}{axis}", positions >= low


def _what(actual: Tensor, expected: Tensor, all_expected: Tensor) -> str | None:
    step = max(1, len(actual) // _SAMPLE)
    got, wanted = actual[::step].cpu().double(), expected[::step].cpu().double()
    if got.isnan().all():
        return "NaN only (a kernel's outputs start as NaN, so they may never have been written)"
    if wanted.isnan().all():
        return "numbers where NaN is due"
    if (got == -wanted).all():
        return "the sign is flipped"
    if got.isinf().all():
        return "infinities only"
    if not got.any():
        return "zeros only"
    if len(got) < _FEW:
        return None
    if (got == got[0]).all():
        return f"all hold {float(got[0]):.9g}"
    if (offset := _common(got - wanted)) is not None:
        return f"off by {offset:+.4g}"
    if (excess := _common(got / wanted - 1)) is not None:
        return f"{1 + excess:.6g} times the right value"
    if torch.isin(got, all_expected.flatten()[: 16 * _SAMPLE].cpu().double()).all():
        return "right values in wrong places" if len(got.unique()) > len(got) // 4 else None
    return None


def _common(numbers: Tensor) -> float | None:
    middle = float(numbers.median())
    agree = math.isfinite(middle) and ((numbers - middle).abs() <= _AGREEMENT * abs(middle)).all()
    return middle if agree and middle else None
