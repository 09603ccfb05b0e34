"""Compares one call of a compiled graph, and its backward passes, with eager."""

from __future__ import annotations

import dataclasses
import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from ..base.comparing import pieces
from ..base.copies import has_memory, span
from ..base.devices import main_device
from ..base.guard import swallowed
from ..base.isolation import isolated, unobserved
from ..base.skips import PARTLY_RANDOM, Reason, Skip, SkipReason
from ..graphs.call import GraphCall, autocast_now
from ..graphs.stage import Stage
from ..inductor import post_grad
from ..report.records import GraphRecord
from ..session.state import PassContext, Session
from ..trace.dataflow import Dataflow
from ..trace.graph_recorder import Run, bytes_of
from ..trace.graph_trace import GRADIENT, INPUT, Form, GraphOutputs
from ..trace.subclasses import flattened
from ..verdict.graph_comparison import Comparison, DifferenceKind
from .beside import BackwardNode, BackwardPass, CallListener
from .blame import PassBisector, maker_of
from .comparing import CompiledGraph, PassComparison, check_passes, needs_anchors, scope_of
from .failure import REDRAW, WrongCall, stale_plain_entry
from .schedule import BACKWARD, FORWARD, CallSchedule
from .surroundings import keep


class WriteWatch:
    """Notices writes to a call's inputs and outputs between its forward and its backward.

    A write through `.data` or `.numpy()` bumps no version counter, so autograd lets it pass, and
    the compiled backward reads the new values. The eager run repeats the forward and never sees
    that write, so the two may differ with no bug anywhere. This keeps none of the tensors alive.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        with unobserved():
            self._watched = {k: _Watched(v) for k, v in flattened(values).items() if has_memory(v)}

    def changed(self) -> list[str]:
        with unobserved():
            return [label for label, watched in self._watched.items() if watched.has_changed()]


class WeakTensors:
    """Some values by name, of which the tensors are held weakly and with their versions."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        with torch._C.DisableTorchFunction():
            self._values = {
                name: (TensorWeakRef(value), _state(value)) if isinstance(value, Tensor) else value
                for name, value in values.items()
            }

    def is_unchanged(self) -> bool:
        """Whether autograd has seen no write to any of those that are still alive."""
        with torch._C.DisableTorchFunction():
            pairs = [(own[0](), own[1]) for own in self._values.values() if type(own) is tuple]
            return all(tensor is None or _state(tensor) == state for tensor, state in pairs)

    def if_unchanged(self) -> dict[str, Any] | None:
        """The values, if all are alive and none has been written to."""
        alive = {k: v[0]() if type(v) is tuple else v for k, v in self._values.items()}
        is_whole = all(alive[k] is not None for k, v in self._values.items() if v is not None)
        return alive if is_whole and self.is_unchanged() else None


def _state(tensor: Tensor) -> tuple[int, int]:
    """FSDP frees a parameter by shrinking its storage, which bumps no version."""
    size = tensor.untyped_storage().nbytes() if torch._C._has_storage(tensor) else 0
    return 0 if tensor.is_inference() else tensor._version, size


class _Watched:
    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._tensor, self._storage = TensorWeakRef(tensor), weakref.ref(storage)
        self._span = span(tensor)
        self._checksum = _checksum(storage, *self._span)

    def has_changed(self) -> bool:
        tensor, storage = self._tensor(), self._storage()
        if tensor is not None and (tensor.untyped_storage(), span(tensor)) != (storage, self._span):
            return True  # as after `tensor.data = other`
        # No backward can read memory that has been freed.
        return storage is not None and _checksum(storage, *self._span) != self._checksum


