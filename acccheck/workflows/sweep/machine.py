"""The torch and device under test, and the environment of the processes that test them."""

from __future__ import annotations

import importlib.metadata
import os
from typing import Any

import torch

from ...base.errors import InputError
from ...base.version import __version__

# Variables that can change an outcome, and so must be the same when a sweep resumes.
_VERDICT_VARIABLES = ("ACCCHECK_TOLERANCE", "ACCCHECK_STAGES")


def choose_device(asked: str | None, interpret: bool) -> torch.device:
    if asked is None:
        return torch.device("cuda" if torch.cuda.is_available() and not interpret else "cpu")
    kind, colon, number = asked.strip().lower().partition(":")
    if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
        raise InputError(f"--device {asked!r} is not understood: it takes cpu, cuda or cuda:N")
    if kind == "cpu":
        return torch.device(kind)
    if interpret:
        raise InputError("the interpreter runs on the CPU; drop --device or the interpreter")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {asked}: this torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(kind + colon + number)


def backend(device: torch.device, interpret: bool) -> str:
    return "interpreter" if interpret else "cpp" if device.type == "cpu" else "cuda"


def describe(device: torch.device, interpret: bool) -> dict[str, Any]:
    """What the outcomes depend on. A sweep resumes only if all of it is unchanged."""
    on_cpu = device.type == "cpu"
    return {
        "backend": backend(device, interpret),
        "hardware": torch.backends.cpu.get_cpu_capability()
        if on_cpu
        else torch.cuda.get_device_name(device),
        "torch": str(torch.__version__),
        "triton": _triton_version() if interpret or not on_cpu else None,
        "acccheck": __version__,
        **{name: os.environ[name] for name in _VERDICT_VARIABLES if os.environ.get(name)},
    }


def worker_environment(interpret: bool, jobs: int) -> dict[str, str]:
    """The workers share the cores, unless the user has said how many threads to use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = str(max(1, (cores or 1) // jobs))
    threads = {"OMP_NUM_THREADS": share, "TORCHINDUCTOR_COMPILE_THREADS": share} if jobs > 1 else {}
    return {**threads, **os.environ, "ACCCHECK": "0", "ACCCHECK_INTERPRET": str(int(interpret))}


def _triton_version() -> str | None:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None
