"""A swallowed fault leaves a mark, and the mark fails the test, whichever process it was in."""

import json
import logging
from pathlib import Path
from xml.etree import ElementTree

import pytest

from acccheck.base.guard import FAULT_FILE, guard, swallowed
from acccheck.base.log import logger
from acccheck.base.skips import Reason, Skip
from tests.backends import INTERPRETER, on
from tests.forks import needs_fork, program
from tests.harness import python

PROJECT = """
import subprocess, sys
import pytest
from acccheck.base.guard import guard

def fault(text="planted"):
    with guard("testing"):
        raise KeyError(text)

@pytest.fixture
def faulty_setup():
    fault()

@pytest.fixture
def faulty_teardown():
    yield
    fault()

def test_here(): fault()
def test_clean(): pass
def test_child(): subprocess.run([sys.executable, "-c", "import test_it; test_it.fault()"])
def test_setup(faulty_setup): pass
def test_teardown(faulty_teardown): pass

@pytest.mark.plants_fault("planted")
def test_planted(): fault()

@pytest.mark.plants_fault("planted")
def test_not_planted(): pass

@pytest.mark.plants_fault("planted")
def test_another(): fault(), fault("other")
"""


def fault():
    with guard("testing"):
        raise KeyError("planted")


@pytest.fixture
def marks(tmp_path, monkeypatch):
    (path := tmp_path / "faults").touch()
    monkeypatch.setenv(FAULT_FILE, str(path))
    return lambda: [json.loads(line) for line in path.read_text().splitlines()]


def test_a_fault_is_logged_and_recorded_with_its_traceback(marks, monkeypatch, capsys):
    monkeypatch.setattr(logger, "level", logging.DEBUG)
    fault()
    (mark,) = marks()
    for text in (mark, capsys.readouterr().err):
        assert "testing" in text and 'raise KeyError("planted")' in text


def test_a_skip_or_a_lack_of_memory_is_no_fault(marks):
    assert swallowed("testing", Skip(Reason.CAPTURE)).text == Reason.CAPTURE.value
    assert swallowed("testing", MemoryError()).text == Reason.MEMORY.value
    assert marks() == []


def test_ctrl_c_is_not_swallowed():
    with pytest.raises(KeyboardInterrupt), guard("testing"):
        raise KeyboardInterrupt


def test_a_file_that_cannot_be_written_raises_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv(FAULT_FILE, str(tmp_path))
    assert swallowed("testing", KeyError()).kind is Reason.INTERNAL


def test_a_fault_fails_its_own_test_and_no_other(tmp_path):
    (tmp_path / "test_it.py").write_text(PROJECT)
    root = Path(__file__).parents[__name__.count(".")]
    plugins = ("-p", "tests.faults", "-p", "no:hypothesispytest")
    python("-m", "pytest", *plugins, "--junitxml=out.xml", cwd=tmp_path, PYTHONPATH=str(root))
    cases = list(ElementTree.parse(tmp_path / "out.xml").iter("testcase"))
    assert len(cases) == 8
    assert [case.get("name") for case in cases if not len(case)] == ["test_clean", "test_planted"]


@needs_fork
@pytest.mark.plants_fault("planted")
def test_a_fault_in_a_forked_program_is_seen(tmp_path):
    assert program(fault, cwd=tmp_path, ACCCHECK="0").returncode == 0


@on(INTERPRETER)
@pytest.mark.plants_fault("planted")
def test_a_fault_in_the_interpreters_worker_is_seen(backend):
    assert swallowed("testing", KeyError("planted")).text.endswith("KeyError: 'planted'")
