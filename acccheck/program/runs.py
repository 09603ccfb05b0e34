"""Chooses the runs of the program, compares them with the eager one, and reports what they show."""

from __future__ import annotations

import collections
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..base.log import counted, logger, printable
from ..base.skips import Reason, SkipReason
from ..report.findings import Finding, Place
from ..report.records import FailureKind, GraphRecord
from ..session.state import Session
from . import RunKind, RunRequest
from .comparing import CallDivergence, RunComparison, compare, count_calls

_NAME = "the program"
# For the first run that differs: the stage, the culprit, and the backend that shows the fault.
_BLAME = {
    RunKind.DYNAMO: ("dynamo", "Dynamo", "eager"),
    RunKind.AOT: ("aot_autograd", "AOTAutograd", "aot_eager"),
    RunKind.REAL: ("inductor", "Inductor", "inductor"),
}
_EVIDENCE = {
    RunKind.DYNAMO: "Its graphs differ from your code before any backend sees them",
    RunKind.AOT: "Dynamo's own graphs give eager's results",
    RunKind.REAL: 'backend="aot_eager" gives eager\'s results',
}
# Jitter can keep a loop from ever converging. Its run gets this many times the eager run's time.
_PATIENCE = 30
# A launcher's own report follows the traceback of the worker that failed.
_LAST_LINES, _EXCEPTION = 100, re.compile(r"^(\[rank\d+\]: )?[\w.]*(Error|Exception): ")


class _Crash(NamedTuple):
    calls: int  # that the run made first
    text: str


