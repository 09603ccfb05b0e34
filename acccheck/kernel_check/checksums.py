"""Checksums of the values that wait in memory for a later launch.

A kernel checked against what it read passes even if what it read was clobbered. The checksums finds
the launch that did the clobbering.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..base.copies import has_memory, raw_bytes, span, storage_key
from ..plan import LaunchStep

# After a launch, this much is verified besides its own arguments: all the waiting values of a
# small graph, and in a large one those nearest to its outputs, where a stray store lands.
_NEIGHBOURS, _NEIGHBOUR_BYTES = 16, 2**24


@dataclass(frozen=True)
class Clobbered:
    """A value that changed while it waited."""

    content: str
    maker: int | None  # None for an input of the graph
    # The steps that ran since it was last seen intact.
    suspects: range


@dataclass(slots=True)
class _Entry:
    content: str
    memory: torch.Tensor
    checksum: torch.Tensor
    maker: int | None
    intact_before: int  # the step
    last_read: int


class BufferChecksums:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._own: list[_Entry] = []
        self._outputs: list[int] = []

    def before(self, index: int, step: LaunchStep, arguments: Sequence[Any]) -> list[Clobbered]:
        known = [self._entries[name] for _, name, _ in step.reads if name in self._entries]
        found = self._verify([entry for entry in known if entry.intact_before < index], index)
        for position, content, last_read in step.reads:
            if content not in self._entries:
                self._enter(content, arguments[position], None, index, last_read)
        updated = [t for i in step.updated if has_memory(t := arguments[i])]
        fresh = [t for i in step.fresh if has_memory(t := arguments[i])]
        # A mutation is meant to show through every alias. A fresh output is not meant to have any.
        mutated, filled = set(map(storage_key, updated)), set(map(storage_key, fresh))
        self._drop(e for e in self._entries.values() if storage_key(e.memory) in mutated)
        read = {content for _, content, _ in step.reads}
        self._own = [
            entry
            for entry in self._entries.values()
            if entry.content in read or storage_key(entry.memory) in filled
        ]
        self._outputs = [tensor.data_ptr() for tensor in (*updated, *fresh)]
        return found

    def after(self, index: int) -> list[Clobbered]:
        found = self._verify([*self._own, *self._neighbours()], index + 1)
        self._own = []
        self._drop(entry for entry in self._entries.values() if entry.last_read <= index)
        return found

    def record(self, index: int, step: LaunchStep, results: Sequence[Any]) -> None:
        for position, content, last_read in step.makes:
            self._enter(content, results[position], index, index + 1, last_read)

    def _neighbours(self) -> list[_Entry]:
        def distance(entry: _Entry) -> int:
            return min(abs(entry.memory.data_ptr() - output) for output in self._outputs)

        own = {entry.content for entry in self._own}
        small = (
            entry
            for entry in self._entries.values()
            if entry.content not in own and len(entry.memory) <= _NEIGHBOUR_BYTES // _NEIGHBOURS
        )
        return heapq.nsmallest(_NEIGHBOURS, small, key=distance) if self._outputs else []

    def _enter(self, content: str, value: Any, maker: int | None, step: int, last: int) -> None:
        if has_memory(value) and value.numel():
            memory = raw_bytes(value, *span(value))
            self._entries[content] = _Entry(content, memory, _checksum(memory), maker, step, last)

    def _verify(self, entries: Sequence[_Entry], step: int) -> list[Clobbered]:
        """`step` is the next to run."""
        if not entries:
            return []
        sums = [own for entry in entries for own in (entry.checksum, _checksum(entry.memory))]
        device = next((own.device for own in sums if not own.is_cpu), "cpu")
        numbers = torch.stack([own.to(device) for own in sums]).tolist()
        found = []
        for entry, then, now in zip(entries, numbers[::2], numbers[1::2], strict=True):
            if now != then:
                suspects = range(entry.intact_before, step)
                found.append(Clobbered(entry.content, entry.maker, suspects))
                entry.checksum = _checksum(entry.memory)
            entry.intact_before = step
        return found

    def _drop(self, entries: Iterable[_Entry]) -> None:
        for entry in list(entries):
            del self._entries[entry.content]


def _checksum(memory: torch.Tensor) -> torch.Tensor:
    """A wrapping sum of the widest words that fit: one pass, and no temporary."""
    for word in (torch.int64, torch.int32, torch.int16):
        if len(memory) % word.itemsize == 0 and memory.storage_offset() % word.itemsize == 0:
            return memory.view(word).sum(dtype=word)
    return memory.sum(dtype=torch.uint8)
