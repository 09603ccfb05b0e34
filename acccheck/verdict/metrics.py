"""What a verdict says, and the figures in it: how two tensors differ.

The figures are worked out in float64, a chunk at a time, so that a large output needs little extra
memory. Two NaNs count as equal, and a NaN is infinitely far from any number.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.boxes import Box
from ..base.comparing import located_pieces, plain, same

_SAMPLES = 5  # as many as fit a log line
_CHUNK = 1 << 18  # elements widened to float64 at a time, which take 2 MB

Locate = Callable[[int], tuple[int, ...]]


class Sample(NamedTuple):
    """One wrong element. A complex one is given by parts: its position ends in 0 or 1."""

    position: tuple[int, ...]
    actual: float
    expected: float


@dataclass(frozen=True)
class Mismatch:
    """One wrong output, as plain data.

    ``rtol`` and ``atol`` are the user's, or else the allowance at the worst element, relative and
    absolute. ``kernel_error`` and ``eager_error`` are root-mean-square errors against the float64
    replay, relative to its own root mean square; None where there was no such replay.
    """

    output: int
    actual_shape: tuple[int, ...]
    actual_dtype: str
    expected_shape: tuple[int, ...]
    expected_dtype: str
    mismatched: int
    total: int
    greatest_abs_diff: float
    greatest_rel_diff: float
    rtol: float
    atol: float
    samples: tuple[Sample, ...]
    psnr_db: float | None
    kernel_error: float | None
    eager_error: float | None

    def describe(self) -> str:
        """The fields of the log's failure line, under the names that torch_npu gives them."""
        samples = "; ".join(
            f"pos{list(position)}: actual={_number(actual)}, expected={_number(expected)}"
            for position, actual, expected in self.samples
        )
        share = self.mismatched / max(self.total, 1)
        return (
            f"Output idx: {self.output}, "
            f"actual_shape={list(self.actual_shape)}, actual_dtype={self.actual_dtype}, "
            f"expected_shape={list(self.expected_shape)}, expected_dtype={self.expected_dtype}, "
            f"Mismatched: {self.mismatched}/{self.total} ({share:.1%}), "
            f"Greatest Rel Diff: {self.greatest_rel_diff:.3e}, "
            f"Greatest Abs Diff: {self.greatest_abs_diff:.3e}, "
            f"rtol: {self.rtol:.3g}, atol: {self.atol:.3g}, Sample values: [{samples}]"
        )

    def accuracy(self) -> str:
        """One line with the PSNR, and how far the kernel and eager each are from float64."""
        psnr = "n/a" if self.psnr_db is None else f"{self.psnr_db:.1f} dB"
        kernel, eager = (
            "n/a" if error is None else f"{error:.2e}"
            for error in (self.kernel_error, self.eager_error)
        )
        return f"PSNR: {psnr}, relative RMS error against float64: kernel {kernel}, eager {eager}"


@dataclass(frozen=True)
class Verdict:
    """A pass, a failure (``mismatches``), or neither (``undecided`` gives the reason).

    Only a failure holds tensors: all ``expected`` outputs, and for each mismatch a mask of its
    wrong elements, or None where the shape or dtype is wrong. Where those would not fit in the
    memory cap, ``expected`` is empty and every mask is None. ``ill_conditioned`` names the op
    that magnifies rounding, on a pass that proves little. On a pass, ``maybe_nan`` is false only
    if no output holds a NaN, which the fast path knows for free.
    """

    passed: bool
    mismatches: tuple[Mismatch, ...] = ()
    ill_conditioned: str | None = None
    expected: tuple[Tensor, ...] = field(default=(), compare=False, repr=False)
    masks: tuple[Tensor | None, ...] = field(default=(), compare=False, repr=False)
    undecided: str | None = None
    maybe_nan: bool = field(default=False, compare=False)

    def __bool__(self) -> bool:
        """True only for a pass, so that `assert judge(inputs, actual)` means what it says."""
        return self.passed


