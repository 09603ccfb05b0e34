"""The verdict for hand-written kernels, which are written here in torch ops that round alike."""

import pytest
import torch
import torch.nn.functional as F

from acccheck.verdict import Judge, judge_handwritten

BF16, FP16 = torch.bfloat16, torch.float16


def randn(*shapes, dtype=BF16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def upcast(reference, dtype=torch.float32):
    def wide(*inputs):
        return reference(*(x.to(dtype) if x.is_floating_point() else x for x in inputs)).to(
            inputs[0].dtype
        )

    return wide


def passes(reference, inputs, actual):
    """The verdict, which must be the same whether or not the reference upcasts."""
    plain, wide = (judge_handwritten(r, inputs, [actual]) for r in (reference, upcast(reference)))
    double = judge_handwritten(upcast(reference, torch.float64), inputs, [actual])
    assert plain.passed == wide.passed == double.passed
    assert plain.passed or plain.mismatches
    return plain.passed


def spelled_attention(q, k, v):
    return (q @ k.mT * q.size(-1) ** -0.5).softmax(-1) @ v


def flash(q, k, v, scale):
    scores = q.float() @ k.float().mT * scale
    p = (scores - scores.amax(-1, keepdim=True)).exp()
    return (p.to(v.dtype).float() @ v.float() / p.sum(-1, keepdim=True)).to(v.dtype)


@pytest.mark.parametrize("reference", [F.scaled_dot_product_attention, spelled_attention])
def test_flash_attention_passes_and_one_with_another_scale_fails(reference):
    inputs = randn(*[(1, 2, 64, 64)] * 3)
    assert passes(reference, inputs, flash(*inputs, 64**-0.5))
    assert passes(reference, inputs, spelled_attention(*inputs))
    assert not passes(reference, inputs, flash(*inputs, 63**-0.5))


def test_flash_attention_may_take_the_sum_in_its_backward_from_its_rounded_output():
    inputs = randn(*[(2, 96, 32)] * 4)
    inputs[1:3] = inputs[1] + 2, inputs[2] + 4
    q, k, v, incoming = (x.float() for x in inputs)
    p = (q @ k.mT * 32**-0.5).softmax(-1)
    total = (incoming * (p @ v).to(BF16)).sum(-1, keepdim=True)
    dq = (p * (incoming @ v.mT - total)).to(BF16).float() @ k * 32**-0.5

    def gradient(q, k, v, incoming):
        q = q.detach().requires_grad_()
        return torch.autograd.grad(F.scaled_dot_product_attention(q, k, v), q, incoming)[0]

    assert judge_handwritten(gradient, inputs, [dq.to(BF16)])
    assert not judge_handwritten(gradient, inputs, [(dq / 2).to(BF16)])


def test_a_plain_judge_knows_that_nobody_generates_attention():
    inputs = randn(*[(1, 2, 64, 64)] * 3)
    for reference in F.scaled_dot_product_attention, upcast(F.scaled_dot_product_attention):
        assert Judge(reference)(inputs, flash(*inputs, 64**-0.5))
        assert not Judge(reference)(inputs, flash(*inputs, 63**-0.5))


def test_a_cross_entropy_that_drops_two_percent_of_the_logits_fails():
    (logits,), labels = randn((8, 5000)), torch.arange(8)

    def reference(x, y):
        return F.cross_entropy(x, y, reduction="none")

    def kernel(width):
        x = logits.float()
        return (x[:, :width].logsumexp(-1) - x.diagonal()).to(BF16)

    assert passes(reference, [logits, labels], kernel(5000))
    assert not passes(reference, [logits, labels], kernel(4890))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_norm_may_round_before_its_weight_but_not_be_two_percent_off(dtype):
    x, weight = randn((4, 64), 64, dtype=dtype)
    normal = F.rms_norm(x.float(), [64], eps=1e-6)

    def reference(x, weight):
        return F.rms_norm(x, [64], weight, 1e-6)

    assert passes(reference, [x, weight], (normal * weight).to(dtype))
    assert passes(reference, [x, weight], normal.to(dtype) * weight)
    assert not passes(reference, [x, weight], (normal * weight * 1.02).to(dtype))


def test_a_float16_gradient_that_went_through_bfloat16_fails():
    inputs = randn((8, 64), 64, (8, 64), dtype=FP16)

    def gradient(x, weight, incoming):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(F.layer_norm(x, [64], weight), x, incoming)[0]

    exact = gradient(*(x.float() for x in inputs))
    assert passes(gradient, inputs, exact.half())
    assert not passes(gradient, inputs, exact.bfloat16().half())


def test_a_sum_or_a_matmul_may_not_accumulate_in_16_bits():
    a, b = randn((16, 256), (256, 16))
    parts = (x @ y for x, y in zip(a.split(32, 1), b.split(32), strict=True))
    assert passes(torch.mm, [a, b], (a.double() @ b.double()).to(BF16))
    assert not passes(torch.mm, [a, b], sum(parts))
    assert not passes(lambda x: x.sum(1), [a], sum(a.unbind(1)))


def test_squares_may_not_overflow_float16_though_the_plain_reference_does():
    x = randn((4, 64), dtype=FP16)[0] * 200

    def norm(x):
        return x * (x * x).mean(-1, keepdim=True).rsqrt()

    assert passes(norm, [x], norm(x.float()).half())
    assert not passes(norm, [x], norm(x))


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_float32_may_take_another_formula_but_not_be_off_in_the_third_digit(scale):
    x = randn(512, dtype=torch.float32)[0] * scale
    assert passes(torch.tanh, [x], 2 * (2 * x).sigmoid() - 1)
    assert not passes(torch.sigmoid, [x], x.sigmoid() * 1.0005)


def test_only_a_kernel_on_float64_owes_its_accuracy():
    a, b = randn((8, 256), (256, 8), dtype=torch.float32)
    scale = torch.tensor(0.1, dtype=torch.float64)

    def reference(a, b):
        return (a.double() @ b.double()) * scale + torch.tensor([1.0], dtype=torch.float64)

    assert judge_handwritten(reference, [a, b], [a @ b * 0.1 + 1])
    assert not judge_handwritten(reference, [a.double(), b.double()], [(a @ b * 0.1 + 1).double()])


def test_a_copy_is_exact_and_a_float32_kernel_may_not_return_16_bits():
    (x,) = randn(64, dtype=torch.float32)
    assert not passes(torch.neg, [x], (-x).nextafter(x))
    (mismatch,) = judge_handwritten(torch.exp, [x], [x.exp().to(BF16)]).mismatches
    assert (mismatch.actual_dtype, mismatch.expected_dtype) == ("torch.bfloat16", "torch.float32")


def test_float32_state_beside_16_bit_data_is_not_allowed_a_rounding():
    (weight,), (gradient,) = randn(64, dtype=torch.float32), randn(64)

    def step(weight, gradient):
        return weight * 0.999 - 1e-4 * gradient.float()

    assert judge_handwritten(step, [weight, gradient], [step(weight, gradient)]).passed
    assert not judge_handwritten(step, [weight, gradient], [step(weight, -gradient)]).passed


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_reference_may_resize_its_out(dtype):
    def reference(x):
        powers = torch.exp(x.T, out=x.new_empty(0))
        return torch.sum(powers.T.view(4, -1), 1, out=x.new_empty(0))

    (x,) = randn((8, 16), dtype=dtype)
    sums = x.double().exp().view(4, -1).sum(1)
    assert passes(reference, [x], sums.to(dtype))
    assert not passes(reference, [x], (sums * 1.05).to(dtype))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("reference", [torch.mm, torch.sparse.mm])
def test_a_sparse_matmul_accumulates_in_float32(reference, dtype):
    edges, x = randn((16, 64), (64, 8), dtype=dtype)
    inputs, product = [edges.relu().to_sparse(), x], edges.relu().double() @ x.double()
    assert passes(reference, inputs, product.to(dtype))
    assert not passes(reference, inputs, (product * 1.03).to(dtype))
