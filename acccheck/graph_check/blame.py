"""Finds the stage of the compiler, the rewrite and the op that first make a call go wrong."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..base.errors import ignoring
from ..base.guard import swallowed
from ..base.skips import OUT_OF_TIME, Reason, Skip
from ..graphs.stage import REBUILT, Build, Rewrite, Setting, Stage
from ..inductor import post_grad
from ..report.records import FailureKind
from ..trace.dataflow import View, segment_trace
from ..trace.graph_recorder import Run
from ..trace.graph_trace import GraphOutputs, Origin, Trace, TraceStep, renamed_step
from ..verdict.graph_comparison import Comparison, Difference, DifferenceKind, Excerpt, compare
from ..verdict.metrics import relative_error
from .anchors.following import StageRun
from .comparing import PassComparison
from .values.pairing import paired_results

if TYPE_CHECKING:  # it imports Inductor's compiler, whose import runs our hooks
    from ..inductor.stage_compiler import StageCompiler

# Two ways to compute one value differ by less than this many units of its dtype, as a norm.
_NOISE_UNITS = 8
# An error below this share of the largest one is not what the mismatch came from.
_SHARE = 0.01
# A rewrite may be this many times farther from float64 than eager is, and still only round.
_WORSE_THAN_EAGER = 4
# Kernels choose between zeros as they like, and torch does not keep a view apart from its base. So
# in a stage these count only if they are what went wrong in the real call.
_MINOR = {DifferenceKind.ZERO_SIGN, DifferenceKind.IDENTITY}
_NO_GUARD = Rewrite("AOTAutograd (no guard on input aliasing or offsets)")
_AUTOCAST = Rewrite(
    "AOTAutograd (it traces the backward under the forward's autocast)",
    (Setting.of_functorch("backward_pass_autocast", "off"),),
)
# Our own compilations never use a cache, so a trial of this needs no change.
NO_CACHES = Setting("TORCHINDUCTOR_FORCE_DISABLE_CACHES=1")


@dataclass
class Blame:
    """What is at fault for a call that differs from eager. `failure.py` puts it into words."""

    stage: Stage | None  # None if the stages could not be rebuilt
    culprit: Rewrite | None = None
    step: TraceStep | None = None  # the first that differs
    before: Trace | None = None
    after: Trace | None = None  # None for generated code, which has no trace
    error: str | None = None  # what the guilty graph raised, or why there is no stage
    traces: dict[Stage, Trace] = field(default_factory=dict)  # of every stage that was rebuilt
    # Of an anchored comparison: the stretch of eager that `before` and `after` stand beside.
    excerpt: Excerpt | None = None
    kind: FailureKind = FailureKind.GRAPH
    note: str = ""  # for any other kind: a sentence on the cause, for the log
    is_rounding: bool = False  # for a NaN that eager lacks: whether a legal rounding made it
    is_wide: bool = False  # whether the difference shows only with both graphs in float32
    workaround: Setting | None = None  # one that was tried, and repaired the call

    @classmethod
    def unsearched(cls, stage: Stage | None, found: Comparison, eager: Run, **fields: Any) -> Blame:
        """For a difference of which only eager's side can be shown."""
        excerpt = next(iter(found.excerpts), None)
        return cls(stage, before=None if excerpt else eager.trace, excerpt=excerpt, **fields)


class _OutOfTime(Exception):
    pass


@dataclass
class _StageTrial:
    """One stage, with some of its rewrites, run on the call and compared with eager."""

    build: Build
    run: Run
    differences: tuple[Difference, ...] = ()
    wrong: bool = False
    is_whole: bool = True  # whether all of it could be compared
    rounds_differently: bool = False  # whether only its own roundings explain its difference
    # Of an anchored comparison.
    excerpt: Excerpt | None = None
    followed: StageRun | None = None
    pairs: dict[str, Any] = field(default_factory=dict)  # from eager's names to the stage's

    @property
    def is_right(self) -> bool:
        return self.is_whole and not self.wrong


