"""A replay that errs as a correct kernel might: every inexact op is off by a few units."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import units
from .ops import HALF_TYPES, MATMULS, Kind, names
from .replay import Replay
from .sums import moment_errors, sum_error
from .tape import Edge, Step, Tape
from .ties import pick_shuffled, picks

# Primes, so that the signs repeat at no size that a tensor is likely to have.
_FEW_SIGNS, _MANY_SIGNS = 8191, 524287

# Formulas that subtract numbers near 1 or near their operands, whatever their result is.
_CANCELLING = names(
    """gelu gelu_backward silu_backward mish mish_backward elu elu_backward celu softplus
    softplus_backward log_sigmoid_forward log_sigmoid_backward logit sigmoid_backward
    tanh_backward hardswish hardsigmoid lerp addcmul addcdiv remainder fmod round logaddexp
    logaddexp2 sinc linspace arange"""
)
# Those that take the logarithm of a sum near 1.
_LOG_OF_SUM = ("log_softmax", "logsumexp", "logcumsumexp", "log_sigmoid", "cross_entropy")
# Library ops whose error goes by the size of the whole result, not of the element: Winograd and
# FFT convolutions, factorisations, and interpolation at rounded coordinates.
_NORMWISE = ("conv", "fft", "linalg", "upsample", "grid_sampler", "cdist", "_backward")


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


class Jitter(Replay):
    """Two samples with one ``pair`` number and opposite ``direction`` err in opposite ways.

    In most pairs every element errs on its own. In every third, all elements of an op err the same
    way, as equal values do, and a random subset of eager's 16-bit roundings really happens.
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
        self._signs, self._direction = signs, direction
        self._dice = random.Random(pair)
        self._coherent = pair % 3 == 2
        chosen = {edge for edge in tape.edges if (self._dice.random() < 0.5) == (direction > 0)}
        super().__init__(tape, inputs, wide, chosen)

    def round(self, edge: Edge, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        steps = self.tape.steps
        if edge[0] < len(steps) and steps[edge[0]].name in ("eq", "ne"):
            # Noise would part equal values, which no rounding does: round both sides or neither.
            first = min(other for other in self.tape.edges if other[0] == edge[0])
            return tensor.to(dtype).to(tensor.dtype) if first in self.roundings else tensor
        if self._coherent:
            return super().round(edge, tensor, dtype)
        limits = torch.finfo(dtype)
        binade = torch.exp2(tensor.abs().clamp(min=limits.tiny).log2().floor())
        return self._shift(tensor, binade * (tensor.to(dtype) != tensor) * (limits.eps / 2))

    def compute(self, step: Step, operands: dict[int, Tensor]) -> list[Tensor]:
        if picks(step, self.tape) and not step.option("stable"):
            slot, compute = step.reads[0], super().compute
            return pick_shuffled(
                step, operands[slot], lambda k: compute(step, {slot: k}), self._dice
            )
        if step.kind in (Kind.FORMULA, Kind.OPAQUE):
            operands = {
                slot: self._scale(tensor, self._operand_error(step, slot))
                for slot, tensor in operands.items()
            }
        results = super().compute(step, operands)
        if step.kind in (Kind.VIEW, Kind.MOVE, Kind.EMPTY, Kind.DISCRETE):
            return results
        if step.kind is Kind.BOUNDED:
            return [self._shift(results[0], operands[step.args[1].slot])]
        if step.kind is Kind.MOMENTS and results[0].numel() and operands[step.reads[0]].numel():
            errors = moment_errors(step, self.tape, operands[step.reads[0]], results[0])
            return [self._shift(*pair) for pair in zip(results, errors, strict=False)]
        return [
            self._disturb(step, operands, result, self.tape.values[slot].dtype)
            if _can_err(result)
            else result
            for slot, result in zip(step.results, results, strict=True)
        ]

    def _disturb(
        self, step: Step, operands: dict[int, Tensor], result: Tensor, dtype: torch.dtype
    ) -> Tensor:
        unit = units.unit(dtype)
        single = unit == units.unit(torch.float32)
        if step.kind in (Kind.CAST, Kind.ROUNDED):
            if step.kind is Kind.CAST and not self._loses_bits(step):
                return result
            moved = self._scale(result, units.ROUNDED * unit)
            if self.wide == torch.float64 and single and not result.is_complex():
                moved = torch.where(result.float() == result, result, moved)  # nothing to round
        elif step.kind is Kind.SUM:
            if not all(operand.numel() for operand in operands.values()):
                return result
            error = sum_error(step, self.tape, operands, result, lambda o: self.call(step, o)[0])
            moved = self._shift(result, error)
        elif step.kind is Kind.OPAQUE:
            moved = self._shift(result, self._opaque_error(step, result, dtype))
        else:
            moved = self._shift(result, unit * _pointwise_units(step, operands, result))
        return self._limit_range(moved) if single else moved

    def _loses_bits(self, step: Step) -> bool:
        old, new = (self.tape.values[slot].dtype for slot in (step.reads[0], step.results[0]))
        return old.itemsize >= 4 and (not old.is_floating_point or old.itemsize > new.itemsize > 2)

    def _operand_error(self, step: Step, slot: int) -> float:
        unit = units.unit(self.tape.values[slot].dtype)
        if step.kind is Kind.FORMULA and step.name not in _CANCELLING:
            return 2 * units.ROUNDED * unit
        terms = units.terms_of(step, self.tape) if step.kind is Kind.OPAQUE else 1
        # Operands off by sqrt(n) units move a dot product as its n partial sums do.
        own = (units.FUNCTION + units.sum_units(terms)[1]) * unit
        return max(own, units.operand_unit(step, self.tape, slot))

    def _opaque_error(self, step: Step, result: Tensor, dtype: torch.dtype) -> Tensor:
        terms, unit, size = units.terms_of(step, self.tape), units.unit(dtype), result.abs()
        own = (units.FUNCTION + units.sum_units(terms)[1]) * unit
        drift = min(terms, units.OPAQUE_TERMS) / 16 * unit if step.name in MATMULS else 0.0
        coarse = units.reduced_precision(step, result.device) if dtype == torch.float32 else 0.0
        if dtype in HALF_TYPES and step.name not in MATMULS and not self.tape.in_float32:
            coarse = torch.finfo(dtype).eps / 2
        error = size * max(own + drift, coarse)
        if any(word in step.name for word in _LOG_OF_SUM):
            return error + own
        if self._coherent and "_norm" in step.name:
            # It subtracts a mean whose terms may all round alike, so a whole channel shifts.
            return error + units.finite(size).mean() * (own + terms / 8 * unit)
        if any(word in step.name for word in _NORMWISE):
            return error + units.finite(size).mean() * own
        return error

    def _limit_range(self, tensor: Tensor) -> Tensor:
        """Overflow as float32 does and, in half of the samples, flush denormals as a GPU may."""
        if not self._coherent or tensor.is_complex():
            return tensor
        limits, size = torch.finfo(torch.float32), tensor.abs()
        tensor = torch.where(size > 2 * limits.max, tensor * math.inf, tensor)
        return tensor.masked_fill(size < limits.tiny, 0) if self._direction > 0 else tensor

    def _scale(self, tensor: Tensor, relative: float) -> Tensor:
        if not _can_err(tensor):
            return tensor
        if tensor.is_complex():
            return self._shift(tensor, tensor.abs() * relative)
        factor = self._noise(tensor).to(tensor.dtype) * (relative * self._direction)
        return tensor * factor.add_(1)

    def _shift(self, tensor: Tensor, amount: Tensor) -> Tensor:
        noise = self._noise(tensor)
        if tensor.is_complex():
            noise = torch.complex(noise, self._noise(tensor))
        return torch.addcmul(tensor, units.finite(amount), noise, value=self._direction)

    def _noise(self, tensor: Tensor) -> Tensor:
        if not self._coherent:
            return self._signs.like(tensor, self._dice)
        return tensor.new_full((), self._dice.choice((-1, 1)), dtype=torch.float32)


def _can_err(tensor: Tensor) -> bool:
    continuous = tensor.is_floating_point() or tensor.is_complex()
    return continuous and tensor.element_size() > 1 and tensor.layout == torch.strided


def _pointwise_units(step: Step, operands: dict[int, Tensor], result: Tensor) -> Tensor:
    """The error of a function or a formula, in units."""
    size = result.abs()
    error = size * units.FUNCTION
    if step.name in ("expm1", "elu", "celu") and result.is_cpu:
        error = error + units.EXPM1_ABSOLUTE * (1 if step.name == "expm1" else result.real <= 0)
    if step.name in ("exp", "expm1", "sigmoid", "pow", "erfc", "sinh", "cosh"):
        # A GPU computes exp2(x * log2(e)), and the product's rounding is in the exponent.
        growth = (size + 1 if step.name == "expm1" else size).log().abs()
        return error + units.finite(size * growth)
    if step.name == "erf":
        return error + units.ERF_ABSOLUTE
    if step.name in ("linspace", "arange") and size.numel():
        return error + size.max()
    if step.name in _CANCELLING:
        sizes = [t.abs() for t in operands.values() if t.shape == result.shape and _can_err(t)]
        return error + units.FUNCTION * sum(sizes[:1]) + (1 if step.name == "logit" else 0)
    return error
