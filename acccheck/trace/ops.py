"""Facts about ATen ops: what a call writes, whether it draws random numbers, and so on.

Both recorders and the planner ask here, so that they cannot disagree. Most answers come from the
op's schema and tags. The tables below list, by their whole names, the families of ops and those
whose schema or tags mislead. How accurate each op has to be is settled in `rules.py`.

The functions take a call as `(op, args, kwargs)`. `op` may be any callable, and those that only
read the schema also take FX nodes or fake tensors in place of tensors.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tag, Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)
_BRANCHES = (list, tuple, dict)


class OpKind(enum.Enum):
    """How far the result of a correct kernel may be from the exact result of an op."""

    VIEW = "shares its operand's memory"
    MOVE = "copies or picks values, exactly; rounding before or after it gives the same"
    CAST = "changes the dtype or the device"
    EMPTY = "has no defined value"
    DISCRETE = "is exact, but may jump when an operand moves by a hair"
    ROUNDED = "is correctly rounded on all hardware"
    FUNCTION = "is accurate to a few eps of its result"
    FORMULA = "is pointwise, and made of several roundings"
    SUM = "adds many terms, in any order"
    MOMENTS = "is a variance, by any sound algorithm"
    BOUNDED = "is known only to within a given distance"  # op(center, radius) returns center
    OPAQUE = "is anything else: matmul, convolution, attention, a norm, a custom op"


EXACT_KINDS = (OpKind.VIEW, OpKind.MOVE, OpKind.CAST, OpKind.EMPTY, OpKind.DISCRETE)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Families of ops, by `base_name`.
SCATTERS = names(
    """index_put _unsafe_index_put _index_put_impl index_add scatter_add scatter scatter_reduce
    index_reduce put _unsafe_masked_index_put_accumulate embedding_dense_backward"""
)
MATMULS = names("mm bmm addmm baddbmm mv addmv dot")
# Matmuls with an epilogue, a packed weight or narrow operands. The scaled ones take float8.
SCALED_MATMULS = names("_scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2")
FUSED_MATMULS = SCALED_MATMULS | names(
    """addbmm _addmm_activation _grouped_mm _int_mm _weight_int8pack_mm _weight_int4pack_mm
    _weight_int4pack_mm_for_cpu _cslt_sparse_mm _sparse_semi_structured_mm _linear_pointwise
    _mkl_linear mkldnn_linear _trilinear"""
)
CONVOLUTIONS = names(
    """convolution _convolution convolution_backward conv_tbc cudnn_convolution
    cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu mkldnn_convolution
    _convolution_pointwise _convolution_transpose_pointwise qconv_pointwise qconv2d_pointwise"""
)
ATTENTION = names(
    """_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable _flash_attention_forward
    _efficient_attention_forward _cudnn_attention_forward"""
)
ATTENTION_BACKWARD = frozenset(f"{name.removesuffix('_forward')}_backward" for name in ATTENTION)
# These count from the start of a storage, and so may read beyond their operand's own elements.
BY_ADDRESS = names("as_strided as_strided_copy as_strided_scatter")
REDUCTIONS = names("sum mean")
COMPARISONS = names("eq ne lt le gt ge")
UNINITIALIZED = names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")

# These update their running statistics, though their schemas do not say so.
_UPDATE_STATISTICS = names(
    """native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats
    batch_norm_gather_stats batch_norm_gather_stats_with_counts"""
)
# Run eagerly, these ignore their seed and draw from the global generator. They lack the tag.
_UNTAGGED_DRAWS = names("inductor_random inductor_randint")
# A tagged op draws nothing if one of these arguments is zero or False.
_DRAW_SWITCHES = ("dropout_p", "dropout", "train", "training")
# Namespaces whose ops only compute. Any other may hold a collective, or a user's side effect.
_PURE_NAMESPACES = names("aten prims mkldnn mkl onednn quantized quantized_decomposed")


@functools.lru_cache(maxsize=4096)
def base_name(op: Any) -> str:
    """``add`` for ``aten.add.Tensor``, ``aten.add_.Scalar`` and ``aten._foreach_add.List``."""
    name = op.__name__.partition(".")[0]
    return name.removeprefix("_foreach_").removesuffix("_")


def is_foreach(op: Any) -> bool:
    return bool(op.__name__.startswith("_foreach_"))


@functools.lru_cache(maxsize=4096)
def is_library(op: Any) -> bool:
    """Whether Inductor leaves the op to a library, such as cuBLAS or cuDNN."""
    return base_name(op) in MATMULS | FUSED_MATMULS | CONVOLUTIONS | ATTENTION | ATTENTION_BACKWARD


def takes_gradient(op: Any) -> bool:
    """Whether it is the backward of another op, going by the names in its schema."""
    return any(takes(op, name) for name in ("grad", "grad_out", "grad_out_", "grad_output"))


def has_tag(op: Any, tag: Tag) -> bool:
    return tag in getattr(op, "tags", ())


def is_custom(op: Any) -> bool:
    """Whether the op comes from outside torch's own libraries, and so may have side effects."""
    return op.namespace not in _PURE_NAMESPACES


@functools.lru_cache(maxsize=4096)
def is_uninitialized(op: Any) -> bool:
    return op.namespace == "aten" and base_name(op) in UNINITIALIZED


