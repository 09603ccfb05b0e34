"""Runs the trace of a compiler stage, and logs it as if it were the compiled call.

The same anchored comparison then tells whether that stage is right. Both sides get the same results
of effects: the real call's where those are still at hand, and made-up ones otherwise.
"""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.isolation import stop_if_abandoned
from ...base.skips import Reason, Skip
from ...trace import draws
from ...trace.dataflow import Dataflow, FlowNode, View
from ...trace.graph_recorder import Run
from ...trace.graph_trace import Effect, Form, Trace
from .log import Logged, LoggedCall, LoggedDraw, ValueLog
from .serving import EffectServer, laid_out, served_results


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
        source.draws = _made_up_draws(flow, eagers := Dataflow(eager, arguments))
        self._server = EffectServer(source, own, flow.forms)
        # Eager gets its own draws, also where the stage has lost one or makes one twice.
        scalars = {(d.kind, d.shape, d.is_backward, d.index): d.scalars for d in source.draws}
        self.log.draws = _made_up_draws(eagers, eagers)
        for draw in self.log.draws:
            draw.scalars = scalars.get((draw.kind, draw.shape, draw.is_backward, draw.index), {})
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
            held += self._bytes(node.makes)
            for name in {*node.reads, *node.makes} - kept - flow.given.keys():
                if last_reader[name] is node:
                    held -= self._bytes([name])
                    del values[name]
                    logged.pop(name, None)
            if held > log.max_bytes:
                raise Skip(Reason.GRAPH_MEMORY)
            log.end_launch(is_library=node.is_library)
            if is_over():
                return {}
        return {label: view.of(values[view.value]) for label, view in outputs.items()}

    def _bytes(self, names: Sequence[str]) -> int:
        return sum(self.flow.forms[name].nbytes for name in names if name in self.flow.forms)

    def _serve(
        self, node: FlowNode, effect: Effect, values: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        forms = [self.flow.forms[name] for name in node.makes]
        operands = [view.of(values[view.value]) for view in node.operands]
        if effect.name in draws.KINDS:
            draw = self._server.draw(effect, is_final=True)
            assert draw is not None
            tensors = [laid_out(draw, effect, forms[0])]
        elif real := self._server.nearest_call(effect, operands):
            self._server.take(effect, real)
            tensors = [value.tensor for value in served_results(effect, real)]
        else:
            tensors = [_numbers(draws.NORMAL, form, node.index, 0, 1) for form in forms]
        results = {k: f.holding(v) for k, f, v in zip(node.makes, forms, tensors, strict=True)}
        self.served |= results
        if effect.name not in draws.KINDS:
            read = [Logged(t, v, is_own=True) for t, v in zip(operands, node.operands, strict=True)]
            made = [Logged(t, View.whole(name), is_own=True) for name, t in results.items()]
            self.log.add_call(
                LoggedCall(effect.name, read, effect.scalars, made, (), effect.overlaps)
            )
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
            tensors = [laid_out(draw, effect, flow.forms[node.makes[0]])]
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


def _distinct_draws(flow: Dataflow) -> Mapping[Any, list[Effect]]:
    effects = (node.effect for node in flow.live() if node.effect)
    return EffectServer(ValueLog(0), effects, flow.forms).distinct_draws


def _made_up_draws(flow: Dataflow, eager: Dataflow) -> list[LoggedDraw]:
    """Numbers that go by a draw's size and rank alone, and keep clear of eager's threshold."""
    eagers, found = _distinct_draws(eager), []
    for family, alike in _distinct_draws(flow).items():
        for rank, effect in enumerate(alike):
            form, scalars = flow.forms[effect.results[0]], effect.scalars
            bounds = scalars.get("low", 0), scalars.get("high", 1)
            seed = zlib.crc32(repr((family, rank)).encode())
            compute = functools.partial(_numbers, effect.name, form, seed, *bounds)
            draw = LoggedDraw(
                effect.name, form.shape, compute, effect.origin.backward, rank, scalars
            )
            for own in eagers.get(family, [])[rank : rank + 1]:
                draw.compare_with(own.scalars)
            found.append(draw)
    return found


def _numbers(kind: str, form: Form, seed: int, low: int, high: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    if not form.dtype.is_floating_point:
        numbers = torch.randint(low, high, form.shape, generator=generator, device="cpu")
    else:
        draw = torch.rand if kind == draws.UNIFORM else torch.randn
        numbers = draw(form.shape, generator=generator, dtype=torch.float32, device="cpu")
    return numbers.to(form.device, form.dtype)
