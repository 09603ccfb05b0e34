"""A small program as data, which dumps store and `acccheck minimize` shrinks."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from . import Op

# The gradients that arrive at the outputs: none, all ones, or rising from 1 to 2.
NO_BACKWARD, ONES, RAMP = "", "ones", "ramp"


@dataclass(frozen=True)
class GraphSpec:
    """A function as a list of ops, with the way in which it is compiled and called.

    Unlike those of a `Slice`, these ops need not be pure: a call may write to a tensor, or be a
    statement such as `x[0] = y`. The fields are stored in `surroundings.json`.
    """

    ops: tuple[Op, ...]
    outputs: tuple[str, ...]
    subgraphs: tuple[str, ...] = ()
    device: str = "cpu"
    interpreted: bool = False  # Triton kernels on the CPU
    options: dict[str, Any] = field(default_factory=dict)
    dynamic: bool = False
    no_grad: bool = False
    autocast: str = ""  # a dtype
    requires_grad: tuple[str, ...] = ()
    backward: str = NO_BACKWARD
    warm: bool = False  # compiled by an earlier call, whose inputs shared no memory
    precision: dict[str, str] = field(default_factory=dict)  # see `base/precision.py`


@dataclass(frozen=True)
class Subject:
    """A `GraphSpec` with the inputs of one call: all that it takes to compile and run it."""

    spec: GraphSpec
    values: dict[str, Any]  # the inputs, which nothing writes to

    def with_spec(self, **changes: Any) -> Subject:
        """A copy with these fields of the spec changed, and the same inputs."""
        return Subject(dataclasses.replace(self.spec, **changes), self.values)
