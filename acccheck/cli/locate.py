"""From what the user names to a dump's folder."""

from __future__ import annotations

import sys
from pathlib import Path

from ..base.dump_files import SCRIPT, SUPPORT, failure_name, require_whole
from ..base.errors import InputError
from ..base.log import printable
from ..report.summary import capped


def locate(path: Path) -> tuple[Path, Path | None]:
    """The dump's folder, and the snapshot if the path is one. A damaged dump is refused."""
    folder, snapshot = _find(path)
    require_whole(folder)
    return folder, snapshot


def _find(path: Path) -> tuple[Path, Path | None]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.is_file():
        if not path.with_name(SCRIPT).is_file():
            raise InputError(f"{path} is not in a dump's folder: there is no {SCRIPT} beside it")
        return path.parent, None if path.name == SCRIPT else path
    if (path / SCRIPT).is_file():
        return path, None
    folders = sorted(s.parent for s in path.rglob(SCRIPT) if SUPPORT not in s.parts)
    if not folders:
        raise InputError(f"there is no dump in or below {path}")
    if len(folders) > 1:
        folders.sort(key=_priority)
        print(printable(f"{path} holds {len(folders)} dumps. Taking the first:"), file=sys.stderr)
        for line in capped(map(str, folders)):
            print(printable(line), file=sys.stderr)
    return folders[0], None


def _priority(folder: Path) -> tuple[bool, float, float]:
    """Failures come first: those of the latest run, in the order in which they happened."""
    failures = [file.stat().st_mtime for file in folder.glob(failure_name("*"))]
    ended = max(file.stat().st_mtime for file in folder.parent.glob(f"*/{SCRIPT}"))
    return not failures, -ended, min(failures, default=0.0)
