"""What the pieces of one launch start from: boxes of its inputs, and the values that they share.

A shared value, such as the mean in `x - x.mean()`, is computed once, in pieces of its own. The
kernel's value differs from ours by rounding, so ours comes with a radius that bounds the gap.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base import boxes
from ...base.comparing import Band, any_set
from ...base.interrupts import reraise_interrupt
from ...trace import eps
from ...trace.ops import OpKind, results_of
from ...trace.positions import position_function
from ...trace.tape import Tape, TapeStep
from ..jitter import Jitter, Signs
from ..replay import FAILURES, Replay
from ..spread import Spread, estimate_of
from .cutter import Piece, Source, bounded_dtype
from .partition import Partition, Shared, Split

# The running estimate grants about half of what jittered replays would, and leaves out the drift of
# a long sum of equal terms, which is at most 16 times its allowance for that sum.
_FAR = 64
# In these pairs the elements err on their own twice, and all alike once.
_PAIRS = 3


class Bound(enum.Enum):
    """How the radius of a shared value is found."""

    ESTIMATED = "by the running error estimate: narrow enough to pass a launch"
    FAR = "many times that: wide enough to fail a launch, at no further cost"
    SAMPLED = "by jittered replays, which decide what lies in between"


class _Bounded(NamedTuple):
    center: Tensor
    radius: Tensor | None  # None for an exact value


class Operands:
    def __init__(self, partition: Partition, inputs: Sequence[Any]) -> None:
        self._partition, self._cutter = partition, partition.cutter
        tape = self._cutter.tape
        self._given = {slot: inputs[at] for slot, at in tape.inputs.items()} | tape.constants
        for step in self._cutter.prelude:
            args, kwargs = step.bind(self._given)
            self._given.update(
                zip(step.results, results_of(step.op(*args, **kwargs), ()), strict=True)
            )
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
                limit = torch.finfo(center.dtype).max * eps.unit(center.dtype)
                if not bool((radius < limit).all() & center.isfinite().all()):
                    return []
        has_rules = all(_is_well_estimated(tape, slot) for slot in slots)
        return [Bound.FAR, Bound.SAMPLED] if has_rules else [Bound.SAMPLED]

    def _take(self, source: Source, bound: Bound) -> Tensor:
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
        if "out of bounds" not in str(error) and "out of range" not in str(error):
            raise
        raise IndexError("the reference uses an index that is out of range") from None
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
    relative = eps.finite(band.value.double().abs() * band.relative)
    return relative if band.absolute is None else relative + band.absolute


def _bounded_outputs(tape: Tape, inputs: Sequence[Any], sampled: bool) -> list[_Bounded]:
    estimate = estimate_of(tape, inputs)
    bands = estimate.bands()
    if any_set(estimate.alarms):
        eager_outputs(tape, inputs)  # raises if an index is out of range
    centers = [band.value.double() for band in bands]
    radii = list(map(_radius, bands))
    if sampled:  # a few samples can all fall short at one element, and the spread does not
        spreads = Spread(tape, inputs).bands()
        radii = [torch.maximum(r, _radius(b) / 2) for r, b in zip(radii, spreads, strict=True)]
    signs = Signs(tape) if sampled else None
    for number in range(2 * _PAIRS if sampled else 0):
        assert signs is not None
        pair, side = divmod(number, 2)
        try:
            sample = Jitter(tape, inputs, torch.float32, signs, pair, 1 - 2 * side).run()
        except FAILURES as error:
            reraise_interrupt(error)
            continue  # noise moved an index out of range
        for at, center in enumerate(centers):
            radii[at] = torch.maximum(radii[at], eps.finite((sample[at] - center).abs()))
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
        self._dims = eps.reduced_dims(step, len(self._source))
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
        join = torch.add if adds else torch.minimum if "min" in name else torch.maximum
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
