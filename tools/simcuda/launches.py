"""Triton kernels on the simulated device. They run in acccheck's interpreter."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .bindings import Graph, device_assert, is_capturing, tensor_on, unseen, untraced
from .library import call

_CPU = torch.device("cpu")


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor on the same memory. Like a kernel's pointer, it does not keep that alive."""
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), _CPU, own.nbytes())
    return tensor_on(storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def _bytes_of(tensor: torch.Tensor) -> int:
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(sizes) * tensor.element_size()


def _on_device(interpret: Callable[..., None]) -> Callable[..., None]:
    from acccheck.interpreter import DeviceAssertError

    @untraced
    def launch(
        kernel: Any, grid: Sequence[int], arguments: Mapping[str, Any], *rest: Any, **options: Any
    ) -> None:
        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        with unseen():
            if not any(x.is_cuda for x in tensors.values()):
                return interpret(kernel, grid, arguments, *rest, **options)
            for name, x in tensors.items():
                if not (x.is_cuda or x.is_pinned() or x.numel() == 0):
                    raise ValueError(
                        f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)"
                    )
            aliases = {name: _alias(x) for name, x in tensors.items()}
        on_host = {**arguments, **aliases}
        del arguments, tensors

        def run() -> None:
            with unseen():
                call("count_launch", sum(map(_bytes_of, aliases.values())))
                try:
                    interpret(kernel, grid, on_host, *rest, **options)
                except DeviceAssertError as error:
                    device_assert(f"{kernel.fn.__name__}: {error}")

        if not is_capturing():
            return run()
        assert Graph.capturing is not None
        Graph.capturing.add_launch(run)
        # The ops that follow need its results to run on. The capture's end takes them back.
        with unseen(), contextlib.suppress(DeviceAssertError):
            for x in aliases.values():
                call(
                    "save_for_capture", x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
                )
            interpret(kernel, grid, on_host, *rest, **options)

    return launch


def install() -> None:
    """Call once Triton has been imported."""
    import triton

    from acccheck import interpreter
    from acccheck.inductor import triton_driver

    triton_driver.install()
    triton.runtime.driver.active.get_active_torch_device = lambda: torch.device("cuda", 0)
    original = interpreter.launch
    launch = _on_device(original)
    for name, module in list(sys.modules.items()):
        if name.startswith(interpreter.__name__) and vars(module).get("launch") is original:
            module.launch = launch  # type: ignore[attr-defined]


def install_in_inductor() -> None:
    """Inductor launches through the interpreter and times nothing. CPU tensors keep C++ kernels."""
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers

    from acccheck.inductor import triton_on_cpu

    # Whether to pad a matmul is decided by timing it.
    settings = {"cpu_backend": config.cpu_backend, "shape_padding": False}
    triton_on_cpu.install()
    for name, value in settings.items():
        config._config[name].default = value  # An assignment may hold for this thread alone.
        setattr(config, name, value)
    triton_helpers.set_driver_to_gpu = lambda: None
