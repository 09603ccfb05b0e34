"""The running error estimate for a stretch of a graph, or any other tape that no one kernel runs.

One kernel makes the same few roundings at every launch, and `Estimate` finds out which. A compiled
graph is many kernels and library calls, after passes that rewrote its algebra. So here any of
eager's roundings may happen, and each is one more independent error. Independent errors add up as
squares. What this replay carries is therefore the spread that the envelope would find by sampling,
and like the envelope it grants twice that. It takes one pass, where sampling takes dozens.

Each element's spread comes from the elements that it was computed from, and from no others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import Band
from ..trace import eps
from ..trace.ops import HALF_TYPES, MATMULS, SCATTERS, OpKind
from ..trace.rules import Carry
from ..trace.tape import SCALARS, RoundingPoint, SlotRef, Tape, TapeStep, round_scalar
from .estimate import FLIP_RADIUS, Carrier, Error, Estimate, Source, first_other

_SPREADS = 2
# Errors are this much larger while they are squared, or float32 would lose those below 1e-19.
_LIFT = 2.0**24
# A GPU adds the terms of a 16-bit scatter by atomics, whose roundings are a third of the worst.
_ATOMIC_SHARE = 1 / 3
_WIDE = (torch.float32, torch.float64)


def has_spread(tape: Tape) -> bool:
    return tape.of_graph or tape.is_deep


def estimate_of(
    tape: Tape,
    inputs: Sequence[Any],
    wide: torch.dtype | None = torch.float32,
    roundings: Collection[RoundingPoint] = (),
    muted: Collection[Source] = (),
) -> Estimate:
    """The running error estimate that suits this tape."""
    if wide and has_spread(tape):
        return Spread(tape, inputs)
    return Estimate(tape, inputs, wide, roundings, muted)


class Spread(Estimate):
    """A float32 replay that makes no 16-bit rounding, and counts each as an error instead.

    A mask or an integer that may flip has its other value beside it, as in `Estimate`. Where that
    reaches a float, the jump becomes part of the float's error, so that any subset of the flips
    before a sum is allowed.
    """

    def __init__(self, tape: Tape, inputs: Sequence[Any]) -> None:
        super().__init__(tape, inputs, torch.float32, ())
        # The errors of a storage that is written to lie in one of the same layout, for all views.
        self._in_memory: dict[int, Tensor] = {}
        self._made: list[Error] = []

    def bands(self) -> list[Band]:
        end, outputs, bands = len(self.tape.steps), self.run(), []
        for slot, value in zip(self.tape.outputs, outputs, strict=True):
            relative, absolute = self._error_at(end, slot)
            if absolute is not None:  # a denormal may be flushed
                absolute = (absolute * _SPREADS).clamp_(min=eps.tiny(value.dtype))
            error = Error(relative * _SPREADS, absolute)
            bands.append(self._band(value, error, self._flip(end, slot)))
        return bands

    def round(self, point: RoundingPoint, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        limits, (relative, absolute) = torch.finfo(dtype), self._error_at(-1, point[1])
        if dtype == torch.float16:  # its denormals are common, and evenly spaced
            spacing = (tensor != 0).to(tensor.dtype) * (limits.tiny * limits.eps / 2)
            absolute = spacing if absolute is None else torch.hypot(absolute, spacing)
        self._errors[point] = Error(math.hypot(relative, limits.eps / 2), absolute)
        return tensor

    def call(self, step: TapeStep, operands: dict[int, Tensor], widen: bool = True) -> list[Tensor]:
        if step.kind is OpKind.MOVE:
            operands = operands | {slot: operands[slot].clone() for slot in step.writes}
        return super().call(step, operands, widen)

    def compute(self, step: TapeStep, operands: dict[int, Tensor]) -> list[Tensor]:
        results, self._made = self.evaluate(step, operands), []
        tensors = (*results, *operands.values())
        if all(t.numel() and not t.is_complex() and t.layout == torch.strided for t in tensors):
            self._carry(step, operands, results)
        for slot in step.reads:
            self._drop((step.index, slot))
        return results

    def _carry(self, step: TapeStep, operands: dict[int, Tensor], results: list[Tensor]) -> None:
        errors: dict[Any, Error] = {slot: self._error_at(step.index, slot) for slot in step.reads}
        carrier = _Independent(self, step, operands, errors)
        flipped = self._carry_flips(step, operands)
        others = flipped[:1] + (carrier.results_within_reach() if step.index in self._jumps else [])
        if results[0].dtype in _WIDE and not self._is_view_of_memory(step):
            self._made = carrier.errors_of(results)
            if others:
                jump = functools.reduce(torch.fmax, ((o - results[0]).abs() for o in others))
                relative, absolute = self._made[0] if self._made else Error()
                jump = eps.finite(jump) * FLIP_RADIUS
                self._made[:1] = [Error(relative, carrier.plus(absolute, jump))]
        elif others:
            flipped[:1] = [others[0] if len(others) == 1 else first_other(results[0], others)]
            for slot, tensor in zip(step.results, flipped, strict=False):
                is_view, value = step.kind is OpKind.VIEW, self.tape.values[slot]
                self._flipped[slot] = tensor if is_view else self._conform(tensor, value)

    def _store(
        self, step: TapeStep, operands: dict[int, Tensor], made: list[Tensor]
    ) -> list[Tensor]:
        results = super()._store(step, operands, made)
        self._errors.update(zip(step.results, self._made, strict=False))
        for slot, result in zip(step.results, results, strict=True):
            if step.kind is OpKind.VIEW or not self._is_in_memory(slot):
                continue
            storage, error = self.tape.values[slot].storage, self._errors.pop(slot, Error())
            if (total := _total(result, error)) is not None and storage not in self._in_memory:
                count = result.untyped_storage().nbytes() // result.element_size()
                self._in_memory[storage] = result.new_zeros(count)
            if (place := self._error_at(-1, slot).absolute) is not None:
                place.zero_() if total is None else place.copy_(total)
        return results

    def _is_in_memory(self, slot: int) -> bool:
        storage, tape = self.tape.values[slot].storage, self.tape
        return storage in tape.written - tape.bitcast and self.tensors[slot].dtype in _WIDE

    def _is_view_of_memory(self, step: TapeStep) -> bool:
        return step.kind is OpKind.VIEW and self._is_in_memory(step.reads[0])

    def _error_at(self, index: int, slot: int) -> Error:
        """The error of a slot as the step with this index reads it."""
        if (index, slot) in self._errors:
            return self._errors[index, slot]
        if (whole := self._in_memory.get(self.tape.values[slot].storage)) is None:
            return self._errors.get(slot, Error())
        tensor = self.tensors[slot]
        return Error(0.0, whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))


class _Independent(Carrier):
    """Adds errors as squares, and carries them through sums, matmuls and unknown ops too."""

    reach = _SPREADS

    def __init__(
        self, replay: Spread, step: TapeStep, operands: dict[int, Tensor], errors: dict[Any, Error]
    ) -> None:
        super().__init__(replay, step, operands, errors, is_strict=False)
        self._overwrites = False
        self._floats = [slot for slot, tensor in operands.items() if tensor.is_floating_point()]

    def both(self, first: float, second: float) -> float:
        return math.hypot(first, second)

    def plus(self, first: Tensor | None, second: Tensor | None) -> Any:
        return _hypot(first, second)

    def total(self, value: Any, error: Error) -> Tensor | None:
        return _total(value, error)

    def errors_of(self, results: list[Tensor]) -> list[Error]:
        step, rule = self._step, self._rule
        if step.kind is OpKind.MOMENTS:
            return self._of_moments(results)
        if (step.kind is OpKind.SUM or rule.linear) and not self._squares_an_operand():
            return self._of_terms(results)
        if step.kind is OpKind.OPAQUE:
            return self._of_softmax(results[0]) if rule.normalizes else self._sampled(results)
        if step.kind is OpKind.DISCRETE and rule.carry is not Carry.PICKS:
            # Its jumps are carried apart. What it passes on, such as a gradient, keeps its error.
            jumping = step.args[rule.operand] if rule.carry is Carry.JUMPS else None
            passed = [slot for slot in self._floats if SlotRef(slot) != jumping]
            return [Error(0.0, self._moved_by(passed, results[0], 0.0))]
        is_formula = rule.carry in (Carry.NOTHING, Carry.NUDGES, Carry.FLATTENS)
        if step.kind in (OpKind.FORMULA, OpKind.FUNCTION) and is_formula and len(results) == 1:
            return [self._of_formula(results[0])]
        if step.kind is OpKind.MOVE and rule.carry is not Carry.SAME and len(self._floats) > 1:
            # A relative error would spread to the elements that come from an exact operand.
            self._errors |= {s: Error(0.0, self._amount(s, 0.0)) for s in self._floats}
        errors = super().errors_of(results)
        if (step.index, SCALARS) in self._tape.rounding_points and step.may_round and errors:
            errors[0] = self._with_rounded_constants(errors[0], results[0])
        return errors

    def _amount(self, slot: int, more: float) -> Tensor | None:
        """An operand's whole error, with a further relative one."""
        relative, absolute = self._errors[slot]
        return _total(self._operands[slot], Error(math.hypot(relative, more), absolute))

    def _with_rounded_constants(self, error: Error, result: Tensor) -> Error:
        step, dtype = self._step, self._tape.rounding_points[self._step.index, SCALARS]
        numbers = [leaf for leaf in step.args if type(leaf) in (int, float) and leaf]
        gaps = {n: abs(round_scalar(n, dtype) - n) for n in numbers if math.isfinite(n)}
        if self._rule.carry is Carry.ADDS:
            gap = result.new_full((), sum(gaps.values()))
            return Error(error.relative, _hypot(error.absolute, gap))
        relative = (gap / abs(number) for number, gap in gaps.items())
        return Error(math.hypot(error.relative, *relative), error.absolute)

    def _moved_by(self, slots: Sequence[int], result: Tensor, more: float) -> Tensor | None:
        """How far a result moves when these operands, one at a time, are off by their errors."""
        amounts = {slot: self._amount(slot, more) for slot in slots}
        moves = (self._nudged({s: a}, [result])[0] for s, a in amounts.items() if a is not None)
        return functools.reduce(_hypot, moves, None)

    def _of_formula(self, result: Tensor) -> Error:
        rule, own = self._rule, eps.FUNCTION * self._unit
        moved = self._moved_by(self._floats, result, 0.0 if rule.exact else 2 * self._unit)
        if rule.cancels and self._floats:
            moved = _total(self._operands[self._floats[0]], Error(own, moved))
        if rule.floor and (floor := rule.floor(result)) is not None:
            moved = _hypot(moved, floor * self._unit)
        return Error(own, moved)

    def _of_terms(self, results: list[Tensor]) -> list[Error]:
        """A sum or a matmul: the same op on the squares of the terms' errors gives the variance."""
        step, tape = self._step, self._tape
        terms = 1 if step.name in SCATTERS else eps.terms_of(step, tape)
        units = eps.sum_units(terms)[1] + (eps.ROUNDED if step.kind is OpKind.SUM else eps.FUNCTION)
        own, multiplied = units * self._unit, self._factors()
        factors = multiplied[1:]  # their relative errors count as those of the first
        shared = [self._errors[slot].relative for slot in factors]
        if step.kind is OpKind.OPAQUE:
            shared += (eps.operand_unit(step, tape, slot) for slot in self._floats[:2])
        squares = {slot: self._operands[slot].square() for slot in factors}
        of_terms = {
            slot: _squared(self._amount(slot, math.hypot(own, *shared)))
            for slot in self._floats
            if slot not in factors
        }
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
        if step.name in MATMULS or "convolution" in step.name:
            places = (1, 2) if "add" in step.name else (0, 1, 2)[: 2 + ("backward" in step.name)]
            return [step.args[at].slot for at in places]
        return []

    def _squares_an_operand(self) -> bool:
        """As `x @ x` does, where one tensor cannot stand for both an error and its factor."""
        return len(set(self._factors())) < len(self._factors())

    def _on(self, floats: dict[int, Tensor]) -> list[Tensor]:
        return self._replay.call(self._step, self._with_floats(floats))

    def _of_atomics(self, result: Tensor) -> Tensor:
        """The variance of adding each element's own terms one by one, in any order."""
        dtype = self._tape.values[self._step.results[0]].dtype
        unit = torch.finfo(dtype).eps / 2 if dtype in HALF_TYPES else self._unit
        operands = {slot: self._operands[slot] for slot in self._floats}
        adds = (self._on({s: t != 0 for s, t in operands.items()})[0] - 1).clamp_(min=0)
        terms = self._on({s: _squared(t * unit) for s, t in operands.items()})[0]
        return (terms + _squared(result * unit)).mul_(adds).mul_(_ATOMIC_SHARE)

    def _of_moments(self, results: list[Tensor]) -> list[Error]:
        step, slot = self._step, self._step.reads[0]
        source, terms = self._operands[slot], eps.terms_of(step, self._tape)
        own = (eps.sum_units(terms)[1] + eps.FUNCTION) * self._unit
        dims = eps.reduced_dims(step, source.dim())
        amount = eps.finite(self._amount(slot, own)) * _LIFT  # type: ignore[arg-type]
        of_terms = 2 * (source - source.mean(dims, keepdim=True)) * amount, amount
        norms = (torch.linalg.vector_norm(part, dim=dims) / (_LIFT * terms) for part in of_terms)
        return [Error(own, n.view(r.shape)) for r, n in zip(results, norms, strict=False)]

    def _of_softmax(self, result: Tensor) -> list[Error]:
        """Each logit moves its own result by 1 - p, and the others of its row by p."""
        step, is_log = self._step, self._rule.log_of_sum
        source, dim = self._operands[step.reads[0]], step.option("dim")
        terms = source.size(dim) if source.dim() else 1
        own = (eps.sum_units(terms)[1] + eps.FUNCTION) * self._unit
        shares = result.exp() if is_log else result
        amount = eps.finite(self._amount(step.reads[0], 2 * self._unit)).clamp_(max=_LIFT)  # type: ignore[arg-type]
        of_row = (amount * shares).square_().sum(dim, keepdim=True) + own**2
        moved = torch.addcmul(of_row, amount.square_(), 1 - 2 * shares).abs_().sqrt_()
        return [Error(eps.FUNCTION * self._unit, moved if is_log else moved * result)]

    def _sampled(self, results: list[Tensor]) -> list[Error]:
        """An unknown op runs again, with each element of its operands off by its error.

        One sample is a poor guess at each element's spread, and often too small. But it is right on
        average, and so the next matmul or sum gets the errors of its terms right.
        """
        step, tape = self._step, self._tape
        own = (eps.FUNCTION + eps.sum_units(eps.terms_of(step, tape))[1]) * self._unit
        moved = dict(self._operands)
        for slot in (slot for slot in self._floats if moved[slot].dtype in _WIDE):
            amount = self._amount(slot, max(own, eps.operand_unit(step, tape, slot)))
            noise = eps.finite(amount) * _signs(moved[slot], step.index + slot)  # type: ignore[arg-type]
            moved[slot] = moved[slot] + noise
        pairs = zip(self._replay.evaluate(step, moved), results, strict=True)
        return [
            Error(own, eps.finite((new - old).abs())) if old.dtype in _WIDE else Error()
            for new, old in pairs
        ]


def _hypot(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else torch.hypot(first, second)


def _total(value: Any, error: Error) -> Tensor | None:
    if not error.relative:
        return error.absolute
    if error.absolute is None:
        return value.abs() * error.relative  # type: ignore[no-any-return]
    return torch.hypot(error.absolute, value * error.relative)


def _squared(error: Any) -> Tensor:
    return eps.finite(error).mul_(_LIFT).square_()


def _signs(like: Tensor, seed: int) -> Tensor:
    """Signs that look random and take no generator: one bit of a hash of each position."""
    places = torch.arange(seed, seed + like.numel(), device=like.device) * 2654435761
    return (((places * places) >> 40 & 2) - 1).view(like.shape)
