"""The outcomes as a table for people and as CSV."""

from __future__ import annotations

import io
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from ...base.log import printable
from ...report.spreadsheet import Sheet
from .cells import Cell, CellResult, Status

_MARKS = {
    Status.PASS: ".",
    Status.FAIL: "F",
    Status.SKIP: "s",
    Status.UNPLANNED: "U",
    Status.ERROR: "E",
    Status.CRASH: "C",
    Status.UNSUPPORTED: "-",
}
_NOT_RUN = "?"
# How much of a finding the table shows, in characters and in cells. The CSV has all of it.
_DETAIL_WIDTH, _NAMED = 400, 3


def as_csv(cells: Sequence[Cell], outcomes: Mapping[Cell, CellResult]) -> str:
    text = io.StringIO()
    sheet = Sheet(text, [*Cell._fields, "status", "detail", "evidence"])
    for cell in cells:
        found = outcomes.get(cell)
        rest = (found.status.value, found.detail, found.evidence) if found else ("not run", "", "")
        sheet.add((*cell, *rest))
    return text.getvalue()


def as_table(
    cells: Sequence[Cell], outcomes: Mapping[Cell, CellResult], *, findings_only: bool = False
) -> str:
    """A row for each op, then each finding, then the totals."""
    findings = [cell for cell in cells if cell in outcomes and not outcomes[cell].status.clean]
    ops = list(dict.fromkeys(cell.op for cell in (findings if findings_only else cells)))
    sections = [
        _matrix(ops, cells, outcomes),
        _findings(findings, outcomes),
        [_totals(cells, outcomes)],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _matrix(
    ops: list[str], cells: Sequence[Cell], outcomes: Mapping[Cell, CellResult]
) -> list[str]:
    if not ops:
        return []
    dtypes = list(dict.fromkeys(cell.dtype for cell in cells))
    layouts = list(dict.fromkeys(cell.layout for cell in cells))

    def marks(op: str, dtype: str) -> str:
        found = (outcomes.get(Cell(op, dtype, layout)) for layout in layouts)
        return "".join(_MARKS[outcome.status] if outcome else _NOT_RUN for outcome in found)

    rows = [["op", *dtypes], *([op, *(marks(op, dtype) for dtype in dtypes)] for op in ops)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    legend = "  ".join(f"{mark} {status.value}" for status, mark in _MARKS.items())
    return [
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        "",
        f"One mark for each of: {', '.join(layouts)}",
        f"{legend}  {_NOT_RUN} not run",
    ]


def _findings(cells: list[Cell], outcomes: Mapping[Cell, CellResult]) -> list[str]:
    """Cells with the very same outcome share an entry."""
    groups: dict[CellResult, list[str]] = {}
    for cell in cells:
        groups.setdefault(outcomes[cell], []).append(" ".join(cell))
    lines = []
    for outcome, names in groups.items():
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        lines.append(f"{outcome.status.value.upper()} {', '.join(names[:_NAMED])}{more}")
        lines.append(f"    {textwrap.shorten(printable(outcome.detail), _DETAIL_WIDTH)}")
        if outcome.evidence:
            lines.append(f"    see {printable(outcome.evidence)}")
    return lines


def _totals(cells: Sequence[Cell], outcomes: Mapping[Cell, CellResult]) -> str:
    counts = Counter(
        outcomes[cell].status.value if cell in outcomes else "not run" for cell in cells
    )
    return f"{len(cells)} cells: " + ", ".join(f"{n} {name}" for name, n in counts.most_common())
