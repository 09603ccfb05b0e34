"""Keeps every op that we run from tripping a device-side assert, which would end the user's job.

A CPU kernel raises when it is given a bad index, class, probability or count. Its CUDA twin asserts
on the device, and the process cannot use the GPU again. The values that we compute are not the
user's: they carry rounding noise, stand in for an effect, or come from a wrong kernel. So every
eager run and every replay passes an op's arguments through `guard` or `require_valid`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only

from ..base.comparing import any_set
from .ops import argument, base_name, draws, tensors_in, with_argument

_Getter = Callable[[str], Any]  # reads an argument of a call by its name in the op's schema
_Remedy = Callable[[_Getter], dict[str, Any]]  # gives the arguments to pass instead, by name


class Guarding:
    """Marks a dispatch mode that guards every op itself, and must not record a second guard."""


@functools.lru_cache(maxsize=4096)
def may_assert(op: Any) -> bool:
    return getattr(op, "namespace", None) == "aten" and base_name(op) in _REMEDIES


def guard(
    op: Any, args: Any, kwargs: Any, alarms: list[Tensor], *, is_noisy: bool = False
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The call's arguments, with every value that its kernel would reject forced into range.

    For each tensor that may have changed, a 0-d flag joins `alarms`, and is true if it did. Nothing
    here waits for the device, so the caller can read all flags at once. In a run that `is_noisy`, a
    probability of 1 may come out as 1.0000001, and putting that back raises no alarm.
    """
    if not may_assert(op):
        return args, kwargs
    given = args, kwargs
    for name, safe in _REMEDIES[base_name(op)](lambda name: argument(op, *given, name)).items():
        old = argument(op, *given, name)
        pairs = zip(old, safe, strict=True) if isinstance(safe, list) else [(old, safe)]
        for was, now in pairs:
            if now is not was and not (is_noisy and now.is_floating_point()):
                alarms.append((now != was).any())
        args, kwargs = with_argument(op, args, kwargs, name, safe)
    return args, kwargs


