"""Ops that a recorder cannot look into, such as `native_layer_norm`, written in plain ops.

The verdict cannot look inside a fused op. It can only sample how the op magnifies rounding, which
is slow, and cannot cut it into tiles. In plain ops, each element's error follows from its own
operands in one pass. These are not torch's decompositions, which are under test. Like a kernel,
they compute in float32 and round only their results.

A foreach op becomes one plain op for each tensor, so that the usual rules apply to it.

Control flow, such as `cond`, becomes plain Python (`CONTROL`), since torch's own eager versions
trace, or refuse a dispatch mode.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .ops import HALF_TYPES, base_name, is_foreach, leaves, names, takes

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # torch's codes for the reduction of a loss

Formula = Callable[..., Any]


def for_tiles(op: Any, args: Sequence[Any]) -> Formula | None:
    """What to call in place of this op, if it is part of the loss of a batch of rows.

    Eager's own op gives the total weight together with the loss, so every row of the gradient would
    seem to depend on all of the logits.
    """
    if op is aten._log_softmax.default and args[0].dim() > 1:
        return _log_softmax
    if op is aten._log_softmax_backward_data.default and args[0].dim() > 1:
        return _log_softmax_backward
    if op is aten.nll_loss_forward.default and args[0].dim() == 2:
        return _nll_loss
    if op is aten.nll_loss_backward.default and args[1].dim() == 2:
        return _nll_loss_backward
    return None


def for_graphs(op: Any, args: Sequence[Any]) -> Formula | None:
    """The same for an op of Dynamo's graph, which a compiled graph has in its own plain ops.

    The formula's results still need the shapes, dtypes and layouts of the op's, from `like`.
    """
    if op not in _FORMULAS:
        return for_tiles(op, args)
    formula, applies = _FORMULAS[op]
    first = args[0]
    is_usual = first.is_floating_point() and first.layout == torch.strided and first.numel()
    return formula if is_usual and applies(*args) else None


def like(value: Tensor | None, own: Tensor | None, first: Tensor) -> Tensor | None:
    """A formula's result in the form of the op's `own`. None stands for scratch memory."""
    if own is None or value is None:
        return None if own is None else first.new_zeros(own.shape, dtype=own.dtype)
    return in_order_of(value.reshape(own.shape).to(own.dtype), own.stride())


def in_order_of(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    """The tensor with its dimensions in the order of these strides. It copies only if it must."""
    if tensor.stride() == tuple(stride):
        return tensor
    order = sorted(range(tensor.dim()), key=lambda dim: -stride[dim])
    return tensor.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def _log_softmax(logits: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = (widened := wide(logits)) - widened.amax(dim, keepdim=True)
    scores = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return scores if half_to_float else scores.to(logits.dtype)


def _log_softmax_backward(grad: Tensor, scores: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad = wide(grad)
    return (grad - wide(scores).exp() * grad.sum(dim, keepdim=True)).to(dtype)


def wide(tensor: Tensor) -> Tensor:
    """In the type that a kernel computes in, which is float32 or wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _nll_loss(
    scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    counted, classes, weights = _rows(scores, target, weight, ignored)
    losses = torch.where(counted, -scores.gather(1, classes) * weights, 0)
    if reduction == _NONE:
        return losses.squeeze(1).to(scores.dtype), scores.new_zeros(())
    total = torch.where(counted, weights, 0).sum()
    loss = losses.sum() / total if reduction == _MEAN else losses.sum()
    return loss.to(scores.dtype), total.to(scores.dtype)


def _nll_loss_backward(
    grad: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    counted, classes, weights = _rows(scores, target, weight, ignored)
    grad = (grad / total if reduction == _MEAN else grad).reshape(-1, 1)
    picked = torch.where(counted, -grad * weights, 0).to(scores.dtype)
    return scores.new_zeros(scores.shape).scatter(1, classes, picked)


def _rows(
    scores: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Three columns: whether a row counts, its class, and its weight in float32 or wider."""
    counted = (target != ignored)[:, None]
    classes = torch.where(counted, target[:, None].long(), 0)
    weights = torch.ones_like(classes) if weight is None else weight[classes]
    return counted, classes, weights.to(torch.promote_types(scores.dtype, torch.float32))


def _softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    terms = wide(grad) * (result := wide(result))
    return terms - result * terms.sum(dim, keepdim=True)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """Inductor may leave the bias to the next kernel, and the product is then rounded first."""
    product = left @ right if alpha == 1 else (left @ right) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Tensor:
    return aten.convolution.default(x, weight, None, *options) + _by_channel(bias, x)  # type: ignore[no-any-return]


def _vector_norm(x: Tensor, order: int = 2, dim: Any = None, *_: Any, **__: Any) -> Tensor:
    return wide(x).square().sum(dim).sqrt()


def _mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    losses = (wide(x) - wide(target)).square()
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (wide(x) - wide(target)) * grad * (2 / x.numel() if reduction == _MEAN else 2)


def _by_channel(values: Any, x: Tensor) -> Any:
    return None if values is None else values.view(-1, *[1] * (x.dim() - 2))


def _centred(x: Tensor, mean: Tensor | None) -> Tensor:
    """A norm may also multiply first and subtract then, so `x / 1` gives x an error of its own."""
    return wide(x) if mean is None else wide(x) / 1 - mean


def _standardized(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(wide(x), dims, correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    return _centred(x, mean) * scale, mean, scale, variance


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _through_statistics(grad: Tensor, normal: Tensor, dims: list[int], *, centres: bool) -> Tensor:
    """The gradient of a norm's input, before it is scaled, from that of the standardized values."""
    kept = grad - normal * (grad * normal).mean(dims, keepdim=True)
    return kept - grad.mean(dims, keepdim=True) if centres else kept


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    normal, mean, scale, _ = _standardized(x, list(range(-len(shape), 0)), eps)
    return _affine(normal, weight, bias), mean, scale


def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Any, scale: Tensor, weight: Any, *_: Any
) -> Any:
    grad, normal, dims = wide(grad), _centred(x, mean) * scale, list(range(-len(shape), 0))
    of_x = _through_statistics(_affine(grad, weight, None), normal, dims, centres=mean is not None)
    rows = list(range(x.dim() - len(shape)))
    return of_x * scale, *(terms.sum(rows) if rows else terms for terms in (grad * normal, grad))


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float) -> Any:
    scale = (wide(x).square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return _affine(x * scale, weight, None), scale


def _rms_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[int], *saved: Any) -> Any:
    return _layer_norm_backward(grad, x, shape, None, *saved)


def _group_norm(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    batch, _, _, groups, eps = options
    normal, mean, scale, _ = _standardized(x.reshape(batch, groups, -1), [2], eps)
    result = _affine(normal.reshape(x.shape), _by_channel(weight, x), _by_channel(bias, x))
    return result, mean, scale


def _group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *options: Any
) -> Any:
    grad, groups, scale = wide(grad), (*mean.shape, -1), scale[..., None]
    normal = _centred(x.reshape(groups), mean[..., None]) * scale
    weighted = _affine(grad, _by_channel(weight, x), None).reshape(groups)
    of_x, others = _through_statistics(weighted, normal, [2], centres=True), [0, *range(2, x.dim())]
    return of_x * scale, (grad * normal.reshape(x.shape)).sum(others), grad.sum(others)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, means: Any, variances: Any, *options: Any
) -> Any:
    (is_training, momentum, eps), dims = options, [0, *range(2, x.dim())]
    mean = scale = None
    if not is_training:
        normal = _centred(x, _by_channel(means, x)) * _by_channel(wide(variances) + eps, x).rsqrt()
    else:
        normal, mean, scale, variance = _standardized(x, dims, eps)
        count = math.prod(x.size(dim) for dim in dims)
        for running, new in ((means, mean), (variances, variance * count / (count - 1))):
            if running is not None:
                running.copy_(wide(running) * (1 - momentum) + new.flatten() * momentum)
    return _affine(normal, _by_channel(weight, x), _by_channel(bias, x)), mean, scale, None


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *saved: Any) -> Any:
    means, variances, mean, scale, is_training, eps = saved[:6]
    if not is_training:
        mean, scale = means, (wide(variances) + eps).rsqrt()
    grad, scale, dims = wide(grad), _by_channel(scale, x), [0, *range(2, x.dim())]
    normal = _centred(x, _by_channel(mean, x)) * scale
    of_x = _through_statistics(grad, normal, dims, centres=True) if is_training else grad
    of_x = _affine(of_x * scale, _by_channel(weight, x), None)
    return of_x, (grad * normal).sum(dims), grad.sum(dims)


