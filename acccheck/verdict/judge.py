"""The staged verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..tolerance import Tolerances
from .compare import plain, same
from .measure import wrong_form, wrong_values
from .result import Verdict


class Judge:
    """Compares a launch's outputs with those of its reference."""

    def __init__(
        self,
        reference: Callable[..., Sequence[Tensor]],
        tolerances: Tolerances | None = None,
        comparator: Callable[[Tensor, Tensor], bool] | None = None,
        max_bytes: int = 4 << 30,
    ) -> None:
        self.reference, self.tolerances, self.comparator = reference, tolerances, comparator
        self.max_bytes = max_bytes

    def expected(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        return tuple(self.reference(*inputs))

    def __call__(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Verdict:
        expected = self.expected(inputs)
        found: list[Any] = []
        for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            if got.shape != wanted.shape or got.dtype != wanted.dtype:
                found.append((wrong_form(index, got, wanted), None))
                continue
            fixed = self.tolerances and self.tolerances.for_dtype(got.dtype)
            rtol, atol = fixed or ((1e-4, 1e-5) if got.dtype.itemsize > 2 else (3e-2, 3e-2))
            a, e = plain(got), plain(wanted)
            wrong = ~same(a, e)
            if a.is_floating_point():
                wrong &= ~torch.isclose(a, e, rtol, atol)
            if not self.comparator(got, wanted) if self.comparator else wrong.any():
                found.append(wrong_values(index, got, wanted, wrong, (rtol, atol), None, wanted))
        if not found:
            return Verdict(True)
        mismatches, masks = zip(*found, strict=True)
        return Verdict(False, mismatches, expected=expected, masks=masks)
