"""Triton's typing rules over our builder, and the tensors they work on."""

from __future__ import annotations

import functools
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic

from .builder import Builder, Handle

BUILDER = Builder()
SEMANTIC = TritonSemantic(BUILDER)


@functools.cache
def _block_type(dtype: Any, shape: tuple[int, ...]) -> Any:
    return tl.block_type(dtype, list(shape))


def tensor(handle: Any, shape: tuple[int, ...]) -> Any:
    """A tensor of the given shape. A scalar has the shape (), and data of one element."""
    data = handle.data.reshape(shape or 1)
    dtype = handle.dtype
    return tl.tensor(Handle(data, dtype), _block_type(dtype, shape) if shape else dtype)


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.type.shape) if value.type.is_block() else ()


def plain(value: Any) -> Any:
    """A compile-time constant as the Python value it holds; anything else as it is."""
    return value.value if type(value) is tl.constexpr else value
