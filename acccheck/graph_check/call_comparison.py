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
from ..base.guard import swallowed
from ..base.isolation import isolated, unobserved
from ..base.skips import PARTLY_RANDOM, Reason, Skip, SkipReason
from ..graphs.call import GraphCall, autocast_now
from ..graphs.stage import Stage
from ..inductor import post_grad
from ..inductor.caches import AOT_CACHE
from ..report.records import FailureKind
from ..session.state import PassContext, Session
from ..trace.dataflow import Dataflow
from ..trace.graph_recorder import Run, bytes_of
from ..trace.graph_trace import GRADIENT, INPUT, Form, GraphOutputs
from ..trace.subclasses import flattened
from ..verdict.graph_comparison import Comparison, DifferenceKind
from .beside import BackwardNode, BackwardPass, CallListener, Values
from .blame import NO_CACHES, PassBisector, maker_of, stale_entry_in
from .comparing import PassComparison, check_passes, needs_anchors, scope_of
from .failure import REDRAW, WrongCall, keep_surroundings, report_without_dump
from .schedule import CallSchedule


class WriteWatch:
    """Notices writes to a call's inputs and outputs between its forward and its backward.

    A write through `.data` or `.numpy()` bumps no version counter, so autograd lets it pass, and
    the compiled backward reads the new values. The eager run repeats the forward and never sees
    that write, so the two may differ with no bug anywhere. This keeps none of the tensors alive.
    """

    def __init__(self, values: Values) -> None:
        with unobserved():
            self._watched = {k: _Watched(v) for k, v in flattened(values).items() if has_memory(v)}

    def changed(self) -> list[str]:
        with unobserved():
            return [label for label, watched in self._watched.items() if watched.has_changed()]


class WeakTensors:
    """Holds values by name without keeping a tensor alive, and knows if one was written to."""

    def __init__(self, values: Values) -> None:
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
        value: Any = actual.values.get(label)
        if not label.startswith(INPUT) and _has_other_strides(value, expected):
            step = maker_of(eager.trace, label)
            line = f", from {step.origin.source}," if step and step.origin.source else ""
            strides = f"{value.stride()}, and {expected.stride()} in eager"
            yield f"HAS OTHER STRIDES: {label}{line} has the strides {strides}"


def _has_other_strides(value: Any, expected: Tensor) -> bool:
    if not (has_memory(value) and has_memory(expected) and expected.numel()):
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


# A comparison, and the differences that it has found and that have yet to be looked into.
_Suspect = tuple[PassComparison, Comparison]


class _Explained(Skip):
    """A difference from eager has a known cause outside the graph, so it is not undecided."""


