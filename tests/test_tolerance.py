import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acccheck import tolerance
from acccheck.tolerance import ToleranceRule, Tolerances


@pytest.mark.parametrize(
    ("text", "dtype", "wanted"),
    [
        ("rtol=1e-3,atol=1e-6", torch.float32, (1e-3, 1e-6)),
        (" ATOL = 0 , Rtol = 1E-3, ", torch.complex64, (1e-3, 0)),
        ("rtol=1e-3,atol=1e-6", torch.int64, None),
        ("bf16:rtol=2e-2;fp32:atol=1e-6", torch.bfloat16, (2e-2, 1e-5)),
        ("bf16:rtol=2e-2;fp32:atol=1e-6", torch.float32, (1.3e-6, 1e-6)),
        ("bf16:rtol=2e-2;fp32:atol=1e-6", torch.float16, None),
        ("torch.BFloat16: atol=1;", "bfloat16", (1.6e-2, 1)),
        ("half:rtol=0.5;rtol=0.1,atol=0.2", torch.float16, (0.5, 0.2)),
        ("e4m3:rtol=0.2", torch.float8_e4m3fn, (0.2, 1e-5)),
    ],
)
def test_what_each_dtype_gets(text, dtype, wanted):
    assert Tolerances.parse(text).for_dtype(dtype) == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ; ", "no tolerance is given"),
        ("1e-3", "cannot read '1e-3'; write 'rtol=1e-3,atol=1e-5'"),
        ("rtol=small", "rtol must be a finite number, zero or more, not 'small'"),
        ("atol=-1", "atol must be a finite number"),
        ("atol=nan", "atol must be a finite number"),
        ("rtol=1,rtol=2", "rtol is given twice"),
        ("bf16:rtol=1;bfloat16:atol=1", "bfloat16 is given twice"),
        ("int8:rtol=1", "unknown dtype 'int8'; use one of float16, bfloat16"),
        ("bf16:", "gives neither rtol nor atol"),
        ("bf16:rtol=1,fp32:rtol=2", "dtypes are separated by ';'"),
    ],
)
def test_a_bad_value_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        Tolerances.parse(text)


NUMBERS = st.floats(0, allow_infinity=False)
DTYPES = st.sampled_from([None, "float16", "bfloat16", "float32", "float8_e5m2"])
RULES = st.builds(ToleranceRule, DTYPES, NUMBERS, st.none() | NUMBERS)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(RULES, min_size=1, unique_by=lambda rule: rule.dtype))
def test_the_text_round_trips(rules):
    tolerances = Tolerances(tuple(rules))
    assert Tolerances.parse(str(tolerances)) == tolerances


def test_it_needs_no_torch():
    script = "import runpy, sys; runpy.run_path(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tolerance.__file__], check=True)
