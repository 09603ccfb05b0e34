"""Eager's values between anchors, and the verdict on a real value at the end of such a segment."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.comparing import plain, same
from ...base.copies import has_memory
from ...trace import eps
from ...trace.dataflow import FlowNode, View, segment_trace
from ...trace.graph_outputs import GraphOutputs
from ...trace.graph_recorder import Run
from ...trace.graph_trace import NameRef, Trace, TraceStep
from ..decide import Criteria
from ..metrics import WrongElements, relative_error, wrong_values
from .comparison import Comparison, Difference, DifferenceKind, compare
from .log import Logged
from .screen import screened

aten = torch.ops.aten

# How far a custom op is taken to be from whatever a pass has replaced it with.
_OPAQUE_UNITS = 2
# The angle of a Box-Muller pair is up to 6.3, and its radius up to 5.7.
_NORMAL_UNITS = 32
# A difference of more than this many units, as a norm, is not the noise of a few ops.
_NOISE_UNITS = 1.5


@dataclass(eq=False)
class Known:
    """A value of the eager run: an input, an anchor, or the result of a node.

    A result refers to its operands, and an anchor to nothing. So an anchor stays in memory for just
    as long as some value that has not been compared depends on it.
    """

    name: str
    value: Any  # of a result, None once no later node reads it
    node: FlowNode | None = None
    operands: tuple[Known, ...] = ()
    partner: Logged | None = None  # of an anchor
    # An anchor that a kernel has computed. Other kernels may have used it unrounded, or computed it
    # again, so it is known only to within a rounding.
    is_soft: bool = False
    # The result of a custom op that eager ran. Nothing is known of the roundings inside it.
    is_opaque: bool = False
    is_normal: bool = False  # random numbers from a cosine, which has an absolute error
    # Eager's own value, where that differs. The anchor may be a neighbour of it, such as x + 1e-3.
    replaced: Tensor | None = None
    unit: float = 0.0  # the epsilon of the coarsest type that has rounded since the last anchors
    has_drifted: bool = False  # a backward pass has computed it again, and rounded otherwise
    # For an anchor that follows from a suspect: eager's own value, in case the suspect is none.
    eagers_own: Known | None = None

    def radius(self) -> Tensor | None:
        """How far from an anchor the value may be that later kernels used. None if it is exact."""
        if not (self.is_soft or self.replaced is not None) or not unit_of(self.value):
            return None
        if self.value.is_complex():
            return None
        wide = self.value.to(torch.promote_types(self.value.dtype, torch.float32))
        size, unit = wide.abs(), unit_of(self.value)
        # Any radius at all lets the verdict round a 16-bit value again.
        radius = size * (eps.FUNCTION * eps.unit(wide.dtype))
        if self.is_opaque:
            radius += (size + eps.finite(size).mean()) * (_OPAQUE_UNITS * max(unit, self.unit))
        if self.is_normal:
            radius += _NORMAL_UNITS * unit
        if self.replaced is None:
            return radius
        return (gap := self.replaced - wide) + radius.copysign(gap)

    def ancestry(self, *, undoing: bool = False) -> Iterator[Known]:
        """This value and all that it was computed from, back to inputs and anchors."""
        seen, todo = set(), [self]
        while todo:
            known = todo.pop()
            known = known.eagers_own if undoing and known.eagers_own else known
            if known not in seen:
                seen.add(known)
                todo += known.operands
                yield known


@dataclass(frozen=True)
class Segment:
    """The ops that lead from the nearest anchors to one value, as a trace with one output."""

    label: str
    trace: Trace
    leaves: dict[str, Known]

    @classmethod
    def of(cls, label: str, known: Known, view: View, *, undoing: bool = False) -> Segment:
        found = list(known.ancestry(undoing=undoing))
        nodes = {own.node.index: own.node for own in found if own.node}
        trace = segment_trace((nodes[index] for index in sorted(nodes)), {label: view})
        leaves = {own.name: own for own in found if not own.node}
        return cls(label, trace, {name: leaves[name] for name in trace.inputs})

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: known.value for name, known in self.leaves.items()}

    def run(self, expected: Tensor | None = None) -> Run:
        if expected is None:
            expected = self.trace.run(self.arguments)[self.label]
        return Run(self.trace, GraphOutputs({self.label: expected}), frozenset(), 0)

    def judge(
        self, actual: Tensor, expected: Tensor | None, criteria: Criteria, *, screen: bool
    ) -> Comparison:
        trace, arguments = _with_radii(self.trace, self.leaves)
        run = dataclasses.replace(self.run(expected), trace=trace)
        outcome = GraphOutputs({self.label: actual})
        return compare(run, arguments, outcome, criteria, screen=screen)

    def screen(self, actual: Tensor, expected: Tensor, criteria: Criteria) -> Comparison:
        """A quick verdict for a place that is known to go wrong: what stands out is wrong."""
        values = {self.label: actual}
        if not screened(self.run(expected), self.arguments, values, criteria.max_bytes):
            return Comparison()
        if not (has_memory(actual) and actual.is_floating_point()):
            return self.judge(actual, expected, criteria, screen=False)
        if relative_error(actual, expected) <= _NOISE_UNITS * unit_of(actual):
            return self.judge(actual, expected, criteria, screen=False)
        mismatch = wrong_values(
            0, actual, expected, WrongElements(~same(*map(plain, (actual, expected))))
        )
        return Comparison((Difference(self.label, DifferenceKind.VALUES, mismatch),))


def unit_of(value: Any) -> float:
    """The epsilon of a tensor's type. A cast to float8 is no rounding that a kernel may skip."""
    is_float = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    return torch.finfo(value.dtype).eps if is_float and value.element_size() > 1 else 0.0


def _with_radii(trace: Trace, leaves: Mapping[str, Known]) -> tuple[Trace, dict[str, Any]]:
    """The trace and its arguments, with ops before each uncertain input that change nothing.

    The verdict takes a quotient to be off by a few units. So to the verdict, `t / 1 - t` is a zero
    that may be off by any radius that we choose.
    """
    steps: list[TraceStep] = []
    arguments, memory = {}, dict(trace.memory)
    for name, known in leaves.items():
        if (radius := known.radius()) is None:
            arguments[name] = known.value
            continue
        stored, lever, *own = (f"{name} {part}" for part in ("stored", "lever", *"abcd"))
        arguments[stored] = known.value
        arguments[lever] = (radius / (eps.FUNCTION * eps.unit(radius.dtype))).nan_to_num(0, 0, 0)
        calls: tuple[Any, ...] = (
            (aten.div.Scalar, (NameRef(lever), 1), {}),
            (aten.sub.Tensor, (NameRef(own[0]), NameRef(lever)), {}),
            (aten._to_copy.default, (NameRef(stored),), {"dtype": radius.dtype}),
            (aten.add.Tensor, (NameRef(own[2]), NameRef(own[1])), {}),
            (aten._to_copy.default, (NameRef(own[3]),), {"dtype": known.value.dtype}),
        )
        for (op, args, kwargs), result in zip(calls, (*own, name), strict=True):
            steps.append(TraceStep(op, args, kwargs, (result,)))
        memory |= {part: -1 - len(memory) - at for at, part in enumerate((stored, lever, *own))}
    steps += trace.steps
    return Trace(tuple(arguments), tuple(steps), trace.outputs, memory), arguments
