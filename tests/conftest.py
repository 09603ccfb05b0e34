import gc
import os

import pytest

pytest_plugins = ["tests.faults", "tests.workers"]


def pytest_configure(config):
    # A worker was started by a pytest that has done this, and was given what it needs.
    if config.getoption("serve_tests") is None:
        for name in [x for x in os.environ if "ACCCHECK" in x or "INDUCTOR_ASCEND" in x]:
            del os.environ[name]
    # The tests' graphs are small: a pool of compile workers takes longer to start than it saves.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # This spares the trial C++ builds with which Inductor begins in each process.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def pytest_collection_finish():
    """Keeps the collector from walking all of torch's modules again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _output_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ACCCHECK_DIR", str(tmp_path_factory.mktemp("acccheck_debug")))


@pytest.fixture(autouse=True)
def _interpreter_is_on(request):
    """Or a test that restores Inductor's options could leave the later ones with C++ kernels."""
    if request.config.getoption("serve_tests") and "ACCCHECK_INTERPRET" in os.environ:
        import torch

        from acccheck import autoload

        autoload.install_now()
        assert torch._inductor.config.cpu_backend == "triton"
