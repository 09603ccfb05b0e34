"""A float32 replay that carries an estimate of each value's rounding error along.

It only ever passes an element. It grants about half of what the envelope would, each element by its
own operands, and where `rules.py` has no way to carry an error through an op it grants less. An
error is a constant times the value for as long as possible, which costs nothing; only cancellation
makes it a tensor. No rule branches on the data, so the whole replay can be traced into a program.

A step that jumps (`round`, `>`, a cast to int8) has no small error: it is right, or it flips. From
such a step on, the replay also computes each value as it would be if every possible flip happened,
and an output may lie between the two.

`Estimate` is for one kernel, and `Spread` for a stretch of a graph. `estimate_of` chooses.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.comparing import Band, plain
from ..base.copies import same_view, whole_storage
from ..trace import ops, rules
from ..trace.asserts import may_assert
from ..trace.graph_trace import NameRef
from ..trace.ops import BY_ADDRESS, EXACT_KINDS, MATMULS, SCATTERS, OpKind
from ..trace.rules import Carry, rule_of
from ..trace.tape import SCALARS, RoundingPoint, Tape, TapeStep, round_scalar
from .replay import Replay, Values, is_real_and_dense

# Independent errors add up as squares. Three standard deviations of their sum are granted.
_DEVIATIONS = 3
# The envelope grants a flip only if a sample makes it, and few samples err the same way in every
# op, as the estimate assumes. So only this share of an error counts towards crossing a threshold.
_REACH = 0.5
# The band around the middle of a flip, as a share of the jump. Half would just reach both values;
# the rest is for the rounding of the flipped one. The envelope, which doubles its range, has 1.
_FLIP_RADIUS = 0.625
# The terms taken to meet in one element of a scatter, since counting them takes a pass. Too few
# only leave an element to the envelope, which does count.
_SCATTERED_TERMS = 16

# Where an error tensor arises: at a step, by its index, or at a rounding.
Source = int | RoundingPoint

_REORDERED = (OpKind.SUM, OpKind.MOMENTS, OpKind.BOUNDED)

# The envelope grants twice the spread of its samples, and so does `Spread`.
_SPREADS = 2
# Errors are this much larger while they are squared, or float32 would lose those below 1e-19.
# It is the inverse of float32's rounding error, so an error squares wherever its value does.
_LIFT = 2.0**24
# A GPU adds the terms of a 16-bit scatter by atomics. A rounding error is uniform, so its variance
# is a third of the worst error's square.
_ATOMIC_SHARE = 1 / 3
_WIDE = (torch.float32, torch.float64)


class Error(NamedTuple):
    """``relative * |value| + absolute``; the tensor broadcasts to the value's shape."""

    relative: float = 0.0
    absolute: Tensor | None = None


# By slot, and by rounding for an operand that the current step reads rounded.
_Errors = dict[int | RoundingPoint, Error]


