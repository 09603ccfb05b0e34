"""Turns what a whole-graph check has found into a failure in the report, and into a dump."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from ..base import devices
from ..base.dump_files import DYNAMO_GRAPH, DYNAMO_INPUTS
from ..base.errors import ignoring
from ..base.guard import guard, swallowed
from ..base.log import logger, printable
from ..base.parsing import interpreting
from ..dumps import graph_dump
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy
from ..graphs.stage import Stage
from ..inductor.frontend import extensions, is_plain_data
from ..replay.graph_replay import GraphDump
from ..report.findings import Finding, Place
from ..report.records import Failure, FailureKind
from ..session.state import Session
from ..snapshot import Snapshot
from ..trace.graph_recorder import Run
from ..trace.graph_trace import GraphOutputs
from ..trace.printer import Unprintable
from ..verdict.graph_comparison import Comparison
from .blame import Blame
from .comparing import CompiledGraph
from .printed_graph import PrintedGraph

UNKNOWN_STAGE = "unknown_stage"
REDRAW = "graphsafe_rng_functionalization"
# A kernel's folder gets the model's weights only if they are small beside the default disk cap.
_MAX_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class WrongCall:
    """One pass of one call that differs from eager, with all that is known about it.

    It holds the call's inputs, both results, their differences and the stage that is to blame.
    `finding` and `publish` turn those into a finding for the log, and a dump that replays.
    """

    invocation: int
    call: GraphCall
    eager: Run
    actual: GraphOutputs
    found: Comparison
    blame: Blame

    def report_for(
        self, session: Session, subject: CompiledGraph, known: dict[Hashable, Failure]
    ) -> None:
        """Reports it for a graph of Dynamo's, unless it repeats a `known` stage and culprit."""
        finding = self.finding(subject.name, subject.graph)
        with session.investigating():
            if (key := (finding.name, finding.culprit)) in known:
                session.repeat(known[key])
            else:
                known[key] = self.publish(session, finding, subject.compiler.changed_options())
                keep_surroundings(session, [known[key]], subject, self.call)

    def publish(self, session: Session, finding: Finding, options: Mapping[str, Any]) -> Failure:
        """`options` are those of `torch.compile` that give the compilation again."""
        snapshot, path = f"data_fail_{self.invocation}.pth", None
        with session.describing(failure := finding.as_failure()):
            try:
                if session.settings.max_snapshots:
                    dump = self._dump(session, failure, options)
                    name, size = f"graph_{failure.graph}_{failure.name}", dump.stored().size
                    with session.writing():
                        with session.folder.new_dump(name, size) as folder:
                            graph_dump.write_dump(dump, folder)
                        path = folder
            except Exception as error:  # trouble with the dump must not cost the failure
                reason = swallowed("dumping a graph", error)
                logger.warning(printable(f"graph={failure.graph} is not dumped: {reason}"))
            failure = dataclasses.replace(finding, dump=path, snapshot=snapshot).as_failure()
            session.publish(failure)
        return failure

    def finding(self, name: str, graph: GraphCopy) -> Finding:
        blame, found, step = self.blame, self.found, self.blame.step
        differences = [difference.describe() for difference in found.differences]
        if error := found.rejection[0] if found.rejection else None:
            differences.append(f"the compiled graph returns numbers, and eager raises {error}")
        stage = blame.stage.value if blame.stage else UNKNOWN_STAGE
        _, code, module = graph.user_code(step.origin) if step else ("", "", "")
        source = step.origin.source if step else None
        owner = blame.culprit and blame.culprit.owner
        # A setting may repeat values of the user's, and report.json can hold only plain ones.
        options = blame.workaround.inductor if blame.workaround else {}
        return Finding(
            kind=blame.kind,
            name=stage if blame.kind is FailureKind.GRAPH else blame.kind.value,
            invocation=self.invocation,
            graph=name,
            what=found.headline,
            mismatches=[difference.mismatch for difference in found.differences],
            labels=[difference.label for difference in found.differences],
            differences=differences,
            place=Place(source, code, module, bool(self.call.tangents)),
            ops=[str(step.op)] if step else [],
            culprit=blame.culprit.name if blame.culprit else None,
            notes=list(self._notes()),
            setting=blame.workaround.text if blame.workaround else None,
            details={
                "kinds": sorted({difference.kind.name for difference in found.differences}),
                "node": step.node if step else None,
                "dynamo_node": step.origin.node if step else None,
                "excerpt": blame.excerpt is not None,
                "setting": None,
                "inductor_options": {k: v for k, v in options.items() if is_plain_data(v)},
                "owner": dataclasses.asdict(owner) if owner else None,
                "cause": blame.note if blame.kind is FailureKind.NOT_FINITE else None,
                "is_legal": blame.is_rounding,
                "error": blame.error,
                "eager_error": error,
            },
        )

    def _notes(self) -> Iterator[str]:
        blame, is_code = self.blame, self.blame.stage is Stage.CODE
        if blame.culprit and blame.culprit.owner:
            yield f"It is not part of PyTorch, but of {blame.culprit.owner}"
        if blame.note:
            yield blame.note
        elif blame.stage is None:
            yield f"The stage is unknown, as the stages could not be rebuilt ({blame.error})"
        elif is_code:
            yield "Every graph down to the post-grad one is right; its generated code is not"
            if blame.culprit:
                yield "The culprit is only a suspect, since it cannot be tried without that code"
        elif blame.error:
            yield f"Run eagerly, the graph of this stage raises {blame.error}"
        if blame.is_wide:
            yield "The values are of both graphs run in float32; 16-bit rounding hides the fault"
        if (step := blame.step) and blame.kind is not FailureKind.NOT_FINITE:
            what = "Last node of that value" if is_code else "First node that differs"
            what = "Eager raises at" if self.found.rejection else what
            yield f"{what}: {step.node or 'a wrapper of AOTAutograd'} ({step.op})"

    def _dump(self, session: Session, failure: Failure, options: Mapping[str, Any]) -> GraphDump:
        blame, call, tolerance = self.blame, self.call, session.settings.tolerance
        arguments, actual, eager = call.values, self.actual, self.eager
        labels = [k for k in self.found.labels if k in eager.outcome.values and not eager.is_fake]
        if part := blame.excerpt:
            arguments, eager, labels = part.arguments, part.eager, [*part.eager.trace.outputs]
            actual = GraphOutputs({labels[0]: part.actual})
        traces = {Stage.EAGER.value: eager.trace} | {s.value: t for s, t in blame.traces.items()}
        traces |= {k: v for k, v in (("before", blame.before), ("after", blame.after)) if v}
        snapshot = Snapshot(
            failure.graph,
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


def keep_surroundings(
    session: Session, failures: Iterable[Failure], subject: CompiledGraph, call: GraphCall
) -> None:
    """Saves Dynamo's graph beside the dumps of one call's failures, for `acccheck minimize`.

    Many bugs need more than the one kernel or excerpt that a dump holds. This never raises, since
    the dump is good without.
    """
    if call.shells or call.lost:
        return
    with guard("keeping the graph around a failure"), ignoring(Unprintable), session.writing():
        for failure in (failure for failure in failures if failure.snapshot):
            path = session.folder.path() / str(failure.snapshot)
            if path.with_name(DYNAMO_GRAPH).exists():
                continue
            spec = _spec(subject, call)
            # The snapshot of a whole graph has the inputs already.
            if failure.level == "kernel" or failure.details.get("excerpt"):
                place = failure.graph, failure.invocation
                inputs = Snapshot(*place, call.arguments, whole_storage=True)
                if inputs.size > _MAX_BYTES or not session.folder.reserve(inputs.size):
                    continue
                inputs.save(path := path.with_name(DYNAMO_INPUTS))
            graph_dump.save(spec, path, tuple(call.arguments))


def _spec(subject: CompiledGraph, call: GraphCall) -> graph_dump.GraphSpec:
    device = next((device.type for device in call.devices if device.type != "cpu"), "cpu")
    printed, compiler = PrintedGraph(subject.graph.module), subject.compiler
    return graph_dump.GraphSpec(
        printed.ops,
        printed.outputs,
        tuple(printed.definitions),
        device=device,
        interpreted=device == "cpu" and interpreting(os.environ),
        options=compiler.changed_options(),
        dynamic=any(compiler.symbolic_dims.values()),
        no_grad=not call.grad_enabled,
        autocast=str(call.autocast.get(device, "")),
        requires_grad=tuple(sorted(call.leaves | call.interior if call.grad_enabled else ())),
        backward=graph_dump.ONES if call.tangents else graph_dump.NO_BACKWARD,
        precision=devices.changed_flags(),
        warm=compiler.overlap_is_new(call),
        extensions=(*printed.callees, *extensions(compiler.settings)),
    )


def report_without_dump(
    session: Session, kind: FailureKind, graph: str, what: str, **fields: Any
) -> None:
    """For a fault that no replay could show. `fields` are further ones of its `Finding`."""
    fields = {"name": kind.value, "differences": [what]} | fields
    session.publish(Finding(kind=kind, graph=graph, what=what, **fields).as_failure())


def report_redraw(session: Session, graph: str) -> None:
    """For a call that checkpointing has repeated, and that could not draw the same numbers."""
    what = "repeated by torch.utils.checkpoint, it draws other random numbers than at first"
    why = (
        "A draw under a checkpoint inside this graph has a generator of its own, which the "
        "checkpoint around the graph does not rewind. What follows it gets wrong gradients"
    )
    where = {"name": Stage.PARTITIONER.value, "culprit": REDRAW, "place": Place(backward=True)}
    with session.investigating():
        if not any(f.graph == graph and f.culprit == REDRAW for f in session.report.failures):
            report_without_dump(session, FailureKind.GRAPH, graph, what, notes=[why], **where)
