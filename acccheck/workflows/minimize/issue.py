"""`issue.md`: a report for PyTorch's tracker, under the headings of its torch.compile form."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator, Sequence

import torch

from ...base.log import printable
from ...base.version import __version__
from .starts import FailureCase

# Variables with these prefixes steer the compiler; those that hold paths stay private.
_STEERING = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "ATEN_CPU_CAPABILITY")
_INCIDENTAL = ("CACHE", "THREADS", "DIR", "PATH")


def with_repro(
    case: FailureCase, summary: str, script: str, message: str, notes: Sequence[str]
) -> str:
    """The report for a bug that a small script shows."""
    return _page(
        case,
        [
            f"`torch.compile` and eager disagree by more than rounding: {printable(summary)}. "
            "The script exits 1 on the bug and 0 once it is fixed.",
            _fenced(script, "python"),
            *notes,
        ],
        message,
    )


def with_replay(case: FailureCase) -> str:
    """The report for a bug that no small script shows, which refers to the dump's `replay.py`."""
    said = (
        "`torch.compile` and eager disagree by more than rounding, but only with the program "
        "around it: compiled by themselves, the same ops are right. The attached folder replays "
        "it with nothing but torch. Its snapshots hold the real inputs, weights included."
    )
    command = _fenced(f"python replay.py {printable(case.snapshot.name)}", "sh")
    return _page(case, [said, command], "")


def _page(case: FailureCase, description: Sequence[str], message: str) -> str:
    options = [f"{key} = {value!r}" for key, value in case.options.items()] + list(_variables())
    sections = [
        f"# [inductor] Wrong result under torch.compile, from {printable(case.title)}",
        "### Describe the bug",
        *description,
        " ".join(map(printable, case.findings)),
        *(["### Error logs", _fenced(f"AssertionError: {message}")] if message else []),
        "### Versions",
        _fenced("\n".join(_versions(case.device))),
        "Settings that were not at their defaults:" + ("" if options else " none."),
        *([_fenced("\n".join(map(printable, options)))] if options else []),
        f"Found and minimized with acccheck {__version__}.",
    ]
    return "\n\n".join(sections) + "\n"


def _versions(device: str) -> Iterator[str]:
    yield f"torch: {torch.__version__} ({torch.version.git_version[:12]})"
    for package in ("triton", "pytorch-triton"):
        for found in importlib.metadata.distributions(name=package):
            yield f"{package}: {found.version}"
    yield f"Python: {platform.python_version()}"
    yield f"OS: {platform.platform()}"
    yield f"CPU: {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    if device == "cuda":
        device += f" ({torch.cuda.get_device_name()}, CUDA {torch.version.cuda})"
    yield f"Device: {device}"


def _variables() -> Iterator[str]:
    for name, value in sorted(os.environ.items()):
        if name.startswith(_STEERING) and not any(word in name for word in _INCIDENTAL):
            yield f"{name}={value}"


def _fenced(text: str, language: str = "") -> str:
    """With a fence longer than any run of backticks inside."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
