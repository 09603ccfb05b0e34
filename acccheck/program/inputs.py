"""Gives every run of a program the same input, from the descriptors that the command inherited."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import stat
import tempfile
import threading
from collections.abc import Iterator

from ..base.errors import InputError

_CHUNK = 1 << 16


class InheritedInputs:
    """Standard input, and the further descriptors that a shell passes, as for `<(zcat data.gz)`.

    Each run reads a pipe or a file from the same place. Anything else, such as a terminal or a
    file that is open for writing, is the real run's alone, and the others get /dev/null.
    """

    def __init__(self) -> None:
        self._originals: dict[int, int] = {}
        self._streams: dict[int, _ReplayablePipe] = {}
        self._offsets: dict[int, int] = {}
        for number in filter(_is_inherited, map(int, os.listdir("/dev/fd"))):
            self._originals[number] = os.dup(number)
            kind = os.fstat(number).st_mode
            if _access(number) == os.O_WRONLY:
                continue
            if stat.S_ISFIFO(kind) or (stat.S_ISSOCK(kind) and number == 0):
                self._streams[number] = _ReplayablePipe(self._originals[number])
            elif stat.S_ISREG(kind):
                self._offsets[number] = os.lseek(number, 0, os.SEEK_CUR)

    @contextlib.contextmanager
    def rewound(self, *, is_last: bool) -> Iterator[None]:
        """A process that is started inside inherits them. The last run is the real one."""
        for number, original in self._originals.items():
            if number in self._streams:
                own = self._streams[number].replay(keep=not is_last)
            elif is_last or (number in self._offsets and _access(original) == os.O_RDONLY):
                own = os.dup(original)
            elif number in self._offsets:
                own = os.open(f"/dev/fd/{original}", os.O_RDONLY)
            else:
                own = os.open(os.devnull, os.O_RDWR)
            if number in self._offsets:
                os.lseek(own, self._offsets[number], os.SEEK_SET)
            os.dup2(own, number)
            os.close(own)
        try:
            yield
        finally:
            for number, original in self._originals.items():
                os.dup2(original, number)


class _ReplayablePipe:
    """A pipe that can be read many times.

    It is read only as fast as a run takes it, since it may be endless, or never be closed.
    """

    def __init__(self, source: int) -> None:
        self._source, self._lock = source, threading.Lock()
        self._saved = tempfile.TemporaryFile()  # noqa: SIM115
        self._error: OSError | None = None

    def replay(self, *, keep: bool) -> int:
        """The reading end of a new pipe. With `keep`, what is new is saved for the next one."""
        if self._error:
            raise InputError(f"the program's input could not be saved for each run: {self._error}")
        reader, writer = os.pipe()
        threading.Thread(target=self._feed, args=(writer, keep), daemon=True).start()
        return reader

    def _feed(self, writer: int, keep: bool) -> None:
        events, offset = select.poll(), 0
        events.register(self._source, select.POLLIN)
        events.register(writer, 0)  # it reports only that the run has closed its end
        with self._lock, contextlib.suppress(BrokenPipeError), open(writer, "wb") as pipe:
            while True:
                if data := os.pread(self._saved.fileno(), _CHUNK, offset):
                    offset += len(data)
                elif writer in dict(events.poll()) or not (data := os.read(self._source, _CHUNK)):
                    return
                elif keep:
                    try:
                        offset += self._saved.write(data)
                        self._saved.flush()
                    except OSError as error:
                        self._error = error
                        return
                pipe.write(data)
                pipe.flush()


def _is_inherited(number: int) -> bool:
    try:
        return number not in (1, 2) and os.get_inheritable(number)
    except OSError:  # it is the one that listed them
        return False


def _access(number: int) -> int:
    return fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
