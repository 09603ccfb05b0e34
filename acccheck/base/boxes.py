"""A box is a rectangular part of a tensor: a half-open range of indices in each dimension."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

Range = tuple[int, int]
Box = tuple[Range, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)


def with_range(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], (start, stop), *box[dim + 1 :])


def contains(outer: Box, inner: Box) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, inner, strict=True))


def cut_alike(box: Box, shape: Sequence[int], other: Sequence[int]) -> Box:
    """The box of another shape that is cut wherever this box of `shape` is."""
    cut = {dim: own for dim, own in enumerate(box) if own != (0, shape[dim])}
    return tuple(cut.get(dim, (0, size)) for dim, size in enumerate(other))


def narrowed(tensor: Tensor, box: Box) -> Tensor:
    """A view of the box. Dimensions after the box's own are left whole."""
    for dim, (start, stop) in enumerate(box):
        if stop - start != tensor.size(dim):
            tensor = tensor.narrow(dim, start, stop - start)
    return tensor


def merged(boxes: Iterable[Box]) -> list[Box]:
    """Disjoint boxes that cover these. Those that overlap give way to the box around them."""
    done: list[Box] = []
    for box in dict.fromkeys(boxes):
        while (other := next((b for b in done if _overlap(b, box)), None)) is not None:
            done.remove(other)
            box = tuple((min(a, c), max(b, d)) for (a, b), (c, d) in zip(box, other, strict=True))
        done.append(box)
    return done


def grid(box: Box, lengths: Sequence[int]) -> Iterator[Box]:
    """The box in parts with sides of these lengths. Those at its far edges may be shorter."""
    sides = [
        [(at, min(at + length, stop)) for at in range(start, stop, length)]
        for (start, stop), length in zip(box, lengths, strict=True)
    ]
    return itertools.product(*sides)


def flat_range(box: Box, shape: Sequence[int]) -> tuple[Range, Box]:
    """The shortest run of row-major positions that holds the box and is a box itself; that box."""
    first = next((dim for dim, size in enumerate(shape_of(box)) if size > 1), len(box))
    run = (*box[: first + 1], *whole(shape[first + 1 :]))
    start = 0
    for (index, _), size in zip(run, shape, strict=True):
        start = start * size + index
    return (start, start + volume(run)), run


def boxes_of_run(start: int, stop: int, shape: Sequence[int]) -> list[Box]:
    """The row-major positions from `start` to `stop` as a few boxes, in order."""
    if len(shape) <= 1:
        return [((start, stop),) if shape else ()]
    inner = math.prod(shape[1:])

    def within_row(low: int, high: int) -> list[Box]:
        row = low // inner
        parts = boxes_of_run(low - row * inner, high - row * inner, shape[1:]) if low < high else []
        return [((row, row + 1), *part) for part in parts]

    first, last = -(-start // inner), stop // inner  # the rows that it holds whole
    if first > last:
        return within_row(start, stop)
    rows = [((first, last), *whole(shape[1:]))] if first < last else []
    return [*within_row(start, first * inner), *rows, *within_row(last * inner, stop)]


def _overlap(first: Box, second: Box) -> bool:
    return all(a < d and c < b for (a, b), (c, d) in zip(first, second, strict=True))