def _cudnn_batch_norm_backward(x: Tensor, grad: Tensor, *saved: Any) -> Any:
    return _batch_norm_backward(grad, x, *saved[:5], True, saved[5])


def _always(*args: Any) -> bool:
    return True


def _is_half(x: Tensor, *_: Any) -> bool:
    return x.dtype in HALF_TYPES


def _in_float32(op: Any, *rest: Any) -> Formula:
    """The verdict knows the softmaxes, but a 16-bit library op is allowed to round its operands."""
    return lambda x, dim, *_, **__: op(x.float(), dim, *rest)


# For each op: its formula, and whether that covers a call's positional arguments.
_FORMULAS: dict[Any, tuple[Formula, Callable[..., bool]]] = {
    aten._softmax.default: (_in_float32(aten._softmax.default, False), _is_half),
    aten._log_softmax.default: (_in_float32(aten._log_softmax.default, False), _is_half),
    aten._safe_softmax.default: (_in_float32(aten._safe_softmax.default), _is_half),
    aten._softmax_backward_data.default: (_softmax_backward, _always),
    aten.addmm.default: (_addmm, _always),
    aten.baddbmm.default: (_addmm, _always),
    aten.convolution.default: (_convolution, lambda x, weight, bias, *_: bias is not None),
    aten.linalg_vector_norm.default: (_vector_norm, lambda x, order=2, *_: order == 2),
    aten.mse_loss.default: (_mse_loss, _always),
    aten.mse_loss_backward.default: (_mse_loss_backward, _always),
    aten.native_layer_norm.default: (_layer_norm, _always),
    aten.native_layer_norm_backward.default: (_layer_norm_backward, _always),
    aten._fused_rms_norm.default: (_rms_norm, lambda *args: args[3] is not None),
    aten._fused_rms_norm_backward.default: (_rms_norm_backward, _always),
    aten.native_group_norm.default: (_group_norm, _always),
    aten.native_group_norm_backward.default: (_group_norm_backward, _always),
    aten.native_batch_norm.default: (_batch_norm, _always),
    aten.cudnn_batch_norm.default: (_batch_norm, _always),
    aten.native_batch_norm_backward.default: (_batch_norm_backward, _always),
    aten.cudnn_batch_norm_backward.default: (_cudnn_batch_norm_backward, _always),
}


