"""All the rows of a comparison, in the order in which the program computed them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...base.errors import InputError
from ...intermediates.catalogue import INPUT
from ...report.records import PASS, SKIP
from .correspondence import Unrelated, paired
from .dumps import Side
from .rows import GraphComparison, Row, Thresholds


class OrderedRows:
    """Yields the rows of all graphs: forward passes in order, then backward passes in reverse.

    That is the order of computation, so the first row that fails is the first divergence. Each row
    is worked out only when it is asked for.
    """

    def __init__(self, first: Sequence[Side], second: Sequence[Side], limits: Thresholds) -> None:
        """Raises InputError if no graph of the one corresponds to a graph of the other."""
        self.left_out: list[str] = []
        self._graphs: list[GraphComparison] = []
        self._skipped: list[Row] = []
        for ours, theirs in paired(first, second):
            try:
                if ours is None or theirs is None:
                    raise Unrelated(f"it is only in the {'first' if ours else 'second'} dump")
                self._graphs.append(GraphComparison(ours, theirs, limits))
            except Unrelated as why:
                self._leave_out(ours, theirs, str(why))
        if not self._graphs:
            raise InputError(f"nothing can be compared: {'; '.join(self.left_out[:4])}")

    def __len__(self) -> int:
        return sum(len(graph.pairs) for graph in self._graphs) + len(self._skipped)

    def __iter__(self) -> Iterator[Row]:
        for backward, graphs in ((False, self._graphs), (True, self._graphs[::-1])):
            for graph in graphs:
                for a, b in graph.pairs:
                    if any(value and value.backward == backward for value in (a, b)):
                        yield graph.row(a, b)
        yield from self._skipped

    def require_same_inputs(self) -> None:
        """Raises `InputError` if the first graph had different inputs in the two dumps.

        A later graph's inputs may rightly differ, by what the graphs before it did.
        """
        graph = self._graphs[0]
        for a, b in graph.pairs:
            if a and b and a.role == INPUT and not a.backward and a.file != b.file:
                row = graph.row(a, b)
                if a.file and b.file and row.status != PASS:
                    raise InputError(
                        f"the dumps were made from different inputs: {a.name} of graph {row.graph} "
                        f"({row.reason}). Give both runs the same seed, data and weights"
                    )

    def _leave_out(self, ours: Side | None, theirs: Side | None, why: str) -> None:
        graph = next(side.graph for side in (ours, theirs) if side)
        self.left_out.append(f"graph {graph}: {why}")
        self._skipped += (Row(graph, v, None, SKIP, why) for v in ours.stage.values) if ours else ()
        if theirs:
            self._skipped += (Row(graph, None, v, SKIP, why) for v in theirs.stage.values)
