"""Turns a wrong call and its blame into a finding for the report, and into a dump."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base import devices
from ..base.guard import swallowed
from ..base.log import logger, printable
from ..dumps.graph_dump import write_dump
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy
from ..graphs.stage import Stage
from ..inductor.stale_cache import AOT_CACHE
from ..replay.graph_replay import GraphDump
from ..report.findings import Finding, Place
from ..report.records import Failure, FailureKind
from ..session.state import KernelNaN, Session
from ..snapshot import Snapshot
from ..trace.graph_recorder import Run
from ..trace.graph_trace import GraphOutputs, has_halves
from ..verdict.graph_comparison import Comparison, DifferenceKind
from .blame import NO_CACHES, Blame, stale_entry_in

UNKNOWN_STAGE = "unknown_stage"
REDRAW = "graphsafe_rng_functionalization"
_NOT_ROUNDING = "Rounding does not explain it: suspect a pass of the compiler."


@dataclass(frozen=True)
class WrongCall:
    """One pass of one call that differs from eager, with all that is known about it.

    It holds the call's inputs, both results, their differences and the stage that is to blame.
    `report` turns those into a finding for the log, and a dump that replays.
    """

    name: str
    graph: GraphCopy
    invocation: int
    call: GraphCall
    eager: Run
    actual: GraphOutputs
    found: Comparison
    blame: Blame

    def report(
        self, session: Session, known: dict[Hashable, Failure], options: Mapping[str, Any]
    ) -> None:
        """Dumps and publishes it, unless it repeats a `known` failure of that stage and culprit.

        `options` are those of `torch.compile` that give the compilation again.
        """
        finding = self._finding()
        with session.investigating():
            if (key := (finding.name, finding.culprit)) in known:
                session.repeat(known[key])
                return
            with session.describing(failure := finding.as_failure()):
                folder = self._dump(session, failure, options)
                snapshot = f"data_fail_{self.invocation}.pth"
                known[key] = dataclasses.replace(
                    finding, dump=folder, snapshot=snapshot
                ).as_failure()
                session.publish(known[key])

    def _finding(self) -> Finding:
        blame, found, step = self.blame, self.found, self.blame.step
        differences = [difference.describe() for difference in found.differences]
        eager_error = found.rejection[0] if found.rejection else None
        if eager_error:
            differences.append(
                f"the compiled graph returns numbers, and eager raises {eager_error}"
            )
        name, culprit = blame.kind.value, blame.culprit.name if blame.culprit else None
        if blame.kind is FailureKind.GRAPH:
            name = blame.stage.value if blame.stage else UNKNOWN_STAGE
        elif blame.kind is FailureKind.NOT_FINITE and step:
            culprit = str(step.op)
        _, code, module = self.graph.user_code(step.origin) if step else ("", "", "")
        owner = blame.culprit and blame.culprit.owner
        return Finding(
            kind=blame.kind,
            name=name,
            invocation=self.invocation,
            graph=self.name,
            what=found.headline,
            mismatches=[difference.mismatch for difference in found.differences],
            labels=[difference.label for difference in found.differences],
            differences=differences,
            place=Place(
                step.origin.source if step else None, code, module, bool(self.call.tangents)
            ),
            ops=[str(step.op)] if step else [],
            culprit=culprit,
            notes=list(self._notes()),
            setting=blame.workaround,
            details={
                "kinds": sorted({difference.kind.name for difference in found.differences}),
                "node": step.node if step else None,
                "dynamo_node": step.origin.node if step else None,
                "excerpt": blame.excerpt is not None,
                "setting": None,
                "owner": dataclasses.asdict(owner) if owner else None,
                "cause": self._cause_of_nan(),
                "is_legal": blame.is_rounding,
                "error": blame.error,
                "eager_error": eager_error,
            },
        )

    def _cause_of_nan(self) -> str | None:
        if self.blame.is_rounding:
            return _legal_rounding(has_halves(self.eager.trace))
        return _NOT_ROUNDING if self.blame.kind is FailureKind.NOT_FINITE else None

    def _notes(self) -> Iterator[str]:
        blame = self.blame
        if blame.culprit and blame.culprit.owner:
            yield f"It is not part of PyTorch, but of {blame.culprit.owner}"
        if cause := self._cause_of_nan():
            yield cause
        elif blame.kind is FailureKind.PACKAGE:
            yield f"It differs {blame.detail}"
        elif blame.kind is FailureKind.CACHE:
            yield f"A fresh compilation is right. Beside it, the cached graph {blame.detail}"
        elif blame.stage is None:
            yield f"The stage is unknown, as the stages could not be rebuilt ({blame.error})"
        elif blame.stage is Stage.CODE:
            yield "Every graph down to the post-grad one is right; its generated code is not"
            if blame.culprit:
                yield "The culprit is only a suspect, since it cannot be tried without that code"
        elif blame.error:
            yield f"Run eagerly, the graph of this stage raises {blame.error}"
        if blame.is_wide:
            yield "The values are of both graphs run in float32; 16-bit rounding hides the fault"
        if (step := blame.step) and blame.kind is not FailureKind.NOT_FINITE:
            what = (
                "Last node of that value"
                if blame.stage is Stage.CODE
                else "First node that differs"
            )
            what = "Eager raises at" if self.found.rejection else what
            yield f"{what}: {step.node or 'a wrapper of AOTAutograd'} ({step.op})"

    def _dump(self, session: Session, failure: Failure, options: Mapping[str, Any]) -> Path | None:
        """Trouble with the dump must not cost the failure."""
        try:
            if session.settings.max_snapshots:
                dump = self._contents(session, failure, options)
                name, size = f"graph_{self.name}_{failure.name}", dump.stored().size
                with session.writing(), session.folder.new_dump(name, size) as folder:
                    write_dump(dump, folder)
                    return folder
        except Exception as error:
            reason = swallowed("dumping a graph", error)
            logger.warning(printable(f"graph={self.name} is not dumped: {reason}"))
        return None

    def _contents(
        self, session: Session, failure: Failure, options: Mapping[str, Any]
    ) -> GraphDump:
        blame, call, tolerance = self.blame, self.call, session.settings.tolerance
        arguments, actual, eager = call.values, self.actual, self.eager
        labels = [k for k in self.found.labels if k in eager.outcome.values and not eager.is_fake]
        if part := blame.excerpt:
            arguments, eager, labels = part.arguments, part.eager, [*part.eager.trace.outputs]
            actual = GraphOutputs({labels[0]: part.actual})
        traces = {Stage.EAGER.value: eager.trace} | {s.value: t for s, t in blame.traces.items()}
        traces |= {k: v for k, v in (("before", blame.before), ("after", blame.after)) if v}
        snapshot = Snapshot(
            self.name,
            self.invocation,
            arguments,
            actual=tuple(actual.values[label] for label in labels),
            expected=tuple(eager.outcome.values[label] for label in labels),
            whole_storage=True,
        )
        facts = {
            "stage": failure.name,
            "culprit": failure.culprit,
            "source": failure.source,
            **failure.details,
            "labels": labels,
            "aliases": sorted(actual.aliases),
            "devices": sorted(map(str, call.devices)),
            "tolerance": None if tolerance is None else str(tolerance),
            "comparator": session.settings.comparator is not None,
            "requires_grad": sorted(call.leaves | call.interior),
            "options": dict(options),
            "precision": devices.changed_flags(),
        }
        return GraphDump(snapshot, {k: v.with_stand_ins() for k, v in traces.items()}, facts)


def stale_plain_entry(graph: str, invocation: int, difference: str, *, is_fresh: bool) -> Finding:
    """For a graph that is right in this run, and that a run without acccheck would not get.

    If this run's compilation `is_fresh`, it has shown that turning the caches off helps.
    """
    what = f"a run without acccheck is served a cached graph that {difference}"
    return Finding(
        kind=FailureKind.CACHE,
        name=FailureKind.CACHE.value,
        invocation=invocation,
        graph=graph,
        what=what,
        differences=[what],
        culprit=stale_entry_in(AOT_CACHE).name,
        notes=["This run has cache keys of its own, and its graph is right"],
        setting=NO_CACHES.text if is_fresh else None,
    )


def report_redraw(session: Session, graph: str) -> None:
    """For a call that checkpointing has repeated, and that could not draw the same numbers."""
    what = "repeated by torch.utils.checkpoint, it draws other random numbers than at first"
    why = (
        "A draw under a checkpoint inside this graph has a generator of its own, which the "
        "checkpoint around the graph does not rewind. What follows it gets wrong gradients"
    )
    finding = Finding(
        kind=FailureKind.GRAPH,
        name=Stage.PARTITIONER.value,
        graph=graph,
        what=what,
        differences=[what],
        place=Place(backward=True),
        culprit=REDRAW,
        notes=[why],
    )
    with session.investigating():
        if not any(f.graph == graph and f.culprit == REDRAW for f in session.report.failures):
            session.publish(finding.as_failure())


def kernel_nan(
    graph: str, invocation: int, labels: Sequence[str], made: KernelNaN, is_backward: bool
) -> Finding:
    """For a NaN in a call that eager cannot repeat. The kernel has passed, so there is no dump."""
    what = f"{made.kernel} made a NaN where eager's ops give a number from the same inputs"
    cause = _legal_rounding(made.has_halves)
    return Finding(
        kind=FailureKind.NOT_FINITE,
        name=FailureKind.NOT_FINITE.value,
        invocation=invocation,
        graph=graph,
        what=what,
        differences=[f"{label} has a NaN" for label in labels],
        place=Place(made.source, backward=is_backward),
        ops=[made.op] if made.op else [],
        culprit=made.op,
        notes=[cause],
        details={"kinds": [DifferenceKind.NOT_FINITE.name], "cause": cause, "is_legal": True},
    )


def _legal_rounding(has_halves: bool) -> str:
    cause = "The cause is a legal rounding of that op's input, not a miscompile."
    skipped = (
        " Kernels skip eager's 16-bit roundings unless TORCHINDUCTOR_EMULATE_PRECISION_CASTS=1;"
        " acccheck.explain tries whether that helps."
    )
    return cause + skipped * has_halves
