"""Chooses the runs of the program, compares them with the eager one, and reports what they show."""

from __future__ import annotations

import collections
import itertools
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..base.log import logger, printable
from ..base.skips import Reason, SkipReason
from ..graph_check.failure import listed
from ..report.records import Failure
from ..session.state import Session
from .comparing import Divergence, Outcome, compare, count_calls
from .runs import AOT, DYNAMO, EAGER, JITTERED, REAL, Request

_NAME = "the program"
_TITLES = {
    EAGER: "eagerly",
    JITTERED: "eagerly, with jitter",
    AOT: 'with backend="aot_eager"',
    DYNAMO: 'with backend="eager"',
    REAL: "for real",
}
_BLAME = {
    DYNAMO: ("dynamo", "Dynamo", "its graphs differ from your code before any backend sees them"),
    AOT: ("aot_autograd", "AOTAutograd", "Dynamo's own graphs give eager's results"),
    REAL: ("inductor", "Inductor", 'backend="aot_eager" gives eager\'s results'),
}
# Jitter can keep a loop from ever converging. Its run gets this many times the eager run's time.
_PATIENCE = 30
# A launcher's own report follows the traceback of the worker that failed.
_LAST_LINES, _EXCEPTION = 100, re.compile(r"^(\[rank\d+\]: )?[\w.]*(Error|Exception): ")


@dataclass(frozen=True)
class _Run:
    kind: str
    folder: Path
    crash: str | None  # how it ended, if with an error


class Inquiry:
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
        self, folder: Path, execute: Callable[[Request, Path, float | None], int], calls: int | None
    ) -> None:
        self._folder, self._execute, self._calls = folder, execute, calls
        self._numbers = itertools.count(1)
        self._runs: list[_Run] = []
        self._jittered: Path | None = None
        self._outcomes: dict[str, Outcome] = {}

    def prepare(self) -> Request:
        """Makes the extra runs, and returns the request for the real one."""
        started = time.monotonic()
        eager = self._run(EAGER)
        if count_calls(eager.folder):
            self._jittered = self._run(JITTERED, _PATIENCE * (time.monotonic() - started)).folder
            needs_blame = not self._compare(self._run(AOT)).is_near
            if needs_blame and self._compare(self._run(DYNAMO)).divergence:
                self._compare(self._run(EAGER))
        self._real = self._request(REAL)
        return self._real

    def _request(self, kind: str) -> Request:
        number = next(self._numbers)
        logger.warning(f"Run {number}: {_TITLES[kind]}")
        (folder := self._folder / str(number)).mkdir()
        return Request(kind, str(folder), self._calls)

    def _run(self, kind: str, seconds: float | None = None) -> _Run:
        request = self._request(kind)
        folder, crash = Path(request.folder or ""), None
        if status := self._execute(request, log := folder / "output", seconds):
            calls = _calls(count_calls(folder))
            crash = (
                f"run {_TITLES[kind]}, it ended with status {status} after {calls}: {_cause(log)}"
            )
            logger.warning(printable(f"When {crash}"))
        self._runs.append(_Run(kind, folder, crash))
        return self._runs[-1]

    def _compare(self, run: _Run) -> Outcome:
        outcome = compare(self._runs[0].folder, run.folder, run.kind, self._jittered)
        self._outcomes[run.kind] = outcome
        return outcome

    def report(self, session: Session, *, real_run_failed: bool) -> None:
        """Compares the real run, which has ended. A fault that it found is not told twice."""
        real = self._compare(_Run(REAL, Path(self._real.folder or ""), None))
        for kind in (DYNAMO, AOT, REAL)[: 2 if real_run_failed else 3]:
            if (outcome := self._outcomes.get(kind)) and outcome.divergence:
                return self._diverged(session, kind, outcome.divergence)
        if real_run_failed and real.divergence:
            return None
        left_out: dict[object, str] = {}
        for outcome in self._outcomes.values():
            left_out |= {call: why for call, why in outcome.left_out.items() if call in real.calls}
        agreed = collections.Counter(n for call, n in real.calls.items() if call not in left_out)
        for name, count in agreed.items():
            session.graph(name).passed += count
        if gaps := list(self._gaps(real, left_out)):
            session.expect(_NAME, SkipReason(None, "; ".join(gaps)))
        if redrawn := len(real.redrawn - left_out.keys()):
            session.note(
                _NAME,
                f"drew other random numbers than eager, so in {_calls(redrawn)} the real run's "
                "numbers were left to the checks of its kernels and graphs",
            )
        total = f" of {len(real.calls)}" if left_out else ""
        logger.warning(f"Against eager: {agreed.total()}{total} calls of compiled functions agree.")
        return None

    def _gaps(self, real: Outcome, left_out: dict[object, str]) -> Iterator[str]:
        # The jittered run is only a yardstick. A call that needed it and lacks it is left out.
        yield from (f"when {run.crash}" for run in self._runs if run.crash and run.kind != JITTERED)
        for why, count in collections.Counter(left_out.values()).most_common():
            yield f"{count} of {_calls(len(real.calls))} left out, as {why}"
        if not real.calls:
            yield "it called nothing from torch.compile"

    def _diverged(self, session: Session, kind: str, found: Divergence) -> None:
        again = self._outcomes[EAGER].divergence if EAGER in self._outcomes else None
        if again and again.call["call"] <= found.call["call"]:
            why = f"the program does not repeat itself. Two eager runs part at {_told(again)}"
        elif found.doubt:
            why = f"run {_TITLES[kind]}, it parts from eager at {_told(found)}; but {found.doubt}"
        elif crashed := next(
            (r for r in self._runs[1:] if r.crash and self._is_needed(r, found)), None
        ):
            why = f"it parts from eager at {_told(found)}; but when {crashed.crash}"
        else:
            return _fail(session, kind, found)
        return session.skip(session.graph(_NAME), SkipReason(Reason.UNDECIDED, why))

    def _is_needed(self, run: _Run, found: Divergence) -> bool:
        """Whether the blame rests on this run, which ended before the call that differs."""
        return run.kind != JITTERED and count_calls(run.folder) < found.call["call"]


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"


def _cause(log: Path) -> str:
    """The line to quote of a failed run's output: its first exception, or else its last line."""
    lines = log.read_text(errors="replace").strip().splitlines()[-_LAST_LINES:]
    return f"{next(filter(_EXCEPTION.search, lines), ''.join(lines[-1:])):.300}"


def _told(found: Divergence) -> str:
    return f"{found}, at {found.call['caller']}: {found.differences[0]}"


def _fail(session: Session, kind: str, found: Divergence) -> None:
    (stage, culprit, why), call = _BLAME[kind], found.call
    backend = call["backend"] if kind == REAL else kind
    if kind == REAL and backend != stage:
        stage, culprit = "backend", f"the backend {backend}"
    lines = [
        f"CHECK ACCURACY FAILED! Program: it parts from its eager run at {found}",
        *listed(found.differences),
        f"  Source: {call['source']}, called at {call['caller']}",
        f"  Culprit: {culprit}; {why}",
        f'  To see it without acccheck: torch.compile(..., backend="{backend}")',
    ]
    failure = Failure(
        level="program",
        name=call["function"],
        invocation=call["call"],
        message="\n".join(map(printable, lines)),
        source=call["source"],
        culprit=culprit,
        details={
            "stage": stage,
            "differences": found.differences[:100],
            "process": found.process or "MainProcess",
            "caller": call["caller"],
        },
    )
    session.graph(_NAME).failed += 1
    session.publish(failure)
