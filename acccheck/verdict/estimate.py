"""A float32 replay that carries an estimate of each value's rounding error along.

It only ever passes an element. It grants about half of what the envelope would, each element by its
own operands, and where `rules.py` has no way to carry an error through an op it grants less. An
error is a constant times the value for as long as possible, which costs nothing; only cancellation
makes it a tensor. No rule branches on the data, so the whole replay can be traced into a program.

A step that jumps (`round`, `>`, a cast to int8) has no small error: it is right, or it flips. From
such a step on, the replay also computes each value as it would be if every possible flip happened,
and an output may lie between the two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.comparing import Band, plain
from ..trace import eps
from ..trace.asserts import may_assert
from ..trace.ops import EXACT_KINDS, SCATTERS, OpKind
from ..trace.rules import Carry, rule_of
from ..trace.tape import RoundingPoint, SlotRef, Tape, TapeStep
from .replay import Replay

# Independent errors add up as squares. Three standard deviations of their sum are granted.
_DEVIATIONS = 3
# The envelope grants a flip only if a sample makes it, and few samples err the same way in every
# op, as the estimate assumes. So only this share of an error counts towards crossing a threshold.
_REACH = 0.5
# The band round the middle of a flip, as a share of the jump. Half would just reach both values;
# the rest is for the rounding of the flipped one. The envelope, which doubles its range, has 1.
FLIP_RADIUS = 0.625


class Error(NamedTuple):
    """``relative * |value| + absolute``; the tensor broadcasts to the value's shape."""

    relative: float = 0.0
    absolute: Tensor | None = None


# Where an error tensor arises: at a step, by its index, or at a rounding.
Source = int | RoundingPoint


