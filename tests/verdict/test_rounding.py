"""What rounding explains passes, and an error of the same size that it does not explain fails."""

import math

import pytest
import torch
import torch.nn.functional as F

from acccheck.verdict import Judge
from tests.verdict import kernels as k
from tests.verdict.kernels import aten, computed_in, prims, randn, sequential_sum, verdict

BF16, FP16, F64 = torch.bfloat16, torch.float16, torch.float64


def one_unit_up(x):
    return torch.nextafter(x, torch.full_like(x, math.inf))


class TestExactOps:
    def test_a_copy_must_be_exact(self):
        x = randn(8, 8)
        assert verdict(lambda x: x.t().clone(), [x], x.t().contiguous()).passed
        assert not verdict(lambda x: x.t().clone(), [x], one_unit_up(x.t())).passed

    def test_large_integers_must_be_exact(self):
        x = torch.arange(12) + 2**60
        (mismatch,) = verdict(lambda x: x * 3, [x], x * 3 + (x % 12 == 5)).mismatches
        assert mismatch.mismatched == 1
        assert mismatch.samples[0].actual - mismatch.samples[0].expected == 1

    def test_a_bitcast_stays_in_its_dtype(self):
        def reference(x):
            return (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32).sum(1)

        x = randn(8, 3000)
        assert verdict(reference, [x], sequential_sum(x.abs(), 1)).passed
        assert not verdict(reference, [x], x.sum(1)).passed

    @pytest.mark.parametrize("dtype", [torch.float32, F64, BF16])
    @pytest.mark.parametrize("op", [torch.clone, torch.neg, torch.trunc, lambda x: x * 0])
    def test_signbit_shows_the_sign_of_a_zero(self, op, dtype):
        x = torch.tensor([-0.0, 0.0, -2.0, 3.0, -0.3], dtype=dtype)
        assert not verdict(lambda x: op(x).signbit(), [x], op(x) < 0).passed

    def test_the_sign_of_a_zero_is_ignored(self):
        assert verdict(torch.neg, [torch.zeros(3)], torch.zeros(3)).passed

    def test_a_small_gradient_has_no_floor(self):
        x = randn(64) * 1e-20
        assert not verdict(lambda x: x * 3, [x], x * 3.003).passed

    def test_denormals_may_be_flushed(self):
        x = torch.linspace(-100, -80, 50)
        flushed = x.exp().masked_fill(x.exp() < torch.finfo().tiny, 0)
        assert verdict(lambda x: x.exp() * 1e20, [x], flushed * 1e20).passed


class TestAccumulations:
    @pytest.mark.parametrize(
        "x",
        [
            randn(4000, 16).abs(),
            randn(3000, 32) * 100,
            torch.full((4000, 2), 0.1),
            torch.linspace(-1, 1.2, 30000)[:, None],
            (randn(20000, 4) > 0) * 0.3,
        ],
        ids=["positive", "cancelling", "constant", "sorted", "two values"],
    )
    def test_any_order_passes_and_a_scale_fails(self, x):
        assert verdict(lambda x: x.sum(0), [x], sequential_sum(x)).passed
        assert verdict(lambda x: x.mean(0), [x], sequential_sum(x) / len(x)).passed
        assert not verdict(lambda x: x.sum(0), [x], x.sum(0) * 1.001).passed

    def test_one_dropped_term_of_10000_fails(self):
        x = randn(10000, 8).abs()
        assert not verdict(lambda x: x.sum(0), [x], x[:-1].sum(0)).passed

    def test_cumsum(self):
        x = randn(9000)
        running = torch.from_numpy(x.numpy().cumsum(dtype="float32"))
        assert verdict(lambda x: x.cumsum(0), [x], running).passed
        assert not verdict(lambda x: x.cumsum(0), [x], running * 1.001).passed

    @pytest.mark.parametrize("dtype", [torch.float32, BF16, FP16])
    def test_atomics_in_any_order(self, dtype):
        def reference(index, source):
            return aten.index_put.default(source.new_zeros(9, 16), [index], source, True)

        index, source = torch.arange(200) % 8, randn(200, 16, dtype=dtype)
        atomic = source.new_zeros(9, 16)
        for row in reversed(range(200)):
            atomic[index[row]] += source[row]
        assert verdict(reference, [index, source], atomic).passed
        assert not verdict(reference, [index, source], reference(index[1:], source[1:])).passed

    @pytest.mark.parametrize("offset", [0, 1000])
    def test_welford(self, offset):
        inputs = [randn(16, 300) + offset, randn(300, seed=1), torch.zeros(300)]
        assert verdict(k.layer_norm, inputs, k.welford_layer_norm(*inputs)).passed
        assert not verdict(k.layer_norm, inputs, k.layer_norm(*inputs) * 1.01).passed

    def test_n_for_n_minus_one_in_bfloat16(self):
        x = randn(32, 128, dtype=BF16)
        assert verdict(lambda x: x.var(1), [x], x.double().var(1).to(BF16)).passed
        assert not verdict(lambda x: x.var(1), [x], x.var(1, correction=0)).passed