class ProgramRuns:
    """The runs of one `acccheck run --against-eager`.

    The extra runs come first, so that each starts from the files that the real run will find. An
    eager run is the reference, a jittered one shows how far rounding can move its numbers, and one
    with `aot_eager` tests all that comes before Inductor. Only if that differs from eager do more
    follow: one with Dynamo alone to place the blame, and a second eager one to see whether the
    program repeats itself at all.

    `execute` makes an extra run, with its output going to a file and with a limit in seconds if
    one is given. It returns the exit status.
    """

    def __init__(
        self,
        folder: Path,
        execute: Callable[[RunRequest, Path, float | None], int],
        calls: int | None,
    ) -> None:
        self._root, self._execute, self._calls = folder, execute, calls
        self._folders: list[Path] = []  # one for each run, in order
        self._crashes: dict[Path, _Crash] = {}
        self._comparisons: dict[RunKind, RunComparison] = {}
        self._jittered: Path | None = None

    def prepare(self) -> RunRequest:
        """Makes the extra runs, and returns the request for the real one."""
        started = time.monotonic()
        if count_calls(self._run(RunKind.EAGER)):
            self._jittered = self._run(RunKind.JITTERED, _PATIENCE * (time.monotonic() - started))
            # That run is only a yardstick. A call that needed it and lacks it is left out.
            self._crashes.pop(self._jittered, None)
            if not self._try(RunKind.AOT).is_near and self._try(RunKind.DYNAMO).divergence:
                self._try(RunKind.EAGER)
        return self._request(RunKind.REAL)

    def _request(self, kind: RunKind) -> RunRequest:
        number = len(self._folders) + 1
        logger.warning(f"Run {number}: {kind.value}")
        (folder := self._root / str(number)).mkdir()
        self._folders.append(folder)
        return RunRequest(kind, str(folder), self._calls)

    def _run(self, kind: RunKind, seconds: float | None = None) -> Path:
        request, folder = self._request(kind), self._folders[-1]
        if status := self._execute(request, log := folder / "output", seconds):
            calls = count_calls(folder)
            ending = f"status {status} after {counted(calls, 'call')}: {_cause(log)}"
            self._crashes[folder] = _Crash(calls, f"run {kind.value}, it ended with {ending}")
            logger.warning(printable(f"When {self._crashes[folder].text}"))
        return folder

    def _try(self, kind: RunKind) -> RunComparison:
        """Makes an extra run, and compares it with the first."""
        self._comparisons[kind] = compare(self._folders[0], self._run(kind), kind, self._jittered)
        return self._comparisons[kind]

    def report(self, session: Session, *, real_run_failed: bool) -> None:
        """Compares the real run, which has ended. A fault that it found is not repeated."""
        real = compare(self._folders[0], self._folders[-1], RunKind.REAL, self._jittered)
        self._comparisons[RunKind.REAL] = real
        for kind in _BLAME:
            if found := kind in self._comparisons and self._comparisons[kind].divergence:
                if not (real_run_failed and kind is RunKind.REAL):
                    self._report_divergence(session, kind, found)
                return
        left_out: dict[object, str] = {}
        for other in self._comparisons.values():
            left_out |= {call: why for call, why in other.left_out.items() if call in real.calls}
        agreed = collections.Counter(n for call, n in real.calls.items() if call not in left_out)
        for name, count in agreed.items():
            _record(session, name).passed += count
        gaps = [f"when {crash.text}" for crash in self._crashes.values()]
        for why, count in collections.Counter(left_out.values()).most_common():
            gaps.append(f"{count} of {counted(len(real.calls), 'call')} left out, as {why}")
        if not real.calls:
            gaps.append("it called nothing from torch.compile")
        if gaps:
            session.expect(_record(session).name, SkipReason(None, "; ".join(gaps)))
        if redrawn := len(real.redrawn - left_out.keys()):
            session.note(
                _record(session).name,
                f"drew other random numbers than eager, so in {counted(redrawn, 'call')} the real "
                "run's numbers were left to the checks of its kernels and graphs",
            )
        total = f" of {len(real.calls)}" if left_out else ""
        logger.warning(f"Against eager: {agreed.total()}{total} calls of compiled functions agree.")

    def _report_divergence(self, session: Session, kind: RunKind, found: CallDivergence) -> None:
        """It is a failure unless something other than the compiler may have caused it."""
        number, rerun = found.call["call"], self._comparisons.get(RunKind.EAGER)
        # The blame rests on the later runs too, so each must have got as far as this call.
        later = (crash for folder, crash in self._crashes.items() if folder != self._folders[0])
        if rerun and (again := rerun.divergence) and again.call["call"] <= number:
            why = f"the program does not repeat itself. Two eager runs differ at {_told(again)}"
        elif found.doubt:
            why = f"run {kind.value}, it differs from eager at {_told(found)}; but {found.doubt}"
        elif early := next((crash for crash in later if crash.calls < number), None):
            why = f"it differs from eager at {_told(found)}; but when {early.text}"
        else:
            _record(session).failed += 1
            session.publish(_finding(kind, found).as_failure())
            return
        session.skip(_record(session), SkipReason(Reason.UNDECIDED, why))


def _record(session: Session, name: str = _NAME) -> GraphRecord:
    record = session.graph(name)
    record.is_program = True
    return record


def _cause(log: Path) -> str:
    """The line to quote of a failed run's output: its first exception, or else its last line."""
    lines = log.read_text(errors="replace").strip().splitlines()[-_LAST_LINES:]
    return f"{next(filter(_EXCEPTION.search, lines), ''.join(lines[-1:])):.300}"


def _told(found: CallDivergence) -> str:
    return f"{found}, at {found.call['caller']}: {found.differences[0]}"


def _finding(kind: RunKind, found: CallDivergence) -> Finding:
    (stage, culprit, backend), call = _BLAME[kind], found.call
    if kind is RunKind.REAL and call["backend"] != backend:
        stage, culprit, backend = "backend", f"the backend {call['backend']}", call["backend"]
    process = found.process or "MainProcess"
    return Finding(
        kind=FailureKind.PROGRAM,
        name=call["function"],
        invocation=call["call"],
        what=f"it differs from its eager run at {found}",
        differences=found.differences,
        place=Place(call["source"], backward=found.is_backward or None),
        culprit=culprit,
        notes=[
            _EVIDENCE[kind],
            f"Called at: {call['caller']}",
            f'To see it without acccheck: torch.compile(..., backend="{backend}")',
        ],
        details={"stage": stage, "process": process, "caller": call["caller"]},
    )
