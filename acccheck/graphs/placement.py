"""Where a graph's inputs lay in memory when it was compiled. No guard keeps them there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.copies import description, has_memory, span, tensor_on
from .call import GraphCall


class InputPlacement:
    """Which inputs shared a storage at the real compilation, and at what offsets.

    AOTAutograd compiles differently for inputs that overlap. To repeat its compilation we must
    place the inputs as they were then, and a call that places them otherwise may itself be the bug.
    """

    def __init__(self, examples: Mapping[str, Any], *, static: bool, by_offset: bool) -> None:
        """`static` says that no size is symbolic; `by_offset`, that the graph can see offsets."""
        self._storages = _storages(examples)
        sharers = Counter(self._storages.values())
        self._offsets = {
            name: offset
            for name, storage in self._storages.items()
            if static
            and (by_offset or sharers[storage] > 1)
            and isinstance(offset := examples[name].storage_offset(), int)
        }

    def differs(self, call: GraphCall) -> bool:
        """Whether this call has inputs that newly share a storage, or lie at another offset."""
        now = _storages(call.arguments)
        pairs = {(now[name], self._storages.get(name, name)) for name in now}
        return len(pairs) > len(set(now.values())) or any(
            call.arguments[name].storage_offset() != offset
            for name, offset in self._offsets.items()
            if call.keeps_offsets
        )

    def stand_ins(self, call: GraphCall) -> dict[str, Any]:
        """Arguments to trace with: this call's sizes, placed as at the compilation, and no data."""
        groups: dict[object, list[str]] = {}
        for name in _storages(call.arguments):
            groups.setdefault(self._storages.get(name, name), []).append(name)
        values = dict(call.arguments)
        offsets = self._offsets if call.keeps_offsets else {}
        for names in groups.values():
            values |= _placed({name: values[name] for name in names}, offsets)
        return values


def _storages(values: Mapping[str, Any]) -> dict[str, int]:
    return {name: v.untyped_storage()._cdata for name, v in values.items() if has_memory(v)}


def _placed(tensors: Mapping[str, Tensor], offsets: Mapping[str, int]) -> dict[str, Tensor]:
    starts = {name: offsets.get(name, int(v.storage_offset())) for name, v in tensors.items()}
    size = max(
        max(v.untyped_storage().nbytes(), starts[name] * v.element_size() + span(v)[1] - span(v)[0])
        for name, v in tensors.items()
    )
    memory = torch.empty(size, dtype=torch.uint8, device=next(iter(tensors.values())).device)
    return {k: tensor_on(memory, offset=starts[k], **description(v)) for k, v in tensors.items()}
