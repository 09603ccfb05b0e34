"""`acccheck compare`: where the values of two stages or two dumps differ, and whether by rounding.

`dumps` loads the two sides, and `rows` compares them tensor by tensor. Here `Outcome` writes the
rows to `results.csv` and `topk.csv` and names the first that differ, and `Causes` says why they do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from ...base.formats import atomic
from ...base.log import counted
from ...graph_check.values import INPUT, WIDE, ValueEntry
from ...report.records import FAIL, PASS, SKIP
from ...report.tables import csv_line
from .dumps import Side
from .rows import OrderedRows, Row, Thresholds

RESULTS, TOP = "results.csv", "topk.csv"
_PLACE = ("row", "graph", "pass", "node", "source")
_SIDE = ("name", "op", "shape", "dtype", "kernel")
_RESULT_HEADINGS = (
    *(*_PLACE, "role", "status", "reason"),
    *("mismatched", "max_abs_diff", "max_rel_diff", "psnr_db", "rtol", "atol"),
    *(f"{side}_{name}" for side in ("first", "second") for name in _SIDE),
)
_TOP_HEADINGS = (*_PLACE, "rank", "position", "first", "second", "abs_diff", "rel_diff")
_ABSENT = ValueEntry("", "")  # its cells are all empty
_SHOWN = 3  # elements of the first divergence
# In a wider type, rounding shrinks by 8,192 times or more. A difference in what is computed stays
# as it is, and is taken for one if it keeps this share of its size.
_STAYS = 0.5


class Causes:
    """Tells whether rounding explains a difference between the two sides.

    It does if two things hold. Each side is within rounding of its own eager graph, which is the
    verdict that its dump has stored. And those two graphs compute the same thing, which their
    values in a wider type show. The second can fail with no bug at all: the code or its random
    numbers have changed, or an op such as a batch norm mixes the rows of a batch.
    """

    def __init__(self, first: Sequence[Side], second: Sequence[Side]) -> None:
        self._is_one_run = first[0].folder == second[0].folder
        sides = [(n, s) for n, own in (("first", first), ("second", second)) for s in own]
        faults = [(name, text) for name, side in sides for text in side.faults()]
        # Two stages of one run share the faults of the stages before them.
        times = Counter(text for _, text in faults if self._is_one_run)
        self.faults = [f"in the {name}, {text}" for name, text in faults if times[text] < 2]
        self._unjudged = [f"in the {name}, {why}" for name, s in sides if (why := s.unjudged())]
        # For each node that both sides have in a wider type: its difference, if that is large.
        self._wide: dict[tuple[str, bool, str], float] = {}
        wide = [[side.at(WIDE) for side in own] for own in (first, second)]
        other_inputs = set()  # the graphs that start from values which differ already
        for row in () if self._is_one_run else OrderedRows(wide[0], wide[1], Thresholds()):
            if row.value.role == INPUT and row.differs:
                other_inputs.add(row.graph)
            elif row.difference and row.graph not in other_inputs:
                size = row.difference.norm if row.status == FAIL else 0.0
                self._wide[row.node] = max(size, self._wide.get(row.node, 0.0))

    def is_in_the_program(self, row: Row) -> bool:
        """Whether eager has this difference too, even in a wider type."""
        found = row.difference
        return found is not None and 0 < _STAYS * found.norm <= self._wide.get(row.node, 0.0)

    def of(self, row: Row) -> str:
        if row.value.role == INPUT:
            return "It is an input of the graph, so the cause lies in code that ran before."
        if self.is_in_the_program(row):
            return (
                "Rounding does not explain it, and nor does the compiler: eager differs as much, "
                "even in a wider type. Look for other code or random numbers, an op that mixes the "
                "rows of a batch, or a change in eager itself."
            )
        if self.faults:
            if any(value and value.passed is False for value in (row.first, row.second)):
                return "Rounding does not explain it: the kernel is wrong."
            return "Rounding alone does not explain the results: see what is wrong, below."
        if self._unjudged:
            return f"Whether rounding explains it is not known: {self._unjudged[0]}."
        if row.difference and (self._is_one_run or row.node in self._wide):
            return "Rounding explains it: by the verdict, both sides are within rounding of eager."
        return (
            "Whether rounding explains it is not known: each side is within rounding of its own "
            "eager graph, but those two could not be compared on the same inputs."
        )


class Outcome:
    """Writes the rows to their tables, and keeps the few that the conclusion names."""

    def __init__(self, rows: OrderedRows, causes: Causes, folder: Path) -> None:
        self._rows, self._causes = rows, causes
        self._counts: Counter[str] = Counter()
        self._computed = 0  # tensors that were compared, inputs aside
        # The first row whose bits differ, that eager differs at too, and that fails.
        self._differing: Row | None = None
        self._changed: Row | None = None
        self._failed: Row | None = None
        with atomic(folder / RESULTS) as results, atomic(folder / TOP) as top:
            results.write(csv_line(_RESULT_HEADINGS).encode())
            top.write(csv_line(_TOP_HEADINGS).encode())
            for number, row in enumerate(tqdm(rows, unit="tensor", disable=None, leave=False), 1):
                line, worst = _csv_lines(number, row)
                results.write(line.encode())
                top.write(worst.encode())
                self._counts[row.status] += 1
                self._computed += row.status != SKIP and row.value.role != INPUT
                self._differing = self._differing or (row if row.differs else None)
                self._changed = self._changed or (row if causes.is_in_the_program(row) else None)
                self._failed = self._failed or (row if row.status == FAIL else None)

    def status(self, *, by_tolerance_alone: bool) -> int:
        is_unexplained = self._changed or (self._differing and self._causes.faults)
        if self._failed or (is_unexplained and not by_tolerance_alone):
            return 1
        return 2 if self._rows.left_out or not self._computed else 0

    def lines(self) -> Iterator[str]:
        yield from (f"Not compared: {reason}" for reason in self._rows.left_out)
        if self._differing:
            yield from self._site("The bits first differ at", self._differing)
        if self._changed and self._changed not in (self._differing, self._failed):
            yield from self._site("The two programs first differ at", self._changed)
        if row := self._failed:
            lines = self._site("First divergence:", row)
            yield from [next(lines)] if row is self._differing else lines
            yield from _beyond_tolerance(row)
        elif not self._computed:
            yield "NOTHING WAS COMPARED but inputs: the table says why for each tensor."
        elif self._differing:
            yield "Every tensor that both sides have is within the tolerance."
        else:
            yield "No divergence: every tensor that both sides have is identical."
        yield from (f"Wrong by more than rounding: {fault}" for fault in self._causes.faults)
        counts = ", ".join(f"{self._counts[status]} {status}" for status in (PASS, FAIL, SKIP))
        yield f"{counted(self._counts.total(), 'tensor')}: {counts}"

    def _site(self, title: str, row: Row) -> Iterator[str]:
        value = row.value
        where = filter(None, (f"graph {row.graph}", "backward" * value.backward, row.module))
        at = f" at {value.source}" if value.source else ""
        yield f"{title} {value.node or value.name} ({', '.join(where)}){at}"
        for side, one in (("first: ", row.first), ("second:", row.second)):
            if one:
                made = f" = {one.op}" * bool(one.op) + f", by {one.kernel}" * bool(one.kernel)
                yield f"  {side} {one.name} {one.dtype}{list(one.shape)}{made}"
        if found := row.difference:
            yield (
                f"  greatest abs diff {found.max_abs:.3e}, greatest rel diff {found.max_rel:.3e}, "
                f"PSNR {found.psnr_db:.1f} dB"
            )
        yield f"  {self._causes.of(row)}"


def _beyond_tolerance(row: Row) -> Iterator[str]:
    found = row.difference
    yield f"  {row.reason}" + (f"; rtol {found.rtol:.3g}, atol {found.atol:.3g}" if found else "")
    for element in found.worst[:_SHOWN] if found else ():
        yield f"  at {list(element.position)}: {element.first:.9g} and {element.second:.9g}"


def _csv_lines(number: int, row: Row) -> tuple[str, str]:
    """The row's line of `results.csv`, and its lines of `topk.csv`."""
    value, figures, worst = row.value, tuple[object, ...]([None] * 6), ""
    way = "backward" if value.backward else "forward"
    place = number, row.graph, way, value.node or value.name, value.source
    if found := row.difference:
        psnr = round(found.psnr_db, 1)
        figures = found.mismatched, found.max_abs, found.max_rel, psnr, found.rtol, found.atol
        for rank, (at, *numbers) in enumerate(found.worst, 1):
            worst += csv_line((*place, rank, str(list(at)), *numbers))
    cells = [*place, value.role, row.status, row.reason, *figures]
    for side in (row.first or _ABSENT, row.second or _ABSENT):
        shape = str(list(side.shape)) if side.dtype else ""
        cells += side.name, side.op, shape, side.dtype, side.kernel
    return csv_line(cells), worst
