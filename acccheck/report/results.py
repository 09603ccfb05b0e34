"""The report that users get from `checking()` and `check`, and `report.json`, which stores it."""

from __future__ import annotations

import json
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base import formats
from ..base.errors import InputError
from ..base.log import printable
from ..base.parsing import is_strict
from . import records, tables
from .conclusion import Conclusion
from .findings import undecided_entry
from .records import REPORT_FILE, AccuracyError, Failure
from .summary import summary

FORMAT = formats.FileFormat("a report", 1)
# A report of 100,000 kernels is a third of this.
MAX_BYTES = 256 * 2**20


class Report(records.RunRecords):
    """What a run found: a record for each kernel and graph, the failures, and the conclusion.

    Printing it gives the summary. `raise_on_failure` turns it into an assertion.
    """

    @property
    def conclusion(self) -> str:
        """One of `failed`, `undecided`, `unchecked`, `partial` and `verified`."""
        return Conclusion.of(self).name

    @property
    def missing(self) -> list[str]:
        """What was never checked, why, and how to get it checked."""
        return Conclusion.of(self).missing

    @property
    def ok(self) -> bool:
        """Whether nothing failed or is undecided. `conclusion` tells if anything was checked."""
        return not (self.failures or self.undecided())

    def undecided(self) -> list[Failure]:
        """An entry for each kernel and graph that differs from eager, and could not be judged."""
        return [undecided_entry(r, r.differences[0]) for r in self.tallies() if r.differences]

    def raise_on_failure(self) -> None:
        """Raises AccuracyError if failed or undecided; when strict, unless verified."""
        if not self.ok:
            raise AccuracyError(self.failures or self.undecided())
        # Inside a `checking()` block the question is about what has run so far.
        conclusion = Conclusion.of(replace(self, finished=True))
        strict = is_strict(os.environ) if self.strict is None else self.strict
        if strict and conclusion.status(strict=True):
            raise AccuracyError((), [printable(line) for line in conclusion.refusal()])

    def table(self) -> str:
        """Every row of `nodes`. Printing the report shows a screenful of them."""
        return "\n".join(tables.as_text(self.nodes))

    def __str__(self) -> str:
        table = tables.as_text(self.nodes, whole=False) if self.nodes else []
        return "\n".join(table + summary(self))

    def _repr_html_(self) -> str:
        return tables.as_html(self.nodes, summary(self))

    __repr__ = __str__

    def save(self, folder: Path) -> None:
        """Writes `report.json` to this folder."""
        # Indenting makes `json` use its slow encoder, which a job that is still running would pay.
        text = json.dumps(self.to_data(), indent=1 if self.finished else None)
        formats.write_text(folder / REPORT_FILE, f"{text}\n")

    def to_data(self) -> Any:
        """The content of `report.json`.

        `conclusion`, `missing`, `launches` and `undecided` are there for other programs. We work
        them out again when we read it.
        """
        conclusion = Conclusion.of(self)
        data = {
            "format": FORMAT.version,
            "conclusion": conclusion.name,
            "finished": self.finished,
            "missing": conclusion.missing,
            "rank": self.rank,
            "environment": self.environment,
            "kernels": [
                {"name": k.name, "launches": k.launches, "undecided": k.undecided, **vars(k)}
                for k in self.kernels
            ],
            "graphs": [{"undecided": graph.undecided, **vars(graph)} for graph in self.graphs],
            "failures": [vars(failure) for failure in self.failures],
        }
        if self.nodes:
            data["nodes"] = [vars(node) for node in self.nodes]
        return _strict(data)

    @classmethod
    def load(cls, path: Path) -> Report:
        """Reads the `report.json` of any release. Whatever is wrong with it is an `InputError`."""
        with formats.reading(path):
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"{path} is larger than a report may be ({MAX_BYTES >> 20} MB)")
        with FORMAT.open(path) as data:
            return cls.from_data(data, path.parent)

    @classmethod
    def from_data(cls, data: dict[str, Any], folder: Path | None) -> Report:
        required = {key: data[key] for key in ("kernels", "failures")}  # the rest has defaults
        nodes = [_with_floats(node) for node in data.get("nodes", [])]
        report = formats.from_data(cls, data | required | {"nodes": nodes, "folder": folder})
        for kernel in report.kernels:
            _require_figures(kernel)
        return report


def _require_figures(kernel: records.KernelRecord) -> None:
    """`outputs` and `first_nan` are plain dicts, so their type hints do not check their items."""
    for output in kernel.outputs:
        for name in (*records.OUTPUT_COUNTS, *["differing"] * ("outcome" in output)):
            formats.from_data(int, output[name], name)
        for name in records.OUTPUT_EXTREMES:
            formats.from_data(float | None, output[name], name)  # type: ignore[arg-type]
        if output.get("outcome", "equal") not in records.OUTPUT_OUTCOMES:
            raise ValueError(f"an output has the unknown outcome {output['outcome']!r}")
    if kernel.first_nan:
        formats.from_data(int, kernel.first_nan["time_ns"], "time_ns")


def _with_floats(node: dict[str, Any]) -> dict[str, Any]:
    """An infinite figure was stored as text."""
    names = ("psnr_db", "max_error", "wide_psnr_db", "wide_error")
    return node | {name: float(node[name]) for name in names if node.get(name) is not None}


def _strict(value: Any) -> Any:
    """JSON has no NaN, infinity or complex number; these and the like become text."""
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, (int, str)) else str(value)


def find_reports(path: Path) -> list[Path]:
    """The reports at or below a path, oldest first."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not (found := [path] if path.is_file() else sorted(path.rglob(REPORT_FILE))):
        raise InputError(f"there is no {REPORT_FILE} in or below {path}")
    return found