@dataclass
class PassBisector:
    """Finds what is to blame for one mismatch, where `found` tells how `actual` differs from eager.

    It goes back from the post-grad graph to the last stage that is right, and then bisects the
    rewrites of the stage after that one. The post-grad passes take one compilation in all, since
    the graph is copied between them.
    """

    compiler: StageCompiler
    comparison: PassComparison
    actual: GraphOutputs
    found: Comparison
    compiled: Any = None  # Inductor's object for the wrapper that ran, if there was one
    has_time: Callable[[], bool] = lambda: True

    def __post_init__(self) -> None:
        self._call, self._eager = self.comparison.call, self.comparison.eager
        self._ignored = _MINOR - {difference.kind for difference in self.found.differences}
        self._trouble: str | None = None  # why the latest stage could not be rebuilt

    def blame(self, *, kernel_failed: bool = False) -> Blame | None:
        """None if the mismatch is only the compiler's other way of rounding.

        If a kernel has failed, all that is left to ask is whether the graph was wrong as well.
        """
        last, is_wide = self._probe(Stage.POST_GRAD), self.comparison.is_wide
        if is_wide and not (last and last.differences):
            return None
        if kernel_failed and not (last and last.wrong):
            return Blame(Stage.CODE)
        if last and last.is_right and self._is_rounding(last):
            return None
        try:
            blame = self._search(last)
        except _OutOfTime:
            if is_wide:  # only its culprit could tell it from rounding
                raise Skip(Reason.UNDECIDED, OUT_OF_TIME) from None
            stage, error = (Stage.CODE, None) if last and last.is_right else (None, OUT_OF_TIME)
            return Blame.unsearched(stage, self.found, self._eager, error=error)
        blame.is_wide = is_wide
        # Decompositions and constant folding may round a constant, which float32 then shows.
        may_round = blame.stage is Stage.AOT or (blame.culprit and blame.culprit.folds_constants)
        return None if is_wide and (may_round or blame.stage is None or blame.error) else blame

    def workaround(self, blame: Blame) -> Setting | None:
        """The narrowest of the culprit's settings that repairs this call, if there is time."""
        switches = blame.culprit.switches if blame.culprit and not self.found.rejection else ()
        return next((s for s in switches if self.has_time() and self._repairs(s)), None)

    def _repairs(self, setting: Setting) -> bool:
        """Whether the post-grad graph is then right, and compiles to code that agrees with it.

        That code is not run if the comparison needs anchors, which only a checked wrapper logs.
        """
        compiler, call, labels = self.compiler, self._call, self.comparison.scope.labels
        with ignoring(Exception):  # a setting may well break the compilation
            build = compiler.build(call, Stage.POST_GRAD, setting=setting)
            if not (trial := self._tried(build, build.function, labels)).is_right:
                return False
            code = compiler.build(call, Stage.CODE, setting=setting)
            if self.comparison.is_anchored:  # only that code shows which outputs are one object
                return DifferenceKind.IDENTITY in self._ignored
            actual = GraphOutputs.of(compiler.run_generated(code, call))
            left = self._compare(trial.run, actual, labels)
            return not (left.undecided or _without(self._ignored, left.differences))
        return False

    def _search(self, last: _StageTrial | None) -> Blame:
        trials = self._stages(last)
        if last and last.is_right:
            blame = self._generated_code(last)
        elif last and not last.wrong:
            blame = Blame(None, error="some of their values cannot be compared")
        elif (stage := _first_wrong(trials)) is not None:
            earlier = [trial for own, trial in trials.items() if own.position < stage.position]
            blame = self._narrow(stage, trials[stage], earlier[-1] if earlier else None)
        else:
            blame = Blame(None, error=self._trouble, before=self._eager.trace)
        if blame.after is None and self.found.excerpts:
            blame.excerpt, blame.before = self.found.excerpts[0], None
        if not blame.excerpt:
            blame.traces = {stage: trial.run.trace for stage, trial in trials.items()}
        return blame

    def _stages(self, last: _StageTrial | None) -> dict[Stage, _StageTrial]:
        """All stages of a small graph, for its dump. Of a large one, as few as will do."""
        trials = {Stage.POST_GRAD: last}
        for stage in reversed(REBUILT[:-1]):
            if self.comparison.is_anchored and any(t and not t.wrong for t in trials.values()):
                break
            # The partitioner's graphs are those from which the post-grad passes started.
            whole = last.build if last and stage is Stage.PARTITIONER else None
            trials[stage] = self._probe(Stage.POST_GRAD, 0, whole) if whole else self._probe(stage)
        return {stage: trial for stage in REBUILT if (trial := trials.get(stage))}

    def _probe(
        self, stage: Stage, limit: int | None = None, whole: Build | None = None, **options: Any
    ) -> _StageTrial | None:
        """`whole` is a build of the same stage, which may have a copy of the graph at `limit`."""
        # The whole post-grad stage tells a bug from rounding, so it is built however late it is.
        if (stage, limit) != (Stage.POST_GRAD, None) and not self.has_time():
            raise _OutOfTime
        try:
            if whole and limit is not None and limit in whole.copies:
                return self._tried(whole, whole.copies[limit])
            build = self.compiler.build(self._call, stage, limit, **options)
            return self._tried(build, build.function)
        except Exception as error:
            self._trouble = f"{stage.value}: {swallowed(f'rebuilding {stage.value}', error)}"
            return None

    def _tried(self, build: Build, function: Any, labels: Collection[str] = ()) -> _StageTrial:
        """Of a small graph it compares `labels`, or else the values that were found wrong."""
        is_anchored, is_rejected = self.comparison.is_anchored, bool(self.found.rejection)
        run = (self._call.trace if is_anchored and not is_rejected else self._call.run)(function)
        if run.error and not (run.op_raised or is_rejected):
            raise Skip(Reason.NO_REFERENCE, run.error)
        if is_rejected or run.error:  # it is right if it raises exactly where eager does
            return _StageTrial(build, run, wrong=is_rejected != bool(run.error))
        trial = _StageTrial(build, run)
        if is_anchored:
            known = self.found.labels
            found, trial.followed, trial.pairs = self.comparison.of_stage(self._eager, run, known)
            trial.excerpt = next(iter(found.excerpts), None)
            trial.is_whole = not (found.gap or found.undecided)
        else:
            found = self._compare(self._eager, run.outcome, labels or self.found.labels)
        if differences := _without(self._ignored, found.differences):
            trial.rounds_differently = self._rounds_differently(run, differences)
            if not trial.rounds_differently:
                trial.differences, trial.wrong = differences, True
        return trial

    def _rounds_differently(self, run: Run, found: tuple[Difference, ...]) -> bool:
        """Eager's library ops hide their own roundings; a decomposition shows them."""
        if not (self.comparison.scope.criteria.automatic and all(map(_is_as_accurate, found))):
            return False
        if self.comparison.is_anchored:
            return not self.comparison.of_stage(run, self._eager)[0].differences
        return not self._compare(run, self._eager.outcome, [d.label for d in found]).differences

    def _is_rounding(self, last: _StageTrial) -> bool:
        """Whether the real call agrees with the last graph, which agrees with eager."""
        if self.found.rejection or not self.comparison.scope.criteria.automatic:
            return False
        if self.comparison.is_anchored:
            left = self.comparison.with_real_call(last.run, self.actual)
        else:
            left = self._compare(last.run, self.actual, self.found.labels)
        # Kernels choose between zeros as they like, in max, min and relu.
        harmless = self._ignored | {DifferenceKind.ZERO_SIGN}
        if left is not None:
            return not (_without(harmless, left.differences) or left.gap or left.rejection)
        differences = _without(harmless, self.found.differences)
        if differences and last.rounds_differently:  # and the log that could tell is gone
            raise Skip(Reason.GRAPH_MEMORY)
        return not differences

    def _compare(self, reference: Run, actual: GraphOutputs, labels: Collection[str]) -> Comparison:
        return compare(reference, self._call.values, actual, self.comparison.scope.criteria, labels)

    def _generated_code(self, last: _StageTrial) -> Blame:
        suspects = last.build.left_to_codegen
        culprit = Rewrite(" or ".join(suspects)) if suspects else None
        wrong = next(iter(self.found.excerpts), None)
        trace = wrong.eager.trace if wrong else last.run.trace.only(self.found.labels[:1])
        latest = next((step for step in reversed(trace.steps) if step.origin.source), None)
        blame = Blame(Stage.CODE, culprit, self._known_step() or latest, last.run.trace)
        if (cache := self.compiler.caches.hit) and self.compiled and not suspects:
            with ignoring(Skip):
                ran = post_grad.graph_of(self.compiled.inductor_post_grad_graph_str, {})
                fresh = last.build.graphs[-1 if self._call.tangents else 0]
                if how := post_grad.difference(ran, fresh):
                    blame.kind, blame.culprit = FailureKind.CACHE, stale_entry_in(cache)
                    blame.note = f"A fresh compilation is right. Beside it, the cached graph {how}"
        return blame

    def _known_step(self) -> TraceStep | None:
        return self.found.rejection[1] if self.found.rejection else self.found.step

    def _narrow(self, stage: Stage, whole: _StageTrial, previous: _StageTrial | None) -> Blame:
        if stage is Stage.AOT and (blame := self._assumption(whole)):
            return blame
        if stage is Stage.PARTITIONER and whole.build.copies:  # it was the post-grad stage's build
            whole = self._probe(stage) or whole
        build = whole.build
        trials: dict[int, _StageTrial | None] = {len(build.rewrites): whole}

        def is_wrong(limit: int) -> bool:
            if limit not in trials:
                trials[limit] = self._probe(stage, limit, build)
            return (trial := trials[limit]) is not None and trial.wrong

        def first_wrong(limits: Sequence[int]) -> int:
            return bisect.bisect_left(limits, True, hi=len(limits) - 1, key=is_wrong)

        # First the passes that changed the graph, then the patterns of the guilty one.
        starts = {end: start for start, end in build.changes}
        ends = sorted({0, *starts, len(build.rewrites)})
        at = first_wrong(ends)
        right = ends[at - 1] if at else -1
        limits = range(max(right, starts.get(ends[at], right)) + 1, ends[at] + 1) or [ends[at]]
        count = limits[first_wrong(limits)]
        before = trials.get(count - 1) or trials.get(right) or previous
        blame = self._between(stage, before, trials.get(count) or whole)
        if count or stage is Stage.AOT:
            blame.culprit = build.rewrites[count - 1] if count else _tracing_culprit(blame)
        return blame

    def _assumption(self, wrong: _StageTrial) -> Blame | None:
        """AOTAutograd compiles for what it assumes of later calls, and guards on none of it."""
        call, trials = self._call, list[tuple[Rewrite, dict[str, Any]]]()
        if self.compiler.overlap_is_new(call):
            trials.append((_NO_GUARD, {"as_called": True}))
        if call.tangents and call.autocast != call.backward_autocast:
            kinds = [{"device_type": k, "dtype": v} for k, v in call.backward_autocast.items()]
            as_called = Setting.of_functorch("backward_pass_autocast", kinds or "off")
            trials.append((_AUTOCAST, {"setting": as_called}))
        for culprit, options in trials:
            if (fresh := self._probe(Stage.AOT, **options)) and not fresh.wrong:
                return dataclasses.replace(self._between(Stage.AOT, fresh, wrong), culprit=culprit)
        return None

    def _between(self, stage: Stage, before: _StageTrial | None, after: _StageTrial) -> Blame:
        """The two graphs, cut down to the wrong part, and the step at which they differ."""
        old, new = before.run.trace if before else self._eager.trace, after.run.trace
        arguments, excerpt, step = self._call.values, None, self._known_step()
        if after.excerpt and (cut := _cut_like(after.excerpt, after)):
            new, excerpt, arguments = cut, after.excerpt, after.excerpt.arguments
            old = (before and _cut_like(excerpt, before)) or excerpt.eager.trace
        if after.run.error:
            step = next(reversed(new.steps), None)
        elif step is None:
            label = next(iter(new.outputs)) if excerpt else after.differences[0].label
            step = first_divergence(old, new, arguments, label)
        return Blame(stage, None, step, old, new, after.run.error, excerpt=excerpt)


