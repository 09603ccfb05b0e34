"""Checks calls of one compiled graph against eager runs of the graph that it was made from."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.guard import swallowed
from ..base.isolation import isolated
from ..base.memory_cap import main_device
from ..base.skips import PARTLY_RANDOM, Reason, Skip, SkipReason
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy
from ..graphs.stage import Recompiler, Stage
from ..session.state import Session
from ..trace.graph_outputs import INPUT, GraphOutputs, labelled
from ..trace.graph_recorder import Run
from ..verdict.decide import Criteria
from ..verdict.graph.comparison import Comparison, DifferenceKind, compare
from .backward import BackwardTap, Observed
from .blame import PassBisector
from .failure import GraphFinding, report
from .keeping import keep
from .schedule import CallSchedule

# Skips that the next call would meet again.
_LASTING = (Reason.GRAPH_EFFECTS, Reason.GRAPH_INPUT, Reason.NO_REFERENCE, Reason.INTERNAL)
_FORWARD, _BACKWARD = "forward", "backward"
_WRITTEN = "{} was written to between forward and backward"
_CUT_OFF = "LOSES A GRADIENT: {} requires grad in eager, but not when compiled"


class _Explained(Skip):
    """A difference from eager has a known cause outside the graph, so it is not undecided."""


@dataclass(frozen=True, eq=False)
class GraphChecker:
    name: str
    graph: GraphCopy
    compiler: Recompiler

    def is_done(self, session: Session) -> bool:
        """Whether no further call is to be checked."""
        return session.state_for(self, CallSchedule).closed

    def call(self, session: Session, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        """`compiled(*args)`, checked if it is due. Only AccuracyError is ever added."""
        schedule = session.state_for(self, CallSchedule)
        if schedule.closed:
            return compiled(*args)
        check = _GraphCallCheck(self, session, schedule)
        inputs = None
        with check.guarded():
            inputs = check.before(args)
        if inputs is None and not check.is_settled:
            return compiled(*args)
        session.entered.wrapper = None
        try:
            result = compiled(*args)
        except Exception:
            check.interrupted()
            raise
        check.find_wrapper(_FORWARD)
        if inputs is not None:
            with check.guarded():
                check.after(labelled(result, inputs))
        check.record_coverage(_FORWARD)
        session.raise_pending()
        return result


class _GraphCallCheck:
    """Of one call, and of its backward pass. Once the call is over it holds only copies."""

    _call: GraphCall

    def __init__(self, checker: GraphChecker, session: Session, schedule: CallSchedule) -> None:
        self._checker, self._session, self._schedule = checker, session, schedule
        self._invocation = schedule.count_call()
        self._failed_launches = session.failed_launches
        self._known_failures = len(session.report.failures)
        self._eager: Run | None = None
        self._tap: BackwardTap | None = None
        self._waits = False  # for a backward pass
        self._has_wrong_values = False
        self._changed: Sequence[str] = ()  # since the forward
        self._is_unchanged: Callable[[], bool] = lambda: True
        # Whether the pass in hand has been compared or skipped, and why not in full if it was not.
        self.is_settled = False
        self._gap: SkipReason | None = None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = swallowed("checking a whole graph", error)
            self._schedule.stop_waiting(for_good=reason.kind in _LASTING)
            self._skip(reason)

    def interrupted(self) -> None:
        if self._eager is not None:
            self._skip(SkipReason(Reason.GRAPH_RAISED))

    def find_wrapper(self, way: str) -> None:
        """Which of Inductor's wrappers has just run. None has if the pass launches nothing."""
        wrapper, node = self._session.entered.wrapper or (None, None)
        running = torch._C._current_autograd_node() if way == _BACKWARD else None
        if wrapper is not None and node == (running and running._sequence_nr()):
            self._schedule.wrappers[way] = wrapper

    def record_coverage(self, way: str) -> None:
        """Tells the report whether this pass now counts as compared with eager."""
        is_settled, self.is_settled = self.is_settled, False
        gap, name, wrappers = self._gap, self._checker.name, self._schedule.wrappers
        if not (is_settled and (gap or way in wrappers)):
            return
        if way not in wrappers:
            # With no wrapper to stand for it, the pass needs a record of its own.
            wrappers[way] = self._session.graph(name if way == _FORWARD else f"{way} of {name}")
        self._session.cover(wrappers[way], name, gap)

    def abandon(self) -> None:
        """Frees the copies; a backward pass then goes unchecked."""
        self._waits = False
        self._call = GraphCall({})

    def before(self, args: Sequence[Any]) -> dict[str, Any] | None:
        """The live inputs by name, if this call is to be checked."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return None
        graph, schedule = self._checker.graph, self._schedule
        inputs = graph.bind(args)
        is_new = schedule.is_new(inputs, by_offset=graph.reads_beyond_views)
        if not (is_new or schedule.backward_attempts):
            return None
        cap = self._session.settings.memory_cap(main_device(inputs.values()))
        self._call = GraphCall.capture(inputs, cap, whole=graph.reads_beyond_views)
        if is_new:
            self._eager = self._run_eagerly(self._call)
            schedule.add_written(self._eager.trace.written)
        self._call = self._call.writing(schedule.written)
        if self._call.grad_enabled and (self._call.leaves or self._call.interior):
            self._tap = BackwardTap(inputs)
        return inputs

    def after(self, values: dict[str, Any]) -> None:
        tap, eager, self._tap, self._eager = self._tap, self._eager, None, None
        if tap and tap.attach(values, self._on_backward):
            self._waits = True
            # Of the calls that are kept only in the hope of a backward pass, the latest will do.
            if earlier := self._schedule.start_waiting(self if eager is None else None):
                earlier.abandon()
            self._is_unchanged = _watch([values[INPUT + name] for name in self._call.borrowed])
        else:
            self._schedule.stop_waiting()
        if eager is not None:
            isolated(lambda: self._judge_forward(eager, values), self._call.devices)

    def _settle(self, gap: SkipReason | None) -> None:
        self.is_settled, self._gap = True, gap

    def _skip(self, reason: SkipReason) -> None:
        self._settle(reason)
        self._session.skip(self._session.graph(self._checker.name), reason)

    def _on_backward(self, observed: Observed) -> None:
        if not self._waits:
            return
        self._schedule.stop_waiting()
        self.find_wrapper(_BACKWARD)
        with self.guarded():
            (tangents, gradients), self._changed = observed.read(), observed.changed
            if not self._is_unchanged():
                raise Skip(Reason.GRADIENTS, "a parameter changed between forward and backward")
            call = dataclasses.replace(self._call, tangents=tangents)
            if any(not call.interior.isdisjoint(names) for names in call.merged(call.arguments)):
                raise Skip(Reason.GRADIENTS, "the graph writes to inputs that share a storage")
            if self._has_wrong_values:
                raise Skip(Reason.GRADIENTS, "the forward is wrong already")
            eager = self._run_eagerly(call)
            isolated(lambda: self._judge_backward(call, eager, gradients), call.devices)
        self.record_coverage(_BACKWARD)
        self._session.raise_pending()

    def _run_eagerly(self, call: GraphCall) -> Run:
        run = isolated(lambda: call.run(self._checker.graph), call.devices)
        if run.error:
            raise Skip(Reason.GRADIENTS if call.tangents else Reason.NO_REFERENCE, run.error)
        return run

    def _judge_forward(self, eager: Run, values: Mapping[str, Any]) -> None:
        borrowed = {INPUT + name for name in self._call.borrowed}
        labels = [label for label in eager.outcome.values if label not in borrowed]
        cut_off = [
            label
            for label in sorted(eager.outcome.with_history & values.keys())
            if not getattr(values[label], "requires_grad", True)
        ]
        for label in cut_off:
            self._session.note(self._checker.name, _CUT_OFF.format(label))
        self._judge(self._call, eager, GraphOutputs.of(values), labels)
        if cut_off:
            gap = f"{cut_off[0]} requires grad only in eager. Compute it outside the graph"
            self._settle(SkipReason(None, gap))

    def _judge_backward(
        self, call: GraphCall, eager: Run, found: Mapping[str, Tensor | None]
    ) -> None:
        expected = eager.outcome.values
        values = {k: torch.zeros_like(expected[k]) if v is None else v for k, v in found.items()}
        self._judge(call, eager, GraphOutputs.of(values), list(values))

    def _judge(self, call: GraphCall, eager: Run, actual: GraphOutputs, labels: list[str]) -> None:
        settings = self._session.settings
        criteria = Criteria(settings.tolerance, settings.comparator, call.max_bytes)
        found = compare(eager, call.values, actual, criteria, labels)
        if found.differences:
            difference = found.differences[0].mismatch.describe()
            record = self._session.graph(self._checker.name)
            try:
                # Finding the stage takes several compilations, which other ranks may not wait for.
                with self._session.suspecting(record, SkipReason(Reason.UNDECIDED, difference)):
                    is_wrong = self._report(call, eager, actual, found, criteria)
                if is_wrong:
                    self._settle(None)
                    return
            except _Explained:
                raise
            except Exception as error:
                reason = swallowed("looking into a difference", error)
                raise Skip(Reason.UNDECIDED, f"{difference}; then: {reason}") from None
            finally:
                failures = self._session.report.failures[self._known_failures :]
                keep(self._session, failures, self._checker.graph, call, self._checker.compiler)
        if found.undecided:
            raise Skip(Reason.UNDECIDED, found.undecided)
        untouched = set(eager.trace.inputs) - eager.trace.written
        computed = [label for label in labels if eager.trace.outputs[label] not in untouched]
        if computed and eager.random.issuperset(computed):
            raise Skip(Reason.GRAPH_RANDOM)
        self._session.count_pass(self._session.graph(self._checker.name), found.ill_conditioned)
        self._settle(None if eager.random.isdisjoint(labels) else PARTLY_RANDOM)
        if self._gap:
            self._session.note(self._checker.name, self._gap.text)

    def _report(
        self,
        call: GraphCall,
        eager: Run,
        actual: GraphOutputs,
        found: Comparison,
        criteria: Criteria,
    ) -> bool:
        """Whether the differences are a failure."""
        checker, session = self._checker, self._session
        kernel_failed = session.failed_launches > self._failed_launches
        inquiry = PassBisector(checker.compiler, call, eager, actual, found, criteria)
        if (blame := inquiry.blame(kernel_failed=kernel_failed)) is None:
            return False
        if blame.stage in (None, Stage.CODE) and kernel_failed:
            raise _Explained(Reason.GRAPH_EXPLAINED)
        # Only the compiled backward has read such a write. A wrong stage is wrong all the same.
        if blame.stage in (None, Stage.CODE) and self._changed:
            raise _Explained(Reason.GRADIENTS, _WRITTEN.format(self._changed[0]))
        # A decomposition stands for one of eager's kernels, whose scalar and vector code may
        # themselves give different zeros, as in softshrink. Nor does a graph that only raises in
        # eager show that a pass changed them.
        by_a_pass = blame.stage not in (None, Stage.CODE, Stage.AOT) and not blame.error
        if found.only_zero_signs and not by_a_pass:
            return False
        self._has_wrong_values = any(d.kind is DifferenceKind.VALUES for d in found.differences)
        finding = GraphFinding(checker.name, self._invocation, call, eager, actual, found, blame)
        report(session, finding, self._schedule.failures, checker.compiler.changed_options())
        return True


def _watch(tensors: list[Tensor]) -> Callable[[], bool]:
    """Tells whether these parameters are still as they are now."""

    def state() -> list[tuple[int, int]]:
        return [(tensor._version, tensor.untyped_storage().nbytes()) for tensor in tensors]

    then = state()
    return lambda: state() == then
