"""The ops of the sweep by family, their operands, and the filters that choose among them.

The name of an op's parameter picks its tensor from `_KINDS`. Every op has one right answer for its
operands: no division by an integer zero, no cast out of range, no scatter of different values to
one place. Each sits between a producer and a consumer, for Inductor to fuse as it would in a model.
"""

from __future__ import annotations

import difflib
import inspect
import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.errors import InputError
from ...settings import Globs
from ...trials import draw, laid_out
from . import DTYPES, LAYOUTS, Cell

aten = torch.ops.aten


def _gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.func.grad(lambda x: function(x).sin().sum())(x)


# Each op has a line of its own, since a failure's `Source` quotes the line that made the call.
FAMILIES: dict[str, dict[str, Callable[..., Any]]] = {
    "unary": {
        "abs": lambda s: torch.abs(s),
        "neg": lambda s: torch.neg(s),
        "sign": lambda s: torch.sign(s),
        "signbit": lambda s: torch.signbit(s),
        "ceil": lambda s: torch.ceil(s),
        "floor": lambda s: torch.floor(s),
        "round": lambda s: torch.round(s),
        "trunc": lambda s: torch.trunc(s),
        "frac": lambda s: torch.frac(s),
        "reciprocal": lambda s: torch.reciprocal(s),
        "square": lambda s: torch.square(s),
        "exp": lambda s: torch.exp(s),
        "exp2": lambda s: torch.exp2(s),
        "expm1": lambda s: torch.expm1(s),
        "sin": lambda s: torch.sin(s),
        "cos": lambda s: torch.cos(s),
        "atan": lambda s: torch.atan(s),
        "sinh": lambda s: torch.sinh(s),
        "cosh": lambda s: torch.cosh(s),
        "tanh": lambda s: torch.tanh(s),
        "asinh": lambda s: torch.asinh(s),
        "erf": lambda s: torch.erf(s),
        "erfc": lambda s: torch.erfc(s),
        "sigmoid": lambda s: torch.sigmoid(s),
        "sinc": lambda s: torch.sinc(s),
        "deg2rad": lambda s: torch.deg2rad(s),
        "isnan": lambda s: torch.isnan(s),
        "isinf": lambda s: torch.isinf(s),
        "isfinite": lambda s: torch.isfinite(s),
        "nan_to_num": lambda s: torch.nan_to_num(s),
        "logical_not": lambda s: torch.logical_not(s),
        "bitwise_not": lambda s: torch.bitwise_not(s),
        "frexp": lambda s: torch.frexp(s),
        "angle": lambda s: torch.angle(s),
        "tan": lambda x: torch.tan(x),
        "sqrt": lambda p: torch.sqrt(p),
        "rsqrt": lambda p: torch.rsqrt(p),
        "log": lambda p: torch.log(p),
        "log2": lambda p: torch.log2(p),
        "log10": lambda p: torch.log10(p),
        "log1p": lambda p: torch.log1p(p),
        "lgamma": lambda p: torch.lgamma(p),
        "digamma": lambda p: torch.digamma(p),
        "asin": lambda u: torch.asin(u),
        "acos": lambda u: torch.acos(u),
        "atanh": lambda u: torch.atanh(u),
        "erfinv": lambda u: torch.erfinv(u),
        "logit": lambda u: torch.logit(u),
        "acosh": lambda p: torch.acosh(p + 1),
        "round_decimals": lambda x: torch.round(x, decimals=1),
        "clamp": lambda s: s.clamp(-1, 2),
        "pow_3": lambda s: s**3,
        "pow_half": lambda p: p**0.5,
        "pow_minus_2": lambda d: d**-2.0,
        "pow_base_2": lambda p: 2**p,
    },
    "special": {
        "erfcx": lambda x: torch.special.erfcx(x),
        "i0": lambda x: torch.special.i0(x),
        "i0e": lambda x: torch.special.i0e(x),
        "i1": lambda x: torch.special.i1(x),
        "i1e": lambda x: torch.special.i1e(x),
        "ndtr": lambda x: torch.special.ndtr(x),
        "log_ndtr": lambda x: torch.special.log_ndtr(x),
        "bessel_j0": lambda x: torch.special.bessel_j0(x),
        "ndtri": lambda u: torch.special.ndtri(u),
        "entr": lambda u: torch.special.entr(u),
        "xlogy": lambda x, p: torch.xlogy(x, p),
        "xlog1py": lambda x, p: torch.special.xlog1py(x, p),
    },
    "activation": {
        "relu": lambda s: F.relu(s),
        "relu6": lambda s: F.relu6(s),
        "leaky_relu": lambda s: F.leaky_relu(s),
        "elu": lambda s: F.elu(s),
        "selu": lambda s: F.selu(s),
        "celu": lambda s: F.celu(s),
        "hardtanh": lambda s: F.hardtanh(s),
        "hardsigmoid": lambda s: F.hardsigmoid(s),
        "hardswish": lambda s: F.hardswish(s),
        "hardshrink": lambda s: F.hardshrink(s),
        "softshrink": lambda s: F.softshrink(s),
        "softplus": lambda s: F.softplus(s),
        "logsigmoid": lambda s: F.logsigmoid(s),
        "gelu": lambda x: F.gelu(x),
        "silu": lambda x: F.silu(x),
        "mish": lambda x: F.mish(x),
        "softsign": lambda x: F.softsign(x),
        "tanhshrink": lambda x: F.tanhshrink(x),
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "threshold": lambda s: F.threshold(s, 1, 2),
        "glu": lambda image: F.glu(image),
        "prelu": lambda image, channel: F.prelu(image, channel),
    },
    "binary": {
        "add": lambda s, t: torch.add(s, t),
        "sub": lambda s, t: torch.sub(s, t),
        "mul": lambda s, t: torch.mul(s, t),
        "maximum": lambda s, t: torch.maximum(s, t),
        "minimum": lambda s, t: torch.minimum(s, t),
        "fmax": lambda s, t: torch.fmax(s, t),
        "fmin": lambda s, t: torch.fmin(s, t),
        "copysign": lambda s, t: torch.copysign(s, t),
        "atan2": lambda s, t: torch.atan2(s, t),
        "hypot": lambda s, t: torch.hypot(s, t),
        "logaddexp": lambda s, t: torch.logaddexp(s, t),
        "nextafter": lambda s, t: torch.nextafter(s, t),
        "eq": lambda s, t: torch.eq(s, t),
        "ne": lambda s, t: torch.ne(s, t),
        "lt": lambda s, t: torch.lt(s, t),
        "le": lambda s, t: torch.le(s, t),
        "gt": lambda s, t: torch.gt(s, t),
        "ge": lambda s, t: torch.ge(s, t),
        "isclose": lambda s, t: torch.isclose(s, t),
        "logical_and": lambda s, t: torch.logical_and(s, t),
        "logical_or": lambda s, t: torch.logical_or(s, t),
        "logical_xor": lambda s, t: torch.logical_xor(s, t),
        "div": lambda x, d: torch.div(x, d),
        "floor_divide": lambda x, d: torch.floor_divide(x, d),
        "remainder": lambda x, d: torch.remainder(x, d),
        "fmod": lambda x, d: torch.fmod(x, d),
        "bitwise_and": lambda x, y: torch.bitwise_and(x, y),
        "bitwise_or": lambda x, y: torch.bitwise_or(x, y),
        "bitwise_xor": lambda x, y: torch.bitwise_xor(x, y),
        "gcd": lambda x, y: torch.gcd(x, y),
        "heaviside": lambda x, y: torch.heaviside(x, y),
        "logaddexp2": lambda x, y: torch.logaddexp2(x, y),
        "bitwise_left_shift": lambda x, p: torch.bitwise_left_shift(x, p),
        "bitwise_right_shift": lambda x, p: torch.bitwise_right_shift(x, p),
        "pow": lambda p, q: p**q,
        "div_trunc": lambda x, d: torch.div(x, d, rounding_mode="trunc"),
        "floor_divide_scalar": lambda x: x // 3,
        "remainder_scalar": lambda x: x % -3,
        "add_alpha": lambda x, y: torch.add(x, y, alpha=3),
        "add_broadcast": lambda row, column: row + column,
        "mul_0d": lambda x, scalar: x * scalar,
        "addcmul": lambda x, y, z: torch.addcmul(x, y, z, value=2),
        "addcdiv": lambda x, y, d: torch.addcdiv(x, y, d, value=2),
        "lerp": lambda x, y, u: torch.lerp(x, y, u),
        "where": lambda s, t, mask: torch.where(mask, s, t),
        "clamp_tensor": lambda s, x, y: s.clamp(x, y),
        "masked_fill": lambda s, mask: s.masked_fill(mask, 1),
    },
    "cast": {
        "to_float32": lambda s: s.float(),
        "to_float64": lambda s: s.double(),
        "to_float16": lambda s: s.half(),
        "to_bfloat16": lambda s: s.bfloat16(),
        "to_int64": lambda x: x.long(),
        "to_int8": lambda x: x.to(torch.int8),
        "to_uint8": lambda p: p.to(torch.uint8),
        "to_bool": lambda s: s.bool(),
        "through_int32": lambda x: x.int().to(x.dtype),
        "through_float8": lambda x: x.to(torch.float8_e4m3fn).to(x.dtype),
        "bitcast": lambda x: x.float().view(torch.int32) >> 8,
    },
    "reduction": {
        "sum": lambda x: x.sum(1),
        "sum_outer": lambda x: x.sum(0),
        "sum_all": lambda x: x.sum(),
        "sum_wide": lambda wide: wide.sum(1),
        "sum_long": lambda long: long.sum(),
        "sum_channels": lambda image: image.sum((0, 2, 3)),
        "nansum": lambda s: s.nansum(1),
        "mean": lambda x: x.mean(1),
        "mean_long": lambda long: long.mean(),
        "prod": lambda d: d[:, :9].prod(1),
        "amax": lambda s: s.amax(1),
        "amin": lambda s: s.amin(0),
        "aminmax": lambda s: torch.aminmax(s, dim=1),
        "max": lambda s: s.max(1),
        "min": lambda s: s.min(0),
        "argmax": lambda s: s.argmax(1),
        "argmin": lambda s: s.argmin(1),
        "argmax_all": lambda x: x.argmax(),
        "argmax_long": lambda long: long.argmax(),
        "any": lambda x: (x > 4).any(1),
        "all": lambda x: x.all(0),
        "count_nonzero": lambda s: s.count_nonzero(1),
        "var": lambda x: x.var(1),
        "var_wide": lambda wide: wide.var(1),
        "var_long": lambda long: long.var(),
        "std": lambda x: x.std(0, correction=0),
        "var_mean": lambda x: torch.var_mean(x, 1),
        "logsumexp": lambda x: x.logsumexp(1),
        "norm_1": lambda x: torch.linalg.vector_norm(x, 1, 1),
        "norm_2": lambda x: torch.linalg.vector_norm(x, 2, 1),
        "norm_3": lambda x: torch.linalg.vector_norm(x, 3, 0),
        "dot": lambda row, bias: (row * bias).sum(),
    },
    "scan": {
        "cumsum": lambda x: x.cumsum(1),
        "cumsum_outer": lambda x: x.cumsum(0),
        "cumsum_long": lambda long: long.cumsum(0),
        "cumprod": lambda d: d[:, :9].cumprod(1),
        "cummax": lambda s: s.cummax(1),
        "cummin": lambda s: s.cummin(1),
        "logcumsumexp": lambda x: x.logcumsumexp(1),
        "sort": lambda s: s.sort(dim=1, stable=True),
        "sort_descending": lambda x: x.sort(dim=0, descending=True, stable=True),
        "topk": lambda x: x.topk(3).values,
    },
    "norm": {
        "softmax": lambda x: x.softmax(1),
        "softmax_outer": lambda x: x.softmax(0),
        "softmax_wide": lambda wide: wide.softmax(1),
        "softmax_masked": lambda x, mask: x.masked_fill(mask, -math.inf).softmax(1),
        "log_softmax": lambda x: x.log_softmax(1),
        "layer_norm": lambda x, row, bias: F.layer_norm(x, row.shape, row, bias),
        "layer_norm_wide": lambda wide: F.layer_norm(wide, wide.shape[1:]),
        "rms_norm": lambda x, row: F.rms_norm(x, row.shape, row, 1e-6),
        "group_norm": lambda image, channel: F.group_norm(image, 2, channel, channel),
        "instance_norm": lambda image: F.instance_norm(image),
        "batch_norm": lambda image, channel: F.batch_norm(image, channel, channel),
        "batch_norm_training": lambda image: F.batch_norm(image, None, None, training=True),
        "normalize": lambda x: F.normalize(x),
        "cosine_similarity": lambda x, y: F.cosine_similarity(x, y),
    },
    "loss": {
        "mse_loss": lambda x, y: F.mse_loss(x, y),
        "l1_loss": lambda x, y: F.l1_loss(x, y),
        "smooth_l1_loss": lambda x, y: F.smooth_l1_loss(x, y),
        "huber_loss": lambda x, y: F.huber_loss(x, y),
        "cross_entropy": lambda x, labels: F.cross_entropy(x, labels, label_smoothing=0.1),
        "nll_loss": lambda x, labels: F.nll_loss(x, labels, ignore_index=2),
        "binary_cross_entropy": lambda u, v: F.binary_cross_entropy(u, v),
        "bce_with_logits": lambda x, u: F.binary_cross_entropy_with_logits(x, u),
        "kl_div": lambda x, u: F.kl_div(x, u, reduction="batchmean"),
    },
    "shape": {
        "transpose": lambda x: x.mT.contiguous(),
        "permute": lambda image: image.permute(0, 2, 3, 1).flatten(1),
        "slice": lambda x: x[1:, 2::3],
        "expand": lambda column, x: column.expand_as(x),
        "repeat": lambda x: x.repeat(2, 3),
        "repeat_interleave": lambda x: x.repeat_interleave(3, 1),
        "flip": lambda x: x.flip(0, 1),
        "roll": lambda x: x.roll(5, 1),
        "cat": lambda x, y: torch.cat([x, y], 1),
        "cat_outer": lambda x, y: torch.cat([x, y[2:], x]),
        "cat_reduced": lambda x, y: torch.cat([x.amax(1, keepdim=True), y], 1),
        "stack": lambda x, y: torch.stack([x, y], -1),
        "split": lambda x: x.split([5, x.size(1) - 5], 1),
        "unfold": lambda x: x.unfold(1, 4, 3),
        "diagonal": lambda x: x.diagonal(2),
        "diag_embed": lambda row: row.diag_embed(1),
        "tril": lambda x: x.tril(3),
        "triu": lambda x: x.triu(-2),
        "diff": lambda x: x.diff(),
        "pad_constant": lambda x: F.pad(x, (2, -3, 1, 4), value=1),
        "pad_reflect": lambda image: F.pad(image, (2, 3, 1, 2), "reflect"),
        "pad_replicate": lambda image: F.pad(image, (2, 3, 1, 2), "replicate"),
        "pad_circular": lambda image: F.pad(image, (2, 3, 1, 2), "circular"),
        "pixel_shuffle": lambda image: F.pixel_shuffle(image, 2),
        "arange": lambda row: row + torch.arange(len(row), device=row.device),
        "empty": lambda x: x[:0].sum(0),
    },
    "index": {
        "index_rows": lambda x, labels: x[labels],
        "index_negative": lambda x, labels: x[:, labels - 5],
        "index_pairs": lambda x, labels: x[labels, labels.flip(0)],
        "index_select": lambda x, labels: x.index_select(1, labels),
        "gather": lambda x, index: x.gather(1, index),
        "take": lambda x, index: x.take(index * 7),
        "embedding": lambda x, index: F.embedding(index[:, :3], x),
        "one_hot": lambda labels: F.one_hot(labels, 16),
        "bucketize": lambda x, row: torch.bucketize(x.contiguous(), row.sort().values),
        "searchsorted": lambda x, y: torch.searchsorted(
            x.sort().values.contiguous(), y.contiguous(), right=True
        ),
        "masked_select": lambda x, mask: x.masked_select(mask),
        "scatter": lambda x, labels, column: x.scatter(1, labels[:, None], column),
        "scatter_value": lambda x, index: x.scatter(1, index[:, :4], 1),
        "scatter_add": lambda x, index, y: x.scatter_add(0, index, y),
        "scatter_amax": lambda x, index, y: x.scatter_reduce(0, index, y, "amax"),
        "scatter_mean": lambda x, index, y: x.scatter_reduce(
            0, index, y, "mean", include_self=False
        ),
        "index_add": lambda x, labels, y: x.index_add(0, labels, y),
        "index_fill": lambda x, labels: x.index_fill(1, labels, 1),
        "index_put": lambda x, labels, row: x.index_put((labels,), row),
        "index_put_accumulate": lambda x, labels, y: x.index_put((labels,), y, accumulate=True),
        "masked_scatter": lambda x, mask, y: x.masked_scatter(mask, y),
        "slice_scatter": lambda x, y: x.slice_scatter(y[:, 1::2], 1, 1, None, 2),
        "select_scatter": lambda x, row: x.select_scatter(row, 0, 3),
        "diagonal_scatter": lambda x, column: x.diagonal_scatter(column[:, 0]),
    },
    "mutation": {
        "add_": lambda x, y: y.add_(x),
        "copy_slice_": lambda x, y: y[:, 3:9].copy_(x[:, :6]),
        "shift_": lambda x, y: y[1:].copy_(y[:-1] + x[1:]),
        "masked_fill_": lambda mask, y: y.masked_fill_(mask, 1),
        "index_add_": lambda x, labels, y: y.index_add_(0, labels, x),
        "foreach_add": lambda x, y, row, bias: torch._foreach_add([x, row], [y, bias]),
    },
    "image": {
        "max_pool2d": lambda image: F.max_pool2d(image, 3, 2, 1),
        "max_pool2d_indices": lambda image: F.max_pool2d(
            image, 3, 2, ceil_mode=True, return_indices=True
        ),
        "max_pool3d": lambda image: F.max_pool3d(image[None], 2),
        "avg_pool2d": lambda image: F.avg_pool2d(image, 3, 2, 1),
        "avg_pool2d_ceil": lambda image: F.avg_pool2d(image, 3, 2, 1, True, False),
        "adaptive_avg_pool2d": lambda image: F.adaptive_avg_pool2d(image, (4, 7)),
        "adaptive_max_pool2d": lambda image: F.adaptive_max_pool2d(image, (4, 7)),
        "upsample_nearest": lambda image: F.interpolate(image, (15, 23)),
        "upsample_bilinear": lambda image: F.interpolate(image, (15, 23), mode="bilinear"),
        "im2col": lambda image: F.unfold(image, 3, padding=1, stride=2),
    },
    "random": {
        "rand": lambda x: x + torch.rand(x.shape, device=x.device),
        "randn": lambda x: x + torch.randn_like(x),
        "randint": lambda x: x + torch.randint(-3, 50, x.shape, device=x.device),
        "dropout": lambda x: F.dropout(x, 0.3),
        "dropout_softmax": lambda x: F.dropout(x.softmax(1), 0.1),
    },
    "backward": {
        "relu_backward": lambda x, y: aten.threshold_backward(x, y, 0),
        "gelu_backward": lambda x, y: aten.gelu_backward(x, y),
        "silu_backward": lambda x, y: aten.silu_backward(x, y),
        "tanh_backward": lambda x, u: aten.tanh_backward(x, u),
        "sigmoid_backward": lambda x, u: aten.sigmoid_backward(x, u),
        "softmax_backward": lambda x: _gradient(lambda x: x.softmax(1), x),
        "log_softmax_backward": lambda x: _gradient(lambda x: x.log_softmax(1), x),
        "layer_norm_backward": lambda x: _gradient(lambda x: F.layer_norm(x, x.shape[1:]), x),
        "amax_backward": lambda x: _gradient(lambda x: x.tanh().amax(1), x),
        "embedding_backward": lambda x, labels: aten.embedding_dense_backward(
            x, labels, 16, 2, False
        ),
        "max_pool2d_backward": lambda image: _gradient(lambda x: F.max_pool2d(x, 3, 2, 1), image),
        "avg_pool2d_backward": lambda image: _gradient(lambda x: F.avg_pool2d(x, 2), image),
    },
    "block": {
        "swiglu": lambda x, y: F.silu(x) * y,
        "rotary": lambda x, y: x * y.cos() + torch.cat([-x[:, 32:], x[:, :32]], 1) * y.sin(),
        "residual_norm": lambda x, y, row: F.layer_norm(x + y * row, row.shape),
        "fake_quantize": lambda x, p: (x / p * 9).round().clamp(-8, 7) * p,
        "adam_step": lambda x, y, p: x - 0.01 * y / ((0.999 * p + 0.001 * y * y).sqrt() + 1e-8),
        "linear_relu": lambda x, y: (x @ y.mT + 1).relu(),
    },
}

