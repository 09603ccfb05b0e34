"""The kinds and families of ops, and how to read a call. `rules.py` gives each op its kind."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

HALF_TYPES = (torch.float16, torch.bfloat16)


class OpKind(enum.Enum):
    VIEW = "shares its operand's memory"
    MOVE = "copies or picks values, exactly; rounding before or after it gives the same"
    CAST = "changes the dtype or the device"
    EMPTY = "has no defined value"
    DISCRETE = "is exact, but may jump when an operand moves by a hair"
    ROUNDED = "is correctly rounded on all hardware"
    FUNCTION = "is accurate to a few units of its result"
    FORMULA = "is pointwise, and made of several roundings"
    SUM = "adds many terms, in any order"
    MOMENTS = "is a variance, by any sound algorithm"
    BOUNDED = "is known only to within a given distance"  # op(center, radius) returns center
    OPAQUE = "is anything else: matmul, convolution, attention, a norm, a custom op"


EXACT_KINDS = (OpKind.VIEW, OpKind.MOVE, OpKind.CAST, OpKind.EMPTY, OpKind.DISCRETE)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SCATTERS = names(
    """index_put _unsafe_index_put _index_put_impl index_add scatter_add scatter scatter_reduce
    index_reduce put _unsafe_masked_index_put_accumulate embedding_dense_backward"""
)
MATMULS = names("mm bmm addmm baddbmm mv addmv dot")
REDUCTIONS = names("sum mean")


@functools.lru_cache(maxsize=4096)
def base_name(op: Any) -> str:
    """``add`` for ``aten.add.Tensor``, ``aten.add_.Scalar`` and ``aten._foreach_add.List``."""
    name = op.__name__.partition(".")[0]
    return name.removeprefix("_foreach_").removesuffix("_")


def argument(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
    """The argument with this name in the op's schema, or its default, or None."""
    position, default = _parameters(op).get(name, (None, None))
    if position is not None and position < len(args):
        return args[position]
    return kwargs.get(name, default)


def written_names(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of the arguments whose elements the call overwrites."""
    if base_name(op) in ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"):
        # Their schemas do not admit to it.
        return ("running_mean", "running_var") if argument(op, args, kwargs, "training") else ()
    return _declared_writes(op)


def has_tag(op: Any, tag: torch.Tag) -> bool:
    return tag in getattr(op, "tags", ())


@functools.lru_cache(maxsize=4096)
def _parameters(op: Any) -> dict[str, tuple[int | None, Any]]:
    if not isinstance(op, torch._ops.OpOverload):
        return {}
    return {
        parameter.name: (None if parameter.kwarg_only else position, parameter.default_value)
        for position, parameter in enumerate(op._schema.arguments)
    }


@functools.lru_cache(maxsize=4096)
def _declared_writes(op: Any) -> tuple[str, ...]:
    if not isinstance(op, torch._ops.OpOverload) or has_tag(op, torch.Tag.inplace_view):
        return ()
    return tuple(p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write)
