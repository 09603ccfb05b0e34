"""Writes between forward and backward that autograd does not see."""

import gc
import weakref

import pytest
import torch

from acccheck.base.skips import Reason
from acccheck.graph_check.call_comparison import WriteWatch
from acccheck.graphs import call
from tests.graph_check.programs import checking, replacing, tally, without_codegen

aten = torch.ops.aten

WRITES = {
    "data": lambda tensor: tensor.data.clamp_(-0.01, 0.01),
    "numpy": lambda tensor: tensor.detach().numpy().fill(0.5),
    "negated": lambda tensor: tensor.data.neg_(),
    "shuffled": lambda tensor: tensor.data.copy_(tensor.data.flip(0)),
    "replaced": lambda tensor: setattr(tensor, "data", tensor.data * 2),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_noticed(write):
    values = {"odd": torch.randn(9).half()[2:], "even": torch.tensor([1.0, -2.0, -3.0, 4.0])}
    watch = WriteWatch(values | {"other": torch.ones(3), "empty": torch.ones(0), "number": 3})
    assert watch.changed() == []
    for tensor in values.values():
        WRITES[write](tensor)
    assert watch.changed() == ["odd", "even"]


def test_the_watch_keeps_no_memory_alive():
    tensor = torch.ones(4)
    watch, storage = WriteWatch({"x": tensor}), weakref.ref(tensor.untyped_storage())
    del tensor
    gc.collect()
    assert storage() is None and watch.changed() == []


def step(target, write, backend):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    y = torch.compile(lambda x: layer(x).sin().tanh(), backend=backend)(x)
    loss = y.sum()
    write({"input": x, "output": y, **dict(layer.named_parameters())}[target])
    del y
    loss.backward()


@pytest.mark.parametrize(
    ("target", "write", "borrowed"),
    [
        ("weight", "data", False),
        ("weight", "replaced", False),
        ("weight", "numpy", True),
        ("bias", "data", True),
        ("input", "negated", False),
        ("output", "numpy", False),
    ],
)
def test_a_difference_that_a_write_explains_is_a_skip(target, write, borrowed, monkeypatch):
    if borrowed:
        monkeypatch.setattr(call, "_COPY_ALL_BYTES", 0)
    with checking() as report:
        step(target, WRITES[write], without_codegen())
    passed, failed, (reason,) = tally(report)
    assert (passed, failed) == (1, 0)
    assert reason.startswith(Reason.GRADIENTS.value) and "was written to" in reason
    assert report.missing[0].startswith("the backward of <lambda>#0/0 ")


def test_a_write_that_no_gradient_depends_on_changes_nothing():
    with checking() as report:
        step("bias", WRITES["data"], without_codegen())
    assert tally(report) == (2, 0, [])


def test_a_wrong_pass_still_fails_after_a_write():
    wrong_pass = replacing(aten.cos.default, aten.sin.default)
    with checking() as report:
        step("weight", WRITES["data"], without_codegen(post_grad_custom_post_pass=wrong_pass))
    assert [failure.name for failure in report.failures] == ["post_grad"]


def test_a_write_of_the_same_values_excuses_nothing():
    def doubled(outputs, _, is_backward):
        return [v if v is None or not is_backward else v * 2 for v in outputs]

    with checking() as report:
        step("weight", lambda weight: weight.data.clamp_(-9, 9), without_codegen(doubled))
    assert [failure.name for failure in report.failures] == ["generated_code"]
