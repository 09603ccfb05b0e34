"""Denormals, overflowing sums, the sign of a NaN and huge quotients, right and wrong."""

import contextlib
import math

import pytest
import torch

from tests.verdict.kernels import randn, verdict

INF, NAN, TOP, TINY = math.inf, math.nan, torch.finfo().max, torch.finfo().tiny


def flush(x):
    return x.masked_fill(x.abs() < TINY, 0)


@contextlib.contextmanager
def flushing(on):
    if on and not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class TestDenormals:
    X = torch.logspace(-44, -34, 64) * randn(64).sign()

    @pytest.mark.parametrize("judge_flushes", [False, True])
    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x * 1e30,
            lambda x: x.abs().sqrt(),
            lambda x: x.relu(),
            lambda x: x > 0,
            lambda x: x.double() * 1e30,
            lambda x: x.view(8, 8).sum(1) * 1e30,
            lambda x: x.view(8, 8) @ torch.full((8, 2), 1e30),
        ],
    )
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_some_threads_read_an_input_as_zero(self, function, judge_flushes, dtype):
        x = self.X.to(dtype)
        if dtype != torch.float32:
            x, function = x, lambda x, function=function: function(x.float())
        actual = function(torch.cat([flush(x[:16]), x[16:]]))
        wrong = function(x.masked_fill(x.abs() < 100 * TINY, 0))
        with flushing(judge_flushes):
            assert verdict(function, [x], actual).passed
            assert not verdict(function, [x], wrong).passed

    def test_one_product_is_flushed_and_the_other_is_fused(self):
        def reference(y, a, b):
            return (y * a - y * b) * 40

        y, a, b = torch.full((64,), 2 * TINY), randn(64), randn(64, seed=1)
        fused = flush((flush(y * a).double() - y.double() * b).float()) * 40
        assert verdict(reference, [y, a, b], fused).passed
        assert not verdict(reference, [y * 1e4, a, b], reference(y * 1e4, a, b) * 1.001).passed

    def test_a_copy_keeps_its_denormals(self):
        assert not verdict(lambda x: x.flip(0), [self.X], flush(self.X).flip(0)).passed


SUMS = {
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean(1),
    "cumsum": lambda x: x.cumsum(1)[:, -1],
    "matmul": lambda x: x @ x.new_ones(8),
    "scatter": lambda x: x.new_zeros(len(x), 1).index_add(1, torch.zeros(8, dtype=torch.long), x)[
        :, 0
    ],
}


# Terms as shares of the largest float, and all that their sum can be.
ROWS = [
    ([0.6, -0.6, 0.6, -0.6, 0.5, -0.4, 0, 0], "inf -inf nan finite"),
    ([0.6, 0.6, -0.5, -0.4, 0, 0, 0, 0], "inf finite"),
    ([-0.6, 0.3, -0.6, 0.3, 0, 0, 0, 0], "-inf finite"),
    ([0.4, -0.4, 0.4, -0.3, 0, 0, 0, 0], "finite"),
    ([INF, -0.6, -0.6, 0, 0, 0, 0, 0], "inf nan"),
]


