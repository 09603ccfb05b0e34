"""Torch's flags that let float32 ops compute in TF32 or bfloat16. A dump must keep them.

The older switches, such as `allow_tf32` and `set_float32_matmul_precision`, set these flags too.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping

import torch

# Each flag below `torch.backends`, with the values that mean its default.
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
