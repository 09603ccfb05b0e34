"""Records the values of one call of a compiled graph, and of its backward pass, in a store.

`acccheck.check` records every call, for its table. ACCCHECK=dump records the first call of each
graph at every stage of the compiler, together with the verdict on it, for `acccheck compare`.
"""

from __future__ import annotations

import contextlib
import operator
import re
import weakref
from collections import defaultdict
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
from ...plan import Op
from ...plan.slicing import ancestors, copied_value, earliest_output, tuple_item
from ...session.state import PassContext, Session, environment
from ...trace.graph_recorder import Run
from ...trace.graph_trace import INPUT, GraphOutputs, NameRef, Trace, TraceStep
from ...trace.ops import BY_ADDRESS, UNINITIALIZED, base_name, is_custom, leaves
from ...verdict.graph_comparison import DifferenceKind, wider
from ..anchors.following import with_real_effects
from ..beside import BackwardNode, BackwardPass, CallListener
from ..blame import PassBisector
from ..comparing import CompiledGraph, PassComparison, scope_of
from . import FULL, RESULT, WIDE, Catalogue, Node, StageValues, Store, ValueEntry
from .pairing import describe, is_view, named_results, seen_labels

aten = torch.ops.aten

_EAGER, _CODE = Stage.EAGER.value, Stage.CODE.value
_OF_VALUES = (DifferenceKind.FORM, DifferenceKind.VALUES)  # the differences that `compare` can see
_MUTATED = re.compile(r"(.*)_v(\d+)")  # how a plan names a value after so many writes
_OF_THE_TENSOR = ("shape", "dtype", "file", "missing", "kernel", "passed")
_NO_LAUNCH = "no checked launch wrote it"
_Place = tuple[str, str]  # a node's name, and the user's line


class RecordingObserver:
    """Chooses the calls to record, and passes their launches on. `Session.observer` holds one."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._bytes_left = session.settings.max_disk
        self._built: dict[Hashable, Callable[..., Any]] = {}

    def listener(self, graph: CompiledGraph) -> Recording | None:
        """Makes the recording of this call of the graph. None leaves the call unrecorded."""
        raise NotImplementedError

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


class LaunchedValues:
    """Stores the outputs of one pass's launches, and then finds their places in the graph.

    A launch's outputs are named after nodes of the post-grad graph. A trace of that graph tells
    what each is to Dynamo's graph, and which other values are views of it. Nothing else is run.
    """

    def __init__(self, store: Store, *, backward: bool) -> None:
        self.outputs: list[ValueEntry] = []  # each as a node of its own, for want of a trace
        self._store, self._backward = store, backward
        self._makers: list[Op] = []  # of the outputs, in the plan
        self._schedules: dict[LaunchSchedule, None] = {}

    def add(self, launch: CheckedLaunch, wrong: Iterable[int] | None) -> None:
        """`wrong` has the outputs that failed; it is None if the launch was not judged."""
        self._schedules[launch.check.schedule] = None
        part, kernel = launch.check.unit.slice, launch.check.blamed_site.name
        ops = {op.name: op for op in part.ops}
        for index, (name, tensor) in enumerate(zip(part.outputs, launch.actual, strict=True)):
            # What `empty` leaves in an output may be our own poison.
            targets = (word for op in ancestors(part.ops, name) for word in op.target.split("."))
            if (op := ops.get(name)) and UNINITIALIZED.isdisjoint(targets):
                source, passed = shorten(op.source), None if wrong is None else index not in wrong
                value = ValueEntry(name, RESULT, name, op.target, source, self._backward)
                value = replace(value, kernel=kernel, passed=passed)
                self.outputs.append(self._store.put(value, tensor))
                self._makers.append(ops.get(copied_value(op) or name, op))

    def placed(self, trace: Trace) -> Iterator[ValueEntry]:
        """The values of the post-grad trace, each with its tensor if that was in memory."""
        kernels: dict[_Place, str] = {}  # for every node of the plan, a kernel that has it
        for check in (check for schedule in self._schedules for check in schedule.checks):
            for op in check.unit.slice.ops:
                kernels.setdefault((op.name, shorten(op.source)), check.blamed_site.name)
        runs = _runs(step for step in trace.steps if step.origin.backward == self._backward)
        steps = {real: runs[rebuilt] for real, rebuilt in _renamed(kernels, runs).items()}
        fused = {_place(own[0]): f"fused into {kernels[real]}" for real, own in steps.items()}
        values = describe(trace, backward=self._backward)
        launched = dict(self._named(trace, steps, sources=dict(kernels.keys())))
        found = dict(self._read(trace, launched, values))
        makers = {name: step for step in trace.steps for name in step.results}
        for name, value in values.items():
            if held := found.get(name):
                yield replace(value, **{key: getattr(held, key) for key in _OF_THE_TENSOR})
            elif value.view:
                yield replace(value, missing="a view of a value that no launch wrote")
            else:
                yield replace(value, missing=fused.get(_place(makers[name]), _NO_LAUNCH))

    def _named(
        self, trace: Trace, steps: Mapping[_Place, list[TraceStep]], sources: Mapping[str, str]
    ) -> Iterator[tuple[str, ValueEntry]]:
        """Gives each output with its name in the trace. The body of a loop runs many times."""
        turns: dict[tuple[_Place, int, int], Iterator[TraceStep]] = {}
        for op, value in zip(self._makers, self.outputs, strict=True):
            place, item, writes = (op.name, shorten(op.source)), 0, 0
            if mutated := _MUTATED.fullmatch(op.name):
                place, writes = (mutated[1], sources.get(mutated[1], "")), int(mutated[2])
            elif picked := tuple_item(op):
                place, item = (picked[0], sources.get(picked[0], "")), picked[1]
            step = next(turns.setdefault((place, item, writes), iter(steps.get(place, ()))), None)
            name = step.results[item] if step and item < len(step.results) else None
            if name := _after_writes(trace, name, writes) if name and writes else name:
                yield name, value

    def _read(
        self, trace: Trace, launched: Mapping[str, ValueEntry], wanted: Iterable[str]
    ) -> Iterator[tuple[str, ValueEntry]]:
        """The values that were in memory: the launches' outputs, and rearrangements of those."""
        needed = set(wanted)
        for step in filter(_rearranges, reversed(trace.steps)):
            needed.update(step.uses if needed.intersection(step.results) else ())
        held: dict[str, ValueEntry] = {}
        for step in trace.steps:
            if changed := {trace.memory[name] for name in step.writes}:
                held = {k: v for k, v in held.items() if trace.memory[k] not in changed}
            for index, name in named_results(step):
                if name in launched:
                    held[name] = launched[name]
                elif step.op is aten.copy_.default and step.uses[-1] in held:
                    held[name] = held[step.uses[-1]]
                elif name in needed and _rearranges(step) and held.keys() >= set(step.uses):
                    held[name] = self._rearranged(step, index, [held[use] for use in step.uses])
                if name in held:
                    yield name, held[name]

    def _rearranged(self, step: TraceStep, index: int, parts: list[ValueEntry]) -> ValueEntry:
        worst = min(reversed(parts), key=lambda part: (bool(part.file), bool(part.passed)))
        if not worst.file:
            return worst
        args, kwargs = step.bind(dict(zip(step.uses, map(self._store.get, parts), strict=True)))
        try:
            return self._store.put(worst, leaves(step.op(*args, **kwargs))[index])
        except (RuntimeError, IndexError):
            return replace(worst, file="", missing=f"an output of {worst.kernel} does not fit")


