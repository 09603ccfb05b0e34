"""A subject with one of its sizes made smaller, wherever that size stands."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .memory import dense_order, inverse
from .subject import Subject


def sizes_of(subject: Subject) -> list[int]:
    """The largest first."""
    tensors = [value for value in subject.values.values() if isinstance(value, Tensor)]
    return sorted({size for tensor in tensors for size in tensor.shape if size > 1}, reverse=True)


def resized(subject: Subject, old: int, new: int, start: int = 0) -> Iterator[Subject]:
    """Keeps `new` elements from `start` on. Numbers in the ops may or may not be that size.

    So there are several guesses, of which eager will run few.
    """
    values = {name: _cropped(value, old, new, start) for name, value in subject.values.items()}
    guesses = (
        tuple(
            dataclasses.replace(op, call=_renumbered(op.call, old, new, multiples))
            for op in subject.recipe.ops
        )
        for multiples in (False, True)
    )
    for ops in dict.fromkeys([*guesses, subject.recipe.ops]):
        yield Subject(dataclasses.replace(subject.recipe, ops=ops), values)


def contiguous(subject: Subject, names: list[str]) -> Subject:
    """These inputs get plain memory of their own."""
    plain = {name: _plain(subject.values[name]) for name in names}
    return Subject(subject.recipe, subject.values | plain)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)


def _cropped(value: Any, old: int, new: int, start: int) -> Any:
    if not isinstance(value, Tensor):
        return new if type(value) is int and value == old else value
    order, part = dense_order(value), value
    for dim in (dim for dim, size in enumerate(value.shape) if size == old):
        part = part.narrow(dim, start, new)
    if _may_index(value, old):
        # A permutation must stay one: eager too is free to order writes to one place.
        distinct = len(value.unique()) == value.numel() and part.numel() <= new
        part = part.flatten().argsort().argsort().view_as(part) if distinct else part % new
        part = part.to(value.dtype)
    if part is value or order is None or value.is_neg() or value.is_conj():
        return part
    return _plain(part.permute(order)).permute(inverse(order))


def _may_index(tensor: Tensor, size: int) -> bool:
    if tensor.dtype not in (torch.int32, torch.int64) or not tensor.numel():
        return False
    return bool(tensor.min() >= 0 and size // 2 <= tensor.max() < size)


def _renumbered(call: str, old: int, new: int, multiples: bool) -> str:
    """Only in lists, and as the first argument: elsewhere a number is rarely a size."""
    tree = ast.parse(call)
    for node in ast.walk(tree):
        items = node.elts if isinstance(node, (ast.List, ast.Tuple)) else []
        if isinstance(node, ast.Call):
            shaping = getattr(node.func, "attr", "") in ("view", "reshape", "expand")
            items = node.args if shaping else node.args[:1]
        for item in items:
            match item:
                case ast.Constant(value=int(size)) if size == old or (multiples and not size % old):
                    item.value = size // old * new if size else size
    return ast.unparse(tree)
