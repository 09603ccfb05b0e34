import re

import pytest
import torch

import acccheck
from acccheck.inductor.planner.widths import read_widths
from acccheck.plan.definitions import Definition
from tests.backends import CPP, CUDA, INTERPRETER, on
from tests.harness import assert_all_checked, checked, edited_wrappers, python

KERNEL = """
@triton_heuristics.pointwise(triton_meta={'signature': {'in_ptr0': '*bf16', 'out_ptr0': '*bf16'}})
@triton.jit
def kernel(in_ptr0, out_ptr0):
    tmp0 = tl.load(in_ptr0 + (x0), xmask).to(tl.float32)
    tmp1 = tl.full([1], -0.3, tl.float32)
    tmp2 = tmp0 * tmp1 + 1e-05
    tl.store(out_ptr0 + (64*x0), tmp2, xmask)
"""


def test_a_kernel_that_widens_its_loads_gives_its_floats():
    widths = read_widths(Definition("triton", KERNEL))
    assert widths.literals == (1e-05, 0.3)
    assert widths.parameters == ("in_ptr0", "out_ptr0")
    assert not widths.reloads({"in_ptr0", "out_ptr0"})
    assert read_widths(Definition("cpp", KERNEL)) is None


def test_a_load_after_a_store_is_a_reload():
    source = KERNEL + "    tmp3 = tl.load(out_ptr0 + (x0)).to(tl.float32)"
    widths = read_widths(Definition("triton", source))
    assert widths.reloads({"out_ptr0"})
    assert not widths.reloads({"in_ptr0"})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("xmask).to(tl.float32)", "xmask)"),
        ("tmp0 * tmp1", "(tmp0 * tmp1).to(tl.bfloat16)"),
        ("tmp0 * tmp1", "tl.dot(tmp0, tmp1)"),
        ("tl.store", "tl.atomic_add"),
        ("tl.load(in_ptr0 + (x0)", "tl.load(moved"),
        ("'in_ptr0': '*bf16'", "'in_ptr0': 'bf16'"),
    ],
)
def test_any_sign_of_a_rounding_inside_gives_none(old, new):
    assert old in KERNEL
    assert read_widths(Definition("triton", KERNEL.replace(old, new))) is None


def a_thousandth_more(source):
    """Scales the first product."""
    if "cpp_pybinding" not in source:
        return source.replace("tmp0 * tmp1", "tmp0 * tmp1 * 1.001")
    return re.sub(r"= (tmp\d+) \* (tmp\d+);", r"= \1 * \2 * decltype(\1)(1.001f);", source, count=1)


def run(backend, options=None):
    torch.manual_seed(0)
    # A thousandth is a quarter of bfloat16's last bit, so it shows in only some of the rows.
    x, y = torch.randn(2, 512, 16, device=backend.device).bfloat16()
    with acccheck.checking(stages=False) as report:
        torch.compile(lambda x, y: (x * y * 0.3 + y).sum(1), options=options)(x, y)
    return report


@on(CPP, INTERPRETER, CUDA)
def test_a_product_that_is_a_thousandth_off_fails_and_replays(backend):
    assert_all_checked(run(backend))
    with edited_wrappers(a_thousandth_more):
        report = run(backend)
    (failure,) = report.failures
    if backend is not CPP:  # the test of reloads below replays a C++ kernel
        assert python(report.folder / failure.script).returncode == 1


@on(INTERPRETER, CUDA)
@pytest.mark.parametrize(
    "options", [{"emulate_precision_casts": True}, {"triton.codegen_upcast_to_fp32": False}]
)
def test_a_kernel_that_is_told_to_round_may(backend, options):
    assert_all_checked(run(backend, options))


def normed_residual(a, b, c, d):
    """Inductor stores the sum, and then reads it in two further loops."""
    total = a * b + c + d
    return total, total * total.float().square().mean(-1, keepdim=True).rsqrt().to(total.dtype)


@on(CPP)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_reloaded_value_may_be_rounded_and_a_small_error_still_fails(backend, dtype):
    torch.manual_seed(0)
    inputs = torch.randn(4, 24, 70).to(dtype).unbind()
    assert_all_checked(checked(normed_residual, *inputs)[0])
    if dtype is torch.float16:
        return
    with edited_wrappers(a_thousandth_more):
        report, _ = checked(normed_residual, *inputs)
    (failure,) = report.failures
    script = report.folder / failure.script
    assert script.read_text().count("= reloaded(") == 1
    assert python(script).returncode == 1
