"""CSV whose text stays text when a spreadsheet opens it."""

from __future__ import annotations

import csv
from collections.abc import Iterable
from typing import TextIO

from ..base.log import printable

# A spreadsheet runs a cell that starts with one of these as a formula (OWASP, "CSV Injection").
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


class Sheet:
    """Writes a row of headings to `file`, and then a row for each call of `add`."""

    def __init__(self, file: TextIO, headings: Iterable[str]) -> None:
        self._writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        self._writer.writerow(headings)

    def add(self, cells: Iterable[object]) -> None:
        """Numbers are written as they are, and None as an empty cell."""
        self._writer.writerow(_as_text(c) if isinstance(c, str) else c for c in cells)


def _as_text(value: str) -> str:
    value = printable(value)
    return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
