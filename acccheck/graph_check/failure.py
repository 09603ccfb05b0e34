"""A wrong graph, as the log and the report tell it."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base import devices
from ..base.guard import swallowed
from ..base.log import logger, printable
from ..dumps.graph_dump import write_dump
from ..graphs.call import GraphCall
from ..graphs.stage import Stage
from ..inductor.stale_cache import AOT_CACHE
from ..replay.graph_replay import GraphDump
from ..report.records import Failure
from ..session.context import KernelNaN
from ..session.state import Session
from ..snapshot import Snapshot
from ..trace.graph_recorder import Run
from ..trace.graph_trace import GraphOutputs
from ..verdict.graph_comparison import Comparison, DifferenceKind
from .blame import Blame, stale_cache_of

UNKNOWN_STAGE, CACHE, PACKAGE = "unknown_stage", "cache", "package"
NOT_FINITE = "not_finite"
NOT_ROUNDING = "Rounding does not explain it: suspect a pass of the compiler."
_CURE = "TORCHINDUCTOR_EMULATE_PRECISION_CASTS=1 makes kernels round to 16 bits as eager does"
_LISTED = 5  # differences named in the log; a wrong backward can have one for every parameter


@dataclass(frozen=True)
class GraphFinding:
    graph: str
    invocation: int
    call: GraphCall
    eager: Run
    actual: GraphOutputs
    comparison: Comparison
    blame: Blame
    is_wide: bool = False

    @property
    def stage(self) -> str:
        if self.blame.not_finite:
            return NOT_FINITE
        if self.blame.stale or self.blame.shipped:
            return CACHE if self.blame.stale else PACKAGE
        return self.blame.stage.value if self.blame.stage else UNKNOWN_STAGE

    @property
    def culprit(self) -> str | None:
        if self.blame.not_finite and self.blame.step:
            return str(self.blame.step.op)
        return self.blame.culprit.name if self.blame.culprit else None


def report(
    session: Session, finding: GraphFinding, known: dict[Hashable, Failure], options: dict[str, Any]
) -> None:
    """Dumps and publishes a finding, unless it repeats a `known` one of that stage and culprit."""
    with session.investigating():
        if (key := (finding.stage, finding.culprit)) in known:
            session.repeat(known[key])
            return
        failure = _failure(finding, None)
        with session.describing(failure):
            if (folder := _dump(session, finding, failure, options)) is not None:
                failure = dataclasses.replace(
                    _failure(finding, folder),
                    snapshot=session.folder.relative(
                        folder / f"data_fail_{finding.invocation}.pth"
                    ),
                    script=session.folder.relative(folder / "replay.py"),
                )
            known[key] = failure
            session.publish(failure)


def stale_entry(graph: str, invocation: int, difference: str) -> Failure:
    """For a graph that is right in this run, and that a run without acccheck would not get."""
    culprit = stale_cache_of(AOT_CACHE)
    what = f"a run without acccheck is served a cached graph that {difference}"
    lines = (
        f"CHECK ACCURACY FAILED! Graph: {graph}, Stage: {CACHE}, {what}",
        "  This run has cache keys of its own, and its graph is right",
        f"  Culprit: {culprit.name}",
        f"  To turn it off: {culprit.setting}",
    )
    details = {"differences": [what], "setting": culprit.setting}
    message = "\n".join(map(printable, lines))
    return Failure(
        "graph", CACHE, invocation, message, graph=graph, culprit=culprit.name, details=details
    )


def legal_rounding(has_halves: bool) -> str:
    """The cause and the cure of a NaN that rounding explains."""
    cure = f"{_CURE}; or clamp" if has_halves else "clamp"
    return f"The cause is a legal rounding, not a miscompile. Cure: {cure} that op's input."


def kernel_nan_failure(
    graph: str, invocation: int, labels: Sequence[str], made: KernelNaN, is_backward: bool
) -> Failure:
    """For a NaN in a call that eager cannot repeat. The kernel has passed, so there is no dump."""
    kind, cause = DifferenceKind.NOT_FINITE, legal_rounding(made.has_halves)
    what = f"{made.kernel} made a NaN where eager's ops give a number from the same inputs"
    differences = [f"{label} has a NaN" for label in labels]
    lines = [
        f"CHECK ACCURACY FAILED! Graph: {graph}, Stage: {NOT_FINITE}, {what}",
        *listed(differences),
        f"  {cause}",
        *([f"  Made by: {made.op}"] if made.op else []),
        *([f"  Source: {made.source}"] if made.source else []),
    ]
    details = {"differences": [what, *differences], "kinds": [kind.name], "backward": is_backward}
    return Failure(
        level="graph",
        name=NOT_FINITE,
        invocation=invocation,
        message="\n".join(map(printable, lines)),
        graph=graph,
        ops=[made.op] if made.op else [],
        source=made.source,
        culprit=made.op,
        details=details | {"cause": cause, "is_legal": True},
    )


def listed(differences: Sequence[str]) -> Iterator[str]:
    """The lines of a failure's message that name its first few differences."""
    yield from (f"  {difference}" for difference in differences[:_LISTED])
    if len(differences) > _LISTED:
        yield f"  and {len(differences) - _LISTED} more"