def _has_own_hooks() -> bool:
    """Torch's saved-tensor hooks, for checkpointing and offloading, give back what they took."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) or ()
    modules = (getattr(hook, "__module__", "") for hook in hooks)
    return not all(module.startswith(("torch.utils.", "torch.autograd.")) for module in modules)


@dataclasses.dataclass
class _WaitingForward:
    """What a compared forward pass leaves for its backward."""

    call: GraphCall
    node: BackwardNode
    anchors: PassComparison | None  # None if the graph is small enough to be run whole
    writes: WriteWatch
    borrowed: WeakTensors
    has_hooks: bool = dataclasses.field(default_factory=_has_own_hooks)


class CallComparison(CallListener):
    """Compares the forward pass of one call, and each of its backward passes, with eager.

    Before a pass it copies what the pass starts from and records Dynamo's graph on the copies.
    After it, it judges the real results, and looks for the guilty stage if they are wrong. Between
    the forward and the backward it waits in the session's `WaitingCalls`, holding only copies and
    the memory of borrowed inputs.
    """

    def __init__(self, schedule: CallSchedule, number: int, function: Callable[..., Any]) -> None:
        self.current: PassComparison | None = None  # of the pass that is running
        self._schedule, self._number, self._function = schedule, number, function
        self._session, self._subject = schedule.session, schedule.subject
        self._waiting = schedule.waiting
        self._history = schedule.forward  # and from its first backward pass on, the backward's
        self._failed_launches = self._session.failed_launches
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

    def skipped(self, reason: SkipReason) -> None:
        if self.current:
            self.current.stop()
        self.current, self._outcome = None, (reason, 0.0)
        self._schedule.closed |= reason.kind in _LASTING
        self._session.skip(self._schedule.record, reason)

    # The forward pass.

    def before(self, inputs: Values, context: PassContext) -> None:
        self._waiting.make_way_for(self._schedule)
        call = self._waiting.capture(self._subject.graph, inputs)
        self._own_gradients = {GRADIENT + k for k in call.leaves if type(inputs[k]) is Tensor}
        self._begin(isolated(lambda: self._prepare_forward(call), call.devices), context)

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

    def _uncovered(self, call: GraphCall, eager: Run) -> Iterator[set[str]]:
        """For each result that no call has compared yet, the inputs that it is computed from."""
        flow, lacking = Dataflow(eager.trace, call.values), self._history.lacking
        for view in flow.outputs.values():
            nodes = flow.needed([view.value])
            if lacking is None or any(node.index in lacking for node in nodes):
                yield {name.removesuffix("_storage") for node in nodes for name in node.reads}

    def after(self, values: Values, context: PassContext, node: BackwardNode | None) -> None:
        if (forward := self.current) is None:
            return
        call = forward.call
        if node and not forward.eager.error:
            _by_number(self._session).setdefault(node.function._aot_id, set()).add(self._schedule)
            with unobserved():
                live = flattened(values)
            borrowed = WeakTensors({name: live[INPUT + name] for name in call.borrowed})
            anchors = forward if forward.is_anchored else None
            self._forward = _WaitingForward(call, node, anchors, WriteWatch(values), borrowed)
        self._session.count_compared(self._schedule.record, self._number)
        try:
            isolated(lambda: self._judge_forward(forward, values, context), call.devices)
        except Skip as skip:
            if forward.is_anchored and not isinstance(skip, _Explained):
                self._forward = None  # its anchors are incomplete
            raise

    def _judge_forward(self, forward: PassComparison, values: Values, context: PassContext) -> None:
        actual = GraphOutputs.of(values)
        for note in _notes_on(forward.eager, actual):
            self._session.note(self._subject.name, note)
        # A dropout that is switched off returns its very input in eager, which torch does not
        # promise, and a copy by design when it is traced.
        if loose := self._subject.graph.returned_dropouts:
            lost = {pair for pair in forward.eager.outcome.aliases if not loose.isdisjoint(pair)}
            actual = dataclasses.replace(actual, aliases=actual.aliases | lost)
        found = forward.finish(actual)
        # Any no-op view of an output may come out as that very object, and few programs can tell.
        merged = tuple(d for d in found.differences if d.kind is DifferenceKind.IDENTITY)
        for difference in merged:
            self._session.note(self._subject.name, f"IS NO VIEW: {difference.describe()}")
            tensor = values[difference.label]
            self._merged.append((TensorWeakRef(tensor), Form.of(tensor)))
            # This keeps us alive with the tensor. At exit it runs while torch still has its ops.
            weakref.finalize(tensor, self._look_at, *self._merged[-1])
        if merged:
            # Its values are eager's, so the program's own need not be held.
            alike = dataclasses.replace(forward.eager.outcome, identical=actual.identical)
            self._postponed = forward, Comparison(merged), alike
            self._waiting.watching.add(self)
            others = tuple(d for d in found.differences if d.kind is not DifferenceKind.IDENTITY)
            found = dataclasses.replace(found, differences=others)
        self._judge(forward, found, actual, context)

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
                    self._fails(postponed[:2], postponed[2])
        except Exception as error:
            self.skipped(swallowed("looking into outputs that are one object", error))

    # A backward pass.

    def before_backward(self, backward: BackwardPass, context: PassContext) -> None:
        if (forward := self._take_forward(keep=backward.is_retained)) is None:
            return
        self._started = time.perf_counter()
        call, anchors = self._backward_call(forward, backward.tangents()), forward.anchors
        self._excuse = _HOOKS if forward.has_hooks else None
        if written := forward.writes.changed():
            self._excuse = f"{written[0]} was written to between forward and backward"
        if anchors and backward.is_retained:
            anchors = anchors.again()
        self._begin(isolated(lambda: self._prepare_backward(call, anchors), call.devices), context)

    def _take_forward(self, *, keep: bool) -> _WaitingForward | None:
        """None if the call has given way to others. It waits again if `keep` is set."""
        self._history = self._schedule.backward
        if not self._waiting.take(self):
            return None
        forward = self._forward
        if not keep:
            self._forward = None
        return forward

    def _backward_call(self, forward: _WaitingForward, tangents: Mapping[str, Tensor]) -> GraphCall:
        call = forward.call
        if not forward.borrowed.is_unchanged():
            raise Skip(Reason.GRADIENTS, "a parameter changed between forward and backward")
        if any(not call.interior.isdisjoint(names) for names in call.merged(call.arguments)):
            raise Skip(Reason.GRADIENTS, "the graph writes to inputs that share a storage")
        if self._has_wrong_values:
            raise Skip(Reason.GRADIENTS, "the forward is wrong already")
        autocast, allowance = autocast_now(call.devices), self._waiting.allowance(call.arguments)
        call = dataclasses.replace(call, backward_autocast=autocast, max_bytes=allowance)
        return call.with_tangents(tangents)

    def _prepare_backward(self, call: GraphCall, anchors: PassComparison | None) -> PassComparison:
        eager = self._schedule.eager.of(call)
        labels = [label for label in eager.outcome.values if label.startswith(GRADIENT)]
        scope = scope_of(self._session.settings, call, labels, is_first_call=self._number == 1)
        return PassComparison(call, eager, scope, anchors)

    def after_backward(self, backward: BackwardPass, context: PassContext) -> None:
        if (own := self.current) is not None:
            gradients = backward.gradients()
            isolated(lambda: self._judge_backward(own, gradients, context), own.call.devices)

    def _judge_backward(self, current: PassComparison, given: Values, context: PassContext) -> None:
        values = GraphOutputs.of(given).values
        # Autograd gives a parameter's `.grad` the parameter's own strides, whatever arrives.
        own = GraphOutputs({label: values[label] for label in self._own_gradients & values.keys()})
        for note in _notes_on(current.eager, own):
            self._session.note(self._subject.name, note)
        absent = tuple(label for label, gradient in given.items() if gradient is None)
        for label, like in current.eager.outcome.values.items():
            if label in absent or label.startswith(tuple(f"{own}__" for own in absent)):
                values[label] = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        actual = GraphOutputs(values)
        self._judge(current, current.finish(actual), actual, context)

    # A backward that compiled autograd has taken into a graph of its own.

    def _compare_inlined(self, number: int) -> None:
        """For compiled autograd's graph, which starts from a backward that AOTAutograd has made."""
        if not (schedules := _by_number(self._session).get(number)):
            self._session.expect(f"the backward inlined in {self._subject.name}", _INLINED)
        for schedule in list(schedules or ()):
            if (history := schedule.backward).wrapper is None:
                schedule.cover(history, _INLINED)
            if history.wrapper and not (history.wrapper.compared or schedule.has_failed):
                for call in self._waiting.calls_of(schedule)[-1:]:
                    call.compare_handed_over()

    def compare_handed_over(self) -> None:
        """Compares the backward that compiled autograd was given for this call with eager's.

        The real tangents are inside compiled autograd's graph, so both run on random ones.
        """
        if (forward := self._take_forward(keep=False)) is None:
            return
        try:
            isolated(lambda: self._judge_handed_over(forward), forward.call.devices)
        except Exception as error:
            self.skipped(swallowed("comparing a backward that was handed over", error))
        if self._outcome:
            self._schedule.cover(self._history, *self._outcome)

    def _judge_handed_over(self, forward: _WaitingForward) -> None:
        call = self._backward_call(forward, forward.node.made_up_tangents())
        comparison = self._prepare_backward(call, forward.anchors)
        with post_grad.with_eager_backward(forward.node.function):
            run = call.trace(self._function)
            if run.error:
                raise Skip(Reason.GRADIENTS, run.error)
            found = comparison.of_stage(comparison.eager, run)[0]
            suspect = (comparison, found) if found.is_wrong else self._widened(comparison, None)
        self._conclude(found, suspect, run.outcome, None)

    # Either pass.

    def _begin(self, comparison: PassComparison, context: PassContext) -> None:
        self.current, context.is_compared = comparison, True
        self._began = comparison.call, len(self._session.report.failures)
        context.rejection = comparison.eager.error
        if comparison.log is not None:
            context.logs.append(comparison.log)

    def end(self, context: PassContext, has_raised: bool) -> None:
        if has_raised and self.current:
            self.skipped(SkipReason(Reason.GRAPH_RAISED))
        outcome, began = self._outcome, self._began
        self._outcome = self._began = self.current = None
        if outcome:
            self._history.wrapper = context.wrapper or self._history.wrapper
            self._schedule.cover(self._history, *outcome)
            for number in sorted(self._subject.graph.inlined):
                self._compare_inlined(number)
            self._schedule.pay_for_comparison(self._number, time.perf_counter() - self._started)
        if self._forward:
            self._wait(self._forward.call, self._forward.anchors)
        elif self._postponed:
            self._wait(self._postponed[0].call, self._postponed[0])
        if began and (new := self._session.report.failures[began[1] :]):
            with unobserved():  # for the kernels that have failed in this pass
                keep_surroundings(self._session, new, self._subject, began[0])

    def _wait(self, call: GraphCall, comparison: PassComparison | None) -> None:
        copies = bytes_of([v for k, v in call.arguments.items() if k not in call.borrowed])
        self._waiting.add(self, self._schedule, copies + (comparison.nbytes if comparison else 0))

    def _judge(
        self, current: PassComparison, found: Comparison, actual: GraphOutputs, context: PassContext
    ) -> None:
        if found.rejection and _NO_KERNEL.search(found.rejection[0]):
            raise Skip(Reason.NO_REFERENCE, found.rejection[0])
        # Inductor's object for the wrapper that ran, if one did.
        compiled = context.wrapper and context.compiled and context.compiled()
        suspect = (current, found) if found.is_wrong else None
        if compiled and not suspect:
            suspect = self._widened(current, compiled)
        self._conclude(found, suspect, actual, compiled)

    def _widened(self, comparison: PassComparison, compiled: Any) -> _Suspect | None:
        """Once for each pass: what is wrong with its post-grad graph in a wider type."""
        if self._subject.compiler.freezes or self._history.is_widened:
            return None
        self._history.is_widened = True
        return check_passes(comparison, self._subject.graph, self._function, compiled)

    def _conclude(
        self, found: Comparison, suspect: _Suspect | None, actual: GraphOutputs, compiled: Any
    ) -> None:
        schedule, caches = self._schedule, self._subject.compiler.caches
        if suspect and self._fails(suspect, actual, compiled):
            self._outcome = None, 0.0
            return
        if found.undecided:
            raise Skip(Reason.UNDECIDED, found.undecided)
        share = schedule.add_coverage(self._history, found.lacking, found.total)
        if found.gap and len(found.lacking) == found.total:
            raise Skip(Reason.GRAPH_RANDOM if found.gap == PARTLY_RANDOM else found.gap)
        self._outcome = found.gap if share < 1 else None, share
        is_forward = self._history is schedule.forward
        entries = caches.take_plain_entries(compiled) if compiled and is_forward else ()
        if entries and (stale := post_grad.difference_of_all(entries, compiled)):
            self._report_stale_entry(stale)
        else:
            self._session.count_pass(schedule.record, found.ill_conditioned)

    def _report_stale_entry(self, difference: str) -> None:
        """For a graph that is right in this run, and that a run without acccheck would not get."""
        report_without_dump(
            self._session,
            FailureKind.CACHE,
            self._subject.name,
            f"a run without acccheck is served a cached graph that {difference}",
            invocation=self._number,
            culprit=stale_entry_in(AOT_CACHE).name,
            notes=["This run has cache keys of its own, and its graph is right"],
            # Only a fresh compilation has shown that turning the caches off helps.
            setting=None if self._subject.compiler.caches.hit else NO_CACHES.text,
        )

    def _fails(self, suspect: _Suspect, actual: GraphOutputs, compiled: Any = None) -> bool:
        """Looks into a difference. It counts as undecided meanwhile, in case the job is killed."""
        schedule, headline = self._schedule, suspect[1].headline
        try:
            with self._session.suspecting(schedule.record, SkipReason(Reason.UNDECIDED, headline)):
                return self._blame(suspect, actual, compiled)
        except _Explained:
            schedule.has_failed = True
            raise
        except Exception as error:
            reason = swallowed("looking into a difference", error)
            raise Skip(Reason.UNDECIDED, f"{headline}; then: {reason}") from None

    def _blame(self, suspect: _Suspect, actual: GraphOutputs, compiled: Any) -> bool:
        comparison, found = suspect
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
            blame.workaround = bisector.workaround(blame)
        self._has_wrong_values = any(d.kind is DifferenceKind.VALUES for d in found.differences)
        wrong = WrongCall(self._number, comparison.call, comparison.eager, actual, found, blame)
        wrong.report_for(session, subject, self._schedule.failures)
        self._schedule.has_failed = True
        return True

    def _raise_if_explained(self, comparison: PassComparison, kernel_failed: bool) -> None:
        if kernel_failed:
            raise _Explained(Reason.GRAPH_EXPLAINED)
        if self._excuse:  # only the compiled backward has read such values
            raise _Explained(Reason.GRADIENTS, self._excuse)
        culprits = (failure.culprit for failure in self._session.report.failures)
        if comparison.call.tangents and REDRAW in culprits:
            raise _Explained(Reason.GRADIENTS, "checkpointing has recomputed other values")
        if any(log.is_from_twin for log in comparison.logs):  # it may have drawn other numbers
            self._session.expect(f"call {self._number} of {self._subject.name}", PARTLY_RANDOM)
            raise _Explained(PARTLY_RANDOM)


def _by_number(session: Session) -> dict[int, set[CallSchedule]]:
    """The graphs that have a backward, by AOTAutograd's number, which a cached one may share."""
    return session.state_for(_by_number, dict)
