"""The rows of `acccheck.check` as a table, for a terminal and for a notebook."""

from __future__ import annotations

import itertools
import math
import os
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape

from ..base.log import printable
from .records import FAIL, PASS, SKIP, NodeRecord

_HEADINGS = (
    *("node", "op", "status", "PSNR dB", "max error", "wide error"),
    *("module", "source", "reason"),
)
_FIGURES = range(3, 6)  # the columns that are aligned to the right
_LEGEND = (
    "PSNR dB and max error are against eager.",
    "wide error is the relative RMS error against eager in the next wider type.",
)
# A screenful. A longer table prints its failures and its least accurate rows.
_SCREEN_ROWS = 40
# On a narrow screen these columns go, in this order, and these are then cut to no less than this.
_OPTIONAL = tuple(map(_HEADINGS.index, ("reason", "op", "PSNR dB")))
_CUT = tuple(map(_HEADINGS.index, ("node", "module", "source")))
_NARROWEST = 8
# A relative error that grows by less than two bits is no news.
_NOTABLE = 4
# What one rounding may leave.
_ROUNDED = {"bfloat16": 2.0**-9, "float16": 2.0**-12, "float32": 2.0**-25}
_COLOURS = {PASS: "#2e8b57", FAIL: "#d9342b", SKIP: "#888"}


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
        heading = f'<th colspan="{len(_HEADINGS)}" style="text-align:left">{escape(title)}</th>'
        lines += [f"<tr>{heading}</tr>", *(_html_row("td", _cells(row)) for row in section)]
    text = escape("\n".join([*(_remarks(rows) if rows else ()), *summary]))
    table = "\n".join(lines)
    return (
        f'<div style="max-height:32em;overflow:auto"><table>{table}</table></div><pre>{text}</pre>'
    )


def greatest_loss(rows: Sequence[NodeRecord]) -> tuple[NodeRecord, float] | None:
    """The node whose relative error rises most above those before it and its type's, and from what.

    PSNR would not do: it falls wherever a tensor merely has fewer outliers.
    """
    found, worst, growth = None, 0.0, float(_NOTABLE)
    for row in rows:
        if row.wide_error is not None and not row.backward:
            before = max(worst, _ROUNDED.get(row.dtype or "", 0.0))
            if before and row.wide_error / before > growth:
                found, growth = (row, before), row.wide_error / before
            worst = max(worst, row.wide_error)
    return found


def _table(rows: Sequence[NodeRecord], width: float) -> Iterator[str]:
    widths = _fitted(list(zip(*map(_cells, rows), strict=True)), width)

    def line(texts: Sequence[str]) -> str:
        cut = {at: _shortened(texts[at], own) for at, own in widths.items()}
        padded = ((str.rjust if at in _FIGURES else str.ljust)(cut[at], widths[at]) for at in cut)
        return f"  {'  '.join(padded)}".rstrip()

    for title, section in itertools.groupby(rows, _title):
        yield from (title, line(_HEADINGS))
        for row in section:
            yield line(cells := _cells(row))
            if row.status == FAIL and row.reason and _OPTIONAL[0] not in widths:
                yield from textwrap.wrap(cells[-1], int(width), initial_indent=" " * 4)


def _fitted(columns: Sequence[Sequence[str]], width: float) -> dict[int, int]:
    """The width of each column that is shown."""
    widths = {
        at: max(map(len, (_HEADINGS[at], *own))) for at, own in enumerate(columns) if any(own)
    }

    def excess() -> float:
        return sum(widths.values()) + 2 * len(widths) - width

    for at in _OPTIONAL:
        if excess() > 0:
            widths.pop(at, None)
    while widths and excess() > 0:
        widest = max((at for at in _CUT if at in widths), key=widths.__getitem__)
        if widths[widest] <= _NARROWEST:
            break
        widths[widest] -= 1
    return widths


def _shortened(text: str, width: int) -> str:
    """The end of a name or a path tells most."""
    return text if len(text) <= width else f"..{text[2 - width :]}"


def _remarks(rows: Sequence[NodeRecord]) -> Iterator[str]:
    counts = Counter(row.status for row in rows)
    yield from _LEGEND
    yield f"Rows: {counts[PASS]} passed, {counts[FAIL]} failed, {counts[SKIP]} skipped"
    if loss := greatest_loss(rows):
        row, before = loss
        place = ", ".join(filter(None, (row.module, row.source)))
        yield printable(
            f"Most accuracy is lost at or just before {row.name}{f' ({place})' if place else ''}: "
            f"the relative error rises from {before:.1e} to {row.wide_error:.1e}"
        )


def _most_telling(rows: Sequence[NodeRecord]) -> list[NodeRecord]:
    loss = greatest_loss(rows)

    def rank(row: NodeRecord) -> tuple[bool, bool, bool, float]:
        psnrs = [psnr for psnr in (row.psnr_db, row.wide_psnr_db) if psnr is not None]
        least = 0.0 if row.status == FAIL else min(psnrs, default=math.inf)
        return row.status != FAIL, not (loss and row is loss[0]), row.backward, least

    chosen = set(map(id, sorted(rows, key=rank)[:_SCREEN_ROWS]))
    return [row for row in rows if id(row) in chosen]


def _title(row: NodeRecord) -> str:
    if not row.graph:
        return "against your own code"
    return printable(f"graph {row.graph}{', backward' if row.backward else ''}")


def _cells(row: NodeRecord) -> list[str]:
    figures = ((row.psnr_db, ".1f"), (row.max_error, ".2e"), (row.wide_error, ".1e"))
    numbers = ["" if number is None else format(number, spec) for number, spec in figures]
    return list(
        map(
            printable,
            (
                row.name,
                row.op,
                row.status,
                *numbers,
                row.module,
                os.path.basename(row.source or ""),
                row.reason,
            ),
        )
    )


def _html_row(tag: str, texts: Sequence[str]) -> str:
    cells = []
    for at, text in enumerate(texts):
        style = f"text-align:{'right' if at in _FIGURES else 'left'}"
        if _HEADINGS[at] == "status" and text in _COLOURS:
            style += f";font-weight:bold;color:{_COLOURS[text]}"
        cells.append(f'<{tag} style="{style}">{escape(text)}</{tag}>')
    return f"<tr>{''.join(cells)}</tr>"
