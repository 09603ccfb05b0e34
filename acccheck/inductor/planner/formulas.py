"""Writes each value of a post-grad FX graph as one pure Python expression of earlier values.

These expressions become the ops of a slice. A write to a tensor is spelled as a change to a copy.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ...base.skips import Reason, Skip, SkipReason
from ...plan.slicing import names_in
from ...reference import eager, registry
from ...trace import ops, printer
from .binding import Binder
from .recipes import as_python
from .values import FxValue, op_name


def keep(match: Any) -> None:
    """Keeps the nodes that a lowering pattern is about to erase, to serve as its reference.

    The pattern puts a Python function in their place, which builds Inductor's IR and cannot run.
    That function is bound to the match, where `FxPrinter.call` finds the fragment again.
    """
    fragment = Graph()
    given = _nodes_in(match.args, match.kwargs)
    copies = {node: fragment.placeholder(f"given_{index}") for index, node in enumerate(given)}
    for node in sorted(set(match.nodes).difference(given)):
        # A node that is neither matched nor given raises KeyError: then there is no fragment.
        copies[node] = fragment.node_copy(node, copies.__getitem__)
    fragment.output(copies[match.nodes[-1]])
    match.acccheck_fragment = fragment


def _nodes_in(args: Any, kwargs: Any) -> list[Node]:
    nodes: list[Node] = []
    map_arg((args, kwargs), nodes.append)
    return nodes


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

    def __init__(self, graph: Any, device: torch.device) -> None:
        self.device, self._module, self._sizevars = device, graph.module, graph.sizevars
        self.subgraphs: dict[str, str] = {}
        self._symbols: set[str] = set()

    def symbols_in(self, *texts: str) -> list[str]:
        return sorted(self._symbols & names_in(*texts))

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
        try:
            return printer.literal(value, functools.partial(self._special, refer))
        except printer.Unprintable as error:
            raise Skip(Reason.NO_REFERENCE, str(error)) from None

    def call(self, node: Node, refer: Refer, args: Any = None) -> str:
        """`args` stands in for the node's positional arguments."""
        args, spell = args or node.args, functools.partial(self.literal, refer=refer)
        if node.op == "get_attr":
            return self._constant(node)
        if node.target is operator.getitem:
            return f"{spell(args[0])}[{spell(args[1])}]"
        match = next(iter(getattr(node.target, "args", ())), None)
        if fragment := getattr(match, "acccheck_fragment", None):
            function = self._subgraph(f"{node.name}_ops", fragment)
            return f"{function}({', '.join(map(spell, _nodes_in(args, node.kwargs)))})"
        function, parts = _function(node.target), list(map(spell, args))
        fakes = map_arg((node.args, node.kwargs), lambda given: given.meta.get("val"))
        traced = (node.target, *fakes, node.meta.get("val"))
        for position, dtype in ops.implied_casts(*traced).items():
            parts[position] += f".to({dtype})"
        keywords = node.kwargs | ops.implied_keywords(*traced)
        parts += [f"{name}={spell(value)}" for name, value in keywords.items()]
        if function.removeprefix("eager.") in eager.NEEDS_GENERATOR:
            parts.append(GENERATOR)
        return f"{function}({', '.join(parts)})"

    def _special(self, refer: Refer | None, value: Any) -> str | None:
        if isinstance(value, Verbatim):
            return value
        if isinstance(value, (*_SYMBOLIC, sympy.Basic)):
            text = as_python(self.expression(value))
            return text if text.isalnum() else f"({text})"
        if isinstance(value, torch.device) and value.type == self.device.type:
            return "DEVICE" if value.index in (None, self.device.index) else None
        if not (isinstance(value, Node) and refer):
            return None
        if isinstance(number := value.meta.get("val"), (*_SYMBOLIC, bool, int, float)):
            return self.literal(number)
        if value.op == "get_attr" and isinstance(module := self._attribute(value), GraphModule):
            return self._subgraph(value.name, module.graph)
        return refer(value)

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


def target_name(node: Node) -> str:
    named = isinstance(node.target, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket))
    return str(node.target) if named else getattr(node.target, "__name__", "")