class TestFunctions:
    def test_the_cpp_erf_is_accurate_only_absolutely(self):
        x = randn(5000)
        t = 1 / (1 + 0.3275911 * x.abs())
        series = 1.061405429 * t - 1.453152027
        series = ((series * t + 1.421413741) * t - 0.284496736) * t + 0.254829592
        approximate = x.sign() * (1 - series * t * torch.exp(-x * x))
        assert verdict(torch.erf, [x], approximate).passed
        assert not verdict(torch.erf, [x], approximate * 1.001).passed

    def test_so_is_the_cpp_expm1(self):
        x = randn(5000) / 10
        assert verdict(torch.expm1, [x], x.exp() - 1).passed
        assert verdict(F.selu, [x], torch.where(x > 0, F.selu(x), (x.exp() - 1) * 1.7580993)).passed
        assert not verdict(torch.expm1, [x], x.expm1() * 1.001).passed

    def test_a_gpu_exp_loses_accuracy_with_its_argument(self):
        x = randn(64, 100) * 15
        assert verdict(k.softmax, [x], k.gpu_softmax(x)).passed

    def test_a_fused_multiply_add(self):
        inputs = [randn(4000, seed=seed) for seed in range(3)]
        assert verdict(torch.addcmul, inputs, *computed_in(F64, torch.addcmul, *inputs)).passed

    def test_complex(self):
        a, b = (torch.complex(randn(500, seed=s), randn(500, seed=s + 2)) for s in (0, 1))
        exact = (a.cdouble().conj() * b.cdouble()).cfloat()
        assert verdict(torch.mul, [a.conj(), b], exact).passed
        (mismatch,) = verdict(torch.mul, [a.conj(), b], a * b).mismatches
        assert mismatch.mismatched == mismatch.total == 500

    def test_float64_is_held_to_its_own_precision(self):
        x = randn(300, 8, dtype=F64) / 3
        assert verdict(lambda x: x.sum(0), [x], sequential_sum(x)).passed
        assert not verdict(lambda x: x.sum(0), [x], x.float().sum(0).double()).passed


class TestLibraryOps:
    def test_matmul(self):
        a, b = randn(16, 512), randn(512, 16, seed=1)
        sequential = sequential_sum(a[:, :, None] * b, 1)
        assert verdict(torch.mm, [a, b], sequential).passed
        assert not verdict(torch.mm, [a, b], sequential * 1.001).passed

    def test_tf32_only_where_the_flags_allow_it(self):
        a, b = randn(16, 64), randn(64, 16, seed=1)
        coarse = torch.mm(*((t.view(torch.int32) & -8192).view(torch.float32) for t in (a, b)))
        assert not verdict(torch.mm, [a, b], coarse).passed
        flags = torch.backends.mkldnn.matmul
        before, flags.fp32_precision = flags.fp32_precision, "tf32"
        try:
            assert verdict(torch.mm, [a, b], coarse).passed
        finally:
            flags.fp32_precision = before

    def test_prod(self):
        x = 1 + randn(8, 500) / 50
        assert verdict(lambda x: x.prod(1), [x], x.flip(1).cumprod(1)[:, -1]).passed
        assert not verdict(lambda x: x.prod(1), [x], x[:, 1:].prod(1)).passed

    def test_attention_rounds_its_probabilities(self):
        def reference(q, key, v):
            scores = q.float() @ key.float().mT * 0.25
            return scores.softmax(-1).to(q.dtype) @ v

        q, key, v = (randn(2, 48, 16, seed=seed, dtype=BF16) for seed in range(3))
        scores = q.float() @ key.float().mT * 0.25
        weights = (scores - scores.amax(-1, True)).exp()
        flash = (weights.to(BF16).float() @ v.float() / weights.sum(-1, True)).to(BF16)
        assert verdict(reference, [q, key, v], flash).passed
        assert not verdict(reference, [q, key, v], flash * 1.05).passed

    @pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
    @pytest.mark.parametrize("antialias", [False, True])
    def test_integers_are_interpolated_with_one_rounding_or_two(self, mode, antialias):
        def reference(x):
            return F.interpolate(x, (7, 11), mode=mode, antialias=antialias)

        x = (randn(2, 3, 9, 9) * 60 + 128).clamp(0, 255).to(torch.uint8)
        once = reference(x.float()).round().clamp(0, 255)
        assert verdict(reference, [x], once.to(torch.uint8)).passed
        assert not verdict(reference, [x], (once + 3).clamp(0, 255).to(torch.uint8)).passed

    def test_an_op_with_no_float64_kernel(self):
        def reference(x, weight):
            return aten.mkldnn_convolution(x, weight, None, [0, 0], [1, 1], [1, 1], 1)

        inputs = [randn(1, 8, 9, 9), randn(4, 8, 3, 3, seed=1)]
        (exact,) = computed_in(F64, F.conv2d, *inputs)
        assert verdict(reference, inputs, exact).passed
        assert not verdict(reference, inputs, exact * 1.001).passed


