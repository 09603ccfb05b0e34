import dataclasses
import json
import math

import pytest
import torch

from acccheck.tolerance import Tolerances
from acccheck.verdict import psnr_db
from tests.verdict.kernels import verdict

X = torch.arange(1.0, 9.0).view(2, 4)
WRONG = torch.tensor([[2.0, 4.0, 6.5, 8.0], [10.0, 12.0, 14.0, 0.0]])


def double(x):
    return x * 2


def test_the_log_fields():
    failure = verdict(double, [X], WRONG, tolerances=Tolerances.parse("rtol=1e-3,atol=1e-5"))
    assert failure.mismatches[0].describe() == (
        "Output idx: 0, actual_shape=[2, 4], actual_dtype=torch.float32, expected_shape=[2, 4], "
        "expected_dtype=torch.float32, Mismatched: 2/8 (25.0%), Greatest Rel Diff: 1.000e+00, "
        "Greatest Abs Diff: 1.600e+01, rtol: 0.001, atol: 1e-05, "
        "Sample values: [pos[1, 3]: actual=0, expected=16; pos[0, 2]: actual=6.5, expected=6]"
    )


def test_a_failure_has_the_mask_the_expected_outputs_and_the_allowance():
    failure = verdict(lambda x: (x, x * 2), [X], X, WRONG)
    (mismatch,), (mask,) = failure.mismatches, failure.masks
    assert mismatch.output == 1
    assert torch.equal(mask, WRONG != X * 2)
    assert torch.equal(failure.expected[1], X * 2)
    assert 0 < mismatch.rtol < 1e-6
    assert mismatch.atol == pytest.approx(mismatch.rtol * 16)
    assert mismatch.accuracy() == (
        "PSNR: 9.0 dB, relative RMS error against float64: kernel 5.60e-01, eager 0.00e+00"
    )
    assert json.loads(json.dumps(dataclasses.asdict(mismatch)))["samples"][0] == [[1, 3], 0, 16]


def test_a_pass_holds_no_tensor():
    result = verdict(double, [X], X * 2)
    assert (result.passed, result.expected, result.masks) == (True, (), ())


@pytest.mark.parametrize("actual", [(X * 2).double(), (X * 2).flatten()])
def test_a_wrong_shape_or_dtype(actual):
    failure = verdict(double, [X], actual)
    assert failure.masks == (None,)
    text = failure.mismatches[0].describe()
    assert f"actual_shape={list(actual.shape)}, actual_dtype={actual.dtype}, " in text
    assert "Mismatched: 8/8 (100.0%)" in text


def test_a_nan_is_the_worst_element():
    actual = WRONG.clone()
    actual[0, 0] = math.nan
    (mismatch,) = verdict(double, [X], actual).mismatches
    assert "[pos[0, 0]: actual=nan, expected=2; pos[1, 3]" in mismatch.describe()
    assert mismatch.psnr_db == -math.inf


def test_psnr():
    assert psnr_db(X + 0.08, X) == pytest.approx(40, abs=1e-3)
    assert psnr_db(X, X) == math.inf
    assert psnr_db(X, X * 0) == -math.inf
