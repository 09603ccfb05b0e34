"""Where in Inductor's buffers a value lies, and how to read it from there.

Mostly a buffer simply is the value, or the value is a view of it. Two kinds of buffer are no node's
value, but one short step from it: a frozen weight that a C++ matmul template has packed, and a
reduction that is part of the way done, such as a split sum or Welford's moments. Taking that step
in the check lets each launch answer for itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from .values import FxValue, argument, op_name

aten = torch.ops.aten


class Strided(NamedTuple):
    size: Sequence[Any]
    stride: Sequence[Any]
    offset: Any = 0


@dataclass(frozen=True, eq=False)
class BufferView:
    """What a box pointed to at one moment. Boxes are repointed later; these parts are not."""

    leaf: Any  # a buffer, or loops that may yet get one
    views: tuple[Any, ...]  # outermost first

    @property
    def name(self) -> str | None:
        return self.leaf.get_name() if isinstance(self.leaf, ir.Buffer) else None

    def like(self, other: BufferView) -> bool:
        """Whether both look at their leaves in the same way."""
        if len(self.views) != len(other.views):
            return False
        return all(a is b for a, b in zip(self.views, other.views, strict=True))

    def strided(self, layout: Any, sizevars: Any) -> Strided | None:
        """The views as one, given the leaf's final layout; None if strides cannot express them."""
        size = self.views[0].get_size()
        symbols = [
            sympy.Symbol(f"i{dim}", integer=True, nonnegative=True) for dim in range(len(size))
        ]
        index: Any = [sympy.S.Zero if n == 1 else i for n, i in zip(size, symbols, strict=True)]
        for view in self.views:
            if isinstance(view, ir.ReinterpretView):
                layout = view.layout
                break
            index = view.make_reindexer()(index)
        address = sizevars.simplify_with_ranges(
            layout.make_indexer()(index), dict(zip(symbols, size, strict=True))
        )
        address = sympy.expand(address)
        stride = [address.coeff(symbol) for symbol in symbols]
        offset = sympy.expand(address - sum(map(sympy.Mul, stride, symbols)))
        if any(term.has(*symbols) for term in (offset, *stride) if symbols):
            return None
        return Strided(size, stride, offset)


def locate(box: Any) -> BufferView | None:
    views = []
    while isinstance(box, (ir.MutableBox, ir.BaseView)):
        if isinstance(box, ir.BaseView):
            views.append(box)
        box = box.data
    if not isinstance(box, (ir.Buffer, ir.Loops)):
        return None
    if isinstance(box, ir.Buffer) and not isinstance(box.layout, ir.Layout):
        return None
    if any(view.get_dtype() != box.get_dtype() for view in views):
        return None
    return BufferView(box, tuple(views))


@dataclass(frozen=True, eq=False)
class Binding:
    """Contents that together hold a value. Usually one content simply is the value."""

    value: FxValue
    contents: tuple[str, ...]
    held: BufferView | None = None  # where the value is a view of its content
    offset: Any = 0
    # What follows the value to give the content, such as a cast. Then it is no stand-in for it.
    suffix: str = ""
    # For partial results: the value in terms of {0}, {1}..., and each of those in terms of `value`.
    # The expressions may refer to `numbers` as {n[0]}, {n[1]}...
    decode: str = "{0}"
    encode: tuple[str | None, ...] = ("value",)
    numbers: tuple[Any, ...] = ()

    @property
    def is_partial(self) -> bool:
        return self.decode != "{0}"

    @classmethod
    def of(
        cls, value: FxValue, content: str, held: BufferView | None = None, suffix: str = ""
    ) -> Binding:
        return cls(value, (content,), held if held and held.views else None, suffix=suffix)


# How many rows of a block are interleaved: two for AMX's 16-bit types.
_INTERLEAVED = (1, 2)


def weight_bindings(
    node: Node, new: Sequence[Any], given: Mapping[Node, torch.Tensor], constants: Mapping[str, Any]
) -> Iterator[Binding]:
    """`given` has the graph's constants as they were before a template dropped any."""
    templates = (buffer for buffer in new if isinstance(buffer, ir.CppTemplateBuffer))
    for name in (template.inputs[1].get_name() for template in templates):
        packed = constants.get(name)
        if packed is None or packed.dim() != 3 or not packed.is_floating_point():
            continue
        for weight in filter(given.__contains__, node.all_input_nodes):
            if not _is_packed_by_mkl(weight, node) and (decode := _decoder(packed, given[weight])):
                # Given a plain tensor in place of its own packing, MKL's op is a plain linear.
                also = (n for n in node.all_input_nodes if _is_packed_by_mkl(n, node))
                for value in (weight, *also):
                    yield Binding(FxValue(value, 0), (name,), decode=decode, encode=(None,))
                break


def _is_packed_by_mkl(weight: Node, user: Node) -> bool:
    return op_name(user) == "mkl._mkl_linear" and weight is user.args[1]


def _decoder(packed: torch.Tensor, weight: torch.Tensor) -> str | None:
    """The expression that gives the weight back, bit for bit. Inductor does not say which it is."""
    if weight.dim() != 2 or weight.dtype != packed.dtype:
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
    aten.sum: ("sum", "sum"),
    aten.mean: ("sum", "sum"),
    aten.amax: ("max", "amax"),
    aten.max: ("max", "amax"),
    aten.amin: ("min", "amin"),
    aten.min: ("min", "amin"),
    aten.any: ("any", "any"),
}
_WITH_CORRECTION = (aten.var.correction, aten.var_mean.correction)


