"""Writes each value of a post-grad FX graph as one pure Python expression of earlier values.

These expressions become the ops of a slice. A write to a tensor is spelled as a change to a copy.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ...base.skips import Reason, Skip, SkipReason
from ...plan import recipe
from ...reference import eager, registry
from ...trace import ops, printer
from .binding import Binder
from .values import FxValue, Mutation


def keep(match: Any) -> None:
    """Keeps the nodes that a lowering pattern is about to erase, to serve as its reference.

    The pattern puts a Python function in their place, which builds Inductor's IR and cannot run.
    """
    fragment = Graph()
    given = arguments(match.args, match.kwargs)
    copies = {node: fragment.placeholder(f"given_{index}") for index, node in enumerate(given)}
    for node in sorted(set(match.nodes).difference(given)):
        # A node that is neither matched nor given raises KeyError: then there is no fragment.
        copies[node] = fragment.node_copy(node, copies.__getitem__)
    fragment.output(copies[match.nodes[-1]])
    match.acccheck_fragment = fragment


def fragment_of(node: Node) -> Graph | None:
    """A graph that takes `arguments(node.args, node.kwargs)`."""
    bound = getattr(node.target, "args", ())
    return getattr(bound[0], "acccheck_fragment", None) if bound else None


def arguments(args: Any, kwargs: Any) -> list[Node]:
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
        if fragment := fragment_of(node):
            given = (self.literal(n, refer) for n in arguments(args, node.kwargs))
            return f"{self._subgraph(f'{node.name}_ops', fragment)}({', '.join(given)})"
        function = _function(node.target)
        parts = [Verbatim(self.literal(argument, refer)) for argument in args]
        fakes = map_arg((node.args, node.kwargs), lambda given: given.meta.get("val"))
        traced = (node.target, *fakes, node.meta.get("val"))
        for position, dtype in ops.implied_casts(*traced).items():
            parts[position] = Verbatim(f"{parts[position]}.to({dtype})")
        keywords = node.kwargs | ops.implied_keywords(*traced)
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


aten = torch.ops.aten

# Their result depends on how the argument lies in memory, and on the memory around it.
_BY_ADDRESS = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.resize}
_SLOT = re.compile("\0(\\d+)\0")


@dataclass
class Formula:
    """How one value follows from others. Their names are filled in when a slice is cut."""

    node: Node  # whose work this is
    text: str = ""  # with a slot for each of `needs`
    needs: list[FxValue] = field(default_factory=list)
    by_address: list[FxValue] = field(default_factory=list)

    def slot(self, value: FxValue) -> str:
        self.needs.append(value)
        return f"\0{len(self.needs) - 1}\0"

    def filled(self, names: dict[FxValue, str]) -> str:
        return _SLOT.sub(lambda match: names[self.needs[int(match[1])]], self.text)


class Formulas:
    """Derives the `Formula` of any value of one graph, once, from its node, view or mutation."""

    def __init__(self, binder: Binder, printer: FxPrinter) -> None:
        self._history, self._opaque, self._printer = binder.history, binder.opaque, printer
        self._graph = binder.graph
        self._known: dict[FxValue, Formula | SkipReason] = {}

    def of(self, value: FxValue) -> Formula:
        """Raises Skip for a value that cannot be computed again."""
        if value not in self._known:
            try:
                self._known[value] = self._derive(value)
            except Skip as skip:
                self._known[value] = skip.reason
        if isinstance(known := self._known[value], SkipReason):
            raise Skip(known)
        return known

    def is_opaque(self, value: FxValue) -> bool:
        """Whether a library call makes the value, so that no generated kernel recomputes it."""
        node = self._history.mutation(value).node if self._is_mutation(value) else value.node
        parent = node.args[0] if node.target is operator.getitem else node
        return parent in self._opaque and self._history.base(node) is None

    def _is_mutation(self, value: FxValue) -> bool:
        return value.epoch > 0 and self._history.base(value.node) is None

    def _derive(self, value: FxValue) -> Formula:
        node = value.node
        formula = Formula(node)
        if self._history.base(node) is not None:
            formula.text = self._view(formula, value)
        elif value.epoch:
            mutation = self._history.mutation(value)
            formula.node = mutation.node
            formula.text = self._mutated(formula, value, mutation)
        elif node.op == "placeholder":
            raise Skip(Reason.UNREACHABLE, node.name)
        elif node.target is operator.getitem and _is_foreach(parent := node.args[0]):
            formula.node = parent  # type: ignore[assignment]
            formula.text = f"{self._call(formula, _element(formula.node, node.args[1]))}[0]"
        elif _packet(node) in _BY_ADDRESS:
            source = self._by_address(formula, self._history.seen_by(node, node.args[0]))  # type: ignore[arg-type]
            formula.text = self._call(formula, (Verbatim(source), *node.args[1:]))
        else:
            formula.text = self._call(formula)
        return formula

    def _call(self, formula: Formula, args: Any = None) -> str:
        self._require_replayable(formula.node)
        return self._printer.call(formula.node, self._refer(formula), args)

    def _refer(self, formula: Formula) -> Refer:
        return lambda node: formula.slot(self._history.seen_by(formula.node, node))

    def _view(self, formula: Formula, value: FxValue) -> str:
        base = FxValue(self._history.base(value.node), value.epoch)  # type: ignore[arg-type]
        by_address = _packet(value.node) in _BY_ADDRESS
        source = self._by_address(formula, base) if by_address else formula.slot(base)
        return self._printer.call(value.node, lambda _: source)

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
        if base is None:
            return root
        source = self._views_over(root, base)
        return self._printer.call(node, lambda _: source)

    def _mutated(self, formula: Formula, value: FxValue, mutation: Mutation) -> str:
        node, root = mutation.node, value.node
        whole = self._history.canonical(mutation.target) is root
        if whole and node.target is aten.copy_.default:
            return self._overwritten(formula, root)
        target = self._views_over("it", mutation.target)
        if isinstance(mutation.place, str):
            change = f"{target}.copy_({self._user_kernel(formula)}[{mutation.place!r}])"
        else:
            args = _element(node, mutation.place) if _is_foreach(node) else node.args
            change = self._written_call(formula, args, mutation, target)
        before = FxValue(root, value.epoch - 1)
        if root in self._addressed_inputs:
            formula.by_address.append(before)
            layout = ", whole_storage=True"
        else:
            layout = "" if whole else f", {self._strides(root)}"
        return f"memory.mutated({formula.slot(before)}, lambda it: {change}{layout})"

    @cached_property
    def _addressed_inputs(self) -> set[Node]:
        """The graph's inputs that an op reads or writes by address. Their offsets matter."""
        nodes = (node for node in self._graph.module.graph.nodes if _packet(node) in _BY_ADDRESS)
        roots = (self._history.root(node.args[0]) for node in nodes)
        return {root for root in roots if root.op == "placeholder"}

    def _overwritten(self, formula: Formula, root: Node) -> str:
        """After a full copy the old value plays no part, and the kernel does not read it."""
        node, fake = formula.node, root.meta["val"]
        spell = self._printer.literal
        source = spell(node.args[1], self._refer(formula))
        return f"{source}.to({spell(fake.device)}, {fake.dtype}).expand({spell(list(fake.shape))})"

    def _written_call(self, formula: Formula, args: Any, mutation: Mutation, target: str) -> str:
        """The op, writing to `target`. It reads the old value even where that is the same node."""
        node = mutation.node
        op: Any = node.target
        written = ops.written_names(op, node.args, node.kwargs, layouts=True)
        if len(written) != 1 or op._schema.arguments[0].name != written[0]:
            raise Skip(Reason.SIDE_EFFECTS, target_name(node))
        if ops.base_name(op) in ("index_put", "_unsafe_index_put") and self._is_same(
            args[0], args[2]
        ):
            raise Skip(Reason.NO_REFERENCE, f"{node.target} reads the tensor that it writes")
        first = [Verbatim(target)] if isinstance(args[0], (list, tuple)) else Verbatim(target)
        return self._call(formula, (first, *args[1:]))

    def _is_same(self, a: Node, b: Node) -> bool:
        return self._history.canonical(a) is self._history.canonical(b)

    def _user_kernel(self, formula: Formula) -> str:
        from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

        node: Any = formula.node
        name = registry.kernel_function(table.get_kernel(node.kwargs["kernel_idx"])).__name__
        constants = table.get_constant_args(node.kwargs["constant_args_idx"])
        plain = {k: v for k, v in constants.items() if isinstance(v, (int, float, str, type(None)))}
        arguments = self._printer.literal({**plain, **node.kwargs["kwargs"]}, self._refer(formula))
        return f"registry.user_kernel({name!r}, {self._history.places(node)}, **{arguments})"

    def _require_replayable(self, node: Node) -> None:
        target: Any = node.target
        if isinstance(target, torch._ops.OpOverloadPacket):
            target = getattr(target, target.overloads()[0])
        if not isinstance(target, torch._ops.OpOverload) or str(target) in eager.REPLACEMENTS:
            return
        if ops.draws(target, node.args, node.kwargs):
            raise Skip(Reason.SIDE_EFFECTS, f"{target} draws random numbers")
        if node in self._opaque and ops.is_custom(target):
            raise Skip(Reason.SIDE_EFFECTS, target)

    def _strides(self, node: Node) -> str:
        """The strides that a node has in eager.

        For an output, Inductor notes them before its passes run, and lays the buffer out so. The
        node itself may have others by now: `as_strided_scatter` keeps its input's strides, but a
        pass rewrites it as a write to a dense `clone`.
        """
        noted = self._graph.user_visible_output_strides.get(node)
        return self._printer.literal(list(noted or node.meta["val"].stride()))


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_foreach(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and ops.is_foreach(node.target)


def _element(node: Node, index: Any) -> tuple[Any, ...]:
    """A foreach op's arguments for one of its tensors: a launch may hold only some of them."""
    return tuple([a[index]] if isinstance(a, (list, tuple)) else a for a in node.args)
