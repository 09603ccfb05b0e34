"""Which stage of the compiler, and which of its rewrites, first makes a call go wrong."""

from __future__ import annotations

import bisect
import dataclasses
from dataclasses import dataclass, field

from ..base.guard import swallowed
from ..graphs.call import GraphCall
from ..graphs.stage import REBUILT, Build, Recompiler, Rewrite, Stage
from ..trace.graph_outputs import GraphOutputs
from ..trace.graph_recorder import Run
from ..trace.graph_trace import Trace, TraceStep
from ..verdict.decide import Criteria
from ..verdict.graph.comparison import Comparison, Difference, DifferenceKind, compare
from .divergence import first_divergence, replaced_ops

# A rewrite may be this many times farther from float64 than eager is, and still only round.
_WORSE_THAN_EAGER = 4


@dataclass(frozen=True)
class Blame:
    stage: Stage | None  # None if the stages could not be rebuilt
    culprit: Rewrite | None = None
    step: TraceStep | None = None  # the first that differs
    error: str | None = None  # what the guilty graph raised, or why there is no stage
    before: Trace | None = None
    after: Trace | None = None  # None for generated code, which has no trace
    traces: dict[Stage, Trace] = field(default_factory=dict)  # of every stage that was rebuilt


@dataclass(frozen=True)
class _Probe:
    build: Build
    run: Run
    differences: tuple[Difference, ...]

    @property
    def wrong(self) -> bool:
        return bool(self.differences or self.run.error)


