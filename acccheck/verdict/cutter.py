"""Cuts out of a tape the ops that a box of its results depends on, as a small tape of its own.

The cut goes backwards from the box. Each op says which boxes of its operands it needs, down to the
launch's inputs. Needs that overlap are joined, so that a value which two ops read is still computed
once, and carries the same rounding error to both. The ops are then laid down in their old order,
each on its boxes alone.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import boxes
from ..base.boxes import Box
from ..trace import tape as tapes
from ..trace.axes import OpAxes, axes_of, only, scattered_dims
from ..trace.graph_trace import NameRef
from ..trace.ops import BY_ADDRESS, OpKind, base_name, has_tag, names
from ..trace.record import copy_of_center, position_function
from ..trace.rules import classify
from ..trace.tape import RoundingPoint, StorageHistory, Tape, TapeStep, TensorMeta

aten = torch.ops.aten

# A box of the value in a slot of the whole tape.
Part = tuple[int, Box]
# For each result of a new step, a value that it is like, and its shape.
_Results = Sequence[tuple[TensorMeta, Sequence[int]]]

# Lays down the steps that make some parts from the slots of others, and gives their slots.
_Build = Callable[["_PieceBuilder", list[int]], Sequence[int]]
# For one box of one result: the parts that it needs, and how it is made of them.
_Making = tuple[Sequence[Part], _Build]

_RESHAPES = names("view _unsafe_view _reshape_alias reshape squeeze unsqueeze")
_SLICES = names("slice select unbind split split_with_sizes unsafe_split unsafe_split_with_sizes")
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FULLS = names("full full_like new_full")
# These read only a few elements of their first operand, however large it is.
_LOOKUPS = names("gather index _unsafe_index index_select embedding")
# An exact copy or constant up to this size, such as a seed, is made once for all the pieces. A
# window has over a hundred times as many elements, so its memory does not count.
_TINY = 256


class PieceInput(NamedTuple):
    """An input of a piece: a box of a value, or of the bound on a shared value's error."""

    slot: int
    box: Box
    is_radius: bool = False


class Piece(NamedTuple):
    """A small tape that computes some boxes of a larger one, and where its inputs come from."""

    tape: Tape
    sources: tuple[PieceInput, ...]  # one for each input of the tape
    # For each rounding of the tape, that of the whole tape.
    origins: dict[RoundingPoint, RoundingPoint]


class Cost(NamedTuple):
    """What it takes to compute a piece, counted in elements."""

    work: int  # elements read and written
    largest: int  # elements of the largest tensor that is made, or widened
    sizes: dict[int, int]  # the same for each step, by its index


class _Recipe(NamedTuple):
    """How to compute a box of a step's results, from these parts of its operands."""

    step: TapeStep
    makes: Sequence[Part]
    needs: Sequence[Part]
    build: _Build


def can_cut(tape: Tape) -> bool:
    """A piece is a pure function of values. It knows nothing of memory that they share."""
    computed: set[int] = set()
    for step in tape.steps:
        if step.name in BY_ADDRESS and (step.kind is not OpKind.VIEW or step.reads[0] in computed):
            return False
        if step.writes or has_tag(step.op, torch.Tag.inplace_view):
            return False
        if step.kind is not OpKind.VIEW or step.reads[0] in computed:
            computed.update(step.results)
    return not tape.sparse


