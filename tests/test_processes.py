"""Workers, data loaders and threads, and compilation in other processes."""

import atexit
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import acccheck
from tests.forks import needs_fork, program
from tests.harness import cold_cache, python, relu_bug, reports_below

pytestmark = needs_fork


def wrong(x):
    return torch.relu(x.sin())


def launches(folder):
    """Of each report, the passes and failures of generated kernels."""
    return sorted(
        tuple(
            sum(kernel[outcome] for kernel in report["kernels"] if kernel["backend"] != "extern")
            for outcome in ("passed", "failed")
        )
        for _, report in reports_below(folder / "out")
    )


def loading_data():
    compiled = torch.compile(torch.sin)
    loader = DataLoader(torch.randn(6, 4), 2, num_workers=2, multiprocessing_context="fork")
    for _ in range(2):  # the second epoch's workers are forked from a process that has checked
        for batch in loader:
            compiled(batch)
    if (child := os.fork()) == 0:
        raise SystemExit  # and so runs the exit handlers that it inherited
    os.waitpid(child, 0)


def test_forked_data_loaders_are_silent_and_write_nothing(tmp_path):
    run = program(loading_data, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert launches(tmp_path) == [(6, 0)]
    assert len(list((tmp_path / "out").iterdir())) == 1
    assert (run.stderr.count("Summary"), run.stderr.count("NOTHING")) == (1, 0)


def work(results, farewell):
    atexit.register(print, farewell)
    with relu_bug():
        for _ in range(2):
            torch.compile(wrong)(torch.randn(4))
    results.put(bytes(2**20))  # more than a pipe holds, so it is still in flight at the end


def with_a_worker(method):
    torch.compile(torch.sin)(torch.randn(4))
    context = multiprocessing.get_context(method)
    results = context.Queue()
    worker = context.Process(target=work, args=(results, "its exit handlers ran"))
    worker.start()
    results._writer.close()  # so that a lost result is an error, and no hang
    size = len(results.get())
    worker.join()
    print(size, worker.exitcode)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_reports_for_itself_and_delivers_before_it_exits(tmp_path, method):
    run = program(with_a_worker, method, cwd=tmp_path, ACCCHECK_ON_FAIL="exit")
    assert run.returncode == 1, run.stderr
    assert run.stdout.endswith(f"{2**20} 1\n"), run.stderr
    assert method == "fork" or "its exit handlers ran" in run.stdout
    assert launches(tmp_path) == [(0, 2), (1, 0)]
    assert run.stderr.count("Summary") == 2


def serving(threads, calls):
    """Half of the threads send NaNs, on which the kernel is right."""
    torch._inductor.config.cpu_backend = "cpp"  # whose kernels really run at the same time
    with relu_bug():
        compiled = torch.compile(lambda x: torch.relu(x))
        compiled(torch.full((8,), torch.nan))
    together = threading.Barrier(threads)

    def serve(number):
        raised = 0
        for _ in range(calls):
            together.wait()
            try:
                compiled(torch.randn(8) if number % 2 else torch.full((8,), torch.nan))
            except acccheck.AccuracyError:
                raised += 1
        return raised

    with ThreadPoolExecutor(threads) as pool:
        print(list(pool.map(serve, range(threads))))


def test_threads_lose_no_count_and_each_gets_only_its_own_errors(tmp_path):
    run = program(serving, 4, 100, cwd=tmp_path, ACCCHECK_ON_FAIL="raise")
    assert run.stdout == "[0, 100, 0, 100]\n", run.stderr
    assert launches(tmp_path) == [(201, 200)]
    ((folder, report),) = reports_below(tmp_path / "out")
    snapshots = {folder / failure["snapshot"] for failure in report["failures"]}
    assert snapshots == set(folder.rglob("data_fail_*.pth"))
    assert len(snapshots) == len(report["failures"]) == 3
    assert run.stderr.count("CHECK ACCURACY FAILED") == 1


ELSEWHERE = """\
import torch
from torch._inductor import config
from torch._inductor.compile_fx import FxCompile
import acccheck

config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"

def network(x):
    return torch.relu(x.sin() @ x).cos()

if __name__ == "__main__":
    with acccheck.checking(stages=False, max_snapshots=1):
        torch.compile(network)(torch.randn(4, 4))
    print([kind.__name__ for kind in FxCompile._compile_stats][0])
"""


def test_a_graph_compiled_in_a_subprocess_is_checked(tmp_path):
    """With no ACCCHECK in the environment, only the compiler's settings can tell the worker."""
    (tmp_path / "model.py").write_text(ELSEWHERE)
    mode = {"TORCHINDUCTOR_FX_COMPILE_MODE": "subprocess", **cold_cache()}
    run = python("model.py", cwd=tmp_path, ACCCHECK_DIR="out", **mode)
    assert run.stdout == "_SubprocessFxCompile\n", run.stderr
    assert launches(tmp_path) == [(1, 1)], run.stderr
    ((_, report),) = reports_below(tmp_path / "out")
    assert report["failures"][0]["source"] == "model.py:9"


def compiling_in_parallel():
    """Only Triton's own compiler uses the worker processes, so they are given a task here."""
    from torch._inductor.async_compile import AsyncCompile, shutdown_compile_workers

    torch._inductor.config.compile_threads, torch._inductor.config.cpu_backend = 2, "cpp"
    assert AsyncCompile.process_pool().submit(os.getpid).result() != os.getpid()
    torch.compile(lambda x: (x.sin() @ x).cos())(torch.randn(4, 4))
    shutdown_compile_workers()


def test_compile_workers_print_nothing_and_write_no_folder(tmp_path):
    run = program(compiling_in_parallel, cwd=tmp_path, **cold_cache())
    assert run.returncode == 0, run.stderr
    assert launches(tmp_path) == [(2, 0)]
    assert len(list((tmp_path / "out").iterdir())) == 1
    assert (run.stderr.count("Summary"), run.stderr.count("NOTHING")) == (1, 0)
