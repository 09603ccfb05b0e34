"""Which buffer holds which value of the FX graph, noted while Inductor lowers it.

A *content* is one state of a buffer, named after the Inductor buffer that wrote it: the buffer
itself at first, then each mutation of it. The scheduler names its dependencies the same way.

A content belongs to the first node whose result lies in it. Later views of it are left to the
reference, so that a wrongly lowered view cannot hide on both sides.

Mostly a buffer simply is the value, or the value is a view of it. Two kinds of buffer are no node's
value, but one short step from it: a frozen weight that a C++ matmul template has packed, and a
reduction that is part of the way done, such as a split sum or Welford's moments. The functions at
the end of this file bind those. Taking that step in the check lets each launch answer for itself.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from ...trace.ops import names
from . import values
from .values import FxValue, Mutation, ValueHistory, argument, is_ordering, op_name

# Lowered as a copy of their first argument, which is then written to. All ops go by name here,
# since torch may be built without the collectives.
_COPY_THEN_WRITE = names(
    """aten.bernoulli aten.index_put aten._unsafe_index_put aten._unsafe_masked_index_put_accumulate
    aten.scatter aten.scatter_add aten.scatter_reduce _c10d_functional.all_reduce
    _c10d_functional.broadcast"""
)


@dataclass(frozen=True, eq=False)
class BufferView:
    """What a box pointed to at one moment. Boxes are repointed later; these parts are not."""

    leaf: Any  # a buffer, or loops that may yet get one
    views: tuple[Any, ...]  # outermost first

    @property
    def name(self) -> str:
        """Empty while the leaf has no buffer."""
        return str(self.leaf.get_name()) if isinstance(self.leaf, ir.Buffer) else ""

    def like(self, other: BufferView) -> bool:
        """Whether both look at their leaves in the same way."""
        return list(map(id, self.views)) == list(map(id, other.views))


def _locate(box: Any) -> BufferView | None:
    views = []
    while isinstance(box, (ir.MutableBox, ir.BaseView)):
        if isinstance(box, ir.BaseView):
            views.append(box)
        box = box.data
    is_tensor = isinstance(box, ir.Buffer) and isinstance(box.layout, ir.Layout)
    if not (is_tensor or isinstance(box, ir.Loops)):
        return None
    is_retyped = any(view.get_dtype() != box.get_dtype() for view in views)
    return None if is_retyped else BufferView(box, tuple(views))


@dataclass(frozen=True, eq=False)
class Binding:
    """Contents that together hold a value. Usually one content simply is the value."""

    value: FxValue
    contents: tuple[str, ...]
    views: tuple[Any, ...] = ()  # Inductor's views that lead from the value to its content
    # What follows the value to give the content, such as a cast. Then it is no stand-in for it.
    suffix: str = ""
    offset: Any = 0
    # For partial results: the value in terms of {0}, {1}..., and each of those in terms of `value`.
    # The expressions may refer to `numbers` as {n[0]}, {n[1]}...
    decode: str = "{0}"
    encode: tuple[str | None, ...] = ("value",)
    numbers: tuple[Any, ...] = ()

    @property
    def is_partial(self) -> bool:
        return self.decode != "{0}"

    def strided(self, layout: Any, sizevars: Any) -> tuple[Any, Any, Any] | None:
        """The value's size, stride and offset in a content with this final layout.

        None if strides cannot express its views.
        """
        if not self.views:
            return layout.size, layout.stride, layout.offset + self.offset
        size = self.views[0].get_size()
        symbols = sympy.symbols(f"i:{len(size)}", integer=True, nonnegative=True)
        ranges = dict(zip(symbols, size, strict=True))
        index = [sympy.S.Zero if length == 1 else symbol for symbol, length in ranges.items()]
        for view in self.views:
            if isinstance(view, ir.ReinterpretView):
                layout = view.layout
                break
            index = view.make_reindexer()(index)
        address = sympy.expand(sizevars.simplify_with_ranges(layout.make_indexer()(index), ranges))
        stride = [address.coeff(symbol) for symbol in symbols]
        offset = sympy.expand(address - sum(map(sympy.Mul, stride, symbols)))
        is_linear = not any(term.has(*symbols) for term in (offset, *stride))
        return (size, stride, offset) if is_linear else None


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
        self.makers: dict[str, Node] = {}  # the node that was being lowered when a content was made
        self._boxes: dict[Node, Any] = {}
        self._buffer_of: dict[str, str] = {}  # from a mutation to the buffer that it changes
        self._latest: dict[str, str] = {}  # from a buffer to its last mutation
        self._unchanged: dict[str, str] = {}  # from a mutation that only orders, to the content
        # By the identity of loops: the buffer that they got, or the value that waits for one.
        self._realized: dict[int, tuple[Any, str]] = {}
        self._waiting: dict[int, tuple[BufferView, Binding]] = {}
        # Of the node that is being lowered: its casts, and the source of each copy not yet bound.
        self._casts: list[tuple[BufferView, BufferView]] = []
        self._copies: dict[str, BufferView] = {}
        self._constants: dict[Node, torch.Tensor] = {}  # as they were before a template dropped any
        self._seen = 0

    def buffer_of(self, content: str) -> str:
        return self._buffer_of.get(content, content)

    def content_of(self, name: str) -> str:
        """Inductor orders readers after a stream's wait by a mutation that changes nothing."""
        return self._unchanged.get(name, name)

    def copied(self, source: Any, copy: Any) -> None:
        """Inductor has copied a value to give it another layout."""
        if held := _locate(source):
            self._copies[copy.get_name()] = held

    def cast(self, source: Any, result: Any) -> None:
        """A lowering has converted a value, as type promotion does."""
        before, after = _locate(source), _locate(result)
        if before and after and after.leaf is not before.leaf:
            self._casts.append((before, after))

    def enter(self, ordered: Node) -> None:
        """The nodes of this `control_deps` node's subgraph are about to be lowered."""
        for inner, outer in self.history.enter(ordered):
            self._boxes[inner] = self._boxes[outer]

    def lowered(self, node: Node, result: Any) -> None:
        """Binds what the node has made. The order matters: the first claim on a content wins."""
        self._boxes[node] = result
        self.history.add(node)
        new = self._new_buffers(node)
        late = [copy for copy in self._copies if self._follows_a_write(copy, new)]
        self._bind_copies(node, [copy for copy in self._copies if copy not in late])
        mutations = list(self._mutations(node, new))
        self._latest.update((buffer, name) for name, buffer in self._note_mutations(new))
        # Of several writes to one root by one node, only the last leaves a value in memory.
        roots = {value.node: value for value in map(self.history.add_mutation, mutations)}
        for root, value in roots.items():
            self._claim(value, _locate(self._boxes[root]))
        self._bind_copies(node, late)
        self._bind_result(node, result)
        self._bind_parts(node, result, new)
        # A promoted argument gets a buffer of its own when it is broadcast, or handed on.
        for source, cast in self._casts:
            if promoted := self._argument(node, source):
                self._claim(promoted, cast, f".to({cast.leaf.get_dtype()})")
        self._casts, self._copies = [], {}
        held = _locate(result) if node.op == "get_attr" else None
        if held and held.name in self.graph.constants:
            self._constants[node] = self.graph.constants[held.name]
        for template in (buffer for buffer in new if isinstance(buffer, ir.CppTemplateBuffer)):
            self._bind_packed_weight(node, template.inputs[1].get_name())

    def _new_buffers(self, node: Node) -> list[Any]:
        """Notes and returns the buffers that were made while this node was lowered."""
        # The CPU's flex attention registers its subgraphs as buffers, which have no name or memory.
        new = [buffer for buffer in self.graph.buffers[self._seen :] if buffer.name]
        self._seen = len(self.graph.buffers)
        if is_ordering(node):
            for name, buffer in self._note_mutations(new):
                self._unchanged[name] = self._latest.get(buffer, buffer)
            new = [buffer for buffer in new if buffer.name not in self._unchanged]
            if self.history.canonical(node) in self.opaque:
                self.opaque.add(node)
        for buffer in new:
            self.makers[buffer.name] = node
            if isinstance(buffer, (ir.ExternKernel, ir.MutationOutput)):
                self.opaque.add(node)
            elif isinstance(buffer, ir.ComputedBuffer):
                self._realized[id(buffer.data)] = (buffer.data, buffer.name)
                if waiting := self._waiting.pop(id(buffer.data), None):
                    self._bind(replace(waiting[1], contents=(buffer.name,)))
        return new

    def _note_mutations(self, new: Sequence[Any]) -> Iterator[tuple[str, str]]:
        """Notes and gives each mutation among these buffers, with the buffer that it changes."""
        for buffer in new:
            for changed in map(self.buffer_of, list(buffer.get_mutation_names())[:1]):
                self._buffer_of[buffer.name] = changed
                yield buffer.name, changed

    def _mutations(self, node: Node, new: Sequence[Any]) -> Iterator[Mutation]:
        outputs = [buffer for buffer in new if isinstance(buffer, ir.MutationOutput)]
        if (declared := list(values.declared_mutations(node))) or not outputs:
            yield from declared
        elif isinstance(call := outputs[0].get_defining_op(), ir.UserDefinedTritonKernel):
            mutable = {tensor.get_name() for tensor in call.mutable_args}
            arguments: Any = node.kwargs["kwargs"]
            for name, given in arguments.items():
                passed = call.kwargs.get(name)
                if isinstance(passed, ir.IRNode) and passed.maybe_get_name() in mutable:
                    yield Mutation(node, given, name)
        else:
            # Loops, collectives and the like write to their arguments, and no schema says so.
            for given in node.all_input_nodes:
                if (held := _locate(self._boxes.get(given))) and self._writes_to(held, outputs):
                    yield Mutation(node, given)

    def _writes_to(self, held: BufferView, buffers: Iterable[Any]) -> bool:
        written = (name for buffer in buffers for name in buffer.get_mutation_names())
        return self.buffer_of(held.name) in map(self.buffer_of, written)

    def _follows_a_write(self, copy: str, new: Sequence[Any]) -> bool:
        """Whether the node had written to the source by then, as when its result is laid out."""
        earlier = itertools.takewhile(lambda buffer: buffer.name != copy, new)
        return self._writes_to(self._copies[copy], earlier)

    def _bind_copies(self, node: Node, copies: Sequence[str]) -> None:
        for copy in copies:
            source = self._copies[copy]
            if value := self._argument(node, source) or self._whole_value(source):
                self._bind(Binding(value, (copy,)))
                del self._copies[copy]

    def _argument(self, node: Node, wanted: BufferView) -> FxValue | None:
        for given in node.all_input_nodes:
            held = _locate(self._boxes.get(given))
            if held and self._content(held) == self._content(wanted) and held.like(wanted):
                return self.history.latest(given)
        # After an op that writes to a copy, the argument's box points to the copy.
        if id(wanted.leaf) not in self._waiting:
            return None
        held, waiting = self._waiting[id(wanted.leaf)]
        is_argument = not waiting.suffix and waiting.value.node in node.all_input_nodes
        return waiting.value if is_argument and held.like(wanted) else None

    def _whole_value(self, held: BufferView) -> FxValue | None:
        """The value that a buffer simply is, such as an earlier copy."""
        for binding in () if held.views else self.by_content.get(str(self._content(held)), ()):
            if not (binding.views or binding.is_partial or binding.suffix or binding.offset != 0):
                return binding.value
        return None

    def _bind_result(self, node: Node, result: Any) -> None:
        if isinstance(result, (list, tuple)):
            # The items of a tuple are bound at once: a mutation may come before their `getitem`.
            if not (self.history.base(node) or self.history.places(node) or is_ordering(node)):
                for index, item in self.history.items(node).items():
                    self._bind_result(item, result[index])
            return
        value, held = self.history.latest(node), _locate(result)
        source = held
        while source is not None:
            self._claim(value, source)
            # A result that was copied to the layout it needs was just as much the value before.
            source = None if source.views else self._copies.get(source.name)
        is_passed_on = _returns_its_argument(node) and not self.by_value[value]
        if is_passed_on and held and isinstance(content := self._content(held), str):
            self._bind(Binding(value, (content,), held.views))

    def _bind_parts(self, node: Node, result: Any, new: Sequence[Any]) -> None:
        """Buffers that a lowering makes on its way to the node's value."""
        # Some passes write `aten.cat` for `aten.cat.default`. Then no schema names the arguments.
        if not isinstance(node.target, torch._ops.OpOverload):
            return
        held = _locate(result)
        if op_name(node) == "aten.cat" and held and isinstance(held.leaf, ir.ConcatKernel):
            self._bind_concat(node, held.leaf)
        elif op_name(node) in _COPY_THEN_WRITE and held and not held.views:
            if any(held.leaf is buffer for buffer in new) and held.name in self._latest:
                self._bind_if_free(Binding(self.history.latest(node.args[0]), (held.name,)))  # type: ignore[arg-type]
        else:
            outputs = self.history.items(node) if isinstance(result, (list, tuple)) else {0: node}
            for binding in _partial_bindings(node, outputs, new):
                self._bind_if_free(binding)

    def _bind_concat(self, node: Node, concat: Any) -> None:
        pieces, dim, start = argument(node, "tensors"), argument(node, "dim"), 0
        if len(pieces) != len(concat.inputs):
            return
        for piece, part in zip(pieces, concat.inputs, strict=True):
            cast = "" if piece.meta["val"].dtype == concat.dtype else f".to({concat.dtype})"
            binding = Binding(self.history.latest(piece), (part.get_name(),), suffix=cast)
            # The piece is looked for where eager puts it, not where Inductor says it is.
            offset = start * concat.get_stride()[dim] - part.get_layout().view.get_layout().offset
            if not self.graph.sizevars.statically_known_equals(offset, 0):
                self._bind(replace(binding, offset=offset))
            self._bind_if_free(binding)
            start += part.get_size()[dim]

    def _bind_packed_weight(self, node: Node, name: str) -> None:
        """Finds the argument of a matmul from which its template has packed the constant `name`."""
        # Given a plain tensor in place of its own packing, MKL's op is a plain linear.
        by_mkl: list[Any] = [node.args[1]] if op_name(node) == "mkl._mkl_linear" else []
        for weight in (n for n in node.all_input_nodes if n in self._constants and n not in by_mkl):
            if decode := _decoder(self.graph.constants.get(name), self._constants[weight]):
                for given in (weight, *by_mkl):
                    self._bind(Binding(FxValue(given, 0), (name,), decode=decode, encode=(None,)))
                return

    def _content(self, held: BufferView) -> str | int:
        """The identity of the loops stands in while they have no buffer."""
        name = held.name or self._realized.get(id(held.leaf), (None, None))[1]
        return self._latest.get(self.buffer_of(name), name) if name else id(held.leaf)

    def _claim(self, value: FxValue, held: BufferView | None, suffix: str = "") -> None:
        if held is None:
            return
        if isinstance(content := self._content(held), int):
            self._waiting.setdefault(content, (held, Binding(value, (), held.views, suffix)))
        else:
            self._bind_if_free(Binding(value, (content,), held.views, suffix))

    def _bind_if_free(self, binding: Binding) -> None:
        if not all(map(self.by_content.get, binding.contents)):
            self._bind(binding)

    def _bind(self, binding: Binding) -> None:
        self.by_value[binding.value].append(binding)
        for content in binding.contents:
            self.by_content[content].append(binding)


