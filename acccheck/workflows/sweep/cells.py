"""The cells of the sweep's matrix and their outcomes, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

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
