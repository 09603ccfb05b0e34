"""Which dimensions of a program's tensors are one axis, and so can only be made smaller together.

A size alone does not tell: the rows of a matmul's result are the batch times the sequence of its
next view, and a sequence may be as long as the hidden size. So the axis is followed from op to op.
A view carries it by its strides, and any other op to the dimensions that are as long. The second
rule is a guess, which `window` puts to the test by running the smaller program.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import Op

# A tensor: the name of an input or an op, and its place among that one's results.
Slot = tuple[str, int]
Dim = tuple[Slot, int]

_RESHAPES = re.compile(r"reshape|flatten|view")


class TensorLayout(NamedTuple):
    """A tensor's shape, strides and storage, as a fake run gives them."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    storage: int  # the same number for all views of one tensor

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Axis:
    """One logical axis, such as the batch, and every tensor dimension that contains it."""

    length: int
    # The dimensions that hold it, each with the length of what is folded in inside it.
    dims: Mapping[Dim, int]

    def within(self, slot: Slot) -> dict[int, int]:
        return {dim: inner for (owner, dim), inner in self.dims.items() if owner == slot}


class _Span(NamedTuple):
    """A dimension, and the distance between its neighbours in what it shares with another."""

    dim: Dim
    step: int
    length: int


class AxisGroups:
    """Links the dimensions of each op's operands to those of its results, and yields the axes.

    An axis is a group of linked dimensions. One that an op splits or slices cannot be cut in a
    consistent way, and is left out.
    """

    def __init__(self, ops: Iterable[Op], layouts: Mapping[str, Sequence[TensorLayout]]) -> None:
        """`layouts` has the tensors that each input and each op stands for."""
        self.layouts = {(name, at): f for name, own in layouts.items() for at, f in enumerate(own)}
        self._links: defaultdict[Dim, list[tuple[_Span, _Span]]] = defaultdict(list)
        for op in ops:
            operands = [(name, at) for name in op.uses for at in range(len(layouts[name]))]
            self._link_op(op, operands, [(op.name, at) for at in range(len(layouts[op.name]))])

    def __iter__(self) -> Iterator[Axis]:
        """Every axis that is a whole dimension somewhere, and is nowhere split or sliced."""
        seen: set[Dim] = set()
        for dim, length in self._lengths():
            if dim not in seen and (axis := self._follow([dim], length)):
                seen.update(other for other in axis.dims if self._length(other) == length)
                yield axis

    def of_length(self, length: int) -> Axis | None:
        """All axes of one length as one, for when the guess has mixed them up."""
        return self._follow([dim for dim, own in self._lengths() if own == length], length)

    def _lengths(self) -> Iterator[tuple[Dim, int]]:
        for slot, layout in self.layouts.items():
            yield from (((slot, dim), n) for dim, n in enumerate(layout.shape) if n > 1)

    def _length(self, dim: Dim) -> int:
        return self.layouts[dim[0]].shape[dim[1]]

    def _follow(self, seeds: list[Dim], length: int) -> Axis | None:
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

    def _link_op(self, op: Op, operands: list[Slot], results: list[Slot]) -> None:
        loose = {slot: self._spans(slot) for slot in operands}
        for operand, result in itertools.product(operands, results):
            before, after = self.layouts[operand], self.layouts[result]
            if before.storage == after.storage:
                self._link_view(
                    self._spans(operand, before.stride), self._spans(result, after.stride)
                )
                loose[operand] = []
            elif before.numel == after.numel and _RESHAPES.search(op.target):
                self._link_view(*(self._spans(s, self._row_major(s)) for s in (operand, result)))
            else:
                linked = self._link_equal(self._spans(operand), self._spans(result))
                loose[operand] = [span for span in loose[operand] if span not in linked]
        # What no result keeps may still have to agree, as the inner dimensions of a matmul do.
        for first, second in itertools.combinations(loose.values(), 2):
            self._link_equal(first, second)

    def _link_view(self, first: list[_Span], second: list[_Span]) -> None:
        for one, other in itertools.product(first, second):
            if one.step and other.step:
                self._link(one, other)
        repeated = ([s._replace(step=1) for s in spans if not s.step] for spans in (first, second))
        self._link_equal(*repeated)

    def _link_equal(self, first: list[_Span], second: list[_Span]) -> list[_Span]:
        """Pairs equal lengths, as broadcasting does and then in order. Gives those of `first`."""
        pairs = [
            (one, other)
            for one, other in itertools.product(first, second)
            if one.length == other.length
        ]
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

    def _spans(self, slot: Slot, steps: Sequence[int] | None = None) -> list[_Span]:
        sizes = enumerate(self.layouts[slot].shape)
        return [_Span((slot, dim), steps[dim] if steps else 1, n) for dim, n in sizes if n > 1]

    def _row_major(self, slot: Slot) -> list[int]:
        shape = self.layouts[slot].shape
        return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]

    def _from_last(self, span: _Span) -> int:
        slot, dim = span.dim
        return len(self.layouts[slot].shape) - dim
