"""The values of an FX graph that has views and mutation.

A node names a tensor, and a tensor that is mutated holds several values in turn. So a value is a
node and an epoch: how often the memory under the node has been written to.
"""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph, Node

from ...graphs.graph import origin
from ...trace import draws, ops

_NAME = "acccheck_name"


class FxValue(NamedTuple):
    """What a node's tensor holds after `epoch` writes to its memory."""

    node: Node
    epoch: int
    # As a kernel recomputes it, where the same kernel also reads it from a buffer.
    inlined: bool = False

    @property
    def name(self) -> str:
        """Its variable in a slice."""
        name = _unique_name(self.node) + (f"_v{self.epoch}" if self.epoch else "")
        return f"{name}_again" if self.inlined else name

    @property
    def is_half(self) -> bool:
        return getattr(self.node.meta.get("val"), "dtype", None) in ops.HALF_TYPES


class Mutation(NamedTuple):
    """A write by `node` to the tensor of `target`."""

    node: Node
    target: Node
    # Which of a foreach op's tensors, or of a user kernel's arguments, the target is.
    place: int | str | None = None


class ValueHistory:
    """Learns a graph node by node, and tells which nodes are views and which value each sees."""

    def __init__(self) -> None:
        self._position: dict[Node, int] = {}
        self._base: dict[Node, Node] = {}
        self._root: dict[Node, Node] = {}
        self._same: dict[Node, Node] = {}
        self._items: dict[tuple[Node, Any], Node] = {}
        self._mutations: defaultdict[Node, list[Mutation]] = defaultdict(list)
        self._places: defaultdict[Node, list[int | str | None]] = defaultdict(list)

    def add(self, node: Node) -> None:
        self._position[node] = len(self._position)
        base, is_base = _alias(node)
        if passed := _passed_on(node):
            base, is_base = passed, True
        elif node.target is operator.getitem:
            parent, index = cast(tuple[Any, Any], node.args)
            if (first := self._items.setdefault((parent, index), node)) is not node:
                base, is_base = first, True
            elif isinstance(index, int) and index in self.places(parent):
                # A foreach op that was made in-place leaves its results in its first argument.
                base, is_base = parent.args[0][index], True
            elif parent in self._base:
                base = parent
        if base is not None:
            self._root[node] = self.root(base)
            (self._same if is_base else self._base)[node] = self.canonical(base)

    def enter(self, ordered: Node) -> Iterator[tuple[Node, Node]]:
        """Takes a `control_deps` node's subgraph for a part of this graph, as Inductor does.

        Gives each of its placeholders, and the argument that it stands for.
        """
        graph = _subgraph(ordered)
        for inner in graph.nodes:
            inner.meta[_NAME] = f"{_unique_name(ordered)}_{inner.name}"
        for inner, outer in zip(graph.find_nodes(op="placeholder"), ordered.args[2:], strict=True):
            if isinstance(outer, Node):
                self._root[inner], self._same[inner] = self.root(outer), self.canonical(outer)
                yield inner, outer

    def items(self, parent: Node) -> dict[Any, Node]:
        """The one node that stands for each output of `parent`, however many fetch it."""
        users = (user for user in parent.users if user.target is operator.getitem)
        return {u.args[1]: self._items.setdefault((parent, u.args[1]), u) for u in users}

    def add_mutation(self, mutation: Mutation) -> FxValue:
        """Returns the value that the mutation gives to the root."""
        root = self.root(mutation.target)
        self._mutations[root].append(mutation)
        self._places[mutation.node].append(mutation.place)
        return FxValue(root, len(self._mutations[root]))

    def places(self, node: Node) -> list[int | str | None]:
        """Where in its arguments a node writes."""
        return self._places.get(node, [])

    def precedes(self, first: Node, second: Node) -> bool:
        return self._position[first] < self._position[second]

    def canonical(self, node: Node) -> Node:
        return self._same.get(node, node)

    def base(self, node: Node) -> Node | None:
        """What a view is a view of."""
        return self._base.get(node)

    def root(self, node: Node) -> Node:
        return self._root.get(node, node)

    def latest(self, node: Node) -> FxValue:
        return FxValue(self.canonical(node), len(self._mutations.get(self.root(node), ())))

    def seen_by(self, user: Node, node: Node) -> FxValue:
        """The value that `node` has when `user` runs."""
        mutations = self._mutations.get(self.root(node), [])
        epoch = bisect_left(mutations, self._position[user], key=lambda m: self._position[m.node])
        return FxValue(self.canonical(node), epoch)

    def first_argument(self, user: Node) -> FxValue:
        return self.seen_by(user, cast(Node, user.args[0]))

    def mutation(self, value: FxValue) -> Mutation:
        """What made this value of a root."""
        return self._mutations[value.node][value.epoch - 1]


