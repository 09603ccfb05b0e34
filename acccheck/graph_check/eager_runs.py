"""Records Dynamo's graph for each compared call, and keeps what does not change between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..base.skips import Reason, Skip
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy
from ..inductor.stale_cache import AOT_CACHE
from ..trace import ops
from ..trace.graph_recorder import Run
from ..trace.graph_trace import Form, NameRef, Trace, sharing_storage
from ..trace.recorder import ThreadLocalFakeMode
from .comparing import needs_anchors

# A forward and a backward for each of a few sizes.
_KEPT = 8


class EagerRuns:
    """The eager side of one graph's comparisons.

    Recording a graph costs many times what running it does. An anchored comparison computes its
    own values from the trace, so it can use the trace of an earlier call with inputs of the same
    form, unless the data decided a branch or a size. Such a run is kept without its values.

    The attributes say what the recordings so far have shown about the graph.
    """

    def __init__(self, graph: GraphCopy, caches: Any) -> None:
        self.written: frozenset[str] = frozenset()  # the inputs that it writes to
        self.undefined: frozenset[str] = frozenset()  # outputs that may hold anything
        self.can_run_late = False  # whether it is known to have no effect, draw or write
        self._graph, self._caches = graph, caches
        self._kept: dict[Hashable, Run] = {}

    def of(self, call: GraphCall) -> Run:
        """With the backward if the call has tangents. It raises Skip where there is no run."""
        key = _form_of(call)
        if (run := self._kept.get(key)) is not None:
            return run
        run = call.trace(self.function)
        if run.error and call.tangents:
            raise Skip(Reason.GRADIENTS, run.error)
        if run.error and not run.is_rejected:
            raise Skip(Reason.NO_REFERENCE, run.error)
        if not call.tangents:
            self.written |= run.trace.written & call.arguments.keys()
            self.undefined = _undefined_outputs(run.trace)
            self.can_run_late = not (self.written or run.trace.effects)
        if needs_anchors(run) and not run.error and not _depends_on_data(run.trace):
            self._kept = dict([*self._kept.items(), (key, _without_values(run))][-_KEPT:])
        return run

    @property
    def function(self) -> GraphCopy:
        if self._graph.user_function and self._caches.hit == AOT_CACHE:
            # The cache has spared the function the calls that compiling makes, and may be stale.
            return dataclasses.replace(self._graph, user_function=None)
        return self._graph


def _form_of(call: GraphCall) -> Hashable:
    """All that a trace of the call can depend on, but for the elements of its tensors."""
    values = call.values
    forms = tuple(
        (name, Form.of(value), value.layout == torch.strided and value.storage_offset())
        if isinstance(value, Tensor)
        else (name, repr(value))
        for name, value in values.items()
    )
    shared = tuple(map(tuple, sharing_storage(values)))
    autocast = tuple(call.autocast.items()), tuple(call.backward_autocast.items())
    return forms, shared, autocast, call.leaves, call.interior, call.borrowed, call.default_dtype


def _depends_on_data(trace: Trace) -> bool:
    def example(value: Any) -> Any:
        form = trace.forms.get(value.name) if isinstance(value, NameRef) else None
        return torch.empty(0, dtype=form.dtype, device="meta") if form else value

    indexing = torch.ops.aten.index.Tensor
    return any(
        ops.depends_on_data(s.op, ops.map_leaves(s.args, example) if s.op is indexing else s.args)
        for s in trace.steps
    )


def _without_values(run: Run) -> Run:
    if run.is_fake:
        return run
    mode = ThreadLocalFakeMode()
    values: dict[str, Tensor] = {k: mode.from_tensor(v) for k, v in run.outcome.values.items()}
    outcome = dataclasses.replace(run.outcome, values=values)
    return dataclasses.replace(run, outcome=outcome, is_fake=True)


def _undefined_outputs(trace: Trace) -> frozenset[str]:
    """The labels of those that lie in memory from `empty`, which a later op may never fill."""
    empties = (step for step in trace.steps if ops.is_uninitialized(step.op))
    storages = {trace.memory[name] for step in empties for name in step.results if name}
    return frozenset(k for k, name in trace.outputs.items() if trace.memory.get(name) in storages)