def _returns_its_argument(node: Any) -> bool:
    """A wait for a collective does, and so does a loop that writes to what it carries."""
    is_carried = node.target is operator.getitem and op_name(node.args[0]) == "while_loop"
    return is_carried or op_name(node) == "_c10d_functional.wait_tensor"


# How many rows of a block are interleaved: two for AMX's 16-bit types.
_INTERLEAVED = (1, 2)


def _decoder(packed: torch.Tensor | None, weight: torch.Tensor) -> str | None:
    """The expression that gives the weight back, bit for bit. Inductor does not say which it is."""
    is_float_matrix = weight.dim() == 2 and weight.is_floating_point()
    if packed is None or packed.dim() != 3 or packed.dtype != weight.dtype or not is_float_matrix:
        return None
    blocks, rows, width = packed.shape
    with _disable_current_modes():
        weight = weight.to_dense() if weight.is_mkldnn else weight
        for group, transposed in itertools.product(_INTERLEAVED, (True, False)):
            decode = (
                f"{{0}}.reshape({blocks}, {rows // group}, {width}, {group}).permute(1, 3, 0, 2)"
                f".reshape({rows}, -1)[:, :{weight.shape[0 if transposed else 1]}]"
                f"{'.t()' if transposed else ''}.contiguous()"
            )
            if rows % group == 0 and torch.equal(eval(decode.format("it"), {"it": packed}), weight):
                return decode
    return None


