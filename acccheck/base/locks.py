"""The lock for state that threads share."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> threading.RLock:
    """Returns a reentrant lock that a forked child never finds held by another thread.

    Only the thread that forks lives on in the child. An ordinary lock that some other thread held
    at that moment would stay locked for ever, and hang a data loader's worker.
    """
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _release_in_child() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
