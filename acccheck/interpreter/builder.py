"""The arithmetic under Triton's language, with a GPU's results.

Triton's typing rules (its "semantic") call a builder for each operation. Ours works on numpy
arrays, as that of Triton's own interpreter does, and corrects it. The commonest operations skip the
typing rules, which cost ten times what numpy does on a small block. `PATCHES` make Triton's
tensors and types work with this builder.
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
from ..base.patching import Patch
from . import floats
from .memory import LaunchMemory, tagged, untagged

_Function = Callable[..., Any]

# Any real sleep hands the GIL to the program that is being waited for.
_SPIN_SECONDS = 1e-4

_MAY_OVERFLOW = (np.add, np.subtract, np.multiply, np.left_shift)

_scalar_numpy_dtype = functools.cache(stock._get_np_dtype)


def _numpy_dtype(dtype: Any) -> np.dtype:
    scalar = dtype.scalar
    return _scalar_numpy_dtype(tl.uint64 if scalar.is_ptr() else scalar)


class DeviceAssertError(RuntimeError):
    """A `tl.device_assert` failed, as for an index out of bounds. On a GPU this is fatal."""


class ProgramAbandoned(Exception):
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
    memory = LaunchMemory(None, 1)


program = _ProgramState()


def numbers(handle: Any) -> np.ndarray:
    return floats.decode(handle.data, handle.dtype.scalar.name)


def rounded(values: np.ndarray, dtype: Any, toward_zero: bool = False) -> Handle:
    if dtype.is_floating():
        return Handle(floats.encode(values, dtype.name, toward_zero), dtype)
    return Handle(values.astype(_numpy_dtype(dtype)), dtype)


class Builder(stock.InterpreterBuilder):
    """Carries out each operation of a kernel on numpy arrays, and gives a GPU's result.

    It extends the builder of Triton's own interpreter, and replaces the operations in which that
    one differs from compiled code, such as those on bfloat16.
    """

    grid_idx = property(lambda _: program.index)
    grid_dim = property(lambda _: program.grid)

    def __init__(self) -> None:
        super().__init__()
        # As Inductor compiles: device asserts are on, and integers wrap without a check.
        float8 = tuple(floats.FLOAT8)
        self.options: Any = dataclasses.replace(
            self.options, debug=True, sanitize_overflow=False, supported_fp8_dtypes=float8
        )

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
        may_wrap = program.memory.is_huge and dtype.name == "int32" and op in _MAY_OVERFLOW
        if may_wrap and (result != op(left.data, right.data, dtype=np.int64)).any():
            program.memory.overflowed()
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
        return self.unary_op(value, lambda x: floats.through_torch(torch.erf, x.astype(np.float64)))

    def create_dot(self, a: Any, b: Any, accumulator: Any, *precision: Any) -> Handle:
        total = numbers(accumulator)
        wide = np.float32 if total.dtype == np.float16 else total.dtype
        product = np.matmul(numbers(a).astype(wide), numbers(b).astype(wide))
        return rounded(product + total, accumulator.dtype.scalar)

    def create_splat(self, block: Any, value: Any) -> Handle:
        data = np.empty(block.shape, _numpy_dtype(value.dtype))
        data[...] = value.data
        return Handle(data, value.dtype.scalar)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise DeviceAssertError(f"device-side assert in program {program.index}: {message}")

    def create_int_to_ptr(self, value: Any, target: Any) -> Handle:
        return Handle(tagged(value.data.astype(np.uint64)), target.scalar)

    def create_ptr_to_int(self, pointer: Any, target: Any) -> Handle:
        return rounded(untagged(pointer.data), target.scalar)

    def create_masked_load(self, pointer: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        memory = program.memory
        try:
            memory.access("load", program.index, pointer, mask.data)
        except OutOfBoundsError as error:
            if error.file not in error.reported:
                raise
            mask = Handle(memory.is_inside(pointer.data) & mask.data, tl.int1)
        value = super().create_masked_load(_address(pointer), mask, *rest, **options)
        memory.loaded(program.index, pointer, value)
        return value

    def create_masked_store(self, pointer: Any, value: Any, mask: Any, *rest: Any) -> Any:
        program.memory.access("store", program.index, pointer, mask.data, value.data)
        return super().create_masked_store(_address(pointer), value, mask, *rest)

    def create_atomic_cas(self, pointer: Any, expected: Any, value: Any, *order: Any) -> Any:
        _before_atomic(pointer, np.ones(1, bool), order[0])
        return super().create_atomic_cas(*map(_dense, (_address(pointer), expected, value)), *order)

    def create_atomic_rmw(self, op: Any, pointer: Any, value: Any, mask: Any, *order: Any) -> Any:
        _before_atomic(pointer, mask.data, order[0])
        pointer, value, mask = map(_dense, (_address(pointer), value, mask))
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
    program.memory.access("atomic", program.index, pointer, mask)
    if semantic != ir.MEM_SEMANTIC.RELAXED:
        program.memory.synchronize(program.index)
    if program.failure is not None:
        if program.failure.is_set():
            raise ProgramAbandoned
        time.sleep(_SPIN_SECONDS)


def _address(pointer: Any) -> Handle:
    return Handle(untagged(pointer.data), pointer.dtype)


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

    def cast(self, value: Any, target: Any, *rounding: Any, **options: Any) -> Any:
        if value.dtype is target:
            return value
        is_plain = value.dtype.name in _PLAIN_CASTS and target.name in _PLAIN_CASTS
        if is_plain and not any((*rounding, *options.values())):
            return tensor(rounded(numbers(value.handle), target), shape_of(value))
        return super().cast(value, target, *rounding, **options)

    def expand_dims(self, value: Any, axis: int) -> Any:
        shape = shape_of(value)
        shape = (*shape[:axis], 1, *shape[axis:])
        return _tensor(value.handle.data.reshape(shape), value.dtype, shape)


BUILDER = Builder()
SEMANTIC = _Semantic(BUILDER)

_PLAIN_CASTS = frozenset({"int32", "int64", "bf16", "fp16", "fp32"})
# Of two operands of these types, the one that comes first is converted to the other's.
_PROMOTION = (tl.int32, tl.int64, tl.float32)
_RANKS = {dtype.name: rank for rank, dtype in enumerate(_PROMOTION)}
_NUMPY_TYPES = (np.int32, np.int64, np.float32)
_SMALLEST_FLOAT32, _LARGEST_FLOAT32 = 2.0**-126, (2 - 2**-23) * 2.0**127
_common_shape = functools.cache(np.broadcast_shapes)
_blank_tensors: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}


def _quick_operation(op: Any, left: Any, right: Any) -> Any:
    """`op` as Triton's typing rules would apply it, or None if they are needed after all."""
    (a, a_rank, a_is_block), (b, b_rank, b_is_block) = _operand(left), _operand(right)
    if a is None or b is None or program.memory.is_huge:
        return None
    if op is np.bitwise_and or op is np.bitwise_or:
        if not a.dtype == b.dtype == bool:
            return None
        result, dtype = op(a, b), tl.int1
    elif a_rank >= 0 and b_rank >= 0:
        rank = 2 if op is np.divide else max(a_rank, b_rank)
        kind = _NUMPY_TYPES[rank]
        result = op(a.astype(kind, copy=False), b.astype(kind, copy=False))
        dtype = tl.int1 if result.dtype == bool else _PROMOTION[rank]
    elif op is np.add and a_rank < 0 <= b_rank < 2 and left.dtype.is_ptr():
        width = max(1, left.dtype.element_ty.primitive_bitwidth // 8)
        result, dtype = a + np.multiply(b, width, dtype=np.int64).view(np.uint64), left.dtype
    else:
        return None
    return _tensor(result, dtype, result.shape if a_is_block or b_is_block else ())


def _operand(value: Any) -> tuple[Any, int, bool]:
    """Its data, the place of its type in `_PROMOTION` or else -1, and whether it is a block."""
    kind = type(value)
    if kind is tl.tensor:
        return value.handle.data, _RANKS.get(value.dtype.name, -1), value.type is not value.dtype
    if kind is int and -(2**31) <= value < 2**31:
        return np.int32(value), 0, False
    if kind is float and (not value or _SMALLEST_FLOAT32 <= abs(value) <= _LARGEST_FLOAT32):
        return np.float32(value), 2, False
    return _operand(value.value) if kind is tl.constexpr else (None, -1, False)


def _broadcast(value: Any, shape: tuple[int, ...]) -> Any:
    data = np.empty(shape, value.handle.data.dtype)
    data[...] = value.handle.data
    return _tensor(data, value.dtype, shape)


def tensor(handle: Any, shape: tuple[int, ...]) -> Any:
    """A tensor of the given shape. A scalar has the shape (), and data of one element."""
    return _tensor(handle.data.reshape(shape or 1), handle.dtype, shape)


def _tensor(data: np.ndarray, dtype: Any, shape: tuple[int, ...]) -> Any:
    key = dtype.name, shape  # Pointer types have no hash.
    if (blank := _blank_tensors.get(key)) is None:
        kind = tl.block_type(dtype, list(shape)) if shape else dtype
        blank = _blank_tensors[key] = vars(tl.tensor(None, kind))
    result = object.__new__(tl.tensor)
    result.__dict__ = {**blank, "handle": Handle(data, dtype)}
    return result


def shape_of(value: Any) -> tuple[int, ...]:
    return value.handle.data.shape if value.type.is_block() else ()


def plain(value: Any) -> Any:
    """A compile-time constant as the Python value it holds; anything else as it is."""
    return value.value if type(value) is tl.constexpr else value


_QUICK_OPERATORS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or},
}


