"""`report.json`: writing it, and reading it back."""

from __future__ import annotations

import json
import math
import typing
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar

from ..base.errors import InputError
from ..base.files import write_text
from .conclusion import Conclusion
from .records import OUTPUT_COUNTS, OUTPUT_EXTREMES, Failure, GraphRecord, KernelRecord, NodeRecord
from .results import Report

FORMAT = 1
FILE_NAME = "report.json"
# A report of 100,000 kernels is a third of this.
MAX_BYTES = 256 * 2**20

Record = TypeVar("Record", KernelRecord, GraphRecord, NodeRecord, Failure)


def save(report: Report, folder: Path) -> None:
    write_text(folder / FILE_NAME, json.dumps(to_data(report), indent=1) + "\n")


def to_data(report: Report) -> Any:
    """`conclusion`, `missing`, `launches` and `undecided` are worked out again when it is read."""
    conclusion = Conclusion.of(report)
    data = {
        "format": FORMAT,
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
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than a report may be ({MAX_BYTES >> 20} MB)")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error})") from None
    if not (isinstance(data, dict) and isinstance(data.get("format"), int)):
        raise InputError(f"{path} is not a report of acccheck")
    if data["format"] > FORMAT:
        raise InputError(f"{path} has format {data['format']}; upgrade acccheck to read it")
    try:
        return from_data(data, path.parent)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error})") from None


def from_data(data: Any, folder: Path | None) -> Report:
    _require("finished", data.get("finished"), (bool, NoneType))
    return Report(
        kernels=[_kernel(entry) for entry in data["kernels"]],
        graphs=[_record(GraphRecord, entry) for entry in data.get("graphs", [])],
        failures=[_record(Failure, entry) for entry in data["failures"]],
        environment=dict(data.get("environment", {})),
        rank=None if data.get("rank") is None else int(data["rank"]),
        folder=folder,
        nodes=[_node(entry) for entry in data.get("nodes", [])],
        finished=data.get("finished"),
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
    kernel = _record(KernelRecord, entry)
    for output in kernel.outputs:
        for name in OUTPUT_COUNTS:
            _require(name, output[name], int)
        for name in OUTPUT_EXTREMES:
            _require(name, output[name], (float, int, NoneType))
    if kernel.first_nan:
        _require("time_ns", kernel.first_nan["time_ns"], int)
    return kernel


def _node(entry: dict[str, Any]) -> NodeRecord:
    """An infinite figure was stored as text."""
    names = ("psnr_db", "max_error", "wide_psnr_db")
    figures = {name: float(entry[name]) for name in names if entry.get(name) is not None}
    return _record(NodeRecord, entry | figures)


def _record(kind: type[Record], entry: dict[str, Any]) -> Record:
    """Fields that this version does not know are left out."""
    types = _field_types(typing.cast(Any, kind))
    values = {name: value for name, value in entry.items() if name in types}
    for name, value in values.items():
        outer, inner = types[name]
        _require(name, value, outer)
        if inner and value:
            for item in value.values() if isinstance(value, dict) else value:
                _require(f"an item of {name}", item, inner)
    return kind(**values)


def _require(name: str, value: Any, classes: Any) -> None:
    if not isinstance(value, classes):
        raise TypeError(f"{name} is a {type(value).__name__}")


@cache
def _field_types(kind: Any) -> dict[str, tuple[Any, Any]]:
    """For each field, its classes and those of its items."""
    types = {}
    for name, hint in typing.get_type_hints(kind).items():
        item = typing.get_args(hint)[-1] if typing.get_origin(hint) in (list, dict) else Any
        types[name] = _classes(hint), None if item is Any else _classes(item)
    return types


def _classes(hint: Any) -> tuple[Any, ...]:
    options = typing.get_args(hint) if isinstance(hint, UnionType) else (hint,)
    return tuple(typing.get_origin(option) or option for option in options)


def _strict(value: Any) -> Any:
    """JSON has no NaN, infinity or complex number; these and the like become text."""
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, (int, str)) else str(value)
