"""From jobs to the page's text. The template escapes everything; the script sets only text."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import os
import shlex
import time
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from ...base.log import printable
from .. import merge, summary
from ..coverage import Coverage
from ..merge import Job
from ..records import KernelRecord
from ..results import Report
from .exhibits import Exhibits, gather

# Failures whose dumps are opened, in each job. Each adds up to 200 kB to the page.
MAX_EXHIBITS = 30
_LONGEST_PATH = 60


def render(jobs: Sequence[Job], unread: Sequence[str] = (), home: Path = Path()) -> str:
    """`unread` says which reports could not be loaded, and `home` is the page's folder.

    The newest job is shown first.
    """
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        number=_number,
        printable=lambda text: printable(str(text)),
        fields=dataclasses.asdict,
        short=_short,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _asset("page.js")
    return environment.from_string(_asset("page.html")).render(
        runs=[{"id": f"run-{n}", **_run(job, home)} for n, job in enumerate(jobs, 1)][::-1],
        unread=unread,
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _run(job: Job, home: Path) -> dict[str, Any]:
    report, faults = merge.combine(job.reports), merge.faults(job)
    exhibits = [gather(fault.failure, fault.report.folder) for fault in faults[:MAX_EXHIBITS]]
    too_many = Exhibits(missing=[f"Only the first {MAX_EXHIBITS} failures show their dumps."])
    exhibits += [too_many] * (len(faults) - len(exhibits))
    places = {fault.failure.stable_id: at for at, fault in enumerate(faults)}
    nan, conclusion = report.first_nan(), merge.conclude(job, report)
    titles = {graph.name: graph.title for graph in report.graphs}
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
        "more": [_more(fault, report, home) for fault in faults],
        "workaround": summary.workaround(report),
        "graph_failures": max(
            sum(graph.failed for graph in report.graphs),
            sum(failure.level != "kernel" for failure in report.failures),
        ),
        "skips": skips.most_common(),
        "first_nan": nan and summary.describe_nan(nan),
        "watched": any(kernel.measured for kernel in report.kernels),
        "unwatched": sum(1 for kernel in report.kernels if kernel.judged and not kernel.measured),
        "kernels": [
            _row(k, titles.get(k.graph, k.graph), places.get(k.id or k.name))
            for k in report.kernels
        ],
    }


def _more(fault: merge.Fault, report: Report, home: Path) -> dict[str, str]:
    """A failure's commands, and its later launches."""
    failure, found = fault.failure, {}
    if failure.script and fault.report.folder:
        script = os.path.relpath(fault.report.folder / failure.script, home)
        snapshot = [Path(failure.snapshot).name] if failure.snapshot else []
        found["replay"] = shlex.join(["python", script, *snapshot])
    found["fallback"] = summary.workaround(Report(failures=[failure]))
    same = (f for f in report.failures if f.stable_id == failure.stable_id)
    later = sorted({f.invocation for f in same} - {failure.invocation})
    times = sum(kernel.failed for kernel in report.kernels if kernel.id == failure.id != "")
    listed = [f"launch {', '.join(map(str, later[:20]))}"] if later else []
    found["later"] = "; ".join([*listed, *([f"{times:,} launches in all"] if times > 1 else [])])
    return found


def _title(job: Job) -> str:
    first = job.reports[0]
    started = job.started and time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.started))
    size = f"{len(job.ranks):,} ranks" if job.ranks else f"{len(job.reports)} processes"
    parts = [first.environment.get("script"), started, size if len(job.reports) > 1 else None]
    if not any(parts[:2]) and first.folder and len(job.reports) == 1:
        return first.folder.absolute().name
    return ", ".join(map(str, filter(None, parts)))


def _short(path: str) -> str:
    """The last two parts of a long path. The whole one is its tooltip."""
    return path if len(path) <= _LONGEST_PATH else "/".join(["…", *path.split("/")[-2:]])


def _row(kernel: KernelRecord, graph: str, fault: int | None) -> dict[str, Any]:
    errors = [output["error"] for output in kernel.outputs if output["error"] is not None]
    return {
        **{name: getattr(kernel, name) for name in _ROW_FIELDS},
        "error": max(errors, default=None),
        "first_nan": kernel.first_nan and summary.describe_nan(kernel),
        "fault": fault,
        "graph": graph,
        "short_source": _short(kernel.source or ""),
    }


_ROW_FIELDS = (
    *("name", "id", "backend", "ops", "source", "passed", "failed", "skipped"),
    *("undecided", "skip_reasons", "ill_conditioned_ops", "measured", "outputs"),
)


def _number(value: Any, digits: int = 3) -> str:
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
