"""Many ops share a compilation; a batch is split only to find which of them is at fault."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from .cells import BatchResult, Cell, CellResult, Status

Attempt = Callable[[Sequence[Cell]], BatchResult]

# With one bad op in sixteen, four parts compile 36 ops in 9 graphs; halves take 46 in 9.
_PARTS = 4


def batched(cells: Iterable[Cell], size: int) -> list[list[Cell]]:
    """Runs of at most `size` cells of one dtype and layout."""
    columns: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        columns.setdefault((cell.dtype, cell.layout), []).append(cell)
    return [batch for column in columns.values() for batch in _chunks(column, size)]


def resolve(batch: Sequence[Cell], attempt: Attempt) -> dict[Cell, CellResult]:
    """Finds each cell's outcome, by splitting the batch for as long as it is not clean.

    If no part shows the trouble of the whole, every op of the batch gets the finding.
    """
    trial = attempt(batch)
    refusals = dict(trial.unsupported)
    outcomes = {
        c: CellResult(Status.UNSUPPORTED, refusals[c.op]) for c in batch if c.op in refusals
    }
    rest = [cell for cell in batch if cell not in outcomes]
    if trial.outcome.status.clean or len(rest) <= 1:
        return outcomes | dict.fromkeys(rest, trial.outcome)
    for part in _chunks(rest, -(-len(rest) // _PARTS)):
        outcomes |= resolve(part, attempt)
    if _explained(trial.outcome.status, {outcome.status for outcome in outcomes.values()}):
        return outcomes
    detail = f"only in one graph of {', '.join(cell.op for cell in rest)}: {trial.outcome.detail}"
    together = dataclasses.replace(trial.outcome, detail=detail)
    return outcomes | {c: together for c in rest if outcomes[c].status is not Status.UNSUPPORTED}


def _explained(whole: Status, parts: set[Status]) -> bool:
    """Whether the parts account for the batch's trouble. A mismatch is never dropped."""
    if whole is Status.FAIL:
        return whole in parts
    # The parts of a skipped batch have now been checked.
    return whole is Status.SKIP or not all(part.clean for part in parts)


def _chunks(cells: Sequence[Cell], size: int) -> list[list[Cell]]:
    return [list(cells[start : start + size]) for start in range(0, len(cells), size)]
