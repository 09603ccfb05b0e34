"""The hooks of `pytest --acccheck`: failing tests, gathering workers, and the closing lines.

The failures that a project has chosen to live with.

One session for all of a process's tests, and what failed in it since the last look.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pytest

from .. import autoload
from ..api import block_settings
from ..base.errors import SettingError
from ..base.log import printable
from ..report import merge, store
from ..report.conclusion import Conclusion, Gap
from ..report.coverage import Coverage
from ..report.records import Failure
from ..report.results import Report
from ..report.summary import summary
from ..session import activation
from ..settings import Settings


@dataclass(frozen=True)
class KnownFailures:
    patterns: tuple[str, ...]

    @classmethod
    def read(cls, config: pytest.Config) -> KnownFailures:
        lines = list(config.getini("acccheck_known_failures"))
        for name in config.getoption("acccheck_known_failures"):
            try:
                lines += (config.invocation_params.dir / name).read_text("utf-8-sig").splitlines()
            except (OSError, UnicodeError) as error:
                raise pytest.UsageError(f"--acccheck-known-failures: {error}") from None
        patterns = (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)
        return cls(tuple(dict.fromkeys(filter(None, patterns))))

    def __contains__(self, failure: Failure) -> bool:
        return any(_matches(pattern, failure) for pattern in self.patterns)

    def unused(self, failures: Sequence[Failure]) -> list[str]:
        return [p for p in self.patterns if not any(_matches(p, f) for f in failures)]


def _matches(pattern: str, failure: Failure) -> bool:
    return failure.stable_id == pattern or fnmatchcase(failure.stable_id, pattern)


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


_CUT_SHORT = (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)


class Plugin:
    def __init__(self, config: pytest.Config) -> None:
        try:
            # Raising inside the graph would let a test catch it, and would stop known failures too.
            self._settings = block_settings(on_fail="log")
        except SettingError as error:
            raise pytest.UsageError(str(error)) from None
        self._known = KnownFailures.read(config)
        self._minimum: float | None = config.getoption("acccheck_min_coverage")
        self._watch = Watch(self._settings)
        config.add_cleanup(self._watch.close)
        self._reports: list[Report] = []  # of this process and of its workers, once they end
        self._lost_workers = 0
        self._undecided_outside_tests: list[Failure] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._watch.take(None)  # from importing test modules
        self._watch.next_test()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """What goes wrong in a fixture's setup waits for the test, so that it fails, not errs."""
        found = [] if call.when == "setup" else self._watch.take(item.nodeid)
        if not (failures := [failure for failure in found if failure not in self._known]):
            return (yield)
        text = _explain(failures, item.nodeid)
        # As an exception, so that xfail marks see it.
        ours = pytest.CallInfo.from_call(
            lambda: pytest.fail(text, pytrace=False), call.when
        ).excinfo
        call.excinfo = call.excinfo or ours
        report = yield
        if report.skipped and not hasattr(report, "wasxfail"):
            report.outcome, report.longrepr = "failed", text
        elif call.excinfo is not ours:
            report.sections.append(("acccheck", text))
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).pop("acccheck", None):
            data, folder, undecided = json.loads(sent)
            self._undecided_outside_tests += [Failure(**entry) for entry in undecided]
            self._reports.append(store.from_data(data, folder and Path(folder)))
        elif not hasattr(node, "workeroutput"):
            self._lost_workers += 1

    @pytest.hookimpl(tryfirst=True)  # before the JUnit file is written
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._watch.take(None)
        self._watch.close(finished=session.exitstatus not in _CUT_SHORT)
        report = self._watch.report
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            folder = report.folder and str(report.folder)
            undecided = [dataclasses.asdict(entry) for entry in self._watch.outside_tests]
            output["acccheck"] = json.dumps([store.to_data(report), folder, undecided])
            return
        self._reports.append(report)
        self._undecided_outside_tests += self._watch.outside_tests
        if session.exitstatus != pytest.ExitCode.OK or session.config.option.collectonly:
            return
        report = merge.combine(self._reports)
        if shortfalls := list(self._shortfalls(report)):
            _fail_as_a_test(session, "\n".join(map(printable, shortfalls)))
        if shortfalls or any(self._outside_tests(report)):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        report = merge.combine(self._reports)
        terminalreporter.section("acccheck")
        for line in (*summary(report, self._conclusion(report)), *self._remarks(report)):
            terminalreporter.line(printable(line))
        for line in (*self._outside_tests(report), *self._shortfalls(report, brief=True)):
            terminalreporter.line(printable(line), red=True, bold=True)

    def _conclusion(self, report: Report) -> Conclusion:
        lost = Gap(f"the tests of {self._lost_workers} worker(s) that crashed. Run them again")
        return Conclusion.of(report, [lost] if self._lost_workers else [])

    def _remarks(self, report: Report) -> Iterator[str]:
        if report.folder is None:
            yield from (
                f"  report: {r.folder / store.FILE_NAME}" for r in self._reports if r.folder
            )
        coverage = Coverage.of(report)
        yield f"Coverage: {coverage}"
        yield from (f"  It leaves out {what}" for what in coverage.left_out())
        if self._lost_workers:
            yield f"These figures lack the tests of {self._lost_workers} worker(s) that crashed."
        for failure in report.distinct_failures():
            yield f"{'Known' if failure in self._known else 'New'} failure: {failure.stable_id}"
        undecided = report.undecided()
        for entry in undecided:
            yield f"{'Known' if entry in self._known else 'New'} undecided: {entry.stable_id}"
        for pattern in self._known.unused([*report.failures, *undecided]):
            yield f"Listed as known, but did not fail: {pattern}"

    def _outside_tests(self, report: Report) -> Iterator[str]:
        """What went wrong while no test ran. It fails the run even if every test passes."""
        found = [*report.failures, *self._undecided_outside_tests]
        unowned = [f for f in found if not (f.details.get("test") or f in self._known)]
        for failure in Report(failures=unowned).distinct_failures():
            yield f"FAILED outside any test: {failure.stable_id}"
            yield from failure.message.splitlines()

    def _shortfalls(self, report: Report, *, brief: bool = False) -> Iterator[str]:
        """Where less was checked than the user demands. `brief` leaves out what is missing."""
        coverage, conclusion = Coverage.of(report), self._conclusion(report)
        headline, *missing = conclusion.refusal()
        lines = []
        if self._minimum and not coverage.reaches(self._minimum):
            lines.append(f"FAILED --acccheck-min-coverage={self._minimum:g}%: {coverage}")
        if self._settings.strict and conclusion.status(strict=True):
            lines.append(f"FAILED: {headline}")
        yield from [*lines, *missing] if lines and not brief else lines


def _fail_as_a_test(session: pytest.Session, text: str) -> None:
    """So that pytest's last line and a JUnit file are red too, and not only the exit status."""
    name, manager = "acccheck::coverage", session.config.pluginmanager
    # There is no such test for --last-failed to run again.
    others = filter(None, [manager.get_plugin("lfplugin")])
    log = manager.subset_hook_caller("pytest_runtest_logreport", list(others))
    session.testscollected += 1
    place = ("acccheck", None, "acccheck coverage")
    log(report=pytest.TestReport(name, place, {}, "failed", text, "call"))
    log(report=pytest.TestReport(name, place, {}, "passed", None, "teardown"))


def _explain(failures: Sequence[Failure], test: str) -> str:
    lines = []
    for failure in failures:
        lines.append(failure.message)
        if (first := failure.details.get("test")) != test:
            earlier = printable(first) if first else "before the tests"
            lines.append(f"  It failed again in this test; the log and the dump are from {earlier}")
        lines.append(f"  Id, for a list of known failures: {printable(failure.stable_id)}")
    return "\n".join(lines)
