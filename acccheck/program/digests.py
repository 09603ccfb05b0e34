"""A few numbers that stand for a tensor, enough to tell equal from near, and near from far."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from ..base.comparing import plain
from ..base.contents import contents, fact
from ..trace.subclasses import flattened

# A digest is a dict for a tensor, a float for a float, and otherwise text.
Digest = Any

_SAMPLES = 16
# Elements are summed by their position modulo this prime, so that a permutation shows.
_COLUMNS = 13
_PIECE = _COLUMNS << 16
_LONGEST_TEXT = 2000


def digests(roots: Mapping[str, Any]) -> tuple[dict[str, Digest], dict[str, Tensor]]:
    """Of all that the roots reach, by path. Also gives the tensors that require grad."""
    found: dict[str, Digest] = {}
    tracked: dict[str, Tensor] = {}
    seen = set()
    for path, value in contents(roots, into_code=True):
        if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
            value = torch.from_numpy(value.copy())
        elif isinstance(value, Tensor) and id(value) in seen:
            found[path] = "a tensor that has come before"
            continue
        if isinstance(value, Tensor):
            seen.add(id(value))
            tracked |= {path: value} if value.requires_grad else {}
            found |= of_tensor(path, value)
            if torch.autograd.forward_ad._current_level >= 0:
                tangent = torch.autograd.forward_ad.unpack_dual(value).tangent
                label = f"the tangent of {path}"
                found |= {label: "None"} if tangent is None else of_tensor(label, tangent)
        elif isinstance(value, (float, numpy.floating)):
            found[path] = float(value)
        elif (
            text := fact(value.item() if isinstance(value, numpy.generic) else value)
        ) is not None:
            found[path] = str(text)[:_LONGEST_TEXT]
    return found, tracked


def of_tensor(path: str, tensor: Tensor) -> dict[str, Digest]:
    """A subclass gives one for each of its plain tensors."""
    tracks = ", which requires grad" if tensor.requires_grad else ""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        parts = flattened({path: tensor})
        return {name: _digest(part, tracks) for name, part in parts.items()}


def _digest(tensor: Tensor, tracks: str) -> Digest:
    if tensor.is_nested or tensor.is_quantized or not torch._C._has_storage(tensor):
        return f"a tensor{tracks}"  # as under `vmap`
    form = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}{tracks}"
    if tensor.is_meta or not (tensor.numel() and tensor.untyped_storage().nbytes()):
        return form
    flat = plain(torch.Tensor.detach(tensor).as_subclass(Tensor).resolve_neg()).flatten()
    sums = torch.zeros(_COLUMNS + 2, dtype=torch.float64, device=flat.device)
    for piece in flat.split(_PIECE):
        wide = piece.double()
        sums[-1] += wide.isfinite().logical_not().sum()
        wide = torch.nn.functional.pad(wide.nan_to_num(0, 0, 0), (0, -len(wide) % _COLUMNS))
        sums[:_COLUMNS] += wide.view(-1, _COLUMNS).sum(0)
        sums[-2] += wide.square().sum()
    step = math.ceil(len(flat) / _SAMPLES)
    *columns, squares, not_finite = sums.tolist()
    return {
        "form": form,
        "unit": torch.finfo(flat.dtype).eps if flat.is_floating_point() else 0,
        "norm": math.sqrt(squares),
        "not_finite": not_finite,
        "sums": columns,
        "step": step,
        "samples": flat[::step].tolist(),
    }


def is_same(first: Digest, second: Digest) -> bool:
    return first == second or repr(first) == repr(second)  # a NaN is the same as a NaN


def distance(got: Digest, wanted: Digest) -> float | None:
    """About the relative RMS difference. None if they differ in more than their numbers."""
    if isinstance(got, float) and isinstance(wanted, float):
        gap = abs(got - wanted) / (max(abs(got), abs(wanted)) or 1)
    elif isinstance(got, dict) and isinstance(wanted, dict) and got["form"] == wanted["form"]:
        # Errors of one sign add up in a sum as the values themselves do.
        size = max(own["norm"] + math.hypot(*own["sums"]) for own in (got, wanted))
        pairs = zip(*([own["norm"], *own["sums"]] for own in (got, wanted)), strict=True)
        gap = math.hypot(*(a - b for a, b in pairs)) / (size or 1)
        gap = gap if got["not_finite"] == wanted["not_finite"] else math.inf
    else:
        return None
    return math.inf if math.isnan(gap) else gap


def describe(got: Digest, wanted: Digest) -> str:
    """How they differ, to follow the path in a sentence."""
    if not (isinstance(got, dict) and isinstance(wanted, dict) and got["form"] == wanted["form"]):
        return f"is {_short(got)}, and {_short(wanted)} in eager"
    pairs = enumerate(zip(got["samples"], wanted["samples"], strict=True))
    samples = [
        f"flat index {at * got['step']}: actual={own:.9g}, expected={eagers:.9g}"
        for at, (own, eagers) in pairs
        if not is_same(own, eagers)
    ]
    norms = f"norm: actual={got['norm']:.9g}, expected={wanted['norm']:.9g}"
    shown = "; ".join(samples[:3]) or norms
    return f"({got['form']}) differs by about {distance(got, wanted):.1e}. Sample values: [{shown}]"


def _short(digest: Digest) -> str:
    text = "missing" if digest is None else digest["form"] if isinstance(digest, dict) else digest
    return f"{text!s:.200}"
