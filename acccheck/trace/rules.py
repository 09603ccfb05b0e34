"""How far each op may be from its exact result on real hardware, and how it passes an error on.

Amounts are in units. A unit is the type's epsilon, relative: at least twice the error of one
correct rounding. The jittered replays (`verdict/jitter.py`) move results by these amounts, and the
envelope doubles their spread. The running estimate (`verdict/estimate.py`) uses them once, and
leaves out the parts that are costly to compute, so it allows no more than the envelope would.

Both go by the table of rules here, so a new op usually needs one entry and nothing else. They name
single ops only for what no rule can say, such as that a `mean` divides its sum's error. An op with
no entry is a view, a copy, a pointwise formula or a library op, going by its schema and tags.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from . import ops
from .graph_trace import Step
from .ops import OpKind, argument, base_name, has_tag, is_foreach, names

# Add, subtract and multiply. A fused multiply-add leaves one such rounding out.
ROUNDED = 1.0
# CUDA's and SLEEF's functions are documented to 4 units in the last place or better, and so are
# Triton's approximate division, x * (1/c), and a small power as repeated multiplication.
FUNCTION = 4.0

# The longest run of additions into one accumulator. Inductor cascades longer C++ sums in runs of
# 4,096 per lane, and splits them over threads and blocks on a GPU; this leaves a factor of 16.
LONGEST_RUN = 1 << 16
# The terms assumed for an op whose insides are unknown, and the most that get a worst-case term.
# It is the length of one of Inductor's C++ runs, and a large model's hidden size.
OPAQUE_TERMS = 4096
# TF32 keeps 10 bits of each operand, and `tl.dot` drops the rest without rounding.
_TF32_UNIT = 2.0**-10
# Hopper's float8 tensor cores keep 14 bits of their accumulator.
SHORT_UNIT = 2.0**-14

_DOUBLES = (torch.float64, torch.complex128)

# The ops that torch's precision flags for convolutions govern, and those for matmuls.
_AS_CONVOLUTIONS = ops.CONVOLUTIONS | names(
    """_cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward mkldnn_rnn_layer
    mkldnn_rnn_layer_backward"""
)
_AS_MATMULS = ops.MATMULS | ops.FUSED_MATMULS | ops.ATTENTION | ops.ATTENTION_BACKWARD
_AS_MATMULS |= names("_native_multi_head_attention _transformer_encoder_layer_fwd")

# Ops that pick along a dimension; their last result is the indices.
PICKERS = names("argmax argmin max min sort topk kthvalue median mode")


class Carry(enum.Enum):
    """How the estimate gets a result's error from those of the operands.

    Views, variances and bounded values need none, since their kinds say it all.
    """

    NOTHING = "the result has only the error that its kind gives it"
    SAME = "each element keeps the error that it has in one operand"
    REARRANGES = "the op moves the errors as it moves the values"
    CLIPS = "an element has the error of the operands that it is within reach of"
    PICKS = "the values have the errors of the elements at the indices"
    FINITE_DIFFERENCE = "the op runs again on operands that are off by their errors"
    FLATTENS = "the same, but its own error outweighs a relative one in the operand"
    JUMPS = "the result flips where one operand's error crosses a threshold"
    COMPARES = "the result flips where the two operands are within their errors of each other"
    EQUATES = "the result never flips, so that `x == x.amax()` has to find the maximum"
    ADDS = "absolute errors add up"
    MULTIPLIES = "relative errors add up"
    FUSES = "a product and then a sum"
    POWER = "a relative error is multiplied by the exponent"
    EXP = "an absolute error becomes a relative one"
    WRAPS = "the result has the absolute error of the dividend"
    REDUCES = "the terms' errors add up as squares"
    ACCUMULATES = "the same op on the terms' magnitudes gives the error"


@dataclass(frozen=True)
class OpRule:
    """What a correct kernel may do with one op. The kind sets the relative error; the rest adds."""

    kind: OpKind
    carry: Carry = Carry.NOTHING
    # The position of the operand that the carry is about. For FUSES, that of the addend.
    operand: int = 0
    # For POWER, the exponent if it is not the second argument.
    power: float | None = None
    # For JUMPS: a result of zero lies on the threshold itself, and can flip up or down.
    both_ways: bool = False
    # From the result, an absolute error in units, if there is one.
    floor: Callable[[Tensor], Tensor | None] | None = None
    # A GPU computes it by exp2(x * log2(e)), so the product's rounding is in the exponent. The
    # number is what has to be added to the result to get that exponential.
    through_exp: float | None = None
    # A formula that subtracts numbers near 1 or near its operands, whatever its result is.
    cancels: bool = False
    # A formula that does not round on the way, so that exact operands leave it no excuse.
    exact: bool = False
    # For WRAPS, whether the dividend may seem off by `remainder_slack`.
    has_slack: bool = False
    # A library op that takes the logarithm of a sum near 1, and so has an absolute error.
    log_of_sum: bool = False
    # A library op that mixes the elements of its last two dimensions, as Winograd's convolution
    # does those of one plane. An element's error then goes by their size too.
    mixes: bool = False
    # A library op that is a sum of products with no negative coefficient of its own.
    linear: bool = False
    # A softmax, or its logarithm.
    normalizes: bool = False
    # A library op that subtracts a mean, whose terms may all round alike.
    centres: bool = False
    # Eager interpolates integers in fixed point, and rounds and clamps after each axis. The
    # decomposition computes in floats and rounds once.
    fixed_point: bool = False
    # It picks by comparing floats. That may read a denormal as zero, and give another NaN.
    compares: bool = False
    # It shows the sign of a NaN in its last operand, which IEEE 754 leaves open for a computed one.
    shows_sign: bool = False


def _erf_floor(result: Tensor) -> Tensor:
    """The vectorised C++ erf is Abramowitz and Stegun's 7.1.26: 1.5e-7, plus its rounding."""
    return result.real.new_full((), 4.0)