def stale_entry_in(cache: str) -> Rewrite:
    return Rewrite(f"a stale entry in {cache}", (NO_CACHES,))


def _first_wrong(trials: dict[Stage, _StageTrial]) -> Stage | None:
    """The first of the wrong stages at the end: what a later stage puts right did no harm."""
    wrong = [*itertools.takewhile(lambda stage: trials[stage].wrong, reversed(trials))][::-1]
    # A graph that raises is wrong, but one with the mismatch itself is better evidence.
    return min(wrong, key=lambda stage: not trials[stage].differences, default=None)


def _without(kinds: set[DifferenceKind], found: tuple[Difference, ...]) -> tuple[Difference, ...]:
    return tuple(difference for difference in found if difference.kind not in kinds)


def _is_as_accurate(found: Difference) -> bool:
    own, eager = found.mismatch.kernel_error, found.mismatch.eager_error
    return own is not None and eager is not None and own <= _WORSE_THAN_EAGER * eager


def _tracing_culprit(blame: Blame) -> Rewrite:
    """With an empty table, AOTAutograd still functionalizes, and decomposes some ops."""
    if blame.step and blame.before and blame.after:
        origin = blame.step.origin
        kept = {_family(step) for step in blame.after.steps if step.origin == origin}
        steps = (s for s in blame.before.steps if s.origin == origin and _family(s) not in kept)
        if gone := dict.fromkeys(_family(s) for s in steps if not (s.op.is_view or s.writes)):
            return Rewrite(f"{' or '.join(gone)} decomposition")
    return Rewrite("AOTAutograd (functionalization and its runtime wrappers)")


