"""Run a dumped kernel or graph again, and compare it with its reference.

This runs the folder's replay.py, which is a program: treat a stranger's like any other.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from ..base.dump_files import CHECKSUMS, SCRIPT, SUPPORT, find_snapshot, require_archive
from .locate import locate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a data_fail_N.pth, a data.pth or their folder")


def run(args: argparse.Namespace) -> int:
    return replayed(*locate(args.path))


def replayed(folder: Path, snapshot: Path | None) -> int:
    """Runs the dump's script, and returns its exit status."""
    if not (folder / SUPPORT / CHECKSUMS).exists():
        # An earlier release wrote it, and its own reader would judge damaged bytes.
        require_archive(snapshot or find_snapshot(folder))
    paths = [path.absolute() for path in (folder / SCRIPT, snapshot) if path]
    status = subprocess.run([sys.executable, *paths], check=False).returncode
    if status not in (0, 1, 2):
        print(f"acccheck replay: the replay crashed with status {status}", file=sys.stderr)
        return 2
    return status
