"""A short cut for whole models, where a float64 replay and dozens of samples cost too much.

After a few layers, every element's error is a sum of very many roundings, and neighbours have
errors of like size. One or two jittered float32 replays then tell that size.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import any_set, plain
from ..base.interrupts import reraise_interrupt
from ..trace import eps
from ..trace.tape import Tape
from .jitter import Jitter, Signs
from .replay import FAILURES

_PAIRS = (0, 1, 3, 4)  # those in which elements err independently
# Six times the mean spread is 4.8 deviations of the jitter, itself twice a kernel's error or more.
_MEANS = 6
# No element gets more than this many times its own spread, so a small or exact one stays strict.
# One sample understates a spread that much for 1 element in 2,000, and two for 1 in 3 million.
_OWN_SPREADS = 512


def still_suspect(
    tape: Tape,
    inputs: Sequence[Any],
    actual: Sequence[Tensor],
    eager: Sequence[Tensor],
    suspects: Mapping[int, Tensor],
) -> dict[int, Tensor]:
    """Of the suspect elements of each output, those that this cannot pass."""
    signs, suspects = Signs(tape), dict(suspects)
    for pair in _PAIRS:
        if not any(tape.values[tape.outputs[at]].continuous for at in suspects):
            break
        replay = Jitter(tape, inputs, torch.float32, signs, pair, 1)
        try:
            sample = replay.run()
        except FAILURES as error:
            reraise_interrupt(error)
            continue
        if any_set(replay.alarms):
            continue
        for at in [at for at in suspects if tape.values[tape.outputs[at]].continuous]:
            near = _is_near(plain(actual[at]), plain(eager[at]), plain(sample[at]))
            suspects[at] = suspects[at] & ~near
            if not suspects[at].any():
                del suspects[at]
    return suspects


def _is_near(actual: Tensor, eager: Tensor, sample: Tensor) -> Tensor:
    spread = eps.finite((sample - eager).abs())
    rows = spread.reshape(-1, spread.size(-1) if spread.dim() else 1)
    pooled = _mean_of_nonzero(rows, 1)
    if len(rows) > 1:
        pooled = torch.minimum(pooled, _mean_of_nonzero(rows, 0))
    pooled = pooled.expand(rows.shape).reshape(spread.shape)
    radius = torch.maximum(2 * spread, torch.minimum(_MEANS * pooled, _OWN_SPREADS * spread))
    return (actual.to(radius.dtype) - eager).abs() <= radius


def _mean_of_nonzero(rows: Tensor, dim: int) -> Tensor:
    """Most rows of an embedding's gradient are exactly zero, and say nothing of the others."""
    return rows.sum(dim, keepdim=True) / rows.count_nonzero(dim).unsqueeze(dim).clamp(min=1)
