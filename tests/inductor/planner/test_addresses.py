"""Ops whose meaning depends on the strides or the storage of their input."""

import pytest
import torch

import acccheck
from tests.backends import INTERPRETER, everywhere, on
from tests.harness import assert_all_checked, edited_wrappers


def scattered(x, source):
    once = torch.as_strided_scatter(x, source, (2,), (2,), 0)
    return torch.as_strided_scatter(once, source * 3, (2,), (1,), 4)


def written(x, source):
    x.as_strided((2,), (2,), 2).copy_(source)
    return x + 1


def spaced(device="cpu"):
    return torch.arange(24.0, device=device)[::2][:6]


def offset(device="cpu"):
    return torch.arange(24.0, device=device)[2:10]


def columns(device="cpu"):
    return torch.arange(24.0, device=device).view(4, 6)[:, 1:4]


@everywhere
def test_right_kernels_pass_and_their_fallback_is_right_too(backend):
    def fn(a, b, c, source):
        return scattered(a, source), written(b, source), written(c, source), b, c

    def arguments():
        tensors = [make(backend.device) for make in (spaced, offset, columns)]
        return *tensors, torch.tensor([100.0, 200.0], device=backend.device)

    for fallback in ("failed", "*"):
        with acccheck.checking(fallback=fallback) as report:
            result = torch.compile(fn)(*arguments())
        if torch.__version__ >= (2, 13):
            assert_all_checked(report)
        elif fallback == "failed":  # Inductor adds the input's own offset to that of as_strided
            assert {failure.level for failure in report.failures} == {"kernel"}
        torch.testing.assert_close(result, fn(*arguments()), rtol=0, atol=0)


@on(INTERPRETER)
@pytest.mark.parametrize(("fn", "make"), [(scattered, spaced), (written, offset)])
def test_a_store_to_the_wrong_address_fails_and_is_mended(backend, fn, make):
    source = torch.tensor([100.0, 200.0])
    wrong = edited_wrappers(lambda text: text.replace("2*x0), tmp", "x0), tmp"))
    with wrong, acccheck.checking(fallback="failed") as report:
        result = torch.compile(fn)(make(), source)
    assert {failure.level for failure in report.failures} == {"kernel"}
    torch.testing.assert_close(result, fn(make(), source), rtol=0, atol=0)
