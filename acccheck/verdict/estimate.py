"""A float32 replay that carries an estimate of each value's rounding error along.

It only ever passes an element. It grants about half of what the envelope would, each element by its
own operands, and where it has no rule for an op it grants less. An error is a constant times the
value for as long as possible, which costs nothing; only cancellation makes it a tensor. No rule
looks at the data, so the whole replay can be traced into a program.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import units
from .compare import Band
from .ops import EXACT_KINDS, MATMULS, REDUCTIONS, SCATTERS, Kind, names
from .replay import Replay
from .tape import Edge, Ref, Step, Tape

# Copies that move an error tensor as they move the value, and those that leave it where it is.
_REARRANGING = names(
    """cat where index _unsafe_index gather index_select embedding flip rev slice_scatter
    select_scatter repeat"""
)
_IN_PLACE = ("clone", "neg", "abs", "inductor_force_stride_order")
_CLIPPING = ("relu", "clamp", "clamp_min", "clamp_max", "maximum", "minimum")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
_FLATTENING = ("tanh", "sigmoid", "erf")  # their own error outweighs what they pass on

# Independent errors add up as squares. Three standard deviations of their sum are granted.
_DEVIATIONS = 3


class Error(NamedTuple):
    """``relative * |value| + absolute``; the tensor broadcasts to the value's shape."""

    relative: float = 0.0
    absolute: Tensor | None = None


# Where an error tensor arises: at a step, by its index, or at a rounding.
Source = int | Edge


