"""A process that runs trials, replaced when a kernel crashes or hangs it."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .cells import BatchResult, Cell, CellResult, Status


@dataclass(frozen=True)
class Target:
    """Where and how trials run."""

    device: str
    seed: int
    timeout: float  # seconds for one graph
    environment: Mapping[str, str] = field(default_factory=dict)
    command: Sequence[str] = (sys.executable, "-m", f"{__package__}.serve")


class Stopped(Exception):
    """The sweep was interrupted, which says nothing about the batch in hand."""


class Worker:
    def __init__(self, target: Target, log: Path) -> None:
        self._target, self._log = target, log
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._stopped = False

    def attempt(self, batch: Sequence[Cell], folder: Path) -> BatchResult:
        target, process = self._target, self._running()
        request = {"batch": batch, "device": target.device, "seed": target.seed}
        reply, late = _ask(process, json.dumps({**request, "folder": str(folder)}), target.timeout)
        if reply.endswith("\n") and not late:
            return _trial(reply)
        with self._lock:
            self._end()
            if self._stopped:
                raise Stopped
        how = f"no answer in {target.timeout:g} s" if late else _how_it_ended(process.returncode)
        return BatchResult(CellResult(Status.CRASH, f"{how}; see {self._log.name}"))

    def stop(self) -> None:
        """Ends the process for good. Any thread may call it."""
        with self._lock:
            self._stopped = True
            if self._process is not None:
                self._process.kill()

    def close(self) -> None:
        """Lets the process end by itself, once no attempt is under way."""
        with self._lock:
            self._end()

    def _running(self) -> subprocess.Popen[str]:
        with self._lock:
            if self._stopped:
                raise Stopped
            if self._process is None:
                with self._log.open("ab") as log:
                    self._process = subprocess.Popen(
                        self._target.command,
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=log,
                        env=self._target.environment or None,
                        text=True,
                        start_new_session=True,  # Ctrl-C must not look like a crash.
                    )
            return self._process

    def _end(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        with contextlib.suppress(BrokenPipeError), process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_EXIT_SECONDS)
            process.kill()


# Enough for Python to unload torch and stop its compile workers.
_EXIT_SECONDS = 20


def _ask(process: subprocess.Popen[str], request: str, timeout: float) -> tuple[str, bool]:
    """The reply, empty if the process ended; and whether it was ended for being late."""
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


def _how_it_ended(status: int) -> str:
    if status < 0:
        return f"the process was killed by signal {-status}"
    return f"the process ended with status {status}"


def _trial(reply: str) -> BatchResult:
    data = json.loads(reply)
    outcome = CellResult(Status(data["outcome"]["status"]), data["outcome"]["detail"])
    return BatchResult(outcome, tuple(map(tuple, data["unsupported"])))
