"""What `acccheck.explain` answers, and how it prints."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...base.log import printable
from ...report.results import Report
from ...report.summary import findings, workaround

SAME, ROUNDING, BUG = "same", "rounding", "bug"
COMPILED, EAGER, NEITHER = "compiled", "eager", "neither"
_SHOWN_MODULES = 3


@dataclass(repr=False)
class Explanation:
    """Why a compiled model differs from eager. Errors are RMS errors relative to the values."""

    verdict: str  # "same", "rounding" or "bug"
    report: Report  # of the checks that the verdict rests on
    closer: str = NEITHER  # "compiled", "eager" or "neither", to a wider type
    options: dict[str, Any] | None = None  # for `torch.compile`; tried, and found to remove it
    modules: list[str] = field(default_factory=list)  # the one that adds most comes first
    label: str = ""  # the result that the figures are of
    difference: float = 0.0  # between compiled and eager
    errors: dict[str, float] = field(default_factory=dict)  # of each side, against `wide_type`
    wide_type: str = ""
    added: dict[str, float] = field(default_factory=dict)  # by each of `modules`
    uncompiled: str | None = None  # the one module that removes it, if it is left uncompiled
    draws: bool = False  # whether the difference is that of two random streams
    remarks: list[str] = field(default_factory=list)
    compilations: int = 1

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        size = f"{self.label} differs from eager by {self.difference:.1e}" if self.label else ""
        if self.verdict == SAME:
            yield "Same: the compiled model gives eager's very bits."
        elif self.verdict == BUG:
            yield f"A bug: {size or 'it is wrong'}, and rounding does not explain it."
            yield from (f"  {line}" for line in findings(self.report))
        elif self.draws:
            yield f"No bug: {size}, since compiled code draws other random numbers."
        else:
            yield f"Only rounding: {size}, and every check of its kernels and graphs passes."
        if self.errors:
            who = "Neither is" if self.closer == NEITHER else f"{self.closer.capitalize()} is"
            both = ", ".join(f"{side} {error:.2e}" for side, error in self.errors.items())
            yield f"  {who} closer to {self.wide_type}: {both} (relative RMS error)."
        if self.modules:
            shown = (f"{name} ({self.added[name]:.1e})" for name in self.modules[:_SHOWN_MODULES])
            yield f"  Added most by: {', '.join(shown)}."
        if self.options:
            yield f"  Tried, and removes it: torch.compile(model, options={self.options!r})"
        elif self.uncompiled:
            yield f"  Tried, and removes it: torch.compiler.disable on {self.uncompiled}"
        elif self.verdict == BUG and (line := workaround(self.report)):
            yield f"  Work round it: {line}"
        yield from (f"  {remark}" for remark in self.remarks)
