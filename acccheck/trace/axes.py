"""The table of axes: which dimensions of an op's operands go with which of its results.

This is what a sharding rule says, and it serves the same end: if rows 0 to 8 of a softmax need only
rows 0 to 8 of its operand, those rows can be computed alone. The verdict cuts large launches into
tiles by it, and computes an op that is not listed whole, which costs memory but is never wrong. The
search for a guilty op and `acccheck minimize` shrink programs by it (`plan/window.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from . import rules
from .ops import OpKind, has_tag, is_foreach, names
from .tape import Tape, TapeStep

# For each dimension of a tensor, the dimension of the op's first result that it goes with. None
# stands for a dimension that is needed whole.
Labels = tuple[int | None, ...]
Shape = tuple[int, ...]


# The scatters that can fill one box of their target, and can take their terms a part at a time.
_SCATTERS_OF_SLICES = names("index_add index_copy index_reduce")
_SCATTERS_ALONG_DIM = _SCATTERS_OF_SLICES | names("scatter scatter_add scatter_reduce")
_SCATTERS_BY_LIST = names("index_put _unsafe_index_put")


class OpAxes(NamedTuple):
    """For `mm`, `free` is 0 and 1, `operands` are (0, None) and (None, 1), and `results` (0, 1)."""

    free: Collection[int]  # the dimensions along which the first result can be cut
    operands: Sequence[Labels]  # for each tensor argument, in order
    results: Sequence[Labels]


class _OpShapes(NamedTuple):
    """A step, with the shapes of its tensor arguments and of its results."""

    step: TapeStep
    operands: list[Shape]
    results: list[Shape]

    @property
    def shape(self) -> Shape:
        return self.results[0]

    def dims(self) -> list[int]:
        """Those that the op's `dim` or `dims` argument names."""
        return rules.reduced_dims(self.step, len(self.operands[0]))

    def axes(self, free: Collection[int], operands: Sequence[Labels]) -> OpAxes:
        """For an op whose results all start with the same dimensions."""
        results = [_own(shape, free) for shape in self.results]
        return OpAxes(free, [only(free, labels) for labels in operands], results)


def axes_of(tape: Tape, step: TapeStep) -> OpAxes:
    call, rule = _call(tape, step), _rule(tape, step)
    axes = (rule and rule(call)) or call.axes((), [_own(shape, ()) for shape in call.operands])
    if not (scattered := scattered_dims(tape, step)):
        return axes
    free = {*axes.free, *scattered}
    return call.axes(free, [_own(call.shape, free), *axes.operands[1:]])


def scattered_dims(tape: Tape, step: TapeStep) -> list[int]:
    """For a scatter, the dimensions of its target that its indices address."""
    if step.name not in _SCATTERS_ALONG_DIM | _SCATTERS_BY_LIST or _rule(tape, step) is None:
        return []
    if step.name in _SCATTERS_BY_LIST:
        return [dim for dim, index in enumerate(step.args[1]) if index is not None]
    call = _call(tape, step)
    return call.dims() if call.shape else []


def term_dims(tape: Tape, step: TapeStep) -> tuple[int, list[int | None]] | None:
    """For a scatter that can take its terms a part at a time: how many parts there can be, and for
    each tensor argument after the target, the dimension to cut, or None if it is needed whole.
    """
    is_whole = step.option("reduce") == "mean" or step.option("include_self") is False
    if is_whole or not (scattered := scattered_dims(tape, step)):
        return None
    call = _call(tape, step)
    if step.name in _SCATTERS_ALONG_DIM:
        index, *source = call.operands[1:]
        dim = 0 if step.name in _SCATTERS_OF_SLICES else scattered[0]
        return (index[dim], [dim, *scattered[: len(source)]]) if index else None
    layout, block, first = _indexed_dims(call)
    if not block:
        return None
    dim = max(range(len(block)), key=block.__getitem__)
    from_the_end = [len(block) - dim] * len(scattered) + [len(layout) - first - dim]
    return block[dim], [
        len(shape) - back if back <= len(shape) and shape[-back] > 1 else None
        for shape, back in zip(call.operands[1:], from_the_end, strict=True)
    ]


def _call(tape: Tape, step: TapeStep) -> _OpShapes:
    shapes = [tape.values[slot].shape for slot in step.uses]
    return _OpShapes(step, shapes, [tape.values[slot].shape for slot in step.results])


