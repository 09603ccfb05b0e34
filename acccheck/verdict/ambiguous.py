"""Outputs that have more than one right answer.

Where values tie, any of their indices is right, so a `Claim` judges indices by the values that they
gather. An element that depends on `empty`, or is one of attention's unused results, has no defined
value at all, and is never compared.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import plain, same
from ..base.errors import ignoring
from ..trace.ops import ATTENTION, OpKind
from ..trace.tape import Tape, TapeStep
from .replay import FAILURES, Replay

# Ops that pick along a dimension; their last result is the indices.
PICKERS = ("argmax", "argmin", "max", "min", "sort", "topk", "kthvalue", "median", "mode")

# What undefined memory is filled with in turn, as (floats, integers). A NaN reaches whatever
# arithmetic depends on it; the large values, which float16 can still hold, reach what a
# comparison does. An integer may be an index, so it gets the least value that is not zero.
_FILLS = ((math.nan, 1), (1e4, 1), (-1e4, 1))


def picks(step: TapeStep, tape: Tape) -> bool:
    """Whether the step gives the indices of values that it picked."""
    return (
        step.name in PICKERS
        and not step.writes
        and (step.name in ("argmax", "argmin") or len(step.results) == 2)
        and tape.values[step.reads[0]].numel > 1
    )


def pick_shuffled(
    step: TapeStep, keys: Tensor, pick: Callable[[Tensor], list[Tensor]], dice: random.Random
) -> list[Tensor]:
    """The step's results with its ties broken in a random order."""
    dim = step.option("dim")
    rows = keys.reshape(-1) if dim is None else keys
    generator = torch.Generator().manual_seed(dice.getrandbits(32))
    order = torch.randperm(rows.size(dim or 0), generator=generator, device="cpu").to(keys.device)
    *values, index = pick(rows.index_select(dim or 0, order).reshape(keys.shape))
    return [*values, order[index]]


@dataclass
class Claim:
    """An output that is a picker's indices. It is judged by the values that they gather."""

    step: TapeStep
    shape: tuple[int, ...]  # of the picker's indices
    positions: Tensor  # for each element of the output, its flat position in those
    indices: Tensor  # the kernel's

    def gap(self, keys: Tensor, right: Tensor) -> Tensor:
        """For each element of the output, the value it gathers minus the value it should."""
        keys, dim = self._rows(keys)
        right = self._like(right, keys, dim)
        claimed = self._like(self._placed(right.flatten()), keys, dim).clamp(0, keys.size(dim) - 1)
        got, wanted = keys.gather(dim, claimed), keys.gather(dim, right)
        gap = got.double() - wanted.double() if got.is_floating_point() else torch.ones_like(got)
        return gap.double().masked_fill(same(got, wanted), 0).flatten()[self.positions]

    def valid(self, keys: Tensor) -> Tensor:
        """Which of the kernel's indices are in range, and unique in their row."""
        keys, dim = self._rows(keys)
        distinct = -1 - torch.arange(torch.Size(self.shape).numel(), device=keys.device)
        ordered, order = self._like(self._placed(distinct), keys, dim).sort(dim)
        repeats = ordered.diff(dim=dim, prepend=ordered.narrow(dim, 0, 1) - 1) == 0
        repeated = torch.zeros_like(repeats).scatter(dim, order, repeats).flatten()[self.positions]
        return ~repeated & (self.indices >= 0) & (self.indices < keys.size(dim))

    def _placed(self, others: Tensor) -> Tensor:
        return others.scatter(0, self.positions.flatten(), self.indices.flatten().long())

    def _rows(self, keys: Tensor) -> tuple[Tensor, int]:
        dim = self.step.option("dim")
        return (keys.reshape(-1), 0) if dim is None else (keys, dim % keys.dim())

    @staticmethod
    def _like(indices: Tensor, keys: Tensor, dim: int) -> Tensor:
        return indices.reshape(*keys.shape[:dim], -1, *keys.shape[dim + 1 :])


def claim_of(tape: Tape, output: int, actual: Tensor) -> Claim | None:
    """The claim of an output that is a picker's indices, a view of them or a cast."""
    makers = {slot: step for step in tape.steps for slot in step.results}
    slot, chain = tape.outputs[output], []
    while (step := makers.get(slot)) and not picks(step, tape):
        if step.kind not in (OpKind.VIEW, OpKind.CAST) and step.name != "clone":
            return None
        if step.kind is OpKind.VIEW and (step.option("dtype") or len(step.results) > 1):
            return None
        chain.append(step)
        slot = step.reads[0]
    if step is None or slot != step.results[-1] or not actual.numel():
        return None
    value = tape.values[slot]
    positions = torch.arange(value.numel, device=actual.device).view(value.shape)
    for link in reversed(chain):
        if link.kind is OpKind.VIEW:
            source = tape.values[link.reads[0]]
            if source.stride and 0 not in source.stride:
                positions = positions.new_empty_strided(source.shape, source.stride).copy_(
                    positions
                )
            args, kwargs = link.bind({link.reads[0]: positions})
            positions = link.op(*args, **kwargs)
    return Claim(step, value.shape, positions, actual)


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
            filled = zeroed
            with ignoring(*FAILURES):
                filled = _Filled(tape, inputs, fill).run()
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
    return step.name in ATTENTION and len(step.results) > 2


def _attention_mask(tape: Tape, step: TapeStep, slot: int) -> Tensor | None:
    """All of an unused result; of the logsumexp, the padding after the last query."""
    value = tape.values[slot]
    mask = torch.ones(value.shape, dtype=torch.bool, device=value.device)
    if slot == step.results[1]:
        if step.name != "_scaled_dot_product_efficient_attention":
            return None
        mask[..., : tape.values[step.reads[0]].shape[-2]] = False
    return mask
