"""The one comparison of a pass with eager: whole if the graph is small, and else anchored.

Nothing here knows a session, so a real call, a compiler stage and a package are all judged alike.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..base.devices import crowds_the_job, main_device
from ..base.errors import ignoring
from ..base.isolation import isolated
from ..base.skips import Reason, Skip
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy
from ..graphs.value_log import Logged, LoggedCall, ValueLog
from ..inductor import post_grad
from ..inductor.caches import AOT_CACHE
from ..settings import Settings
from ..trace import graph_trace, ops
from ..trace.graph_recorder import Run, bytes_of
from ..trace.graph_trace import Form, GraphOutputs, NameRef, Trace
from ..trace.recorder import ThreadLocalFakeMode
from ..verdict.decide import Criteria
from ..verdict.graph_comparison import Comparison, DifferenceKind, compare, compare_forms, merged
from .anchors import Anchoring
from .anchors.following import StageRun
from .anchors.segments import CarryOver, Scope

if TYPE_CHECKING:  # it imports Inductor's compiler, whose import runs our hooks
    from ..inductor.stage_compiler import StageCompiler

# For each element that eager computes: the stage's graph has about three values for one of eager's.
_BYTES_IN_FLOAT32 = 16
# Below both sizes, a graph is judged from end to end.
_SMALL_STEPS, _SMALL_ELEMENTS = 64, 1 << 22
# Recordings that are kept: a forward and a backward for each of a few sizes.
_KEPT = 8


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledGraph:
    """A graph that Dynamo gave to Inductor, with the means to compile it again up to any stage."""

    name: str
    graph: GraphCopy
    compiler: StageCompiler


def needs_anchors(eager: Run) -> bool:
    is_large = len(eager.trace.steps) >= _SMALL_STEPS or eager.elements >= _SMALL_ELEMENTS
    return eager.is_fake or bool(eager.trace.effects) or is_large


def scope_of(settings: Settings, call: GraphCall, labels: Collection[str], **fields: Any) -> Scope:
    host = settings.memory_cap("cpu")
    criteria = Criteria(settings.tolerance, settings.comparator, call.max_bytes, host_bytes=host)
    return Scope(labels, criteria, settings.pure_ops, call.lost, **fields)


class PassComparison:
    """Compares one forward or backward pass of a call with `eager`, a run of Dynamo's graph.

        comparison = PassComparison(call, call.trace(graph), scope)
        ...  # the compiled pass runs, and its wrapper writes to comparison.log, if there is one
        found = comparison.finish(GraphOutputs.of(values))

    `forward` is the comparison of the forward pass that a backward pass belongs to. Afterwards,
    `of_stage` judges any stage of the compiler as if that had been the real call.
    """

    def __init__(
        self,
        call: GraphCall,
        eager: Run,
        scope: Scope,
        forward: PassComparison | None = None,
        *,
        has_backward: bool = False,
    ) -> None:
        self.call, self.eager, self.scope, self.values = call, eager, scope, call.values
        self.logs: list[ValueLog] = [*forward.logs] if forward else []  # of both passes
        self.carry: CarryOver | None = None
        self.is_wide = False  # see `check_passes`
        self._anchoring: Anchoring | None = None
        if (self.logs or needs_anchors(eager)) and not eager.error:
            self.logs.append(log := ValueLog(call.max_bytes))
            self.carry = CarryOver(call.max_bytes / 3) if has_backward else None
            anchors = forward.carry if forward else None
            criteria = dataclasses.replace(scope.criteria, will_repeat=scope.is_first_call)
            real = dataclasses.replace(scope, criteria=criteria, is_real=True)
            self._anchoring = Anchoring(
                eager, self.values, log, real, forward=anchors, carry=self.carry
            )
            # The anchoring holds the log. A cycle would keep their tensors until a collection.
            log.on_full = functools.partial(PassComparison._catch_up, weakref.proxy(self))

    @property
    def is_anchored(self) -> bool:
        return bool(self.logs) or self.is_wide

    @property
    def log(self) -> ValueLog | None:
        return self.logs[-1] if self._anchoring else None

    @property
    def nbytes(self) -> int:
        """The memory of its own that it holds, apart from that of the call."""
        held = [tensor for log in self.logs for tensor in log.tensors]
        held += self.carry.tensors if self.carry else ()
        held += () if self.eager.is_fake else self.eager.outcome.values.values()
        return bytes_of([*held, *self.values.values()]) - bytes_of(self.values.values())

    def again(self) -> PassComparison:
        """A copy of a finished forward comparison, for one of several backward passes to use up."""
        other = copy.copy(self)
        other.carry = self.carry and self.carry.again()
        return other

    def stop(self) -> None:
        """Ends the comparison of the running pass. The log's callbacks lead back to the log."""
        if (log := self.log) is not None:
            self._anchoring = log.on_full = log.on_write = None

    def _catch_up(self) -> None:
        """Compares what the log holds, and gives up the pass if the job needs the memory."""
        assert self._anchoring is not None
        call, log = self.call, self.logs[-1]
        try:
            isolated(self._anchoring.advance, call.devices)
            device = main_device(call.arguments.values())
            if not self._anchoring.is_over and crowds_the_job(device, call.max_bytes):
                raise Skip(Reason.GRAPH_MEMORY)
        except Exception:
            self.stop()
            self.carry = None
            log.forget(log.library_calls + 1)
            raise  # the wrapper's listener notes it as the log's error

    def finish(self, actual: GraphOutputs) -> Comparison:
        eager, scope, anchoring = self.eager, self.scope, self._anchoring
        if eager.error:
            return Comparison(rejection=(eager.error, eager.trace.steps[-1]))
        if not self.logs:
            return compare(eager, self.values, actual, scope.criteria, scope.labels)
        self.stop()
        if (log := self.logs[-1]).error or anchoring is None:  # see `_catch_up`
            raise log.error or Skip(Reason.GRAPH_MEMORY)
        forms = compare_forms(eager, actual, scope.labels)
        found = merged([forms, anchoring.finish(actual.values)])
        if self.carry:
            self.carry.end_forward(anchoring.flow, list(actual.values.values()))
        if not log.is_whole:
            log.forget(log.library_calls + 1)
        return found

    def of_stage(
        self, reference: Run, stage: Run, known_wrong: Collection[str] = ()
    ) -> tuple[Comparison, StageRun, dict[str, Any]]:
        """Compares the run of a compiler stage with a reference. Also gives the pairs it found."""
        labels, eager = self.scope.labels, self.eager
        calls = [own for log in self.logs for own in log.calls]
        forms = Comparison() if self.is_wide else compare_forms(reference, stage.outcome, labels)
        if self.is_wide:
            reference, stage, eager = map(_widened_run, (reference, stage, eager))
            calls = list(map(_widened_call, calls))
        followed = StageRun(stage.trace, self.values, eager.trace, calls, self.call.max_bytes)
        scope = self._later_scope(known_wrong=known_wrong, enough=1)
        anchoring = Anchoring(reference, self.values, followed.log, scope)
        followed.log.on_full = anchoring.advance
        found = anchoring.finish(followed.run(labels, lambda: anchoring.is_over))
        # The log and the anchoring refer to each other, and hold many tensors.
        followed.log.on_full, followed.log = None, ValueLog(0)
        return merged([forms, found]), followed, anchoring.pairs

    def with_real_call(self, stage: Run, actual: GraphOutputs) -> Comparison | None:
        """Compares the real call with a stage in eager's place. None unless the log is whole."""
        if not all(log.is_whole for log in self.logs):
            return None
        anchoring = Anchoring(stage, self.values, ValueLog.joined(self.logs), self._later_scope())
        forms = compare_forms(stage, actual, self.scope.labels)
        return merged([forms, anchoring.finish(actual.values)])

    def _later_scope(self, **fields: Any) -> Scope:
        called = {name for log in self.logs for name in log.planned}
        return dataclasses.replace(self.scope, really_called=called, **fields)