# What optimizers are made of. The plain op takes the same arguments, but for addcmul's `value`.
_UNROLLED = names("add sub mul div addcmul addcdiv lerp pow sqrt rsqrt reciprocal neg abs")


@functools.lru_cache(maxsize=4096)
def plain_op(op: Any) -> Callable[..., Any] | None:
    """None for any op that is to be recorded as it is."""
    name, _, overload = op.__name__.partition(".")
    if getattr(op, "namespace", None) != "aten" or not is_foreach(op):
        return None
    packs_scalars = overload == "Tensor" and base_name(op) in ("addcmul", "addcdiv")
    if base_name(op) not in _UNROLLED or takes(op, "out") or packs_scalars:
        return None
    return getattr(torch.ops.aten, name.removeprefix("_foreach_"))  # type: ignore[no-any-return]


def unrolled(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
    """What `op` returns."""
    plain, results = plain_op(op), []
    assert plain is not None
    count = next(len(given) for given in args if isinstance(given, (list, tuple)))
    for at in range(count):
        own = [given[at] if isinstance(given, (list, tuple)) else given for given in args]
        value = {"value": own.pop()} if len(own) == 4 else {}
        results.append(plain(*own, **value, **kwargs))
    return results if op._schema.returns else None


Body = Callable[..., Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Body, body: Body, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    # The op never returns its inputs, even after no iteration.
    carried = [value.clone() if isinstance(value, torch.Tensor) else value for value in carried]
    while leaves(condition(*carried, *fixed))[0]:
        carried = body(*carried, *fixed)
    return tuple(carried)


def _while_loop_stacked(
    condition: Body, body: Body, carried: Sequence[Any], fixed: Sequence[Any]
) -> Any:
    history = []
    while leaves(condition(*carried, *fixed))[0]:
        carried = body(*carried, *fixed)
        history.append(carried)
    return _stacked(history or [carried])


def _scan(body: Body, carry: Sequence[Any], xs: Sequence[Any], fixed: Sequence[Any]) -> Any:
    rows = []
    for index in range(len(xs[0])):
        results = leaves(body(*carry, *(x[index] for x in xs), *fixed))
        carry, row = results[: len(carry)], results[len(carry) :]
        rows.append(row)
    return (*carry, *_stacked(rows))


def _stacked(rows: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    return tuple(
        None if column[0] is None else torch.stack([torch.as_tensor(value) for value in column])
        for column in zip(*rows, strict=True)
    )


def _call(body: Body, *operands: Any) -> Any:
    return body(*operands)


# By the name of the higher-order op.
CONTROL: dict[str, Body] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "while_loop_stack_output": _while_loop_stacked,
    "scan": _scan,
    "map_impl": lambda body, xs, fixed: _scan(body, (), xs, fixed),
    "invoke_subgraph": lambda body, _, *operands: body(*operands),
    "invoke_quant": _call,
    "invoke_quant_packed": _call,
    "tag_activation_checkpoint": _call,
    "wrap_activation_checkpoint": _call,
}
