"""Reductions and scans as trees over whole arrays: log2(n) calls of the combine function.

Triton's interpreter makes one call per element, from left to right, which is slow and rounds worse
than a GPU. Operands keep their order here, so a combine function need only be associative.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from . import floats
from .builder import SEMANTIC, Handle, plain, shape_of, tensor

_Arrays = list[np.ndarray]
_Combine = Callable[[_Arrays, _Arrays], _Arrays]

# The combine functions of tl.sum, tl.max and their kin, which numpy applies directly.
_UFUNCS = {
    "triton.language.standard._sum_combine": np.add,
    "triton.language.standard._prod_combine": np.multiply,
    "triton.language.standard._elementwise_max": np.fmax,
    "triton.language.standard._elementwise_min": np.fmin,
}


class BranchOnBlock(TypeError):
    """A kernel used a tensor of several elements as a condition."""


def _combiner(function: Callable[..., Any], dtypes: list[Any]) -> _Combine:
    ufunc = _UFUNCS.get(f"{function.__module__}.{function.__name__}")
    if ufunc and dtypes[0].name not in floats.STORED_AS_BITS and not dtypes[0].is_bool():
        return lambda left, right: [ufunc(left[0], right[0])]

    def call(operands: _Arrays, shape: tuple[int, ...]) -> _Arrays:
        handles = map(Handle, operands, dtypes * 2)
        results = _as_tuple(function(*(tensor(handle, shape) for handle in handles)))
        return [
            np.broadcast_to(SEMANTIC.cast(SEMANTIC.to_tensor(x), dtype).handle.data, shape or 1)
            for x, dtype in zip(results, dtypes, strict=True)
        ]

    def combine(left: _Arrays, right: _Arrays) -> _Arrays:
        operands = [array.reshape(-1) for array in left + right]
        size = operands[0].size
        try:
            results = call(operands, (size,))
        except BranchOnBlock:  # Legal here: on a GPU the function is given scalars.
            each = [call([array[i : i + 1] for array in operands], ()) for i in range(size)]
            results = [np.concatenate(column) for column in zip(*each, strict=True)]
        return [result.reshape(left[0].shape) for result in results]

    return combine


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, tl.tensor | int | float) else tuple(value)


def _like(input: Any, arrays: _Arrays, shape: tuple[int, ...]) -> Any:
    pairs = zip(arrays, _as_tuple(input), strict=True)
    results = tuple(tensor(Handle(array, source.dtype), shape) for array, source in pairs)
    return results[0] if isinstance(input, tl.tensor) else results


def reduce(input: Any, axis: Any, combine_fn: Callable[..., Any], keep_dims: Any = False) -> Any:
    inputs, axis = _as_tuple(input), plain(axis)
    shape = shape_of(inputs[0])
    if axis is None:
        arrays = [x.handle.data.reshape(-1) for x in inputs]
        result_shape = (1,) * len(shape) if keep_dims else ()
    else:
        axis = range(len(shape))[axis]
        arrays = [np.moveaxis(x.handle.data, axis, 0) for x in inputs]
        result_shape = shape[:axis] + ((1,) if keep_dims else ()) + shape[axis + 1 :]
    combine = _combiner(combine_fn, [x.dtype for x in inputs])
    while len(arrays[0]) > 1:  # A block's sizes are powers of two.
        arrays = combine([a[0::2] for a in arrays], [a[1::2] for a in arrays])
    return _like(input, arrays, result_shape)


def reduce_with_indices(
    input: Any, axis: Any, combine_fn: Callable[..., Any], keep_dims: Any = False
) -> Any:
    shape = shape_of(input)
    indices = np.indices(shape, np.int32)[plain(axis)]
    return reduce((input, tensor(Handle(indices, tl.int32), shape)), axis, combine_fn, keep_dims)


def associative_scan(
    input: Any, axis: Any, combine_fn: Callable[..., Any], reverse: Any = False
) -> Any:
    """Sklansky's scan: in ever longer runs, the first half's total joins each of the second's."""
    inputs, axis = _as_tuple(input), plain(axis)
    order = slice(None, None, -1 if reverse else 1)
    arrays = [np.moveaxis(x.handle.data, axis, 0)[order].copy() for x in inputs]
    combine = _combiner(combine_fn, [x.dtype for x in inputs])
    length = len(arrays[0])
    for level in range(length.bit_length() - 1):
        half = 1 << level
        runs = [array.reshape(length // (2 * half), 2, half, -1) for array in arrays]
        totals = [np.broadcast_to(run[:, 0, -1:], run[:, 1].shape) for run in runs]
        results = [result.copy() for result in combine(totals, [run[:, 1] for run in runs])]
        for run, result in zip(runs, results, strict=True):
            run[:, 1] = result
    scanned = [np.moveaxis(array[order], 0, axis) for array in arrays]
    return _like(input, scanned, shape_of(inputs[0]))