def check_passes(
    comparison: PassComparison, graph: GraphCopy, compiled: Callable[..., Any], wrapper: Any
) -> tuple[PassComparison, Comparison] | None:
    """How the post-grad graph behind `compiled` differs from Dynamo's, with both in float32.

    A fault in a small term, such as the cube in GELU, is lost in the rounding of 16-bit values, and
    two graphs that both run in float32 show it. `wrapper` is Inductor's object for that graph. No
    kernel is launched. It gives None if the two agree, or cannot be run in this way.
    """
    call, trace = comparison.call, comparison.eager.trace
    if call.lost or graph.lists or (graph.held and call.tangents):
        return None
    if not (graph_trace.has_halves(trace) and comparison.scope.criteria.automatic):
        return None
    computed = (name for step in trace.steps if not step.op.is_view for name in step.results)
    forms = (trace.forms[name] for name in (*trace.inputs, *computed) if name in trace.forms)
    if sum(form.kind[0] for form in forms) * _BYTES_IN_FLOAT32 > call.max_bytes:
        return None
    if graph.held:
        compiled = functools.partial(_with_copies_of_held, graph, wrapper)
    # The real values have been compared, so a graph that cannot run in this way loses little.
    with ignoring(Skip, RuntimeError, IndexError), post_grad.eagerly():
        run, wide = call.trace(compiled), copy.copy(comparison)
        wide.is_wide, wide.values = True, graph_trace.widened_values(call.values)
        found = Comparison() if run.error else wide.of_stage(comparison.eager, run)[0]
        if any(difference.kind is DifferenceKind.VALUES for difference in found.differences):
            return wide, found
    return None


