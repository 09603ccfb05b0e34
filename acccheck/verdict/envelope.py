"""The last rule of the decision: a float64 replay, and around it the spread of jittered ones.

A float64 replay with rounding noise costs a hundred times the kernel, and a failure takes from 7 to
193 of them. So each is made only of what one window of an output depends on: a few rows, or a few
columns for a sum over rows. `Windows` chooses them, the worst first, and one sure element settles
an output. `EnvelopeSampler` draws the replays of one window, and an `Envelope` holds their range.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import any_set, plain, same
from ..base.errors import reraise_interrupt
from ..base.skips import Reason, reason_for
from ..trace import rules
from ..trace.ops import HALF_TYPES, OpKind
from ..trace.tape import SCALARS, RoundingPoint, Tape
from . import roundings
from .ambiguous import Claim, claim_of
from .jitter import Jitter, Signs, overflowing_replays
from .metrics import WrongElements, gaps, relative_error
from .partition import Operands, Partition, Tile
from .replay import FAILURES, Replay

# Pairs of samples before a failure. A flip that needs three coins to fall right is missed by 24
# pairs once in 1,000; so a few suspects get up to 96, which also covers the 6-sigma element of a
# large tensor. Once a tenth of an output is still wrong after 9 pairs, no more will save it,
# nor after 24 if more is wrong than the 1 in 1,000 that they miss, doubled.
_ENOUGH_FOR_MANY, _ENOUGH, _MOST_PAIRS = 9, 24, 96
_MANY_SUSPECTS, _FEW_SUSPECTS = 0.1, 0.002
_HANDFUL = 8  # so few elements are never many, however small the output
# An element that is far beyond its estimate, and this many times outside its envelope, needs only
# the pairs that cover each kind of noise once. Where the kernel may round to 16 bits inside, the
# estimate is less sure, and it needs more.
_FAR_OUTSIDE, _ENOUGH_IF_FAR, _ENOUGH_IF_FAR_AND_ROUNDED = 4, 4, 6

# Float64 copies of what a replay keeps alive, and of each output. They cover the measured peaks
# of a sum, an exp and a layer norm.
_REPLAY_COPIES, _OUTPUT_COPIES = 5, 6

# Elements in a window. Below these, a replay's time is that of dispatching its ops.
_CPU_WINDOW, _GPU_WINDOW = 1 << 15, 1 << 20
# After an output has failed, this many more windows are tried, to count its wrong elements. The
# number is a choice between time and the accuracy of that count.
_COUNTED_WINDOWS = 4


def bytes_needed(tape: Tape) -> int:
    outputs = sum(tape.values[slot].numel for slot in tape.outputs)
    return 8 * (_REPLAY_COPIES * tape.peak_elements() + _OUTPUT_COPIES * outputs)


class Envelope:
    """The values that rounding can give one output: the samples' range, doubled."""

    def __init__(self, actual: Tensor, eager: Tensor, truth: Tensor, inexact: bool) -> None:
        self.dtype, self.truth = actual.dtype, truth
        self._actual, self._eager = plain(actual), plain(eager)
        self._centre = self._widen(truth)
        self._unit = rules.unit(self.dtype) if inexact else 0.0
        self._low = self._high = self._known(self._centre)
        self.cleared = same(self._actual, self._eager) | same(
            self._actual, self._round(self._centre)
        )
        self._check_range()

    def add_pair(self, first: Tensor, second: Tensor) -> None:
        first, second = self._widen(first), self._widen(second)
        for sample in (first, second):
            self.cleared |= self._actual == self._round(sample)
            self._low = torch.fmin(self._low, self._known(sample))
            self._high = torch.fmax(self._high, self._known(sample))
        if self._actual.is_floating_point():
            self.cleared |= self._at_pole(first, second) & ~self._actual.isnan()
        self._check_range()

    def add_unjittered(self, sample: Tensor) -> None:
        """A replay that is legal as it is. Unlike a NaN that noise makes, its NaNs are right."""
        self.cleared |= same(self._actual, self._round(self._widen(sample)))

    def has_wrong_nan(self) -> bool:
        return bool((self._actual.isnan() & ~self.cleared).any())

    def wrong(self) -> Tensor:
        return ~self.cleared

    def allowance(self) -> Tensor:
        low, high = (end.double() for end in self._ends())
        radius = rules.finite((high - low) / 2)
        if self.dtype in HALF_TYPES:
            return radius + rules.finite(self._centre.abs()) * (torch.finfo(self.dtype).eps / 2)
        return radius

    def _check_range(self) -> None:
        low, high = self._ends()
        if not self._actual.is_floating_point():
            self.cleared |= (low <= self._actual) & (self._actual <= high)
            return
        low, high = self._round(low), self._round(high)
        self.cleared |= (low <= self._actual) & (self._actual <= high)
        # Where eager itself is outside, the op is less accurate than assumed: go by eager's error.
        strays = ((self._eager < low) | (self._eager > high)) & self._eager.isfinite()
        reach = 2 * (self._eager - self._centre).abs()
        self.cleared |= strays & ((self._actual - self._centre).abs() <= rules.finite(reach))

    def _ends(self) -> tuple[Tensor, Tensor]:
        width = self._high - self._low
        if not self._actual.is_floating_point():
            return self._low - width // 2, self._high + width // 2
        margin = width / 2
        if self._unit:
            margin += self._high.abs() * self._unit + rules.tiny(self.dtype)
        return self._low - margin, self._high + margin

    def _at_pole(self, first: Tensor, second: Tensor) -> Tensor:
        """Where noise of either sign shrinks the result, as in 1 / noise.

        A kernel with less noise than the jitter is then farther out than any sample.
        """
        larger = torch.maximum(first.abs(), second.abs())
        shrinks = (larger < self._centre.abs() / 2) & (first != 0) & (second != 0)
        # Samples that agree to 12 digits are no noise: the centre is a float64 sum that overflowed.
        return shrinks & ((first - second).abs() > larger * 1e-12)

    def _widen(self, tensor: Tensor) -> Tensor:
        tensor = plain(tensor)
        return tensor.double() if tensor.is_floating_point() else tensor.long()

    def _round(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._actual.dtype) if tensor.is_floating_point() else tensor

    @staticmethod
    def _known(sample: Tensor) -> Tensor:
        """The sample, with NaN where it says nothing about the range."""
        return (
            sample.nan_to_num(math.nan, math.nan, math.nan)
            if sample.is_floating_point()
            else sample
        )


