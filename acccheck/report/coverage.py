"""How much of what ran was checked."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..base.log import counted
from ..base.skips import STAGES_OFF, Reason, SkipReason
from .conclusion import compared_graphs
from .results import Report


@dataclass(frozen=True)
class Coverage:
    """Library calls and whole graphs count only where the settings asked to check them."""

    checked: int
    launches: int
    uncounted_graphs: int
    library_calls: int  # that nobody asked to check
    compared_graphs: int  # forward and backward graphs, of which every value was compared
    graphs: int
    graphs_switched_off: int

    @classmethod
    def of(cls, report: Report) -> Coverage:
        unasked = sum(k.skips().get(SkipReason(Reason.LIBRARY), 0) for k in report.kernels)
        gaps = [gap for _, gap in compared_graphs(report)]
        return cls(
            sum(kernel.checked for kernel in report.kernels),
            sum(kernel.launches for kernel in report.kernels) - unasked,
            sum(bool(graph.uncounted()) for graph in report.graphs),
            unasked,
            gaps.count(None),
            len(gaps) - gaps.count(STAGES_OFF),
            gaps.count(STAGES_OFF),
        )

    def reaches(self, percent: float) -> bool:
        """Launches and graphs each must: a kernel's check cannot see a wrong compiler pass."""
        enough_graphs = 100 * self.compared_graphs >= percent * self.graphs
        return self.percent >= percent and enough_graphs and not self.uncounted_graphs

    def left_out(self) -> Iterator[str]:
        """What the figures do not count at all."""
        if self.library_calls:
            yield f"{counted(self.library_calls, 'library call')}, which ACCCHECK_LIBRARY=1 checks"
        if self.graphs_switched_off:
            graphs = counted(self.graphs_switched_off, "graph")
            yield f"the compiler's passes in {graphs}: {STAGES_OFF}"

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
            text += f", not counting {counted(self.uncounted_graphs, 'unchecked graph')}"
        if self.graphs:
            text += (
                f"; {self.compared_graphs:,} of {counted(self.graphs, 'graph')} compared with eager"
            )
        return text