class TestOverflow:
    @pytest.mark.parametrize("name", SUMS)
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_a_sum_gives_only_what_some_order_gives(self, name, dtype):
        top, rows, claims, wrong = torch.finfo(dtype).max, [], [], []
        for terms, possible in ROWS:
            exact = sum(terms[1:] if INF in terms else terms) / (8 if name == "mean" else 1) * top
            values = {"inf": INF, "-inf": -INF, "nan": NAN, "finite": exact, "off": exact * 0.9}
            rows += [terms] * len(values)
            claims += values.values()
            wrong += [key not in possible.split() for key in values]
        x, actual = torch.tensor(rows, dtype=dtype) * top, torch.tensor(claims, dtype=dtype)
        assert verdict(SUMS[name], [x], actual).masks[0].tolist() == wrong

    def test_what_follows_from_an_overflow(self):
        def reference(x):
            return (x / x.sum(1, keepdim=True)).exp() + 0.1

        x = torch.tensor([[0.6, -0.6, 0.6, -0.5]]) * TOP
        assert verdict(reference, [x], torch.full_like(x, 1.1)).passed

    @pytest.mark.parametrize("reference", [lambda x: x.prod(1), lambda x: x.cumprod(1)[:, -1]])
    @pytest.mark.parametrize(
        ("factors", "right", "wrong"),
        [
            ([0, 2, 1e30, 1e30], [0, NAN], [1, INF]),
            ([1e-30, -2, 1e30, 1e30], [-2e30, -INF], [-3e30, INF]),
            ([0, 2, 1e10, 1e10], [0], [NAN, INF]),
        ],
    )
    def test_a_product(self, reference, factors, right, wrong):
        x = torch.tensor([factors])
        for value in right + wrong:
            actual = torch.tensor([value], dtype=x.dtype)
            assert verdict(reference, [x], actual).passed == (value in right), value

    def test_a_scan_groups_only_neighbours(self):
        x = torch.tensor([1e20, 1e-20] * 4)
        assert not verdict(lambda x: x.cumprod(0)[-1], [x], torch.tensor(NAN)).passed

    @pytest.mark.parametrize("value", [INF, NAN])
    def test_a_variance(self, value):
        x, actual = randn(16, 300), torch.full((16,), value)
        assert verdict(lambda x: x.var(1), [x * 2e18], actual).passed
        assert not verdict(lambda x: x.var(1), [x * 2e17], actual).passed
        assert not verdict(lambda x: x.var(1), [x * 2e18], torch.full((16,), -INF)).passed

    def test_float16_accumulates_in_float32(self):
        x = torch.tensor([[6e4, 6e4, -6e4, -5e4]] * 16).half()
        assert not verdict(SUMS["sum"], [x], torch.full((16,), INF).half()).passed


class TestTheSignOfANan:
    READERS = (
        lambda y: torch.ones_like(y).copysign(y),
        lambda y: torch.full_like(y, 0.3).exp().copysign(y).view(4, -1).sum(1),
        torch.signbit,
        lambda y: y.view(torch.int32 if y.dtype == torch.float32 else torch.int16) < 0,
        lambda y: y.view(torch.uint8),
    )

    @pytest.mark.parametrize("read", READERS)
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_is_open_only_for_a_computed_nan(self, read, dtype):
        x = randn(40, dtype=dtype)
        root = x.sqrt()
        other = root.clone()
        bits = other.view(torch.int32 if dtype == torch.float32 else torch.int16)
        bits[root.isnan()] ^= torch.iinfo(bits.dtype).min
        assert verdict(lambda x: read(x.sqrt()), [x], read(other)).passed
        assert not verdict(lambda x: read(x.sqrt()), [x], read(-root.nan_to_num(1))).passed
        assert not verdict(lambda y: read(y.clone()), [root], read(other)).passed


def floored(a, b):
    """The vectorised C++ remainder."""
    return a - (a / b).floor() * b


class TestRemainders:
    @pytest.mark.parametrize("scale", [1, 100, 10_000])
    def test_the_cpp_formula_passes_on_ordinary_quotients(self, scale):
        a, b = randn(5000) * scale, randn(5000, seed=1).abs() + 0.5
        assert verdict(torch.remainder, [a, b], floored(a, b)).passed
        assert verdict(lambda a: a % 0.7, [a], floored(a, torch.tensor(0.7))).passed
        assert not verdict(torch.remainder, [a, b], a.fmod(b)).passed

    def test_it_may_wrap_where_the_quotient_rounds_to_an_integer(self):
        a, b = torch.arange(1.0, 40), torch.full((39,), 0.1)
        assert verdict(torch.remainder, [a, b], floored(a, b)).passed

    def test_an_exact_multiple_leaves_nothing(self):
        a, b = torch.arange(1.0, 9) * 7, torch.full((8,), 7.0)
        assert not verdict(torch.remainder, [a, b], b).passed

    @pytest.mark.parametrize("function", [torch.remainder, torch.fmod])
    def test_exact_inputs_excuse_no_lost_digits(self, function):
        a, b = 2.0 ** torch.arange(30, 62), torch.full((32,), 7.0)
        (mismatch,) = verdict(function, [a, b], floored(a, b)).mismatches
        assert mismatch.mismatched == 32

    def test_nor_for_a_fraction(self):
        assert not verdict(torch.frac, [torch.full((4,), 2.0**22 + 0.5)], torch.zeros(4)).passed

    def test_a_rounded_dividend_does(self):
        a, b = randn(32).abs() * 1e9, torch.full((32,), 7.0)
        result = verdict(lambda a, b: a / 3 % b, [a, b], a * torch.tensor(1 / 3) % b)
        assert result.passed
        assert result.ill_conditioned == "aten.remainder.Tensor"