def _widened_run(run: Run) -> Run:
    return dataclasses.replace(run, trace=graph_trace.widened(run.trace))


def _widened_call(call: LoggedCall) -> LoggedCall:
    def wide(values: list[Logged]) -> list[Logged]:
        tensors = {str(at): v.tensor for at, v in enumerate(values) if v.tensor is not None}
        return [Logged(own, is_own=True) for own in graph_trace.widened_values(tensors).values()]

    return dataclasses.replace(call, operands=wide(call.operands), results=wide(call.results))


def _with_copies_of_held(graph: GraphCopy, wrapper: Any, *inputs: Any) -> tuple[()]:
    """Runs the post-grad graph of an optimizer's step, whose state the graph holds as attributes.

    AOTAutograd's own code would pass it the real state, and so is left out. That serves for a graph
    with no outputs. It takes the attributes first, and of those the parameters.
    """
    count = len(inputs) - len(graph.held)
    held = zip(graph.held, inputs[count:], strict=True)
    first = sorted(held, key=lambda pair: not isinstance(pair[0], torch.nn.Parameter))
    if post_grad.run(wrapper, [*(own for _, own in first), *inputs[:count]]):
        raise Skip(Reason.NO_REFERENCE)
    return ()


class EagerRuns:
    """The eager side of one graph's comparisons.

    Recording a graph costs many times what running it does. An anchored comparison computes its
    own values from the trace, so it can use the trace of an earlier call with inputs of the same
    form, unless the data decided a branch or a size. Such a run is kept without its values.

    The attributes say what the recordings so far have shown about the graph.
    """

    def __init__(self, subject: CompiledGraph) -> None:
        self.written: frozenset[str] = frozenset()  # the inputs that it writes to
        self.undefined: frozenset[str] = frozenset()  # outputs that may hold anything
        self.can_run_late = False  # whether it is known to have no effect, draw or write
        self.function = subject.graph
        if subject.graph.user_function and subject.compiler.caches.hit == AOT_CACHE:
            # The cache has spared the function the calls that compiling makes, and may be stale.
            self.function = dataclasses.replace(subject.graph, user_function=None)
        self._kept: dict[Hashable, Run] = {}
        self._by_address = subject.graph.reads_beyond_views

    def of(self, call: GraphCall) -> Run:
        """With the backward if the call has tangents. It raises Skip where there is no run."""
        if (run := self._kept.get(_form_of(call, self._by_address))) is not None:
            return run
        run = call.trace(self.function)
        if run.error and (call.tangents or not run.is_rejected):
            raise Skip(Reason.GRADIENTS if call.tangents else Reason.NO_REFERENCE, run.error)
        if not call.tangents:
            self.written |= run.trace.written & call.arguments.keys()
            self.undefined = _undefined_outputs(run.trace)
            self.can_run_late = not (self.written or run.trace.effects)
        if needs_anchors(run) and not run.error and not _depends_on_data(run.trace):
            self._by_address |= any(ops.base_name(s.op) in ops.BY_ADDRESS for s in run.trace.steps)
            key = _form_of(call, self._by_address)
            self._kept = dict([*self._kept.items(), (key, _without_values(run))][-_KEPT:])
        return run


