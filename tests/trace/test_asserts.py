"""A CPU kernel raises where its CUDA twin would assert, so the guard can be tested on a CPU."""

import pytest
import torch
import torch.nn.functional as F

from acccheck.trace import asserts
from acccheck.trace.record import record
from acccheck.verdict import Judge

aten, t = torch.ops.aten, torch.tensor
TABLE = torch.arange(12.0).view(3, 4)
PLANE = torch.arange(4.0).view(1, 1, 2, 2)

# For each op: a call from one operand, a value that the op takes, and one that it rejects.
CALLS = {
    "index": (lambda i: (aten.index.Tensor, (TABLE, [None, i])), t([-4, 3]), t([4])),
    "gather": (lambda i: (aten.gather.default, (TABLE, 1, i)), t([[3]]), t([[-1]])),
    "index_fill": (lambda i: (aten.index_fill.int_Scalar, (TABLE, 0, i, 1)), t([-3]), t([3])),
    "take": (lambda i: (aten.take.default, (TABLE, i)), t([-12, 11]), t([12])),
    "embedding": (lambda i: (aten.embedding.default, (TABLE, i)), t([2]), t([3])),
    "bag": (lambda o: (aten._embedding_bag.default, (TABLE, t([0, 1]), o)), t([0, 2]), t([0, 3])),
    "nll_loss": (
        lambda c: (aten.nll_loss_forward.default, (TABLE, c, None, 1, -100)),
        t([3, -100, 0]),
        t([4, -100, 0]),
    ),
    "margin": (lambda c: (aten.multi_margin_loss.default, (TABLE[:1], c)), t([3]), t([4])),
    "multilabel": (
        lambda c: (aten.multilabel_margin_loss_forward.default, (TABLE[0], c, 1)),
        t([3, -1, 0, 0]),
        t([4, -1, 0, 0]),
    ),
    "unpool": (
        lambda i: (aten.max_unpool2d.default, (PLANE, i.view(1, 1, 2, 2), [4, 4])),
        t([0, 3, 8, 15]),
        t([0, 3, 8, 16]),
    ),
    "label": (lambda y: (aten.binary_cross_entropy.default, (t([0.5]), y)), t([1.0]), t([1.01])),
    "score": (
        lambda p: (aten.binary_cross_entropy.default, (p, t([1.0]))),
        t([0.0]),
        t([torch.nan]),
    ),
    "bernoulli": (lambda p: (aten.bernoulli.default, (p,)), t([1.0]), t([-0.1])),
    "bernoulli_": (lambda p: (aten.bernoulli_.Tensor, (t([7.0]), p)), t([1.0]), t([2.0])),
    "poisson": (lambda r: (aten.poisson.default, (r,)), t([0.0]), t([-1.0])),
    "multinomial": (lambda w: (aten.multinomial.default, (w, 1)), t([0, 5.0]), t([0, 0.0])),
    "repeats": (
        lambda n: (aten.repeat_interleave.Tensor, (n,), {"output_size": 4}),
        t([1, 0, 3]),
        t([0, 0, 0]),
    ),
    "masked_scatter": (
        lambda m: (aten.masked_scatter.default, (TABLE, m, torch.ones(3))),
        t([True, False, False, False]),
        t([True, True, False, False]),
    ),
    "assert": (lambda c: (aten._assert_async.msg, (c, "no")), t(True), t(False)),
}


def call(op, args, kwargs):
    asserts.require_valid(op, args, kwargs)
    return op(*args, **kwargs)


def parts(name, operand):
    op, args, *kwargs = CALLS[name][0](operand)
    return op, args, dict(*kwargs)


@pytest.mark.parametrize("name", CALLS)
def test_a_value_that_a_kernel_rejects_never_reaches_it(name):
    op, args, kwargs = parts(name, CALLS[name][2])
    with pytest.raises((RuntimeError, IndexError)):
        op(*args, **kwargs)
    alarms = []
    safe_args, safe_kwargs = asserts.guard(op, args, kwargs, alarms)
    op(*safe_args, **safe_kwargs)
    assert any(alarms)
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|between 0 and 1"):
        call(op, args, kwargs)


@pytest.mark.parametrize("name", CALLS)
def test_a_value_at_the_edge_of_its_range_is_left_alone(name):
    op, args, kwargs = parts(name, CALLS[name][1])
    found, expected = call(op, args, kwargs), op(*args, **kwargs)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_tape_holds_the_op_and_not_its_guard():
    def lookup(table, index):
        return (call(aten.embedding.default, (table, index), {}),)

    tape = record(lookup, [TABLE, t([2])])[1]
    assert [step.name for step in tape.steps] == ["embedding"] and tape.reusable
    with pytest.raises(IndexError):
        record(lookup, [TABLE, t([3])])


def test_rounding_noise_does_not_lift_a_label_above_one():
    torch.manual_seed(0)
    logits, labels = torch.randn(64), torch.randint(2, (64,)).float()
    judge = Judge(lambda x, y: (F.binary_cross_entropy(x.sigmoid(), y, reduction="none"),))
    right = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    assert judge([logits, labels], [right]).passed
    assert judge([logits, labels], [right * 1.01]).mismatches
