"""Work on a thread of its own, which neither sees nor disturbs the caller's modes.

Grad mode, autocast, inference mode, saved-tensor hooks, dispatch and function modes, the profiler,
Dynamo's frame hook and a running backward pass are all thread-local in torch.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def isolated(work: Callable[[], T], devices: Iterable[torch.device] = ()) -> T:
    """Waits for `work`, which runs without grad, on the caller's streams of these devices."""
    streams = _current_streams(devices)
    results: list[T] = []
    errors: list[BaseException] = []
    done = threading.Event()

    def main() -> None:
        try:
            with contextlib.ExitStack() as stack:
                for stream in streams:
                    stack.enter_context(stream)
                # The thread that would run a device's backward may be the one that waits for us.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(torch.no_grad())
                results.append(work())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            errors.append(error)
        finally:
            done.set()

    thread = threading.Thread(target=main, name="acccheck", daemon=True)
    try:
        thread.start()
        done.wait()  # before Python 3.13, an interrupted join() takes the thread for ended
    except BaseException:
        # Ctrl-C reaches only the main thread. Left running, ours would keep torch patched.
        stop = ctypes.py_object(KeyboardInterrupt)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), stop)
        raise
    finally:
        if thread.is_alive():
            thread.join()
    if errors:
        raise errors.pop()
    return results.pop()


def _current_streams(devices: Iterable[torch.device]) -> list[Any]:
    """The current device's comes last, which leaves that device current."""
    indices = {device.index for device in devices if device.type == "cuda"}
    if not indices:
        return []
    current = torch.cuda.current_device()
    ordered = sorted(indices, key=lambda index: index == current)
    return [torch.cuda.stream(torch.cuda.current_stream(index)) for index in ordered]