class Cutter:
    """Cuts pieces out of one tape.

    A piece starts from what costs nothing to have: the inputs and views of them (`prelude` has the
    steps), and ranges and random numbers, which follow from their positions. It also starts from
    the `shared` values, which are too costly to compute again for each piece.
    """

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.makers = {slot: step for step in tape.steps for slot in step.results}
        self.shared: set[int] = set()
        self.prelude: list[TapeStep] = []
        self._given = {*tape.inputs, *tape.constants}
        self._by_position: set[int] = set()
        self._axes = functools.cache(lambda index: axes_of(tape, tape.steps[index]))
        for step in tape.steps:
            if not self._given.issuperset(step.reads):
                continue
            if position_function(step, tape) is not None:
                self._by_position.update(step.results)
            elif step.kind is OpKind.VIEW or self._is_literal(step):
                self._given.update(step.results)
                self.prelude.append(step)

    def cost(self, parts: Sequence[Part], making: TapeStep | None = None) -> Cost:
        recipes, sources = self._recipes(parts, making)
        drawn = (part for part in sources if part[0] in self._by_position)
        made = [boxes.volume(box) for _, box in (*parts, *drawn)]
        work, sizes = sum(made), dict[int, int]()
        for step, makes, needs, _ in recipes:
            if step.kind is not OpKind.VIEW:
                is_free = step.name in _LOOKUPS and needs[0][0] in self._given
                volumes = [boxes.volume(box) for _, box in (*makes, *needs[is_free:])]
                work += sum(volumes)
                sizes[step.index] = max(sizes.get(step.index, 0), *volumes)
        return Cost(work, max([*made, *sizes.values()]), sizes)

    def piece(self, parts: Sequence[Part], making: TapeStep | None = None) -> Piece:
        """The tape whose outputs are these parts. `making` is computed even if it is shared."""
        builder, outputs = self._built(parts, making)
        return builder.finish(outputs, [slot for slot, _ in parts])

    def applied(self, step: TapeStep, parts: Sequence[Part], shape: Sequence[int]) -> Piece:
        """The tape that runs a step on these parts in place of its operands.

        That is how a reduction or a scatter takes a few of its terms. Its results have this shape.
        """
        builder, operands = self._built(parts, None)
        results = [(self.tape.values[step.results[0]], shape)] * len(step.op._schema.returns)
        return builder.finish(builder.like(step, operands, results), [])

    def can_cut(self, step: TapeStep) -> bool:
        return bool(self._axes(step.index).free)

    def is_exact(self, slot: int) -> bool:
        """Whether every correct kernel gets the same bits for a value."""
        return not any(step.may_round for step in self.tape.ancestors(slot))

    def _is_literal(self, step: TapeStep) -> bool:
        if step.kind is not OpKind.MOVE or step.narrows or step.name == tapes.DRAW:
            return False
        is_tiny = all(self.tape.values[slot].numel <= _TINY for slot in step.results)
        return is_tiny or not isinstance(step.op, torch._ops.OpOverload)

    def _built(
        self, parts: Sequence[Part], making: TapeStep | None
    ) -> tuple[_PieceBuilder, list[int]]:
        """A builder that has made these parts, and their slots in it."""
        recipes, sources = self._recipes(parts, making)
        builder = _PieceBuilder(self.tape)
        for slot, box in sources:
            builder.start_from(slot, box, bounded=slot in self.shared and not self.is_exact(slot))
        for _, makes, needs, build in reversed(recipes):
            operands = [builder.take(*part) for part in needs]
            for (slot, box), made in zip(makes, build(builder, operands), strict=True):
                builder.made[slot].setdefault(box, made)
        return builder, [builder.take(*part) for part in parts]

    def _recipes(
        self, parts: Sequence[Part], making: TapeStep | None
    ) -> tuple[list[_Recipe], list[Part]]:
        """The recipes, last first, and the parts that they start from."""
        needed: defaultdict[int, list[Box]] = defaultdict(list)
        for slot, box in parts:
            needed[slot].append(box)
        recipes = []
        for step in reversed(self.tape.steps):
            if needed.keys().isdisjoint(step.results) or (first := step.results[0]) in self._given:
                continue
            if first in self._by_position or (first in self.shared and step is not making):
                continue
            wanted = {slot: needed.pop(slot) for slot in step.results if slot in needed}
            for recipe in self._recipes_of(step, wanted):
                recipes.append(recipe)
                for slot, box in recipe.needs:
                    needed[slot].append(box)
        return recipes, [(slot, box) for slot in needed for box in boxes.merged(needed[slot])]

    def _recipes_of(self, step: TapeStep, wanted: dict[int, list[Box]]) -> Iterator[_Recipe]:
        if (special := _special_recipe(self.tape, step)) is not None:
            for slot, found in wanted.items():
                for box in boxes.merged(found):
                    yield _Recipe(step, [(slot, box)], *special(self.tape, step, slot, box))
            return
        axes = self._axes(step.index)
        if step.saved_extremum:
            # A saved maximum is looked for in all of its row, so only the rows can be told apart.
            rows = axes.operands[step.reads.index(step.saved_extremum[1])]
            operands = [only(rows, labels) for labels in axes.operands]
            axes = OpAxes(axes.free, operands, [only(rows, labels) for labels in axes.results])
        shape = self.tape.values[step.results[0]].shape
        covers = []
        for slot, found in wanted.items():
            labels = axes.results[step.results.index(slot)]
            for box in found:
                ranges = dict(zip(labels, box, strict=True))
                covers.append(tuple(ranges.get(dim, (0, size)) for dim, size in enumerate(shape)))
        for cover in boxes.merged(covers):
            yield _by_axes(self.tape, step, axes, cover)


