import math

import torch

from acccheck.report.html.exhibits import MAX_COLUMNS, MAX_ROWS, heat_map


def lit(grid):
    return {(y, x): c for y, row in enumerate(grid.cells) for x, c in enumerate(row) if c != "0"}


def test_rounding_noise_is_not_shown_as_wrong():
    expected = torch.ones(4, 6)
    actual = expected + 1e-7
    actual[1, 2], actual[3, 5], actual[0, 0] = 1.01, 9, math.nan
    assert lit(heat_map(actual, expected, 3)) == {(0, 0): "9", (1, 2): "5", (3, 5): "8"}


def test_equal_nans_and_infinities_are_right():
    expected = torch.tensor([[math.nan, math.inf], [0.0, 0.0]])
    actual = torch.tensor([[math.nan, math.inf], [0.0, 1e-3]], dtype=torch.float32)
    assert set(lit(heat_map(actual, expected, 4))) == {(1, 1)}


def test_one_element_of_a_large_output_survives_shrinking():
    expected = torch.zeros(3, 333, 1001)
    actual = expected.clone()
    actual[-1, -1, -1] = 1
    grid = heat_map(actual, expected, 1)
    assert len(grid.cells) <= MAX_ROWS and len(grid.cells[0]) <= MAX_COLUMNS
    assert set(lit(grid)) == {(len(grid.cells) - 1, len(grid.cells[0]) - 1)}


def test_a_vector_is_wrapped_and_a_scalar_is_one_cell():
    grid = heat_map(torch.arange(1000) == 999, torch.zeros(1000, dtype=torch.bool), 1)
    assert (grid.width, set(lit(grid))) == (64, {divmod(999, 64)})
    assert heat_map(torch.tensor(3), torch.tensor(0), 1).cells == ["8"]


def test_integers_that_float64_cannot_tell_apart():
    expected = torch.full((2, 2), 2**60)
    assert set(lit(heat_map(expected + torch.eye(2).long(), expected, 2))) == {(0, 0), (1, 1)}
