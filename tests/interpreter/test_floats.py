import math
from fractions import Fraction

import pytest
import torch

from tests.interpreter.launching import assert_same, elementwise, tl, triton

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
NARROW = [torch.bfloat16, torch.float16, *FLOAT8]


@triton.jit
def identity(x):
    return x


def every_value(dtype):
    codes = torch.arange(256**dtype.itemsize)
    return codes.to(torch.uint8 if dtype.itemsize == 1 else torch.uint16).view(dtype)


def around_every_tie(dtype):
    """Each finite value, each midpoint between two, and the float32 numbers next to those."""
    values = every_value(dtype).double()
    values = values[values.isfinite()].sort().values
    points = torch.cat([values, (values[1:] + values[:-1]) / 2]).float()
    up = torch.full_like(points, math.inf)
    return torch.cat([points, points.nextafter(up), points.nextafter(-up)])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_widening_is_exact(dtype):
    values = every_value(dtype)
    assert_same(elementwise(identity, values, dtype=torch.float32), values.float())


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrowing_rounds_to_nearest_even(dtype):
    values = torch.cat([around_every_tie(dtype), torch.tensor([math.nan])])
    assert_same(elementwise(identity, values, dtype=dtype), values.to(dtype))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_float8_saturates_and_halves_overflow(dtype):
    values = torch.tensor([3.4e38, math.inf, -math.inf])
    limit = torch.finfo(dtype).max if dtype in FLOAT8 else math.inf
    assert elementwise(identity, values, dtype=dtype).float().tolist() == [limit, limit, -limit]


def test_float64_is_rounded_to_bfloat16_once():
    just_above_a_tie = torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64)
    assert elementwise(identity, just_above_a_tie, dtype=torch.bfloat16).item() == 1 + 2**-7


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint8], ids=str)
def test_integers_and_bfloat16(dtype):
    integers = torch.arange(-3000, 3000).to(dtype)
    halves = elementwise(identity, integers, dtype=torch.bfloat16)
    assert_same(halves, integers.bfloat16())
    assert_same(elementwise(identity, halves, dtype=dtype), halves.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_toward_zero(dtype):
    target = tl.bfloat16 if dtype == torch.bfloat16 else tl.float16

    @triton.jit
    def truncate(x):
        return x.to(target, fp_downcast_rounding="rtz")

    almost = 1 + 0.99 * torch.finfo(dtype).eps
    assert elementwise(truncate, torch.tensor([almost, -almost]), dtype=dtype).tolist() == [1, -1]


@triton.jit
def arithmetic(a, b):
    return tl.where(a < b, a * b - 0.3, -a + tl.full([1], 1.7, a.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_operation_on_halves_is_rounded(dtype):
    a, b = torch.randn(2, 500, generator=torch.Generator().manual_seed(0)).to(dtype)
    small, large = torch.tensor([0.3, 1.7], dtype=dtype)
    assert_same(elementwise(arithmetic, a, b), torch.where(a < b, a * b - small, -a + large))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_fma_keeps_the_whole_product(dtype):
    a, b = torch.randn(2, 200, dtype=dtype, generator=torch.Generator().manual_seed(0))
    c = -(a * b)
    rows = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in rows]
    assert any(exact)
    assert elementwise(tl.fma, a, b, c).tolist() == exact


def test_fma_does_not_round_twice():
    # The sum is 2**-70 short of a tie between float32 numbers, which float64 cannot tell.
    a, b, c = torch.tensor([[1 + 2**-23], [2**-24 - 2**-47], [1 + 2**-23]])
    assert elementwise(tl.fma, a, b, c).item() == 1 + 2**-23


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_fma_of_special_values(dtype):
    special = torch.tensor([0.0, -0.0, 2.0, math.inf, -math.inf, math.nan], dtype=dtype)
    a, b, c = torch.cartesian_prod(special, special, special).T.contiguous()
    assert_same(elementwise(tl.fma, a, b, c), a * b + c)