class _PieceBuilder:
    """Lays down the steps of a piece. Its values have no strides: a replay takes what it gets."""

    def __init__(self, whole: Tape) -> None:
        self.whole = whole
        self.tape = Tape(reusable=whole.reusable, of_graph=whole.of_graph)
        self.tape.in_float32, self.tape.is_deep = whole.in_float32, whole.is_deep
        # For each slot of the whole tape, the slots of those of its boxes that are made.
        self.made: defaultdict[int, dict[Box, int]] = defaultdict(dict)
        self._sources: list[PieceInput] = []
        self._origins: dict[RoundingPoint, RoundingPoint] = {}

    def start_from(self, slot: int, box: Box, *, bounded: bool) -> None:
        value, shape = self.whole.values[slot], boxes.shape_of(box)
        if not bounded:
            made = self._input(PieceInput(slot, box), value, shape)
            self.tape.set_history(made, StorageHistory(drawn=self.whole.history(slot).drawn))
        else:
            wide = value._replace(dtype=bounded_dtype(value.dtype))
            both = [self._input(PieceInput(slot, box, at), wide, shape) for at in (False, True)]
            made = self.call(copy_of_center, wide, shape, *map(NameRef, both))
            if not value.continuous:
                made = self.call(aten.round.default, wide, shape, NameRef(made))
            if wide.dtype != value.dtype:
                cast = aten._to_copy.default
                made = self.call(cast, value, shape, NameRef(made), dtype=value.dtype)
        self.made[slot][box] = made

    def take(self, slot: int, box: Box) -> int:
        """The piece's slot for a box of a value that is already made."""
        if box not in (made := self.made[slot]):
            outer = min((own for own in made if boxes.contains(own, box)), key=boxes.volume)
            made[box] = self.narrow(made[outer], outer, box)
        return made[box]

    def narrow(self, made: int, outer: Box, box: Box) -> int:
        for dim, ((first, last), (start, stop)) in enumerate(zip(outer, box, strict=True)):
            if (first, last) != (start, stop):
                shape = boxes.shape_of((*box[: dim + 1], *outer[dim + 1 :]))
                made = self.view(aten.slice.Tensor, made, (dim, start - first, stop - first), shape)
        return made

    def reshape(self, made: int, shape: Sequence[int]) -> int:
        if self.tape.values[made].shape == tuple(shape):
            return made
        return self.view(aten.reshape.default, made, (list(shape),), shape)

    def view(self, op: Any, made: int, args: Sequence[Any], shape: Sequence[int]) -> int:
        return self.call(op, self.tape.values[made], shape, NameRef(made), *args)

    def cat(self, parts: Sequence[int], dim: int, like: TensorMeta) -> int:
        shape = list(self.tape.values[parts[0]].shape)
        shape[dim] = sum(self.tape.values[part].shape[dim] for part in parts)
        return self.call(aten.cat.default, like, shape, [*map(NameRef, parts)], dim)

    def filled(self, like: TensorMeta, box: Box, *fill: complex) -> int:
        """A box full of one number, or with no defined value if none is given."""
        op, shape = aten.full.default if fill else aten.empty.memory_format, boxes.shape_of(box)
        return self.call(op, like, shape, shape, *fill, dtype=like.dtype, device=like.device)

    def call(self, op: Any, like: TensorMeta, shape: Sequence[int], *args: Any, **more: Any) -> int:
        """A new step, whose one result has this shape and is otherwise `like` that value."""
        own = {copy_of_center: OpKind.BOUNDED, _index_in_box: OpKind.MOVE}
        kind = own.get(op) or classify(op, args, more)
        return self.emit(TapeStep(op, args, more, (), (), base_name(op), kind), [(like, shape)])[0]

    def emit(self, step: TapeStep, results: _Results) -> tuple[int, ...]:
        storage = self.tape.values[step.reads[0]].storage if step.kind is OpKind.VIEW else None
        step.results = tuple(self._value(value, shape, storage) for value, shape in results)
        self.tape.append(step)
        step.saved_extremum = None  # only the whole tape can tell
        return step.results

    def like(self, step: TapeStep, operands: Sequence[int], results: _Results) -> tuple[int, ...]:
        """A step of the whole tape, on other operands."""
        made = self.emit(step.using(operands, narrows=False), results)
        if step.kind is not OpKind.VIEW:
            self.copy_roundings(step, operands)
        return made

    def copy_roundings(
        self, step: TapeStep, operands: Sequence[int], slots: Sequence[int] | None = None
    ) -> None:
        """The last step may round where `step` of the whole tape may, and nowhere else.

        Its `operands` stand for these `slots` of the whole tape: by default, the step's arguments.
        """
        last, pairs = self.tape.steps[-1], list(zip(slots or step.uses, operands, strict=True))
        for slot, own in (*pairs, (tapes.SCALARS, tapes.SCALARS)):
            if (step.index, slot) in self.whole.rounding_points:
                self._origins[last.index, own] = step.index, slot
        if step.saved_extremum:
            fresh, saved = (dict(pairs)[slot] for slot in step.saved_extremum)
            last.saved_extremum = fresh, saved

    def finish(self, outputs: Sequence[int], slots: Sequence[int]) -> Piece:
        """`slots` are those of the whole tape that the outputs are boxes of, if they are."""
        for own, slot in zip(outputs, slots, strict=False):
            if (point := (len(self.whole.steps), slot)) in self.whole.rounding_points:
                self._origins[len(self.tape.steps), own] = point
        self.tape.outputs = tuple(outputs)
        points = self.whole.rounding_points
        self.tape.rounding_points = {own: points[point] for own, point in self._origins.items()}
        return Piece(self.tape, tuple(self._sources), self._origins)

    def _input(self, source: PieceInput, like: TensorMeta, shape: Sequence[int]) -> int:
        slot = self._value(like, shape, None)
        self.tape.inputs[slot] = len(self._sources)
        self._sources.append(source)
        return slot

    def _value(self, like: TensorMeta, shape: Sequence[int], storage: int | None) -> int:
        slot = len(self.tape.values)
        storage = slot if storage is None else storage
        self.tape.values.append(TensorMeta(like.dtype, tuple(shape), None, like.device, storage))
        return slot


