"""The cells of the sweep's matrix and their outcomes: as data, in the state file, and as tables."""

from __future__ import annotations

import json
import os
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from ...base import formats
from ...base.errors import InputError
from ...base.formats import FileFormat, decoding, parse_json
from ...base.log import printable
from ...report.tables import csv_line

LAYOUTS = ("contiguous", "strided", "dynamic")
DEFAULT_DTYPES = ("float32", "bfloat16", "float16", "int64", "bool")
DTYPES = (*DEFAULT_DTYPES, "float64", "int32", "int16", "int8", "uint8", "complex64")


class Cell(NamedTuple):
    """One op, in one dtype, on inputs of one layout."""

    op: str
    dtype: str
    layout: str


class Status(str, Enum):
    """The outcome of a cell. The values are stored in `state.jsonl` and `results.csv`."""

    PASS = "pass"
    FAIL = "fail"  # compiled code gave wrong numbers
    SKIP = "skip"  # a launch went unchecked
    UNPLANNED = "unplanned"  # the wrapper and its plan disagree: a fault of acccheck
    ERROR = "error"  # compiling or running raised, though eager does not
    CRASH = "crash"  # the process died or hung
    UNSUPPORTED = "unsupported"  # eager has no such op for this dtype

    @property
    def clean(self) -> bool:
        return self in (Status.PASS, Status.UNSUPPORTED)


@dataclass(frozen=True)
class CellResult:
    """A cell's status, with a line that explains it and the folder that has its dump."""

    status: Status
    detail: str = ""
    evidence: str = ""  # a folder with a report.json, relative to the sweep's


@dataclass(frozen=True)
class BatchResult:
    """What came of compiling some ops as one graph."""

    outcome: CellResult  # of all the ops that eager supports, together
    unsupported: tuple[tuple[str, str], ...] = ()  # op and eager's message


FORMAT = FileFormat("a sweep", 1)
_ADVICE = "use --restart to set it aside, or --out for another folder"


class SweepState:
    """The outcomes so far, in a file that survives being cut off at any byte.

    Its first line says what was swept, and each later one holds the outcomes of a batch.
    """

    def __init__(self, path: Path, setup: Mapping[str, Any]) -> None:
        """Reads the file or starts it. `setup` is everything that an outcome depends on."""
        self._path = path
        self.outcomes: dict[Cell, CellResult] = {}
        if path.exists():
            try:
                self._resume(setup)
            except InputError as error:
                raise InputError(f"{error}; {_ADVICE}") from None
        else:
            formats.write_text(path, json.dumps({"format": FORMAT.version, "setup": setup}) + "\n")

    def record(self, outcomes: Mapping[Cell, CellResult]) -> None:
        rows = [[*cell, o.status.value, o.detail, o.evidence] for cell, o in outcomes.items()]
        with self._path.open("ab") as file:
            file.write(json.dumps(rows).encode() + b"\n")
        self.outcomes.update(outcomes)

    def _resume(self, setup: Mapping[str, Any]) -> None:
        with formats.reading(self._path):
            content = self._path.read_bytes()
        *lines, torn = content.split(b"\n")
        self._check_header(lines[0] if lines else b"", setup)
        for number, line in enumerate(lines[1:], 2):
            try:
                self.outcomes.update(_row(*row) for row in json.loads(line))
            except (ValueError, TypeError):
                raise InputError(f"line {number} of {self._path} is damaged") from None
        if torn:
            os.truncate(self._path, len(content) - len(torn))

    def _check_header(self, line: bytes, setup: Mapping[str, Any]) -> None:
        header = FORMAT.require(parse_json(line, self._path), self._path)
        with decoding(self._path):
            earlier = dict(header["setup"])
        changes = [
            f"{key} was {earlier.get(key)!r} and is now {setup.get(key)!r}"
            for key in sorted({*earlier, *setup})
            if earlier.get(key) != setup.get(key)
        ]
        if changes:
            raise InputError(f"{self._path} is of another sweep ({'; '.join(changes)})")


def set_aside(path: Path) -> None:
    """Renames a state file, if there is one, so that a new sweep starts and nothing is lost."""
    number = 1
    while path.exists():
        old = path.with_suffix(f".{number}.old")
        if not old.exists():
            path.rename(old)
        number += 1


def _row(
    op: str, dtype: str, layout: str, status: str, detail: str, evidence: str
) -> tuple[Cell, CellResult]:
    return Cell(op, dtype, layout), CellResult(Status(status), str(detail), str(evidence))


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
    text = csv_line([*Cell._fields, "status", "detail", "evidence"])
    for cell in cells:
        found = outcomes.get(cell)
        rest = (found.status.value, found.detail, found.evidence) if found else ("not run", "", "")
        text += csv_line((*cell, *rest))
    return text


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