def _number(value: float) -> str:
    # Nine digits tell any two float32 values apart.
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def psnr_db(actual: Tensor, expected: Tensor) -> float:
    """Peak signal-to-noise ratio, the peak being the greatest finite ``|expected|``.

    It is ``inf`` for equal tensors, and ``-inf`` where a NaN or an infinity is in only one.
    """
    wanted = plain(expected)
    return psnr_of(*_noise_and_peak(plain(actual), wanted), wanted.numel())


def relative_error(actual: Tensor, truth: Tensor) -> float:
    """The root-mean-square error, relative to the root mean square of the truth."""
    noise, _ = _noise_and_peak(plain(actual), plain(truth))
    signal = finite_norm(plain(truth))
    if signal == 0:
        return math.inf if noise else 0.0
    return noise / signal


def greatest_error(actual: Tensor, expected: Tensor) -> float:
    """The greatest ``|actual - expected|``, infinite where only one is a NaN."""
    pairs = chunks(plain(actual), plain(expected))
    return max((float(abs_difference(got, wanted).max()) for got, wanted in pairs), default=0.0)


def finite_norm(tensor: Tensor) -> float:
    """The 2-norm of the finite elements, in float64."""
    return math.hypot(*(float(finite_abs(part).norm()) for (part,) in chunks(tensor)))


def psnr_of(noise: float, peak: float, elements: int) -> float:
    """The PSNR in decibels, from the 2-norm of the difference and the greatest magnitude."""
    if noise == 0:
        return math.inf
    if peak == 0 or noise == math.inf:
        return -math.inf
    return 20 * (math.log10(peak) - math.log10(noise)) + 10 * math.log10(elements)


def abs_difference(actual: Tensor, expected: Tensor) -> Tensor:
    """``|actual - expected|`` in float64: zero for two NaNs, and infinite for a single one."""
    got, wanted = widest(actual), widest(expected)
    gap = (got - wanted).abs().nan_to_num_(math.inf, math.inf)
    if is_inexact(actual) or is_inexact(expected):
        return gap.masked_fill_(same(got, wanted), 0)
    # float64 cannot tell neighbouring large integers apart.
    return gap.clamp_(min=1).masked_fill_(actual.long() == expected.long(), 0)


def finite_abs(tensor: Tensor) -> Tensor:
    """The magnitudes in float64, with zero for NaNs and infinities."""
    return widest(tensor).abs().nan_to_num_(0, 0, 0)


