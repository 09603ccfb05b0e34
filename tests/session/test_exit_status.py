"""The status of a job under ACCCHECK_ON_FAIL=exit, however its processes and threads end."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import acccheck
from tests.acting import launch
from tests.forks import needs_fork, program
from tests.harness import python, reports_below

pytestmark = needs_fork
FORK = "fork"


def job(function, *args, cwd, **environment):
    return program(function, *args, cwd=cwd, **{"ACCCHECK_ON_FAIL": "exit", **environment})


def in_a_worker(function, *args):
    worker = multiprocessing.get_context(FORK).Process(target=function, args=args)
    worker.start()
    return worker


def killed(outcome):
    launch(outcome)
    os.kill(os.getpid(), signal.SIGKILL)


def killed_worker(outcome):
    in_a_worker(killed, outcome).join()


def killed_grandchild(outcome):
    in_a_worker(killed_worker, outcome).join()


def pool(outcome):
    with multiprocessing.get_context(FORK).Pool(2) as workers:
        workers.map(launch, [outcome])


def executor(outcome):
    with ProcessPoolExecutor(1, multiprocessing.get_context(FORK)) as workers:
        workers.submit(launch, outcome).result()


def late_thread(outcome):
    launch("passed")
    threading.Thread(target=lambda: (threading.main_thread().join(), launch(outcome))).start()
    threading._shutdown()  # which Python calls as the main thread ends, and our server does not


def worker_never_joined(outcome):
    launch("passed")
    go = multiprocessing.get_context(FORK).Event()
    in_a_worker(lambda: (go.wait(), launch(outcome)))
    multiprocessing.util.Finalize(None, go.set, exitpriority=0)


def exit_handler(outcome):
    atexit.register(launch, outcome)
    launch("passed")


def os_exit(outcome):
    launch(outcome)
    os._exit(0)


def os_exit_in_a_block(outcome):
    with acccheck.checking():
        os_exit(outcome)


def subprocess_of_its_own(outcome):
    code = f"import torch; from tests.acting import launch; launch({outcome!r})"
    assert python("-c", code, PYTHONPATH=str(Path(__file__).parents[2])).returncode == 1


WAYS = [
    *(killed_worker, killed_grandchild, pool, executor, late_thread, worker_never_joined),
    *(exit_handler, os_exit, os_exit_in_a_block, subprocess_of_its_own),
]


@pytest.mark.parametrize("way", WAYS)
def test_a_mismatch_reaches_the_user_and_the_status(tmp_path, way):
    run = job(way, "failed", cwd=tmp_path, TMPDIR=str(tmp_path))
    assert run.returncode == 1, run.stderr
    assert "Traceback" not in run.stderr
    assert "FAILED kernel add" in run.stderr
    assert "Conclusion: failed." in run.stderr.rpartition("Conclusion: verified.")[2]
    assert not list(tmp_path.glob("acccheck_*")), "the file that the processes share is left"


@pytest.mark.parametrize(
    ("way", "outcome", "strict", "status", "conclusion"),
    [
        (executor, "passed", "1", 0, "verified"),
        (os_exit, "passed", "1", 0, "verified"),
        (killed_worker, "passed", "0", 0, "partial"),
        (killed_worker, "passed", "1", 2, "partial"),
        (killed_worker, "undecided", "0", 2, "undecided"),
        (launch, "skipped", "0", 2, "unchecked"),
    ],
)
def test_the_other_conclusions(tmp_path, way, outcome, strict, status, conclusion):
    run = job(way, outcome, cwd=tmp_path, ACCCHECK_STRICT=strict)
    assert (run.returncode, f"Conclusion: {conclusion}." in run.stderr) == (status, True), (
        run.stderr
    )
    ((_, report),) = reports_below(tmp_path / "out")
    assert (report["conclusion"], report["finished"]) == (conclusion, way is not killed_worker)


def test_a_mismatch_needs_no_folder_and_is_told_without_on_fail(tmp_path):
    (tmp_path / "out").write_text("a file")
    assert job(killed_worker, "failed", cwd=tmp_path).returncode == 1
    run = job(killed_worker, "failed", cwd=tmp_path, ACCCHECK_ON_FAIL="log")
    assert (run.returncode, "MISMATCH FOUND in this job" in run.stderr) == (0, True)


def siblings():
    workers = []
    for outcome in ("failed", "passed"):
        workers.append(in_a_worker(executor, outcome))
        workers[-1].join()
    print([worker.exitcode for worker in workers])


def test_a_process_answers_for_its_own_descendants_only(tmp_path):
    assert job(siblings, cwd=tmp_path).stdout == "[1, 0]\n"
    assert job(executor, "passed", cwd=tmp_path, ACCCHECK_STRICT="1").returncode == 0


def failing_by_itself(how):
    launch("passed")
    {"exit": sys.exit, "os._exit": os._exit}[how](7)


@pytest.mark.parametrize("how", ["exit", "os._exit"])
def test_the_programs_own_status_is_kept(tmp_path, how):
    assert job(failing_by_itself, how, cwd=tmp_path).returncode == 7


def test_a_program_that_raised_did_not_finish(tmp_path):
    code = "from tests.acting import launch; launch('passed'); raise KeyError"
    settings = {"ACCCHECK": "1", "ACCCHECK_ON_FAIL": "exit", "ACCCHECK_DIR": str(tmp_path)}
    run = python("-c", code, cwd=Path(__file__).parents[2], **settings)
    assert (run.returncode, "DID NOT FINISH. Conclusion: partial" in run.stderr) == (1, True)


def idle_worker():
    launch("passed")
    worker = in_a_worker(print)
    worker.join()
    assert worker.exitcode == 0


def planted_in_a_block():
    launch("passed")
    with acccheck.checking(on_fail="log"):
        launch("failed")


@pytest.mark.parametrize(
    ("function", "status"), [(idle_worker, 0), (planted_in_a_block, 0), (os.getpid, 2)]
)
def test_what_strict_asks_of_a_process(tmp_path, function, status):
    run = job(function, cwd=tmp_path, ACCCHECK_STRICT="1")
    assert run.returncode == status, run.stderr


def partly_checked():
    launch("passed")
    launch("skipped", "mul")


def test_strict_with_raise_sets_the_status_as_it_is_too_late_to_raise(tmp_path):
    run = job(partly_checked, cwd=tmp_path, ACCCHECK_ON_FAIL="raise", ACCCHECK_STRICT="1")
    assert run.returncode == 2
    assert "missing: kernel mul was never checked" in run.stderr
