"""Writes the nodes of a post-grad FX graph as the calls that a plan stores."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ...base.skips import Reason, Skip
from ...plan import recipe
from ...reference import eager
from ...trace import default_dtype, printer
from . import fragments

# Stands for the keywords that say which generator the launch draws its random numbers from.
GENERATOR = "\1"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Inductor writes constants up to this size into the kernel, so no buffer holds them.
_MAX_LITERAL = 8

Refer = Callable[[Node], str]


class Verbatim(str):
    """An argument that is Python text already."""


class FxPrinter:
    """Prints the nodes of one graph, and remembers the symbols and subgraphs that they use.

    The text must run without Inductor, at any launch. So symbolic sizes are written in the
    wrapper's own symbols, the graph's device is `DEVICE`, and Inductor's private ops are replaced
    by the functions of `reference/eager.py`. A node that cannot be written raises `Skip`.
    """

    def __init__(self, module: GraphModule, device: torch.device, sizevars: Any) -> None:
        self.subgraphs: dict[str, str] = {}
        self._module, self._device, self._sizevars = module, device, sizevars
        self._symbols: set[str] = set()

    def symbols_in(self, text: str) -> list[str]:
        return sorted(self._symbols.intersection(re.findall(r"\w+", text)))

    def expression(self, number: Any) -> Any:
        """A size in the symbols that the wrapper knows."""
        number = sympy.sympify(number.node.expr if isinstance(number, _SYMBOLIC) else number)
        if number.free_symbols and isinstance(number, sympy.Expr):
            number = self._sizevars.remove_precomputed_replacements(number)
            number = number.xreplace(self._sizevars.replacements)
        self._symbols.update(symbol.name for symbol in number.free_symbols)
        return number

    def literal(self, value: Any, refer: Refer | None = None) -> str:
        """`refer` gives the variable that holds a node's tensor."""
        with _skipping_unprintable():
            return printer.literal(value, functools.partial(self._special, refer))

    def call(self, node: Node, refer: Refer, args: Any = None) -> str:
        """`args` stands in for the node's positional arguments."""
        args = node.args if args is None else args
        if node.op == "get_attr":
            return self._constant(node)
        if node.target is operator.getitem:
            return f"{self.literal(args[0], refer)}[{self.literal(args[1], refer)}]"
        if fragment := fragments.fragment_of(node):
            given = (self.literal(n, refer) for n in fragments.arguments(args, node.kwargs))
            return f"{self._subgraph(f'{node.name}_ops', fragment)}({', '.join(given)})"
        function = _function(node.target)
        parts = [Verbatim(self.literal(argument, refer)) for argument in args]
        fakes = map_arg((node.args, node.kwargs), lambda given: given.meta.get("val"))
        traced = (node.target, *fakes, node.meta.get("val"))
        for position, dtype in default_dtype.implied_casts(*traced).items():
            parts[position] = Verbatim(f"{parts[position]}.to({dtype})")
        keywords = node.kwargs | default_dtype.implied_keywords(*traced)
        with _skipping_unprintable():
            text = printer.call(function, parts, keywords, functools.partial(self._special, refer))
        if function.removeprefix("eager.") in eager.NEEDS_GENERATOR:
            return f"{text.removesuffix(')')}, {GENERATOR})"
        return text

    def _special(self, refer: Refer | None, value: Any) -> str | None:
        if isinstance(value, Verbatim):
            return value
        if isinstance(value, Node) and refer:
            return self._node(value, refer)
        if isinstance(value, (*_SYMBOLIC, sympy.Basic)):
            text = recipe.python(self.expression(value))
            return text if text.isalnum() else f"({text})"
        return "DEVICE" if isinstance(value, torch.device) and self._is_main(value) else None

    def _node(self, node: Node, refer: Refer) -> str:
        value = node.meta.get("val")
        if isinstance(value, (*_SYMBOLIC, bool, int, float)):
            return self.literal(value)
        if node.op == "get_attr" and isinstance(module := self._attribute(node), GraphModule):
            return self._subgraph(node.name, module.graph)
        return refer(node)

    def _subgraph(self, name: str, graph: Graph) -> str:
        if name not in self.subgraphs:
            refer = operator.attrgetter("name")
            body = [
                f"return {self.literal(node.args[0], refer)}"
                if node.op == "output"
                else f"{node.name} = {self.call(node, refer)}"
                for node in graph.nodes
                if node.op != "placeholder" and not isinstance(node.meta.get("val"), _SYMBOLIC)
            ]
            parameters = [node.name for node in graph.find_nodes(op="placeholder")]
            self.subgraphs[name] = printer.definition(name, parameters, body)
        return name

    def _attribute(self, node: Node) -> Any:
        try:
            return operator.attrgetter(str(node.target))(node.graph.owning_module or self._module)
        except AttributeError:
            return None  # a weight that a template has packed, and dropped

    def _constant(self, node: Node) -> str:
        tensor = self._attribute(node)
        if not isinstance(tensor, torch.Tensor) or tensor.numel() > _MAX_LITERAL:
            raise Skip(Reason.UNREACHABLE, node.name)
        with torch.utils._python_dispatch._disable_current_modes():
            values = self.literal(tensor.tolist())
        device, shape = self.literal(tensor.device), list(tensor.shape)
        return f"torch.tensor({values}, dtype={tensor.dtype}, device={device}).reshape({shape})"

    def _is_main(self, device: torch.device) -> bool:
        return device.type == self._device.type and device.index in (None, self._device.index)


def target_name(node: Node) -> str:
    named = isinstance(node.target, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket))
    return str(node.target) if named else getattr(node.target, "__name__", "")


@contextlib.contextmanager
def _skipping_unprintable() -> Iterator[None]:
    try:
        yield
    except printer.Unprintable as error:
        raise Skip(Reason.NO_REFERENCE, str(error)) from None


def _function(target: Any) -> str:
    if replacement := eager.REPLACEMENTS.get(str(target)):
        return f"eager.{replacement}"
    if isinstance(target, torch._ops.OpOverloadPacket):
        return f"torch.ops.{target}"
    if not isinstance(target, torch._ops.OpOverload):
        raise Skip(Reason.NO_REFERENCE, getattr(target, "__name__", target))
    return str(target) if target.namespace in ("aten", "prims") else f"torch.ops.{target}"
