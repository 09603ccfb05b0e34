"""Stand-ins for the CUDA kernels that the CPU lacks, or has with other results.

Each takes and gives CPU tensors, and the device runs it as one op. An op that draws random numbers
gets the device's as `generator`. Sizes, strides and dtypes are those of torch's meta kernels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .bindings import untraced

aten = torch.ops.aten
_library = torch.library.Library("simcuda", "DEF")
_HALVES = (torch.float16, torch.bfloat16)


def _stand_in(op: Any, function: Callable[..., Any], draws: bool = False) -> None:
    """`function` gets every argument by its name in the op's schema."""
    schema = op._schema
    text = str(schema).removeprefix("aten::")
    defaults = {x.name: x.default_value for x in schema.arguments if x.has_default_value()}
    if draws:
        star = "" if any(x.kwarg_only for x in schema.arguments) else "*, "
        text = text.replace(") -> ", f", {star}Generator? generator=None) -> ")

    @untraced
    def kernel(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip((x.name for x in schema.arguments), args, strict=False))
        with torch._C.DisableTorchFunction():
            return function(**{**defaults, **named, **kwargs})

    _library.define(text)
    _library.impl(text.partition("(")[0], kernel, "CPU")


def _dropout(
    input: Tensor, p: float, train: bool | None, generator: Any = None
) -> tuple[Tensor, Tensor]:
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return (_widened(input) * mask * (1 / (1 - p) if p < 1 else 0)).to(input.dtype), mask


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in _HALVES else x


def _softmax(op: Any, self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return op(self.float() if half_to_float else self, dim, False)


def _softmax_backward(
    op: Any, grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    return op(grad_output, output, dim, output.dtype).to(input_dtype)


def _in_float32(op: Any, like: Sequence[str | None], **arguments: Any) -> tuple[Any, ...]:
    """CUDA's norms keep their statistics in float32. `like` names whose dtype each result has."""
    wide = {name: _widened(x) for name, x in arguments.items()}
    results = op(**wide)
    for name in ("running_mean", "running_var"):
        if op is aten.native_batch_norm.default and wide[name] is not arguments[name]:
            arguments[name].copy_(wide[name])
    models = (arguments.get(name or "") for name in like)
    return tuple(
        x if x is None or model is None else x.to(model.dtype)
        for x, model in zip(results, models, strict=True)
    )


def _product(
    op: Any, out_dtype: torch.dtype, out: Tensor | None = None, **arguments: Any
) -> Tensor:
    first = _widened(arguments.pop("self"))
    result = op(first, **{name: _widened(x) for name, x in arguments.items()}).to(out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _cudnn_format(input: Tensor, weight: Tensor) -> torch.memory_format:
    """As `cudnn_conv_suggest_memory_format`, in ATen/native/ConvUtils.h."""
    from torch._prims_common import suggest_memory_format

    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.dim())
    is_last = input.dtype != torch.float64 and last in map(suggest_memory_format, (input, weight))
    return last if last and is_last else torch.contiguous_format


def _convolution(op: Any, **arguments: Any) -> Any:
    layout = _cudnn_format(arguments["input"], arguments["weight"])

    def laid_out(x: Tensor) -> Tensor:
        return x if x.dim() == 1 else x.clone(memory_format=layout)

    return tree_map_only(Tensor, laid_out, op(**arguments))


class _Attention:
    """Attention as the fused kernels round it: in float32, but for the operands of each matmul."""

    def __init__(self, arguments: dict[str, Any], seed: Tensor) -> None:
        self.dtype = arguments["query"].dtype
        self.q, self.k, self.v = (arguments[name].float() for name in ("query", "key", "value"))
        self.group = self.q.size(1) // self.k.size(1)
        self.k, self.v = (x.repeat_interleave(self.group, 1) for x in (self.k, self.v))
        self.scale = arguments["scale"] or 1 / math.sqrt(self.q.size(-1))
        self.scores = self.q @ self.k.mT * self.scale
        if arguments.get("attn_bias") is not None:
            self.scores += arguments["attn_bias"]
        if arguments["is_causal"]:
            future = torch.ones(self.scores.shape[-2:], dtype=torch.bool).triu(1)
            self.scores.masked_fill_(future, -math.inf)
        self.kept: Tensor | float = 1.0
        if p := arguments["dropout_p"]:
            generator = torch.Generator().manual_seed(int(seed.flatten()[0]))
            self.kept = (torch.rand(self.scores.shape, generator=generator) >= p) / (1 - p)

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).float()

    def forward(self) -> tuple[Tensor, Tensor]:
        """A row that is masked whole gives zeros."""
        logsumexp = self.scores.logsumexp(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0.0)
        weights = (self.scores - logsumexp).exp()
        return self._rounded(weights * self.kept) @ self.v, logsumexp

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor) -> tuple[Tensor, ...]:
        rows = logsumexp.flatten(2)[..., : self.q.size(2), None]
        weights, grad = (self.scores - rows).exp(), grad.float()
        d_scores = weights * (grad @ self.v.mT * self.kept - (grad * out).sum(-1, keepdim=True))
        d_q = self._rounded(d_scores) @ self.k * self.scale
        d_k = self._rounded(d_scores).mT @ self.q * self.scale
        d_v = self._rounded(weights * self.kept).mT @ grad
        return d_q, *(x.unflatten(1, (-1, self.group)).sum(2) for x in (d_k, d_v)), d_scores


