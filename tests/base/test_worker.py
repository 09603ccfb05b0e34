"""Both ends of a worker, with a child that runs each request as a Python expression."""

import os
import sys
import threading

import pytest

from acccheck.base.worker import Worker, WorkerDied, WorkerStopped

CHILD = "import os, signal; from acccheck.base.worker import serve; serve(lambda r: eval(r))"


@pytest.fixture
def worker(tmp_path):
    with Worker([sys.executable, "-c", CHILD], log=tmp_path / "log") as worker:
        yield worker


def test_one_process_answers_and_what_it_prints_goes_to_the_log(worker):
    assert worker.ask("os.getpid()", 60) == worker.ask("os.getpid()", 60) != os.getpid()
    assert worker.ask("os.write(1, b'noise')", 60) == 5
    assert worker.log.read_text() == "noise"


@pytest.mark.parametrize(
    ("request_", "timeout", "message"),
    [
        ("os._exit(3)", 60, "ended with status 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 60, "killed by signal 9"),
        ("signal.pause()", 0.1, "no answer in 0.1 s"),
    ],
)
def test_a_death_is_described_and_the_next_request_gets_a_new_process(
    worker, request_, timeout, message
):
    first = worker.ask("os.getpid()", 60)
    with pytest.raises(WorkerDied, match=message):
        worker.ask(request_, timeout)
    assert worker.ask("os.getpid()", 60) != first


def test_output_that_is_no_reply_is_quoted():
    worker = Worker([sys.executable, "-c", "input(); print('hello')"])
    with worker, pytest.raises(WorkerDied, match="printed 'hello'"):
        worker.ask(None, 60)


def test_stopping_is_not_taken_for_a_crash(worker):
    child = worker.ask("os.getpid()", 60)
    threading.Timer(0.1, worker.stop).start()
    for request in ("signal.pause()", "1"):
        with pytest.raises(WorkerStopped):
            worker.ask(request, 60)
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
