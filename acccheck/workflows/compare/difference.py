"""Applies `compare`'s fixed tolerance to two tensors, and aligns tensors of different sizes."""

from __future__ import annotations

import heapq
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...verdict.metrics import (
    abs_difference,
    chunks,
    finite_abs,
    finite_norm,
    is_inexact,
    located_chunks,
    psnr_of,
)

# In the search for a slice: the places tried on a corner of it, and the best of them, in full.
_PLACES, _FINALISTS, _CORNER = 4096, 8, 4

Window = tuple[slice, ...]


class Element(NamedTuple):
    """One element that is beyond the tolerance, with both values and their difference."""

    position: tuple[int, ...]
    first: complex
    second: complex
    absolute: float
    relative: float


@dataclass(frozen=True)
class DifferenceStats:
    """The figures of one row of the comparison."""

    mismatched: int
    max_abs: float
    max_rel: float
    psnr_db: float
    relative_rms: float  # of the difference, over that of the first
    worst: tuple[Element, ...]  # of those that mismatch


def root_mean_square(tensor: Tensor) -> float:
    """The RMS, with NaN and infinity as zero. Integers give zero: they do not round."""
    if not is_inexact(tensor) or not tensor.numel():
        return 0.0
    return finite_norm(tensor) / math.sqrt(tensor.numel())


def difference(
    first: Tensor, second: Tensor, rtol: float, atol: float, topk: int
) -> DifferenceStats:
    """An element mismatches if `|second - first| > atol + rtol * |first|`.

    Integers must be equal. A NaN equals a NaN, and is infinitely far from any number.
    """
    exact = not (is_inexact(first) or is_inexact(second))
    mismatched, max_abs, max_rel, noise, signal, peak = 0, 0.0, 0.0, 0.0, 0.0, 0.0
    worst: list[Element] = []
    for locate, (a, b) in located_chunks(first, second):
        gap, size = abs_difference(a, b), finite_abs(a)
        ratio = (gap / size).nan_to_num_(0, math.inf)
        wrong = (gap > (0 if exact else atol + rtol * size)).nonzero().flatten()
        mismatched += len(wrong)
        max_abs, max_rel = max(max_abs, float(gap.max())), max(max_rel, float(ratio.max()))
        noise, signal = math.hypot(noise, gap.norm()), math.hypot(signal, size.norm())
        peak = max(peak, float(size.max()))
        at = wrong[gap[wrong].topk(min(topk, len(wrong))).indices]
        columns = (column[at].tolist() for column in (a, b, gap, ratio))
        worst += map(Element, map(locate, at.tolist()), *columns)
        worst = heapq.nsmallest(topk, worst, key=lambda e: (-e.absolute, e.position))
    relative = noise / signal if signal else math.inf if noise else 0.0
    psnr = psnr_of(noise, peak, first.numel())
    return DifferenceStats(mismatched, max_abs, max_rel, psnr, relative, tuple(worst))


def best_window(part: Tensor, whole: Tensor) -> Window:
    """The slice of `whole` that is nearest to `part`."""
    sizes = list(zip(part.shape, whole.shape, strict=True))
    aligned = [list(dict.fromkeys([*range(0, w - p + 1, p), w - p])) for p, w in sizes]
    anywhere = [range(w - p + 1) for p, w in sizes]
    starts = itertools.chain(itertools.product(*aligned), itertools.product(*anywhere))
    windows = [
        tuple(slice(at, at + p) for at, (p, _) in zip(start, sizes, strict=True))
        for start in dict.fromkeys(itertools.islice(starts, _PLACES))
    ]
    corner = (slice(_CORNER),) * part.dim()
    windows.sort(key=lambda window: _distance(part[corner], whole[window][corner]))
    return min(windows[:_FINALISTS], key=lambda window: _distance(part, whole[window]))


def _distance(first: Tensor, second: Tensor) -> float:
    return math.hypot(*(float(abs_difference(a, b).norm()) for a, b in chunks(first, second)))