def _expm1_floor(result: Tensor) -> Tensor | None:
    """Up to torch 2.13 the vectorised C++ expm1 is exp(x) - 1: the error of a number near 1."""
    return result.real.new_ones(()) if result.is_cpu else None


def _elu_floor(result: Tensor) -> Tensor | None:
    """Its negative half is an expm1."""
    return (result <= 0).to(result.dtype) if result.is_cpu else None


def _logit_floor(result: Tensor) -> Tensor:
    """It is the logarithm of a rounded quotient, which is near 1 where the result is small."""
    return result.real.new_ones(())


def _range_floor(result: Tensor) -> Tensor | None:
    """`start + i * step` has the error of the largest element, even where it passes zero."""
    return result.abs().max() if result.numel() else None


def remainder_slack(dividend: Any, divisor: Any, result: Tensor, unit: float) -> Tensor:
    """The vectorised C++ remainder is `a - floor(a / b) * b`, which is off by a unit of `a`.

    Eager's is exact. The formula counts as rounding only while it keeps the result's leading
    digits, so the slack stops at 1/64 of the divisor: a quotient of about 100,000 in float32. An
    exact multiple has an exact quotient, and gets no slack.
    """
    return (result.sign().abs() * abs(dividend) * (2 * unit)).clamp(max=abs(divisor) / 64)


# Rules by the names of ops, as `base_name` gives them.
_Table = dict[str | frozenset[str], OpRule]

