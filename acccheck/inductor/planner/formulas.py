"""How each value of a graph follows from the values before it, as one pure expression."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from ...base.skips import Reason, Skip, SkipReason
from ...reference import eager, registry
from ...trace import ops
from .binding import Binder
from .calls import FxPrinter, Refer, Verbatim, target_name
from .values import FxValue, Mutation

aten = torch.ops.aten

# Their result depends on how the argument lies in memory, and on the memory around it.
_BY_ADDRESS = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.resize}
_SLOT = re.compile("\0(\\d+)\0")


@dataclass
class Formula:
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
        if "index_put" in str(node.target) and self._is_same(args[0], args[2]):
            raise Skip(Reason.NO_REFERENCE, f"{node.target} reads the tensor that it writes")
        first = [Verbatim(target)] if isinstance(args[0], (list, tuple)) else Verbatim(target)
        return self._call(formula, (first, *args[1:]))

    def _is_same(self, a: Node, b: Node) -> bool:
        return self._history.canonical(a) is self._history.canonical(b)

    def _user_kernel(self, formula: Formula) -> str:
        from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

        node: Any = formula.node
        name = registry.kernel_name(table.get_kernel(node.kwargs["kernel_idx"]))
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
    return str(node.target).startswith("aten._foreach_")


def _element(node: Node, index: Any) -> tuple[Any, ...]:
    """A foreach op's arguments for one of its tensors: a launch may hold only some of them."""
    return tuple([a[index]] if isinstance(a, (list, tuple)) else a for a in node.args)
