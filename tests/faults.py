"""Fails the test during which acccheck swallowed a fault of its own, in whatever process.

The guard appends each fault to a file that the environment names. Each pytest process has
one file for its whole run, since the fork server and the interpreter's worker outlive a test.

A test that plants a fault says so with `@pytest.mark.plants_fault(text)`. It then fails unless a
fault was swallowed, and also for any fault whose traceback lacks the text.
"""

import json
import os
import tempfile

import pytest

from acccheck.base.guard import FAULT_FILE

_FILE = pytest.StashKey()


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "plants_fault(text): acccheck must swallow a fault with this in its traceback"
    )
    file = config.stash[_FILE] = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
    config.add_cleanup(file.close)
    os.environ[FAULT_FILE] = file.name


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        result = yield
    except Exception:
        item.add_report_section("call", "swallowed faults", "\n".join(_new_faults(item)))
        raise
    faults = _new_faults(item)
    if (marker := item.get_closest_marker("plants_fault")) and not faults:
        pytest.fail(f"no fault with {marker.args[0]!r} was swallowed", pytrace=False)
    _require_planted(item, faults)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Catches the faults of fixtures' teardowns, and those of a test that was then skipped."""
    result = yield
    _require_planted(item, _new_faults(item))
    return result


def _new_faults(item):
    return [json.loads(line) for line in item.config.stash[_FILE].read().splitlines()]


def _require_planted(item, faults):
    marker = item.get_closest_marker("plants_fault")
    if others := [fault for fault in faults if not (marker and marker.args[0] in fault)]:
        distinct = "\n".join(dict.fromkeys(others))
        pytest.fail(f"acccheck swallowed a fault of its own {distinct}", pytrace=False)
