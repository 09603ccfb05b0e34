"""Makes one size of a subject smaller, in its inputs and in the calls of its ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...plan.cropping import Crop, cropped, plain_copy
from ...plan.slicing import renumbered
from ...plan.subject import Subject


def sizes_of(subject: Subject) -> list[int]:
    """The distinct sizes of the inputs' dimensions, the largest first."""
    tensors = [value for value in subject.values.values() if isinstance(value, Tensor)]
    return sorted({size for tensor in tensors for size in tensor.shape if size > 1}, reverse=True)


def resized(subject: Subject, old: int, new: int, start: int = 0) -> Iterator[Subject]:
    """Yields guesses at the subject with size `old` cut to `new` elements, from `start` on.

    A number in an op's call may or may not mean that size. The caller takes the first guess that
    eager can run.
    """
    cut = Crop(old, new, start)
    values = {name: _cropped(value, cut) for name, value in subject.values.items()}
    guesses = (
        tuple(renumbered(op, old, new, multiples=multiples) for op in subject.spec.ops)
        for multiples in (False, True)
    )
    for ops in dict.fromkeys([*guesses, subject.spec.ops]):
        yield Subject(dataclasses.replace(subject.spec, ops=ops), values)


def contiguous(subject: Subject, names: list[str]) -> Subject:
    """The subject with a contiguous copy in place of each of these inputs."""
    plain = {name: plain_copy(subject.values[name]) for name in names}
    return Subject(subject.spec, subject.values | plain)


def _cropped(value: Any, cut: Crop) -> Any:
    if not isinstance(value, Tensor):
        return cut.new if type(value) is int and value == cut.old else value
    dims = {dim: 1 for dim, size in enumerate(value.shape) if size == cut.old}
    return cropped(value, dims, cut, is_index=_may_index(value, cut.old))


def _may_index(tensor: Tensor, size: int) -> bool:
    if tensor.dtype not in (torch.int32, torch.int64) or not tensor.numel():
        return False
    return bool(tensor.min() >= 0 and size // 2 <= tensor.max() < size)
