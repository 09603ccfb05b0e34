"""Notices writes to a call's inputs and outputs between its forward and its backward.

A write through `.data` or `.numpy()` bumps no version counter, so autograd lets it pass, and the
compiled backward reads the new values. The eager run that it is compared with repeats the forward
and never sees that write. The two may then differ with no bug anywhere.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from ..base.comparing import pieces
from ..base.copies import has_memory, span
from ..base.isolation import unobserved
from ..trace.subclasses import flattened


class WriteWatch:
    """Holds a checksum of each labelled tensor, and keeps none of them alive."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        with unobserved():
            self._watched = {k: _Watched(v) for k, v in flattened(values).items() if has_memory(v)}

    def changed(self) -> list[str]:
        with unobserved():
            return [label for label, watched in self._watched.items() if watched.has_changed()]


class WeakTensors:
    """Some values by name, of which the tensors are held weakly and with their versions."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        with torch._C.DisableTorchFunction():
            self._values = {
                name: (TensorWeakRef(value), _state(value)) if isinstance(value, Tensor) else value
                for name, value in values.items()
            }

    def is_unchanged(self) -> bool:
        """Whether autograd has seen no write to any of those that are still alive."""
        with torch._C.DisableTorchFunction():
            pairs = [(own[0](), own[1]) for own in self._values.values() if type(own) is tuple]
            return all(tensor is None or _state(tensor) == state for tensor, state in pairs)

    def if_unchanged(self) -> dict[str, Any] | None:
        """The values, if all are alive and none has been written to."""
        alive = {k: v[0]() if type(v) is tuple else v for k, v in self._values.items()}
        is_whole = all(alive[k] is not None for k, v in self._values.items() if v is not None)
        return alive if is_whole and self.is_unchanged() else None


def _state(tensor: Tensor) -> tuple[int, int]:
    """FSDP frees a parameter by shrinking its storage, which bumps no version."""
    size = tensor.untyped_storage().nbytes() if torch._C._has_storage(tensor) else 0
    return 0 if tensor.is_inference() else tensor._version, size


class _Watched:
    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._tensor, self._storage = TensorWeakRef(tensor), weakref.ref(storage)
        self._span = span(tensor)
        self._checksum = _checksum(storage, *self._span)

    def has_changed(self) -> bool:
        tensor, storage = self._tensor(), self._storage()
        if tensor is not None and (tensor.untyped_storage(), span(tensor)) != (storage, self._span):
            return True  # as after `tensor.data = other`
        # No backward can read memory that has been freed.
        return storage is not None and _checksum(storage, *self._span) != self._checksum


def _checksum(storage: torch.UntypedStorage, start: int, end: int) -> list[int]:
    """Each word is weighted by its place, since a plain sum misses a shuffle or a negation."""
    if not start < end <= storage.nbytes():  # FSDP shrinks the storage of an unused parameter
        return []
    word = torch.uint8 if start % 4 or end % 4 else torch.int32
    words = torch.empty(0, dtype=word, device=storage.device)
    words.set_(storage, start // word.itemsize, ((end - start) // word.itemsize,), (1,))  # type: ignore[call-overload]
    parts = [part for (part,) in pieces(words)]
    weights = torch.arange(1, len(parts[0]) + 1, device=words.device) ** 3
    return torch.stack([(part * weights[: len(part)]).sum() for part in parts]).tolist()
