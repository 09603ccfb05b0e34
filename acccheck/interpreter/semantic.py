"""Triton's typing rules over our builder, and the tensors they work on."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic

from .builder import Builder, Handle


class _Semantic(TritonSemantic):
    """Short cuts through the steps that take most of a launch's time."""

    def broadcast_impl_value(self, left: Any, right: Any) -> tuple[Any, Any]:
        left_shape, right_shape = shape_of(left), shape_of(right)
        if left_shape == right_shape:
            return left, right
        shape = _common_shape(left_shape, right_shape)
        return (
            left if left_shape == shape else _broadcast(left, shape),
            right if right_shape == shape else _broadcast(right, shape),
        )

    def binary_op_type_checking_impl(self, left: Any, right: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = type(left) is type(right) is tl.tensor
        if tensors and left.dtype is right.dtype and left.dtype.name in _NEVER_PROMOTED:
            return self.broadcast_impl_value(left, right)
        return super().binary_op_type_checking_impl(left, right, *args, **kwargs)


BUILDER = Builder()
SEMANTIC = _Semantic(BUILDER)

# Two operands of one of these types keep it under every operator.
_NEVER_PROMOTED = frozenset({"int1", "int32", "uint32", "int64", "uint64", "fp32", "fp64"})
_common_shape = functools.cache(np.broadcast_shapes)
_block_types: dict[tuple[str, tuple[int, ...]], Any] = {}


def _block_type(dtype: Any, shape: tuple[int, ...]) -> Any:
    key = dtype.name, shape  # Pointer types have no hash.
    if key not in _block_types:
        _block_types[key] = tl.block_type(dtype, list(shape))
    return _block_types[key]


def _broadcast(value: Any, shape: tuple[int, ...]) -> Any:
    data = np.empty(shape, value.handle.data.dtype)
    data[...] = value.handle.data
    return tl.tensor(Handle(data, value.dtype), _block_type(value.dtype, shape))


def tensor(handle: Any, shape: tuple[int, ...]) -> Any:
    """A tensor of the given shape. A scalar has the shape (), and data of one element."""
    data = handle.data.reshape(shape or 1)
    dtype = handle.dtype
    return tl.tensor(Handle(data, dtype), _block_type(dtype, shape) if shape else dtype)


def shape_of(value: Any) -> tuple[int, ...]:
    return value.handle.data.shape if value.type.is_block() else ()


def plain(value: Any) -> Any:
    """A compile-time constant as the Python value it holds; anything else as it is."""
    return value.value if type(value) is tl.constexpr else value
