"""Many processes' reports as one.

A folder may hold the ranks of many jobs. `group` tells which reports belong together, `combine`
adds them up, and `Job.faults` says what it means that a failure is on some ranks only.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..base.log import from_launcher
from .conclusion import Conclusion, Gap
from .records import Failure, outputs_together
from .results import Report

# What launchers give every process of a job alike: torchrun, Slurm and Open MPI.
_JOB_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"),
)
# No job has a million ranks; a damaged report must not fill the memory.
_MAX_RANKS = 2**20
# Runs of consecutive ranks in one line of text; the reports have the rest.
_MAX_SPANS = 12
_ALL_RANKS = "Check every rank, and gather the folders of all hosts in one"
_STARTED = time.time()


def placement() -> dict[str, Any]:
    """The facts about this process that a report stores, and from which `group` tells its job."""
    job = [f"{name}={os.environ[name]}" for name in _JOB_VARIABLES if name in os.environ]
    return {
        "job": " ".join(job) or None,
        "test_run": os.environ.get("PYTEST_XDIST_TESTRUNUID"),
        "world_size": world_size(),
        "host": platform.node(),
        "pid": os.getpid(),
        "parent_pid": os.getppid(),
        "started": _STARTED,
    }


def world_size() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return from_launcher()[1]


class Fault(NamedTuple):
    """The failures of one kernel or one pass, over all the ranks of a job."""

    failure: Failure  # the first, on the lowest rank
    report: Report  # where that is from
    spread: str  # on which ranks it failed, and what that suggests; empty if there are no ranks


class Job:
    """The reports of a distributed job, of pytest's workers, or of a process and its children.

    `combined` adds them up. The job's `conclusion` also counts the ranks that wrote no report. If
    the world size is not known, those are the ranks below the highest that wrote one.
    """

    def __init__(self, reports: Iterable[Report]) -> None:
        self.reports = sorted(reports, key=lambda report: report.rank or 0)
        self.started = min(map(_started, self.reports))
        self.ranks = {report.rank for report in self.reports if report.rank is not None}
        sizes = (report.environment.get("world_size") for report in self.reports)
        self.world_size = max((size for size in sizes if isinstance(size, int)), default=None)
        size = (self.world_size or max(self.ranks)) if self.ranks else 0
        self.missing_ranks = missing = set(range(min(size, _MAX_RANKS))) - self.ranks
        self.combined = combine(self.reports)
        gaps = [Gap(f"{name_ranks(missing)} wrote no report. {_ALL_RANKS}")] if missing else []
        self.conclusion = Conclusion.of(self.combined, gaps)

    def attendance(self) -> Iterator[str]:
        """Says who reported and who did not. It says nothing of a process on its own."""
        if self.ranks:
            of = f" of {self.world_size:,}" if self.world_size else " (world size unknown)"
            yield f"Reports from {len(self.ranks):,}{of} rank{'s' * (self.world_size != 1)}"
        elif len(self.reports) > 1:
            yield f"Reports from {len(self.reports):,} processes"
        if self.missing_ranks:
            yield (
                f"NO REPORT from {name_ranks(self.missing_ranks)}: killed, still running, left out "
                "by ACCCHECK_RANKS, or writing to another disk"
            )

    def faults(self) -> Iterator[Fault]:
        by_id: defaultdict[str, list[tuple[Failure, Report]]] = defaultdict(list)
        for report in self.reports:
            for failure in report.failures:
                by_id[failure.stable_id].append((failure, report))
        checked = [(r.rank, _checked_in(r)) for r in self.reports if by_id and r.rank is not None]
        for found in by_id.values():
            subjects = {own.graph if own.level == "graph" else own.stable_id for own, _ in found}
            failed = {report.rank for _, report in found if report.rank is not None}
            passed = {rank for rank, names in checked if names & subjects} - failed
            failure, report = found[0]
            yield Fault(failure, report, self._spread(failure, failed, passed) if failed else "")

    def _spread(self, failure: Failure, failed: set[int], passed: set[int]) -> str:
        """`passed` has the ranks that checked the same kernel or graph, and never failed."""
        checked = len(failed) + len(passed)
        if checked == 1:
            return f"on {name_ranks(failed)}; no other rank checked it, so none can compare"
        if not passed:
            return f"on all {checked:,} ranks that checked it: suspect the compiler"
        where = f"{name_ranks(failed)} of the {checked:,} that checked it"
        hosts = {report.rank: str(report.environment.get("host")) for report in self.reports}
        failing = {hosts[rank] for rank in failed}
        if len(failing) == 1 and any(hosts[rank] not in failing for rank in passed):
            where += f" (host {failing.pop()})"
        elif len(failed) > 1:
            return f"on {where}: suspect a compiler bug that only some data or shapes meet"
        if failure.details.get("repeatable") is False:
            return f"only on {where}, and not repeatable: suspect its hardware, or a race"
        return f"only on {where}: suspect its data or hardware"


def _checked_in(report: Report) -> set[str]:
    kernels = {kernel.id or kernel.name for kernel in report.kernels if kernel.checked}
    return kernels | {graph.name for graph in report.graphs if graph.checked}


def group(reports: Iterable[Report]) -> list[Job]:
    """Sorts reports into their jobs, with the oldest job first."""
    alike: defaultdict[object, list[Report]] = defaultdict(list)
    for report in sorted(reports, key=_started):
        if report.rank is not None:
            alike["job", str(report.environment.get("job"))].append(report)
        else:
            shared = report.environment.get("test_run") or report.environment.get("family")
            alike["processes", str(shared or id(report))].append(report)
    jobs = [Job(part) for same_name in alike.values() for part in _launched_together(same_name)]
    return sorted(jobs, key=lambda job: job.started)


def _launched_together(reports: list[Report]) -> Iterator[list[Report]]:
    """Plain `torchrun` names every job alike, so a rank that comes again means another job.

    That job began after the longest pause since the rank's earlier start.
    """
    start, first_of_rank, times = 0, dict[int | None, int](), list(map(_started, reports))
    for at, report in enumerate(reports):
        earlier = first_of_rank.get(report.rank, -1)
        if earlier < start:
            first_of_rank[report.rank] = at
        elif report.rank is not None and not _same_program(reports[earlier], report):
            cut = max(range(at, earlier, -1), key=lambda i: times[i] - times[i - 1])
            yield reports[start:cut]
            start, first_of_rank[report.rank] = cut, at
    yield reports[start:]


def _same_program(first: Report, later: Report) -> bool:
    """Whether they are of two `checking()` blocks of a process, or of a process and its child."""
    a, b = first.environment, later.environment
    if "pid" not in a or a.get("host") != b.get("host"):
        return False
    return bool(a.get("started") == b.get("started") or a["pid"] == b.get("parent_pid"))


def _started(report: Report) -> float:
    started = report.environment.get("started")
    # The upper bound is the year 3000, past which not every platform can format a time.
    if isinstance(started, (int, float)) and 0 <= started < 3.25e10:
        return started
    with contextlib.suppress(ValueError, OverflowError):
        name = report.folder.name if report.folder else ""
        return time.mktime(time.strptime(name.partition("_pid")[0], "run_%Y%m%d_%H%M%S"))
    return 0.0


def combine(reports: Sequence[Report]) -> Report:
    """Adds reports up. Failures' paths stay relative to their own reports: see `Fault.report`."""
    if len(reports) == 1:
        return reports[0]
    kernels, graphs = defaultdict(list), defaultdict(list)
    for report in reports:
        for kernel in report.kernels:
            if kernel.first_nan:
                kernel = replace(kernel, first_nan=kernel.first_nan | {"rank": report.rank})
            kernels[kernel.graph, kernel.id or kernel.name].append(kernel)
        for graph in report.graphs:
            graphs[graph.name].append(graph)
    ends = {report.finished for report in reports}
    return Report(
        kernels=[_total(same) for same in kernels.values()],
        graphs=[_total(same) for same in graphs.values()],
        failures=[failure for report in reports for failure in report.failures],
        environment=dict(reports[0].environment) if reports else {},
        finished=False if False in ends else None if None in ends else True,
    )