# Inductor's name for the reduction of each op, and the method that finishes it.
_SIMPLE = {
    **dict.fromkeys(("aten.sum", "aten.mean"), ("sum", "sum")),
    **dict.fromkeys(("aten.max", "aten.amax"), ("max", "amax")),
    **dict.fromkeys(("aten.min", "aten.amin"), ("min", "amin")),
    "aten.any": ("any", "any"),
}


def _partial_bindings(
    node: Node, outputs: Mapping[Any, Node], new: Sequence[Any]
) -> Iterator[Binding]:
    """For the buffers of a sort or a reduction that are one step short of its `outputs`."""
    loops = [buffer for buffer in new if isinstance(buffer, ir.ComputedBuffer)]
    reductions = [buffer for buffer in loops if isinstance(buffer.data, ir.Reduction)]
    if op_name(node) == "aten.sort" and 1 in outputs:
        # The kernel keeps the indices in a narrower type.
        for buffer in loops:
            if isinstance(buffer.data, ir.Sort) and buffer.data.output_index == 1:
                yield Binding(FxValue(outputs[1], 0), (buffer.name,), decode="{0}.to(torch.int64)")
    elif reductions and str(node.target) in ("aten.var.correction", "aten.var_mean.correction"):
        yield from _moments(node, outputs.get(1), outputs.get(0), reductions)
    elif reductions and op_name(node) in _SIMPLE and torch.is_tensor(node.meta.get("val")):
        kind, method = _SIMPLE[op_name(node)]
        if all(buffer.data.reduction_type == kind for buffer in reductions):
            count = _count(node) if op_name(node) == "aten.mean" else 1
            yield from (_stage(node, b, reductions[-1], method, count) for b in reductions)


