"""Turns the filters on the command line into the cells to run."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence

from ...base.errors import InputError
from ...settings import Globs
from .catalogue import FAMILIES
from .cells import DTYPES, LAYOUTS, Cell

_SHORT_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}


def cells(ops: str, dtypes: str, layouts: str) -> list[Cell]:
    """Each filter is comma-separated globs; an op also answers to its family's name."""
    op_names = {op: (op, family) for family, members in FAMILIES.items() for op in members}
    dtype_names = {dtype: (dtype, _SHORT_DTYPES.get(dtype, dtype)) for dtype in DTYPES}
    chosen_dtypes = _choose("--dtypes", dtypes, dtype_names)
    chosen_layouts = _choose("--layouts", layouts, {layout: (layout,) for layout in LAYOUTS})
    return [
        Cell(op, dtype, layout)
        for op in _choose("--ops", ops, op_names)
        for dtype in chosen_dtypes
        for layout in chosen_layouts
    ]


def _choose(option: str, text: str, names: Mapping[str, Sequence[str]]) -> list[str]:
    try:
        globs = Globs.parse(text)
    except ValueError as error:
        raise InputError(f"{option} {text!r}: {error}") from None
    known = sorted({alias for aliases in names.values() for alias in aliases})
    for pattern in (*globs.include, *globs.exclude):
        if not Globs((pattern,)).matches(*known):
            close = difflib.get_close_matches(pattern, known, n=1)
            hint = f"did you mean {close[0]}?" if close else "--list shows the names"
            raise InputError(f"{option}: {pattern!r} matches nothing; {hint}")
    chosen = [name for name, aliases in names.items() if globs.matches(*aliases)]
    if not chosen:
        raise InputError(f"{option} {text!r} excludes everything")
    return chosen
