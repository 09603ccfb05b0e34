"""`acccheck sweep`: a matrix of ops, dtypes and layouts, checked on this torch and device.

The `catalogue` has the ops, and the `driver` hands them to processes that run `worker`. This module
has the cells and their outcomes: as data, in the state file, and as tables. It imports no torch.
"""

from __future__ import annotations

import itertools
import json
import os
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from ...base import formats
from ...base.errors import InputError
from ...base.log import aligned, listing, printable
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
    NOT_RUN = "not run"

    @property
    def is_finding(self) -> bool:
        return self not in (Status.PASS, Status.UNSUPPORTED, Status.NOT_RUN)


class CellResult(NamedTuple):
    """A cell's status, with a line that explains it and the folder that has its dump."""

    status: Status
    detail: str = ""
    evidence: str = ""  # a folder with a report.json, relative to the sweep's


Outcomes = Mapping[Cell, CellResult]

FORMAT = formats.FileFormat("a sweep", 1)
_ADVICE = "use --restart to set it aside, or --out for another folder"


class SweepState:
    """The outcomes so far, in a file that survives being cut off at any byte.

    Its first line says what was swept, and each later one holds the outcomes of a batch.
    """

    def __init__(self, path: Path, setup: Mapping[str, Any]) -> None:
        """Reads the file or starts it. `setup` is everything that an outcome depends on."""
        self._path = path
        self.outcomes: dict[Cell, CellResult] = {}
        if not path.exists():
            formats.write_text(path, json.dumps({"format": FORMAT.version, "setup": setup}) + "\n")
        try:
            self._resume(setup)
        except InputError as error:
            raise InputError(f"{error}; {_ADVICE}") from None

    def record(self, outcomes: Outcomes) -> None:
        with self._path.open("a") as file:
            print(json.dumps([[*cell, *outcome] for cell, outcome in outcomes.items()]), file=file)
        self.outcomes.update(outcomes)

    def _resume(self, setup: Mapping[str, Any]) -> None:
        path = self._path
        with formats.reading(path), formats.decoding(path):
            *lines, torn = path.read_bytes().split(b"\n")
            header = formats.parse_json(lines[0] if lines else b"", path)
            earlier = dict(FORMAT.require(header, path)["setup"])
        changes = [
            f"{key} was {earlier.get(key)!r} and is now {setup.get(key)!r}"
            for key in sorted({*earlier, *setup})
            if earlier.get(key) != setup.get(key)
        ]
        if changes:
            raise InputError(f"{path} is of another sweep ({'; '.join(changes)})")
        for number, line in enumerate(lines[1:], 2):
            try:
                for *cell, status, detail, evidence in json.loads(line):
                    outcome = CellResult(Status(status), str(detail), str(evidence))
                    self.outcomes[Cell(*cell)] = outcome
            except (ValueError, TypeError):
                raise InputError(f"line {number} of {path} is damaged") from None
        if torn:
            os.truncate(path, path.stat().st_size - len(torn))


def set_aside(path: Path) -> None:
    """Renames a state file, if there is one, so that a new sweep starts and nothing is lost."""
    names = (path.with_suffix(f".{number}.old") for number in itertools.count(1))
    if path.exists():
        path.rename(next(name for name in names if not name.exists()))


_MARKS = {
    Status.PASS: ".",
    Status.FAIL: "F",
    Status.SKIP: "s",
    Status.UNPLANNED: "U",
    Status.ERROR: "E",
    Status.CRASH: "C",
    Status.UNSUPPORTED: "-",
    Status.NOT_RUN: "?",
}
# How much of a finding the table shows, in characters and in cells. The CSV has all of it.
_DETAIL_WIDTH, _NAMED = 400, 3


def as_csv(outcomes: Outcomes) -> str:
    rows = ([*cell, status.value, *rest] for cell, (status, *rest) in outcomes.items())
    return "".join(map(csv_line, [Cell._fields + CellResult._fields, *rows]))


def as_table(outcomes: Outcomes, *, findings_only: bool = False) -> str:
    """A row for each op of a whole matrix, then each finding, then the totals."""
    findings = {cell: outcome for cell, outcome in outcomes.items() if outcome.status.is_finding}
    ops = dict.fromkeys(cell.op for cell in (findings if findings_only else outcomes))
    counts = Counter(outcome.status.value for outcome in outcomes.values())
    totals = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    sections = [_matrix(list(ops), outcomes) if ops else "", "\n".join(_findings(findings))]
    return "\n\n".join([*filter(None, sections), f"{len(outcomes)} cells: {totals}\n"])


def _matrix(ops: list[str], outcomes: Outcomes) -> str:
    dtypes = dict.fromkeys(cell.dtype for cell in outcomes)
    layouts = dict.fromkeys(cell.layout for cell in outcomes)

    def marks(op: str, dtype: str) -> str:
        return "".join(_MARKS[outcomes[Cell(op, dtype, layout)].status] for layout in layouts)

    rows = [["op", *dtypes], *([op, *(marks(op, dtype) for dtype in dtypes)] for op in ops)]
    legend = "  ".join(f"{mark} {status.value}" for status, mark in _MARKS.items())
    return "\n".join([*aligned(rows), "", f"One mark for each of: {', '.join(layouts)}", legend])


def _findings(findings: Outcomes) -> Iterator[str]:
    """Cells with the very same outcome share an entry."""
    groups: dict[CellResult, list[str]] = {}
    for cell, outcome in findings.items():
        groups.setdefault(outcome, []).append(" ".join(cell))
    for outcome, names in groups.items():
        yield f"{outcome.status.value.upper()} {listing(names[:_NAMED], len(names))}"
        yield f"    {textwrap.shorten(printable(outcome.detail), _DETAIL_WIDTH)}"
        if outcome.evidence:
            yield f"    see {printable(outcome.evidence)}"


def exit_status(outcomes: Outcomes) -> int:
    """1 for a mismatch; 2 if a cell was not run or broke, or none was checked; else 0."""
    statuses = {outcome.status for outcome in outcomes.values()}
    if Status.FAIL in statuses:
        return 1
    return 0 if statuses - {Status.SKIP, Status.UNSUPPORTED} == {Status.PASS} else 2
