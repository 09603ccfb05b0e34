"""From what the user names to a dump's folder."""

from __future__ import annotations

from pathlib import Path

from ..base.dump_files import SCRIPT, SUPPORT
from ..base.errors import InputError
from ..base.integrity import require_whole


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
    if len(folders) == 1:
        return folders[0], None
    if not folders:
        raise InputError(f"there is no dump in or below {path}")
    raise InputError(f"{path} holds {len(folders)} dumps; name one, such as {folders[-1]}")
