"""Tables as text: the rows of `acccheck.check` for a terminal or a notebook, and lines of CSV."""

from __future__ import annotations

import csv
import io
import itertools
import math
import os
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from ..base.log import printable
from .records import FAIL, PASS, SKIP, NodeRecord

_FIGURES = ("PSNR dB", "max error", "wide error")  # these columns are aligned to the right
_COLUMNS = ("node", "op", "status", *_FIGURES, "module", "source", "reason")
_HEADINGS = {column: column for column in _COLUMNS}
# A screenful. A longer table prints its failures and its least accurate rows.
_SCREEN_ROWS = 40
# On a narrow screen these columns go, in this order, and these are then cut to no less than this.
_OPTIONAL, _CUT, _NARROWEST = ("reason", "op", "PSNR dB"), ("node", "module", "source"), 8
# A relative error that grows by less than two bits is no news.
_NOTABLE = 4.0
# What one rounding may leave.
_ROUNDED = {"bfloat16": 2.0**-9, "float16": 2.0**-12, "float32": 2.0**-25}
_COLOURS = {PASS: "#2e8b57", FAIL: "#d9342b", SKIP: "#888"}
# A spreadsheet runs a cell that starts with one of these as a formula (OWASP, "CSV Injection").
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def csv_line(cells: Iterable[object]) -> str:
    """One row of a CSV file, whose text stays text in a spreadsheet. None is an empty cell."""
    line = io.StringIO()
    writer = csv.writer(line, quoting=csv.QUOTE_ALL)
    writer.writerow(_no_formula(printable(c)) if isinstance(c, str) else c for c in cells)
    return line.getvalue()


def _no_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def as_text(rows: Sequence[NodeRecord], *, whole: bool = True) -> list[str]:
    """Unless it is `whole`, the table is a screenful that fits the terminal's width."""
    shown = rows if whole else _most_telling(rows)
    width = math.inf if whole else shutil.get_terminal_size((100, 0)).columns
    # The model's results have long names and few columns, so they get a table of their own.
    parts = [r for r in shown if r.graph], [r for r in shown if not r.graph]
    lines = [line for part in parts for line in _table(part, width)]
    if len(shown) < len(rows):
        lines.append(f"  ... and {len(rows) - len(shown)} more: print(report.table())")
    return [*lines, *_remarks(rows)]


def as_html(rows: Sequence[NodeRecord], summary: Sequence[str]) -> str:
    lines = [_html_row("th", _HEADINGS)] if rows else []
    for title, section in itertools.groupby(rows, _title):
        heading = f'<th colspan="{len(_COLUMNS)}" style="text-align:left">{escape(title)}</th>'
        lines += [f"<tr>{heading}</tr>", *(_html_row("td", _cells(row)) for row in section)]
    text = escape("\n".join([*(_remarks(rows) if rows else ()), *summary]))
    table = "<table>" + "\n".join(lines) + "</table>"
    return f'<div style="max-height:32em;overflow:auto">{table}</div><pre>{text}</pre>'


def _greatest_loss(rows: Sequence[NodeRecord]) -> tuple[NodeRecord | None, float]:
    """The node whose relative error rises most above those before it and its type's, and from what.

    PSNR would not do: it falls wherever a tensor merely has fewer outliers.
    """
    found, start, worst, growth = None, 0.0, 0.0, _NOTABLE
    for row in rows:
        if row.wide_error is not None and not row.backward:
            before = max(worst, _ROUNDED.get(row.dtype or "", 0.0))
            if before and row.wide_error / before > growth:
                found, start, growth = row, before, row.wide_error / before
            worst = max(worst, row.wide_error)
    return found, start


def _table(rows: Sequence[NodeRecord], width: float) -> Iterator[str]:
    widths = _fitted([_cells(row) for row in rows], width)
    for title, section in itertools.groupby(rows, _title):
        yield from (title, _line(_HEADINGS, widths))
        for row in section:
            yield _line(_cells(row), widths)
            if row.status == FAIL and row.reason and "reason" not in widths:
                yield from textwrap.wrap(printable(row.reason), int(width), initial_indent=" " * 4)


def _fitted(rows: Sequence[dict[str, str]], width: float) -> dict[str, int]:
    """The width of each column that is shown."""
    used = (column for column in _COLUMNS if any(row[column] for row in rows))
    widths = {column: max(len(row[column]) for row in (_HEADINGS, *rows)) for column in used}
    while sum(widths.values()) + 2 * len(widths) > width:
        if optional := [column for column in _OPTIONAL if column in widths]:
            del widths[optional[0]]
        elif wide := [column for column in _CUT if widths.get(column, 0) > _NARROWEST]:
            widths[max(wide, key=widths.__getitem__)] -= 1
        else:
            break
    return widths


def _line(cells: dict[str, str], widths: dict[str, int]) -> str:
    """A long cell loses its start, since the end of a name or a path tells most."""
    line = ""
    for column, width in widths.items():
        text = cells[column] if len(cells[column]) <= width else f"..{cells[column][2 - width :]}"
        line += "  " + (text.rjust(width) if column in _FIGURES else text.ljust(width))
    return line.rstrip()


def _remarks(rows: Sequence[NodeRecord]) -> Iterator[str]:
    counts = Counter(row.status for row in rows)
    yield "PSNR dB and max error are against eager."
    yield "wide error is the relative RMS error against eager in the next wider type."
    yield f"Rows: {counts[PASS]} passed, {counts[FAIL]} failed, {counts[SKIP]} skipped"
    row, before = _greatest_loss(rows)
    if row:
        place = ", ".join(filter(None, (row.module, row.source)))
        yield printable(
            f"Most accuracy is lost at or just before {row.name}{f' ({place})' if place else ''}: "
            f"the relative error rises from {before:.1e} to {row.wide_error:.1e}"
        )


def _most_telling(rows: Sequence[NodeRecord]) -> list[NodeRecord]:
    loss, _ = _greatest_loss(rows)

    def rank(row: NodeRecord) -> tuple[bool, bool, bool, float]:
        psnrs = [psnr for psnr in (row.psnr_db, row.wide_psnr_db) if psnr is not None]
        least = 0.0 if row.status == FAIL else min(psnrs, default=math.inf)
        return row.status != FAIL, row is not loss, row.backward, least

    chosen = set(map(id, sorted(rows, key=rank)[:_SCREEN_ROWS]))
    return [row for row in rows if id(row) in chosen]


def _title(row: NodeRecord) -> str:
    graph = f"graph {row.graph}{', backward' if row.backward else ''}"
    return printable(graph) if row.graph else "against your own code"


def _cells(row: NodeRecord) -> dict[str, str]:
    figures = ((row.psnr_db, ".1f"), (row.max_error, ".2e"), (row.wide_error, ".1e"))
    numbers = ["" if number is None else format(number, spec) for number, spec in figures]
    source = os.path.basename(row.source or "")
    texts = row.name, row.op, row.status, *numbers, row.module, source, row.reason
    return dict(zip(_COLUMNS, map(printable, texts), strict=True))


def _html_row(tag: str, cells: dict[str, str]) -> str:
    row = ""
    for column, text in cells.items():
        style = f"text-align:{'right' if column in _FIGURES else 'left'}"
        if column == "status" and text in _COLOURS:
            style += f";font-weight:bold;color:{_COLOURS[text]}"
        row += f'<{tag} style="{style}">{escape(text)}</{tag}>'
    return f"<tr>{row}</tr>"
