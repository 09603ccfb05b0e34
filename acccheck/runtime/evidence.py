"""One run of a unit, and what can be learned from it besides the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..copies import copy_values, has_memory, span
from ..reference.memory import poison, takes_nan
from ..snapshot import MARGIN, Snapshot
from .check import Arguments, Check
from .keeper import Kept

# A larger launch is not copied for a second try; the next real one has the other filler.
_MOST_BYTES_TO_REPEAT = 256 << 20


@dataclass(slots=True)
class Evidence:
    check: Check
    invocation: int
    kept: Sequence[Kept]
    arguments: Arguments  # as before the launch, but for what the fresh outputs hold
    inputs: Sequence[Any]  # of the reference
    actual: Sequence[torch.Tensor]
    filler: int = 1  # what its integer outputs were poisoned with

    def snapshot(self, expected: Sequence[torch.Tensor] = ()) -> Snapshot:
        arguments = self._copied(device="cpu")
        for item in self.kept:
            if item.variable.fresh:
                poison(arguments[item.variable.name])
        return Snapshot(
            self.check.accused.name,
            self.invocation,
            arguments,
            tuple(self.actual),
            tuple(expected),
            whole_storage=self._whole_storage,
            on_cpu=frozenset(
                name for name, v in self.arguments.items() if torch.is_tensor(v) and v.is_cpu
            ),
        )

    def size_disagreements(self) -> list[str]:
        """Where a size worked out from the tensors is not the number that the wrapper had."""
        return [
            f"{symbol} is {self.arguments[symbol]} in the wrapper, but {recipe} is {size}"
            for (symbol, recipe), size in zip(
                self.check.unit.recipes, self.check.sizes(self.arguments).values(), strict=True
            )
            if size != self.arguments[symbol]
        ]

    def overwritten_inputs(self) -> list[str]:
        """Inputs that another launch changed before this one read them."""
        own = {station.name for station in self.check.stations}
        return [
            f"{item.variable.name} was overwritten by {item.overwriter} before it was read"
            for item in self.kept
            if item.variable.early and item.overwriter and item.overwriter not in own
        ]

    def repeats(self) -> bool:
        """Whether a second launch on copies of the same inputs gives the same bits."""
        again = self.check.launch(self._copied(), self.filler)
        return all(torch.equal(_bits(a), _bits(b)) for a, b in zip(self.actual, again, strict=True))

    def with_other_filler(self) -> Evidence | None:
        """A second launch, if it differs in an output whose poison may have been right."""
        fresh = [item.value for item in self.kept if item.variable.fresh]
        tensors = filter(has_memory, self.arguments.values())
        size = sum(end - start for start, end in map(span, tensors))
        if all(map(takes_nan, fresh)) or size > _MOST_BYTES_TO_REPEAT:
            return None
        again = self.check.launch(self._copied(), 1 - self.filler)
        if all(takes_nan(a) or torch.equal(a, b) for a, b in zip(self.actual, again, strict=True)):
            return None
        return replace(self, actual=again, filler=1 - self.filler)

    @property
    def _whole_storage(self) -> bool:
        return any(item.variable.whole_storage for item in self.kept)

    def _copied(self, device: str | None = None) -> Arguments:
        margin = None if self._whole_storage else MARGIN
        values = copy_values(list(self.arguments.values()), device=device, margin=margin)
        return dict(zip(self.arguments, values, strict=True))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.resolve_conj().resolve_neg().flatten()
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
