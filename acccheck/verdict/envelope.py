"""The last rule of the decision: a float64 replay, and around it the spread of jittered ones.

A float64 replay with rounding noise costs a hundred times the kernel, and a failure takes from 7 to
193 of them. So each is made only of what one window of an output depends on: a few rows, or a few
columns for a sum over rows. `Windows` chooses them, the worst first, and one sure element settles
an output. `EnvelopeSampler` draws the replays of one window, and an `Envelope` holds their range.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ..base import boxes
from ..base.comparing import any_set, plain, same
from ..base.errors import reraise_interrupt
from ..base.skips import Reason, reason_for
from ..trace import rules
from ..trace.ops import HALF_TYPES, OpKind
from ..trace.tape import RoundingPoint, Tape, TapeStep
from . import roundings
from .jitter import Jitter, Signs, overflowing_replays, picks
from .metrics import WrongElements, relative_error
from .partition import Operands, Partition, Tile
from .replay import FAILURES, JudgedLaunch, Replay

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


class Unsampled(Exception):
    """Why the suspects could not be tried."""


def bytes_needed(tape: Tape) -> int:
    outputs = sum(tape.values[slot].numel for slot in tape.outputs)
    return 8 * (_REPLAY_COPIES * tape.peak_elements() + _OUTPUT_COPIES * outputs)


class Envelope:
    """The values that rounding can give one output: the samples' range, doubled.

    `cleared` is a mask of the kernel's `plain` elements that have been found to be such values.
    """

    def __init__(self, actual: Tensor, eager: Tensor, truth: Tensor, inexact: bool) -> None:
        self._dtype, self._actual, self._eager = actual.dtype, plain(actual), plain(eager)
        self._centre = _widened(truth)
        self._unit = rules.unit(self._dtype) if inexact else 0.0
        self._low = self._high = _in_range(self._centre)
        self.cleared = same(self._actual, self._eager)
        self.add_unjittered(truth)
        self._check_range()

    def add_pair(self, first: Tensor, second: Tensor) -> None:
        first, second = _widened(first), _widened(second)
        for sample in (first, second):
            self.cleared |= self._actual == self._round(sample)
            self._low = torch.fmin(self._low, _in_range(sample))
            self._high = torch.fmax(self._high, _in_range(sample))
        if self._actual.is_floating_point():
            self.cleared |= self._at_pole(first, second) & ~self._actual.isnan()
        self._check_range()

    def add_unjittered(self, sample: Tensor) -> None:
        """A replay that is legal as it is. Unlike a NaN that noise makes, its NaNs are right."""
        self.cleared |= same(self._actual, self._round(_widened(sample)))

    def has_wrong_nan(self) -> bool:
        return bool((self._actual.isnan() & ~self.cleared).any())

    def far_outside(self) -> Tensor:
        error = (self._actual.double() - self._centre.double()).abs()
        return ~(self.cleared | (error <= _FAR_OUTSIDE * self.allowance()))

    def allowance(self) -> Tensor:
        low, high = (end.double() for end in self._ends())
        radius = rules.finite((high - low) / 2)
        if self._dtype in HALF_TYPES:
            return radius + rules.finite(self._centre.abs()) * (torch.finfo(self._dtype).eps / 2)
        return radius

    def described(self, mask: Tensor) -> WrongElements:
        """These wrong elements, with the allowance at the worst one and the errors of the whole."""
        worst = int(_gaps(self._actual, self._eager, mask).argmax())
        atol, size = (abs(float(t.reshape(-1)[worst])) for t in (self.allowance(), self._eager))
        errors = [relative_error(own, self._centre) for own in (self._actual, self._eager)]
        return WrongElements(mask, (atol / size if 0 < size < math.inf else 0.0, atol), errors)

    def _check_range(self) -> None:
        low, high = self._ends()
        if self._actual.is_floating_point():
            low, high = self._round(low), self._round(high)
            # Where eager itself is outside, the op is less accurate than assumed: go by its error.
            strays = ((self._eager < low) | (self._eager > high)) & self._eager.isfinite()
            reach = 2 * (self._eager - self._centre).abs()
            self.cleared |= strays & ((self._actual - self._centre).abs() <= rules.finite(reach))
        self.cleared |= (low <= self._actual) & (self._actual <= high)

    def _ends(self) -> tuple[Tensor, Tensor]:
        width = self._high - self._low
        if not self._actual.is_floating_point():
            return self._low - width // 2, self._high + width // 2
        margin = width / 2
        if self._unit:
            margin += self._high.abs() * self._unit + rules.tiny(self._dtype)
        return self._low - margin, self._high + margin

    def _at_pole(self, first: Tensor, second: Tensor) -> Tensor:
        """Where noise of either sign shrinks the result, as in 1 / noise.

        A kernel with less noise than the jitter is then farther out than any sample.
        """
        larger = torch.maximum(first.abs(), second.abs())
        shrinks = (larger < self._centre.abs() / 2) & (first != 0) & (second != 0)
        # Samples that agree to 12 digits are no noise: the centre is a float64 sum that overflowed.
        return shrinks & ((first - second).abs() > larger * 1e-12)

    def _round(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._actual.dtype) if tensor.is_floating_point() else tensor


def _widened(tensor: Tensor) -> Tensor:
    tensor = plain(tensor)
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def _in_range(sample: Tensor) -> Tensor:
    """The sample, with NaN where it says nothing about the range."""
    return sample.nan_to_num(math.nan, math.nan, math.nan) if sample.is_floating_point() else sample


def _gaps(actual: Tensor, expected: Tensor, mask: Tensor) -> Tensor:
    """How far apart the masked `plain` elements are, in float32, and -1 for the others."""
    gap = (plain(actual).float() - plain(expected).float()).abs_().nan_to_num_(math.inf, math.inf)
    return gap.masked_fill_(~mask, -1)


class _PickedIndices:
    """An output that holds the indices of an op such as `argmax` or `sort`.

    Where values tie, any of their indices is right. So an index is judged by the value that it
    gathers: it is cleared if rounding can close the gap between that value and the right one.
    """

    def __init__(self, tape: Tape, step: TapeStep, positions: Tensor, indices: Tensor) -> None:
        """`positions` has the flat position in the step's result of each of the `indices`."""
        self.step, self._positions, self._indices = step, positions, indices
        keys, dim = tape.values[step.reads[0]], step.option("dim")
        shape = (keys.numel,) if dim is None else keys.shape
        self._dim = dim = (dim or 0) % len(shape)
        self._length, self._rows = shape[dim], (*shape[:dim], -1, *shape[dim + 1 :])
        distinct = -1 - torch.arange(tape.values[step.results[-1]].numel, device=indices.device)
        ordered, order = self._placed(distinct).sort(dim)
        repeats = ordered.diff(dim=dim, prepend=ordered.narrow(dim, 0, 1) - 1) == 0
        repeated = torch.zeros_like(repeats).scatter(dim, order, repeats).flatten()[positions]
        self._valid = ~repeated & (indices >= 0) & (indices < self._length)
        self._low = self._high = torch.full_like(positions, math.nan, dtype=torch.float64)
        self._must_keep_ties = step.option("stable")

    @classmethod
    def of(cls, tape: Tape, output: int, actual: Tensor) -> _PickedIndices | None:
        """None unless the output is such indices, a view of them or a cast."""
        makers = {slot: step for step in tape.steps for slot in step.results}
        slot, views = tape.outputs[output], []
        while (step := makers.get(slot)) and not picks(step, tape):
            if step.kind is OpKind.VIEW and not step.option("dtype") and len(step.results) == 1:
                views.append(step)
            elif step.kind is not OpKind.CAST and step.name != "clone":
                return None
            slot = step.reads[0]
        if step is None or slot != step.results[-1] or not actual.numel():
            return None
        value = tape.values[slot]
        places = torch.arange(value.numel, device=actual.device).view(value.shape)
        for view in reversed(views):
            source = tape.values[view.reads[0]]
            if source.stride and 0 not in source.stride:
                places = places.new_empty_strided(source.shape, source.stride).copy_(places)
            args, kwargs = view.bind({view.reads[0]: places})
            places = view.op(*args, **kwargs)
        return cls(tape, step, places, actual)

    def add(self, keys: Tensor, right: Tensor) -> None:
        """Takes in the step's operand and its indices in one replay, the unjittered one first."""
        keys, claimed = keys.reshape(self._rows), self._placed(right.flatten())
        got = keys.gather(self._dim, claimed.clamp(0, self._length - 1))
        wanted = keys.gather(self._dim, right.reshape(self._rows))
        gap = got.double() - wanted.double() if got.is_floating_point() else torch.ones_like(got)
        gap = gap.double().masked_fill(same(got, wanted), 0).flatten()[self._positions]
        if self._must_keep_ties:  # in a stable sort, exact ties have one right order
            self._valid, self._must_keep_ties = self._valid & (gap != 0), False
        self._low, self._high = torch.fmin(self._low, gap), torch.fmax(self._high, gap)

    def cleared(self) -> Tensor:
        margin = rules.finite((self._high - self._low) / 2)
        return self._valid & (self._low - margin <= 0) & (self._high + margin >= 0)

    def _placed(self, others: Tensor) -> Tensor:
        """The step's result as the kernel has it, and these values where the output has none."""
        placed = others.scatter(0, self._positions.flatten(), self._indices.flatten().long())
        return placed.reshape(self._rows)


