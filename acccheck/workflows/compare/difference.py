"""How two tensors differ, worked out in float64 a piece at a time."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

# Elements at a time: each float64 temporary takes 8 MB.
_CHUNK = 1 << 20
# In the search for a slice: the places tried on a corner of it, and the best of them, in full.
_PLACES, _FINALISTS, _CORNER = 4096, 8, 4

Window = tuple[slice, ...]


class Element(NamedTuple):
    position: tuple[int, ...]
    first: complex
    second: complex
    absolute: float
    relative: float


@dataclass(frozen=True)
class DifferenceStats:
    mismatched: int
    max_abs: float
    max_rel: float
    psnr_db: float
    relative_rms: float  # of the difference, over that of the first
    worst: tuple[Element, ...]  # of those that mismatch


def root_mean_square(tensor: Tensor) -> float:
    """Of its finite elements; zero for integers, which have no rounding to allow for."""
    if not _is_inexact(tensor) or not tensor.numel():
        return 0.0
    sizes = (_wide(piece).abs().nan_to_num_(0, 0, 0) for _, piece, _ in _pieces(tensor, tensor))
    return math.hypot(*(float(size.norm()) for size in sizes)) / math.sqrt(tensor.numel())


def difference(
    first: Tensor, second: Tensor, rtol: float, atol: float, topk: int
) -> DifferenceStats:
    """An element mismatches if `|second - first| > atol + rtol * |first|`.

    Integers must be equal. A NaN equals a NaN, and is infinitely far from any number.
    """
    exact = not (_is_inexact(first) or _is_inexact(second))
    mismatched, max_abs, max_rel, noise, signal, peak = 0, 0.0, 0.0, 0.0, 0.0, 0.0
    worst: list[tuple[float, int, complex, complex, float]] = []
    for start, a, b in _pieces(first, second):
        gap, size = _gap(a, b, exact), _wide(a).abs().nan_to_num_(0, 0, 0)
        ratio = (gap / size).nan_to_num_(0, math.inf)
        wrong = (gap > (0 if exact else atol + rtol * size)).nonzero().flatten()
        mismatched += len(wrong)
        max_abs, max_rel = max(max_abs, float(gap.max())), max(max_rel, float(ratio.max()))
        noise, signal = math.hypot(noise, gap.norm()), math.hypot(signal, size.norm())
        peak = max(peak, float(size.max()))
        at = wrong[gap[wrong].topk(min(topk, len(wrong))).indices]
        columns = gap[at], -(at + start), a[at], b[at], ratio[at]
        found = zip(*(column.tolist() for column in columns), strict=True)
        worst = heapq.nlargest(topk, itertools.chain(worst, found), key=lambda row: row[:2])
    elements = (
        Element(tuple(map(int, numpy.unravel_index(-flat, first.shape))), one, other, far, share)
        for far, flat, one, other, share in worst
    )
    relative = noise / signal if signal else math.inf if noise else 0.0
    psnr = _psnr_db(peak, noise, first.numel())
    return DifferenceStats(mismatched, max_abs, max_rel, psnr, relative, tuple(elements))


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
    return math.hypot(*(float(_gap(a, b, False).norm()) for _, a, b in _pieces(first, second)))


def _pieces(first: Tensor, second: Tensor, start: int = 0) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Flat, in order, each with its first index. No piece copies more than itself."""
    if first.numel() <= _CHUNK:
        if first.numel():
            yield start, first.reshape(-1), second.reshape(-1)
    elif len(first) == 1:
        yield from _pieces(first[0], second[0], start)
    else:
        row = first[0].numel()
        step = max(1, _CHUNK // row)
        for at in range(0, len(first), step):
            yield from _pieces(first[at : at + step], second[at : at + step], start + at * row)


def _gap(first: Tensor, second: Tensor, exact: bool) -> Tensor:
    a, b = _wide(first), _wide(second)
    gap = (b - a).abs().nan_to_num_(math.inf, math.inf)
    if exact:  # float64 cannot tell neighbouring large integers apart
        return gap.clamp_(min=1).masked_fill_(first.long() == second.long(), 0)
    return gap.masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _psnr_db(peak: float, noise: float, count: int) -> float:
    if not noise:
        return math.inf
    if not peak or noise == math.inf:
        return -math.inf
    return 20 * (math.log10(peak) - math.log10(noise)) + 10 * math.log10(count)
