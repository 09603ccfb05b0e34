"""What a correct kernel may do at the edges of a float's range.

It may flush a denormal to zero, overflow in an order of summation that eager does not take, and
give a computed NaN any sign. None of these is a small error, so the jitter makes each as a choice,
and only at the elements where it can really happen.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..trace import eps
from ..trace.ops import HALF_TYPES, MATMULS, REDUCTIONS, SCATTERS, OpKind
from ..trace.tape import SlotRef, Tape, TapeStep
from .replay import Replay

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Terms are scaled by this while their sums are bounded, so that float64 does not overflow either.
_SCALE = 2.0**-32
_PRODUCTS = ("prod", "cumprod")


class Overflow(enum.Enum):
    """What a sum gives where it can overflow. If it cannot give that, it gives an infinity."""

    NONE = "the exact sum, as an order that alternates the signs does"
    UP = "+inf, as when the positive terms come first"
    DOWN = "-inf"
    NAN = "NaN, as when one lane has +inf and another -inf"


def flushed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """With a zero of its own sign for a denormal of the type that ``dtype`` is computed in."""
    return torch.hardshrink(tensor, eps.tiny(dtype) * (1 - eps.unit(dtype) / 2)).copysign(tensor)


def underflowed(tensor: Tensor) -> Tensor:
    """A float64 tensor with float32's denormals rounded to the few digits that they have."""
    small = tensor - flushed(tensor, torch.float32)
    spacing = eps.tiny(torch.float32) * eps.unit(torch.float32)
    return tensor + eps.finite((small / spacing).round() * spacing - small)


def widened_exactly(tensor: Tensor) -> Tensor:
    """A float32 or bfloat16 tensor as float64, even on threads that read denormals as zero."""
    bits = tensor.resolve_neg().float().view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    is_denormal = (magnitude < 0x800000) & (magnitude > 0)
    if not is_denormal.any():
        return tensor.double()
    exact = magnitude.double() * torch.where(bits < 0, -1, 1) * 2.0**-149
    return tensor.double().copy_(torch.where(is_denormal, exact, tensor.double()))


def with_other_nans(tensor: Tensor, negative: Tensor, all_ones: bool) -> Tensor:
    """With these signs for its NaNs. A CPU's NaN has one bit of payload, and CUDA's has all."""
    integer = _INTEGERS[tensor.element_size()]
    limits = torch.iinfo(integer)
    quiet = torch.tensor(math.nan, dtype=tensor.dtype, device="cpu").view(integer).item()
    pattern = limits.max if all_ones else int(quiet) & limits.max
    nans = torch.where(negative, pattern + limits.min, pattern).to(integer)
    changed = tensor.clone()
    changed.view(integer).copy_(torch.where(tensor.isnan(), nans, changed.view(integer)))
    return changed


def can_overflow(step: TapeStep) -> bool:
    """Whether the order of the step's terms or factors can decide that it overflows."""
    is_sum = step.kind is OpKind.SUM and step.name in {*REDUCTIONS, *SCATTERS, "cumsum"}
    return is_sum or step.kind is OpKind.MOMENTS or step.name in {*MATMULS, *_PRODUCTS}


def overflowed(
    replay: Replay,
    step: TapeStep,
    operands: dict[int, Tensor],
    results: list[Tensor],
    how: Overflow,
) -> list[Tensor]:
    """The results of a replay's step, changed where some order of its terms overflows."""
    tape, dtype = replay.tape, replay.tape.values[step.results[0]].dtype
    floats = {slot: t for slot, t in operands.items() if t.is_floating_point()}
    if not (dtype.is_floating_point and floats) or any(t.is_complex() for t in operands.values()):
        return results
    if any(t.layout != torch.strided or not t.numel() for t in (*operands.values(), *results)):
        return results
    in_own_type = dtype == torch.float64 or (dtype in HALF_TYPES and step.name in SCATTERS)
    limit = torch.finfo(dtype if in_own_type else torch.float32).max  # the accumulator's
    if step.name in _PRODUCTS:
        return [_of_product(replay, step, operands, results[0], limit, how)]
    peak = max(float(eps.finite(t).abs().max()) for t in floats.values())
    terms = max(t.numel() for t in operands.values())
    if 4 * peak * max(peak, 1) * (terms + 1) < limit:
        return results
    if step.kind is OpKind.MOMENTS:
        return _of_moments(step, operands[step.reads[0]], results, limit, how)

    def scaled(change: Any) -> Tensor:
        factors = _factors(step)
        changed = {
            slot: change(tensor) * (math.sqrt(_SCALE) if slot in factors else _SCALE)
            for slot, tensor in floats.items()
        }
        return replay.call(step, operands | changed)[0]

    result = scaled(lambda t: t) / _SCALE if dtype == torch.float64 else results[0]
    total, size = scaled(eps.finite), scaled(lambda t: eps.finite(t).abs()).abs()
    limit *= _SCALE / (eps.terms_of(step, tape) if step.name == "mean" else 1)
    return [_choose(result, (size + total) / 2 > limit, (size - total) / 2 > limit, how)]


