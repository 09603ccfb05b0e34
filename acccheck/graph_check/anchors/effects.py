"""Gives eager the draws and the results of effects that the compiled call had.

Eager must not draw or call anything a second time. So each effect of its trace is paired with the
real call or draw, their operands are compared, and eager goes on from the real results.
"""

from __future__ import annotations

import fnmatch
import functools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.errors import reraise_interrupt
from ...base.skips import PARTLY_RANDOM, Reason, SkipReason
from ...graphs.value_log import (
    DrawLog,
    Logged,
    LoggedCall,
    LoggedDraw,
    ValueLog,
    distance,
    in_memory_order,
    sample_of,
)
from ...trace import draws, effects, rules
from ...trace.dataflow import FlowNode
from ...trace.graph_recorder import error_text
from ...trace.graph_trace import Effect, Form, TraceStep
from ...verdict.graph_comparison import Comparison, Difference, DifferenceKind
from ...verdict.metrics import wrong_form
from .segments import ALIKE, Anchors, EagerValue, unit_of


class DrawPairing:
    """Finds the logged draw for each draw of a trace.

    Two draws can be partners only if they have the same kind, size and direction. Among such, those
    with the same origin form a group, and those whose origin the other side lacks form one more.
    A group is paired in order, and not at all unless it is equally long on both sides.
    """

    def __init__(self, log: DrawLog, effects: Iterable[Effect], forms: Mapping[str, Form]) -> None:
        self._log, self._forms = log, forms
        self._effects = distinct_draws(effects)
        self._state: Hashable = None
        self._pairs: dict[int | None, LoggedDraw] = {}

    @property
    def explains_the_log(self) -> bool:
        """Whether every number that the finished pass drew is served to some draw of the trace."""
        return not self._log.may_lack_some and len(self.pairs(is_final=True)) == len(
            self._log.draws
        )

    def pairs(self, *, is_final: bool) -> Mapping[int | None, LoggedDraw]:
        """By the effect's seed. Until the pass `is_final`, a group is paired as far as it goes."""
        if self._state != (state := (len(self._log.draws), is_final)):
            self._state, self._pairs = state, {}
            for own, logged in self._groups():
                if len(own) == len(logged) or (len(own) > len(logged) and not is_final):
                    self._pair(own, logged)
        return self._pairs

    def _pair(self, own: Sequence[Effect], logged: Sequence[LoggedDraw]) -> None:
        for effect, draw in zip(own, logged, strict=False):
            if draw.formula in ("", effect.formula):
                self._pairs[effect.seed] = draw
                if "threshold" in effect.scalars:
                    draw.threshold = effect.scalars["threshold"], effect.scalars["dtype"]

    def _groups(self) -> Iterable[tuple[list[Effect], list[LoggedDraw]]]:
        logged = sorted(self._log.draws, key=lambda d: math.inf if d.index is None else d.index)
        theirs = [((d.kind, math.prod(d.shape), d.is_backward), d.origin) for d in logged]
        ours = [(self._family(effect), origin_of(effect)) for effect in self._effects]
        shared = set(ours) & set(theirs)
        groups: defaultdict[Hashable, Any] = defaultdict(lambda: ([], []))
        for key, effect in zip(ours, self._effects, strict=True):
            groups[key if key in shared else (key[0], "")][0].append(effect)
        for key, draw in zip(theirs, logged, strict=True):
            groups[key if key in shared else (key[0], "")][1].append(draw)
        return groups.values()

    def _family(self, effect: Effect) -> Hashable:
        return effect.name, math.prod(self._forms[effect.results[0]].shape), effect.origin.backward


def distinct_draws(effects: Iterable[Effect]) -> list[Effect]:
    """The first draw of each seed, in the order of the seeds. A backward may repeat a draw."""
    first: dict[Any, Effect] = {}
    for effect in effects:
        if effect.name in draws.KINDS:
            first.setdefault(effect.seed, effect)
    return [first[seed] for seed in sorted(first)]


def origin_of(effect: Effect) -> str:
    return draws.origin_key(effect.origin.node, effect.origin.source)


