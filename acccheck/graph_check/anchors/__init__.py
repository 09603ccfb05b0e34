"""Compares a compiled call with eager piece by piece, going on from the call's own values.

Rounding piles up in an eager run of a whole model, until it hides a fault of several percent. So
this run keeps restarting. Whenever the log has a tensor that agrees with the value that eager has
just computed, that tensor takes its place: it is an *anchor*. Between anchors lie only a few ops.

An anchor is paired by its elements, so it needs no knowledge of the passes, and it can be undone if
it was only a neighbour (`Ancestry.undone`). A wrong value finds no anchor, and eager goes on with
its own. It is caught at the next place where the two runs certainly meet:

- an operand of a library call, if eager's op gives the real result from the real operand;
- an operand of a custom op or a collective, whose real results are then served;
- an output, a mutated input or a gradient.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.comparing import is_equal
from ...base.copies import has_memory
from ...base.errors import ignoring, reraise_interrupt
from ...base.isolation import stop_if_abandoned
from ...base.skips import Reason, Skip, SkipReason
from ...graphs.value_log import Logged, ValueLog, distance, sample_of
from ...trace import ops
from ...trace.dataflow import FlowNode, View
from ...trace.graph_recorder import Run, error_text
from ...trace.graph_trace import GRADIENT, Form
from ...verdict.graph_comparison import Comparison, merged
from .effects import EffectChecks
from .segments import ALIKE, CANDIDATES, Ancestry, Anchors, CarryOver, EagerValue, Scope, unit_of

# Tensors that are closer than this have something to do with each other.
_RELATED = 0.3
# While a pass is running, eager waits for it after this many library calls with no partner.
_LOST = 12
# What follows may yet clear a wrong operand, so the comparison goes on past this many of them.
_SUSPECTS = 3
_GUESSED = SkipReason(
    Reason.GRAPH_EFFECTS, "a size or a branch depends on its result, or on random numbers"
)


class Anchoring:
    """Compares one pass of one call. `advance` may be called while it runs, and `finish` after.

    For a backward pass, `forward` has the values that the forward pass was anchored to. `carry`
    collects them, in a forward pass that may have a backward.
    """

    def __init__(
        self,
        run: Run,
        arguments: Mapping[str, Any],
        log: ValueLog,
        scope: Scope,
        *,
        forward: CarryOver | None = None,
        carry: CarryOver | None = None,
    ) -> None:
        self._anchors = anchors = Anchors(run, arguments, log, scope, forward, carry)
        self.flow, self.log, self.pairs = anchors.flow, log, anchors.pairs
        self._outputs = {label: self.flow.outputs[label] for label in scope.labels}
        # Such a log seldom has the forward's library calls, and may have others that look alike.
        self._logs_only_backward = scope.is_real and any(
            k.startswith(GRADIENT) for k in scope.labels
        )
        self._nodes = self._schedule()
        self._todo = deque(self._nodes)
        self._last_reader = {name: node for node in self._nodes for name in node.reads}
        if forward:
            forward.keep_only([*self._last_reader, *anchors.output_values])
            log.on_write = forward.protect
        self._effects = EffectChecks(anchors)
        self._unpaired = self._made = 0

    @property
    def is_over(self) -> bool:
        """Whether enough is known to be wrong."""
        return self._anchors.is_over

    def advance(self) -> None:
        """Catches up with the first half of the log, and lets the log forget that half."""
        middle, self._unpaired = self.log.middle, 0
        while self._todo and self._anchors.reached <= middle and self._unpaired < _LOST:
            if self._effects.must_wait(self._todo[0]):
                break
            self._next()
        self.log.forget(
            min(self._anchors.reached, middle) - 1 if self._todo else self.log.library_calls
        )
        for name in self._anchors.output_values.difference(self._last_reader):
            known = self._anchors.known.get(name)
            if known and known.partner and known not in self._anchors.suspects:
                known.partner.drop_copy()  # the call's own output serves as well
                self._anchors.known[name] = dataclasses.replace(known, value=None, replaces=None)

    def finish(self, actual: Mapping[str, Tensor]) -> Comparison:
        anchors = self._anchors
        self._effects.end_pass()
        while self._todo:
            self._next()
        for label, view in self._outputs.items():
            known = self._operand(view.value)
            if anchors.is_over or label not in actual or known is None:
                continue
            if known.value is None and not self._reload(known):
                anchors.lack(SkipReason(Reason.GRAPH_MEMORY))
            elif (found := anchors.judge(label, known, view, actual[label])).differences:
                anchors.results.append(found)
                anchors.is_over = len(anchors.results) >= anchors.scope.enough
        own = set(filter(anchors.is_own, self._nodes))
        lacking = frozenset(node.index for node in own - anchors.verified)
        suspects = {id(found): found for found in anchors.suspects.values()}
        return merged(
            [*suspects.values(), *anchors.results, *anchors.remarks],
            gap=anchors.gap if lacking else None,
            lacking=lacking if anchors.gap else frozenset(),
            total=len(own),
        )

    def _schedule(self) -> list[FlowNode]:
        """A backward pass computes what it needs of the forward just before it needs it."""
        flow, forward = self.flow, self._anchors.forward
        live = flow.live(self._outputs)
        if forward is None:
            return live
        forward.match(flow)
        nodes, made = [], set(forward.given)
        for node in filter(self._anchors.is_own, live):
            for own in (*flow.needed(node.reads, made), node):
                nodes.append(own)
                made.update(own.makes)
        return [*nodes, *flow.needed(self._anchors.output_values, made)]

    def _next(self) -> None:
        stop_if_abandoned()
        node = self._todo.popleft()
        if self._anchors.is_over:
            self._todo.clear()
            return
        operands = [self._operand(name) for name in node.reads]
        if node.is_guess:
            self._anchors.lack(_GUESSED)
        elif node.effect:
            self._effects.serve(node, dict(zip(node.reads, operands, strict=True)))
        elif None in operands or self._anchors.is_huge(node):
            self._anchors.lack(SkipReason(Reason.GRAPH_MEMORY))
        else:
            self._compute(node, operands)  # type: ignore[arg-type]
        for name in node.reads:
            if self._last_reader.get(name) is node:
                del self._last_reader[name]
                self._release(name)
        for name in node.makes:
            if name not in self._last_reader:
                self._release(name)
        self._require_room(node)

    def _require_room(self, node: FlowNode) -> None:
        """With too few anchors, eager would come to hold all of a model's activations."""
        cap, forms = self._anchors.scope.criteria.max_bytes, self.flow.forms
        self._made += sum(node.sizes)
        if self._made > cap / 16:
            self._made = 0
            known = self._anchors.known
            held = (k for k in known.keys() & self.flow.makers if has_memory(known[k].value))
            if sum(forms[name].nbytes for name in held) > cap:
                raise Skip(Reason.GRAPH_MEMORY)

    def _operand(self, name: str) -> EagerValue | None:
        known, forward = self._anchors.known, self._anchors.forward
        if name not in known and forward and (carried := forward.take(name)):
            known[name] = carried
        return known.get(name)

    def _release(self, name: str) -> None:
        if name not in self._anchors.output_values:
            known = self._anchors.known.pop(name, None)
            if known and known.node:
                known.value = None

    def _compute(self, node: FlowNode, operands: Sequence[EagerValue]) -> None:
        try:
            results = self._results_of(node, operands, node.run([k.value for k in operands]))
        except (RuntimeError, IndexError, ValueError) as error:
            reraise_interrupt(error)
            self._rejected(node, operands, error)
            return
        settled = [self._anchors.settle(known) for known in results]
        if node.is_library and results:
            if settled[0].node and (again := self._from_real_operands(node, operands, results)):
                settled = again
            self._unpaired = self._unpaired + 1 if settled[0].node else 0
        self._anchors.known.update((known.name, known) for known in settled)

    def _results_of(
        self, node: FlowNode, operands: Sequence[EagerValue], values: Sequence[Any]
    ) -> list[EagerValue]:
        units = (*(known.unit for known in operands), *map(unit_of, values))
        unit = max(units, default=0.0)
        has_drifted = any(known.has_drifted for known in operands)
        return [
            EagerValue(name, value, node, operands, unit, has_drifted)
            for name, value in zip(node.makes, values, strict=True)
        ]

    def _rejected(self, node: FlowNode, operands: Sequence[EagerValue], error: Exception) -> None:
        """A fake run has other strides than eager now and then, and its views may then not fit."""
        forms = {own.name: Form.of(own.value) for own in operands if has_memory(own.value)}
        is_as_recorded = all(self.flow.forms.get(k, form) == form for k, form in forms.items())
        if isinstance(error, torch.OutOfMemoryError) or not is_as_recorded:
            self._anchors.lack(SkipReason(Reason.NO_REFERENCE, error_text(error)))
        else:
            self._anchors.results.append(Comparison(rejection=(error_text(error), node.steps[-1])))
            self._anchors.is_over = True

    def _from_real_operands(
        self, node: FlowNode, operands: Sequence[EagerValue], results: Sequence[EagerValue]
    ) -> list[EagerValue] | None:
        """Finds the real call of a library op whose result has no anchor, and judges operands."""
        first = results[0].value
        if not self.log.accepts(first):
            return None
        alike = self.log.values(Form.of(first).kind)
        calls = [real for real in alike if real.sources and not real.is_paired]
        is_expected = node.origin.backward or not self._logs_only_backward
        for real in calls[: 2 * CANDIDATES]:
            if not (sources := _sources_for(operands, real.sources or (), is_expected)):
                continue
            tensors = {k: v.like(Form.of(k.value)) for k, v in sources.items()}
            again: list[Any] = []
            with ignoring(RuntimeError, IndexError):
                again = node.run([tensors.get(known, known.value) for known in operands])
            result = real.like(Form.of(first))
            if again and self._is_result(node, operands, tensors, again, result):
                anchors = {k: self._meet(node, k, sources[k], tensors[k]) for k in sources}
                made = self._results_of(
                    node, [anchors.get(known, known) for known in operands], again
                )
                return [
                    self._following(own, old, anchors.values())
                    for own, old in zip(made, results, strict=True)
                ]
        return None

    def _is_result(
        self,
        node: FlowNode,
        operands: Sequence[EagerValue],
        tensors: Mapping[EagerValue, Tensor],
        again: Sequence[Any],
        real: Tensor,
    ) -> bool:
        """Whether the real tensor is what eager's op gives `again`, from these real operands."""
        if is_equal(real, again[0]):
            return True
        given = [EagerValue(k.name, tensors[k]) if k in tensors else k for k in operands]
        known = self._results_of(node, given, again)[0]
        is_alike = distance(sample_of(real), sample_of(again[0])) < ALIKE
        return bool(is_alike) and self._anchors.is_near(known, real, known.ancestry())

    def _meet(self, node: FlowNode, known: EagerValue, real: Logged, tensor: Tensor) -> EagerValue:
        anchors, label = self._anchors, f"{known.name}, an operand of {ops.base_name(node.op)},"
        found = anchors.judge(label, known, View.whole(known.name), tensor, real.key)
        # A real operand is no guess, and needs undoing only if it is wrong.
        own = _eagers_own(known, anchors.suspects) if found.differences else None
        anchor = anchors.known[known.name] = anchors.anchor(known, real, tensor, own)
        if found.differences:
            others = {id(own) for own in anchors.suspects.values()}
            anchors.is_over = label in anchors.scope.known_wrong or len(others) >= _SUSPECTS
            anchors.suspects[anchor] = found
        return anchor

    def _following(
        self, known: EagerValue, eagers_own: EagerValue, operands: Iterable[EagerValue]
    ) -> EagerValue:
        """The result of a library call is as suspect as its operands."""
        anchor, suspects = self._anchors.settle(known), self._anchors.suspects
        for operand in filter(suspects.__contains__, operands):
            anchor.replaces = _eagers_own(eagers_own, suspects).final()
            suspects[anchor] = suspects[operand]
        return anchor

    def _reload(self, known: EagerValue) -> bool:
        if known.partner and (live := known.partner.revisit()) is not None:
            known.value = self.flow.forms[known.name].holding(live)
        return known.value is not None


