"""Eager's values between anchors, and the verdict on a real value at the end of such a segment."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.interrupts import ignoring
from ...trace import eps
from ...trace.dataflow import Dataflow, FlowNode, View, segment_trace
from ...trace.graph_outputs import GraphOutputs
from ...trace.graph_recorder import Run
from ...trace.graph_trace import NameRef, Trace, TraceStep
from ...trace.record import within
from ..decide import Criteria
from ..replay import FAILURES
from .comparison import Comparison, compare, judge_trace
from .log import Logged

aten = torch.ops.aten

# How far a custom op is taken to be from whatever a pass has replaced it with: in units of an
# element and of the median of its row, and at least what a short float32 sum may be off by.
_OPAQUE_UNITS, _LEAST_OPAQUE_ERROR = 2, 2.0**-19
# The angle of a Box-Muller pair is up to 6.3, and its radius up to 5.7.
_NORMAL_UNITS = 32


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

    @functools.cached_property
    def radius(self) -> Tensor | None:
        """How far from an anchor the value may be that later kernels used, beyond a rounding."""
        if not unit_of(self.value) or self.value.is_complex():
            return None
        parts = []
        if self.replaced is not None:
            parts.append((self.replaced - self.value).abs_())
        elif self.is_soft:  # the same steps then serve the calls in which it differs from eager's
            parts.append(torch.zeros_like(self.value))
        if self.is_soft and self.value.dtype == torch.float16:
            # A stored zero may be a value that underflowed, which a fused kernel went on with.
            limits = torch.finfo(torch.float16)
            parts.append(torch.full_like(self.value, limits.tiny * limits.eps))
        unit = max(unit_of(self.value), self.unit)
        if self.is_normal:
            parts.append(torch.full_like(self.value, _NORMAL_UNITS * unit))
        if self.is_opaque and self.value.numel():
            size = eps.finite(self.value.abs())
            # On a GPU `median` refuses to run where the program asks for deterministic algorithms.
            of_row = size.sort().values[..., size.size(-1) // 2, None] if size.dim() else 0
            parts.append((size + of_row) * max(_OPAQUE_UNITS * unit, _LEAST_OPAQUE_ERROR))
        return functools.reduce(torch.add, parts) if parts else None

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
    def of(
        cls, flow: Dataflow, label: str, known: Known, view: View, *, undoing: bool = False
    ) -> Segment:
        found = list(known.ancestry(undoing=undoing))
        indices = sorted({own.node.index for own in found if own.node})
        if (key := (cls, label, view.name, *indices)) not in flow.derived:
            flow.derived[key] = segment_trace((flow.nodes[at] for at in indices), {label: view})
        trace, leaves = flow.derived[key], {own.name: own for own in found if not own.node}
        return cls(label, trace, {name: leaves[name] for name in trace.inputs})

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: known.value for name, known in self.leaves.items()}

    def run(self, expected: Tensor | None = None) -> Run:
        if expected is None:
            expected = self.trace.run(self.arguments)[self.label]
        return Run(self.trace, GraphOutputs({self.label: expected}), frozenset(), 0)

    def judge(self, actual: Tensor, expected: Tensor | None, criteria: Criteria) -> Comparison:
        trace, arguments = self._with_uncertain_anchors()
        run = dataclasses.replace(self.run(expected), trace=trace)
        return compare(run, arguments, GraphOutputs({self.label: actual}), criteria)

    def passes_at_once(self, actual: Tensor, criteria: Criteria) -> bool:
        """Whether the verdict's rules pass every element without any jittered replay."""
        quick = dataclasses.replace(criteria, sampling=False)
        with ignoring(MemoryError, *FAILURES):
            return judge_trace(*self._with_uncertain_anchors(), [actual], quick).passed
        return False

    def _with_uncertain_anchors(self) -> tuple[Trace, dict[str, Any]]:
        """The trace and its arguments, with steps that tell the verdict how sure each input is."""
        arguments, doubts = {}, []
        for name, known in self.leaves.items():
            is_soft = known.is_soft and bool(unit_of(known.value))
            doubts.append((is_soft, known.radius is not None))
            arguments[f"{name} stored" if any(doubts[-1]) else name] = known.value
            if known.radius is not None:
                arguments[f"{name} radius"] = known.radius
        if (key := tuple(doubts)) not in self.trace.derived:
            self.trace.derived[key] = _with_doubts(self.trace, tuple(arguments), doubts)
        return self.trace.derived[key], arguments


def unit_of(value: Any) -> float:
    """The epsilon of a tensor's type. A cast to float8 is no rounding that a kernel may skip."""
    is_float = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    return torch.finfo(value.dtype).eps if is_float and value.element_size() > 1 else 0.0


def _with_doubts(trace: Trace, inputs: tuple[str, ...], doubts: list[tuple[bool, bool]]) -> Trace:
    """Neither step changes a value. To the verdict, `x / 1` is a value that has been rounded."""
    steps = []
    for name, (is_soft, has_radius) in zip(trace.inputs, doubts, strict=True):
        source = NameRef(f"{name} stored")
        if is_soft:
            rounded = f"{name} rounded" if has_radius else name
            steps.append(TraceStep(aten.div.Scalar, (source, 1), {}, (rounded,)))
            source = NameRef(rounded)
        if has_radius:
            steps.append(TraceStep(within, (source, NameRef(f"{name} radius")), {}, (name,)))
    names = (*inputs, *(step.results[0] for step in steps))
    memory = {name: -1 - at for at, name in enumerate(names) if name} | trace.memory
    return Trace(inputs, (*steps, *trace.steps), trace.outputs, memory)
