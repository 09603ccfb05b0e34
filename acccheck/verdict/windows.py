"""The last rule of the decision, applied to small windows round the suspects.

A float64 replay with rounding noise costs a hundred times the kernel, and a failure takes from 7 to
193 of them. So each is made only of what one window of an output depends on: a few rows, or a few
columns for a sum over rows. The worst window comes first, and one sure element settles an output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import plain
from ..trace.ops import OpKind
from ..trace.tape import SCALARS, RoundingPoint, Tape
from . import roundings
from .cutting.partition import Operands, Partition, Tile
from .envelope import EnvelopeSampler, bytes_needed
from .metrics import WrongElements, gaps, relative_error
from .scale import scaled_outputs

# Elements in a window. Below these, a replay's time is that of dispatching its ops.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 15, 1 << 20
# After an output has failed, this many more windows are tried, to count its wrong elements.
_COUNTED_WINDOWS = 4


class Unsampled(Exception):
    """Why the suspects could not be tried."""


class Suspects(NamedTuple):
    masks: Mapping[int, Tensor]  # of each output's `plain` elements
    far: Mapping[int, Tensor]  # those that are far beyond the estimate, where that is reliable
    roundings: frozenset[RoundingPoint]  # the 16-bit roundings that the kernel seems to make


@dataclass(frozen=True)
class Window:
    """Boxes of some of a launch's outputs, with the tape and the inputs that give them."""

    tape: Tape
    inputs: Sequence[Any]
    actual: list[Tensor]
    eager: list[Tensor]
    outputs: tuple[int, ...]  # for each of its outputs, the position among the launch's
    boxes: tuple[Box, ...]
    origins: Mapping[
        RoundingPoint, RoundingPoint
    ]  # for each rounding of its tape, that of the launch's

    def own_roundings(self, chosen: frozenset[RoundingPoint]) -> frozenset[RoundingPoint]:
        return frozenset(own for own, point in self.origins.items() if point in chosen)

    def own_masks(self, masks: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """By its own outputs, and without those in which no element is set."""
        parts = {
            own: boxes.narrowed(masks[at], box)
            for own, (at, box) in enumerate(zip(self.outputs, self.boxes, strict=True))
            if at in masks
        }
        return {own: mask for own, mask in parts.items() if mask.any()}


class Windows:
    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        actual: Sequence[Tensor],
        eager: Sequence[Tensor],
        max_bytes: int,
    ) -> None:
        self._max_bytes = max_bytes
        self._tape, self._inputs, self._actual, self._eager = tape, inputs, actual, eager

    def find_wrong(self, suspects: Suspects) -> dict[int, tuple[WrongElements, bool]]:
        """For each wrong output, its wrong elements, and whether most tried suspects were such.

        If they were, the suspects that were not tried are counted as wrong too.
        """
        untried = {at: mask.clone() for at, mask in suspects.masks.items()}
        found: dict[int, WrongElements] = {}
        tried: defaultdict[int, int] = defaultdict(int)  # suspects
        counted: defaultdict[int, int] = defaultdict(int)  # windows, from the first wrong one
        for tile in self._worst_first(suspects.masks):
            wanted = {at: m for at, m in untried.items() if counted[at] <= _COUNTED_WINDOWS}
            if tile is not None and wanted.keys().isdisjoint(tile.outputs):
                continue
            window = self._window(tile)
            if not (masks := window.own_masks(wanted)):
                continue
            settled = [own for own in masks if window.outputs[own] in found]
            wrongs = _try(window, masks, suspects, settled, self._max_bytes)
            for own, mask in masks.items():
                at = window.outputs[own]
                if own in wrongs:
                    found.setdefault(at, wrongs[own]._replace(mask=torch.zeros_like(untried[at])))
                    boxes.narrowed(found[at].mask, window.boxes[own]).copy_(wrongs[own].mask)
                tried[at] += int(mask.count_nonzero())
                counted[at] += at in found
                mask.fill_(False)
        verdicts = {}
        for at, wrong in found.items():
            mostly = 2 * int(wrong.mask.count_nonzero()) >= tried[at]
            verdicts[at] = (
                wrong._replace(mask=wrong.mask | untried[at]) if mostly else wrong,
                mostly,
            )
        return verdicts

    def worst_of_each(self, masks: Mapping[int, Tensor]) -> Iterator[Window]:
        """For each group of outputs that are cut alike, the window that is farthest from eager."""
        seen = set()
        for tile in self._worst_first(masks):
            if (group := tile and tile.outputs) not in seen:
                seen.add(group)
                yield self._window(tile)

    @cached_property
    def _partition(self) -> Partition | None:
        tape = self._tape
        on_cpu = all(value.device.type == "cpu" for value in tape.values)
        limit = _CPU_ELEMENTS if on_cpu else _GPU_ELEMENTS
        if (needed := bytes_needed(tape)) > self._max_bytes:
            # A window's replays take about the share of memory that it has of the elements.
            computed = [
                slot for step in tape.steps if step.kind is not OpKind.VIEW for slot in step.results
            ]
            largest = max(tape.values[slot].numel for slot in (*tape.outputs, *computed))
            limit = max(1, min(limit, largest * self._max_bytes // (2 * needed)))
        if all(value.numel <= limit for value in tape.values):
            return None
        partition = Partition.of(tape, limit, share=False)
        # Outputs that no cut makes smaller are best replayed together.
        return partition if partition and len(partition.tiles) > len(tape.outputs) else None

    @cached_property
    def _operands(self) -> Operands:
        assert self._partition is not None
        return Operands(self._partition, self._inputs)

    def _worst_first(self, masks: Mapping[int, Tensor]) -> Sequence[Tile | None]:
        """The tiles that hold a suspect. None stands for the whole launch."""
        if self._partition is None:
            return [None]
        apart = {at: gaps(self._actual[at], self._eager[at], mask) for at, mask in masks.items()}
        tiles, peaks = [], []
        for tile in self._partition.tiles:
            pairs = zip(tile.outputs, tile.boxes, strict=True)
            if own := [boxes.narrowed(apart[at], box).max() for at, box in pairs if at in apart]:
                tiles.append(tile)
                peaks.append(torch.stack([peak.to(own[0].device) for peak in own]).max())
        scores = torch.stack([peak.to(peaks[0].device) for peak in peaks]).tolist() if peaks else []
        order = sorted(range(len(tiles)), key=lambda at: -scores[at])
        return [tiles[at] for at in order if scores[at] >= 0]

    def _window(self, tile: Tile | None) -> Window:
        if tile is None:
            tape, outputs = self._tape, tuple(range(len(self._actual)))
            tensors = self._inputs, list(self._actual), list(self._eager)
            return Window(
                tape, *tensors, outputs, ((),) * len(outputs), {e: e for e in tape.rounding_points}
            )
        assert self._partition is not None
        piece = self._partition.cutter.piece(tile.parts)
        pairs = list(zip(tile.outputs, tile.boxes, strict=True))
        return Window(
            piece.tape,
            self._operands.of(piece),
            [boxes.narrowed(self._actual[at], box) for at, box in pairs],
            [boxes.narrowed(self._eager[at], box) for at, box in pairs],
            tile.outputs,
            tile.boxes,
            piece.origins,
        )


def _try(
    window: Window,
    masks: Mapping[int, Tensor],
    suspects: Suspects,
    settled: Sequence[int],
    max_bytes: int,
) -> dict[int, WrongElements]:
    """The wrong elements of a window, by its own outputs."""
    tape, inputs, actual, eager = window.tape, window.inputs, window.actual, window.eager
    if (needed := bytes_needed(tape)) > max_bytes:
        raise Unsampled(
            f"float64 replays, to tell rounding from a bug, need {needed / 2**20:,.0f} MiB, "
            f"over the limit of {max_bytes / 2**20:,.0f} MiB (ACCCHECK_MAX_MEMORY)"
        )
    trial = EnvelopeSampler(tape, inputs, actual, eager, masks)
    wrong = trial.wrong_elements(window.own_masks(suspects.far), settled)
    if trial.unsampled:
        raise Unsampled(f"every replay with rounding noise raised {trial.unsampled}")
    for guess in _likely_roundings(tape, window.own_roundings(suspects.roundings)):
        wrong |= scaled_outputs(
            tape, inputs, actual, guess, [at for at in masks if at not in wrong]
        )
    found = {}
    for at, mask in wrong.items():
        envelope = trial.envelopes[at]
        worst = int(gaps(actual[at], eager[at], mask).argmax())
        atol = float(envelope.allowance().reshape(-1)[worst])
        size = abs(float(plain(eager[at]).reshape(-1)[worst]))
        errors = (
            relative_error(actual[at], envelope.truth),
            relative_error(eager[at], envelope.truth),
        )
        found[at] = WrongElements(
            mask, (atol / size if 0 < size < torch.inf else 0.0, atol), errors
        )
    return found


def _likely_roundings(
    tape: Tape, closest: frozenset[RoundingPoint]
) -> list[frozenset[RoundingPoint]]:
    """Guesses at the roundings of a kernel that no set of them matches."""
    # The search may have rounded a constant only to make up for the kernel's error.
    unscaled = frozenset(point for point in closest if point[1] != SCALARS)
    # And the kernel's error may have kept it from seeing a rounding that the kernel does make.
    reloading = unscaled | roundings.of_outputs(tape)
    return list(dict.fromkeys((frozenset[RoundingPoint](), closest, unscaled, reloading)))
