"""What a run amounts to: one of five conclusions, what it has covered, and what it lacks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..base.log import counted
from ..base.skips import STAGES_OFF, UNSEEN, Reason, SkipReason
from .records import GraphRecord, RunRecords, Tally

FAILED, UNDECIDED, UNCHECKED = "failed", "undecided", "unchecked"
PARTIAL, VERIFIED = "partial", "verified"

# Names in one line of text; the report has the rest.
_MAX_NAMES = 3
_CUT_OFF = "its graph raised, or the process ended, before it had run. Let one call finish"
_NOT_LAUNCHED = "no call reached it. Use inputs that take every branch of the graph"
_UNUSED = "it has a registered reference, but no launch was compared with it. Launch it once"
_UNFINISHED = (
    "a process did not finish: it was killed, ended with an error, or is still running, so its "
    "last launches may be missing. Let it end normally (for a pool: close() and join())"
)
_OLDER = (
    "an older acccheck wrote this report, and did not record whether the process finished or "
    "each backward was checked. Run the program again"
)


@dataclass(frozen=True)
class Gap:
    """Something that was never checked. `text` says what, why, and how to get it checked."""

    text: str
    # False if a setting asked for the gap, or if it is not known to hold any compiled code.
    unasked: bool = False


@dataclass(frozen=True)
class Conclusion:
    """The one result that the summary, report.json, the page, pytest and the exit status share.

    - `failed`: a check failed.
    - `undecided`: something differs from eager, and the checker could not tell why.
    - `unchecked`: nothing was checked.
    - `partial`: nothing is wrong so far, but there are gaps.
    - `verified`: every generated kernel, and every graph with its backward, passed at least once.
    """

    name: str
    gaps: tuple[Gap, ...] = ()

    @classmethod
    def of(cls, report: RunRecords, more_gaps: Iterable[Gap] = ()) -> Conclusion:
        """`more_gaps` are those that the report cannot know of, such as ranks that wrote none."""
        end = [] if report.finished else [Gap(_OLDER if report.finished is None else _UNFINISHED)]
        gaps = (*more_gaps, *end, *_kernel_gaps(report), *graph_gaps(report))
        # A launch counts as failed even if the process died while describing it.
        if report.failures or any(record.failed for record in report.tallies()):
            return cls(FAILED, gaps)
        if any(record.undecided for record in report.tallies()):
            return cls(UNDECIDED, gaps)
        if not any(record.passed for record in report.tallies()):
            return cls(UNCHECKED, gaps)
        return cls(PARTIAL if gaps else VERIFIED, gaps)

    @classmethod
    def together(cls, parts: Sequence[Conclusion]) -> Conclusion:
        """The conclusion of a job's processes. One that compiled nothing takes nothing away."""
        names = {part.name for part in parts}
        gaps = tuple(dict.fromkeys(gap for part in parts for gap in part.gaps))
        if names & {FAILED, UNDECIDED}:
            return cls(FAILED if FAILED in names else UNDECIDED, gaps)
        if names <= {UNCHECKED}:
            return cls(UNCHECKED, gaps)
        return cls(PARTIAL if gaps else VERIFIED, gaps)

    def status(self, *, strict: bool = False) -> int:
        """The exit status that it stands for."""
        if self.name in (VERIFIED, FAILED):
            return int(self.name == FAILED)
        had_work = self.name == UNCHECKED and any(gap.unasked for gap in self.gaps)
        return 2 if strict or had_work or self.name == UNDECIDED else 0

    @property
    def missing(self) -> list[str]:
        return [gap.text for gap in self.gaps]

    def refusal(self) -> list[str]:
        """The lines that say why ACCCHECK_STRICT does not accept it."""
        headline = f"ACCCHECK_STRICT accepts only a verified run, and this one is {self.name}"
        return [headline, *(f"  missing: {text}" for text in self.missing)]


def _kernel_gaps(report: RunRecords) -> Iterator[Gap]:
    """Library calls are not generated code. The whole-graph check covers how they are called."""
    by_reason: defaultdict[SkipReason, list[str]] = defaultdict(list)
    for kernel in report.kernels:
        if kernel.backend != "extern" and not (kernel.checked or kernel.undecided):
            reason = _main_reason(kernel) or SkipReason(None, _CUT_OFF if kernel.graph else _UNUSED)
            by_reason[reason].append(kernel.name)
    entered = {(kernel.graph, kernel.id) for kernel in report.kernels}
    for graph in report.graphs:
        for kernel_id in graph.branch_kernels:
            if (graph.name, kernel_id) not in entered:
                by_reason[SkipReason(None, _NOT_LAUNCHED)].append(kernel_id)
    for reason, names in by_reason.items():
        yield _gap(f"{_listed('kernel', names)} never checked", reason)
    for graph in report.graphs:
        for reason in graph.uncounted():
            yield _gap(f"the kernels of graph {graph.title} were never checked", reason)