def first_divergence(
    before: Trace, after: Trace, arguments: Mapping[str, Any], label: str
) -> TraceStep | None:
    """The step of `after` that first gives another value, or the step of `before` that it lost.

    Where all values agree, as when only aliasing changed, it is the step that made `label`.
    """
    results = paired_results(before, after, arguments)
    errors = [(step, relative_error(new, old), _noise(new, old)) for step, new, old in results]
    largest = max((min(error, 1.0) for _, error, noise in errors if error > noise), default=0.0)
    clear = (s for s, error, noise in errors if error > noise and error >= _SHARE * largest)
    # In 16 bits, a fault of a few percent is within what counts as noise.
    if step := next(clear, None) or next((step for step, error, _ in errors if error), None):
        return _cause(before, after, step.origin) or step
    return maker_of(before, label) or maker_of(after, label)


def maker_of(trace: Trace, label: str) -> TraceStep | None:
    """The last step that computed into the memory of an output."""
    storage = trace.memory.get(trace.outputs.get(label, ""))
    for step in reversed(trace.steps):
        names = [*step.writes, *([] if step.op.is_view else step.results)]
        if any(name and trace.memory[name] == storage for name in names):
            return step
    return None


def _noise(actual: Tensor, expected: Tensor) -> float:
    """The relative error that rounding explains."""
    dtypes = [v.dtype for v in (actual, expected) if v.is_floating_point() or v.is_complex()]
    return _NOISE_UNITS * max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)