def _zeros_for(op: Any, arguments: dict[str, Any]) -> list[Any]:
    """The results of a fused attention op, yet to be filled in."""
    is_efficient = "efficient" in op.name()
    if arguments["query"].dtype not in (*_HALVES, *[torch.float32] * is_efficient):
        raise RuntimeError(f"{op.name()} does not support {arguments['query'].dtype} on CUDA")

    def like(device: str, x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).zero_()

    # The meta kernels take their arguments under other names.
    on_meta = tree_map_only(Tensor, functools.partial(like, "meta"), arguments)
    positional = [on_meta[x.name] for x in op._schema.arguments if not x.kwarg_only]
    results = op(*positional, scale=arguments["scale"])
    return list(tree_map_only(Tensor, functools.partial(like, "cpu"), results))


def _attention(op: Any, seed_at: int, generator: Any = None, **arguments: Any) -> tuple[Any, ...]:
    results = _zeros_for(op, arguments)
    if generator:
        results[seed_at].copy_(torch.randint(2**31, (), generator=generator))
    out, logsumexp = _Attention(arguments, results[seed_at]).forward()
    results[0].copy_(out)
    if results[1].numel():
        results[1].flatten(2)[..., : out.size(2)] = logsumexp[..., 0]
    return tuple(results)


def _attention_backward(op: Any, **arguments: Any) -> tuple[Any, ...]:
    results = _zeros_for(op, arguments)
    grad = arguments[op._schema.arguments[0].name]
    attention = _Attention(arguments, arguments["philox_seed"])
    grads = attention.backward(grad, arguments["out"], arguments["logsumexp"])
    return tuple(x if x is None else x.copy_(y) for x, y in zip(results, grads, strict=False))


def define() -> None:
    """Defines each stand-in as `simcuda::NAME`, where native/device.cpp looks for it."""
    partial = functools.partial
    _stand_in(aten.native_dropout.default, _dropout, draws=True)
    for name in ("_softmax", "_log_softmax"):
        forward, backward = (getattr(aten, x).default for x in (name, f"{name}_backward_data"))
        _stand_in(forward, partial(_softmax, forward))
        _stand_in(backward, partial(_softmax_backward, backward))
    for op, like in (
        (aten.native_layer_norm.default, ("input", None, None)),
        (aten.native_layer_norm_backward.default, ("input", "weight", "bias")),
        (aten.native_batch_norm.default, ("input", None, None)),
        (aten.native_batch_norm_backward.default, ("input", "weight", "weight")),
    ):
        _stand_in(op, partial(_in_float32, op, like))
    for product in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
        for op in (product.dtype, product.dtype_out):
            _stand_in(op, partial(_product, product.default))
    for kind, seed_at in (("flash", 6), ("efficient", 2), ("cudnn", 6)):
        name = f"_scaled_dot_product_{kind}_attention"
        forward, backward = (getattr(aten, x).default for x in (name, f"{name}_backward"))
        _stand_in(forward, partial(_attention, forward, seed_at), draws=True)
        _stand_in(backward, partial(_attention_backward, backward))
    for op in (aten.convolution.default, aten.convolution_backward.default):
        _stand_in(op, partial(_convolution, op))
    # Fake tensors ask this for a convolution's layout. A build without cuDNN has another answer.
    plain = torch._C._conv_determine_backend_memory_format
    torch._C._conv_determine_backend_memory_format = lambda input, weight, backend: (
        _cudnn_format(input, weight) if input.is_cuda else plain(input, weight, backend)
    )
    _stand_in(aten.record_stream.default, lambda self, s: None)
