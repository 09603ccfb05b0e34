"""Turns an `OpFinding` into lines for the log and details for the report, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ...base.sources import shorten
from ...plan import Op, Slice
from .culprit import Basis, OpFinding

_LISTED = 6
_GUILTY = {
    Basis.ONLY_OP: "it is the only op between the kernel's right values and its wrong output",
    Basis.STALE: "it runs too late, when its input has been overwritten",
    Basis.ALONE: "compiled alone, on eager's values, it is wrong too",
    Basis.PRECEDENT: "compiled alone, it was wrong for an earlier kernel",
}
_FUSION = "Only the fusion is wrong: compiled alone, each op tried is right"


def place(finding: OpFinding) -> Op | None:
    """The guilty op or, of several suspects, the last that has a source line."""
    return next((op for op in reversed(finding.suspects) if op.source), None)


def lines(finding: OpFinding) -> Iterator[str]:
    """The sentences that the log prints about the guilty op or the suspects."""
    op = finding.op
    if op and finding.basis in _GUILTY:
        yield f"Guilty op: {op.target} ({_GUILTY[finding.basis]})."
    elif op and finding.basis is Basis.FUSION:
        yield f"{_FUSION}; fused, they first go wrong at {op.target}."
    elif finding.basis is Basis.FUSION:
        yield f"{_FUSION}; fused, they are wrong."
    elif finding.basis is Basis.NOT_REPRODUCED and finding.window:
        yield (
            "No op is singled out: compiled afresh at a smaller size, alone and fused, they are "
            "right. The fault may need the full size, which acccheck minimize tries, or be in this "
            "kernel's own text or launch."
        )
    elif finding.basis is Basis.NOT_REPRODUCED:
        yield (
            "No op is singled out: compiled afresh, alone and fused, they are right. The fault is "
            "in this kernel's own text or launch, or needs the graph around it."
        )
    else:
        yield f"No op is singled out: {finding.note}."
    if finding.window:
        yield f"The ops were tried on a window around the worst element: {finding.window}."
    if len(finding.suspects) > 1:
        named = [_named(suspect) for suspect in finding.suspects]
        more = f" and {len(named) - _LISTED} before them" if len(named) > _LISTED else ""
        yield f"Suspects: {', '.join(named[-_LISTED:])}{more}"


def details(finding: OpFinding) -> dict[str, Any]:
    """The entries that the finding adds to a failure's `details`."""
    op = place(finding)
    return {
        "basis": finding.basis.value,
        "suspects": [suspect.name for suspect in finding.suspects],
        "module": (op and op.module) or None,
        "window": finding.window or None,
    }


def from_details(stored: Mapping[str, Any], part: Slice) -> OpFinding | None:
    """The inverse of `details`; None if they name ops that this slice does not have."""
    suspects = tuple(op for op in part.ops if op.name in stored.get("suspects", ()))
    if not suspects or len(suspects) != len(stored["suspects"]):
        return None
    note = "see the kernel's first failure"
    return OpFinding(Basis(stored["basis"]), suspects, note, stored.get("window") or "")


def _named(op: Op) -> str:
    name = op.target or op.name  # a constant has no op
    return f"{name} ({shorten(op.source)})" if op.source else name
