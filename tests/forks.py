"""Running a function as a program of its own, without paying for Inductor's import each time.

A server imports and warms Inductor with checking off, and forks for each program. The child has its
own environment, streams, signals and exit handlers. Kernels are Triton's, in the interpreter,
which compile far faster than C++.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Triton")

_ROOT = Path(__file__).parent.parent
_SERVER = {"ACCCHECK_INTERPRET": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
# Only a hang takes this long.
_SECONDS = 600


def program(function, *args, cwd, **environment):
    """Output goes to `cwd`/out, unless the environment says otherwise."""
    with tempfile.TemporaryDirectory() as streams:
        job = {
            "module": function.__module__,
            "name": function.__name__,
            "args": args,
            "cwd": str(cwd),
            "environment": {"ACCCHECK": "1", "ACCCHECK_DIR": "out", **environment},
            "streams": [f"{streams}/out", f"{streams}/err"],
        }
        server = _server()
        print(json.dumps(job), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        out, err = (Path(path).read_text(errors="backslashreplace") for path in job["streams"])
    return subprocess.CompletedProcess(function.__name__, status, out, err)


@functools.cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=_ROOT,
        env={**os.environ, **_SERVER},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def _warm_up():
    import torch

    from acccheck import autoload

    autoload.install_now()
    from acccheck.inductor.sandbox import unhooked
    from tests.harness import uncached

    # No gradients: once autograd has started its threads, a forked child cannot use it.
    with unhooked(), uncached():
        torch.compile(lambda x: (x @ x).sin())(torch.ones(2, 2))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    for module in ("runtime", "inductor.planner.planning", "hooks.whole_graph"):
        importlib.import_module(f"acccheck.{module}")
    gc.freeze()  # or each child's collector would walk all of torch


def _next_job():
    """Returns in each child, and never in the server."""
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _run(job):
    import torch

    from acccheck import autoload

    for descriptor, path in enumerate(job["streams"], 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(_SECONDS)
    os.chdir(job["cwd"])
    os.environ.update(job["environment"])
    torch.compiler.config.cache_key_tag = os.environ.get("TORCH_COMPILE_CACHE_KEY_TAG", "")
    autoload.install()  # as `import torch` does
    getattr(importlib.import_module(job["module"]), job["name"])(*job["args"])


def _status_of(job):
    try:
        _run(job)
    except SystemExit as end:
        return end.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    _warm_up()
    status = _status_of(_next_job())
    # After a fork, some builds of torch wait ten seconds in their C++ destructors.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)
