"""Records the values of one call of a compiled graph, and of its backward pass, in a store.

`acccheck.check` records every call, for its table. ACCCHECK=dump records the first call of each
graph at every stage of the compiler, together with the verdict on it, for `acccheck compare`.
"""

from __future__ import annotations

import abc
import contextlib
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ...base.devices import main_device
from ...base.guard import swallowed
from ...base.isolation import isolated
from ...base.log import logger, printable
from ...base.skips import Reason, Skip, SkipReason, reason_for
from ...base.sources import shorten
from ...graphs.call import ORIGIN, GraphCall, autocast_now
from ...graphs.graph import module_path, origin
from ...graphs.stage import REBUILT, Stage
from ...graphs.value_log import ValueLog
from ...kernel_check.launch_loop import CheckedLaunch
from ...kernel_check.schedule import LaunchSchedule
from ...plan.slicing import ancestors, earliest_output
from ...session.state import PassContext, Session, environment
from ...trace.graph_recorder import Run
from ...trace.graph_trace import INPUT, GraphOutputs, NameRef, Trace, TraceStep
from ...trace.ops import is_custom
from ...verdict.graph_comparison import DifferenceKind, wider
from ..anchors.following import with_real_effects
from ..beside import BackwardNode, BackwardPass, CallListener
from ..blame import PassBisector
from ..comparing import CompiledGraph, PassComparison, scope_of
from . import FULL, RESULT, WIDE, Catalogue, Node, StageValues, Store, ValueEntry
from .launches import LaunchedValues
from .pairing import describe, seen_labels

aten = torch.ops.aten

_EAGER, _CODE = Stage.EAGER.value, Stage.CODE.value
_OF_VALUES = (DifferenceKind.FORM, DifferenceKind.VALUES)  # the differences that `compare` can see


