"""Finds, for each effect of an eager trace, the call or the draw that the compiled run made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...trace import draws
from ...trace.graph_trace import Effect, Form
from .draws import DrawPairing, LoggedDraw, made_up, origin_of
from .log import LoggedCall, ValueLog, distance, sample_of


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