def _cause(before: Trace, after: Trace, origin: Origin) -> TraceStep | None:
    """The one op of this node that was exchanged; or if none was, a removed step that fed it."""
    old, new = ([s for s in trace.steps if s.origin == origin] for trace in (before, after))
    if len(old) != len(new):
        return None
    if exchanged := [now for was, now in zip(old, new, strict=True) if was.op != now.op]:
        return exchanged[0]
    used = {name for step in old for name in step.uses}
    remaining = {(step.origin, _family(step)) for step in after.steps}
    computed = (s for s in before.steps if s.origin.node and not s.random)
    lost = (s for s in computed if (s.origin, _family(s)) not in remaining)
    return next((step for step in lost if not used.isdisjoint(step.results)), None)


def _family(step: TraceStep) -> str:
    """The same for an op and its in-place form."""
    return str(step.op.overloadpacket).rstrip("_")


def _cut_like(excerpt: Excerpt, trial: _StageTrial) -> Trace | None:
    """The stage's ops between the anchors of eager's excerpt and its wrong value.

    It takes the excerpt's arguments, and whatever else it reads becomes a constant. None if the
    stage has no such value.
    """
    if (stage := trial.followed) is None:
        return None
    (label,), flow, pairs = excerpt.eager.trace.outputs, stage.flow, trial.pairs
    target = flow.outputs.get(label) or pairs.get(label) or pairs.get(excerpt.value)
    if target is None:
        return None
    names = {name: name for name in excerpt.arguments if name in flow.given}
    constants = {**flow.given, **stage.served}
    for name, value in excerpt.arguments.items():
        own: View | None = pairs.get(name)
        if own and own.value != target.value and isinstance(value, Tensor):
            constants[own.value] = flow.forms[own.value].holding(value)
            names |= {own.value: name} if constants[own.value] is value else {}
    nodes = flow.needed([target.value], constants.keys())
    trace = segment_trace((node for node in nodes if not node.effect), {label: target})
    # The stage's own names must not be taken for eager's.
    clashes = (name for name in trace.memory if name in excerpt.arguments and name not in names)
    names |= {name: f"{name}_here" for name in clashes}
    given = [name for name in trace.inputs if names.get(name) in excerpt.arguments]
    return dataclasses.replace(
        trace,
        inputs=tuple(names[name] for name in given),
        steps=tuple(renamed_step(step, names) for step in trace.steps),
        outputs={label: names.get(target.name, target.name)},
        memory={names.get(name, name): number for name, number in trace.memory.items()},
        constants={names.get(n, n): constants[n] for n in trace.inputs if n not in given},
    )
