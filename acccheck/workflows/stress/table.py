"""Prints the results of `acccheck stress`: a row for each shape, a column for each distribution."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from .cells import StressCell
from .distributions import NAMES
from .worker import CRASHED, FAILED, SKIPPED, Result

_LISTED = 10  # failures that get a line of their own
_GUARDS = (
    "It fails at other shapes only. Dynamo may compile another kernel for those, and always does "
    "for size 1: confirm with acccheck minimize, which goes through torch.compile."
)


def failures(results: Mapping[StressCell, Result]) -> list[StressCell]:
    return [cell for cell, result in results.items() if result.status in (FAILED, CRASHED)]


def lines(results: Mapping[StressCell, Result]) -> Iterator[str]:
    rows: dict[str, list[str]] = {"shape": list(NAMES)}
    for cell, result in results.items():
        rows.setdefault(cell.shape, []).append(result.status)
    width, widths = max(map(len, rows)), [max(len(name), len(CRASHED)) for name in NAMES]
    for shape, row in rows.items():
        yield "  ".join([shape.ljust(width), *map(str.ljust, row, widths)]).rstrip()
    yield ""
    skips = Counter(result.detail for result in results.values() if result.status == SKIPPED)
    yield from (f"{SKIPPED} in {count} cells: {reason}" for reason, count in skips.items())
    failed = failures(results)
    yield from (f"{cell.file_name}: {results[cell].detail}" for cell in failed[:_LISTED])
    if len(failed) > _LISTED:
        yield f"and {len(failed) - _LISTED} more files named data_stress_*.pth"
    if failed and all(cell.symbol for cell in failed):
        yield _GUARDS
    yield f"{len(failed)} of {len(results) - skips.total()} launches were wrong."
