"""ACCCHECK_INTERPRET=1: Inductor gives CPU tensors Triton kernels, and the interpreter runs them.

Graphs compiled so are cached apart from others, as `cpu_backend` is part of every graph's key.
Nothing is timed, so nothing enters the autotuning caches.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.utils._triton
import triton
from torch._dynamo.device_interface import CpuDeviceProperties
from torch._inductor import config
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from triton.backends import Backend, backends
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, KernelInterface

from .. import interpreter
from ..base.patching import Patch, PatchSet
from ..replay import launcher

_Function = Callable[..., Any]

# Elements per block. From here on numpy's work outweighs Python's, and temporaries leave the cache.
_BLOCK_ELEMENTS = 2**16
# Grids on which Inductor's kernels are right for any block sizes. The others (split scans, combo
# kernels, cooperative and mix-order reductions) tie them to a workspace or to each other.
_FREE_GRIDS = ("Grid1D", "Grid2D", "Grid2DWithYZOverflow", "Grid3D")
_BLOCK_CONSTRAINTS = ("tma_min_block_sizes", "min_xblock", "min_rblock", "strict_reduction_rblock")
# Inductor splits reductions by the number of processors, which would be this machine's cores. A
# fixed number gives the same kernels everywhere, and this one lets cooperative reductions split.
_PROCESSORS = 8
# Dynamo finds what a user's kernel writes from its Triton IR, which is built for a GPU: an H100.
_SOME_GPU = GPUTarget("cuda", 90, 32)
_FUSION_BY_TIMING = next(
    name
    for name in ("benchmark_template_fusion", "benchmark_epilogue_fusion")  # newest first
    if name in config._config
)
_SETTINGS = {
    "cpu_backend": "triton",
    "compile_threads": 1,
    _FUSION_BY_TIMING: False,
}


class _Driver:
    """As much of a Triton driver as tracing and launching a user's kernel asks for."""

    @staticmethod
    def is_active() -> bool:
        return False

    def get_current_target(self) -> Any:
        return _SOME_GPU

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_benchmarker(self) -> _Function:
        """All configs tie, so `triton.autotune` takes the first."""
        return lambda call, quantiles=None, **_: [0.0] * len(quantiles) if quantiles else 0.0


class _NullBackend:
    """Compiles nothing. Inductor asks it which of a launch's keywords are compiler options."""

    def __init__(self, target: Any) -> None:
        self.parse_options = make_backend(_SOME_GPU).parse_options

    @staticmethod
    def supports_target(target: Any) -> bool:
        return target.backend == "cpu"


