"""Writes `results.csv` and `topk.csv` row by row, and words the conclusion that is printed."""

from __future__ import annotations

import contextlib
import io
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...base.formats import atomic
from ...graph_check.values.store import INPUT, ValueEntry
from ...report.records import FAIL, PASS, SKIP
from ...report.spreadsheet import Sheet
from .rows import Row

RESULTS, TOP = "results.csv", "topk.csv"
_PLACE = ("row", "graph", "pass", "node", "source")
_SIDE = ("name", "op", "shape", "dtype", "kernel")
_RESULT_HEADINGS = (
    *(*_PLACE, "role", "status", "reason"),
    *("mismatched", "max_abs_diff", "max_rel_diff", "psnr_db", "rtol", "atol"),
    *(f"{side}_{name}" for side in ("first", "second") for name in _SIDE),
)
_TOP_HEADINGS = (*_PLACE, "rank", "position", "first", "second", "abs_diff", "rel_diff")
_SHOWN = 3  # elements of the first divergence


@dataclass
class Totals:
    """What the conclusion needs to know of the rows, which are not kept."""

    counts: Counter[str] = field(default_factory=Counter)
    computed: int = 0  # tensors that were compared, inputs aside
    first_failure: Row | None = None


def write(rows: Iterable[Row], folder: Path) -> Totals:
    totals = Totals()
    with (
        _sheet(folder / RESULTS, _RESULT_HEADINGS) as results,
        _sheet(folder / TOP, _TOP_HEADINGS) as top,
    ):
        for number, row in enumerate(rows, 1):
            place = _place(number, row)
            sides = (*_side(row.first), *_side(row.second))
            results.add((*place, row.value.role, row.status, row.reason, *_figures(row), *sides))
            for rank, (at, *numbers) in enumerate(
                row.difference.worst if row.difference else (), 1
            ):
                top.add((*place, rank, str(list(at)), *numbers))
            totals.counts[row.status] += 1
            totals.computed += row.status != SKIP and row.value.role != INPUT
            if row.status == FAIL and totals.first_failure is None:
                totals.first_failure = row
    return totals


def conclusion(totals: Totals) -> Iterator[str]:
    if row := totals.first_failure:
        yield from _divergence(row)
    elif totals.computed:
        yield "No divergence: every tensor that both sides have is within the tolerance."
    else:
        yield "NOTHING WAS COMPARED but inputs: the table says why for each tensor."
    counts = ", ".join(f"{totals.counts[status]} {status}" for status in (PASS, FAIL, SKIP))
    yield f"{totals.counts.total()} tensors: {counts}"


def _divergence(row: Row) -> Iterator[str]:
    value = row.value
    where = f"graph {row.graph}{', backward' * value.backward}"
    at = f" at {value.source}" if value.source else ""
    yield f"First divergence: {value.node or value.name} ({where}){at}"
    for side, one in (("first: ", row.first), ("second:", row.second)):
        if one:
            made = f" = {one.op}" * bool(one.op) + f", by {one.kernel}" * bool(one.kernel)
            yield f"  {side} {one.name} {one.dtype}{list(one.shape)}{made}"
    yield f"  {row.reason}"
    if found := row.difference:
        yield (
            f"  greatest abs diff {found.max_abs:.3e}, greatest rel diff {found.max_rel:.3e}, "
            f"PSNR {found.psnr_db:.1f} dB; rtol {row.rtol:.3g}, atol {row.atol:.3g}"
        )
        for element in found.worst[:_SHOWN]:
            yield f"  at {list(element.position)}: {element.first:.9g} and {element.second:.9g}"


@contextlib.contextmanager
def _sheet(path: Path, headings: Iterable[str]) -> Iterator[Sheet]:
    with atomic(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")  # type: ignore[type-var]
        try:
            yield Sheet(text, headings)
        finally:
            text.detach()


def _place(number: int, row: Row) -> tuple[object, ...]:
    value = row.value
    way = "backward" if value.backward else "forward"
    return number, row.graph, way, value.node or value.name, value.source


def _side(value: ValueEntry | None) -> tuple[str, ...]:
    if value is None:
        return ("",) * len(_SIDE)
    shape = str(list(value.shape)) if value.dtype else ""
    return value.name, value.op, shape, value.dtype, value.kernel


def _figures(row: Row) -> tuple[object, ...]:
    if (found := row.difference) is None:
        return (None,) * 6
    psnr = round(found.psnr_db, 1) if math.isfinite(found.psnr_db) else found.psnr_db
    return found.mismatched, found.max_abs, found.max_rel, psnr, row.rtol, row.atol