class PassBisector:
    """Into one mismatch: `found` tells how `actual` differs from `eager`, a run of `call`."""

    def __init__(
        self,
        compiler: Recompiler,
        call: GraphCall,
        eager: Run,
        actual: GraphOutputs,
        found: Comparison,
        criteria: Criteria,
    ) -> None:
        self._compiler, self._call, self._criteria = compiler, call, criteria
        self._eager, self._actual, self._found = eager, actual, found
        self._trouble: str | None = None

    def blame(self, *, kernel_failed: bool = False) -> Blame | None:
        """None if the mismatch is only the compiler's other way of rounding.

        If a kernel has failed, all that is left to ask is whether the graph was wrong as well.
        """
        last = self._probe(Stage.POST_GRAD)
        if kernel_failed and not (last and last.wrong):
            return Blame(Stage.CODE)
        if last and not last.wrong and self._is_rounding(last.run):
            return None
        probes = {stage: self._probe(stage) for stage in REBUILT[:-1]} | {Stage.POST_GRAD: last}
        built = {stage: probe for stage, probe in probes.items() if probe}
        traces = {Stage.EAGER: self._eager.trace} | {s: p.run.trace for s, p in built.items()}
        if last and not last.wrong:
            blame = self._generated_code(last)
        elif (stage := _first_wrong(built)) is not None:
            earlier = [s for s in traces if s.position < stage.position]
            blame = self._narrow(stage, built[stage], traces[earlier[-1]])
        else:
            blame = Blame(None, error=self._trouble, before=self._eager.trace)
        return dataclasses.replace(blame, traces=traces)

    def _probe(
        self, stage: Stage, limit: int | None = None, *, as_called: bool = False
    ) -> _Probe | None:
        try:
            build = self._compiler.build(self._call, stage, limit, as_called=as_called)
            run = self._call.run(build.function)
            return _Probe(build, run, () if run.error else self._differences(run))
        except Exception as error:
            reason = swallowed(f"rebuilding {stage.value}", error)
            self._trouble = f"{stage.value}: {reason}"
            return None

    def _differences(self, run: Run) -> tuple[Difference, ...]:
        labels = [k for k in self._found.labels if k not in run.random - self._eager.random]
        found = self._compare(self._eager, run.outcome, labels).differences
        if not self._found.only_zero_signs:  # they are not what went wrong in the real call
            found = _without_zero_signs(found)
        return () if self._rounds_otherwise(run, found) else found

    def _rounds_otherwise(self, run: Run, found: tuple[Difference, ...]) -> bool:
        """Eager's library ops hide their own roundings; a decomposition shows them."""
        if not (found and self._criteria.automatic and all(map(_is_as_accurate, found))):
            return False
        labels = [difference.label for difference in found]
        return not self._compare(run, self._eager.outcome, labels).differences

    def _is_rounding(self, last: Run) -> bool:
        """Whether the real call agrees with the last graph, which agrees with eager."""
        left = self._compare(last, self._actual, self._found.labels).differences
        # Kernels choose between zeros as they like, in max, min and relu.
        return not _without_zero_signs(left) and self._criteria.automatic

    def _compare(self, reference: Run, actual: GraphOutputs, labels: list[str]) -> Comparison:
        return compare(reference, self._call.values, actual, self._criteria, labels)

    def _generated_code(self, last: _Probe) -> Blame:
        suspects = last.build.left_to_codegen
        culprit = Rewrite(" or ".join(suspects)) if suspects else None
        needed = last.run.trace.only(self._found.labels[:1]).steps
        step = next((step for step in reversed(needed) if step.origin.source), None)
        return Blame(Stage.CODE, culprit, step, before=last.run.trace)

    def _narrow(self, stage: Stage, whole: _Probe, previous: Trace) -> Blame:
        if stage is Stage.AOT and self._compiler.overlap_is_new(self._call):
            fresh = self._probe(stage, as_called=True)
            if fresh and not fresh.wrong:
                culprit = Rewrite("AOTAutograd (no guard on input aliasing or offsets)")
                return self._between(stage, culprit, fresh.run.trace, whole.run)
        rewrites = whole.build.rewrites
        probes: dict[int, _Probe | None] = {len(rewrites): whole}

        def is_wrong(limit: int) -> bool:
            probe = probes[limit] = self._probe(stage, limit)
            return probe is not None and probe.wrong

        count = bisect.bisect_left(range(len(rewrites)), True, key=is_wrong)
        after, before = probes[count] or whole, probes.get(count - 1)
        trace = before.run.trace if before else previous
        blame = self._between(stage, rewrites[count - 1] if count else None, trace, after.run)
        if count == 0 and stage is Stage.AOT:
            return dataclasses.replace(blame, culprit=_tracing_culprit(blame))
        return blame

    def _between(self, stage: Stage, culprit: Rewrite | None, before: Trace, after: Run) -> Blame:
        if after.error:
            step = next(reversed(after.trace.steps), None)
        else:
            step = first_divergence(before, after.trace, self._call.values, self._found.labels[0])
        return Blame(stage, culprit, step, after.error, before, after.trace)


def _first_wrong(probes: dict[Stage, _Probe]) -> Stage | None:
    """The first of the wrong stages at the end: what a later stage puts right did no harm."""
    first = None
    for stage in reversed(probes):
        if not probes[stage].wrong:
            break
        first = stage
    differing = [s for s in probes if first and s.position >= first.position]
    # A graph that raises is a finding, but one with the mismatch itself is better evidence.
    return next((stage for stage in differing if probes[stage].differences), first)


def _without_zero_signs(differences: tuple[Difference, ...]) -> tuple[Difference, ...]:
    return tuple(
        difference for difference in differences if difference.kind is not DifferenceKind.ZERO_SIGN
    )


def _is_as_accurate(difference: Difference) -> bool:
    own, eager = difference.mismatch.kernel_error, difference.mismatch.eager_error
    return own is not None and eager is not None and own <= _WORSE_THAN_EAGER * eager


def _tracing_culprit(blame: Blame) -> Rewrite:
    """With an empty table, AOTAutograd still functionalizes, and decomposes some ops."""
    if blame.step and blame.before and blame.after:
        ops = replaced_ops(blame.before, blame.after, blame.step.origin)
        computing = [op for op in ops if not op.endswith("_")]
        if computing:
            return Rewrite(f"{' or '.join(computing)} decomposition")
    return Rewrite("AOTAutograd (functionalization and its runtime wrappers)")
