"""Compares two sides tensor by tensor, in the order in which the program computed them.

A row gets PASS, FAIL or SKIP by a fixed tolerance. One pair of tensors is read from disk at a time.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.errors import InputError
from ...graph_check.values import INNER, INPUT, OUTPUT, RANDOM, RESULT, SUMMED, WIDE, ValueEntry
from ...graph_check.values.pairing import RELATED, is_guess, is_slice, pair, paired_nodes
from ...graphs.stage import Stage
from ...report.records import FAIL, PASS, SKIP
from ...trace import graph_trace
from ...verdict import metrics
from .dumps import Side

# In the search for a slice: the places tried on a corner of it, and the best of them, in full.
_PLACES, _FINALISTS, _CORNER = 4096, 8, 4
# A sum that cancels is left with the rounding of its terms, a few eps of their size.
_NOISE_EPS = 4
_NOISE = "only rounding noise on both sides, beside the node's other gradients"
_Pair = tuple[ValueEntry | None, ValueEntry | None]


class Element(NamedTuple):
    """One element that is beyond the tolerance, with both values and their difference."""

    position: tuple[int, ...]
    first: complex
    second: complex
    absolute: float
    relative: float


class DifferenceStats:
    """How two tensors of one shape differ: the figures of one row of the comparison.

    An element mismatches if `|second - first| > atol + rtol * |first|`. Integers must be equal. A
    NaN equals a NaN, and is infinitely far from any number. `worst` has the `topk` mismatches that
    differ most. `norm` is that of the difference, and `signal` is that of the first tensor.
    """

    def __init__(self, first: Tensor, second: Tensor, rtol: float, atol: float, topk: int) -> None:
        self.rtol, self.atol, self.mismatched = rtol, atol, 0
        self.max_abs = self.max_rel = self.norm = self.signal = peak = 0.0
        self.worst: list[Element] = []
        is_exact = not (metrics.is_inexact(first) or metrics.is_inexact(second))
        for locate, (a, b) in metrics.located_chunks(first, second):
            gap, size = metrics.abs_difference(a, b), metrics.finite_abs(a)
            ratio = (gap / size).nan_to_num_(0, math.inf)
            wrong = (gap > (0 if is_exact else atol + rtol * size)).nonzero().flatten()
            self.mismatched += len(wrong)
            self.max_abs = max(self.max_abs, float(gap.max()))
            self.max_rel = max(self.max_rel, float(ratio.max()))
            self.norm = math.hypot(self.norm, gap.norm())
            self.signal, peak = math.hypot(self.signal, size.norm()), max(peak, float(size.max()))
            at = wrong[gap[wrong].topk(min(topk, len(wrong))).indices]
            columns = (column[at].tolist() for column in (a, b, gap, ratio))
            self.worst += map(Element, map(locate, at.tolist()), *columns)
            self.worst = heapq.nsmallest(topk, self.worst, key=lambda e: (-e.absolute, e.position))
        self.psnr_db = metrics.psnr_of(self.norm, peak, first.numel())


def _rms(tensor: Tensor) -> float:
    """A NaN or an infinity counts as zero. Integers give zero: they do not round."""
    has_floats = metrics.is_inexact(tensor) and tensor.numel()
    return metrics.finite_norm(tensor) / math.sqrt(tensor.numel()) if has_floats else 0.0


def best_window(part: Tensor, whole: Tensor) -> tuple[slice, ...]:
    """The slice of `whole` that is nearest to `part`."""
    sizes = list(zip(part.shape, whole.shape, strict=True))
    aligned = [list(dict.fromkeys([*range(0, w - p + 1, p), w - p])) for p, w in sizes]
    anywhere = [range(w - p + 1) for p, w in sizes]
    starts = itertools.chain(itertools.product(*aligned), itertools.product(*anywhere))
    windows = [
        tuple(slice(at, at + p) for at, (p, _) in zip(start, sizes, strict=True))
        for start in dict.fromkeys(itertools.islice(starts, _PLACES))
    ]
    corner = (slice(_CORNER),) * part.dim()
    windows.sort(key=lambda window: _distance(part[corner], whole[window][corner]))
    return min(windows[:_FINALISTS], key=lambda window: _distance(part, whole[window]))


def _distance(first: Tensor, second: Tensor) -> float:
    parts = metrics.chunks(first, second)
    return math.hypot(*(float(metrics.abs_difference(a, b).norm()) for a, b in parts))


class Thresholds(NamedTuple):
    """The user's tolerances, or None for the defaults, and how many wrong elements to list."""

    rtol: float | None = None
    atol: float | None = None
    topk: int = 10


@dataclass
class Row:
    """The outcome for one pair of values. A side is None if only the other has the value."""

    graph: str
    first: ValueEntry | None
    second: ValueEntry | None
    module: str = ""
    status: str = SKIP
    reason: str = ""
    differs: bool = False  # whether any element does, even if that is excused
    difference: DifferenceStats | None = None

    @property
    def value(self) -> ValueEntry:
        value = self.first or self.second
        assert value is not None
        return value

    @property
    def node(self) -> tuple[str, bool, str]:
        """Names the value's node, or the input or output that it is, alike at every stage."""
        return self.graph, self.value.backward, self.value.node or self.value.name


