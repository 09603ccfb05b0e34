"""The first place where two traces of one call part ways."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..trace.graph_trace import Origin, Trace, TraceStep
from ..verdict.metrics import relative_error

# Two ways to compute one value differ by less than this many units of its dtype, as a norm.
_NOISE_UNITS = 8
# An error below this share of the largest one is not what the mismatch came from.
_SHARE = 0.01


def last_values(
    trace: Trace, arguments: Mapping[str, Any]
) -> dict[Origin, tuple[TraceStep, Tensor]]:
    """For each node of Dynamo's graph, forward and backward: the last tensor made for it."""
    last = {step.origin: step for step in trace.steps if _computes(step)}
    found: dict[Origin, tuple[TraceStep, Tensor]] = {}
    for step, _, value in trace.intermediates(arguments):
        if last.get(step.origin) is step and isinstance(value, Tensor):
            found.setdefault(step.origin, (step, value.clone()))
    return found


def first_divergence(
    before: Trace, after: Trace, arguments: Mapping[str, Any], label: str
) -> TraceStep | None:
    """The step of `after` that first gives another value, or the step of `before` that it lost.

    Where all values agree, as when only aliasing changed, it is the step that made `label`.
    """
    old, new = last_values(before, arguments), last_values(after, arguments)
    errors, slight = {}, []
    for origin, (step, value) in new.items():
        # A backward graph may compute a forward value again.
        forward = old.get(dataclasses.replace(origin, backward=False))
        was = old.get(origin) or (forward if forward and forward[0].op == step.op else None)
        errors[origin] = _error(value, was[1]) if was else 0.0
        if was and value.shape == was[1].shape and relative_error(value, was[1]):
            slight.append(origin)
    largest = max(errors.values(), default=0.0)
    for origin, error in errors.items():
        if error and error >= _SHARE * largest:
            return _cause(before, after, origin) or new[origin][0]
    # In 16 bits, a fault of a few percent is within what counts as noise.
    for origin in slight[:1]:
        return _cause(before, after, origin) or new[origin][0]
    return maker_of(before, label) or maker_of(after, label)


def maker_of(trace: Trace, label: str) -> TraceStep | None:
    """The last step that computed into the memory of an output."""
    storage = trace.memory.get(trace.outputs.get(label, ""))
    for step in reversed(trace.steps):
        names = [*step.writes, *([] if step.op.is_view else step.results)]
        if any(name and trace.memory[name] == storage for name in names):
            return step
    return None


def last_step_with_source(trace: Trace) -> TraceStep | None:
    return next((step for step in reversed(trace.steps) if step.origin.source), None)


def replaced_ops(before: Trace, after: Trace, origin: Origin) -> list[str]:
    """The ops that compute a node in `before` and are gone in `after`."""
    kept = {_family(step) for step in after.steps if step.origin == origin}
    steps = [step for step in before.steps if step.origin == origin and not step.op.is_view]
    return list(dict.fromkeys(str(s.op.overloadpacket) for s in steps if _family(s) not in kept))


def _computes(step: TraceStep) -> bool:
    return bool(step.origin.node) and not step.random and any(step.results)


def _error(actual: Tensor, expected: Tensor) -> float:
    """From 0, for what rounding explains or nothing can compare, to 1."""
    if actual.shape != expected.shape:
        return 0.0
    error = relative_error(actual, expected)
    dtypes = [v.dtype for v in (actual, expected) if v.is_floating_point() or v.is_complex()]
    noise = _NOISE_UNITS * max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
    return 0.0 if error <= noise else min(error, 1.0)


def _cause(before: Trace, after: Trace, origin: Origin) -> TraceStep | None:
    """The one op of this node that was exchanged; or if none was, a removed step that fed it."""
    old, new = ([s for s in trace.steps if s.origin == origin] for trace in (before, after))
    if len(old) != len(new):
        return None
    if exchanged := [now for was, now in zip(old, new, strict=True) if was.op != now.op]:
        return exchanged[0]
    used = {name for step in old for name in step.uses}
    remaining = {(step.origin, _family(step)) for step in after.steps}
    lost = (s for s in before.steps if _computes(s) and (s.origin, _family(s)) not in remaining)
    return next((step for step in lost if not used.isdisjoint(step.results)), None)


def _family(step: TraceStep) -> str:
    """The same for an op and its in-place form."""
    return str(step.op.overloadpacket).rstrip("_")
