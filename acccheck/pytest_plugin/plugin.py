"""The hooks of `pytest --acccheck`: failing tests, gathering workers, and the closing lines."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pytest

from .. import autoload
from ..api import block_settings
from ..base.errors import SettingError
from ..base.log import counted, printable
from ..report import merge
from ..report.conclusion import Conclusion, Coverage, Gap
from ..report.records import REPORT_FILE, Failure
from ..report.results import Report
from ..report.summary import summary
from ..session import activation

_CUT_SHORT = (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)


class CheckingPlugin:
    """Checks all of a process's tests in one session, and fails the test in which a check fails.

    There is one session because graphs outlive the test that compiled them, and the caps on disk
    are for the whole run. Under xdist each worker sends its report to the controller as it ends.
    """

    def __init__(self, config: pytest.Config) -> None:
        try:
            # Raising inside the graph would let a test catch it, and would stop known failures too.
            settings = block_settings(on_fail="log")
        except SettingError as error:
            raise pytest.UsageError(str(error)) from None
        self._known = _known_patterns(config)
        self._minimum: float | None = config.getoption("acccheck_min_coverage")
        autoload.install()
        if "torch._dynamo" in sys.modules:
            # What a conftest.py has compiled so far carries no checks.
            sys.modules["torch"].compiler.reset()
        self._block = contextlib.ExitStack()
        self._session = self._block.enter_context(activation.block(settings, quiet=True))
        config.add_cleanup(self._block.close)
        self._reports: list[Report] = []  # of this process and of its workers, once they end
        self._lost_workers = 0
        self._lines: list[str] = []  # the closing lines,
        self._red_lines: list[str] = []  # and those that say why the run fails
        self._unowned: list[Failure] = []  # what went wrong while no test ran

    def _is_known(self, failure: Failure) -> bool:
        return any(_matches(pattern, failure) for pattern in self._known)

    def _take(self, test: str | None) -> list[Failure]:
        """Each fault or undecided check since the last call, even a repeated one, unless known."""
        failures, undecided = self._session.take_findings(test)
        found = Report(failures=failures + undecided).distinct_failures()
        return [failure for failure in found if not self._is_known(failure)]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._unowned += self._take(None)  # from importing test modules
        self._session.forget_state()  # so each graph's first call in each test is compared
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """A fault in a fixture's setup waits for the test, so it is a failure and not an error."""
        if call.when == "setup" or not (failures := self._take(item.nodeid)):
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
            data, folder, unowned = json.loads(sent)
            self._unowned += [Failure(**entry) for entry in unowned]
            self._reports.append(Report.from_data(data, folder and Path(folder)))
        elif not hasattr(node, "workeroutput"):
            self._lost_workers += 1

    @pytest.hookimpl(tryfirst=True)  # before the JUnit file is written
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._block.close()
        self._unowned += self._take(None)
        if session.exitstatus in _CUT_SHORT:
            self._session.close(quiet=True, finished=False)
        report = self._session.report
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            sent = [report.to_data(), report.folder, list(map(vars, self._unowned))]
            output["acccheck"] = json.dumps(sent, default=str)
            return
        self._reports.append(report)
        if not session.config.option.collectonly:
            self._conclude(session, merge.combine(self._reports))

    def _conclude(self, session: pytest.Session, report: Report) -> None:
        """Words the closing lines, and fails the run if less was checked than the user demands."""
        lost = Gap(f"the tests of {counted(self._lost_workers, 'crashed worker')}. Run them again")
        conclusion = Conclusion.of(report, [lost] if self._lost_workers else [])
        coverage, shortfalls = Coverage(report), []
        refusal, *missing = conclusion.refusal()
        if self._minimum and not coverage.reaches(self._minimum):
            shortfalls.append(f"FAILED --acccheck-min-coverage={self._minimum:g}%: {coverage}")
        if self._session.settings.strict and conclusion.status(strict=True):
            shortfalls.append(f"FAILED: {refusal}")
        self._lines = [*summary(report, conclusion), *self._remarks(report, coverage)]
        self._red_lines = [*_outside_tests(self._unowned), *shortfalls]
        if session.exitstatus == pytest.ExitCode.OK and self._red_lines:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            if shortfalls:
                _fail_as_a_test(session, "\n".join(map(printable, shortfalls + missing)))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("acccheck")
        for line in self._lines:
            terminalreporter.line(printable(line))
        for line in self._red_lines:
            terminalreporter.line(printable(line), red=True, bold=True)

    def _remarks(self, report: Report, coverage: Coverage) -> Iterator[str]:
        if report.folder is None:
            yield from (f"  report: {r.folder / REPORT_FILE}" for r in self._reports if r.folder)
        yield f"Coverage: {coverage}"
        yield from (f"  It leaves out {what}" for what in coverage.left_out())
        if lost := self._lost_workers:
            yield f"These figures lack the tests of {counted(lost, 'crashed worker')}."
        failures, undecided = report.distinct_failures(), report.undecided()
        for word, entries in (("failure", failures), ("undecided", undecided)):
            for entry in entries:
                yield f"{'Known' if self._is_known(entry) else 'New'} {word}: {entry.stable_id}"
        for pattern in self._known:
            if not any(_matches(pattern, failure) for failure in failures + undecided):
                yield f"Listed as known, but did not fail: {pattern}"


def _known_patterns(config: pytest.Config) -> list[str]:
    """The ids and globs of the failures that a project has chosen to live with."""
    lines = list(config.getini("acccheck_known_failures"))
    for name in config.getoption("acccheck_known_failures"):
        try:
            lines += (config.invocation_params.dir / name).read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise pytest.UsageError(f"--acccheck-known-failures: {error}") from None
    patterns = (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)
    return list(dict.fromkeys(filter(None, patterns)))


def _matches(pattern: str, failure: Failure) -> bool:
    return failure.stable_id == pattern or fnmatchcase(failure.stable_id, pattern)


def _outside_tests(failures: list[Failure]) -> Iterator[str]:
    """These fail the run even if every test passes."""
    for failure in Report(failures=failures).distinct_failures():
        yield f"FAILED outside any test: {failure.stable_id}"
        yield from failure.message.splitlines()


def _fail_as_a_test(session: pytest.Session, text: str) -> None:
    """Reports one more failed test, so that pytest's last line and a JUnit file are red too."""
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
