"""Show what a run found.

FOLDER is a run's folder, or one above it: then every job below is shown, its ranks merged.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from ..errors import InputError
from ..files import write_text
from ..report import merge, store
from ..report.jobs import Job, group
from ..report.log import printable
from ..report.results import Report
from ..report.summary import found_mismatch

_PAGE = "report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=Path, nargs="?")
    parser.add_argument("--kernels", action="store_true", help="list every kernel")
    parser.add_argument(
        "--html",
        metavar="FILE",
        nargs="?",
        const="",
        help=f"also write one self-contained page; by default FOLDER/{_PAGE}",
    )


def run(args: argparse.Namespace) -> int:
    folder, page = _paths(args)
    reports, unread = _load(folder)
    jobs = group(reports)
    for number, job in enumerate(jobs):
        if number:
            print()
        _show(job, args.kernels)
    for problem in unread:
        print(f"acccheck report: left out: {printable(problem)}", file=sys.stderr)
    if page:
        _write_page(jobs, unread, page)
    return 1 if any(map(found_mismatch, reports)) else 2 if unread else 0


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
    for path in store.find(folder):
        try:
            reports.append(store.load(path))
        except InputError as error:
            unread.append(str(error))
    if not reports:
        raise InputError(unread[0])
    return reports, unread


def _show(job: Job, kernels: bool) -> None:
    report, faults = merge.combine(job.reports), merge.faults(job)
    lines = [line for fault in faults for line in fault.failure.message.splitlines()]
    if kernels:
        lines.append(f"{'passed':>8} {'failed':>8} {'skipped':>8}  kernel (graph)")
        lines += (
            f"{k.passed:8} {k.failed:8} {k.skipped:8}  {k.id or k.name} ({k.graph})"
            for k in report.kernels
        )
    lines += [*str(report).splitlines(), *merge.attendance(job)]
    for fault in faults:
        if spread := fault.spread():
            lines.append(f"  {fault.failure.stable_id} failed {spread}")
            lines.append(f"    evidence: {fault.report.folder}")
    print("\n".join(map(printable, lines)))


def _write_page(jobs: list[Job], unread: list[str], path: Path) -> None:
    from ..report.html import render

    text = render(jobs, unread)
    try:
        write_text(path, text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    print(printable(f"Page: {path}"))
