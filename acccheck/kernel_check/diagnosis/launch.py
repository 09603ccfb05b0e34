"""Searches for the guilty op of a launch that has just failed, within the user's process."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from ...base.guard import swallowed
from ...base.isolation import isolated
from ...plan import Slice, Unit
from ...plan.slicing import all_values, ancestors, function_of, names_in
from ...plan.window import SLACK, slice_window
from ...report.records import Failure
from ...settings import Settings
from ...trace.record import record
from ...verdict import Judge
from .culprit import Basis, OpBisector, OpFinding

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


def diagnose(
    unit: Unit,
    arguments: Mapping[str, Any],
    inputs: Sequence[Any],
    wrong: Mapping[int, tuple[int, ...]],
    overwritten: Collection[str],
    options: Mapping[str, Any],
    settings: Settings,
    earlier: Sequence[Failure],
    announce: Callable[[str], None],
) -> OpFinding:
    """Finds the guilty op, within limits on time and memory that a running job can bear.

    Large tensors are cropped to a window first, and only a run's first few failed kernels get
    probes. Where a limit ends the search, the finding lists the suspects and says why.

    `wrong` maps each wrong output to its worst element. `overwritten` names the arguments that
    another launch changed before this one read them. `earlier` has the run's other failures.
    `announce` is called before the probes are compiled, which takes seconds.
    """
    names = [unit.slice.outputs[at] for at in wrong]
    suspects = tuple(op for op in ancestors(unit.slice.ops, *names) if op.target)
    devices = [torch.device(unit.device)]
    affordable = settings.memory_cap(unit.device) // (_BYTES_PER_ELEMENT * len(unit.slice.ops) or 1)
    whole = window = slice_window(unit.slice, inputs, unit.device, wrong)
    if isolated(lambda: whole.largest, devices) > min(_MAX_WHOLE, affordable):
        if len(suspects) == 1:
            return OpFinding(Basis.ONLY_OP, suspects)
        window = isolated(lambda: whole.narrowed(min(_WINDOW, affordable // SLACK)), devices)
    if window.largest > min(_MAX_UNCUT, affordable):
        why = "over ACCCHECK_MAX_MEMORY" if window.largest > affordable else "too long"
        note = f"its ops allow no smaller shapes, and at these they would take {why}"
        return OpFinding(Basis.NOT_PROBED, suspects, note)
    part = dataclasses.replace(unit.slice, ops=window.ops)
    if window is not whole:
        # This raises for an index that is now out of range, which would be fatal on a GPU.
        record(function_of(part, unit.device), list(window.values.values()))
    values = all_values(part, list(window.values.values()), unit.device)
    bisector = OpBisector(part, values, names)
    probed = [f for f in earlier if f.details.get("basis") in _PROBED]
    known_bad_ops = {f.culprit for f in probed if f.culprit and f.details["basis"] == Basis.ALONE}
    words = map(names_in, unit.inputs)
    stale = [n for n, w in zip(part.inputs, words, strict=True) if w.intersection(overwritten)]
    finding = bisector.by_outputs(known_bad_ops, stale)
    if finding.basis is not Basis.NOT_PROBED:
        return finding
    if len({(f.graph, f.id) for f in probed}) >= _MAX_PROBED:
        note = f"only a run's first {_MAX_PROBED} kernels are taken apart; try acccheck minimize"
        return dataclasses.replace(finding, note=note)

    def are_wrong(probes: Sequence[Slice]) -> list[bool]:
        from ...inductor.recompile.probing import ProbeCompiler

        # A window's shapes are fixed: the launch's symbols no longer describe them.
        compiler = ProbeCompiler(unit, arguments if window is whole else {}, values, options)
        outputs = compiler.run(probes) if probes else []
        pairs = zip(probes, outputs, strict=True)
        return [_is_wrong(probe, unit.device, values, made, settings) for probe, made in pairs]

    announce("compiling its ops one by one, to find the guilty one")
    try:
        finding = isolated(lambda: bisector.by_probes(are_wrong), devices)
    except Exception as error:
        reason = swallowed("compiling probes", error)
        return dataclasses.replace(finding, note=f"its ops did not compile ({reason})")
    sizes = f"tensors of up to {window.largest:,} elements in place of {whole.largest:,}"
    return finding if window is whole else dataclasses.replace(finding, window=sizes)


def _is_wrong(
    probe: Slice,
    device: str,
    values: Mapping[str, Any],
    actual: Sequence[torch.Tensor],
    settings: Settings,
) -> bool:
    reference = function_of(probe, device)
    judge = Judge(reference, settings.tolerance, settings.comparator, settings.memory_cap(device))
    return bool(
        judge([values[name] for name in (*probe.inputs, *probe.symbols)], actual).mismatches
    )
