"""One session for all of a process's tests, and what failed in it since the last look."""

from __future__ import annotations

import contextlib
import sys

from .. import autoload
from ..report.records import Failure, GraphRecord, KernelRecord, undecided_entry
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
        self._told = 0
        self._failed_launches = 0
        self._counts: dict[tuple[str, str], int] = {}
        self._undecided_checks = 0
        self._undecided: dict[int, int] = {}  # by the identity of a record
        self.outside_tests: list[Failure] = []  # the undecided that no test can be failed for

    @property
    def report(self) -> Report:
        return self._session.report

    def next_test(self) -> None:
        """A whole graph is checked at its first call; this makes that its first in each test."""
        self._session.state.clear()

    def take(self, test: str | None) -> list[Failure]:
        """An entry for each fault or undecided check since the last call, even a repeated one."""
        with self._session.lock:
            new, self._told = self.report.failures[self._told :], len(self.report.failures)
            for failure in new:
                failure.details["test"] = test
            undecided = self._newly_undecided(test)
            if test is None:
                self.outside_tests += undecided
            return Report(failures=new + self._repeats() + undecided).distinct_failures()

    def close(self, *, finished: bool = True) -> None:
        self._block.close()
        if not finished:
            self._session.close(quiet=True, finished=False)

    def _newly_undecided(self, test: str | None) -> list[Failure]:
        if self._session.undecided_checks == self._undecided_checks:
            return []
        self._undecided_checks, before = self._session.undecided_checks, self._undecided
        records: list[KernelRecord | GraphRecord] = [*self.report.kernels, *self.report.graphs]
        self._undecided = {id(record): record.undecided for record in records}
        entries = [
            undecided_entry(record, record.differences[0])
            for record in records
            if record.undecided > before.get(id(record), 0)
        ]
        for entry in entries:
            entry.details["test"] = test
        return entries

    def _repeats(self) -> list[Failure]:
        if self._session.failed_launches == self._failed_launches:
            return []
        self._failed_launches, before = self._session.failed_launches, self._counts
        self._counts = {(kernel.graph, kernel.id): kernel.failed for kernel in self.report.kernels}
        again = {key for key, count in self._counts.items() if count > before.get(key, 0)}
        return [failure for failure in self.report.failures if (failure.graph, failure.id) in again]
