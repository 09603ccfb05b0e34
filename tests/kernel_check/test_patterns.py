import dataclasses

import pytest
import torch

from acccheck.kernel_check import patterns
from acccheck.kernel_check.patterns import describe, describe_mismatch
from acccheck.verdict import Judge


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


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (..., "every element; off by +1"),
        (slice(0, 20), "elements 0 to 19 along dimension 0; off by +1"),
        ((..., slice(1, None, 2)), "every other element along dimension 1, from 1; off by +1"),
    ],
)
def test_of_many_wrong_elements_a_sample_tells_the_same(place, words, monkeypatch):
    monkeypatch.setattr(patterns, "_SAMPLE", 2048)
    assert described((64, 256), place, lambda x: x + 1) == words


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ((3, 4), "one element, at [3, 4]; zeros only"),
        ((3, slice(0, 5)), "elements 48 to 52; zeros only"),
        (slice(0, 4), "64 of 128 elements, the worst at [3, 15]; of the worst 5: zeros only"),
        (..., "every element; of the worst 5: zeros only"),
    ],
)
def test_a_verdict_without_masks_has_the_pattern_of_its_samples(place, words):
    x = torch.arange(1.0, 129).view(8, 16)
    actual = x.clone()
    actual[place] = 0
    bare = dataclasses.replace(Judge(lambda x: (x + 0,))([x], [actual]), expected=(), masks=(None,))
    assert describe_mismatch(bare, 0, actual) == words


def test_a_large_16_bit_output_holds_any_value_somewhere():
    expected = torch.randn(100_000).bfloat16()
    actual, places = expected.clone(), [5, 77, 900, 5001]
    actual[places] = torch.tensor([0.5, -1.25, 0.75, 1.5]).bfloat16()
    assert "wrong places" not in describe(actual != expected, actual, expected)


def test_forms_and_complex_numbers():
    ones = torch.ones(4)
    for actual, words in [
        (ones.long(), "the dtype is torch.int64, not torch.float32"),
        (ones[:2], "the shape is [2], not [4]"),
    ]:
        assert describe_mismatch(Judge(lambda x: (x + 0,))([ones], [actual]), 0, actual) == words
    assert describe(torch.ones(4, 2).bool(), ones * 1j, ones + 0j) == "every element"


def test_a_transposed_output_is_described():
    expected = torch.arange(-3.0, 3.0).view(3, 2).t().relu()
    actual = torch.arange(7.0, 13.0).view(3, 2).t().square()
    assert describe(actual != expected, actual, expected).startswith("every element")


def test_an_exact_output_that_a_comparator_rejects_is_described():
    x = torch.ones(4, 4)
    verdict = Judge(lambda x: (x * 1,), comparator=lambda actual, expected: False)([x], [x])
    assert describe_mismatch(verdict, 0, x).startswith("none")
