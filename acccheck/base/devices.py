"""What acccheck asks of a device, whichever kind torch was built for.

That is its streams, how much of its memory one check may take, and torch's flags that let float32
ops compute in TF32 or bfloat16.
"""

from __future__ import annotations

import functools
import operator
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from .errors import SettingError, ignoring
from .parsing import parse_cap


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
    ask = getattr(_accelerator(), "is_current_stream_capturing", None)
    return ask is not None and is_in_use() and ask()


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


# The ranks and data loaders of a job share the host, and each would see the same free memory.
HOST_CAP = 4 * 2**30
# What is free at a job's first call says nothing of its peak, and a comparison holds its copies
# while the job grows. So it starts with this share of the device, and see `crowds_the_job`.
_HELD = 1 / 12
# vLLM gives its KV cache what the peak of its first call leaves over, our memory included.
_IN_VLLM = 1 / 64
# For cgroups v2 and v1: where they are mounted, the files of the limit and of the usage, and the
# entry of memory.stat for the page cache that the kernel gives back before it kills a process.
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)


def cap_from_environment(device: torch.device | str) -> int:
    """For the commands that work on a dump, which have no other settings."""
    text = os.environ.get("ACCCHECK_MAX_MEMORY", "")
    try:
        cap = parse_cap(text)
    except ValueError:
        takes = "it takes a size with its unit, such as 8GB"
        raise SettingError(f"ACCCHECK_MAX_MEMORY={text!r} is not understood: {takes}") from None
    return default_cap(device) if cap is None else cap


def default_cap(device: torch.device | str, *, held: bool = False) -> int:
    """Half of what the device has free now. The other half is left for the program to grow.

    `held` is for memory that stays taken while the program runs on.
    """
    if not _has_own_memory(device := torch.device(device)):
        return _host_cap_during(int(time.monotonic()))
    with ignoring(RuntimeError):  # a backend outside PyTorch need not implement it
        free, total = _free_and_total(device)
        share = _IN_VLLM if "vllm" in sys.modules else _HELD if held else 1
        return min(free // 2, int(total * share))
    return HOST_CAP


def crowds_the_job(device: torch.device, cap: int) -> bool:
    """Whether a comparison with this cap must give its memory back, as the job has grown.

    Before it is next asked, its log may take another third of the cap, and the job as much again.
    """
    if _has_own_memory(device):
        with ignoring(RuntimeError):
            free, total = _free_and_total(device)
            return free < min(cap, total * _HELD) * 3 / 4
    return False


def _has_own_memory(device: torch.device) -> bool:
    """Apple's GPU has no memory but the host's."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device.type == accelerator.type != "mps"


def _free_and_total(device: torch.device) -> tuple[int, int]:
    free, total = torch.accelerator.get_memory_info(device)
    reserved = torch.accelerator.memory_reserved(device)
    return free + reserved - torch.accelerator.memory_allocated(device), total


@functools.lru_cache(maxsize=1)
def _host_cap_during(second: int) -> int:
    """Reading the system's files takes longer than a small model's call."""
    return host_cap()


def host_cap(root: Path = Path("/")) -> int:
    """Half of what the machine and every enclosing container have left, and at most HOST_CAP."""
    available = re.findall(r"^MemAvailable:\s*(\d+) kB", _text(root / "proc/meminfo"), re.M)
    left = [*(int(kilobytes) * 1024 for kilobytes in available), *_left_in_cgroups(root)]
    return min([HOST_CAP, *(max(0, size) // 2 for size in left)])


def main_device(values: Iterable[Any]) -> torch.device:
    """Where the work on these values is done: a graph on a GPU may take scalars on the CPU."""
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """Docker sets its limit on the root group that a process sees, and Slurm on a group below."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache_entry = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for group in (root / mount / name for name in (own, *own.parents)):
            limit, usage = _text(group / limit_file).strip(), _text(group / usage_file).strip()
            if limit.isdigit() and usage.isdigit():
                cache = re.findall(rf"^{cache_entry} (\d+)", _text(group / "memory.stat"), re.M)
                yield int(limit) - int(usage) + sum(map(int, cache))


def _text(path: Path) -> str:
    """Empty where the system has no such file."""
    with ignoring(OSError):
        return path.read_text()
    return ""


# Each flag below `torch.backends`, with the values that mean its default. The older switches, such
# as `allow_tf32` and `set_float32_matmul_precision`, set these too.
_FULL = ("none", "ieee")
_FLAGS = {
    "cuda.matmul": _FULL,
    "cudnn.conv": ("tf32",),
    "cudnn.rnn": ("tf32",),
    "mkldnn.matmul": _FULL,
    "mkldnn.conv": _FULL,
    "mkldnn.rnn": _FULL,
}


def changed_flags() -> dict[str, str]:
    now = {name: operator.attrgetter(name)(torch.backends).fp32_precision for name in _FLAGS}
    return {name: value for name, value in now.items() if value not in _FLAGS[name]}


def set_flags(flags: Mapping[str, str]) -> None:
    for name, value in _known(flags):
        operator.attrgetter(name)(torch.backends).fp32_precision = value


def statements(flags: Mapping[str, str]) -> list[str]:
    """The lines of a script that set these flags."""
    return [f"torch.backends.{name}.fp32_precision = {value!r}" for name, value in _known(flags)]


def _known(flags: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    return ((name, flags[name]) for name in _FLAGS if name in flags)
