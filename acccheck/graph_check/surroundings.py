"""Converts Dynamo's graph to `Op`s, whose Python text needs nothing but torch."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.graph import magic_methods
from torch.fx.node import _get_qualified_name

from ..base import devices
from ..base.dump_files import DYNAMO_GRAPH, DYNAMO_INPUTS
from ..base.guard import guard
from ..base.parsing import interpreting
from ..dumps.graph_dump import NO_BACKWARD, ONES, GraphSpec, save
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy
from ..graphs.user_code import origin
from ..plan import Op
from ..report.records import Failure
from ..session.state import Session
from ..snapshot import Snapshot
from ..trace import printer
from ..trace.printer import Unprintable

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


# A kernel's folder gets the model's weights only if they are small beside the default disk cap.
_MAX_BYTES = 256 << 20


def keep(
    session: Session, failures: Sequence[Failure], graph: GraphCopy, call: GraphCall, compiler: Any
) -> None:
    """For the failures of one checked call of a graph. Never raises: the dump is good without."""
    with guard("keeping the graph around a failure"), contextlib.suppress(Unprintable):
        for failure in failures:
            if failure.snapshot and not call.shells and not call.lost:
                with session.writing():
                    _write(session, failure, _recipe(graph, call, compiler), call)


def _write(session: Session, failure: Failure, recipe: GraphSpec, call: GraphCall) -> None:
    path = session.folder.path() / str(failure.snapshot)
    if path.with_name(DYNAMO_GRAPH).exists():
        return
    # The snapshot of a whole graph has the inputs already.
    if failure.level == "kernel" or failure.details.get("excerpt"):
        path = path.with_name(DYNAMO_INPUTS)
        snapshot = Snapshot(failure.graph, failure.invocation, call.arguments, whole_storage=True)
        if snapshot.size > _MAX_BYTES or not session.folder.reserve(snapshot.size):
            return
        snapshot.save(path)
    save(recipe, path, tuple(call.arguments))


def _recipe(graph: GraphCopy, call: GraphCall, compiler: Any) -> GraphSpec:
    device = next((device.type for device in call.devices if device.type != "cpu"), "cpu")
    with_grad = call.leaves | call.interior if call.grad_enabled else ()
    return GraphSpec(
        *graph_as_ops(graph.module),
        device=device,
        interpreted=device == "cpu" and interpreting(os.environ),
        options=compiler.changed_options(),
        dynamic=any(compiler.symbolic_dims.values()),
        no_grad=not call.grad_enabled,
        autocast=str(call.autocast.get(device, "")),
        requires_grad=tuple(sorted(with_grad)),
        backward=ONES if call.tangents else NO_BACKWARD,
        precision=devices.changed_flags(),
        warm=compiler.overlap_is_new(call),
    )