def _form_of(call: GraphCall, by_address: bool) -> Hashable:
    """All that a trace of the call can depend on, but for the elements of its tensors.

    Where an input starts in its storage matters to a trace that goes `by_address`, and to inputs
    that share a storage. Otherwise the batches that are cut from one tensor can share a trace.
    """
    values = call.values
    forms = tuple((k, Form.of(v) if isinstance(v, Tensor) else repr(v)) for k, v in values.items())
    autocast = tuple(call.autocast.items()), tuple(call.backward_autocast.items())
    history = call.leaves, call.interior, call.borrowed
    return forms, placement_of(values, by_address), autocast, history, call.default_dtype


def placement_of(inputs: Mapping[str, Any], by_offset: bool) -> Hashable:
    """Which inputs share a storage, and where in it they start.

    With `by_offset` it has where every input starts, for a graph that can tell.
    """
    with torch._C.DisableTorchFunction():
        plain = {
            name: value
            for name, value in inputs.items()
            if type(value) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(value)
        }
        offsets = tuple(value.storage_offset() for value in plain.values()) if by_offset else ()
        # This runs on every call of a graph that writes to an input, and nearly always ends here.
        if len({value.untyped_storage().data_ptr() for value in plain.values()}) == len(plain):
            return offsets
        groups = graph_trace.sharing_storage(plain)
        return offsets, tuple(tuple((k, plain[k].storage_offset()) for k in own) for own in groups)


def _depends_on_data(trace: Trace) -> bool:
    def example(value: Any) -> Any:
        form = trace.forms.get(value.name) if isinstance(value, NameRef) else None
        return torch.empty(0, dtype=form.dtype, device="meta") if form else value

    indexing = torch.ops.aten.index.Tensor
    return any(
        ops.depends_on_data(s.op, ops.map_leaves(s.args, example) if s.op is indexing else s.args)
        for s in trace.steps
    )


def _without_values(run: Run) -> Run:
    if run.is_fake:
        return run
    mode = ThreadLocalFakeMode()
    values: dict[str, Tensor] = {k: mode.from_tensor(v) for k, v in run.outcome.values.items()}
    outcome = dataclasses.replace(run.outcome, values=values)
    return dataclasses.replace(run, outcome=outcome, is_fake=True)


def _undefined_outputs(trace: Trace) -> frozenset[str]:
    """The labels of those that lie in memory from `empty`, which a later op may never fill."""
    empties = (step for step in trace.steps if ops.is_uninitialized(step.op))
    storages = {trace.memory[name] for step in empties for name in step.results if name}
    return frozenset(k for k, name in trace.outputs.items() if trace.memory.get(name) in storages)
