import pytest
import torch

from acccheck.tolerance import Tolerances
from acccheck.trace.graph_trace import overlaps
from acccheck.verdict.decide import Criteria
from tests.graph_check.programs import differences


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(6, 8)


def twice(x):
    y = x + 1
    return y, y


@pytest.mark.parametrize(
    ("reference", "other", "expected"),
    [
        (lambda x: x / 3, lambda x: x * (1 / 3), []),
        (lambda x: x.sum(1), lambda x: x.flip(1).cumsum(1)[:, -1], []),
        (lambda x: x / 3, lambda x: x * 0.3334, [("output 0", "VALUES")]),
        (lambda x: x + 1, lambda x: (x + 1).double(), [("output 0", "FORM")]),
        (lambda x: x + 1, lambda x: (x + 1)[None], [("output 0", "FORM")]),
        (lambda x: x.shape[0], lambda x: x.shape[1], [("output 0", "VALUES")]),
        (lambda x: x.add_(1).sum(), lambda x: (x + 1).sum(), [("input x0", "VALUES")]),
        (lambda x: (x + 1).sum(), lambda x: x.add_(1).sum(), [("input x0", "VALUES")]),
        (lambda x: x * 1, lambda x: x, [("output 0", "ALIASING")]),
        (lambda x: x[1], lambda x: x[1].clone(), [("output 0", "ALIASING")]),
        (lambda x: (x + 1, x + 1), twice, [("output 0", "ALIASING")]),
        (lambda x: x * 0 + 0, lambda x: x * 0, [("output 0", "ZERO_SIGN")]),
        (lambda x: x + torch.rand(8), lambda x: x - torch.rand(8), []),
        (lambda x: x + torch.rand(8), lambda x: x.half(), [("output 0", "FORM")]),
        (lambda x: torch.empty_like(x), lambda x: x + 5, []),
    ],
)
def test_each_kind_of_difference_is_told_from_rounding(x, reference, other, expected):
    assert differences(reference, other, x) == expected


def test_the_sign_of_a_zero_that_rounding_decides_is_no_difference(x):
    def residue(x, scale):
        return (x * scale / scale - x).round()

    assert differences(lambda x: residue(x, 3.0), lambda x: residue(x, 7.0), x) == []


def test_a_gradient_is_compared_where_the_outputs_agree(x):
    tangents = {"output 0": torch.randn(6, 8)}
    x.requires_grad_()
    assert differences(lambda x: x * x, lambda x: x**2, x, tangents=tangents) == []
    found = differences(lambda x: x * x, lambda x: x * x.detach(), x, tangents=tangents)
    assert found == [("gradient of x0", "VALUES")]


def test_one_slightly_wrong_element_shows_in_a_large_graph(x):
    def deep(x, error=0.0):
        for _ in range(50):
            x = (x * 1.01).sin() * 1e-3 + x
        x[2, 3] *= 1 + error
        return x

    assert differences(deep, lambda x: deep(x, 1e-3), x) == [("output 0", "VALUES")]


def test_tolerances_and_a_comparator_replace_the_verdict(x):
    pair = (lambda x: x / 3, lambda x: x * 0.3334)
    assert not differences(*pair, x, criteria=Criteria(Tolerances.parse("rtol=1e-3")))
    assert not differences(*pair, x, criteria=Criteria(comparator=lambda a, e: True))
    assert differences(pair[0], pair[0], x, criteria=Criteria(comparator=lambda a, e: False))


def test_interleaved_views_do_not_overlap(x):
    left, right = x.chunk(2, 1)
    views = {"left": left, "right": right, "column": x[:, 5], "bytes": x.view(torch.uint8)[:, 3:4]}
    assert overlaps(views) == [("left", "bytes"), ("right", "column")]
