"""Buffers that hold a reduction part of the way: split sums, Welford's moments, a mean's sum.

They are no node's value, but one short step from it. Taking that step in the check lets each
launch of a reduction answer for itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch.fx import Node

from .buffer_views import Binding
from .values import FxValue, argument

aten = torch.ops.aten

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
    if isinstance(correction, Node) or not str(node.target).endswith(".correction"):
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
