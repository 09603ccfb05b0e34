"""Compares the operands of each effect with the real call's, and serves eager the real results."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.interrupts import reraise_interrupt
from ...base.skips import PARTLY_RANDOM, Reason, SkipReason
from ...trace import draws, effects
from ...trace.dataflow import FlowNode
from ...trace.graph_recorder import error_text
from ...trace.graph_trace import Effect, TraceStep
from ..metrics import wrong_form
from .anchors import ALIKE, Anchors
from .comparison import Comparison, Difference, DifferenceKind
from .log import Logged, LoggedCall, distance, sample_of
from .segments import Known, unit_of
from .serving import EffectServer, served_results

# Serving engines lower these ops away in their own passes. They only compute.
_PURE_OPS = ("vllm_ir::*", "_c::*")


class EffectChecks:
    def __init__(self, anchors: Anchors) -> None:
        self._anchors, flow = anchors, anchors.flow
        own = [node.effect for node in flow.live() if node.effect and anchors.is_own(node)]
        self._server = EffectServer(anchors.log, own, flow.forms)
        self._draws = [effect for effect in own if effect.name in draws.KINDS]
        self._is_final = False
        if anchors.forward:
            anchors.log.draws.follow(anchors.forward.draws.values())

    def end_pass(self) -> None:
        """The log is complete. A backward gets all of its draws, even if this pass stops early."""
        self._is_final = True
        for effect in self._draws if self._anchors.carry else ():
            if draw := self._server.draw(effect, is_final=True):
                self._anchors.carry.draws.setdefault(effect.results[0], draw)  # type: ignore[union-attr]

    def must_wait(self, node: FlowNode) -> bool:
        """Whether this is an effect that the running pass has yet to have."""
        effect = node.effect
        return bool(effect and self._anchors.is_own(node) and self._server.is_to_come(effect))

    def serve(self, node: FlowNode, known: Mapping[str, Known | None]) -> None:
        effect = node.effect
        assert effect is not None
        if effect.name in draws.KINDS:
            self._serve_draw(node, [known[view.value] for view in node.operands])
            return
        if not self._anchors.is_own(node):  # the forward's results are gone
            self._anchors.lack(SkipReason(Reason.GRAPH_MEMORY))
            return
        roots = [known[view.value] for view in node.operands]
        tensors = [
            view.of(k.value) if k else None for k, view in zip(roots, node.operands, strict=True)
        ]
        call = self._server.nearest_call(effect, tensors)
        if call and not (self._server.is_certain(effect) or _has_operands(call, tensors)):
            call = None
        if call and set(call.written) <= set(effect.written):
            self._compare_overlaps(effect, call)
            self._compare_scalars(node, call.scalars)
            self._compare_operands(node, roots, call.operands)
            self._anchors.adopt(node.makes, served_results(effect, call))
            self._server.take(effect, call)
        elif not node.makes:  # the compiler has dropped a call that returns nothing
            self._anchors.verified.add(node)
        elif None not in roots and effect.run and self._may_run(effect.name):
            self._run_effect(node, roots, tensors)  # type: ignore[arg-type]
        elif effect.name.startswith("aten::"):
            self._anchors.lack(PARTLY_RANDOM)
        else:
            self._anchors.lack(
                SkipReason(Reason.GRAPH_EFFECTS, f"{effect.name}, which was rewritten")
            )

    def _serve_draw(self, node: FlowNode, roots: Sequence[Known | None]) -> None:
        anchors, effect, name = self._anchors, node.effect, node.makes[0]
        assert effect is not None
        if anchors.forward and not anchors.is_own(node):
            draw = anchors.forward.draws.get(name)
        elif self._is_rejected(node, roots):
            return
        else:
            draw = self._server.draw(effect, is_final=self._is_final)
        if draw is None or anchors.is_huge(node):
            anchors.lack(SkipReason(Reason.GRAPH_MEMORY) if draw else PARTLY_RANDOM)
            return
        if anchors.carry:
            anchors.carry.draws[name] = draw
        anchors.verified.add(node)
        values = draw.results_for(effect, anchors.flow.forms)
        anchors.known.update((k, Known(k, v)) for k, v in zip(node.makes, values, strict=True))
        if effect.name == draws.NORMAL and draw.index is not None:
            known = anchors.known[name]
            known.is_soft, known.is_normal, known.unit = True, True, torch.finfo(torch.float32).eps
        self._compare_scalars(node, draw.scalars)
        if draw.operands and len(draw.operands) == len(roots) and anchors.is_own(node):
            self._compare_operands(node, roots, [Logged(t, is_own=True) for t in draw.operands])

    def _is_rejected(self, node: FlowNode, roots: Sequence[Known | None]) -> bool:
        """Whether eager's kernel refuses the values of a draw's parameters."""
        assert node.effect is not None
        if not (roots and node.effect.trial) or None in roots:
            return False
        tensors = [v.of(k.value) for k, v in zip(roots, node.operands, strict=True)]  # type: ignore[union-attr]
        try:
            node.effect.trial(*tensors)
        except RuntimeError as error:
            reraise_interrupt(error)
            self._anchors.results.append(
                Comparison(rejection=(error_text(error), _step(node.effect)))
            )
            self._anchors.is_over = True
        return self._anchors.is_over

    def _compare_operands(
        self, node: FlowNode, roots: Sequence[Known | None], operands: Sequence[Logged]
    ) -> None:
        effect = node.effect
        assert effect is not None
        for at, (known, view, real) in enumerate(zip(roots, node.operands, operands, strict=True)):
            if known is None or real.tensor is None or self._anchors.is_over:
                self._anchors.lack(SkipReason(Reason.GRAPH_MEMORY))
                continue
            label = f"operand {at} of {effect.name} ({node.origin.node})"
            actual = real.tensor.reshape(self._anchors.flow.forms[effect.operands[at]].shape)
            if (found := self._anchors.judge(label, known, view, actual, real.key)).differences:
                self._anchors.results.append(found)
                self._anchors.is_over = True
        if None not in roots:
            self._anchors.verified.add(node)

    def _compare_scalars(self, node: FlowNode, actual: Mapping[str, Any]) -> None:
        effect = node.effect
        assert effect is not None
        for name, own in effect.scalars.items():
            real = actual.get(name, own)
            if real != own and not _is_same_number(real, own):
                label = f"argument {name} of {effect.name} ({node.origin.node})"
                self._wrong_call(effect, label, f"is {real!r}, and {own!r} in eager")

    def _compare_overlaps(self, effect: Effect, call: LoggedCall) -> None:
        """An op that reads what it writes gives other results, which would be served unseen.

        So does one that writes to one tensor through two operands, and is given a copy for each.
        """
        written = call.written if call.name.startswith(effects.TRITON) else effect.written
        for first, second in sorted(call.overlaps - effect.overlaps):
            if first in written or second in written:
                label = f"operand {first} of {effect.name} ({effect.origin.node})"
                detail = f"shares memory with operand {second}, which it does not in eager"
                self._wrong_call(effect, label, detail)
        for first, second in sorted(effect.overlaps - call.overlaps):
            if first in written and second in written:
                label = f"operand {first} of {effect.name} ({effect.origin.node})"
                detail = f"does not share memory with operand {second}, which it does in eager"
                self._wrong_call(effect, label, detail)

    def _wrong_call(self, effect: Effect, label: str, detail: str) -> None:
        nothing = torch.empty(0, device="cpu")
        wrong = Difference(label, DifferenceKind.CALL, wrong_form(0, nothing, nothing), detail)
        self._anchors.results.append(Comparison((wrong,), step=_step(effect)))
        self._anchors.is_over = True

    def _may_run(self, name: str) -> bool:
        """A pass has lowered the op away. Unless another op took its place, it has not run yet."""
        is_listed = any(
            fnmatch.fnmatchcase(name.lower(), g)
            for g in (*_PURE_OPS, *self._anchors.scope.pure_ops)
        )
        return is_listed or not (
            name in self._anchors.scope.really_called or self._server.may_have_run(name)
        )

    def _run_effect(self, node: FlowNode, roots: Sequence[Known], tensors: list[Tensor]) -> None:
        assert node.effect is not None and node.effect.run is not None
        results = node.effect.run([tensor.clone() for tensor in tensors])
        unit = max((known.unit for known in roots), default=0.0)
        for known in roots:
            self._anchors.verify(known)
        self._anchors.verified.add(node)
        for name, result in zip(node.makes, results, strict=True):
            value, own = self._anchors.flow.forms[name].holding(result), max(unit, unit_of(result))
            # What replaced it rounds in its own way, and no replay can look inside the op.
            known = Known(name, value, is_soft=bool(own), unit=own, is_opaque=True)
            known = self._anchors.settle(known)
            self._anchors.known[name] = known
            if self._anchors.carry and not known.partner:
                self._anchors.carry.add(name, Logged(value), is_soft=True, is_served=True)


def _step(effect: Effect) -> TraceStep:
    return TraceStep(effect.formula or effect.name, (), {}, (), (), effect.node, effect.origin)


def _has_operands(call: LoggedCall, tensors: Sequence[Tensor | None]) -> bool:
    pairs = zip(call.operands, tensors, strict=True)
    return all(
        t is not None and distance(real.sample, sample_of(t)) < ALIKE / 3 for real, t in pairs
    )


def _is_same_number(real: Any, own: Any) -> bool:
    """A pass may have taken a float through float32."""
    numbers = all(isinstance(value, (int, float)) for value in (real, own))
    return (not numbers and type(real) is not type(own)) or (
        numbers and abs(real - own) <= 2**-23 * abs(own)
    )
