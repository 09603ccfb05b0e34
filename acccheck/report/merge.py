"""Many processes' reports as one.

A folder may hold the ranks of many jobs. `group` tells which reports belong together, `combine`
adds them up, and `faults` says what it means that a failure is on some ranks only.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import platform
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..base.log import from_launcher
from ..base.skips import UNSEEN
from .conclusion import Conclusion, Gap
from .records import Failure, GraphRecord, KernelRecord
from .results import Report

# What launchers give every process of a job alike: torchrun, Slurm and Open MPI.
_JOB_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"),
)
_TEST_RUN = "PYTEST_XDIST_TESTRUNUID"
# No job has a million ranks; a damaged report must not fill the memory.
_MAX_RANKS = 2**20
_STARTED = time.time()


def placement() -> dict[str, Any]:
    """What a report says of its process, for `group` to go by."""
    job = [f"{name}={os.environ[name]}" for name in _JOB_VARIABLES if name in os.environ]
    return {
        "job": " ".join(job) or None,
        "test_run": os.environ.get(_TEST_RUN),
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


@dataclass(frozen=True)
class Job:
    """The reports of a distributed job, of pytest's workers, or of a process and its children."""

    reports: tuple[Report, ...]

    @functools.cached_property
    def combined(self) -> Report:
        return combine(self.reports)

    @functools.cached_property
    def conclusion(self) -> Conclusion:
        missing = self.missing_ranks
        gaps = [Gap(f"{name_ranks(missing)} wrote no report. {_ALL_RANKS}")] if missing else []
        return Conclusion.of(self.combined, gaps)

    @property
    def started(self) -> float:
        return min(map(_started, self.reports))

    @property
    def ranks(self) -> set[int]:
        return {report.rank for report in self.reports if report.rank is not None}

    @property
    def world_size(self) -> int | None:
        sizes = (report.environment.get("world_size") for report in self.reports)
        return max((size for size in sizes if isinstance(size, int)), default=None)

    @property
    def missing_ranks(self) -> set[int]:
        """Without a known world size, those below the highest that reported."""
        size = self.world_size or max(self.ranks, default=0)
        return set(range(min(size, _MAX_RANKS))) - self.ranks if self.ranks else set()


def group(reports: Iterable[Report]) -> list[Job]:
    """Oldest first."""
    alike: defaultdict[object, list[Report]] = defaultdict(list)
    for report in sorted(reports, key=_started):
        if report.rank is not None:
            alike["job", str(report.environment.get("job"))].append(report)
        else:
            shared = report.environment.get("test_run") or report.environment.get("family")
            alike["processes", str(shared or id(report))].append(report)
    jobs = [
        Job(tuple(sorted(part, key=lambda report: report.rank or 0)))
        for same_name in alike.values()
        for part in _launched_together(same_name)
    ]
    return sorted(jobs, key=lambda job: job.started)


def _launched_together(reports: list[Report]) -> Iterator[list[Report]]:
    """Plain `torchrun` names every job alike, so a rank that comes again means another job.

    That job began after the longest pause since the rank's earlier start.
    """
    start, first_of_rank = 0, dict[int | None, int]()
    for at, report in enumerate(reports):
        earlier = first_of_rank.get(report.rank, -1)
        if earlier < start:
            first_of_rank[report.rank] = at
        elif report.rank is not None and not _same_program(reports[earlier], report):
            cut = max(
                range(at, earlier, -1),
                key=lambda i: _started(reports[i]) - _started(reports[i - 1]),
            )
            yield reports[start:cut]
            start, first_of_rank[report.rank] = cut, at
    yield reports[start:]


def _same_program(first: Report, later: Report) -> bool:
    """Two `checking()` blocks of a process, or a process and its child."""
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


# Runs of consecutive ranks in one line of text; the reports have the rest.
_MAX_SPANS = 12
_ALL_RANKS = "Check every rank, and gather the folders of all hosts in one"


def combine(reports: Sequence[Report]) -> Report:
    """Counts are summed. Failures' paths stay relative to their own reports: see `faults`."""
    if len(reports) == 1:
        return reports[0]
    kernels: dict[tuple[str, str], KernelRecord] = {}
    graphs: dict[str, GraphRecord] = {}
    for report in reports:
        for kernel in report.kernels:
            _add_kernel(kernels, kernel, report.rank)
        for graph in report.graphs:
            _add_graph(graphs.setdefault(graph.name, GraphRecord(name=graph.name)), graph)
    ends = {report.finished for report in reports}
    return Report(
        kernels=list(kernels.values()),
        graphs=list(graphs.values()),
        failures=[failure for report in reports for failure in report.failures],
        environment=dict(reports[0].environment) if reports else {},
        finished=False if False in ends else None if None in ends else True,
    )


