"""What an anchored comparison knows so far: eager's values, their partners, and its findings."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...base.comparing import is_equal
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
from .comparison import Comparison, Finding, newly_not_finite
from .log import Logged, ValueLog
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
    # Places at which another run has been judged wrong, so that a difference there ends the search.
    known_wrong: Collection[str] = ()
    # Wrong outputs after which to stop: a backward can have one for every parameter.
    enough: int = 5
    # The effects that the real call has had, where the log is that of a stage.
    really_called: Collection[str] = ()
    # Whether the log is that of a real call, whose entries come in the same order at every call.
    is_real: bool = False
    # The first call has just waited for the compiler, so it prepares what makes later ones quick.
    is_first_call: bool = False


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
        self.flow, self.log, self.scope = Dataflow.of(run.trace, arguments), log, scope
        self.forward, self.carry = forward, carry
        # From a value to the number of the logged tensor that last replaced it, or else to None.
        self.partners: dict[str, int | None] = (
            self.flow.derived.setdefault(Anchors, {}) if scope.is_real else {}
        )
        outputs = {label: self.flow.outputs[label].value for label in scope.labels}
        self.output_values = set(outputs.values())
        self._signed = {name for label, name in outputs.items() if not label.startswith(GRADIENT)}
        self.known = {
            name: Known(name, value)
            for name, value in self.flow.given.items()
            if name.removesuffix("_storage") not in scope.missing
        }
        self._look_alikes: dict[str, list[Tensor]] = {}  # by output
        self.pairs: dict[str, Any] = {}  # from eager's values and labels to the keys of partners
        self.gap = SkipReason(Reason.GRAPH_MEMORY) if scope.missing else None
        self.results: list[Comparison] = []
        self.remarks: list[Comparison] = []  # on values that did not fail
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
        if not (self.log.accepts(known.value) and self.scope.criteria.automatic):
            return self._settle_exactly(known)
        for real in self._candidates(known):
            assert real.tensor is not None
            tensor = Form.of(known.value).holding(real.tensor)
            is_same = is_equal(tensor, known.value)
            if self._may_replace(known, tensor, is_same=is_same):
                self.partners[known.name] = real.number
                anchor = self.anchor(known, real, tensor, is_same=is_same)
                anchor.replaced = None if is_same else known.value
                if known.name in self.output_values and not is_same:
                    self._look_alikes[known.name] = self._others_that_fit(known, real)
                return anchor
        if self.forward and known.node and not self.is_own(known.node):
            return self.forward.as_before(known)
        return known

    def _others_that_fit(self, known: Known, chosen: Logged) -> list[Tensor]:
        """The gradients of two layers' biases can be within rounding of each other.

        Either may become the anchor of an output, and the output is right if it is the other one.
        """
        near = (v for v in self.log.nearest(known.value, ALIKE)[:CANDIDATES] if v is not chosen)
        tensors = (Form.of(known.value).holding(real.tensor) for real in near)  # type: ignore[arg-type]
        return [own for own in tensors if self._may_replace(known, own, is_same=False)]

    def _candidates(self, known: Known) -> Iterator[Logged]:
        """A graph launches the same kernels at every call, so last time's partner comes first."""
        number = self.partners.get(known.name, -1)
        if number is None:
            return
        last = self.log.numbered(number)
        if last and last.form.kind == Form.of(known.value).kind:
            yield last
        near = self.log.nearest(known.value, ALIKE)[:CANDIDATES]
        if last not in near:
            self.partners[known.name] = None
        yield from (real for real in near if real is not last)

    def _settle_exactly(self, known: Known) -> Known:
        """Under a tolerance of the user's own, no rounding of ours may be taken for granted."""
        for real in self.log.nearest(known.value, 0)[:1] if self.log.accepts(known.value) else ():
            tensor = Form.of(known.value).holding(real.tensor)  # type: ignore[arg-type]
            if is_equal(tensor, known.value) and not self._has_other_zeros(known, tensor):
                return self.anchor(known, real, tensor)
        return known

    def _may_replace(self, known: Known, tensor: Tensor, *, is_same: bool) -> bool:
        is_undefined = known.node and ops.is_uninitialized(known.node.op)
        if is_undefined or self._has_other_zeros(known, tensor):
            return False
        if is_same or (tensor.is_floating_point() and self.is_near(known, tensor)):
            return True
        # Rounding may have flipped a mask or a choice of experts, and all that follows from it.
        if tensor.is_floating_point() or not known.unit:
            return False
        if (tensor != known.value).sum() > 4 + tensor.numel() * ALIKE:
            return False
        found = self._segment(known).judge(tensor, known.value, self.scope.criteria)
        return not (found.differences or found.undecided)

    def is_near(self, known: Known, tensor: Tensor) -> bool:
        """Whether the verdict's cheap rules take this tensor for the value, NaNs and all."""
        is_rounding = self._segment(known).passes_at_once(tensor, self.scope.criteria)
        return is_rounding and newly_not_finite(tensor, known.value) is None

    def _segment(self, known: Known) -> Segment:
        return Segment.of(self.flow, known.name, known, View.whole(known.name))

    def _has_other_zeros(self, known: Known, tensor: Tensor) -> bool:
        return known.name in self._signed and flipped_zeros(tensor, known.value) is not None

    def anchor(
        self,
        known: Known,
        real: Logged,
        tensor: Tensor,
        *,
        hard: bool = False,
        is_same: bool = True,
    ) -> Known:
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
            self.carry.add(
                known.name, real, is_soft=anchor.is_soft, is_served=hard, is_same=is_same
            )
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
        right = [expected, *map(view.of, self._look_alikes.get(known.name, ()))]
        if not isinstance(expected, Tensor) or any(
            _agrees_at_once(label, actual, own, criteria) for own in right
        ):
            self.verify(known)
            return Comparison()
        segment = Segment.of(self.flow, label, known, view)
        found = segment.judge(actual, expected, dataclasses.replace(criteria, sampling=False))
        if found.undecided:
            # A value on the way may have lacked its anchor by chance, so the next call looks again.
            for own in known.ancestry():
                if self.partners.get(own.name, -1) is None:
                    del self.partners[own.name]
            found = segment.judge(actual, expected, criteria)
        if found.differences and self._clears_suspects(segment, known, view, actual):
            found = Comparison()
        self.verify(known)
        if found.undecided or found.ill_conditioned or found.not_finite:
            self.remarks.append(dataclasses.replace(found, differences=()))
        if not found.differences:
            return Comparison()
        finding = Finding(segment.run(expected), segment.arguments, actual, key, view.value)
        return Comparison(found.differences, findings=(finding,))

    def _clears_suspects(self, segment: Segment, known: Known, view: View, actual: Tensor) -> bool:
        """Whether the value is right after all, if eager keeps its own values for the suspects.

        A pass may move a factor across a matmul, and then only its operand and result differ. Or
        the call that the suspect came from was another one, with the same weight.
        """
        if not any(leaf.eagers_own for leaf in segment.leaves.values()):
            return False
        suspects = [self.suspects[k] for k in segment.leaves.values() if k in self.suspects]
        own = Segment.of(self.flow, segment.label, known, view, undoing=True)
        found = own.judge(actual, None, self.scope.criteria)
        if found.differences or found.undecided:
            return False
        self.suspects = {
            k: v for k, v in self.suspects.items() if not any(v is s for s in suspects)
        }
        return True


def _agrees_at_once(label: str, actual: Tensor, expected: Tensor, criteria: Criteria) -> bool:
    if not (has_memory(actual) and has_memory(expected)) or criteria.comparator:
        return False
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return True  # its form is reported apart from its values
    has_signs = not label.startswith(GRADIENT)  # see `compare`
    return is_equal(actual, expected) and not (
        has_signs and flipped_zeros(actual, expected) is not None
    )