def _function(target: Any) -> str:
    if replacement := eager.REPLACEMENTS.get(str(target)):
        return f"eager.{replacement}"
    if isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims"):
        return str(target)
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return f"torch.ops.{target}"
    raise Skip(Reason.NO_REFERENCE, getattr(target, "__name__", target))


# Their result depends on how the argument lies in memory, and on the memory around it.
_BY_ADDRESS = {f"aten.{name}" for name in (*ops.BY_ADDRESS, "resize")}


@dataclass
class Formula:
    """How one value follows from others. Their names are filled in when a slice is cut."""

    node: Node  # whose work this is
    text: str = ""  # with a slot for each of `needs`
    needs: list[FxValue] = field(default_factory=list)
    by_address: list[FxValue] = field(default_factory=list)  # needs whose storage it may read
    skip: SkipReason | None = None  # why the value cannot be computed again, if so

    def slot(self, value: FxValue) -> str:
        self.needs.append(value)
        return f"\0{len(self.needs) - 1}\0"

    def call(self) -> str:
        return re.sub("\0(\\d+)\0", lambda slot: self.needs[int(slot[1])].name, self.text)


class Formulas:
    """Derives the `Formula` of any value of one graph, once, from its node, view or mutation."""

    def __init__(self, binder: Binder, device: torch.device) -> None:
        self._history, self._opaque, self._graph = binder.history, binder.opaque, binder.graph
        self.printer = FxPrinter(binder.graph, device)
        self._known: dict[FxValue, Formula] = {}

    def of(self, value: FxValue) -> Formula:
        if value not in self._known:
            formula = Formula(value.node)
            try:
                formula.text = self._derive(formula, value)
            except Skip as skip:
                formula.skip = skip.reason
            self._known[value] = formula
        return self._known[value]

    def is_opaque(self, value: FxValue) -> bool:
        """Whether a library call makes the value, so that no generated kernel recomputes it."""
        if self._history.base(value.node) is not None:
            return False
        node = self._history.mutation(value).node if value.epoch else value.node
        parent = node.args[0] if node.target is operator.getitem else node
        return parent in self._opaque and self._history.base(node) is None

    def _derive(self, formula: Formula, value: FxValue) -> str:
        """Returns the formula's text, and fills in the rest of it on the way."""
        node: Any = value.node
        by_address = op_name(node) in _BY_ADDRESS
        if (base := self._history.base(node)) is not None:
            viewed = FxValue(base, value.epoch)
            source = self._by_address(formula, viewed) if by_address else formula.slot(viewed)
            return self.printer.call(node, lambda _: source)
        if value.epoch:
            return self._mutated(formula, value)
        if node.op == "placeholder":
            raise Skip(Reason.UNREACHABLE, node.name)
        if node.target is operator.getitem and _is_foreach(node.args[0]):
            formula.node = node.args[0]
            return f"{self._call(formula, _element(*node.args))}[0]"
        if by_address:
            source = self._by_address(formula, self._history.first_argument(node))
            return self._call(formula, (Verbatim(source), *node.args[1:]))
        return self._call(formula)

    def _call(self, formula: Formula, args: Any = None) -> str:
        node = formula.node
        op: Any = node.target
        if isinstance(op, torch._ops.OpOverloadPacket):
            op = getattr(op, op.overloads()[0])
        if isinstance(op, torch._ops.OpOverload) and str(op) not in eager.REPLACEMENTS:
            if ops.draws(op, node.args, node.kwargs):
                raise Skip(Reason.SIDE_EFFECTS, f"{op} draws random numbers")
            if node in self._opaque and ops.is_custom(op):
                raise Skip(Reason.SIDE_EFFECTS, op)
        return self.printer.call(node, self._refer(formula), args)

    def _refer(self, formula: Formula) -> Refer:
        return lambda node: formula.slot(self._history.seen_by(formula.node, node))

    def _by_address(self, formula: Formula, value: FxValue) -> str:
        """Never cuts inside the chain of views: it starts from the root, in eager's layout."""
        root = FxValue(self._history.root(value.node), value.epoch)
        text = formula.slot(root)
        if root.node.op == "placeholder":
            formula.by_address.append(root)
        else:
            text = f"memory.with_strides({text}, {self._strides(root.node)})"
        return self._views_over(text, value.node)

    def _views_over(self, root: str, node: Node) -> str:
        base = self._history.base(node := self._history.canonical(node))
        return self.printer.call(node, lambda _: self._views_over(root, base)) if base else root

    def _mutated(self, formula: Formula, value: FxValue) -> str:
        formula.node, written, place = self._history.mutation(value)
        root, spell = value.node, self.printer.literal
        whole = self._history.canonical(written) is root
        if whole and formula.node.target is torch.ops.aten.copy_.default:
            # After a full copy the old value plays no part, and the kernel does not read it.
            source, fake = spell(formula.node.args[1], self._refer(formula)), root.meta["val"]
            return f"{source}.to({spell(fake.device)}, {fake.dtype}).expand({spell(fake.shape)})"
        target = self._views_over("it", written)
        if isinstance(place, str):
            change = f"{target}.copy_({self._user_kernel(formula)}[{place!r}])"
        else:
            change = self._written_call(formula, place, target)
        before = FxValue(root, value.epoch - 1)
        if root in self._addressed_inputs:
            formula.by_address.append(before)
            layout = ", whole_storage=True"
        else:
            layout = "" if whole else f", {self._strides(root)}"
        return f"memory.mutated({formula.slot(before)}, lambda it: {change}{layout})"

    @functools.cached_property
    def _addressed_inputs(self) -> set[Node]:
        """The graph's inputs that an op reads or writes by address. Their offsets matter."""
        nodes = (node for node in self._graph.module.graph.nodes if op_name(node) in _BY_ADDRESS)
        roots = (self._history.root(node.args[0]) for node in nodes)
        return {root for root in roots if root.op == "placeholder"}

    def _written_call(self, formula: Formula, place: int | None, target: str) -> str:
        """The op, writing to `target`. It reads the old value even where that is the same node."""
        node: Any = formula.node
        written = ops.written_names(node.target, node.args, node.kwargs, layouts=True)
        if len(written) != 1 or node.target._schema.arguments[0].name != written[0]:
            raise Skip(Reason.SIDE_EFFECTS, target_name(node))
        args = _element(node, place) if _is_foreach(node) else node.args
        is_put = ops.base_name(node.target) in ("index_put", "_unsafe_index_put")
        if is_put and self._history.canonical(args[0]) is self._history.canonical(args[2]):
            raise Skip(Reason.NO_REFERENCE, f"{node.target} reads the tensor that it writes")
        first = [Verbatim(target)] if isinstance(args[0], (list, tuple)) else Verbatim(target)
        return self._call(formula, (first, *args[1:]))

    def _user_kernel(self, formula: Formula) -> str:
        from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

        node: Any = formula.node
        name = registry.kernel_function(table.get_kernel(node.kwargs["kernel_idx"])).__name__
        constants = table.get_constant_args(node.kwargs["constant_args_idx"])
        plain = {k: v for k, v in constants.items() if isinstance(v, (int, float, str, type(None)))}
        arguments = self.printer.literal({**plain, **node.kwargs["kwargs"]}, self._refer(formula))
        return f"registry.user_kernel({name!r}, {self._history.places(node)}, **{arguments})"

    def _strides(self, node: Node) -> str:
        """The strides that a node has in eager.

        For an output, Inductor notes them before its passes run, and lays the buffer out so. The
        node itself may have others by now: `as_strided_scatter` keeps its input's strides, but a
        pass rewrites it as a write to a dense `clone`.
        """
        noted = self._graph.user_visible_output_strides.get(node)
        return self.printer.literal(noted or node.meta["val"].stride())


def _is_foreach(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and ops.is_foreach(node.target)


def _element(node: Node, index: Any) -> tuple[Any, ...]:
    """A foreach op's arguments for one of its tensors: a launch may hold only some of them."""
    return tuple([a[index]] if isinstance(a, (list, tuple)) else a for a in node.args)
