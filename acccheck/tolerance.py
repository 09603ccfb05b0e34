"""Fixed tolerances, for users who want them in place of the automatic verdict.

This file is copied into dump folders and read before torch is needed: it imports no torch, and
knows dtypes by name.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

_FORMAT = "write 'rtol=1e-3,atol=1e-5' or, per dtype, 'bf16:rtol=2e-2;fp32:atol=1e-6'"

_SHORT_NAMES = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
    "complex32": ("chalf",),
    "complex64": ("c64", "cfloat"),
    "complex128": ("c128", "cdouble"),
    "float8_e4m3fn": ("e4m3", "e4m3fn"),
    "float8_e5m2": ("e5m2",),
    "float8_e4m3fnuz": ("e4m3fnuz",),
    "float8_e5m2fnuz": ("e5m2fnuz",),
}
_DTYPES = {name: dtype for dtype, short in _SHORT_NAMES.items() for name in (dtype, *short)}

# What stands in for a value that the user left out: the defaults of torch_npu's checker.
_DEFAULT_RTOL = {"float16": 1e-3, "bfloat16": 1.6e-2}
_OTHER_RTOL = 1.3e-6
_DEFAULT_ATOL = 1e-5


@dataclass(frozen=True)
class ToleranceRule:
    """One clause of the setting. With no dtype it holds for every floating-point type."""

    dtype: str | None
    rtol: float | None
    atol: float | None

    def __str__(self) -> str:
        values = {"rtol": self.rtol, "atol": self.atol}
        text = ",".join(f"{key}={value!r}" for key, value in values.items() if value is not None)
        return f"{self.dtype}:{text}" if self.dtype else text


@dataclass(frozen=True)
class Tolerances:
    """The value of ACCCHECK_TOLERANCE: a rule for some dtypes, and at most one for the rest.

    An element passes when ``|actual - expected| <= atol + rtol * |expected|``.
    """

    rules: tuple[ToleranceRule, ...]

    @classmethod
    def parse(cls, text: str) -> Tolerances:
        """Read ``rtol=1e-3,atol=1e-5`` or ``bf16:rtol=2e-2;fp32:atol=1e-6``."""
        # Spaces alone may separate rtol from atol.
        text = re.sub(r"(?<=[\d.])\s+(?=[a-z])", ",", text.lower())
        clauses = re.sub(r"\s", "", text).split(";")
        rules = tuple(_parse_rule(clause) for clause in clauses if clause)
        if not rules:
            raise ValueError(f"no tolerance is given; {_FORMAT}")
        dtypes = [rule.dtype for rule in rules]
        for dtype in dtypes:
            if dtypes.count(dtype) > 1:
                raise ValueError(f"{dtype or 'the clause without a dtype'} is given twice")
        return cls(rules)

    def for_dtype(self, dtype: object) -> tuple[float, float] | None:
        """``(rtol, atol)`` for a dtype or its name, or None where the automatic verdict stays."""
        name = str(dtype).removeprefix("torch.")
        if not name.startswith(("float", "bfloat", "complex")):
            return None
        rules = [rule for key in (name, None) for rule in self.rules if rule.dtype == key]
        if not rules:
            return None
        rtols = [rule.rtol for rule in rules if rule.rtol is not None]
        atols = [rule.atol for rule in rules if rule.atol is not None]
        return (*rtols, _DEFAULT_RTOL.get(name, _OTHER_RTOL))[0], (*atols, _DEFAULT_ATOL)[0]

    def __str__(self) -> str:
        return ";".join(map(str, self.rules))


def _parse_rule(clause: str) -> ToleranceRule:
    name, colon, pairs = clause.rpartition(":")
    if "=" in name:
        raise ValueError(f"dtypes are separated by ';' in {clause!r}; {_FORMAT}")
    dtype = _DTYPES.get(name.removeprefix("torch."))
    if colon and dtype is None:
        raise ValueError(f"unknown dtype {name!r}; use one of {', '.join(_SHORT_NAMES)}")
    values: dict[str, float] = {}
    for pair in filter(None, pairs.split(",")):
        key, _, value = pair.partition("=")
        if key[:1].isdigit() and values:
            raise ValueError(f"cannot read {pair!r}; name each value, and write 0.5 for 0,5")
        if key not in ("rtol", "atol"):
            raise ValueError(f"cannot read {pair!r}; {_FORMAT}")
        if key in values:
            raise ValueError(f"{key} is given twice in {clause!r}")
        values[key] = _parse_number(key, value)
    if not values:
        raise ValueError(f"{clause!r} gives neither rtol nor atol; {_FORMAT}")
    return ToleranceRule(dtype, values.get("rtol"), values.get("atol"))


def _parse_number(key: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{key} must be a finite number, zero or more, not {text!r}")
    return value
