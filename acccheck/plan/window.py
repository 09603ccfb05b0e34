"""Rewrites a list of ops to run on a small part of their inputs, around one wrong element.

Most compiler faults do not depend on size, and on such a window they show in milliseconds. Both the
search for the guilty op and `acccheck minimize` begin with one. The ops are not run to find it:
shapes come from fake tensors.

The verdict's tiles are cut by the same table of axes, but for another end. A tile must give the
very numbers of the whole, and may do so by other ops. A window must keep the ops, since it is
compiled afresh to meet the same fault. It need not keep the numbers, so it can cut across a sum.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from ..base.copies import has_memory
from ..base.errors import ignoring, reraise_interrupt
from ..base.log import logger
from ..trace.asserts import may_assert
from ..trace.axes import axes_of
from ..trace.ops import tensors_in
from ..trace.record import record_shapes
from ..trace.recorder import ThreadLocalFakeMode
from ..trace.tape import Tape, TapeStep, TensorMeta
from . import Op, Slice
from .slicing import earliest_output, execute, reads_storage, renumbered, reshaped, scope_of

# A view with gaps stays one, unless it would keep more memory than this alive.
_MAX_SHARED_BYTES = 1 << 20
# The innermost axis is cut in multiples of this, the widest vector of 8-bit lanes, so that the
# kernel is vectorized as before, has the same tail, and meets each element in the same lane.
_LANES = 64
# How many times too large a tensor may stay before its innermost axis is cut, and before an axis
# is cut that the wrong element depends on all along, as a sum does.
_SLACK_INNERMOST, SLACK = 4, 16

_Dim = tuple[int, int]  # a slot of a tape, and a dimension of its tensor


@dataclass(frozen=True)
class Crop:
    """Of `old` places along an axis, `new` are kept, from `start` on."""

    old: int
    new: int
    start: int = 0


def cropped(tensor: Tensor, dims: Mapping[int, int], cut: Crop, *, is_index: bool) -> Tensor:
    """The kept part of a tensor, laid out like the whole.

    A dimension may have other axes folded into it, as the rows of a matmul have the batch and the
    sequence. So `dims` gives, for each dimension that holds the axis, the length of what is folded
    in inside it: 1 where the dimension is the axis itself. If the tensor `is_index`, its values
    are places along the axis, and they are folded into the new range.
    """
    part = tensor
    for dim, inner in dims.items():
        folded = part.unflatten(dim, (-1, cut.old, inner))
        part = folded.narrow(dim + 1, cut.start, cut.new).flatten(dim, dim + 2)
    if is_index:
        # A permutation must stay one: eager too is free to order writes to one place.
        if part.numel() <= cut.new and len(tensor.unique()) == tensor.numel():
            places = part.flatten().argsort().argsort().view_as(part).to(part.dtype)
        else:
            places = (part - cut.start) % cut.new
        part = torch.where(part < 0, part, places)  # such as a loss's ignore_index
    unusual = dense_order(tensor) is None or tensor.is_neg() or tensor.is_conj()
    if part is tensor or (unusual and part.untyped_storage().nbytes() <= _MAX_SHARED_BYTES):
        return part
    order = dense_order(tensor) or _by_stride(tensor)
    return plain_copy(part.permute(order)).permute(inverse(order))


def plain_copy(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)


def dense_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from the outermost in memory; None if there are gaps or repeats."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    order = _by_stride(tensor)
    return order if tensor.permute(order).is_contiguous() else None


def inverse(order: list[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def _by_stride(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


@dataclass(frozen=True)
class Axis:
    """One logical axis, such as the batch, and every tensor dimension that contains it."""

    length: int
    # The dimensions that hold it, each with the length of what is folded in inside it.
    dims: Mapping[_Dim, int]

    def within(self, slot: int) -> dict[int, int]:
        return {dim: inner for (owner, dim), inner in self.dims.items() if owner == slot}


class _Span(NamedTuple):
    """A dimension, and the distance between its neighbours in what it shares with another."""

    dim: _Dim
    step: int
    length: int


def _dims_of_length(tape: Tape, length: int) -> list[_Dim]:
    shapes = enumerate(value.shape for value in tape.values)
    return [(slot, dim) for slot, shape in shapes for dim, n in enumerate(shape) if n == length]


class AxisGroups:
    """Finds which dimensions of a tape's tensors are one axis, and can only shrink together.

    A size alone does not tell: the rows of a matmul's result are the batch times the sequence of
    its next view, and a sequence may be as long as the hidden size. So the axis is followed from
    step to step. A view carries it by its strides, and any other op as the table of axes says. The
    dimensions that are then left go with those of equal length. That is a guess, which is put to
    the test by running the smaller program.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape, self._values = tape, tape.values
        self._links: defaultdict[_Dim, list[tuple[_Span, _Span]]] = defaultdict(list)
        for step in tape.steps:
            self._link_step(step)

    def __iter__(self) -> Iterator[Axis]:
        """Every axis that is a whole dimension somewhere, and is nowhere split or sliced."""
        seen: set[_Dim] = set()
        spans = (span for slot in range(len(self._values)) for span in self._spans(slot))
        for dim, _, length in spans:
            if dim not in seen and (axis := self._follow([dim], length)):
                seen.update((s, d) for s, d in axis.dims if self._values[s].shape[d] == length)
                yield axis

    def of_length(self, length: int) -> Axis | None:
        """All axes of one length as one, for when the guess has mixed them up."""
        return self._follow(_dims_of_length(self._tape, length), length)

    def _follow(self, seeds: list[_Dim], length: int) -> Axis | None:
        dims, pending = dict.fromkeys(seeds, 1), list(seeds)
        while pending:
            dim = pending.pop()
            for here, there in self._links[dim]:
                step = here.step * dims[dim]
                if step * length <= there.step or there.step * there.length <= step:
                    continue
                inner, rest = divmod(step, there.step)
                if rest or there.length % (inner * length):
                    return None
                if there.dim not in dims:
                    pending.append(there.dim)
                if dims.setdefault(there.dim, inner) != inner:
                    return None
        return Axis(length, dims)

    def _link_step(self, step: TapeStep) -> None:
        axes, loose = axes_of(self._tape, step), []
        for operand, labels in zip(step.uses, axes.operands, strict=True):
            left = self._spans(operand)
            for result, of_result in zip(step.results, axes.results, strict=True):
                if self._values[operand].storage == self._values[result].storage:
                    left = []
                    self._link_view(operand, result)
                    continue
                for label in {*labels, *of_result}:  # the label None has those that are left
                    first = [s for s in self._spans(operand) if labels[s.dim[1]] == label]
                    second = [s for s in self._spans(result) if of_result[s.dim[1]] == label]
                    linked = self._link_equal(first, second)
                    left = [span for span in left if span not in linked]
            loose.append(left)
        # What no result keeps may still have to agree, as the inner dimensions of a matmul do.
        for first, second in itertools.combinations(loose, 2):
            self._link_equal(first, second)

    def _link_view(self, operand: int, result: int) -> None:
        first, second = (self._spans(slot, self._values[slot].stride) for slot in (operand, result))
        for one, other in itertools.product(first, second):
            if one.step and other.step:
                self._link(one, other)
        repeated = ([s._replace(step=1) for s in spans if not s.step] for spans in (first, second))
        self._link_equal(*repeated)

    def _link_equal(self, first: list[_Span], second: list[_Span]) -> list[_Span]:
        """Pairs equal lengths, as broadcasting does and then in order. Gives those of `first`."""
        pairs = [(one, other) for one in first for other in second if one.length == other.length]
        pairs.sort(key=lambda pair: self._from_last(pair[0]) != self._from_last(pair[1]))
        taken: dict[_Span, _Span] = {}
        for one, other in pairs:
            if one not in taken and other not in taken.values():
                taken[one] = other
                self._link(one, other)
        return list(taken)

    def _link(self, one: _Span, other: _Span) -> None:
        self._links[one.dim].append((one, other))
        self._links[other.dim].append((other, one))

    def _spans(self, slot: int, steps: Sequence[int] | None = None) -> list[_Span]:
        sizes = enumerate(self._values[slot].shape)
        return [_Span((slot, dim), steps[dim] if steps else 1, n) for dim, n in sizes if n > 1]

    def _from_last(self, span: _Span) -> int:
        slot, dim = span.dim
        return len(self._values[slot].shape) - dim


