import math

import pytest
import torch

from acccheck.dumps.graph_dump import ONES
from acccheck.workflows.minimize.evaluation import evaluate
from acccheck.workflows.minimize.script import Aspect, Candidate
from acccheck.workflows.minimize.search import Shrinker, only
from tests.workflows.minimize.subjects import LocalRunner, miscompiling, subject


def shrunk(whole, aspects=(Aspect.VALUES,), seconds=math.inf):
    """The failing candidate and its script, which must fail; None if the start does not."""
    with LocalRunner() as runner:
        shrinker = Shrinker(runner, aspects, "", seconds)
        start = only(whole, evaluate(whole), [op.name for op in whole.spec.ops])
        if not shrinker.start(Candidate.of(start)):
            return None
        next(shrinker.shrink())
    candidate, text = shrinker.best, shrinker.best.repro()
    if all(block.text for block in candidate.blocks):
        with pytest.raises(AssertionError):
            exec(text, {})
        with miscompiling(None, None):
            exec(text, {})
    return candidate, text


def model(x, w):
    h = torch.relu(torch.tanh(x @ w).reshape(12, 4, 5) * 2)
    return h.sum(1).exp(), h.sin()


def test_ops_then_shapes_then_values():
    whole = subject(model, torch.randn(12, 7), torch.randn(7, 20), options={"unused": 1})
    with miscompiling(torch.relu, lambda x: x + 1):
        candidate, text = shrunk(whole)
    assert "return torch.relu(a)" in text and "torch.randn([2, 2, 2])" in text
    assert "acccheck" not in text and "unused" not in text and len(text.splitlines()) <= 30
    assert all(block.seeded for block in candidate.blocks)


def test_out_of_time_the_values_are_still_replaced():
    with miscompiling(torch.relu, lambda x: x + 1):
        candidate, _ = shrunk(subject(model, torch.randn(12, 7), torch.randn(7, 20)), seconds=0)
    assert len(candidate.subject.spec.ops) == 8
    assert all(block.seeded for block in candidate.blocks)


def test_a_value_that_alone_shows_it_is_kept_as_a_literal():
    x = torch.randn(200)
    x[133] = 1234.5
    with miscompiling(torch.abs, lambda x: x.masked_fill(x == 1234.5, 0).abs()):
        _, text = shrunk(subject(lambda x: torch.abs(x), x))
    assert "1234.5" in text and text.count(",") < 10


def test_values_too_many_for_literals_go_to_a_file():
    x = torch.randn(100) - 50
    with miscompiling(torch.abs, lambda y: y if y.shape == x.shape and y[0] == x[0] else y.abs()):
        _, text = shrunk(subject(lambda x: torch.abs(x), x))
    assert "repro_inputs.pth" in text


def test_indices_stay_valid_and_distinct():
    def fn(x, places):
        return torch.index_put(x, (places,), x * 2)

    with miscompiling(torch.index_put, lambda x, places, values: values + 1):
        _, text = shrunk(subject(fn, torch.randn(30, 3), torch.randperm(30)))
    assert "torch.randperm(2)" in text


def test_a_wrong_gradient_keeps_its_backward():
    whole = subject(lambda x: torch.sin(x * 3), torch.randn(9), requires_grad=("x",), backward=ONES)
    with miscompiling(torch.sin, lambda x: x.sin().detach() + (x - x.detach())):
        _, text = shrunk(whole)
    assert "return a.grad" in text and "* 3" not in text


@pytest.mark.parametrize(
    ("aspect", "wrong", "words"),
    [(Aspect.ALIASING, lambda x: x, "data_ptr"), (Aspect.ZERO_SIGN, lambda x: x + 0.0, "signbit")],
)
def test_other_aspects(aspect, wrong, words):
    whole = subject(lambda x: torch.clone(x), -torch.zeros(6))
    with miscompiling(torch.clone, wrong):
        assert shrunk(whole) is None
        assert words in shrunk(whole, [aspect])[1]


def test_rounding_is_no_failure():
    x = torch.randn(50, 400).bfloat16()
    with miscompiling(torch.sin, lambda x: x.float().sin()):
        assert shrunk(subject(lambda x: (torch.sin(x) * 3).sum(1).bfloat16(), x)) is None


def test_a_small_error_gets_a_tolerance_that_sees_it():
    with miscompiling(torch.exp, lambda x: x.exp() * 1.001):
        _, text = shrunk(subject(lambda x: torch.exp(x), torch.randn(8)))
    assert "rtol=0.000" in text
