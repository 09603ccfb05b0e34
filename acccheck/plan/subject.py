"""The thing that is shrunk: a function of tensors, the way it is compiled, and one call of it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from . import Op

# The gradients that arrive at the outputs: none, all ones, or rising from 1 to 2.
NO_BACKWARD, ONES, RAMP = "", "ones", "ramp"


@dataclass(frozen=True)
class GraphSpec:
    """All but the values. An op's call may change a tensor, and may be a statement."""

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


@dataclass(frozen=True)
class Subject:
    spec: GraphSpec
    values: dict[str, Any]  # the inputs, which nothing writes to

    def with_spec(self, **changes: Any) -> Subject:
        return Subject(dataclasses.replace(self.spec, **changes), self.values)
