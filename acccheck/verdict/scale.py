"""Finds a common factor, such as 1.001, that hides in each element's 16-bit allowance."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import Band, inside, same
from ..base.interrupts import reraise_interrupt
from ..trace import eps
from ..trace.ops import HALF_TYPES, MATMULS, SCATTERS, OpKind
from ..trace.tape import SCALARS, RoundingPoint, Tape
from .estimate import Estimate
from .replay import FAILURES, Replay

# A mean error counts beyond this many times the greatest in any sample, and only in outputs large
# enough for chance to average out.
_BIAS_MARGIN, _ENOUGH_ELEMENTS = 3, 64

# A factor is found when this many distinct values are outside this many times the estimate, and
# the factor brings all but this share of them back.
_WITNESSES, _WIDENING, _LEFT_OVER = 16, 8, 0.25
# Less than this can be the float32 error of one long sum that all elements are divided by.
_SMALLEST_FACTOR = 2.0**-11
# A rounding shifts an output as a whole if it rounds this few values, or if this share of its
# effect goes one way. All subsets of such roundings are tried, so there may be only a few.
_FEW_VALUES, _ONE_WAY, _MOST_SHIFTING = 16, 0.3, 8


def may_hide_a_scale(tape: Tape, actual: Tensor, elements: int = _ENOUGH_ELEMENTS) -> bool:
    """A graph's small factors are found by running it in float32, whatever its size."""
    return (
        not tape.of_graph
        and actual.numel() >= elements
        and actual.layout == torch.strided
        and actual.dtype in (*HALF_TYPES, torch.float32)
        and any(value.dtype in HALF_TYPES for value in tape.values)
    )


class Bias:
    """An output's mean error away from zero, against that of the jittered samples.

    Roundings go up as often as down, so over many elements they leave a far smaller mean error.
    """

    def __init__(self, actual: Tensor, eager: Tensor, truth: Tensor) -> None:
        self._dtype, self._truth = actual.dtype, eps.finite(truth.double())
        self._weights = self._truth.sign() * (actual.isfinite() & eager.isfinite())
        self._total = float((self._truth * self._weights).sum()) or 1.0
        self._actual = self._excess(actual)
        self._usual = max(self._excess(eager), self._excess(truth), eps.unit(actual.dtype))
        self.differs = ~same(actual, truth.to(actual.dtype))

    def add(self, sample: Tensor) -> None:
        self._usual = max(self._usual, self._excess(sample))

    def is_off(self) -> bool:
        return self._actual > _BIAS_MARGIN * self._usual

    def _excess(self, tensor: Tensor) -> float:
        error = eps.finite(tensor.to(self._dtype) - self._truth)
        return abs(float((error * self._weights).sum())) / self._total


def scaled_outputs(
    tape: Tape,
    inputs: Sequence[Any],
    actual: Sequence[Tensor],
    roundings: frozenset[RoundingPoint],
    outputs: Sequence[int],
) -> dict[int, Tensor]:
    """Masks of the outputs that are the replay with these roundings, times a factor other than 1.

    Rounding a constant or a broadcast value gives such a factor too, and is legal, so an output
    counts only if no choice of those roundings gives it.
    """
    outputs = [at for at in outputs if may_hide_a_scale(tape, actual[at], _WITNESSES)]
    if not outputs or not tape.rounding_points or not _knows_every_rounding(tape):
        return {}
    try:
        bands = _wide_bands(tape, inputs, roundings)
        masks = {at: ~inside(actual[at], bands[at]) for at in outputs}
        masks = {at: m for at, m in masks.items() if _factor_explains(actual[at], bands[at], m)}
        shifting = _shifting_edges(tape, inputs, roundings, {at: bands[at].value for at in masks})
        if len(shifting) > _MOST_SHIFTING:
            return {}
        for size in range(1, len(shifting) + 1):
            for toggled in itertools.combinations(shifting, size):
                bands = _wide_bands(tape, inputs, roundings.symmetric_difference(toggled))
                masks = {
                    at: m for at, m in masks.items() if not _explains(actual[at], bands[at], m)
                }
    except FAILURES as error:
        reraise_interrupt(error)
        return {}
    return masks


def _knows_every_rounding(tape: Tape) -> bool:
    """Whether no op may round to 16 bits inside, as attention and atomics do."""
    return not any(
        (step.kind is OpKind.OPAQUE and step.name not in MATMULS)
        or (step.kind is OpKind.SUM and step.name in SCATTERS)
        or eps.reduced_precision(step, tape.values[step.results[0]].device)
        for step in tape.steps
    )


def _wide_bands(
    tape: Tape, inputs: Sequence[Any], roundings: frozenset[RoundingPoint]
) -> list[Band]:
    bands = Estimate(tape, inputs, torch.float32, roundings).bands()
    # A flipped rounding is a whole step already, so only the relative part needs the margin.
    least = eps.FUNCTION * eps.unit(torch.float32)
    return [band._replace(relative=_WIDENING * (band.relative + least)) for band in bands]


def _explains(actual: Tensor, band: Band, outside: Tensor) -> bool:
    return bool((~inside(actual, band)).sum() < _LEFT_OVER * outside.sum())


def _factor_explains(actual: Tensor, band: Band, outside: Tensor) -> bool:
    if len(band.value[outside].float().unique()) < _WITNESSES:
        return False
    ratio = (actual.double() / band.value).flatten()
    ratio = ratio[(ratio - 1).abs() < 0.1]  # without zeros, denormals and cancelled elements
    factor = float(ratio.mean())
    if not abs(factor - 1) > _SMALLEST_FACTOR:
        return False
    return _explains(actual, band._replace(value=band.value.float() * factor), outside)


def _shifting_edges(
    tape: Tape,
    inputs: Sequence[Any],
    roundings: frozenset[RoundingPoint],
    values: dict[int, Tensor],
) -> list[RoundingPoint]:
    shifting = []
    for point in tape.rounding_points if values else ():
        toggled = Replay(tape, inputs, torch.float32, roundings ^ {point}).run()
        effects = [eps.finite((toggled[at] - v) * v.sign()).double() for at, v in values.items()]
        few = point[1] == SCALARS or tape.values[point[1]].numel <= _FEW_VALUES
        if any(abs(e.sum()) > (0 if few else _ONE_WAY) * e.abs().sum() for e in effects):
            shifting.append(point)
    return shifting