OPS = {name: op for family in FAMILIES.values() for name, op in family.items()}


# 67 columns fill a vector of 64 int8 lanes and leave a tail at every width. The second sizes,
# for a dynamic graph's second call, are on the same side of Inductor's thresholds.
_ROWS, _COLUMNS = (11, 13), (67, 75)


class _OperandKind(NamedTuple):
    values: str | int  # a distribution, or the bound of an index
    sizes: tuple[tuple[int, int], ...] = (_ROWS, _COLUMNS)  # in the first and the second call
    dtype: torch.dtype | None = None  # None for the cell's


_KINDS = {
    **dict.fromkeys("xyz", _OperandKind("moderate")),
    **dict.fromkeys("st", _OperandKind("special")),
    **dict.fromkeys("pq", _OperandKind("positive")),
    **dict.fromkeys("uv", _OperandKind("unit")),
    "d": _OperandKind("nonzero"),
    **dict.fromkeys(("row", "bias"), _OperandKind("moderate", (_COLUMNS,))),
    "column": _OperandKind("moderate", (_ROWS, (1, 1))),
    "scalar": _OperandKind("moderate", ()),
    "image": _OperandKind("moderate", ((2, 3), (4, 4), (10, 10), (18, 18))),
    "channel": _OperandKind("positive", ((4, 4),)),
    # Wide enough for a looped reduction, and long enough for a split one.
    "wide": _OperandKind("moderate", ((3, 5), (2100, 2300))),
    "long": _OperandKind("moderate", ((20_011, 21_013),)),
    "mask": _OperandKind(2, dtype=torch.bool),
    # In range along either dimension of a matrix.
    "index": _OperandKind(_ROWS[0], dtype=torch.int64),
    "labels": _OperandKind(_ROWS[0], (_ROWS,), torch.int64),
}


