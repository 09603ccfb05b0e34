"""Converts Dynamo's graph to `Op`s, whose Python text needs nothing but torch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.graph import magic_methods
from torch.fx.node import _get_qualified_name

from ..plan import Op
from ..trace import printer
from ..trace.printer import Unprintable
from .user_code import origin

# Keywords that Dynamo adds to control flow by itself, and refuses to be given.
_DERIVED = ("mutated_arg_indices",)
_MODULES = ("torch", "math", "operator")


def graph_as_ops(module: fx.GraphModule) -> tuple[tuple[Op, ...], tuple[str, ...], tuple[str, ...]]:
    """Returns the ops, the names of the outputs, and a `def` for each subgraph.

    Raises `Unprintable` if the graph holds something that a script could not get from torch.
    """
    outputs = tuple(node.name for node in module.graph.output_node().all_input_nodes)
    return tuple(_ops(module)), outputs, tuple(dict.fromkeys(_subgraphs(module)))


def _ops(module: fx.GraphModule) -> Iterator[Op]:
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            uses = tuple(used.name for used in node.all_input_nodes if used.op != "get_attr")
            target = getattr(node.target, "__name__", str(node.target))
            yield Op(node.name, _call(node), target, uses, *origin(node))


def _subgraphs(module: fx.GraphModule) -> Iterator[str]:
    for node in module.graph.find_nodes(op="get_attr"):
        inner = operator.attrgetter(node.target)(module)
        if not isinstance(inner, fx.GraphModule):
            raise Unprintable(f"an attribute of type {type(inner).__name__}")
        yield from _subgraphs(inner)
        parameters = [given.name for given in inner.graph.find_nodes(op="placeholder")]
        body = [
            op.call if op.target == "setitem" else f"{op.name} = {op.call}" for op in _ops(inner)
        ]
        result = _literal(inner.graph.output_node().args[0])
        yield printer.definition(_literal(node), parameters, [*body, f"return {result}"])


def _call(node: fx.Node) -> str:
    target: Any = node.target
    arguments = [_literal(argument) for argument in node.args]
    if target is operator.getitem or target is operator.setitem:
        place = f"{arguments[0]}[{_subscript(node.args[1])}]"
        return place if target is operator.getitem else f"{place} = {arguments[2]}"
    if target is getattr and str(node.args[1]).isidentifier():
        return f"{arguments[0]}.{node.args[1]}"
    name = getattr(target, "__name__", "")
    if getattr(target, "__module__", "") == "_operator" and name in magic_methods:
        return magic_methods[name].format(*(f"({text})" for text in arguments))
    kwargs = {key: value for key, value in node.kwargs.items() if key not in _DERIVED}
    if node.op == "call_method":
        return printer.call(f"{arguments[0]}.{target}", node.args[1:], kwargs, _special)
    return printer.call(_function(target), node.args, kwargs, _special)


def _function(target: Any) -> str:
    if not (own_name := getattr(target, "__name__", None)):
        raise Unprintable(f"a call of {type(target).__name__}")
    for prefix, module in (("torch", torch), ("torch.nn.functional", torch.nn.functional)):
        if vars(module).get(own_name) is target:
            return f"{prefix}.{own_name}"
    name = _get_qualified_name(target).removeprefix("_")
    root, *path = name.split(".")
    if root == "builtins" or not path:
        return name.removeprefix("builtins.")
    if root not in _MODULES or functools.reduce(_attribute, path, __import__(root)) is None:
        raise Unprintable(f"a call of {name}")
    return name


def _attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def _subscript(index: Any) -> str:
    if isinstance(index, tuple) and len(index) > 1:
        return ", ".join(map(_subscript, index))
    if not isinstance(index, slice):
        return _literal(index)
    parts = ("" if n is None else _literal(n) for n in (index.start, index.stop, index.step))
    return ":".join(parts).removesuffix(":")


def _literal(value: Any) -> str:
    return printer.literal(value, _special)


def _special(value: Any) -> str | None:
    """Unlike an ATen op, a Python function may tell a tuple from a list, and may take a slice."""
    if isinstance(value, fx.Node):
        # Dynamo fails on a global that has the very name that it would give to a subgraph.
        return value.name.replace("_", "") if value.op == "get_attr" else value.name
    if isinstance(value, tuple):
        return f"({''.join(f'{_literal(item)}, ' for item in value)})"
    if isinstance(value, slice):
        return f"slice{_literal((value.start, value.stop, value.step))}"
    if isinstance(value, torch.device):
        return repr("cpu") if value.type == "cpu" else "DEVICE"
    return "..." if value is Ellipsis else None
