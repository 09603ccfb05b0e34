"""Keeps a graph that acccheck has compiled from drawing on the program's default generator.

On CUDA, checkpointed draws get generators of their own. AOTAutograd seeds those at a function's
first call, from the default generator and with every dispatch mode switched off.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...base.interrupts import calling_thread
from ...base.patching import Patch


class _FromACopy(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = {"generator": torch.default_generator.clone_state()} if func is torch.randint else {}
        return func(*args, **(kwargs or {}), **own)


def _initialize(original: Any) -> Any:
    @functools.wraps(original)
    def initialize_rng_states(*args: Any, **kwargs: Any) -> Any:
        if calling_thread() is threading.current_thread():
            return original(*args, **kwargs)
        with _FromACopy():
            return original(*args, **kwargs)

    return initialize_rng_states


PATCH = Patch(
    "torch._functorch._aot_autograd.runtime_wrappers:initialize_rng_states",
    _initialize,
    optional=True,
)
