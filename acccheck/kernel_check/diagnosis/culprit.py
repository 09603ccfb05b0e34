"""Finds which of the ops fused into a failed kernel is wrong.

The kernel's own outputs narrow it down for free: the fault lies between its right outputs and its
earliest wrong one. If that leaves several ops, parts of the slice are compiled again as *probes*,
many to one compilation: first each op alone and, if all of those are right, ever longer fused runs.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...base.copies import has_memory, storage_key
from ...plan import Op, Slice
from ...plan.slicing import ancestors, can_probe, subslice

# Compiles the probes and tells, for each, whether it is wrong.
Prober = Callable[[Sequence[Slice]], Sequence[bool]]

# Each probe is a kernel or a loop to compile. These keep a diagnosis well below the time that
# compiling a small model takes: 1 + 2 compilations, which narrow 49 fused ops down to one.
_MAX_ALONE, _RUNS_PER_ROUND, _ROUNDS, _MAX_FUSED = 16, 6, 2, 64


class Basis(str, enum.Enum):
    """The grounds for a finding. Reports store the values, and docs/minimize.md lists them."""

    ONLY_OP = "only_op"
    STALE = "stale_input"
    ALONE = "alone"
    PRECEDENT = "precedent"
    FUSION = "fusion"
    NOT_REPRODUCED = "not_reproduced"
    NOT_PROBED = "not_probed"


@dataclass(frozen=True)
class OpFinding:
    """The result of the search: the guilty op or the remaining suspects, and on what grounds."""

    basis: Basis
    suspects: tuple[Op, ...]  # in order; just one, once it is singled out
    note: str = ""  # why there were no probes
    # If the probes ran on a part of the inputs, how large that was beside the whole.
    window: str = ""

    @property
    def op(self) -> Op | None:
        return self.suspects[0] if len(self.suspects) == 1 else None

    @property
    def culprit(self) -> str | None:
        if self.basis is Basis.FUSION:
            return f"fusion at {self.op.target}" if self.op else "fusion"
        return self.op.target if self.op else None


class OpBisector:
    """Narrows a kernel's wrong outputs down to one op of its slice.

    `values` has the eager result of every op, and `wrong` names the outputs on which the kernel
    differs. The candidates, called steps, are the ops that compute something between the right
    outputs and the earliest wrong one. The class compiles nothing itself: `by_probes` is given a
    function that does.
    """

    def __init__(self, part: Slice, values: Mapping[str, Any], wrong: Collection[str]) -> None:
        self._part, self._values = part, values
        self._ops = {op.name: op for op in part.ops}
        self._first = min(wrong, key=lambda name: len(ancestors(part.ops, name)))
        right = set(part.outputs).difference(wrong)
        between = subslice(part, [self._first], right.__contains__).ops
        self._steps = [op for op in between if self._computes(op)] or list(between[-1:])

    def by_outputs(
        self, known_bad_ops: Collection[str] = (), stale: Collection[str] = ()
    ) -> OpFinding:
        """What can be told without compiling anything.

        `known_bad_ops` were wrong when compiled alone for other kernels. `stale` names the inputs
        that another launch overwrote before this one read them.
        """
        for step in self._steps if stale else ():
            if any(
                name in stale for op in ancestors(self._part.ops, step.name) for name in op.uses
            ):
                return self._finding(Basis.STALE, [step])
        if len(self._steps) == 1:
            return self._finding(Basis.ONLY_OP, self._steps)
        known = [step for step in self._steps if self._producer(step).target in known_bad_ops]
        if len(known) == 1:
            return self._finding(Basis.PRECEDENT, known)
        return self._finding(Basis.NOT_PROBED, self._steps)

    def by_probes(self, are_wrong: Prober) -> OpFinding:
        """Tries each step alone on eager's values, and then fused with the steps before it."""
        steps = [step for step in self._steps if can_probe(self._producer(step))]
        tried = _varied(steps, lambda step: self._producer(step).target)[:_MAX_ALONE]
        tried = [step for step in steps if step in tried]
        alone = are_wrong([subslice(self._part, [step.name], self._is_tensor) for step in tried])
        if guilty := [step for step, wrong in zip(tried, alone, strict=True) if wrong]:
            return self._finding(Basis.ALONE, guilty[:1])
        if len(ancestors(self._part.ops, self._first)) > _MAX_FUSED or not steps:
            return OpFinding(
                Basis.NOT_PROBED, self._producers(self._steps), "the slice is too long"
            )
        return self._by_runs(steps, are_wrong)

    def _by_runs(self, steps: list[Op], are_wrong: Prober) -> OpFinding:
        """Finds the first step that is wrong when it is fused with all that it needs."""
        whole = subslice(self._part, self._outputs_to_compile(), self._is_opaque)
        failing: list[Op] = []
        for attempt in range(_ROUNDS):
            marks = _spread(steps, _RUNS_PER_ROUND)
            probes = [subslice(self._part, [steps[at].name], self._is_opaque) for at in marks]
            found = list(are_wrong(probes if attempt else [*probes, whole]))
            if True not in found[: len(marks)]:
                if attempt:
                    return self._finding(Basis.FUSION, failing)
                return self._finding(
                    Basis.FUSION if found[-1] else Basis.NOT_REPRODUCED, self._steps
                )
            first = found.index(True)
            start = marks[first - 1] + 1 if first else 0
            steps, failing = steps[start : marks[first]], [steps[marks[first]]]
            if not steps:
                break
        return self._finding(Basis.FUSION, [*steps, *failing])

    def _outputs_to_compile(self) -> list[str]:
        names = self._part.outputs if len(self._part.ops) <= _MAX_FUSED else [self._first]
        return [name for name in dict.fromkeys(names) if not self._is_opaque(name)]

    def _finding(self, basis: Basis, steps: Sequence[Op]) -> OpFinding:
        return OpFinding(basis, self._producers(steps))

    def _producers(self, steps: Sequence[Op]) -> tuple[Op, ...]:
        return tuple(dict.fromkeys(map(self._producer, steps)))

    def _producer(self, step: Op) -> Op:
        """The op itself or, for an item of a tuple, the op that returned the tuple."""
        while not step.target and step.uses and step.uses[0] in self._ops:
            step = self._ops[step.uses[0]]
        return step

    def _is_tensor(self, name: str) -> bool:
        return isinstance(self._values[name], torch.Tensor)

    def _is_opaque(self, name: str) -> bool:
        """Whether a probe must take this value as an input, since its op cannot be compiled."""
        return self._is_tensor(name) and not can_probe(self._producer(self._ops[name]))

    def _computes(self, op: Op) -> bool:
        """A view has no code of its own to be wrong."""
        if not has_memory(value := self._values[op.name]):
            return False
        sources = [self._values[name] for name in self._producer(op).uses]
        return not any(has_memory(s) and storage_key(s) == storage_key(value) for s in sources)


def _varied(steps: Sequence[Op], kind: Callable[[Op], str]) -> list[Op]:
    """The first step of each kind, and then the others."""
    firsts = {kind(step): step for step in reversed(steps)}
    return sorted(steps, key=lambda step: firsts[kind(step)] is not step)


def _spread(steps: Sequence[Op], count: int) -> list[int]:
    """Evenly spaced positions, which end with the last."""
    return sorted({-(-len(steps) * share // count) - 1 for share in range(1, count + 1)})
