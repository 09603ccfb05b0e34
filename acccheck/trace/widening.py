"""A trace with float32 in place of every 16-bit type."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.copies import has_memory
from ..base.skips import Reason, Skip
from . import ops
from .graph_trace import Effect, Form, Trace, TraceStep
from .ops import HALF_TYPES


def has_halves(trace: Trace) -> bool:
    return any(form.dtype in HALF_TYPES for form in trace.forms.values())


def widened_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _wide(value) for name, value in values.items()}


def widened(trace: Trace) -> Trace:
    """Raises Skip for a trace that looks at bits or addresses, since widening changes those."""
    for step in trace.steps:
        if step.op is torch.ops.aten.view.dtype or "as_strided" in str(step.op):
            raise Skip(Reason.NO_REFERENCE, step.op)
    return dataclasses.replace(
        trace,
        steps=tuple(map(_wide_step, trace.steps)),
        constants=widened_values(trace.constants),
        effects=tuple(_wide_effect(effect, trace.forms) for effect in trace.effects),
        forms={k: dataclasses.replace(v, dtype=_wide(v.dtype)) for k, v in trace.forms.items()},
    )


def _wide_step(step: TraceStep) -> TraceStep:
    args, kwargs = ops.map_leaves((step.args, step.kwargs), _wide)
    if ops.takes(step.op, "half_to_float"):
        args, kwargs = ops.with_argument(step.op, args, kwargs, "half_to_float", False)
    return dataclasses.replace(step, args=args, kwargs=kwargs)


def _wide_effect(effect: Effect, forms: Mapping[str, Form]) -> Effect:
    """A custom op still gets the types that it was written for."""
    if (run := effect.run) is None:
        return effect
    dtypes = [forms[name].dtype for name in effect.operands]
    return dataclasses.replace(effect, run=lambda given: run(list(map(Tensor.to, given, dtypes))))


def _wide(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF_TYPES else value
    if not (isinstance(value, Tensor) and value.dtype in HALF_TYPES):
        return value
    if not has_memory(value) or 0 in value.stride():
        return value.float()
    return dataclasses.replace(Form.of(value), dtype=torch.float32).holding(value)