class _Overflowing(Replay):
    def __init__(self, tape: Tape, inputs: Sequence[Any], how: Overflow) -> None:
        super().__init__(tape, inputs, torch.float64)
        self._how = how

    def compute(self, step: TapeStep, operands: dict[int, Tensor]) -> list[Tensor]:
        results = super().compute(step, operands)
        if not can_overflow(step):
            return results
        return overflowed(self, step, operands, results, self._how)


def overflowing_replays(tape: Tape, inputs: Sequence[Any]) -> Iterator[Replay]:
    """Replays with no noise whose sums overflow wherever they can. Their NaNs are right ones."""
    if any(map(can_overflow, tape.steps)):
        for how in (Overflow.NAN, Overflow.UP, Overflow.DOWN):
            yield _Overflowing(tape, inputs, how)


def _factors(step: TapeStep) -> list[int]:
    """The slots of a matmul's two matrices."""
    slots = [leaf.slot for leaf in step.args if type(leaf) is SlotRef]
    return slots[-2:] if step.name in MATMULS else []


def _choose(result: Tensor, up: Tensor, down: Tensor, how: Overflow) -> Tensor:
    """`up` and `down` are where the positive terms alone overflow, and the negative ones."""
    if how is Overflow.NONE:
        return result
    choices = [(down, -math.inf), (up, math.inf)]
    chosen = result
    for possible, infinity in reversed(choices) if how is Overflow.DOWN else choices:
        chosen = chosen.masked_fill(possible & result.isfinite(), infinity)
    if how is not Overflow.NAN:
        return chosen
    both = (up | (result == math.inf)) & (down | (result == -math.inf))
    return chosen.masked_fill(both, math.nan)


def _of_product(
    replay: Replay,
    step: TapeStep,
    operands: dict[int, Tensor],
    result: Tensor,
    limit: float,
    how: Overflow,
) -> Tensor:
    """The large factors overflow, and that infinity may then meet a zero.

    A reduction may group any factors, and a scan only neighbours.
    """
    slot = step.reads[0]
    sizes = operands[slot].abs().double()
    if how is Overflow.NONE or not sizes.dim():
        return result
    if step.name == "prod":
        large, small = (
            replay.call(step, {slot: part})[0] for part in (sizes.clamp(min=1), sizes.clamp(max=1))
        )
    else:
        dim = step.args[1]
        # No run of finite factors makes up for a zero, which has this for its logarithm.
        logs = sizes.log().clamp(min=-1e6).cumsum(dim)
        large = (logs - logs.cummin(dim).values.clamp(max=0)).cummax(dim).values.exp()
        small = (logs - logs.cummax(dim).values.clamp(min=0)).cummin(dim).values.exp()
    if how is Overflow.NAN:
        return result.masked_fill((large > limit) & (small < 1 / limit), math.nan)
    return torch.where((large > limit) & (result != 0), result * math.inf, result)


def _of_moments(
    step: TapeStep, source: Tensor, results: list[Tensor], limit: float, how: Overflow
) -> list[Tensor]:
    """Two passes overflow in the sum or in the squares, and Welford's algorithm in a difference.

    Either may then subtract one infinity from another, or multiply one by a weight of zero.
    """
    rows, shape = eps.rows_of(step, source), results[0].shape
    up, down = (((sign * rows).clamp(min=0).sum(-1) > limit).view(shape) for sign in (1, -1))
    span = (rows.amax(-1) - rows.amin(-1)).view(shape)
    squares = (rows - rows.mean(-1, keepdim=True)).square().sum(-1).view(shape)
    wild = (up | down | (span.square() > limit) | (squares > limit)) & span.isfinite()
    variance = _choose(results[0], wild, wild & (how is Overflow.NAN), how)
    apart = (span > limit) & span.isfinite()
    return [variance, *(_choose(mean, up | apart, down | apart, how) for mean in results[1:])]