def _unique_name(node: Node) -> str:
    """A name that is unique among the nodes of a graph and of the subgraphs that it has entered."""
    return str(node.meta.get(_NAME, node.name))


def is_ordering(node: Any) -> bool:
    """Whether it only runs a subgraph after certain other nodes, as for a stream or an event."""
    return str(getattr(node, "target", "")) == "control_deps"


def _subgraph(ordered: Node) -> Graph:
    attribute: Any = ordered.args[1]
    return cast(Graph, operator.attrgetter(attribute.target)(ordered.graph.owning_module).graph)


def _passed_on(node: Node) -> Node | None:
    """For a `control_deps` node, or an item of one: the node of its subgraph that it returns."""
    is_item = node.target is operator.getitem
    ordered: Any = node.args[0] if is_item else node
    if not is_ordering(ordered):
        return None
    result: Any = _subgraph(ordered).output_node().args[0]
    if is_item:
        result = None if isinstance(result, Node) else result[node.args[1]]
    return result if isinstance(result, Node) else None


def declared_mutations(node: Node) -> Iterator[Mutation]:
    """The writes that are known from the op alone, without a look at how Inductor lowers it."""
    for name in ops.written_names(node.target, node.args, node.kwargs, layouts=True):
        given = argument(node, name)
        if isinstance(given, Node):
            yield Mutation(node, given)
        elif isinstance(given, (list, tuple)):
            yield from (Mutation(node, t, i) for i, t in enumerate(given) if t is not None)


def argument(node: Node, name: str) -> Any:
    """The argument with this name in the schema of the node's op."""
    return ops.argument(node.target, node.args, node.kwargs, name)


def _alias(node: Node) -> tuple[Node | None, bool]:
    """The argument that a node's result shares memory with, and whether it is that very tensor."""
    schema: Any = node.target._schema if isinstance(node.target, torch._ops.OpOverload) else None
    if schema and len(schema.returns) == 1 and (shared := schema.returns[0].alias_info):
        for formal in schema.arguments:
            matches = formal.alias_info and formal.alias_info.is_write == shared.is_write
            if matches and isinstance(given := argument(node, formal.name), Node):
                return given, shared.is_write
    return None, False


def op_name(node: Node) -> str:
    """Such as `aten.add`, whatever the overload."""
    return str(getattr(node.target, "overloadpacket", node.target))


def generated_draw(node: Node) -> tuple[str, bool]:
    """The `origin` and `keeps_low` of an `Op`."""
    if op_name(node) not in ("prims.inductor_random", "prims.inductor_randint"):
        return "", False
    user, name = node, "clone"
    while name in draws.PLUMBING and user.users:
        user = next(iter(user.users))
        name = ops.base_name(user.target) if user.op == "call_function" else ""
    return draw_origin(node), name == "lt"


def draw_origin(node: Node) -> str:
    """A draw that a checkpoint has wrapped leaves its metadata on the item with its result."""
    if isinstance(node.target, torch._ops.HigherOrderOperator) and "from_node" not in node.meta:
        node = next((user for user in node.users if user.args[1:] == (1,)), node)
    name, sources = "", node.meta.get("from_node")
    while sources:
        name, sources = sources[0].name, sources[0].from_node
    return draws.origin_key(name, origin(node).source)
