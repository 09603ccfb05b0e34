import gc
import os

import pytest

from tests.backends import INTERPRETER, InterpreterWorker

pytest_plugins = ["tests.faults"]

_worker = InterpreterWorker()


def pytest_configure(config):
    for name in [name for name in os.environ if "ACCCHECK" in name or "INDUCTOR_ASCEND" in name]:
        del os.environ[name]
    # The tests' graphs are small: a pool of compile workers takes longer to start than it saves.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # This spares the trial C++ builds with which Inductor begins in each process.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def pytest_collection_finish():
    """Keeps the collector from walking all of torch's modules again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure(config):
    _worker.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.funcargs.get("backend") != INTERPRETER or pyfuncitem.get_closest_marker("spawns"):
        return None
    names = pyfuncitem._fixtureinfo.argnames
    _worker.run(pyfuncitem.function, {name: pyfuncitem.funcargs[name] for name in names})
    return True


@pytest.fixture(autouse=True)
def _output_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ACCCHECK_DIR", str(tmp_path_factory.mktemp("acccheck_debug")))