class GraphComparison:
    """Pairs the values of one graph across two sides, and compares a pair on request.

    The default `rtol` is the square root of the epsilon of the graph's narrowest type. This is a
    fixed tolerance and not the verdict, and errors add up from node to node. If the two graphs
    cannot be compared at all, `left_out` says why.
    """

    def __init__(self, first: Side, second: Side, limits: Thresholds, left_out: str = "") -> None:
        self.name, self._first, self._second, self._limits = first.graph, first, second, limits
        ours, theirs = first.stage.values, second.stage.values
        self.left_out, self._renamed = (left_out, {}) if left_out else _renaming(first, second)
        pairs = {} if self.left_out else pair(ours, theirs, self._renamed)
        self.pairs = list(_in_order(ours, theirs, pairs))
        self._modules = {node.name: node.module for node in first.catalogue.nodes}
        is_wide = first.stage.stage == WIDE  # but its inputs are not
        self._eps = _coarsest_eps([v for v in ours + theirs if not (is_wide and v.role == INPUT)])
        inputs = [(a, b) for a, b in self.pairs if a and b and a.role == INPUT]
        self._same_forms = all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in inputs)

    def row(self, a: ValueEntry | None, b: ValueEntry | None) -> Row:
        row = Row(self.name, a, b, self._modules.get(a.node, "") if a else "")
        if a is None or b is None:
            row.reason = self.left_out or self._why_alone(row)
            return row
        if not (a.file and b.file):
            row.reason = f"in the second: {b.missing}" if a.file else f"in the first: {a.missing}"
            return row
        if a.role == OUTPUT and self._same_forms and (a.shape, a.dtype) != (b.shape, b.dtype):
            row.status, row.reason, row.differs = FAIL, "the shapes or dtypes differ", True
        else:
            self._measure(row, a, b)
        # Kernels draw the same numbers from one seed, whatever the fusion; eager draws others.
        is_generated = self._first.stage.stage == self._second.stage.stage == Stage.CODE.value
        drawn = (a.random or b.random) and (row.status == FAIL or not is_generated)
        if drawn or (row.status == FAIL and self._is_noise(row)):
            row.status, row.reason, row.difference = SKIP, RANDOM if drawn else _NOISE, None
        return row

    def _measure(self, row: Row, a: ValueEntry, b: ValueEntry) -> None:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        row.reason = f"the node was rewritten, and these are unrelated: {shapes}"
        if (aligned := _aligned(self._first.store.get(a), self._second.store.get(b))) is None:
            return
        (first, second, how), (rtol, atol, topk) = aligned, self._limits
        rtol = math.sqrt(self._eps) if rtol is None else rtol
        atol = rtol * _rms(first) if atol is None else atol
        found = DifferenceStats(first, second, rtol, atol, topk)
        guessed = is_guess(a, b, self._renamed.get(a.node, a.node), resized=not self._same_forms)
        if guessed and found.mismatched and found.norm > RELATED * found.signal:
            return
        reason = "within the tolerance" if found.max_abs else "identical"
        if found.mismatched:
            reason = f"{found.mismatched} of {first.numel()} elements are beyond the tolerance"
        row.status, row.reason = FAIL if found.mismatched else PASS, reason + how
        row.difference, row.differs = found, found.max_abs > 0

    def _is_noise(self, row: Row) -> bool:
        """A gradient that is zero but for rounding, as a bias's is before a norm or a softmax."""
        a, b, store = row.value, row.second, self._first.store
        if not (a.backward and b and row.difference) or self._limits.atol is not None:
            return False
        gradients = [v for v in self._first.stage.values if v.backward and v.file]
        nodes = {a.node} if a.node else {v.node for v in gradients if a.name in v.users}
        beside = (v for v in gradients if v.role == RESULT and v.node in nodes)
        scale = max((_rms(store.get(v)) for v in beside), default=0.0)
        size = max(_rms(store.get(a)), _rms(self._second.store.get(b)))
        return size < _NOISE_EPS * self._eps * scale and row.difference.max_abs < math.inf

    def _why_alone(self, row: Row) -> str:
        side, other = ("first", self._second.stage) if row.first else ("second", self._first.stage)
        why = "the compiler rewrote, removed or added it"
        if not any(value.backward == row.value.backward for value in other.values):
            why = "the other has no backward pass"
        elif row.value.role == INNER:
            why = f"the other computes {row.value.node} by other ops"
        return f"only in the {side}: {other.missing or why}"


