"""Running one test on each code generator.

A test that takes `backend` runs on C++ kernels, and on Triton kernels on a `cuda` device: a GPU, or
else the simulated one. Triton kernels on CPU tensors, as ACCCHECK_INTERPRET=1 gives, use the same
interpreter as the simulated device does. So a test that asks for both runs on the simulated device
alone, and on CPU tensors only where that device is not in use.
"""

import functools
from dataclasses import dataclass

import pytest

from tools import simcuda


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


@functools.cache
def why_not_simulated():
    """None if the simulated device can be used here. It is then built."""
    try:
        simcuda.environment()
    except simcuda.Unavailable as reason:
        return str(reason)
    return None


def on(*backends):
    if CUDA in backends and not why_not_simulated():
        backends = [backend for backend in backends if backend != INTERPRETER]
    marks = {CUDA: [pytest.mark.cuda]}
    params = [pytest.param(b, id=b.name, marks=marks.get(b, [])) for b in backends]
    return pytest.mark.parametrize("backend", params)


everywhere = on(CPP, INTERPRETER, CUDA)
on_triton = on(INTERPRETER, CUDA)