def _moments(
    node: Node, mean: Node | None, variance: Node | None, found: Sequence[Any]
) -> Iterator[Binding]:
    if isinstance(correction := argument(node, "correction"), Node):
        return
    count = _count(node)
    freedom = sympy.Max(count - (1 if correction is None else correction), 0)
    if not all(isinstance(buffer.data, ir.WelfordReduction) for buffer in found):
        # Two passes: the sum, then the sum of squared differences.
        half = len(found) // 2
        for output, sums, divisor in (mean, found[:half], count), (variance, found[half:], freedom):
            if output is not None and len(found) % 2 == 0:
                yield from (_stage(output, buffer, sums[-1], "sum", divisor) for buffer in sums)
        return
    *stages, last = (found[i : i + 3] for i in range(0, len(found), 3))
    for output, buffer, divisor in zip((mean, variance), last, (1, freedom), strict=False):
        if output is not None:
            yield _stage(output, buffer, buffer, "sum", divisor)
    for stage in stages:
        # Chan's formulas, over the mean {0}, the squares {1} and the weight {2} of each split.
        dims, splits = _split(stage[0], last[0])
        centre = f"(({{0}} * {{2}}).sum({dims}, keepdim=True) / {{n[1]}})"
        squares = f"({{1}} + {{2}} * ({{0}} - {centre}) ** 2).sum({dims})"
        each, weight = _spread(dims), "torch.full_like({2}, {n[1]} / {n[3]})"
        for output, decode, encode in (
            (mean, centre, (each, None, weight)),
            (variance, f"({squares} / {{n[2]}})", (None, f"{each} * {{n[2]}} / {{n[3]}}", None)),
        ):
            if output is not None:
                numbers = (count, freedom, splits, last[0].get_size())
                yield _partial(output, stage, decode, encode, numbers)


