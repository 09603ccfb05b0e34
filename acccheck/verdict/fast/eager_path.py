"""The fast path of a site whose kernel matches eager itself: a plain run, with nothing recorded."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ...base.comparing import Band, Fit, all_inside
from ...base.interrupts import ignoring
from ...trace.record import Reference, record
from ...trace.tape import Tape
from ..replay import FAILURES
from .generated import SIGNATURES, GeneratedCheck, signature

# A program saves about half of a small replay, and costs many to make: it is for sizes that stay.
_SIGHTINGS = 4
# Nothing bounds the memory of a plain run, so it is not for launches that have grown this much.
_GROWTH, _SMALL_ELEMENTS = 2, 1 << 20


class EagerPath:
    """Nothing here can fail a launch."""

    def __init__(
        self,
        reference: Reference,
        tape: Tape,
        inputs: Sequence[Any],
        band: Callable[[int, Tensor], Band],
    ) -> None:
        """`band` gives the allowance round eager's value of an output."""
        self._reference, self._band = reference, band
        self._reusable, self._offsets_matter = tape.reusable, tape.reads_past_views
        outputs = sum(tape.values[slot].numel for slot in tape.outputs)
        self._most_elements = max(_GROWTH * (_elements(inputs) + outputs), _SMALL_ELEMENTS)
        self._sightings: dict[Hashable, int] = {}
        self._programs: dict[Hashable, GeneratedCheck] = {}
        if self._reusable:  # most sites only ever see their first sizes
            self._sightings[signature(inputs, self._offsets_matter)] = _SIGHTINGS - 1

    def passes(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit:
        sizes = signature(inputs, self._offsets_matter) if self._reusable else None
        if program := self._programs.get(sizes):
            # The plain replay will tell whether an error is the reference's.
            with ignoring(*FAILURES):
                return program.passes(inputs, actual)
            return Fit.OUTSIDE
        if _elements(inputs) + _elements(actual) > self._most_elements:
            return Fit.OUTSIDE
        if self._reusable and self._count(sizes) == _SIGHTINGS:
            with ignoring(*FAILURES):
                self._prepare(sizes, inputs)
        return self.passes_eagerly(inputs, actual)

    def passes_eagerly(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit:
        """By the reference itself, which may depend on autograd and autocast."""
        bands, _ = self._bands(inputs)
        if [band.value.dtype for band in bands] != [output.dtype for output in actual]:
            return Fit.OUTSIDE
        return all_inside(actual, bands)

    def _bands(self, inputs: Sequence[Any]) -> tuple[list[Band], tuple[()]]:
        return [self._band(at, value) for at, value in enumerate(self._reference(*inputs))], ()

    def _count(self, sizes: Hashable) -> int:
        count = self._sightings[sizes] = self._sightings.get(sizes, 0) + 1
        if len(self._sightings) > SIGNATURES:
            oldest = next(iter(self._sightings))
            del self._sightings[oldest]
            self._programs.pop(oldest, None)
        return count

    def _prepare(self, sizes: Hashable, inputs: Sequence[Any]) -> None:
        tape = record(self._reference, inputs)[1]
        if self._offsets_matter or not tape.reads_past_views:
            self._programs[sizes] = GeneratedCheck(tape, inputs, self._bands)


def _elements(values: Sequence[Any]) -> int:
    return sum(value.numel() for value in values if isinstance(value, Tensor))