class RecordingObserver(abc.ABC):
    """Chooses the calls to record, and passes their launches on. `Session.observer` holds one."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._bytes_left = session.settings.max_disk
        self._built: dict[Hashable, Callable[..., Any]] = {}

    @abc.abstractmethod
    def listener(self, graph: CompiledGraph) -> Recording | None:
        """Makes the recording of this call of the graph. None leaves the call unrecorded."""

    def launched(
        self, schedule: LaunchSchedule, launch: CheckedLaunch, wrong: Iterable[int] | None
    ) -> None:
        if recording := self.session.context().recording:
            with recording.guarded(_CODE):
                recording.launched(launch, wrong)

    def reserve(self, size: int) -> bool:
        """Whether so many more bytes of tensors may be written."""
        is_granted = size <= self._bytes_left
        self._bytes_left -= size * is_granted
        return is_granted

    def build(self, graph: CompiledGraph, call: GraphCall, stage: Stage) -> Callable[..., Any]:
        """The forward and the backward pass share a build, as do calls with like inputs."""
        key = graph, stage, tuple(map(_form, call.arguments.values()))
        if key not in self._built:
            self._built[key] = graph.compiler.build(call, stage).function
        return self._built[key]


def _form(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return value  # type: ignore[no-any-return]
    # Dynamo passes a float as a tensor, and the compiler may specialize on it.
    return value.item() if value.is_cpu and not value.dim() else value.shape


class Recording(CallListener):
    """Stores the values of one call's forward pass, and those of its first backward pass.

    Generated code's values are read from the launches that really ran. Eager's, those of eager in
    a wider type, and those of the `stages` come from runs on a copy of the call. A stage that
    cannot be had keeps the reason, and costs the others nothing.
    """

    stages: Sequence[Stage] = ()
    runs_custom_ops = False  # whether the eager runs may call them a second time

    def __init__(
        self, observer: RecordingObserver, graph: CompiledGraph, store: Store, number: int
    ) -> None:
        self.graph, self.store, self.number, self._observer = graph, store, number, observer
        self.session = observer.session
        names = (_EAGER, *(stage.value for stage in self.stages), _CODE, WIDE)
        self._values: dict[str, list[ValueEntry]] = {name: [] for name in names}
        self._missing: dict[str, str] = {}
        self._logs: list[ValueLog] = []  # of the real call's draws and effects
        self._is_over = False
        # Of the pass that is running.
        self._launches = LaunchedValues(store, backward=False)
        self._call: GraphCall | None = None
        self._eager: Run | None = None

    def catalogue(self) -> Catalogue:
        nodes = tuple(dict.fromkeys(_nodes(self.graph.graph.module)))
        stages = (StageValues(k, (*v,), self._missing.get(k, "")) for k, v in self._values.items())
        return Catalogue(self.graph.name, self.number, nodes, tuple(stages))

    @contextlib.contextmanager
    def guarded(self, *stages: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.skipped(swallowed("recording values", error), stages)

    def skipped(self, reason: SkipReason, stages: Sequence[str] = ()) -> None:
        for stage in stages or self._values:
            self._missing.setdefault(stage, reason.text)

    def before(self, inputs: Mapping[str, Any], context: PassContext) -> None:
        context.recording, context.is_compared = self, True
        cap = self.session.settings.memory_cap(main_device(inputs.values()), held=True)
        call = GraphCall.capture(inputs, cap, whole=self.graph.graph.reads_beyond_views)
        call = replace(call, custom_ops=self.runs_custom_ops)
        isolated(lambda: self._begin(call, context), call.devices)

    def before_backward(self, backward: BackwardPass, context: PassContext) -> None:
        if self._is_over:
            return
        context.recording, context.is_compared = self, True
        self._launches, self._eager = LaunchedValues(self.store, backward=True), None
        if forward := self._call:
            tangents = {label: tangent.clone() for label, tangent in backward.tangents().items()}
            autocast = autocast_now(forward.devices)
            call = replace(forward, tangents=tangents, backward_autocast=autocast)
            isolated(lambda: self._begin(call, context), call.devices)

    def launched(self, launch: CheckedLaunch, wrong: Iterable[int] | None) -> None:
        self._launches.add(launch, wrong)

    def after(
        self, values: Mapping[str, Any], context: PassContext, node: BackwardNode | None
    ) -> None:
        devices = {value.device for value in values.values() if isinstance(value, Tensor)}
        with self.guarded(_CODE):
            isolated(lambda: self._finish(GraphOutputs.of(values), context.is_backward), devices)
        if node is None:
            self._call = self._eager = None
            self._is_over, self._logs = True, []

    def after_backward(self, backward: BackwardPass, context: PassContext) -> None:
        if not self._is_over:
            self.after(backward.gradients(), context, None)

    def _begin(self, call: GraphCall, context: PassContext) -> None:
        """Stores the inputs of a pass, and runs it eagerly before it can change them."""
        inputs = self.store.put_inputs(call.values, backward=context.is_backward)
        for values in self._values.values():
            values += inputs
        eager = self._run(call, Stage.EAGER)
        if not context.is_backward:
            call = call.writing(frozenset(eager.trace.written & call.arguments.keys()))
        self._call, self._eager = call, eager
        if eager.trace.effects or self._logs:
            self._logs.append(ValueLog(call.max_bytes, only_effects=True))
            context.logs.append(self._logs[-1])

    def _finish(self, actual: GraphOutputs, backward: bool) -> None:
        """Stores what a pass has computed, at every stage."""
        launched, random = self._launches.outputs, frozenset[str]()
        labels = [label for label in actual.values if not label.startswith(INPUT)]
        if (call := self._call) and self._eager:
            eager = self._served(call, self._eager)
            labels, random = seen_labels(eager.trace, backward=backward), eager.random
            with self.guarded(_EAGER):
                own = stage_values(eager, call.values, labels, self.store, backward)
                self._values[_EAGER] += own
            # The post-grad graph is always needed, to tell what each launch has written.
            for stage in self.stages or [Stage.POST_GRAD]:
                with self.guarded(stage.value, *[_CODE] * (stage is Stage.POST_GRAD)):
                    run = self._served(call, self._run(call, stage))
                    if self.stages:
                        own = stage_values(run, call.values, labels, self.store, backward)
                        self._values[stage.value] += own
                    if stage is Stage.POST_GRAD:
                        launched = list(self._launches.placed(run.trace))
            with self.guarded(WIDE):
                self._values[WIDE] += _wide_values(eager, call, labels, self.store, backward)
        outputs = self.store.put_outputs(actual.values, labels, random)
        self._values[_CODE] += launched + outputs

    def _run(self, call: GraphCall, stage: Stage) -> Run:
        run = call.run(self._observer.build(self.graph, call, stage))
        if run.error:
            raise Skip(Reason.NO_REFERENCE, run.error)
        return run

    def _served(self, call: GraphCall, run: Run) -> Run:
        """The run with the real call's random numbers, and the real results of its effects."""
        logs = self._logs
        return with_real_effects(run, call.values, ValueLog.joined(logs)) if logs else run


