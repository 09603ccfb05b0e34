"""What a check found, as data, and the one formatter that turns it into a `Failure` and its text.

A check describes a fault with a `Finding` and writes no log line itself. So every failure reads
alike, and whoever needs a fact later takes it from the `Failure`'s fields, never from its message.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.dump_files import SCRIPT
from ..base.log import listing, printable
from .records import Failure, FailureKind, GraphRecord, KernelRecord, is_backward_wrapper

if TYPE_CHECKING:
    from ..verdict import Mismatch

# A kernel may have hundreds of outputs and ops, and a wrong backward has a difference for every
# parameter. The log names this many; report.json has them all.
_MAX_OUTPUTS, _MAX_DIFFERENCES, _MAX_OPS = 3, 5, 12

_PASSES = {None: "", False: "the forward pass", True: "the backward pass"}
_WHAT_HAPPENED = {
    FailureKind.KERNEL: "A kernel computes wrong values",
    FailureKind.HANDWRITTEN: "A hand-written kernel differs from its reference",
    FailureKind.STRAY_ACCESS: "A kernel goes outside its own tensors",
    FailureKind.RACE: "A kernel has a race",
    FailureKind.CRASH: "The process ended during a kernel's launch",
    FailureKind.GRAPH: "The compiled graph differs from eager",
    FailureKind.NOT_FINITE: "The compiled graph has a NaN or an infinity that eager lacks",
    FailureKind.CACHE: "A compiler cache serves a stale graph",
    FailureKind.PACKAGE: "An AOTInductor package differs from its ExportedProgram",
    FailureKind.PROGRAM: "The compiled program differs from its eager run",
    FailureKind.UNDECIDED: "A difference from eager could not be judged",
}


@dataclass(frozen=True)
class Place:
    """Where in the user's model a fault lies. What is not known stays empty."""

    source: str | None = None  # file:line
    code: str = ""  # the text of that line
    module: str = ""  # such as "self.layers.3.mlp (LlamaMLP)"
    backward: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault, as a check describes it. `as_failure` gives the report's entry with its message.

        finding = Finding(
            kind=FailureKind.GRAPH, name="post_grad", invocation=1, graph="forward#0/0",
            what="output 0 differs", place=Place("model.py:7", backward=False),
        )
        session.publish(finding.as_failure())

    `what`, `differences` and `notes` are the check's own sentences. They are printed, and nothing
    reads them back.
    """

    kind: FailureKind
    name: str  # the kernel, the stage or the function
    invocation: int = 1  # 0 for a call that is no part of a job
    graph: str = ""
    id: str = ""  # a kernel's
    # The end of the first line. Without it, the mismatches are described there.
    what: str = ""
    mismatches: Sequence[Mismatch] = ()
    labels: Sequence[str] = ()  # of the mismatches, where outputs have names and not only numbers
    differences: Sequence[str] = ()  # one for each value that is wrong
    place: Place = Place()
    ops: Sequence[str] = ()
    culprit: str | None = None
    notes: Sequence[str] = ()  # evidence and diagnosis, a line each
    dump: Path | None = None  # a folder with a replay.py, beside the run's report.json
    snapshot: str | None = None  # the name of the file in it that has this failure's tensors
    has_script: bool = True
    # Only workarounds that were tried and gave right results: a compiler setting, and whether
    # ACCCHECK_FALLBACK repairs this kernel.
    setting: str | None = None
    has_fallback: bool = False
    details: Mapping[str, Any] = field(default_factory=dict)  # further facts for report.json

    def as_failure(self) -> Failure:
        facts = {
            "kind": self.kind.value,
            "backward": self.place.backward,
            "module": self.place.module or None,
            "differences": list(self.differences) or None,
            "setting": self.setting,
            "fallback": self.has_fallback or None,
        }
        mismatches = [asdict(mismatch) for mismatch in self.mismatches]
        for mismatch, label in zip(mismatches, self.labels, strict=False):
            mismatch["label"] = label
        failure = Failure(
            level=self.kind.level,
            name=self.name,
            invocation=self.invocation,
            id=self.id,
            graph=self.graph,
            ops=list(self.ops),
            source=self.place.source,
            culprit=self.culprit,
            snapshot=self._stored(self.snapshot),
            script=self._stored(SCRIPT if self.has_script else None),
            mismatches=mismatches,
            details={**self.details, **{k: v for k, v in facts.items() if v is not None}},
        )
        lines = (*self.opening(), *(f"  {line}" for line in self._explanation(failure)))
        return replace(failure, message="\n".join(map(printable, lines)))

    def opening(self) -> list[str]:
        """The message's first lines, whose fixed parts scripts match."""
        launch = f"kernel={self.name} invocation=#{self.invocation}"
        if self.kind is FailureKind.CRASH:
            return [f"{launch} CRASHED: {self.what}"]
        if self.kind is FailureKind.PROGRAM:
            return [f"CHECK ACCURACY FAILED! Program: {self.what}"]
        subject, shown = f"Graph: {self.graph}, Stage: {self.name}", 1
        if is_kernel := self.kind.level == "kernel":
            subject, shown = f"Kernel: {self.name}", _MAX_OUTPUTS
        described = [mismatch.describe() for mismatch in self.mismatches[:shown] if not self.what]
        dump = f"dump_path: {self.dump}" if self.dump else ""
        parts = (filter(None, (subject, what, dump)) for what in described or [self.what])
        lines = [f"CHECK ACCURACY FAILED! {', '.join(own)}" for own in parts]
        if is_kernel and self.snapshot:
            lines.append(f"{launch} FAIL: saved input snapshot to {self.snapshot}")
        elif is_kernel and self.invocation and self.kind is not FailureKind.HANDWRITTEN:
            lines.append(f"{launch} FAIL: no snapshot saved")
        return lines

    def _explanation(self, failure: Failure) -> Iterator[str]:
        place, is_kernel = self.place, self.kind.level == "kernel"
        yield headline(failure)
        yield from self.differences[:_MAX_DIFFERENCES]
        if len(self.differences) > _MAX_DIFFERENCES:
            yield f"and {len(self.differences) - _MAX_DIFFERENCES} more"
        if place.source:
            yield f"Source: {': '.join(filter(None, (place.source, place.code)))}"
        if place.module:
            yield f"Module: {place.module}"
        if is_kernel and self.ops:
            yield f"Ops: {listing(self.ops[-_MAX_OPS:], len(self.ops))}"
        if self.culprit and not is_kernel:  # a kernel's notes give the grounds for its culprit too
            yield f"Culprit: {self.culprit}"
        yield from self.notes
        if self.dump and self.snapshot and self.has_script:
            yield f"Replay: {shlex.join(['python', str(self.dump / SCRIPT), self.snapshot])}"
            if self.kind in (FailureKind.KERNEL, FailureKind.STRAY_ACCESS, FailureKind.GRAPH):
                command = shlex.join(["acccheck", "minimize", str(self.dump / self.snapshot)])
                yield f"Shrink it to a bug report: {command}"
        if self.setting:
            yield f"To turn it off: {self.setting}"
        if self.has_fallback:
            yield f"Workaround: {workaround([failure])}"

    def _stored(self, name: str | None) -> str | None:
        """A dump's file, relative to report.json. A crash has its report inside its dump."""
        if not (self.dump and name):
            return None
        return name if self.kind is FailureKind.CRASH else f"{self.dump.name}/{name}"