def _rule(tape: Tape, step: TapeStep) -> Callable[[_OpShapes], OpAxes | None] | None:
    if not step.reads or not all(tape.values[slot].numel for slot in step.reads):
        return None
    if step.kind is OpKind.BOUNDED:
        return _pointwise
    if getattr(step.op, "namespace", None) not in ("aten", "prims") or is_foreach(step.op):
        return None
    if step.name in ("index", "index_put") and any(
        tape.values[ref.name].dtype.itemsize == 1 for ref in step.args[1] if ref is not None
    ):
        return None  # a mask stands for several dimensions
    if step.kind is OpKind.CAST or has_tag(step.op, torch.Tag.pointwise):
        return _pointwise
    return _RULES.get(step.name)


def only(free: Collection[int | None], labels: Iterable[int | None]) -> Labels:
    """The labels with None for every dimension that is not `free`."""
    return tuple(dim if dim in free else None for dim in labels)


def _own(shape: Shape, free: Collection[int]) -> Labels:
    return only(free, range(len(shape)))


def _broadcast(shape: Shape, target: Shape, first: int = 0) -> Labels:
    """The labels of a tensor that broadcasts to `target`, whose dimensions start at `first`."""
    offset = len(target) - len(shape)
    return tuple(
        first + offset + dim if offset + dim >= 0 and size == target[offset + dim] else None
        for dim, size in enumerate(shape)
    )


def _pointwise(call: _OpShapes) -> OpAxes:
    return call.axes(range(len(call.shape)), [_broadcast(s, call.shape) for s in call.operands])


def _permuted(call: _OpShapes) -> OpAxes:
    order = list(range(rank := len(call.shape)))
    if call.step.name == "permute":
        order = [dim % rank for dim in call.step.args[1]]
    elif rank > 1:
        first, second = call.step.args[1:] or (0, 1)
        order[first], order[second] = order[second], order[first]
    return call.axes(range(rank), [tuple(map(order.index, range(rank)))])


def _reduced(call: _OpShapes) -> OpAxes | None:
    source, reduced = call.operands[0], call.dims()
    kept = [dim for dim in range(len(source)) if dim not in reduced]
    if len(call.operands) > 1 or len(call.shape) not in (len(source), len(kept)):
        return None
    keeps_dims = len(call.shape) == len(source)
    places = {dim: dim if keeps_dims else place for place, dim in enumerate(kept)}
    return call.axes(set(places.values()), [tuple(map(places.get, range(len(source))))])


def _aligned(call: _OpShapes, fixed: Collection[int]) -> OpAxes:
    """Tensors of the result's rank line up with it, but for the `fixed` dimensions."""
    rank = len(call.shape)
    lined_up = [shape for shape in call.operands if len(shape) == rank]
    agree = (dim for dim in range(rank) if all(own[dim] == call.shape[dim] for own in lined_up))
    free = set(agree).difference(fixed)
    return call.axes(free, [_own(s, free if len(s) == rank else ()) for s in call.operands])


def _along_dims(call: _OpShapes) -> OpAxes:
    return _aligned(call, call.dims())


def _batched(call: _OpShapes, count: int) -> OpAxes:
    """For an op that treats the first `count` dimensions as a batch."""
    return _aligned(call, range(count, len(call.shape)))


def _looked_up(call: _OpShapes) -> OpAxes:
    """gather and index_select, whose index can be cut along the dimension that it indexes too."""
    (dim,), index = call.dims() or [0], call.operands[1]
    axes = _along_dims(call)
    if not (index and call.operands[0]):
        return axes
    free = {*axes.free, dim}
    labels = _own(index, free) if call.step.name == "gather" else (dim,)
    return call.axes(free, [axes.operands[0], labels])


def _embedding(call: _OpShapes) -> OpAxes:
    last = len(call.shape) - 1
    return call.axes(range(last + 1), [(None, last), tuple(range(last))])


def _indexed_dims(call: _OpShapes) -> tuple[list[int | None], Shape, int]:
    """For `x[indices]`: the dimensions of x in order, with None for each that the indices add;
    the shape that the indices broadcast to; and where that starts.
    """
    indexed = [dim for dim, index in enumerate(call.step.args[1]) if index is not None]
    block = tuple(torch.broadcast_shapes(*call.operands[1 : 1 + len(indexed)]))
    others = [dim for dim in range(len(call.operands[0])) if dim not in indexed]
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    return [*others[:first], *[None] * len(block), *others[first:]], block, first