def _operator(builtin: _Function) -> _Function:
    """Python calls an operator without the `_semantic` that the compiler passes."""
    name = builtin.__name__.strip("_")
    op, order = _QUICK_OPERATORS.get(name.removeprefix("r")), -1 if name[0] == "r" else 1

    @functools.wraps(builtin)
    def operator(*args: Any, _semantic: Any = SEMANTIC, **kwargs: Any) -> Any:
        result = _quick_operation(op, *args[::order]) if op and _semantic is SEMANTIC else None
        return builtin(*args, **kwargs, _semantic=_semantic) if result is None else result

    return operator


def _remembering_shapes(initialize: _Function) -> _Function:
    """Building a tensor's shape out of constants costs more than most operations on its data."""
    known: dict[str, dict[str, Any]] = {}

    def __init__(tensor: Any, handle: Any, type: Any) -> None:
        if not isinstance(handle, stock.TensorHandle):
            return initialize(tensor, handle, type)
        if type.name not in known:
            known[type.name] = vars(tl.tensor(None, type))
        vars(tensor).update(known[type.name], handle=handle, type=type, dtype=type.scalar)

    return __init__


def _to_ir(original: _Function) -> _Function:
    """The builder works on the language's own types, which know their signedness."""
    return lambda dtype, builder: dtype if builder is BUILDER else original(dtype, builder)


_CORE = "triton.language.core"
_OPERATORS = [n for n, f in vars(tl.tensor).items() if n.startswith("__") and tl.core.is_builtin(f)]
PATCHES = (
    *(Patch(f"{_CORE}:tensor.{name}", _operator) for name in _OPERATORS),
    Patch(f"{_CORE}:tensor.T", lambda _: property(lambda x: SEMANTIC.permute(x, (1, 0)))),
    Patch(f"{_CORE}:tensor.__init__", _remembering_shapes),
    Patch(f"{_CORE}:dtype.to_ir", _to_ir),
    Patch(f"{_CORE}:block_type.to_ir", _to_ir),
    Patch("triton.runtime.interpreter:_get_np_dtype", lambda _: _numpy_dtype),
    Patch("triton.runtime.interpreter:interpreter_semantic", lambda _: SEMANTIC),
)
