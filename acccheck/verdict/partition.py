"""Chooses how to cut a tape into pieces of bounded size, and gives each piece its inputs.

`Partition` plans the tiles, from shapes alone. `Operands` serves one launch: boxes of its inputs,
and the values that the tiles share. A shared value, such as the mean in `x - x.mean()`, is computed
once, in pieces of its own. The kernel's value differs from ours by rounding, so ours comes with a
radius that bounds the gap.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import Band, any_set
from ..base.errors import ignoring, reraise_interrupt
from ..trace import rules
from ..trace.axes import term_dims
from ..trace.ops import OpKind, takes
from ..trace.tape import Tape, TapeStep, position_function, record
from .ambiguous import picks
from .cutter import Cost, Cutter, Part, Piece, PieceInput, bounded_dtype, can_cut
from .estimate import Spread, estimate_of
from .jitter import Jitter, Signs
from .replay import FAILURES, Replay

aten = torch.ops.aten

# These four decide only the time and the memory that a verdict takes.
# A cut that repeats more work than this, against the same elements uncut, is not worth making. A
# cut across a reduction repeats all of it, which is 2, and a cut along one is 1.
_WORST_CUT = 1.5
# Of cuts that are this near the best, the outermost is taken, since its rows are contiguous.
_AS_GOOD = 1.1
# A piece may be this many times the limit before a reduction in it is computed apart, once.
_SLACK = 4
# Planning walks the tape some dozens of times for each output. A whole model's backward, with
# hundreds of outputs that each depend on most of the tape, would gain nothing for that time.
_MOST_STEPS_TIMES_OUTPUTS = 1 << 15

# Reductions that can be taken over parts of their operand, and the op that does so.
CARRIED = {
    "sum": aten.sum.dim_IntList,
    "mean": aten.sum.dim_IntList,
    "amax": aten.amax.default,
    "max": aten.amax.default,
    "amin": aten.amin.default,
    "min": aten.amin.default,
    "any": aten.any.dims,
    "var": aten.var_mean.correction,
    "var_mean": aten.var_mean.correction,
}

# The running estimate grants about half of what jittered replays would, and leaves out the drift of
# a long sum of equal terms, which is at most 16 times its allowance for that sum. That makes
# 32, which is doubled here since a tile fails on it.
_FAR = 64
# In these pairs the elements err on their own twice, and all alike once.
_PAIRS = 3


class Tile(NamedTuple):
    """Boxes of some of the tape's outputs, which one piece of the tape computes."""

    outputs: tuple[int, ...]  # positions among the tape's outputs
    boxes: tuple[Box, ...]
    parts: Sequence[Part]  # the same, as the cutter takes them


class Split(enum.Enum):
    """What each piece of a shared step does."""

    RESULTS = "gives a box of the results"
    OPERAND = "reduces a box of the operand"
    TERMS = "scatters some of the terms into what the piece before it gave"


@dataclass(frozen=True)
class Shared:
    """A step whose small results take in more than a piece may hold, as `x.mean()` does.

    It is computed once for the launch, from these pieces.
    """

    step: TapeStep
    split: Split
    pieces: list[tuple[Box, Piece]]


