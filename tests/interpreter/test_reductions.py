import math

import pytest
import torch

from tests.interpreter.launching import assert_same, launch, tl, triton


@triton.jit
def square(x, N: tl.constexpr):
    return x + tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]


@triton.jit
def compose(scale_1, shift_1, scale_2, shift_2):
    """Associative, but not commutative."""
    return scale_1 * scale_2, shift_1 * scale_2 + shift_2


@triton.jit
def recurrence(scales, shifts, steps, last, AXIS: tl.constexpr, REVERSE: tl.constexpr):
    maps = tl.load(square(scales, 8)), tl.load(square(shifts, 8))
    tl.store(square(steps, 8), tl.associative_scan(maps, AXIS, compose, reverse=REVERSE)[1])
    tl.store(last + tl.arange(0, 8), tl.reduce(maps, AXIS, compose)[1])


def run_recurrence(scales, shifts):
    states = [shifts[0]]
    for scale, shift in zip(scales[1:], shifts[1:], strict=True):
        states.append(states[-1] * scale + shift)
    return torch.stack(states)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("reverse", [False, True])
def test_operands_keep_their_order(axis, reverse):
    scales, shifts = torch.randint(1, 5, (2, 8, 8), generator=torch.Generator().manual_seed(0))
    steps, last = torch.empty_like(scales), torch.empty_like(scales[0])
    launch(recurrence, scales, shifts, steps, last, AXIS=axis, REVERSE=reverse)
    scales, shifts, steps = (x.movedim(axis, 0) for x in (scales, shifts, steps))
    assert torch.equal(last, run_recurrence(scales, shifts)[-1])
    if reverse:
        scales, shifts, steps = (x.flip(0) for x in (scales, shifts, steps))
    assert torch.equal(steps, run_recurrence(scales, shifts))


@triton.jit
def of_rows(x, out, F: tl.constexpr, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), F(tl.load(square(x, N))))


def reduce_rows(function, x, dtype=None):
    out = torch.empty(len(x), dtype=dtype or x.dtype)
    launch(of_rows, x, out, F=function, N=len(x))
    return out


WITH_NAN = torch.tensor([[1, 3, 3, 2], [9, math.nan, 0, math.nan], [math.nan, 1, 2, 3], [0.0] * 4])


def test_inductors_argmax_takes_the_first_nan():
    from torch._inductor.runtime import triton_helpers

    @triton.jit
    def argmax(x):
        index = tl.broadcast_to(tl.arange(0, 4)[None, :], x.shape)
        return triton_helpers.max_with_index(x, index, 1)[1]

    assert torch.equal(reduce_rows(argmax, WITH_NAN, torch.int64), WITH_NAN.argmax(1))


@triton.jit
def tritons_max(x):
    return x.max(1)


@triton.jit
def tritons_argmin(x):
    return tl.argmin(x, 1)


def test_tritons_own_reductions():
    assert reduce_rows(tritons_max, WITH_NAN).tolist() == [3, 9, 3, 0]
    x = WITH_NAN.nan_to_num(5)
    assert torch.equal(reduce_rows(tritons_argmin, x, torch.int64), x.argmin(1))


@triton.jit
def larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def max_by_branching(x):
    return x.reduce(1, larger)


def test_a_combine_function_may_branch():
    x = WITH_NAN.nan_to_num(5)
    assert_same(reduce_rows(max_by_branching, x), x.amax(1))


@triton.jit
def column_sums(x):
    return tl.sum(x, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sums_are_pairwise(dtype):
    x = torch.full((512, 512), 0.1, dtype=dtype)
    assert_same(reduce_rows(column_sums, x), x[0] * 512)
