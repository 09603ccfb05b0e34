"""How much memory one check may take when ACCCHECK_MAX_MEMORY is not set."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from .byte_sizes import parse_cap
from .errors import SettingError
from .interrupts import ignoring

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
        return host_cap()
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
