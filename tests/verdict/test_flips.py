"""A legal flip at a threshold stays on the short way, which grants only the envelope's flips."""

import pytest
import torch

from acccheck.base.comparing import all_inside, inside, plain
from acccheck.trace.record import record
from acccheck.verdict import Judge
from acccheck.verdict.envelope import EnvelopeSampler
from acccheck.verdict.estimate import Estimate
from acccheck.verdict.replay import JudgedLaunch
from tests.verdict.kernels import as_tuple, randn
from tests.verdict.test_judge import counted

FP8 = torch.float8_e4m3fn


def centred(x):
    return x - x.mean(1, keepdim=True)


def scaled(y, top):
    scale = y.abs().amax(1, keepdim=True) / top
    return y / scale, scale


def fake_int8(y):
    y, scale = scaled(y, 127)
    return y.round().clamp(-127, 127) * scale


def int8(y):
    y, scale = scaled(y, 127)
    return (y.round() + 3).clamp(-127, 127).to(torch.int8), scale


def fp8(y):
    y, scale = scaled(y, 448)
    return y.clamp(-448, 448).to(FP8), scale


def relu_backward(y):
    gradient = torch.where(y.relu() <= 0, 0.0, y + 2)
    return gradient, gradient.sum(0)


def routed(y):
    """Each row's scores above its fourth best, unless they are small."""
    fourth = y.topk(4).values[:, -1:]
    return (y >= fourth) * (y > 2) * y


# Each has a threshold, and a value of its operand that lies on it.
JUMPS = {
    "fake int8": (fake_int8, 5.1 * 20.5 / 127),
    "int8": (int8, 5.1 * 20.5 / 127),
    "fp8": (fp8, 5.1 * 100 / 448),
    "relu backward": (relu_backward, 0.0),
    "routing": (routed, 2.0),
    "mask": (lambda y: (y > 1).t(), 1.0),
    "truncation": (lambda y: (y * 4).clamp(0, 9).long(), 1.25),
    "floor": (lambda y: torch.nn.functional.pad(y, (1, 1), value=2.0).floor(), 1.0),
    "sign": (lambda y: y.sign() * y.exp(), 0.0),
}


def near(threshold, seed):
    """Rows that, once centred, have a peak of 5.1, and one element on the threshold."""
    x = randn(16, 64, seed=seed).double().clamp(-1.4, 1.4)
    x[:, 0], x[seed % 16, 1 + seed % 7] = 5.1, threshold
    x[:, 8:] -= x.sum(1, keepdim=True) / 56
    return (x + 10).float()


def flipping_kernel(function, x, direction):
    """Its mean is off by a unit of the terms' magnitudes."""
    error = direction * torch.finfo().eps * x.abs().mean(1, keepdim=True)
    return as_tuple(function)(x - (x.mean(1, keepdim=True) + error))


@pytest.mark.parametrize("name", JUMPS)
@torch.no_grad()
def test_a_flip_stays_on_the_short_way_and_a_wrong_element_fails(name):
    function, threshold = JUMPS[name]
    judge, flips = Judge(counted(lambda x: function(centred(x)))), 0
    for seed in range(24):
        if seed == 8:
            calls = judge.reference.calls
        x = near(threshold, seed)
        actual, other = (flipping_kernel(function, x, way * (-1) ** seed) for way in (1, -1))
        flips += (
            seed >= 8 and (plain(actual[0]).float() - plain(other[0]).float()).abs().max() > 0.01
        )
        assert judge([x], actual).passed
    assert flips
    assert judge.reference.calls <= calls
    wrong = plain(actual[0]).float().clone()
    wrong[9, 9] = not wrong[9, 9] if actual[0].dtype == torch.bool else wrong[9, 9] * 1.5 + 1
    assert not judge([x], [wrong.to(actual[0].dtype), *actual[1:]]).passed


