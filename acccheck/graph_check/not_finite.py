"""Scans every call of a graph for a NaN or an infinity that eager would not have.

One bad batch can bring it, so it cannot wait for a call that is compared with eager. The compiled
code is never run again to find out. Eager runs from end to end, without anchors: when a scaled
gradient overflows, some value on the way is always infinite on one side only, and harms nothing.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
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
from ..graphs.stage import Stage
from ..graphs.value_log import ValueLog
from ..report.records import FailureKind
from ..session.state import PassContext, Session
from ..trace.graph_recorder import Run, bytes_of
from ..trace.graph_trace import (
    INPUT,
    OUTPUT,
    GraphOutputs,
    TraceStep,
    widened,
    widened_values,
)
from ..trace.subclasses import flattened
from ..verdict.decide import Criteria
from ..verdict.graph_comparison import Comparison, compare
from .anchors.following import with_real_effects
from .beside import BackwardNode, BackwardPass, CallListener
from .blame import Blame, maker_of
from .call_comparison import CallComparison, WeakTensors
from .comparing import CompiledGraph, scope_of
from .failure import WrongCall, kernel_nan
from .schedule import BACKWARD, FORWARD, CallSchedule
from .surroundings import keep

# Under a budget only a few small results are scanned, such as a loss.
_SMALL, _FEW = 4096, 4
# The compiled backward frees each tangent after its last use. Small ones are held until it ends.
_HELD_BYTES = 1 << 20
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

    def __init__(
        self,
        subject: CompiledGraph,
        session: Session,
        schedule: CallSchedule,
        number: int,
        comparison: CallComparison | None,
    ) -> None:
        self._subject, self._session, self._schedule = subject, session, schedule
        self._number, self._comparison = number, comparison
        self._failed_launches = session.failed_launches
        self._inputs = WeakTensors({})
        self._modes: dict[str, Any] = {}
        # During a backward pass. They are None if one is not finite, and empty if they are large.
        self._tangents: dict[str, Tensor] | None = None
        self._used: frozenset[str] = frozenset()
        self._backward_passes = 0

    def skipped(self, reason: SkipReason) -> None:
        self._session.note(self._subject.name, f"{_UNKNOWN}: {reason}")

    def before(self, inputs: Mapping[str, Any], context: PassContext) -> None:
        self._inputs = WeakTensors(inputs)
        devices = [main_device(inputs.values())]
        self._modes = {"grad_enabled": torch.is_grad_enabled(), "autocast": autocast_now(devices)}

    def after(
        self, values: Mapping[str, Any], context: PassContext, node: BackwardNode | None
    ) -> None:
        eager = self._schedule.eager
        written = {INPUT + name for name in eager.written}
        with unobserved():
            flat = flattened({k: v for k, v in values.items() if k not in eager.undefined})
        results = {k: v for k, v in flat.items() if k.startswith(OUTPUT) or k in written}
        self._scan(results, context, {})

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
        self._schedule.count_backward(
            self._number, self._used, self._backward_passes > 0, is_compared
        )
        self._backward_passes += 1
        if self._tangents is not None:
            with unobserved():
                gradients = flattened(backward.gradients())
            self._scan(gradients, context, self._tangents)

    def end(self, context: PassContext, has_raised: bool) -> None:
        self._tangents = None
        if self._comparison is None:  # else that pays for the whole pass
            self._schedule.pay_for_scan(time.perf_counter() - context.started - context.own_time)

    def _extremes(self, values: Mapping[str, Any]) -> dict[str, tuple[float, ...]]:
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

    def _scan(
        self, results: Mapping[str, Any], context: PassContext, tangents: dict[str, Tensor]
    ) -> None:
        session, schedule = self._session, self._schedule
        if schedule.has_failed or session.failed_launches > self._failed_launches:
            return
        kinds = {label: nonfinite_kind(pair) for label, pair in self._extremes(results).items()}
        odd = {label: kind for label, kind in kinds.items() if kind}
        way = BACKWARD if context.is_backward else FORWARD
        # A mask has its infinities at every call, and needs only one look.
        before, schedule.last_scan[way] = schedule.last_scan.get(way), tuple(odd.items())
        made = context.kernel_nan if "nan" in odd.values() else None
        if not (odd and (made or before != schedule.last_scan[way])):
            return
        try:
            call, logs = self._call_as_it_began(context, tangents)
            actual = {label: results[label] for label in odd}
            isolated(lambda: self._ask_eager(call, logs, actual), call.devices)
        except Skip:
            if made is None:
                schedule.ask_for_next_call()
                raise
            schedule.has_failed = True
            labels = [label for label, kind in odd.items() if kind == "nan"]
            finding = kernel_nan(
                self._subject.name, self._number, labels, made, context.is_backward
            )
            session.publish(finding.as_failure())

    def _call_as_it_began(
        self, context: PassContext, tangents: dict[str, Tensor]
    ) -> tuple[GraphCall, list[ValueLog]]:
        if self._comparison and (current := self._comparison.current) and not current.call.lost:
            return current.call, current.logs
        graph, inputs = self._subject.graph, self._inputs.if_unchanged()
        if inputs is None or graph.lists or not self._schedule.eager.can_run_late:
            raise Skip(_NOT_KEPT)
        if context.is_backward and not tangents:
            raise Skip(_NOT_KEPT)
        allowance = self._schedule.waiting.allowance(main_device(inputs.values()))
        call = GraphCall.capture(inputs, allowance, whole=graph.reads_beyond_views)
        backward_autocast = autocast_now(call.devices) if context.is_backward else {}
        call = dataclasses.replace(call, backward_autocast=backward_autocast, **self._modes)
        return call.with_tangents(tangents), []

    def _ask_eager(self, call: GraphCall, logs: list[ValueLog], results: dict[str, Any]) -> None:
        session, eager = self._session, call.run(self._schedule.eager.function)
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
        elif (first := session.report.first_nan()) and first.first_nan:
            first.first_nan.setdefault("in_eager", not session.report.failures)

    def _report(self, call: GraphCall, eager: Run, actual: GraphOutputs, found: Comparison) -> None:
        session, subject, label = self._session, self._subject, found.labels[0]
        known, criteria = (
            len(session.report.failures),
            scope_of(session.settings, call, ()).criteria,
        )
        actual = dataclasses.replace(actual, aliases=eager.outcome.aliases)
        blame = Blame(
            Stage.CODE,
            step=_maker(eager, call, label) or maker_of(eager.trace, label),
            before=eager.trace,
            kind=FailureKind.NOT_FINITE,
            is_rounding=not compare(eager, call.values, actual, criteria, found.labels).differences,
        )
        wrong = WrongCall(
            subject.name, subject.graph, self._number, call, eager, actual, found, blame
        )
        self._schedule.has_failed = True
        wrong.report(session, self._schedule.failures, subject.compiler.changed_options())
        keep(session, session.report.failures[known:], subject.graph, call, subject.compiler)


def _maker(eager: Run, call: GraphCall, label: str) -> TraceStep | None:
    """The first op whose result stops being finite once 16-bit rounding is left out."""
    trace = eager.trace.only([label])
    with ignoring(Skip, RuntimeError):
        wide = widened(trace).intermediates(widened_values(call.values))
        for (step, _, value), (_, _, other) in zip(
            trace.intermediates(call.values), wide, strict=False
        ):
            if isinstance(value, Tensor) and is_finite(value) and not is_finite(other):
                return step
    return None
