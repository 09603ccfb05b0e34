"""Ending a process with status 1 after it has run to its end, for ACCCHECK_ON_FAIL=exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys


def fail_at_exit() -> None:
    """Python's atexit handlers cannot set the status, and os._exit in one would skip the others.

    The C library's handlers run when Python has flushed and closed everything.
    """
    if multiprocessing.parent_process() is not None:
        # A worker may leave through os._exit itself; its finalizers are the last thing it runs.
        if multiprocessing.util.is_exiting():
            _exit_now()
        multiprocessing.util.Finalize(None, _exit_now, exitpriority=-100)
        return
    try:
        libc = ctypes.CDLL(None)
        register = libc["__cxa_atexit"]
        register(libc["_exit"], ctypes.c_void_p(1), None)
        register(libc["fflush"], None, None)
    except (OSError, AttributeError, TypeError):
        atexit.register(_exit_now)


def _exit_now() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)