_TABLE: _Table = {
    # Views, copies and fills.
    "_unsafe_view _reshape_alias unsafe_split unsafe_split_with_sizes": OpRule(OpKind.VIEW),
    "_to_copy convert_element_type device_put": OpRule(OpKind.CAST, Carry.SAME),
    ops.UNINITIALIZED: OpRule(OpKind.EMPTY),
    """full full_like new_full zeros zeros_like new_zeros ones ones_like new_ones scalar_tensor
    zero eye complex conj_physical _conj_physical""": OpRule(OpKind.MOVE),
    "clone neg abs lift_fresh lift_fresh_copy inductor_force_stride_order": OpRule(
        OpKind.MOVE, Carry.SAME
    ),
    "copy fill": OpRule(OpKind.MOVE, Carry.SAME, operand=1),
    "copysign": OpRule(OpKind.MOVE, Carry.SAME, shows_sign=True),
    """cat stack where index _unsafe_index index_select index_copy gather take embedding flip
    rev roll repeat repeat_interleave tril triu reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d slice_scatter
    select_scatter diagonal_scatter slice_backward select_backward diagonal_backward diag_embed
    pixel_shuffle pixel_unshuffle im2col masked_scatter masked_select upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d""": OpRule(OpKind.MOVE, Carry.REARRANGES),
    # These fill in a number, which must not be taken for an error.
    """masked_fill index_fill _unsafe_masked_index constant_pad_nd nan_to_num
    as_strided_scatter""": OpRule(OpKind.MOVE, Carry.FINITE_DIFFERENCE),
    "relu maximum minimum fmax fmin clamp clamp_min clamp_max hardtanh": OpRule(
        OpKind.MOVE, Carry.CLIPS, compares=True
    ),
    "amax amin aminmax": OpRule(OpKind.MOVE, Carry.FINITE_DIFFERENCE, compares=True),
    # Exact ops that jump.
    "floor ceil trunc round floor_divide heaviside": OpRule(OpKind.DISCRETE, Carry.JUMPS),
    "sign": OpRule(OpKind.DISCRETE, Carry.JUMPS, both_ways=True),
    "signbit": OpRule(OpKind.DISCRETE, Carry.JUMPS, shows_sign=True),
    "threshold_backward hardtanh_backward": OpRule(OpKind.DISCRETE, Carry.JUMPS, operand=1),
    "lt le gt ge": OpRule(OpKind.DISCRETE, Carry.COMPARES),
    "eq ne": OpRule(OpKind.DISCRETE, Carry.EQUATES),
    "max min sort topk kthvalue median nanmedian mode cummax cummin": OpRule(
        OpKind.DISCRETE, Carry.PICKS
    ),
    """argmax argmin nextafter frexp threshold max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d adaptive_max_pool3d
    _low_memory_max_pool_with_offsets""": OpRule(OpKind.DISCRETE),
    # Arithmetic and functions.
    "add sub rsub": OpRule(OpKind.ROUNDED, Carry.ADDS),
    "mul": OpRule(OpKind.ROUNDED, Carry.MULTIPLIES),
    "div": OpRule(OpKind.FUNCTION, Carry.MULTIPLIES),
    "reciprocal": OpRule(OpKind.FUNCTION, Carry.POWER, power=-1.0),
    "sqrt": OpRule(OpKind.FUNCTION, Carry.POWER, power=0.5),
    "rsqrt": OpRule(OpKind.FUNCTION, Carry.POWER, power=-0.5),
    "pow": OpRule(OpKind.FUNCTION, Carry.POWER, through_exp=0),
    "exp": OpRule(OpKind.FUNCTION, Carry.EXP, through_exp=0),
    "expm1": OpRule(OpKind.FUNCTION, Carry.EXP, through_exp=1, floor=_expm1_floor),
    "erfc sinh cosh": OpRule(OpKind.FUNCTION, Carry.FINITE_DIFFERENCE, through_exp=0),
    "sigmoid": OpRule(OpKind.FUNCTION, Carry.FLATTENS, through_exp=0),
    "tanh": OpRule(OpKind.FUNCTION, Carry.FLATTENS),
    "erf": OpRule(OpKind.FUNCTION, Carry.FLATTENS, floor=_erf_floor),
    "exp2 log log2 log10 log1p sin cos tan asin acos atan atan2 asinh acosh atanh hypot": OpRule(
        OpKind.FUNCTION, Carry.FINITE_DIFFERENCE
    ),
    # Formulas.
    "fma": OpRule(OpKind.FORMULA, Carry.FUSES, operand=2),
    "addcmul": OpRule(OpKind.FORMULA, Carry.FUSES, cancels=True),
    "remainder": OpRule(OpKind.FORMULA, Carry.WRAPS, exact=True, has_slack=True),
    "fmod frac": OpRule(OpKind.FORMULA, Carry.WRAPS, exact=True),
    "hardshrink softshrink": OpRule(OpKind.FORMULA, exact=True),
    "elu celu": OpRule(OpKind.FORMULA, cancels=True, floor=_elu_floor),
    "logit": OpRule(OpKind.FORMULA, cancels=True, floor=_logit_floor),
    "arange linspace": OpRule(OpKind.FORMULA, cancels=True, floor=_range_floor),
    "logspace": OpRule(OpKind.FORMULA),
    "lerp addcdiv": OpRule(OpKind.FORMULA, cancels=True),
    # Sums.
    ops.REDUCTIONS: OpRule(OpKind.SUM, Carry.REDUCES),
    ops.SCATTERS: OpRule(OpKind.SUM, Carry.ACCUMULATES),
    """cumsum avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    avg_pool2d_backward avg_pool3d_backward""": OpRule(OpKind.SUM, Carry.ACCUMULATES),
    "var var_mean": OpRule(OpKind.MOMENTS),
    ops.MATMULS: OpRule(OpKind.OPAQUE, Carry.ACCUMULATES, linear=True),
}

