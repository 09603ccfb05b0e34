"""The arithmetic under Triton's language: its numpy builder, with a GPU's results.

Triton's typing rules over our builder, and the tensors they work on.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as stock

from ..base.errors import OutOfBoundsError
from . import floats
from .memory import LaunchMemory

# Any real sleep hands the GIL to the program that is being waited for.
_SPIN_SECONDS = 1e-4

_scalar_numpy_dtype = functools.cache(stock._get_np_dtype)


def numpy_dtype(dtype: Any) -> np.dtype:
    scalar = dtype.scalar
    return _scalar_numpy_dtype(tl.uint64 if scalar.is_ptr() else scalar)


class DeviceAssertError(RuntimeError):
    """A `tl.device_assert` failed, as for an index out of bounds. On a GPU this is fatal."""


class Abandoned(Exception):
    """Ends a program that may be waiting for another that has failed."""


class Handle(stock.TensorHandle):
    """Skips the size check that Triton's handle makes on every operation."""

    def __init__(self, data: np.ndarray, dtype: Any) -> None:
        self.data = data
        self.dtype = dtype
        self.attr: dict[str, Any] = {}


class _ProgramState(threading.local):
    index = (0, 0, 0)
    grid = (1, 1, 1)
    # Shared by programs that run side by side, and set when one of them fails.
    failure: threading.Event | None = None
    memory: LaunchMemory | None = None  # None if the kernel may have addresses from elsewhere


program = _ProgramState()


def numbers(handle: Any) -> np.ndarray:
    return floats.decode(handle.data, handle.dtype.scalar.name)


def rounded(values: np.ndarray, dtype: Any, toward_zero: bool = False) -> Handle:
    if dtype.is_floating():
        return Handle(floats.encode(values, dtype.name, toward_zero), dtype)
    return Handle(values.astype(numpy_dtype(dtype)), dtype)


def through_torch(function: Callable[..., torch.Tensor]) -> Callable[[np.ndarray], np.ndarray]:
    """A torch function on float64 arrays, unseen by the user's dispatch and function modes."""

    def apply(values: np.ndarray) -> np.ndarray:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return function(torch.from_numpy(values.astype(np.float64))).numpy()

    return apply