class TestSixteenBits:
    ROPE = tuple(randn(4, 12, 32, seed=seed, dtype=BF16) for seed in range(3))

    def test_any_subset_of_the_roundings_passes(self):
        q, cos, sin = self.ROPE
        partly = ((q * cos).float() + k.rope(q, 0, 1).float() * sin).to(BF16)
        for actual in (k.rope(*self.ROPE), *computed_in(torch.float32, k.rope, *self.ROPE), partly):
            assert verdict(k.rope, self.ROPE, actual) == verdict(torch.neg, [q], -q)

    @pytest.mark.parametrize("dtype", [BF16, FP16])
    def test_a_scale_of_a_thousandth_fails(self, dtype):
        inputs = [t.to(dtype) for t in self.ROPE]
        scaled = (k.rope(*(t.float() for t in inputs)) * 1.001).to(dtype)
        assert not verdict(k.rope, inputs, scaled).passed

    def test_a_scale_that_only_the_right_roundings_reveal(self):
        inputs = [randn(32, 64, dtype=BF16), randn(32, 64, seed=1, dtype=BF16)]

        def reference(x, y):
            return (x + y) * (x * x).mean(1, keepdim=True).rsqrt()

        wide = reference(*(t.float() for t in inputs))
        assert verdict(reference, inputs, wide.to(BF16)).passed
        assert not verdict(reference, inputs, (wide * 1.001).to(BF16)).passed

    def test_a_scale_in_a_few_float32_statistics_of_rounded_values(self):
        inputs = [randn(24, 64, dtype=BF16), randn(24, 64, seed=1, dtype=BF16)]

        def reference(x, y):
            return (x + y).float().square().mean(1).rsqrt()

        wide = reference(*(t.float() for t in inputs))
        assert verdict(reference, inputs, wide).passed
        assert verdict(reference, inputs, reference(*inputs)).passed
        assert not verdict(reference, inputs, wide * 1.001**-0.5).passed

    @pytest.mark.parametrize("seed", range(4))
    def test_a_scale_in_the_statistics_of_a_stored_output(self, seed):
        inputs = [randn(24, 64, seed=2 * seed + at, dtype=BF16) for at in range(2)]

        def reference(x, y):
            total = x * y + x
            return total, total.float().square().mean(1).rsqrt()

        stored = (inputs[0].float() * inputs[1] + inputs[0]).to(BF16)
        statistics = stored.float().square().mean(1).rsqrt()
        assert Judge(reference)(inputs, [stored, statistics]).passed
        assert not Judge(reference)(inputs, [stored, statistics * 1.001]).passed

    @pytest.mark.parametrize("size", [24, 2000])
    @pytest.mark.parametrize("rounded", [(), (0,), (1,), (0, 1)])
    def test_a_rounded_constant_is_no_wrong_scale(self, rounded, size):
        x, constants = randn(size, dtype=BF16), torch.tensor([1.7, 0.3])
        for at in rounded:
            constants[at] = constants[at].to(BF16)
        actual = (x.float().exp() * constants[0] / constants[1]).to(BF16)
        assert verdict(lambda x: x.exp() * 1.7 / 0.3, [x], actual).passed

    def test_a_dropped_half_round_trip_is_noise(self):
        x = randn(100)
        assert verdict(lambda x: x.to(BF16).float() * 2, [x], x * 2).passed
        assert verdict(lambda x: x.half().float(), [x], x).passed

    @pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int32])
    def test_a_dropped_float8_or_integer_round_trip_is_a_bug(self, dtype):
        x = randn(100) * 20
        assert not verdict(lambda x: x.to(dtype).float() * 2, [x], x * 2).passed

    def test_float8_outputs(self):
        def reference(x):
            return prims.convert_element_type.default(x * 1.7, torch.float8_e4m3fn)

        x = randn(2000, dtype=BF16)
        assert verdict(reference, [x], reference(x.float())).passed
        assert not verdict(reference, [x], reference(x.float() * 1.05)).passed

    def test_a_cast_to_float8_may_saturate_or_overflow(self):
        def reference(x):
            return (x * 3).to(torch.float8_e5m2)

        x = torch.tensor([1e5, -math.inf, 1.0])
        assert verdict(reference, [x], reference(x)).passed
        assert verdict(reference, [x], reference(x.clamp(-19000, 19000))).passed
        assert not verdict(reference, [x], reference(x.clamp(-9000, 9000))).passed

    def test_an_overflow_that_only_eager_has(self):
        x = torch.tensor([300.0, 2.0], dtype=FP16)
        assert verdict(lambda x: x * x / 1000, [x], torch.tensor([90, 0.004], dtype=FP16)).passed


