"""Eager's cross-entropy and its backward in plain ops, for a reference that is judged in tiles.

Eager's own op gives the total weight together with the loss, so every row of the gradient would
seem to depend on all of the logits. And the estimate cannot carry an error through a library op,
so every tile would need the envelope. These are not torch's decompositions, which are under test.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # torch's codes for the reduction


def in_plain_ops(op: Any, args: Any) -> Callable[..., Any] | None:
    """What to call in place of this op, if it is part of the loss of a batch of rows."""
    if op is aten._log_softmax.default and args[0].dim() > 1:
        return _log_softmax
    if op is aten._log_softmax_backward_data.default and args[0].dim() > 1:
        return _log_softmax_backward
    if op is aten.nll_loss_forward.default and args[0].dim() == 2:
        return _forward
    if op is aten.nll_loss_backward.default and args[1].dim() == 2:
        return _backward
    return None


def _log_softmax(logits: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = (wide := _wide(logits)) - wide.amax(dim, keepdim=True)
    scores = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return scores if half_to_float else scores.to(logits.dtype)


def _log_softmax_backward(grad: Tensor, scores: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad = _wide(grad)
    return (grad - _wide(scores).exp() * grad.sum(dim, keepdim=True)).to(dtype)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _forward(
    scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    counted, classes, weights = _rows(scores, target, weight, ignored)
    losses = torch.where(counted, -scores.gather(1, classes) * weights, 0)
    if reduction == _NONE:
        return losses.squeeze(1).to(scores.dtype), scores.new_zeros(())
    total = torch.where(counted, weights, 0).sum()
    loss = losses.sum() / total if reduction == _MEAN else losses.sum()
    return loss.to(scores.dtype), total.to(scores.dtype)


def _backward(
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
    counted, wide = (target != ignored)[:, None], torch.promote_types(scores.dtype, torch.float32)
    classes = torch.where(counted, target[:, None].long(), 0)
    weights = torch.ones_like(classes) if weight is None else weight[classes]
    return counted, classes, weights.to(wide)
