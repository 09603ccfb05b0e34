"""The outcomes so far, in a file that survives being cut off at any byte.

Its first line says what was swept, and each later one holds the outcomes of a batch.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...base import formats
from ...base.errors import InputError
from ...base.formats import FileFormat, decoding, parse_json
from .cells import Cell, CellResult, Status

FORMAT = FileFormat("a sweep", 1)
_ADVICE = "use --restart to set it aside, or --out for another folder"


class State:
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
