"""Finds the elements that have no defined value, and so are never compared."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import plain, same
from ..base.interrupts import reraise_interrupt
from ..trace.ops import OpKind
from ..trace.tape import Tape, TapeStep
from .replay import FAILURES, Replay

# What undefined memory is filled with in turn, as (floats, integers). A NaN reaches whatever
# arithmetic depends on it; the large values reach what a comparison does.
_FILLS = ((math.nan, 1), (1e4, 1), (-1e4, 1))


def has_undefined(tape: Tape) -> bool:
    return any(step.kind is OpKind.EMPTY or _is_attention(step) for step in tape.steps)


def undefined_elements(tape: Tape, inputs: Sequence[Any]) -> list[Tensor | None]:
    """For each output, a mask of the elements that change with what undefined memory holds."""
    masks: list[Tensor | None] = [None] * len(tape.outputs)
    sources = sum(1 << step.index for step in tape.steps if step.kind is OpKind.EMPTY)
    tainted = {at for at, slot in enumerate(tape.outputs) if tape.history(slot).steps & sources}
    if tainted:
        zeroed = Replay(tape, inputs, None).run()
        for fill in _FILLS:
            try:
                filled = _Filled(tape, inputs, fill).run()
            except FAILURES as error:
                reraise_interrupt(error)
                continue
            for at in tainted:
                changed = ~same(plain(filled[at]), plain(zeroed[at]))
                changed = changed.any(-1) if zeroed[at].is_complex() else changed
                known = masks[at]
                masks[at] = changed if known is None else known | changed
    for step in filter(_is_attention, tape.steps):
        for at, slot in enumerate(tape.outputs):
            if slot in step.results[1:]:
                masks[at] = _attention_mask(tape, step, slot)
    return masks


class _Filled(Replay):
    def __init__(self, tape: Tape, inputs: Sequence[Any], fill: tuple[float, int]) -> None:
        super().__init__(tape, inputs, None)
        self._fill = fill

    def compute(self, step: TapeStep, operands: dict[int, Tensor]) -> list[Tensor]:
        results = super().compute(step, operands)
        if step.kind is OpKind.EMPTY:
            value = self.tape.values[step.results[0]]
            results[0].fill_(self._fill[0 if value.continuous and value.dtype.itemsize > 1 else 1])
        return results


def _is_attention(step: TapeStep) -> bool:
    return "attention" in step.name and "backward" not in step.name and len(step.results) > 2


def _attention_mask(tape: Tape, step: TapeStep, slot: int) -> Tensor | None:
    """All of an unused result; of the logsumexp, the padding after the last query."""
    value = tape.values[slot]
    mask = torch.ones(value.shape, dtype=torch.bool, device=value.device)
    if slot == step.results[1]:
        if step.name != "_scaled_dot_product_efficient_attention":
            return None
        mask[..., : tape.values[step.reads[0]].shape[-2]] = False
    return mask
