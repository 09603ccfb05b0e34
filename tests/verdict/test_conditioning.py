"""The ill-conditioned note is for a pass that proves little, and not for a healthy model."""

import math

import pytest
import torch

from tests.verdict.kernels import computed_in, randn, sequential_sum, verdict

BF16 = torch.bfloat16


def note(function, inputs, *actual):
    result = verdict(function, inputs, *actual)
    assert result.passed
    return result.ill_conditioned


@pytest.mark.parametrize(
    ("then", "blamed"),
    [
        (lambda total: total, None),
        (lambda total: (total / 64).unsqueeze(1) * 3, None),
        (lambda total: 1 / total.view(4, 4), "aten.sum.dim_IntList"),
        (lambda total: total > 0, "aten.sum.dim_IntList"),
    ],
)
def test_a_sum_that_cancels_matters_only_if_something_magnifies_it(then, blamed):
    x = randn(16, 640).double()
    x = (x - x.mean(1, keepdim=True)).float()
    assert note(lambda x: then(x.sum(1)), [x], then(sequential_sum(x, 1))) == blamed


def test_digits_that_eager_loses_in_16_bits_matter():
    def reference(x):
        return (x + 1000) - 1000

    x = randn(500, dtype=BF16)
    assert note(reference, [x], x) == "aten.sub.Tensor"


def test_a_few_flips_in_a_large_mask_do_not():
    def reference(x, y, z):
        return x * y + z > 0

    inputs = [randn(20_000, seed=seed, dtype=BF16) for seed in range(3)]
    (mask,) = computed_in(torch.float32, reference, *inputs)
    assert not torch.equal(mask, reference(*inputs))
    assert note(reference, inputs, mask) is None


def test_an_overflow_does():
    x = torch.tensor([[0.6, -0.6, 0.6, -0.5]]) * torch.finfo().max
    actual = torch.tensor([math.inf])
    assert note(lambda x: x.cumsum(1)[:, -1], [x], actual) == "aten.cumsum.default"
