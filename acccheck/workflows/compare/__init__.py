"""`acccheck compare`: where the values of two stages or two dumps differ, and whether by rounding.

`dumps` loads the two sides. `OrderedRows` compares them tensor by tensor, in the order in which the
program computed them, and gives each pair PASS, FAIL or SKIP by a fixed tolerance. It reads one
pair from disk at a time. `Outcome` writes those rows to `results.csv` and `topk.csv` and names the
first that differ, and `Causes` says why they do.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ...base.errors import InputError
from ...base.formats import atomic
from ...base.log import counted
from ...graph_check.values import INNER, INPUT, OUTPUT, RANDOM, RESULT, SUMMED, WIDE, ValueEntry
from ...graph_check.values.pairing import RELATED, is_guess, is_slice, pair, paired_nodes
from ...graphs.stage import Stage
from ...report.records import FAIL, PASS, SKIP
from ...report.tables import csv_line
from ...trace import graph_trace
from ...verdict import metrics
from .dumps import Side

RESULTS, TOP = "results.csv", "topk.csv"
_PLACE = ("row", "graph", "pass", "node", "source")
_SIDE = ("name", "op", "shape", "dtype", "kernel")
_RESULT_HEADINGS = (
    *(*_PLACE, "role", "status", "reason"),
    *("mismatched", "max_abs_diff", "max_rel_diff", "psnr_db", "rtol", "atol"),
    *(f"{side}_{name}" for side in ("first", "second") for name in _SIDE),
)
_TOP_HEADINGS = (*_PLACE, "rank", "position", "first", "second", "abs_diff", "rel_diff")
_ABSENT = ValueEntry("", "")  # its cells are all empty
_SHOWN = 3  # elements of the first divergence
# In a wider type, rounding shrinks by 8,192 times or more. A difference in what is computed stays
# as it is, and is taken for one if it keeps this share of its size.
_STAYS = 0.5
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


class Causes:
    """Tells whether rounding explains a difference between the two sides.

    It does if two things hold. Each side is within rounding of its own eager graph, which is the
    verdict that its dump has stored. And those two graphs compute the same thing, which their
    values in a wider type show. The second can fail with no bug at all: the code or its random
    numbers have changed, or an op such as a batch norm mixes the rows of a batch.
    """

    def __init__(self, first: Sequence[Side], second: Sequence[Side]) -> None:
        self._is_one_run = first[0].folder == second[0].folder
        sides = [(n, s) for n, own in (("first", first), ("second", second)) for s in own]
        faults = [(name, text) for name, side in sides for text in side.faults()]
        # Two stages of one run share the faults of the stages before them.
        times = Counter(text for _, text in faults if self._is_one_run)
        self.faults = [f"in the {name}, {text}" for name, text in faults if times[text] < 2]
        self._unjudged = [f"in the {name}, {why}" for name, s in sides if (why := s.unjudged())]
        # For each node that both sides have in a wider type: its difference, if that is large.
        self._wide: dict[tuple[str, bool, str], float] = {}
        wide = [[side.at(WIDE) for side in own] for own in (first, second)]
        other_inputs = set()  # the graphs that start from values which differ already
        for row in () if self._is_one_run else OrderedRows(wide[0], wide[1], Thresholds()):
            if row.value.role == INPUT and row.differs:
                other_inputs.add(row.graph)
            elif row.difference and row.graph not in other_inputs:
                size = row.difference.norm if row.status == FAIL else 0.0
                self._wide[row.node] = max(size, self._wide.get(row.node, 0.0))

    def is_in_the_program(self, row: Row) -> bool:
        """Whether eager has this difference too, even in a wider type."""
        found = row.difference
        return found is not None and 0 < _STAYS * found.norm <= self._wide.get(row.node, 0.0)

    def of(self, row: Row) -> str:
        if row.value.role == INPUT:
            return "It is an input of the graph, so the cause lies in code that ran before."
        if self.is_in_the_program(row):
            return (
                "Rounding does not explain it, and nor does the compiler: eager differs as much, "
                "even in a wider type. Look for other code or random numbers, an op that mixes the "
                "rows of a batch, or a change in eager itself."
            )
        if self.faults:
            if any(value and value.passed is False for value in (row.first, row.second)):
                return "Rounding does not explain it: the kernel is wrong."
            return "Rounding alone does not explain the results: see what is wrong, below."
        if self._unjudged:
            return f"Whether rounding explains it is not known: {self._unjudged[0]}."
        if row.difference and (self._is_one_run or row.node in self._wide):
            return "Rounding explains it: by the verdict, both sides are within rounding of eager."
        return (
            "Whether rounding explains it is not known: each side is within rounding of its own "
            "eager graph, but those two could not be compared on the same inputs."
        )


class Outcome:
    """Writes the rows to their tables, and keeps the few that the conclusion names."""

    def __init__(self, rows: OrderedRows, causes: Causes, folder: Path) -> None:
        self._rows, self._causes = rows, causes
        self._counts: Counter[str] = Counter()
        self._computed = 0  # tensors that were compared, inputs aside
        # The first row whose bits differ, that eager differs at too, and that fails.
        self._differing: Row | None = None
        self._changed: Row | None = None
        self._failed: Row | None = None
        with atomic(folder / RESULTS) as results, atomic(folder / TOP) as top:
            results.write(csv_line(_RESULT_HEADINGS).encode())
            top.write(csv_line(_TOP_HEADINGS).encode())
            for number, row in enumerate(tqdm(rows, unit="tensor", disable=None, leave=False), 1):
                line, worst = _csv_lines(number, row)
                results.write(line.encode())
                top.write(worst.encode())
                self._counts[row.status] += 1
                self._computed += row.status != SKIP and row.value.role != INPUT
                self._differing = self._differing or (row if row.differs else None)
                self._changed = self._changed or (row if causes.is_in_the_program(row) else None)
                self._failed = self._failed or (row if row.status == FAIL else None)

    def status(self, *, by_tolerance_alone: bool) -> int:
        is_unexplained = self._changed or (self._differing and self._causes.faults)
        if self._failed or (is_unexplained and not by_tolerance_alone):
            return 1
        return 2 if self._rows.left_out or not self._computed else 0

    def lines(self) -> Iterator[str]:
        yield from (f"Not compared: {reason}" for reason in self._rows.left_out)
        if self._differing:
            yield from self._site("The bits first differ at", self._differing)
        if self._changed and self._changed not in (self._differing, self._failed):
            yield from self._site("The two programs first differ at", self._changed)
        if row := self._failed:
            lines = self._site("First divergence:", row)
            yield from [next(lines)] if row is self._differing else lines
            yield from _beyond_tolerance(row)
        elif not self._computed:
            yield "NOTHING WAS COMPARED but inputs: the table says why for each tensor."
        elif self._differing:
            yield "Every tensor that both sides have is within the tolerance."
        else:
            yield "No divergence: every tensor that both sides have is identical."
        yield from (f"Wrong by more than rounding: {fault}" for fault in self._causes.faults)
        counts = ", ".join(f"{self._counts[status]} {status}" for status in (PASS, FAIL, SKIP))
        yield f"{counted(self._counts.total(), 'tensor')}: {counts}"

    def _site(self, title: str, row: Row) -> Iterator[str]:
        value = row.value
        where = filter(None, (f"graph {row.graph}", "backward" * value.backward, row.module))
        at = f" at {value.source}" if value.source else ""
        yield f"{title} {value.node or value.name} ({', '.join(where)}){at}"
        for side, one in (("first: ", row.first), ("second:", row.second)):
            if one:
                made = f" = {one.op}" * bool(one.op) + f", by {one.kernel}" * bool(one.kernel)
                yield f"  {side} {one.name} {one.dtype}{list(one.shape)}{made}"
        if found := row.difference:
            yield (
                f"  greatest abs diff {found.max_abs:.3e}, greatest rel diff {found.max_rel:.3e}, "
                f"PSNR {found.psnr_db:.1f} dB"
            )
        yield f"  {self._causes.of(row)}"


def _beyond_tolerance(row: Row) -> Iterator[str]:
    found = row.difference
    yield f"  {row.reason}" + (f"; rtol {found.rtol:.3g}, atol {found.atol:.3g}" if found else "")
    for element in found.worst[:_SHOWN] if found else ():
        yield f"  at {list(element.position)}: {element.first:.9g} and {element.second:.9g}"


def _csv_lines(number: int, row: Row) -> tuple[str, str]:
    """The row's line of `results.csv`, and its lines of `topk.csv`."""
    value, figures, worst = row.value, tuple[object, ...]([None] * 6), ""
    way = "backward" if value.backward else "forward"
    place = number, row.graph, way, value.node or value.name, value.source
    if found := row.difference:
        psnr = round(found.psnr_db, 1)
        figures = found.mismatched, found.max_abs, found.max_rel, psnr, found.rtol, found.atol
        for rank, (at, *numbers) in enumerate(found.worst, 1):
            worst += csv_line((*place, rank, str(list(at)), *numbers))
    cells = [*place, value.role, row.status, row.reason, *figures]
    for side in (row.first or _ABSENT, row.second or _ABSENT):
        shape = str(list(side.shape)) if side.dtype else ""
        cells += side.name, side.op, shape, side.dtype, side.kernel
    return csv_line(cells), worst