def _index(call: _OpShapes) -> OpAxes:
    layout, block, first = _indexed_dims(call)
    source = tuple(layout.index(d) if d in layout else None for d in range(len(call.operands[0])))
    indices = [_broadcast(shape, block, first) for shape in call.operands[1:]]
    return call.axes(range(len(call.shape)), [source, *indices])


def _index_put(call: _OpShapes) -> OpAxes:
    layout, _, _ = _indexed_dims(call)
    free = {dim for dim in layout if dim is not None}
    *indices, values = call.operands[1:]
    labels = tuple(
        dim if dim is not None and size == call.shape[dim] else None
        for size, dim in zip(values, [*[None] * len(values), *layout][len(layout) :], strict=True)
    )
    return call.axes(free, [_own(call.shape, free), *(_own(s, ()) for s in indices), labels])


def _select_scatter(call: _OpShapes) -> OpAxes:
    others = tuple(dim for dim in range(len(call.shape)) if dim not in call.dims())
    return call.axes(others, [_own(call.shape, others), others])


def _matmul(call: _OpShapes) -> OpAxes:
    *batch, rows, columns = range(len(call.shape))
    added = [_broadcast(shape, call.shape) for shape in call.operands[:-2]]
    return call.axes(range(columns + 1), [*added, (*batch, rows, None), (*batch, None, columns)])


def _with_weights(call: _OpShapes) -> OpAxes:
    """A convolution or a layer norm, of whose operands only the first has the batch."""
    (source, *weights), is_norm = call.operands, call.step.name == "native_layer_norm"
    free = range(len(call.shape) - len(call.step.args[1]) if is_norm else 1)
    return call.axes(free, [_own(source, free), *(_own(shape, ()) for shape in weights)])


def _attention(call: _OpShapes) -> OpAxes:
    """By batch, and by head unless keys are shared between heads. Seeds and offsets stay whole."""
    query, key = call.operands[:2]
    free = range(2 if query[:2] == key[:2] else 1 if query[0] == key[0] else 0)

    operands = [_broadcast(shape[:-2], query[:-2]) + (None,) * 2 for shape in call.operands]
    results = [_own(shape, free if len(shape) >= 3 else ()) for shape in call.results]
    return call.axes(free, operands)._replace(results=results)


def _stacked(call: _OpShapes) -> OpAxes:
    new = call.step.option("dim") % len(call.shape)
    others = tuple(dim for dim in range(len(call.shape)) if dim != new)
    return call.axes(others, [others] * len(call.operands))


def _padded(call: _OpShapes) -> OpAxes:
    pads = enumerate(call.step.args[1])
    return _aligned(call, [len(call.shape) - 1 - at // 2 for at, pad in pads if pad])


def _unfolded(call: _OpShapes) -> OpAxes:
    source = call.operands[0]
    free = [dim for dim in range(len(source)) if dim != call.step.args[1] % len(source)]
    return call.axes(free, [_own(source, free)])


_GROUPS: dict[str | frozenset[str], Callable[[_OpShapes], OpAxes | None]] = {
    """clone copy fill where masked_fill complex alias detach lift_fresh_copy _conj _neg_view
    inductor_force_stride_order floor_divide""": _pointwise,
    "permute transpose t": _permuted,
    """sum nansum mean prod amax amin aminmax max min argmax argmin any all var var_mean std
    std_mean logsumexp linalg_vector_norm median kthvalue count_nonzero""": _reduced,
    """cumsum cumprod logcumsumexp cummax cummin sort topk _softmax _safe_softmax _log_softmax
    _softmax_backward_data _log_softmax_backward_data flip roll slice_scatter
    index_fill""": _along_dims,
    _SCATTERS_ALONG_DIM: _along_dims,
    "gather index_select": _looked_up,
    "embedding": _embedding,
    "index _unsafe_index": _index,
    _SCATTERS_BY_LIST: _index_put,
    "stack": _stacked,
    "select_scatter": _select_scatter,
    "mm bmm addmm baddbmm": _matmul,
    "constant_pad_nd": _padded,
    # A bitcast, which changes the last dimension if the types differ in width.
    "view": lambda call: _batched(call, len(call.shape) - (call.operands[0] != call.shape)),
    """tril triu reflection_pad2d replication_pad2d avg_pool2d avg_pool2d_backward
    _adaptive_avg_pool2d max_pool2d_with_indices
    max_pool2d_with_indices_backward""": lambda call: _batched(call, len(call.shape) - 2),
    "unfold": _unfolded,
    "convolution native_layer_norm": _with_weights,
    """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""": _attention,
}
_RULES = dict(rules.by_name(_GROUPS))
