"""A few numbers that stand for a tensor, enough to tell equal from near, and near from far.

A checksum of the bytes tells whether two tensors are equal. For their distance, each is projected
on the same random directions. A projection is linear, so the difference of two tensors'
projections is the projection of their difference, and its length is about that of the difference.
That holds whatever the tensors are, where sums or norms would miss a permutation.
"""

from __future__ import annotations

import functools
import math
import zlib
from typing import Any

import numpy
import torch
from torch import Tensor

from ..base.comparing import plain
from ..base.devices import has_float64

# A digest is a dict for a tensor with elements, a float for a float, and otherwise text.
Digest = Any

# With this many directions, a distance is nearly always right to within a factor of two.
_DIRECTIONS, _SAMPLES = 32, 8
# A direction's entry is the product of three random signs, for an element's piece, row and column.
# So a projection is one matmul for each piece, and no direction is ever stored.
_ROWS, _COLUMNS = 2048, 256
_LARGEST = 1e150  # its square is finite


def digest(tensor: Tensor, suffix: str = "") -> Digest:
    """Of a plain tensor, with all modes off. `suffix` goes after its dtype and shape."""
    if tensor.is_nested or tensor.is_quantized or _is_batched(tensor):
        return f"a tensor{suffix}"
    device = "" if tensor.is_cpu else f" on {tensor.device}"
    form = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}{device}{suffix}"
    is_dense = tensor.layout == torch.strided
    if tensor.is_meta or not tensor.numel() or (is_dense and not tensor.untyped_storage().nbytes()):
        return form
    flat = plain(Tensor.detach(tensor).resolve_neg()).as_subclass(Tensor).flatten()
    flat = flat if has_float64(flat.device) else flat.cpu()
    checksum, extremes = 0, 0
    sums = torch.zeros(_DIRECTIONS + 1, dtype=torch.float64, device=flat.device)
    for number, piece in enumerate(flat.split(_ROWS * _COLUMNS)):
        own = piece.clone(memory_format=torch.contiguous_format).cpu()
        checksum = zlib.crc32(own.view(torch.uint8).numpy(), checksum)
        wide = piece.double()
        if piece.is_floating_point():
            # A NaN, an infinity or a mask's fill value would drown the rest, so only their places
            # and signs are kept.
            limit = min(torch.finfo(piece.dtype).max / 2, _LARGEST)
            if not (is_ordinary := wide.abs() < limit).all():
                kinds = (wide.nan_to_num(0.0).sign() + 2).masked_fill(is_ordinary, 0)
                extremes = zlib.crc32(kinds.byte().cpu().numpy(), extremes + number + 1)
                wide = wide.where(is_ordinary, 0)
        sums[:-1] += _projections(wide, number)
        sums[-1] += wide.dot(wide)
    *projections, squares = sums.tolist()
    step = math.ceil(len(flat) / _SAMPLES)
    return {
        "form": form,
        "strides": list(tensor.stride()) if is_dense else [],
        "is_whole": not flat.is_floating_point(),
        "is_half": tensor.is_floating_point() and tensor.itemsize <= 2,
        "checksum": checksum,
        "extremes": extremes,
        "norm": math.sqrt(squares),
        "projections": [float(f"{value:.9g}") for value in projections],
        "step": step,
        "samples": [float(f"{value:.9g}") for value in flat[::step].tolist()],
    }


def _is_batched(tensor: Tensor) -> bool:
    """Under `vmap` or `torch.func.grad`, a tensor has no memory of its own."""
    return tensor.layout == torch.strided and not torch._C._has_storage(tensor)


def _projections(piece: Tensor, number: int) -> Tensor:
    rows = torch.nn.functional.pad(piece, (0, -len(piece) % _COLUMNS)).view(-1, _COLUMNS)
    signs = _signs(0, _COLUMNS + _ROWS, piece.device)
    by_row = rows @ signs[:_COLUMNS] * signs[_COLUMNS : _COLUMNS + len(rows)]
    return by_row.sum(0) * _signs(number + 1, 1, piece.device)[0]


@functools.lru_cache(maxsize=1024)
def _signs(seed: int, count: int, device: torch.device) -> Tensor:
    bits = numpy.random.default_rng(seed).integers(2, size=(count, _DIRECTIONS))
    return torch.from_numpy(2.0 * bits - 1).to(device)


def is_tensor(digest: Digest) -> bool:
    return isinstance(digest, dict)


def is_same(first: Digest, second: Digest) -> bool:
    if is_tensor(first) and is_tensor(second):
        return all(first[key] == second[key] for key in ("form", "checksum"))
    return repr(first) == repr(second)  # a NaN is the same as a NaN


def size(digest: Digest) -> float:
    """The norm of a tensor or a float, and else 0."""
    if isinstance(digest, float):
        return abs(digest) if math.isfinite(digest) else 0.0
    return digest["norm"] if is_tensor(digest) else 0.0


def distance(got: Digest, wanted: Digest) -> float | None:
    """About the relative RMS difference. None if they differ in more than their numbers."""
    if is_same(got, wanted):
        return 0.0
    if isinstance(got, float) and isinstance(wanted, float):
        gap = abs(got - wanted)
    elif is_tensor(got) and is_tensor(wanted) and got["form"] == wanted["form"]:
        if got["extremes"] != wanted["extremes"]:
            return math.inf
        gap = math.dist(got["projections"], wanted["projections"]) / math.sqrt(_DIRECTIONS)
    else:
        return None
    return gap / (max(size(got), size(wanted)) or 1) if math.isfinite(gap) else math.inf


def describe(got: Digest, wanted: Digest) -> str:
    """How they differ, to follow the path in a sentence."""
    if not (is_tensor(got) and is_tensor(wanted) and got["form"] == wanted["form"]):
        return f"is {_short(got)}, and {_short(wanted)} in eager"
    pairs = enumerate(zip(got["samples"], wanted["samples"], strict=True))
    samples = [
        f"flat index {at * got['step']}: actual={own:.9g}, expected={eagers:.9g}"
        for at, (own, eagers) in pairs
        if not is_same(own, eagers)
    ]
    norms = f"norm: actual={got['norm']:.9g}, expected={wanted['norm']:.9g}"
    amount = f"by about {distance(got, wanted):.1e}"
    if got["extremes"] != wanted["extremes"]:
        amount = "in where it is not finite"
    return f"({got['form']}) differs {amount}. Sample values: [{'; '.join(samples[:3]) or norms}]"


def is_zeros(digest: Digest) -> bool:
    return is_tensor(digest) and not (digest["norm"] or digest["extremes"])


def _short(digest: Digest) -> str:
    if is_tensor(digest):
        return f"{digest['form']}{' of zeros' * is_zeros(digest)}"
    return f"{'missing' if digest is None else digest!s:.200}"
