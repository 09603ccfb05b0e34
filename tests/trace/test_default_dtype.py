"""A reference means the same under any default dtype, and a 16-bit default raises no alarm."""

import contextlib

import pytest
import torch

import acccheck
from acccheck.trace.ops import implied_casts, implied_keywords
from tests.backends import INTERPRETER, everywhere, on
from tests.graph_check.programs import call_of, checking, differences, tally, without_codegen
from tests.harness import assert_all_checked, edited_wrappers, python

aten = torch.ops.aten
PIXELS = torch.arange(256).to(torch.uint8)


@contextlib.contextmanager
def default(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def normalized(pixels):
    return (pixels / 255 - 0.5) / 0.25


@pytest.mark.parametrize(
    ("op", "args", "casts", "has_keyword"),
    [
        (aten.div.Tensor, (PIXELS, 255), [0], False),
        (aten.div.Tensor, (PIXELS, PIXELS), [0, 1], False),
        (aten.div.Tensor, (PIXELS, torch.tensor(3001)), [0], False),
        (aten.pow.Scalar, (0.5, PIXELS), [1], False),
        (aten.gt.Scalar, (PIXELS, 0.5), [0], False),
        (aten.full.default, ([2], 0.1), [], True),
        (aten.gt.Scalar, (PIXELS, 3), [], False),
        (aten.mul.Tensor, (PIXELS, 3), [], False),
        (aten.mul.Tensor, (PIXELS, torch.tensor(0.5)), [], False),
        (aten.full.default, ([2], 1), [], False),
    ],
)
def test_what_an_op_takes_from_the_default(op, args, casts, has_keyword):
    with default(torch.float16):
        call = (op, args, {}, op(*args))
        assert implied_casts(*call) == dict.fromkeys(casts, torch.float16)
        assert implied_keywords(*call) == ({"dtype": torch.float16} if has_keyword else {})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_graph_may_compute_in_float32_and_may_not_be_wrong(dtype):
    with default(dtype):
        assert differences(normalized, lambda x: normalized(x.float()).to(dtype), PIXELS) == []
        assert differences(normalized, lambda x: normalized(x) * 1.05, PIXELS) != []


def test_a_trace_gives_the_same_under_another_default():
    with default(torch.bfloat16):
        call = call_of(PIXELS)
        run = call.run(lambda x: normalized(x) + torch.full((256,), 0.1) * x.sqrt())
    torch.testing.assert_close(run.trace.run(call.values), run.outcome.values, rtol=0, atol=0)


def test_gradients_are_checked_when_only_the_forward_had_a_16_bit_default():
    weight = torch.randn(3, 256, dtype=torch.bfloat16, requires_grad=True)
    with checking() as report:
        with default(torch.bfloat16):
            result = torch.compile(lambda x: weight @ normalized(x), backend=without_codegen())
            result = result(PIXELS)
        result.sum().backward()
        assert torch.get_default_dtype() == torch.float32
    assert tally(report) == (2, 0, [])


@everywhere
def test_right_kernels_pass(backend):
    def fn(pixels, ids):
        return normalized(pixels), ids.sqrt() - 50, ids / (pixels + ids) - 0.9, ids > 3000.5

    pixels, ids = PIXELS.to(backend.device), torch.arange(2900, 3156, device=backend.device)
    for dtype in (torch.float16, torch.bfloat16)[: 2 if backend.kernels == "triton" else 1]:
        with default(dtype), acccheck.checking() as report:
            result = torch.compile(fn)(pixels, ids)
        if torch.__version__ >= (2, 13) or result[0].dtype == dtype:
            assert_all_checked(report)
        else:  # before torch 2.13, the default dtype is not part of the cache key
            assert [failure.name for failure in report.failures] == ["cache"]


@on(INTERPRETER)
def test_a_wrong_kernel_fails_and_its_replay_needs_no_default(backend):
    wrong = edited_wrappers(lambda text: text.replace("0.5,", "0.51,"))
    with default(torch.float16), wrong, acccheck.checking(stages=False) as report:
        torch.compile(normalized)(PIXELS)
    (failure,) = report.failures
    script = report.folder / failure.script
    assert python(script).returncode == 1
    script.write_text(script.read_text().replace("0.51,", "0.5,"))
    mended = python(script)
    assert mended.returncode == 0, mended.stdout + mended.stderr
