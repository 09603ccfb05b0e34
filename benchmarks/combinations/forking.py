"""A process that has warmed torch up, and that forks to run each job as a program of its own."""

import atexit
import dataclasses
import gc
import importlib
import json
import os
import pkgutil
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch._inductor.config

import acccheck
from acccheck import autoload
from acccheck.base.worker import serve
from benchmarks.combinations.choices import plain
from benchmarks.combinations.job import Job
from benchmarks.passes.planting import Fault

# Only a hang takes this long.
_CPU_SECONDS, _SECONDS = 200, 1500


def warm_up(device):
    warnings.filterwarnings("ignore", "TensorFloat32")
    autoload.install_now()
    for module in pkgutil.walk_packages(acccheck.__path__, "acccheck."):
        if module.name.split(".")[1] not in ("__main__", "cli", "pytest_plugin", "workflows"):
            importlib.import_module(module.name)
    job = Job(plain(device=device, draw="dropout"), _compiler(None, None))
    # Once autograd has started its threads, a forked child cannot use it.
    with (
        torch.no_grad(),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        job.parts[0][1](job.batches[0].normal_())
    torch.compiler.reset()
    gc.collect()
    gc.freeze()  # or each child's collector would walk all of torch


def _compiler(fault, faulty_part):
    def compile(function, part, **options):
        options |= fault.options() if part == faulty_part else {}
        return torch.compile(function, options=options, fullgraph=part == "model", dynamic=False)

    return compile


def answer(request):
    """Runs one job in the folder that the request names, and gives its exit status."""
    if (child := os.fork()) == 0:
        status = _status_of(request)
        # After a fork, some builds of torch wait ten seconds in their C++ destructors.
        atexit._run_exitfuncs()
        sys.stderr.flush()
        os._exit(status)
    _, status, usage = os.wait4(child, 0)
    return {"status": os.waitstatus_to_exitcode(status), "seconds": usage.ru_utime + usage.ru_stime}


def _status_of(request):
    try:
        _run(**request)
    except SystemExit as end:
        return end.code or 0
    except BaseException as error:
        traceback.print_exc()
        Path("error").write_text(f"{type(error).__name__}: {error}".partition("\n")[0])
        return 1
    return 0


def _run(combination, fault, folder, environment):
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    signal.alarm(_SECONDS)
    os.environ.update(environment)
    autoload.install()  # as `import torch` does
    part = fault and fault.pop("part")
    fault = fault and Fault(**fault)
    seen = Job(combination, _compiler(fault, part)).run()
    seen["planted"] = fault and dataclasses.asdict(fault)
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    warm_up(sys.argv[1])
    serve(answer)
    os._exit(0)
