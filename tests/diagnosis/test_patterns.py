import pytest
import torch

from acccheck.diagnosis.patterns import describe


def described(shape, place, change=lambda x: x + torch.rand_like(x) + 1, blocks=()):
    torch.manual_seed(0)
    expected = torch.randn(shape)
    actual, wrong = expected.clone(), torch.zeros(shape, dtype=torch.bool)
    actual[place], wrong[place] = change(expected[place]), True
    return describe(wrong, actual, expected, blocks)


@pytest.mark.parametrize(
    ("shape", "place", "blocks", "words"),
    [
        ((100,), slice(96, None), (), "the last partial block (the last 4 of 100"),
        ((100,), slice(64, None), (64,), "the last 36 of 100, in blocks of 64"),
        ((6, 21), (..., slice(16, None)), (), "the last partial block along dimension 1"),
        ((33,), 32, (16,), "the last partial block"),
        ((8, 16), 3, (), "one row (index 3 of dimension 0)"),
        ((8, 15), (..., 4), (), "one column (index 4 of dimension 1)"),
        ((64,), slice(1, None, 2), (), "every other element, from 1"),
        ((64,), slice(None, 16), (16,), "the first block of 16"),
        ((64,), slice(16, None), (16,), "all but the first block of 16"),
        ((8, 16), (2, 5), (), "one element, at [2, 5]"),
        ((8, 16), ..., (), "every element"),
        ((), ..., (), "every element"),
        ((100,), [3, 10, 44, 77, 78], (), "5 of 100 elements, with no pattern"),
        ((100,), [11, 47], (), "no pattern"),  # both odd, as one pair in four is
    ],
)
def test_where(shape, place, blocks, words):
    assert words in described(shape, place, blocks=blocks)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x * torch.nan, "NaN only"),
        (lambda x: x / 0, "infinities only"),
        (torch.zeros_like, "zeros only"),
        (torch.neg, "the sign is flipped"),
        (lambda x: x + 1, "off by +1"),
        (lambda x: x * 1.25, "1.25 times the right value"),
        (lambda x: x.roll(1), "right values in wrong places"),
        (lambda x: torch.full_like(x, 7), "all hold 7"),
    ],
)
def test_what(change, words):
    assert words in described((40,), ..., change)


def test_a_region_is_named_when_some_of_it_is_right_by_chance():
    assert "one row" in described((8, 16), (3, [0, 1, 5, 8, 11, 15]))


def test_forms_and_complex_numbers():
    ones = torch.ones(4)
    assert describe(None, ones.long(), ones) == "the dtype is torch.int64, not torch.float32"
    assert describe(None, ones[:2], ones) == "the shape is [2], not [4]"
    assert describe(torch.ones(4, 2).bool(), ones * 1j, ones + 0j) == "every element"
