"""What Triton asks of a GPU's driver, answered for the interpreter.

With this, a user's kernels run, autotune and pass through Dynamo on a machine without a GPU. It is
installed as Triton is imported, so it must not import Inductor.
"""

from __future__ import annotations

import contextlib
import os
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._triton
import triton
from triton.backends import Backend, backends
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, KernelInterface

from ..base import launch_watch
from ..base.patching import Patch, PatchSet
from ..interpreter import programs
from ..interpreter.language import StaticAssertError

# A fixed number gives the same kernels everywhere. This one lets cooperative reductions split, and
# is small enough that a persistent kernel loops on a small input.
PROCESSORS = 8
# What every CUDA GPU has. Libraries then choose their smallest blocks, which a small input crosses.
_SHARED_BYTES = 48 * 1024
# Dynamo finds what a user's kernel writes from its Triton IR, which is built for a GPU: an H100.
_SOME_GPU = GPUTarget("cuda", 90, 32)


class _Driver:
    """As much of a Triton driver as tracing and launching a user's kernel asks for."""

    utils = SimpleNamespace(
        get_device_properties=lambda device: {
            "multiprocessor_count": PROCESSORS,
            "max_shared_mem": _SHARED_BYTES,
        }
    )

    @staticmethod
    def is_active() -> bool:
        return False

    def get_current_target(self) -> Any:
        """A library that is told "cuda" goes on to ask `torch.cuda`, which must then be there."""
        return _SOME_GPU if torch.cuda.is_available() else GPUTarget("cpu", 90, 32)

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")


class _CpuBackend:
    """Compiles nothing. Torch asks it for Triton IR, and which keywords are compiler options."""

    def __new__(cls, target: Any) -> Any:
        return make_backend(_SOME_GPU)

    @staticmethod
    def supports_target(target: Any) -> bool:
        return target.backend == "cpu"


class _JitState(KernelInterface):
    """Gives an interpreted function the state of a JITFunction when that is first asked for."""

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        if name.startswith("__") or "params" in state or "kwargs" not in state:
            raise AttributeError(name)
        for key, value in vars(JITFunction(self.fn, **self.kwargs)).items():
            state.setdefault(key, value)
        return getattr(self, name)


def _run_one_config(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """`@triton.autotune` times nothing: it takes the first config, or the one that a watch names.

    As on a GPU, one that fails a `tl.static_assert` is passed over.
    """
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    distinct: dict[str, Any] = {}  # the number of warps or stages changes nothing here
    for config in tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs:
        seen = {name: x for name, x in config.all_kwargs().items() if name in tuner.arg_names}
        distinct.setdefault(repr(seen), config)
    configs, first = list(distinct.values()), 0
    if watch := launch_watch.current():
        first = watch.config % len(configs)
        watch.config_count = max(watch.config_count, len(configs))

    def run(config: Any) -> Any:
        tuner.best_config = config
        if config.pre_hook:
            config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    *candidates, last = configs[first:] + configs[:first]
    try:
        for config in candidates:
            with contextlib.suppress(StaticAssertError):
                return run(config)
        return run(last)
    finally:
        tuner.nargs = None


_PATCHES = PatchSet([Patch("triton.runtime.autotuner:Autotuner.run", lambda _: _run_one_config)])


def install() -> None:
    if _PATCHES.installed:
        return
    _PATCHES.install()
    programs.install()
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9's default, less its warning
    # With a "cpu" backend, torch takes Triton to be usable.
    backends["cpu"] = Backend(_CpuBackend, _Driver)
    triton.runtime.driver.set_active(_Driver())
    torch.utils._triton.has_triton.cache_clear()
    # Dynamo and Inductor know a user's kernel by this class.
    InterpretedFunction.__bases__ = (_JitState, JITFunction)
