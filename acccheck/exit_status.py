"""Ending a process with status 1 after it has run to its end, for ACCCHECK_ON_FAIL=exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys

# The priority of a worker's last finalizer. Its queues are flushed at -5.
LAST = -1000


def fail_at_exit() -> None:
    """Python's atexit handlers cannot set the status, and os._exit in one would skip the others.

    The C library's handlers run when Python has flushed and closed everything.
    """
    if _is_forked_worker():
        # It leaves through os._exit, and its finalizers are the last thing that it runs.
        if multiprocessing.util.is_exiting():
            _exit_now()
        multiprocessing.util.Finalize(None, _exit_now, exitpriority=LAST - 1)
        return
    try:
        libc = ctypes.CDLL(None)
        register = libc["__cxa_atexit"]
        register(libc["_exit"], ctypes.c_void_p(1), None)
        register(libc["fflush"], None, None)
    except (OSError, AttributeError, TypeError):
        atexit.register(_exit_now)


def _is_forked_worker() -> bool:
    if multiprocessing.parent_process() is None:
        return False
    process = multiprocessing.current_process()
    method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
    return method != "spawn"


def _exit_now() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)