class EnvelopeSampler:
    """Samples until the suspect elements are cleared, or until more samples would not help."""

    def __init__(self, launch: JudgedLaunch) -> None:
        self._launch, tape, actual = launch, launch.tape, launch.actual
        integers = [at for at in launch.suspects if not tape.values[tape.outputs[at]].continuous]
        found = {at: _PickedIndices.of(tape, at, plain(actual[at])) for at in integers}
        self._indices = {at: indices for at, indices in found.items() if indices}
        self._error = ""  # what the last replay that failed has raised
        # The float64 replay can fail where eager does not, as when a size depends on rounding.
        truth = self._sample(Replay(tape, launch.inputs, torch.float64))
        truth = truth or self._sample(Replay(tape, launch.inputs, None)) or list(launch.eager)
        inexact = [tape.history(slot).inexact for slot in tape.outputs]
        self.envelopes = {
            at: Envelope(actual[at], launch.eager[at], truth[at], inexact[at])
            for at in launch.suspects
        }

    def wrong_elements(self, settled: Collection[int] = ()) -> dict[int, Tensor]:
        """For each wrong output, a mask of its `plain` elements. It may raise `Unsampled`.

        The `settled` outputs have failed elsewhere, so their elements are only being counted, and
        get few samples.
        """
        tape, inputs = self._launch.tape, self._launch.inputs
        if any(envelope.has_wrong_nan() for envelope in self.envelopes.values()):
            for sample in filter(None, map(self._sample, overflowing_replays(tape, inputs))):
                for at, envelope in self.envelopes.items():
                    envelope.add_unjittered(sample[at])
        signs, wrong, hopeless, sampled = Signs(tape), self._wrong(), set[int](), False
        if not any(tape.may_vary(tape.outputs[at]) for at in self.envelopes):
            return wrong
        for pair in range(_MOST_PAIRS):
            if sampled:
                hopeless.update(settled if pair >= _ENOUGH_FOR_MANY else ())
                hopeless.update(at for at in wrong if self._is_hopeless(at, wrong[at], pair))
            if hopeless.issuperset(wrong) or (pair >= _ENOUGH and not sampled):
                break
            both = (Jitter(tape, inputs, torch.float64, signs, pair, way) for way in (1, -1))
            if samples := list(filter(None, map(self._sample, both))):
                for at in wrong:
                    self.envelopes[at].add_pair(samples[0][at], samples[-1][at])
                sampled = True
            wrong = self._wrong()
        if wrong and not sampled:
            raise Unsampled(f"every replay with rounding noise raised {self._error}")
        return wrong

    def _sample(self, replay: Replay) -> list[Tensor] | None:
        """The replay's outputs; None if it raises, as when noise moves an index out of range."""
        try:
            for step, operands, results in replay.steps():
                for indices in self._indices.values():
                    if indices.step is step:
                        indices.add(operands[step.reads[0]], results[-1])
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
        launch = self._launch
        cleared = {at: envelope.cleared for at, envelope in self.envelopes.items()}
        for at, indices in self._indices.items():
            cleared[at] = indices.cleared() | (launch.actual[at] == launch.eager[at])
        masks = {at: suspects & ~cleared[at] for at, suspects in launch.suspects.items()}
        return {at: mask for at, mask in masks.items() if mask.any()}

    def _is_hopeless(self, at: int, wrong: Tensor, pairs: int) -> bool:
        """Whether more than this many pairs would not save an output with these wrong elements."""
        if pairs in (_ENOUGH_FOR_MANY, _ENOUGH):
            limit = _MANY_SUSPECTS if pairs == _ENOUGH_FOR_MANY else _FEW_SUSPECTS
            return int(wrong.count_nonzero()) > max(limit * wrong.numel(), _HANDFUL)
        enough = _ENOUGH_IF_FAR_AND_ROUNDED if self._launch.tape.rounding_points else _ENOUGH_IF_FAR
        if pairs != enough or at in self._indices or at not in self._launch.far:
            return False
        return bool((wrong & self._launch.far[at] & self.envelopes[at].far_outside()).any())


