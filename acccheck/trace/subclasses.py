"""Tensor subclasses that wrap plain tensors, such as DTensor and torchao's quantized weights.

AOTAutograd takes such a tensor apart before Inductor sees it. The whole-graph check does the same:
it copies, records and compares the plain tensors inside.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


@dataclass(frozen=True)
class Shell:
    """What a subclass is without its tensors. It can be put round others of the same sizes."""

    kind: Any
    parts: dict[str, Shell | None]  # by attribute; None for a plain tensor
    context: Any
    size: torch.Size
    stride: tuple[int, ...]
    # What is listed among its tensors and is none, such as a device mesh.
    others: dict[str, Any]

    @classmethod
    def of(cls, tensor: Any) -> Shell | None:
        if not is_wrapper(tensor := awaited(tensor)):
            return None
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        parts = {k: cls.of(v) for k, v in inner.items() if isinstance(v, Tensor)}
        others = {k: v for k, v in inner.items() if k not in parts}
        return cls(type(tensor), parts, context, tensor.size(), tensor.stride(), others)

    def around(self, name: str, values: Mapping[str, Any]) -> Tensor:
        """Rebuilds the tensor that `flattened` took apart under this name."""
        inner = {
            attribute: part.around(_joined(name, attribute), values)
            if part
            else values[_joined(name, attribute)]
            for attribute, part in self.parts.items()
        }
        return self.kind.__tensor_unflatten__(  # type: ignore[no-any-return]
            inner | self.others, self.context, self.size, self.stride
        )


def is_wrapper(value: Any) -> bool:
    return is_traceable_wrapper_subclass(value) and not value.is_nested  # type: ignore[attr-defined]


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same values, with each subclass replaced by its plain tensors, as `x__local_tensor`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if is_wrapper(value := awaited(value)):
            inner = {_joined(name, a): getattr(value, a) for a in value.__tensor_flatten__()[0]}
            flat |= flattened({k: v for k, v in inner.items() if isinstance(v, Tensor)})
        else:
            flat[name] = value
    return flat


def awaited(value: Any) -> Any:
    """The result of a collective may come wrapped, in eager or compiled code, until it is used."""
    return value.trigger_wait() if type(value).__name__ == "AsyncCollectiveTensor" else value


def _joined(name: str, attribute: str) -> str:
    return f"{name}__{attribute.lstrip('_')}"
