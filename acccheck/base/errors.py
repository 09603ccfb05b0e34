"""The exceptions that are no fault of acccheck's: bad input, and what a signal handler raises.

A wrong result raises `AccuracyError` instead, and `guard.py` handles our own faults.

Python runs a signal handler between any two bytecodes of the main thread, so a time-out or a
"preempted, checkpoint now" can come out of any line of ours. Its class says nothing: TimeoutError
is an OSError, and many handlers raise a RuntimeError. But its traceback holds the handler's frame.
Code that catches a built-in class inside the user's process therefore calls `reraise_interrupt`
first, or uses `ignoring`. The guard does so itself.
"""

from __future__ import annotations

import contextlib
import inspect
import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Any, ClassVar


class InputError(ValueError):
    """Something given to acccheck cannot be used. The message says it all; no traceback is due."""


class SettingError(InputError):
    """An environment variable or keyword has a value that cannot be understood."""


class OutOfBoundsError(RuntimeError):
    """In the interpreter, a load or a store lies outside every tensor of the launch."""

    # The files of kernels whose stray access is in a report. Their stray loads then give zeros, so
    # that the program goes on, as it would on a GPU.
    reported: ClassVar[set[str]] = set()
    file = ""


# A dump's copy of the package has another name.
_PACKAGE = __name__.removesuffix("base.errors")
_SIGNALS = tuple(signal.valid_signals())


def reraise_interrupt(error: BaseException) -> None:
    """Raises what a signal handler raised, if `error` is that or was raised in place of it."""
    if threading.current_thread() is not threading.main_thread():
        return
    link: BaseException | None = error
    while link is not None:
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        if link is not error and frames and _is_users_and_running(frames[0]):
            return  # the program has caught this one already, and calls us from its `except`
        if _has_handler(frames[1:]):
            raise link
        link = link.__context__


def calling_thread() -> threading.Thread:
    """The program's thread that this code runs for: itself, or the one that `isolated` holds up."""
    thread = threading.current_thread()
    return getattr(thread, "caller", None) or thread


class ignoring(contextlib.suppress):
    """`contextlib.suppress`, except that it lets through what a signal handler raised."""

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        if is_expected := super().__exit__(kind, error, trace):
            reraise_interrupt(error)
        return is_expected


def _has_handler(frames: list[FrameType]) -> bool:
    """A handler is known by its arguments or, should it have deleted them, by being installed."""
    if not (frames := [frame for frame in frames if not _is_ours(frame)]):
        return False
    handlers = filter(callable, map(signal.getsignal, _SIGNALS))
    installed = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    return any(frame.f_code in installed or _is_given_its_caller(frame) for frame in frames)


def _is_given_its_caller(frame: FrameType) -> bool:
    """Python passes a handler the frame that it interrupts."""
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[:count]]
    arguments += [item for value in arguments if type(value) is tuple for item in value]
    return frame.f_back is not None and any(value is frame.f_back for value in arguments)


def _is_users_and_running(frame: FrameType) -> bool:
    running = (caller for caller, _ in traceback.walk_stack(sys._getframe()))
    return not _is_ours(frame) and frame in running


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_PACKAGE)
