"""A replay with its allowances as straight-line Python, for launches that repeat their sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...base.comparing import Band, Fit, all_inside
from ...trace.record import record
from ...trace.tape import Tape
from .codegen import generate
from .row_tiling import best_tiling
from .simplify import simplified

# Sizes that a site remembers, the oldest going first. Serving engines have a few dozen buckets.
SIGNATURES = 32
# On a CPU, the four or so float32 tensors that are alive at a time then fit in 1 MB of cache.
_TILE_ELEMENTS = 1 << 16

# From a launch's inputs, a band for each output, and flags that are true if the bands are void.
Bands = Callable[[Sequence[Any]], tuple[Sequence[Band], Sequence[Tensor]]]


class BandSlots(NamedTuple):
    """An output's band, by the slots of its tensors."""

    output: int
    relative: float
    slots: tuple[int, ...]  # the value, then the absolute part if there is one


class GeneratedCheck:
    """It holds no tensor but small CPU constants, and all it can do is pass a launch."""

    def __init__(self, reference: Tape, inputs: Sequence[Any], bands: Bands) -> None:
        outputs = [reference.values[slot] for slot in reference.outputs]
        self._expects = [(output.dtype, output.shape) for output in outputs]
        tape, forms, alarms = traced(bands, inputs)
        on_cpu = all(value.device.type == "cpu" for value in tape.values)
        tiling = best_tiling(tape, _TILE_ELEMENTS) if on_cpu else None
        self._tiled = [f for f in forms if tiling and tiling.spans(outputs[f.output].shape)]
        self._whole = [form for form in forms if form not in self._tiled]
        whole = (*_slots(self._whole), *alarms)
        self._handed_over = len(whole)
        self._tiling = tiling if self._tiled else None
        if tiling and self._tiled:
            tape, end = tiling.cut(tape, whole, _slots(self._tiled))
            self._end = generate(end, len(end.inputs))
        self._start = generate(tape, len(inputs))

    def passes(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit:
        if [(output.dtype, output.shape) for output in actual] != self._expects:
            return Fit.OUTSIDE
        made = self._start(*inputs)
        if self._tiling is None:
            return compare(self._whole, actual, made)
        whole = [actual[form.output] for form in self._whole]
        fit = compare(self._whole, whole, made[: self._handed_over])
        count, tiled = len(self._tiled), [actual[form.output] for form in self._tiled]
        for tile in self._tiling.tiles([*tiled, *made[self._handed_over :]]):
            if not (
                fit and (found := compare(self._tiled, tile[:count], self._end(*tile[count:])))
            ):
                return Fit.OUTSIDE
            fit = max(fit, found)
        return fit


def signature(inputs: Sequence[Any], with_offsets: bool) -> Hashable:
    """All that a reusable tape depends on. The count tells when two inputs are one tensor."""
    parts: list[Any] = []
    addresses = set()
    for given in inputs:
        if isinstance(given, Tensor):
            offset = with_offsets and given.storage_offset()
            parts += (given.shape, given.stride(), given.dtype, given.get_device(), offset)
            addresses.add(given.data_ptr())
        else:
            parts.append(repr(given))
    return len(addresses), *parts


def traced(
    bands: Bands, inputs: Sequence[Any], *, fold: bool = True
) -> tuple[Tape, list[BandSlots], tuple[int, ...]]:
    """The tape of `bands`, where its bands are, and the slots of its alarms."""
    places: list[tuple[float, int, int]] = []

    def flattened(*given: Any) -> list[Tensor]:
        found, alarms = bands(given)
        flat: list[Tensor] = []
        for value, relative, absolute in found:
            start = len(flat)
            flat += [value] if absolute is None else [value, absolute]
            places.append((relative, start, len(flat)))
        return [*flat, *alarms]

    tape = record(flattened, inputs)[1]
    if not tape.reusable:
        raise ValueError("other inputs may run other ops")
    errors = {start + 1 for _, start, end in places if end - start == 2}
    tape = simplified(tape, set(range(len(tape.outputs))) - errors, fold=fold)
    forms = [
        BandSlots(at, rel, tape.outputs[start:end]) for at, (rel, start, end) in enumerate(places)
    ]
    return tape, forms, tape.outputs[len(_slots(forms)) :]


def _slots(forms: Sequence[BandSlots]) -> tuple[int, ...]:
    return tuple(slot for form in forms for slot in form.slots)


def compare(forms: Sequence[BandSlots], actual: Sequence[Tensor], made: Sequence[Tensor]) -> Fit:
    """`made` has the tensors of each form in turn, and then alarms."""
    bands, at = [], 0
    for _, relative, slots in forms:
        bands.append(Band(made[at], relative, made[at + 1] if len(slots) == 2 else None))
        at += len(slots)
    return all_inside(actual, bands, made[at:])
