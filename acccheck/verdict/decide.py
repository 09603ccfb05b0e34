"""The decision: which elements of a launch's outputs no rounding can explain.

`decide` is a pure function of a tape, its inputs and the kernel's outputs, so a live run and its
`replay.py` agree. Every element starts as a suspect, and each of the `RULES` in turn clears those
that it can explain. The rules get dearer as they go, and the dearest looks only at the small part
of the launch that a suspect depends on. What no rule clears is wrong.

`MismatchCollector` turns the decisions on a launch, or on its tiles, into a failing verdict.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import Band, any_set, has_nan, outside, plain, same
from ..base.devices import HOST_CAP
from ..base.errors import ignoring
from ..tolerance import Tolerances
from ..trace import rules
from ..trace.tape import RoundingPoint, Tape, TensorMeta
from . import roundings
from .ambiguous import has_undefined, undefined_elements
from .envelope import Suspects, Unsampled, Windows, bytes_needed
from .estimate import estimate_of, has_spread
from .metrics import MismatchTally, Verdict, WrongElements, describe_difference, wrong_form
from .replay import FAILURES, Replay

Comparator = Callable[[Tensor, Tensor], bool]

# The estimate takes about a quarter of the memory of the envelope: half the width, fewer copies.
_ESTIMATE_SAVING = 4
# A 16-bit rounding that the estimate lacks moves the last bit of a quarter of the elements or so.
# Float32 noise alone moves about one in 1,000, and this share is twice that.
_MANY = 0.002
# An element is far beyond any rounding when it is outside this many times its estimate. The
# envelope grants twice the estimate, and 16 times that for a long sum of equal terms.
_FAR = 32

# Eager's outputs and the masks are kept for the dump if they take at most this share of the cap.
_KEPT_SHARE = 0.5


@dataclass(frozen=True)
class Criteria:
    """What the user asks of a verdict, and the memory that it may take."""

    tolerances: Tolerances | None = None
    comparator: Comparator | None = None
    max_bytes: int = HOST_CAP
    # Without sampling, the dearest rule is left out. A value then passes or stays undecided.
    # Where the fast path has a program for the launch, its answer is then the last.
    sampling: bool = True
    # Whether these sizes are likely to come again, so that a fast path is worth making at once.
    will_repeat: bool = False
    # What a graph's verdict may take on the host, if it has no room on its own device.
    host_bytes: int = 0

    @property
    def automatic(self) -> bool:
        return self.tolerances is None and self.comparator is None

    def fixed(self, dtype: torch.dtype) -> tuple[float, float] | None:
        return None if self.tolerances is None else self.tolerances.for_dtype(dtype)


class Hints(NamedTuple):
    """What earlier launches or pieces have shown. A launch is never first failed under hints."""

    roundings: frozenset[RoundingPoint] = frozenset()  # the 16-bit roundings to try first
    search: bool = True  # whether to look for better ones
    # Outputs that have failed already, whose suspects are only counted. For each, whether the
    # estimate's suspects there have proved to be wrong.
    failed_outputs: Mapping[int, bool] = {}


@dataclass
class Decision:
    """One launch, or one tile of it, as the rules leave it.

    `suspects` has a mask for each output with elements that no rule has explained yet. The rules
    shrink it, and the last one moves what is left to `wrong`. A suspect that stays is undecided.
    """

    tape: Tape
    inputs: Sequence[Any]
    actual: list[Tensor]
    eager: Sequence[Tensor]
    criteria: Criteria
    hints: Hints
    suspects: dict[int, Tensor] = field(default_factory=dict)  # masks of `plain` elements
    unlike_eager: list[int] = field(default_factory=list)  # the outputs that had any
    wrong: dict[int, WrongElements] = field(default_factory=dict)
    undecided: str | None = None  # why the suspects that are left could not be judged
    roundings: frozenset[RoundingPoint] = frozenset()  # those under which the estimate came nearest
    missed_many: bool = False  # whether the estimate left many suspects even so
    has_estimate: bool = False  # whether there was room for the estimate, and it gave bands
    estimate_sufficed: bool = False  # whether the estimate took in all of every output
    far: dict[int, Tensor] = field(default_factory=dict)
    # For each wrong output, whether most of the estimate's suspects were wrong indeed.
    estimate_was_right: dict[int, bool] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not (self.wrong or self.suspects)

    def keep_suspects(self, masks: Mapping[int, Tensor | None]) -> None:
        """Clears the suspects that are not in these masks."""
        left = {
            at: own & m for at, own in self.suspects.items() if (m := masks.get(at)) is not None
        }
        self.suspects = {at: mask for at, mask in left.items() if mask.any()}


def decide(
    tape: Tape,
    inputs: Sequence[Any],
    actual: Sequence[Tensor],
    eager: Sequence[Tensor],
    criteria: Criteria,
    hints: Hints | None = None,
    outputs: Iterable[int] | None = None,
) -> Decision:
    """Judges these `outputs`, or all. They have eager's shapes and dtypes."""
    decision = Decision(tape, inputs, list(actual), eager, criteria, hints or Hints())
    everything = torch.ones((), dtype=torch.bool)
    judged = range(len(actual)) if outputs is None else outputs
    decision.suspects = dict.fromkeys(judged, everything)
    decision.roundings = decision.hints.roundings
    for rule in RULES:
        if decision.suspects:
            rule(decision)
    return decision