def made_up(effect: Effect, form: Form, salt: str) -> LoggedDraw:
    """Numbers for a draw that no kernel has made. They go by its seed and the `salt` alone."""
    bounds = effect.scalars.get("low", 0), effect.scalars.get("high", 1)
    seed = zlib.crc32(f"{salt} {effect.seed}".encode())
    compute = functools.partial(made_up_numbers, effect.name, form, seed, *bounds)
    place = effect.origin.backward, origin_of(effect), effect.seed
    return LoggedDraw(effect.name, tuple(in_memory_order(form)), compute, *place, effect.scalars)


def made_up_numbers(kind: str, form: Form, seed: int, low: int, high: int) -> Tensor:
    generator, shape = torch.Generator().manual_seed(seed), in_memory_order(form)
    if not form.dtype.is_floating_point:
        numbers = torch.randint(low, high, shape, generator=generator, device="cpu")
    else:
        draw = torch.rand if kind == draws.UNIFORM else torch.randn
        numbers = draw(shape, generator=generator, dtype=torch.float32, device="cpu")
    return numbers.to(form.device, form.dtype)


class EffectServer:
    """Serves the effects of one pass of a trace from the log of that pass.

    Draws are paired by their origin. Calls are paired by name and by their operands, since a
    compiler may reorder them, drop an unused one, or make one of two that are equal.
    """

    def __init__(self, log: ValueLog, effects: Iterable[Effect], forms: Mapping[str, Form]) -> None:
        effects = list(effects)
        self._log, self._forms = log, forms
        self._draws = DrawPairing(log.draws, effects, forms)
        self._used: set[LoggedCall] = set()
        # A checkpoint's backward repeats a library's draw, which then has the same seed.
        self._by_seed: dict[int | None, LoggedCall] = {}
        distinct = {e if e.seed is None else e.seed: e.name for e in effects}
        self._calls = Counter(name for name in distinct.values() if name not in draws.KINDS)

    def is_to_come(self, effect: Effect) -> bool:
        """Whether a pass that is still running may yet make this call or draw."""
        if effect.name in draws.KINDS:
            return self._log.draws.has_holes or effect.seed not in self._draws.pairs(is_final=False)
        made = [call for call in self._log.calls if call.name == effect.name]
        return self._used.issuperset(made) and effect.name in self._log.planned

    def draw(self, effect: Effect, *, is_final: bool) -> LoggedDraw | None:
        """None if the compiled run may have made this draw in some way that we cannot follow.

        If it certainly has not, eager gets numbers of its own. They make no difference if the draw
        was dropped as unused, and fail a graph in which two draws were merged into one.
        """
        if (draw := self._draws.pairs(is_final=is_final).get(effect.seed)) or not is_final:
            return draw
        is_seen = self._log.is_entered and all(c.name in self._calls for c in self._log.calls)
        # The partitioner may have moved a backward's draw into the forward.
        if is_seen and self._draws.explains_the_log and not effect.origin.backward:
            return made_up(effect, self._forms[effect.results[0]], "unpaired")
        return None

    def nearest_call(self, effect: Effect, operands: Sequence[Tensor | None]) -> LoggedCall | None:
        """An operand is None where eager has no value for it."""
        if effect.seed in self._by_seed:
            return self._by_seed[effect.seed]
        kinds = [self._forms[name].kind for name in effect.operands]
        samples = [None if tensor is None else sample_of(tensor) for tensor in operands]
        results = [self._forms[name].kind for name in effect.results]

        def rank(call: LoggedCall) -> tuple[float, bool, bool]:
            pairs = zip(call.operands, samples, strict=True)
            gap = sum(float(distance(real.sample, own)) for real, own in pairs if own is not None)
            is_used = call in self._used
            # Where all has a partner, a call that is taken is never right.
            gap += (len(kinds) + 1) * (is_used and self.is_certain(effect))
            return gap, is_used, call.origin != origin_of(effect)

        fitting = [
            call
            for call in self._log.calls
            if call.name == effect.name and [value.form.kind for value in call.operands] == kinds
            if [value.form.kind for value in served_results(effect, call)] == results
        ]
        return min(fitting, key=rank, default=None)

    def is_certain(self, effect: Effect) -> bool:
        """Whether the compiled run makes all of eager's calls of this op, so that none is fused."""
        return self._log.expected_calls[effect.name] >= self._calls[effect.name]

    def take(self, effect: Effect, call: LoggedCall) -> None:
        """A log that is short of memory lets go of the call, unless a later effect may need it."""
        self._used.add(call)
        if not self._log.is_whole and self.is_certain(effect):
            call.operands, call.results = [], []
        elif effect.seed is not None:
            self._by_seed[effect.seed] = call

    def may_have_run(self, name: str) -> bool:
        """Whether the compiled run calls this op, or one that eager does not and may replace it."""
        foreign = self._log.planned - (self._calls.keys() - {name})
        return not self._log.is_entered or any(not own.startswith("aten::") for own in foreign)


