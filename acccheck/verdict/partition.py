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
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import Band, any_set
from ..base.errors import ignoring, reraise_interrupt
from ..trace import rules
from ..trace.axes import term_dims
from ..trace.ops import OpKind, base_name, takes
from ..trace.record import position_function, record
from ..trace.tape import Tape, TapeStep
from .cutter import Cost, Cutter, Part, Piece, PieceInput, bounded_dtype, can_cut
from .estimate import Spread, estimate_of
from .jitter import Jitter, Signs, picks
from .replay import FAILURES, Replay

aten = torch.ops.aten
Value = TypeVar("Value")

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
_CARRIED = {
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

# Boxes, each with a stack for each result of a step, as `Operands` holds them.
_Parts = Iterable[tuple[Box, list[Tensor]]]


class Tile(NamedTuple):
    """Boxes of some of the tape's outputs, which one piece of the tape computes."""

    outputs: tuple[int, ...]  # positions among the tape's outputs
    boxes: tuple[Box, ...]

    @classmethod
    def whole(cls, count: int) -> Tile:
        return cls(tuple(range(count)), ((),) * count)

    def of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tile's part of a tensor for each output."""
        return [boxes.narrowed(tensors[at], box) for at, box in zip(*self, strict=True)]

    def by_own_outputs(self, values: Mapping[int, Value]) -> dict[int, Value]:
        return {own: values[at] for own, at in enumerate(self.outputs) if at in values}

    def parts_of(self, tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """The tile's part of tensors for some of the outputs, by its own outputs."""
        found = self.by_own_outputs(tensors)
        return {own: boxes.narrowed(tensor, self.boxes[own]) for own, tensor in found.items()}

    def masks(self, masks: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """The same without the parts in which no element is set."""
        return {own: mask for own, mask in self.parts_of(masks).items() if mask.any()}


class Split(enum.Enum):
    """What each piece of a shared step does."""

    RESULTS = "gives a box of the results"
    OPERAND = "reduces a box of the operand"
    TERMS = "scatters some of the terms into what the piece before it gave"


class Shared(NamedTuple):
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
        self.tape, self._limit, self._share = tape, limit, share
        self.tiles: list[Tile] = []
        left = [at for at, slot in enumerate(tape.outputs) if tape.values[slot].numel]
        left.sort(key=lambda at: -tape.values[tape.outputs[at]].numel)
        while left:
            outputs, cuts = self._group(left)
            left = [at for at in left if at not in outputs]
            for box in cuts:
                parts = self._parts([tape.outputs[at] for at in outputs], box)
                self.tiles.append(Tile(outputs, tuple(own for _, own in parts)))

    @classmethod
    def of(cls, tape: Tape, limit: int, *, share: bool) -> Partition | None:
        """None for a tape that has to be judged whole."""
        is_vast = tape.is_deep and len(tape.steps) * len(tape.outputs) > _MOST_STEPS_TIMES_OUTPUTS
        return None if is_vast or not can_cut(tape) else cls(tape, limit, share=share)

    def piece(self, tile: Tile) -> Piece:
        return self.cutter.piece(self._parts_of(tile))

    def repeats_much(self) -> bool:
        """Whether the tiles together are several times the work of the whole tape."""
        tape = self.tape
        whole = self.cutter.cost([(s, boxes.whole(tape.values[s].shape)) for s in tape.outputs])
        costs = (self.cutter.cost(self._parts_of(tile)) for tile in self.tiles)
        return sum(cost.work for cost in costs) > _SLACK * whole.work

    def _parts_of(self, tile: Tile) -> list[Part]:
        return [(self.tape.outputs[at], box) for at, box in zip(*tile, strict=True)]

    def _group(self, left: Sequence[int]) -> tuple[tuple[int, ...], list[Box]]:
        """The first output with those that can be cut along with it, and the boxes of the first."""
        tape, slots = self.tape, [self.tape.outputs[left[0]]]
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
        values = self.tape.values
        return [(s, boxes.cut_alike(box, values[slots[0]].shape, values[s].shape)) for s in slots]

    def _boxes(self, slots: Sequence[int], making: TapeStep | None = None) -> list[Box]:
        """Boxes that cover the first slot. Reductions that they cannot hold become shared."""

        def cost(box: Box) -> Cost:
            return self.cutter.cost(self._parts(slots, box), making)

        value = self.tape.values[slots[0]]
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
        steps = [self.tape.steps[index] for index in sorted(oversized, reverse=True)]
        return next((step for step in steps if step is not making and self._can_share(step)), None)

    def _can_share(self, step: TapeStep) -> bool:
        tape = self.tape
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
            step.name in _CARRIED
            and getattr(step.op, "namespace", None) == "aten"
            and len(step.reads) == 1
            and (step.name not in ("max", "min") or len(step.results) == 1)
            and (step.kind is not OpKind.MOMENTS or takes(step.op, "correction"))
        )

    def _add_shared(self, step: TapeStep) -> None:
        if (terms := term_dims(self.tape, step)) is not None:
            split, pieces = Split.TERMS, self._by_terms(step, *terms)
        elif self._is_carried(step):
            cuts = self._boxes(step.reads)
            split, pieces = Split.OPERAND, [(box, self._partial(step, box)) for box in cuts]
        else:
            split, results, cuts = Split.RESULTS, step.results, self._boxes(step.results, step)
            pieces = [(box, self.cutter.piece(self._parts(results, box), step)) for box in cuts]
        self.cutter.shared.update(step.results)
        self.shared.append(Shared(step, split, pieces))

    def _partial(self, step: TapeStep, box: Box) -> Piece:
        """The piece that reduces one box of the step's operand, and keeps its dimensions."""
        op, dims = _CARRIED[step.name], rules.reduced_dims(step, len(box))
        options: dict[str, Any] = {"keepdim": True}
        options |= {"correction": 0} if step.kind is OpKind.MOMENTS else {}
        options |= {"dtype": step.option("dtype")} if step.option("dtype") else {}
        own = replace(step, op=op, args=(step.args[0], dims), kwargs=options, name=base_name(op))
        shape = [1 if dim in dims else size for dim, size in enumerate(boxes.shape_of(box))]
        return self.cutter.applied(own, [(step.reads[0], box)], shape)

    def _by_terms(
        self, step: TapeStep, count: int, dims: Sequence[int | None]
    ) -> list[tuple[Box, Piece]]:
        values, (target, *others) = self.tape.values, step.uses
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
        # Each piece scatters into the target, or into the step's own result so far.
        starts = [target, *step.results * (len(cuts) - 1)]
        return [
            (whole, self.cutter.applied(step, [(start, whole), *parts(box)], values[target].shape))
            for start, box in zip(starts, cuts, strict=True)
        ]


class Bound(enum.Enum):
    """How the radius of a shared value is found."""

    ESTIMATED = "by the running error estimate: narrow enough to pass a launch"
    FAR = "many times that: wide enough to fail a launch, at no further cost"
    SAMPLED = "by jittered replays, which decide what lies in between"


class Operands:
    """The inputs of a partition's pieces in one launch. Shared values are computed when needed.

    A shared value is held as a stack: its elements, and then their radii unless it is exact.
    """

    def __init__(self, partition: Partition, inputs: Sequence[Any]) -> None:
        self._partition, self._cutter, self._tape = partition, partition.cutter, partition.tape
        self._given = {s: inputs[at] for s, at in self._tape.inputs.items()} | self._tape.constants
        for step in self._cutter.prelude:
            step.run(self._given)
        self._shared: dict[tuple[int, bool], Tensor] = {}

    def of(self, piece: Piece, bound: Bound = Bound.ESTIMATED) -> list[Tensor]:
        return [self._take(source, bound) for source in piece.sources]

    def bounds_to_fail(self, piece: Piece) -> list[Bound] | None:
        """The wider bounds under which a piece has to fail too, the cheapest first. One will do.

        None if no failure is sure, since a sum that it reads may overflow in some order.
        """
        if not (slots := [source.slot for source in piece.sources if source.is_radius]):
            return []
        for slot in slots:
            center, radius = self._value(slot, sampled=False)
            limit = torch.finfo(center.dtype).max * rules.unit(center.dtype)
            is_sum = self._cutter.makers[slot].kind is not OpKind.MOVE
            if is_sum and not bool((radius < limit).all() & center.isfinite().all()):
                return None
        has_rules = all(_is_well_estimated(self._tape, slot) for slot in slots)
        return [Bound.FAR, Bound.SAMPLED] if has_rules else [Bound.SAMPLED]

    def _take(self, source: PieceInput, bound: Bound) -> Tensor:
        slot, box, is_radius = source
        if slot in self._given:
            return boxes.narrowed(self._given[slot], box)
        step = self._cutter.makers[slot]
        if (function := position_function(step, self._tape)) is not None:
            return function.box(box, *step.bind(self._given)[0])
        part = boxes.narrowed(self._value(slot, bound is Bound.SAMPLED)[int(is_radius)], box)
        return part * (_FAR if bound is Bound.FAR else 1) if is_radius else part

    def _value(self, slot: int, sampled: bool) -> Tensor:
        sampled = sampled and not self._cutter.is_exact(slot)
        if (slot, sampled) not in self._shared:
            self._compute(
                next(s for s in self._partition.shared if slot in s.step.results), sampled
            )
        return self._shared[slot, sampled]

    def _compute(self, shared: Shared, sampled: bool) -> None:
        step, split, pieces = shared
        values = [self._tape.values[slot] for slot in step.results]
        is_exact = self._cutter.is_exact(step.results[0])

        def run(piece: Piece) -> list[Tensor]:
            inputs = self.of(piece, Bound.SAMPLED if sampled else Bound.ESTIMATED)
            if is_exact:
                return [output[None] for output in eager_outputs(piece.tape, inputs)]
            return _bounded_outputs(piece.tape, inputs, sampled)

        def keep(results: Sequence[Tensor]) -> None:
            for slot, value, stack in zip(step.results, values, results, strict=False):
                dtype = value.dtype if is_exact else bounded_dtype(value.dtype)
                self._shared[slot, sampled] = stack.to(dtype).reshape(len(stack), *value.shape)

        parts = ((box, run(piece)) for box, piece in pieces)
        if split is Split.TERMS:
            for _, results in parts:
                keep(results)  # the next piece starts from them
        elif split is Split.OPERAND:
            keep(_reduced(step, self._tape.values[step.reads[0]].shape, parts))
        else:
            keep(_assembled([value.shape for value in values], parts))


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
    rounding = {index for index, _ in tape.rounding_points}
    unknown = (OpKind.FORMULA, OpKind.OPAQUE)
    is_known = not any(s.kind in unknown or s.index in rounding for s in tape.ancestors(slot))
    return is_known and not tape.may_jump(slot)


def _radius(band: Band) -> Tensor:
    relative = rules.finite(band.value.double().abs() * band.relative)
    return relative if band.absolute is None else relative + band.absolute


def _bounded_outputs(tape: Tape, inputs: Sequence[Any], sampled: bool) -> list[Tensor]:
    """For each output, a stack of its elements and their radii, in float64."""
    estimate = estimate_of(tape, inputs)
    bands = estimate.bands()
    if any_set(estimate.alarms):
        eager_outputs(tape, inputs)  # raises if an index is out of range
    centers = [band.value.double() for band in bands]
    radii = list(map(_radius, bands))
    if sampled:
        # A few samples can all fall short at one element, and the spread does not.
        spreads, signs = Spread(tape, inputs).bands(), Signs(tape)
        radii = [torch.maximum(r, _radius(b) / 2) for r, b in zip(radii, spreads, strict=True)]
        for pair, direction in itertools.product(range(_PAIRS), (1, -1)):
            with ignoring(*FAILURES):  # noise may move an index out of range
                sample = Jitter(tape, inputs, torch.float32, signs, pair, direction).run()
                gaps = [rules.finite(gap.abs()) for gap in map(torch.sub, sample, centers)]
                radii = list(map(torch.maximum, radii, gaps))
    return [torch.stack(pair) for pair in zip(centers, radii, strict=True)]


def _assembled(shapes: Sequence[Sequence[int]], parts: _Parts) -> list[Tensor]:
    """The stacks of results of these shapes, from their boxes."""
    wholes: dict[int, Tensor] = {}
    for box, stacks in parts:
        for at, (shape, stack) in enumerate(zip(shapes, stacks, strict=False)):
            if at not in wholes:
                wholes[at] = stack.new_empty((len(stack), *shape))
            place = ((0, len(stack)), *boxes.cut_alike(box, shapes[0], shape))
            boxes.narrowed(wholes[at], place).copy_(stack)
    return list(wholes.values())


def _reduced(step: TapeStep, source: Sequence[int], parts: _Parts) -> list[Tensor]:
    """The stacks of a reduction's results, from what it gives for boxes of its operand."""
    dims = rules.reduced_dims(step, len(source))
    # For each box of the results: how many terms it has taken in, and what they gave.
    counts, totals = Counter[Box](), dict[Box, list[Tensor]]()
    for box, part in parts:
        terms = math.prod(boxes.shape_of(box)[dim] for dim in dims)
        place = tuple((0, 1) if dim in dims else own for dim, own in enumerate(box))
        counts[place] += terms
        share = terms / counts[place]
        totals[place] = _joined(step, totals[place], part, share) if place in totals else part
    shape = [1 if dim in dims else size for dim, size in enumerate(source)]
    first, *others = _assembled([shape] * len(step.results), totals.items())
    terms = math.prod(source[dim] for dim in dims)
    if step.kind is OpKind.MOMENTS:
        return [first * (terms / (terms - rules.correction_of(step))), *others]
    return [first / terms if step.name == "mean" else first]


def _joined(step: TapeStep, total: list[Tensor], part: list[Tensor], share: float) -> list[Tensor]:
    """A reduction's results with a further part, which has this share of the terms so far.

    Radii add up as they are, not as squares, since equal terms all round the same way.
    """
    if step.kind is OpKind.MOMENTS:
        # Chan's formula: the mean of the two variances, and the variance of the two means.
        variance, mean = (torch.lerp(*pair, share) for pair in zip(total, part, strict=True))
        apart, slack = (part[1][0] - total[1][0]).abs(), total[1][1] + part[1][1]
        of_means = torch.stack([apart.square(), (2 * apart + slack) * slack])
        return [variance + share * (1 - share) * of_means, mean]
    if step.name in ("sum", "mean"):
        return [total[0] + part[0]]
    joined = torch.maximum(total[0], part[0])
    if step.name in ("min", "amin"):
        joined[0] = torch.minimum(total[0][0], part[0][0])
    return [joined]