def _operand(name: str, dtype: torch.dtype, source: torch.Generator, second_call: bool) -> Tensor:
    kind = _KINDS[name]
    shape = tuple(sizes[second_call] for sizes in kind.sizes)
    if isinstance(kind.values, int):
        return torch.randint(kind.values, shape, generator=source).to(kind.dtype)
    values = draw(kind.values, math.prod(shape), dtype, source).view(shape)
    if kind.values == "special" and dtype.is_floating_point:
        # Every other row stays finite, so that a reduction has more to show than NaN.
        values[::2] = values[::2].nan_to_num(0, 0, 0)
    return values


def _strided(tensor: Tensor, position: int) -> Tensor:
    """The same values, by turns in transposed memory and with gaps and an offset."""
    if tensor.dim() == 0:
        return laid_out(tensor[None], "stepped")[0]
    is_transposed = tensor.dim() == 2 and position % 2 == 0
    layout = "transposed" if is_transposed else "channels_last" if tensor.dim() == 4 else "stepped"
    return laid_out(tensor, layout)


def arguments(cell: Cell, device: str, seed: int, *, second_call: bool = False) -> list[Tensor]:
    """The arguments of `fused`. They do not depend on what else is in the batch."""
    source = torch.Generator().manual_seed(zlib.crc32(f"{cell.op} {seed}".encode()))
    dtype, names = getattr(torch, cell.dtype), list(inspect.signature(OPS[cell.op]).parameters)
    tensors = [_operand(name, dtype, source, second_call).to(device) for name in (*names, names[0])]
    tensors.append((torch.rand(tensors[0].shape[-1:], generator=source) < 0.5).to(device))
    if cell.layout == "strided":
        return [_strided(tensor, position) for position, tensor in enumerate(tensors)]
    return tensors


def fused(op: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Applies the op to the result of a `where`, and scales or inverts its outputs.

    The producer is exact for any dtype and stays in the op's domain. The consumer hides no error of
    the op: it keeps relative sizes, signs of zero and NaNs.
    """
    first, *rest, alternative, keep = tensors
    result = op(torch.where(keep, first, alternative), *rest)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    return [~output if output.dtype == torch.bool else output * 3 for output in outputs]


_SHORT_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}


def cells(ops: str, dtypes: str, layouts: str) -> list[Cell]:
    """Each filter is comma-separated globs; an op also answers to its family's name."""
    op_names = {op: (op, family) for family, members in FAMILIES.items() for op in members}
    dtype_names = {dtype: (dtype, _SHORT_DTYPES.get(dtype, dtype)) for dtype in DTYPES}
    chosen = itertools.product(
        _choose("--ops", ops, op_names),
        _choose("--dtypes", dtypes, dtype_names),
        _choose("--layouts", layouts, {layout: (layout,) for layout in LAYOUTS}),
    )
    return list(map(Cell._make, chosen))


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
