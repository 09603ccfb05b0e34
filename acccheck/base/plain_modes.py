"""Keeping our own tensor work apart from the modes that the user's program runs under."""

from __future__ import annotations

import contextlib

import torch
from torch.utils._python_dispatch import _disable_current_modes


def isolated() -> contextlib.ExitStack:
    """No grad, no autocast, and no function or dispatch mode. CUDA graph warm-up sets both."""
    stack = contextlib.ExitStack()
    if torch.is_grad_enabled():
        stack.enter_context(torch.no_grad())
    if torch._C._is_any_autocast_enabled():
        stack.enter_context(torch._C._DisableAutocast())
    if torch._C._len_torch_function_stack():
        stack.enter_context(torch._C.DisableTorchFunction())
    if torch._C._len_torch_dispatch_stack():
        stack.enter_context(_disable_current_modes())
    return stack


def is_isolated() -> bool:
    """Whether `isolated` has nothing to turn off, as in nearly every call of a wrapper."""
    return not (
        torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
    )


def like_a_kernel() -> contextlib.AbstractContextManager[object]:
    """For writing to the wrapper's buffers without autograd's version counters noticing."""
    return torch._C._AutoDispatchBelowADInplaceOrView()  # type: ignore[return-value]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def wait_for(device: str) -> None:
    """Returns when the kernels launched so far have ended, and raises if one of them crashed."""
    if device.startswith("cuda"):
        torch.cuda.current_stream(device).synchronize()
