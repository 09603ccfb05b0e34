"""Runs the same ops on a small part of their inputs, a window around one wrong element.

Most compiler faults do not depend on size, and on a window they show in milliseconds. Both the
search for the guilty op and `acccheck minimize` begin with one. A window is a program of its own,
which is compiled afresh and compared with its own eager run. It need not give the numbers of the
whole, only meet the same fault. The ops are not run to find one: shapes come from fake tensors.

Cuts a tensor down along one axis, and keeps its memory layout and its indices valid.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from ..base.copies import has_memory
from ..base.interrupts import ignoring, reraise_interrupt
from ..base.log import logger
from . import Op, Slice
from .axes import Axis, AxisGroups, Slot, TensorLayout
from .slicing import (
    ancestors,
    earliest_output,
    execute,
    reads_storage,
    renumbered,
    reshaped,
    scope_of,
)

# A view with gaps stays one, unless it would keep more memory than this alive.
_MAX_SHARED_BYTES = 1 << 20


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


# The innermost axis is cut in multiples of this, the widest vector of 8-bit lanes, so that the
# kernel is vectorized as before, has the same tail, and meets each element in the same lane.
_LANES = 64
# How many times too large a tensor may stay before its innermost axis is cut, and before an axis
# is cut that the wrong element depends on all along, as a sum does.
_SLACK_INNERMOST, SLACK = 4, 16
_INDEXING = re.compile(r"gather|scatter|index|embedding|take|getitem|setitem|nll_loss|entropy|hot")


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

    @cached_property
    def layouts(self) -> dict[str, list[TensorLayout]]:
        """The layouts of each value's tensors; only the inputs', if shapes depend on data."""
        layouts = {name: _layouts_of(value) for name, value in self.values.items()}
        try:
            return _traced(self, lambda op: [op], {})[1]
        except Exception as error:
            reraise_interrupt(error)
            logger.debug("finding the shapes of a slice", exc_info=True)
            return layouts

    @property
    def largest(self) -> int:
        """The number of elements in the largest tensor."""
        return max((layout.numel for own in self.layouts.values() for layout in own), default=0)

    def narrowed(self, elements: int) -> CroppedSlice:
        """A window whose tensors have about this many elements, or as few as the ops allow."""
        if reads_storage(self.ops) or any(op.name not in self.layouts for op in self.ops):
            return self
        window: CroppedSlice | None = self
        while window is not None:
            smallest, window = window, window._with_one_cut(elements)
        return smallest

    def _with_one_cut(self, elements: int) -> CroppedSlice | None:
        axes = AxisGroups(self.ops, self.layouts)
        plans = [(plan, axis) for axis in axes if (plan := self._plan(axes, axis, elements))]
        for (_, cut), axis in sorted(plans, key=lambda entry: entry[0][0]):
            merged = axes.of_length(axis.length)
            for guess in [axis, merged] if merged and merged != axis else [axis]:
                with ignoring(Exception):
                    if (smaller := self._cut(axes, guess, cut))._volume < self._volume:
                        return smaller
        return None

    @property
    def _volume(self) -> int:
        return sum(layout.numel for own in self.layouts.values() for layout in own)

    def _plan(
        self, axes: AxisGroups, axis: Axis, elements: int
    ) -> tuple[tuple[int, int], Crop] | None:
        """How to cut an axis, if at all, with a key that sorts the safest cuts first."""
        holders = [(axes.layouts[slot], dim, inner) for (slot, dim), inner in axis.dims.items()]
        largest = max(layout.numel for layout, _, _ in holders)
        is_innermost = any(
            layout.stride[dim] * inner == 1 and layout.numel * 2 > largest and all(layout.stride)
            for layout, dim, inner in holders
        )
        place = self._place_on(axis)
        slack = SLACK if place is None else _SLACK_INNERMOST if is_innermost else 1
        block = _LANES if is_innermost else 1
        wanted = max(2, block, axis.length * elements // largest // block * block)
        length = wanted + axis.length % block
        if largest <= slack * elements or length >= axis.length:
            return None
        start = min((place or 0) // block * block, axis.length - length)
        return (slack, -axis.length), Crop(axis.length, length, start)

    def _place_on(self, axis: Axis) -> int | None:
        """Where the wrong element lies along an axis; None if its tensor has no such axis."""
        for dim, inner in axis.within((self.focus, 0)).items():
            return self.position[dim] // inner % axis.length if dim < len(self.position) else 0
        return None

    def _cut(self, axes: AxisGroups, axis: Axis, cut: Crop) -> CroppedSlice:
        """Applies one cut. Raises whatever the ops raise if they need the rest of the axis."""

        def shape_of(slot: Slot) -> tuple[int, ...]:
            dims, sizes = axis.within(slot), enumerate(axes.layouts[slot].shape)
            return tuple(n // cut.old * cut.new if dim in dims else n for dim, n in sizes)

        shapes = {
            op.name: [shape_of((op.name, at)) for at in range(len(self.layouts[op.name]))]
            for op in self.ops
        }

        def variants(op: Op) -> Iterator[Op]:
            yield op
            if len(shapes[op.name]) == 1:
                yield reshaped(op, self.layouts[op.name][0].shape, shapes[op.name][0])
            yield renumbered(op, cut.old, cut.new, multiples=True)
            yield renumbered(op, cut.old, cut.new, multiples=True, anywhere=True)

        values = {name: self._input(name, axis, cut) for name in self.values}
        ops, _ = _traced(dataclasses.replace(self, values=values), variants, shapes)
        return dataclasses.replace(self, ops=ops, values=values, position=self._moved(axis, cut))

    def _input(self, name: str, axis: Axis, cut: Crop) -> Any:
        value = self.values[name]
        if not has_memory(value):
            return cut.new if type(value) is int and value == cut.old else value
        is_index = (
            value.dtype in (torch.int32, torch.int64)
            and name in self._indices
            and value.numel() > 0
            and cut.new <= int(value.max()) < cut.old
        )
        return cropped(value, axis.within((name, 0)), cut, is_index=is_index)

    @cached_property
    def _indices(self) -> set[str]:
        """The values that may serve as indices: all that an indexing op depends on."""
        indexing = (op.name for op in self.ops if _INDEXING.search(op.target))
        return {name for op in ancestors(self.ops, *indexing) for name in op.uses}

    def _moved(self, axis: Axis, cut: Crop) -> tuple[int, ...]:
        position = list(self.position)
        for dim, inner in axis.within((self.focus, 0)).items():
            if dim < len(position):
                rest, within = divmod(position[dim], inner)
                outer, place = divmod(rest, cut.old)
                position[dim] = (outer * cut.new + (place - cut.start) % cut.new) * inner + within
        return tuple(position)


def slice_window(
    part: Slice, inputs: Sequence[Any], device: str, wrong: Mapping[int, tuple[int, ...]]
) -> CroppedSlice:
    """The whole slice as a window, ready to be narrowed.

    `wrong` maps each wrong output to its worst element. The window keeps that of the earliest one.
    """
    values = dict(zip((*part.inputs, *part.symbols), inputs, strict=True))
    at = earliest_output(part, wrong or range(len(part.outputs)))
    return CroppedSlice(
        part.ops, values, scope_of(part, device), part.outputs[at], wrong.get(at, ())
    )


def _traced(
    window: CroppedSlice,
    variants: Callable[[Op], Iterable[Op]],
    shapes: Mapping[str, Sequence[tuple[int, ...]]],
) -> tuple[tuple[Op, ...], dict[str, list[TensorLayout]]]:
    """Runs the ops on fake tensors, and gives them with the layouts of all values.

    Each op gets the first of its variants that gives the expected `shapes`, or else that runs.
    """
    with _faking():
        scope = {**window.scope, **{name: _fake(value) for name, value in window.values.items()}}
        layouts, ops = {name: _layouts_of(scope[name]) for name in window.values}, []
        for op in window.ops:
            running = []
            for variant in variants(op):
                with ignoring(Exception):
                    result = execute(variant, scope)
                    running.append((variant, result))
                    found = [layout.shape for layout in _layouts_of(result)]
                    if found == shapes.get(op.name, found):
                        running.reverse()
                        break
            variant, scope[op.name] = running[0] if running else (op, execute(op, scope))
            layouts[op.name] = _layouts_of(scope[op.name])
            ops.append(variant)
    return tuple(ops), layouts


def _fake(value: Any) -> Any:
    if not has_memory(value):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _layouts_of(value: Any) -> list[TensorLayout]:
    tensors: list[Tensor] = list(filter(has_memory, tree_leaves(value)))
    return [TensorLayout(tuple(t.shape), t.stride(), t.untyped_storage()._cdata) for t in tensors]


@contextlib.contextmanager
def _faking() -> Iterator[None]:
    """Fake mode without its log of each error: most of ours are only wrong guesses at a size."""
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()

    def is_from_another_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    log.addFilter(is_from_another_thread)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield
    finally:
        log.removeFilter(is_from_another_thread)
