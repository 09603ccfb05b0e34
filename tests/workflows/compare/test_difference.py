import math

import pytest
import torch

from acccheck.verdict import psnr_db
from acccheck.workflows.compare.rows import DifferenceStats, best_window


@pytest.mark.parametrize("chunk", [1, 7, 50, 1 << 20])
def test_the_size_of_the_pieces_does_not_matter(monkeypatch, chunk):
    monkeypatch.setattr("acccheck.verdict.metrics._CHUNK", chunk)
    torch.manual_seed(0)
    first = torch.randn(3, 1, 9, 8)[..., ::2]
    second = first + 0.01 * torch.randn_like(first)
    gaps = (second.double() - first.double()).abs()
    found = DifferenceStats(first, second, 1e-3, 5e-3, 4)
    assert found.mismatched == (gaps > 5e-3 + 1e-3 * first.abs()).sum()
    assert [gaps[e.position] for e in found.worst] == gaps.flatten().topk(4).values.tolist()
    assert [e.second for e in found.worst] == [second[e.position] for e in found.worst]
    assert found.psnr_db == pytest.approx(psnr_db(second, first))


@pytest.mark.parametrize(
    ("first", "second", "dtype", "mismatched"),
    [
        ([math.nan, math.inf, 0.0], [math.nan, math.inf, -0.0], torch.float32, 0),
        ([math.nan, math.inf, 1.0], [1.0, -math.inf, math.nan], torch.bfloat16, 3),
        ([2**62, 5], [2**62 + 1, 5], torch.int64, 1),
        ([True, False], [True, True], torch.bool, 1),
        ([1j, 1], [-1j, 1], torch.complex64, 1),
        ([1.0, 2.0], [1.0, 4.0], torch.float8_e4m3fn, 1),
        (1.0, 2.0, torch.float64, 1),
        ([], [], torch.float32, 0),
    ],
)
def test_every_kind_of_number(first, second, dtype, mismatched):
    pair = (torch.tensor(values, dtype=dtype) for values in (first, second))
    found = DifferenceStats(*pair, 0.1, 0.1, 5)
    assert found.mismatched == len(found.worst) == mismatched


def test_float32_values_are_subtracted_in_float64():
    assert DifferenceStats(torch.tensor([3e38]), torch.tensor([-3e38]), 0, 0, 1).max_abs < math.inf


@pytest.mark.parametrize("window", [(slice(0, 6), slice(8, 16)), (slice(1, 4), slice(5, 18))])
def test_a_slice_is_found_through_noise(window):
    torch.manual_seed(0)
    whole = torch.randn(6, 24)
    assert best_window(whole[window] * 1.01, whole) == window
