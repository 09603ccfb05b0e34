"""Tells when a pass proves little, and names the op that magnifies rounding.

The note is for a user who wonders why a right kernel's output is far from eager's. Three things
that every healthy model has do not earn it: a few flipped elements in a large output, a dropout
mask that differs, and a float32 sum that cancels to nearly zero and is then left that small.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import plain, same
from ..base.errors import ignoring
from ..trace import rules
from ..trace.graph_trace import NameRef
from ..trace.ops import EXACT_KINDS, OpKind
from ..trace.rules import Carry, rule_of
from ..trace.tape import Tape, TapeStep
from .jitter import Jitter, Signs
from .replay import FAILURES, Replay

# A difference shows when it is half of the element and a quarter of a typical one (the root
# mean square of those that are not zero). That leaves out the near-zero elements of any large sum.
_OF_ELEMENT, _OF_TYPICAL = 0.5, 0.25
# And such differences must make up this share of the output: of its squared norm, or of the
# elements of a mask or of indices. Rounding to bfloat16 flips 0.1% to 0.3% of a relu's mask.
_OF_OUTPUT = 0.005

_LINEAR = (Carry.ADDS, Carry.FUSES, Carry.REDUCES, Carry.ACCUMULATES, Carry.MOMENTS, Carry.BOUNDS)


def differs_visibly(first: Tensor, second: Tensor) -> bool:
    first, second = plain(first), plain(second)
    if _is_plainly_near(first, second) or not (differs := ~same(first, second)).any():
        return False
    if second.dtype in (torch.bool, torch.int32, torch.int64):  # narrower ones are quantised values
        return int(differs.count_nonzero()) >= _OF_OUTPUT * differs.numel()
    wide = torch.promote_types(second.dtype, torch.float32)
    first, second = first.to(wide), second.to(wide)
    if (differs & ~(first.isfinite() & second.isfinite())).any():
        return True
    size = rules.finite(torch.maximum(first.abs(), second.abs()))
    peak = size.max()  # dividing by it keeps the squares in range
    size, gap = size / peak, rules.finite(first / peak - second / peak).abs()
    typical = float(size.norm()) / max(1, int(size.count_nonzero())) ** 0.5
    shows = gap > (size * _OF_ELEMENT).clamp(min=typical * _OF_TYPICAL)
    return bool((gap * shows).square().sum() >= _OF_OUTPUT * size.square().sum())


def _is_plainly_near(first: Tensor, second: Tensor) -> bool:
    """Nearly every output is, and this tells in three passes."""
    if not second.is_floating_point():
        return False
    wide = torch.promote_types(second.dtype, torch.float32)
    second = second.to(wide)
    gap, size = torch.stack([(first.to(wide) - second).norm(), second.norm()]).tolist()
    return bool(gap < _OF_OUTPUT**0.5 * size < math.inf)


def magnifying_op(tape: Tape, inputs: Sequence[Any], outputs: Sequence[int]) -> str | None:
    """The op on the way to these outputs where a jittered replay first differs from eager's.

    None if it never does, as when the outputs differ by a tie, or if nothing comes of it.
    """
    ancestors = 0
    for at in outputs:
        ancestors |= tape.history(tape.outputs[at]).steps
    if not tape.rounding_points and all(step.kind in EXACT_KINDS for step in tape.steps):
        return None
    signs = Signs(tape)
    for pair in range(3):  # one of each kind of noise
        with ignoring(*FAILURES):
            jittered = Jitter(tape, inputs, torch.float32, signs, pair, 1)
            if found := _first_divergence(jittered, inputs, ancestors):
                return str(found.op)
    return None


def _first_divergence(jittered: Jitter, inputs: Sequence[Any], ancestors: int) -> TapeStep | None:
    tape, first, diverged = jittered.tape, None, set[int]()
    eager_steps = Replay(tape, inputs, None).steps()
    for (step, _, eager), (_, _, other) in zip(eager_steps, jittered.steps(), strict=True):
        if step.kind is OpKind.VIEW:
            diverged.update(step.results if step.reads[0] in diverged else ())
        elif step.kind is OpKind.DISCRETE and tape.history(step.results[0]).drawn:
            # A dropout mask that differs is one more random mask: go on with eager's.
            for mask, eagers in zip(other, eager, strict=True):
                mask.copy_(eagers)
        elif (
            ancestors >> step.index & 1
            and step.kind is not OpKind.EMPTY
            and any(map(differs_visibly, other, eager))
        ):
            first = first or step
            overflows = not all(plain(t).isfinite().all() for t in (*other, *eager))
            if overflows or _follows_16_bits(step, tape) or _magnifies(step, tape, diverged):
                return first
            diverged.update(step.results)
    return None


def _follows_16_bits(step: TapeStep, tape: Tape) -> bool:
    before = tape.history(step.results[0]).steps
    return any(before >> index & 1 for index, _ in tape.rounding_points)


def _magnifies(step: TapeStep, tape: Tape, diverged: Collection[int]) -> bool:
    """Whether the step can turn an error of a few units of some terms into a large one."""
    carry = rule_of(step).carry
    if step.kind in (OpKind.MOVE, OpKind.CAST, OpKind.ROUNDED):
        return not tape.values[step.results[0]].continuous or rule_of(step).shows_sign
    if carry is Carry.MULTIPLIES:
        return type(step.args[1]) is NameRef and step.args[1].name in diverged  # a noisy divisor
    return carry not in _LINEAR
