"""`acccheck report`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.formats import write_text
from ..base.log import coloured, printable, say
from ..base.parsing import is_strict
from ..report import merge
from ..report.conclusion import UNCHECKED, Conclusion, Gap
from ..report.merge import Job
from ..report.results import Report, find_reports
from ..report.summary import summary
from ..report.tables import as_text

_PAGE = "report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path, nargs="?", help="default: ACCCHECK_DIR")
    add("--kernels", action="store_true", help="list every kernel")
    add("--json", action="store_true", help="print the merged result as JSON")
    about = f"also write one self-contained page; by default FOLDER/{_PAGE}"
    add("--html", metavar="FILE", nargs="?", const="", help=about)


def run(args: argparse.Namespace) -> int:
    """Show what a run found.

    FOLDER is a run's folder, or one above it: then every job below is shown, its ranks merged.
    """
    folder, page = _paths(args)
    strict = is_strict(os.environ)
    reports, unread = _load(folder)
    jobs = merge.group(reports)
    whole = _overall(jobs, unread)
    status = whole.status(strict=strict) or (2 if unread else 0)
    if args.json:
        print(json.dumps(_as_data(jobs, whole) | {"status": status, "unread": unread}, indent=1))
    else:
        print(coloured("\n\n".join(_as_text(job, args.kernels) for job in jobs), sys.stdout))
        if len(jobs) > 1 or unread:
            print(f"Conclusion of the whole folder: {whole.name}.")
    say(*(f"acccheck report: left out: {problem}" for problem in unread), file=sys.stderr)
    if whole.status(strict=strict) != whole.status():
        print(f"acccheck report: {whole.refusal()[0]}", file=sys.stderr)
    if page:
        from ..report.html import render

        text = render(jobs, unread)
        try:
            write_text(page, text)
        except OSError as error:
            raise InputError(f"cannot write {page}: {error.strerror}") from None
        say(f"Page: {page}", file=sys.stderr if args.json else sys.stdout)
    return status


def _overall(jobs: Sequence[Job], unread: Sequence[str]) -> Conclusion:
    """The worst job's: one that could check nothing is not made good by another that could."""
    lost = Conclusion(UNCHECKED, tuple(Gap(f"a report is left out: {why}") for why in unread))
    whole = Conclusion.together([*(job.conclusion for job in jobs), lost])
    if not whole.status() and any(job.conclusion.status() for job in jobs):
        return Conclusion(UNCHECKED, whole.gaps)
    return whole


def _as_data(jobs: Sequence[Job], whole: Conclusion) -> dict[str, Any]:
    """The keys of report.json, over all jobs. A failure's paths are relative to its `folder`."""
    reports = [report for job in jobs for report in job.reports]
    data: dict[str, Any] = merge.combine(reports).to_data()
    owners = [report for report in reports for _ in report.failures]
    for failure, owner in zip(data["failures"], owners, strict=True):
        failure.update(folder=str(owner.folder), rank=owner.rank)
    data["jobs"] = [
        {
            "conclusion": job.conclusion.name,
            "folders": [str(report.folder) for report in job.reports],
            "missing_ranks": sorted(job.missing_ranks),
        }
        for job in jobs
    ]
    return data | {"conclusion": whole.name, "missing": whole.missing}


def _paths(args: argparse.Namespace) -> tuple[Path, Path | None]:
    folder, page = args.folder, args.html
    if folder is None and page and (Path(page).is_dir() or page.endswith(".json")):
        folder, page = Path(page), ""  # `--html FOLDER`
    folder = folder or Path(os.environ.get("ACCCHECK_DIR") or "acccheck_debug").expanduser()
    if page is None:
        return folder, None
    if page.endswith(".json"):
        raise InputError(f"--html takes the name of the page to write, and {page} is not one")
    target = Path(page) if page else folder.parent if folder.is_file() else folder
    return folder, target / _PAGE if target.is_dir() else target


def _load(folder: Path) -> tuple[list[Report], list[str]]:
    """One rank's damaged report must not hide the others."""
    reports, unread = [], []
    for path in find_reports(folder):
        try:
            reports.append(Report.load(path))
        except InputError as error:
            unread.append(str(error))
    if not reports:
        raise InputError(unread[0])
    return reports, unread


def _as_text(job: Job, kernels: bool) -> str:
    report, faults = job.combined, list(job.faults())
    lines = [line for fault in faults for line in fault.failure.message.splitlines()]
    if kernels:
        lines.append(f"{'passed':>8} {'failed':>8} {'skipped':>8}  kernel (graph)")
        lines += (
            f"{k.passed:8} {k.failed:8} {k.skipped:8}  "
            f"{k.id or k.name} ({report.title_of(k.graph)})"
            for k in report.kernels
        )
    lines += as_text(report.nodes, whole=False) if report.nodes else ()
    lines += [*summary(report, job.conclusion), *job.attendance()]
    for fault in faults:
        if fault.spread:
            lines.append(f"  {fault.failure.stable_id} failed {fault.spread}")
            lines.append(f"    evidence: {fault.report.folder}")
    return "\n".join(map(printable, lines))
