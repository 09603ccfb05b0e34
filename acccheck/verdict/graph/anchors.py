"""What an anchored comparison knows so far: eager's values, their partners, and its findings."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...base.copies import has_memory
from ...base.skips import Reason, SkipReason
from ...trace import ops
from ...trace.dataflow import Dataflow, FlowNode, View
from ...trace.graph_outputs import GRADIENT
from ...trace.graph_recorder import Run
from ...trace.graph_trace import Form
from ..decide import Criteria
from ..metrics import flipped_zeros
from .carry_over import CarryOver
from .comparison import Comparison, Finding
from .log import Logged, ValueLog, distance, sample_of
from .screen import is_equal, is_large, is_within_rounding
from .segments import Known, Segment, unit_of

# Samples that are this close are worth a look at the whole tensors, for this many candidates.
ALIKE, CANDIDATES = 0.15, 3


@dataclass(frozen=True)
class Scope:
    """What one `Anchoring` is to compare, beyond the two runs."""

    labels: Collection[str]
    criteria: Criteria
    pure_ops: Collection[str] = ()  # globs of the custom ops that may always run again
    # Inputs that there was no room to copy. What depends on them waits for a later call.
    missing: Collection[str] = ()
    # Places at which another run has been judged wrong, so that a difference needs no long verdict.
    known_wrong: Collection[str] = ()
    # Wrong outputs after which to stop: a backward can have one for every parameter.
    enough: int = 5
    # The effects that the real call has had, where the log is that of a stage.
    really_called: Collection[str] = ()
    # Differences of a few times this size pass, even where all types are finer.
    least_unit: float = 0.0


class Anchors:
    """Replaces eager's values by real ones that agree with them, and judges those that must agree.

    `Anchoring` and `EffectChecks` share one of these for a pass.
    """

    def __init__(
        self,
        run: Run,
        arguments: Mapping[str, Any],
        log: ValueLog,
        scope: Scope,
        forward: CarryOver | None,
        carry: CarryOver | None,
    ) -> None:
        self.flow, self.log, self.scope = Dataflow(run.trace, arguments), log, scope
        self.forward, self.carry = forward, carry
        self.screens = is_large(run) or bool(scope.least_unit)  # whether cheap tests may pass
        outputs = {label: self.flow.outputs[label].value for label in scope.labels}
        self.output_values = set(outputs.values())
        self._signed = {name for label, name in outputs.items() if not label.startswith(GRADIENT)}
        self.known = {
            name: Known(name, value)
            for name, value in self.flow.given.items()
            if name.removesuffix("_storage") not in scope.missing
        }
        self.pairs: dict[str, Any] = {}  # from eager's values and labels to the keys of partners
        self.gap = SkipReason(Reason.GRAPH_MEMORY) if scope.missing else None
        self.results: list[Comparison] = []
        self.suspects: dict[Known, Comparison] = {}  # by the anchors that follow from them
        self.verified: set[FlowNode] = set()
        self.is_over = False  # whether enough is known to be wrong
        self.reached = 0  # the latest library call of the log that has a partner

    def is_own(self, node: FlowNode) -> bool:
        """Whether the node belongs to this pass, and is not the forward's."""
        return self.forward is None or node.index >= self.forward.nodes

    def is_huge(self, node: FlowNode) -> bool:
        sizes = (self.flow.forms[name].nbytes for name in node.makes if name in self.flow.forms)
        return max(sizes, default=0) > self.scope.criteria.max_bytes / 3

    def lack(self, reason: SkipReason) -> None:
        self.gap = self.gap or reason

    def settle(self, known: Known) -> Known:
        """The anchor that takes the place of a new value, or else the value itself."""
        value, node = known.value, known.node
        assert node is not None
        if not (self.log.accepts(value) and self.scope.criteria.automatic):
            return self._settle_exactly(known)
        for real in self.log.nearest(value, ALIKE)[:CANDIDATES]:
            assert real.tensor is not None
            tensor = Form.of(value).holding(real.tensor)
            if self._may_replace(known, tensor):
                return self.replace(known, real, tensor)
        if self.forward and not self.is_own(node):
            return self.forward.as_before(known)
        return known

    def _settle_exactly(self, known: Known) -> Known:
        """Under a tolerance of the user's own, no rounding of ours may be taken for granted."""
        for real in self.log.nearest(known.value, 0)[:1] if self.log.accepts(known.value) else ():
            tensor = Form.of(known.value).holding(real.tensor)  # type: ignore[arg-type]
            if is_equal(tensor, known.value) and not self._has_other_zeros(known, tensor):
                return self.anchor(known, real, tensor)
        return known

    def _may_replace(self, known: Known, tensor: Tensor) -> bool:
        assert known.node is not None
        if ops.is_uninitialized(known.node.op) or self._has_other_zeros(known, tensor):
            return False
        if is_equal(tensor, known.value):
            return True
        if tensor.is_floating_point():
            is_last = known.name in self.output_values and not self.screens
            return not is_last and is_within_rounding(tensor, known.value, known.unit)
        # Rounding may have flipped a mask or a choice of experts, and all that follows from it.
        if known.unit and (tensor != known.value).sum() <= 4 + tensor.numel() * ALIKE:
            segment = Segment.of(known.name, known, View.whole(known.name))
            found = segment.judge(tensor, known.value, self.scope.criteria, screen=False)
            return not (found.differences or found.undecided)
        return False

    def _has_other_zeros(self, known: Known, tensor: Tensor) -> bool:
        return known.name in self._signed and flipped_zeros(tensor, known.value) is not None

    def replace(self, known: Known, real: Logged, tensor: Tensor) -> Known:
        """Anchors a value to a tensor that is only known to be near it."""
        is_same = is_equal(tensor, known.value)
        real.claims.append(0.0 if is_same else float(distance(real.sample, sample_of(known.value))))
        anchor = self.anchor(known, real, tensor)
        anchor.replaced = None if is_same else known.value
        return anchor

    def anchor(self, known: Known, real: Logged, tensor: Tensor, *, hard: bool = False) -> Known:
        """Replaces a value that has been found right by the real one."""
        self.verify(known)
        if real.sources is not None and not real.is_paired:
            self.reached = max(self.reached, real.position)
        real.is_paired, self.pairs[known.name] = True, real.key
        unit = 0.0 if hard or real.sources is not None else unit_of(tensor)
        anchor = Known(known.name, tensor, partner=real, is_soft=bool(unit), unit=unit)
        if self.forward and known.node and not self.is_own(known.node):
            anchor.has_drifted = self.forward.differs(known.name, real)
        if self.carry:
            self.carry.add(known.name, real, is_soft=anchor.is_soft, is_served=hard)
        return anchor

    def adopt(self, names: Sequence[str], values: Sequence[Logged]) -> None:
        for name, real in zip(names, values, strict=True):
            if real.tensor is None:
                self.lack(SkipReason(Reason.GRAPH_MEMORY))
            else:
                tensor = self.flow.forms[name].holding(real.tensor)
                self.known[name] = self.anchor(Known(name, None), real, tensor, hard=True)

    def verify(self, known: Known) -> None:
        todo = [known]
        while todo:
            known = todo.pop()
            if known.node and known.node not in self.verified:
                self.verified.add(known.node)
                todo += known.operands

    def judge(
        self, label: str, known: Known, view: View, actual: Tensor, key: Any = None
    ) -> Comparison:
        """Judges a real tensor that is certainly this view of this value."""
        expected, criteria = view.of(known.value), self.scope.criteria
        self.pairs[label] = key
        if not isinstance(expected, Tensor) or _agrees_at_once(
            actual, expected, known, self.screens, criteria
        ):
            self.verify(known)
            return Comparison()
        segment = Segment.of(label, known, view)
        if label in self.scope.known_wrong and criteria.automatic:
            found = segment.screen(actual, expected, criteria)
        else:
            found = segment.judge(actual, expected, criteria, screen=self.screens)
        if found.differences and self._clears_suspects(segment, known, view, actual):
            found = Comparison()
        self.verify(known)
        if found.undecided or found.ill_conditioned:
            self.results.append(Comparison((), found.ill_conditioned, found.undecided))
        if not found.differences:
            return Comparison()
        finding = Finding(segment.run(expected), segment.arguments, actual, key, view.value)
        return Comparison(found.differences, findings=(finding,))

    def _clears_suspects(self, segment: Segment, known: Known, view: View, actual: Tensor) -> bool:
        """A pass may move a factor across a matmul. Then only its operand and result differ."""
        suspects = [self.suspects[k] for k in segment.leaves.values() if k in self.suspects]
        if not suspects:
            return False
        own = Segment.of(segment.label, known, view, undoing=True)
        found = own.judge(actual, None, self.scope.criteria, screen=self.screens)
        if found.differences or found.undecided:
            return False
        self.suspects = {
            k: v for k, v in self.suspects.items() if not any(v is s for s in suspects)
        }
        return True


def _agrees_at_once(
    actual: Tensor, expected: Tensor, known: Known, screens: bool, criteria: Criteria
) -> bool:
    if not (has_memory(actual) and has_memory(expected)) or criteria.comparator:
        return False
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return True  # its form is reported apart from its values
    if is_equal(actual, expected):
        return flipped_zeros(actual, expected) is None
    return screens and criteria.automatic and is_within_rounding(actual, expected, known.unit)
