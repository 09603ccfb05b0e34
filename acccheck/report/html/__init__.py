"""`acccheck report --html`: one page that needs no other file and no network.

This module gathers the facts, `page.html` lays them out, and `page.js` draws the plot, the heat
maps and the table. The template escapes everything, and the script sets only text.
"""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import shlex
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from ...base.log import counted, printable
from .. import findings, merge, summary
from ..conclusion import Coverage

# Failures whose dumps are opened, in each job. Each adds up to 200 kB to the page.
MAX_EXHIBITS = 30
_LONGEST_PATH = 60


def render(jobs: Sequence[merge.Job], unread: Sequence[str] = ()) -> str:
    """Gives the page, with the newest job first. `unread` says which reports were left out."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        number=_number,
        printable=lambda text: printable(str(text)),
        fields=dataclasses.asdict,
        short=_short,
        counted=counted,
        headline=findings.headline,
        workaround=findings.workaround,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    runs: dict[str, _JobSection] = {}
    for job in jobs:
        # A link must survive other runs being added or deleted, so it comes from the run itself.
        first = job.reports[0]
        folder = (first.folder or Path()).absolute()
        anchor = _hash(folder.name, *map(first.environment.get, ("host", "pid", "started")))
        anchor = _hash(folder) if anchor in runs else anchor
        runs[anchor] = _JobSection(job, f"run-{anchor}")
    script = _asset("page.js")
    return environment.from_string(_asset("page.html")).render(
        runs=list(runs.values())[::-1],
        unread=unread,
        max_exhibits=MAX_EXHIBITS,
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


class _JobSection:
    """What the template shows of one job: its conclusion, its faults and its kernels."""

    def __init__(self, job: merge.Job, anchor: str) -> None:
        self.id, self.title, self.conclusion = anchor, _title(job), job.conclusion
        self.report = report = job.combined
        self.graphs = [graph for graph in report.graphs if not graph.is_program]
        self.coverage = Coverage(dataclasses.replace(report, graphs=self.graphs))
        self.in_words = summary.in_words(report, job.conclusion)
        self.undecided, self.attendance = list(summary.undecided(report)), list(job.attendance())
        self.skips = summary.skip_counts(report.kernels).most_common()
        self.first_nan = (first := report.first_nan()) and summary.describe_nan(first)
        self.cards = [self._card(fault, at < MAX_EXHIBITS) for at, fault in enumerate(job.faults())]
        links = {card["failure"].stable_id: card["id"] for card in self.cards}
        titles = {graph.name: graph.title for graph in report.graphs}
        self.rows = [
            {
                **vars(kernel),
                "undecided": kernel.undecided,
                "first_nan": kernel.first_nan and summary.describe_nan(kernel),
                "card": links.get(kernel.id or kernel.name),
                "graph": titles.get(kernel.graph, kernel.graph),
                "short_source": _short(kernel.source or ""),
            }
            for kernel in report.kernels
        ]

    def _card(self, fault: merge.Fault, opens_dump: bool) -> dict[str, Any]:
        """One fault, with its later launches and what its dump adds."""
        failure, folder = fault.failure, fault.report.folder
        same = {f.invocation for f in self.report.failures if f.stable_id == failure.stable_id}
        card: dict[str, Any] = {
            "id": f"{self.id}-{_hash(failure.stable_id)}",
            "failure": failure,
            "spread": fault.spread,
            "later": sorted(same - {failure.invocation}),
            "times": sum(k.failed for k in self.report.kernels if k.id == failure.id != ""),
        }
        if failure.script and folder:
            # The script looks for the snapshot beside itself, so this runs from any folder.
            script = str(folder.absolute() / failure.script)
            snapshot = [Path(failure.snapshot).name] if failure.snapshot else []
            card["replay"] = shlex.join(["python", script, *snapshot])
        if (failure.script or failure.snapshot) and opens_dump:
            from .exhibits import Exhibits  # it imports torch, which only a dump needs

            card["exhibits"] = Exhibits(failure, folder)
        return card


def _title(job: merge.Job) -> str:
    first = job.reports[0]
    started = job.started and time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.started))
    size = counted(len(job.ranks), "rank") if job.ranks else counted(len(job.reports), "process")
    parts = [first.environment.get("script"), started, size if len(job.reports) > 1 else None]
    if not any(parts[:2]) and first.folder and len(job.reports) == 1:
        return first.folder.absolute().name
    return ", ".join(map(str, filter(None, parts)))


def _short(path: str) -> str:
    """The last two parts of a long path. The whole one is its tooltip."""
    return path if len(path) <= _LONGEST_PATH else "/".join(["…", *path.split("/")[-2:]])


def _number(value: Any, digits: int = 3) -> str:
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
