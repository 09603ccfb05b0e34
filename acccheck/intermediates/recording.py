"""The values of one call of a compiled graph, and of its backward pass, as they go to a store."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..base.guard import swallowed
from ..base.isolation import isolated
from ..base.skips import Reason, Skip, SkipReason
from ..graph_check.checker import GraphChecker
from ..graphs.call import GraphCall
from ..graphs.interpreter import ORIGIN
from ..graphs.stage import REBUILT, Stage
from ..graphs.user_code import module_path
from ..graphs.user_code import origin as user_code
from ..trace.graph_outputs import GRADIENT, INPUT, GraphOutputs
from ..trace.graph_recorder import Run
from ..verdict.graph.following import with_real_effects
from ..verdict.graph.log import ValueLog
from . import provenance
from .catalogue import Catalogue, Node, StageValues, ValueEntry
from .launches import Launches
from .store import Store

Builder = Callable[[GraphCall, Stage], Callable[..., Any]]


class Recording:
    """No method raises: a stage that cannot be had keeps the reason."""

    def __init__(
        self, checker: GraphChecker, build: Builder, store: Store, stages: Sequence[Stage]
    ) -> None:
        """`stages` are those whose values to keep, besides eager's and generated code's."""
        self.checker, self.store, self._build = checker, store, build
        self.launches = {way: Launches(store, backward=way) for way in (False, True)}
        # For each pass that was recorded, the call and its eager run.
        self.eager: dict[bool, tuple[GraphCall, Run]] = {}
        self._values: dict[Stage, list[ValueEntry]] = {
            s: [] for s in (Stage.EAGER, *stages, Stage.CODE)
        }
        self._missing: dict[Stage, str] = {}
        self._logs: list[ValueLog] = []

    def new_log(self) -> ValueLog | None:
        """For the effects and draws of the pass that is about to run, if the graph has any."""
        call, run = self.eager.get(False, (None, None))
        if not (call and run and (run.trace.effects or self._logs)):
            return None
        self._logs.append(ValueLog(call.max_bytes, only_effects=True))
        return self._logs[-1]

    def before(self, inputs: Mapping[str, Any], max_bytes: int, *, custom_ops: bool) -> None:
        with self.guarded(*self._values):
            call = GraphCall.capture(inputs, max_bytes, whole=self.checker.graph.reads_beyond_views)
            call = dataclasses.replace(call, custom_ops=custom_ops)
            self._keep_inputs(call, backward=False)
            run = isolated(lambda: self._run(call, Stage.EAGER), call.devices)
            written = frozenset(run.trace.written & call.arguments.keys())
            self.eager[False] = call.writing(written), run

    def after(self, values: Mapping[str, Any]) -> None:
        devices = {value.device for value in values.values() if isinstance(value, Tensor)}
        with self.guarded(Stage.CODE):
            isolated(
                lambda: self._keep_pass(GraphOutputs.of(values).values, backward=False), devices
            )

    def after_backward(self, tangents: dict[str, Tensor], found: Mapping[str, Any]) -> None:
        gradients = GraphOutputs.of(found).values
        if False in self.eager:
            call = dataclasses.replace(self.eager[False][0], tangents=tangents)
            with self.guarded(*self._values):
                self._keep_inputs(call, backward=True)
                self.eager[True] = (
                    call,
                    isolated(lambda: self._run(call, Stage.EAGER), call.devices),
                )
        with self.guarded(Stage.CODE):
            devices = {value.device for value in gradients.values()}
            isolated(lambda: self._keep_pass(gradients, backward=True), devices)

    def catalogue(self, number: int) -> Catalogue:
        stages = (
            StageValues(stage.value, tuple(values), self._missing.get(stage, ""))
            for stage, values in self._values.items()
        )
        nodes = tuple(dict.fromkeys(_nodes(self.checker.graph.module)))
        return Catalogue(self.checker.name, number, nodes, tuple(stages))

    @contextlib.contextmanager
    def guarded(self, *stages: Stage) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.lack(swallowed("recording values", error), *stages)

    def lack(self, reason: SkipReason, *stages: Stage) -> None:
        for stage in stages:
            self._missing.setdefault(stage, reason.text)

    def _run(self, call: GraphCall, stage: Stage) -> Run:
        run = call.run(self._build(call, stage))
        if run.error:
            raise Skip(Reason.NO_REFERENCE, run.error)
        return run

    def _served(self, call: GraphCall, run: Run) -> Run:
        return (
            with_real_effects(run, call.values, ValueLog.joined(self._logs)) if self._logs else run
        )

    def _keep_inputs(self, call: GraphCall, *, backward: bool) -> None:
        inputs = isolated(
            lambda: provenance.inputs_of(call.values, self.store, backward=backward), call.devices
        )
        for values in self._values.values():
            values += inputs

    def _keep_pass(self, actual: Mapping[str, Tensor], *, backward: bool) -> None:
        launches, generated = self.launches[backward], self._values[Stage.CODE]
        runs = self._keep_stages(backward) if backward in self.eager else {}
        if last := runs.get(Stage.POST_GRAD):
            described = provenance.describe(last.trace, backward=backward)
            generated += launches.placed(last.trace, described)
        else:
            generated += launches.unplaced()
        labels = [label for label in actual if not label.startswith(INPUT)]
        if eager := runs.get(Stage.EAGER):
            labels = provenance.seen_labels(eager.trace, backward=backward)
        seen = {label: actual[label] for label in labels if label in actual}
        generated += provenance.outputs_of(seen, eager.random if eager else (), self.store)

    def _keep_stages(self, backward: bool) -> dict[Stage, Run]:
        call, eager = self.eager[backward]
        eager = self._served(call, eager)
        self.eager[backward] = call, eager
        labels = provenance.seen_labels(eager.trace, backward=backward)
        runs = {Stage.EAGER: eager}
        for stage in (
            s for s in (Stage.EAGER, *REBUILT) if s in self._values or s is Stage.POST_GRAD
        ):
            with self.guarded(stage, *([Stage.CODE] if stage is Stage.POST_GRAD else [])):
                run = eager if stage is Stage.EAGER else self._served(call, self._run(call, stage))
                if stage in self._values:
                    self._values[stage] += stage_values(run, call.values, labels, self.store)
                if stage is Stage.POST_GRAD:
                    runs[stage] = run
        return runs


def _nodes(module: fx.GraphModule) -> Iterator[Node]:
    """The body of a branch, a loop or a checkpoint comes before the node that calls it."""
    for node in module.graph.nodes:
        if node.op == "get_attr":
            if isinstance(body := operator.attrgetter(node.target)(module), fx.GraphModule):
                yield from _nodes(body)
        elif node.op.startswith("call"):
            origin, op = node.meta[ORIGIN], getattr(node.target, "__name__", str(node.target))
            yield Node(origin.node, op, origin.source or "", module_path(user_code(node).module))


def stage_values(
    run: Run, arguments: Mapping[str, Any], labels: Sequence[str], store: Store
) -> list[ValueEntry]:
    """Those of the pass that gives these labels."""
    backward = any(label.startswith(GRADIENT) for label in labels)
    with torch.no_grad():
        described = provenance.describe(run.trace, backward=backward)
        values = provenance.evaluate(run.trace, arguments, described, store)
    seen = {label: run.outcome.values[label] for label in labels if label in run.outcome.values}
    return values + provenance.outputs_of(seen, run.random, store)
