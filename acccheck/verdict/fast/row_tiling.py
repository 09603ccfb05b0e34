"""Cutting a tape so that its end can run a few rows at a time.

The end is the steps that treat each row on its own: pointwise ops, and reductions within a row.
Dimensions count from the last, as broadcasting does.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...trace import eps
from ...trace.ops import OpKind, has_tag, names
from ...trace.tape import Tape, TapeStep
from .simplify import is_pure, live

_ROW_REDUCTIONS = names("sum mean amax amin var var_mean")


@dataclass(frozen=True)
class Tiling:
    dim: int
    rows: int  # the size of that dimension
    length: int  # rows in a tile

    def spans(self, shape: Sequence[int]) -> bool:
        return len(shape) >= -self.dim and shape[self.dim] == self.rows

    def tiles(self, tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        """A tensor that is broadcast along the dimension comes whole each time."""
        pieces = [
            t.split(self.length, self.dim) if self.spans(t.shape) else itertools.repeat(t)
            for t in tensors
        ]
        return zip(*pieces, strict=False)

    def cut(self, tape: Tape, whole: tuple[int, ...], tiled: tuple[int, ...]) -> tuple[Tape, Tape]:
        """A start, which gives `whole` and then the end's inputs; an end, which gives `tiled`."""
        steps = self.end(tape, whole)
        made = {slot for step in steps for slot in step.results}
        read = dict.fromkeys([*tiled, *(slot for step in steps for slot in step.reads)])
        handed = [slot for slot in read if slot not in made]
        inputs = {slot: position for position, slot in enumerate(handed)}
        return (
            live(dataclasses.replace(tape, outputs=(*whole, *handed))),
            dataclasses.replace(tape, steps=steps, inputs=inputs, constants={}, outputs=tiled),
        )

    def end(self, tape: Tape, wanted_whole: Sequence[int] = ()) -> list[TapeStep]:
        """The steps that can run by tiles: nothing else may need their results."""
        whole, steps = set(wanted_whole), []
        for step in reversed(tape.steps):
            if whole.isdisjoint(step.results) and self._is_by_rows(tape, step):
                steps.append(step)
            else:
                whole.update(step.reads)
        return steps[::-1]

    def _is_by_rows(self, tape: Tape, step: TapeStep) -> bool:
        if not is_pure(tape, step):
            return False
        shape = tape.values[step.results[0]].shape
        if not self.spans(shape):
            return False
        name = step.op.__name__.partition(".")[0]
        if name in _ROW_REDUCTIONS and step.option("keepdim"):
            return len(shape) + self.dim not in eps.reduced_dims(step, len(shape))
        return name == "_to_copy" or has_tag(step.op, torch.Tag.pointwise)


def best_tiling(tape: Tape, elements: int) -> Tiling | None:
    """Into tiles of about `elements`, that which takes in the most work. None for a small tape."""
    computed = [step.results[0] for step in tape.steps if step.kind is not OpKind.VIEW]
    values = [tape.values[slot] for slot in (*tape.outputs, *computed)]
    largest = max(values, key=lambda value: value.numel, default=None)
    if not (largest and largest.stride) or largest.numel < 2 * elements or tape.reads_past_views:
        return None
    rank = len(largest.shape)
    candidates = [
        Tiling(dim - rank, rows, max(1, elements * rows // largest.numel))
        for dim, (rows, stride) in enumerate(zip(largest.shape, largest.stride, strict=True))
        if rows > 1 and (stride > 1 or rows == largest.numel)
    ]

    def merit(tiling: Tiling) -> tuple[int, int]:
        shapes = (tape.values[step.results[0]].shape for step in tiling.end(tape))
        work = sum(torch.Size(shape).numel() for shape in shapes if tiling.spans(shape))
        return work, -max(elements, largest.numel // tiling.rows)

    return max(candidates, key=merit, default=None)
