"""How much the order of additions can change an accumulation. Part of the jitter."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..trace import eps
from ..trace.ops import HALF_TYPES, REDUCTIONS, SCATTERS
from ..trace.tape import Tape, TapeStep

# A running sum spends seven eighths of its additions in its last three binades.
_BINADES = 3


def sum_error(
    step: TapeStep,
    tape: Tape,
    operands: dict[int, Tensor],
    result: Tensor,
    call: Callable[[dict[int, Tensor]], Tensor],
) -> Tensor:
    """The error that a sum, cumsum, pool or scatter-add may have at each element."""
    dtype = tape.values[step.results[0]].dtype
    unit, terms = eps.unit(dtype), eps.terms_of(step, tape)
    if step.name in REDUCTIONS:
        rows = eps.rows_of(step, operands[step.reads[0]])
        error = _row_error(rows.abs() if rows.is_complex() else rows.to(result.dtype), unit)
        error += rows.abs().clamp(max=eps.tiny(dtype)).sum(-1)  # partial sums may be flushed
        return error.view(result.shape) / (terms if step.name == "mean" else 1)

    def of_operands(change: Callable[[Tensor], Tensor]) -> Tensor:
        changed = {
            slot: change(tensor).to(tensor.dtype) if tape.values[slot].continuous else tensor
            for slot, tensor in operands.items()
        }
        return call(changed).abs()

    count = result.real.new_tensor(terms)
    if step.name in SCATTERS:
        count = (of_operands(lambda tensor: tensor != 0) - 1).clamp(min=0)
        if dtype in HALF_TYPES:
            unit = torch.finfo(dtype).eps / 2  # an atomic add rounds every time
    # Equal terms all round the same way, and then the error grows with their number.
    of_result = count.sqrt() / 2 + count.clamp(max=eps.OPAQUE_TERMS) / 8
    size = of_operands(torch.abs)
    flushed = torch.minimum(size, count.to(size.dtype) * eps.tiny(dtype))
    return unit * (size * count.clamp(max=1.5) + of_result * result.abs()) + flushed


def moment_errors(step: TapeStep, tape: Tape, source: Tensor, variance: Tensor) -> list[Tensor]:
    """The errors of the variance and the mean, by Welford's algorithm or in two passes."""
    dtype = tape.values[step.results[0]].dtype
    unit, tiny = eps.unit(dtype), eps.tiny(dtype)
    rows = eps.rows_of(step, source.abs() if source.is_complex() else source)
    terms = rows.size(-1)
    mean = rows.mean(-1)
    squares = (rows - mean[:, None]).square()
    of_mean = _row_error(rows, unit) / terms + eps.FUNCTION * unit * mean.abs()
    # Welford's algorithm adds each deviation's share of the mean, and that may be flushed.
    of_mean += rows.abs().amax(-1).clamp(max=terms * tiny)
    # Welford's running mean is off by a unit or so of itself, and that meets each deviation.
    of_variance = (
        _row_error(squares, unit) / terms
        + eps.FUNCTION * unit * variance.flatten()
        + 2 * unit * mean.abs() * squares.mean(-1).sqrt()
        + of_mean.square()
        + squares.clamp(max=tiny).mean(-1)
    )
    return [of_variance.view(variance.shape), of_mean.view(variance.shape)]


def _row_error(rows: Tensor, unit: float) -> Tensor:
    terms = rows.size(-1)
    of_magnitudes, of_partials = eps.sum_units(terms)
    partial = rows.cumsum(-1).abs().amax(-1)
    error = unit * (of_magnitudes * rows.abs().sum(-1) + of_partials * partial)
    return error + _drift(rows, partial * min(1, eps.LONGEST_RUN / terms), unit)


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
        drift = torch.maximum(drift, eps.finite(lost.sum(-1).abs()))
        spacing = spacing / 2
    return drift
