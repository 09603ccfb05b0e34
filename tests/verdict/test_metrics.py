import math

import pytest
import torch

from acccheck.base.comparing import located_pieces
from acccheck.verdict import metrics


@pytest.mark.parametrize("limit", [1, 5, 24, 1000])
def test_pieces_are_views_that_cover_the_tensor_once_and_know_their_place(limit):
    whole = torch.zeros(4, 1, 10, 3)[:, :, ::2].permute(2, 1, 3, 0)
    numbers = torch.arange(whole.numel()).view(whole.shape)
    for corner, (part, own) in located_pieces(whole, numbers, limit=limit):
        assert part.numel() <= limit and own.flatten()[0] == numbers[corner]
        part += 1
    assert whole.eq(1).all()


@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_the_worst_elements_are_located_whatever_the_strides(monkeypatch, chunk):
    monkeypatch.setattr(metrics, "_CHUNK", chunk)
    expected = torch.ones(6, 5)
    actual = torch.ones(5, 6).T
    actual[4, 1], actual[0, 3] = 9, 3
    found = metrics.wrong_values(0, actual, expected, metrics.WrongElements(actual != expected))
    assert [(s.position, s.actual) for s in found.samples] == [((4, 1), 9), ((0, 3), 3)]
    assert metrics.relative_error(actual, expected) == pytest.approx(math.sqrt(68 / 30))


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "gaps"),
    [
        ([math.nan, math.nan, math.inf], [math.nan, 1, math.inf], torch.half, [0, math.inf, 0]),
        ([2**62, 2**62], [2**62 + 1, 2**62], torch.int64, [1, 0]),
        ([3 + 4j, math.nan], [0, math.nan], torch.complex64, [5, 0]),
    ],
)
def test_the_absolute_difference(actual, expected, dtype, gaps):
    pair = (torch.tensor(values, dtype=dtype) for values in (actual, expected))
    assert metrics.abs_difference(*pair).tolist() == gaps


def test_only_zeros_count_as_flipped():
    actual, expected = torch.tensor([[0.0, -0.0, -1.0], [-0.0, -0.0, 1.0]])
    assert metrics.flipped_zeros(actual, expected).tolist() == [True, False, False]
    assert metrics.flipped_zeros(actual[1:], expected[1:]) is None
    assert metrics.flipped_zeros(actual.long(), expected.long()) is None
