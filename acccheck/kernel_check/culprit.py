"""Finds which of the ops fused into a failed kernel is wrong, within the user's process.

The kernel's own outputs narrow it down for free: the fault lies between its right outputs and its
earliest wrong one. If that leaves several ops, parts of the slice are compiled again as *probes*,
many to one compilation: first each op alone and, if all of those are right, ever longer fused runs.
"""

from __future__ import annotations

import enum
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..base.copies import has_memory, storage_key
from ..base.guard import swallowed
from ..base.isolation import isolated
from ..base.log import listing
from ..base.sources import Owner, shorten
from ..plan import Op, Slice
from ..plan.slicing import all_values, ancestors, can_probe, function_of, names_in, subslice
from ..plan.window import SLACK, slice_window
from ..trace.record import record
from ..verdict import Judge, Verdict
from . import dumping
from .launch_loop import CheckedLaunch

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


# One bug often shows in many kernels. Only this many of a run are worth compilations.
_MAX_PROBED = 3
_PROBED = (Basis.ALONE, Basis.FUSION, Basis.NOT_REPRODUCED)
# The reference's intermediates and the probes' outputs are all alive at once, and may be float32.
_BYTES_PER_ELEMENT = 2 * 4
# Tensors of up to the first size are probed whole. Larger ones are cut to about the second, at
# which the verdicts on all probes take less time than their compilation.
_MAX_WHOLE, _WINDOW = 2**20, 2**16
# Where the ops allow no window, tensors up to this size are still worth the wait.
_MAX_UNCUT = 2**23

_LISTED = 6  # suspects in the log
_GUILTY = {
    Basis.ONLY_OP: "it is the only op between the kernel's right values and its wrong output",
    Basis.STALE: "it runs too late, when its input has been overwritten",
    Basis.ALONE: "compiled alone, on eager's values, it is wrong too",
    Basis.PRECEDENT: "compiled alone, it was wrong for an earlier kernel",
}
_FUSION = "Only the fusion is wrong: compiled alone, each op tried is right"
# By whether the probes ran on a window.
_NOT_REPRODUCED = {
    False: "compiled afresh, alone and fused, they are right. The fault is in this kernel's own "
    "text or launch, or needs the graph around it",
    True: "compiled afresh at a smaller size, alone and fused, they are right. The fault may need "
    "the full size, which acccheck minimize tries, or be in this kernel's own text or launch",
}


@dataclass(frozen=True)
class OpFinding:
    """The result of the search: the guilty op or the remaining suspects, and on what grounds."""

    basis: Basis
    suspects: tuple[Op, ...]  # in order; just one, once it is singled out
    note: str = ""  # why there were no probes
    # If the probes ran on a part of the inputs, how large that was beside the whole.
    window: str = ""
    # The suspects whose lowering is not torch's, each with its owner.
    owners: tuple[tuple[str, Owner], ...] = ()

    @property
    def op(self) -> Op | None:
        return self.suspects[0] if len(self.suspects) == 1 else None

    @property
    def culprit(self) -> str | None:
        if self.basis is Basis.FUSION:
            return f"fusion at {self.op.target}" if self.op else "fusion"
        return self.op.target if self.op else None

    @property
    def place(self) -> Op | None:
        """The guilty op or, of several suspects, the last whose line or module is known."""
        return next((op for op in reversed(self.suspects) if op.source or op.module), None)

    def details(self) -> dict[str, Any]:
        """What the finding adds to a failure's `details`."""
        names = [suspect.name for suspect in self.suspects]
        owners = {"owners": {op: str(owner) for op, owner in self.owners}} if self.owners else {}
        return dict(basis=self.basis.value, suspects=names, window=self.window or None, **owners)

    def notes(self) -> Iterator[str]:
        """The sentences that the log prints about the guilty op or the suspects."""
        op = self.op
        if op and self.basis in _GUILTY:
            yield f"Guilty op: {op.target} ({_GUILTY[self.basis]})."
        elif self.basis is Basis.FUSION:
            how = f"first go wrong at {op.target}" if op else "are wrong"
            yield f"{_FUSION}; fused, they {how}."
        elif self.basis is Basis.NOT_REPRODUCED:
            yield f"No op is singled out: {_NOT_REPRODUCED[bool(self.window)]}."
        else:
            yield f"No op is singled out: {self.note}."
        if self.window:
            yield f"The ops were tried on a window around the worst element: {self.window}."
        if len(self.suspects) > 1:
            named = [_named(suspect) for suspect in self.suspects]
            yield f"Suspects: {listing(named[-_LISTED:], len(named))}"
        for target, owner in self.owners:
            yield (
                f"The lowering of {target} is not torch's, but from {owner}. Look there first, "
                f"and give acccheck minimize --import {shlex.quote(owner.module)}"
            )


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
            if any(set(op.uses).intersection(stale) for op in ancestors(self._part.ops, step.name)):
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
        # If not all can be tried, the first step of each kind of op is preferred.
        firsts = {self._producer(step).target: step for step in reversed(steps)}.values()
        preferred = sorted(steps, key=lambda step: step not in firsts)[:_MAX_ALONE]
        tried = [step for step in steps if step in preferred]
        alone = are_wrong([subslice(self._part, [step.name], self._is_tensor) for step in tried])
        if guilty := [step for step, wrong in zip(tried, alone, strict=True) if wrong]:
            return self._finding(Basis.ALONE, guilty[:1])
        if len(ancestors(self._part.ops, self._first)) > _MAX_FUSED or not steps:
            return self._finding(Basis.NOT_PROBED, self._steps, "the slice is too long")
        return self._by_runs(steps, are_wrong)

    def _by_runs(self, steps: list[Op], are_wrong: Prober) -> OpFinding:
        """Finds the first step that is wrong when it is fused with all that it needs."""
        names = self._part.outputs if len(self._part.ops) <= _MAX_FUSED else [self._first]
        outputs = [name for name in dict.fromkeys(names) if not self._is_opaque(name)]
        whole = subslice(self._part, outputs, self._is_opaque)
        failing: list[Op] = []  # the earliest step that is known to be wrong
        for attempt in range(_ROUNDS):
            marks = _spread(steps, _RUNS_PER_ROUND)
            probes = [subslice(self._part, [steps[at].name], self._is_opaque) for at in marks]
            found = list(are_wrong(probes if attempt else [*probes, whole]))
            if not any(found[: len(marks)]):
                basis = Basis.FUSION if failing or found[-1] else Basis.NOT_REPRODUCED
                return self._finding(basis, failing or self._steps)
            first = found.index(True)
            start = marks[first - 1] + 1 if first else 0
            steps, failing = steps[start : marks[first]], [steps[marks[first]]]
            if not steps:
                break
        return self._finding(Basis.FUSION, [*steps, *failing])

    def _finding(self, basis: Basis, steps: Sequence[Op], note: str = "") -> OpFinding:
        return OpFinding(basis, tuple(dict.fromkeys(map(self._producer, steps))), note)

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


