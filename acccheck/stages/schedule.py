"""Which calls of a graph are checked: the first, and a few that differ from all before them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .outcome import sharing_storage

# Of each kind. A decoding loop has a new size at every call, and must not be checked for ever.
PATTERNS = 8
# Calls whose inputs are kept for a backward pass, until one of them has one.
BACKWARD_ATTEMPTS = 16


@dataclass
class Schedule:
    calls: int = 0
    closed: bool = False  # nothing can change what made the graph be skipped
    written: frozenset[str] = frozenset()  # by the graph; overlap matters only if some input is
    backward_attempts: int = 0  # left
    failures: dict[Hashable, Any] = field(default_factory=dict)  # by what they repeat
    _scalars: set[Hashable] = field(default_factory=set)
    _overlaps: set[Hashable] = field(default_factory=set)
    _scalar_names: list[str] | None = None

    def is_new(self, inputs: Mapping[str, Any]) -> bool:
        """Whether these inputs have a pattern that is to be checked. It then counts as seen."""
        if self._scalar_names is None:
            self._scalar_names = [name for name, value in inputs.items() if _is_scalar(value)]
        new = False
        if len(self._scalars) < PATTERNS:
            new |= _add(self._scalars, tuple(_number(inputs[n]) for n in self._scalar_names))
        if (self.written or not self._overlaps) and len(self._overlaps) < PATTERNS:
            new |= _add(self._overlaps, _overlap_pattern(inputs))
        if new:
            self.backward_attempts = BACKWARD_ATTEMPTS
        return new


def _add(seen: set[Hashable], pattern: Hashable) -> bool:
    count = len(seen)
    seen.add(pattern)
    return len(seen) > count


def _is_scalar(value: Any) -> bool:
    """Dynamo passes sizes and ints as they are, and a float as a float64 tensor on the CPU."""
    if not isinstance(value, Tensor):
        return isinstance(value, (int, float))
    return (
        type(value) is Tensor and value.is_cpu and not value.dim() and value.dtype == torch.double
    )


def _number(value: Any) -> str:
    return repr(value.item() if isinstance(value, Tensor) else value)


def _overlap_pattern(inputs: Mapping[str, Any]) -> Hashable:
    plain = {k: v for k, v in inputs.items() if type(v) in (Tensor, torch.nn.Parameter)}
    return tuple(
        tuple((name, plain[name].data_ptr() - plain[names[0]].data_ptr()) for name in names)
        for names in sharing_storage(plain)
    )