def _stage(output: Node, buffer: Any, last: Any, method: str, divisor: Any) -> Binding:
    dims, splits = _split(buffer, last)
    decode, encode = f"{{0}}.{method}({dims})" if dims else "{0}", _spread(dims)
    if divisor != 1:
        decode, encode = f"({decode} / {{n[2]}})", f"{encode} * {{n[2]}}"
    if dims and method == "sum" and not buffer.get_dtype().is_floating_point:
        decode += f".to({buffer.get_dtype()})"  # `sum` widens integers
    if dims and method == "sum":
        # The whole sum goes in the first split, which is exact for integers too.
        first = "(torch.arange({n[3]}, device=value.device) == 0)"
        encode = f"{encode} * {first}.reshape({{0}}.shape[{dims[0]}:])"
    return _partial(output, [buffer], decode, (encode,), (None, divisor, splits, last.get_size()))


def _partial(
    output: Node, buffers: Sequence[Any], decode: str, encode: Any, numbers: Sequence[Any]
) -> Binding:
    """Adds the step to the output's shape and dtype.

    {n[0]} is that shape. `numbers` are the others: the count of elements in each result, the
    divisor, the count of splits, and the size of the finished reduction.
    """
    fake, contents = output.meta["val"], tuple(buffer.name for buffer in buffers)
    decode += ".reshape({n[0]})" + ("" if fake.dtype == buffers[0].dtype else f".to({fake.dtype})")
    numbers = (fake.shape, *numbers)
    return Binding(FxValue(output, 0), contents, decode=decode, encode=encode, numbers=numbers)


def _split(buffer: Any, last: Any) -> tuple[list[int], Any]:
    """The dimensions that splitting added after the result's own, and how many splits they hold."""
    size, rank = buffer.get_size(), len(last.get_size())
    return list(range(rank, len(size))), sympy.prod(size[rank:])


def _spread(dims: list[int]) -> str:
    return "value.to({0}.dtype).reshape({n[4]})" + ".unsqueeze(-1)" * len(dims)


def _count(node: Node) -> Any:
    """How many elements go into each result."""
    shape = argument(node, "self").meta["val"].shape
    dims = argument(node, "dim") or range(len(shape))
    sizes = [shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)] if shape else []
    return sympy.prod(n.node.expr if isinstance(n, torch.SymInt) else n for n in sizes)
