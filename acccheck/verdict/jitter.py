"""A replay that errs as a correct kernel might: every inexact op is off by a few units.

This is Monte Carlo arithmetic, and `rules.py` says how far each op may be off. A sum may also be
off by what the order of its additions can change.

At the edges of a float's range a correct kernel may flush a denormal to zero, overflow in an order
of summation that eager does not take, and give a computed NaN any sign. None of these is a small
error, so the replay makes each as a choice, and only at the elements where it can really happen.
"""

from __future__ import annotations

import enum
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..trace import rules
from ..trace.graph_trace import NameRef
from ..trace.ops import HALF_TYPES, MATMULS, REDUCTIONS, SCATTERS, OpKind, takes_gradient
from ..trace.rules import OpRule, rule_of
from ..trace.tape import RoundingPoint, Tape, TapeStep
from .replay import Replay, Values, is_real_and_dense

# Terms are scaled by this while their sums are bounded, so that float64 does not overflow either.
_SCALE = 2.0**-32
_SUMS, _PRODUCTS = REDUCTIONS | SCATTERS | {"cumsum"}, ("prod", "cumprod")

# A running sum spends seven eighths of its additions in its last three binades.
_BINADES = 3

# Primes, so that the signs repeat at no size that a tensor is likely to have.
_FEW_SIGNS, _MANY_SIGNS = 8191, 524287

_WIDE_TYPES = (torch.float32, torch.float64)
# Later pairs vary the size of their errors a little. With one size, a periodic function of a huge
# operand, such as `a / 3 % 7`, would only ever show two of the values that it can take.
_PAIRS_AT_FULL_SIZE = 6
# In the first pairs all sums overflow alike. Later each has its own coin.
_PAIRS_OVERFLOWING_ALIKE = 4


class Overflow(enum.Enum):
    """What a sum gives where it can overflow. If it cannot give that, it gives an infinity."""

    NONE = "the exact sum, as an order that alternates the signs does"
    UP = "+inf, as when the positive terms come first"
    DOWN = "-inf"
    NAN = "NaN, as when one lane has +inf and another -inf"


