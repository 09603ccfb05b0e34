"""The figures that describe a wrong output."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .compare import plain, same
from .result import Mismatch, Sample

_SAMPLES = 5  # as many as fit a log line
_CHUNK = 1 << 20  # elements widened to float64 at a time


def psnr_db(actual: Tensor, expected: Tensor) -> float:
    """Peak signal-to-noise ratio, the peak being the greatest finite ``|expected|``.

    It is ``inf`` for equal tensors, and ``-inf`` where a NaN or an infinity is in only one.
    """
    noise, _, peak = _norms(actual, expected)
    if noise == 0:
        return math.inf
    if peak == 0 or noise == math.inf:
        return -math.inf
    return 20 * (math.log10(peak) - math.log10(noise)) + 10 * math.log10(plain(expected).numel())


def relative_error(actual: Tensor, truth: Tensor) -> float:
    """The root-mean-square error, relative to the root mean square of the truth."""
    noise, signal, _ = _norms(actual, truth)
    if signal == 0:
        return math.inf if noise else 0.0
    return noise / signal


def greatest_error(actual: Tensor, expected: Tensor) -> float:
    """The greatest ``|actual - expected|``, infinite where only one is a NaN."""
    chunks = _flat_chunks(plain(actual), plain(expected))
    return max((float(_gap(got, wanted).max()) for got, wanted in chunks), default=0.0)


def wrong_form(output: int, actual: Tensor, expected: Tensor) -> Mismatch:
    """The mismatch of an output with the wrong shape or dtype."""
    return Mismatch(
        **_forms(output, actual, expected),
        mismatched=expected.numel(),
        greatest_abs_diff=math.nan,
        greatest_rel_diff=math.nan,
        rtol=0.0,
        atol=0.0,
        samples=(),
        psnr_db=None,
        kernel_error=None,
        eager_error=None,
    )


def wrong_values(
    output: int,
    actual: Tensor,
    expected: Tensor,
    wrong: Tensor,
    allowance: Tensor | tuple[float, float],
    truth: Tensor | None,
    eager: Tensor,
) -> tuple[Mismatch, Tensor]:
    """The mismatch of an output, and its mask.

    ``wrong`` has the shape of the `plain` output. ``allowance`` is that of each element, or a
    fixed ``(rtol, atol)``.
    """
    got, wanted = plain(actual), plain(expected)
    worst, greatest_abs, greatest_rel = _worst(got, wanted, wrong)
    samples = tuple(Sample(at, got[at].item(), wanted[at].item()) for at in worst)
    if isinstance(allowance, Tensor):
        atol = float(allowance[worst[0]])
        size = abs(samples[0].expected)
        allowance = (atol / size if 0 < size < math.inf else 0.0, atol)
    mask = wrong.any(-1) if actual.is_complex() else wrong
    mismatch = Mismatch(
        **_forms(output, actual, expected),
        mismatched=int(mask.count_nonzero()),
        greatest_abs_diff=greatest_abs,
        greatest_rel_diff=greatest_rel,
        rtol=allowance[0],
        atol=allowance[1],
        samples=samples,
        psnr_db=psnr_db(actual, expected),
        kernel_error=None if truth is None else relative_error(actual, truth),
        eager_error=None if truth is None else relative_error(eager, truth),
    )
    return mismatch, mask


def _forms(output: int, actual: Tensor, expected: Tensor) -> dict[str, Any]:
    return {
        "output": output,
        "actual_shape": tuple(actual.shape),
        "actual_dtype": str(actual.dtype),
        "expected_shape": tuple(expected.shape),
        "expected_dtype": str(expected.dtype),
        "total": expected.numel(),
    }


def _worst(
    actual: Tensor, expected: Tensor, wrong: Tensor
) -> tuple[list[tuple[int, ...]], float, float]:
    """Where the wrong elements differ most, and their greatest absolute and relative diffs."""
    ranked: list[tuple[float, int]] = []
    greatest_rel = 0.0
    for number, (got, wanted, mask) in enumerate(_flat_chunks(actual, expected, wrong)):
        at = mask.nonzero().flatten()
        if not len(at):
            continue
        gap = _gap(got[at], wanted[at])
        ratio = torch.where(gap == 0, 0.0, gap / wanted[at].double().abs())
        greatest_rel = max(greatest_rel, float(ratio.nan_to_num(math.inf, math.inf).max()))
        gaps, order = gap.topk(min(_SAMPLES, len(at)))
        ranked += zip((-gaps).tolist(), (at[order] + number * _CHUNK).tolist(), strict=True)
    ranked = sorted(ranked)[:_SAMPLES]
    positions = [_unravel(flat, actual.shape) for _, flat in ranked]
    return positions, -ranked[0][0] if ranked else 0.0, greatest_rel


def _gap(actual: Tensor, expected: Tensor) -> Tensor:
    """``|actual - expected|`` in float64, infinite where only one is a NaN."""
    gap = (actual.double() - expected.double()).abs().nan_to_num(math.inf, math.inf)
    if not actual.is_floating_point() and not expected.is_floating_point():
        gap = gap.clamp(min=1)  # float64 cannot tell neighbouring large integers apart
    return gap.masked_fill(same(actual, expected), 0)


def _norms(actual: Tensor, expected: Tensor) -> tuple[float, float, float]:
    """The 2-norm of the difference; the 2-norm and the peak of what is finite in ``expected``."""
    noise = signal = peak = 0.0
    for got, wanted in _flat_chunks(plain(actual), plain(expected)):
        finite = wanted.double().nan_to_num(0, 0, 0)
        noise = math.hypot(noise, float(_gap(got, wanted).norm()))
        signal = math.hypot(signal, float(finite.norm()))
        peak = max(peak, float(finite.abs().max()))
    return noise, signal, peak


def _flat_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if tensors[0].numel():
        yield from zip(*(t.detach().reshape(-1).split(_CHUNK) for t in tensors), strict=True)


def _unravel(flat: int, shape: torch.Size) -> tuple[int, ...]:
    position = []
    for size in reversed(shape):
        flat, index = divmod(flat, size)
        position.append(index)
    return tuple(reversed(position))