def _users_own_test(decision: Decision) -> None:
    """A comparator or a fixed tolerance has the first word and the last."""
    criteria, eager = decision.criteria, decision.eager
    chosen = [
        at for at in decision.suspects if criteria.comparator or criteria.fixed(eager[at].dtype)
    ]
    if chosen and has_undefined(decision.tape):
        _take_eager_where_undefined(decision)
    for at in chosen:
        del decision.suspects[at]
        actual, fixed = decision.actual[at], criteria.fixed(eager[at].dtype)
        if criteria.comparator is not None:
            if not criteria.comparator(actual, eager[at]):
                decision.wrong[at] = WrongElements(~same(plain(actual), plain(eager[at])))
        elif fixed and (mask := _beyond(actual, eager[at], *fixed)).any():
            decision.wrong[at] = WrongElements(mask, fixed)


def _near_eager(decision: Decision) -> None:
    """An element equals eager's, or is a computed float32 or float64 within a few units of it."""
    tape, masks = decision.tape, {}
    for at in decision.suspects:
        band = Band(decision.eager[at], allowance_round_eager(tape, tape.outputs[at]))
        if (mask := outside(decision.actual[at], band)) is not None:
            masks[at] = mask
    decision.suspects, decision.unlike_eager = masks, list(masks)


def _undefined(decision: Decision) -> None:
    """An element depends on `empty`, or is one of attention's unused results."""
    if has_undefined(decision.tape):
        _take_eager_where_undefined(decision)
        _near_eager(decision)


def _within_estimate(decision: Decision) -> None:
    """An element is within the running error estimate of a float32 replay.

    For one kernel, the replay makes those of eager's 16-bit roundings that bring it nearest to the
    kernel. For a stretch of a graph, each of them counts as an error.
    """
    tape = decision.tape
    if bytes_needed(tape) > _ESTIMATE_SAVING * decision.criteria.max_bytes:
        return
    best = _estimated(decision, decision.roundings)
    may_lack_roundings = bool(tape.rounding_points) and not has_spread(tape)
    if best.has_many and may_lack_roundings and decision.hints.search:
        for found in _better_roundings(decision, best):
            if (other := _estimated(decision, found)).missed < best.missed:
                best, decision.roundings = other, found
            if not best.missed:
                break
    decision.missed_many, decision.estimate_sufficed = best.has_many, not best.missed
    decision.has_estimate = bool(best.bands)
    decision.keep_suspects(best.masks)
    for at in (
        decision.suspects if best.bands and not (best.has_many and may_lack_roundings) else ()
    ):
        far = outside(decision.actual[at], best.bands[at].times(_FAR))
        if far is not None and not tape.may_jump(tape.outputs[at]):
            decision.far[at] = far