def _add_graph(total: GraphRecord, graph: GraphRecord) -> None:
    total.add(graph)
    total.calls += graph.calls
    total.compared_calls += graph.compared_calls
    total.last_compared = max(total.last_compared, graph.last_compared)
    total.notes += [note for note in graph.notes if note not in total.notes]
    total.is_program |= graph.is_program
    total.part_of = total.part_of or graph.part_of
    total.branch_kernels = total.branch_kernels or graph.branch_kernels
    if graph.compared is not None:
        gap = None if graph.compared else graph.gap_reason() or total.gap_reason() or UNSEEN
        total.cover(gap, graph.share)


def _add_kernel(
    totals: dict[tuple[str, str], KernelRecord], kernel: KernelRecord, rank: int | None
) -> None:
    if (key := (kernel.graph, kernel.id or kernel.name)) not in totals:
        same = ("name", "backend", "id", "graph", "ops", "source")
        totals[key] = KernelRecord(**{name: getattr(kernel, name) for name in same})
    total = totals[key]
    total.add(kernel)
    total.replaced += kernel.replaced
    total.judged += kernel.judged
    total.add_outputs(kernel.outputs, kernel.measured)
    new, old = kernel.first_nan, total.first_nan
    if new and (not old or new["time_ns"] < old["time_ns"]):
        total.first_nan = {**new, "rank": rank}


@dataclass(frozen=True)
class Fault:
    """One kernel's or one pass's failures, over all the ranks of a job."""

    failure: Failure  # the first, on the lowest rank
    report: Report  # where that is from
    failed: set[int] = dataclasses.field(default_factory=set)
    passed: set[int] = dataclasses.field(default_factory=set)  # checked it, and never failed
    host: str | None = None  # if every failed rank was on it, and some passing rank was not

    def spread(self) -> str:
        """Empty outside a distributed job."""
        failed, checked = len(self.failed), len(self.failed) + len(self.passed)
        if not failed:
            return ""
        if checked == 1:
            return f"on {name_ranks(self.failed)}; no other rank checked it, so none can compare"
        if not self.passed:
            return f"on all {checked:,} ranks that checked it: suspect the compiler"
        where = f"{name_ranks(self.failed)} of the {checked:,} that checked it"
        if failed > 1 and not self.host:
            return f"on {where}: suspect a compiler bug that only some data or shapes meet"
        host = f" (host {self.host})" if self.host else ""
        if self.failure.details.get("repeatable") is False:
            return f"only on {where}{host}, and not repeatable: suspect its hardware, or a race"
        return f"only on {where}{host}: suspect its data or hardware"


def faults(job: Job) -> list[Fault]:
    found: dict[str, Fault] = {}
    subjects: defaultdict[str, set[str]] = defaultdict(set)
    for report in job.reports:
        for failure in report.failures:
            fault = found.setdefault(failure.stable_id, Fault(failure, report))
            fault.failed.update(() if report.rank is None else (report.rank,))
            subjects[failure.stable_id].add(_subject(failure))
    checkers = _ranks_that_checked(job) if found else {}
    hosts = {report.rank: report.environment.get("host") for report in job.reports}
    for name, fault in found.items():
        for subject in subjects[name]:
            fault.passed.update(checkers.get(subject, set()) - fault.failed)
        failing = {str(hosts[rank]) for rank in fault.failed}
        if len(failing) == 1 and any(str(hosts[rank]) not in failing for rank in fault.passed):
            found[name] = dataclasses.replace(fault, host=failing.pop())
    return list(found.values())


def _subject(failure: Failure) -> str:
    return failure.graph if failure.level == "graph" else failure.stable_id


def _ranks_that_checked(job: Job) -> dict[str, set[int]]:
    ranks: defaultdict[str, set[int]] = defaultdict(set)
    for report in job.reports:
        if report.rank is not None:
            checked = [kernel.id or kernel.name for kernel in report.kernels if kernel.checked]
            for subject in checked + [graph.name for graph in report.graphs if graph.checked]:
                ranks[subject].add(report.rank)
    return ranks


def attendance(job: Job) -> Iterator[str]:
    """Who reported, and who did not. Nothing for a process on its own."""
    if job.ranks:
        of = f" of {job.world_size:,}" if job.world_size else " (world size unknown)"
        yield f"Reports from {len(job.ranks):,}{of} rank{'s' * (job.world_size != 1)}"
    elif len(job.reports) > 1:
        yield f"Reports from {len(job.reports):,} processes"
    if missing := job.missing_ranks:
        yield (
            f"NO REPORT from {name_ranks(missing)}: killed, still running, left out by "
            "ACCCHECK_RANKS, or writing to another disk"
        )


def name_ranks(ranks: Iterable[int]) -> str:
    """As ACCCHECK_RANKS takes them: `ranks 0,4-7`."""
    ordered = sorted(ranks)
    runs = itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in run] for _, run in runs]
    text = ",".join(f"{s[0]}-{s[-1]}" if s[1:] else str(s[0]) for s in spans[:_MAX_SPANS])
    more = sum(map(len, spans[_MAX_SPANS:]))
    return f"rank{'s' * (len(ordered) > 1)} {text}{f' and {more:,} more' if more else ''}"
