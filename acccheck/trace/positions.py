"""Values whose elements follow from their positions alone: ranges, and Inductor's random numbers.

Any box of such a value can be computed without the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import pieces
from .tape import DRAW, Tape, TapeStep


@dataclass(frozen=True)
class ByPosition:
    """A tensor whose elements are `function(row-major positions, *operands)`."""

    function: Callable[..., Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __call__(self, *operands: object) -> Tensor:
        return self.box(boxes.whole(self.shape), *operands)

    def box(self, box: Box, *operands: object) -> Tensor:
        with _disable_current_modes():  # a replay must not add rounding noise in here
            result = torch.empty(boxes.shape_of(box), dtype=self.dtype, device=self.device)
            steps = [self._steps(box, dim).expand(result.shape) for dim in range(len(box))]
            for part, *terms in pieces(result, *steps) if result.numel() else ():
                first = torch.zeros((), dtype=torch.int64, device=self.device)
                part.copy_(self.function(sum(terms, first), *operands))
            return result

    def _steps(self, box: Box, dim: int) -> Tensor:
        """What the index in one dimension adds to each position."""
        indices = torch.arange(*box[dim], device=self.device) * math.prod(self.shape[dim + 1 :])
        return indices.view(-1, *[1] * (len(box) - dim - 1))


def position_function(step: TapeStep, tape: Tape) -> ByPosition | None:
    """If the step makes such a value. A draw's operands are the step's arguments."""
    if step.name == DRAW:
        function = step.op.args[0]
        return function if isinstance(function, ByPosition) else None
    value = tape.values[step.results[0]]
    if step.name != "arange" or value.continuous or any(type(a) is not int for a in step.args):
        return None
    start, stride = step.option("start") or 0, step.option("step") or 1
    return ByPosition(lambda at, *_: at * stride + start, value.shape, value.dtype, value.device)
