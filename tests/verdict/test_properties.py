"""Random fused programs: any legal way to compute one passes, and a planted fault fails."""

from unittest import mock

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from acccheck.verdict import Judge
from tests.verdict.kernels import randn, sequential_sum


def twice(function):
    return function, function


# Each op as eager computes it, and as a kernel might.
OPS = {
    "add": twice(lambda x, y: x + y),
    "multiply": twice(lambda x, y: x * y),
    "relu": twice(lambda x, y: x.relu() + 0.1),
    "select": twice(lambda x, y: torch.where(y > 0, x, y)),
    "rotate": twice(lambda x, y: torch.cat((-x[:, 20:], x[:, :20]), 1)),
    "fma": (lambda x, y: x * y + 0.3, lambda x, y: (x.double() * y + 0.3).float()),
    "divide": (lambda x, y: x / 1.7, lambda x, y: x * (1 / 1.7)),
    "tanh": (lambda x, y: x.tanh(), lambda x, y: x.double().tanh().float()),
    "silu": (lambda x, y: x * x.sigmoid(), lambda x, y: x / (1 + torch.exp2(x * -1.442695041))),
    "centre": (
        lambda x, y: x - x.mean(1, keepdim=True),
        lambda x, y: x - sequential_sum(x, 1)[:, None] / x.size(1),
    ),
    "centre columns": (
        lambda x, y: x - x.mean(0),
        lambda x, y: x - sequential_sum(x, 0) / x.size(0),
    ),
    "scale by all": (
        lambda x, y: x / (x.abs().mean() + 1),
        lambda x, y: x / (sequential_sum(x.abs().flatten()) / x.numel() + 1),
    ),
    "normalise": (
        lambda x, y: x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt(),
        lambda x, y: x / (sequential_sum(x * x, 1)[:, None] / x.size(1) + 1e-6).sqrt(),
    ),
}
# A program is a list of ops, each with whether the kernel stores and reloads its result.
PROGRAMS = st.lists(st.tuples(st.sampled_from(sorted(OPS)), st.booleans()), min_size=1, max_size=5)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SEEDS = st.integers(0, 10_000)
seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def judge_of(program, **options):
    def reference(x, y):
        for name, _ in program:
            x = OPS[name][0](x, y)
        return (x,)

    return Judge(reference, **options)


def kernel(program, x, y):
    """The result before it is stored."""
    value = x.float()
    for name, reloads in program:
        value = OPS[name][1](value.to(x.dtype).float() if reloads else value, y.float())
    return value


def inputs_of(seed, dtype):
    return [randn(24, 48, seed=seed, dtype=dtype), randn(48, seed=seed + 1, dtype=dtype)]


def planted(fault, right, dtype):
    wrong = right.clone()
    if fault == "scale":
        wrong *= 1.001 if dtype == torch.float32 else 1.02
    elif fault == "element":
        typical = right.abs().flatten().argsort()[right.numel() * 3 // 4]
        wrong.view(-1)[typical] *= 1.001 if dtype == torch.float32 else 1.2
    elif fault == "shift":
        wrong = right.roll(1, 1)
    return wrong


@seeded
@given(PROGRAMS, DTYPES, SEEDS)
def test_no_false_alarm(program, dtype, seed):
    judge = judge_of(program)
    for launch in range(4):
        inputs = inputs_of(seed + launch, dtype)
        assert judge(inputs, [kernel(program, *inputs).to(dtype)]).passed


@seeded
@given(PROGRAMS, DTYPES, SEEDS, st.sampled_from(["scale", "element", "shift"]), st.booleans())
def test_a_planted_fault_fails(program, dtype, seed, fault, warm):
    judge, inputs = judge_of(program), inputs_of(seed, dtype)
    right = kernel(program, *inputs)
    for _ in range(3 * warm):
        judge(inputs, [right.to(dtype)])
    wrong = planted(fault, right, dtype)
    assume(not torch.equal(wrong.to(dtype), right.to(dtype)))
    assert not judge(inputs, [wrong.to(dtype)]).passed


@seeded
@given(PROGRAMS, DTYPES, SEEDS, st.sampled_from(["none", "scale", "element", "shift", "slight"]))
def test_a_warm_judge_and_a_fresh_one_agree(program, dtype, seed, fault):
    warm = judge_of(program)
    for launch in range(1, 5):
        inputs = inputs_of(seed + launch, dtype)
        warm(inputs, [kernel(program, *inputs).to(dtype)])
    inputs = inputs_of(seed, dtype)
    right = kernel(program, *inputs)
    # A slight fault may pass or fail, but must do the same in both.
    actual = right * 1.001 if fault == "slight" else planted(fault, right, dtype)
    first, second = (judge(inputs, [actual.to(dtype)]) for judge in (warm, judge_of(program)))
    assert (first.passed, first.mismatches) == (second.passed, second.mismatches)


@seeded
@given(PROGRAMS, DTYPES, SEEDS, st.sampled_from(["none", "scale", "element", "shift"]))
def test_the_verdict_in_tiles_is_that_of_the_whole(program, dtype, seed, fault):
    inputs = inputs_of(seed, dtype)
    actual = [planted(fault, kernel(program, *inputs), dtype).to(dtype)]
    whole = judge_of(program)(inputs, actual)
    with mock.patch("acccheck.verdict.judge._CPU_ELEMENTS", 256):
        judge = judge_of(program)
        tiled = judge(inputs, actual)
    assert judge._large
    assert (tiled.passed, tiled.undecided) == (whole.passed, None)
    if fault == "element" and not whole.passed:
        assert torch.equal(tiled.masks[0], whole.masks[0])