@functools.lru_cache(maxsize=4096)
def is_composite(op: Any) -> bool:
    """Whether the op has no kernel of its own, and only calls other ops, as `linear` does.

    Autograd normally decomposes such an op before a dispatch mode sees it, but not in inference
    mode.
    """
    if not isinstance(op, torch._ops.OpOverload) or not torch._C._dispatch_has_kernel(op.name()):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has("CompositeImplicitAutograd") and not any(map(has, own))


def draws(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call draws random numbers. Attention, for one, does so only with dropout."""
    return _may_draw(op) and all(argument(op, args, kwargs, name) != 0 for name in _DRAW_SWITCHES)


def depends_on_data(op: Any, args: Sequence[Any]) -> bool:
    """Whether the values in a tensor decide the size of the result, or become a Python number."""
    if base_name(op) == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return has_tag(op, Tag.data_dependent_output) or has_tag(op, Tag.dynamic_output_shape)


def written_names(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, layouts: bool = False
) -> tuple[str, ...]:
    """The names of the arguments whose elements the call overwrites.

    With `layouts`, an argument also counts if only its sizes, strides or storage change, as in
    `t_`, `resize_` and `set_`.
    """
    if not isinstance(op, torch._ops.OpOverload):
        return ()
    if base_name(op) in _UPDATE_STATISTICS and argument(op, args, kwargs, "training") is not False:
        return ("running_mean", "running_var", *_declared_writes(op))
    declared = _declared_writes(op)
    return () if declared and not layouts and has_tag(op, Tag.inplace_view) else declared


def written_tensors(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, layouts: bool = False
) -> list[Tensor]:
    """The tensors that are passed as the arguments of `written_names`."""
    written = written_names(op, args, kwargs, layouts=layouts)
    return tensors_in([argument(op, args, kwargs, name) for name in written]) if written else []


def results_of(result: Any, written: Sequence[Tensor]) -> list[Tensor]:
    """What a call gave: the new tensors that it returned, then those that it overwrote."""
    fresh = [t for t in tensors_in(result) if not any(t is target for target in written)]
    return [*fresh, *written]


def takes(op: Any, name: str) -> bool:
    return name in _parameters(op)


def argument(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
    """The argument with this name in the op's schema, or its default, or None."""
    position, default = _parameters(op).get(name, (None, None))
    if position is not None and position < len(args):
        return args[position]
    return kwargs.get(name, default)


def with_argument(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str, value: Any
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The call's arguments, with `value` for the one that has this name in the op's schema."""
    position, _ = _parameters(op)[name]
    if position is not None and position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


def leaves(tree: Any) -> list[Any]:
    """An op's arguments or results, flattened. Pytrees do the same, several times slower."""
    if not isinstance(tree, _BRANCHES):
        return [tree]
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        found += leaves(item) if isinstance(item, _BRANCHES) else [item]
    return found


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    """`tree_map` for an op's arguments, at a tenth of its cost."""
    if not isinstance(tree, _BRANCHES):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(item, function) for key, item in tree.items()}
    mapped = [map_leaves(x, function) if isinstance(x, _BRANCHES) else function(x) for x in tree]
    return mapped if isinstance(tree, list) else tuple(mapped)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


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
    return tuple(p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write)


@functools.lru_cache(maxsize=4096)
def _may_draw(op: Any) -> bool:
    if base_name(op) == "_fused_sdp_choice":  # it is tagged, but only picks an attention kernel
        return False
    return has_tag(op, Tag.nondeterministic_seeded) or base_name(op) in _UNTAGGED_DRAWS


def implied_casts(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> dict[int, torch.dtype]:
    """The integer arguments that the op converts to the default dtype first, by position.

    Two kinds of op take their dtype from `torch.get_default_dtype`: a pointwise op that takes
    integers to floats, as in `pixels / 255`, and a factory that is given none. A reference spells
    that dtype out, for two reasons. It may run under another default than it was made under, as a
    backward pass or `replay.py` does. And a replay in float64 widens only the dtypes that it sees,
    so it would compute `pixels / 255` in a 16-bit default, and take that for the exact value.
    """
    if not _depends_on_integers_alone(op, args, kwargs, result):
        return {}
    is_comparison = base_name(op) in COMPARISONS and not op._schema.is_mutable
    if is_comparison and isinstance(args[1], (float, torch.SymFloat)):
        return {0: torch.get_default_dtype()}
    if Tag.pointwise not in op.tags or not _is_continuous(result):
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
    if not (_is_continuous(result) and _depends_on_integers_alone(op, args, kwargs, result)):
        return {}
    takes_dtype = any(a.name == "dtype" and a.kwarg_only for a in op._schema.arguments)
    return {"dtype": result.dtype} if takes_dtype and kwargs.get("dtype") is None else {}


def _depends_on_integers_alone(op: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """Whether this is an ATen op with one result, and no float tensor to take a dtype from."""
    if any(map(_is_continuous, args)) or not isinstance(result, Tensor):  # as in nearly every call
        return False
    is_aten = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    return is_aten and not any(map(_is_continuous, leaves((args, kwargs))))


def _is_continuous(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
