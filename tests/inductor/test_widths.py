import pytest
import torch

import acccheck
from acccheck.definitions import Definition
from acccheck.inductor.widths import float32_literals
from tests.backends import CUDA, INTERPRETER, on
from tests.harness import assert_all_checked, edited_wrappers, python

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
    assert float32_literals(Definition("triton", KERNEL)) == (1e-05, 0.3)
    assert float32_literals(Definition("cpp", KERNEL)) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("xmask).to(tl.float32)", "xmask)"),
        ("tmp0 * tmp1", "(tmp0 * tmp1).to(tl.bfloat16)"),
        ("tmp0 * tmp1", "tl.dot(tmp0, tmp1)"),
        ("tl.store", "tl.atomic_add"),
        ("tmp2, xmask)", "tmp2, xmask)\n    tmp3 = tl.load(out_ptr0 + (x0)).to(tl.float32)"),
        ("tl.load(in_ptr0 + (x0)", "tl.load(moved"),
        ("'in_ptr0': '*bf16'", "'in_ptr0': 'bf16'"),
    ],
)
def test_any_sign_of_a_rounding_inside_gives_none(old, new):
    assert old in KERNEL
    assert float32_literals(Definition("triton", KERNEL.replace(old, new))) is None


def run(backend, options=None):
    torch.manual_seed(0)
    x, y = torch.randn(2, 64, 16, device=backend.device).bfloat16()
    with acccheck.checking(stages=False) as report:
        torch.compile(lambda x, y: (x * y * 0.3 + y).sum(1), options=options)(x, y)
    return report


@on(INTERPRETER, CUDA)
def test_a_product_that_is_a_thousandth_off_fails_and_replays(backend):
    assert_all_checked(run(backend))
    with edited_wrappers(lambda source: source.replace("tmp0 * tmp1", "tmp0 * tmp1 * 1.001")):
        report = run(backend)
    (failure,) = report.failures
    assert python(report.folder / failure.script).returncode == 1


@on(INTERPRETER, CUDA)
@pytest.mark.parametrize(
    "options", [{"emulate_precision_casts": True}, {"triton.codegen_upcast_to_fp32": False}]
)
def test_a_kernel_that_is_told_to_round_may(backend, options):
    assert_all_checked(run(backend, options))
