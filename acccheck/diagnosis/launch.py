"""The diagnosis of a launch that has just failed in the user's process."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..copies import has_memory
from ..plan import Slice, Unit
from ..report.log import logger
from ..report.results import Failure
from ..settings import Settings
from ..skips import reason_for
from ..stages.isolation import isolated
from ..verdict import Judge
from .culprit import Basis, Finding, Inquiry
from .pieces import all_values, function_of

# One bug often shows in many kernels. Only this many of a run are worth compilations.
_MAX_PROBED = 3
_PROBED = (Basis.ALONE, Basis.FUSION, Basis.NOT_REPRODUCED)
# The reference's intermediates, and the probes' outputs, are all alive at once.
_COPIES = 2


def diagnose(
    unit: Unit,
    arguments: Mapping[str, Any],
    inputs: Sequence[Any],
    wrong: Collection[int],
    overwritten: Collection[str],
    options: Mapping[str, Any],
    settings: Settings,
    earlier: Sequence[Failure],
) -> Finding:
    """`wrong` are positions among the outputs, and `earlier` are the run's other failures.

    `overwritten` are the arguments that another launch changed before this one read them.
    """
    part = unit.slice
    names = [part.outputs[at] for at in wrong]
    largest = max((v.nbytes for v in arguments.values() if has_memory(v)), default=0)
    if largest * len(part.ops) * _COPIES > settings.memory_cap(unit.device):
        suspects = tuple(op for op in part.ancestors(*names) if op.target)
        if len(suspects) == 1:
            return Finding(Basis.ONLY_OP, suspects)
        return Finding(Basis.NOT_PROBED, suspects, "it would take over ACCCHECK_MAX_MEMORY")
    values = all_values(part, inputs, unit.device)
    inquiry = Inquiry(part, values, names)
    probed = [f for f in earlier if f.details.get("basis") in _PROBED]
    convicted = {f.culprit for f in probed if f.culprit and f.details["basis"] == Basis.ALONE}
    words = (re.findall(r"\w+", text) for text in unit.inputs)
    stale = [n for n, w in zip(part.inputs, words, strict=True) if set(w).intersection(overwritten)]
    finding = inquiry.by_outputs(convicted, stale)
    if finding.basis is not Basis.NOT_PROBED:
        return finding
    if len({(f.graph, f.id) for f in probed}) >= _MAX_PROBED:
        note = f"only a run's first {_MAX_PROBED} kernels are taken apart; try acccheck minimize"
        return dataclasses.replace(finding, note=note)

    def are_wrong(probes: Sequence[Slice]) -> list[bool]:
        from ..inductor.probing import ProbeCompiler

        outputs = ProbeCompiler(unit, arguments, values, options).run(probes) if probes else []
        pairs = zip(probes, outputs, strict=True)
        return [_is_wrong(probe, unit.device, values, made, settings) for probe, made in pairs]

    try:
        return isolated(lambda: inquiry.by_probes(are_wrong), [torch.device(unit.device)])
    except Exception as error:
        logger.debug("compiling probes", exc_info=True)
        return dataclasses.replace(finding, note=f"its ops did not compile ({reason_for(error)})")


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
