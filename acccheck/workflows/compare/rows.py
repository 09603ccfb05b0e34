"""PASS, FAIL or SKIP for each tensor of one graph, read from disk one pair at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...graphs.stage import Stage
from ...intermediates.catalogue import INNER, INPUT, OUTPUT, RANDOM, RESULT, ValueEntry
from ...intermediates.matching import RELATED, is_guess, is_slice, match
from ...report.records import FAIL, PASS, SKIP
from .correspondence import renaming
from .difference import DifferenceStats, Window, best_window, difference, root_mean_square
from .dumps import Side

# A sum that cancels is left with the rounding of its terms, a few eps of their size.
_NOISE_EPS = 4
_NOISE = "only rounding noise on both sides, beside the node's other gradients"
_Pair = tuple[ValueEntry | None, ValueEntry | None]


@dataclass(frozen=True)
class Thresholds:
    """The user's tolerances, or None for the defaults, and how many wrong elements to list."""

    rtol: float | None = None
    atol: float | None = None
    topk: int = 10


@dataclass(frozen=True)
class Row:
    """The outcome for one pair of values. A side is None if only the other has the value."""

    graph: str
    first: ValueEntry | None
    second: ValueEntry | None
    status: str
    reason: str
    difference: DifferenceStats | None = None
    rtol: float | None = None
    atol: float | None = None

    @property
    def value(self) -> ValueEntry:
        value = self.first or self.second
        assert value is not None
        return value


class GraphComparison:
    """Pairs the values of one graph across two sides, and compares a pair on request.

    The default `rtol` is the square root of the epsilon of the graph's narrowest type. This is a
    fixed tolerance and not the verdict, and errors add up from node to node. Raises `Unrelated` if
    the two sides are of different graphs.
    """

    def __init__(self, first: Side, second: Side, limits: Thresholds) -> None:
        self._first, self._second, self._limits = first, second, limits
        ours, theirs = first.stage.values, second.stage.values
        self._renamed = renaming(first, second)
        self.pairs = list(_in_order(ours, theirs, match(ours, theirs, self._renamed)))
        self._eps = _coarsest_eps([*ours, *theirs])
        self._rtol = math.sqrt(self._eps) if limits.rtol is None else limits.rtol
        inputs = [(a, b) for a, b in self.pairs if a and b and a.role == INPUT]
        self._same_forms = all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in inputs)

    def row(self, a: ValueEntry | None, b: ValueEntry | None) -> Row:
        skip = Row(self._first.graph, a, b, SKIP, "")
        if a is None or b is None:
            return dataclasses.replace(skip, reason=self._why_alone(a, b))
        if not (a.file and b.file):
            side, value = ("second", b) if a.file else ("first", a)
            return dataclasses.replace(skip, reason=f"in the {side}: {value.missing}")
        if a.role == OUTPUT and self._same_forms and (a.shape, a.dtype) != (b.shape, b.dtype):
            row = dataclasses.replace(skip, status=FAIL, reason="the shapes or dtypes differ")
        else:
            row = self._compared(skip, self._first.store.get(a), self._second.store.get(b))
        # Kernels draw the same numbers from one seed, whatever the fusion; eager draws others.
        drawn = (a.random or b.random) and (row.status == FAIL or not self._is_generated())
        if drawn or (row.status == FAIL and self._is_noise(row)):
            return dataclasses.replace(skip, reason=RANDOM if drawn else _NOISE)
        return row

    def _is_noise(self, row: Row) -> bool:
        """A gradient that is zero but for rounding, as a bias's is before a norm or a softmax."""
        a, b, store = row.value, row.second, self._first.store
        if not (a.backward and b and row.difference) or self._limits.atol is not None:
            return False
        gradients = [v for v in self._first.stage.values if v.backward and v.file]
        nodes = {a.node} if a.node else {v.node for v in gradients if a.name in v.users}
        beside = (v for v in gradients if v.role == RESULT and v.node in nodes)
        scale = max((root_mean_square(store.get(v)) for v in beside), default=0.0)
        size = max(root_mean_square(store.get(a)), root_mean_square(self._second.store.get(b)))
        return size < _NOISE_EPS * self._eps * scale and row.difference.max_abs < math.inf

    def _is_generated(self) -> bool:
        return self._first.stage.stage == self._second.stage.stage == Stage.CODE.value

    def _why_alone(self, a: ValueEntry | None, b: ValueEntry | None) -> str:
        side, other = ("first", self._second) if a else ("second", self._first)
        value = a or b
        assert value is not None
        why = "the compiler rewrote, removed or added it"
        if not any(v.backward == value.backward for v in other.stage.values):
            why = other.stage.missing or "the other has no backward pass"
        elif other.stage.missing:
            why = other.stage.missing
        elif value.role == INNER:
            why = f"the other computes {value.node} by other ops"
        return f"only in the {side}: {why}"

    def _compared(self, row: Row, first: Tensor, second: Tensor) -> Row:
        shapes = f"{list(first.shape)} and {list(second.shape)}"
        unrelated = dataclasses.replace(
            row, reason=f"the node was rewritten, and these are unrelated: {shapes}"
        )
        if (aligned := _aligned(first, second)) is None:
            return unrelated
        first, second, how = aligned
        atol = self._limits.atol
        atol = self._rtol * root_mean_square(first) if atol is None else atol
        found = difference(first, second, self._rtol, atol, self._limits.topk)
        guessed = row.first and row.second and is_guess(row.first, row.second, self._renamed)
        if guessed and found.mismatched and found.relative_rms > RELATED:
            return unrelated
        reason = "within the tolerance" if found.max_abs else "identical"
        if found.mismatched:
            reason = f"{found.mismatched} of {first.numel()} elements are beyond the tolerance"
        status = FAIL if found.mismatched else PASS
        return Row(row.graph, row.first, row.second, status, reason + how, found, self._rtol, atol)


def _in_order(
    ours: Sequence[ValueEntry], theirs: Sequence[ValueEntry], pairs: dict[int, int]
) -> Iterator[_Pair]:
    """The first's order, with each value that only the second has before its next matched one."""
    matched = set(pairs.values())
    alone = [at for at in reversed(range(len(theirs))) if at not in matched]
    for at, value in enumerate(ours):
        while alone and alone[-1] < pairs.get(at, -1):
            yield None, theirs[alone.pop()]
        yield value, theirs[pairs[at]] if at in pairs else None
    yield from ((None, theirs[at]) for at in reversed(alone))


def _aligned(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, str] | None:
    """Views of one shape, and how they were taken."""
    if first.shape == second.shape:
        return first, second, ""
    if first.numel() == second.numel():
        return first, second.view(first.shape), "; the second is reshaped"
    if is_slice(first.shape, second.shape):
        window = best_window(first, second)
        return first, second[window], f"; the first is {_slice_text(window)} of the second"
    if is_slice(second.shape, first.shape):
        window = best_window(second, first)
        return first[window], second, f"; the second is {_slice_text(window)} of the first"
    return None


def _slice_text(window: Window) -> str:
    return f"the slice [{', '.join(f'{part.start}:{part.stop}' for part in window)}]"


def _coarsest_eps(values: Sequence[ValueEntry]) -> float:
    """The epsilon of the graph's narrowest type, whose rounding reaches the wider ones too.

    The rounding of float8 is made alike at every stage, and so does not count.
    """
    dtypes = {getattr(torch, value.dtype, None) for value in values}
    inexact = [
        dtype
        for dtype in dtypes
        if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
    ]
    return max((torch.finfo(dtype).eps for dtype in inexact if dtype.itemsize > 1), default=0.0)
