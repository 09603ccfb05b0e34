"""Walks a model, its arguments or its results, and names each object by its path."""

from __future__ import annotations

import collections
import functools
import logging
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

_SEQUENCES = (list, tuple, collections.deque)
_CLOSED = (
    *(torch.Tensor, torch.fx.Graph, torch.fx.Node, logging.Logger),
    *(type, types.ModuleType, types.FunctionType),
)
_MEMBERS = ("_parameters", "_buffers", "_modules")
_MODULES_OWN = frozenset(vars(torch.nn.Module())) - {"training"}


def contents(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields every object under the roots with its path, such as `model.layers[0].weight`.

    Containers are yielded too, and each is entered only where it is first met.
    """
    entered: dict[int, Any] = {}
    stack = list(reversed(list(roots.items())))
    while stack:
        path, value = stack.pop()
        yield path, value
        if id(value) not in entered:
            entered[id(value)] = value
            stack += reversed([(path + step, child) for step, child in _children(value)])


def fact(value: Any) -> Any:
    """What two runs must agree on about a value that is no tensor; None if nothing."""
    if isinstance(value, (bool, int, float, complex, str, bytes, torch.dtype, torch.Size)):
        return value
    if isinstance(value, (*_SEQUENCES, dict, set, frozenset)):
        return f"{len(value)} items"
    return "None" if value is None else None


def _children(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, _CLOSED):
        return ()
    if isinstance(value, dict):
        return [(f"[{_key(key, at)}]", item) for at, (key, item) in enumerate(value.items())]
    if isinstance(value, _SEQUENCES):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, functools.partial):
        return [("", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, types.MethodType):
        return [("", value.__self__)]
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, torch.nn.Module):
        # A graph module's other attributes describe its code.
        own = {} if isinstance(value, torch.fx.GraphModule) else attributes
        attributes = {name: item for name, item in own.items() if name not in _MODULES_OWN}
        for members in _MEMBERS:
            attributes.update(vars(value).get(members, {}).items())
    return [(f".{name}", item) for name, item in attributes.items()]


def _key(key: Any, position: int) -> str:
    """An optimizer keys its state by tensors, which differ from copy to copy."""
    return repr(key) if isinstance(key, (str, int)) else f"#{position}"
