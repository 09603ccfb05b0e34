"""CUDA's math library and the common inline PTX, of which Triton's interpreter has none.

Results are computed in float64 and rounded once, so they are at least as accurate as a GPU's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from . import floats
from .builder import SEMANTIC, numbers, plain, rounded, shape_of, tensor

_Function = Callable[..., np.ndarray]

_INT32 = np.iinfo(np.int32)
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def _ilogb(x: np.ndarray) -> np.ndarray:
    exponent = np.where(np.isinf(x), _INT32.max, np.frexp(x)[1] - 1)
    return np.where((x == 0) | np.isnan(x), _INT32.min, exponent)


def _round_half_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_SAME_NAME_IN_NUMPY = (
    "abs cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan log log10 log1p"
    " log2 rint signbit sin sinh sqrt tan tanh trunc"
)
_INVERSES = "acos acosh asin asinh atan atan2 atanh"  # numpy's names start with "arc"
_IN_TORCH = {
    **{name: getattr(torch.special, name) for name in ("erf", "erfc", "erfcx", "erfinv")},
    **{name: getattr(torch.special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "lgamma": torch.lgamma,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
}
_IN_FLOAT64: dict[str, _Function] = {
    **{name: getattr(np, name) for name in _SAME_NAME_IN_NUMPY.split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in _INVERSES.split()},
    **{name: functools.partial(floats.through_torch, f) for name, f in _IN_TORCH.items()},
    **dict.fromkeys(("exp10", "fast_exp10f"), lambda x: np.power(10.0, x)),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("ldexp", "scalbn"), lambda x, power: np.ldexp(x, power.astype(np.int32))),
    **dict.fromkeys(("llrint", "nearbyint"), np.rint),
    **dict.fromkeys(("llround", "round"), _round_half_away),
    **dict.fromkeys(("pow", "fast_powf"), np.power),
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    "add_rn": np.add,
    "div_rn": np.divide,
    "fast_cosf": np.cos,
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "fast_log2f": np.log2,
    "fast_logf": np.log,
    "fast_sinf": np.sin,
    "fast_tanhf": np.tanh,
    "ilogb": _ilogb,
    "mul_rn": np.multiply,
    "rcp_rn": np.reciprocal,
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
    "sqrt_rn": np.sqrt,
    "sub_rn": np.subtract,
}
_IN_OWN_TYPE: dict[str, Any] = {"fma": floats.fma, "fma_rn": floats.fma, "nextafter": np.nextafter}
# From triton.language.extra.cuda.libdevice. Every other result has the type of the operands.
_RESULT_TYPES = {
    **dict.fromkeys(("finitef", "isfinited", "isinf", "isnan"), tl.int1),
    **dict.fromkeys(("ilogb", "signbit"), tl.int32),
    **dict.fromkeys(("llrint", "llround"), tl.int64),
}


def _elementwise(function: _Function, operands: Any, dtype: Any = None) -> Any:
    tensors = [SEMANTIC.to_tensor(plain(operand)) for operand in operands]
    if dtype is None:
        types = (operand.dtype for operand in tensors)
        dtype = max(types, key=lambda each: (each.is_floating(), each.primitive_bitwidth))
    result = function(*(numbers(operand.handle) for operand in tensors))
    return tensor(rounded(result, dtype), np.broadcast_shapes(*map(shape_of, tensors)))


def function(name: str) -> Callable[..., Any]:
    """Stands in for `libdevice.<name>`."""

    def in_float64(*arrays: np.ndarray) -> np.ndarray:
        return _IN_FLOAT64[name](*(array.astype(np.float64) for array in arrays))

    if name not in _IN_FLOAT64 and name not in _IN_OWN_TYPE:
        raise NotImplementedError(f"libdevice.{name} is not available in the interpreter")
    compute = _IN_OWN_TYPE.get(name, in_float64)
    return lambda *operands: _elementwise(compute, operands, _RESULT_TYPES.get(name))


def _flushed(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < _SMALLEST_NORMAL, x * 0, x)


def _power_of_two_above(x: np.ndarray) -> np.ndarray:
    """The e8m0 code: a float32's exponent field, rounded up; 254 is the largest and 255 is NaN."""
    fraction, exponent = np.frexp(np.abs(x))
    code = np.clip(exponent + 127 - (fraction == 0.5), 0, 254)
    return np.select([np.isnan(x), np.isinf(x), x == 0], [255, 254, 0], code)


_APPROXIMATE: dict[str, _Function] = {
    **{"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "rsqrt": _IN_FLOAT64["rsqrt"]},
    **{"cos": np.cos, "sin": np.sin, "sqrt": np.sqrt, "tanh": np.tanh},
}
_PTX: dict[str, _Function] = {
    "fma.rn.f32 $0, $1, $2, $3;": floats.fma,
    **{f"{name}.approx.f32 $0, $1;": function for name, function in _APPROXIMATE.items()},
    **{
        f"{name}.approx.ftz.f32 $0, $1;": lambda x, f=function: _flushed(f(_flushed(x)))
        for name, function in _APPROXIMATE.items()
    },
    "cvt.rp.satfinite.ue8m0x2.f32 $0, 0.0, $1;": _power_of_two_above,
}


def inline_asm_elementwise(
    asm: Any, constraints: Any, args: Any, dtype: Any, is_pure: Any, pack: Any
) -> Any:
    text = plain(asm).strip()
    if text not in _PTX:
        raise NotImplementedError(f"inline assembly is not available in the interpreter: {text!r}")
    return _elementwise(_PTX[text], args, plain(dtype))