def _total(records: list[Any]) -> Any:
    """One record for the same kernel or graph in many reports."""
    names = vars(records[0]).keys() & _RULES.keys()
    fields = {name: _RULES[name]([getattr(record, name) for record in records]) for name in names}
    # A graph that any process has compared in full has no gap.
    return replace(records[0], **fields | ({"gap": ""} if fields.get("compared") else {}))


def _last_given(values: list[Any]) -> Any:
    return next(filter(None, reversed(values)), values[0])


def _union(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain(*lists)))


def _counts(tables: list[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for table in filter(None, tables):
        total.update(table)
    return dict(total)


# How to get a field of the total from that field of each record. The others are alike in all.
_RULES: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(("passed", "failed", "skipped", "ill_conditioned", "replaced", "judged"), sum),
    **dict.fromkeys(("measured", "calls", "compared_calls"), sum),
    **dict.fromkeys(("last_compared", "share", "is_program"), max),
    **dict.fromkeys(("part_of", "branch_kernels", "gap"), _last_given),
    **dict.fromkeys(("notes", "ill_conditioned_ops"), _union),
    "skip_reasons": _counts,
    "compared": lambda flags: max(set(flags) - {None}, default=None),
    "outputs": outputs_together,
    "first_nan": lambda nans: min(filter(None, nans), key=lambda n: n["time_ns"], default=None),
    "folder": lambda _: None,  # it is relative to one report
}


def name_ranks(ranks: Iterable[int]) -> str:
    """Names ranks in the form that ACCCHECK_RANKS takes, such as `ranks 0,4-7`."""
    ordered = sorted(ranks)
    runs = itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in run] for _, run in runs]
    text = ",".join(f"{s[0]}-{s[-1]}" if s[1:] else str(s[0]) for s in spans[:_MAX_SPANS])
    more = sum(map(len, spans[_MAX_SPANS:]))
    return f"rank{'s' * (len(ordered) > 1)} {text}{f' and {more:,} more' if more else ''}"
