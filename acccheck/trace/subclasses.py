"""Tensor subclasses that wrap plain tensors, such as DTensor and torchao's quantized weights.

AOTAutograd takes such a tensor apart before Inductor sees it. The whole-graph check does the same:
it copies, records and compares the plain tensors inside.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# A subclass without its tensors. It takes a name and values that `flattened` gave, and puts the
# subclass around them. A plain tensor, or a number, has the shell None.
Shell = Callable[[str, Mapping[str, Any]], Tensor]


def shell_of(tensor: Any) -> Shell | None:
    """It holds none of the tensors, and fits any others of the same sizes."""
    if not is_wrapper(tensor := awaited(tensor)):
        return None
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    shells = {name: shell_of(part) for name, part in inner.items() if isinstance(part, Tensor)}
    others = {name: part for name, part in inner.items() if name not in shells}  # as a device mesh
    kind, size, stride = type(tensor), tensor.size(), tensor.stride()

    def around(name: str, values: Mapping[str, Any]) -> Any:
        parts = {part: rebuilt(_joined(name, part), shells[part], values) for part in shells}
        return kind.__tensor_unflatten__(parts | others, context, size, stride)

    return around


def rebuilt(name: str, shell: Shell | None, values: Mapping[str, Any]) -> Any:
    """The value that `flattened` took apart under this name."""
    return shell(name, values) if shell else values[name]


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
