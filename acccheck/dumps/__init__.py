"""Writes the folders that a failure leaves on disk, and reads them back.

This module has what every dump shares: the start of its script, and the part of acccheck that
travels with it, so that `replay.py` needs only torch.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..base.dump_files import CHECKSUMS, SUPPORT, checksum

# `replay` and the layers below it. They import each other relatively, and torch, numpy or Triton.
PORTABLE = (
    *("replay", "reference", "interpreter", "snapshot.py"),
    *("verdict", "trace", "tolerance.py", "base"),
)
_ROOT = Path(__file__).parent.parent
# Any script that a dump carries starts so: a crash must not end with a mismatch's status.
PREAMBLE = """\
import os
import sys
from pathlib import Path


def cannot_run(kind, error, traceback):
    cause = error if kind.__name__ == "InputError" else f"{kind.__name__}: {error}"
    print(f"cannot run: {cause}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    sys.excepthook = cannot_run
    os.environ.update(ACCCHECK="0", ACCCHECK_FALLBACK="", ACCCHECK_INTERPRET="0")
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    from replay_support.base.dump_files import require_runnable

    require_runnable(Path(__file__).resolve())
"""


def copy_support(folder: Path) -> None:
    contents = {file.relative_to(_ROOT).as_posix(): file.read_bytes() for file in _files(PORTABLE)}
    contents["__init__.py"] = b'"""What replay.py needs of acccheck."""\n'
    checksums = {name: checksum(content) for name, content in contents.items()}
    contents[CHECKSUMS] = json.dumps(checksums, indent=1).encode()
    for name, content in contents.items():
        target = folder / SUPPORT / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)


@functools.cache
def support_bytes() -> int:
    """The least that a dump's folder takes."""
    return sum(file.stat().st_size for file in _files(PORTABLE))


def _files(names: Iterable[str]) -> Iterator[Path]:
    for name in names:
        source = _ROOT / name
        yield from sorted(source.rglob("*.py")) if source.is_dir() else [source]
