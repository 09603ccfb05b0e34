"""Runs our code as a process ends, however it ends, and sets its exit status."""

from __future__ import annotations

import atexit
import ctypes
import multiprocessing.util
import operator
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from ..base.interrupts import ignoring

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
