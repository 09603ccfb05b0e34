import math
import re
from pathlib import Path

import pytest
import torch

from tests.interpreter.launching import assert_same, elementwise, tl, triton

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

libdevice = pytest.importorskip("triton.language.extra.libdevice")

SAME_NAME = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor isinf"
    " isnan lgamma log log10 log1p log2 rsqrt signbit sin sinh sqrt tan tanh trunc"
)
UNARY = {
    **{name: getattr(torch, name) for name in SAME_NAME.split()},
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "erfcx": torch.special.erfcx,
    "j0": torch.special.bessel_j0,
    "j1": torch.special.bessel_j1,
    "nearbyint": torch.round,
    "rcp_rn": torch.reciprocal,
    "y0": torch.special.bessel_y0,
    "y1": torch.special.bessel_y1,
}
BINARY = ["atan2", "copysign", "fmod", "hypot", "pow"]
VALUES = torch.tensor(
    [0.0, -0.0, 1e-30, 1e-5, 0.5, -0.7, 1.0, -1.0, 1.5, 2.5, -3.0, 30.0, math.inf, math.nan]
)


def assert_rounded_once(actual, exact):
    tolerance = 4 * torch.finfo(actual.dtype).eps if actual.dtype == torch.float64 else 0
    expected = exact.to(actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    for values in (VALUES, VALUES.double()):
        actual = elementwise(getattr(libdevice, name), values)
        assert_rounded_once(actual, UNARY[name](values.double()))


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    a, b = torch.cartesian_prod(VALUES, VALUES).T.contiguous()
    actual = elementwise(getattr(libdevice, name), a, b)
    assert_rounded_once(actual, getattr(torch, name)(a.double(), b.double()))


def test_nextafter_steps_in_the_operands_type():
    a, b = torch.cartesian_prod(VALUES, VALUES).T.contiguous()
    assert_same(elementwise(libdevice.nextafter, a, b), a.nextafter(b))


def test_exponents():
    values = torch.tensor([1e-40, 0.3, 1.0, -8.0])
    exponents = elementwise(libdevice.ilogb, values, dtype=torch.int32)
    assert exponents.tolist() == [-133, -2, 0, 3]
    assert_same(elementwise(libdevice.ldexp, values, -exponents), values.frexp().mantissa * 2)


def test_every_function_that_inductor_names_is_there():
    from acccheck.interpreter import libdevice as ours

    inductor = Path(torch.__file__).parent / "_inductor"
    files = ["codegen/triton.py", "codegen/common.py", "runtime/triton_helpers.py"]
    text = "".join((inductor / file).read_text() for file in files)
    names = set(re.findall(r"\blibdevice\.(\w+)\(", text))
    assert len(names) > 30
    for name in names:
        assert callable(ours.function(name))


def test_a_missing_function_is_named():
    with pytest.raises(NotImplementedError, match=r"libdevice\.byte_perm"):
        elementwise(libdevice.byte_perm, VALUES, VALUES, VALUES)


def ptx(text, x, dtype):
    @triton.jit
    def assembly(x):
        return tl.inline_asm_elementwise(text, "=r,r", [x], dtype=dtype, is_pure=True, pack=1)

    return elementwise(assembly, torch.tensor(x)).tolist()


def test_inline_ptx():
    assert ptx("rcp.approx.ftz.f32 $0, $1;", [4.0, 1e-40, 3e38], tl.float32) == [0.25, math.inf, 0]
    to_e8m0 = "cvt.rp.satfinite.ue8m0x2.f32 $0, 0.0, $1;"
    assert ptx(to_e8m0, [0.0, 1.0, 1.01, 0.5, math.inf], tl.uint16) == [0, 127, 128, 126, 254]
    with pytest.raises(NotImplementedError, match="brev"):
        ptx("brev.b32 $0, $1;", [1.0], tl.float32)