class _IndexGap:
    """Clears an index that gathers the right value, up to the rounding of the values."""

    def __init__(self, claim: Claim, keys: Tensor, right: Tensor) -> None:
        self.claim = claim
        self._low = self._high = claim.gap(keys, right)
        self._valid = claim.valid(keys)
        if claim.step.option("stable"):
            self._valid &= self._low != 0  # exact ties have one right order

    def add(self, keys: Tensor, right: Tensor) -> None:
        gap = self.claim.gap(keys, right)
        self._low, self._high = torch.fmin(self._low, gap), torch.fmax(self._high, gap)

    def cleared(self) -> Tensor:
        margin = rules.finite((self._high - self._low) / 2)
        return self._valid & (self._low - margin <= 0) & (self._high + margin >= 0)


class EnvelopeSampler:
    """Samples until the suspect elements are cleared, or until more samples would not help."""

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        actual: Sequence[Tensor],
        eager: Sequence[Tensor],
        doubted: Mapping[int, Tensor],
    ) -> None:
        """`doubted` has a mask of the suspect `plain` elements of some outputs."""
        self._tape, self._inputs, self._actual, self._eager = tape, inputs, actual, eager
        self._doubted = doubted
        integers = [at for at in doubted if not tape.values[tape.outputs[at]].continuous]
        self._claims = {at: c for at in integers if (c := claim_of(tape, at, actual[at]))}
        self._gaps: dict[int, _IndexGap] = {}
        self._error: str | None = None
        self.unsampled: str | None = None  # the error, if every jittered replay raised one
        # The float64 replay can fail where eager does not, as when a size depends on rounding.
        truth = self._sample(Replay(tape, inputs, torch.float64))
        truth = truth or self._sample(Replay(tape, inputs, None)) or list(eager)
        self.envelopes = {
            at: Envelope(actual[at], eager[at], truth[at], tape.history(tape.outputs[at]).inexact)
            for at in doubted
        }

    def wrong_elements(
        self, far: Mapping[int, Tensor], settled: Collection[int]
    ) -> dict[int, Tensor]:
        """For each wrong output, a mask of its `plain` elements.

        `far` has the elements that are far beyond their estimate. The `settled` outputs have
        failed elsewhere, so their elements are only being counted, and get few samples.
        """
        if any(envelope.has_wrong_nan() for envelope in self.envelopes.values()):
            for replay in overflowing_replays(self._tape, self._inputs):
                if got := self._sample(replay):
                    for at, envelope in self.envelopes.items():
                        envelope.add_unjittered(got[at])
        signs = Signs(self._tape)
        varies = any(self._tape.may_vary(self._tape.outputs[at]) for at in self.envelopes)
        sampled, hopeless = not varies, set[int]()
        for pair in range(_MOST_PAIRS if varies else 0):
            wrong = self._wrong()
            if sampled:
                hopeless.update(settled if pair >= _ENOUGH_FOR_MANY else ())
                hopeless.update(at for at in wrong if self._is_hopeless(at, wrong[at], pair))
                hopeless.update(at for at in wrong.keys() & far if self._is_far(at, far[at], pair))
            if hopeless.issuperset(wrong) or (pair >= _ENOUGH and not sampled):
                break
            first, second = (
                self._sample(
                    Jitter(self._tape, self._inputs, torch.float64, signs, pair, direction)
                )
                for direction in (1, -1)
            )
            first, second = first or second, second or first
            if first and second:
                for at in wrong:
                    self.envelopes[at].add_pair(first[at], second[at])
                sampled = True
        wrong = self._wrong()
        self.unsampled = self._error if wrong and not sampled else None
        return wrong

    def _sample(self, replay: Replay) -> list[Tensor] | None:
        """The replay's outputs; None if it raises, as when noise moves an index out of range."""
        try:
            for step, operands, results in replay.steps():
                for at, claim in self._claims.items():
                    if claim.step is step and at in self._gaps:
                        self._gaps[at].add(operands[step.reads[0]], results[-1])
                    elif claim.step is step:
                        self._gaps[at] = _IndexGap(claim, operands[step.reads[0]], results[-1])
            if any_set(replay.alarms):
                raise IndexError("an index is out of range")
            return replay.outputs()
        except FAILURES as error:
            reraise_interrupt(error)
            if reason_for(error).kind is Reason.MEMORY:
                raise  # with no samples, a right kernel would fail
            self._error = f"{type(error).__name__}: {error}".splitlines()[0]
            return None

    def _wrong(self) -> dict[int, Tensor]:
        masks = {}
        for at, envelope in self.envelopes.items():
            if at in self._gaps:
                wrong = ~self._gaps[at].cleared() & (self._actual[at] != self._eager[at])
            else:
                wrong = envelope.wrong()
            wrong = wrong & self._doubted[at]
            if wrong.any():
                masks[at] = wrong
        return masks

    def _is_hopeless(self, at: int, wrong: Tensor, pairs: int) -> bool:
        if pairs not in (_ENOUGH_FOR_MANY, _ENOUGH):
            return False
        limit = _MANY_SUSPECTS if pairs == _ENOUGH_FOR_MANY else _FEW_SUSPECTS
        return int(wrong.count_nonzero()) > max(limit * wrong.numel(), _HANDFUL)

    def _is_far(self, at: int, far: Tensor, pairs: int) -> bool:
        enough = _ENOUGH_IF_FAR_AND_ROUNDED if self._tape.rounding_points else _ENOUGH_IF_FAR
        if pairs != enough or at in self._gaps:
            return False
        envelope = self.envelopes[at]
        error = (plain(self._actual[at]).double() - plain(envelope.truth).double()).abs()
        beyond = ~(error <= _FAR_OUTSIDE * envelope.allowance())
        return bool((beyond & far & self._doubted[at] & envelope.wrong()).any())


class Unsampled(Exception):
    """Why the suspects could not be tried."""


class Suspects(NamedTuple):
    """The elements that the cheaper rules have left, with what those rules learned."""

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
    origins: Mapping[RoundingPoint, RoundingPoint]  # as in `Piece`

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
    """The small parts of one launch, or of one tile of it, on which the dear replays are made."""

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
        limit = _CPU_WINDOW if on_cpu else _GPU_WINDOW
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
        wrong |= roundings.scaled_outputs(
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
