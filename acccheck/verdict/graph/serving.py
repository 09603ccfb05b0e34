"""Finds, for each effect of an eager trace, the call or the draw that the compiled run made."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...trace import draws
from ...trace.graph_trace import Effect, Form
from .log import LoggedCall, LoggedDraw, ValueLog, distance, sample_of


class EffectServer:
    """Serves the effects of one pass of a trace from the log of that pass.

    Draws are paired in the order of their seeds. Calls are paired by name and by their operands,
    since a compiler may reorder them, drop an unused one, or make one of two that are equal.
    """

    def __init__(self, log: ValueLog, effects: Iterable[Effect], forms: Mapping[str, Form]) -> None:
        self._log, self._forms = log, forms
        self._used: set[LoggedCall] = set()
        self._calls: Counter[str] = Counter()
        # For each kind and size, the distinct draws in order. Inductor repeats one by its seed.
        self.distinct_draws: defaultdict[Hashable, list[Effect]] = defaultdict(list)
        self._places: dict[Any, tuple[Hashable, int]] = {}  # in that
        for effect in sorted(effects, key=lambda e: (max(e.seed or 0, 0), e.position)):
            if effect.name not in draws.KINDS:
                self._calls[effect.name] += 1
            elif _identity(effect) not in self._places:
                sizes = _sizes(forms[effect.results[0]].shape)
                family = effect.name, sizes, effect.origin.backward
                self._places[_identity(effect)] = family, len(self.distinct_draws[family])
                self.distinct_draws[family].append(effect)

    def is_to_come(self, effect: Effect) -> bool:
        """Whether a pass that is still running may yet make this call or draw."""
        if effect.name in draws.KINDS:
            indices = {draw.index for draw in self._log.draws if draw.index is not None}
            is_late = self._rank(effect) >= len(self._logged_draws(effect))
            return is_late or max(indices, default=-1) >= len(indices)
        made = [call for call in self._log.calls if call.name == effect.name]
        return self._used.issuperset(made) and effect.name in self._log.planned

    def draw(self, effect: Effect, *, is_final: bool) -> LoggedDraw | None:
        """None unless the two runs drew equally often, since only their order pairs them."""
        logged, count = self._logged_draws(effect), len(self.distinct_draws[self._family(effect)])
        if len(logged) != count and (is_final or self._rank(effect) >= len(logged)):
            return None
        draw = logged[self._rank(effect)]
        draw.compare_with(effect.scalars)
        return draw

    def nearest_call(self, effect: Effect, operands: Sequence[Tensor | None]) -> LoggedCall | None:
        """An operand is None where eager has no value for it."""
        kinds = [self._forms[name].kind for name in effect.operands]
        samples = [None if tensor is None else sample_of(tensor) for tensor in operands]
        results = [self._forms[name].kind for name in effect.results]

        def rank(call: LoggedCall) -> tuple[float, bool]:
            pairs = zip(call.operands, samples, strict=True)
            gap = sum(float(distance(real.sample, own)) for real, own in pairs if own is not None)
            # Where all has a partner, a call that is taken is never right.
            return gap + (len(kinds) + 1) * (
                self.is_certain(effect) and call in self._used
            ), call in self._used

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

    def may_have_run(self, name: str) -> bool:
        """Whether the compiled run calls this op, or one that eager does not and may replace it."""
        foreign = self._log.planned - (self._calls.keys() - {name})
        return not self._log.is_entered or any(not own.startswith("aten::") for own in foreign)

    def _family(self, effect: Effect) -> Hashable:
        return self._places[_identity(effect)][0]

    def _rank(self, effect: Effect) -> int:
        return self._places[_identity(effect)][1]

    def _logged_draws(self, effect: Effect) -> list[LoggedDraw]:
        family = self._family(effect)
        alike = [d for d in self._log.draws if (d.kind, _sizes(d.shape), d.is_backward) == family]
        return sorted(alike, key=lambda draw: math.inf if draw.index is None else draw.index)


def served_results(effect: Effect, call: LoggedCall) -> list[Any]:
    """The log has every tensor of a Triton kernel as a result, and a trace only some."""
    if not call.name.startswith("triton::") or len(call.results) != len(call.operands):
        return call.results
    return [call.results[at] for at in effect.written]


def laid_out(draw: LoggedDraw, effect: Effect, form: Form) -> Tensor:
    """A draw's numbers where eager wants them. Inductor draws in the order of the memory."""
    numbers = draw.numbers().to(form.dtype)
    if "threshold" in effect.scalars and not draw.keeps_high:
        numbers = 1 - numbers
    if draw.index is None and numbers.shape == form.shape:
        return form.holding(numbers)
    return torch.as_strided(numbers.contiguous(), form.shape, form.stride)


def _identity(effect: Effect) -> Any:
    return effect if effect.seed is None else effect.seed


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size != 1))
