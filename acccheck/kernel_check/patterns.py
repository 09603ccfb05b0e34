"""Describes what the wrong elements of an output have in common: their places and their values.

"The last partial block; zeros only" points at a missing tail far sooner than a list of numbers.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from ..verdict import Mismatch, Verdict

# The vectors of C++ kernels, and the blocks of Triton's where the launch does not tell.
_BLOCKS = tuple(2**power for power in range(2, 13))
_PERIODS = (2, 3, 4, 8, 16, 32)
# A region is named if wrong elements strewn at random would all fall inside it this rarely.
_CHANCE = 1e-3
# Any one or two elements are off by "a constant".
_FEW = 3
# Offsets or factors that agree to 1% are one, even in bfloat16.
_AGREEMENT = 1e-2
# Up to this many wrong elements are all looked at. Of more, a random sample is.
_SAMPLE = 2**18
# Places tried for that sample: some thousands are hits even in an output of a billion elements.
_DRAWS = 2**24
# A larger output is not searched for the wrong values, which takes a sort.
_MAX_SEARCHED = 2**21

# Its size, its name, and which of the wrong elements are inside.
_Region = tuple[float, str, Tensor]


def describe_mismatch(
    verdict: Verdict, index: int, actual: Tensor, blocks: Collection[int] = ()
) -> str:
    """The pattern of `verdict.mismatches[index]`, whose output is `actual`.

    A verdict on a very large launch has no masks and no expected values. Its worst elements are
    then all that there is to go by.
    """
    wrong = verdict.mismatches[index]
    if wrong.actual_shape != wrong.expected_shape:
        return f"the shape is {list(wrong.actual_shape)}, not {list(wrong.expected_shape)}"
    if wrong.actual_dtype != wrong.expected_dtype:
        return f"the dtype is {wrong.actual_dtype}, not {wrong.expected_dtype}"
    if verdict.expected and (mask := verdict.masks[index]) is not None:
        return describe(mask, actual, verdict.expected[wrong.output], blocks)
    return _from_samples(wrong, actual, blocks)


def describe(wrong: Tensor, actual: Tensor, expected: Tensor, blocks: Collection[int] = ()) -> str:
    """One phrase for where the wrong elements are and, if they share a trait, what they hold.

    `wrong` is the verdict's mask, and `blocks` has the launch's block sizes, if they are known.
    """
    if wrong.dim() > actual.dim():  # the parts of complex numbers
        wrong = wrong.any(-1)
    wrong, actual, expected = torch.atleast_1d(wrong, actual, expected)
    count = int(wrong.count_nonzero())
    if not count:  # only a comparator rejects such an output
        return "none: every element equals the reference's"
    axes = _some_of(wrong, count)
    where = _where([axis.cpu() for axis in axes], count, wrong.shape, blocks)
    what = None if actual.is_complex() else _what(actual[axes], expected[axes], expected)
    return f"{where}; {what}" if what else where


def _from_samples(wrong: Mismatch, actual: Tensor, blocks: Collection[int]) -> str:
    positions = [sample.position[: actual.dim()] for sample in wrong.samples]
    complete = wrong.mismatched == len(set(positions))
    where = f"{wrong.mismatched} of {wrong.total} elements"
    if complete or wrong.mismatched == wrong.total:
        axes = torch.tensor(sorted(set(positions)), device="cpu").T
        where = _where(list(axes), wrong.mismatched, actual.shape, blocks)
    elif positions:
        where += f", the worst at {list(positions[0])}"
    if actual.is_complex() or not positions:
        return where
    pairs = [(sample.actual, sample.expected) for sample in wrong.samples]
    got, wanted = torch.tensor(pairs, dtype=torch.float64, device="cpu").T
    if not (what := _what(got, wanted, None)):
        return where
    return f"{where}; {what}" if complete else f"{where}; of the worst {len(pairs)}: {what}"


def _some_of(wrong: Tensor, count: int) -> tuple[Tensor, ...]:
    """The indices, for each dimension, of all the wrong elements or of a random sample."""
    if count <= _SAMPLE:
        return wrong.nonzero(as_tuple=True)
    generator, found = torch.Generator().manual_seed(0), []
    for _ in range(_DRAWS // _SAMPLE):
        flat = torch.randint(wrong.numel(), (_SAMPLE,), generator=generator, device="cpu")
        flat = flat.to(wrong.device)
        found.append(flat[wrong.take(flat)])
        if sum(map(len, found)) >= _SAMPLE // 4:
            break
    return torch.unravel_index(torch.cat(found), wrong.shape)


def _where(axes: Sequence[Tensor], count: int, shape: torch.Size, blocks: Collection[int]) -> str:
    """Names the smallest region with all `count` wrong elements; `axes` indexes some or all."""
    total, blocks = shape.numel(), [size for size in blocks if size > 1]
    if count == total:
        return "every element"
    flat, regions = torch.zeros_like(axes[0]), []
    for dim, (positions, length) in enumerate(zip(axes, shape, strict=True)):
        flat = flat * length + positions
        if 1 < length < total:
            if count > 1:
                index, kind = int(positions[0]), {1: "column", 2: "row"}.get(len(shape) - dim)
                name = f"one {kind or 'slice'} (index {index} of dimension {dim})"
                regions.append((1 / length, name, positions == index))
            regions += _along(positions, length, blocks, f" along dimension {dim}")
    fitting = [
        (share, name)
        for share, name, inside in (*regions, *_along(flat, total, blocks, ""))
        if count <= round(share * total) < total
        and inside.all()
        and (round(share * total) == count or share**count < _CHANCE)
    ]
    if fitting:
        return min(fitting, key=lambda region: region[0])[1]
    if count == 1:
        return f"one element, at {[int(axis) for axis in axes]}"
    return f"{count} of {total} elements, with no pattern in their places"


def _along(positions: Tensor, length: int, blocks: Collection[int], axis: str) -> Iterator[_Region]:
    """Regions as shares of the whole. Of two that are equally large, the earlier is named."""
    for block in sorted(blocks or _BLOCKS, reverse=True):
        if length > block and (tail := length % block):
            size = f"the last {tail} of {length}, in blocks of {block}"
            name = f"the last partial block{axis} ({size})"
            yield tail / length, name, positions >= length - tail
    if len(positions) == 1:  # of a single element, only a place in a tail tells anything
        return
    for block in sorted(block for block in blocks if block < length):
        first = f"the first block of {block}{axis}"
        yield block / length, first, positions < block
        yield (length - block) / length, f"all but {first}", positions >= block
    distinct = len(positions.unique())
    for period in _PERIODS:
        if length >= 2 * period and distinct > 1:
            phase = int(positions[0]) % period
            every = "every other element" if period == 2 else f"one element in every {period}"
            share = len(range(phase, length, period)) / length
            yield share, f"{every}{axis}, from {phase}", positions % period == phase
    low, high = int(positions.min()), int(positions.max())
    if distinct == high - low + 1 > 1:
        yield (high - low + 1) / length, f"elements {low} to {high}{axis}", positions >= low


def _what(actual: Tensor, expected: Tensor, all_expected: Tensor | None) -> str | None:
    got, wanted = actual.cpu().double(), expected.cpu().double()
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
    if all_expected is not None and _are_misplaced(got, all_expected):
        return "right values in wrong places"
    return None


def _are_misplaced(got: Tensor, expected: Tensor) -> bool:
    if expected.numel() > _MAX_SEARCHED or len(got.unique()) <= len(got) // 4:
        return False
    # An output with more elements than its type has values holds nearly any value somewhere.
    if expected.is_floating_point() and expected.numel() > 2 ** (8 * expected.itemsize - 4):
        return False
    return bool(torch.isin(got, expected.cpu().double().flatten()).all())


def _common(numbers: Tensor) -> float | None:
    """The value on which all the numbers agree, if there is one and it is not zero."""
    middle = float(numbers.median())
    agree = math.isfinite(middle) and ((numbers - middle).abs() <= _AGREEMENT * abs(middle)).all()
    return middle if agree and middle else None
