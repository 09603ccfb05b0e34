"""Scans every call of a graph for a NaN or an infinity that eager would not have.

One bad batch can bring it, so it cannot wait for a call that is compared with eager. The compiled
code is never run again to find out. Eager runs from end to end, without anchors: when a scaled
gradient overflows, some value on the way is always infinite on one side only, and harms nothing.
"""

from __future__ import annotations

import dataclasses
import time
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import extremes, is_finite, nonfinite_kind
from ..base.copies import has_memory
from ..base.devices import main_device
from ..base.errors import ignoring
from ..base.isolation import isolated, unobserved
from ..base.skips import Reason, Skip, SkipReason
from ..graphs.call import GraphCall, autocast_now
from ..graphs.stage import Rewrite, Stage
from ..graphs.value_log import ValueLog
from ..report.findings import Place
from ..report.records import FailureKind
from ..session.state import KernelNaN, PassContext
from ..trace import graph_trace
from ..trace.graph_recorder import Run, bytes_of
from ..trace.graph_trace import INPUT, OUTPUT, GraphOutputs, TraceStep
from ..trace.subclasses import flattened
from ..verdict.decide import Criteria
from ..verdict.graph_comparison import Comparison, DifferenceKind, compare
from .anchors.following import with_real_effects
from .beside import BackwardNode, BackwardPass, CallListener, Values
from .blame import Blame, maker_of
from .call_comparison import CallComparison, WeakTensors
from .comparing import scope_of
from .failure import WrongCall, report_without_dump
from .schedule import CallSchedule

# Under a budget only a few small results are scanned, such as a loss.
_SMALL, _FEW = 4096, 4
# The compiled backward frees each tangent after its last use. Small ones are held until it ends.
_HELD_BYTES = 1 << 20
_KIND = FailureKind.NOT_FINITE
_NOT_ROUNDING = "Rounding does not explain it: suspect a pass of the compiler."
_UNKNOWN = "gave a NaN or an infinity, and whether eager would is not known"
_NOT_KEPT = SkipReason(
    None, "its inputs, draws or effects were not kept. The next call is compared"
)


