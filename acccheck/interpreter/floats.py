"""Floating-point formats and roundings that numpy lacks.

The interpreter stores bfloat16 and float8 values as unsigned integers holding their bits. Formats
go by Triton's names.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch

_NATIVE = {"fp16": np.float16, "fp32": np.float32, "fp64": np.float64}
# What NVIDIA's cvt instruction gives for any NaN.
_BFLOAT16_NAN = 0x7FFF
# Veltkamp's constant, which splits a float64 into two halves whose products are exact.
_SPLITTER = 2.0**27 + 1
# The OCP 8-bit formats, then AMD's.
FLOAT8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
STORED_AS_BITS = frozenset({"bf16", *FLOAT8})


def through_torch(function: Callable[..., torch.Tensor], values: np.ndarray) -> np.ndarray:
    """Applies a torch function, unseen by the user's dispatch and function modes."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return function(torch.from_numpy(values)).numpy()


def decode(data: np.ndarray, name: str) -> np.ndarray:
    """The numbers that stored data stands for, exactly."""
    if name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return _float8_values(name)[data] if name in FLOAT8 else data


def encode(values: np.ndarray, name: str, toward_zero: bool = False) -> np.ndarray:
    """Numbers as stored in a float format, rounded once: by default to nearest, ties to even."""
    if name in FLOAT8:
        return _to_float8(values, _float8_values(name), toward_zero)
    if name == "bf16":
        return _to_bfloat16(values, toward_zero)
    rounded = values.astype(_NATIVE[name])
    if toward_zero:
        too_far = np.abs(rounded) > np.abs(values)
        return np.where(too_far, np.nextafter(rounded, np.zeros_like(rounded)), rounded)
    return rounded


@functools.cache
def _float8_values(name: str) -> np.ndarray:
    """The value of each of the 256 codes."""
    return through_torch(lambda x: x.view(FLOAT8[name]).float(), np.arange(256, dtype=np.uint8))


def _to_float8(values: np.ndarray, table: np.ndarray, toward_zero: bool) -> np.ndarray:
    """Saturates, infinities included, as Triton's `cvt.rn.satfinite` does, and torch does not."""
    finite = table[:128][np.isfinite(table[:128])].astype(np.float64)
    magnitude = np.abs(values.astype(np.float64))
    if toward_zero:
        codes = np.searchsorted(finite, magnitude, side="right") - 1
    else:
        midpoints = (finite[:-1] + finite[1:]) / 2
        down = np.searchsorted(midpoints, magnitude, side="left")
        codes = np.where(down % 2 == 0, down, np.searchsorted(midpoints, magnitude, side="right"))
    codes = codes | (np.signbit(values) << 7)
    # AMD's formats have their NaN where negative zero would be.
    nan = 0x80 if np.isnan(table[0x80]) else 0x7F
    return np.where(np.isnan(values), nan, np.where(codes == nan, 0, codes)).astype(np.uint8)


def _to_bfloat16(values: np.ndarray, toward_zero: bool) -> np.ndarray:
    single = values.astype(np.float32, copy=False)
    if values.dtype != np.float32:
        single = _round_to_odd(single, values.astype(np.float64) - single)
    bits = single.view(np.uint32)
    if not toward_zero:
        bits = bits + 0x7FFF + ((bits >> 16) & 1)
    return np.where(np.isnan(single), _BFLOAT16_NAN, bits >> 16).astype(np.uint16)


def _round_to_odd(rounded: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Makes the last bit of inexact results 1, so that a second, coarser rounding is correct."""
    even = rounded.view(f"u{rounded.itemsize}") & 1 == 0
    neighbour = np.nextafter(rounded, np.copysign(np.inf, error).astype(rounded.dtype))
    return np.where(even & (error != 0) & np.isfinite(error), neighbour, rounded)


def _two_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _two_product(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    a_high, b_high = (x * _SPLITTER - (x * _SPLITTER - x) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    product = a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c` as a float64 that rounds correctly to the operands' type.

    For float64 operands this is Boldo and Melquiond's emulation, which holds while the product's
    parts neither overflow nor underflow.
    """
    if a.dtype != np.float64:
        return _round_to_odd(*_two_sum(a.astype(np.float64) * b, c.astype(np.float64)))
    product, product_error = _two_product(a, b)
    total, total_error = _two_sum(c, product)
    correction = _round_to_odd(*_two_sum(total_error, product_error))
    return np.where(np.isfinite(correction) & (correction != 0), total + correction, total)