def _within_envelope(decision: Decision) -> None:
    """An element is within twice the spread of jittered float64 replays, or one lands on it.

    This is Monte Carlo arithmetic, and the only rule that finds an element wrong by itself.
    """
    tape = decision.tape
    if not decision.criteria.sampling:
        decision.undecided = "no jittered replay was asked for"
        return
    for at, mask in list(decision.suspects.items()):
        if at in decision.hints.failed_outputs:
            del decision.suspects[at]
            if decision.hints.failed_outputs[at]:
                decision.wrong[at] = WrongElements(mask)
        elif not tape.may_vary(tape.outputs[at]):  # no replay could differ from eager's
            decision.wrong[at] = WrongElements(decision.suspects.pop(at), (0.0, 0.0), (None, None))
            decision.estimate_was_right[at] = True
    if not decision.suspects:
        return
    suspects = Suspects(decision.suspects, decision.far, decision.roundings)
    try:
        found = _windows(decision).find_wrong(suspects)
    except Unsampled as reason:
        decision.undecided = str(reason)
        return
    decision.suspects = {}
    for at, (wrong, estimate_was_right) in found.items():
        decision.wrong[at], decision.estimate_was_right[at] = wrong, estimate_was_right


# Everything that can accept an element, in the order in which it is tried.
RULES: tuple[Callable[[Decision], None], ...] = (
    _users_own_test,
    _near_eager,
    _undefined,
    _within_estimate,
    _within_envelope,
)


def allowance_round_eager(tape: Tape, slot: int) -> float:
    """A few units for computed float32 and float64; for the rest, half a unit is equality."""
    dtype = tape.values[slot].dtype
    wide = dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
    return rules.FUNCTION * rules.unit(dtype) if wide and tape.history(slot).inexact else 0.0


