"""Prints the data of an input block: seeded where possible, so that no weights or data leak."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .evaluation import namespace
from .memory import InputBlock

# Literals beyond this many numbers are unreadable, and too much of the user's data.
MAX_LITERAL = 64
# The digits that tell any two floats of so many bytes apart; 17 do for the rest.
_DIGITS = {1: 5, 2: 5, 4: 9}


def seeded_texts(data: Tensor) -> Iterator[str]:
    """Expressions for random data of this shape and dtype, the most ordinary first."""
    shape, tail = list(data.shape), _keywords(data)
    if data.dtype == torch.bool:
        yield f"torch.randint(2, {shape}{tail})"
    elif data.is_complex() or not data.numel():
        yield f"torch.{'randn' if data.numel() else 'zeros'}({shape}{tail})"
    elif data.is_floating_point():
        if data.element_size() == 1:  # float8 has no generators
            yield f"torch.randn({shape}{_keywords(data.float())}).to({data.dtype})"
            return
        yield f"torch.randn({shape}{tail})"
        low, high = float(data.min()), float(data.max())
        if low < high and high - low < torch.finfo(data.dtype).max / 2:
            yield f"torch.empty({shape}{tail}).uniform_({low:.2g}, {high:.2g})"
    else:
        low, high = int(data.long().min()), int(data.long().max())
        if data.dim() == 1 and (low, high + 1, len(data.unique())) == (0, len(data), len(data)):
            yield f"torch.randperm({len(data)}{tail})"
        else:
            yield f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, {shape}{tail})"


def literal_texts(data: Tensor) -> Iterator[str]:
    """Expressions for this very data, rounded first, if it is small or all one value."""
    flat, tail = data.flatten(), _keywords(data, inferred=True)
    bits = flat.view(torch.uint8).view(len(flat), data.element_size())
    if len(flat) > 1 and not data.is_complex() and (bits == bits[0]).all():
        yield f"torch.full({list(data.shape)}, {flat[0].item()!r}{tail})"
    elif 0 < data.numel() <= MAX_LITERAL:
        digits = (2, _DIGITS.get(data.element_size(), 17))
        yield from dict.fromkeys(f"torch.tensor({_nested(data.tolist(), n)}{tail})" for n in digits)


def filled(blocks: Sequence[InputBlock], seed: int, device: str) -> tuple[InputBlock, ...]:
    """The blocks with the data that their expressions give under this seed, as in the script."""
    torch.manual_seed(seed)
    names = namespace(device)
    return tuple(
        dataclasses.replace(block, data=eval(block.text, names)) if block.text else block
        for block in blocks
    )


def _nested(value: object, digits: int) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_nested(item, digits) for item in value)}]"
    if isinstance(value, complex):
        return f"complex({_nested(value.real, digits)}, {_nested(value.imag, digits)})"
    return repr(float(f"{value:.{digits}g}") if isinstance(value, float) else value)


def _keywords(data: Tensor, *, inferred: bool = False) -> str:
    usual = (torch.float32, torch.int64, *([torch.bool] if inferred else []))
    dtype = "" if data.dtype in usual and data.numel() else f", dtype={data.dtype}"
    return dtype + ("" if data.is_cpu else ", device=DEVICE")
