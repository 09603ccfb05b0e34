"""Flex attention and its backward as dense tensor ops, with the conventions of the kernels.

The kernels keep the logsumexp and the maximum in base 2, give a fully masked row zeros and a
logsumexp of minus infinity, and obey the block mask even where it disagrees with `mask_mod`.
Subgraphs are functions of 0-d values, which `vmap` spreads over the score matrix.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..trace.plain_ops import wide

Subgraph = Callable[..., Any]

_LN2 = math.log(2)
# Scores held at once, so that a long sequence needs about as much memory as a short one.
_SCORES_PER_STEP = 2**25


class Scatter(NamedTuple):
    """One score's share of the gradient of a tensor that `score_mod` captured."""

    indices: list[Tensor]
    values: Tensor


def zeros_and_scatter(shape: Sequence[int], indices: Sequence[Tensor], values: Tensor) -> Scatter:
    """The last op of a joint graph's captured gradient; the backward adds the shares up."""
    return Scatter(list(indices or ()), values)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Subgraph,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Mapping[str, Any],
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's logsumexp and maximum where the kernel is asked for them."""
    keys, values = _per_query_head(key, query), _per_query_head(value, query)
    parts = []
    for rows in _steps(query, key):
        _, scores = rows.scores(query, keys, scale, score_mod, score_mod_other_buffers)
        scores = scores.masked_fill(~rows.visible(block_mask, mask_mod_other_buffers), -math.inf)
        top = scores.amax(-1, keepdim=True)
        weights = (scores - top.masked_fill(top == -math.inf, 0)).exp()
        total = weights.sum(-1, keepdim=True)
        total = total.masked_fill(total == 0, 1)
        out = _narrow_matmul(weights, values) / total
        parts.append((out.to(query.dtype), (top + total.log()) / _LN2, top / _LN2))
    out, logsumexp, top = (torch.cat(part, 2) for part in zip(*parts, strict=True))
    logsumexp, top = logsumexp.squeeze(-1), top.squeeze(-1)
    if not kernel_options.get("OUTPUT_LOGSUMEXP", True):
        logsumexp = undefined_like(logsumexp)
    return out, logsumexp, top if kernel_options.get("OUTPUT_MAX") else undefined_like(top)


def flex_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    grad_out: Tensor | None,
    grad_logsumexp: Tensor | None,
    fw_graph: Subgraph,
    joint_graph: Subgraph,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Mapping[str, Any],
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor | None, ...]]:
    """The gradients of the query, the key, the value and the tensors captured by `score_mod`."""
    captured = score_mod_other_buffers
    keys, values = _per_query_head(key, query), _per_query_head(value, query)
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    delta = (wide(out) * wide(grad_out)).sum(-1)
    if grad_logsumexp is not None:
        delta = delta - grad_logsumexp / _LN2
    shift = logsumexp.masked_fill(logsumexp == -math.inf, 0) * _LN2

    grad_rows = []
    totals: list[Any] = [None] * (2 + len(captured))
    for rows in _steps(query, key):
        visible = rows.visible(block_mask, mask_mod_other_buffers)
        raw, scores = rows.scores(query, keys, scale, fw_graph, captured)
        weights = (scores - rows.of(shift)[..., None]).masked_fill(~visible, -math.inf).exp()
        grad_weights = wide(rows.of(grad_out)) @ wide(values).mT
        grad_scores = weights * (grad_weights - rows.of(delta)[..., None])
        grad_raw, shares = rows.through_joint(joint_graph, raw, grad_scores, captured)
        grad_raw = grad_raw.masked_fill(~visible, 0)
        grad_rows.append(_narrow_matmul(grad_raw, keys) * scale)
        terms = [
            _narrow_matmul(grad_raw.mT, rows.of(query)) * scale,
            _narrow_matmul(weights.mT, rows.of(grad_out)),
            *(_add_up(*pair, visible) for pair in zip(shares, captured, strict=True)),
        ]
        totals = [new if old is None else old + new for old, new in zip(totals, terms, strict=True)]

    grad_keys, grad_values, *others = totals
    grad_query = torch.cat(grad_rows, 2).to(query.dtype)
    pairs = zip(others, captured, strict=True)
    grad_captured = tuple(None if grad is None else grad.to(like.dtype) for grad, like in pairs)
    grad_key, grad_value = _per_key_head(grad_keys, key), _per_key_head(grad_values, value)
    return grad_query, grad_key, grad_value, grad_captured


