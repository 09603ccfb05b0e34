"""The values that unfinished checks will need, copied only when a launch is about to hit them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..base.copies import copy_of, copy_values, has_memory, overlap, storage_key
from ..plan import Variable


@dataclass(slots=True)
class SavedInput:
    variable: Variable
    value: Any
    storage: int | None  # None once it is a copy, or if it has no memory to lose
    overwriter: str = ""


class SavedInputs:
    def __init__(self) -> None:
        self._by_owner: defaultdict[object, list[SavedInput]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._by_owner)

    def keep(self, owner: object, variable: Variable, value: Any) -> None:
        storage = storage_key(value) if has_memory(value) else None
        self._by_owner[owner].append(SavedInput(variable, value, storage))

    def peek(self, owner: object) -> list[SavedInput]:
        return self._by_owner.get(owner, [])

    def release(self, owner: object) -> list[SavedInput]:
        return self._by_owner.pop(owner, [])

    def protect(self, written: Iterable[Any], writer: str) -> None:
        """Aliasing is judged by address, as views and the user's inputs may alias in any way."""
        if not self._by_owner:
            return
        by_storage: defaultdict[int | None, list[SavedInput]] = defaultdict(list)
        for kept in self._by_owner.values():
            for item in kept:
                by_storage[item.storage].append(item)
        for tensor in filter(has_memory, written):
            group = by_storage.get(key := storage_key(tensor), [])
            if any(_is_hit(item, tensor) for item in group):
                _copy(by_storage.pop(key), tensor, writer)


def _is_hit(item: SavedInput, written: torch.Tensor) -> bool:
    variable = item.variable
    return not variable.fresh and (variable.whole_storage or overlap(item.value, written))


def _copy(group: list[SavedInput], written: torch.Tensor, writer: str) -> None:
    """All at once, so that the copies alias as the originals do."""
    margin = None if any(item.variable.whole_storage for item in group) else 0
    values = [item.value for item in group]
    alone = len(values) == 1 and margin == 0
    copies = [copy_of(values[0])] if alone else copy_values(values, margin=margin)
    for item, copy in zip(group, copies, strict=True):
        item.overwriter = writer if _is_hit(item, written) else ""
        item.value, item.storage = copy, None
