"""The rows of `acccheck.check` as a table, for a terminal and for a notebook."""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape

from ..base.log import printable
from .records import FAIL, PASS, SKIP, NodeRecord

_HEADINGS = ("node", "op", "status", "PSNR dB", "max error", "PSNR wide", "source", "reason")
_FIGURES = range(3, 6)  # the columns that are aligned to the right
_LEGEND = (
    "PSNR dB and max error are against eager; PSNR wide is against eager in the next wider type."
)
# A screenful. A longer table prints its failures and its least accurate rows.
_SCREEN_ROWS = 40
# One bit is 6 dB, and PSNR varies by about two bits with the peak of a tensor alone.
_NOTABLE_DB = 12
# The least that one rounding leaves: 6 dB for each bit of the significand, and one more.
_ROUNDED_DB = {"bfloat16": 54.0, "float16": 72.0, "float32": 150.0}
_COLOURS = {PASS: "#2e8b57", FAIL: "#d9342b", SKIP: "#888"}


def as_text(rows: Sequence[NodeRecord], *, whole: bool = True) -> list[str]:
    shown = rows if whole else _most_telling(rows)
    # The model's results have long names and few columns, so they get a table of their own.
    lines = [*_table([r for r in shown if r.graph]), *_table([r for r in shown if not r.graph])]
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
    """The node that falls farthest below the nodes before it and its own type, and from where."""
    found, lowest, drop = None, math.inf, float(_NOTABLE_DB)
    for row in rows:
        if row.wide_psnr_db is not None and not row.backward:
            before = min(lowest, _ROUNDED_DB.get(row.dtype or "", math.inf))
            if before < math.inf and before - row.wide_psnr_db > drop:
                found, drop = (row, before), before - row.wide_psnr_db
            lowest = min(lowest, row.wide_psnr_db)
    return found


def _table(rows: Sequence[NodeRecord]) -> Iterator[str]:
    columns = list(zip(*map(_cells, rows), strict=True))
    widths = {
        at: max(map(len, (_HEADINGS[at], *column)))
        for at, column in enumerate(columns)
        if any(column)
    }

    def line(texts: Sequence[str]) -> str:
        padded = (
            (str.rjust if at in _FIGURES else str.ljust)(texts[at], widths[at]) for at in widths
        )
        return f"  {'  '.join(padded)}".rstrip()

    for title, section in itertools.groupby(rows, _title):
        yield from (title, line(_HEADINGS), *(line(_cells(row)) for row in section))


def _remarks(rows: Sequence[NodeRecord]) -> Iterator[str]:
    counts = Counter(row.status for row in rows)
    yield _LEGEND
    yield f"Rows: {counts[PASS]} passed, {counts[FAIL]} failed, {counts[SKIP]} skipped"
    if loss := greatest_loss(rows):
        row, before = loss
        yield printable(
            f"Most accuracy is lost at or just before {row.name}"
            f"{f' ({row.source})' if row.source else ''}: "
            f"from {before:.1f} to {row.wide_psnr_db:.1f} dB"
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
    figures = ((row.psnr_db, ".1f"), (row.max_error, ".2e"), (row.wide_psnr_db, ".1f"))
    numbers = ["" if number is None else format(number, spec) for number, spec in figures]
    return list(
        map(
            printable,
            (
                row.name,
                row.op,
                row.status,
                *numbers,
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
