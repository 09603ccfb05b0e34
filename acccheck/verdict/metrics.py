"""The figures that describe a wrong output."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..base.boxes import Box
from ..base.comparing import plain, same
from ..trace.eps import finite
from .result import Mismatch, Sample

_SAMPLES = 5  # as many as fit a log line
_CHUNK = 1 << 18  # elements widened to float64 at a time


def psnr_db(actual: Tensor, expected: Tensor) -> float:
    """Peak signal-to-noise ratio, the peak being the greatest finite ``|expected|``.

    It is ``inf`` for equal tensors, and ``-inf`` where a NaN or an infinity is in only one.
    """
    wanted = plain(expected)
    return _psnr(*_noise_and_peak(plain(actual), wanted), wanted.numel())


def relative_error(actual: Tensor, truth: Tensor) -> float:
    """The root-mean-square error, relative to the root mean square of the truth."""
    noise, _ = _noise_and_peak(plain(actual), plain(truth))
    signal = math.hypot(*(float(finite(t.double()).norm()) for (t,) in _flat_chunks(plain(truth))))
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


class WrongElements(NamedTuple):
    """The wrong elements of an output, or of a box of it."""

    mask: Tensor  # of the `plain` elements
    # The user's rtol and atol, or the allowance at the worst element, if it was worked out.
    tolerance: tuple[float, float] | None = None
    # The kernel's and eager's errors against a float64 replay, if there was one.
    errors: tuple[float | None, float | None] = (None, None)


class MismatchTally:
    """Adds up the mismatch of one output, from its boxes in any order."""

    def __init__(self, output: int, actual: Tensor) -> None:
        self._forms = _forms(output, actual, actual)
        self._count = self._elements = 0
        self._noise = self._peak = self._greatest_rel = 0.0
        self._worst: list[tuple[float, Sample]] = []
        self._leader: tuple[float, WrongElements] | None = (
            None  # the worst of those with a tolerance
        )

    def add(
        self, actual: Tensor, expected: Tensor, wrong: WrongElements | None, box: Box = ()
    ) -> None:
        got, wanted = plain(actual), plain(expected)
        noise, peak = _noise_and_peak(got, wanted)
        self._noise, self._peak = math.hypot(self._noise, noise), max(self._peak, peak)
        self._elements += got.numel()
        if wrong is None:
            return
        self._count += int((wrong.mask.any(-1) if actual.is_complex() else wrong.mask).sum())
        origin = [*(start for start, _ in box), *[0] * (got.dim() - len(box))]
        greatest = 0.0
        for number, (own, right, mask) in enumerate(_flat_chunks(got, wanted, wrong.mask)):
            if mask.any():
                found = self._rank(own, right, mask, number * _CHUNK, got.shape, origin)
                greatest = max(greatest, found)
        if self._leader is None or (
            wrong.tolerance and (self._leader[1].tolerance is None or greatest > self._leader[0])
        ):
            self._leader = greatest, wrong

    def mismatch(self) -> Mismatch | None:
        if self._leader is None:
            return None
        _, (_, tolerance, (kernel_error, eager_error)) = self._leader
        rtol, atol = tolerance or (0.0, 0.0)
        return Mismatch(
            **self._forms,
            mismatched=self._count,
            greatest_abs_diff=self._worst[0][0] if self._worst else 0.0,
            greatest_rel_diff=self._greatest_rel,
            rtol=rtol,
            atol=atol,
            samples=tuple(sample for _, sample in self._worst),
            psnr_db=_psnr(self._noise, self._peak, self._elements),
            kernel_error=kernel_error,
            eager_error=eager_error,
        )

    def _rank(
        self,
        got: Tensor,
        wanted: Tensor,
        mask: Tensor,
        first: int,
        shape: Sequence[int],
        origin: Sequence[int],
    ) -> float:
        """Takes in the worst elements of a flat chunk, and returns its greatest difference."""
        gap = _gap(got, wanted).masked_fill_(~mask, -1)
        ratio = (gap / wanted.double().abs()).nan_to_num_(math.inf, math.inf)
        self._greatest_rel = max(self._greatest_rel, float(ratio.masked_fill_(gap <= 0, 0).max()))
        greatest = float(gap.max())
        if len(self._worst) < _SAMPLES or greatest > self._worst[-1][0]:
            gaps, order = gap.topk(min(_SAMPLES, int(mask.sum())))
            for size, at in zip(gaps.tolist(), order.tolist(), strict=True):
                place = tuple(map(operator.add, _unravel(first + at, shape), origin))
                self._worst.append((size, Sample(place, got[at].item(), wanted[at].item())))
            self._worst.sort(key=lambda entry: (-entry[0], entry[1].position))
            del self._worst[_SAMPLES:]
        return greatest


def wrong_values(output: int, actual: Tensor, expected: Tensor, wrong: WrongElements) -> Mismatch:
    """The mismatch of an output that is at hand whole."""
    tally = MismatchTally(output, actual)
    tally.add(actual, expected, wrong)
    mismatch = tally.mismatch()
    assert mismatch is not None
    return mismatch


def gaps(actual: Tensor, expected: Tensor, mask: Tensor) -> Tensor:
    """How far apart the masked `plain` elements are, in float32, and -1 for the others."""
    gap = (plain(actual).float() - plain(expected).float()).abs_().nan_to_num_(math.inf, math.inf)
    return gap.masked_fill_(~mask, -1)


def describe_difference(
    actual: Tensor, expected: Tensor, name: str, mask: Tensor | None = None
) -> tuple[float, str]:
    """The greatest difference among the masked elements, and a sentence that gives its size."""
    mask = ~same(plain(actual), plain(expected)) if mask is None else mask
    found = wrong_values(0, actual, expected, WrongElements(mask))
    values = "".join(f" ({got:.6g} for {wanted:.6g})" for _, got, wanted in found.samples[:1])
    return found.greatest_abs_diff, (
        f"{name} differs from eager by up to {found.greatest_abs_diff:.3g}{values}, "
        f"with a relative RMS difference of {relative_error(actual, expected):.2g}"
    )


def _forms(output: int, actual: Tensor, expected: Tensor) -> dict[str, Any]:
    return {
        "output": output,
        "actual_shape": tuple(actual.shape),
        "actual_dtype": str(actual.dtype),
        "expected_shape": tuple(expected.shape),
        "expected_dtype": str(expected.dtype),
        "total": expected.numel(),
    }


def _gap(actual: Tensor, expected: Tensor) -> Tensor:
    """``|actual - expected|`` in float64, infinite where only one is a NaN."""
    gap = (actual.double() - expected.double()).abs().nan_to_num(math.inf, math.inf)
    if not actual.is_floating_point() and not expected.is_floating_point():
        gap = gap.clamp(min=1)  # float64 cannot tell neighbouring large integers apart
    return gap.masked_fill(same(actual, expected), 0)


def _noise_and_peak(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """The 2-norm of the difference, and the greatest finite magnitude in `expected`."""
    noise = peak = 0.0
    for got, wanted in _flat_chunks(actual, expected):
        wide = wanted.double()
        own, greatest = float((got.double() - wide).norm()), float(wide.abs().max())
        if not (math.isfinite(own) and wanted.is_floating_point()):
            own, greatest = float(_gap(got, wanted).norm()), float(finite(wide).abs().max())
        noise, peak = math.hypot(noise, own), max(peak, greatest)
    return noise, peak


def _psnr(noise: float, peak: float, elements: int) -> float:
    if noise == 0:
        return math.inf
    if peak == 0 or noise == math.inf:
        return -math.inf
    return 20 * (math.log10(peak) - math.log10(noise)) + 10 * math.log10(elements)


def _flat_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if tensors[0].numel():
        yield from zip(*(t.detach().reshape(-1).split(_CHUNK) for t in tensors), strict=True)


def _unravel(flat: int, shape: Sequence[int]) -> tuple[int, ...]:
    position = []
    for size in reversed(shape):
        flat, index = divmod(flat, size)
        position.append(index)
    return tuple(reversed(position))