class Windows:
    """The small parts of one launch, or of one tile of it, on which float64 replays are made.

    A launch that is small enough, or that cannot be cut, is its own only window.
    """

    def __init__(self, launch: JudgedLaunch, max_bytes: int) -> None:
        self._launch, self._max_bytes = launch, max_bytes
        self._partition = _partition_into_windows(launch.tape, max_bytes)
        self._operands = self._partition and Operands(self._partition, launch.inputs)

    def find_wrong(self) -> dict[int, WrongElements]:
        """The wrong elements of each wrong output. It may raise `Unsampled`."""
        untried = {at: mask.clone() for at, mask in self._launch.suspects.items()}
        found: dict[int, WrongElements] = {}
        tried = Counter[int]()  # suspects
        counted = Counter[int]()  # windows, from the first wrong one
        for tile in self.worst_first(untried):
            wanted = {at: mask for at, mask in untried.items() if counted[at] <= _COUNTED_WINDOWS}
            if not (masks := tile.masks(wanted)):
                continue
            settled = [own for own in masks if tile.outputs[own] in found]
            wrongs = self._try(self.window(tile, masks)[0], settled)
            for own, mask in masks.items():
                at = tile.outputs[own]
                if own in wrongs:
                    found.setdefault(at, wrongs[own]._replace(mask=torch.zeros_like(untried[at])))
                    boxes.narrowed(found[at].mask, tile.boxes[own]).copy_(wrongs[own].mask)
                tried[at] += int(mask.count_nonzero())
                counted[at] += at in found
                mask.fill_(False)
        for at, wrong in found.items():
            # If most of the suspects that were tried are wrong, the others are counted so too.
            mostly = 2 * int(wrong.mask.count_nonzero()) >= tried[at]
            mask = wrong.mask | untried[at] if mostly else wrong.mask
            found[at] = wrong._replace(mask=mask, most_suspects=mostly)
        return found

    def worst_first(self, masks: Mapping[int, Tensor]) -> list[Tile]:
        """The tiles that hold an element of these masks, by how far that is from eager's."""
        actual, eager = self._launch.actual, self._launch.eager
        if self._partition is None:
            return [Tile.whole(len(actual))]
        apart = {at: _gaps(actual[at], eager[at], mask) for at, mask in masks.items()}
        tiles = self._partition.tiles
        peaks = [(tile, part.max()) for tile in tiles for part in tile.parts_of(apart).values()]
        if not peaks:
            return []
        # They are read together, since each read waits for a GPU.
        gaps = torch.stack([peak.to(peaks[0][1].device) for _, peak in peaks]).tolist()
        order = sorted(range(len(peaks)), key=lambda at: -gaps[at])
        return list(dict.fromkeys(peaks[at][0] for at in order if gaps[at] >= 0))

    def window(
        self, tile: Tile, suspects: dict[int, Tensor]
    ) -> tuple[JudgedLaunch, Mapping[RoundingPoint, RoundingPoint]]:
        """A tile as a launch of its own; and for each of its roundings, that of the whole."""
        launch = self._launch
        tape, inputs = launch.tape, launch.inputs
        origins = {point: point for point in tape.rounding_points}
        if self._partition and self._operands:
            piece = self._partition.piece(tile)
            tape, inputs, origins = piece.tape, self._operands.of(piece), piece.origins
        chosen = frozenset(own for own, point in origins.items() if point in launch.roundings)
        actual, eager, far = tile.of(launch.actual), tile.of(launch.eager), tile.masks(launch.far)
        return JudgedLaunch(tape, inputs, actual, eager, suspects, far, chosen), origins

    def _try(self, window: JudgedLaunch, settled: Sequence[int]) -> dict[int, WrongElements]:
        """The wrong elements of a window, by its own outputs."""
        if (needed := bytes_needed(window.tape)) > self._max_bytes:
            raise Unsampled(
                f"float64 replays, to tell rounding from a bug, need {needed / 2**20:,.0f} MiB, "
                f"over the limit of {self._max_bytes / 2**20:,.0f} MiB (ACCCHECK_MAX_MEMORY)"
            )
        sampler = EnvelopeSampler(window)
        wrong = sampler.wrong_elements(settled)
        wrong |= roundings.scaled_outputs(window, [at for at in window.suspects if at not in wrong])
        return {at: sampler.envelopes[at].described(mask) for at, mask in wrong.items()}


def _partition_into_windows(tape: Tape, max_bytes: int) -> Partition | None:
    on_cpu = all(value.device.type == "cpu" for value in tape.values)
    limit = _CPU_WINDOW if on_cpu else _GPU_WINDOW
    if (needed := bytes_needed(tape)) > max_bytes:
        # A window's replays take about the share of memory that it has of the elements.
        made = [
            slot for step in tape.steps if step.kind is not OpKind.VIEW for slot in step.results
        ]
        largest = max(tape.values[slot].numel for slot in (*tape.outputs, *made))
        limit = max(1, min(limit, largest * max_bytes // (2 * needed)))
    if all(value.numel <= limit for value in tape.values):
        return None
    partition = Partition.of(tape, limit, share=False)
    # Outputs that no cut makes smaller are best replayed together.
    return partition if partition and len(partition.tiles) > len(tape.outputs) else None
