"""Where in Inductor's buffers a value lies, and how to read it from there.

Frozen weights, which a C++ matmul template keeps in blocks of its own and in no other form.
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

from .values import FxValue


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
    return str(user.target).startswith("mkl._mkl_linear") and weight is user.args[1]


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