def _place(step: TraceStep) -> _Place:
    return step.node, step.origin.source or ""


def _runs(steps: Iterable[TraceStep]) -> dict[_Place, list[TraceStep]]:
    """For each node, the last step of each of its runs. A node in a loop has several."""
    runs: defaultdict[_Place, list[TraceStep]] = defaultdict(list)
    previous = "", ""
    for step in steps:
        if _place(step) == previous and runs[previous]:
            runs[previous].pop()
        runs[previous := _place(step)].append(step)
    return runs


def _renamed(real: Iterable[_Place], rebuilt: Iterable[_Place]) -> dict[_Place, _Place]:
    """Arithmetic on symbolic sizes uses up numbers, so that `add_7` may be rebuilt as `add_9`.

    The nodes of one op and line still come in the same order.
    """
    by_name = {place[0]: place for place in rebuilt}
    others, renamed = _families(rebuilt), {}
    for family, places in _families(real).items():
        theirs = others.get(family, [])
        if not family[1]:  # a node that a pass left without a line
            renamed.update({p: by_name[p[0]] for p in places if p[0] in by_name})
        elif len(places) == len(theirs):
            renamed.update(zip(places, theirs, strict=True))
        elif set(places) <= set(theirs) or set(theirs) <= set(places):
            renamed.update({place: place for place in places if place in theirs})
    return renamed


def _families(places: Iterable[_Place]) -> dict[_Place, list[_Place]]:
    """Groups nodes by their op and line, each group in the order of its numbers."""
    families = defaultdict(list)
    for name, source in sorted(places, key=lambda place: (len(place[0]), place[0])):
        families[re.sub(r"_\d+$", "", name), source].append((name, source))
    return families


def _after_writes(trace: Trace, name: str, count: int) -> str | None:
    """The result of that write to a tensor, if the write is to the tensor itself and not a view."""
    memory = trace.memory[name]
    writers = [s for s in trace.steps if any(trace.memory[n] == memory for n in s.writes)]
    for step in writers[:count]:
        if step.writes != (name,) or not step.results or not step.results[0]:
            return None
        name = step.results[0]
    return name if count <= len(writers) else None


def _rearranges(step: TraceStep) -> bool:
    """A concatenation, whose pieces launches write side by side, or a view that ignores layout."""
    by_elements = is_view(step) and len(step.uses) == 1 and base_name(step.op) not in BY_ADDRESS
    return by_elements or step.op is aten.cat.default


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
