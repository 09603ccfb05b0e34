"""One session for all of a process's tests, and what failed in it since the last look."""

from __future__ import annotations

import contextlib
import sys

from .. import autoload
from ..report.records import Failure
from ..report.results import Report
from ..session import activation
from ..settings import Settings


class Watch:
    """Graphs outlive the test that compiled them, and caps on disk are for the whole run."""

    def __init__(self, settings: Settings) -> None:
        autoload.install()
        if "torch._dynamo" in sys.modules:
            # What a conftest.py has compiled so far carries no checks.
            sys.modules["torch"].compiler.reset()
        self._block = contextlib.ExitStack()
        self._session = self._block.enter_context(activation.block(settings, quiet=True))
        self.outside_tests: list[Failure] = []  # the undecided that no test can be failed for

    @property
    def report(self) -> Report:
        return self._session.report

    def next_test(self) -> None:
        """A whole graph is checked at its first call; this makes that its first in each test."""
        self._session.forget_state()

    def take(self, test: str | None) -> list[Failure]:
        """An entry for each fault or undecided check since the last call, even a repeated one."""
        failures, undecided = self._session.take_findings(test)
        if test is None:
            self.outside_tests += undecided
        return Report(failures=failures + undecided).distinct_failures()

    def close(self, *, finished: bool = True) -> None:
        self._block.close()
        if not finished:
            self._session.close(quiet=True, finished=False)
