"""Frozen weights, which a C++ matmul template keeps in blocks of its own and in no other form."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from .buffer_views import Binding
from .values import FxValue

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
