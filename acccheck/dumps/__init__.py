"""Writes the folders that a failure leaves on disk, and reads them back.

This module has what every dump shares: the run's folder that holds it, the start of its script, and
the part of acccheck that travels with it, so that `replay.py` needs only torch.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..base.dump_files import CHECKSUMS, SUPPORT, checksum
from ..base.errors import ignoring, reraise_interrupt
from ..base.locks import fork_safe_lock
from ..base.log import logger, printable, rank

# `replay` and the layers below it. They import each other relatively, and torch, numpy or Triton.
PORTABLE = (
    *("replay", "reference", "interpreter", "snapshot.py"),
    *("verdict", "trace", "tolerance.py", "base"),
)
_ROOT = Path(__file__).parent.parent
# Any script that a dump carries starts so. Whatever it raises ends it with a message and status 2,
# since a crash must not end with a mismatch's status.
PREAMBLE = """\
import os
import sys
from pathlib import Path


def cannot_run(kind, error, traceback):
    is_ours = kind.__module__.startswith("replay_support.")
    cause = error if is_ours else f"{kind.__name__}: {error}"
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
    contents = {file.relative_to(_ROOT).as_posix(): file.read_bytes() for file in _portable_files()}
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
    return sum(file.stat().st_size for file in _portable_files())


def _portable_files() -> Iterator[Path]:
    for source in map(_ROOT.joinpath, PORTABLE):
        yield from sorted(source.rglob("*.py")) if source.is_dir() else [source]


class _OverCap(Exception):
    """What was being written does not fit within ACCCHECK_MAX_DISK."""


# The bytes that this process has written below each root. Every `checking()` block has a folder of
# its own, and a test suite has thousands of blocks, so they share one cap.
_written: Counter[Path] = Counter()
_written_lock = fork_safe_lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_written.clear)


class RunFolder:
    """The `run_<time>_pid<pid>` folder of one session, within ACCCHECK_MAX_DISK.

    All writing happens inside `with folder.writing():`, which turns a full disk, a missing
    permission or an exceeded cap into one warning. What was cut short is removed.
    """

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root, self._max_bytes = Path(root), max_bytes
        # Resolved now, as the program may change its directory before anything is written.
        with ignoring(OSError):  # the working directory may have been deleted
            self._root = Path(os.path.abspath(root))
        self._path: Path | None = None
        self._said: set[object] = set()

    def path(self) -> Path:
        """Creates the folder on first use. Call it within `writing`."""
        if self._path is None:
            self._root, number = self._root.absolute(), rank()
            name = f"run_{time.strftime('%Y%m%d_%H%M%S')}_pid{os.getpid()}"
            self._path = new_folder(self._root, name if number is None else f"{name}_rank{number}")
        return self._path

    def subfolder(self, name: str) -> Path:
        """A new folder named after a kernel or graph. Call it within `writing`."""
        return new_folder(self.path(), re.sub(r"[^A-Za-z0-9_-]", "_", name)[:100])

    def relative(self, path: Path) -> str:
        return path.relative_to(self.path()).as_posix()

    def has_room(self, size: int) -> bool:
        return size <= max(0, self._max_bytes - _written[self._root])

    def reserve(self, size: int) -> bool:
        """Whether tensors of this many bytes may still be saved."""
        with self.writing():
            self._spend(size)
            return True
        return False

    @contextlib.contextmanager
    def new_dump(self, name: str, tensor_bytes: int = 0) -> Iterator[Path]:
        """A subfolder to fill, which ends up whole or absent. Call it within `writing`."""
        self._require(support_bytes() + tensor_bytes)
        path = self.subfolder(name)
        with self.adding(path):
            yield path

    @contextlib.contextmanager
    def adding(self, path: Path, at_least: int = 0) -> Iterator[None]:
        """Counts a new file or folder against the cap, or removes it. Call it within `writing`."""
        self._require(at_least)
        try:
            yield
            self._spend(sum(f.stat().st_size for f in (path, *path.rglob("*")) if f.is_file()))
        except BaseException:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
            raise

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Ends the block, with a warning the first time, if the disk or the cap refuses a write."""
        try:
            yield
        except _OverCap as error:
            self._say_once(_OverCap, str(error))
        except OSError as error:
            reraise_interrupt(error)
            self._say_once(
                error.errno,
                f"cannot write below {self._root} (ACCCHECK_DIR): {error.strerror or error}. "
                "Checking goes on, with its results in this log alone.",
            )

    def _spend(self, size: int) -> None:
        with _written_lock:
            self._require(size)
            _written[self._root] += size

    def _require(self, size: int) -> None:
        if not self.has_room(size):
            left = max(0, self._max_bytes - _written[self._root])
            raise _OverCap(
                f"a dump of {size / 2**20:,.1f} MB is not saved: ACCCHECK_MAX_DISK leaves room for "
                f"{left / 2**20:,.1f} MB. Others that do not fit are left out too."
            )

    def _say_once(self, kind: object, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning(printable(message))


def new_folder(parent: Path, name: str) -> Path:
    """Creates a folder of this name, with a number after it if the name is taken."""
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        path = parent / (name if attempt == 1 else f"{name}_{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