class Estimate(Replay):
    """A ``muted`` source passes no error tensor on, which saves work and only grants less."""

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        wide: torch.dtype | None,
        roundings: Collection[Edge],
        muted: Collection[Source] = (),
    ) -> None:
        super().__init__(tape, inputs, wide, roundings)
        self.sources: list[Source] = []
        self._muted = muted
        self._errors: dict[int, Error] = {}
        self._rounded: dict[Edge, Error] = {}

    def bands(self) -> list[Band]:
        bands = []
        for slot, value in zip(self.tape.outputs, self.run(), strict=True):
            relative, absolute = self._error(len(self.tape.steps), slot)
            if not value.is_floating_point() or value.element_size() < 4:
                bands.append(Band(value))
            else:
                bands.append(
                    Band(value, relative, None if absolute is None else units.finite(absolute))
                )
        return bands

    def forget(self, slot: int) -> None:
        super().forget(slot)
        self._errors.pop(slot, None)

    def round(self, edge: Edge, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if edge in self.roundings:
            self._rounded[edge] = Error()
            inherited = self._error(-1, edge[1])
            # One correctly rounded op gives every kernel the same bits. Sums and products of
            # 16-bit values often lie exactly on a tie, and do not flip.
            certain = inherited == Error(units.ROUNDED * units.unit(torch.float32))
            error = None if certain or edge in self._muted else _total(tensor, inherited)
            if error is not None:
                # Nearly always none; a whole step where the value is that close to a tie.
                flip = (tensor + error).to(dtype) - (tensor - error).to(dtype)
                self._rounded[edge] = Error(0.0, flip.to(tensor.dtype))
                self.sources.append(edge)
        return super().round(edge, tensor, dtype)

    def compute(self, step: Step, operands: dict[int, Tensor]) -> list[Tensor]:
        results = _two_pass_moments(step, operands) or super().compute(step, operands)
        errors = {slot: self._error(step.index, slot) for slot in step.reads}
        self._rounded.clear()
        if all(t.dtype in (torch.float32, torch.float64) for t in results) and results[0].numel():
            made = _Rules(self, step, operands, errors).errors_of(results)
        else:
            made = []
        if step.index in self._muted:
            made = [Error(error.relative) for error in made]
        elif step.kind not in EXACT_KINDS and any(error.absolute is not None for error in made):
            self.sources.append(step.index)
        overwritten = {self.tape.values[slot].storage for slot in step.writes}
        for slot, error in self._errors.items() if overwritten else ():
            if self.tape.values[slot].storage in overwritten:
                self._errors[slot] = Error(max([error.relative, *(e.relative for e in made)]))
        self._errors.update(zip(step.results, made, strict=False))
        return results

    def _error(self, index: int, slot: int) -> Error:
        return self._rounded.get((index, slot)) or self._errors.get(slot) or Error()


class _Rules:
    """The errors of one step's results, from those of its operands."""

    def __init__(
        self, replay: Replay, step: Step, operands: dict[int, Tensor], errors: dict[int, Error]
    ) -> None:
        self._replay, self._step, self._operands, self._errors = replay, step, operands, errors
        self._tape = replay.tape
        self._unit = units.unit(self._tape.values[step.results[0]].dtype)

    def errors_of(self, results: list[Tensor]) -> list[Error]:
        step, result = self._step, results[0]
        if any(t.is_complex() or not t.numel() for t in self._operands.values()):
            return []
        if step.kind in (Kind.VIEW, Kind.MOVE, Kind.CAST):
            return self._moved(results)
        if step.kind is Kind.MOMENTS:
            return self._moments(results)
        if step.kind is Kind.BOUNDED:
            (_, of_center), (radius, _) = self._argument(0), self._argument(1)
            return [Error(of_center.relative, _plus(of_center.absolute, radius))]
        if step.kind in (Kind.DISCRETE, Kind.EMPTY):
            return []
        if len(results) > 1 or "_foreach_" in str(step.op):
            return [Error(units.FUNCTION * self._unit)] * len(results)
        if step.name in REDUCTIONS:
            return [self._reduced()]
        if step.kind is Kind.SUM or step.name in MATMULS:
            return [self._accumulated()]
        if step.name in ("add", "sub", "rsub") and step.kind is Kind.ROUNDED:
            return [self._added()]
        if step.name in ("mul", "div"):
            return [self._multiplied(result)]
        if step.name == "fma":
            return [self._fused(0, 1, 2)]
        if step.name == "addcmul":
            return [self._fused(1, 2, 0, abs(step.option("value")))]
        if step.kind is Kind.FUNCTION:
            return [self._function(result)]
        return [Error(units.FUNCTION * self._unit)]

    def _argument(self, position: int) -> tuple[Any, Error]:
        leaf = self._step.args[position]
        if type(leaf) is Ref:
            return self._operands[leaf.slot], self._errors[leaf.slot]
        return leaf, Error()

    def _moved(self, results: list[Tensor]) -> list[Error]:
        step = self._step
        relative = max((error.relative for error in self._errors.values()), default=0.0)
        known = {slot: e.absolute for slot, e in self._errors.items() if e.absolute is not None}
        moved: Sequence[Tensor | None] = [None] * len(results)
        if not known:
            pass
        elif step.kind is Kind.CAST or step.name in _IN_PLACE:
            moved = [known[step.reads[0]].to(results[0].device)]
        elif step.name == "copy":
            moved = [self._argument(1)[1].absolute]
        elif step.kind is Kind.VIEW:
            moved = self._viewed(known[step.reads[0]], results)
        elif step.name in _CLIPPING:
            moved = [self._nudged(known, results[0])]
        elif step.name in _REARRANGING:
            moved = self._replay.call(step, self._with_floats(known))
        return [Error(relative, absolute) for absolute in moved]

    def _viewed(self, absolute: Tensor, results: list[Tensor]) -> Sequence[Tensor | None]:
        step, slot = self._step, self._step.reads[0]
        if step.name == "expand":
            return [absolute]
        absolute = absolute.expand(self._operands[slot].shape)
        if step.name in ("view", "_unsafe_view", "_reshape_alias") and not step.option("dtype"):
            return [absolute.reshape(results[0].shape)]
        if "as_strided" in step.name or "view" in step.name or step.op.namespace != "aten":
            return [None] * len(results)
        return self._replay.call(step, self._operands | {slot: absolute}, widen=False)

    def _with_floats(self, floats: dict[int, Tensor]) -> dict[int, Tensor]:
        """The operands with each floating-point one replaced, by zeros unless it is given."""
        return {
            slot: (floats[slot].to(t.dtype) if slot in floats else t.new_zeros(())).expand(t.shape)
            if t.is_floating_point()
            else t
            for slot, t in self._operands.items()
        }

    def _nudged(self, amounts: dict[int, Tensor], result: Tensor) -> Tensor:
        """How far the result moves when the operands do."""
        nudged = {slot: self._operands[slot] + amount for slot, amount in amounts.items()}
        return (self._replay.call(self._step, self._operands | nudged)[0] - result).abs()

    def _added(self) -> Error:
        total = None
        for position in (0, 1):
            total = _plus(total, _total(*self._argument(position)))
        return Error(units.ROUNDED * self._unit, total)

    def _multiplied(self, result: Tensor) -> Error:
        (left, of_left), (right, of_right) = self._argument(0), self._argument(1)
        relative = of_left.relative + of_right.relative
        if self._step.name == "mul":
            absolute = _plus(_times(of_left.absolute, right), _times(of_right.absolute, left))
            return Error(relative + units.ROUNDED * self._unit, absolute)
        absolute = _plus(of_left.absolute, _times(of_right.absolute, result))
        absolute = None if absolute is None else absolute / abs(right)
        return Error(relative + units.FUNCTION / 2 * self._unit, absolute)

    def _fused(self, first: int, second: int, added: int, factor: float = 1) -> Error:
        """`first * second * factor + added`, of the arguments at those positions."""
        (left, of_left), (right, of_right) = self._argument(first), self._argument(second)
        relative = of_left.relative + of_right.relative + units.ROUNDED * self._unit
        absolute = _plus(_times(of_left.absolute, right), _times(of_right.absolute, left))
        product = _total(left * right, Error(relative, absolute))
        product = product if factor == 1 else _times(product, factor)
        return Error(units.ROUNDED * self._unit, _plus(product, _total(*self._argument(added))))

    def _function(self, result: Tensor) -> Error:
        name, own = self._step.name, units.FUNCTION * self._unit
        source, error = self._argument(0)
        power = self._step.args[1] if name == "pow" else _POWERS.get(name)
        if isinstance(power, (int, float)):
            slope = None if error.absolute is None else (result / source).abs() * abs(power)
            absolute = None if slope is None else units.finite(slope * error.absolute)
            return Error(own + abs(power) * error.relative, absolute)
        if name == "exp":
            exponent = _total(source, Error(error.relative + self._unit / 2, error.absolute))
            return Error(own, None if exponent is None else units.finite(exponent * result))
        if name == "erf":
            return Error(own, result.new_full((), units.ERF_ABSOLUTE * self._unit))
        if name == "expm1" and result.is_cpu:
            inherited = _times(_total(source, error), result + 1)
            floor = result.new_full((), units.EXPM1_ABSOLUTE * self._unit)
            return Error(own, _plus(inherited, floor))
        if name in _FLATTENING:
            error = Error(0.0, error.absolute)
        amount = _total(source, error)
        if amount is None:
            return Error(own)
        return Error(own, self._nudged({self._step.args[0].slot: amount}, result))

    def _reduced(self) -> Error:
        source, error = self._argument(0)
        terms, slot = units.terms_of(self._step, self._tape), self._step.reads[0]
        of_magnitudes, of_result = units.sum_units(terms)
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

    def _accumulated(self) -> Error:
        """A cumsum, a pool, a scatter-add or a matmul: the same op on the terms' magnitudes."""
        step = self._step
        terms = 16 if step.name in SCATTERS else units.terms_of(step, self._tape)
        of_magnitudes, of_result = units.sum_units(terms)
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
        of_magnitudes, of_result = units.sum_units(units.terms_of(self._step, self._tape))
        relative = (of_result + units.FUNCTION) * self._unit
        if len(results) == 1:
            return [Error(relative)]
        deviation = results[0].sqrt() * (of_magnitudes * self._unit)
        return [Error(relative, deviation * results[1].abs()), Error(relative, deviation)]


def _two_pass_moments(step: Step, operands: dict[int, Tensor]) -> list[Tensor] | None:
    """Eager's variance on a CPU is not vectorized, and takes ten times as long as this."""
    if step.kind is not Kind.MOMENTS or step.op.__name__.partition(".")[2] != "correction":
        return None
    source = operands[step.reads[0]]
    if not (source.is_cpu and source.dtype == torch.float32 and source.dim() and source.numel()):
        return None
    dims, correction = units.reduced_dims(step, source.dim()), step.option("correction")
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