def large_blocks(numels: Mapping[str, int], fixed_elements: int = 1) -> dict[str, int]:
    """Block sizes for dimensions such as "x" and "r0_", given their lengths.

    An interpreted operation costs much the same for any block, so they are large. Each is at most
    half its padded dimension, so that offsets between programs and loops' carries still matter.
    """
    room = max(1, _BLOCK_ELEMENTS // fixed_elements)
    blocks = {}
    for prefix in sorted(numels):  # Reductions first.
        half = triton.next_power_of_2(numels[prefix]) // 2
        size = max(1, min(half, room, TRITON_MAX_BLOCK[prefix.upper()]))
        blocks[f"{prefix.upper()}BLOCK"] = size
        room //= size
    return blocks


def _has_free_blocks(autotuner: Any) -> bool:
    meta = autotuner.inductor_meta
    return (
        meta["grid_type"] in _FREE_GRIDS
        and autotuner.size_hints is not None
        and not autotuner.triton_meta.get("native_matmul")
        and not any(meta.get(key) for key in _BLOCK_CONSTRAINTS)
    )


def _resized(autotuner: Any, arguments: Mapping[str, Any]) -> Any:
    resized = copy.copy(autotuner.configs[0])
    prefixes = [p for p in autotuner.size_hints if f"{p.upper()}BLOCK" in resized.kwargs]
    fixed_elements = 1
    for size in re.findall(r"\bR\d_BLOCK: tl.constexpr = (\d+)", autotuner.fn.src):
        fixed_elements *= int(size)
    numels = {prefix: int(arguments[f"{prefix}numel"]) for prefix in prefixes}
    resized.kwargs = {**resized.kwargs, **large_blocks(numels, fixed_elements)}
    return resized


def _run(autotuner: Any, *args: Any, stream: Any = None, benchmark_run: bool = False) -> None:
    kernel = launcher.Launchable(autotuner.fn, autotuner.triton_meta, autotuner.inductor_meta)
    chosen = autotuner.configs[0]
    if _has_free_blocks(autotuner):
        chosen = _resized(autotuner, kernel.bind(args, chosen.kwargs))
    autotuner.configs = [chosen]
    kernel.interpret(args, launcher.config_as_data(chosen))


def _first_template(select: _Function) -> _Function:
    """Inductor times nothing when it has one choice."""
    from torch._inductor.select_algorithm import TritonTemplateCaller

    def call(cache: Any, name: str, choices: list[Any], *args: Any, **kwargs: Any) -> Any:
        templates = [choice for choice in choices if isinstance(choice, TritonTemplateCaller)]
        return select(cache, name, templates[:1] or choices, *args, **kwargs)

    return call


def _first_member(run: _Function) -> _Function:
    def call(multi_kernel: Any, *args: Any, **kwargs: Any) -> Any:
        multi_kernel.picked_kernel = 0
        return run(multi_kernel, *args, **kwargs)

    return call


def _unless_donated(is_unspec_arg: _Function) -> _Function:
    """Inductor passes a 0-d CPU input by value, even where the kernel writes its result there.

    Such a kernel does not compile. On a GPU a donated buffer is on the device, and so is a pointer.
    """
    from torch._inductor.ir import DonatedBuffer

    def call(graph: Any, name: str) -> bool:
        donated = isinstance(graph.graph_inputs_original.get(name), DonatedBuffer)
        return is_unspec_arg(graph, name) and not donated

    return call


class _JitState(KernelInterface):
    """Gives an interpreted function the state of a JITFunction when that is first asked for."""

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        if name.startswith("__") or "params" in state or "kwargs" not in state:
            raise AttributeError(name)
        for key, value in vars(JITFunction(self.fn, **self.kwargs)).items():
            state.setdefault(key, value)
        return getattr(self, name)


_PATCHES = PatchSet(
    [
        Patch(
            "torch._dynamo.device_interface:CpuInterface.Worker.get_device_properties",
            lambda _: staticmethod(lambda device=None: CpuDeviceProperties(_PROCESSORS)),
        ),
        Patch("torch.utils._triton:triton_hash_with_backend", lambda _: lambda: "INTERPRETER"),
        Patch("torch._inductor.runtime.triton_heuristics:CachingAutotuner.run", lambda _: _run),
        Patch("torch._inductor.select_algorithm:AlgorithmSelectorCache.__call__", _first_template),
        Patch("torch._inductor.codegen.multi_kernel:MultiKernelCall.run", _first_member),
        Patch("torch._inductor.graph:GraphLowering.is_unspec_arg", _unless_donated),
    ]
)


def install() -> None:
    """Call before anything is compiled. Triton may have been imported already."""
    if _PATCHES.installed:
        return
    _PATCHES.install()
    interpreter.install()
    # Inductor reads this, and then loads kernels without compiling them.
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9's default, less its warning
    for name, value in _SETTINGS.items():
        config._config[name].default = value  # An assignment may hold for this thread alone.
        setattr(config, name, value)
    # With a "cpu" backend, torch takes Triton to be usable.
    backends["cpu"] = Backend(_NullBackend, _Driver)
    triton.runtime.driver.set_active(_Driver())
    torch.utils._triton.has_triton.cache_clear()
    # Dynamo and Inductor know a user's kernel by this class.
    InterpretedFunction.__bases__ = (_JitState, JITFunction)
