"""Which reports belong together: one folder may hold the ranks of many jobs."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..base.log import from_launcher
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