# Entries that do not set an op's kind: they hold where its options or its tags give it this one.
_VARIANTS: _Table = {
    "div": OpRule(OpKind.DISCRETE, Carry.JUMPS),  # with a rounding mode
    "round": OpRule(OpKind.FORMULA, cancels=True),  # to decimals
    "add sub": OpRule(OpKind.FORMULA, Carry.ADDS),  # with an alpha
    """upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa""": OpRule(OpKind.DISCRETE, fixed_point=True),  # of integers
    """gelu gelu_backward silu_backward mish mish_backward elu_backward softplus
    softplus_backward log_sigmoid_forward log_sigmoid_backward sigmoid_backward tanh_backward
    hardswish hardsigmoid logaddexp logaddexp2 sinc""": OpRule(OpKind.FORMULA, cancels=True),
}

# The library ops that have the fields of these names in `OpRule`.
_LOG_OF_SUM = names(
    """_log_softmax _log_softmax_backward_data logsumexp logcumsumexp _logcumsumexp
    log_sigmoid_forward log_sigmoid_backward binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits"""
)
_CENTRES = names(
    """native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm miopen_batch_norm
    _fused_rms_norm _weight_norm_interface _native_batch_norm_legit _batch_norm_no_update
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_with_update
    _batch_norm_with_update_functional batch_norm batch_norm_stats batch_norm_elemt
    batch_norm_backward_elemt batch_norm_backward_reduce linalg_vector_norm"""
)
# Winograd and FFT convolutions, factorisations, and interpolation at rounded coordinates.
_MIXES_PLANES = ops.CONVOLUTIONS | names(
    """_fft_c2c _fft_c2r _fft_r2c _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet
    _linalg_solve_ex _linalg_svd linalg_cholesky_ex linalg_eig linalg_householder_product
    linalg_inv_ex linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex
    linalg_lu_solve linalg_matrix_exp linalg_pinv linalg_qr linalg_solve_triangular
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa grid_sampler_2d
    grid_sampler_3d cudnn_grid_sampler _cdist _cdist_forward"""
)
_LINEAR = names(
    """convolution convolution_backward upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward _adaptive_avg_pool2d_backward
    reflection_pad1d_backward reflection_pad2d_backward replication_pad1d_backward
    replication_pad2d_backward unfold_backward col2im"""
)


def by_name(table: dict[str | frozenset[str], Any]) -> Iterator[tuple[str, Any]]:
    """The rows of a table whose keys are groups of ops, one for each op."""
    for listed, rule in table.items():
        yield from ((name, rule) for name in (names(listed) if isinstance(listed, str) else listed))


_KINDS = {name: rule.kind for name, rule in by_name(_TABLE)}
_RULES = {(name, rule.kind): rule for name, rule in (*by_name(_TABLE), *by_name(_VARIANTS))}


class _Classified(Protocol):
    name: str
    kind: OpKind


def rule_of(step: _Classified) -> OpRule:
    return rule_named(step.name, step.kind)


