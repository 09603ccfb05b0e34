"""Running one test on each code generator.

A test that takes `backend` runs for C++, for Triton in the interpreter, and on a GPU if there is
one. The interpreter is chosen for a whole process, so those tests run in a worker that is kept.
"""

import importlib
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

import pytest


@dataclass(frozen=True)
class Backend:
    name: str
    kernels: str  # as the report calls them
    device: str

    @property
    def environment(self):
        return {"ACCCHECK_INTERPRET": "1"} if self.name == "interpreter" else {}


CPP = Backend("cpp", "cpp", "cpu")
INTERPRETER = Backend("interpreter", "triton", "cpu")
CUDA = Backend("cuda", "triton", "cuda")


def on(*backends):
    marks = {CUDA: [pytest.mark.cuda]}
    params = [pytest.param(b, id=b.name, marks=marks.get(b, [])) for b in backends]
    return pytest.mark.parametrize("backend", params)


everywhere = on(CPP, INTERPRETER, CUDA)
on_triton = on(INTERPRETER, CUDA)


class InterpreterWorker:
    def __init__(self):
        self._pool = None

    def run(self, function, arguments):
        with mock.patch.dict(os.environ, INTERPRETER.environment):
            self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            directory = os.environ["ACCCHECK_DIR"]
            job = self._pool.submit(
                _run, function.__module__, function.__name__, arguments, directory
            )
        try:
            outcome, text = job.result()
        except Exception:
            self.close()
            raise
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _run(module, name, arguments, directory):
    os.environ["ACCCHECK_DIR"] = directory
    try:
        _require_interpreter()
        getattr(importlib.import_module(module), name)(**arguments)
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except BaseException:
        return "failed", traceback.format_exc()
    return "passed", ""


def _require_interpreter():
    """Or a test that restores Inductor's options could leave the later ones with C++ kernels."""
    import torch

    from acccheck import autoload

    autoload.install_now()
    assert torch._inductor.config.cpu_backend == "triton"