@pytest.mark.parametrize("name", JUMPS)
@pytest.mark.parametrize("side", [-1, 1])
def test_the_envelope_holds_both_ends_of_a_flips_band(name, side):
    function, threshold = JUMPS[name]
    inputs = [near(threshold, 0)]
    eager, tape = record(as_tuple(lambda x: function(centred(x))), inputs)
    band = Estimate(tape, inputs, ()).bands()[0]
    flips = band.absolute > 0.01
    assert 0 < flips.sum() < 4
    end = torch.where(flips, band.value + side * band.absolute, plain(eager[0])).to(eager[0].dtype)
    assert inside(plain(end), band).all()
    trial = EnvelopeSampler(JudgedLaunch(tape, inputs, [end], eager, {0: torch.ones_like(flips)}))
    assert not trial.wrong_elements()


@pytest.mark.parametrize("name", JUMPS)
def test_muting_a_jump_only_grants_less(name):
    function, threshold = JUMPS[name]
    inputs = [near(threshold, 0)]
    tape = record(lambda x: (y := centred(x).exp().clamp(max=2), *as_tuple(function)(y)), inputs)[1]
    whole, muted = (
        Estimate(tape, inputs, (), muted).bands()[0]
        for muted in ((), range(len(tape.steps) - 1, 3, -1))
    )
    assert muted.relative <= whole.relative
    assert (muted.absolute <= whole.absolute).all()


def found_maxima(test):
    return lambda x: test(y := centred(x).exp(), y.amax(1, keepdim=True))


# Each is exactly on its threshold, where no rounding can move it, and the bug that moves it.
UNMOVED = {
    "== amax": (found_maxima(torch.eq), found_maxima(torch.gt)),
    ">= amax": (found_maxima(torch.ge), found_maxima(torch.gt)),
    "- amax": (found_maxima(lambda y, top: y - top >= 0), found_maxima(torch.gt)),
    "exact arithmetic": (lambda x: x.round() * 2 + 1 > 3, lambda x: x.round() * 2 + 1 >= 3),
    "ties to even": (
        lambda x: (x.round() * 0.5).round(),
        lambda x: (x.round() * 0.5 + 0.5).floor(),
    ),
    "clamped": (lambda x: x.exp().clamp(max=2) >= 2, lambda x: x.exp().clamp(max=2) > 2),
    "selected": (
        lambda x: (torch.where(x > 0, 1.0, x.exp()) * 255).to(torch.uint8),
        lambda x: (torch.where(x > 0, 0.999, x.exp()) * 255).to(torch.uint8),
    ),
    "zero point": (
        lambda x: (x.relu() / 0.3 + 8).floor(),
        lambda x: (x.relu() / 0.3 + 8).ceil() - 1,
    ),
}


@pytest.mark.parametrize("name", UNMOVED)
def test_the_estimate_grants_no_flip_where_there_is_no_error(name):
    function, bug = UNMOVED[name]
    inputs = [randn(16, 64)]
    eager, tape = record(as_tuple(function), inputs)
    (band,) = Estimate(tape, inputs, ()).bands()
    wrong = bug(*inputs)
    assert all_inside(eager, [band])
    assert (wrong != eager[0]).any()
    assert torch.equal(inside(wrong, band), wrong == eager[0])


@pytest.mark.parametrize(
    "move",
    [
        lambda y: y.amin(1),
        lambda y: y.max(1).values,
        lambda y: y.sort(1).values,
        lambda y: torch.stack([y, y.roll(1, 1)]).tril(),
        lambda y: y.masked_fill(y > 1, 7.0),
        lambda y: y.clamp(max=0.5).unflatten(1, (8, 8)).diagonal(0, 1, 2),
        lambda y: torch.add(y, y.flip(1), alpha=0.3),
    ],
)
def test_an_error_is_carried_through_a_move(move):
    inputs = [randn(16, 64) + 100]
    eager, tape = record(lambda x: (move(centred(x)),), inputs)
    bands = Estimate(tape, inputs, ()).bands()
    assert all_inside(flipping_kernel(move, *inputs, 1), bands)
    assert not all_inside([eager[0] + 1e-3], bands)
