"""The part of acccheck that travels with a dump, so that `replay.py` needs only torch."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..base.dump_files import CHECKSUMS, SUPPORT, checksum

PACKAGE = SUPPORT
# `replay` and the layers below it. They import each other relatively, and torch, numpy or Triton.
PORTABLE = (
    *("replay", "reference", "interpreter", "snapshot.py"),
    *("verdict", "trace", "tolerance.py", "base"),
)
_ROOT = Path(__file__).parent.parent


def copy_support(folder: Path) -> None:
    contents = {file.relative_to(_ROOT).as_posix(): file.read_bytes() for file in _files(PORTABLE)}
    contents["__init__.py"] = b'"""What replay.py needs of acccheck."""\n'
    checksums = {name: checksum(content) for name, content in contents.items()}
    contents[CHECKSUMS] = json.dumps(checksums, indent=1).encode()
    for name, content in contents.items():
        target = folder / PACKAGE / name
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