def require_valid(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises, on any device, for a call at which a GPU would assert. It waits for the device.

    The error is eager's own if a CPU can safely be asked for it. Not every CPU kernel checks its
    indices, so only a call on floats is made.
    """
    if not may_assert(op) or isinstance(_get_current_dispatch_mode(), Guarding):
        return
    alarms: list[Tensor] = []
    guard(op, args, kwargs, alarms)
    if not any_set(alarms):
        return
    floats = all(tensor.is_floating_point() for tensor in tensors_in((args, kwargs)))
    if floats and not draws(op, args, kwargs):
        args, kwargs = tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), (args, kwargs))
        op(*args, **kwargs)
    raise IndexError(f"an operand of {op} is out of range")


def _within(index: Tensor, low: int, size: int) -> Tensor:
    if not index.numel():
        return index
    if not size:
        raise IndexError("the reference indexes a dimension of size 0")
    limits = torch.iinfo(index.dtype)
    return index.clamp(max(low, limits.min), min(size - 1, limits.max))


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.size(dim) if tensor.dim() else 1


def _index_list(get: _Getter) -> dict[str, Any]:
    source, safe, dim = get("self"), [], 0
    for index in get("indices"):
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        is_plain = index is not None and not is_mask
        safe.append(_within(index, -source.size(dim), source.size(dim)) if is_plain else index)
        dim += index.dim() if is_mask else 1
    return {"indices": safe}


def _indices(name: str, size_of: Callable[[_Getter], int], *, wraps: bool = False) -> _Remedy:
    """For an argument that indexes so many places. If it `wraps`, it may count from the end."""
    return lambda get: {name: _within(get(name), -size_of(get) if wraps else 0, size_of(get))}


def _size_of_dim(get: _Getter) -> int:
    return _size(get("self"), get("dim"))


def _lookup(get: _Getter) -> dict[str, Any]:
    """An embedding, a bag of them, or the backward of either."""
    rows, table = get("num_weights"), get("self") if get("weight") is None else get("weight")
    safe = {"indices": _within(get("indices"), 0, table.size(0) if rows is None else rows)}
    if (offsets := get("offsets")) is not None:
        safe["offsets"] = _rising(offsets, get("indices").numel())
    return safe


def _rising(offsets: Tensor, end: int) -> Tensor:
    return offsets.clamp(0, end).cummax(0).values if offsets.numel() else offsets


def _classes(get: _Getter) -> dict[str, Any]:
    scores, target, ignored = get("self"), get("target"), get("ignore_index")
    safe = _within(target, 0, _size(scores, min(1, scores.dim() - 1)))
    return {"target": safe if ignored is None else torch.where(target == ignored, target, safe)}


def _class_lists(get: _Getter) -> dict[str, Any]:
    """A row's classes end at the first -1."""
    return {"target": _within(get("target"), -1, _size(get("self"), -1))}


def _pooled_places(dims: int) -> _Remedy:
    return _indices("indices", lambda get: math.prod(get("self").shape[-dims:]))


def _between(values: Tensor, high: float) -> Tensor:
    return values.nan_to_num(0.0).clamp(0, high)


def _probabilities(get: _Getter) -> dict[str, Any]:
    return {name: _between(get(name), 1) for name in ("self", "target")}


def _coins(get: _Getter) -> dict[str, Any]:
    name = "self" if get("p") is None else "p"
    return {name: _between(get(name), 1)} if isinstance(get(name), Tensor) else {}


def _rates(get: _Getter) -> dict[str, Any]:
    return {"self": _between(get("self"), math.inf)}


def _weights(get: _Getter) -> dict[str, Any]:
    """Each row needs a weight above zero."""
    weights = _between(get("self"), math.inf)
    return {"self": weights + (weights.sum(-1, keepdim=True) == 0)}


def _repeats(get: _Getter) -> dict[str, Any]:
    """They must add up to `output_size`, if that is given."""
    counts, total = get("repeats"), get("output_size")
    if not (isinstance(counts, Tensor) and counts.numel() and get("self") is None):
        return {}  # the other overloads come down to this one
    safe = counts.clamp(min=0)
    if total is not None:
        ends = safe.cumsum(0)[:-1].clamp(max=total)
        safe = ends.diff(prepend=ends.new_zeros(1), append=ends.new_full((1,), total))
    return {"repeats": safe.to(counts.dtype)}


def _scattered_mask(get: _Getter) -> dict[str, Any]:
    """It may not select more elements than the source has."""
    mask = get("mask").expand(torch.broadcast_shapes(get("mask").shape, get("self").shape))
    has_source = mask.flatten().cumsum(0).view(mask.shape) <= get("source").numel()
    return {"mask": mask & has_source}


def _groups(get: _Getter) -> dict[str, Any]:
    """The groups split the rows, the columns or the terms of the product."""
    left, right = get("self"), get("mat2")
    end = left.size(0) if right.dim() == 3 else right.size(-1 if left.dim() == 3 else 0)
    return {} if get("offs") is None else {"offs": _rising(get("offs"), end)}


def _condition(get: _Getter) -> dict[str, Any]:
    return {"self": get("self").masked_fill(get("self") == 0, 1)}


# The ATen ops whose CUDA kernels assert on values, or would access memory out of bounds.
_TABLE: dict[str, _Remedy] = {
    "index _unsafe_index index_put _unsafe_index_put _index_put_impl": _index_list,
    """gather scatter scatter_add scatter_reduce index_select index_add index_copy
    index_reduce""": _indices("index", _size_of_dim),
    "index_fill": _indices("index", _size_of_dim, wraps=True),
    "take put": _indices("index", lambda get: get("self").numel(), wraps=True),
    """embedding embedding_renorm embedding_dense_backward _embedding_bag _embedding_bag_backward
    _embedding_bag_forward_only _embedding_bag_dense_backward
    _embedding_bag_per_sample_weights_backward""": _lookup,
    """nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward multi_margin_loss
    multi_margin_loss_backward""": _classes,
    "multilabel_margin_loss_forward multilabel_margin_loss_backward": _class_lists,
    """max_pool2d_with_indices_backward adaptive_max_pool2d_backward
    fractional_max_pool2d_backward""": _pooled_places(2),
    """max_pool3d_with_indices_backward adaptive_max_pool3d_backward
    fractional_max_pool3d_backward""": _pooled_places(3),
    "max_unpool2d max_unpool3d": _indices("indices", lambda get: math.prod(get("output_size"))),
    "binary_cross_entropy": _probabilities,
    "bernoulli": _coins,
    "poisson": _rates,
    "multinomial": _weights,
    "repeat_interleave": _repeats,
    "masked_scatter": _scattered_mask,
    "_grouped_mm _scaled_grouped_mm": _groups,
    "_assert_async _functional_assert_async": _condition,
}
_REMEDIES = {name: remedy for names, remedy in _TABLE.items() for name in names.split()}
