"""What a run found, as plain data. `report.json` is this, field for field."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..base.skips import Reason, SkipReason

# Reasons may quote an exception, whose text can differ at every launch.
_MAX_REASONS = 20
_OTHER_REASONS = "other reasons"
# Starts the note of a graph whose launches are not even counted. The reason follows.
_UNCOUNTED = "skipped: NONE OF ITS KERNELS IS CHECKED: "
# An undecided launch gives the size of its difference. Later ones are counted without it.
_MAX_DIFFERENCES = 3
REPORT_FILE = "report.json"
PASS, FAIL, SKIP = "PASS", "FAIL", "SKIP"
# The figures in an entry of `KernelRecord.outputs`. An extreme is None if nothing was finite.
OUTPUT_COUNTS = ("elements", "nan", "inf", "zeros")
OUTPUT_EXTREMES = {"min": min, "max": max, "error": max}
# An output's `outcome`, from best to worst. The first three say why it passed: it equals eager's,
# rounding explains the difference, or the user's own tolerance or comparator accepts it.
OUTPUT_OUTCOMES = ("equal", "rounding", "tolerance", "undecided", "wrong")


class FailureKind(Enum):
    """What sort of fault a failure is. Reports store the values, as `details["kind"]`."""

    KERNEL = "kernel"  # a launch disagrees with its slice of the graph
    HANDWRITTEN = "handwritten"  # a user's kernel disagrees with the user's reference
    STRAY_ACCESS = "stray_access"
    RACE = "race"
    CRASH = "crash"
    GRAPH = "graph"
    NOT_FINITE = "not_finite"
    CACHE = "cache"
    PACKAGE = "package"
    PROGRAM = "program"
    UNDECIDED = "undecided"

    @property
    def level(self) -> str:
        if self in _OF_GRAPHS:
            return "graph"
        return "program" if self is FailureKind.PROGRAM else "kernel"


_OF_GRAPHS = (FailureKind.GRAPH, FailureKind.NOT_FINITE, FailureKind.CACHE, FailureKind.PACKAGE)
_KINDS = {kind.value: kind for kind in FailureKind}
# Older reports store no kind, but one of these details, or else a stage or a level of its name.
_KIND_OF_DETAIL = {
    "undecided": FailureKind.UNDECIDED,
    "crashed": FailureKind.CRASH,
    "overruns": FailureKind.STRAY_ACCESS,
    "clobbered": FailureKind.STRAY_ACCESS,
    "race": FailureKind.RACE,
}


def is_backward_wrapper(name: str) -> bool:
    """Plans, dumps and reports store a wrapper's direction in its name, `<direction>-<hash>`."""
    return name.partition("-")[0] == "backward"


@dataclass(frozen=True)
class Failure:
    """One fault that a check found, as the report stores it.

    `message` is for people. Programs should read the other fields, and `kind`, `backward` and
    `module`, which work for the reports of every release.
    """

    level: str  # kernel, graph or program
    name: str  # the kernel, or the stage
    invocation: int
    message: str = ""  # as logged
    id: str = ""  # the same from run to run
    graph: str = ""
    ops: list[str] = field(default_factory=list)
    source: str | None = None
    culprit: str | None = None
    snapshot: str | None = None  # relative to report.json
    script: str | None = None
    mismatches: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> FailureKind:
        names = (self.details.get("kind"), self.level == "graph" and self.name, self.level)
        flagged = (kind for key, kind in _KIND_OF_DETAIL.items() if key in self.details)
        stored, by_stage, by_level = (_KINDS.get(str(name)) for name in names)
        return stored or next(flagged, None) or by_stage or by_level or FailureKind.KERNEL

    @property
    def backward(self) -> bool | None:
        """Whether the fault is in a backward pass. None if that is not known."""
        if "kind" not in self.details and self.level == "kernel" and self.graph:
            return is_backward_wrapper(self.graph)
        return None if (known := self.details.get("backward")) is None else bool(known)

    @property
    def module(self) -> str:
        """The path and class of the guilty op's module, such as "self.layers.3 (Block)"."""
        return str(self.details.get("module") or "")

    @property
    def stable_id(self) -> str:
        """An id that the same fault has in every run, unlike a graph's name with its number."""
        if self.id or self.level != "graph":
            return self.id or self.name
        return ":".join([self.name, *([self.culprit] if self.culprit else self.ops[:1])])


