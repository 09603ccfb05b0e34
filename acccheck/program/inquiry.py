"""Runs the program three times besides the checked run, and reports where it parts from eager."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..base.log import logger, printable
from ..base.skips import Reason, SkipReason
from ..graph_check.failure import listed
from ..report.records import Failure
from ..session.state import Session
from .comparing import Outcome, Parting, compare
from .runs import AOT, DYNAMO, PLAIN, Request

_NAME = "the program"
_TITLES = {PLAIN: "eagerly", DYNAMO: 'with backend="eager"', AOT: 'with backend="aot_eager"'}
_BLAME = {
    DYNAMO: ("dynamo", "Dynamo", "its graphs differ from your code before any backend sees them"),
    AOT: ("aot_autograd", "AOTAutograd", "Dynamo's own graphs give eager's results"),
}


class Inquiry:
    """`execute` runs the program with its output going to a file, and gives its exit status."""

    def __init__(
        self, session: Session, execute: Callable[[Request, Path], int], calls: int | None
    ) -> None:
        self._session, self._execute, self._calls = session, execute, calls
        self._numbers = itertools.count(2)

    def run(self) -> None:
        with tempfile.TemporaryDirectory(prefix="acccheck_program_") as self._scratch:
            eager = self._record(PLAIN)
            traced = compare(eager, self._record(DYNAMO))
            if traced.parting is None:
                linked = compare(eager, self._record(AOT), values=False)
                self._count(traced)
                if linked.parting:
                    self._fail(AOT, linked.parting)
                return
            # Two eager runs must agree before anything can be blamed.
            again = compare(eager, self._record(PLAIN))
            if again.parting and again.parting.call["call"] <= traced.parting.call["call"]:
                self._undecided(again.parting)
            else:
                self._fail(DYNAMO, traced.parting)

    def _record(self, backend: str) -> Path:
        number = next(self._numbers)
        logger.warning(f"Run {number} of 4: {_TITLES[backend]}")
        (folder := Path(self._scratch, str(number))).mkdir()
        log = folder.with_suffix(".log")
        if status := self._execute(Request(backend, str(folder), self._calls), log):
            last = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
            self._session.note(_NAME, f"ended with status {status} {_TITLES[backend]}: {last:.300}")
        return folder

    def _count(self, outcome: Outcome) -> None:
        session = self._session
        for name, calls in outcome.compared.items():
            session.graph(name).passed += calls
        for name, (calls, why) in outcome.left_out.items():
            session.note(name, f"had {calls} calls that were not compared with eager: {why}")
            if name not in outcome.compared:
                session.expect(name, SkipReason(None, f"no call of it could be compared: {why}"))
        if not (outcome.compared or outcome.left_out):
            session.expect(_NAME, SkipReason(None, "it called nothing from torch.compile"))

    def _undecided(self, parting: Parting) -> None:
        why = (
            f"the program does not repeat itself. Two eager runs part at {parting}, at "
            f"{parting.call['caller']}: {parting.differences[0]}"
        )
        self._session.skip(self._session.graph(_NAME), SkipReason(Reason.UNDECIDED, why))

    def _fail(self, backend: str, parting: Parting) -> None:
        (stage, culprit, why), call = _BLAME[backend], parting.call
        lines = [
            f"CHECK ACCURACY FAILED! Program: it parts from its eager run at {parting}",
            *listed(parting.differences),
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
                "differences": parting.differences[:100],
                "process": parting.process,
                "caller": call["caller"],
            },
        )
        self._session.graph(_NAME).failed += 1
        self._session.publish(failure)
