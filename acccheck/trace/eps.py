"""How far an op may be from the exact result on real hardware, and the reasons.

A unit is the type's epsilon, relative: at least twice the error of one correct rounding. The
jitter moves results by these amounts and the envelope doubles its spread. The running estimate
uses them once, and so allows no more than the envelope would.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .ops import (
    ATTENTION,
    ATTENTION_BACKWARD,
    CONVOLUTIONS,
    FUSED_MATMULS,
    HALF_TYPES,
    MATMULS,
    SCALED_MATMULS,
    OpKind,
    names,
)
from .tape import Tape, TapeStep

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
_SHORT_UNIT = 2.0**-14

# The ops that torch's precision flags for convolutions govern, and those for matmuls.
_AS_CONVOLUTIONS = CONVOLUTIONS | names(
    """_cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward mkldnn_rnn_layer
    mkldnn_rnn_layer_backward"""
)
_AS_MATMULS = MATMULS | FUSED_MATMULS | ATTENTION | ATTENTION_BACKWARD
_AS_MATMULS |= names("_native_multi_head_attention _transformer_encoder_layer_fwd")


def unit(dtype: torch.dtype) -> float:
    """The unit of the type that a kernel computes ``dtype`` in: 16-bit types go by float32."""
    double = dtype in (torch.float64, torch.complex128)
    return torch.finfo(torch.float64 if double else torch.float32).eps


def tiny(dtype: torch.dtype) -> float:
    """The least normal number of that same type. Anything smaller may be flushed to zero."""
    double = dtype in (torch.float64, torch.complex128)
    return torch.finfo(torch.float64 if double else torch.float32).tiny


def sum_units(terms: int) -> tuple[float, float]:
    """A sum's error in any order, as units of the sum of magnitudes and of the result.

    Added one by one, n terms of random sign have an RMS error of 0.2 units of their magnitudes'
    sum, with long tails; n terms of one sign have 0.12 * sqrt(n) units of the result.
    """
    run = max(1, min(terms, LONGEST_RUN))
    return min(1.5, run / 2) * math.sqrt(run / max(terms, 1)), math.sqrt(run) / 2


def terms_of(step: TapeStep, tape: Tape) -> int:
    """How many terms go into one element of the step's result."""
    if not step.reads:
        return 1
    source, result = tape.values[step.reads[0]], tape.values[step.results[0]]
    if step.name in MATMULS:
        return tape.values[step.uses[-2]].shape[-1]
    if step.name == "cumsum":
        return source.shape[step.option("dim")] if source.shape else 1
    if step.name in ("sum", "mean", "var", "var_mean"):
        return source.numel // max(result.numel, 1)
    return min(max(tape.values[slot].numel for slot in step.reads), OPAQUE_TERMS)


def reduced_dims(step: TapeStep, rank: int) -> list[int]:
    dims = step.option("dim")
    dims = step.option("dims") if dims is None else dims
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % rank for dim in dims) if dims and rank else list(range(rank))


def rows_of(step: TapeStep, source: Tensor) -> Tensor:
    """A matrix with the terms of one result of a reduction in each row."""
    dims = reduced_dims(step, source.dim())
    kept = [dim for dim in range(source.dim()) if dim not in dims]
    return source.permute([*kept, *dims]).reshape(math.prod(source.size(dim) for dim in kept), -1)


def operand_unit(step: TapeStep, tape: Tape, slot: int) -> float:
    """How coarsely a library op may take this operand, where that is coarser than its unit."""
    value = tape.values[slot]
    if value.dtype in HALF_TYPES and not tape.in_float32:
        return torch.finfo(value.dtype).eps / 2  # attention rounds its probabilities, and so on
    return reduced_precision(step, value.device) if value.dtype == torch.float32 else 0.0


def reduced_precision(step: TapeStep, device: torch.device) -> float:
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


def short_accumulator(step: TapeStep, tape: Tape) -> float:
    """The error of a float8 matmul's accumulator, relative to its partial sums; 0 for other ops.

    Hopper's tensor cores cut the accumulator to 14 bits after every 32 terms. Unless
    `use_fast_accum` is set, the library moves it to float32 after every 128.
    """
    if step.name not in SCALED_MATMULS:
        return 0.0
    left = tape.values[step.args[0].name]
    if step.option("use_fast_accum"):
        return math.ceil(left.shape[-1] / 32) * _SHORT_UNIT
    return 0.0 if left.device.type == "cpu" else 4 * _SHORT_UNIT


def finite(tensor: Tensor) -> Tensor:
    """An amount of error, with none where it is NaN or infinite: those excuse nothing."""
    return tensor.nan_to_num(0.0, 0.0, 0.0)