class AccuracyError(AssertionError):
    """Compiled code gave wrong numbers, or ones that differ from eager and could not be judged.

    `failures` holds the evidence. ACCCHECK_STRICT also raises it for a run that is not verified:
    then there is no failure, and `remarks` say what is missing.
    """

    def __init__(self, failures: Sequence[Failure], remarks: Sequence[str] = ()) -> None:
        super().__init__(tuple(failures))
        self.failures, self.remarks = tuple(failures), tuple(remarks)

    def __str__(self) -> str:
        return "\n".join([*(failure.message for failure in self.failures), *self.remarks])


@dataclass(kw_only=True)
class Tally:
    """Counts how the checks of one kernel or one graph ended.

    `ill_conditioned` is a part of `passed`, and `undecided` is a part of `skipped`. A field that is
    added here or in a subclass also needs a rule for merging reports, in `merge.py`.
    """

    passed: int = 0
    failed: int = 0
    skipped: int = 0
    skip_reasons: dict[str, int] = field(default_factory=dict)
    ill_conditioned: int = 0
    ill_conditioned_ops: list[str] = field(default_factory=list)

    @property
    def launches(self) -> int:
        return self.passed + self.failed + self.skipped

    @property
    def checked(self) -> int:
        return self.passed + self.failed

    @property
    def undecided(self) -> int:
        """How many differ from eager, and could not be judged."""
        return sum(count for reason, count in self.skips().items() if reason.is_undecided)

    @property
    def differences(self) -> list[str]:
        """Describes the first few differences that could not be judged."""
        return [reason.text for reason in self.skips() if reason.is_undecided]

    def skips(self) -> dict[SkipReason, int]:
        """`skip_reasons`, which is the stored text, as values."""
        return {SkipReason.parse(text): count for text, count in list(self.skip_reasons.items())}

    def count_skip(self, reason: SkipReason, times: int = 1) -> bool:
        """Returns whether the reason is new."""
        text, counts = reason.text, self.skip_reasons
        if text not in counts:
            kept = self.differences if reason.is_undecided else counts
            limit = _MAX_DIFFERENCES if reason.is_undecided else _MAX_REASONS
            text = text if len(kept) < limit else _overflow(reason)
        before = counts.get(text, 0)
        self.skipped += times
        counts[text] = before + times
        return not before

    def take_back(self, skip: SkipReason | None, ill_conditioned_op: str | None) -> None:
        """Undoes the counting of a skip or, if there is no reason, of a pass."""
        if skip is None:
            self.passed -= 1
            self.ill_conditioned -= bool(ill_conditioned_op)
            return
        text = skip.text if skip.text in self.skip_reasons else _overflow(skip)
        self.skipped -= 1
        self.skip_reasons[text] -= 1
        if not self.skip_reasons[text]:
            del self.skip_reasons[text]


def _overflow(reason: SkipReason) -> str:
    return Reason.UNDECIDED.value if reason.is_undecided else _OTHER_REASONS


@dataclass(kw_only=True)
class KernelRecord(Tally):
    """The launches of one kernel of one graph."""

    name: str
    backend: str  # triton, cpp or extern
    id: str = ""
    graph: str = ""
    ops: list[str] = field(default_factory=list)
    source: str | None = None
    folder: str | None = None  # relative to report.json, once dumped
    replaced: int = 0  # launches whose outputs ACCCHECK_FALLBACK overwrote
    judged: int = 0  # launches that reached a verdict under this kernel's name
    measured: int = 0  # those of them that `outputs` describes; see kernel_check/statistics.py
    outputs: list[dict[str, Any]] = field(default_factory=list)
    first_nan: dict[str, Any] | None = None

    def add_outputs(self, outputs: list[dict[str, Any]]) -> None:
        """Adds the figures of one more launch."""
        self.measured += 1
        self.outputs = outputs_together([self.outputs, outputs])


