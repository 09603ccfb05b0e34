"""The folder that one process writes to. Trouble with it is said once and stops nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from ..base.log import logger, printable, rank
from .support import support_bytes


class _OverCap(Exception):
    """What was being written does not fit within ACCCHECK_MAX_DISK."""


class RunFolder:
    def __init__(self, root: Path, max_bytes: int) -> None:
        # Resolved now, as the program may change its directory before anything is written.
        self._root = Path(os.path.abspath(os.path.expanduser(root)))
        self._bytes_left = max_bytes
        self._path: Path | None = None
        self._said: set[object] = set()

    def path(self) -> Path:
        """Creates the folder on first use. Call it within `writing`."""
        if self._path is None:
            number = rank()
            name = f"run_{time.strftime('%Y%m%d_%H%M%S')}_pid{os.getpid()}"
            self._path = new_folder(self._root, name if number is None else f"{name}_rank{number}")
        return self._path

    def subfolder(self, name: str) -> Path:
        """A new folder named after a kernel or graph. Call it within `writing`."""
        return new_folder(self.path(), re.sub(r"[^A-Za-z0-9_-]", "_", name)[:100])

    def relative(self, path: Path) -> str:
        return path.relative_to(self.path()).as_posix()

    def has_room(self, size: int) -> bool:
        return size <= self._bytes_left

    def reserve(self, size: int) -> bool:
        """Whether tensors of this many bytes may still be saved."""
        with self.writing():
            self._require(size)
            self._bytes_left -= size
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
            self._require(size := _size(path))
        except BaseException:
            _remove(path)
            raise
        self._bytes_left -= size

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except _OverCap as error:
            self._say_once(_OverCap, str(error))
        except OSError as error:
            self._say_once(
                error.errno,
                f"cannot write below {self._root} (ACCCHECK_DIR): {error.strerror or error}. "
                "Checking goes on, with its results in this log alone.",
            )

    def _require(self, size: int) -> None:
        if size > self._bytes_left:
            raise _OverCap(
                f"a dump of {size / 2**20:,.1f} MB is not saved: ACCCHECK_MAX_DISK leaves room for "
                f"{self._bytes_left / 2**20:,.1f} MB. Others that do not fit are left out too."
            )

    def _say_once(self, kind: object, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning(printable(message))


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        path = parent / (name if attempt == 1 else f"{name}_{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