def _spread(steps: Sequence[Op], count: int) -> list[int]:
    """Evenly spaced positions, which end with the last."""
    return sorted({-(-len(steps) * share // count) - 1 for share in range(1, count + 1)})


def diagnose(
    launch: CheckedLaunch,
    verdict: Verdict,
    overwritten: Collection[str],
    earlier: Collection[OpFinding],
) -> OpFinding:
    """Finds the guilty op, within limits on time and memory that a running job can bear.

    Large tensors are cropped to a window first, and only a run's first few failed kernels get
    probes. Where a limit ends the search, the finding lists the suspects and says why.

    `overwritten` names the arguments that another launch changed before this one read them.
    `earlier` has the run's other findings.
    """
    check, unit, settings = launch.check, launch.check.unit, launch.check.session.settings
    wrong = launch.snapshot(verdict).worst
    names = [unit.slice.outputs[at] for at in wrong]
    suspects = tuple(op for op in ancestors(unit.slice.ops, *names) if op.target)
    devices = [torch.device(unit.device)]
    affordable = settings.memory_cap(unit.device) // (_BYTES_PER_ELEMENT * len(unit.slice.ops) or 1)
    whole = window = slice_window(unit.slice, launch.inputs, unit.device, wrong)
    if isolated(lambda: whole.largest, devices) > min(_MAX_WHOLE, affordable):
        if len(suspects) == 1:
            return OpFinding(Basis.ONLY_OP, suspects)
        window = isolated(lambda: whole.narrowed(min(_WINDOW, affordable // SLACK)), devices)
    if window.largest > min(_MAX_UNCUT, affordable):
        why = "over ACCCHECK_MAX_MEMORY" if window.largest > affordable else "too long"
        note = f"its ops allow no smaller shapes, and at these they would take {why}"
        return OpFinding(Basis.NOT_PROBED, suspects, note)
    part = replace(unit.slice, ops=window.ops)
    if window is not whole:
        # This raises for an index that is now out of range, which would be fatal on a GPU.
        record(function_of(part, unit.device), list(window.values.values()))
    values = all_values(part, list(window.values.values()), unit.device)
    bisector = OpBisector(part, values, names)
    probed = [finding for finding in earlier if finding.basis in _PROBED]
    known_bad_ops = {own.op.target for own in probed if own.op and own.basis is Basis.ALONE}
    words = map(names_in, unit.inputs)
    stale = [n for n, w in zip(part.inputs, words, strict=True) if w.intersection(overwritten)]
    finding = bisector.by_outputs(known_bad_ops, stale)
    if finding.basis is not Basis.NOT_PROBED:
        return finding
    if len(probed) >= _MAX_PROBED:
        note = f"only a run's first {_MAX_PROBED} kernels are taken apart; try acccheck minimize"
        return replace(finding, note=note)

    def is_wrong(probe: Slice, actual: Sequence[torch.Tensor]) -> bool:
        reference, cap = function_of(probe, unit.device), settings.memory_cap(unit.device)
        judge = Judge(reference, settings.tolerance, settings.comparator, cap)
        return bool(judge([values[n] for n in (*probe.inputs, *probe.symbols)], actual).mismatches)

    def are_wrong(probes: Sequence[Slice]) -> list[bool]:
        from ..inductor.probing import run_probes

        # A window's shapes are fixed: the launch's symbols no longer describe them.
        arguments = launch.arguments if window is whole else {}
        options = check.schedule.options
        outputs = run_probes(probes, unit, arguments, values, options) if probes else []
        return list(map(is_wrong, probes, outputs))

    dumping.announce(check.blamed_site.name, "compiling its ops one by one, to find the guilty one")
    try:
        finding = isolated(lambda: bisector.by_probes(are_wrong), devices)
    except Exception as error:
        reason = swallowed("compiling probes", error)
        return replace(finding, note=f"its ops did not compile ({reason})")
    sizes = f"tensors of up to {window.largest:,} elements in place of {whole.largest:,}"
    return finding if window is whole else replace(finding, window=sizes)


def with_owners(finding: OpFinding) -> OpFinding:
    from ..inductor.frontend import lowering_owner

    targets = dict.fromkeys(op.target for op in finding.suspects)
    owners = tuple((target, owner) for target in targets if (owner := lowering_owner(target)))
    return replace(finding, owners=owners)


def _named(op: Op) -> str:
    name = op.target or op.name  # a constant has no op
    return f"{name} ({shorten(op.source)})" if op.source else name
