"""Where in an output the wrong elements are, as a grid small enough for a page."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...base.comparing import plain, same

# A cell is at least a pixel in a column of the page.
MAX_ROWS, MAX_COLUMNS = 128, 256
# Each cell that is not right adds its values to the page. A map with more gets coarser.
_MAX_LIT = 4096
# A cell's digit: 0 is right; 1 is off by under 1e-6, and each level up is ten times that, to 8,
# which is off by 1 or more; 9 is a NaN or an infinity on one side only.
_SMALLEST, _LEVELS, _NOT_FINITE = -6, 8, 9


@dataclass(frozen=True)
class HeatMap:
    """An output as a matrix of `height` by `width`; a cell shows the worst element of a block."""

    shape: list[int]
    height: int
    width: int
    block: tuple[int, int]
    cells: list[str]  # a string of digits for each row
    # For each cell that is not right, as "row,column": its worst element's flat index, and in text
    # that element's value, eager's, and the gap between them.
    worst: dict[str, tuple[int, str, str, str]]


def heat_map(actual: Tensor, expected: Tensor, wrong: int) -> HeatMap:
    """A snapshot has no mask, so the `wrong` elements furthest from eager's stand for it."""
    actual, expected = plain(actual), plain(expected)
    got, wanted = actual.flatten(), expected.flatten()
    levels = _levels(got, wanted, wrong)
    height, width = _matrix(list(actual.shape))
    block = math.ceil(height / MAX_ROWS), math.ceil(width / MAX_COLUMNS)
    matrix = torch.nn.functional.pad(levels, (0, height * width - len(levels))).view(height, width)
    while True:
        pooled, places = torch.nn.functional.max_pool2d(
            matrix[None], block, ceil_mode=True, return_indices=True
        )
        if pooled.count_nonzero() <= _MAX_LIT:
            break
        block = min(height, 2 * block[0]), min(width, 2 * block[1])
    cells = ["".join(map(str, row)) for row in pooled[0].int().tolist()]
    lit = places[pooled > 0]
    values = (own.tolist() for own in (pooled[0].nonzero(), lit, got[lit], wanted[lit]))
    worst = {
        f"{down},{across}": (at, _text(own, 7), _text(eagers, 7), _text(abs(own - eagers), 3))
        for (down, across), at, own, eagers in zip(*values, strict=True)
    }
    return HeatMap(list(actual.shape), height, width, block, cells, worst)


def _text(number: float, digits: int) -> str:
    return f"{number:.{digits}g}" if isinstance(number, float) else str(number)


def _levels(actual: Tensor, expected: Tensor, wrong: int) -> Tensor:
    got, wanted = actual.double(), expected.double()
    size = wanted.abs().nan_to_num(0, 0, 0)
    # The mean keeps rounding noise on an element near zero from outranking a real error.
    error = (got - wanted).abs() / (size + (size.mean().item() or 1))
    equal = same(actual, expected)
    error = error.nan_to_num(math.inf, math.inf).masked_fill_(equal, -1)
    threshold = error.kthvalue(min(max(len(error) - wrong + 1, 1), len(error))).values
    # The fraction of a level only tells which element of a cell is the worst.
    levels = (error.clamp(min=0).log10() - _SMALLEST + 2).clamp(1, _LEVELS + 0.9).float()
    levels.masked_fill_(~(got.isfinite() & wanted.isfinite()), _NOT_FINITE)
    return levels.masked_fill_(equal | (error < threshold), 0)


def _matrix(shape: list[int]) -> tuple[int, int]:
    """The last dimension runs across. A vector is wrapped at a power of two, as blocks are."""
    sizes, elements = [size for size in shape if size != 1], math.prod(shape)
    if len(sizes) > 1:
        return elements // sizes[-1], sizes[-1]
    width = min(elements, 2 ** math.ceil(math.log2(2 * math.sqrt(elements))))
    return math.ceil(elements / width), width
