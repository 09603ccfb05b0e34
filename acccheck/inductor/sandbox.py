"""Compiles inside the user's process, and leaves no trace there.

After a failure we compile again, to find the guilty pass (`stage_compiler`) or op (`probing`). The
user's own compilations must not notice: not in their caches, counters, graph numbers or random
numbers, and not on the other ranks.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch._inductor import config, metrics
from torch._inductor.codecache import PyCodeCache
from torch.overrides import TorchFunctionMode

from ..base.errors import calling_thread
from ..base.isolation import stop_if_abandoned
from ..base.patching import Patch, PatchSet

# Not every torch has all of these.
_INDUCTOR_OFF = (
    *("fx_graph_cache", "fx_graph_remote_cache", "triton.cudagraphs", "trace.enabled"),
    "freezing",  # it makes constants of the parameters, and may discard them
    # With these, the ranks of a job talk to each other as they compile.
    *("reorder_for_compute_comm_overlap", "distributed_max_autotune_gemm"),
    "aten_distributed_optimizations.enable_overlap_scheduling",
    "aten_distributed_optimizations.spmd_check",
)
_FUNCTORCH_OFF = (
    *("enable_autograd_cache", "enable_remote_autograd_cache"),
    *("force_autograd_cache", "bundled_autograd_cache"),
    *("_sync_decision_cross_ranks", "_sync_cache_decision_cross_ranks"),
)
# They number the user's next graphs.
_GRAPH_COUNTERS = (
    "torch._functorch.aot_autograd:AOT_COUNTER",
    "torch._inductor.compile_fx:_graph_counter",
    "torch._inductor.graph:_post_grad_graph_counter",
)
# AOTAutograd and Inductor put the default generators back as they finish, through these. Another
# thread that drew numbers meanwhile, such as a data loader's, would get the same ones again.
_REWINDS = ("torch.random:set_rng_state", "torch.cuda:set_rng_state", "torch.xpu:set_rng_state")

_unhooked = contextvars.ContextVar("acccheck_unhooked", default=False)
is_unhooked = _unhooked.get


@contextlib.contextmanager
def sandbox(
    inductor: Mapping[str, Any], functorch: Mapping[str, Any], *, wait_seconds: float = 0
) -> Iterator[None]:
    """Inside, `compile_fx` is torch's own, and compiles with these settings of the two configs.

    Raises TimeoutError if another thread is still compiling after `wait_seconds`. That thread may
    be waiting for this one, so we cannot wait for ever.
    """
    patches = [Patch(name, lambda _: itertools.count(), optional=True) for name in _GRAPH_COUNTERS]
    patches += [Patch(name, _not_on_this_thread, optional=True) for name in _REWINDS]
    with (
        _compile_lock(wait_seconds),
        _statistics_kept(),
        PatchSet(patches),
        _patched(config, {**inductor, **dict.fromkeys(_INDUCTOR_OFF, False)}),
        _patched(functorch_config, {**functorch, **dict.fromkeys(_FUNCTORCH_OFF, False)}),
        unhooked(),
    ):
        yield


@contextlib.contextmanager
def unhooked() -> Iterator[None]:
    """Inside, our patch of `compile_fx` passes this thread's calls straight to torch."""
    token = _unhooked.set(True)
    try:
        yield
    finally:
        _unhooked.reset(token)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd that `function` takes its inputs as one list."""

    def call(inputs: list[Any]) -> Any:
        return function(inputs)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


@contextlib.contextmanager
def _compile_lock(wait_seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + wait_seconds
    while not compile_lock.acquire(timeout=min(wait_seconds, 0.1)):
        stop_if_abandoned()
        if time.monotonic() >= deadline:
            raise TimeoutError("another compilation is in progress")
    try:
        yield
    finally:
        compile_lock.release()


@contextlib.contextmanager
def _statistics_kept() -> Iterator[None]:
    counted, modules = copy.deepcopy(counters), len(PyCodeCache.modules)
    measured = {k: copy.copy(v) for k, v in vars(metrics).items() if isinstance(v, (int, list))}
    try:
        yield
    finally:
        counters.clear()
        counters.update(counted)
        vars(metrics).update(measured)
        del PyCodeCache.modules[modules:]  # they hold their constants


def _not_on_this_thread(original: Callable[..., None]) -> Callable[..., None]:
    ours = threading.current_thread()
    return lambda *a, **k: None if threading.current_thread() is ours else original(*a, **k)


def _patched(module: Any, wanted: Mapping[str, Any]) -> Any:
    known = {key: value for key, value in wanted.items() if key in module._config}
    return module.patch({k: v for k, v in known.items() if getattr(module, k) is not v})


# State that a serving engine sets only while it compiles, and whether its passes write to it.
_GLOBALS = {
    "vllm.compilation.passes.inductor_pass:_pass_context": True,
    "vllm.config.vllm:_current_vllm_config": False,
}


def snapshot_engine_globals() -> list[Patch]:
    """Patches that bring back the values of this moment, for a later compilation of ours."""
    patches = []
    for target, is_written in _GLOBALS.items():
        module, _, name = target.partition(":")
        if (value := getattr(sys.modules.get(module), name, None)) is not None:
            kept = copy.deepcopy(value) if is_written else value
            patches.append(Patch(target, lambda _, kept=kept: kept))  # type: ignore[misc]
    return patches


class _FromACopy(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = {"generator": torch.default_generator.clone_state()} if func is torch.randint else {}
        return func(*args, **(kwargs or {}), **own)


def _initialize_rng_states(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keeps a graph that we have compiled from drawing on the program's default generator.

    On CUDA, checkpointed draws get generators of their own. AOTAutograd seeds those at a function's
    first call, from the default generator and with every dispatch mode switched off.
    """
    is_programs_own = calling_thread() is threading.current_thread()
    with contextlib.nullcontext() if is_programs_own else _FromACopy():
        return original(*args, **kwargs)


_SEEDING = "torch._functorch._aot_autograd.runtime_wrappers:initialize_rng_states"
PATCH = Patch.around(_SEEDING, _initialize_rng_states, optional=True)