def outputs_together(launches: Sequence[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """The figures of each of a kernel's outputs, over the figures of several launches."""
    return [_together(list(filter(None, column))) for column in zip_longest(*launches)]


def _together(entries: list[dict[str, Any]]) -> dict[str, Any]:
    total = entries[-1] | {key: sum(entry[key] for entry in entries) for key in OUTPUT_COUNTS}
    for key, extreme in OUTPUT_EXTREMES.items():
        total[key] = extreme((own[key] for own in entries if own[key] is not None), default=None)
    if all("outcome" in entry for entry in entries):  # older reports have neither field
        total["differing"] = sum(entry["differing"] for entry in entries)
        total["outcome"] = max((entry["outcome"] for entry in entries), key=OUTPUT_OUTCOMES.index)
    return total


@dataclass(kw_only=True)
class GraphRecord(Tally):
    """One graph: the counts are of whole-graph checks, the notes say what limits its coverage.

    Dynamo's graph (`forward#0/0`) has the counts. Each wrapper that Inductor generated from it
    (`forward-<hash>`, `backward-<hash>`) has a record too, which says whether such a check has
    covered it. A wrapper's name comes from its code, so it means the same in every process.
    """

    name: str
    notes: list[str] = field(default_factory=list)
    compared: bool | None = None  # of a wrapper: whether all its results were compared with eager
    gap: str = ""  # why they were not
    share: float = 0.0  # of its ops, as eager has them, that have been compared
    part_of: str = ""  # Dynamo's graph, once a whole-graph check has seen the wrapper run
    branch_kernels: list[str] = field(default_factory=list)  # ids of those that a call may not run
    # Of Dynamo's graph: how often it was called, how many of those calls were compared with eager,
    # and the number of the last of them.
    calls: int = 0
    compared_calls: int = 0
    last_compared: int = 0
    is_program: bool = False  # it is no graph: it counts the calls that --against-eager compared

    def cover(self, gap: SkipReason | None, share: float = 0.0) -> None:
        """Takes note of one whole-graph check: why it left values out, or None if it left none."""
        self.compared = self.compared or gap is None
        self.gap = "" if self.compared else str(gap)
        self.share = 1.0 if self.compared else max(self.share, share)

    @property
    def title(self) -> str:
        """The one name by which people know it. A wrapper goes by Dynamo's graph."""
        if self.part_of and is_backward_wrapper(self.name):
            return f"the backward of {self.part_of}"
        return self.part_of or self.name

    def uncounted(self) -> list[SkipReason]:
        """The reasons, if any, for which its launches were neither checked nor counted."""
        notes = [note for note in self.notes if note.startswith(_UNCOUNTED)]
        return [SkipReason.parse(note.removeprefix(_UNCOUNTED)) for note in notes]


def uncounted_note(reason: SkipReason) -> str:
    """The note that `GraphRecord.uncounted` reads back."""
    return f"{_UNCOUNTED}{reason}"


@dataclass(kw_only=True)
class NodeRecord:
    """A row of `acccheck.check`: a node of a graph or, without a graph, a result of the model."""

    name: str
    status: str  # PASS, FAIL or SKIP
    reason: str = ""
    graph: str = ""
    backward: bool = False
    op: str = ""
    source: str | None = None
    shape: list[int] | None = None
    dtype: str | None = None
    psnr_db: float | None = None  # against eager
    max_error: float | None = None  # likewise
    wide_psnr_db: float | None = None  # against eager in the next wider type
    wide_error: float | None = None  # likewise: the RMS error over the RMS of the values
    module: str = ""  # as `named_modules` calls it


@dataclass
class RunRecords:
    """All that a run has recorded. `Report` adds the ways to judge it and to print it."""

    kernels: list[KernelRecord] = field(default_factory=list)  # in order of first launch
    graphs: list[GraphRecord] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)
    rank: int | None = None
    folder: Path | None = None  # where report.json is, once there is one
    nodes: list[NodeRecord] = field(default_factory=list)  # of `acccheck.check`, in graph order
    # False until the process, or the `checking()` block, ends normally. None if it is not known.
    finished: bool | None = None
    strict: bool | None = None  # for `raise_on_failure`; None leaves it to ACCCHECK_STRICT

    def tallies(self) -> list[KernelRecord | GraphRecord]:
        return [*self.kernels, *self.graphs]

    def distinct_failures(self) -> list[Failure]:
        """The first failure of each fault."""
        first: dict[str, Failure] = {}
        for failure in self.failures:
            first.setdefault(failure.stable_id, failure)
        return list(first.values())

    def title_of(self, graph: str) -> str:
        """The `GraphRecord.title` of the graph or the wrapper with this name."""
        return next((record.title for record in self.graphs if record.name == graph), graph)

    def first_nan(self) -> KernelRecord | None:
        """The kernel whose output held a NaN before any other's did."""
        seen = [(k.first_nan["time_ns"], at) for at, k in enumerate(self.kernels) if k.first_nan]
        return self.kernels[min(seen)[1]] if seen else None
