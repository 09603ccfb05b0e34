"""Keeps our own compilations apart from the user's."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from torch._functorch import config as functorch_config
from torch._inductor import config

# With these, the ranks of a job talk to each other as they compile. Not every torch has them all.
_COLLECTIVE_SETTINGS = (
    (config, "reorder_for_compute_comm_overlap"),
    (config, "distributed_max_autotune_gemm"),
    (config, "aten_distributed_optimizations.enable_overlap_scheduling"),
    (config, "aten_distributed_optimizations.spmd_check"),
    (functorch_config, "_sync_decision_cross_ranks"),
    (functorch_config, "_sync_cache_decision_cross_ranks"),
)

_compiling = contextvars.ContextVar("acccheck_compiling", default=False)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For our own compilations: `compile_fx` is torch's, and waits for no other rank."""
    with unhooked(), contextlib.ExitStack() as stack:
        for module, name in _COLLECTIVE_SETTINGS:
            if name in module._config:
                stack.enter_context(module.patch(name, False))
        yield


@contextlib.contextmanager
def unhooked() -> Iterator[None]:
    token = _compiling.set(True)
    try:
        yield
    finally:
        _compiling.reset(token)


def is_unhooked() -> bool:
    """Whether `compile_fx` is to pass this thread's calls straight to torch."""
    return _compiling.get()