def partial_bindings(node: Node, outputs: Mapping[Any, Node], new: Sequence[Any]) -> list[Binding]:
    packet = getattr(node.target, "overloadpacket", None)
    loops = [buffer for buffer in new if isinstance(buffer, ir.ComputedBuffer)]
    reductions = [buffer for buffer in loops if isinstance(buffer.data, ir.Reduction)]
    if packet is aten.sort and 1 in outputs:
        return list(_sorted_places(outputs[1], loops))
    if reductions and packet in (aten.var, aten.var_mean):
        return list(_moments(node, outputs, reductions))
    if reductions and packet in _SIMPLE and torch.is_tensor(node.meta.get("val")):
        kind, method = _SIMPLE[packet]
        if all(buffer.data.reduction_type == kind for buffer in reductions):
            count = _count(node) if packet is aten.mean else 1
            return [_stage(node, b, reductions[-1], method, count) for b in reductions]
    return []


def _sorted_places(indices: Node, loops: Sequence[Any]) -> Iterator[Binding]:
    """The kernel keeps them in a narrower type."""
    for buffer in loops:
        if isinstance(buffer.data, ir.Sort) and buffer.data.output_index == 1:
            yield Binding(FxValue(indices, 0), (buffer.get_name(),), decode="{0}.to(torch.int64)")


def _moments(node: Node, outputs: Mapping[Any, Node], found: Sequence[Any]) -> Iterator[Binding]:
    variance, mean = outputs.get(0), outputs.get(1)
    correction = argument(node, "correction")
    if isinstance(correction, Node) or node.target not in _WITH_CORRECTION:
        return
    count = _count(node)
    freedom = sympy.Max(count - (1 if correction is None else correction), 0)
    if not all(isinstance(buffer.data, ir.WelfordReduction) for buffer in found):
        # Two passes: the sum, then the sum of squared differences.
        passes = found[: len(found) // 2], found[len(found) // 2 :]
        for output, sums, divisor in zip((mean, variance), passes, (count, freedom), strict=True):
            if output is not None and len(found) % 2 == 0:
                yield from (_stage(output, buffer, sums[-1], "sum", divisor) for buffer in sums)
        return
    *stages, last = (found[i : i + 3] for i in range(0, len(found), 3))
    for output, buffer, divisor in zip((mean, variance), last, (1, freedom), strict=False):
        if output is not None:
            yield _stage(output, buffer, buffer, "sum", divisor)
    for stage in stages:
        yield from _welford_stage(mean, variance, stage, last[0], (count, freedom))


def _welford_stage(
    mean: Node | None, variance: Node | None, stage: Sequence[Any], last: Any, counts: Any
) -> Iterator[Binding]:
    """Chan's formulas, over the mean {0}, the squares {1} and the weight {2} of each split."""
    dims, splits = _split(stage[0], last)
    contents = tuple(buffer.get_name() for buffer in stage)
    centre = f"(({{0}} * {{2}}).sum({dims}, keepdim=True) / {{n[1]}})"
    squares = f"({{1}} + {{2}} * ({{0}} - {centre}) ** 2).sum({dims})"
    weight = "torch.full_like({2}, {n[1]} / {n[3]})"
    each = _spread(dims)
    for output, decode, encode in (
        (mean, centre, (each, None, weight)),
        (variance, f"({squares} / {{n[2]}})", (None, f"{each} * {{n[2]}} / {{n[3]}}", None)),
    ):
        if output is not None:
            numbers = (list(output.meta["val"].shape), *counts, splits, last.get_size())
            decode = _as_output(decode, output, stage[0])
            yield Binding(
                FxValue(output, 0), contents, decode=decode, encode=encode, numbers=numbers
            )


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
    return Binding(
        FxValue(output, 0),
        (buffer.get_name(),),
        decode=_as_output(decode, output, buffer),
        encode=(encode,),
        numbers=(list(output.meta["val"].shape), None, divisor, splits, last.get_size()),
    )


def _split(buffer: Any, last: Any) -> tuple[list[int], Any]:
    """The dimensions that splitting added after the result's own, and how many splits they hold."""
    size, rank = buffer.get_size(), len(last.get_size())
    return list(range(rank, len(size))), sympy.prod(size[rank:])


def _spread(dims: list[int]) -> str:
    return "value.to({0}.dtype).reshape({n[4]})" + ".unsqueeze(-1)" * len(dims)


def _as_output(decode: str, output: Node, buffer: Any) -> str:
    dtype = output.meta["val"].dtype
    return f"{decode}.reshape({{n[0]}})" + ("" if dtype == buffer.get_dtype() else f".to({dtype})")


def _count(node: Node) -> Any:
    """How many elements go into each result."""
    shape = argument(node, "self").meta["val"].shape
    dims = argument(node, "dim") or range(len(shape))
    sizes = [shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)] if shape else []
    return sympy.prod(n.node.expr if isinstance(n, torch.SymInt) else n for n in sizes)
