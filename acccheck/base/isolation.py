"""Keeps our own tensor work apart from the state that the user's program runs under.

Grad mode, autocast, inference mode, saved-tensor hooks, dispatch and function modes, the profiler,
Dynamo's frame hook and a running backward pass are all thread-local in torch. There are two ways
to get clear of them:

- `plain_modes` turns the modes off on the caller's thread. It is cheap enough for every launch.
- `isolated` does the work on a thread of our own, which has none of that state. It is for work that
  needs autograd or the compiler.

Neither touches what threads share, such as the default random generator.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .devices import placement
from .errors import calling_thread
from .log import logger

T = TypeVar("T")
# Seconds before `Progress` first speaks. The wait then doubles, so a long check prints few lines.
_PATIENCE = 5.0


def no_grad_or_autocast() -> contextlib.ExitStack:
    """For recorded ATen ops, which have been through autograd and autocast already."""
    stack = contextlib.ExitStack()
    if torch.is_grad_enabled():
        stack.enter_context(torch.no_grad())
    if torch._C._is_any_autocast_enabled():
        stack.enter_context(torch._C._DisableAutocast())
    return stack


def plain_modes() -> contextlib.ExitStack:
    """No grad, no autocast, and no function or dispatch mode. CUDA graph warm-up sets both modes.

    They go off at the call, so use it only in a `with` statement.
    """
    stack = no_grad_or_autocast()
    if torch._C._len_torch_function_stack():
        stack.enter_context(torch._C.DisableTorchFunction())
    if torch._C._len_torch_dispatch_stack():
        stack.enter_context(_disable_current_modes())
    return stack


def modes_are_plain() -> bool:
    """Whether `plain_modes` has nothing to turn off, as in nearly every call of a wrapper."""
    return not (
        torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
    )


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """`plain_modes` for copying the user's tensors.

    A subclass hears nothing of it, and the copies are no inference tensors, so autograd takes them.
    """
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), plain_modes():
        yield


class _Abandoned(BaseException):
    """Ends the work of `isolated`. It is no Exception, so that it never becomes a skip."""


class _IsolatedThread(threading.Thread):
    """Does one piece of work after another. It lasts, since cuDNN keeps its plans by thread."""

    abandoned: threading.Event

    def __init__(self) -> None:
        super().__init__(name="acccheck", daemon=True)
        self.caller: threading.Thread | None = None  # the program's thread that waits for it
        self.jobs: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]]
        self.jobs = queue.SimpleQueue()
        self.start()

    def join(self, timeout: float | None = None) -> None:
        """Returns at once, or a program that joins all of its threads would wait for ever."""

    def run(self) -> None:
        while True:
            job, done = self.jobs.get()
            contextvars.Context().run(job)
            del job  # with the tensors that it holds, before the caller goes on
            done.set()


_idle: list[_IsolatedThread] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def isolated(work: Callable[[], T], devices: Iterable[torch.device] = ()) -> T:
    """Waits for `work`, which runs without grad, on the caller's streams of these devices.

    Ctrl-C and other signals reach only the thread that waits. It then asks the work to stop at its
    next `stop_if_abandoned`, and waits for that: left running, the work would keep torch patched.
    """
    adopt_devices = placement(devices)
    results: list[T] = []
    errors: list[BaseException] = []

    def job() -> None:
        try:
            adopt_devices()
            torch.init_num_threads()  # the program may have changed their number
            # The thread that would run a device's backward may be the one that waits for us.
            with torch.autograd.set_multithreading_enabled(False), torch.no_grad():
                stop_if_abandoned()
                results.append(work())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            errors.append(error)

    try:
        thread = _idle.pop()
    except IndexError:
        thread = _IsolatedThread()
    # Isolated work may isolate a part of itself, and both are abandoned together.
    thread.abandoned = getattr(threading.current_thread(), "abandoned", threading.Event())
    thread.caller, done = calling_thread(), threading.Event()
    try:
        thread.jobs.put((job, done))
        done.wait()
    except BaseException:
        thread.abandoned.set()
        thread.jobs.put((lambda: None, done))  # the signal may have come before the first `put`
        done.wait()
        raise
    finally:
        if done.is_set():
            _idle.append(thread)
    if errors:
        raise errors.pop()
    return results.pop()


def stop_if_abandoned() -> None:
    """Ends isolated work whose caller was interrupted. Long loops call it at each step."""
    thread = threading.current_thread()
    if isinstance(thread, _IsolatedThread) and thread.abandoned.is_set():
        raise _Abandoned


class Progress:
    """Says that a long verdict is still under way, or the user would take the job for hung."""

    def __init__(self, doing: str, steps: int) -> None:
        self._doing, self._steps, self._done = doing, steps, 0
        self._started, self._wait = time.monotonic(), _PATIENCE

    def step(self) -> None:
        """Call it before each step."""
        stop_if_abandoned()
        if (elapsed := time.monotonic() - self._started) >= self._wait:
            self._wait = 2 * elapsed
            logger.warning(
                f"still {self._doing}: {self._done} of {self._steps} done in {elapsed:.0f} s"
            )
        self._done += 1