def bounded_dtype(dtype: torch.dtype) -> torch.dtype:
    """What an inexact shared value is kept in: the type that a kernel computes it in."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize <= 4 else torch.float64


def _by_axes(tape: Tape, step: TapeStep, axes: OpAxes, cover: Box) -> _Recipe:
    def part(slot: int, labels: Sequence[int | None]) -> Part:
        sizes = zip(labels, tape.values[slot].shape, strict=True)
        return slot, tuple((0, size) if dim is None else cover[dim] for dim, size in sizes)

    makes = list(map(part, step.results, axes.results))

    def build(builder: _PieceBuilder, operands: list[int]) -> Sequence[int]:
        shape, scattered = tape.values[step.results[0]].shape, scattered_dims(tape, step)
        if any(cover[dim] != (0, shape[dim]) for dim in scattered):
            return [_scattered_into(builder, step, operands, cover, scattered)]
        results = [(tape.values[slot], boxes.shape_of(box)) for slot, box in makes]
        return builder.like(step, operands, results)

    return _Recipe(step, makes, list(map(part, step.uses, axes.operands)), build)


def _scattered_into(
    builder: _PieceBuilder, step: TapeStep, operands: list[int], box: Box, dims: Sequence[int]
) -> int:
    """A box of a scatter's result. The terms that fall outside it go to a spare last slice."""
    value, inner = builder.whole.values[step.results[0]], boxes.shape_of(box)
    shape = [size + (dim in dims) for dim, size in enumerate(inner)]
    pads = [pad for dim in reversed(range(len(box))) for pad in (0, int(dim in dims))]
    pad, wraps = aten.constant_pad_nd.default, isinstance(step.args[1], (list, tuple))
    given = [builder.call(pad, value, shape, NameRef(operands[0]), pads)]
    for dim, index in zip(dims, operands[1:], strict=False):
        like, args = builder.tape.values[index], (*box[dim], value.shape[dim], wraps)
        given += [builder.call(_index_in_box, like, like.shape, NameRef(index), *args)]
    (made,) = builder.like(step, [*given, *operands[len(given) :]], [(value, shape)])
    return builder.narrow(made, boxes.whole(shape), boxes.whole(inner))