class TestThresholds:
    def test_a_flip_within_rounding_passes_and_names_the_op(self):
        x = randn(24, 24, dtype=FP16)
        result = verdict(lambda x: x.cos().floor(), [x], x.float().cos().floor().half())
        assert result.passed
        assert result.ill_conditioned == "aten.floor.default"

    def test_a_reciprocal_for_a_division_may_flip_a_floor(self):
        x = torch.arange(0, 4100.0, 41)
        flipped = (x * torch.tensor(1 / 41)).floor()
        assert not torch.equal(flipped, (x / 41).floor())
        assert verdict(lambda x: (x / 41).floor(), [x], flipped).passed
        assert not verdict(lambda x: (x / 41).floor(), [x], flipped + 2).passed

    def test_exact_arithmetic_leaves_no_room_at_a_threshold(self):
        x = torch.arange(8.0)
        assert not verdict(lambda x: x * 2 + 1 > 7, [x], x * 2 + 1 >= 7).passed

    def test_floor_division_is_exact(self):
        a, b = torch.tensor([1.0, 2.0, 7.5]), torch.tensor([0.1, 0.2, 2.0])
        floored = (a / b).floor()
        assert not verdict(lambda a, b: a.div(b, rounding_mode="floor"), [a, b], floored).passed

    def test_a_nan_excuses_nothing(self):
        def reference(x):
            return (x.sin() ** 2 + x.cos() ** 2 - 1 + 3e-7).sqrt()

        x = randn(50)
        assert not verdict(reference, [x], torch.full_like(x, math.nan)).passed
        assert not verdict(reference, [x], torch.ones_like(x)).passed

    def test_a_comparison_of_a_rounded_product(self):
        x, y = randn(5000, dtype=BF16), randn(5000, seed=1, dtype=BF16)
        product = x * y
        assert verdict(lambda x, y, z: x * y == z, [x, y, product], x.float() * y == product).passed

    def test_normalised_noise_is_ill_conditioned(self):
        def reference(x):
            return F.normalize((x - x.mean(1, keepdim=True)).mean(1), dim=0)

        x = randn(12, 100)
        noise = sequential_sum(x - sequential_sum(x, 1)[:, None] / 100, 1)
        result = verdict(reference, [x], F.normalize(noise, dim=0))
        assert result.passed
        assert result.ill_conditioned == "aten.mean.dim"


def count_of_maxima(x):
    values = x.tanh()
    return (values == values.amax(1, keepdim=True)).sum(1)


def test_rounding_one_side_of_an_equality_fails():
    x = randn(11, 67, dtype=torch.bfloat16)
    values = x.float().tanh()
    one_sided = (values.bfloat16() == values.amax(1, keepdim=True)).sum(1)
    assert not one_sided.any()
    assert not verdict(count_of_maxima, [x], one_sided).passed
    assert verdict(count_of_maxima, [x], count_of_maxima(x.float())).passed


def test_a_nan_that_only_the_kernels_roundings_make_fails():
    def reference(x, margin):
        return ((x.exp() - x.exp() + margin).sqrt(),)

    judge, x = Judge(reference), randn(256, dtype=torch.bfloat16)
    for margin, passes in [(0.125, True)] * 5 + [(0.0, False)]:
        margin = torch.full_like(x, margin)
        actual = (x.exp().float() - x.float().exp() + margin).sqrt().bfloat16()
        assert judge([x, margin], [actual]).passed == passes


def test_a_kernel_may_round_a_wider_scalar_tensor_to_its_16_bit_operand():
    x, factor = torch.linspace(0.5, 4, 4096).bfloat16(), torch.tensor(0.8497)

    def verdict(used):
        return Judge(lambda x, factor: (x * factor,))([x, factor], [(x.float() * used).bfloat16()])

    assert verdict(factor).passed and verdict(factor.bfloat16()).passed
    assert not verdict(factor * 1.02).passed


def test_the_precision_of_matmuls_excuses_no_other_op():
    """Interpolation is no matmul, though it has `linear` in its name."""
    x, flags = randn(1, 2, 8, 8).abs() + 1, torch.backends.mkldnn.matmul

    def upsampled(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    before, flags.fp32_precision = flags.fp32_precision, "tf32"
    try:
        assert verdict(lambda x: x @ x, [x], (x @ x) * 1.0005)
        assert not verdict(upsampled, [x], upsampled(x) * 1.0005)
    finally:
        flags.fp32_precision = before
