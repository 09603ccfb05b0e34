"""Which calls of a graph are checked: the first, and a few that differ from all before them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base.isolation import unobserved
from ..report.records import GraphRecord
from ..trace.graph_outputs import sharing_storage

# Of each kind. A decoding loop has a new size at every call, and must not be checked for ever.
PATTERNS = 8
# Calls whose inputs are kept for a backward pass, until one of them has one.
BACKWARD_ATTEMPTS = 16


@dataclass
class CallSchedule:
    calls: int = 0
    closed: bool = False  # no later call is to be checked
    written: frozenset[str] = frozenset()  # by the graph; overlap matters only if some input is
    backward_attempts: int = 0  # left
    failures: dict[Hashable, Any] = field(default_factory=dict)  # by what they repeat
    # A weak reference to the latest check that waits only for a backward pass.
    waiting: Callable[[], Any] = lambda: None
    wrappers: dict[str, GraphRecord] = field(default_factory=dict)  # forward and backward
    _scalars: set[Hashable] = field(default_factory=set)
    _overlaps: set[Hashable] = field(default_factory=set)
    _scalar_names: list[str] | None = None

    def is_new(self, inputs: Mapping[str, Any], *, by_offset: bool) -> bool:
        """Whether these inputs have a pattern that is to be checked. It then counts as seen.

        `by_offset` is for a graph that can tell where in its storage an input starts.
        """
        first = self._scalar_names is None
        if self._scalar_names is None:
            self._scalar_names = [name for name, value in inputs.items() if _is_scalar(value)]
        scalars = first or (bool(self._scalar_names) and len(self._scalars) < PATTERNS)
        overlaps = first or ((by_offset or bool(self.written)) and len(self._overlaps) < PATTERNS)
        self.closed = not (scalars or overlaps or self.backward_attempts)
        new = scalars and _add(self._scalars, tuple(_number(inputs[n]) for n in self._scalar_names))
        new |= overlaps and _add(self._overlaps, _overlap_pattern(inputs, by_offset))
        if new:
            self.backward_attempts = BACKWARD_ATTEMPTS
        return new


def _add(seen: set[Hashable], pattern: Hashable) -> bool:
    count = len(seen)
    seen.add(pattern)
    return len(seen) > count


def _is_scalar(value: Any) -> bool:
    """Dynamo passes sizes and ints as they are, and a float as a float64 tensor on the CPU."""
    if type(value) is not Tensor:
        return isinstance(value, (int, float))
    return value.is_cpu and not value.dim() and value.dtype == torch.float64


def _number(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    with unobserved():
        return repr(value.item())


def _overlap_pattern(inputs: Mapping[str, Any], by_offset: bool) -> Hashable:
    with torch._C.DisableTorchFunction():
        plain = {
            name: value
            for name, value in inputs.items()
            if type(value) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(value)
        }
        offsets = tuple(value.storage_offset() for value in plain.values()) if by_offset else ()
        # This runs on every call of a graph that writes to an input, and nearly always ends here.
        if len({value.untyped_storage().data_ptr() for value in plain.values()}) == len(plain):
            return offsets
        return offsets, tuple(
            tuple((name, plain[name].storage_offset()) for name in names)
            for names in sharing_storage(plain)
        )