def graph_gaps(report: RunRecords) -> Iterator[Gap]:
    compiled = {kernel.graph for kernel in report.kernels} | {g.part_of for g in report.graphs}
    by_reason: defaultdict[SkipReason, list[GraphRecord]] = defaultdict(list)
    for graph, gap in _compared_graphs(report):
        if gap and not gap.is_undecided:
            by_reason[gap].append(graph)
    # The backward of a skipped graph is unseen too, and the graph's own reason says more.
    # So does the end of a process that was killed before it could save that graph's check.
    if len(by_reason) > 1 or report.finished is False:
        by_reason.pop(UNSEEN, None)
    for reason, graphs in by_reason.items():
        # The compiler's name for a graph needs the noun, unlike "the backward of forward#0/0".
        is_phrase = graphs[0].compared is not None and graphs[0].title not in compiled
        subject = _listed("graph", list(map(_with_share, graphs)), is_phrase=is_phrase)
        yield _gap(f"{subject} never compared with eager in full", reason)


def _with_share(graph: GraphRecord) -> str:
    return f"{graph.title} ({int(100 * graph.share)}% compared)" if graph.share else graph.title


def _compared_graphs(report: RunRecords) -> Iterator[tuple[GraphRecord, SkipReason | None]]:
    """Each forward and backward graph that ran, with why it was never compared in full, if so."""
    parts = [graph for graph in report.graphs if graph.compared is not None]
    for part in parts:
        gap = SkipReason.parse(part.gap) if part.gap else UNSEEN
        yield part, None if part.compared else gap
    # A graph may be skipped before any of its code runs, and an older report has no parts.
    explained = {part.part_of for part in parts if not part.compared}
    linked = {part.part_of for part in parts}
    for graph in report.graphs:
        if graph.launches and graph.name not in (linked if graph.checked else explained):
            yield graph, None if graph.checked else _main_reason(graph)


def _main_reason(record: Tally) -> SkipReason | None:
    """A reason that no setting asked for comes before one that a setting did."""
    reasons = record.skips()
    return max(reasons, key=lambda reason: (not reason.is_chosen, reasons[reason]), default=None)


def _gap(what: str, reason: SkipReason) -> Gap:
    text = ". ".join(filter(None, [f"{what}: {reason}", reason.remedy]))
    return Gap(text, unasked=not (reason.is_chosen or reason.text in (_NOT_LAUNCHED, _UNUSED)))


def _listed(noun: str, names: Sequence[str], *, is_phrase: bool = False) -> str:
    if len(names) == 1:
        return f"{names[0]} was" if is_phrase else f"{noun} {names[0]} was"
    more = ", ..." if len(names) > _MAX_NAMES else ""
    return f"{len(names):,} {noun}s ({', '.join(names[:_MAX_NAMES])}{more}) were"


class Coverage:
    """How much of what ran was checked, as `--acccheck-min-coverage` and the page count it.

    Library calls and whole graphs count only where the settings asked to check them. A forward and
    its backward are two graphs, and one counts as compared only if all its values were.
    """

    def __init__(self, report: RunRecords) -> None:
        kernels, gaps = report.kernels, [gap for _, gap in _compared_graphs(report)]
        self.library_calls = sum(k.skips().get(SkipReason(Reason.LIBRARY), 0) for k in kernels)
        self.launches = sum(kernel.launches for kernel in kernels) - self.library_calls
        self.checked = sum(kernel.checked for kernel in kernels)
        self.percent = 100 * self.checked / self.launches if self.launches else 0.0
        # It is rounded down, since one skip in a million must not read as 100%.
        self.rounded = f"{math.floor(self.percent * 10) / 10:g}%"
        self.uncounted_graphs = sum(bool(graph.uncounted()) for graph in report.graphs)
        self.compared_graphs, self.graphs_switched_off = gaps.count(None), gaps.count(STAGES_OFF)
        self.graphs = len(gaps) - self.graphs_switched_off

    def reaches(self, percent: float) -> bool:
        """Both launches and graphs must reach it, since a kernel's check misses a wrong pass."""
        enough_graphs = 100 * self.compared_graphs >= percent * self.graphs
        return self.percent >= percent and enough_graphs and not self.uncounted_graphs

    def left_out(self) -> Iterator[str]:
        """What the figures do not count at all."""
        if self.library_calls:
            yield f"{counted(self.library_calls, 'library call')}, which ACCCHECK_LIBRARY=1 checks"
        if self.graphs_switched_off:
            graphs = counted(self.graphs_switched_off, "graph")
            yield f"the compiler's passes in {graphs}: {STAGES_OFF}"

    def __str__(self) -> str:
        text = f"{self.rounded} of kernel launches checked ({self.checked:,} of {self.launches:,})"
        if self.uncounted_graphs:
            text += f", not counting {counted(self.uncounted_graphs, 'unchecked graph')}"
        if self.graphs:
            graphs = counted(self.graphs, "graph")
            text += f"; {self.compared_graphs:,} of {graphs} compared with eager"
        return text
