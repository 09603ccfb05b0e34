"""Runs our code as a process ends, however it ends, and sets its exit status.

A process also answers for all those that it starts. The first one names a temporary file in the
environment, which its descendants inherit. Whenever a session's conclusion changes, its process
appends a line to that file. So the line is there even if the process is then killed, and no other
job can add one, whatever ACCCHECK_DIR it writes to.
"""

from __future__ import annotations

import atexit
import ctypes
import dataclasses
import json
import multiprocessing.util
import operator
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ..base.errors import ignoring, reraise_interrupt
from ..base.formats import from_data
from ..base.log import logger, printable
from ..report.conclusion import FAILED, UNCHECKED, UNDECIDED, VERIFIED, Conclusion
from ..report.summary import MISMATCH, NOTHING_CHECKED, capped

# The priority of multiprocessing's last finalizer. Its queues are flushed at -5.
_LAST = -1000

_real_exit = os._exit
_on_end: Callable[[bool], int] | None = None


def at_end(on_end: Callable[[bool], int]) -> None:
    """Calls `on_end` when the program's threads and multiprocessing children have ended.

    It is told whether the program ended normally, and returns an exit status. Zero leaves the
    program's own status as it is. `os._exit` runs no exit handler, and is how every forked worker
    leaves, so it is wrapped.
    """
    global _on_end
    if _on_end is None:
        os._exit = _exit
    _on_end = on_end
    atexit.unregister(_after_children)
    atexit.register(_after_children)


def end_program(status: int) -> NoReturn:
    """Ends the process. On any thread but the main one, SystemExit would end just that thread."""
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(status)
    _flush_streams()
    _exit(status)


def is_error(error: BaseException | None) -> bool:
    """Whether this exception means that the program did not get to its end."""
    return error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0))


def _exit(status: int) -> NoReturn:
    status = operator.index(status)
    try:
        status = (_on_end and _on_end(status == 0)) or status
    finally:
        _real_exit(status)


def _after_children() -> None:
    """multiprocessing waits for its children in an exit handler of its own, which may come next."""
    if multiprocessing.util.is_exiting():
        _at_exit()
    else:
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=_LAST)


def _at_exit() -> None:
    # At an interactive prompt, the last exception did not end the program.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if _on_end and (status := _on_end(not is_error(error))):
        _set_status(status)


def _set_status(status: int) -> None:
    """Python's exit handlers cannot set the status, and os._exit in one would skip the others.

    The C library's handlers run when Python has flushed and closed everything.
    """
    try:
        libc = ctypes.CDLL(None)
        register = libc["__cxa_atexit"]
        register(libc["_exit"], ctypes.c_void_p(status), None)
        register(libc["fflush"], None, None)
    except (OSError, AttributeError, TypeError):
        _flush_streams()
        _real_exit(status)


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with ignoring(Exception):  # it may be closed, or None
            stream.flush()


# The file's path, then a token for each process from the first one down to this one.
_VARIABLE = "_ACCCHECK_FAMILY"
_SEPARATOR = "|"


@dataclass(frozen=True)
class ProcessResult:
    """What one session of one process has found so far."""

    conclusion: Conclusion
    binding: bool  # whether its settings ask for an exit status
    finished: bool = True
    findings: tuple[str, ...] = ()  # the summary's first lines on what differs from eager
    report: str | None = None
    pid: int = dataclasses.field(default_factory=os.getpid)


class ProcessTree:
    """This process's place in the tree, and its way to the file that the tree shares.

    Making one sets an environment variable, so that future children join the tree below it.
    """

    def __init__(self) -> None:
        path, _, above = os.environ.get(_VARIABLE, "").rpartition(_SEPARATOR)
        self._is_first = not path
        self._path = Path(path) if path else _temporary_folder() / f"acccheck_{token()}{token()}"
        self._lineage = f"{above}{token()}/"
        self._own: dict[str, ProcessResult] = {}
        os.environ[_VARIABLE] = f"{self._path}{_SEPARATOR}{self._lineage}"

    def post(self, session: str, result: ProcessResult) -> None:
        """Records a session's result, for this process's own end and for the processes above."""
        if self._own.get(session) == result:
            return
        self._own[session] = result
        if not self._is_first:
            line = json.dumps([self._lineage, session, dataclasses.asdict(result)])
            # One write, so that the lines of two processes do not mix. The newline comes first, so
            # that a line cut short by a full disk does not spoil the next.
            try:
                with open(self._path, "ab", buffering=0, opener=_private) as file:
                    file.write(f"\n{line}".encode())
            except OSError as error:
                reraise_interrupt(error)
                if result.conclusion.status():
                    text = f"the job's exit status will not show what this process found: {error}"
                    logger.error(printable(text))

    def own(self) -> list[ProcessResult]:
        return list(self._own.values())

    def descendants(self) -> list[ProcessResult]:
        """The latest result of each session in the processes below this one."""
        latest, lines = {}, []
        with ignoring(OSError):
            lines = self._path.read_bytes().splitlines()
        for line in lines:
            with ignoring(ValueError, TypeError):
                lineage, session, data = json.loads(line)
                if lineage.startswith(self._lineage) and lineage != self._lineage:
                    latest[lineage, session] = from_data(ProcessResult, data)
        return list(latest.values())

    def close(self) -> None:
        if self._is_first:
            with ignoring(OSError):
                self._path.unlink()


_tree: ProcessTree | None = None


def join() -> ProcessTree:
    global _tree
    _tree = _tree or ProcessTree()
    return _tree


def joined() -> ProcessTree | None:
    """None unless this process, or one above it, has started a tree."""
    return join() if _tree or _VARIABLE in os.environ else None


def name() -> str | None:
    """An id that is the same in every process of the tree."""
    return Path(os.environ.get(_VARIABLE, "").rpartition(_SEPARATOR)[0]).name or None


def token() -> str:
    """Not from `random`, whose state belongs to the user's program."""
    return os.urandom(6).hex()


def closing_lines(results: Sequence[ProcessResult]) -> list[str]:
    """What all the processes found, for after their own summaries: a killed one printed none."""
    whole = Conclusion.together([result.conclusion for result in results])
    counts = Counter(result.conclusion.name for result in results)
    verdict = {
        FAILED: f"{MISMATCH} in this job. ",
        UNDECIDED: "Something in this job differs from eager, and could not be judged. ",
        UNCHECKED: f"{NOTHING_CHECKED} in this job. ",
    }.get(whole.name, "")
    missing = () if whole.name in (FAILED, VERIFIED) else whole.missing
    return [
        f"The whole job, by process: {', '.join(f'{n} {name}' for name, n in counts.items())}",
        *capped(_findings(results)),
        *capped(f"missing: {text}" for text in missing),
        f"  {verdict}Conclusion: {whole.name}.",
    ]


def _findings(results: Sequence[ProcessResult]) -> Iterator[str]:
    for result in results:
        yield from (f"pid {result.pid}: {line}" for line in result.findings)
        if result.findings and result.report:
            yield f"pid {result.pid}: see {result.report}"


def _temporary_folder() -> Path:
    """`tempfile` would raise if there is none, and would fix its answer for the user's program."""
    folders = [os.environ.get("TMPDIR"), os.environ.get("TEMP"), "/tmp", "/dev/shm"]
    usable = (f for f in folders if f and os.path.isabs(f) and os.access(f, os.W_OK))
    with ignoring(OSError):  # the working directory may have been deleted
        return Path(next(usable, ".")).absolute()
    return Path()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _after_fork() -> None:
    global _tree
    _tree = ProcessTree() if _tree else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