@dataclass(frozen=True)
class _QueryRows:
    """A run of query rows, with the (batch, head, query, key) positions of its scores."""

    start: int
    stop: int
    positions: tuple[Tensor, ...]

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[:, :, self.start : self.stop]

    def scores(
        self, query: Tensor, keys: Tensor, scale: float, mod: Subgraph, captured: Sequence[Any]
    ) -> tuple[Tensor, Tensor]:
        """The scores before and after `score_mod`."""
        raw = (wide(self.of(query)) @ wide(keys).mT) * scale
        modified = self._map(lambda *at: _only(mod(at[4], *at[:4], *captured)), raw)
        return raw, modified.to(raw.dtype)

    def visible(self, block_mask: Sequence[Any], captured: Sequence[Any]) -> Tensor:
        """Which scores count: full blocks whole, and partial ones where `mask_mod` says so."""
        # The tuple grows in the middle from release to release; its two ends stay.
        _, _, counts, columns, full_counts, full_columns, *_, height, width, mask_mod = block_mask
        allowed = self._map(lambda *at: _only(mask_mod(*at, *captured))).bool()
        visible = allowed & self._listed(counts, columns, height, width)
        if full_counts is None or full_counts.numel() == 0:
            return visible
        return visible | self._listed(full_counts, full_columns, height, width)

    def through_joint(
        self, joint: Subgraph, raw: Tensor, grad: Tensor, captured: Sequence[Any]
    ) -> tuple[Tensor, list[Scatter | Tensor | None]]:
        """The gradient of the unmodified scores, and their shares of the captured gradients."""

        def at_one_score(*at: Tensor) -> dict[int, Any]:
            grad_raw, _, _, _, _, *shares = joint(at[4], *at[:4], at[5], *captured)
            found = {i: share for i, share in enumerate(shares) if share is not None}
            return {-1: torch.zeros_like(at[5]) if grad_raw is None else grad_raw, **found}

        results = self._map(at_one_score, raw, grad)
        return results[-1].to(grad.dtype), [results.get(i) for i in range(len(captured))]

    def _map(self, function: Subgraph, *matrices: Tensor) -> Any:
        """`function(b, h, q, kv, *one element of each matrix)` at every score."""
        for axis in reversed(range(4)):
            dims = [0 if other == axis else None for other in range(4)]
            function = torch.vmap(function, in_dims=(*dims, *[0] * len(matrices)))
        with _ClampedIndices():
            return function(*self.positions, *matrices)

    def _listed(self, counts: Tensor, columns: Tensor, height: int, width: int) -> Tensor:
        """Whether each score lies in one of the first `counts` blocks of its row of `columns`."""
        batch, head, row, column = (position.long() for position in self.positions)
        spare = -(-len(column) // width)  # The slot that takes unused and out-of-range entries.
        used = torch.arange(columns.size(-1), device=columns.device) < counts[..., None]
        slots = columns.long().masked_fill(~used | (columns < 0), spare).clamp(max=spare)
        blocks = counts.new_zeros((*counts.shape, spare + 1), dtype=torch.bool)
        blocks = blocks.scatter(-1, slots, True)
        picks = (
            batch % blocks.size(0),
            head % blocks.size(1),
            (row // height).clamp(max=blocks.size(2) - 1),
            column // width,
        )
        for dim, pick in enumerate(picks):
            blocks = blocks.index_select(dim, pick)
        return blocks


class _ClampedIndices(TorchFunctionMode):
    """Keeps a subgraph's lookups in range at the scores that the kernel never visits."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (torch.ops.aten.index.Tensor, torch.ops.aten._unsafe_index.Tensor):
            args = (args[0], clamp_indices(args[1], args[0].shape))
        return func(*args, **(kwargs or {}))


def clamp_indices(indices: Sequence[Any], shape: Sequence[int]) -> list[Any]:
    """Indices moved into range, for lookups whose out-of-range results are thrown away."""
    return [
        None if index is None else index.clamp(-size, size - 1)
        for index, size in zip(indices, shape, strict=False)
    ]


def _steps(query: Tensor, key: Tensor) -> Iterator[_QueryRows]:
    batch, heads, length, _ = query.shape
    step = max(1, _SCORES_PER_STEP // max(1, batch * heads * key.size(2)))
    for start in range(0, length, step):
        stop = min(start + step, length)
        spans = ((0, batch), (0, heads), (start, stop), (0, key.size(2)))
        positions = [torch.arange(*span, dtype=torch.int32, device=query.device) for span in spans]
        yield _QueryRows(start, stop, tuple(positions))


def _per_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    """Keys or values repeated for the query heads and batch entries that share them."""
    batch, heads = query.shape[:2]
    return tensor[:, :, None].expand(batch, -1, heads // tensor.size(1), -1, -1).flatten(1, 2)


def _per_key_head(grad: Tensor, tensor: Tensor) -> Tensor:
    grad = grad.unflatten(1, (tensor.size(1), -1)).sum(2)
    return grad.sum_to_size(tensor.shape).to(tensor.dtype)


def _narrow_matmul(left: Tensor, right: Tensor) -> Tensor:
    """The kernels round the left operand to the type of the right one."""
    return wide(left.to(right.dtype)) @ wide(right)


def _only(result: Any) -> Tensor:
    return result[0] if isinstance(result, (tuple, list)) else result


def undefined_like(tensor: Tensor) -> Tensor:
    """A result for which the verdict accepts any value."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _add_up(share: Scatter | Tensor | None, captured: Tensor, visible: Tensor) -> Tensor | None:
    if share is None:
        return None
    indices, values = share if isinstance(share, Scatter) else ([], share)
    values = wide(values).masked_fill(~visible, 0)
    if not indices:
        return values.sum().expand(captured.shape)
    indices = clamp_indices(indices, captured.shape)
    return values.new_zeros(captured.shape).index_put(tuple(indices), values, accumulate=True)
