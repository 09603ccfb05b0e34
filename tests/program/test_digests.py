import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acccheck.program.digests import describe, digest, distance, is_same

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
# Sizes that divide the digest's own rows and columns are the likeliest to fool it.
SHAPES = st.tuples(*[st.sampled_from([2, 3, 13, 26, 32, 64, 256, 512])] * 2)
SEEDS = st.integers(0, 2**31)


def apart(first, second):
    """After a trip through JSON, as between two runs."""
    return distance(*json.loads(json.dumps([digest(first), digest(second)])))


def exactly_apart(first, second):
    first, second = first.double(), second.double()
    return float((first - second).norm() / (max(first.norm(), second.norm()) or 1))


@seeded
@given(
    SHAPES,
    SEEDS,
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64]),
    st.sampled_from([torch.clone, torch.relu, torch.sigmoid, lambda x: x + 3]),
    st.sampled_from(
        ["unrelated", "permuted", "shifted", "rows rolled", "transposed", "one element"]
    ),
    st.sampled_from([1, 13, 32, 256]),
)
def test_the_distance_is_within_a_factor_of_two(shape, seed, dtype, activation, change, steps):
    generator = torch.Generator().manual_seed(seed)
    x, other = (activation(torch.randn(2, *shape, generator=generator)) * 100).to(dtype)
    changed = {
        "unrelated": other,
        "permuted": x.flatten()[torch.randperm(x.numel(), generator=generator)],
        "shifted": x.flatten().roll(steps),
        "rows rolled": x.roll(steps, 0),
        "transposed": x.t(),
        "one element": x.flatten().index_fill(0, torch.tensor(steps % x.numel()), 1000),
    }[change].reshape(shape)
    exact = exactly_apart(x, changed)
    assert exact / 2 <= apart(x, changed) <= exact * 2
    assert is_same(digest(x), digest(changed)) == torch.equal(x, changed)


@seeded
@given(SHAPES, SEEDS, st.sampled_from([torch.float16, torch.bfloat16]), st.floats(-4, 4))
def test_a_rounded_tensor_is_near_and_not_the_same(shape, seed, dtype, mean):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + mean
    assert 0 < apart(x, x.to(dtype).float()) < torch.finfo(dtype).eps


def test_large_blocks_that_change_places_are_far_apart():
    x = torch.randn(2, 2**19)
    assert apart(x, x.flip(0)) > 0.7


def test_strides_and_the_sign_of_zero_are_no_distance():
    x = torch.randn(5, 7)
    assert is_same(digest(x), digest(x.t().contiguous().t()))
    assert apart(torch.zeros(3), -torch.zeros(3)) == 0


@pytest.mark.parametrize("extreme", [math.nan, math.inf, torch.finfo().min])
def test_an_extreme_value_has_a_place_and_drowns_nothing(extreme):
    x = torch.tensor([extreme, 1.0, 2.0])
    assert is_same(digest(x), digest(x.clone()))
    assert apart(x, x.roll(1)) == math.inf
    assert 0.3 < apart(x, torch.tensor([extreme, 2.0, 1.0])) < 1.3
    assert "not finite" in describe(digest(x), digest(x.roll(1)))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x > 0,
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x.to_sparse(),
        lambda x: x[0].expand(4),
        lambda x: x[0],
    ],
)
def test_any_kind_of_tensor_has_a_digest(make):
    x = torch.tensor([1.0, -2.0, 3.0])
    assert is_same(digest(make(x)), digest(make(x.clone())))
    assert apart(make(x), make(-x)) > 0.5
