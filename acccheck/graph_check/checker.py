"""Checks calls of one compiled graph against eager runs of the graph that it was made from."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.devices import is_capturing
from ..base.guard import swallowed
from ..base.isolation import isolated, unobserved
from ..base.memory_cap import main_device
from ..base.skips import PARTLY_RANDOM, Reason, Skip, SkipReason
from ..graphs.call import GraphCall, autocast_now
from ..graphs.graph import GraphCopy
from ..graphs.stage import Recompiler, Stage
from ..inductor.stale_cache import AOT_CACHE
from ..session.state import Session
from ..trace.dataflow import Dataflow
from ..trace.graph_outputs import GRADIENT, INPUT, GraphOutputs, labelled
from ..trace.graph_recorder import Run
from ..trace.subclasses import flattened
from ..verdict.decide import Criteria
from ..verdict.graph.anchors import Scope
from ..verdict.graph.comparison import Comparison, DifferenceKind
from .backward import BackwardTap, Observed
from .blame import PassBisector
from .comparing import PassComparison, check_passes, needs_anchors
from .failure import GraphFinding, report, stale_entry
from .keeping import keep
from .not_finite import FiniteWatch, undefined_outputs
from .notes import notes_on
from .schedule import CallSchedule

# Skips that the next call would meet again.
_LASTING = (Reason.GRAPH_EFFECTS, Reason.GRAPH_INPUT, Reason.NO_REFERENCE, Reason.INTERNAL)
_FORWARD, _BACKWARD = "forward", "backward"
_WRITTEN = "{} was written to between forward and backward"
_INLINED = SkipReason(
    None,
    "compiled autograd took it over from AOTAutograd, and only what was done to it after that was "
    "compared. Run one step without compiled autograd",
)
# Eager raises these where it merely lacks a kernel for a floating-point type or a device.
_NO_KERNEL = re.compile(
    r"implemented for '(Half|BFloat16|Float|Double|Complex)|Could not run|not (\w+ )?(implemented"
    r"|supported) (\w+ )?(on|for) (the )?\W?(CPU|CUDA|MPS|XPU)|Unsupported dtype (Half|BFloat16)",
    re.IGNORECASE,
)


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
        if schedule.closed or session.entered.tracing_back:
            return compiled(*args)
        is_scanned = schedule.takes_a_scan(session.settings)
        watch = FiniteWatch(session, self, compiled, args) if is_scanned else None
        result = self._compared(session, schedule, compiled, args)
        if watch:
            watch.after(result)
        session.raise_pending()
        return result

    def _compared(
        self,
        session: Session,
        schedule: CallSchedule,
        compiled: Callable[..., Any],
        args: Sequence[Any],
    ) -> Any:
        started, invocation = time.perf_counter(), schedule.count_call()
        check = inputs = None
        if schedule.may_be_due(invocation, self, session.settings):
            check = _GraphCallCheck(self, session, schedule, invocation, compiled)
            with check.guarded():
                inputs = check.before(args)
        if check is None or (inputs is None and not check.is_settled):
            result = compiled(*args)
            schedule.earn(time.perf_counter() - started)
            return result
        session.entered.wrapper, session.entered.rejection = None, check.rejection
        try:
            with session.entered.logging(__name__, check.log):
                result = compiled(*args)
        except Exception:
            check.interrupted()
            raise
        finally:
            session.entered.rejection = None
        check.find_wrapper(_FORWARD)
        if inputs is not None:
            with check.guarded():
                check.after(labelled(result, inputs))
        check.record_coverage(_FORWARD)
        schedule.pay(invocation, time.perf_counter() - started)
        return result


class _GraphCallCheck:
    """Of one call, and of its backward pass. Once the call is over it holds only copies."""

    _call: GraphCall

    def __init__(
        self,
        checker: GraphChecker,
        session: Session,
        schedule: CallSchedule,
        invocation: int,
        function: Callable[..., Any],
    ) -> None:
        self._checker, self._session, self._schedule = checker, session, schedule
        self._invocation, self._function = invocation, function
        self._failed_launches = session.failed_launches
        self._known_failures = len(session.report.failures)
        self._forward: PassComparison | None = None
        self._backward: PassComparison | None = None
        self._backward_started = 0.0
        self._tap: BackwardTap | None = None
        self._compiled: Any = None  # Inductor's object for the wrapper that has just run
        self._waits = False  # for a backward pass
        self._has_wrong_values = False
        self._changed: Sequence[str] = ()  # since the forward
        self._is_unchanged: Callable[[], bool] = lambda: True
        # Whether the pass in hand has been compared or skipped, and why not in full if it was not.
        self.is_settled = False
        self._gap: SkipReason | None = None
        self._share = 0.0

    @property
    def log(self) -> Any:
        """What the wrappers of the forward pass are to write to, if anything."""
        return self._forward.log if self._forward and self._checker.compiler.allows_log else None

    @property
    def rejection(self) -> str | None:
        return self._forward.eager.error if self._forward else None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = swallowed("checking a whole graph", error)
            self._schedule.stop_waiting(for_good=reason.kind in _LASTING)
            self._skip(reason)

    def interrupted(self) -> None:
        if self._forward is not None:
            self._skip(SkipReason(Reason.GRAPH_RAISED))

    def find_wrapper(self, way: str) -> None:
        """Which of Inductor's wrappers has just run. None has if the pass launches nothing."""
        wrapper, node = self._session.entered.wrapper or (None, None)
        running = torch._C._current_autograd_node() if way == _BACKWARD else None
        if wrapper is not None and node == (running and running._sequence_nr()):
            self._schedule.wrappers[way] = wrapper
            self._compiled = self._session.entered.compiled and self._session.entered.compiled()

    def record_coverage(self, way: str) -> None:
        """Tells the report whether this pass now counts as compared with eager."""
        is_settled, self.is_settled = self.is_settled, False
        gap, name, wrappers = self._gap, self._checker.name, self._schedule.wrappers
        if not (is_settled and (gap or way in wrappers)):
            return
        if way not in wrappers:
            # With no wrapper to stand for it, the pass needs a record of its own.
            wrappers[way] = self._session.graph(name if way == _FORWARD else f"{way} of {name}")
        self._session.cover(wrappers[way], name, gap, self._share)

    def abandon(self) -> None:
        """Frees the copies; a backward pass then goes unchecked."""
        self._waits, self._forward, self._backward = False, None, None
        self._call = GraphCall({})

    def before(self, args: Sequence[Any]) -> dict[str, Any] | None:
        """The live inputs by name, if this call is to be checked."""
        if is_capturing():
            return None
        graph, schedule = self._checker.graph, self._schedule
        inputs = graph.bind(args)
        is_due = schedule.is_due(self._invocation, inputs, self._checker, self._session.settings)
        if not (is_due or schedule.backward_attempts):
            return None
        cap = self._session.settings.memory_cap(main_device(inputs.values()))
        self._call = call = GraphCall.capture(inputs, cap, whole=graph.reads_beyond_views)
        has_backward = call.grad_enabled and bool(call.leaves or call.interior)
        if is_due:
            isolated(lambda: self._prepare_forward(has_backward), call.devices)
        else:
            self._call = call.writing(schedule.written)
        self._tap = BackwardTap(inputs) if has_backward else None
        return inputs

    def after(self, values: dict[str, Any]) -> None:
        tap, forward, self._tap = self._tap, self._forward, None
        if (
            tap
            and not self.rejection
            and tap.attach(values, self._end_backward, self._begin_backward)
        ):
            self._waits = True
            # Of the calls that are kept only in the hope of a backward pass, the latest will do.
            if earlier := self._schedule.start_waiting(self if forward is None else None):
                earlier.abandon()
            with unobserved():
                live = flattened(values)
            self._is_unchanged = _watch([live[INPUT + name] for name in self._call.borrowed])
        else:
            self._schedule.stop_waiting()
        if forward is not None:
            isolated(lambda: self._judge_forward(forward, values), self._call.devices)
            if not forward.is_anchored:
                self._forward = None

    def _prepare_forward(self, has_backward: bool) -> None:
        eager, schedule = self._run_eagerly(self._call), self._schedule
        schedule.add_written(eager.trace.written & self._call.arguments.keys())
        schedule.drawing_devices = self._call.devices if eager.trace.effects else set()
        schedule.undefined = undefined_outputs(eager.trace)
        self._call = call = self._call.writing(schedule.written, self._uncovered(eager))
        if call.lost and not needs_anchors(eager):
            raise Skip(Reason.GRAPH_MEMORY)
        if needs_anchors(eager):
            schedule.stop_waiting()  # its backward needs the anchors of a checked forward
        unseen = {INPUT + name for name in call.borrowed - call.lost}
        labels = [label for label in eager.outcome.values if label not in unseen]
        self._forward = PassComparison(call, eager, self._scope(labels), has_backward=has_backward)

    def _uncovered(self, eager: Run) -> Iterator[set[str]]:
        """For each result that no call has compared yet, the inputs that it is computed from."""
        flow, lacking = Dataflow(eager.trace, self._call.values), self._schedule.lacking(_FORWARD)
        for view in flow.outputs.values():
            nodes = flow.needed([view.value])
            if lacking is None or any(node.index in lacking for node in nodes):
                yield {name.removesuffix("_storage") for node in nodes for name in node.reads}

    def _scope(self, labels: Sequence[str]) -> Scope:
        settings = self._session.settings
        criteria = Criteria(settings.tolerance, settings.comparator, self._call.max_bytes)
        return Scope(labels, criteria, settings.pure_ops, self._call.lost)

    def _settle(self, gap: SkipReason | None, share: float = 0.0) -> None:
        self.is_settled, self._gap, self._share = True, gap, share

    def _skip(self, reason: SkipReason) -> None:
        self._settle(reason)
        self._session.skip(self._session.graph(self._checker.name), reason)

    def _begin_backward(self, read_tangents: Callable[[], dict[str, Tensor]]) -> None:
        if not self._waits:
            return
        self._backward_started = time.perf_counter()
        with self.guarded():
            autocast = autocast_now(self._call.devices)
            call = dataclasses.replace(
                self._call, tangents=read_tangents(), backward_autocast=autocast
            )
            if not self._is_unchanged():
                raise Skip(Reason.GRADIENTS, "a parameter changed between forward and backward")
            if any(not call.interior.isdisjoint(names) for names in call.merged(call.arguments)):
                raise Skip(Reason.GRADIENTS, "the graph writes to inputs that share a storage")
            if self._has_wrong_values:
                raise Skip(Reason.GRADIENTS, "the forward is wrong already")
            self._backward = isolated(lambda: self._prepare_backward(call), call.devices)
            if self._checker.compiler.allows_log:
                self._session.entered.log_backward(__name__, self._backward.log)

    def _prepare_backward(self, call: GraphCall) -> PassComparison:
        eager = self._run_eagerly(call)
        labels = [label for label in eager.outcome.values if label.startswith(GRADIENT)]
        return PassComparison(call, eager, self._scope(labels), self._forward)

    def _end_backward(self, observed: Observed) -> None:
        if not self._waits:
            return
        backward = self._backward
        self._session.entered.log_backward(__name__, None)
        self._schedule.stop_waiting()
        self.find_wrapper(_BACKWARD)
        if backward is not None:
            with self.guarded():
                gradients, self._changed = observed.read()[1], observed.changed
                isolated(lambda: self._judge_backward(backward, gradients), backward.call.devices)
        self.record_coverage(_BACKWARD)
        self.abandon()
        self._schedule.pay(self._invocation, time.perf_counter() - self._backward_started)
        self._session.raise_pending()

    def _run_eagerly(self, call: GraphCall) -> Run:
        graph = self._checker.graph
        if graph.user_function and self._checker.compiler.caches.hit == AOT_CACHE:
            # The cache has spared the function the calls that compiling makes, and may be stale.
            graph = dataclasses.replace(graph, user_function=None)
        run = call.trace(graph)
        if run.error and call.tangents:
            raise Skip(Reason.GRADIENTS, run.error)
        if run.error and not run.is_rejected:
            raise Skip(Reason.NO_REFERENCE, run.error)
        return run

    def _judge_forward(self, forward: PassComparison, values: Mapping[str, Any]) -> None:
        actual = GraphOutputs.of(values)
        for note in notes_on(forward.eager, actual):
            self._session.note(self._checker.name, note)
        # A dropout that is switched off returns its very input in eager, which torch does not
        # promise, and a copy by design when it is traced.
        if loose := self._checker.graph.returned_dropouts:
            lost = {pair for pair in forward.eager.outcome.aliases if not loose.isdisjoint(pair)}
            actual = dataclasses.replace(actual, aliases=actual.aliases | lost)
        self._judge(forward, actual, _FORWARD)

    def _judge_backward(self, backward: PassComparison, found: Mapping[str, Tensor | None]) -> None:
        values = GraphOutputs.of(found).values
        absent = tuple(label for label, gradient in found.items() if gradient is None)
        for label, expected in backward.eager.outcome.values.items():
            if label in absent or label.startswith(tuple(f"{own}__" for own in absent)):
                values[label] = torch.zeros(
                    expected.shape, dtype=expected.dtype, device=expected.device
                )
        self._judge(backward, GraphOutputs(values), _BACKWARD)

    def _judge(self, comparison: PassComparison, actual: GraphOutputs, way: str) -> None:
        found, session = comparison.finish(actual), self._session
        record = session.graph(self._checker.name)
        if found.rejection and _NO_KERNEL.search(found.rejection[0]):
            raise Skip(Reason.NO_REFERENCE, found.rejection[0])
        real = found
        checker, widened = self._checker, self._schedule.widened
        can_run_post_grad = self._compiled is not None and not checker.compiler.freezes
        if not found.is_wrong and can_run_post_grad and way not in widened:
            widened.add(way)
            if wrong_pass := check_passes(comparison, checker.graph, self._function):
                comparison, found = wrong_pass
        if found.is_wrong:
            difference = found.headline
            try:
                # Finding the stage takes several compilations, which other ranks may not wait for.
                with session.suspecting(record, SkipReason(Reason.UNDECIDED, difference)):
                    is_wrong = self._report(comparison, actual, found)
                if is_wrong:
                    self._schedule.has_failed = True
                    self._settle(None)
                    return
            except _Explained:
                self._schedule.has_failed = True
                raise
            except Exception as error:
                reason = swallowed("looking into a difference", error)
                raise Skip(Reason.UNDECIDED, f"{difference}; then: {reason}") from None
            finally:
                failures = session.report.failures[self._known_failures :]
                keep(
                    session, failures, self._checker.graph, comparison.call, self._checker.compiler
                )
        found = real
        if found.undecided:
            raise Skip(Reason.UNDECIDED, found.undecided)
        share = self._schedule.add_coverage(way, found.lacking, found.total)
        if found.gap and len(found.lacking) == found.total:
            raise Skip(Reason.GRAPH_RANDOM if found.gap == PARTLY_RANDOM else found.gap)
        if way == _FORWARD and self._has_stale_plain_entry():
            self._settle(None)
            return
        if self._checker.graph.inlines_backward:
            session.expect(f"backward inlined in {self._checker.name}", _INLINED)
        session.count_pass(record, found.ill_conditioned)
        self._settle(found.gap if share < 1 else None, share)

    def _has_stale_plain_entry(self) -> bool:
        """Reports it, once, if a run without acccheck would be served another graph than this."""
        caches = self._checker.compiler.caches
        difference = self._compiled and caches.plain_difference(self._compiled)
        caches.plain_entries = []
        if difference:
            self._session.publish(stale_entry(self._checker.name, self._invocation, difference))
        return bool(difference)

    def _report(self, comparison: PassComparison, actual: GraphOutputs, found: Comparison) -> bool:
        """Whether the differences are a failure."""
        checker, session = self._checker, self._session
        kernel_failed = session.failed_launches > self._failed_launches
        with session.diagnosing() as has_time:
            bisector = PassBisector(
                checker.compiler, comparison, actual, found, self._compiled, has_time
            )
            blame = bisector.blame(kernel_failed=kernel_failed)
        if blame is None:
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
        call, eager = comparison.call, comparison.eager
        finding = GraphFinding(
            checker.name, self._invocation, call, eager, actual, found, blame, comparison.is_wide
        )
        report(session, finding, self._schedule.failures, checker.compiler.changed_options())
        return True


def _watch(tensors: list[Tensor]) -> Callable[[], bool]:
    """Tells whether these parameters are still as they are now."""

    def state() -> list[tuple[int, int]]:
        return [(tensor._version, tensor.untyped_storage().nbytes()) for tensor in tensors]

    then = state()
    return lambda: state() == then
