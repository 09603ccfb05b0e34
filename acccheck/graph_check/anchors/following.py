"""Runs the trace of a compiler stage, and logs it as if it were the compiled call.

The same anchored comparison then tells whether that stage is right. Both sides get the same results
of effects: the real call's where those are still at hand, and made-up ones otherwise.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...base.isolation import stop_if_abandoned
from ...base.skips import Reason, Skip
from ...graphs.value_log import Logged, LoggedCall, LoggedDraw, ValueLog
from ...trace import draws, ops
from ...trace.dataflow import Dataflow, FlowNode, View
from ...trace.graph_recorder import Run
from ...trace.graph_trace import Effect, Trace
from .effects import (
    DrawPairing,
    EffectServer,
    distinct_draws,
    made_up,
    made_up_numbers,
    origin_of,
    served_results,
)


class StageRun:
    """Runs a stage's trace node by node, and writes to `log` as a wrapper would.

    The key of each entry is its `View` in `flow`. `served` keeps the results of the effects.
    """

    def __init__(
        self,
        trace: Trace,
        arguments: Mapping[str, Any],
        eager: Trace,
        real_calls: Sequence[LoggedCall],
        max_bytes: int,
    ) -> None:
        self.flow = flow = Dataflow(trace, arguments)
        self.log, source = ValueLog(max_bytes), ValueLog(max_bytes)
        self.served: dict[str, Tensor] = {}
        own = [node.effect for node in flow.live() if node.effect]
        source.calls = [c for c in real_calls if all(v.tensor is not None for v in c.results)]
        source.expected_calls = Counter(call.name for call in source.calls)
        self._server = EffectServer(source, own, flow.forms)
        self._draws = {e.seed: self._made_up(e) for e in distinct_draws(own)}
        self.log.draws.draws += self._draws.values()
        # Pairing tells each draw of eager's threshold, which its numbers then keep clear of.
        eagers = Dataflow(eager, arguments)
        effects = [node.effect for node in eagers.live() if node.effect]
        DrawPairing(self.log.draws, effects, eagers.forms).pairs(is_final=True)
        self.log.expected_calls.update(e.name for e in own if e.name not in draws.KINDS)
        self.log.planned, self.log.is_entered = set(self.log.expected_calls), True

    def run(
        self, labels: Collection[str], is_over: Callable[[], bool] = lambda: False
    ) -> dict[str, Tensor]:
        """These outputs; or none, if `is_over` has said on the way that they are not needed."""
        flow, log = self.flow, self.log
        outputs = {label: flow.outputs[label] for label in labels if label in flow.outputs}
        nodes, kept = flow.live(outputs), {view.value for view in outputs.values()}
        last_reader = {name: node for node in nodes for name in (*node.makes, *node.reads)}
        values, logged, held = dict(flow.given), dict[str, Logged](), 0
        for node in nodes:
            stop_if_abandoned()
            if node.effect:
                values |= self._serve(node, node.effect, values)
            else:
                results = node.run([values[name] for name in node.reads])
                values.update(zip(node.makes, results, strict=True))
            for name in () if node.effect else filter(lambda n: log.accepts(values[n]), node.makes):
                logged[name] = Logged(values[name], View.whole(name), is_own=True)
                if node.is_library:
                    logged[name].sources = [logged[read] for read in node.reads if read in logged]
                log.add(logged[name])
            held += sum(node.sizes)
            for name in {*node.reads, *node.makes} - kept - flow.given.keys():
                if last_reader[name] is node:
                    held -= flow.forms[name].nbytes if name in flow.forms else 0
                    del values[name]
                    logged.pop(name, None)
            if held > log.max_bytes:
                raise Skip(Reason.GRAPH_MEMORY)
            log.end_launch(is_library=node.is_library)
            if is_over():
                return {}
        return {label: view.of(values[view.value]) for label, view in outputs.items()}

    def _made_up(self, effect: Effect) -> LoggedDraw:
        draw = made_up(effect, self.flow.forms[effect.results[0]], "stage")
        names = {effect.results[0]}
        for node in self.flow.nodes:
            if node.op and not names.isdisjoint(node.reads):
                name = ops.base_name(node.op)
                if name not in draws.PLUMBING:
                    draw.keeps_low = name == "lt"
                    break
                names.update(node.makes)
        return draw

    def _serve(
        self, node: FlowNode, effect: Effect, values: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        forms = [self.flow.forms[name] for name in node.makes]
        operands = [view.of(values[view.value]) for view in node.operands]
        real = None
        if effect.name in draws.KINDS:
            tensors = self._draws[effect.seed].results_for(effect, self.flow.forms)
        elif real := self._server.nearest_call(effect, operands):
            self._server.take(effect, real)
            tensors = [value.tensor for value in served_results(effect, real)]
        else:
            seed = node.index if effect.seed is None else len(self.flow.nodes) + effect.seed
            tensors = [made_up_numbers(draws.NORMAL, form, seed, 0, 1) for form in forms]
        results = {k: f.holding(v) for k, f, v in zip(node.makes, forms, tensors, strict=True)}
        self.served |= results
        if effect.name not in draws.KINDS:
            read = [Logged(t, v, is_own=True) for t, v in zip(operands, node.operands, strict=True)]
            made = [Logged(t, View.whole(name), is_own=True) for name, t in results.items()]
            written = real.written if real else ()
            call = LoggedCall(effect.name, read, effect.scalars, made, written, effect.overlaps)
            call.origin = origin_of(effect)
            self.log.add_call(call)
        return results


def with_real_effects(run: Run, arguments: Mapping[str, Any], log: ValueLog) -> Run:
    """The run with the real call's draws and effects in place of stand-ins, if the log has all."""
    if not run.trace.effects or run.trace.guessed_from is not None:
        return run
    flow, served = Dataflow(run.trace, arguments), dict[str, Tensor]()
    nodes, values = flow.live(), dict(flow.given)
    server = EffectServer(log, (node.effect for node in nodes if node.effect), flow.forms)
    for node in nodes:
        if (effect := node.effect) is None:
            values.update(zip(node.makes, node.run([values[k] for k in node.reads]), strict=True))
            continue
        tensors: list[Any] = [None] * len(node.makes)
        operands = [view.of(values[view.value]) for view in node.operands]
        if effect.name in draws.KINDS and (draw := server.draw(effect, is_final=True)):
            tensors = draw.results_for(effect, flow.forms)
        elif server.is_certain(effect) and (call := server.nearest_call(effect, operands)):
            server.take(effect, call)
            tensors = [value.tensor for value in served_results(effect, call)]
        if any(tensor is None for tensor in tensors):
            return run
        served |= {k: flow.forms[k].holding(v) for k, v in zip(node.makes, tensors, strict=True)}
        values |= served
    steps = tuple(dataclasses.replace(step, random=False) for step in run.trace.steps)
    trace = dataclasses.replace(run.trace, steps=steps, constants=run.trace.constants | served)
    outputs = {label: view.of(values[view.value]) for label, view in flow.outputs.items()}
    outcome = dataclasses.replace(run.outcome, values=outputs)
    return dataclasses.replace(
        run, trace=trace.with_stand_ins(), outcome=outcome, random=frozenset()
    )
