"""Makes an op mean the same under any `torch.set_default_dtype`.

Two kinds of op take their dtype from that global: a factory that is given none, and a pointwise op
that takes integers to floats, as in `pixels / 255`. A reference spells that dtype out, for two
reasons. It may run under another default than it was made under, as a backward pass or `replay.py`
does. And a replay in float64 widens only the dtypes that it sees, so it would still compute
`pixels / 255` in a 16-bit default, and take that for the exact value.

The arguments may be real or fake tensors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_COMPARISONS = tuple(f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge"))


def implied_casts(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> dict[int, torch.dtype]:
    """The integer arguments that the op converts to the default dtype first, by position."""
    if not _depends_on_integers_alone(op, args, kwargs, result):
        return {}
    if op._schema.name in _COMPARISONS and isinstance(args[1], (float, torch.SymFloat)):
        return {0: torch.get_default_dtype()}
    if torch.Tag.pointwise not in op.tags or not _is_continuous(result):
        return {}
    operands = {
        position: value
        for position, (formal, value) in enumerate(zip(op._schema.arguments, args, strict=False))
        if isinstance(value, Tensor) and formal.name != "condition"
    }
    # Beside a larger tensor, eager uses a 0-d one as it does a Python number, without rounding it.
    larger = [position for position, value in operands.items() if value.dim()]
    return dict.fromkeys(larger or operands, result.dtype)


def implied_keywords(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> dict[str, torch.dtype]:
    """`dtype=`, for a factory that makes floats without being told which."""
    if not _depends_on_integers_alone(op, args, kwargs, result) or not _is_continuous(result):
        return {}
    takes_dtype = any(a.name == "dtype" and a.kwarg_only for a in op._schema.arguments)
    return {"dtype": result.dtype} if takes_dtype and kwargs.get("dtype") is None else {}


def _depends_on_integers_alone(op: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """Whether this is an ATen op with one result, and no float tensor to take a dtype from."""
    if not (isinstance(op, torch._ops.OpOverload) and isinstance(result, Tensor)):
        return False
    if op.namespace != "aten" or any(map(_is_continuous, args)):
        return False
    return not any(map(_is_continuous, tree_leaves((args, kwargs))))


def _is_continuous(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
