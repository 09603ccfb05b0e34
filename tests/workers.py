"""Runs each test in a process of the kind that it needs.

The simulated device and ACCCHECK_INTERPRET=1 are each chosen for a whole process. A test that needs
one is handed, by its id, to a second pytest that was started that way and is kept. That one sets
up the fixtures, runs the test and sends back its reports. If it dies, as at a device-side assert,
the test fails with what it printed, and the next test starts another.

| mark | runs on |
|---|---|
| `cuda` | a GPU, or else the simulated device |
| `simulated` | the simulated device only, for tests that use `tools.simcuda` |
| `gpu(reason)` | a GPU only |
"""

import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe

import pytest
from _pytest.runner import runtestprotocol

from tests.backends import INTERPRETER, why_not_simulated
from tools import simcuda

_WORKERS = pytest.StashKey()
# With pytest's log handlers in place, torch would print every graph for its structured trace.
_IDLE_PLUGINS = ("cacheprovider", "xdist", "logging")


def pytest_addoption(parser):
    parser.addoption("--serve-tests", type=int, help="as a worker: the descriptor of its socket")


def pytest_configure(config):
    for line in (
        "simulated: needs the simulated cuda device, and is skipped where that cannot be built",
        "gpu(reason): needs a real GPU, for the reason given",
    ):
        config.addinivalue_line("markers", line)
    config.stash[_WORKERS] = {}


def pytest_unconfigure(config):
    for worker in config.stash[_WORKERS].values():
        worker.close()


def _is_worker(config):
    return config.getoption("serve_tests") is not None


def _has_gpu():
    import torch

    return torch.cuda.is_available() and not simcuda.is_installed()


def _why_skipped(item):
    if mark := item.get_closest_marker("gpu"):
        return None if _has_gpu() else f"needs a GPU: {mark.args[0]}"
    if item.get_closest_marker("simulated"):
        return why_not_simulated()
    if item.get_closest_marker("cuda") and not _has_gpu() and why_not_simulated():
        return f"needs a GPU, since {why_not_simulated()}"
    return None


def pytest_runtest_setup(item):
    if reason := _why_skipped(item):
        pytest.skip(reason)


def _environment_for(item):
    """What the test's process must have been started with. It is empty if this process will do."""
    if _is_worker(item.config) or _why_skipped(item):
        return {}
    if item.get_closest_marker("cuda") or item.get_closest_marker("simulated"):
        return {} if _has_gpu() or simcuda.is_installed() else simcuda.environment()
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    is_interpreted = backend == INTERPRETER and not item.get_closest_marker("spawns")
    return INTERPRETER.environment if is_interpreted else {}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if not (environment := _environment_for(item)):
        return None
    workers, kind = item.config.stash[_WORKERS], tuple(environment)
    if kind not in workers or workers[kind].process.poll() is not None:
        files = {x.path for x in item.session.items if tuple(_environment_for(x)) == kind}
        workers[kind] = _Worker(item.config, environment, sorted(files))
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in workers[kind].run(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    # The test before this one may have left its module's fixtures up for it.
    item.session._setupstate.teardown_exact(nextitem)
    return True


class _Worker:
    def __init__(self, config, environment, files):
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        options = [f"--serve-tests={theirs.fileno()}", f"--tb={config.getoption('tbstyle')}"]
        # Each test's output is in its report. With `tee-sys`, that of a test that dies is kept too.
        options += ["--capture=tee-sys", *(f"-pno:{name}" for name in _IDLE_PLUGINS)]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pytest", *options, *files],
                cwd=config.rootpath,
                env={**os.environ, "PYTEST_ADDOPTS": "", **environment},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )

    def run(self, item):
        start = self._output.tell()
        try:
            self._connection.send(item.nodeid)
            sent = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            self._output.seek(start)
            output = self._output.read().decode(errors="replace")
            text = f"The test's process ended with status {status}.\n{output}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")]
        except BaseException:
            self.process.kill()
            raise
        load = item.config.hook.pytest_report_from_serializable
        return [load(config=item.config, data=data) for data in sent]

    def close(self):
        self._connection.close()
        self.process.wait()
        self._output.close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if not _is_worker(config := session.config):
        return None
    connection = Connection(config.getoption("serve_tests"))
    items = {item.nodeid: item for item in session.items}
    os.set_inheritable(connection.fileno(), False)
    while True:
        try:
            item = items[connection.recv()]
        except EOFError:
            return True
        session._setupstate.teardown_exact(item)
        # With its parent as the next test, the fixtures of its module stay up.
        reports = runtestprotocol(item, log=False, nextitem=item.parent)
        save = config.hook.pytest_report_to_serializable
        connection.send([save(config=config, report=report) for report in reports])
