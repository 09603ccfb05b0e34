"""Runs a graph's twin on copies of a real call's inputs, so that its kernels are checked."""

from __future__ import annotations

import contextlib
import contextvars
import fnmatch
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ..base.guard import swallowed
from ..base.isolation import isolated
from ..base.memory_cap import main_device
from ..base.sampling import CountSampler
from ..base.skips import Reason, Skip
from ..graph_check.beside import may_listen
from ..graph_check.waiting import WaitingCalls
from ..graphs.call import GraphCall, random_tangents
from ..graphs.graph import GraphCopy, graphs_of
from ..inductor import frontend
from ..session.context import PassContext
from ..session.state import Session
from ..trace import draws, effects, ops
from ..trace.graph_trace import Trace

_EFFECTFUL = ("print", "with_effects", "call_torchbind")
# A twin's call costs as much as the real one, so this adds under 1%.
_PERIOD_UNDER_A_BUDGET = 256


class Twin:
    """The same graph as a shipped one, compiled with the Python wrapper.

    It is the one compiled function that acccheck calls itself. So it runs only if neither its
    forward nor its backward has an effect, and it gets copies of whatever either of them writes.
    """

    def __init__(self, name: str, graph: GraphCopy, compiled: Callable[..., Any]) -> None:
        self._name, self._graph, self._compiled = name, graph, compiled
        self._trace: Trace | None = None  # of both passes

    def run_beside(self, session: Session, args: Sequence[Any]) -> None:
        """Call it before the shipped graph, which may write to `args`. It never raises."""
        try:
            calls = session.state_for(self, lambda: CountSampler(1, _PERIOD_UNDER_A_BUDGET))
            if may_listen() and (calls.takes() or session.settings.budget is None):
                self._capture_and_run(session, self._graph.bind(args))
        except Exception as error:
            session.skip_kernels(self._name, swallowed("running a twin", error))

    def _capture_and_run(self, session: Session, inputs: Mapping[str, Any]) -> None:
        allowance = WaitingCalls.of(session).allowance(main_device(inputs.values()))
        call = GraphCall.capture(inputs, allowance, whole=self._graph.reads_beyond_views)
        # Compiled autograd would take our backward for the program's.
        backward = call.grad_enabled and not frontend.has_compiled_autograd()
        # The backward is compiled at its first call, under the caller's settings of Inductor.
        context = contextvars.copy_context()
        isolated(lambda: context.run(self._run, session, call, backward), call.devices)

    def _run(self, session: Session, call: GraphCall, backward: bool) -> None:
        trace = self._trace = self._trace or self._both_passes(call)
        for effect in trace.effects:
            if "::" in effect.name and not effect.name.startswith(("aten::", effects.TRITON)):
                _require_pure(effect.name, session.settings.pure_ops)
            elif effect.name in draws.KINDS and effect.origin.backward and effect.seed is None:
                raise Skip(Reason.GRAPH_EFFECTS, "its backward draws random numbers")
        if (call := call.writing(frozenset(trace.written & call.arguments.keys()))).lost:
            raise Skip(Reason.GRAPH_MEMORY)
        with as_twin(session):
            call.perform(self._compiled, held=len(self._graph.held), backward=backward)

    def _both_passes(self, call: GraphCall) -> Trace:
        run = call.trace(self._graph)
        if ends := {k: v for k, v in run.outcome.values.items() if k in run.outcome.with_history}:
            tangents = dict(zip(ends, random_tangents(list(ends.values())), strict=True))
            run = call.with_tangents(tangents).trace(self._graph)
        if run.error:
            raise Skip(Reason.NO_REFERENCE, run.error)
        return run.trace


def as_twin(session: Session) -> contextlib.AbstractContextManager[None]:
    """Inside, the wrappers that run are noted as twins, and failures wait to be raised."""
    return session.entering(PassContext(is_twin=True))


def _require_pure(name: str, pure: Collection[str]) -> None:
    if not any(fnmatch.fnmatchcase(name.lower(), glob) for glob in pure):
        raise Skip(Reason.GRAPH_EFFECTS, name)


def require_no_effects(
    module: fx.GraphModule, inputs: Sequence[Any], pure: Collection[str]
) -> None:
    """Raises Skip if running the graph once more could be noticed."""
    if any(type(value).__module__.startswith("torch.distributed") for value in inputs):
        raise Skip(Reason.GRAPH_EFFECTS, "a distributed tensor")
    nodes = (node for graph in graphs_of(module).values() for node in graph.nodes)
    for target in (leaf for node in nodes for leaf in (node.target, *node.args[:1])):
        if isinstance(target, torch._ops.OpOverloadPacket):
            target = getattr(target, target.overloads()[0])
        if isinstance(target, torch._ops.OpOverload) and ops.is_custom(target):
            _require_pure(effects.name_of(target), pure)
        elif isinstance(target, torch._ops.HigherOrderOperator) and target.name() in _EFFECTFUL:
            raise Skip(Reason.GRAPH_EFFECTS, target.name())
