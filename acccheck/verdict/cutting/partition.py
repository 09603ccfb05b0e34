"""Chooses how to cut a tape into pieces of bounded size."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...base import boxes
from ...base.boxes import Box
from ...trace import eps
from ...trace.ops import OpKind
from ...trace.tape import Tape, TapeStep
from ..ties import picks
from .axes import term_dims
from .cutter import Cost, Cutter, Part, Piece, can_cut

aten = torch.ops.aten

# A cut that repeats more work than this, against the same elements uncut, is not worth making.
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
            terms = max(tape.values[slot].numel for slot in step.arguments[1:])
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
            and (step.kind is not OpKind.MOMENTS or step.op.__name__.endswith(".correction"))
        )

    def _add_shared(self, step: TapeStep) -> None:
        cutter = self.cutter
        if (terms := term_dims(self._tape, step)) is not None:
            split, pieces = Split.TERMS, self._by_terms(step, *terms)
        elif self._is_carried(step):
            split, source = Split.OPERAND, step.reads[0]
            dims = eps.reduced_dims(step, len(self._tape.values[source].shape))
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
        values, (target, *others) = self._tape.values, step.arguments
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