def _nodes(module: fx.GraphModule) -> Iterator[Node]:
    """Lists a graph's calls. The body of a branch, a loop or a checkpoint precedes its caller."""
    for node in module.graph.nodes:
        if node.op == "get_attr":
            if isinstance(body := operator.attrgetter(node.target)(module), fx.GraphModule):
                yield from _nodes(body)
        elif node.op.startswith("call"):
            place, op = node.meta[ORIGIN], getattr(node.target, "__name__", str(node.target))
            path = module_path(origin(node).module)
            yield Node(place.node, op, place.source or "", path)


def stage_values(
    run: Run, arguments: Mapping[str, Any], labels: Sequence[str], store: Store, backward: bool
) -> list[ValueEntry]:
    """Runs a trace, and stores the values of one pass as they are made, and then these outputs."""
    described = describe(run.trace, backward=backward)
    with torch.no_grad():
        stored = {
            name: store.put(described[name], tensor)
            for _, name, tensor in run.trace.intermediates(arguments)
            if name in described and isinstance(tensor, Tensor)
        }
    # What is neither stored nor random is a number, from `item()`.
    values = [stored.get(k, value) for k, value in described.items() if k in stored or value.random]
    return values + store.put_outputs(run.outcome.values, labels, run.random)


def _wide_values(
    eager: Run, call: GraphCall, labels: Sequence[str], store: Store, backward: bool
) -> list[ValueEntry]:
    """The results of eager's nodes and its outputs, replayed in the next wider type."""
    trace = eager.trace
    if any(is_custom(step.op) for step in trace.steps):
        return []  # it may not check the types that it is given
    described = describe(trace, backward=backward)
    results = {k: v for k, v in described.items() if v.role == RESULT and not v.random}
    labels = [label for label in labels if label not in eager.random]
    showing = replace(eager, trace=_also_returning(trace, results))
    found = wider(showing, call.values, [*results, *labels], call.max_bytes)
    values = [store.put(v, found[k]) for k, v in results.items() if torch.is_tensor(found.get(k))]
    return values + store.put_outputs(found, labels)


def _also_returning(trace: Trace, names: Iterable[str]) -> Trace:
    """The trace with these values among its outputs, as they were before anything wrote to them."""
    changed = {trace.memory[name] for step in trace.steps for name in step.writes}
    added = {name: f"{name} kept" if trace.memory[name] in changed else name for name in names}
    steps, memory = [], dict(trace.memory)
    for step in trace.steps:
        steps.append(step)
        for name in step.results:
            if name and added.get(name, name) != name:
                steps.append(TraceStep(aten.clone.default, (NameRef(name),), {}, (added[name],)))
                memory[added[name]] = -len(memory)
    outputs = trace.outputs | added
    return replace(trace, steps=tuple(steps), outputs=outputs, memory=memory)


