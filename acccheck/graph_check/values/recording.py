"""The values of one call of a compiled graph, and of its backward pass, as they go to a store.

Listens to the calls of compiled graphs and to their launches, and records the chosen calls.

Under ACCCHECK=dump: the values of each graph's first call, for `acccheck compare`.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from ...base.devices import main_device
from ...base.guard import swallowed
from ...base.isolation import isolated
from ...base.log import logger, printable
from ...base.skips import Reason, Skip, SkipReason
from ...graphs.call import ORIGIN, GraphCall
from ...graphs.stage import REBUILT, Stage
from ...graphs.user_code import module_path
from ...graphs.user_code import origin as user_code
from ...graphs.value_log import ValueLog
from ...session.context import PassContext
from ...session.state import Session, environment
from ...trace.graph_recorder import Run
from ...trace.graph_trace import GRADIENT, INPUT, GraphOutputs
from ..anchors.following import with_real_effects
from ..beside import BackwardNode, BackwardPass, CallListener
from ..checker import GraphChecker
from . import pairing
from .launches import Launches
from .store import FULL, OUTPUT, Allowance, Catalogue, Node, StageValues, Store, ValueEntry

if TYPE_CHECKING:
    from ...kernel_check.check import LaunchSchedule
    from ...kernel_check.checked_launch import CheckedLaunch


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
            lambda: inputs_of(call.values, self.store, backward=backward), call.devices
        )
        for values in self._values.values():
            values += inputs

    def _keep_pass(self, actual: Mapping[str, Tensor], *, backward: bool) -> None:
        launches, generated = self.launches[backward], self._values[Stage.CODE]
        runs = self._keep_stages(backward) if backward in self.eager else {}
        if last := runs.get(Stage.POST_GRAD):
            described = pairing.describe(last.trace, backward=backward)
            generated += launches.placed(last.trace, described)
        else:
            generated += launches.unplaced()
        labels = [label for label in actual if not label.startswith(INPUT)]
        if eager := runs.get(Stage.EAGER):
            labels = pairing.seen_labels(eager.trace, backward=backward)
        seen = {label: actual[label] for label in labels if label in actual}
        generated += outputs_of(seen, eager.random if eager else (), self.store)

    def _keep_stages(self, backward: bool) -> dict[Stage, Run]:
        call, eager = self.eager[backward]
        eager = self._served(call, eager)
        self.eager[backward] = call, eager
        labels = pairing.seen_labels(eager.trace, backward=backward)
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
        described = pairing.describe(run.trace, backward=backward)
        stored = {
            name: store.put(described[name], tensor)
            for _, name, tensor in run.trace.intermediates(arguments)
            if name in described and isinstance(tensor, Tensor)
        }
    # What is neither stored nor random is a number, from `item()`.
    values = [stored.get(k, value) for k, value in described.items() if k in stored or value.random]
    seen = {label: run.outcome.values[label] for label in labels if label in run.outcome.values}
    return values + outputs_of(seen, run.random, store)


def inputs_of(arguments: Mapping[str, Any], store: Store, *, backward: bool) -> list[ValueEntry]:
    return [
        store.put(ValueEntry(name, "input", backward=backward), tensor)
        for name, tensor in arguments.items()
        if isinstance(tensor, Tensor) and name.startswith(pairing.TANGENT) == backward
    ]


def outputs_of(
    tensors: Mapping[str, Tensor], random: Collection[str], store: Store
) -> list[ValueEntry]:
    return [
        store.put(ValueEntry(k, OUTPUT, backward=k.startswith(GRADIENT), random=k in random), v)
        for k, v in tensors.items()
    ]


class Observer(abc.ABC):
    """What `Session.observer` holds. It adds no exception to the user's program."""

    runs_custom_ops = False  # again, which a program that is only watched must not see

    def __init__(self, session: Session) -> None:
        self._session = session
        self._built: dict[Hashable, Callable[..., Any]] = {}

    @abc.abstractmethod
    def begin(self, checker: GraphChecker) -> Recording | None:
        """None leaves this call unrecorded."""

    @abc.abstractmethod
    def ended(self, recording: Recording) -> None:
        """After its forward pass, and again after its backward."""

    def listener(self, checker: GraphChecker) -> CallListener | None:
        recording = self.begin(checker)
        return _RecordedCall(self, self._session, recording) if recording else None

    def wants(self, schedule: LaunchSchedule) -> bool:
        """Whether the wrapper that is running belongs to a recorded call."""
        return self._session.context().recording is not None

    def launched(
        self, schedule: LaunchSchedule, evidence: CheckedLaunch, wrong: Iterable[int] | None
    ) -> None:
        if recording := (context := self._session.context()).recording:
            with recording.guarded(Stage.CODE):
                recording.launches[context.is_backward].add(schedule, evidence, wrong)

    def build(self, checker: GraphChecker, call: GraphCall, stage: Stage) -> Callable[..., Any]:
        """The forward and the backward pass share a build, as do calls with like inputs."""
        key = checker, stage, tuple(map(_form, call.arguments.values()))
        if key not in self._built:
            self._built[key] = checker.compiler.build(call, stage).function
        return self._built[key]