def repaired(tape: Tape, inputs: Sequence[Any], eager: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Eager's outputs, except that eager too can miss a maximum that a kernel saved."""
    if any(step.saved_extremum for step in tape.steps):
        return tuple(Replay(tape, inputs, None).run())
    return tuple(eager)


class _Estimated(NamedTuple):
    bands: Sequence[Band]  # none if the estimate is void
    masks: dict[int, Tensor]  # of the elements outside them
    missed: int
    has_many: bool


def _estimated(decision: Decision, chosen: frozenset[RoundingPoint]) -> _Estimated:
    """Every output counts, not only the suspect ones, as it does on the fast path."""
    estimate = estimate_of(decision.tape, decision.inputs, chosen)
    bands: Sequence[Band] = ()
    with ignoring(*FAILURES):
        bands = estimate.bands()
    if not bands or any_set(estimate.alarms):
        bands, masks = (), dict(decision.suspects)
    else:
        masks = {}
        for at, (actual, eager) in enumerate(zip(decision.actual, decision.eager, strict=True)):
            if actual.shape != eager.shape or actual.dtype != eager.dtype:
                continue
            mask = outside(actual, bands[at])
            if at in decision.suspects and has_nan([actual]):
                # Some choice of 16-bit roundings may give a NaN, but that is no excuse.
                new = plain(actual).isnan() & ~plain(eager).isnan()
                mask = new if mask is None else mask | new
            if mask is not None:
                masks[at] = mask
    counts = {at: int(mask.count_nonzero()) for at, mask in masks.items()}
    has_many = any(count > _MANY * masks[at].numel() for at, count in counts.items())
    return _Estimated(bands, masks, sum(counts.values()), has_many)


def _better_roundings(decision: Decision, best: _Estimated) -> Iterator[frozenset[RoundingPoint]]:
    """The search takes hundreds of replays, so it is made on a small window of the launch."""
    chosen = decision.roundings
    formed = all(a.shape == e.shape for a, e in zip(decision.actual, decision.eager, strict=True))
    for window in _windows(decision).worst_of_each(best.masks) if formed else ():
        known = window.own_roundings(chosen)
        others = chosen.difference(window.origins.values())
        with ignoring(*FAILURES):
            for found in roundings.candidates(window.tape, window.inputs, window.actual, known):
                chosen = others.union(window.origins[point] for point in found)
                yield chosen


def _windows(decision: Decision) -> Windows:
    tensors = decision.inputs, decision.actual, decision.eager
    return Windows(decision.tape, *tensors, decision.criteria.max_bytes)


def _take_eager_where_undefined(decision: Decision) -> None:
    masks = undefined_elements(decision.tape, decision.inputs)
    for at in decision.suspects:
        if (mask := masks[at]) is not None:
            decision.actual[at] = torch.where(mask, decision.eager[at], decision.actual[at])


def _beyond(actual: Tensor, eager: Tensor, rtol: float, atol: float) -> Tensor:
    actual, eager = plain(actual), plain(eager)
    if actual.element_size() < 4:
        actual, eager = actual.float(), eager.float()
    return ~torch.isclose(actual, eager, rtol, atol, equal_nan=True)


class MismatchCollector:
    """Gathers the wrong elements of a failed launch, with eager's outputs if there is room."""

    def __init__(self, tape: Tape, actual: Sequence[Tensor], max_bytes: int) -> None:
        self._values, self._actual = [tape.values[slot] for slot in tape.outputs], actual
        self._formed = well_formed(tape, actual)
        size = sum(value.numel * (value.dtype.itemsize + 1) for value in self._values)
        self._has_room = size <= _KEPT_SHARE * max_bytes
        self._tallies = {at: MismatchTally(at, actual[at]) for at in self._formed}
        self._expected: dict[int, Tensor] = {}
        self._masks: dict[int, Tensor] = {}
        self._wrong: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._wrong)

    def add(self, decision: Decision, outputs: Sequence[int], places: Sequence[Box]) -> None:
        """`outputs` and `places` tell where in the launch each output of the decision is."""
        for own, (at, box) in enumerate(zip(outputs, places, strict=True)):
            self._add(at, box, decision.actual[own], decision.eager[own], decision.wrong.get(own))

    def add_right(
        self, outputs: Sequence[int], places: Sequence[Box], eager: Sequence[Tensor]
    ) -> None:
        """Call it after all that is wrong has been added."""
        for at, box, value in zip(outputs, places, eager, strict=True):
            if at in self._wrong:
                self._add(at, box, boxes.narrowed(self._actual[at], box), value, None)
            else:
                self._keep(at, box, value)

    def needs(self, outputs: Sequence[int]) -> bool:
        """Whether eager's values of these outputs are of any use to the description."""
        return self._has_room or not self._wrong.isdisjoint(outputs)

    def verdict(self) -> Verdict:
        found = {
            at: self._tallies[at].mismatch()
            if at in self._formed
            else wrong_form(at, self._actual[at], blank(value, "meta"))
            for at, value in enumerate(self._values)
        }
        wrong = {at: mismatch for at, mismatch in found.items() if mismatch is not None}
        expected: tuple[Tensor, ...] = ()
        if self._has_room or len(self._expected) == len(self._values):
            expected = tuple(
                self._expected[at] if at in self._expected else blank(value)
                for at, value in enumerate(self._values)
            )
        masks = tuple(self._masks.get(at) if expected else None for at in wrong)
        return Verdict(False, tuple(wrong.values()), expected=expected, masks=masks)

    def _add(
        self, at: int, box: Box, actual: Tensor, eager: Tensor, wrong: WrongElements | None
    ) -> None:
        self._keep(at, box, eager)
        if at in self._formed:
            self._tallies[at].add(actual, eager, wrong, box)
        if wrong is None:
            return
        self._wrong.add(at)
        mask, shape = (
            wrong.mask.any(-1) if actual.is_complex() else wrong.mask,
            self._actual[at].shape,
        )
        if mask.shape == shape:
            self._masks[at] = mask
        elif self._has_room:
            if at not in self._masks:
                self._masks[at] = mask.new_zeros(shape)
            boxes.narrowed(self._masks[at], box).copy_(mask)

    def _keep(self, at: int, box: Box, eager: Tensor) -> None:
        if eager.shape == self._values[at].shape:
            self._expected[at] = eager
        elif self._has_room:
            if at not in self._expected:
                self._expected[at] = blank(self._values[at])
            boxes.narrowed(self._expected[at], box).copy_(eager)


def well_formed(tape: Tape, actual: Sequence[Tensor]) -> set[int]:
    """The outputs that have eager's shapes and dtypes."""
    values = (tape.values[slot] for slot in tape.outputs)
    return {
        at
        for at, (got, value) in enumerate(zip(actual, values, strict=True))
        if got.shape == value.shape and got.dtype == value.dtype
    }


def blank(value: TensorMeta, device: str | None = None) -> Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device=device or value.device)


def undecided(decision: Decision, outputs: Sequence[int]) -> tuple[float, str]:
    """The greatest difference among the suspects that are left, and a sentence that gives it."""
    size, text = max(
        describe_difference(
            decision.actual[own], decision.eager[own], f"output {outputs[own]}", mask
        )
        for own, mask in decision.suspects.items()
    )
    return size, f"{text}, and {decision.undecided}"
