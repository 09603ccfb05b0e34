"""What a verdict says, and its wording."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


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
        return (
            f"Output idx: {self.output}, "
            f"actual_shape={list(self.actual_shape)}, actual_dtype={self.actual_dtype}, "
            f"expected_shape={list(self.expected_shape)}, expected_dtype={self.expected_dtype}, "
            f"Mismatched: {self.mismatched}/{self.total} ({self._share()}), "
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

    def _share(self) -> str:
        return f"{self.mismatched / max(self.total, 1):.1%}"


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


def _number(value: float) -> str:
    # Nine digits tell any two float32 values apart.
    return f"{value:.9g}" if isinstance(value, float) else str(value)
