"""Runs a graph's twin on copies of a real call's inputs, so that its kernels are checked."""

from __future__ import annotations

import contextlib
import contextvars
import fnmatch
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from ..base.devices import is_capturing
from ..base.guard import swallowed
from ..base.isolation import isolated
from ..base.memory_cap import main_device
from ..base.skips import Reason, Skip
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy, graphs_of
from ..session.state import Session
from ..trace import effects, ops
from ..trace.modes import PrivateDraws

_EFFECTFUL = ("print", "with_effects", "call_torchbind")


class Twin:
    """The same graph as a shipped one, compiled with the Python wrapper."""

    def __init__(self, name: str, graph: GraphCopy, compiled: Callable[..., Any]) -> None:
        self._name, self._graph, self._compiled = name, graph, compiled
        self._calls = itertools.count(1)

    def run_beside(self, session: Session, args: Sequence[Any]) -> None:
        """Call it before the shipped graph, which may write to `args`. It never raises."""
        number = next(self._calls)
        is_sampled_out = session.settings.budget is not None and number.bit_count() > 1
        if is_sampled_out or is_capturing():
            return
        try:
            inputs = self._graph.bind(args)
            call = GraphCall.capture(
                inputs,
                session.settings.memory_cap(main_device(inputs.values())),
                whole=self._graph.reads_beyond_views,
            )
            # Only a write that the compiler knows of can be kept from the caller's parameters.
            written = call.trace(self._graph).trace.written & call.arguments.keys()
            call = call.writing(frozenset(written))
            if call.lost:
                raise Skip(Reason.GRAPH_MEMORY)
            # The backward is compiled at its first call, under the caller's settings of Inductor.
            context = contextvars.copy_context()
            isolated(lambda: context.run(self._run, session, call), call.devices)
        except Exception as error:
            session.skip_kernels(self._name, swallowed("running a twin", error))

    def _run(self, session: Session, call: GraphCall) -> None:
        with as_twin(session):
            call.perform(self._compiled, PrivateDraws(), held=len(self._graph.held), backward=True)


@contextlib.contextmanager
def as_twin(session: Session) -> Iterator[None]:
    """Inside, the wrappers that run are noted as twins, and failures wait to be raised."""
    session.entered.is_twin = True
    try:
        yield
    finally:
        session.entered.is_twin = False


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
            name = effects.name_of(target)
            if not any(fnmatch.fnmatchcase(name.lower(), glob) for glob in pure):
                raise Skip(Reason.GRAPH_EFFECTS, name)
        elif isinstance(target, torch._ops.HigherOrderOperator) and target.name() in _EFFECTFUL:
            raise Skip(Reason.GRAPH_EFFECTS, target.name())
