"""`report.json`: writing it, and reading it back."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from ..base import formats
from ..base.errors import InputError
from ..base.formats import reading, write_text
from .conclusion import Conclusion
from .records import (
    OUTPUT_COUNTS,
    OUTPUT_EXTREMES,
    OUTPUT_OUTCOMES,
    Failure,
    GraphRecord,
    KernelRecord,
    NodeRecord,
)
from .results import Report

FORMAT = formats.FileFormat("a report", 1)
FILE_NAME = "report.json"
# A report of 100,000 kernels is a third of this.
MAX_BYTES = 256 * 2**20


def save(report: Report, folder: Path) -> None:
    """Indenting makes `json` use its slow encoder, which a job that is still running would pay."""
    text = json.dumps(to_data(report), indent=1 if report.finished else None)
    write_text(folder / FILE_NAME, f"{text}\n")


def to_data(report: Report) -> Any:
    """`conclusion`, `missing`, `launches` and `undecided` are worked out again when it is read."""
    conclusion = Conclusion.of(report)
    data = {
        "format": FORMAT.version,
        "conclusion": conclusion.name,
        "finished": report.finished,
        "missing": conclusion.missing,
        "rank": report.rank,
        "environment": report.environment,
        "kernels": [
            {"name": k.name, "launches": k.launches, "undecided": k.undecided, **vars(k)}
            for k in report.kernels
        ],
        "graphs": [{"undecided": graph.undecided, **vars(graph)} for graph in report.graphs],
        "failures": [vars(failure) for failure in report.failures],
    }
    if report.nodes:
        data["nodes"] = [vars(node) for node in report.nodes]
    return _strict(data)


def load(path: Path) -> Report:
    with reading(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than a report may be ({MAX_BYTES >> 20} MB)")
    with FORMAT.open(path) as data:
        return from_data(data, path.parent)


def from_data(data: Any, folder: Path | None) -> Report:
    return Report(
        kernels=[_kernel(entry) for entry in data["kernels"]],
        graphs=formats.from_data(list[GraphRecord], data.get("graphs", []), "graphs"),
        failures=formats.from_data(list[Failure], data["failures"], "failures"),
        environment=dict(data.get("environment", {})),
        rank=None if data.get("rank") is None else int(data["rank"]),
        folder=folder,
        nodes=[_node(entry) for entry in data.get("nodes", [])],
        finished=_field(data, "finished", bool | None) if "finished" in data else None,
    )


def find(path: Path) -> list[Path]:
    """The reports at or below a path, oldest first."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} does not exist")
    if not (found := sorted(path.rglob(FILE_NAME))):
        raise InputError(f"there is no {FILE_NAME} in or below {path}")
    return found


def _kernel(entry: dict[str, Any]) -> KernelRecord:
    """`outputs` and `first_nan` are plain dicts, so their type hints do not check their items."""
    kernel = formats.from_data(KernelRecord, entry, "a kernel")
    for output in kernel.outputs:
        for name in OUTPUT_COUNTS:
            _field(output, name, int)
        for name in OUTPUT_EXTREMES:
            _field(output, name, float | None)
        if "outcome" in output:
            _field(output, "differing", int)
            if output["outcome"] not in OUTPUT_OUTCOMES:
                raise ValueError(f"an output has the unknown outcome {output['outcome']!r}")
    if kernel.first_nan:
        _field(kernel.first_nan, "time_ns", int)
    return kernel


def _node(entry: dict[str, Any]) -> NodeRecord:
    """An infinite figure was stored as text."""
    names = ("psnr_db", "max_error", "wide_psnr_db", "wide_error")
    figures = {name: float(entry[name]) for name in names if entry.get(name) is not None}
    return formats.from_data(NodeRecord, entry | figures)


def _field(entry: dict[str, Any], name: str, hint: Any) -> Any:
    return formats.from_data(hint, entry[name], name)


def _strict(value: Any) -> Any:
    """JSON has no NaN, infinity or complex number; these and the like become text."""
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, (int, str)) else str(value)