class Builder(stock.InterpreterBuilder):
    def __init__(self) -> None:
        super().__init__()
        # As Inductor compiles: device asserts are on, and integers wrap without a check.
        self.options: Any = dataclasses.replace(
            self.options,
            debug=True,
            sanitize_overflow=False,
            supported_fp8_dtypes=floats.FLOAT8_NAMES,
        )

    @property
    def grid_idx(self) -> tuple[int, int, int]:
        return program.index

    @property
    def grid_dim(self) -> tuple[int, int, int]:
        return program.grid

    def get_bf16(self, value: float) -> Handle:
        return rounded(np.array([value], np.float32), tl.bfloat16)

    def cast_impl(self, source: Any, target: Any) -> Handle:
        return rounded(numbers(source), target.scalar)

    def create_fp_to_fp(self, source: Any, target: Any, rounding: Any) -> Handle:
        return rounded(numbers(source), target.scalar, rounding == ir.ROUNDING_MODE.RTZ)

    def binary_op(self, left: Any, right: Any, op: Callable[..., np.ndarray]) -> Handle:
        dtype = left.dtype.scalar
        if dtype.name in floats.STORED_AS_BITS:
            result = op(numbers(left), numbers(right))
            return Handle(result, tl.int1) if result.dtype == bool else rounded(result, dtype)
        if dtype.name == "int1" and op in (np.add, np.subtract):
            op = np.not_equal  # One-bit integers wrap around.
        result = op(left.data, right.data)
        if result.dtype == bool:
            return Handle(result, tl.int1)
        return Handle(result.astype(left.data.dtype, copy=False), dtype)

    def unary_op(self, value: Any, op: Callable[..., np.ndarray]) -> Handle:
        return rounded(op(numbers(value)), value.dtype.scalar)

    def create_minnumf(self, left: Any, right: Any) -> Handle:
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left: Any, right: Any) -> Handle:
        return self.binary_op(left, right, np.fmax)

    def create_clampf(self, value: Any, low: Any, high: Any, propagate_nan: Any) -> Handle:
        if propagate_nan == ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(value, low), high)
        return self.create_minimumf(self.create_maximumf(value, low), high)

    def create_fma(self, a: Any, b: Any, c: Any) -> Handle:
        return rounded(floats.fma(numbers(a), numbers(b), numbers(c)), c.dtype.scalar)

    def create_erf(self, value: Any) -> Handle:
        return rounded(through_torch(torch.erf)(value.data), value.dtype.scalar)

    def create_dot(self, a: Any, b: Any, accumulator: Any, *precision: Any) -> Handle:
        total = numbers(accumulator)
        wide = np.float32 if total.dtype == np.float16 else total.dtype
        product = np.matmul(numbers(a).astype(wide), numbers(b).astype(wide))
        return rounded(product + total, accumulator.dtype.scalar)

    def create_splat(self, block: Any, value: Any) -> Handle:
        data = np.empty(block.shape, numpy_dtype(value.dtype))
        data[...] = value.data
        return Handle(data, value.dtype.scalar)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise DeviceAssertError(f"device-side assert in program {program.index}: {message}")

    def create_masked_load(self, pointer: Any, mask: Any, *rest: Any) -> Any:
        if memory := program.memory:
            try:
                memory.load(program.index, pointer, mask.data)
            except OutOfBoundsError as error:
                if error.file not in error.reported:
                    raise
                mask = Handle(mask.data & memory.is_inside(pointer.data), mask.dtype)
        return super().create_masked_load(pointer, mask, *rest)

    def create_masked_store(self, pointer: Any, value: Any, mask: Any, *rest: Any) -> Any:
        if program.memory:
            program.memory.store(program.index, pointer, mask.data, value)
        return super().create_masked_store(pointer, value, mask, *rest)

    def create_atomic_cas(self, pointer: Any, expected: Any, value: Any, *order: Any) -> Any:
        _before_atomic(pointer, True, order[0])
        return super().create_atomic_cas(*map(_dense, (pointer, expected, value)), *order)

    def create_atomic_rmw(self, op: Any, pointer: Any, value: Any, mask: Any, *order: Any) -> Any:
        pointer, value, mask = map(_dense, (pointer, value, mask))
        _before_atomic(pointer, mask.data, order[0])
        if op == ir.ATOMIC_OP.FADD and value.dtype.scalar.name in ("bf16", "fp16"):
            return self._atomic_add_halves(pointer, value, mask)
        return super().create_atomic_rmw(op, pointer, value, mask, *order)

    def _atomic_add_halves(self, pointer: Any, value: Any, mask: Any) -> Handle:
        """Each round serves one lane per address, so that every addition is rounded."""
        before = np.zeros_like(value.data)
        waiting = np.flatnonzero(mask.data)
        with _HALVES_LOCK:
            while waiting.size:
                addresses, first = np.unique(pointer.data.flat[waiting], return_index=True)
                lanes, waiting = waiting[first], np.delete(waiting, first)
                everywhere = np.ones(lanes.size, bool)
                addend = value.data.flat[lanes]
                old = stock._interpreter.load(addresses, everywhere, addend, addend.dtype)
                new = self.create_fadd(Handle(old, value.dtype), Handle(addend, value.dtype))
                stock._interpreter.store(addresses, new.data, everywhere)
                before.flat[lanes] = old
        return Handle(before, value.dtype.scalar)


_HALVES_LOCK = threading.Lock()


def _before_atomic(pointer: Any, mask: Any, semantic: Any) -> None:
    """Programs wait for each other by spinning on an atomic, so the others get a turn."""
    if program.memory:
        program.memory.require_inside("store", program.index, pointer, mask)
        if semantic != ir.MEM_SEMANTIC.RELAXED:
            program.memory.synchronize(program.index)
    if program.failure is not None:
        if program.failure.is_set():
            raise Abandoned
        time.sleep(_SPIN_SECONDS)


def _dense(handle: Any) -> Handle:
    """Triton's native atomics ignore strides, so a broadcast operand must be copied."""
    return Handle(np.ascontiguousarray(handle.data), handle.dtype)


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
