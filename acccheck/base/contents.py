"""Walks a model, its arguments or its results, and names each object by its path."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import logging
import os
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

_SEQUENCES = (list, tuple, collections.deque)
_CLOSED = (
    *(torch.Tensor, torch.fx.Graph, torch.fx.Node, logging.Logger),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch.library.CustomOpDef),
    *(type, types.ModuleType, types.FunctionType),
)
# Where code that is not the user's own lies: Python's, the installed packages', and fx's.
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(torch.__file__),
    *("<frozen", "<eval_with_key"),
)
_BY_CODE, _PRIVATE = ".<", re.compile(r"\._(?!_)")
_MEMBERS = ("_parameters", "_buffers", "_modules")
_MODULES_OWN = frozenset(vars(torch.nn.Module())) - {"training"}

Children = list[tuple[str, Any]]  # each with the step that leads to it, such as `.weight`


def contents(
    roots: Mapping[str, Any],
    *,
    into_code: bool = False,
    amend: Callable[[Any, Children], Children] = lambda _, children: children,
) -> Iterator[tuple[str, Any]]:
    """Yields every object under the roots with its path, such as `model.layers[0].weight`.

    Containers are yielded too, and each is entered only where it is first met. `into_code` goes on
    through the user's own functions and classes, to their closures and the globals that they name.
    `amend` is given each object with its children, and returns those to go on to.
    """
    entered: dict[int, Any] = {}
    stack = list(reversed(list(roots.items())))
    while stack:
        path, value = stack.pop()
        yield path, value
        if id(value) not in entered:
            entered[id(value)] = value
            children = [*_children(value), *(_reached_by_code(value) if into_code else ())]
            if _BY_CODE in path and not is_users_class(type(value)):
                # What a library keeps to itself, such as a cache, is not the program's state.
                children = [pair for pair in children if not _PRIVATE.match(pair[0])]
            stack += reversed([(path + step, child) for step, child in amend(value, children)])


def fact(value: Any) -> Any:
    """What two runs must agree on about a value that is no tensor; None if nothing."""
    if isinstance(value, (bool, int, float, complex, str, bytes, torch.dtype, torch.Size)):
        return value
    if isinstance(value, dict):
        return f"the keys {', '.join(_key(key, at) for at, key in enumerate(value))}"
    if isinstance(value, (set, frozenset)):
        return f"{len(value)} items: {sorted(repr(x) for x in value if isinstance(x, (str, int)))}"
    if isinstance(value, _SEQUENCES):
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


def _reached_by_code(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.MethodType):
        yield ".__func__", value.__func__
    elif isinstance(value, types.FunctionType):
        if is_users_file(value.__code__.co_filename):
            yield from _reached_by_function(value)
        elif hasattr(value, "__wrapped__"):
            yield "", value.__wrapped__
    elif isinstance(value, type):
        if is_users_class(value):
            yield from ((f".{base.__name__}", base) for base in value.__bases__)
            for name, member in vars(value).items():
                member = getattr(member, "__func__", member)  # of a static or a class method
                if isinstance(member, types.FunctionType) or not name.startswith("__"):
                    yield f".{name}", member
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # it is empty
            yield "", value.cell_contents
    elif is_users_class(type(value)):
        yield ".__class__", type(value)


def _reached_by_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield from ((f".<{name}>", cell) for name, cell in cells)
    for name in global_names(function):
        yield f".<{name}>", function.__globals__[name]
    yield ".__defaults__", function.__defaults__


def global_names(function: types.FunctionType) -> list[str]:
    """The globals that the function or those inside it may use. Empty for a library's."""
    names = _names_in(function.__code__) if is_users_file(function.__code__.co_filename) else ()
    return [name for name in names if name in function.__globals__ and not name.startswith("__")]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    own = (op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL"))
    return tuple(dict.fromkeys([*own, *(name for names in inner for name in names)]))


def is_users_file(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    return is_users_file(str(file)) if file else module is None or kind.__module__ == "__main__"


def _key(key: Any, position: int) -> str:
    """An optimizer keys its state by tensors, which differ from copy to copy."""
    return repr(key) if isinstance(key, (str, int)) else f"#{position}"
