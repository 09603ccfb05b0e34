"""Cuts the stretch that holds a fault out of a stage's trace, for the dump of a large graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..trace.dataflow import View, renamed_step, segment_trace
from ..trace.graph_trace import Trace
from ..verdict.graph.comparison import Finding
from ..verdict.graph.following import StageRun


def excerpt(finding: Finding, stage: StageRun, pairs: Mapping[str, Any]) -> Trace | None:
    """The stage's ops between the anchors of a finding and its wrong value.

    `pairs` leads from eager's names to the stage's. The excerpt takes the finding's arguments, and
    whatever else it reads becomes a constant. None if the stage has no such value.
    """
    (label,) = finding.eager.trace.outputs
    flow = stage.flow
    target = flow.outputs.get(label) or pairs.get(label) or pairs.get(finding.value)
    if target is None:
        return None
    names = {name: name for name in finding.arguments if name in flow.given}
    constants = {**flow.given, **stage.served}
    for name, value in finding.arguments.items():
        own: View | None = pairs.get(name)
        if own and own.value != target.value and isinstance(value, Tensor):
            constants[own.value] = flow.forms[own.value].holding(value)
            names |= {own.value: name} if constants[own.value] is value else {}
    nodes = flow.needed([target.value], constants.keys())
    trace = segment_trace((node for node in nodes if not node.effect), {label: target})
    # The stage's own names must not be taken for eager's.
    clashes = (name for name in trace.memory if name in finding.arguments and name not in names)
    names |= {name: f"{name}_here" for name in clashes}
    return dataclasses.replace(
        trace,
        inputs=tuple(names[n] for n in trace.inputs if names.get(n) in finding.arguments),
        steps=tuple(renamed_step(step, names) for step in trace.steps),
        outputs={label: names.get(target.name, target.name)},
        memory={names.get(name, name): number for name, number in trace.memory.items()},
        constants={
            names.get(name, name): constants[name]
            for name in trace.inputs
            if names.get(name) not in finding.arguments
        },
    )
