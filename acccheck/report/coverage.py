"""How much of what ran was checked."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..skips import UNCOUNTED, Reason
from .results import Report


@dataclass(frozen=True)
class Coverage:
    """Library calls count only where the settings asked to check them."""

    checked: int
    launches: int
    uncounted_graphs: int

    @classmethod
    def of(cls, report: Report) -> Coverage:
        unasked = sum(k.skip_reasons.get(Reason.LIBRARY.value, 0) for k in report.kernels)
        return cls(
            sum(kernel.checked for kernel in report.kernels),
            sum(kernel.launches for kernel in report.kernels) - unasked,
            sum(any(UNCOUNTED in note for note in graph.notes) for graph in report.graphs),
        )

    @property
    def percent(self) -> float:
        return 100 * self.checked / self.launches if self.launches else 0.0

    @property
    def rounded(self) -> str:
        """Downwards: one skip in a million must not read as 100%."""
        return f"{math.floor(self.percent * 10) / 10:g}%"

    def __str__(self) -> str:
        text = f"{self.rounded} of kernel launches checked ({self.checked:,} of {self.launches:,})"
        if self.uncounted_graphs:
            text += f", not counting {self.uncounted_graphs} unchecked graph(s)"
        return text