def _index_in_box(index: Tensor, start: int, stop: int, size: int, wraps: bool) -> Tensor:
    """An index that was out of range stays so."""
    index = torch.where(index < 0, index + size, index) if wraps else index
    spare = torch.where((index < 0) | (index >= size), 1, 0).to(index.dtype) + (stop - start)
    return torch.where((start <= index) & (index < stop), index - start, spare)


# The ops whose arguments hold sizes or offsets, which a piece needs others of.


def _special_recipe(tape: Tape, step: TapeStep) -> Callable[..., _Making] | None:
    is_empty = not all(tape.values[slot].numel for slot in step.results)
    if is_empty or getattr(step.op, "namespace", None) != "aten":
        return None
    if step.name in _RESHAPES and not step.option("dtype"):
        return _reshaped
    if step.kind is OpKind.EMPTY or step.name in _FILLS or (step.name in _FULLS and _fill(step)):
        return _filled
    return _sliced if step.name in _SLICES else {"expand": _expanded, "cat": _joined}.get(step.name)


def _fill(step: TapeStep) -> Sequence[complex]:
    number = _FILLS.get(step.name, step.option("fill_value"))
    return [number] if isinstance(number, (int, float, complex)) else []


def _filled(tape: Tape, step: TapeStep, slot: int, box: Box) -> _Making:
    return [], lambda builder, _: [builder.filled(tape.values[slot], box, *_fill(step))]


def _expanded(tape: Tape, step: TapeStep, slot: int, box: Box) -> _Making:
    source, shape = tape.values[step.reads[0]].shape, list(boxes.shape_of(box))
    ranges = zip(source, box[len(box) - len(source) :], strict=True)
    need = tuple((0, 1) if size == 1 else own for size, own in ranges)
    op, needs = aten.expand.default, [(step.reads[0], need)]
    return needs, lambda builder, operands: [builder.view(op, operands[0], (shape,), shape)]


