"""Runs a graph's twin on copies of a real call's inputs, so that its kernels are checked.

A C++ wrapper cannot call us. The twin has the Python wrapper, and `CheckedKernels` proves that the
shipped kernels have the same text as the twin's. What is shipped stays as it would be without us.
"""

from __future__ import annotations

import contextlib
import contextvars
import fnmatch
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from ..base.guard import swallowed
from ..base.isolation import isolated
from ..base.sampling import CountSampler
from ..base.skips import Reason, Skip, SkipReason
from ..graphs.call import GraphCall, random_tangents
from ..graphs.graph import GraphCopy, graphs_of
from ..graphs.value_log import ValueLog
from ..inductor import frontend
from ..plan.definitions import definitions
from ..session.state import PassContext, Session
from ..trace import draws, effects, ops
from ..trace.graph_trace import Trace
from .beside import may_listen
from .schedule import WaitingCalls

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
            is_compared = bool(session.context().logs)
            if may_listen() and (calls.takes(is_compared) or session.settings.budget is None):
                call = WaitingCalls.of(session).capture(self._graph, self._graph.bind(args))
                self._run_isolated(session, call)
        except Exception as error:
            session.skip_kernels(self._name, swallowed("running a twin", error))

    def _run_isolated(self, session: Session, call: GraphCall) -> None:
        # Compiled autograd would take our backward for the program's.
        backward = call.grad_enabled and not frontend.has_compiled_autograd()
        # The backward is compiled at its first call, under the caller's settings of Inductor.
        context = contextvars.copy_context()
        log = ValueLog(call.max_bytes, only_effects=True)
        waiting = session.context().logs  # of the shipped call, if that is compared with eager
        logs = [log] if waiting else []
        isolated(lambda: context.run(self._run, session, call, backward, logs), call.devices)
        # The twin drew from copies of the generators, so the shipped call will draw the same.
        for other in waiting if log.draws.draws or log.calls else ():
            other.extend(log)
            other.is_from_twin = True

    def _run(self, session: Session, call: GraphCall, backward: bool, logs: list[ValueLog]) -> None:
        trace = self._trace = self._trace or self._both_passes(call)
        for effect in trace.effects:
            if "::" in effect.name and not effect.name.startswith(("aten::", effects.TRITON)):
                _require_pure(effect.name, session.settings.pure_ops)
            elif effect.name in draws.KINDS and effect.origin.backward and effect.seed is None:
                raise Skip(Reason.GRAPH_EFFECTS, "its backward draws random numbers")
        if (call := call.writing(frozenset(trace.written & call.arguments.keys()))).lost:
            raise Skip(Reason.GRAPH_MEMORY)
        count = len(call.names) - len(self._graph.held)  # the graph has its own attributes

        def twin(*inputs: Any) -> Any:
            return self._compiled(*inputs[:count])

        with as_twin(session, *logs):
            call.perform(twin, copied=call.written, any_backward=backward)

    def _both_passes(self, call: GraphCall) -> Trace:
        run = call.trace(self._graph)
        if ends := {k: v for k, v in run.outcome.values.items() if k in run.outcome.with_history}:
            tangents = dict(zip(ends, random_tangents(list(ends.values())), strict=True))
            run = call.with_tangents(tangents).trace(self._graph)
        if run.error:
            raise Skip(Reason.NO_REFERENCE, run.error)
        return run.trace


def as_twin(session: Session, *logs: ValueLog) -> contextlib.AbstractContextManager[None]:
    """Inside, the wrappers that run are noted as twins, and failures wait to be raised."""
    return session.entering(PassContext(is_twin=True, logs=[*logs]))


def _require_pure(name: str, pure: Collection[str]) -> None:
    if not any(fnmatch.fnmatchcase(name.lower(), glob) for glob in pure):
        raise Skip(Reason.GRAPH_EFFECTS, name)


def require_no_effects(gm: fx.GraphModule, inputs: Sequence[Any], pure: Collection[str]) -> None:
    """Raises Skip if running the graph once more could be noticed."""
    if any(type(value).__module__.startswith("torch.distributed") for value in inputs):
        raise Skip(Reason.GRAPH_EFFECTS, "a distributed tensor")
    nodes = (node for graph in graphs_of(gm).values() for node in graph.nodes)
    for target in (leaf for node in nodes for leaf in (node.target, *node.args[:1])):
        if isinstance(target, torch._ops.OpOverloadPacket):
            target = getattr(target, target.overloads()[0])
        if isinstance(target, torch._ops.OpOverload) and ops.is_custom(target):
            _require_pure(effects.name_of(target), pure)
        elif isinstance(target, torch._ops.HigherOrderOperator) and target.name() in _EFFECTFUL:
            raise Skip(Reason.GRAPH_EFFECTS, target.name())


_NAME = re.compile(r"\b(?:cpp|triton)_(?:\w+_)?(?:fused|tem)\w*?_\d+\b")
# Where the text of a kernel starts to be the same under every wrapper.
_START = re.compile(r"(?:void\s+kernel|def \w+)\(")


class CheckedKernels:
    """The texts of the kernels that twins have launched in one session."""

    def __init__(self) -> None:
        self._wrappers: dict[str, bool] = {}  # whether each has a generated kernel
        self._bodies: set[str] = set()

    @classmethod
    def of(cls, session: Session) -> CheckedKernels:
        return session.state_for(cls, cls)

    def add(self, wrapper: str) -> None:
        if wrapper not in self._wrappers:
            bodies = [_START.split(d.body, maxsplit=1)[-1] for d in definitions(wrapper).values()]
            self._wrappers[wrapper] = bool(bodies)
            self._bodies.update(map(_bare, bodies))

    def gap(self, shipped: str) -> SkipReason | None:
        """Why not all the kernels in this source count as checked, if they do not."""
        total, text = len(set(_NAME.findall(shipped))), _bare(shipped)
        found = sum(text.count(body) for body in self._bodies)
        if not total and all(self._wrappers.values()):
            return SkipReason(Reason.WRAPPER, "no kernel of its twin is recognised in its source")
        if found >= total:
            return None
        differing = f"{total - found} of its {total} kernels are not in the twin that was checked"
        return SkipReason(Reason.WRAPPER, differing)


def _bare(source: str) -> str:
    """Without white space and comment marks, in which wrappers differ as they quote a kernel."""
    return re.sub(r"\s+|//", "", source)
