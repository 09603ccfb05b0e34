"""Watches every call of a graph for a NaN or an infinity that eager would not have.

One bad batch can bring it, so it cannot wait for a call that is compared with eager. The outputs
of each call are scanned, and only a call with such a value is run again, compiled and eagerly.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import oddities
from ..base.copies import has_memory
from ..base.devices import is_capturing
from ..base.guard import swallowed
from ..base.isolation import isolated, plain_modes
from ..base.memory_cap import main_device
from ..base.skips import Reason, Skip
from ..base.sources import shorten
from ..graphs.call import GraphCall, autocast_now
from ..graphs.stage import Stage
from ..session.state import Session
from ..trace import draws, ops
from ..trace.graph_outputs import GRADIENT, OUTPUT, GraphOutputs, labelled
from ..trace.graph_recorder import Run
from ..trace.graph_trace import Trace, TraceStep
from ..trace.modes import PrivateDraws
from ..trace.widening import has_halves
from ..verdict.decide import Criteria
from ..verdict.graph.comparison import Comparison, compare, not_finite
from ..verdict.graph.following import with_real_effects
from ..verdict.graph.log import ValueLog
from .blame import Blame
from .divergence import maker_of
from .failure import NOT_ROUNDING, GraphFinding, report
from .keeping import keep
from .schedule import CallSchedule

# Under a budget only a few small outputs are scanned, such as a loss.
_SMALL, _FEW = 4096, 4
_UNCOMPARED = "gave a NaN or an infinity, and whether eager would is not known"
_CURE = "TORCHINDUCTOR_EMULATE_PRECISION_CASTS=1 makes kernels round to 16 bits as eager does"


class FiniteWatch:
    """Goes round one call of a graph, and listens for its backward pass. It never raises.

    `checker` is the graph's `GraphChecker`.
    """

    def __init__(
        self, session: Session, checker: Any, compiled: Callable[..., Any], args: Sequence[Any]
    ) -> None:
        self._session, self._checker, self._compiled, self._args = session, checker, compiled, args
        self._schedule = schedule = session.state_for(checker, CallSchedule)
        self._failed_launches = session.failed_launches
        devices = schedule.drawing_devices
        if devices is None:  # no call has been recorded yet
            devices = {value.device for value in args if isinstance(value, Tensor)}
        self._draws = PrivateDraws().from_now(devices) if devices else None

    def after(self, result: Any) -> None:
        outputs = result if isinstance(result, (tuple, list)) else [result]
        self._invocation = self._schedule.calls
        undefined = self._schedule.undefined
        self._scan([v for at, v in enumerate(outputs) if f"{OUTPUT}{at}" not in undefined], result)
        if self._session.settings.budget is None and torch.is_grad_enabled():
            nodes = (value.grad_fn for value in outputs if isinstance(value, Tensor))
            if node := next((n for n in nodes if n and "CompiledFunction" in n.name()), None):
                self._autocast = autocast_now(v.device for v in outputs if isinstance(v, Tensor))
                node.register_hook(self._after_backward)

    def _after_backward(self, gradients: Sequence[Any], tangents: Sequence[Any]) -> None:
        self._scan(gradients, None, tangents)
        self._args = ()  # the node may outlive its backward pass by a whole step
        self._session.raise_pending()

    def _scan(self, values: Sequence[Any], result: Any, tangents: Sequence[Any] = ()) -> None:
        """`result` is None for a backward pass."""
        session, schedule = self._session, self._schedule
        if schedule.has_failed or session.failed_launches > self._failed_launches or not self._args:
            return
        try:
            found = self._oddities(values)
            # A mask has infinities at every call, so one pattern gets ever fewer looks.
            is_new = any(found) and not any(self._oddities(tangents))
            if is_new and schedule.count_oddity((result is None, *found)).bit_count() == 1:
                self._look_into("nan" if "nan" in found else "inf", result)
        except Exception as error:
            reason = swallowed("looking into a NaN", error)
            session.note(self._checker.name, f"{_UNCOMPARED}: {reason}")

    def _oddities(self, values: Sequence[Any]) -> list[str]:
        floats = [v for v in values if type(v) is Tensor and v.is_floating_point()]
        if self._session.settings.budget is not None:
            floats = [value for value in floats if value.numel() <= _SMALL][:_FEW]
        if not floats or is_capturing():
            return []
        with plain_modes():
            return oddities([v for v in floats if has_memory(v) and not v.is_nested])

    def _look_into(self, kind: str, result: Any) -> None:
        graph, context = self._checker.graph, contextvars.copy_context()
        inputs = graph.bind(self._args)
        cap = self._session.settings.memory_cap(main_device(inputs.values()))
        call = GraphCall.capture(inputs, cap, whole=graph.reads_beyond_views)
        if result is None:
            call = dataclasses.replace(call, grad_enabled=True, autocast=self._autocast)
        isolated(lambda: context.run(self._compare, call, kind, result), call.devices)

    def _compare(self, call: GraphCall, kind: str, result: Any) -> None:
        """The inputs are as the call has left them, which serves as long as both sides get them."""
        session, checker = self._session, self._checker
        eager = call.trace(checker.graph)
        call = call.writing(frozenset(eager.trace.written & call.arguments.keys()))
        effects = {effect.name for effect in eager.trace.effects}
        others = [name for name in effects if name not in draws.KINDS and "aten::" not in name]
        makers: list[tuple[str, str]] = []
        log = ValueLog(call.max_bytes, only_effects=True)
        if others or call.lost or not checker.compiler.allows_log:
            if effects or call.written or result is None:
                raise Skip(Reason.SIDE_EFFECTS, next(iter(others), ""))
            seen = labelled(result, {})
        else:
            with _tracing_back(session, kind, makers), session.entered.logging(__name__, log):
                call, seen = call.perform(
                    self._compiled,
                    self._draws or PrivateDraws(),
                    held=len(checker.graph.held),
                    backward=result is None,
                )
        eager = with_real_effects(call.run(checker.graph), call.values, log)
        if eager.error:
            return  # the whole-graph check reports a call that eager rejects
        actual, wanted = GraphOutputs.of(seen), GRADIENT if result is None else OUTPUT
        labels = [k for k in actual.values if k.startswith(wanted) and k in eager.outcome.values]
        labels = [label for label in labels if label not in self._schedule.undefined]
        if eager.random.intersection(labels):
            raise Skip(Reason.GRAPH_RANDOM)
        found = not_finite(eager.outcome, actual, labels)
        if found.differences and session.failed_launches == self._failed_launches:
            self._report(call, eager, actual, found, makers)
        elif kind == "nan" and (first := session.report.first_nan()) and first.first_nan:
            first.first_nan.setdefault("in_eager", not session.report.failures)

    def _report(
        self,
        call: GraphCall,
        eager: Run,
        actual: GraphOutputs,
        found: Comparison,
        makers: Sequence[tuple[str, str]],
    ) -> None:
        session, checker, trace = self._session, self._checker, eager.trace
        settings, known = session.settings, len(session.report.failures)
        criteria = Criteria(settings.tolerance, settings.comparator, call.max_bytes)
        is_legal = not compare(eager, call.values, actual, criteria, found.labels).differences
        cause = NOT_ROUNDING
        if is_legal:
            cure = f"{_CURE}; or clamp" if has_halves(trace) else "clamp"
            cause = (
                f"The cause is a legal rounding, not a miscompile. Cure: {cure} that op's input."
            )
        step = _step_of(trace, makers) or maker_of(trace, found.labels[0])
        blame = Blame(
            Stage.CODE, step=step, before=trace, traces={Stage.EAGER: trace}, not_finite=cause
        )
        finding = GraphFinding(checker.name, self._invocation, call, eager, actual, found, blame)
        self._schedule.has_failed = True
        report(session, finding, self._schedule.failures, checker.compiler.changed_options())
        keep(session, session.report.failures[known:], checker.graph, call, checker.compiler)


def undefined_outputs(trace: Trace) -> frozenset[str]:
    """The labels of those that lie in memory from `empty`, which a later op may never fill."""
    empties = (step for step in trace.steps if ops.is_uninitialized(step.op))
    storages = {trace.memory[name] for step in empties for name in step.results if name}
    return frozenset(k for k, name in trace.outputs.items() if trace.memory.get(name) in storages)


@contextlib.contextmanager
def _tracing_back(session: Session, kind: str, makers: list[tuple[str, str]]) -> Iterator[None]:
    """Inside, no launch is checked, and `makers` gets the ops that make values of this kind."""
    session.entered.tracing_back = kind, makers
    try:
        yield
    finally:
        session.entered.tracing_back = None


def _step_of(trace: Trace, makers: Sequence[tuple[str, str]]) -> TraceStep | None:
    """Eager's step for the op that made the value: the same op on that line, or else any."""
    for target, source in makers:
        steps = [step for step in trace.steps if step.origin.source == shorten(source)]
        if steps:
            return next((step for step in steps if str(step.op) == target), steps[-1])
    return None
