"""ACCCHECK_INTERPRET=1: Inductor gives CPU tensors Triton kernels, and the interpreter runs them.

Graphs compiled so are cached apart from others, as `cpu_backend` is part of every graph's key.
Nothing is timed, so nothing enters the autotuning caches.
"""

from __future__ import annotations

import copy
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import triton
from torch._dynamo.device_interface import CpuDeviceProperties
from torch._inductor import config, ir
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from torch._inductor.select_algorithm import TritonTemplateCaller

from ..base.patching import Patch, PatchSet
from ..replay import launcher
from . import triton_driver

# Elements per block. From here on numpy's work outweighs Python's, and temporaries leave the cache.
_BLOCK_ELEMENTS = 2**16
# Grids on which Inductor's kernels are right for any block sizes. The others (split scans, combo
# kernels, cooperative and mix-order reductions) tie them to a workspace or to each other.
_FREE_GRIDS = ("Grid1D", "Grid2D", "Grid2DWithYZOverflow", "Grid3D")
_BLOCK_CONSTRAINTS = ("tma_min_block_sizes", "min_xblock", "min_rblock", "strict_reduction_rblock")
_FUSION_BY_TIMING = ("benchmark_template_fusion", "benchmark_epilogue_fusion")  # newest name first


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
    fixed = re.findall(r"\bR\d_BLOCK: tl.constexpr = (\d+)", autotuner.fn.src)
    numels = {prefix: int(arguments[f"{prefix}numel"]) for prefix in prefixes}
    resized.kwargs = {**resized.kwargs, **large_blocks(numels, math.prod(map(int, fixed)))}
    return resized


def _run(autotuner: Any, *args: Any, stream: Any = None, benchmark_run: bool = False) -> None:
    kernel = launcher.Launchable(autotuner.fn, autotuner.triton_meta, autotuner.inductor_meta)
    chosen = autotuner.configs[0]
    if _has_free_blocks(autotuner):
        chosen = _resized(autotuner, kernel.bind(args, chosen.kwargs))
    autotuner.configs = [chosen]
    kernel.interpret(args, launcher.config_as_data(chosen))


def _first_template(select: Any, cache: Any, name: str, choices: Any, *args: Any, **kw: Any) -> Any:
    """Inductor times nothing when it has one choice."""
    templates = [choice for choice in choices if isinstance(choice, TritonTemplateCaller)]
    return select(cache, name, templates[:1] or choices, *args, **kw)


def _first_member(run: Any, multi_kernel: Any, *args: Any, **kwargs: Any) -> Any:
    multi_kernel.picked_kernel = 0
    return run(multi_kernel, *args, **kwargs)


def _unless_donated(is_unspec_arg: Any, graph: Any, name: str) -> bool:
    """Inductor passes a 0-d CPU input by value, even where the kernel writes its result there.

    Such a kernel does not compile. On a GPU a donated buffer is on the device, and so is a pointer.
    """
    donated = isinstance(graph.graph_inputs_original.get(name), ir.DonatedBuffer)
    return is_unspec_arg(graph, name) and not donated


def _properties(device: Any = None) -> Any:
    """Inductor splits reductions by the number of processors: this machine's cores, otherwise."""
    return CpuDeviceProperties(triton_driver.PROCESSORS)


_WORKER = "torch._dynamo.device_interface:CpuInterface.Worker"
_SELECTOR = "torch._inductor.select_algorithm:AlgorithmSelectorCache"
_PATCHES = PatchSet(
    [
        Patch(f"{_WORKER}.get_device_properties", lambda _: staticmethod(_properties)),
        Patch("torch.utils._triton:triton_hash_with_backend", lambda _: lambda: "INTERPRETER"),
        Patch("torch._inductor.runtime.triton_heuristics:CachingAutotuner.run", lambda _: _run),
        Patch.around(f"{_SELECTOR}.__call__", _first_template),
        Patch.around("torch._inductor.codegen.multi_kernel:MultiKernelCall.run", _first_member),
        Patch.around("torch._inductor.graph:GraphLowering.is_unspec_arg", _unless_donated),
    ]
)


def install() -> None:
    """Call before anything is compiled. Triton may have been imported already."""
    if _PATCHES.installed:
        return
    _PATCHES.install()
    triton_driver.install()
    # Inductor reads this, and then loads kernels without compiling them.
    os.environ["TRITON_INTERPRET"] = "1"
    by_timing = next(name for name in _FUSION_BY_TIMING if name in config._config)
    for name, value in {"cpu_backend": "triton", "compile_threads": 1, by_timing: False}.items():
        config._config[name].default = value  # An assignment may hold for this thread alone.
        setattr(config, name, value)