def _eagers_own(known: EagerValue, suspects: Collection[EagerValue]) -> Ancestry:
    """How eager computes a value if it goes on from no suspect."""
    ancestry = known.ancestry()
    has_suspects = any(leaf in suspects for leaf in ancestry.leaves.values())
    return (has_suspects and ancestry.undone()) or ancestry


def _sources_for(
    operands: Sequence[EagerValue], sources: Sequence[Logged], is_expected: bool
) -> dict[EagerValue, Logged]:
    """Which real operand each of eager's unanchored ones is. Empty unless some operand fits."""
    taken = {known.partner for known in operands}
    free = [real for real in sources if real not in taken and real.tensor is not None]
    tensors = [known for known in operands if has_memory(known.value)]
    ranked = [
        (float(distance(real.sample, sample_of(known.value))), at, other)
        for at, known in enumerate(tensors)
        if known.node or known.radius is not None
        for other, real in enumerate(free)
        if real.form.kind == Form.of(known.value).kind
    ]
    found: dict[EagerValue, Logged] = {}
    gaps = []
    for gap, at, other in sorted(ranked):
        if tensors[at] not in found and free[other] not in found.values():
            found[tensors[at]] = free[other]
            gaps.append(gap)
    if not is_expected and max(gaps, default=0) >= _RELATED:
        return {}
    # With all of its operands exchanged, eager's op would give the result of any call of that size.
    return found if len(found) < len(tensors) or min(gaps, default=1) < _RELATED else {}
