"""The folder that one process writes to. Trouble with it is said once and stops nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from .log import logger, printable, rank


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
            self._path = _new_folder(self._root, name if number is None else f"{name}_rank{number}")
        return self._path

    def subfolder(self, name: str) -> Path:
        """A new folder named after a kernel or graph. Call it within `writing`."""
        return _new_folder(self.path(), re.sub(r"[^A-Za-z0-9_-]", "_", name)[:100])

    def relative(self, path: Path) -> str:
        return path.relative_to(self.path()).as_posix()

    def reserve(self, size: int) -> bool:
        """Whether tensors of this many bytes may still be saved."""
        if size > self._bytes_left:
            self._say_once(
                "full", f"a snapshot of {size >> 20} MB is not saved: ACCCHECK_MAX_DISK is used up"
            )
            return False
        self._bytes_left -= size
        return True

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._say_once(
                error.errno,
                f"cannot write below {self._root} (ACCCHECK_DIR): {error.strerror or error}. "
                "Checking goes on, with its results in this log alone.",
            )

    def _say_once(self, kind: object, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning(printable(message))


def _new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        path = parent / (name if attempt == 1 else f"{name}_{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
