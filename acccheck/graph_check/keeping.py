"""Saves the whole graph beside a failure's dump, since many bugs need more than one kernel."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from ..base import precision
from ..base.dump_files import DYNAMO_GRAPH, DYNAMO_INPUTS
from ..base.guard import guard
from ..base.switches import interpreting
from ..dumps.dynamo_graph import save
from ..graphs.as_ops import graph_as_ops
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy
from ..plan.subject import NO_BACKWARD, ONES, GraphSpec
from ..report.records import Failure
from ..session.state import Session
from ..snapshot import Snapshot
from ..trace.printer import Unprintable

# A kernel's folder gets the model's weights only if they are small beside the default disk cap.
_MAX_BYTES = 256 << 20


def keep(
    session: Session, failures: Sequence[Failure], graph: GraphCopy, call: GraphCall, compiler: Any
) -> None:
    """For the failures of one checked call of a graph. Never raises: the dump is good without."""
    with guard("keeping the graph around a failure"), contextlib.suppress(Unprintable):
        for failure in failures:
            if failure.snapshot and not call.shells and not call.lost:
                with session.writing():
                    _write(session, failure, _recipe(graph, call, compiler), call)


def _write(session: Session, failure: Failure, recipe: GraphSpec, call: GraphCall) -> None:
    path = session.folder.path() / str(failure.snapshot)
    if path.with_name(DYNAMO_GRAPH).exists():
        return
    # The snapshot of a whole graph has the inputs already.
    if failure.level == "kernel" or failure.details.get("excerpt"):
        path = path.with_name(DYNAMO_INPUTS)
        snapshot = Snapshot(failure.graph, failure.invocation, call.arguments, whole_storage=True)
        if snapshot.size > _MAX_BYTES or not session.folder.reserve(snapshot.size):
            return
        snapshot.save(path)
    save(recipe, path, tuple(call.arguments))


def _recipe(graph: GraphCopy, call: GraphCall, compiler: Any) -> GraphSpec:
    device = next((device.type for device in call.devices if device.type != "cpu"), "cpu")
    with_grad = call.leaves | call.interior if call.grad_enabled else ()
    return GraphSpec(
        *graph_as_ops(graph.module),
        device=device,
        interpreted=device == "cpu" and interpreting(os.environ),
        options=compiler.changed_options(),
        dynamic=any(compiler.symbolic_dims.values()),
        no_grad=not call.grad_enabled,
        autocast=str(call.autocast.get(device, "")),
        requires_grad=tuple(sorted(with_grad)),
        backward=ONES if call.tangents else NO_BACKWARD,
        precision=precision.changed_flags(),
        warm=compiler.overlap_is_new(call),
    )
