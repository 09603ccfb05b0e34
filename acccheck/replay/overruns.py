"""Finds a write past a buffer before the real launch can corrupt the heap.

At its first launches, a kernel first runs on copies of what it writes, each between two guard
bands. The process may die in the real launch, so a finding is saved at once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.copies import by_storage, description, extent, raw_bytes, span, tensor_on
from ..base.errors import OutOfBoundsError

# A band is as long as its buffer, since a doubled offset goes that far, but within these bytes.
_SHORTEST, _LONGEST = 1 << 16, 1 << 26
# As a float it is tiny, so that adding any ordinary number to it shows.
_FILLER = 0xA5


@dataclass(frozen=True)
class Overrun:
    buffer: str
    size: int  # of the buffer, in bytes
    element_size: int
    distance: int  # in bytes, to the farthest write; negative if that is before the start

    def __str__(self) -> str:
        where = "past the end" if self.distance > 0 else "before the start"
        elements = -(-abs(self.distance) // self.element_size)
        return (
            f"wrote up to {abs(self.distance):,} bytes ({elements:,} elements) {where} of "
            f"{self.buffer}, which has {self.size:,} bytes"
        )


class _Guarded:
    """A copy of the part of one storage that holds these tensors, between two bands."""

    def __init__(self, names: Sequence[str], tensors: Sequence[Tensor], band: int) -> None:
        start, end = extent(tensors, 0)
        self.name, self.size, self._band = names[0], end - start, band
        self.element_size = tensors[0].element_size()
        memory = tensors[0].new_full((2 * band + self.size,), _FILLER, dtype=torch.uint8)
        memory[band:-band] = raw_bytes(tensors[0], start, end)
        self.bands = memory.as_strided((2, band), (band + self.size, 1))
        self.copies = {
            name: tensor_on(
                memory,
                offset=(band + span(tensor)[0] - start) // tensor.element_size(),
                **description(tensor),
            )
            for name, tensor in zip(names, tensors, strict=True)
        }

    def overruns(self) -> Iterator[Overrun]:
        before, after = ((band != _FILLER).nonzero() for band in self.bands)
        if len(after):
            yield Overrun(self.name, self.size, self.element_size, int(after[-1]) + 1)
        if len(before):
            yield Overrun(self.name, self.size, self.element_size, int(before[0]) - self._band)


def find_overruns(
    launch: Callable[[dict[str, Any]], object],
    arguments: dict[str, Any],
    written: Collection[str],
    max_bytes: int,
) -> Sequence[Overrun | OutOfBoundsError]:
    """`written` names the arguments that the launch may write. None of them changes."""
    names, values = list(arguments), list(arguments.values())
    groups = [g for g in by_storage(values) if any(names[at] in written for at in g)]
    groups = [g for g in groups if all(values[at].numel() for at in g)]
    sizes = [end - start for start, end in (extent([values[at] for at in g], 0) for g in groups)]
    bands = [min(max(_SHORTEST, size - size % _SHORTEST + _SHORTEST), _LONGEST) for size in sizes]
    if not groups or sum(sizes) + 2 * sum(bands) > max_bytes:
        return []
    guarded = [
        _Guarded([names[at] for at in group], [values[at] for at in group], band)
        for group, band in zip(groups, bands, strict=True)
    ]
    try:
        launch(arguments | {k: v for own in guarded for k, v in own.copies.items()})
    except OutOfBoundsError as error:
        error.reported.add(error.file)
        return [error.with_traceback(None)]
    ends = [end for own in guarded for end in own.bands.aminmax()]
    if set(torch.stack([end.to(ends[0].device) for end in ends]).tolist()) == {_FILLER}:
        return []
    return [overrun for own in guarded for overrun in own.overruns()]
