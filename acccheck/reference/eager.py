"""Eager versions of the post-grad ops whose own are missing, random, opaque or untrustworthy.

Each function takes the arguments of the FX node that it replaces. It is written in plain torch
ops, so that a replay in float64 or with rounding noise sees every step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..trace.plain_ops import in_order_of, wide
from . import rng
from .attention import clamp_indices, undefined_like
from .attention import flex_attention as flex_attention
from .attention import flex_attention_backward as flex_attention_backward
from .attention import zeros_and_scatter as zeros_and_scatter

aten = torch.ops.aten

# From `str(node.target)` to a function of this module.
REPLACEMENTS: dict[str, str] = {
    "prims.inductor_lookup_seed.default": "lookup_seed",
    "prims.inductor_random.default": "inductor_random",
    "prims.inductor_randint.default": "inductor_randint",
    "rngprims.philox_rand.default": "philox_rand",
    "prims.fma.default": "fma",
    "prims.inductor_force_stride_order.default": "force_stride_order",
    "prims.prepare_softmax_online.default": "prepare_softmax_online",
    "prims._low_memory_max_pool_with_offsets.default": "max_pool_with_offsets",
    "prims._low_memory_max_pool_offsets_to_indices.default": "max_pool_offsets_to_indices",
    "prims._unsafe_index_put_.default": "unsafe_index_put_",
    "prims.inductor_cvt_e8m0_rceil.default": "e8m0_round_up",
    "prims.blackwell_decompose_k_partial.default": "partial_products",
    "aten._unsafe_masked_index.default": "masked_index",
    "aten._unsafe_masked_index_put_accumulate.default": "masked_index_put_accumulate",
    "prims.convert_element_type.default": "convert_element_type",
    "prims.iota.default": "iota",
    "prims.rev.default": "rev",
    "prims.div.default": "prims_div",
    "prims.sum.default": "prims_sum",
    "prims.xor_sum.default": "xor_sum",
    "quantized_decomposed.quantize_per_tensor.default": "quantize",
    "quantized_decomposed.quantize_per_tensor.tensor": "quantize",
    "quantized_decomposed.quantize_per_channel.default": "quantize_per_channel",
    "quantized_decomposed.dequantize_per_tensor.default": "dequantize",
    "quantized_decomposed.dequantize_per_tensor.tensor": "dequantize",
    "quantized_decomposed.dequantize_per_channel.default": "dequantize_per_channel",
    "flex_attention": "flex_attention",
    "flex_attention_backward": "flex_attention_backward",
    "flex_lib.zeros_and_scatter.default": "zeros_and_scatter",
    "associative_scan": "associative_scan",
    "invoke_quant": "call_subgraph",
    "foreach_map": "call_subgraph",
}

# These take `generator=` from `rng.generator_for`, and `block=` if `rng.needs_block` says so.
NEEDS_GENERATOR = frozenset({"inductor_random", "inductor_randint", "philox_rand"})

# An e8m0 number is a float32's exponent field; 255 would be NaN.
_E8M0_BIAS, _E8M0_LARGEST = 127, 254


def lookup_seed(seeds: Tensor, index: int) -> Tensor:
    return seeds[index].clone()


def inductor_random(
    size: Sequence[int],
    seed: Tensor,
    mode: str,
    *,
    generator: str,
    block: int | None = None,
    offset: int = 0,
    align_dtype: torch.dtype | None = None,
) -> Tensor:
    if mode == "randn":
        return rng.normal(size, seed, generator, block, offset)
    if generator.startswith(rng.TRITON_ALIGNED):
        width = 8 if align_dtype in (torch.float16, torch.bfloat16) else 4  # 16 bytes a thread.
        return rng.aligned_uniform(size, seed, generator, width)
    return rng.uniform(size, seed, generator, block, offset)


def inductor_randint(
    low: int,
    high: int,
    size: Sequence[int],
    seed: Tensor,
    *,
    generator: str,
    block: int | None = None,
    offset: int = 0,
) -> Tensor:
    return rng.integers(low, high, size, seed, generator, offset)


def philox_rand(
    size: Sequence[int],
    seed: Tensor,
    offset: Tensor,
    stride: Sequence[int] | None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    generator: str,
    block: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The numbers, and how far they advance the offset. The kernel cuts the seed to int32."""
    seed, offset = seed.to(device), offset.to(device)
    values = rng.uniform(size, seed.int(), generator, block, offset)
    return values.to(dtype), offset.new_full((), math.prod(size))


def fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    return a * b + c


def force_stride_order(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    return in_order_of(tensor, stride)


def prepare_softmax_online(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each row's maximum and its sum of exponentials.

    The sum of a row of minus infinity is undefined: looped kernels give the row's length and
    persistent ones NaN. The softmax is NaN either way.
    """
    top = tensor.amax(dim, keepdim=True)
    total = (tensor - top).exp().sum(dim, keepdim=True)
    return top, torch.where(top == -math.inf, undefined_like(total), total)


def max_pool_with_offsets(
    tensor: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each window's maximum and its place in the window.

    As in the kernels, the first of equal values or of several NaNs wins, and padding takes part
    as the lowest value. Eager pooling takes the last NaN and never points at padding.
    """
    windows = tensor.to(torch.uint8) if tensor.dtype == torch.bool else tensor
    first = tensor.dim() - len(kernel_size)
    for dim, geometry in enumerate(zip(kernel_size, stride, padding, dilation, strict=True), first):
        windows = _unfold_padded(windows, dim, *geometry, ceil_mode=ceil_mode)
    windows = windows.flatten(tensor.dim())
    return windows.amax(-1).to(tensor.dtype), windows.argmax(-1).to(torch.int8)


def _unfold_padded(
    tensor: Tensor, dim: int, size: int, step: int, pad: int, dilation: int, *, ceil_mode: bool
) -> Tensor:
    length, span = tensor.size(dim), dilation * (size - 1) + 1
    count = (length + 2 * pad - span + (step - 1 if ceil_mode else 0)) // step + 1
    if ceil_mode and (count - 1) * step >= length + pad:
        count -= 1  # A window must start before the padding on the right.
    after = (count - 1) * step + span - length - pad
    lowest = -math.inf if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min
    padded = aten.constant_pad_nd(tensor, [0, 0] * (tensor.dim() - 1 - dim) + [pad, after], lowest)
    return padded.unfold(dim, span, step)[..., ::dilation]


def max_pool_offsets_to_indices(
    offsets: Tensor,
    kernel_size: Sequence[int],
    input_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """From a place in a window to a flat position in the pooled plane."""
    # The kernels read an offset as an index, so a negative one counts from the window's end.
    places = offsets.long() % math.prod(kernel_size)
    indices = torch.zeros_like(places)
    for dim in range(-len(kernel_size), 0):
        trailing = -dim - 1
        place = places // math.prod(kernel_size[len(kernel_size) - trailing :]) % kernel_size[dim]
        window = torch.arange(offsets.size(dim), device=offsets.device).view(-1, *[1] * trailing)
        position = window * stride[dim] - padding[dim] + place * dilation[dim]
        indices = indices * input_size[dim] + position
    return indices


def unsafe_index_put_(
    tensor: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    return aten.index_put_.default(tensor, indices, values, accumulate)


def masked_index(
    tensor: Tensor, mask: Tensor, indices: Sequence[Tensor | None], fill: float
) -> Tensor:
    if tensor.numel() == 0:  # Every lane is masked: give the lookups something to read.
        indexed = [dim for dim, index in enumerate(indices) if index is not None]
        tensor = tensor.new_zeros([1 if d in indexed else n for d, n in enumerate(tensor.shape)])
    found = aten.index.Tensor(tensor, clamp_indices(indices, tensor.shape))
    return found.masked_fill(~mask.bool(), fill)


def masked_index_put_accumulate(
    tensor: Tensor, mask: Tensor, indices: Sequence[Tensor | None], values: Tensor
) -> Tensor:
    if tensor.numel() == 0:
        return tensor.clone()
    values = torch.where(mask.bool(), values, values.new_zeros(()))
    return aten.index_put.default(tensor, clamp_indices(indices, tensor.shape), values, True)


def e8m0_round_up(tensor: Tensor) -> Tensor:
    """The biased exponent of the next power of two, found without reading bits."""
    fraction, exponent = torch.frexp(tensor.abs())
    biased = (exponent + _E8M0_BIAS - (fraction == 0.5).int()).clamp(1, _E8M0_LARGEST)
    biased = biased.masked_fill(tensor == 0, 0).masked_fill(~tensor.isfinite(), _E8M0_LARGEST)
    return biased.to(torch.uint8)


def partial_products(
    a: Tensor, b: Tensor, k_split: int, config_index: int, m_pad: int, k_part: int
) -> Tensor:
    """`a @ b` over each of `k_split` runs of the inner dimension, padded and stacked by rows."""
    cuts = itertools.pairwise(range(0, (k_split + 1) * k_part, k_part))
    products = [wide(a[:, start:stop]) @ wide(b[start:stop]) for start, stop in cuts]
    return torch.cat([aten.constant_pad_nd(p, [0, 0, 0, m_pad - len(a)]) for p in products])


def convert_element_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_complex() and not dtype.is_complex and dtype != torch.bool:
        tensor = tensor.real  # The same values, without the warning.
    return aten._to_copy.default(tensor, dtype=dtype)


def iota(
    length: int,
    *,
    start: int,
    step: int,
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool = False,
) -> Tensor:
    steps = torch.arange(length, device=device)
    return (steps if (start, step) == (0, 1) else steps * step + start).to(dtype)


def rev(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    return tensor.flip(tuple(dims))


def prims_div(a: Tensor | float, b: Tensor | float) -> Tensor:
    """Division that truncates when both sides are integers."""
    result = torch.result_type(a, b)
    exact = result.is_floating_point or result.is_complex
    return torch.div(a, b, rounding_mode=None if exact else "trunc")


def prims_sum(
    tensor: Tensor, dims: Sequence[int] | None, *, output_dtype: torch.dtype | None = None
) -> Tensor:
    return aten.sum.dim_IntList(tensor, dims, dtype=output_dtype or tensor.dtype)


def xor_sum(
    tensor: Tensor, dims: Sequence[int] | None, *, output_dtype: torch.dtype | None = None
) -> Tensor:
    """The prim has no eager implementation at all."""
    for dim in sorted((d % tensor.dim() for d in dims or range(tensor.dim())), reverse=True):
        tensor = tensor.movedim(dim, -1)
        while tensor.size(-1) != 1:
            half = max(1, (tensor.size(-1) + 1) // 2)
            tensor = aten.constant_pad_nd(tensor, [0, 2 * half - tensor.size(-1)])
            tensor = tensor[..., :half] ^ tensor[..., half:]
        tensor = tensor.squeeze(-1)
    return tensor.to(output_dtype or tensor.dtype, copy=True)


def quantize(
    tensor: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
) -> Tensor:
    levels = (wide(tensor) * (1.0 / scale)).round() + zero_point
    return levels.clamp(quant_min, quant_max).to(dtype)


def dequantize(
    tensor: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return ((tensor.float() - zero_point) * scale).to(out_dtype or torch.float32)


def quantize_per_channel(
    tensor: Tensor, scales: Tensor, zero_points: Tensor, axis: int, *limits: Any
) -> Tensor:
    scales = _along(scales.float(), axis, tensor)
    return quantize(tensor, scales, _along(zero_points, axis, tensor), *limits)


def dequantize_per_channel(
    tensor: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    axis: int,
    *limits: Any,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    shift = 0 if zero_points is None else _along(zero_points, axis, tensor)
    scales = _along(scales.float(), axis, tensor)
    return dequantize(tensor, scales, shift, *limits, out_dtype=out_dtype)


def _along(vector: Tensor, axis: int, tensor: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (tensor.dim() - 1 - axis % tensor.dim()))


def associative_scan(
    combine: Callable[..., Sequence[Tensor]],
    xs: Sequence[Tensor],
    additional_inputs: Sequence[Any] = (),
) -> list[Tensor]:
    """An inclusive scan along dimension 0, doubling the distance at each step."""
    combine_rows = torch.vmap(lambda *operands: list(combine(*operands, *additional_inputs)))
    scanned = [x.clone() for x in xs]
    distance = 1
    while distance < len(xs[0]):
        tails = combine_rows(*(x[:-distance] for x in scanned), *(x[distance:] for x in scanned))
        scanned = [torch.cat([x[:distance], t]) for x, t in zip(scanned, tails, strict=True)]
        distance *= 2
    return scanned


def call_subgraph(subgraph: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """For operators that only tell Inductor how to schedule their subgraph."""
    return subgraph(*operands)
