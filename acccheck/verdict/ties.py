"""Answers that are right without being eager's: other indices of equal values."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.comparing import same
from ..trace.ops import HALF_TYPES, OpKind
from ..trace.tape import Tape, TapeStep

# Ops that pick along a dimension; their last result is the indices.
_PICKERS = ("argmax", "argmin", "max", "min", "sort", "topk", "kthvalue", "median", "mode")

# How far, in units of the row's greatest magnitude, two float32 routines may put one value.
_RECOMPUTED_UNITS = 16


def picks(step: TapeStep, tape: Tape) -> bool:
    """Whether the step gives the indices of values that it picked."""
    return (
        step.name in _PICKERS
        and not step.writes
        and (step.name.startswith("arg") or len(step.results) == 2)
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


def match_saved_extremum(recomputed: Tensor, saved: Tensor, dtype: torch.dtype) -> Tensor:
    """Where ``eq(recomputed, saved)`` has to be true, whatever the rounding.

    The backward of ``amax`` finds the maximum by comparing a recomputed tensor with the saved
    result. When every row's extremum is the saved value up to rounding, this is that pattern, and
    a row without a match would get no gradient, or a NaN.
    """
    sizes = (1,) * (recomputed.dim() - saved.dim()) + tuple(saved.shape)
    dims = [dim for dim, size in enumerate(sizes) if size == 1]
    unit = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
    slack = recomputed.abs().nan_to_num(0, 0).amax(dims, True).float() * (_RECOMPUTED_UNITS * unit)
    if dtype in HALF_TYPES:
        slack = slack + saved.abs() * (2 * torch.finfo(dtype).eps)
    low, high = (
        (recomputed == peak) & (((peak - saved).abs() <= slack) | same(peak, saved)).all()
        for peak in (recomputed.amin(dims, True), recomputed.amax(dims, True))
    )
    return low | high
