"""What acccheck asks of a GPU or another accelerator, whichever kind torch was built for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch


@functools.cache
def _accelerator() -> Any:
    """Torch's module for it, such as `torch.cuda`. Asking for it starts no device."""
    device = torch.accelerator.current_accelerator()
    return torch.get_device_module(device) if device else None


def is_in_use() -> bool:
    """Whether the program has started its accelerator. We never start one ourselves."""
    module = _accelerator()
    return hasattr(module, "is_initialized") and module.is_initialized()


def is_capturing() -> bool:
    """Whether a CUDA graph or its like is being captured, which would record any op of ours."""
    if not is_in_use():
        return False
    ask = getattr(_accelerator(), "is_current_stream_capturing", None)
    return ask is not None and ask()


def accelerator_name() -> str | None:
    """The model of the current device, if the program uses one."""
    ask = getattr(_accelerator(), "get_device_name", None)
    return ask() if ask and is_in_use() else None


def has_float64(device: torch.device | str) -> bool:
    return torch.device(device).type != "mps"


def wait_for(device: str) -> None:
    """Returns when the kernels launched so far have ended, and raises if one of them crashed."""
    if device != "cpu":
        torch.accelerator.current_stream(torch.device(device)).synchronize()


def placement(devices: Iterable[torch.device]) -> Callable[[], None]:
    """Gives a function that puts a new thread on the caller's device and on its streams of these.

    A new thread starts on device 0. So the function selects the caller's device and restores
    nothing: going back to device 0 would cost every rank of a job a context there, about 500 MB.
    """
    if not is_in_use():
        return lambda: None
    current = torch.accelerator.current_device_index()
    indices = {d.index for d in devices if d.type not in ("cpu", "meta")} - {None}
    streams = [torch.accelerator.current_stream(index) for index in sorted(indices)]

    def adopt() -> None:
        for stream in streams:
            torch.accelerator.set_stream(stream)
        # Unlike `set_device_index`, it makes no context on a device that has none.
        torch._C._accelerator_maybeExchangeDevice(current)

    return adopt