def _failure(finding: GraphFinding, folder: Path | None) -> Failure:
    blame, step = finding.blame, finding.blame.step
    differences = finding.comparison.differences
    return Failure(
        level="graph",
        name=finding.stage,
        invocation=finding.invocation,
        message="\n".join(map(printable, _lines(finding, folder))),
        graph=finding.graph,
        ops=[str(step.op)] if step else [],
        source=step.origin.source if step else None,
        culprit=finding.culprit,
        mismatches=[dataclasses.asdict(d.mismatch) | {"label": d.label} for d in differences],
        details={
            "differences": _descriptions(finding.comparison),
            "kinds": sorted({difference.kind.name for difference in differences}),
            "node": step.node if step else None,
            "dynamo_node": step.origin.node if step else None,
            "excerpt": blame.finding is not None,
            "backward": bool(finding.call.tangents),
            "setting": blame.culprit.setting if blame.culprit else None,
            "cause": blame.not_finite,
            "is_legal": blame.not_finite not in (None, NOT_ROUNDING),
            "error": blame.error,
            "eager_error": rejection[0] if (rejection := finding.comparison.rejection) else None,
        },
    )


def _descriptions(comparison: Comparison) -> list[str]:
    found = [difference.describe() for difference in comparison.differences]
    if comparison.rejection:
        found.append(
            f"the compiled graph returns numbers, and eager raises {comparison.rejection[0]}"
        )
    return found


def _lines(finding: GraphFinding, folder: Path | None) -> Iterator[str]:
    blame = finding.blame
    what = finding.comparison.headline
    yield (
        f"CHECK ACCURACY FAILED! Graph: {finding.graph}, Stage: {finding.stage}, "
        f"{what}, dump_path: {folder}"
    )
    yield from listed(_descriptions(finding.comparison))
    if blame.stage is None:
        yield f"  The stage is unknown, as the stages could not be rebuilt ({blame.error})"
    elif blame.not_finite:
        yield f"  {blame.not_finite}"
    elif blame.shipped:
        yield f"  The package differs from its ExportedProgram {blame.shipped}"
    elif blame.stale:
        yield f"  A fresh compilation is right. Beside it, the cached graph {blame.stale}"
    elif blame.stage is Stage.CODE:
        yield "  Every graph down to the post-grad one is right; the code generated from it is not"
    elif blame.error:
        yield f"  Run eagerly, the graph of this stage raises {blame.error}"
    if finding.is_wide:
        yield "  These values are from both graphs run in float32; 16-bit rounding hides the fault"
    if blame.culprit:
        yield f"  Culprit: {blame.culprit.name}"
    if step := blame.step:
        what = "Last node of that value" if blame.stage is Stage.CODE else "First node that differs"
        what = "Eager raises at" if finding.comparison.rejection else what
        what = "Made by" if blame.not_finite else what
        phase = ", in the backward" if step.origin.backward else ""
        yield f"  {what}: {step.node or 'a wrapper of AOTAutograd'} ({step.op}){phase}"
        if step.origin.source:
            yield f"  Source: {step.origin.source}"
    if blame.culprit and blame.culprit.setting:
        yield f"  To turn it off: {blame.culprit.setting}"
    if folder is not None:
        yield f"  Replay: python {shlex.quote(str(folder / 'replay.py'))}"


def _dump(
    session: Session, finding: GraphFinding, failure: Failure, options: dict[str, Any]
) -> Path | None:
    """Trouble with the dump must not cost the failure."""
    try:
        dump = _contents(finding, failure, options, session)
        if session.settings.max_snapshots:
            name, size = f"graph_{finding.graph}_{finding.stage}", dump.stored().size
            with session.writing(), session.folder.new_dump(name, size) as folder:
                write_dump(dump, folder)
                return folder
    except Exception as error:
        reason = swallowed("dumping a graph", error)
        logger.warning(printable(f"graph={finding.graph} is not dumped: {reason}"))
    return None


def _contents(
    finding: GraphFinding, failure: Failure, options: dict[str, Any], session: Session
) -> GraphDump:
    blame, labels = finding.blame, finding.comparison.labels
    arguments, actual, expected = finding.call.values, finding.actual, finding.eager.outcome
    traces = {stage.value: trace for stage, trace in blame.traces.items()}
    if part := blame.finding:
        arguments, expected, labels = (
            part.arguments,
            part.eager.outcome,
            [*part.eager.trace.outputs],
        )
        actual = GraphOutputs({labels[0]: part.actual})
        traces = {Stage.EAGER.value: part.eager.trace}
    else:
        labels = [] if finding.eager.is_fake else [k for k in labels if k in expected.values]
    traces |= {k: v for k, v in (("before", blame.before), ("after", blame.after)) if v}
    traces = {name: trace.with_stand_ins() for name, trace in traces.items()}
    tolerance = session.settings.tolerance
    snapshot = Snapshot(
        finding.graph,
        finding.invocation,
        arguments,
        actual=tuple(actual.values[label] for label in labels),
        expected=tuple(expected.values[label] for label in labels),
        whole_storage=True,
    )
    facts = {
        "stage": finding.stage,
        "culprit": finding.culprit,
        "source": failure.source,
        **failure.details,
        "labels": labels,
        "aliases": sorted(actual.aliases),
        "devices": sorted(map(str, finding.call.devices)),
        "tolerance": None if tolerance is None else str(tolerance),
        "comparator": session.settings.comparator is not None,
        "requires_grad": sorted(finding.call.leaves | finding.call.interior),
        "options": options,
        "precision": devices.changed_flags(),
    }
    return GraphDump(snapshot, traces, facts)