class Dumper(RecordingObserver):
    """Under ACCCHECK=dump, writes the first call of each graph to a folder of its own."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # The other half is for the folders of the kernels, some of which come later.
        self._bytes_left = session.settings.max_disk // 2
        self._met: weakref.WeakSet[CompiledGraph] = weakref.WeakSet()
        self._count = 0

    def listener(self, graph: CompiledGraph) -> Recording | None:
        if self.session.settings.mode == "dump" and graph not in self._met:
            with self.session.writing():
                self._met.add(graph)
                self._count += 1
                folder = self.session.folder.subfolder(f"values_{graph.name}")
                return _DumpedCall(self, graph, Store(folder, self.reserve), self._count)
        return None

    def reserve(self, size: int) -> bool:
        return super().reserve(size) and self.session.folder.reserve(size)


class _DumpedCall(Recording):
    """A recording that is saved after each pass, with the verdict on its launches and its graph.

    The verdict is reached here, where the device, its precision settings and the compiler are those
    of the run. It goes into the dump alone: ACCCHECK=dump reports no failure.
    """

    stages = REBUILT

    def __init__(self, dumper: Dumper, graph: CompiledGraph, store: Store, number: int) -> None:
        super().__init__(dumper, graph, store, number)
        self._comparison: PassComparison | None = None
        self._faults: dict[str, str] = {}
        self._unjudged = ""

    def launched(self, launch: CheckedLaunch, wrong: Iterable[int] | None) -> None:
        check = launch.check
        try:
            verdict = check.judge(launch.inputs, launch.actual)
            self._unjudged = self._unjudged or verdict.undecided or ""
            wrong = None if verdict.undecided else [m.output for m in verdict.mismatches]
        except (IndexError, MemoryError, RuntimeError, Skip) as error:
            self._unjudged = self._unjudged or reason_for(error).text
        super().launched(launch, wrong)
        if wrong:
            part = check.unit.slice
            last = ancestors(part.ops, part.outputs[earliest_output(part, wrong)])[-1:]
            at = "".join(f" for {op.name} at {shorten(op.source)}" for op in last if op.source)
            self._faults.setdefault(_CODE, f"{check.blamed_site.name} computes wrong values{at}")

    def _begin(self, call: GraphCall, context: PassContext) -> None:
        super()._begin(call, context)
        assert self._call and self._eager
        call, eager, settings = self._call, self._eager, self.session.settings
        if not (self._faults or self._unjudged):
            labels = seen_labels(eager.trace, backward=context.is_backward)
            scope, forward = scope_of(settings, call, labels), self._comparison
            goes_on = not context.is_backward and call.grad_enabled
            self._comparison = PassComparison(call, eager, scope, forward, has_backward=goes_on)
            if (log := self._comparison.log) is not None:
                context.logs.append(log)

    def _finish(self, actual: GraphOutputs, backward: bool) -> None:
        try:
            if self._comparison and self._comparison.eager is self._eager:
                self._judge(self._comparison, actual, backward)
        except Exception as error:
            self._unjudged = swallowed("judging a dumped call", error).text
        super()._finish(actual, backward)

    def _judge(self, comparison: PassComparison, actual: GraphOutputs, backward: bool) -> None:
        found = comparison.finish(actual)
        self._unjudged = self._unjudged or found.undecided or str(found.gap or "")
        if {own.kind for own in found.differences}.isdisjoint(_OF_VALUES):
            return
        bisector = PassBisector(self.graph.compiler, comparison, actual, found)
        if not (blame := bisector.blame(kernel_failed=_CODE in self._faults)):
            return
        what = f"the {'backward of ' * backward}graph {self.graph.name} differs from eager"
        # A compiled backward may rightly read other values than eager's, as after a hook.
        if blame.stage is None or (backward and blame.stage is Stage.CODE):
            self._unjudged = f"{what}, and ACCCHECK=1 tells why"
            return
        by = f" ({blame.culprit.name})" if blame.culprit else ""
        at = f", at {blame.step.origin.source}" if blame.step and blame.step.origin.source else ""
        self._faults.setdefault(blame.stage.value, f"{what} from stage {blame.stage.value}{by}{at}")

    def end(self, context: PassContext, has_raised: bool) -> None:
        if self._is_over:
            self._comparison = None
        if has_raised or context.recording is not self:
            return
        unjudged = self._unjudged or self._missing.get(_EAGER, "")
        catalogue = replace(self.catalogue(), faults=self._faults, unjudged=unjudged)
        with self.session.folder.writing():
            replace(catalogue, environment=environment()).save(self.store.folder)
            logger.info(printable(f"graph={catalogue.graph} dumped to {self.store.folder}"))
        for reason in [*self._missing.values(), *[FULL] * self.store.is_full]:
            self.session.note(catalogue.graph, f"is dumped only in part: {reason}")