def _sliced(tape: Tape, step: TapeStep, slot: int, box: Box) -> _Making:
    source = tape.values[step.reads[0]].shape
    dim, stride = step.option("dim") % len(source), 1
    earlier = step.results[: step.results.index(slot)]
    if step.name == "slice":
        bounds = slice(step.option("start"), step.option("end"), step.option("step"))
        first, _, stride = bounds.indices(source[dim])
    elif step.name == "select":
        first = step.option("index") % source[dim]
    elif step.name == "unbind":
        first = len(earlier)
    else:
        first = sum(tape.values[other].shape[dim] for other in earlier)
    kept = box if len(box) == len(source) else (*box[:dim], (0, 1), *box[dim:])
    start, stop = kept[dim]
    need = boxes.with_range(kept, dim, first + start * stride, first + (stop - 1) * stride + 1)

    def build(builder: _PieceBuilder, operands: list[int]) -> Sequence[int]:
        made = operands[0]
        if stride > 1:
            args = (dim, None, None, stride)
            made = builder.view(aten.slice.Tensor, made, args, boxes.shape_of(kept))
        return [builder.reshape(made, boxes.shape_of(box))]

    return [(step.reads[0], need)], build


def _joined(tape: Tape, step: TapeStep, slot: int, box: Box) -> _Making:
    value = tape.values[slot]
    dim = step.option("dim") % len(box)
    (start, stop), offset, needs = box[dim], 0, []
    for ref in step.args[0]:
        size = tape.values[ref.name].shape[dim] if tape.values[ref.name].numel else 0
        low, high = max(start - offset, 0), min(stop - offset, size)
        if low < high:
            needs.append((ref.name, boxes.with_range(box, dim, low, high)))
        offset += size

    def build(builder: _PieceBuilder, operands: list[int]) -> Sequence[int]:
        nothing: Sequence[int] = ()
        if any(tape.values[ref.name].dtype != value.dtype for ref in step.args[0]):
            # The part that sets the promoted type may be left out, so the type is spelled out.
            nothing = [builder.filled(value, boxes.with_range(box, dim, 0, 0), 0)]
        made = builder.cat([*operands, *nothing], dim, value)
        builder.copy_roundings(step, operands, [slot for slot, _ in needs])
        return [made]

    return needs, build


def _reshaped(tape: Tape, step: TapeStep, slot: int, box: Box) -> _Making:
    """A reshape merges and splits runs of dimensions, and keeps the row-major order in each.

    So in each such group, the box becomes a run of positions, and the run a few boxes of the
    operand: more than one where it crosses from one row into the next.
    """
    value, source = tape.values[slot], step.reads[0]
    covered: list[boxes.Range] = []
    choices: list[list[Box]] = []
    for old, new in _groups(tape.values[source].shape, value.shape):
        run, cover = boxes.flat_range(box[len(covered) : len(covered) + len(new)], new)
        covered += cover
        choices.append(boxes.boxes_of_run(*run, old))
    combinations = list(itertools.product(*choices))

    def build(builder: _PieceBuilder, made: list[int]) -> Sequence[int]:
        if made[1:]:  # each gets one dimension for each group, along which they are then joined
            lengths = (list(map(boxes.volume, parts)) for parts in combinations)
            made = list(map(builder.reshape, made, lengths))
        for dim in reversed(range(len(choices))):
            if (count := len(choices[dim])) > 1:
                runs = (made[at : at + count] for at in range(0, len(made), count))
                made = [builder.cat(run, dim, value) for run in runs]
        joined = builder.reshape(made[0], boxes.shape_of(tuple(covered)))
        return [builder.narrow(joined, tuple(covered), box)]

    return [(source, sum(parts, ())) for parts in combinations], build


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The two shapes in the shortest runs that hold equally many elements."""
    left, right = list(old), list(new)
    while left or right:
        before, after = left[:1], right[:1]
        del left[:1], right[:1]
        while math.prod(before) != math.prod(after):
            if math.prod(before) < math.prod(after):
                before.append(left.pop(0))
            else:
                after.append(right.pop(0))
        yield before, after