class Estimate(Replay):
    """A float32 replay of one kernel's tape, which gives a band of right values for each output.

    Each value has an `Error` beside it, which a `_Carrier` works out from those of its operands.
    For `(x + 1e6) - 1e6`, the sum is off by a unit of itself, and the difference inherits that as
    an absolute error of 0.12. The replay makes just the 16-bit `roundings` that it is given.

    A ``muted`` source passes no error tensor on, which saves work and only grants less.

    The steps that lead to a jump carry a second, strict error, which only jumps read. It is never
    muted unless the jump is, since the next launch will flip another element for another reason.
    And it is zero for an element that has no error, such as a clamped one, which must not flip.
    """

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        roundings: Collection[RoundingPoint] = (),
        muted: Collection[Source] = (),
    ) -> None:
        super().__init__(tape, inputs, torch.float32, roundings)
        self._muted = muted
        self._jumps = {step.index for step in tape.steps if _is_jump(step, tape)}
        jumping = (tape.steps[index].results[0] for index in self._jumps if index not in muted)
        self._before_jumps = {step.index for step in tape.needed_for(jumping)}
        self._sources: list[Source] = []
        self._may_flip: dict[Source, Tensor] = {}
        self._errors: _Errors = {}
        self._strict: _Errors = {}
        self._flipped: dict[int | RoundingPoint, Tensor] = {}

    @property
    def sources(self) -> list[Source]:
        """What is worth trying to mute, once the replay has run.

        A kernel adds in another order than the replay. So a jump after a sum, where this launch
        could have flipped, will flip in some launch soon, and is not offered.
        """
        return [s for s in self._sources if s not in self._may_flip or not self._may_flip[s]]

    def bands(self) -> list[Band]:
        end, outputs = len(self.tape.steps), zip(self.tape.outputs, self.run(), strict=True)
        return [self._band(t, self.error_at(end, s), self._flip(end, s)) for s, t in outputs]

    def forget(self, slot: int) -> None:
        super().forget(slot)
        self._drop(slot)

    def round(self, point: RoundingPoint, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        rounded = super().round(point, tensor, dtype)
        if point not in self.roundings:
            return rounded
        inherited = self.error_at(-1, point[1])
        self._errors[point] = self._strict[point] = Error()
        # One correctly rounded op gives every kernel the same bits. Sums and products of
        # 16-bit values often lie exactly on a tie, and do not flip.
        certain = inherited == Error(rules.ROUNDED * rules.unit(torch.float32))
        error = None if certain or point in self._muted else _Carrier.total(tensor, inherited)
        if error is not None:
            # Nearly always none; a whole step where the value is that close to a tie.
            flip = (tensor + error).to(dtype) - (tensor - error).to(dtype)
            self._errors[point] = Error(0.0, flip.to(tensor.dtype))
            self._sources.append(point)
        others = [self._flipped[point[1]]] if point[1] in self._flipped else []
        error = _Carrier.total(tensor, self.error_at(-1, point[1], is_strict=True))
        if error is not None and point[0] in self._before_jumps:
            others += _within_reach(tensor, error)
        if others:
            others = [other.to(dtype).to(tensor.dtype) for other in others]
            self._flipped[point] = _first_other(rounded, others)
        return rounded

    def compute(self, step: TapeStep, operands: Values) -> list[Tensor]:
        results = self.evaluate(step, operands)
        made: list[Error] = []
        strict: list[Error] = []
        flipped: list[Tensor] = []
        if all(t.numel() and not t.is_complex() for t in (*results, *operands.values())):
            flipped = self._carry_flips(step, operands)
            if step.index in self._jumps:
                results, flipped = self._jump(step, operands, results[0], flipped)
            elif results[0].dtype in _WIDE:
                made = self._unless_muted(step, _Carrier(self, step, operands).errors_of(results))
                if step.index in self._before_jumps:
                    strict = _Carrier(self, step, operands, is_strict=True).errors_of(results)
        for slot in step.reads:
            self._drop((step.index, slot))
        if step.writes:
            self._note_writes(step, made)
        self._errors.update(zip(step.results, made, strict=False))
        self._strict.update(zip(step.results, strict, strict=False))
        self._note_flips(step, flipped)
        return results

    def evaluate(self, step: TapeStep, operands: Values) -> list[Tensor]:
        """The step's results for these operands, with no errors."""
        return _two_pass_moments(step, operands) or super().compute(step, operands)

    def error_at(self, index: int, slot: int, is_strict: bool = False) -> Error:
        """The error of a slot as the step with this index reads it; with -1, as it was made."""
        errors = self._strict if is_strict else self._errors
        return errors.get((index, slot)) or errors.get(slot) or Error()

    def _note_flips(self, step: TapeStep, flipped: list[Tensor]) -> None:
        for slot, tensor in zip(step.results, flipped, strict=False):
            is_view, value = step.kind is OpKind.VIEW, self.tape.values[slot]
            self._flipped[slot] = tensor if is_view else self._conform(tensor, value)

    def _drop(self, key: int | RoundingPoint) -> None:
        for known in (self._errors, self._strict, self._flipped):
            known.pop(key, None)

    def _flip(self, index: int, slot: int) -> Tensor | None:
        return self._flipped.get((index, slot), self._flipped.get(slot))

    def _unless_muted(self, step: TapeStep, made: list[Error]) -> list[Error]:
        if step.index in self._muted:
            return [Error(error.relative) for error in made]
        is_rerun = rule_of(step).carry in (Carry.FINITE_DIFFERENCE, Carry.PICKS)
        costly = is_rerun or step.kind not in EXACT_KINDS
        if costly and any(error.absolute is not None for error in made):
            self._sources.append(step.index)
        return made

    def _note_writes(self, step: TapeStep, made: list[Error]) -> None:
        """What was known of single elements no longer holds for any view of that memory."""
        overwritten = {self.tape.values[slot].storage for slot in step.writes}
        for slot in self.tensors:
            if self.tape.values[slot].storage in overwritten:
                error = self._errors.get(slot)
                self._drop(slot)
                if error is not None:
                    self._errors[slot] = Error(max([error.relative, *(e.relative for e in made)]))

    def _carry_flips(self, step: TapeStep, operands: Values) -> list[Tensor]:
        """The step's results if the flips before it happen; none if that is not safe to tell."""
        flips = {s: flip for s in step.reads if (flip := self._flip(step.index, s)) is not None}
        if not flips or step.writes or self.tape.reads_past_views:
            return []
        if step.kind in (OpKind.OPAQUE, OpKind.EMPTY) or rule_of(step).carry is Carry.EQUATES:
            return []
        if may_assert(step.op) and not all(flip.is_floating_point() for flip in flips.values()):
            return []  # a flipped index may be out of range
        flips = {slot: flip.to(operands[slot].dtype) for slot, flip in flips.items()}
        flipped = self.evaluate(step, operands | flips)
        if step.kind is OpKind.DISCRETE and step.index not in self._jumps:
            # An index between two right ones is not right.
            return flipped[:1] if flipped[0].is_floating_point() else []
        return flipped

    def _jump(
        self, step: TapeStep, operands: Values, result: Tensor, carried: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The result, and the result with the flips before the step and its own."""
        if step.index in self._muted:
            return [result], carried
        self._sources.append(step.index)
        ends = _Carrier(self, step, operands, is_strict=True).results_within_reach()
        if not (carried or ends):
            return [result], []
        if ends and rule_of(step).both_ways:
            result = torch.where(result == 0, ends[1], result)  # so that the two span the zero
        flipped = _first_other(result, [*carried, *ends])
        if any(before.kind in _REORDERED for before in self.tape.needed_for(step.results)):
            self._may_flip[step.index] = (_bits(flipped) != _bits(result)).any()
        return [result], [flipped]

    def _band(self, value: Tensor, error: Error, flipped: Tensor | None) -> Band:
        relative, absolute = error if value.dtype in _WIDE else Error()
        absolute = None if absolute is None else rules.finite(absolute)
        if flipped is None:
            return Band(value, relative, absolute)
        is_float, size = value.is_floating_point(), value.element_size()
        dtype = torch.float64 if size == 8 or (size == 4 and not is_float) else torch.float32
        value = plain(value).to(dtype)
        jump = rules.finite(plain(flipped).to(dtype) - value)
        if size == 8 and not is_float:
            self.alarms.append(value.abs().max() > 2.0**52)  # float64 cannot tell neighbours apart
        radius = jump.abs() * (_FLIP_RADIUS if is_float else 0.5)
        return Band(torch.add(value, jump, alpha=0.5), relative, _Carrier.plus(absolute, radius))


class _Carrier:
    """The errors of one step's results from those of its operands, by its `Carry`.

    Errors add up as they are. A subclass may add them in another way, and have more rules.
    """

    reach = _REACH
    writes_in_place = True  # whether calling a step again would change an operand that it writes
    both = staticmethod(operator.add)  # two relative errors together

    def __init__(
        self, replay: Estimate, step: TapeStep, operands: Values, is_strict: bool = False
    ) -> None:
        self._replay, self._step, self._operands = replay, step, operands
        self._errors = {slot: replay.error_at(step.index, slot, is_strict) for slot in step.reads}
        self._tape, self._rule, self._is_strict = replay.tape, rule_of(step), is_strict
        self._unit = rules.unit(self._tape.values[step.results[0]].dtype)
        self._floats = [slot for slot, tensor in operands.items() if tensor.is_floating_point()]

    def errors_of(self, results: list[Tensor]) -> list[Error]:
        step, rule, result = self._step, self._rule, results[0]
        if step.kind in EXACT_KINDS:
            return self._moved(results)
        if step.kind is OpKind.MOMENTS:
            return self._moments(results)
        own = Error(rules.FUNCTION * self._unit)
        if len(results) > 1 or ops.is_foreach(step.op):
            return [own] * len(results)
        if step.kind is OpKind.BOUNDED:
            (_, of_center), (radius, _) = self._argument(0), self._argument(1)
            return [Error(of_center.relative, self.plus(of_center.absolute, radius))]
        method = _METHODS.get(rule.carry)
        error = own if method is None else method(self, result)
        if rule.floor and (floor := rule.floor(result)) is not None:
            error = Error(error.relative, self.plus(error.absolute, floor * self._unit))
        return [error]

    @staticmethod
    def plus(first: Tensor | None, second: Tensor | None) -> Any:
        """Two absolute errors together."""
        return second if first is None else first if second is None else first + second

    @staticmethod
    def total(value: Any, error: Error) -> Any:
        """An error as one tensor, or None if there is none."""
        if not error.relative:
            return error.absolute
        if error.absolute is None:
            return value.abs() * error.relative
        return torch.add(error.absolute, value.abs(), alpha=error.relative)

    def results_within_reach(self) -> list[Tensor]:
        """What a jump gives when its operand is at either end of its error."""
        step = self._step
        if step.writes:
            return []
        value, error = self._argument(self._rule.operand)
        leaf, amount = step.args[self._rule.operand], self.total(value, error)
        if self._rule.carry is Carry.COMPARES:
            other, of_other = self._argument(1)
            if amount is None:
                leaf, value, amount = step.args[1], other, self.total(other, of_other)
            elif (more := self.total(other, of_other)) is not None:
                # Equal values with errors are mostly one value, as in `x >= x.amax()`.
                amount = self.plus(amount, more) * (value != other)
        if amount is None:
            return []
        ends = _within_reach(value, amount, self.reach)
        if self._rule.shows_sign:  # adding no error at all must not turn -0.0 into 0.0
            ends = [torch.where(end == value, value, end) for end in ends]
        return [self._replay.evaluate(step, self._operands | {leaf.name: end})[0] for end in ends]

    def _argument(self, position: int) -> tuple[Any, Error]:
        leaf = self._step.args[position]
        if type(leaf) is NameRef:
            return self._operands[leaf.name], self._errors[leaf.name]
        return leaf, Error()

    def _moved(self, results: list[Tensor]) -> list[Error]:
        """For the ops that make no error of their own."""
        step, carry = self._step, self._rule.carry
        if step.kind is OpKind.VIEW and step.reads:
            return self._viewed(results)
        if carry in (Carry.NOTHING, Carry.EQUATES, Carry.JUMPS) or not step.reads:
            return []
        if carry is Carry.SAME:
            relative, absolute = self._argument(self._rule.operand)[1]
            return [Error(relative, None if absolute is None else absolute.to(results[0].device))]
        errors = self._errors
        if self._is_strict and carry is not Carry.PICKS:
            # A relative error would spread to the elements that come from an exact operand.
            errors = {s: Error(0.0, self.total(self._operands[s], e)) for s, e in errors.items()}
        relative = max(error.relative for error in errors.values())
        known = {slot: e.absolute for slot, e in errors.items() if e.absolute is not None}
        moved: Sequence[Tensor | None]
        if not known or (step.writes and self.writes_in_place) or step.name in BY_ADDRESS:
            moved = [None] * len(results)
        elif carry is Carry.REARRANGES:
            moved = self._on(known)
        elif carry is Carry.CLIPS:
            left = [own - (results[0] - self._operands[s]).abs() for s, own in known.items()]
            moved = [rules.finite(functools.reduce(torch.fmax, left).clamp(min=0))]
        elif carry is Carry.PICKS and len(results) == 2:
            moved = [self._picked(known[step.reads[0]], results[1])]
        else:
            moved = self._nudged(known, results)
        return [Error(relative, own) for own in moved[: 1 if carry is Carry.PICKS else None]]

    def _viewed(self, results: list[Tensor]) -> list[Error]:
        step, slot = self._step, self._step.reads[0]
        relative, absolute = self._errors[slot]
        if step.option("dtype"):
            return []
        if absolute is None or step.name == "expand":
            return [Error(relative, absolute)] * len(results)
        absolute = absolute.expand(self._operands[slot].shape)
        if step.name in ("view", "reshape", "_unsafe_view", "_reshape_alias"):
            return [Error(relative, absolute.reshape(results[0].shape))]
        if step.name in (*BY_ADDRESS, "_neg_view") or step.op.namespace != "aten":
            return [Error(relative)] * len(results)
        viewed = self._replay.call(step, self._operands | {slot: absolute}, widen=False)
        return [Error(relative, view) for view in viewed]

    def _on(self, floats: Values) -> list[Tensor]:
        """The op with these in place of its floating-point operands, and zeros for any others."""
        operands = dict(self._operands)
        for slot in self._floats:
            own = operands[slot]
            given = floats[slot].to(own.dtype) if slot in floats else own.new_zeros(())
            operands[slot] = given.expand(own.shape)
        return self._replay.call(self._step, operands)

    def _nudged(self, amounts: Values, results: list[Tensor]) -> list[Tensor]:
        """How far the results move when the operands do."""
        nudged = {slot: self._operands[slot] + amount for slot, amount in amounts.items()}
        moved = self._replay.call(self._step, self._operands | nudged)
        return [rules.finite((new - old).abs()) for new, old in zip(moved, results, strict=True)]

    def _picked(self, absolute: Tensor, indices: Tensor) -> Tensor | None:
        source, dim = self._operands[self._step.reads[0]], self._step.option("dim")
        if not source.dim():
            return absolute
        absolute = absolute.expand(source.shape)
        if indices.dim() == source.dim():
            return absolute.gather(dim, indices)
        return absolute.gather(dim, indices.unsqueeze(dim)).squeeze(dim)

    def _rounded(self, result: Tensor, inherited: Error) -> Error:
        """The error after one correct rounding."""
        own = rules.ROUNDED * self._unit
        if not self._is_strict or inherited.relative or self._step.kind is not OpKind.ROUNDED:
            return Error(self.both(inherited.relative, own), inherited.absolute)
        # Exact arithmetic leaves no room at a threshold: `x * 2 + 1 > 7` is false at 3.
        if inherited.absolute is not None:
            amount = inherited.absolute
            return Error(0.0, torch.addcmul(amount, result.abs(), amount.sign(), value=own))
        if result.dtype == torch.float64:
            return Error(own)
        doubled = {slot: tensor.double() for slot, tensor in self._operands.items()}
        (exact,) = self._replay.call(self._step, doubled)
        return Error(0.0, result.abs() * (exact != result) * own)

    def _added(self, result: Tensor) -> Error:
        first, (value, error) = self.total(*self._argument(0)), self._argument(1)
        if (alpha := self._step.option("alpha")) in (None, 1):
            second = self.total(value, error)
        else:
            product = Error(self.both(error.relative, rules.ROUNDED * self._unit), error.absolute)
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            second = _times(self.total(value, product), alpha) if is_float else None
        total = self.plus(first, second)
        if self._is_strict and first is not None and second is not None:
            total = _times(total, result != 0)  # as in `x - x.amax()`, where the errors cancel too
        return self._rounded(result, Error(0.0, total))

    def _multiplied(self, result: Tensor) -> Error:
        (left, of_left), (right, of_right) = self._argument(0), self._argument(1)
        relative = self.both(of_left.relative, of_right.relative)
        if self._step.kind is OpKind.ROUNDED:
            absolute = self.plus(_times(of_left.absolute, right), _times(of_right.absolute, left))
            return self._rounded(result, Error(relative, absolute))
        absolute = self.plus(of_left.absolute, _times(of_right.absolute, result))
        absolute = None if absolute is None else absolute / abs(right)
        return Error(relative + rules.FUNCTION / 2 * self._unit, absolute)

    def _fused(self, result: Tensor) -> Error:
        """`left * right * value + addend`."""
        factors = [self._argument(at) for at in range(3) if at != self._rule.operand]
        (left, of_left), (right, of_right) = factors
        relative = self.both(of_left.relative, of_right.relative) + rules.ROUNDED * self._unit
        absolute = self.plus(_times(of_left.absolute, right), _times(of_right.absolute, left))
        product = self.total(left * right, Error(relative, absolute))
        if (value := self._step.option("value")) not in (None, 1):
            product = _times(product, value)
        addend = self.total(*self._argument(self._rule.operand))
        return Error(rules.ROUNDED * self._unit, self.plus(product, addend))

    def _power(self, result: Tensor) -> Error:
        source, error = self._argument(0)
        power = self._step.args[1] if self._rule.power is None else self._rule.power
        if not isinstance(power, (int, float)):
            return self._function(result)
        slope = None if error.absolute is None else (result / source).abs() * abs(power)
        absolute = None if slope is None else rules.finite(slope * error.absolute)
        return Error(rules.FUNCTION * self._unit + abs(power) * error.relative, absolute)

    def _exponential(self, result: Tensor) -> Error:
        source, error = self._argument(0)
        exponent = self.total(source, Error(error.relative + self._unit / 2, error.absolute))
        grown = result + self._rule.through_exp if self._rule.through_exp else result
        absolute = None if exponent is None else rules.finite(exponent * grown)
        return Error(rules.FUNCTION * self._unit, absolute)

    def _function(self, result: Tensor) -> Error:
        source, error = self._argument(0)
        if self._rule.carry is Carry.FLATTENS:
            error = Error(0.0, error.absolute)
        if (amount := self.total(source, error)) is not None:
            (amount,) = self._nudged({self._step.args[0].name: amount}, [result])
        return Error(rules.FUNCTION * self._unit, amount)

    def _wrapped(self, result: Tensor) -> Error:
        dividend, error = self._argument(0)
        absolute = self.total(dividend, error)
        if self._rule.has_slack:
            slack = rules.remainder_slack(dividend, self._argument(1)[0], result, self._unit)
            absolute = self.plus(absolute, slack)
        if absolute is not None and len(self._step.args) > 1:
            absolute = absolute.clamp(max=abs(self._argument(1)[0]) / 2)
        return Error(rules.FUNCTION * self._unit, absolute)

    def _reduced(self, result: Tensor) -> Error:
        source, error = self._argument(0)
        terms, slot = self._tape.terms_of(self._step), self._step.reads[0]
        of_magnitudes, of_result = rules.sum_units(terms)
        shrink = min(1.0, _DEVIATIONS / math.sqrt(terms))
        weight = of_magnitudes * self._unit + error.relative * shrink
        absolute = self._replay.call(self._step, {slot: source.abs()})[0] * weight
        if error.absolute is not None:
            inherited = error.absolute.expand(source.shape)
            squares = self._replay.call(self._step, {slot: inherited.square()})[0]
            deviations = min(_DEVIATIONS, math.sqrt(terms))
            scale = deviations / math.sqrt(terms) if self._step.name == "mean" else deviations
            absolute = torch.add(absolute, squares.sqrt(), alpha=scale)
        return Error(of_result * self._unit + error.relative, absolute)

    def _accumulated(self, result: Tensor) -> Error:
        """A cumsum, a pool, a scatter-add or a matmul: the same op on the terms' magnitudes."""
        step = self._step
        terms = _SCATTERED_TERMS if step.name in SCATTERS else self._tape.terms_of(step)
        of_magnitudes, of_result = rules.sum_units(terms)
        relative = max(error.relative for error in self._errors.values())
        weight = of_magnitudes * self._unit + relative * min(1.0, _DEVIATIONS / math.sqrt(terms))
        absolute = self._on({s: self._operands[s].abs() for s in self._floats})[0].abs() * weight
        known = {slot: e.absolute for slot, e in self._errors.items() if e.absolute is not None}
        if known and step.name in SCATTERS:
            absolute = absolute + self._on(known)[0].abs()
        return Error(of_result * self._unit, absolute)

    def _moments(self, results: list[Tensor]) -> list[Error]:
        terms = self._tape.terms_of(self._step)
        relative = rules.library_units(terms) * self._unit
        if len(results) == 1:
            return [Error(relative)]
        deviation = results[0].sqrt() * (rules.sum_units(terms)[0] * self._unit)
        return [Error(relative, deviation * results[1].abs()), Error(relative, deviation)]


_METHODS = {
    Carry.ADDS: _Carrier._added,
    Carry.MULTIPLIES: _Carrier._multiplied,
    Carry.FUSES: _Carrier._fused,
    Carry.POWER: _Carrier._power,
    Carry.EXP: _Carrier._exponential,
    Carry.FINITE_DIFFERENCE: _Carrier._function,
    Carry.FLATTENS: _Carrier._function,
    Carry.WRAPS: _Carrier._wrapped,
    Carry.REDUCES: _Carrier._reduced,
    Carry.ACCUMULATES: _Carrier._accumulated,
}


def _is_jump(step: TapeStep, tape: Tape) -> bool:
    reads_floats = any(tape.values[slot].dtype.is_floating_point for slot in step.reads)
    if not reads_floats or len(step.results) != 1:
        return False
    if step.kind is OpKind.CAST:
        result = tape.values[step.results[0]]
        return not result.continuous or result.dtype.itemsize == 1
    return rule_of(step).carry in (Carry.JUMPS, Carry.COMPARES)


def _within_reach(value: Tensor, error: Tensor, reach: float = _REACH) -> list[Tensor]:
    error = rules.finite(error)
    return [torch.add(value, error, alpha=own) for own in (-reach, reach)]


def _first_other(value: Tensor, candidates: Sequence[Tensor]) -> Tensor:
    """For each element, the first candidate that differs from the value, if any does."""
    *earlier, other = map(_bits, candidates)
    for candidate in reversed(earlier):
        other = torch.where(candidate != _bits(value), candidate, other)
    return other if other.dtype == value.dtype else other.view(value.dtype)


def _bits(tensor: Tensor) -> Tensor:
    """Few ops take float8."""
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.view(torch.uint8) if is_float8 else tensor


def _two_pass_moments(step: TapeStep, operands: Values) -> list[Tensor] | None:
    """Eager's variance on a CPU is not vectorized, and takes ten times as long as this."""
    if step.kind is not OpKind.MOMENTS or not ops.takes(step.op, "correction") or step.writes:
        return None
    source = operands[step.reads[0]]
    if not (source.is_cpu and source.dtype == torch.float32 and source.dim() and source.numel()):
        return None
    dims = rules.reduced_dims(step, source.dim())
    terms = math.prod(source.size(dim) for dim in dims)
    if (freedom := terms - rules.correction_of(step)) <= 0:
        return None
    mean = source.sum(dims, keepdim=True) / terms
    centred = source - mean
    moments = [(centred * centred).sum(dims, keepdim=True) / freedom, mean][: len(step.results)]
    return moments if step.option("keepdim") else [moment.squeeze(dims) for moment in moments]


def _times(error: Tensor | None, factor: Any) -> Tensor | None:
    if error is None:
        return None
    return error * (factor if getattr(factor, "dtype", None) == torch.bool else abs(factor))


def has_spread(tape: Tape) -> bool:
    return tape.of_graph or tape.is_deep


def estimate_of(
    tape: Tape,
    inputs: Sequence[Any],
    roundings: Collection[RoundingPoint] = (),
    muted: Collection[Source] = (),
) -> Estimate:
    """The running error estimate that suits this tape."""
    return Spread(tape, inputs) if has_spread(tape) else Estimate(tape, inputs, roundings, muted)


class Spread(Estimate):
    """A float32 replay that makes no 16-bit rounding, and counts each as an error instead.

    One kernel makes the same few roundings at every launch, and `Estimate` is told which. A
    compiled graph is many kernels and library calls, after passes that rewrote its algebra. So here
    any of eager's roundings may happen, and each is one more independent error. Independent errors
    add up as squares. What this replay carries is therefore the spread that the envelope would find
    by sampling, in one pass where sampling takes dozens.

    A mask or an integer that may flip has its other value beside it, as in `Estimate`. Where that
    reaches a float, the jump becomes part of the float's error, so that any subset of the flips
    before a sum is allowed.
    """

    def __init__(self, tape: Tape, inputs: Sequence[Any]) -> None:
        super().__init__(tape, inputs)
        # The errors of a storage that is written to lie in one of the same layout, for all views.
        self._in_memory: Values = {}
        self._made: list[Error] = []

    def round(self, point: RoundingPoint, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        limits, (relative, absolute) = torch.finfo(dtype), self.error_at(-1, point[1])
        if dtype == torch.float16:  # its denormals are common, and evenly spaced
            spacing = (tensor != 0).to(tensor.dtype) * (limits.tiny * limits.eps / 2)
            absolute = _Independent.plus(absolute, spacing)
        self._errors[point] = Error(math.hypot(relative, limits.eps / 2), absolute)
        return tensor

    def call(self, step: TapeStep, operands: Values, widen: bool = True) -> list[Tensor]:
        if step.kind is OpKind.MOVE:
            operands = operands | {slot: operands[slot].clone() for slot in step.writes}
        return super().call(step, operands, widen)

    def compute(self, step: TapeStep, operands: Values) -> list[Tensor]:
        results, self._made = self.evaluate(step, operands), []
        if all(map(is_real_and_dense, (*results, *operands.values()))):
            self._carry(step, operands, results)
        for slot in step.reads:
            self._drop((step.index, slot))
        return results

    def _carry(self, step: TapeStep, operands: Values, results: list[Tensor]) -> None:
        carrier, flipped = _Independent(self, step, operands), self._carry_flips(step, operands)
        others = flipped[:1] + (carrier.results_within_reach() if step.index in self._jumps else [])
        is_view_of_memory = step.kind is OpKind.VIEW and self._is_in_memory(step.reads[0])
        if results[0].dtype in _WIDE and not is_view_of_memory:
            self._made = carrier.errors_of(results)
            if others:
                jump = functools.reduce(torch.fmax, ((o - results[0]).abs() for o in others))
                relative, absolute = self._made[0] if self._made else Error()
                jump = rules.finite(jump) * _FLIP_RADIUS
                self._made[:1] = [Error(relative, carrier.plus(absolute, jump))]
        elif others:
            first = others[0] if len(others) == 1 else _first_other(results[0], others)
            self._note_flips(step, [first, *flipped[1:]])

    def _store(self, step: TapeStep, operands: Values, made: list[Tensor]) -> list[Tensor]:
        results = super()._store(step, operands, made)
        self._errors.update(zip(step.results, self._made, strict=False))
        for slot, result in zip(step.results, results, strict=True):
            if step.kind is OpKind.VIEW or not self._is_in_memory(slot):
                continue
            total = _Independent.total(result, self._errors.pop(slot, Error()))
            if total is not None and (own := self.tape.values[slot].storage) not in self._in_memory:
                self._in_memory[own] = result.new_zeros(whole_storage(result).shape)
            if (place := self.error_at(-1, slot).absolute) is not None:
                place.zero_() if total is None else place.copy_(total)
        return results

    def _is_in_memory(self, slot: int) -> bool:
        storage, tape = self.tape.values[slot].storage, self.tape
        return storage in tape.written - tape.bitcast and self.tensors[slot].dtype in _WIDE

    def error_at(self, index: int, slot: int, is_strict: bool = False) -> Error:
        whole = self._in_memory.get(self.tape.values[slot].storage)
        if whole is None or (index, slot) in self._errors:
            return super().error_at(index, slot)
        return Error(0.0, same_view(whole, self.tensors[slot]))

    def _band(self, value: Tensor, error: Error, flipped: Tensor | None) -> Band:
        relative, absolute = error
        if absolute is not None:  # a denormal may be flushed
            absolute = (absolute * _SPREADS).clamp_(min=rules.tiny(value.dtype))
        return super()._band(value, Error(relative * _SPREADS, absolute), flipped)


class _Independent(_Carrier):
    """Adds errors as squares, and carries them through sums, matmuls and unknown ops too."""

    reach, writes_in_place, both = _SPREADS, False, staticmethod(math.hypot)

    @staticmethod
    def plus(first: Tensor | None, second: Tensor | None) -> Any:
        return second if first is None else first if second is None else torch.hypot(first, second)

    @staticmethod
    def total(value: Any, error: Error) -> Any:
        if error.relative and error.absolute is not None:
            return torch.hypot(error.absolute, value * error.relative)
        return _Carrier.total(value, error)

    def errors_of(self, results: list[Tensor]) -> list[Error]:
        step, rule = self._step, self._rule
        if step.kind is OpKind.MOMENTS:
            return self._of_moments(results)
        # In `x @ x`, one tensor cannot stand for both an error and its factor.
        is_square = len(set(self._factors())) < len(self._factors())
        if (step.kind is OpKind.SUM or rule.linear) and not is_square:
            return self._of_terms(results)
        if step.kind is OpKind.OPAQUE:
            return self._of_softmax(results[0]) if rule.normalizes else self._sampled(results)
        if step.kind is OpKind.DISCRETE and rule.carry is not Carry.PICKS:
            # Its jumps are carried apart. What it passes on, such as a gradient, keeps its error.
            jumping = step.args[rule.operand] if rule.carry is Carry.JUMPS else None
            passed = [slot for slot in self._floats if NameRef(slot) != jumping]
            return [Error(0.0, self._moved_by(passed, results[0], 0.0))]
        is_formula = rule.carry in (Carry.NOTHING, Carry.FINITE_DIFFERENCE, Carry.FLATTENS)
        if step.kind in (OpKind.FORMULA, OpKind.FUNCTION) and is_formula and len(results) == 1:
            return [self._of_formula(results[0])]
        if step.kind is OpKind.MOVE and rule.carry is not Carry.SAME and len(self._floats) > 1:
            # A relative error would spread to the elements that come from an exact operand.
            self._errors |= {s: Error(0.0, self._amount(s, 0.0)) for s in self._floats}
        errors = super().errors_of(results)
        if (step.index, SCALARS) in self._tape.rounding_points and step.may_round and errors:
            errors[0] = self._with_rounded_constants(errors[0], results[0])
        return errors

    def _amount(self, slot: int, more: float) -> Any:
        """An operand's whole error, with a further relative one."""
        relative, absolute = self._errors[slot]
        return self.total(self._operands[slot], Error(math.hypot(relative, more), absolute))

    def _with_rounded_constants(self, error: Error, result: Tensor) -> Error:
        step, dtype = self._step, self._tape.rounding_points[self._step.index, SCALARS]
        numbers = [leaf for leaf in step.args if type(leaf) in (int, float) and leaf]
        gaps = {n: abs(round_scalar(n, dtype) - n) for n in numbers if math.isfinite(n)}
        if self._rule.carry is Carry.ADDS:
            gap = result.new_full((), sum(gaps.values()))
            return Error(error.relative, self.plus(error.absolute, gap))
        relative = (gap / abs(number) for number, gap in gaps.items())
        return Error(math.hypot(error.relative, *relative), error.absolute)

    def _moved_by(self, slots: Sequence[int], result: Tensor, more: float) -> Tensor | None:
        """How far a result moves when these operands, one at a time, are off by their errors."""
        amounts = {slot: self._amount(slot, more) for slot in slots}
        moves = (self._nudged({s: a}, [result])[0] for s, a in amounts.items() if a is not None)
        return functools.reduce(self.plus, moves, None)

    def _of_formula(self, result: Tensor) -> Error:
        rule, own = self._rule, rules.FUNCTION * self._unit
        moved = self._moved_by(self._floats, result, 0.0 if rule.exact else 2 * self._unit)
        if rule.cancels and self._floats:
            moved = self.total(self._operands[self._floats[0]], Error(own, moved))
        if rule.floor and (floor := rule.floor(result)) is not None:
            moved = self.plus(moved, floor * self._unit)
        return Error(own, moved)

    def _of_terms(self, results: list[Tensor]) -> list[Error]:
        """A sum or a matmul: the same op on the squares of the terms' errors gives the variance."""
        step, tape = self._step, self._tape
        terms = 1 if step.name in SCATTERS else tape.terms_of(step)
        last = rules.ROUNDED if step.kind is OpKind.SUM else rules.FUNCTION
        own, multiplied = (rules.sum_units(terms)[1] + last) * self._unit, self._factors()
        factors = multiplied[1:]  # their relative errors count as those of the first
        shared = [self._errors[slot].relative for slot in factors]
        if step.kind is OpKind.OPAQUE:
            shared += (tape.operand_unit(step, slot) for slot in self._floats[:2])
        squares = {slot: self._operands[slot].square() for slot in factors}
        more, others = math.hypot(own, *shared), [s for s in self._floats if s not in factors]
        of_terms = {slot: _squared(self._amount(slot, more)) for slot in others}
        variances = self._on(of_terms | squares)
        if len(factors) == 1 and (absolute := self._errors[factors[0]].absolute) is not None:
            first, second = multiplied
            other = {first: self._operands[first].square(), second: _squared(absolute)}
            variances[0] = variances[0] + self._on(other)[0]
        if step.name in SCATTERS:
            variances[0] = variances[0] + self._of_atomics(results[0])
        scale = 1 / _LIFT / (math.sqrt(terms) if step.name == "mean" else 1)
        # A rounded factor that all terms share moves their sum as a whole.
        relative = math.hypot(own, *(error.relative for error in self._errors.values()))
        return [Error(relative, variance.abs().sqrt_().mul_(scale)) for variance in variances]

    def _factors(self) -> list[int]:
        """The operands whose products are summed. Any others are terms by themselves."""
        step = self._step
        count = {"convolution": 2, "convolution_backward": 3}.get(step.name, 0)
        return step.uses[-2:] if step.name in MATMULS else step.uses[:count]

    def _of_atomics(self, result: Tensor) -> Tensor:
        """The variance of adding each element's own terms one by one, in any order."""
        dtype = self._tape.values[self._step.results[0]].dtype
        unit = torch.finfo(dtype).eps / 2 if dtype in ops.HALF_TYPES else self._unit
        operands = {slot: self._operands[slot] for slot in self._floats}
        adds = (self._on({s: t != 0 for s, t in operands.items()})[0] - 1).clamp_(min=0)
        terms = self._on({s: _squared(t * unit) for s, t in operands.items()})[0]
        return (terms + _squared(result * unit)).mul_(adds).mul_(_ATOMIC_SHARE)

    def _of_moments(self, results: list[Tensor]) -> list[Error]:
        step, slot = self._step, self._step.reads[0]
        source, terms = self._operands[slot], self._tape.terms_of(step)
        own = rules.library_units(terms) * self._unit
        dims = rules.reduced_dims(step, source.dim())
        amount = rules.finite(self._amount(slot, own)) * _LIFT
        of_terms = 2 * (source - source.mean(dims, keepdim=True)) * amount, amount
        norms = (torch.linalg.vector_norm(part, dim=dims) / (_LIFT * terms) for part in of_terms)
        return [Error(own, n.view(r.shape)) for r, n in zip(results, norms, strict=False)]

    def _of_softmax(self, result: Tensor) -> list[Error]:
        """Each logit moves its own result by 1 - p, and the others of its row by p."""
        step, is_log = self._step, self._rule.log_of_sum
        source, dim = self._operands[step.reads[0]], step.option("dim")
        own = rules.library_units(source.size(dim) if source.dim() else 1) * self._unit
        shares = result.exp() if is_log else result
        amount = rules.finite(self._amount(step.reads[0], 2 * self._unit)).clamp_(max=_LIFT)
        of_row = (amount * shares).square_().sum(dim, keepdim=True) + own**2
        moved = torch.addcmul(of_row, amount.square_(), 1 - 2 * shares).abs_().sqrt_()
        return [Error(rules.FUNCTION * self._unit, moved if is_log else moved * result)]

    def _sampled(self, results: list[Tensor]) -> list[Error]:
        """An unknown op runs again, with each element of its operands off by its error.

        One sample is a poor guess at each element's spread, and often too small. But it is right on
        average, and so the next matmul or sum gets the errors of its terms right.
        """
        step, tape = self._step, self._tape
        own = rules.library_units(tape.terms_of(step)) * self._unit
        moved = dict(self._operands)
        for slot in (slot for slot in self._floats if moved[slot].dtype in _WIDE):
            amount = self._amount(slot, max(own, tape.operand_unit(step, slot)))
            noise = rules.finite(amount) * _signs(moved[slot], step.index + slot)
            moved[slot] = moved[slot] + noise
        pairs = zip(self._replay.evaluate(step, moved), results, strict=True)
        return [
            Error(own, rules.finite((new - old).abs())) if old.dtype in _WIDE else Error()
            for new, old in pairs
        ]


def _squared(error: Any) -> Tensor:
    return rules.finite(error).mul_(_LIFT).square_()


def _signs(like: Tensor, seed: int) -> Tensor:
    """Signs that look random and take no generator: one bit of a hash of each position."""
    places = torch.arange(seed, seed + like.numel(), device=like.device) * 2654435761  # Knuth's
    return (((places * places) >> 40 & 2) - 1).view(like.shape)