@dataclass(frozen=True)
class CroppedSlice:
    """Ops with their inputs, and the wrong element that must stay inside as they are cropped.

    `narrowed` cuts one axis at a time. It crops the inputs, rewrites the sizes that the ops name,
    and keeps the cut if the ops still run on fake tensors. Cuts that leave the wrong element all
    that it depends on come first.
    """

    ops: tuple[Op, ...]
    values: Mapping[str, Any]
    scope: Mapping[str, Any]  # what else the ops may name
    focus: str = ""  # the op with the wrong element, if it is known
    position: tuple[int, ...] = ()

    @property
    def layouts(self) -> dict[str, list[TensorMeta]]:
        """The tensors of each input and each op; only the inputs', if shapes depend on data."""
        tape, slots = self._shapes
        return {name: [tape.values[slot] for slot in own] for name, own in slots.items()}

    @property
    def largest(self) -> int:
        """The number of elements in the largest tensor."""
        return max((value.numel for value in self._shapes.tape.values), default=0)

    def narrowed(self, elements: int) -> CroppedSlice:
        """A window whose tensors have about this many elements, or as few as the ops allow."""
        window = self
        while window._can_follow_axes and (smaller := window._with_one_cut(elements)):
            window = smaller
        return window

    def resized(self, old: int, new: int, start: int = 0) -> list[CroppedSlice]:
        """Guesses at the window with each size `old` cut to `new` elements, from `start` on.

        The first follows the axes, if that can be done. The others only change equal numbers. The
        caller takes the first guess that eager can run.
        """
        tape, cut, guesses = self._shapes.tape, Crop(old, new, start), []
        if self._can_follow_axes and (axis := AxisGroups(tape).of_length(old)):
            with ignoring(Exception):
                guesses.append(self._cut(axis, cut))
        values = self._inputs(Axis(old, dict.fromkeys(_dims_of_length(tape, old), 1)), cut)
        exact = tuple(renumbered(op, old, new, multiples=False) for op in self.ops)
        with_multiples = tuple(renumbered(op, old, new, multiples=True) for op in self.ops)
        spellings = dict.fromkeys([exact, with_multiples, self.ops])
        return guesses + [dataclasses.replace(self, ops=ops, values=values) for ops in spellings]

    @cached_property
    def _shapes(self) -> _FakeRun:
        """That of the inputs alone, if shapes depend on data."""
        try:
            return _fake_run(self)
        except Exception as error:
            reraise_interrupt(error)
            logger.debug("finding the shapes of a slice", exc_info=True)
            return _fake_run(dataclasses.replace(self, ops=()))

    @property
    def _can_follow_axes(self) -> bool:
        return not reads_storage(self.ops) and all(o.name in self._shapes.slots for o in self.ops)

    @property
    def _volume(self) -> int:
        return sum(value.numel for value in self._shapes.tape.values)

    def _with_one_cut(self, elements: int) -> CroppedSlice | None:
        axes = AxisGroups(self._shapes.tape)
        plans = [(plan, axis) for axis in axes if (plan := self._plan(axis, elements))]
        for (_, cut), axis in sorted(plans, key=lambda entry: entry[0][0]):
            merged = axes.of_length(axis.length)
            for guess in [axis, merged] if merged and merged != axis else [axis]:
                with ignoring(Exception):
                    smaller = self._cut(guess, cut)
                    if smaller._can_follow_axes and smaller._volume < self._volume:
                        return smaller
        return None

    def _plan(self, axis: Axis, elements: int) -> tuple[tuple[int, int], Crop] | None:
        """How to cut an axis, if at all, with a key that sorts the safest cuts first."""
        values = self._shapes.tape.values
        largest = max(values[slot].numel for slot, _ in axis.dims)
        is_innermost = any(
            stride[dim] * inner == 1 and values[slot].numel * 2 > largest
            for (slot, dim), inner in axis.dims.items()
            if (stride := values[slot].stride) and all(stride)
        )
        places = (self.position[d] // n % axis.length for d, n in self._in_focus(axis).items())
        place = next(places, 0) if self._within(axis, self.focus) else None
        slack = SLACK if place is None else _SLACK_INNERMOST if is_innermost else 1
        block = _LANES if is_innermost else 1
        wanted = max(2, block, axis.length * elements // largest // block * block)
        length = wanted + axis.length % block
        if largest <= slack * elements or length >= axis.length:
            return None
        start = min((place or 0) // block * block, axis.length - length)
        return (slack, -axis.length), Crop(axis.length, length, start)

    def _within(self, axis: Axis, name: str) -> dict[int, int]:
        slots = self._shapes.slots.get(name)
        return axis.within(slots[0]) if slots else {}

    def _in_focus(self, axis: Axis) -> dict[int, int]:
        """The dimensions that hold the axis, of those in which the wrong element has a place."""
        return {d: n for d, n in self._within(axis, self.focus).items() if d < len(self.position)}

    def _cut(self, axis: Axis, cut: Crop) -> CroppedSlice:
        """Applies one cut. Raises whatever the ops raise if they need the rest of the axis.

        Each op gets the first spelling that gives the expected shapes, or else that runs.
        """
        tape, slots = self._shapes

        def shape_of(slot: int) -> tuple[int, ...]:
            dims, sizes = axis.within(slot), enumerate(tape.values[slot].shape)
            return tuple(n // cut.old * cut.new if dim in dims else n for dim, n in sizes)

        def spellings(op: Op) -> Iterator[Op]:
            yield op
            if len(own := slots[op.name]) == 1:
                yield reshaped(op, tape.values[own[0]].shape, shape_of(own[0]))
            yield renumbered(op, cut.old, cut.new, multiples=True)
            yield renumbered(op, cut.old, cut.new, multiples=True, anywhere=True)

        values, ops = self._inputs(axis, cut), []
        mode = ThreadLocalFakeMode(allow_non_fake_inputs=True)
        fakes = {k: mode.from_tensor(v.detach()) for k, v in values.items() if has_memory(v)}
        scope = {**self.scope, **values, **fakes}
        with _without_fake_errors(), mode:
            for op in self.ops:
                running, expected = [], list(map(shape_of, slots[op.name]))
                for spelling in spellings(op):
                    with ignoring(Exception):
                        running.append((spelling, result := execute(spelling, scope)))
                        if [tensor.shape for tensor in tensors_in(result)] == expected:
                            running.reverse()
                            break
                spelling, scope[op.name] = running[0] if running else (op, execute(op, scope))
                ops.append(spelling)
        position = list(self.position)
        for dim, inner in self._in_focus(axis).items():
            rest, within = divmod(position[dim], inner)
            outer, place = divmod(rest, cut.old)
            position[dim] = (outer * cut.new + (place - cut.start) % cut.new) * inner + within
        return dataclasses.replace(self, ops=tuple(ops), values=values, position=tuple(position))

    def _inputs(self, axis: Axis, cut: Crop) -> dict[str, Any]:
        def smaller(name: str, value: Any) -> Any:
            if not has_memory(value):
                return cut.new if type(value) is int and value == cut.old else value
            has_ints = value.dtype in (torch.int32, torch.int64) and value.numel() > 0
            is_index = has_ints and self._may_index(name) and cut.new <= int(value.max()) < cut.old
            return cropped(value, self._within(axis, name), cut, is_index=is_index)

        return {name: smaller(name, value) for name, value in self.values.items()}

    def _may_index(self, name: str) -> bool:
        """Whether an input reaches an op that takes indices, or the `==` of a one-hot."""
        tape, slots = self._shapes
        indexing = (s for s in tape.steps if may_assert(s.op) or (s.name == "eq" and s.reads[1:]))
        steps = tape.needed_for(step.results[0] for step in indexing)
        read = {tape.values[slot].storage for step in steps for slot in step.reads}
        return not self._can_follow_axes or tape.values[slots[name][0]].storage in read


def slice_window(
    part: Slice, inputs: Sequence[Any], device: str, wrong: Mapping[int, tuple[int, ...]]
) -> CroppedSlice:
    """The whole slice as a window, ready to be narrowed.

    `wrong` maps each wrong output to its worst element. The window keeps that of the earliest one.
    """
    values = dict(zip((*part.inputs, *part.symbols), inputs, strict=True))
    at = earliest_output(part, wrong or range(len(part.outputs)))
    focus, position = part.outputs[at], wrong.get(at, ())
    return CroppedSlice(part.ops, values, scope_of(part, device), focus, position)


class _FakeRun(NamedTuple):
    tape: Tape
    slots: dict[str, list[int]]  # of the tensors that each input and each op stands for


def _fake_run(window: CroppedSlice) -> _FakeRun:
    given = {name: value for name, value in window.values.items() if has_memory(value)}
    found: dict[str, list[Tensor]] = {}

    def run(*tensors: Tensor) -> list[Tensor]:
        scope = {**window.scope, **window.values, **dict(zip(given, tensors, strict=True))}
        found.update((name, [scope[name]]) for name in given)
        found.update((op.name, tensors_in(execute(op, scope))) for op in window.ops)
        return [tensor for own in found.values() for tensor in own]

    with _without_fake_errors():
        tape = record_shapes(run, list(given.values()))
    slots = iter(tape.outputs)
    return _FakeRun(tape, {name: [next(slots) for _ in own] for name, own in found.items()})


@contextlib.contextmanager
def _without_fake_errors() -> Iterator[None]:
    """Drops fake mode's log of each error: most of ours are only wrong guesses at a size."""
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()

    def is_from_another_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    log.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_from_another_thread)
