import pytest
import torch
import torch.nn.functional as F
from torch import nn

import acccheck
from tests import cases
from tests.harness import relu_bug

emulates_casts = pytest.mark.skipif(
    torch.__version__ < (2, 13), reason="emulate_precision_casts does not reach these kernels"
)


class Floors(nn.Module):
    def forward(self, x):
        return (x.cos() * 8).floor()


def net():
    torch.manual_seed(0)
    layers = nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), Floors()
    return nn.Sequential(*layers).bfloat16(), torch.randn(64, 16).bfloat16()


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@emulates_casts
def test_rounding_is_placed_in_its_module_and_the_options_hold():
    model, x = net()
    found = acccheck.explain(model, x)
    assert (found.verdict, found.closer, found.modules[0]) == ("rounding", "compiled", "3")
    assert found.options == {"emulate_precision_casts": True} and found.compilations == 2
    assert torch.equal(torch.compile(model, options=found.options)(x), model(x))
    assert len(str(found).splitlines()) == 4


def test_equal_bits_need_no_more_compilations():
    found = acccheck.explain(torch.relu, torch.randn(8))
    assert (found.verdict, found.options, found.compilations) == ("same", None, 1)


def test_a_wrong_kernel_is_a_bug():
    with relu_bug():
        found = acccheck.explain(torch.relu, torch.linspace(-1, 1, 8))
    assert (found.verdict, found.closer, found.options) == ("bug", "eager", None)
    assert "ACCCHECK_FALLBACK=" in str(found)


def test_another_random_stream_is_no_bug():
    found = acccheck.explain(lambda x: x + torch.randn_like(x), torch.zeros(6, 10))
    assert (found.verdict, found.options) == ("rounding", {"fallback_random": True})


def test_a_module_is_left_uncompiled_where_no_option_helps():
    class Sums(nn.Module):
        def forward(self, x):
            return F.softmax(x, -1).cumsum(-1).sum(0)

    found = acccheck.explain(nn.Sequential(nn.ReLU(), Sums()), torch.randn(300, 70))
    assert found.verdict == "rounding"
    assert (found.options, found.uncompiled) == (None, "1")


def test_a_mean_near_zero_does_not_lead():
    class Doubled(nn.Module):
        def forward(self, x):
            return x + x.sin() / 64

    model = nn.Sequential(Doubled(), nn.LayerNorm(64)).bfloat16()
    found = acccheck.explain(model, F.layer_norm(torch.randn(32, 64), (64,)).bfloat16())
    assert 0 < max(found.added.values()) < 0.01


def test_a_graph_that_cannot_run_without_a_backend_still_gets_its_answer():
    case = cases.load("region_called_twice")
    (x,) = case.inputs()[0]
    with torch.enable_grad():
        plain = [torch.autograd.grad(f(x).sum(), x)[0] for f in (torch.compile(case.fn), case.fn)]
        found = acccheck.explain(case.fn, x)
    # Whether this torch has the bug is settled above, with checking off.
    is_wrong = not torch.allclose(*plain, atol=1e-4)
    assert (found.verdict == "bug", found.difference > 1e-5) == (is_wrong, is_wrong)


@emulates_casts
def test_gradients_lead_where_the_result_is_a_loss_and_the_options_hold_for_them():
    layer, x = net()[0][0], net()[1]

    def loss(layer, x):
        return F.gelu(layer(x).sin()).float().square().mean()

    with torch.enable_grad():
        found = acccheck.explain(loss, layer, x)
        cured = torch.compile(loss, options=found.options)
        gradients = [torch.autograd.grad(f(layer, x), layer.weight)[0] for f in (cured, loss)]
    assert (found.verdict, found.label) == ("rounding", "gradient of layer.weight")
    assert found.difference > 1e-3 > found.differences["output 0"]
    assert "2 of 2 gradients" in str(found) and found.options and torch.equal(*gradients)


@emulates_casts
def test_options_say_which_sums_they_leave_as_they_were():
    model, x = net()
    terms, shift = torch.randn(300, 70), torch.randn(70, requires_grad=True)

    def with_sums(x, shift):
        return model(x), terms.exp().sum(0), terms + shift

    with torch.enable_grad():
        model.requires_grad_(False)
        found = acccheck.explain(with_sums, x, shift)
    assert found.options == {"emulate_precision_casts": True}
    assert found.left == ["output 1", "gradient of shift"]
    assert "removes it from output 0:" in str(found)
    assert "rounding is left only in output 1" in str(found) and "1 of 1 gradient" in str(found)