def widest(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def flipped_zeros(actual: Tensor, expected: Tensor) -> Tensor | None:
    """Which `plain` elements are 0.0 in one tensor and -0.0 in the other; None if none is."""
    got, wanted = plain(actual), plain(expected)
    if not (got.is_floating_point() and wanted.is_floating_point()):
        return None
    mask = got.signbit() != wanted.signbit()
    if not mask.any():
        return None
    mask &= (got == 0) & (wanted == 0)
    return mask if mask.any() else None


def chunks(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Matching flat parts of tensors of one size, each small enough to be widened to float64."""
    return (parts for _, parts in located_chunks(*tensors))


def located_chunks(*tensors: Tensor) -> Iterator[tuple[Locate, Sequence[Tensor]]]:
    """As `chunks`, each after a function from an index in it to the position in the whole."""
    if tensors[0].numel():
        alike = (tensor.detach().reshape(tensors[0].shape) for tensor in tensors)
        for corner, parts in located_pieces(*alike, limit=_CHUNK):
            yield partial(_position, corner, parts[0].shape), [part.reshape(-1) for part in parts]


def _position(corner: Sequence[int], shape: Sequence[int], flat: int) -> tuple[int, ...]:
    position = []
    for start, size in zip(reversed(corner), reversed(shape), strict=True):
        flat, index = divmod(flat, size)
        position.append(start + index)
    return tuple(reversed(position))


def wrong_form(output: int, actual: Tensor, expected: Tensor) -> Mismatch:
    """The mismatch of an output with the wrong shape or dtype."""
    return Mismatch(
        output,
        actual_shape=tuple(actual.shape),
        actual_dtype=str(actual.dtype),
        expected_shape=tuple(expected.shape),
        expected_dtype=str(expected.dtype),
        mismatched=expected.numel(),
        total=expected.numel(),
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
    errors: Sequence[float | None] = (None, None)
    # Whether most of the suspects that were tried were wrong indeed. None if none was tried.
    most_suspects: bool | None = None


class MismatchTally:
    """Builds the `Mismatch` of one output from its parts, which may come in any order.

    A large output is judged one box at a time. The tally keeps the counts, the norms and the few
    worst elements of what it has been given, but not the values.
    """

    def __init__(self, output: int, actual: Tensor) -> None:
        self._found = wrong_form(output, actual, actual)
        self._count = self._elements = 0
        self._noise = self._peak = self._greatest_rel = 0.0
        self._worst: list[tuple[float, Sample]] = []
        self._rank = -math.inf  # of the box whose tolerance is reported: the worst that has one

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
        for locate, (own, right, mask) in located_chunks(got, wanted, wrong.mask):
            if mask.any():
                greatest = max(greatest, self._note(own, right, mask, locate, origin))
        if (rank := greatest if wrong.tolerance else -1) > self._rank:
            self._rank, (rtol, atol) = rank, wrong.tolerance or (0.0, 0.0)
            kernel, eager = wrong.errors
            self._found = replace(
                self._found, rtol=rtol, atol=atol, kernel_error=kernel, eager_error=eager
            )

    def mismatch(self) -> Mismatch:
        """For an output that has been given wrong elements."""
        return replace(
            self._found,
            mismatched=self._count,
            greatest_abs_diff=self._worst[0][0] if self._worst else 0.0,
            greatest_rel_diff=self._greatest_rel,
            samples=tuple(sample for _, sample in self._worst),
            psnr_db=psnr_of(self._noise, self._peak, self._elements),
        )

    def _note(
        self, got: Tensor, wanted: Tensor, mask: Tensor, locate: Locate, origin: Sequence[int]
    ) -> float:
        """Keeps the worst elements of one chunk, and returns its greatest difference."""
        gap = abs_difference(got, wanted).masked_fill_(~mask, -1)
        ratio = (gap / wanted.double().abs()).nan_to_num_(math.inf, math.inf)
        self._greatest_rel = max(self._greatest_rel, float(ratio.masked_fill_(gap <= 0, 0).max()))
        greatest = float(gap.max())
        if len(self._worst) < _SAMPLES or greatest > self._worst[-1][0]:
            gaps, order = gap.topk(min(_SAMPLES, int(mask.sum())))
            for size, at in zip(gaps.tolist(), order.tolist(), strict=True):
                place = tuple(map(operator.add, locate(at), origin))
                self._worst.append((size, Sample(place, got[at].item(), wanted[at].item())))
            self._worst.sort(key=lambda entry: (-entry[0], entry[1].position))
            del self._worst[_SAMPLES:]
        return greatest


def wrong_values(output: int, actual: Tensor, expected: Tensor, wrong: WrongElements) -> Mismatch:
    """The mismatch of an output that was compared in one piece."""
    tally = MismatchTally(output, actual)
    tally.add(actual, expected, wrong)
    return tally.mismatch()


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


def _noise_and_peak(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """The 2-norm of the difference, and the greatest finite magnitude in `expected`."""
    noise = peak = 0.0
    for got, wanted in chunks(actual, expected):
        wide = wanted.double()
        own, greatest = float((got.double() - wide).norm()), float(wide.abs().max())
        if not (math.isfinite(own) and wanted.is_floating_point()):
            own, greatest = float(abs_difference(got, wanted).norm()), float(finite_abs(wide).max())
        noise, peak = math.hypot(noise, own), max(peak, greatest)
    return noise, peak