class Signs:
    """Random signs, drawn once from a private generator and then read at random offsets."""

    def __init__(self, tape: Tape) -> None:
        small = all(value.numel <= _FEW_SIGNS for value in tape.values)
        self._period = _FEW_SIGNS if small else _MANY_SIGNS
        generator = torch.Generator().manual_seed(0)
        bits = torch.randint(2, (self._period,), generator=generator, device="cpu")
        self._pools = {bits.device: (bits.float() * 2 - 1).repeat(2)}

    def like(self, tensor: Tensor, dice: random.Random) -> Tensor:
        if tensor.device not in self._pools:
            self._pools[tensor.device] = next(iter(self._pools.values())).to(tensor.device)
        start = dice.randrange(self._period)
        signs = self._pools[tensor.device][start : start + self._period]
        if tensor.numel() > self._period:
            signs = signs.repeat(-(-tensor.numel() // self._period))
        return signs[: tensor.numel()].view(tensor.shape)


class _Overflowing(Replay):
    """A replay whose sums and products overflow wherever some order of their terms would.

    `how` says what they give there.
    """

    how = Overflow.NONE

    def overflow(self) -> Overflow:
        """What the next step that can overflow gives where it does."""
        return self.how

    def compute(self, step: TapeStep, operands: Values) -> list[Tensor]:
        results = super().compute(step, operands)
        if not _can_overflow(step):
            return results
        how, dtype = self.overflow(), self.tape.values[step.results[0]].dtype
        # Only float64 has no wider type, in which the exact sum would not overflow.
        if not dtype.is_floating_point or (how is Overflow.NONE and dtype != torch.float64):
            return results
        floats = {slot: t for slot, t in operands.items() if t.is_floating_point()}
        if not (floats and all(map(is_real_and_dense, (*operands.values(), *results)))):
            return results
        in_own_type = dtype == torch.float64 or (dtype in HALF_TYPES and step.name in SCATTERS)
        limit = torch.finfo(dtype if in_own_type else torch.float32).max  # the accumulator's
        if step.name in _PRODUCTS:
            return [_overflowed_product(step, operands[step.reads[0]], results[0], limit, how)]
        peak = max(float(rules.finite(t).abs().max()) for t in floats.values())
        terms = max(t.numel() for t in operands.values())
        # No term exceeds the square of a difference of two operands, which is 4 times the peak's.
        if 4 * peak * max(peak, 1) * (terms + 1) < limit:
            return results
        if step.kind is OpKind.MOMENTS:
            return _overflowed_moments(step, operands[step.reads[0]], results, limit, how)
        factors = step.uses[-2:] if step.name in MATMULS else ()
        scales = {slot: math.sqrt(_SCALE) if slot in factors else _SCALE for slot in floats}

        def scaled(change: Callable[[Tensor], Tensor]) -> Tensor:
            return self.call(step, operands | {s: change(floats[s]) * scales[s] for s in floats})[0]

        result = scaled(lambda t: t) / _SCALE if dtype == torch.float64 else results[0]
        total, size = scaled(rules.finite), scaled(lambda t: rules.finite(t).abs()).abs()
        limit *= _SCALE / (self.tape.terms_of(step) if step.name == "mean" else 1)
        return [_choose(result, (size + total) / 2 > limit, (size - total) / 2 > limit, how)]


def overflowing_replays(tape: Tape, inputs: Sequence[Any]) -> Iterator[Replay]:
    """Replays with no noise whose sums overflow wherever they can. Their NaNs are right ones."""
    if any(map(_can_overflow, tape.steps)):
        for how in (Overflow.NAN, Overflow.UP, Overflow.DOWN):
            replay = _Overflowing(tape, inputs, torch.float64)
            replay.how = how
            yield replay


class Jitter(_Overflowing):
    """One sample of what a correct kernel might compute, with each op's result moved at random.

    Two samples with one ``pair`` number and opposite ``direction`` err in opposite ways, and the
    same numbers always give the same sample.

    In most pairs every element errs on its own. In every third, all elements of an op err the same
    way, as equal values do, and a random subset of eager's 16-bit roundings really happens.

    In pair 0 and in those third pairs, one sample flushes every denormal and the other none; in the
    rest each op has a coin. In odd pairs a sum overflows where some order of its terms would.
    """

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        wide: torch.dtype,
        signs: Signs,
        pair: int,
        direction: int,
    ) -> None:
        self._signs, self._pair, self._direction = signs, pair, direction
        self._dice = random.Random(pair)
        self._coherent = pair % 3 == 2
        chosen = {p for p in tape.rounding_points if (self._dice.random() < 0.5) == (direction > 0)}
        super().__init__(tape, inputs, wide, chosen)

    def round(self, point: RoundingPoint, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        steps = self.tape.steps
        if point[0] < len(steps) and steps[point[0]].name in ("eq", "ne"):
            # Noise would make equal values differ, so round both sides or neither.
            first = min(other for other in self.tape.rounding_points if other[0] == point[0])
            return tensor.to(dtype).to(tensor.dtype) if first in self.roundings else tensor
        if self._coherent:
            return super().round(point, tensor, dtype)
        limits = torch.finfo(dtype)
        binade = torch.exp2(tensor.abs().clamp(min=limits.tiny).log2().floor())
        amount = binade * (tensor.to(dtype) != tensor) * (limits.eps / 2)
        return _with_zeros_of(tensor, self._shift(tensor, amount))

    def widen(self, tensor: Tensor) -> Tensor:
        keeps_denormals = self.wide == torch.float64 and self._direction < 0
        if keeps_denormals and _can_err(tensor) and tensor.dtype in (torch.float32, torch.bfloat16):
            return _widened_exactly(tensor)
        return super().widen(tensor)

    def compute(self, step: TapeStep, operands: Values) -> list[Tensor]:
        rule = rule_of(step)
        if step.kind is OpKind.CAST and self.tape.values[step.results[0]].dtype in _WIDE_TYPES:
            operands = {slot: self.widen(tensor) for slot, tensor in operands.items()}
        operands = self._with_other_nans(step, rule, self._flushed(step, rule, operands))
        if picks(step, self.tape) and not step.option("stable"):
            return self._picked_in_any_order(step, operands[step.reads[0]])
        if rule.fixed_point:
            return [self._rounded_once(step, operands[step.reads[0]])]
        if step.kind in (OpKind.FORMULA, OpKind.OPAQUE) and not rule.exact:
            operands = {slot: self._with_error(step, slot, t) for slot, t in operands.items()}
        results = super().compute(step, operands)
        if step.kind in (OpKind.VIEW, OpKind.MOVE, OpKind.EMPTY, OpKind.DISCRETE):
            return results
        if step.kind is OpKind.BOUNDED:
            return [self._shift(results[0], operands[step.args[1].name])]
        if rule.has_slack:
            results = super().compute(step, operands | self._slackened(step, operands, results[0]))
        if step.kind is OpKind.MOMENTS and results[0].numel() and operands[step.reads[0]].numel():
            errors = _moment_errors(step, self.tape, operands[step.reads[0]], results[0])
            return [self._shift(*pair) for pair in zip(results, errors, strict=False)]
        pairs = zip(step.results, results, strict=True)
        return [self._disturbed(step, operands, *pair) for pair in pairs]

    def _picked_in_any_order(self, step: TapeStep, keys: Tensor) -> list[Tensor]:
        """The step's results with its ties broken in a random order."""
        rows, dim = (keys.reshape(-1), 0) if (own := step.option("dim")) is None else (keys, own)
        generator = torch.Generator().manual_seed(self._dice.getrandbits(32))
        order = torch.randperm(rows.size(dim), generator=generator, device="cpu").to(keys.device)
        shuffled = rows.index_select(dim, order).reshape(keys.shape)
        *values, index = super().compute(step, {step.reads[0]: shuffled})
        return [*values, order[index]]

    def _flushed(self, step: TapeStep, rule: OpRule, operands: Values) -> Values:
        """The operands as arithmetic may read them. A copy keeps its denormals."""
        if step.kind is OpKind.CAST:
            dtypes = (self.tape.values[slot].dtype for slot in (step.reads[0], step.results[0]))
            is_copy = len(set(dtypes)) == 1
        else:
            is_copy = step.kind in (OpKind.VIEW, OpKind.MOVE, OpKind.EMPTY) and not rule.compares
        if is_copy or (step.kind is OpKind.MOVE and step.writes):
            return operands
        coin = self._coherent or not self._pair or self._dice.random() < 0.5
        if coin != (self._direction > 0):
            return operands
        reals = [slot for slot, t in operands.items() if _can_err(t) and t.is_floating_point()]
        return operands | {s: _flushed(operands[s], self.tape.values[s].dtype) for s in reals}

    def _with_other_nans(self, step: TapeStep, rule: OpRule, operands: Values) -> Values:
        """For a step that shows a NaN's bits. Those of a NaN that is only copied are its own."""
        is_bitcast = step.kind is OpKind.VIEW and step.option("dtype") is not None
        leaf = step.args[0 if is_bitcast else -1] if is_bitcast or rule.shows_sign else None
        if type(leaf) is not NameRef:
            return operands
        tensor, value = operands[leaf.name], self.tape.values[leaf.name]
        all_ones, negative = self._dice.random() < 0.5, self._noise(tensor) * self._direction < 0
        is_shared = is_bitcast and value.storage in self.tape.written
        if is_shared or not (_can_err(tensor) and tensor.is_floating_point()):
            return operands
        if not (tensor.isnan().any() and self.tape.may_vary(leaf.name)):
            return operands
        tensor = tensor.to(value.dtype) if is_bitcast else tensor
        return operands | {leaf.name: _with_other_nans(tensor, negative, all_ones)}

    def _slackened(self, step: TapeStep, operands: Values, result: Tensor) -> Values:
        """A remainder's dividend off by its slack, or for a Python number the divisor, as much."""
        dividend, divisor = step.bind(operands)[0][:2]
        unit = rules.unit(self.tape.values[step.results[0]].dtype)
        slack = rules.remainder_slack(dividend, divisor, result, unit)
        if isinstance(dividend, Tensor):
            return {step.args[0].name: self._shift(dividend.to(result.dtype), slack)}
        amount = slack * divisor.abs() / abs(dividend)
        return {step.args[1].name: self._shift(divisor.to(result.dtype), amount)}

    def _rounded_once(self, step: TapeStep, source: Tensor) -> Tensor:
        """An op on integers, computed in floats and rounded up or down."""
        (exact,) = self.call(step, {step.reads[0]: source.float()})
        moved, limits = self._shift(exact, exact.new_full((), 0.5)), torch.iinfo(source.dtype)
        return moved.round().clamp(limits.min, limits.max).to(source.dtype)

    def overflow(self) -> Overflow:
        if self._pair % 2 == 0:
            return Overflow.NONE
        if self._pair >= _PAIRS_OVERFLOWING_ALIKE:
            return list(Overflow)[(self._dice.randrange(4) + 2 * (self._direction > 0)) % 4]
        if self._pair == 1:
            return Overflow.UP if self._direction > 0 else Overflow.DOWN
        return Overflow.NAN if self._direction > 0 else Overflow.NONE

    def _disturbed(self, step: TapeStep, operands: Values, slot: int, result: Tensor) -> Tensor:
        if not _can_err(result):
            return result
        unit = rules.unit(dtype := self.tape.values[slot].dtype)
        single = unit == rules.unit(torch.float32)
        if step.kind in (OpKind.CAST, OpKind.ROUNDED):
            if step.kind is OpKind.CAST and not self._loses_bits(step):
                return result
            moved = self._scale(result, rules.ROUNDED * unit)
            if self.wide == torch.float64 and single and not result.is_complex():
                moved = torch.where(result.float() == result, result, moved)  # nothing to round
        elif step.kind is OpKind.SUM:
            if not all(operand.numel() for operand in operands.values()):
                return result
            error = self._sum_error(step, operands, result)
            if dtype == torch.float64:  # the terms' magnitudes may add up to more than it holds
                largest = rules.FUNCTION * unit * torch.finfo(dtype).max
                error = error.nan_to_num(largest, largest)
            moved = self._shift(result, error)
        elif step.kind is OpKind.OPAQUE:
            moved = self._shift(result, self._opaque_error(step, result, dtype))
        else:
            error = unit * _pointwise_units(rule_of(step), operands, result)
            if step.kind is OpKind.FORMULA:
                error += result.abs().clamp(max=rules.tiny(dtype))  # it may flush on the way
            moved = self._shift(result, error)
        moved = self._limit_range(moved) if single else moved
        # The sign of a zero that a sum or a formula gives depends on how that is written. In a
        # graph that goes for any op, since passes fold `x * 0`.
        is_one_op = step.kind not in (OpKind.SUM, OpKind.OPAQUE, OpKind.FORMULA)
        return _with_zeros_of(result, moved) if is_one_op and not self.tape.of_graph else moved

    def _loses_bits(self, step: TapeStep) -> bool:
        old, new = (self.tape.values[slot].dtype for slot in (step.reads[0], step.results[0]))
        return old.itemsize >= 4 and (not old.is_floating_point or old.itemsize > new.itemsize > 2)

    def _with_error(self, step: TapeStep, slot: int, operand: Tensor) -> Tensor:
        """An operand of a formula or a library op, off by as much as explains the op's insides."""
        unit = rules.unit(self.tape.values[slot].dtype)
        if step.kind is OpKind.FORMULA and not rule_of(step).cancels:
            return self._scale(operand, 2 * rules.ROUNDED * unit)
        # Operands off by sqrt(n) units move a dot product as its n partial sums do.
        own = rules.library_units(self.tape.terms_of(step) if step.kind is OpKind.OPAQUE else 1)
        return self._scale(operand, max(own * unit, self.tape.operand_unit(step, slot)))

    def _sum_error(self, step: TapeStep, operands: Values, result: Tensor) -> Tensor:
        """The error that a sum, cumsum, pool or scatter-add may have at each element."""
        dtype = self.tape.values[step.results[0]].dtype
        unit, terms = rules.unit(dtype), self.tape.terms_of(step)
        if step.name in REDUCTIONS:
            rows = rules.rows_of(step, operands[step.reads[0]])
            error = _row_error(rows.abs() if rows.is_complex() else rows.to(result.dtype), unit)
            error += rows.abs().clamp(max=rules.tiny(dtype)).sum(-1)  # partial sums may be flushed
            return error.view(result.shape) / (terms if step.name == "mean" else 1)
        floats = {slot: t for slot, t in operands.items() if self.tape.values[slot].continuous}

        def of_operands(change: Callable[[Tensor], Tensor]) -> Tensor:
            changed = {slot: change(tensor).to(tensor.dtype) for slot, tensor in floats.items()}
            return self.call(step, operands | changed)[0].abs()

        count = result.real.new_tensor(terms)
        if step.name in SCATTERS:
            count = (of_operands(lambda tensor: tensor != 0) - 1).clamp(min=0)
            if dtype in HALF_TYPES:
                unit = torch.finfo(dtype).eps / 2  # an atomic add rounds every time
        # Equal terms all round the same way, and then the error grows with their number: each
        # addition loses up to a quarter of a unit of a partial sum, which is half of the result on
        # average. The other amounts are those of `rules.sum_units`, for each element's own count.
        of_result = count.sqrt() / 2 + count.clamp(max=rules.OPAQUE_TERMS) / 8
        size = of_operands(torch.abs)
        flushed = torch.minimum(size, count.to(size.dtype) * rules.tiny(dtype))
        return unit * (size * count.clamp(max=1.5) + of_result * result.abs()) + flushed

    def _opaque_error(self, step: TapeStep, result: Tensor, dtype: torch.dtype) -> Tensor:
        terms, unit, size = self.tape.terms_of(step), rules.unit(dtype), result.abs()
        own = rules.library_units(terms) * unit
        # Half of the drift in `_sum_error`, which holds for two accumulators or more.
        drift = min(terms, rules.OPAQUE_TERMS) / 16 * unit if step.name in MATMULS else 0.0
        coarse = rules.reduced_precision(step, result.device) if dtype == torch.float32 else 0.0
        if dtype in HALF_TYPES and step.name not in MATMULS and not self.tape.in_float32:
            coarse = torch.finfo(dtype).eps / 2
        error = size * max(own + drift, coarse)
        error += size.clamp(max=terms * rules.tiny(dtype))  # products may be flushed
        if short := self.tape.short_accumulator(step):
            error += (size + _mean_nearby(size, 1)) * short
        if (rule := rule_of(step)).log_of_sum:
            return error + own
        if self._coherent and rule.centres:
            # It subtracts a mean whose terms may all round alike, so a whole channel shifts
            # by the drift of `_sum_error`.
            return error + _mean_nearby(size, 1) * (own + terms / 8 * unit)
        # A fused backward, such as a softmax's, mixes each row.
        return error + _mean_nearby(size, 2 if rule.mixes else int(takes_gradient(step.op))) * own

    def _limit_range(self, tensor: Tensor) -> Tensor:
        """Overflow as float32 does, and lose the digits that its denormals lack."""
        if not self._coherent or tensor.is_complex():
            return tensor
        limit = 2 * torch.finfo(torch.float32).max
        tensor = torch.where(tensor.abs() > limit, tensor * math.inf, tensor)
        return _underflowed(tensor) if tensor.dtype == torch.float64 else tensor

    def _scale(self, tensor: Tensor, relative: float) -> Tensor:
        if not _can_err(tensor):
            return tensor
        if tensor.is_complex():
            return self._shift(tensor, tensor.abs() * relative)
        factor = self._noise(tensor).to(tensor.dtype) * (relative * self._amplitude())
        return tensor * factor.add_(1)

    def _shift(self, tensor: Tensor, amount: Tensor) -> Tensor:
        noise = self._noise(tensor)
        if tensor.is_complex():
            noise = torch.complex(noise, self._noise(tensor))
        return torch.addcmul(tensor, rules.finite(amount), noise, value=self._amplitude())

    def _amplitude(self) -> float:
        if self._coherent or self._pair < _PAIRS_AT_FULL_SIZE:
            return self._direction
        return self._direction * self._dice.uniform(0.75, 1)

    def _noise(self, tensor: Tensor) -> Tensor:
        if not self._coherent:
            return self._signs.like(tensor, self._dice)
        return tensor.new_full((), self._dice.choice((-1, 1)), dtype=torch.float32)


def picks(step: TapeStep, tape: Tape) -> bool:
    """Whether the step gives the indices of values that it picked."""
    return (
        step.name in rules.PICKERS
        and not step.writes
        and (step.name in ("argmax", "argmin") or len(step.results) == 2)
        and tape.values[step.reads[0]].numel > 1
    )


def _mean_nearby(size: Tensor, dims: int) -> Tensor | float:
    """The mean over each element's own row or plane. A vector, such as a bias, has no rows."""
    if not dims or (dims == 1 and size.dim() < 2):
        return 0.0
    return rules.finite(size).mean(list(range(size.dim()))[-dims:], keepdim=True)


def _with_zeros_of(exact: Tensor, moved: Tensor) -> Tensor:
    """Adding no error at all must not turn -0.0 into 0.0, which `signbit` would show."""
    return torch.where(moved == exact, exact, moved)


def _can_err(tensor: Tensor) -> bool:
    continuous = tensor.is_floating_point() or tensor.is_complex()
    return continuous and tensor.element_size() > 1 and tensor.layout == torch.strided


def _pointwise_units(rule: OpRule, operands: Values, result: Tensor) -> Tensor:
    """The error of a function or a formula, in units."""
    size = result.abs()
    error = size * rules.FUNCTION
    if rule.floor and (floor := rule.floor(result)) is not None:
        error = error + floor
    if rule.through_exp is not None:
        error = error + rules.finite(size * (size + rule.through_exp).log().abs())
    if rule.cancels:
        sizes = [t.abs() for t in operands.values() if t.shape == result.shape and _can_err(t)]
        error = error + rules.FUNCTION * sum(sizes[:1])
    return error


def _moment_errors(step: TapeStep, tape: Tape, source: Tensor, variance: Tensor) -> list[Tensor]:
    """The errors of the variance and the mean, by Welford's algorithm or in two passes."""
    dtype = tape.values[step.results[0]].dtype
    unit, tiny = rules.unit(dtype), rules.tiny(dtype)
    rows = rules.rows_of(step, source.abs() if source.is_complex() else source)
    terms = rows.size(-1)
    mean = rows.mean(-1)
    squares = (rows - mean[:, None]).square()
    of_mean = _row_error(rows, unit) / terms + rules.FUNCTION * unit * mean.abs()
    # Welford's algorithm adds each deviation's share of the mean, and that may be flushed.
    of_mean += rows.abs().amax(-1).clamp(max=terms * tiny)
    # Welford's running mean is off by a unit or so of itself, and that meets each deviation.
    of_variance = (
        _row_error(squares, unit) / terms
        + rules.FUNCTION * unit * variance.flatten()
        + 2 * unit * mean.abs() * squares.mean(-1).sqrt()
        + of_mean.square()
        + squares.clamp(max=tiny).mean(-1)
    )
    return [of_variance.view(variance.shape), of_mean.view(variance.shape)]


def _row_error(rows: Tensor, unit: float) -> Tensor:
    terms = rows.size(-1)
    of_magnitudes, of_partials = rules.sum_units(terms)
    partial = rows.cumsum(-1).abs().amax(-1)
    error = unit * (of_magnitudes * rows.abs().sum(-1) + of_partials * partial)
    return error + _drift(rows, partial * min(1, rules.LONGEST_RUN / terms), unit)


def _drift(rows: Tensor, partial: Tensor, unit: float) -> Tensor:
    """The error of adding terms that round alike, such as 4,000 times 0.1.

    An accumulator is a multiple of its own spacing, so each addition loses what the term has beyond
    a multiple of that. These losses cancel for random terms and add up for repeated ones. Summing
    them gives the worst case where it is real, and costs other data no sensitivity.
    """
    spacing = torch.exp2(partial.log2().floor())[:, None] * unit
    drift = torch.zeros_like(partial)
    for _ in range(_BINADES):
        lost = rows - (rows / spacing).round() * spacing
        drift = torch.maximum(drift, rules.finite(lost.sum(-1).abs()))
        spacing = spacing / 2
    return drift


def _flushed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """With a zero of its own sign for a denormal of the type that ``dtype`` is computed in."""
    greatest_denormal = rules.tiny(dtype) * (1 - rules.unit(dtype) / 2)
    return torch.hardshrink(tensor, greatest_denormal).copysign(tensor)


def _underflowed(tensor: Tensor) -> Tensor:
    """A float64 tensor with float32's denormals rounded to the few digits that they have."""
    small = tensor - _flushed(tensor, torch.float32)
    spacing = rules.tiny(torch.float32) * rules.unit(torch.float32)
    return tensor + rules.finite((small / spacing).round() * spacing - small)


def _widened_exactly(tensor: Tensor) -> Tensor:
    """A float32 or bfloat16 tensor as float64, even on threads that read denormals as zero."""
    bits = tensor.resolve_neg().float().view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    is_denormal = (magnitude < 0x800000) & (magnitude > 0)
    if not is_denormal.any():
        return tensor.double()
    exact = magnitude.double() * torch.where(bits < 0, -1, 1) * 2.0**-149
    return tensor.double().copy_(torch.where(is_denormal, exact, tensor.double()))


def _with_other_nans(tensor: Tensor, negative: Tensor, all_ones: bool) -> Tensor:
    """With these signs for its NaNs. A CPU's NaN has one bit of payload, and CUDA's has all."""
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    limits = torch.iinfo(integer)
    quiet = torch.tensor(math.nan, dtype=tensor.dtype, device="cpu").view(integer).item()
    pattern = limits.max if all_ones else int(quiet) & limits.max
    nans = torch.where(negative, pattern + limits.min, pattern).to(integer)
    changed = tensor.clone()
    changed.view(integer).copy_(torch.where(tensor.isnan(), nans, changed.view(integer)))
    return changed


def _can_overflow(step: TapeStep) -> bool:
    """Whether the order of the step's terms or factors can decide that it overflows."""
    is_sum = step.kind is OpKind.SUM and step.name in _SUMS
    return is_sum or step.kind is OpKind.MOMENTS or step.name in MATMULS or step.name in _PRODUCTS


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


def _overflowed_product(
    step: TapeStep, factors: Tensor, result: Tensor, limit: float, how: Overflow
) -> Tensor:
    """The large factors overflow, and that infinity may then meet a zero.

    A reduction may group any factors, and a scan only neighbours.
    """
    sizes, dim = factors.abs().double(), step.option("dim")
    if how is Overflow.NONE or not sizes.dim():
        return result
    if step.name == "prod":
        rows = rules.rows_of(step, sizes)
        large = rows.clamp(min=1).prod(-1).view(result.shape)
        small = rows.clamp(max=1).prod(-1).view(result.shape)
    else:
        # No run of finite factors makes up for a zero, which has this for its logarithm.
        logs = sizes.log().clamp(min=-1e6).cumsum(dim)
        large = (logs - logs.cummin(dim).values.clamp(max=0)).cummax(dim).values.exp()
        small = (logs - logs.cummax(dim).values.clamp(min=0)).cummin(dim).values.exp()
    if how is Overflow.NAN:
        return result.masked_fill((large > limit) & (small < 1 / limit), math.nan)
    return torch.where((large > limit) & (result != 0), result * math.inf, result)


def _overflowed_moments(
    step: TapeStep, source: Tensor, results: list[Tensor], limit: float, how: Overflow
) -> list[Tensor]:
    """Two passes overflow in the sum or in the squares, and Welford's algorithm in a difference.

    Either may then subtract one infinity from another, or multiply one by a weight of zero.
    """
    rows, shape = rules.rows_of(step, source), results[0].shape
    up, down = (((sign * rows).clamp(min=0).sum(-1) > limit).view(shape) for sign in (1, -1))
    span = (rows.amax(-1) - rows.amin(-1)).view(shape)
    squares = (rows - rows.mean(-1, keepdim=True)).square().sum(-1).view(shape)
    wild = (up | down | (span.square() > limit) | (squares > limit)) & span.isfinite()
    variance = _choose(results[0], wild, wild & (how is Overflow.NAN), how)
    apart = (span > limit) & span.isfinite()
    return [variance, *(_choose(mean, up | apart, down | apart, how) for mean in results[1:])]
