"""Which sizes change together, as the reference shows."""

import pytest
import torch
import torch.nn.functional as F

from acccheck.workflows.assert_matches.call import PairedCall
from acccheck.workflows.assert_matches.search import Search


def dimensions(reference, *shapes, numbers=()):
    args = [*(torch.randn(shape) for shape in shapes), *numbers]
    example = Search(PairedCall((reference, reference), args, {}), (), (), 0, lambda: None).example
    return {(own.axes, own.step) for own in example.dimensions}


def axes(text, step=1):
    """Such as "01 10", for dimension 1 of tensor 0 and dimension 0 of tensor 1."""
    return tuple((int(at), int(dim)) for at, dim in text.split()), step


def rotary(x, cos):
    return x[:, : cos.size(1)] * cos + x[:, cos.size(1) :]


@pytest.mark.parametrize(
    ("reference", "shapes", "expected"),
    [
        (torch.mm, [(8, 8), (8, 8)], [axes("00"), axes("11"), axes("01 10")]),
        (F.scaled_dot_product_attention, [(8, 8)] * 3, [axes("00 10 20"), axes("01 11 21")]),
        (rotary, [(3, 8), (3, 4)], [axes("00 10"), axes("01 11", 2)]),
        (lambda x: torch.cat(x.chunk(2, 1)[::-1], 1), [(3, 8)], [axes("00"), axes("01", 2)]),
        (lambda box: box[:, 2] - box[:, 0], [(3, 4)], [axes("00")]),
        (torch.mul, [(3, 4), (3, 1)], [axes("00 10"), axes("01")]),
    ],
)
def test_dimensions(reference, shapes, expected):
    assert dimensions(reference, *shapes) == set(expected)


def test_a_number_that_equals_a_size_by_chance_does_not_fix_it():
    assert axes("00") in dimensions(torch.softmax, (2, 3, 5), numbers=[2])
