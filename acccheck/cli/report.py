"""Show what a run found.

FOLDER is a run's folder, or one above it: then every run below is shown.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from ..report import store
from ..report.log import printable
from ..report.results import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("ACCCHECK_DIR") or "acccheck_debug"
    parser.add_argument("folder", metavar="FOLDER", type=Path, nargs="?", default=Path(default))
    parser.add_argument("--kernels", action="store_true", help="list every kernel")


def run(args: argparse.Namespace) -> int:
    reports = [store.load(path) for path in store.find(args.folder)]
    for number, report in enumerate(reports):
        if number:
            print()
        _show(report, args.kernels)
    return 1 if any(report.failures for report in reports) else 0


def _show(report: Report, kernels: bool) -> None:
    first = {(f.graph, f.id or f.name): f for f in reversed(report.failures)}
    for failure in reversed(first.values()):
        for line in failure.message.splitlines():
            print(printable(line))
    if kernels:
        print(f"{'passed':>8} {'failed':>8} {'skipped':>8}  kernel (graph)")
        for kernel in report.kernels:
            counts = f"{kernel.passed:8} {kernel.failed:8} {kernel.skipped:8}"
            print(printable(f"{counts}  {kernel.id or kernel.name} ({kernel.graph})"))
    print(report)