def _renaming(first: Side, second: Side) -> tuple[str, dict[str, str]]:
    """Why two graphs do not correspond, or else the second's name for each of the first's."""
    for side in (first, second):
        if all(value.role == INPUT for value in side.stage.values):
            why = side.stage.missing or "the graph computes nothing"
            return f"it has no values at stage {side.stage.stage}: {why}", {}
    ours, theirs = first.catalogue.nodes, second.catalogue.nodes
    if 2 * len(shared := paired_nodes(ours, theirs)) < min(len(ours), len(theirs)):
        counts = f"of their {len(ours)} and {len(theirs)} nodes, only {len(shared)}"
        return f"the graphs are of different code: {counts} are the same ops in the same order", {}
    own, others = _left_over(first.inputs(), second.inputs())
    if own and others and len(own) != len(others):
        only = f"only the first has {own[0]}, and only the second has {others[0]}"
        return f"the graphs take different inputs: {only}", {}
    names = {node.name: shared.get(node.name, f"{node.name} of the first") for node in ours}
    names |= {own + SUMMED: other + SUMMED for own, other in names.items()}
    kinds = "", graph_trace.INPUT, graph_trace.GRADIENT
    return "", names | {k + a: k + b for a, b in zip(own, others, strict=False) for k in kinds}


def _left_over(ours: Collection[Any], theirs: Collection[Any]) -> tuple[list[Any], list[Any]]:
    return [key for key in ours if key not in theirs], [key for key in theirs if key not in ours]


def _by_name(sides: Sequence[Side]) -> dict[tuple[str, int], Side]:
    """Keys each graph by name and occurrence, since names repeat after Dynamo is reset."""
    names = [side.graph for side in sides]
    return {(side.graph, names[:at].count(side.graph)): side for at, side in enumerate(sides)}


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
    """Views of one shape, and the end of a sentence that says how they were taken."""
    if first.numel() == second.numel():
        how = "" if first.shape == second.shape else "; the second is reshaped"
        return first, second.view(first.shape), how
    if is_slice(first.shape, second.shape):
        window = best_window(first, second)
        return first, second[window], f"; the first is {_slice_text(window)} of the second"
    if is_slice(second.shape, first.shape):
        window = best_window(second, first)
        return first[window], second, f"; the second is {_slice_text(window)} of the first"
    return None


def _slice_text(window: Sequence[slice]) -> str:
    return f"the slice [{', '.join(f'{part.start}:{part.stop}' for part in window)}]"


def _coarsest_eps(values: Sequence[ValueEntry]) -> float:
    """The epsilon of the graph's narrowest type, whose rounding reaches the wider ones too.

    The rounding of float8 is made alike at every stage, and so does not count.
    """
    dtypes = {getattr(torch, value.dtype, None) for value in values}
    wide = (dtype for dtype in dtypes if isinstance(dtype, torch.dtype) and dtype.itemsize > 1)
    return max((torch.finfo(t).eps for t in wide if t.is_floating_point or t.is_complex), default=0)


class OrderedRows:
    """Yields the rows of all graphs: forward passes in order, then backward passes in reverse.

    That is the order of computation, so the first row that fails is the first divergence. Each row
    is worked out only when it is asked for.
    """

    def __init__(self, first: Sequence[Side], second: Sequence[Side], limits: Thresholds) -> None:
        ours, theirs = _by_name(first), _by_name(second)
        # Graphs pair by name. If both sides have equally many left over, those pair up in order.
        if len((left := _left_over(ours, theirs))[0]) == len(left[1]):
            theirs |= {own: theirs.pop(other) for own, other in zip(*left, strict=True)}
        self._graphs: list[GraphComparison] = []
        for key, side in (ours | theirs).items():
            only = "" if key in ours and key in theirs else "first" if key in ours else "second"
            sides = ours.get(key, side.at("")), theirs.get(key, side.at(""))
            why = only and f"it is only in the {only} dump"
            self._graphs.append(GraphComparison(*sides, limits, why))
        self.left_out = [f"graph {g.name}: {g.left_out}" for g in self._graphs if g.left_out]

    def __len__(self) -> int:
        return sum(len(graph.pairs) for graph in self._graphs)

    def __iter__(self) -> Iterator[Row]:
        for backward, graphs in ((False, self._graphs), (True, self._graphs[::-1])):
            for graph in graphs:
                for a, b in graph.pairs:
                    if any(value and value.backward == backward for value in (a, b)):
                        yield graph.row(a, b)

    def require_comparable(self, *, same_inputs: bool) -> None:
        """Raises `InputError` if no graphs correspond, or the first lacks the `same_inputs`.

        A later graph's inputs may rightly differ, by what the graphs before it did.
        """
        if not (graph := next((own for own in self._graphs if not own.left_out), None)):
            raise InputError(f"nothing can be compared: {'; '.join(self.left_out[:4])}")
        inputs = ((a, b) for a, b in graph.pairs if a and b and a.role == INPUT and not a.backward)
        for a, b in inputs if same_inputs else ():
            if a.file and b.file and a.file != b.file and (row := graph.row(a, b)).status != PASS:
                raise InputError(
                    f"the dumps were made from different inputs: {a.name} of graph {row.graph} "
                    f"({row.reason}). Give both runs the same seed, data and weights"
                )
