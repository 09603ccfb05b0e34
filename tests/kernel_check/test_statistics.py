import math

import pytest
import torch

import acccheck
from acccheck.kernel_check import statistics
from tests.backends import on_triton
from tests.harness import checked, edited_wrappers, generated, reports_below


def describe(actual, expected=None):
    (entry,) = statistics.describe([actual], [(0, (), actual if expected is None else expected)])
    return entry


def test_counts_and_the_range_of_what_is_finite(monkeypatch):
    monkeypatch.setattr("acccheck.base.comparing._CPU_CHUNK", 2)
    expected = torch.tensor([[0.0, -0.0, math.nan], [-math.inf, -2.0, 4.0]]).T
    actual = expected.clone()
    actual[1, 1] = -3
    assert describe(actual, expected) == {
        **{"dtype": "float32", "shape": [3, 2], "elements": 6, "nan": 1, "inf": 1, "zeros": 2},
        **{"min": -3.0, "max": 4.0, "error": 0.25, "differing": 1},
    }


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]
)
def test_other_dtypes(dtype):
    entry = describe(torch.tensor([0.0, 1.0]).to(dtype))
    assert (entry["min"], entry["max"], entry["error"]) == (0, 1, 0)


def test_figures_that_do_not_exist_are_none():
    for nothing_finite in (torch.ones(0, 3), torch.tensor(math.nan)):
        assert [describe(nothing_finite)[key] for key in ("min", "max", "error")] == [None] * 3
    assert describe(torch.ones(2), torch.ones(3))["error"] is None
    assert describe(torch.ones(2), torch.zeros(2))["error"] == 1


def dropout_in_16_bits(x):
    keep = torch.rand(x.shape).bfloat16() > 0.1
    return keep, keep * x, x + x


@pytest.mark.parametrize(
    ("settings", "outcomes"),
    [
        ({}, ["rounding", "rounding", "equal"]),
        ({"tolerance": "rtol=0,atol=2"}, ["rounding", "tolerance", "equal"]),
        ({"tolerance": "rtol=0,atol=0.5"}, ["rounding", "wrong", "equal"]),
    ],
)
def test_a_mask_that_skips_a_rounding_is_counted_and_each_output_says_why(settings, outcomes):
    """Eager rounds a draw just above 0.1 down to its threshold. The kernel stays in float32."""
    torch.manual_seed(0)
    with acccheck.checking(stages=False, max_snapshots=0, **settings) as report:
        keep, kept, _ = torch.compile(dropout_in_16_bits)(torch.ones(50_000).bfloat16())
    assert torch.equal(keep, kept.bool())
    outputs = [output for kernel in generated(report) for output in kernel.outputs]
    assert [output["outcome"] for output in outputs] == outcomes
    mask, values, _ = outputs
    assert mask["op"] == "aten.gt.Scalar"
    assert 0 < mask["differing"] == values["differing"] < 50


def masked_then_real(x):
    hidden = torch.where(x > 100, (-x).sqrt(), x)
    return hidden.log() * 2


@on_triton
def test_a_late_nan_is_traced_to_its_op_though_few_launches_are_measured(backend):
    x = torch.ones(8, device=backend.device)
    with acccheck.checking(stages=False) as report:
        first, second = torch.compile(masked_then_real), torch.compile(lambda y: y + 1)
        for step in range(1, 40):
            second(first(-x if step >= 37 else x))
        ((_, on_disk),) = reports_below(report.folder)
    made, spread = generated(report)
    assert report.first_nan() is made
    assert (made.first_nan["invocation"], made.first_nan["op"]) == (37, "aten.log.default")
    assert made.first_nan["source"].endswith(f":{masked_then_real.__code__.co_firstlineno + 2}")
    assert (made.judged, made.measured, made.outputs[0]["nan"]) == (39, 3, 8)
    assert spread.first_nan["origin"] == "input"
    assert on_disk["kernels"][0]["first_nan"] == made.first_nan


@on_triton
def test_a_nan_that_eager_does_not_have_is_the_kernels(backend):
    with edited_wrappers(lambda text: text.replace("tmp0 * tmp0", "tmp0 * float('nan')")):
        report, _ = checked(lambda x: x * x, torch.ones(8, device=backend.device))
    assert report.first_nan().first_nan["origin"] == "kernel"
