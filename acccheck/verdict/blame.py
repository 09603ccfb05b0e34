"""Tells when a pass proves little, and names the op that magnifies rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import units
from .compare import plain, same
from .jitter import Jitter, Signs
from .ops import EXACT_KINDS, Kind
from .replay import FAILURES, Replay
from .tape import Tape

# A difference shows when it is half of the element and a quarter of a typical one (the root
# mean square of those that are not zero). That leaves out the near-zero elements of any large sum.
_OF_ELEMENT, _OF_TYPICAL = 0.5, 0.25


def differs_visibly(first: Tensor, second: Tensor) -> bool:
    first, second = plain(first), plain(second)
    if not second.is_floating_point():
        return not torch.equal(first, second)
    first, second = first.float(), second.float()
    size = units.finite(torch.maximum(first.abs(), second.abs()))
    typical = float(size.norm()) / max(1, int(size.count_nonzero())) ** 0.5
    limit = (size * _OF_ELEMENT).clamp(min=min(typical * _OF_TYPICAL, torch.finfo(size.dtype).max))
    return bool((~same(first, second) & ~((first - second).abs() <= limit)).any())


def magnifying_op(tape: Tape, inputs: Sequence[Any], outputs: Sequence[int]) -> str | None:
    """The op on the way to these outputs where a jittered replay first parts from eager's.

    None if it never does: the outputs then differ by a tie, not by rounding.
    """
    ancestors = 0
    for at in outputs:
        ancestors |= tape.history(tape.outputs[at]).steps
    if not tape.edges and all(step.kind in EXACT_KINDS for step in tape.steps):
        return None
    signs = Signs(tape)
    for pair in range(3):
        jittered = Jitter(tape, inputs, torch.float32, signs, pair, 1)
        try:
            for (step, _, eager), (_, _, other) in zip(
                Replay(tape, inputs, None).steps(), jittered.steps(), strict=True
            ):
                counts = ancestors >> step.index & 1 and step.kind is not Kind.EMPTY
                if counts and any(map(differs_visibly, other, eager)):
                    # A dropout mask that differs is one more random mask.
                    return None if tape.history(step.results[0]).drawn else str(step.op)
        except FAILURES:
            continue
    return None
