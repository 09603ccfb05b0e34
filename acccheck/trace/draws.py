"""Writes eager's random ops in terms of the few kinds of number that compiled code draws.

Inductor never draws a dropout mask. It draws uniform numbers and compares them with `p`. With
dropout written in the same way, eager can be given the compiled run's numbers, and the comparison
and the scaling are still eager's own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from . import ops

UNIFORM, NORMAL, INTEGER = "rand", "randn", "randint"
KINDS = (UNIFORM, NORMAL, INTEGER)


class Drawer(Protocol):
    def __call__(self, kind: str, like: Tensor, /, **scalars: Any) -> Tensor:
        """Numbers of this kind, with the shape, layout and device of `like`."""


def in_plain_ops(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], draw: Drawer
) -> Any | None:
    """The result of a random op, computed from `draw`. None for an op that is not known here."""

    def given(name: str) -> Any:
        return ops.argument(op, args, kwargs, name)

    name = ops.base_name(op)
    if given("out") is not None:
        return None
    if name == "native_dropout":
        mask = _kept(args[0], args[1], draw)
        return args[0] * mask * (1 / (1 - args[1]) if args[1] < 1 else 0.0), mask
    if name == "bernoulli":
        p, like = given("p"), args[0]
        if isinstance(p, (int, float)):
            mask = _kept(like, 1 - p, draw)
        else:
            flat = torch.empty(like.shape, device=like.device)
            mask = draw(UNIFORM, flat) < (like if p is None else p)
        return like.copy_(mask) if op._schema.is_mutable else mask.to(like.dtype)
    if name.removesuffix("_like") not in KINDS:
        return None
    options = {key: given(key) for key in ("dtype", "device")}
    if name.endswith("_like"):
        layout = given("memory_format") or torch.preserve_format
        like = torch.empty_like(args[0], memory_format=layout, **options)
    else:
        options["dtype"] = options["dtype"] or (torch.int64 if name == INTEGER else None)
        like = torch.empty(given("size"), **options)
    if like.is_complex() or isinstance(given("high"), Tensor):
        return None
    bounds = {"low": given("low") or 0, "high": given("high")} if INTEGER in name else {}
    return draw(name.removesuffix("_like"), like, **bounds).to(like.dtype)


def _kept(like: Tensor, dropped: float, draw: Drawer) -> Tensor:
    return draw(UNIFORM, like, threshold=dropped, dtype=like.dtype) > dropped