def classify(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpKind:
    """The kind of a call, going by the op and its options but not by dtypes."""
    name, kind = base_name(op), _usual_kind(op)
    options = functools.partial(argument, op, args, kwargs)
    if name == "div" and options("rounding_mode"):
        return OpKind.DISCRETE
    is_scaled = kind is OpKind.ROUNDED and options("alpha") not in (None, 1)
    if is_scaled or (name == "round" and options("decimals")):
        return OpKind.FORMULA
    if name in ops.SCATTERS:
        accumulate, reduce = options("accumulate"), options("reduce")
        if accumulate is False or reduce in ("amax", "amin") or (name == "scatter" and not reduce):
            return OpKind.MOVE  # it overwrites, or keeps the extremum
        return OpKind.SUM if reduce in (None, "sum", "add") else OpKind.OPAQUE
    return kind


@functools.lru_cache(maxsize=4096)
def rule_named(name: str, kind: OpKind) -> OpRule:
    if (name, kind) in _RULES:
        return _RULES[name, kind]
    if kind is not OpKind.OPAQUE:
        return OpRule(kind, Carry.FINITE_DIFFERENCE if kind is OpKind.MOVE else Carry.NOTHING)
    forward = name.removesuffix("_backward")  # a backward mixes and centres as its forward does
    return OpRule(
        kind,
        log_of_sum=name in _LOG_OF_SUM,
        mixes=forward in _MIXES_PLANES,
        linear=name in _LINEAR,
        normalizes=name in ("_softmax", "_safe_softmax", "_log_softmax"),
        centres=forward in _CENTRES,
    )


@functools.lru_cache(maxsize=4096)
def _usual_kind(op: Any) -> OpKind:
    name = base_name(op)
    if getattr(op, "namespace", None) not in ("aten", "prims"):
        return OpKind.OPAQUE
    if name in _KINDS:
        kind = _KINDS[name]
        return OpKind.FORMULA if is_foreach(op) and kind is OpKind.ROUNDED else kind
    if op.is_view or has_tag(op, torch.Tag.inplace_view):
        return OpKind.VIEW
    if has_tag(op, torch.Tag.view_copy):
        return OpKind.MOVE
    return OpKind.FORMULA if has_tag(op, torch.Tag.pointwise) else OpKind.OPAQUE


def unit(dtype: torch.dtype) -> float:
    """The unit of the type that a kernel computes ``dtype`` in: 16-bit types go by float32."""
    return torch.finfo(dtype if dtype in _DOUBLES else torch.float32).eps


def tiny(dtype: torch.dtype) -> float:
    """The least normal number of that same type. Anything smaller may be flushed to zero."""
    return torch.finfo(dtype if dtype in _DOUBLES else torch.float32).tiny


def sum_units(terms: int) -> tuple[float, float]:
    """A sum's error in any order, as units of the sum of magnitudes and of the result.

    Added one by one, n terms of random sign have an RMS error of 0.2 units of their magnitudes'
    sum, with long tails; n terms of one sign have 0.12 * sqrt(n) units of the result.
    """
    run = max(1, min(terms, LONGEST_RUN))
    return min(1.5, run / 2) * math.sqrt(run / max(terms, 1)), math.sqrt(run) / 2


def library_units(terms: int) -> float:
    """The relative error of a result that takes a sum of this many terms, and a function."""
    return FUNCTION + sum_units(terms)[1]


def reduced_dims(step: Step, rank: int) -> list[int]:
    dims = step.option("dim")
    dims = step.option("dims") if dims is None else dims
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % rank for dim in dims) if dims and rank else list(range(rank))


def correction_of(step: Step) -> float:
    """What a variance takes off the number of its terms."""
    return 1 if (correction := step.option("correction")) is None else correction


def rows_of(step: Step, source: Tensor) -> Tensor:
    """A matrix with the terms of one result of a reduction in each row."""
    dims = reduced_dims(step, source.dim())
    kept = [dim for dim in range(source.dim()) if dim not in dims]
    return source.permute([*kept, *dims]).reshape(math.prod(source.size(dim) for dim in kept), -1)


def reduced_precision(step: _Classified, device: torch.device) -> float:
    """The unit of TF32 or bfloat16 if torch's flags let this float32 op use it, or else 0."""
    if step.kind is not OpKind.OPAQUE:
        return 0.0
    cuda, backends = device.type == "cuda", torch.backends
    if step.name in _AS_CONVOLUTIONS:
        flags = backends.cudnn.conv if cuda else backends.mkldnn.conv  # type: ignore[attr-defined]
    elif step.name in _AS_MATMULS:
        flags = backends.cuda.matmul if cuda else backends.mkldnn.matmul  # type: ignore[attr-defined]
    else:
        return 0.0
    return {"tf32": _TF32_UNIT, "bf16": 2.0**-8}.get(flags.fp32_precision, 0.0)


def precision_flags() -> tuple[str, ...]:
    """All that `reduced_precision` reads of torch's state."""
    backends: Any = torch.backends
    flags = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    return tuple(own.fp32_precision for own in flags)


def finite(tensor: Tensor) -> Tensor:
    """An amount of error, with none where it is NaN or infinite: those excuse nothing."""
    return tensor.nan_to_num(0.0, 0.0, 0.0)
