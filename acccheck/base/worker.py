"""A child process for kernels that may crash or hang, with both ends of the talk to it.

The parent holds a `Worker`, and the child calls `serve`. Each request is one line of JSON on the
child's standard input, and each reply is one line of JSON on its standard output.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

# Enough for Python to unload torch and stop its compile workers.
_EXIT_SECONDS = 20


class WorkerDied(Exception):
    """The process ended, or was killed for being late, before it replied. The message says how."""


class WorkerStopped(Exception):
    """`Worker.stop` was called, which says nothing about the request in hand."""


class Worker:
    """Runs `command` in a child process, and passes requests to it one at a time.

    A wrong kernel can segfault, loop for ever, or trip a device assert that spoils every later
    launch. So the workflows run kernels in a child, which starts at the first request and again
    at the next one after it has died. As a context manager, it kills the child on the way out.

    The child's standard error is appended to `log`, or else shared with ours. A `detached` child
    is out of reach of the terminal's Ctrl-C. That is for requests made off the main thread, where
    the interrupt would otherwise look like a crash.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        log: Path | None = None,
        *,
        detached: bool = False,
    ) -> None:
        self.log = log
        self._command, self._environment, self._detached = command, environment, detached
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._stopped = False

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self.close()

    def ask(self, request: Any, timeout: float) -> Any:
        """Returns the child's reply, or raises `WorkerDied` if none comes in `timeout` seconds."""
        process = self._running()
        reply, late = _exchange(process, json.dumps(request), timeout)
        if not late:
            with contextlib.suppress(ValueError):
                return json.loads(reply)
        self.close()
        if self._stopped:
            raise WorkerStopped
        if late:
            raise WorkerDied(f"no answer in {timeout:g} s")
        if process.returncode < 0:
            raise WorkerDied(f"the process was killed by signal {-process.returncode}")
        if reply:
            raise WorkerDied(f"the process printed {reply.strip()!r:.100} in place of an answer")
        raise WorkerDied(f"the process ended with status {process.returncode}")

    def stop(self) -> None:
        """Kills the child, and lets no other start. Any thread may call this."""
        with self._lock:
            self._stopped = True
            if self._process is not None:
                self._process.kill()

    def close(self) -> None:
        """Ends the child's input and waits for it to exit. No request may be under way."""
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return
            with contextlib.suppress(BrokenPipeError), process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=_EXIT_SECONDS)
                process.kill()

    def _running(self) -> subprocess.Popen[str]:
        with self._lock:
            if self._stopped:
                raise WorkerStopped
            if self._process is None:
                with self.log.open("ab") if self.log else contextlib.nullcontext() as log:
                    self._process = subprocess.Popen(
                        self._command,
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=log,
                        env=self._environment,
                        text=True,
                        start_new_session=self._detached,
                    )
            return self._process


def _exchange(process: subprocess.Popen[str], request: str, timeout: float) -> tuple[str, bool]:
    """Returns the reply, empty if the process ended, and whether it was killed for being late."""
    assert process.stdin is not None and process.stdout is not None
    late = threading.Event()

    def give_up() -> None:
        late.set()
        process.kill()

    timer = threading.Timer(timeout, give_up)
    timer.start()
    try:
        print(request, file=process.stdin, flush=True)
        return process.stdout.readline(), late.is_set()
    except BrokenPipeError:
        return "", late.is_set()
    finally:
        timer.cancel()


def serve(answer: Callable[[Any], Any]) -> None:
    """The child's main loop: replies to each request with `answer(request)` until input ends.

    Whatever torch or a kernel prints is sent to standard error, so that it cannot pass for a reply.
    """
    faulthandler.enable()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=replies, flush=True)