class Estimate(Replay):
    """The replay, with a band of right values for each output.

    A ``muted`` source passes no error tensor on, which saves work and only grants less.

    The steps that lead to a jump carry a second, strict error, which only jumps read. It is never
    muted unless the jump is, since the next launch will flip another element for another reason.
    And it is zero for an element that has no error, such as a clamped one, which must not flip.
    """

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        wide: torch.dtype | None,
        roundings: Collection[RoundingPoint],
        muted: Collection[Source] = (),
    ) -> None:
        super().__init__(tape, inputs, wide, roundings)
        self._muted = muted
        self._jumps = {step.index for step in tape.steps if _is_jump(step, tape)}
        self._before_jumps = _leading_to(
            tape, {index for index in self._jumps if index not in muted}
        )
        self._sources: list[Source] = []
        self._may_flip: dict[Source, Tensor] = {}
        # By slot, and by edge for an operand that the current step reads rounded.
        self._errors: dict[int | RoundingPoint, Error] = {}
        self._strict: dict[int | RoundingPoint, Error] = {}
        self._flipped: dict[int | RoundingPoint, Tensor] = {}

    @property
    def sources(self) -> list[Source]:
        """What is worth trying to mute, once the replay has run.

        A kernel adds in another order than the replay. So a jump after a sum, where this launch
        could have flipped, will flip in some launch soon, and is not offered.
        """
        return [s for s in self._sources if s not in self._may_flip or not self._may_flip[s]]

    def bands(self) -> list[Band]:
        end, outputs = len(self.tape.steps), self.run()
        return [
            self._band(value, _error(self._errors, end, slot), self._flip(end, slot))
            for slot, value in zip(self.tape.outputs, outputs, strict=True)
        ]

    def forget(self, slot: int) -> None:
        super().forget(slot)
        self._drop(slot)

    def round(self, point: RoundingPoint, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        rounded = super().round(point, tensor, dtype)
        if point not in self.roundings:
            return rounded
        inherited = _error(self._errors, -1, point[1])
        self._errors[point] = self._strict[point] = Error()
        # One correctly rounded op gives every kernel the same bits. Sums and products of
        # 16-bit values often lie exactly on a tie, and do not flip.
        certain = inherited == Error(eps.ROUNDED * eps.unit(torch.float32))
        error = None if certain or point in self._muted else _total(tensor, inherited)
        if error is not None:
            # Nearly always none; a whole step where the value is that close to a tie.
            flip = (tensor + error).to(dtype) - (tensor - error).to(dtype)
            self._errors[point] = Error(0.0, flip.to(tensor.dtype))
            self._sources.append(point)
        others = [self._flipped[point[1]]] if point[1] in self._flipped else []
        error = _total(tensor, _error(self._strict, -1, point[1]))
        if error is not None and point[0] in self._before_jumps:
            others += _within_reach(tensor, error)
        if others:
            others = [other.to(dtype).to(tensor.dtype) for other in others]
            self._flipped[point] = first_other(rounded, others)
        return rounded

    def compute(self, step: TapeStep, operands: dict[int, Tensor]) -> list[Tensor]:
        results = self.evaluate(step, operands)
        made: list[Error] = []
        strict: list[Error] = []
        flipped: list[Tensor] = []
        if all(t.numel() and not t.is_complex() for t in (*results, *operands.values())):
            flipped = self._carry_flips(step, operands)
            if step.index in self._jumps:
                results, flipped = self._jump(step, operands, results[0], flipped)
            elif results[0].dtype in (torch.float32, torch.float64):
                carrier = Carrier(self, step, operands, self._errors, is_strict=False)
                made = self._unless_muted(step, carrier.errors_of(results))
                if step.index in self._before_jumps:
                    carrier = Carrier(self, step, operands, self._strict, is_strict=True)
                    strict = carrier.errors_of(results)
        for slot in step.reads:
            self._drop((step.index, slot))
        if step.writes:
            self._note_writes(step, made)
        self._errors.update(zip(step.results, made, strict=False))
        self._strict.update(zip(step.results, strict, strict=False))
        for slot, tensor in zip(step.results, flipped, strict=False):
            value = self.tape.values[slot]
            self._flipped[slot] = (
                tensor if step.kind is OpKind.VIEW else self._conform(tensor, value)
            )
        return results

    def evaluate(self, step: TapeStep, operands: dict[int, Tensor]) -> list[Tensor]:
        """The step's results for these operands, with no errors."""
        return _two_pass_moments(step, operands) or super().compute(step, operands)

    def _drop(self, key: int | RoundingPoint) -> None:
        for known in (self._errors, self._strict, self._flipped):
            known.pop(key, None)

    def _flip(self, index: int, slot: int) -> Tensor | None:
        return self._flipped.get((index, slot), self._flipped.get(slot))

    def _unless_muted(self, step: TapeStep, made: list[Error]) -> list[Error]:
        if step.index in self._muted:
            return [Error(error.relative) for error in made]
        costly = step.kind not in EXACT_KINDS or rule_of(step).carry in (Carry.NUDGES, Carry.PICKS)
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

    def _carry_flips(self, step: TapeStep, operands: dict[int, Tensor]) -> list[Tensor]:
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
        self, step: TapeStep, operands: dict[int, Tensor], result: Tensor, carried: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The result, and the result with the flips before the step and its own."""
        if step.index in self._muted:
            return [result], carried
        self._sources.append(step.index)
        ends = Carrier(self, step, operands, self._strict, is_strict=True).results_within_reach()
        if not (carried or ends):
            return [result], []
        if ends and rule_of(step).both_ways:
            result = torch.where(result == 0, ends[1], result)  # so that the two span the zero
        flipped = first_other(result, [*carried, *ends])
        before = _leading_to(self.tape, {step.index})
        if any(s.kind in _REORDERED for s in self.tape.steps if s.index in before):
            self._may_flip[step.index] = (_bits(flipped) != _bits(result)).any()
        return [result], [flipped]

    def _band(self, value: Tensor, error: Error, flipped: Tensor | None) -> Band:
        relative, absolute = error if value.dtype in (torch.float32, torch.float64) else Error()
        absolute = None if absolute is None else eps.finite(absolute)
        if flipped is None:
            return Band(value, relative, absolute)
        is_float, size = value.is_floating_point(), value.element_size()
        dtype = torch.float64 if size == 8 or (size == 4 and not is_float) else torch.float32
        value = plain(value).to(dtype)
        jump = eps.finite(plain(flipped).to(dtype) - value)
        if size == 8 and not is_float:
            self.alarms.append(value.abs().max() > 2.0**52)  # float64 cannot tell neighbours apart
        radius = jump.abs() * (FLIP_RADIUS if is_float else 0.5)
        return Band(torch.add(value, jump, alpha=0.5), relative, _plus(absolute, radius))


_REORDERED = (OpKind.SUM, OpKind.MOMENTS, OpKind.BOUNDED)


class Carrier:
    """The errors of one step's results from those of its operands, by its `Carry`.

    Errors add up as they are. A subclass may add them in another way, and have more rules.
    """

    reach = _REACH

    def __init__(
        self,
        replay: Estimate,
        step: TapeStep,
        operands: dict[int, Tensor],
        errors: dict[int | RoundingPoint, Error],
        is_strict: bool,
    ) -> None:
        self._replay, self._step, self._operands = replay, step, operands
        self._errors = {slot: _error(errors, step.index, slot) for slot in step.reads}
        self._tape, self._rule, self._is_strict = replay.tape, rule_of(step), is_strict
        self._unit = eps.unit(self._tape.values[step.results[0]].dtype)
        self._overwrites = bool(step.writes)  # whether calling the op again would change an operand

    def errors_of(self, results: list[Tensor]) -> list[Error]:
        step, rule, result = self._step, self._rule, results[0]
        if step.kind in EXACT_KINDS:
            return self._moved(results)
        if rule.carry is Carry.MOMENTS:
            return self._moments(results)
        own = Error(eps.FUNCTION * self._unit)
        if len(results) > 1 or "_foreach_" in str(step.op):
            return [own] * len(results)
        method = _METHODS.get(rule.carry)
        error = own if method is None else method(self, result)
        if rule.floor and (floor := rule.floor(result)) is not None:
            error = Error(error.relative, self.plus(error.absolute, floor * self._unit))
        return [error]

    def both(self, first: float, second: float) -> float:
        """Two relative errors together."""
        return first + second

    def plus(self, first: Tensor | None, second: Tensor | None) -> Any:
        """Two absolute errors together."""
        return _plus(first, second)

    def total(self, value: Any, error: Error) -> Tensor | None:
        """An error as one tensor, or None if there is none."""
        return _total(value, error)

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
        return [self._replay.evaluate(step, self._operands | {leaf.slot: end})[0] for end in ends]

    def _argument(self, position: int) -> tuple[Any, Error]:
        leaf = self._step.args[position]
        if type(leaf) is SlotRef:
            return self._operands[leaf.slot], self._errors[leaf.slot]
        return leaf, Error()

    def _moved(self, results: list[Tensor]) -> list[Error]:
        """For the ops that make no error of their own."""
        step, carry = self._step, self._rule.carry
        if carry in (Carry.NOTHING, Carry.EQUATES, Carry.JUMPS) or not step.reads:
            return []
        if carry is Carry.SAME:
            relative, absolute = self._argument(self._rule.operand)[1]
            return [Error(relative, None if absolute is None else absolute.to(results[0].device))]
        if carry is Carry.VIEWS:
            return self._viewed(results)
        errors = self._errors
        if self._is_strict and carry is not Carry.PICKS:
            # A relative error would spread to the elements that come from an exact operand.
            errors = {s: Error(0.0, self.total(self._operands[s], e)) for s, e in errors.items()}
        relative = max(error.relative for error in errors.values())
        known = {slot: e.absolute for slot, e in errors.items() if e.absolute is not None}
        moved: Sequence[Tensor | None]
        if not known or self._overwrites or "as_strided" in step.name:
            moved = [None] * len(results)
        elif carry is Carry.REARRANGES:
            moved = self._replay.call(step, self._with_floats(known))
        elif carry is Carry.CLIPS:
            moved = [self._clipped(known, results[0])]
        elif carry is Carry.PICKS and len(results) == 2:
            moved = [self._picked(known[step.reads[0]], results[1])]
        else:
            moved = self._nudged(known, results)
        return [
            Error(relative, absolute) for absolute in moved[: 1 if carry is Carry.PICKS else None]
        ]

    def _viewed(self, results: list[Tensor]) -> list[Error]:
        step, slot = self._step, self._step.reads[0]
        relative, absolute = self._errors[slot]
        if step.option("dtype"):
            return []
        if absolute is None or step.name == "expand":
            return [Error(relative, absolute)] * len(results)
        absolute = absolute.expand(self._operands[slot].shape)
        if step.name in ("view", "_unsafe_view", "_reshape_alias"):
            return [Error(relative, absolute.reshape(results[0].shape))]
        if "as_strided" in step.name or "view" in step.name or step.op.namespace != "aten":
            return [Error(relative)] * len(results)
        viewed = self._replay.call(step, self._operands | {slot: absolute}, widen=False)
        return [Error(relative, view) for view in viewed]

    def _with_floats(self, floats: dict[int, Tensor]) -> dict[int, Tensor]:
        """The operands with each floating-point one replaced, by zeros unless it is given."""
        return {
            slot: (floats[slot].to(t.dtype) if slot in floats else t.new_zeros(())).expand(t.shape)
            if t.is_floating_point()
            else t
            for slot, t in self._operands.items()
        }

    def _nudged(self, amounts: dict[int, Tensor], results: list[Tensor]) -> list[Tensor]:
        """How far the results move when the operands do."""
        nudged = {slot: self._operands[slot] + amount for slot, amount in amounts.items()}
        moved = self._replay.call(self._step, self._operands | nudged)
        return [eps.finite((new - old).abs()) for new, old in zip(moved, results, strict=True)]

    def _clipped(self, amounts: dict[int, Tensor], result: Tensor) -> Tensor:
        left = [amount - (result - self._operands[s]).abs() for s, amount in amounts.items()]
        return eps.finite(functools.reduce(torch.fmax, left).clamp(min=0))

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
        own = eps.ROUNDED * self._unit
        if not self._is_strict or inherited.relative or self._step.kind is not OpKind.ROUNDED:
            return Error(self.both(inherited.relative, own), inherited.absolute)
        # Exact arithmetic leaves no room at a threshold: `x * 2 + 1 > 7` is false at 3.
        if inherited.absolute is not None:
            amount = inherited.absolute
            return Error(0.0, torch.addcmul(amount, result.abs(), amount.sign(), value=own))
        if result.dtype == torch.float64:
            return Error(own)
        doubled = {slot: tensor.double() for slot, tensor in self._operands.items()}
        return Error(
            0.0, result.abs() * (self._replay.call(self._step, doubled)[0] != result) * own
        )

    def _added(self, result: Tensor) -> Error:
        first, (value, error) = self.total(*self._argument(0)), self._argument(1)
        if (alpha := self._step.option("alpha")) in (None, 1):
            second = self.total(value, error)
        else:
            product = Error(self.both(error.relative, eps.ROUNDED * self._unit), error.absolute)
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
        return Error(relative + eps.FUNCTION / 2 * self._unit, absolute)

    def _fused(self, result: Tensor) -> Error:
        """`left * right * value + addend`."""
        factors = [self._argument(at) for at in range(3) if at != self._rule.operand]
        (left, of_left), (right, of_right) = factors
        relative = self.both(of_left.relative, of_right.relative) + eps.ROUNDED * self._unit
        absolute = self.plus(_times(of_left.absolute, right), _times(of_right.absolute, left))
        product = self.total(left * right, Error(relative, absolute))
        if (value := self._step.option("value")) not in (None, 1):
            product = _times(product, value)
        addend = self.total(*self._argument(self._rule.operand))
        return Error(eps.ROUNDED * self._unit, self.plus(product, addend))

    def _power(self, result: Tensor) -> Error:
        source, error = self._argument(0)
        power = self._step.args[1] if self._rule.power is None else self._rule.power
        if not isinstance(power, (int, float)):
            return self._function(result)
        slope = None if error.absolute is None else (result / source).abs() * abs(power)
        absolute = None if slope is None else eps.finite(slope * error.absolute)
        return Error(eps.FUNCTION * self._unit + abs(power) * error.relative, absolute)

    def _exponential(self, result: Tensor) -> Error:
        source, error = self._argument(0)
        exponent = self.total(source, Error(error.relative + self._unit / 2, error.absolute))
        grown = result + self._rule.through_exp if self._rule.through_exp else result
        absolute = None if exponent is None else eps.finite(exponent * grown)
        return Error(eps.FUNCTION * self._unit, absolute)

    def _function(self, result: Tensor) -> Error:
        source, error = self._argument(0)
        if self._rule.carry is Carry.FLATTENS:
            error = Error(0.0, error.absolute)
        if (amount := self.total(source, error)) is not None:
            (amount,) = self._nudged({self._step.args[0].slot: amount}, [result])
        return Error(eps.FUNCTION * self._unit, amount)

    def _wrapped(self, result: Tensor) -> Error:
        dividend, error = self._argument(0)
        absolute = self.total(dividend, error)
        if self._rule.slack:
            slack = self._rule.slack(dividend, self._argument(1)[0], result, self._unit)
            absolute = self.plus(absolute, slack)
        if absolute is not None and len(self._step.args) > 1:
            absolute = absolute.clamp(max=abs(self._argument(1)[0]) / 2)
        return Error(eps.FUNCTION * self._unit, absolute)

    def _bounded(self, result: Tensor) -> Error:
        (_, of_center), (radius, _) = self._argument(0), self._argument(1)
        return Error(of_center.relative, self.plus(of_center.absolute, radius))

    def _reduced(self, result: Tensor) -> Error:
        source, error = self._argument(0)
        terms, slot = eps.terms_of(self._step, self._tape), self._step.reads[0]
        of_magnitudes, of_result = eps.sum_units(terms)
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
        terms = 16 if step.name in SCATTERS else eps.terms_of(step, self._tape)
        of_magnitudes, of_result = eps.sum_units(terms)
        sizes = {slot: t.abs() for slot, t in self._operands.items() if t.is_floating_point()}
        absolute = self._replay.call(step, self._with_floats(sizes))[0].abs()
        relative = max(error.relative for error in self._errors.values())
        weight = of_magnitudes * self._unit + relative * min(1.0, _DEVIATIONS / math.sqrt(terms))
        absolute = absolute * weight
        known = {slot: e.absolute for slot, e in self._errors.items() if e.absolute is not None}
        if known and step.name in SCATTERS:
            absolute = absolute + self._replay.call(step, self._with_floats(known))[0].abs()
        return Error(of_result * self._unit, absolute)

    def _moments(self, results: list[Tensor]) -> list[Error]:
        of_magnitudes, of_result = eps.sum_units(eps.terms_of(self._step, self._tape))
        relative = (of_result + eps.FUNCTION) * self._unit
        if len(results) == 1:
            return [Error(relative)]
        deviation = results[0].sqrt() * (of_magnitudes * self._unit)
        return [Error(relative, deviation * results[1].abs()), Error(relative, deviation)]


_METHODS = {
    Carry.ADDS: Carrier._added,
    Carry.MULTIPLIES: Carrier._multiplied,
    Carry.FUSES: Carrier._fused,
    Carry.POWER: Carrier._power,
    Carry.EXP: Carrier._exponential,
    Carry.NUDGES: Carrier._function,
    Carry.FLATTENS: Carrier._function,
    Carry.WRAPS: Carrier._wrapped,
    Carry.BOUNDS: Carrier._bounded,
    Carry.REDUCES: Carrier._reduced,
    Carry.ACCUMULATES: Carrier._accumulated,
}


def _is_jump(step: TapeStep, tape: Tape) -> bool:
    reads_floats = any(tape.values[slot].dtype.is_floating_point for slot in step.reads)
    if not reads_floats or len(step.results) != 1:
        return False
    if step.kind is OpKind.CAST:
        result = tape.values[step.results[0]]
        return not result.continuous or result.dtype.itemsize == 1
    return rule_of(step).carry in (Carry.JUMPS, Carry.COMPARES)


def _leading_to(tape: Tape, targets: set[int]) -> set[int]:
    """The indices of these steps, and of all whose results reach them."""
    found, slots = set(), set[int]()
    for step in reversed(tape.steps) if targets else ():
        if step.index in targets or slots.intersection(step.results):
            found.add(step.index)
            slots.update(step.reads)
    return found


def _error(errors: dict[int | RoundingPoint, Error], index: int, slot: int) -> Error:
    """The error of a slot as the step with this index reads it."""
    return errors.get((index, slot)) or errors.get(slot) or Error()


def _within_reach(value: Tensor, error: Tensor, reach: float = _REACH) -> list[Tensor]:
    error = eps.finite(error)
    return [torch.add(value, error, alpha=own) for own in (-reach, reach)]


def first_other(value: Tensor, candidates: Sequence[Tensor]) -> Tensor:
    """For each element, the first candidate that differs from the value, if any does."""
    *earlier, other = map(_bits, candidates)
    for candidate in reversed(earlier):
        other = torch.where(candidate != _bits(value), candidate, other)
    return other if other.dtype == value.dtype else other.view(value.dtype)


def _bits(tensor: Tensor) -> Tensor:
    """Few ops take float8."""
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.view(torch.uint8) if is_float8 else tensor


def _two_pass_moments(step: TapeStep, operands: dict[int, Tensor]) -> list[Tensor] | None:
    """Eager's variance on a CPU is not vectorized, and takes ten times as long as this."""
    if step.kind is not OpKind.MOMENTS or step.op.__name__.partition(".")[2] != "correction":
        return None
    source = operands[step.reads[0]]
    if not (source.is_cpu and source.dtype == torch.float32 and source.dim() and source.numel()):
        return None
    dims, correction = eps.reduced_dims(step, source.dim()), step.option("correction")
    terms = math.prod(source.size(dim) for dim in dims)
    if (freedom := terms - (1 if correction is None else correction)) <= 0:
        return None
    mean = source.sum(dims, keepdim=True) / terms
    centred = source - mean
    moments = [(centred * centred).sum(dims, keepdim=True) / freedom, mean][: len(step.results)]
    return moments if step.option("keepdim") else [moment.squeeze(dims) for moment in moments]


def _total(value: Any, error: Error) -> Tensor | None:
    if not error.relative:
        return error.absolute
    if error.absolute is None:
        return value.abs() * error.relative
    return torch.add(error.absolute, value.abs(), alpha=error.relative)


def _plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _times(error: Tensor | None, factor: Any) -> Tensor | None:
    if error is None:
        return None
    return error * (factor if getattr(factor, "dtype", None) == torch.bool else abs(factor))