def headline(failure: Failure) -> str:
    """One plain sentence on what went wrong and where, for any stored failure."""
    what = _WHAT_HAPPENED[failure.kind]
    if failure.kind is FailureKind.NOT_FINITE:
        made_by = f", made by {failure.culprit}" if failure.culprit else ""
        cause = "; a legal rounding causes it" if failure.details.get("is_legal") else ""
        return f"{what}{where(failure, ', ')}{made_by}{cause}."
    return f"{what}{where(failure)}."


def where(failure: Failure, prefix: str = " ") -> str:
    """Such as " in the backward pass of LlamaMLP, in layer 3". Empty if nothing is known."""
    path, _, class_name = failure.module.removesuffix(")").partition(" (")
    steps = path.replace("[", ".").replace("]", "").split(".")
    indices = [step for step in steps if step.isdigit()]
    module = " of ".join(filter(None, (_PASSES[failure.backward], class_name or path)))
    # Dynamo calls a model that was passed as an argument `args[0]`.
    layer = [f"layer {index}" for index in indices[path.startswith("args[") :][:1]]
    text = ", ".join(f"in {part}" for part in (module, *layer) if part)
    return text and prefix + text


def workaround(failures: Sequence[Failure]) -> str:
    """The settings that were tried on these failures, and repaired them. Empty if there is none."""
    ids = dict.fromkeys(failure.id for failure in failures if failure.details.get("fallback"))
    settings = dict.fromkeys(filter(None, (failure.details.get("setting") for failure in failures)))
    fallback = [f"ACCCHECK_FALLBACK={shlex.quote(','.join(ids))}"] if ids else []
    return " and ".join([*fallback, *map(str, settings)])


def undecided_entry(record: KernelRecord | GraphRecord, reason: str) -> Failure:
    """An undecided check in the form of a failure, for those who must treat it as one."""
    level = "kernel" if isinstance(record, KernelRecord) else "graph"
    message = printable(
        f"CHECK ACCURACY UNDECIDED! {level.title()}: {record.name}, which differs from eager and "
        f"may be wrong: {reason}"
    )
    entry = Failure(level, record.name, 0, message, record.name, record.name)
    entry.details["undecided"] = True
    if isinstance(record, GraphRecord):
        return entry
    entry.details["backward"] = is_backward_wrapper(record.graph)
    return replace(entry, id=record.id, graph=record.graph, ops=record.ops, source=record.source)
