"""Random ops as formulas of plain numbers, with no compilation."""

import pytest
import torch
import torch.nn.functional as F

from acccheck.trace import draws
from acccheck.trace.recorder import ThreadLocalMode
from tests.graph_check.programs import call_of

DRAWS = {
    "uniform_": lambda x: x.clone().uniform_(-1, 3),
    "normal_": lambda x: x.clone().normal_(1, 3),
    "normal": lambda x: torch.normal(x, x.abs() + 1),
    "log_normal_": lambda x: x.clone().log_normal_(1, 0.5),
    "exponential_": lambda x: x.clone().exponential_(3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "geometric_": lambda x: x.long().geometric_(0.2),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid() / 2),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "rrelu": lambda x: F.rrelu(x, 0.1, 0.9, training=True),
    "randint": lambda x: torch.randint(7, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 2, 7),
}


class Formulas(ThreadLocalMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not draws.Draw.of(op, args, kwargs or {}):
            return op(*args, **(kwargs or {}))
        self.count += 1
        return draws.in_plain_ops(op, args, kwargs or {}, self.numbers)

    def numbers(self, draw, like):
        bounds = draw.scalars.values() if draw.kind == draws.INTEGER else ()
        numbers = getattr(torch, draw.kind)(*bounds, like.shape)
        return [numbers, like, torch.tensor(False)] if draw.has_formula else [numbers]


@pytest.mark.parametrize("name", DRAWS)
def test_a_formula_has_the_distribution_of_eagers_kernel(name):
    torch.manual_seed(0)
    x = torch.randn(20_000)
    with Formulas() as formulas:
        ours = DRAWS[name](x)
    eagers = DRAWS[name](x)
    assert formulas.count == 1 and ours.dtype == eagers.dtype
    # Kolmogorov-Smirnov: two samples of one distribution are this far apart once in 1,000 times.
    points = torch.cat([ours, eagers])
    ranks = [torch.searchsorted(t.sort()[0], points, right=True) for t in (ours, eagers)]
    assert (ranks[0] - ranks[1]).abs().max() / len(x) < 0.0195


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.rand_like(x.long()),
        lambda x: torch.randn(3, dtype=torch.int32),
        lambda x: x.long().uniform_(),
        lambda x: x.clone().uniform_(2, 1),
        lambda x: x.clone().normal_(0, -1),
        lambda x: x.clone().bernoulli_(1.5),
        lambda x: x.clone().exponential_(-1),
        lambda x: torch.randint(3, 3, (4,)),
        lambda x: torch.randint(300, (4,), dtype=torch.uint8),
    ],
)
def test_a_draw_that_eager_rejects_is_rejected_in_eagers_words(function):
    x = torch.ones(4)
    with pytest.raises(RuntimeError) as raised:
        function(x)
    state = torch.get_rng_state()
    run = call_of(x).run(function)
    assert run.is_rejected and str(raised.value)[:40] in run.error
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.repeat_interleave(torch.poisson(x).long(), output_size=9),
        lambda x: torch.linalg.cholesky(torch.poisson(x).diag()),
        lambda x: x[torch.poisson(x).long() - 9],
    ],
)
def test_an_op_that_refuses_a_stand_in_does_not_end_the_run(function):
    run = call_of(torch.ones(4)).run(function)
    assert run.error is None and run.random == {"output 0"}