class Partition:
    """The outputs of a tape in tiles, none of which makes a tensor of over `limit` elements.

    Outputs are cut along the dimensions that repeat the least work: rows for a softmax, columns for
    a sum over rows. Outputs that need different cuts, as those of a norm's backward do, get tiles
    of their own. Where no cut helps, a tile is larger than the limit.
    """

    def __init__(self, tape: Tape, limit: int, *, share: bool) -> None:
        self.cutter = Cutter(tape)
        self.shared: list[Shared] = []
        self._tape, self._limit, self._share = tape, limit, share
        self.tiles: list[Tile] = []
        left = [at for at, slot in enumerate(tape.outputs) if tape.values[slot].numel]
        left.sort(key=lambda at: -tape.values[tape.outputs[at]].numel)
        while left:
            outputs, cuts = self._group(left)
            left = [at for at in left if at not in outputs]
            for box in cuts:
                parts = self._parts([tape.outputs[at] for at in outputs], box)
                self.tiles.append(Tile(outputs, tuple(own for _, own in parts), parts))
        self.shared.sort(key=lambda shared: shared.step.index)

    @classmethod
    def of(cls, tape: Tape, limit: int, *, share: bool) -> Partition | None:
        """None for a tape that has to be judged whole."""
        is_vast = tape.is_deep and len(tape.steps) * len(tape.outputs) > _MOST_STEPS_TIMES_OUTPUTS
        return None if is_vast or not can_cut(tape) else cls(tape, limit, share=share)

    def repeats_much(self) -> bool:
        """Whether the tiles together are several times the work of the whole tape."""
        tape = self._tape
        whole = self.cutter.cost([(s, boxes.whole(tape.values[s].shape)) for s in tape.outputs])
        return sum(self.cutter.cost(tile.parts).work for tile in self.tiles) > _SLACK * whole.work

    def _group(self, left: Sequence[int]) -> tuple[tuple[int, ...], list[Box]]:
        """The first output with those that can be cut along with it, and the boxes of the first."""
        tape, slots = self._tape, [self._tape.outputs[left[0]]]
        cuts, outputs = self._boxes(slots), [left[0]]
        shape, computed = tape.values[slots[0]].shape, tape.history(slots[0]).steps
        cut_dims = {dim for box in cuts for dim, own in enumerate(box) if own != (0, shape[dim])}
        largest = self.cutter.cost(self._parts(slots, cuts[0])).largest
        for at in left[1:]:
            slot = tape.outputs[at]
            own = tape.values[slot].shape
            lines_up = len(own) == len(shape) and all(own[dim] == shape[dim] for dim in cut_dims)
            if (lines_up or not cut_dims) and computed & tape.history(slot).steps:
                together = self.cutter.cost(self._parts([*slots, slot], cuts[0]))
                if together.largest <= max(largest, self._limit):
                    slots.append(slot)
                    outputs.append(at)
        return tuple(outputs), cuts

    def _parts(self, slots: Sequence[int], box: Box) -> list[Part]:
        """The first slot's box, and the others cut wherever the first is."""
        values = self._tape.values
        return [(s, boxes.cut_alike(box, values[slots[0]].shape, values[s].shape)) for s in slots]

    def _boxes(self, slots: Sequence[int], making: TapeStep | None = None) -> list[Box]:
        """Boxes that cover the first slot. Reductions that they cannot hold become shared."""

        def cost(box: Box) -> Cost:
            return self.cutter.cost(self._parts(slots, box), making)

        value = self._tape.values[slots[0]]
        strides = value.stride or range(len(value.shape), 0, -1)
        outermost_first = sorted(range(len(value.shape)), key=lambda dim: -strides[dim])
        return list(self._cover(boxes.whole(value.shape), cost, outermost_first, making))

    def _cover(
        self, box: Box, cost: Callable[[Box], Cost], dims: Sequence[int], making: TapeStep | None
    ) -> Iterator[Box]:
        first, found = self._first_tile(box, cost, dims)
        while (step := self._to_share(found, making)) is not None:
            self._add_shared(step)
            first, found = self._first_tile(box, cost, dims)
        for tile in boxes.grid(box, boxes.shape_of(first)):
            # The parts of a concat, for one, may cost far more than its first part does.
            if tile != first and cost(tile).largest > _SLACK * max(found.largest, self._limit):
                yield from self._cover(tile, cost, dims, making)
            else:
                yield tile

    def _first_tile(
        self, box: Box, cost: Callable[[Box], Cost], dims: Sequence[int]
    ) -> tuple[Box, Cost]:
        """Halves the box while that helps. Powers of two give like tiles for unlike sizes."""
        found = cost(box)
        while found.largest > self._limit:
            options = []
            for dim in dims:
                start, stop = box[dim]
                if stop - start > 1:
                    length = 1 << ((stop - start + 1) // 2).bit_length() - 1
                    half = boxes.with_range(box, dim, start, start + length)
                    own = cost(half)
                    options.append((own.work * (stop - start) / length / found.work, half, own))
                    if options[-1][0] <= _AS_GOOD:
                        break
            best = min((waste for waste, _, _ in options), default=math.inf)
            if best > _WORST_CUT:
                break
            _, box, found = next(option for option in options if option[0] <= best * _AS_GOOD)
        return box, found

    def _to_share(self, cost: Cost, making: TapeStep | None) -> TapeStep | None:
        """The last step that makes a tile too large, although its own results are small."""
        oversized = [index for index, size in cost.sizes.items() if size > _SLACK * self._limit]
        steps = [self._tape.steps[index] for index in sorted(oversized, reverse=True)]
        return next((step for step in steps if step is not making and self._can_share(step)), None)

    def _can_share(self, step: TapeStep) -> bool:
        tape = self._tape
        values = [tape.values[slot] for slot in step.results]
        if not self._share or tape.is_deep or any(value.dtype.is_complex for value in values):
            return False
        if term_dims(tape, step) is not None:
            terms = max(tape.values[slot].numel for slot in step.uses[1:])
            return terms > _SLACK * values[0].numel
        return (
            not picks(step, tape)  # another index may be as right, so no radius bounds it
            and all(value.numel <= self._limit for value in values)
            and (self._is_carried(step) or (values[0].numel > 1 and self.cutter.can_cut(step)))
        )

    def _is_carried(self, step: TapeStep) -> bool:
        return (
            step.name in CARRIED
            and getattr(step.op, "namespace", None) == "aten"
            and len(step.reads) == 1
            and (step.name not in ("max", "min") or len(step.results) == 1)
            and (step.kind is not OpKind.MOMENTS or takes(step.op, "correction"))
        )

    def _add_shared(self, step: TapeStep) -> None:
        cutter = self.cutter
        if (terms := term_dims(self._tape, step)) is not None:
            split, pieces = Split.TERMS, self._by_terms(step, *terms)
        elif self._is_carried(step):
            split, source = Split.OPERAND, step.reads[0]
            dims = rules.reduced_dims(step, len(self._tape.values[source].shape))
            op, options = CARRIED[step.name], dict[str, Any](keepdim=True)
            options |= {"correction": 0} if step.kind is OpKind.MOMENTS else {}
            options |= {"dtype": step.option("dtype")} if step.option("dtype") else {}
            cuts = self._boxes([source])
            pieces = [(box, cutter.partial(step, box, op, dims, **options)) for box in cuts]
        else:
            split, cuts = Split.RESULTS, self._boxes(step.results, step)
            pieces = [(box, cutter.piece(self._parts(step.results, box), step)) for box in cuts]
        cutter.shared.update(step.results)
        self.shared.append(Shared(step, split, pieces))

    def _by_terms(
        self, step: TapeStep, count: int, dims: Sequence[int | None]
    ) -> list[tuple[Box, Piece]]:
        values, (target, *others) = self._tape.values, step.uses
        whole = boxes.whole(values[target].shape)

        def parts(box: Box) -> list[Part]:
            shapes = (boxes.whole(values[slot].shape) for slot in others)
            return [
                (slot, own if dim is None else boxes.with_range(own, dim, *box[0]))
                for slot, own, dim in zip(others, shapes, dims, strict=True)
            ]

        def cost(box: Box) -> Cost:
            found = self.cutter.cost(parts(box))
            # Parts that are smaller than the target would save no memory.
            return found._replace(largest=0) if found.largest <= values[target].numel else found

        cuts = list(self._cover(((0, count),), cost, [0], step))
        self.cutter.shared.update(step.results)
        starts = [target, *step.results * (len(cuts) - 1)]
        return [
            (whole, self.cutter.continued(step, [(start, whole), *parts(box)]))
            for start, box in zip(starts, cuts, strict=True)
        ]


class Bound(enum.Enum):
    """How the radius of a shared value is found."""

    ESTIMATED = "by the running error estimate: narrow enough to pass a launch"
    FAR = "many times that: wide enough to fail a launch, at no further cost"
    SAMPLED = "by jittered replays, which decide what lies in between"


class _Bounded(NamedTuple):
    center: Tensor
    radius: Tensor | None  # None for an exact value


class Operands:
    """The inputs of a partition's pieces in one launch. Shared values are computed when needed."""

    def __init__(self, partition: Partition, inputs: Sequence[Any]) -> None:
        self._partition, self._cutter = partition, partition.cutter
        tape = self._cutter.tape
        self._given = {slot: inputs[at] for slot, at in tape.inputs.items()} | tape.constants
        for step in self._cutter.prelude:
            step.run(self._given)
        self._shared: dict[tuple[int, bool], _Bounded] = {}

    def of(self, piece: Piece, bound: Bound = Bound.ESTIMATED) -> list[Tensor]:
        return [self._take(source, bound) for source in piece.sources]

    def bounds_to_fail(self, piece: Piece) -> list[Bound]:
        """The bounds under which a piece's failure is sure, the cheapest first. There are none if
        a sum that it reads may overflow in some order."""
        tape = self._cutter.tape
        slots = [source.slot for source in piece.sources if source.is_radius]
        if not slots:
            return [Bound.ESTIMATED]
        for slot in slots:
            center, radius = self._value(slot, sampled=False)
            if self._cutter.makers[slot].kind is not OpKind.MOVE and radius is not None:
                limit = torch.finfo(center.dtype).max * rules.unit(center.dtype)
                if not bool((radius < limit).all() & center.isfinite().all()):
                    return []
        has_rules = all(_is_well_estimated(tape, slot) for slot in slots)
        return [Bound.FAR, Bound.SAMPLED] if has_rules else [Bound.SAMPLED]

    def _take(self, source: PieceInput, bound: Bound) -> Tensor:
        slot, box, is_radius = source
        if slot in self._given:
            return boxes.narrowed(self._given[slot], box)
        step = self._cutter.makers[slot]
        if (function := position_function(step, self._cutter.tape)) is not None:
            return function.box(box, *step.bind(self._given)[0])
        center, radius = self._value(slot, sampled=bound is Bound.SAMPLED)
        if not is_radius or radius is None:
            return boxes.narrowed(center, box)
        return boxes.narrowed(radius, box) * (_FAR if bound is Bound.FAR else 1)

    def _value(self, slot: int, *, sampled: bool) -> _Bounded:
        sampled = sampled and not self._cutter.is_exact(slot)
        if (slot, sampled) not in self._shared:
            shared = next(s for s in self._partition.shared if slot in s.step.results)
            self._compute(shared, sampled)
        return self._shared[slot, sampled]

    def _compute(self, shared: Shared, sampled: bool) -> None:
        tape, step = self._cutter.tape, shared.step
        shapes = [tape.values[slot].shape for slot in step.results]
        is_exact = self._cutter.is_exact(step.results[0])
        total = (
            _RunningReduction(tape, step) if shared.split is Split.OPERAND else _Assembly(shapes)
        )
        for box, piece in shared.pieces:
            inputs = self.of(piece, Bound.SAMPLED if sampled else Bound.ESTIMATED)
            if is_exact:
                total.add(box, [_Bounded(t, None) for t in eager_outputs(piece.tape, inputs)])
            else:
                total.add(box, _bounded_outputs(piece.tape, inputs, sampled))
            if shared.split is Split.TERMS:  # the next piece starts from it
                self._keep(shared, total.results(), sampled)
        self._keep(shared, total.results(), sampled)

    def _keep(self, shared: Shared, results: Sequence[_Bounded], sampled: bool) -> None:
        for slot, (center, radius) in zip(shared.step.results, results, strict=False):
            value = self._cutter.tape.values[slot]
            dtype = value.dtype if radius is None else bounded_dtype(value.dtype)
            if radius is not None:
                radius = radius.to(dtype).reshape(value.shape)
            self._shared[slot, sampled] = _Bounded(center.to(dtype).reshape(value.shape), radius)


def eager_outputs(tape: Tape, inputs: Sequence[Any]) -> list[Tensor]:
    """Raises IndexError for an index that is out of range, as recording does."""
    replay = Replay(tape, inputs, None)
    try:
        outputs = replay.run()
    except RuntimeError as error:
        reraise_interrupt(error)
        # A CPU kernel may have refused an index. Recording guards every op, and so tells.
        record(lambda *given: Replay(tape, given, None).run(), inputs)
        raise
    if any_set(replay.alarms):
        raise IndexError("the reference uses an index that is out of range")
    return outputs


def _is_well_estimated(tape: Tape, slot: int) -> bool:
    """Whether the running estimate knows every way in which a value can move."""
    steps = tape.ancestors(slot)
    unknown = any(step.kind in (OpKind.FORMULA, OpKind.OPAQUE) for step in steps)
    rounded = {index for index, _ in tape.rounding_points}.intersection(
        step.index for step in steps
    )
    return not (unknown or rounded or tape.may_jump(slot))


def _radius(band: Band) -> Tensor:
    relative = rules.finite(band.value.double().abs() * band.relative)
    return relative if band.absolute is None else relative + band.absolute


def _bounded_outputs(tape: Tape, inputs: Sequence[Any], sampled: bool) -> list[_Bounded]:
    estimate = estimate_of(tape, inputs)
    bands = estimate.bands()
    if any_set(estimate.alarms):
        eager_outputs(tape, inputs)  # raises if an index is out of range
    centers = [band.value.double() for band in bands]
    radii = list(map(_radius, bands))
    if not sampled:
        return list(map(_Bounded, centers, radii))
    # A few samples can all fall short at one element, and the spread does not.
    spreads, signs = Spread(tape, inputs).bands(), Signs(tape)
    radii = [torch.maximum(r, _radius(b) / 2) for r, b in zip(radii, spreads, strict=True)]
    for pair, direction in itertools.product(range(_PAIRS), (1, -1)):
        with ignoring(*FAILURES):  # noise may move an index out of range
            sample = Jitter(tape, inputs, torch.float32, signs, pair, direction).run()
            gaps = (
                rules.finite((new - old).abs()) for new, old in zip(sample, centers, strict=True)
            )
            radii = list(map(torch.maximum, radii, gaps))
    return list(map(_Bounded, centers, radii))


class _Assembly:
    """Results that come a box at a time."""

    def __init__(self, shapes: Sequence[Sequence[int]]) -> None:
        self._shapes, self._results = shapes, list[_Bounded]()

    def add(self, box: boxes.Box, parts: Sequence[_Bounded]) -> None:
        self._results = self._results or [
            _Bounded(center.new_empty(shape), None if radius is None else radius.new_empty(shape))
            for shape, (center, radius) in zip(self._shapes, parts, strict=True)
        ]
        for result, part in zip(self._results, parts, strict=True):
            own = boxes.cut_alike(box, self._shapes[0], result.center.shape)
            for whole, tensor in zip(result, part, strict=True):
                if whole is not None and tensor is not None:
                    boxes.narrowed(whole, own).copy_(tensor)

    def results(self) -> list[_Bounded]:
        return self._results


class _RunningReduction:
    """A reduction that comes as its results over boxes of its operand.

    Radii add up as they are, not as squares, since equal terms all round the same way.
    """

    def __init__(self, tape: Tape, step: TapeStep) -> None:
        self._step, self._source = step, tape.values[step.reads[0]].shape
        self._dims = rules.reduced_dims(step, len(self._source))
        # For each box of the results: how many terms it has taken in, and what they gave.
        self._totals: dict[boxes.Box, tuple[int, Sequence[_Bounded]]] = {}

    def add(self, box: boxes.Box, parts: Sequence[_Bounded]) -> None:
        terms = math.prod(boxes.shape_of(box)[dim] for dim in self._dims)
        place = tuple((0, 1) if dim in self._dims else own for dim, own in enumerate(box))
        if place in self._totals:
            earlier, total = self._totals[place]
            terms, parts = earlier + terms, self._joined(total, parts, terms / (earlier + terms))
        self._totals[place] = terms, parts

    def results(self) -> list[_Bounded]:
        shape = [1 if dim in self._dims else size for dim, size in enumerate(self._source)]
        assembly = _Assembly([shape] * (2 if self._step.kind is OpKind.MOMENTS else 1))
        for place, (terms, ((center, radius), *others)) in self._totals.items():
            if radius is not None and self._step.kind is OpKind.MOMENTS:
                correction = self._step.option("correction")
                scale = terms / (terms - (1 if correction is None else correction))
                center, radius = center * scale, radius * scale
            elif radius is not None and self._step.name == "mean":
                center, radius = center / terms, radius / terms
            assembly.add(place, [_Bounded(center, radius), *others])
        return assembly.results()

    def _joined(
        self, total: Sequence[_Bounded], part: Sequence[_Bounded], share: float
    ) -> list[_Bounded]:
        """`share` is that of the part's terms, among all so far."""
        if self._step.kind is OpKind.MOMENTS:
            return _joined_moments(total, part, share)
        name, (center, radius), (other, of_other) = self._step.name, total[0], part[0]
        adds = name in ("sum", "mean")
        join = torch.add if adds else torch.minimum if name in ("min", "amin") else torch.maximum
        if radius is not None and of_other is not None:
            radius = radius + of_other if adds else torch.maximum(radius, of_other)
        return [_Bounded(join(center, other), radius)]


def _joined_moments(
    total: Sequence[_Bounded], part: Sequence[_Bounded], share: float
) -> list[_Bounded]:
    """Chan's formula: the mean of the two variances, and the variance of the two means."""
    (variance, of_variance), (mean, of_mean) = (
        [torch.lerp(a, b, share) for a, b in zip(*pair, strict=True)]  # type: ignore[arg-type]
        for pair in zip(total, part, strict=True)
    )
    apart, weight = (part[1].center - total[1].center).abs(), share * (1 - share)
    slack = total[1].radius + part[1].radius  # type: ignore[operator]
    of_variance = of_variance + weight * (2 * apart + slack) * slack
    return [_Bounded(variance + weight * apart.square(), of_variance), _Bounded(mean, of_mean)]
