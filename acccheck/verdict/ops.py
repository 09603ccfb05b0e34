"""How each op may round, which is all that the verdict knows about ops."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

HALF_TYPES = (torch.float16, torch.bfloat16)


class Kind(enum.Enum):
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


EXACT_KINDS = (Kind.VIEW, Kind.MOVE, Kind.CAST, Kind.EMPTY, Kind.DISCRETE)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SCATTERS = names(
    """index_put _unsafe_index_put _index_put_impl index_add scatter_add scatter scatter_reduce
    index_reduce put _unsafe_masked_index_put_accumulate embedding_dense_backward"""
)
MATMULS = names("mm bmm addmm baddbmm mv addmv dot")
REDUCTIONS = names("sum mean")

_KINDS = {
    Kind.VIEW: names("_unsafe_view _reshape_alias unsafe_split unsafe_split_with_sizes"),
    Kind.MOVE: names(
        """clone copy cat stack where masked_fill masked_scatter masked_select index _unsafe_index
        _unsafe_masked_index index_select index_copy index_fill gather take embedding flip rev roll
        repeat repeat_interleave tril triu constant_pad_nd reflection_pad1d reflection_pad2d
        reflection_pad3d replication_pad1d replication_pad2d replication_pad3d slice_scatter
        select_scatter diagonal_scatter as_strided_scatter slice_backward select_backward
        diagonal_backward diag_embed pixel_shuffle pixel_unshuffle im2col neg abs relu maximum
        minimum fmax fmin clamp clamp_min clamp_max hardtanh amax amin aminmax full full_like
        new_full zeros zeros_like new_zeros ones ones_like new_ones scalar_tensor fill zero eye
        complex conj_physical _conj_physical nan_to_num copysign lift_fresh lift_fresh_copy
        inductor_force_stride_order upsample_nearest1d upsample_nearest2d upsample_nearest3d
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"""
    ),
    Kind.CAST: names("_to_copy convert_element_type device_put"),
    Kind.EMPTY: names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided"),
    Kind.DISCRETE: names(
        """floor ceil trunc round sign floor_divide max min sort topk kthvalue median nanmedian
        mode argmax argmin cummax cummin eq ne lt le gt ge heaviside nextafter frexp threshold
        threshold_backward hardtanh_backward max_pool2d_with_indices max_pool3d_with_indices
        adaptive_max_pool2d adaptive_max_pool3d _low_memory_max_pool_with_offsets"""
    ),
    Kind.ROUNDED: names("add sub rsub mul"),
    Kind.FUNCTION: names(
        """div reciprocal sqrt rsqrt pow exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos
        atan atan2 sinh cosh tanh asinh acosh atanh sigmoid erf erfc hypot"""
    ),
    Kind.FORMULA: names("fma addcmul addcdiv lerp arange linspace logspace"),
    Kind.SUM: REDUCTIONS
    | SCATTERS
    | names(
        """cumsum avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
        avg_pool2d_backward avg_pool3d_backward"""
    ),
    Kind.MOMENTS: names("var var_mean"),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}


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


def classify(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kind:
    """The kind of a call, going by the op and its options but not by dtypes."""
    name, kind = base_name(op), _usual_kind(op)
    options = functools.partial(argument, op, args, kwargs)
    if name == "div" and options("rounding_mode"):
        return Kind.DISCRETE
    if name == "round" and options("decimals"):
        return Kind.FORMULA
    if kind is Kind.ROUNDED and options("alpha") not in (None, 1):
        return Kind.FORMULA
    if name in SCATTERS:
        return _scatter_kind(options("accumulate"), options("reduce"), name)
    return kind


def _scatter_kind(accumulate: bool | None, reduce: str | None, name: str) -> Kind:
    if accumulate is False or reduce in ("amax", "amin") or (name == "scatter" and not reduce):
        return Kind.MOVE
    return Kind.SUM if reduce in (None, "sum", "add") else Kind.OPAQUE


@functools.lru_cache(maxsize=4096)
def _usual_kind(op: Any) -> Kind:
    name = base_name(op)
    if getattr(op, "namespace", None) not in ("aten", "prims"):
        return Kind.OPAQUE
    if name in _KIND_OF:
        kind = _KIND_OF[name]
        return Kind.FORMULA if "_foreach_" in op.__name__ and kind is Kind.ROUNDED else kind
    if op.is_view or has_tag(op, torch.Tag.inplace_view):
        return Kind.VIEW
    if has_tag(op, torch.Tag.view_copy):
        return Kind.MOVE
    return Kind.FORMULA if has_tag(op, torch.Tag.pointwise) else Kind.OPAQUE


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