class ResultScan(CallListener):
    """Looks at the results of each pass of one call, and at the tangents of its backward.

    If other results are not finite than in the pass before, or a launch has made a NaN that its
    slice lacks, eager is asked. It runs on the copies of a compared call, or else on the caller's
    inputs if those are still alive and unchanged; they are held only weakly. Where eager cannot be
    asked, such a launch is the evidence. Without one the answer is unknown, and the log says so.

    The schedule hears from here which outputs have a gradient in each backward pass.
    """

    needs_inputs = False

    def __init__(self, schedule: CallSchedule, number: int, other: CallComparison | None) -> None:
        """`other` is the listener that compares this call with eager, if it is compared."""
        self._schedule, self._number, self._comparison = schedule, number, other
        self._session, self._subject = schedule.session, schedule.subject
        self._failed_launches = self._session.failed_launches
        self._inputs = WeakTensors({})
        self._modes: dict[str, Any] = {}
        # During a backward pass. They are None if one is not finite, and empty if they are large.
        self._tangents: dict[str, Tensor] | None = None
        self._used: frozenset[str] = frozenset()
        self._has_had_backward = False

    def skipped(self, reason: SkipReason) -> None:
        self._session.note(self._subject.name, f"{_UNKNOWN}: {reason}")

    def before(self, inputs: Values, context: PassContext) -> None:
        self._inputs = WeakTensors(inputs)
        devices = [main_device(inputs.values())]
        self._modes = {"grad_enabled": torch.is_grad_enabled(), "autocast": autocast_now(devices)}

    def after(self, values: Values, context: PassContext, node: BackwardNode | None) -> None:
        eager = self._schedule.eager
        written = {INPUT + name for name in eager.written}
        with unobserved():
            flat = flattened({k: v for k, v in values.items() if k not in eager.undefined})
        results = {k: v for k, v in flat.items() if k.startswith(OUTPUT) or k in written}
        self._scan(results, context)

    def before_backward(self, backward: BackwardPass, context: PassContext) -> None:
        self._tangents, self._used = None, frozenset()
        with ignoring(Skip):  # a comparison of this pass says why it has no tangents
            tangents = backward.tangents()
            ranges = self._extremes(tangents)
            odd = {label for label, pair in ranges.items() if nonfinite_kind(pair)}
            self._used = frozenset(k for k in tangents if k not in odd and any(ranges.get(k, [1])))
            is_small = bytes_of(flattened(tangents).values()) <= _HELD_BYTES
            self._tangents = None if odd else tangents if is_small else {}

    def after_backward(self, backward: BackwardPass, context: PassContext) -> None:
        is_compared = self._comparison is not None and self._comparison.is_settled
        kind = self._used, self._has_had_backward
        self._has_had_backward = True
        self._schedule.count_backward(self._number, kind, is_compared)
        if self._tangents is not None:
            with unobserved():
                gradients = flattened(backward.gradients())
            self._scan(gradients, context)

    def end(self, context: PassContext, has_raised: bool) -> None:
        self._tangents = None
        if self._comparison is None:  # else that pays for the whole pass
            self._schedule.pay_for_scan(time.perf_counter() - context.started - context.own_time)

    def _extremes(self, values: Values) -> dict[str, tuple[float, ...]]:
        floats = [
            (label, value)
            for label, value in values.items()
            if type(value) in (Tensor, torch.nn.Parameter) and value.is_floating_point()
            if has_memory(value) and not value.is_nested
            if not torch._C._functorch.is_functorch_wrapped_tensor(value)
        ]
        if self._session.settings.budget is not None:
            floats = [pair for pair in floats if pair[1].numel() <= _SMALL][:_FEW]
        with unobserved():
            found = extremes([value for _, value in floats])
        return {label: pair for (label, _), pair in zip(floats, found, strict=True)}

    def _scan(self, results: Values, context: PassContext) -> None:
        schedule = self._schedule
        if schedule.has_failed or self._session.failed_launches > self._failed_launches:
            return
        kinds = {label: nonfinite_kind(pair) for label, pair in self._extremes(results).items()}
        odd = {label: kind for label, kind in kinds.items() if kind}
        history = schedule.backward if context.is_backward else schedule.forward
        # A mask has its infinities at every call, and needs only one look.
        before, history.last_scan = history.last_scan, tuple(odd.items())
        made = context.kernel_nan if "nan" in odd.values() else None
        if not (odd and (made or before != history.last_scan)):
            return
        try:
            call, logs = self._call_as_it_began(context)
            actual = {label: results[label] for label in odd}
            isolated(lambda: self._ask_eager(call, logs, actual), call.devices)
        except Skip:
            if made is None:
                schedule.wants_next_call = True
                raise
            self._report_launch(made, [k for k in odd if odd[k] == "nan"], context.is_backward)

    def _call_as_it_began(self, context: PassContext) -> tuple[GraphCall, list[ValueLog]]:
        if self._comparison and (current := self._comparison.current) and not current.call.lost:
            return current.call, current.logs
        graph, inputs = self._subject.graph, self._inputs.if_unchanged()
        can_run = not graph.lists and self._schedule.eager.can_run_late
        if inputs is None or not can_run or (context.is_backward and not self._tangents):
            raise Skip(_NOT_KEPT)
        call = self._schedule.waiting.capture(graph, inputs)
        backward_autocast = autocast_now(call.devices) if context.is_backward else {}
        call = dataclasses.replace(call, backward_autocast=backward_autocast, **self._modes)
        return call.with_tangents(self._tangents or {}), []

    def _ask_eager(self, call: GraphCall, logs: list[ValueLog], results: Values) -> None:
        report, eager = self._session.report, call.run(self._schedule.eager.function)
        if eager.error:
            raise Skip(Reason.NO_REFERENCE, eager.error)
        if logs:
            eager = with_real_effects(eager, call.values, ValueLog.joined(logs))
        elif eager.trace.written - call.written:
            raise Skip(_NOT_KEPT)  # only the backward writes
        actual = GraphOutputs.of(results)
        labels = [label for label in actual.values if label in eager.outcome.values]
        if eager.random.intersection(labels):
            raise Skip(_NOT_KEPT)
        criteria = Criteria(max_bytes=call.max_bytes, sampling=False)
        if found := compare(eager, call.values, actual, criteria, labels).not_finite:
            self._report(call, eager, actual, Comparison(found))
        elif (first := report.first_nan()) and first.first_nan:
            first.first_nan.setdefault("in_eager", not report.failures)

    def _report(self, call: GraphCall, eager: Run, actual: GraphOutputs, found: Comparison) -> None:
        criteria, label = scope_of(self._session.settings, call, ()).criteria, found.labels[0]
        actual = dataclasses.replace(actual, aliases=eager.outcome.aliases)
        legal = not compare(eager, call.values, actual, criteria, found.labels).differences
        note = _legal_rounding(graph_trace.has_halves(eager.trace)) if legal else _NOT_ROUNDING
        step = _maker(eager, call, label) or maker_of(eager.trace, label)
        op = Rewrite(str(step.op)) if step else None
        blame = Blame(Stage.CODE, op, step, eager.trace, kind=_KIND, note=note, is_rounding=legal)
        self._schedule.has_failed = True
        wrong = WrongCall(self._number, call, eager, actual, found, blame)
        wrong.report_for(self._session, self._subject, self._schedule.failures)

    def _report_launch(self, made: KernelNaN, labels: list[str], is_backward: bool) -> None:
        """For a call that eager cannot repeat. The kernel has passed, so there is no dump."""
        self._schedule.has_failed = True
        cause = _legal_rounding(made.has_halves)
        report_without_dump(
            self._session,
            _KIND,
            self._subject.name,
            f"{made.kernel} made a NaN where eager's ops give a number from the same inputs",
            invocation=self._number,
            differences=[f"{label} has a NaN" for label in labels],
            place=Place(made.source, backward=is_backward),
            ops=[made.op] if made.op else [],
            culprit=made.op,
            notes=[cause],
            details={"kinds": [DifferenceKind.NOT_FINITE.name], "cause": cause, "is_legal": True},
        )


def _maker(eager: Run, call: GraphCall, label: str) -> TraceStep | None:
    """The step of the first op whose result stops being finite once 16-bit rounding is left out."""
    trace = eager.trace.only([label])
    with ignoring(Skip, RuntimeError):
        wide = graph_trace.widened(trace).intermediates(graph_trace.widened_values(call.values))
        pairs = zip(trace.intermediates(call.values), wide, strict=False)
        for (step, _, value), (_, _, other) in pairs:
            if isinstance(value, Tensor) and is_finite(value) and not is_finite(other):
                return step
    return None


def _legal_rounding(has_halves: bool) -> str:
    cause = "The cause is a legal rounding of that op's input, not a miscompile."
    skipped = (
        " Kernels skip eager's 16-bit roundings unless TORCHINDUCTOR_EMULATE_PRECISION_CASTS=1;"
        " acccheck.explain tries whether that helps."
    )
    return cause + skipped * has_halves