def served_results(effect: Effect, call: LoggedCall) -> list[Any]:
    """The log has every tensor of a Triton kernel as a result, and a trace only some."""
    if not call.name.startswith("triton::") or len(call.results) != len(call.operands):
        return call.results
    return [call.results[at] for at in effect.written]


# Serving engines lower these ops away in their own passes. They only compute.
_PURE_OPS = ("vllm_ir::*", "_c::*")
# How far a custom op is taken to be from whatever a pass has replaced it with: in units of an
# element and of the median of its row, and at least what a short float32 sum may be off by.
_OPAQUE_UNITS, _LEAST_OPAQUE_ERROR = 2, 2.0**-19
# A kernel's normal numbers come from a cosine, which has an absolute error. The angle of a
# Box-Muller pair is up to 6.3, and its radius up to 5.7.
_NORMAL_UNITS, _FLOAT32_UNIT = 32, torch.finfo(torch.float32).eps


class EffectChecks:
    """Serves each effect to an anchored comparison, once its operands agree with the real ones.

    A custom op, a collective or a random draw must not run twice. So where eager comes to one, its
    operands are compared with those of the compiled call, and eager goes on from the real results.
    """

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

    def serve(self, node: FlowNode, known: Mapping[str, EagerValue | None]) -> None:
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

    def _serve_draw(self, node: FlowNode, roots: Sequence[EagerValue | None]) -> None:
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
        anchors.known.update((k, EagerValue(k, v)) for k, v in zip(node.makes, values, strict=True))
        if effect.name == draws.NORMAL and draw.index is not None:
            known = anchors.known[name]
            known.is_soft, known.unit = True, max(unit_of(known.value), _FLOAT32_UNIT)
            known.radius = torch.full_like(known.value, _NORMAL_UNITS * known.unit)
        self._compare_scalars(node, draw.scalars)
        if draw.operands and len(draw.operands) == len(roots) and anchors.is_own(node):
            self._compare_operands(node, roots, [Logged(t, is_own=True) for t in draw.operands])

    def _is_rejected(self, node: FlowNode, roots: Sequence[EagerValue | None]) -> bool:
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
        self, node: FlowNode, roots: Sequence[EagerValue | None], operands: Sequence[Logged]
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

    def _run_effect(
        self, node: FlowNode, roots: Sequence[EagerValue], tensors: list[Tensor]
    ) -> None:
        assert node.effect is not None and node.effect.run is not None
        results = node.effect.run([tensor.clone() for tensor in tensors])
        unit = max((known.unit for known in roots), default=0.0)
        for known in roots:
            self._anchors.verify(known)
        self._anchors.verified.add(node)
        for name, result in zip(node.makes, results, strict=True):
            value, own = self._anchors.flow.forms[name].holding(result), max(unit, unit_of(result))
            # What replaced it rounds in its own way, and no replay can look inside the op.
            known = EagerValue(name, value, unit=own, is_soft=bool(own), radius=_radius(value, own))
            known = self._anchors.settle(known)
            self._anchors.known[name] = known
            if self._anchors.carry and not known.partner:
                self._anchors.carry.add(known, Logged(value), is_served=True)


def _radius(result: Tensor, unit: float) -> Tensor | None:
    """How far the result of a custom op may be from that of whatever has replaced the op."""
    if not (unit_of(result) and result.numel()) or result.is_complex():
        return None
    size = rules.finite(result.abs())
    # On a GPU `median` refuses to run where the program asks for deterministic algorithms.
    of_row = size.sort().values[..., size.size(-1) // 2, None] if size.dim() else 0
    return (size + of_row) * max(_OPAQUE_UNITS * unit, _LEAST_OPAQUE_ERROR)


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
