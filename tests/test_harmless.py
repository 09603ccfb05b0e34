"""A right program does the same with checking on, whatever it does to its process."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
from pathlib import Path

import torch

import acccheck
from acccheck.base.skips import Reason
from tests.forks import needs_fork, program
from tests.harness import relu_bug, reports_below

pytestmark = needs_fork

PACKAGE = str(Path(acccheck.__file__).parent)


class Preempted(TimeoutError, RuntimeError, ValueError):
    """Of all the classes that a check expects from eager or from the disk."""


def preempt(*_):
    raise Preempted


def call_with_signal(function, at):
    """Sends a signal as our code calls a function for the `at`th time. Returns the calls made."""
    calls = itertools.count(1)

    def watch(frame, event, _):
        is_ours = event == "c_call" and frame.f_code.co_filename.startswith(PACKAGE)
        if is_ours and next(calls) == at:
            signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(watch)
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(calls) - 1


def preempted_anywhere(points):
    signal.signal(signal.SIGUSR1, preempt)
    compiled = torch.compile(lambda x: x.softmax(-1), dynamic=True)
    sizes = itertools.count(33)
    compiled(torch.randn(3, next(sizes)))
    same = torch.randn(3, 33)
    for call in (lambda: compiled(same), lambda: compiled(torch.randn(3, next(sizes) % 30 + 34))):
        total = call_with_signal(call, 0)
        for at in range(1, total, -(-total // points)):
            try:
                if call_with_signal(call, at) >= at:
                    print("lost at", at)
            except Preempted:
                torch.set_grad_enabled(True)
    print("finished")


def test_what_a_signal_handler_raises_reaches_the_program_and_is_no_skip(tmp_path):
    run = program(preempted_anywhere, 40, cwd=tmp_path)
    assert (run.returncode, run.stdout) == (0, "finished\n"), run.stderr
    skips = {line.partition("skipped: ")[2] for line in run.stderr.splitlines()}
    assert skips <= {"", Reason.GRAPH_RAISED.value}, run.stderr
    assert "CHECK ACCURACY" not in run.stderr


def without_streams_or_directory():
    sys.stderr.close()
    sys.stdout.close()
    sys.stdout = sys.__stdout__ = open(os.devnull, "w")  # noqa: SIM115
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
    with relu_bug():
        torch.compile(lambda x: x.sin().relu())(torch.randn(8))
        with acccheck.checking(stages=False) as report:
            torch.compile(lambda x: x.sin().relu())(torch.randn(8))
    assert len(report.failures) == 1


def test_closed_streams_and_a_deleted_directory_raise_nothing(tmp_path):
    assert program(without_streams_or_directory, cwd=tmp_path).returncode == 0


def forking_after_a_parallel_check():
    torch.set_num_threads(2)
    compiled = torch.compile(lambda x: torch.nn.functional.avg_pool2d(x, 2) + 1)
    x = torch.randn(1, 4, 4, 4)
    compiled(x)
    worker = multiprocessing.get_context("fork").Process(target=compiled, args=(x,))
    worker.start()
    worker.join(60)
    print(worker.exitcode)
    worker.kill()


def test_a_forked_worker_does_not_hang_in_the_threads_that_a_check_started(tmp_path):
    run = program(forking_after_a_parallel_check, cwd=tmp_path)
    assert run.stdout == "0\n", run.stderr
    assert [report["kernels"][0]["passed"] for _, report in reports_below(tmp_path)] == [1, 1]


def compile_something():
    torch.compile(torch.sin)(torch.ones(4))


def compiling_in_a_thread():
    print("begun")
    threading.Thread(target=compile_something).start()
    threading.Event().wait(60)
    print("left waiting")


def compiling_in_a_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply_async(compile_something)
        result.wait(60)
        print(result.successful())


def test_a_wrong_setting_ends_the_program_from_any_thread(tmp_path):
    run = program(compiling_in_a_thread, cwd=tmp_path, ACCCHECK_BUDGET="2")
    assert (run.returncode, run.stdout) == (2, "begun\n")
    assert run.stderr.count("is not understood") == len(run.stderr.splitlines()) == 1


def test_a_wrong_setting_does_not_leave_a_pool_waiting(tmp_path):
    run = program(compiling_in_a_pool, cwd=tmp_path, ACCCHECK_BUDGET="2")
    assert run.stdout == "False\n", run.stderr
    assert "ACCCHECK_BUDGET='2' is not understood" in run.stderr


def with_state_in_the_graph():
    @torch.compiler.allow_in_graph
    def jitter(x):
        print(factor := random.random())
        return x * factor

    random.seed(0)
    torch.compile(lambda x: jitter(x) + 1)(torch.ones(8))


def test_an_allow_in_graph_function_runs_no_more_often(tmp_path):
    unchecked = program(with_state_in_the_graph, cwd=tmp_path, ACCCHECK="0")
    assert unchecked.stdout, unchecked.stderr
    for mode in ("dump", "1"):
        run = program(with_state_in_the_graph, cwd=tmp_path, ACCCHECK=mode)
        assert run.stdout == unchecked.stdout, run.stderr
    assert "another effect: jitter, under allow_in_graph" in run.stderr
    assert "FAILED" not in run.stderr
