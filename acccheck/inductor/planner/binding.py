"""Which buffer holds which value of the FX graph, noted while Inductor lowers it.

A *content* is one state of a buffer, named after the Inductor buffer that wrote it: the buffer
itself at first, then each mutation of it. The scheduler names its dependencies the same way.

A content belongs to the first node whose result lies in it. Later views of it are left to the
reference, so that a wrongly lowered view cannot hide on both sides.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch
from torch._inductor import ir
from torch.fx import Node

from .buffer_views import Binding, BufferView, locate, partial_bindings, weight_bindings
from .values import FxValue, Mutation, ValueHistory, argument, declared_mutations, is_ordering

aten = torch.ops.aten

# Lowered as a copy of their first argument, which is then written to.
_COPY_THEN_WRITE = {
    aten.bernoulli,
    aten.index_put,
    aten._unsafe_index_put,
    aten._unsafe_masked_index_put_accumulate,
    aten.scatter,
    aten.scatter_add,
    aten.scatter_reduce,
}
# By name, since torch may be built without them. The first are lowered in the same way.
_COPY_THEN_COMMUNICATE = ("_c10d_functional.all_reduce", "_c10d_functional.broadcast")
_WAIT = "_c10d_functional.wait_tensor"


@dataclass(frozen=True)
class _Copy:
    source: BufferView
    content: str


class Binder:
    """Follows the lowering of one graph, and binds its values to the buffers that hold them.

    `lowered` is called after each FX node, because Inductor repoints a node's `TensorBox` later,
    when the tensor is mutated. `by_value` and `by_content` then answer in both directions.
    """

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.history = ValueHistory()
        self.by_value: defaultdict[FxValue, list[Binding]] = defaultdict(list)
        self.by_content: defaultdict[str, list[Binding]] = defaultdict(list)
        self.opaque: set[Node] = set()  # lowered to a call that Inductor does not generate
        self._boxes: dict[Node, Any] = {}
        self._buffer_of: dict[str, str] = {}  # from a mutation to the buffer that it changes
        self._latest: dict[str, str] = {}
        self._unchanged: dict[str, str] = {}  # from a mutation that only orders, to the content
        self._makers: dict[str, Node] = {}
        self._realized: dict[int, tuple[Any, str]] = {}  # by the identity of the loops
        self._waiting: dict[int, tuple[FxValue, BufferView, str]] = {}
        self._casts: list[tuple[BufferView, BufferView]] = []
        self._copies: list[_Copy] = []
        self._constants: dict[Node, torch.Tensor] = {}
        self._seen = 0

    def buffer_of(self, content: str) -> str:
        return self._buffer_of.get(content, content)

    def content_of(self, name: str) -> str:
        """Inductor orders readers after a stream's wait by a mutation that changes nothing."""
        return self._unchanged.get(name, name)

    def maker(self, content: str) -> Node | None:
        """The node that was being lowered when the content's buffer was made."""
        return self._makers.get(content)

    def copied(self, source: Any, copy: Any) -> None:
        """Inductor has copied a value to give it another layout."""
        if held := locate(source):
            self._copies.append(_Copy(held, copy.get_name()))

    def cast(self, source: Any, result: Any) -> None:
        """A lowering has converted a value, as type promotion does."""
        before, after = locate(source), locate(result)
        if before and after and after.leaf is not before.leaf:
            self._casts.append((before, after))

    def enter(self, ordered: Node) -> None:
        """The nodes of this `control_deps` node's subgraph are about to be lowered."""
        self._boxes.update(
            (inner, self._boxes[outer]) for inner, outer in self.history.enter(ordered)
        )

    def lowered(self, node: Node, result: Any) -> None:
        new, self._seen = self.graph.buffers[self._seen :], len(self.graph.buffers)
        # The CPU's flex attention registers its subgraphs as buffers, which have no name or memory.
        new = [buffer for buffer in new if buffer.name]
        copies, self._copies = self._copies, []
        self._boxes[node] = result
        self.history.add(node)
        if is_ordering(node):
            new = self._without_orderings(new)
            if self.history.canonical(node) in self.opaque:
                self.opaque.add(node)
        if any(isinstance(buffer, (ir.ExternKernel, ir.MutationOutput)) for buffer in new):
            self.opaque.add(node)
        self._makers.update((buffer.get_name(), node) for buffer in new)
        self._note_realized(new)
        late = [copy for copy in copies if self._follows_a_write(copy, new)]
        copies = [c for c in copies if c in late or not self._bind_copy_of_argument(node, c)]
        mutations = list(self._mutations(node, new))
        self._note_mutations(new)
        # Of several writes to one root by one node, only the last leaves a value in memory.
        roots = {value.node: value for value in map(self.history.add_mutation, mutations)}
        for root, value in roots.items():
            self._claim(value, locate(self._boxes[root]))
        copies = [c for c in copies if not (c in late and self._bind_copy_of_argument(node, c))]
        for output, box in self._outputs(node, result):
            self._bind_result(value := self.history.latest(output), box, copies)
            # A loop that writes to what it carries returns that very buffer.
            loop = node.args[0] if node.target is operator.getitem else None
            is_carried = (
                str(getattr(loop, "target", "")) == "while_loop" and not self.by_value[value]
            )
            if (
                is_carried
                and (held := locate(box))
                and isinstance(name := self._content(held), str)
            ):
                self._bind(Binding.of(value, name, held))
        self._bind_parts(node, result, new)
        self._bind_casts(node)
        if node.op == "get_attr" and (held := locate(result)) and held.name in self.graph.constants:
            self._constants[node] = self.graph.constants[held.name]
        for binding in weight_bindings(node, new, self._constants, self.graph.constants):
            self._bind(binding)

    def _without_orderings(self, new: Sequence[Any]) -> list[Any]:
        for buffer in new:
            for name in list(buffer.get_mutation_names())[:1]:
                changed = self._buffer_of[buffer.get_name()] = self.buffer_of(name)
                self._unchanged[buffer.get_name()] = self._latest.get(changed, changed)
        return [buffer for buffer in new if buffer.get_name() not in self._unchanged]

    def _outputs(self, node: Node, result: Any) -> Iterator[tuple[Node, Any]]:
        """The items of a tuple are bound at once: a mutation may come before their `getitem`."""
        if not isinstance(result, (list, tuple)):
            yield node, result
        elif not (self.history.base(node) or self.history.places(node) or is_ordering(node)):
            for index, user in self._items(node).items():
                yield from self._outputs(user, result[index])

    def _items(self, node: Node) -> dict[Any, Node]:
        return {
            user.args[1]: self.history.item(node, user.args[1], user)
            for user in node.users
            if user.target is operator.getitem
        }

    def _bind_result(self, value: FxValue, box: Any, copies: list[_Copy]) -> None:
        held = locate(box)
        while held is not None:
            self._claim(value, held)
            # A result that was copied to the layout it needs was just as much the value before.
            name = None if held.views else held.name
            held = next((copy.source for copy in copies if copy.content == name), None)

    def _follows_a_write(self, copy: _Copy, new: Sequence[Any]) -> bool:
        """Whether the node had written to the source by then, as when its result is laid out."""
        earlier = takewhile(lambda buffer: buffer.get_name() != copy.content, new)
        written = {self.buffer_of(name) for b in earlier for name in b.get_mutation_names()}
        return copy.source.name is not None and self.buffer_of(copy.source.name) in written

    def _bind_copy_of_argument(self, node: Node, copy: _Copy) -> bool:
        value = self._argument(node, copy.source) or self._whole_value(copy.source)
        if value:
            self._bind(Binding.of(value, copy.content))
        return value is not None

    def _bind_casts(self, node: Node) -> None:
        """A promoted argument gets a buffer of its own when it is broadcast, or handed on."""
        casts, self._casts = self._casts, []
        for source, result in casts:
            if value := self._argument(node, source):
                self._claim(value, result, f".to({result.leaf.get_dtype()})")

    def _argument(self, node: Node, wanted: BufferView) -> FxValue | None:
        for given in node.all_input_nodes:
            held = locate(self._boxes.get(given))
            if held and self._content(held) == self._content(wanted) and held.like(wanted):
                return self.history.latest(given)
        # After an op that writes to a copy, the argument's box points to the copy.
        value, held, suffix = self._waiting.get(id(wanted.leaf), (None, None, ""))
        is_argument = value and not suffix and value.node in node.all_input_nodes
        return value if is_argument and held and held.like(wanted) else None

    def _whole_value(self, held: BufferView) -> FxValue | None:
        """The value that a buffer simply is, such as an earlier copy."""
        for binding in () if held.views else self.by_content.get(str(self._content(held)), ()):
            if not (binding.held or binding.is_partial or binding.suffix or binding.offset != 0):
                return binding.value
        return None

    def _bind_parts(self, node: Node, result: Any, new: Sequence[Any]) -> None:
        """Buffers that a lowering makes on its way to the node's value."""
        packet = getattr(node.target, "overloadpacket", None)
        held = locate(result)
        copies_first = packet in _COPY_THEN_WRITE or str(packet) in _COPY_THEN_COMMUNICATE
        if packet is aten.cat and held and isinstance(held.leaf, ir.ConcatKernel):
            self._bind_concat(node, held.leaf)
        elif str(packet) == _WAIT and held and isinstance(content := self._content(held), str):
            self._bind(Binding.of(self.history.latest(node), content, held))
        elif copies_first and held and not held.views:
            if any(held.leaf is buffer for buffer in new) and held.name in self._latest:
                self._bind_if_free(Binding.of(self.history.latest(node.args[0]), held.name))  # type: ignore[arg-type]
        else:
            outputs = self._items(node) if isinstance(result, (list, tuple)) else {0: node}
            for binding in partial_bindings(node, outputs, new):
                self._bind_if_free(binding)

    def _bind_concat(self, node: Node, concat: Any) -> None:
        pieces, dim, start = argument(node, "tensors"), argument(node, "dim", 0), 0
        if len(pieces) != len(concat.inputs):
            return
        for piece, part in zip(pieces, concat.inputs, strict=True):
            binding = Binding.of(self.history.latest(piece), part.get_name())
            if piece.meta["val"].dtype != concat.get_dtype():
                binding = replace(binding, suffix=f".to({concat.get_dtype()})")
            # The piece is looked for where eager puts it, not where Inductor says it is.
            offset = start * concat.get_stride()[dim] - part.get_layout().view.get_layout().offset
            if not self.graph.sizevars.statically_known_equals(offset, 0):
                self._bind(replace(binding, offset=offset))
            self._bind_if_free(binding)
            start += part.get_size()[dim]

    def _mutations(self, node: Node, new: Sequence[Any]) -> Iterator[Mutation]:
        if declared := list(declared_mutations(node)):
            yield from declared
            return
        outputs = [buffer for buffer in new if isinstance(buffer, ir.MutationOutput)]
        calls = [output.get_defining_op() for output in outputs]
        if calls and isinstance(calls[0], ir.UserDefinedTritonKernel):
            mutable = {tensor.get_name() for tensor in calls[0].mutable_args}
            arguments: Any = node.kwargs["kwargs"]
            for name, given in arguments.items():
                passed = calls[0].kwargs.get(name)
                if isinstance(passed, ir.IRNode) and passed.maybe_get_name() in mutable:
                    yield Mutation(node, given, name)
            return
        # Loops, collectives and the like write to their arguments without a schema that says so.
        written = {self.buffer_of(name) for o in outputs for name in o.get_mutation_names()}
        for given in node.all_input_nodes if written else ():
            held = locate(self._boxes.get(given))
            if held and held.name and self.buffer_of(held.name) in written:
                yield Mutation(node, given)

    def _note_realized(self, new: Sequence[Any]) -> None:
        for buffer in new:
            if isinstance(buffer, ir.ComputedBuffer):
                self._realized[id(buffer.data)] = (buffer.data, buffer.get_name())
                if waiting := self._waiting.pop(id(buffer.data), None):
                    value, held, suffix = waiting
                    self._bind(Binding.of(value, buffer.get_name(), held, suffix))

    def _note_mutations(self, new: Sequence[Any]) -> None:
        for buffer in new:
            for name in list(buffer.get_mutation_names())[:1]:
                self._buffer_of[buffer.get_name()] = self.buffer_of(name)
                self._latest[self.buffer_of(name)] = buffer.get_name()

    def _content(self, held: BufferView) -> str | int:
        """The identity of the loops stands in while they have no buffer."""
        name = held.name or self._realized.get(id(held.leaf), (None, None))[1]
        return self._latest.get(self.buffer_of(name), name) if name else id(held.leaf)

    def _claim(self, value: FxValue, held: BufferView | None, suffix: str = "") -> None:
        if held is None:
            return
        content = self._content(held)
        if isinstance(content, int):
            self._waiting.setdefault(content, (value, held, suffix))
        else:
            self._bind_if_free(Binding.of(value, content, held, suffix))

    def _bind_if_free(self, binding: Binding) -> None:
        if any(not self.by_content.get(content) for content in binding.contents):
            self._bind(binding)

    def _bind(self, binding: Binding) -> None:
        self.by_value[binding.value].append(binding)
        for content in binding.contents:
            self.by_content[content].append(binding)
