"""Launches test kernels in the interpreter. This needs no TRITON_INTERPRET, so no subprocess."""

import inspect

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


def launch(kernel, *args, grid=(1,), cooperative=False, **constants):
    from acccheck import interpreter

    interpreter.install()
    arguments = inspect.signature(kernel.fn).bind(*args, **constants).arguments
    types = dict.fromkeys(constants, "constexpr")
    interpreter.launch(kernel, grid, arguments, types, cooperative)


@triton.jit
def _elementwise(out, inputs, size, F: tl.constexpr, ARITY: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    a = tl.load(inputs[0] + i, i < size)
    if ARITY == 1:
        result = F(a)
    elif ARITY == 2:
        result = F(a, tl.load(inputs[1] + i, i < size))
    else:
        result = F(a, tl.load(inputs[1] + i, i < size), tl.load(inputs[2] + i, i < size))
    tl.store(out + i, result, i < size)


def elementwise(function, *inputs, dtype=None):
    """`function` of the language, applied to vectors; the store casts its result to `dtype`."""
    out = torch.empty(len(inputs[0]), dtype=dtype or inputs[0].dtype)
    block = triton.next_power_of_2(len(out))
    launch(_elementwise, out, inputs, len(out), F=function, ARITY=len(inputs), BLOCK=block)
    return out


def assert_same(actual, expected):
    """Equal values, NaN for NaN, and zeros of the same sign."""
    assert actual.dtype == expected.dtype
    actual, expected = actual.double(), expected.double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual[actual == 0].signbit(), expected[expected == 0].signbit())
