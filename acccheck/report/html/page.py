"""From jobs to the page's text. The template escapes everything; the script sets only text."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from ...base.log import printable
from .. import merge, summary
from ..coverage import Coverage
from ..jobs import Job
from ..records import KernelRecord
from .exhibits import Exhibits, gather

# Failures whose dumps are opened, in each job. Each adds up to 200 kB to the page.
MAX_EXHIBITS = 30


def render(jobs: Sequence[Job], unread: Sequence[str] = ()) -> str:
    """`unread` says which reports could not be loaded. The newest job is shown first."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        number=_number, printable=lambda text: printable(str(text)), fields=dataclasses.asdict
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _asset("page.js")
    return environment.from_string(_asset("page.html")).render(
        runs=[_run(job) for job in reversed(jobs)],
        unread=unread,
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _run(job: Job) -> dict[str, Any]:
    report, faults = merge.combine(job.reports), merge.faults(job)
    exhibits = [gather(fault.failure, fault.report.folder) for fault in faults[:MAX_EXHIBITS]]
    too_many = Exhibits(missing=[f"Only the first {MAX_EXHIBITS} failures show their dumps."])
    exhibits += [too_many] * (len(faults) - len(exhibits))
    places = {fault.failure.stable_id: at for at, fault in enumerate(faults)}
    nan, conclusion = report.first_nan(), merge.conclude(job, report)
    skips = sum((Counter(summary.skip_reasons(k)) for k in report.kernels), Counter())
    return {
        "title": _title(job),
        "report": report,
        "conclusion": conclusion,
        "in_words": summary.in_words(report, conclusion),
        "undecided": list(summary.undecided(report)),
        "coverage": Coverage.of(report),
        "attendance": list(merge.attendance(job)),
        "faults": list(zip(faults, exhibits, strict=True)),
        "skips": skips.most_common(),
        "first_nan": nan and summary.describe_nan(nan),
        "watched": any(kernel.measured for kernel in report.kernels),
        "unwatched": sum(1 for kernel in report.kernels if kernel.judged and not kernel.measured),
        "kernels": [_row(k, places.get(k.id or k.name)) for k in report.kernels],
    }


def _title(job: Job) -> str:
    folder = job.reports[0].folder
    if len(job.reports) == 1 and folder:
        return folder.absolute().name
    when = time.strftime(", %Y-%m-%d %H:%M:%S", time.localtime(job.started)) if job.started else ""
    return f"{len(job.ranks):,} ranks{when}" if job.ranks else f"{len(job.reports)} processes{when}"


def _row(kernel: KernelRecord, fault: int | None) -> dict[str, Any]:
    errors = [output["error"] for output in kernel.outputs if output["error"] is not None]
    return {
        **{name: getattr(kernel, name) for name in _ROW_FIELDS},
        "error": max(errors, default=None),
        "first_nan": kernel.first_nan and summary.describe_nan(kernel),
        "fault": fault,
    }


_ROW_FIELDS = (
    *("name", "id", "backend", "graph", "ops", "source", "passed", "failed", "skipped"),
    *("undecided", "skip_reasons", "ill_conditioned_ops", "measured", "outputs"),
)


def _number(value: Any, digits: int = 3) -> str:
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