class _RecordedCall(CallListener):
    """Feeds a `Recording` with the forward pass of a call, and with its first backward."""

    def __init__(self, observer: Observer, session: Session, recording: Recording) -> None:
        self._observer, self._session = observer, session
        self._recording: Recording | None = recording
        self._tangents: dict[str, Tensor] | None = None

    def skipped(self, reason: SkipReason) -> None:
        if self._recording:
            self._recording.lack(reason, *Stage)

    def before(self, inputs: Mapping[str, Any], context: PassContext) -> None:
        if recording := self._recording:
            cap = self._session.settings.memory_cap(main_device(inputs.values()), held=True)
            recording.before(inputs, cap, custom_ops=self._observer.runs_custom_ops)
            self._listen(recording, context)

    def after(
        self, values: Mapping[str, Any], context: PassContext, node: BackwardNode | None
    ) -> None:
        if self._recording:
            self._recording.after(values)

    def before_backward(self, backward: BackwardPass, context: PassContext) -> None:
        if self._recording:
            self._listen(self._recording, context)
            self._tangents = {k: v.clone() for k, v in backward.tangents().items()}

    def after_backward(self, backward: BackwardPass, context: PassContext) -> None:
        if self._recording and self._tangents is not None:
            self._recording.after_backward(self._tangents, backward.gradients())

    def end(self, context: PassContext, has_raised: bool) -> None:
        if (recording := self._recording) and not has_raised:
            with recording.guarded(Stage.CODE):
                self._observer.ended(recording)
        if context.is_backward:
            self._recording = self._tangents = None

    def _listen(self, recording: Recording, context: PassContext) -> None:
        context.recording, context.is_compared = recording, True
        if log := recording.new_log():
            context.logs.append(log)


def _form(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return value  # type: ignore[no-any-return]
    # Dynamo passes a float as a tensor, and the compiler may specialize on it.
    return value.item() if value.is_cpu and not value.dim() else value.shape


class Dumper(Observer):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # The other half is for the folders of the kernels, some of which come later.
        self._allowance = Allowance(session.settings.max_disk // 2, session.folder.reserve)
        self._met: weakref.WeakSet[GraphChecker] = weakref.WeakSet()
        self._places: weakref.WeakKeyDictionary[Recording, tuple[int, Path]]
        self._places, self._count = weakref.WeakKeyDictionary(), 0

    def begin(self, checker: GraphChecker) -> Recording | None:
        session = self._session
        if session.settings.mode != "dump" or checker in self._met:
            return None
        with session.writing():
            self._met.add(checker)
            folder = session.folder.subfolder(f"values_{checker.name}")
            store = Store(folder, self._allowance)
            recording = Recording(checker, functools.partial(self.build, checker), store, REBUILT)
            self._count += 1
            self._places[recording] = self._count, folder
            return recording
        return None

    def ended(self, recording: Recording) -> None:
        number, folder = self._places[recording]
        catalogue = dataclasses.replace(recording.catalogue(number), environment=environment())
        with self._session.folder.writing():
            catalogue.save(folder)
            logger.info(printable(f"graph={catalogue.graph} dumped to {folder}"))
        reasons = [stage.missing for stage in catalogue.stages]
        reasons += (v.missing for s in catalogue.stages for v in s.values if v.missing == FULL)
        for reason in dict.fromkeys(filter(None, reasons)):
            self._session.note(catalogue.graph, f"is dumped only in part: {reason}")