def _checksum(storage: torch.UntypedStorage, start: int, end: int) -> list[int]:
    """Each word is weighted by its place, since a plain sum misses a shuffle or a negation."""
    if not start < end <= storage.nbytes():  # FSDP shrinks the storage of an unused parameter
        return []
    word = torch.uint8 if start % 4 or end % 4 else torch.int32
    words = torch.empty(0, dtype=word, device=storage.device)
    words.set_(storage, start // word.itemsize, ((end - start) // word.itemsize,), (1,))  # type: ignore[call-overload]
    parts = [part for (part,) in pieces(words)]
    weights = torch.arange(1, len(parts[0]) + 1, device=words.device) ** 3
    return torch.stack([(part * weights[: len(part)]).sum() for part in parts]).tolist()


def _notes_on(eager: Run, actual: GraphOutputs) -> Iterator[str]:
    """What a user should know about a call's outputs, although it may be harmless."""
    for label in sorted(eager.outcome.with_history & actual.detached):
        yield f"LOSES A GRADIENT: {label} requires grad in eager, but not when compiled"
    # torch.compile does not promise eager's strides, and most programs cannot tell. One that
    # writes through `flatten` or `reshape` of the result can. A fake run has the compiler's.
    for label, expected in () if eager.is_fake else eager.outcome.values.items():
        value = actual.values.get(label)
        if not label.startswith(INPUT) and _has_other_strides(value, expected):
            step = maker_of(eager.trace, label)
            line = f", from {step.origin.source}," if step and step.origin.source else ""
            strides = f"{value.stride()}, and {expected.stride()} in eager"  # type: ignore[union-attr]
            yield f"HAS OTHER STRIDES: {label}{line} has the strides {strides}"


def _has_other_strides(value: Tensor | None, expected: Tensor) -> bool:
    if value is None or not (has_memory(value) and has_memory(expected) and expected.numel()):
        return False
    dims = zip(expected.shape, value.stride(), expected.stride(), strict=False)
    return value.shape == expected.shape and any(n > 1 and a != b for n, a, b in dims)


# Skips that the next call would meet again.
_LASTING = (Reason.GRAPH_EFFECTS, Reason.GRAPH_INPUT, Reason.NO_REFERENCE, Reason.INTERNAL)
_HOOKS = "saved-tensor hooks may have changed what the backward read"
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


_Suspect = tuple[PassComparison, Comparison]


class _Explained(Skip):
    """A difference from eager has a known cause outside the graph, so it is not undecided."""


@dataclasses.dataclass
class _WaitingForward:
    """What a compared forward pass leaves for its backward."""

    call: GraphCall
    node: BackwardNode
    anchors: PassComparison | None  # None if the graph is small enough to be run whole
    writes: WriteWatch
    borrowed: WeakTensors
    has_hooks: bool

    @property
    def nbytes(self) -> int:
        copies = [v for k, v in self.call.arguments.items() if k not in self.call.borrowed]
        return bytes_of(copies) + (self.anchors.nbytes if self.anchors else 0)


class CallComparison(CallListener):
    """Compares each pass of one call with eager: capture, run eagerly, compare, publish.

    Before a pass it copies what the pass starts from and records Dynamo's graph on the copies.
    After it, it judges the real results, and looks for the guilty stage if they are wrong. Between
    the forward and the backward it waits in the session's `WaitingCalls`, holding only copies and
    the memory of borrowed inputs.
    """

    def __init__(
        self,
        subject: CompiledGraph,
        session: Session,
        schedule: CallSchedule,
        number: int,
        function: Callable[..., Any],
    ) -> None:
        self.current: PassComparison | None = None  # of the pass that is running
        self._subject, self._session, self._schedule = subject, session, schedule
        self._number, self._function = number, function
        self._waiting = schedule.waiting
        self._failed_launches = session.failed_launches
        # The pass that is running, and the number of failures that the report had before it.
        self._began: tuple[GraphCall, int] | None = None
        # Outputs that came out as one object: each with its form, and the judgement that waits.
        self._merged: list[tuple[TensorWeakRef, Form]] = []
        self._postponed: tuple[PassComparison, Comparison, GraphOutputs] | None = None
        self._forward: _WaitingForward | None = None
        self._has_wrong_values = False
        self._own_gradients: set[str] = set()  # of leaves that are no parameters
        self._excuse: str | None = None  # why the backward may rightly differ from eager's
        self._started = time.perf_counter()
        # Once the pass has been compared or skipped: why not in full, and the share that has been.
        self._outcome: tuple[SkipReason | None, float] | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the pass that is running has been compared, or never can be."""
        gap = self._outcome[0] if self._outcome else SkipReason(Reason.GRAPH_MEMORY)
        return gap is None or gap.kind is not Reason.GRAPH_MEMORY

    def abandon(self) -> None:
        self._forward = self._postponed = None

    def look_at_merged(self) -> None:
        for merged in self._merged:
            self._look_at(*merged)

    def _look_at(self, output: TensorWeakRef, form: Form) -> None:
        """That a view is the very object of its base does harm once one is reshaped in place."""
        postponed, tensor = self._postponed, output()
        if postponed is None or tensor is None or self._session.is_closed:
            return
        try:
            with unobserved():  # not `isolated`: at exit, this thread may hold the session's lock
                if Form.of(tensor) != form:
                    self._postponed = None
                    self._began = postponed[0].call, len(self._session.report.failures)
                    self._schedule.has_failed |= self._fails(*postponed)
                    self._keep_surroundings()
        except Exception as error:
            self.skipped(swallowed("looking into outputs that are one object", error))

    def skipped(self, reason: SkipReason) -> None:
        if self.current and (log := self.current.log):
            log.on_full = log.on_write = None  # it was cut short, and they lead back to the log
        self.current, self._outcome = None, (reason, 0.0)
        self._schedule.closed |= reason.kind in _LASTING
        self._session.skip(self._schedule.record, reason)

    def before(self, inputs: Mapping[str, Any], context: PassContext) -> None:
        self._waiting.make_way_for(self._schedule)
        allowance = self._waiting.allowance(main_device(inputs.values()))
        call = GraphCall.capture(inputs, allowance, whole=self._subject.graph.reads_beyond_views)
        self._own_gradients = {
            GRADIENT + name for name in call.leaves if type(inputs[name]) is Tensor
        }
        self._begin(isolated(lambda: self._prepare_forward(call), call.devices), context)

    def after(
        self, values: Mapping[str, Any], context: PassContext, node: BackwardNode | None
    ) -> None:
        if (forward := self.current) is None:
            return
        call = forward.call
        if node and not forward.eager.error:
            _by_number(self._session).setdefault(node.function._aot_id, set()).add(self._schedule)
            with unobserved():
                live = flattened(values)
            borrowed = WeakTensors({name: live[INPUT + name] for name in call.borrowed})
            anchors = forward if forward.is_anchored else None
            self._forward = _WaitingForward(
                call, node, anchors, WriteWatch(values), borrowed, _has_own_hooks()
            )
        self._session.count_compared(self._schedule.record, self._number)
        try:
            isolated(lambda: self._judge_forward(forward, values, context), call.devices)
        except Skip as skip:
            if forward.is_anchored and not isinstance(skip, _Explained):
                self._forward = None  # its anchors are incomplete
            raise

    def before_backward(self, backward: BackwardPass, context: PassContext) -> None:
        if not self._waiting.take(self) or (forward := self._forward) is None:
            return
        self._started = time.perf_counter()
        if not backward.is_retained:
            self._forward = None
        call, anchors = self._backward_call(forward, backward.tangents()), forward.anchors
        written = forward.writes.changed()
        self._excuse = _HOOKS if forward.has_hooks else None
        if written:
            self._excuse = f"{written[0]} was written to between forward and backward"
        if anchors and backward.is_retained:
            anchors = anchors.again()
        self._begin(isolated(lambda: self._prepare_backward(call, anchors), call.devices), context)

    def after_backward(self, backward: BackwardPass, context: PassContext) -> None:
        if (comparison := self.current) is not None:
            gradients = backward.gradients()
            devices = comparison.call.devices
            isolated(lambda: self._judge_backward(comparison, gradients, context), devices)

    def end(self, context: PassContext, has_raised: bool) -> None:
        if has_raised and self.current:
            self.skipped(SkipReason(Reason.GRAPH_RAISED))
        outcome, self._outcome, self.current = self._outcome, None, None
        if outcome:
            self._record_coverage(_way(context), context.wrapper, *outcome)
            for number in sorted(self._subject.graph.inlined):
                self._compare_inlined(number)
            self._schedule.pay_for_comparison(self._number, time.perf_counter() - self._started)
        if self._forward:
            self._waiting.add(self, self._schedule, self._forward.nbytes)
        elif postponed := self._postponed:
            size = bytes_of(postponed[0].call.arguments.values()) + postponed[0].nbytes
            self._waiting.add(self, self._schedule, size)
        self._keep_surroundings()

    def _keep_surroundings(self) -> None:
        """Saves Dynamo's graph beside the dump of each failure of this pass, kernels' included."""
        began, self._began, subject = self._began, None, self._subject
        if began and (new := self._session.report.failures[began[1] :]):
            with unobserved():
                keep(self._session, new, subject.graph, began[0], subject.compiler)

    def _compare_inlined(self, number: int) -> None:
        """For compiled autograd's graph, which starts from a backward that AOTAutograd has made."""
        session = self._session
        if not (schedules := _by_number(session).get(number)):
            session.expect(f"backward inlined in {self._subject.name}", _INLINED)
        for schedule in list(schedules or ()):
            if BACKWARD not in schedule.wrappers:
                name = f"{BACKWARD} of {schedule.record.name}"
                schedule.wrappers[BACKWARD] = session.expect(name, _INLINED)
            if not (schedule.wrappers[BACKWARD].compared or schedule.has_failed):
                for call in self._waiting.calls_of(schedule)[-1:]:
                    call.compare_handed_over()

    def compare_handed_over(self) -> None:
        """Compares the backward that compiled autograd was given for this call with eager's.

        The real tangents are inside compiled autograd's graph, so both run on random ones.
        """
        if not self._waiting.take(self) or (forward := self._forward) is None:
            return
        self._forward = None
        try:
            isolated(lambda: self._judge_handed_over(forward), forward.call.devices)
        except Exception as error:
            self.skipped(swallowed("comparing a backward that was handed over", error))
        if self._outcome:
            self._record_coverage(BACKWARD, None, *self._outcome)
        self._keep_surroundings()

    def _judge_handed_over(self, forward: _WaitingForward) -> None:
        call = self._backward_call(forward, forward.node.made_up_tangents())
        comparison = self._prepare_backward(call, forward.anchors)
        self._began = call, len(self._session.report.failures)
        with post_grad.with_eager_backward(forward.node.function):
            run = call.trace(self._function)
            if run.error:
                raise Skip(Reason.GRADIENTS, run.error)
            found = comparison.of_stage(comparison.eager, run)[0]
            suspect = (comparison, found) if found.is_wrong else self._widened(comparison, None)
        self._conclude(BACKWARD, found, suspect, run.outcome, None)

    def _backward_call(self, forward: _WaitingForward, tangents: Mapping[str, Tensor]) -> GraphCall:
        call = forward.call
        if not forward.borrowed.is_unchanged():
            raise Skip(Reason.GRADIENTS, "a parameter changed between forward and backward")
        if any(not call.interior.isdisjoint(names) for names in call.merged(call.arguments)):
            raise Skip(Reason.GRADIENTS, "the graph writes to inputs that share a storage")
        if self._has_wrong_values:
            raise Skip(Reason.GRADIENTS, "the forward is wrong already")
        return dataclasses.replace(
            call,
            backward_autocast=autocast_now(call.devices),
            max_bytes=self._waiting.allowance(main_device(call.arguments.values())),
        ).with_tangents(tangents)

    def _begin(self, comparison: PassComparison, context: PassContext) -> None:
        self.current, context.is_compared = comparison, True
        self._began = comparison.call, len(self._session.report.failures)
        context.rejection = comparison.eager.error
        if comparison.log is not None:
            context.logs.append(comparison.log)

    def _prepare_forward(self, call: GraphCall) -> PassComparison:
        eager = self._schedule.eager.of(call)
        call = call.writing(self._schedule.eager.written, self._uncovered(call, eager))
        if call.lost and not needs_anchors(eager):
            raise Skip(Reason.GRAPH_MEMORY)
        unseen = {INPUT + name for name in call.borrowed - call.lost}
        labels = [label for label in eager.outcome.values if label not in unseen]
        has_backward = call.grad_enabled and bool(call.leaves or call.interior)
        scope = scope_of(self._session.settings, call, labels, is_first_call=self._number == 1)
        return PassComparison(call, eager, scope, has_backward=has_backward)

    def _prepare_backward(self, call: GraphCall, anchors: PassComparison | None) -> PassComparison:
        eager = self._schedule.eager.of(call)
        labels = [label for label in eager.outcome.values if label.startswith(GRADIENT)]
        scope = scope_of(self._session.settings, call, labels, is_first_call=self._number == 1)
        return PassComparison(call, eager, scope, anchors)

    def _uncovered(self, call: GraphCall, eager: Run) -> Iterator[set[str]]:
        """For each result that no call has compared yet, the inputs that it is computed from."""
        flow, lacking = Dataflow(eager.trace, call.values), self._schedule.lacking(FORWARD)
        for view in flow.outputs.values():
            nodes = flow.needed([view.value])
            if lacking is None or any(node.index in lacking for node in nodes):
                yield {name.removesuffix("_storage") for node in nodes for name in node.reads}

    def _record_coverage(
        self, way: str, wrapper: GraphRecord | None, gap: SkipReason | None, share: float
    ) -> None:
        """Tells the report whether this pass now counts as compared with eager."""
        name, wrappers = self._subject.name, self._schedule.wrappers
        if wrapper:
            wrappers[way] = wrapper
        elif gap and way not in wrappers:
            # With no wrapper to stand for it, the pass needs a record of its own.
            wrappers[way] = self._session.graph(name if way == FORWARD else f"{way} of {name}")
        if way in wrappers:
            self._session.cover(wrappers[way], name, gap, share)

    def _judge_forward(
        self, forward: PassComparison, values: Mapping[str, Any], context: PassContext
    ) -> None:
        actual = GraphOutputs.of(values)
        for note in _notes_on(forward.eager, actual):
            self._session.note(self._subject.name, note)
        # A dropout that is switched off returns its very input in eager, which torch does not
        # promise, and a copy by design when it is traced.
        if loose := self._subject.graph.returned_dropouts:
            lost = {pair for pair in forward.eager.outcome.aliases if not loose.isdisjoint(pair)}
            actual = dataclasses.replace(actual, aliases=actual.aliases | lost)
        found = forward.finish(actual)
        merged = tuple(d for d in found.differences if d.kind is DifferenceKind.IDENTITY)
        if merged:
            self._postpone(forward, Comparison(merged), actual, values)
            others = tuple(d for d in found.differences if d.kind is not DifferenceKind.IDENTITY)
            found = dataclasses.replace(found, differences=others)
        self._judge(forward, found, actual, context)

    def _postpone(
        self,
        forward: PassComparison,
        found: Comparison,
        actual: GraphOutputs,
        values: Mapping[str, Any],
    ) -> None:
        """Any no-op view of an output may come out so, and few programs can tell."""
        for difference in found.differences:
            self._session.note(self._subject.name, f"IS NO VIEW: {difference.describe()}")
            tensor = values[difference.label]
            self._merged.append((TensorWeakRef(tensor), Form.of(tensor)))
            # This keeps us alive with the tensor. At exit it runs while torch still has its ops.
            weakref.finalize(tensor, self._look_at, *self._merged[-1])
        # Its values are eager's, so the program's own need not be held.
        alike = dataclasses.replace(forward.eager.outcome, identical=actual.identical)
        self._postponed = forward, found, alike
        self._waiting.watching.add(self)

    def _judge_backward(
        self, backward: PassComparison, found: Mapping[str, Tensor | None], context: PassContext
    ) -> None:
        values = GraphOutputs.of(found).values
        # Autograd gives a parameter's `.grad` the parameter's own strides, whatever arrives.
        own = GraphOutputs({label: values[label] for label in self._own_gradients & values.keys()})
        for note in _notes_on(backward.eager, own):
            self._session.note(self._subject.name, note)
        absent = tuple(label for label, gradient in found.items() if gradient is None)
        for label, expected in backward.eager.outcome.values.items():
            if label in absent or label.startswith(tuple(f"{own}__" for own in absent)):
                values[label] = torch.zeros(
                    expected.shape, dtype=expected.dtype, device=expected.device
                )
        actual = GraphOutputs(values)
        self._judge(backward, backward.finish(actual), actual, context)

    def _judge(
        self,
        comparison: PassComparison,
        found: Comparison,
        actual: GraphOutputs,
        context: PassContext,
    ) -> None:
        if found.rejection and _NO_KERNEL.search(found.rejection[0]):
            raise Skip(Reason.NO_REFERENCE, found.rejection[0])
        compiled = context.wrapper and context.compiled and context.compiled()
        suspect = (comparison, found) if found.is_wrong else None
        if compiled and not suspect:
            suspect = self._widened(comparison, compiled)
        self._conclude(_way(context), found, suspect, actual, compiled)

    def _widened(self, comparison: PassComparison, compiled: Any) -> _Suspect | None:
        """Once for each pass: what is wrong with its post-grad graph in a wider type."""
        way = BACKWARD if comparison.call.tangents else FORWARD
        if self._subject.compiler.freezes or way in self._schedule.widened:
            return None
        self._schedule.widened.add(way)
        return check_passes(comparison, self._subject.graph, self._function, compiled)

    def _conclude(
        self,
        way: str,
        found: Comparison,
        suspect: _Suspect | None,
        actual: GraphOutputs,
        compiled: Any,
    ) -> None:
        session, schedule, caches = self._session, self._schedule, self._subject.compiler.caches
        if suspect and self._fails(*suspect, actual, compiled):
            schedule.has_failed, self._outcome = True, (None, 0.0)
            return
        if found.undecided:
            raise Skip(Reason.UNDECIDED, found.undecided)
        share = schedule.add_coverage(way, found.lacking, found.total)
        if found.gap and len(found.lacking) == found.total:
            raise Skip(Reason.GRAPH_RANDOM if found.gap == PARTLY_RANDOM else found.gap)
        self._outcome = found.gap if share < 1 else None, share
        if way == FORWARD and compiled and (stale := caches.take_plain_difference(compiled)):
            name, is_fresh = self._subject.name, caches.hit is None
            finding = stale_plain_entry(name, self._number, stale, is_fresh=is_fresh)
            session.publish(finding.as_failure())
        else:
            session.count_pass(schedule.record, found.ill_conditioned)

    def _fails(
        self,
        comparison: PassComparison,
        found: Comparison,
        actual: GraphOutputs,
        compiled: Any = None,
    ) -> bool:
        """Looks into a difference. It counts as undecided meanwhile, in case the job is killed."""
        undecided = SkipReason(Reason.UNDECIDED, found.headline)
        try:
            with self._session.suspecting(self._schedule.record, undecided):
                return self._blame(comparison, found, actual, compiled)
        except _Explained:
            self._schedule.has_failed = True
            raise
        except Exception as error:
            reason = swallowed("looking into a difference", error)
            raise Skip(Reason.UNDECIDED, f"{found.headline}; then: {reason}") from None

    def _blame(
        self, comparison: PassComparison, found: Comparison, actual: GraphOutputs, compiled: Any
    ) -> bool:
        subject, session = self._subject, self._session
        kernel_failed = session.failed_launches > self._failed_launches
        with session.diagnosing() as has_time:
            bisector = PassBisector(subject.compiler, comparison, actual, found, compiled, has_time)
            if (blame := bisector.blame(kernel_failed=kernel_failed)) is None:
                return False
            if blame.stage in (None, Stage.CODE):  # a wrong stage is wrong whatever else happened
                self._raise_if_explained(comparison, kernel_failed)
            # A decomposition stands for one of eager's kernels, whose scalar and vector code may
            # themselves give different zeros, as in softshrink. Nor does a graph that only raises
            # in eager show that a pass changed them.
            by_a_pass = blame.stage not in (None, Stage.CODE, Stage.AOT) and not blame.error
            if found.only_zero_signs and not by_a_pass:
                return False
            blame = dataclasses.replace(blame, workaround=bisector.workaround(blame))
        self._has_wrong_values = any(d.kind is DifferenceKind.VALUES for d in found.differences)
        call, eager = comparison.call, comparison.eager
        wrong = WrongCall(
            subject.name, subject.graph, self._number, call, eager, actual, found, blame
        )
        wrong.report(session, self._schedule.failures, subject.compiler.changed_options())
        return True

    def _raise_if_explained(self, comparison: PassComparison, kernel_failed: bool) -> None:
        if kernel_failed:
            raise _Explained(Reason.GRAPH_EXPLAINED)
        if self._excuse:  # only the compiled backward has read such values
            raise _Explained(Reason.GRADIENTS, self._excuse)
        if comparison.call.tangents and any(
            f.culprit == REDRAW for f in self._session.report.failures
        ):
            raise _Explained(Reason.GRADIENTS, "checkpointing has recomputed other values")
        if any(log.is_from_twin for log in comparison.logs):  # it may have drawn other numbers
            self._session.expect(f"call {self._number} of {self._subject.name}", PARTLY_RANDOM)
            raise _Explained(PARTLY_RANDOM)


def _way(context: PassContext) -> str:
    return BACKWARD if context.is_backward else FORWARD


def _by_number(session: Session) -> dict[int, set[CallSchedule]]:
    """The graphs that have a backward, by AOTAutograd's number, which a cached one may share."""
    return session.state_for(_by_number, dict)


def _has_own_hooks() -> bool:
    """Torch's saved-tensor hooks, for checkpointing and offloading, give back what they took."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and not all(
        getattr(hook, "__module__", "").startswith(("torch.utils.", "torch.autograd."))
        for hook in hooks
    )
