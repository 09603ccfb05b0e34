"""Puts an op between a producer and a consumer, for Inductor to fuse as it would in a model."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import operands
from .catalogue import OPS
from .cells import Cell


def arguments(cell: Cell, device: str, seed: int, *, second_call: bool = False) -> list[Tensor]:
    """The arguments of `fused`. They do not depend on what else is in the batch."""
    source = torch.Generator().manual_seed(zlib.crc32(f"{cell.op} {seed}".encode()))
    dtype = getattr(torch, cell.dtype)
    names = list(inspect.signature(OPS[cell.op]).parameters)
    tensors = [
        operands.make(name, dtype, device, source, second_call=second_call)
        for name in (*names, names[0])
    ]
    tensors.append((torch.rand(tensors[0].shape[-1:], generator=source) < 0.5).to(device))
    if cell.layout == "strided":
        return [operands.strided(tensor, position) for position, tensor in enumerate(tensors)]
    return tensors


def fused(op: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Applies the op to the result of a `where`, and scales or inverts its outputs.

    The producer is exact for any dtype and stays in the op's domain. The consumer hides no error of
    the op: it keeps relative sizes, signs of zero and NaNs.
    """
    first, *rest, alternative, keep = tensors
    result = op(torch.where(keep, first, alternative), *rest)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    return [~output if output.dtype == torch.bool else output * 3 for output in outputs]


def program(cells: Sequence[Cell]) -> Callable[[list[list[Tensor]]], list[list[Tensor]]]:
    """One function of all the ops. They share no input, so each gets the loop it would alone."""
    ops = [OPS[cell.op] for cell in cells]

    def batch(inputs: list[list[Tensor]]) -> list[list[Tensor]]:
        return [fused(op, tensors) for op, tensors in zip(ops, inputs, strict=True)]

    return batch
