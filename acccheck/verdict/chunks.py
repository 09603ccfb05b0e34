"""Judging a large launch some rows at a time, so that no stage needs memory of the launch's size.

It takes a reference whose arithmetic treats each row on its own. The chunks can only pass a launch:
if one of them does not pass, the whole goes through the stages, which describe the failure.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .ops import Kind
from .record import Reference, results_of
from .result import Verdict
from .spelling import generate
from .tape import Tape
from .tiles import Tiling, best_tiling

# Stage 3 takes some 100 MB for a chunk on a CPU. A GPU is waited for at each, so they are larger.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 19, 1 << 23

Judging = Callable[[Sequence[Any], Sequence[Tensor]], Verdict]


class Chunks:
    def __init__(self, tiling: Tiling, start: Reference, judge: Judging, tape: Tape) -> None:
        self._tiling, self._start, self._judge = tiling, start, judge
        self._shapes = [tape.values[slot].shape for slot in tape.outputs]

    @classmethod
    def of(cls, tape: Tape, arity: int, judge_of: Callable[[Reference], Judging]) -> Chunks | None:
        on_cpu = all(value.device.type == "cpu" for value in tape.values)
        elements = _CPU_ELEMENTS if on_cpu else _GPU_ELEMENTS
        tiling = best_tiling(tape, elements, broadcast=True) if tape.reusable else None
        if tiling is None or not all(tiling.spans(tape.values[s].shape) for s in tape.outputs):
            return None
        start, end = tiling.cut(tape, (), tape.outputs)
        # The judge of a chunk takes its inputs as exact.
        if any(step.kind not in (Kind.VIEW, Kind.MOVE) or step.narrows for step in start.steps):
            return None
        return cls(tiling, generate(start, arity), judge_of(functools.partial(_run, end)), tape)

    def passes(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Verdict | None:
        if [output.shape for output in actual] != self._shapes:
            return None
        ill_conditioned, maybe_nan = None, False
        for chunk in self._tiling.tiles([*actual, *self._start(*inputs)]):
            verdict = self._judge(chunk[len(actual) :], chunk[: len(actual)])
            if not verdict.passed:
                return None
            ill_conditioned = ill_conditioned or verdict.ill_conditioned
            maybe_nan |= verdict.maybe_nan
        return Verdict(True, ill_conditioned=ill_conditioned, maybe_nan=maybe_nan)


def _run(tape: Tape, *inputs: Tensor) -> list[Tensor]:
    """The very ops of the tape, on tensors of any size."""
    tensors = {slot: inputs[position] for slot, position in tape.inputs.items()}
    for step in tape.steps:
        args, kwargs = step.bind(tensors)
        tensors.update(zip(step.results, results_of(step.op(*args, **kwargs), ()), strict=True))
    return [tensors[slot] for slot in tape.outputs]
