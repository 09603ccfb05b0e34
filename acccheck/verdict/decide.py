"""The decision: which elements of a launch's outputs no rounding can explain.

`decide` is a pure function of a tape, its inputs and the kernel's outputs, so a live run and its
`replay.py` agree. Every element starts as a suspect, and each of the `RULES` in turn clears those
that it can explain. Each rule costs more than the one before, and the last looks only at the small
part of the launch that a suspect depends on. What no rule clears is wrong.

A pass proves little if rounding can explain nearly any value. `magnifying_op` tells when.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.comparing import Band, any_set, has_nan, outside, plain, same
from ..base.devices import HOST_CAP
from ..base.errors import ignoring
from ..tolerance import Tolerances
from ..trace import rules
from ..trace.graph_trace import NameRef
from ..trace.ops import ATTENTION, EXACT_KINDS, OpKind
from ..trace.rules import Carry, rule_of
from ..trace.tape import Tape, TapeStep
from . import roundings
from .envelope import Unsampled, Windows, bytes_needed
from .estimate import estimate_of, has_spread
from .jitter import Jitter, Signs
from .metrics import WrongElements, describe_difference
from .replay import FAILURES, JudgedLaunch, Replay, Roundings

Comparator = Callable[[Tensor, Tensor], bool]

# The estimate takes about a quarter of the memory of the envelope: half the width, fewer copies.
_ESTIMATE_SAVING = 4
# A 16-bit rounding that the estimate lacks moves the last bit of a quarter of the elements or so.
# Float32 noise alone moves about one in 1,000, and this share is twice that.
_MANY = 0.002
# An element is far beyond any rounding when it is outside this many times its estimate. The
# envelope grants twice the estimate, and 16 times that for a long sum of equal terms.
_FAR = 32

# What undefined memory is filled with in turn. A NaN reaches whatever arithmetic depends on it; the
# large values, which float16 can still hold, reach what a comparison does.
_FILLS = (math.nan, 1e4, -1e4)

# A difference shows when it is half of the element and a quarter of a typical one (the root
# mean square of those that are not zero). That leaves out the near-zero elements of any large sum.
_OF_ELEMENT, _OF_TYPICAL = 0.5, 0.25
# And such differences must make up this share of the output: of its squared norm, or of the
# elements of a mask or of indices. Rounding to bfloat16 flips 0.1% to 0.3% of a relu's mask.
_OF_OUTPUT = 0.005


@dataclass(frozen=True)
class Criteria:
    """What the user asks of a verdict, and the memory that it may take."""

    tolerances: Tolerances | None = None
    comparator: Comparator | None = None
    max_bytes: int = HOST_CAP
    # Without sampling, the envelope is left out. A value then passes or stays undecided.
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

    def has_room_for_estimate(self, tape: Tape) -> bool:
        return bytes_needed(tape) <= _ESTIMATE_SAVING * self.max_bytes


class Hints(NamedTuple):
    """What earlier launches or pieces have shown. A launch is never first failed under hints."""

    roundings: Roundings = frozenset()  # the 16-bit roundings to try first
    search: bool = True  # whether to look for better ones
    # Outputs that have failed already, whose suspects are only counted. For each, whether most
    # of its suspects have proved to be wrong.
    failed_outputs: Mapping[int, bool] = {}


@dataclass(kw_only=True)
class Decision(JudgedLaunch):
    """One launch, or one tile of it, as the rules leave it.

    The rules shrink `suspects`, and the last one moves what is left to `wrong`. A suspect that
    stays is undecided.
    """

    criteria: Criteria
    hints: Hints
    unlike_eager: list[int] = field(default_factory=list)  # the outputs that had any suspects
    wrong: dict[int, WrongElements] = field(default_factory=dict)
    undecided: str | None = None  # why the suspects that are left could not be judged
    missed_many: bool = False  # whether the estimate left many suspects under any roundings
    # Whether the estimate is likely to serve later launches: it took in all of every output, or it
    # is a graph's, which has nothing to learn from a launch.
    estimate_serves: bool = False

    @property
    def passed(self) -> bool:
        return not (self.wrong or self.suspects)


def decide(
    tape: Tape,
    inputs: Sequence[Any],
    actual: Sequence[Tensor],
    eager: Sequence[Tensor],
    criteria: Criteria,
    hints: Hints | None = None,
    outputs: Iterable[int] | None = None,
) -> Decision:
    """Judges these `outputs`, or all. Every output has eager's shape and dtype."""
    judged = range(len(actual)) if outputs is None else outputs
    everything = dict.fromkeys(judged, torch.ones((), dtype=torch.bool))
    launch, hints = (tape, inputs, list(actual), eager, everything), hints or Hints()
    decision = Decision(*launch, roundings=hints.roundings, criteria=criteria, hints=hints)
    for rule in RULES:
        if decision.suspects:
            rule(decision)
    return decision


def _users_own_test(decision: Decision) -> None:
    """Where the user has set a comparator or a fixed tolerance, it alone decides."""
    comparator, eager = decision.criteria.comparator, decision.eager
    fixed = [decision.criteria.fixed(output.dtype) for output in eager]
    if chosen := [at for at in decision.suspects if comparator or fixed[at]]:
        _take_eager_where_undefined(decision)
    for at in chosen:
        del decision.suspects[at]
        actual, tolerance = decision.actual[at], fixed[at]
        if comparator is not None:
            if not comparator(actual, eager[at]):
                decision.wrong[at] = WrongElements(~same(plain(actual), plain(eager[at])))
        elif tolerance and (mask := _beyond(actual, eager[at], *tolerance)).any():
            decision.wrong[at] = WrongElements(mask, tolerance)


def _near_eager(decision: Decision) -> None:
    """An element equals eager's, or is a computed float32 or float64 within a few units of it."""
    bands = list(map(Band, decision.eager, allowances_around_eager(decision.tape)))
    masks = {at: outside(decision.actual[at], bands[at]) for at in decision.suspects}
    decision.suspects = {at: mask for at, mask in masks.items() if mask is not None}
    decision.unlike_eager = list(decision.suspects)


def _undefined(decision: Decision) -> None:
    """An element depends on `empty`, or is one of attention's unused results."""
    if _take_eager_where_undefined(decision):
        _near_eager(decision)


def _within_estimate(decision: Decision) -> None:
    """An element is within the running error estimate of a float32 replay.

    For one kernel, the replay makes those of eager's 16-bit roundings that bring it nearest to the
    kernel. For a stretch of a graph, each of them counts as an error.
    """
    tape = decision.tape
    if not decision.criteria.has_room_for_estimate(tape):
        return
    best = _estimated(decision, decision.roundings)
    may_lack_roundings = bool(tape.rounding_points) and not has_spread(tape)
    if best.has_many and may_lack_roundings and decision.hints.search:
        for found in _better_roundings(decision, best.masks):
            if (other := _estimated(decision, found)).missed < best.missed:
                best, decision.roundings = other, found
            if not best.missed:
                break
    decision.missed_many = best.has_many
    decision.estimate_serves = not best.missed or (tape.of_graph and bool(best.bands))
    left = {at: own & best.masks[at] for at, own in decision.suspects.items() if at in best.masks}
    decision.suspects = {at: mask for at, mask in left.items() if mask.any()}
    is_reliable = best.bands and not (best.has_many and may_lack_roundings)
    for at in decision.suspects if is_reliable else ():
        far = outside(decision.actual[at], best.bands[at].times(_FAR))
        if far is not None and not tape.may_jump(tape.outputs[at]):
            decision.far[at] = far


def _within_envelope(decision: Decision) -> None:
    """An element is within twice the spread of jittered float64 replays, or one lands on it.

    This is Monte Carlo arithmetic, and the only rule that finds an element wrong by itself.
    """
    tape, failed = decision.tape, decision.hints.failed_outputs
    if not decision.criteria.sampling:
        decision.undecided = "no jittered replay was asked for"
        return
    for at, mask in list(decision.suspects.items()):
        if at in failed:
            del decision.suspects[at]
            if failed[at]:
                decision.wrong[at] = WrongElements(mask)
        elif not tape.may_vary(tape.outputs[at]):  # no replay could differ from eager's
            del decision.suspects[at]
            decision.wrong[at] = WrongElements(mask, (0.0, 0.0), most_suspects=True)
    try:
        if decision.suspects:
            decision.wrong |= Windows(decision, decision.criteria.max_bytes).find_wrong()
        decision.suspects = {}
    except Unsampled as reason:
        decision.undecided = str(reason)


# Everything that can accept an element, in the order in which it is tried.
RULES = (_users_own_test, _near_eager, _undefined, _within_estimate, _within_envelope)


def allowances_around_eager(tape: Tape) -> list[float]:
    """For each output: a few units if it is a computed float32 or float64, and else nothing."""
    wide = (torch.float32, torch.float64, torch.complex64, torch.complex128)
    outputs = ((tape.values[slot].dtype, tape.history(slot).inexact) for slot in tape.outputs)
    return [
        rules.FUNCTION * rules.unit(dtype) if inexact and dtype in wide else 0.0
        for dtype, inexact in outputs
    ]


def undecided(decision: Decision, outputs: Sequence[int]) -> tuple[float, str]:
    """The greatest difference among the suspects that are left, and a sentence that gives it."""
    size, text = max(
        describe_difference(decision.actual[at], decision.eager[at], f"output {outputs[at]}", mask)
        for at, mask in decision.suspects.items()
    )
    return size, f"{text}, and {decision.undecided}"


def _beyond(actual: Tensor, eager: Tensor, rtol: float, atol: float) -> Tensor:
    actual, eager = plain(actual), plain(eager)
    if actual.element_size() < 4:
        actual, eager = actual.float(), eager.float()
    return ~torch.isclose(actual, eager, rtol, atol, equal_nan=True)


class _Estimated(NamedTuple):
    bands: Sequence[Band]  # none if the estimate is void
    masks: dict[int, Tensor]  # of the elements outside them
    missed: int
    has_many: bool


def _estimated(decision: Decision, chosen: Roundings) -> _Estimated:
    """Every output counts, not only the suspect ones, as it does on the fast path."""
    estimate, bands = estimate_of(decision.tape, decision.inputs, chosen), []
    with ignoring(*FAILURES):
        bands = estimate.bands()
    bands = [] if any_set(estimate.alarms) else bands
    masks = {} if bands else dict(decision.suspects)
    for at, band in enumerate(bands):
        mask = outside(actual := decision.actual[at], band)
        if at in decision.suspects and has_nan([actual]):
            # Some choice of 16-bit roundings may give a NaN, but that is no excuse.
            new = plain(actual).isnan() & ~plain(decision.eager[at]).isnan()
            mask = new if mask is None else mask | new
        if mask is not None:
            masks[at] = mask
    counts = {at: int(mask.count_nonzero()) for at, mask in masks.items()}
    has_many = any(count > _MANY * masks[at].numel() for at, count in counts.items())
    return _Estimated(bands, masks, sum(counts.values()), has_many)


def _better_roundings(decision: Decision, missed: Mapping[int, Tensor]) -> Iterator[Roundings]:
    """The search takes hundreds of replays, so it is made on small windows of the launch: the
    worst one of each group of outputs that are cut alike."""
    windows, chosen = Windows(decision, decision.criteria.max_bytes), decision.roundings
    tiles = windows.worst_first(missed)
    for group in dict.fromkeys(tile.outputs for tile in tiles):
        window, origins = windows.window(next(t for t in tiles if t.outputs == group), {})
        known = frozenset(own for own, point in origins.items() if point in chosen)
        others = chosen.difference(origins.values())
        with ignoring(*FAILURES):
            for found in roundings.candidates(window, known):
                chosen = others.union(origins[point] for point in found)
                yield chosen


def _take_eager_where_undefined(decision: Decision) -> bool:
    """Returns whether any output may have undefined elements."""
    found = False
    for at, mask in _undefined_elements(decision.tape, decision.inputs):
        found = True
        if at in decision.suspects:
            decision.actual[at] = torch.where(mask, decision.eager[at], decision.actual[at])
    return found


def _undefined_elements(tape: Tape, inputs: Sequence[Any]) -> Iterator[tuple[int, Tensor]]:
    """Outputs, each with a mask of elements that have no defined value, and are never compared."""
    sources = sum(1 << step.index for step in tape.steps if step.kind is OpKind.EMPTY)
    if tainted := [at for at, s in enumerate(tape.outputs) if tape.history(s).steps & sources]:
        zeroed = Replay(tape, inputs, None).run()
        for fill in _FILLS:
            filled = _with_memory_filled(tape, inputs, fill) or zeroed
            for at in tainted:
                changed = ~same(plain(filled[at]), plain(zeroed[at]))
                yield at, changed.any(-1) if zeroed[at].is_complex() else changed
    attentions = (step for step in tape.steps if step.name in ATTENTION and len(step.results) > 2)
    for step in attentions:
        # All of an unused result; and of one kernel's logsumexp, the padding after the last query.
        is_padded = step.name == "_scaled_dot_product_efficient_attention"
        for at, slot in enumerate(tape.outputs):
            if slot in step.results[1 if is_padded else 2 :]:
                value = tape.values[slot]
                mask = torch.ones(value.shape, dtype=torch.bool, device=value.device)
                if slot == step.results[1]:
                    mask[..., : tape.values[step.reads[0]].shape[-2]] = False
                yield at, mask


def _with_memory_filled(tape: Tape, inputs: Sequence[Any], fill: float) -> list[Tensor] | None:
    """Eager's outputs if `empty` gives this number. None if that makes an op raise."""
    replay = Replay(tape, inputs, None)
    with ignoring(*FAILURES):
        for step, _, (result, *_) in replay.steps():
            if step.kind is OpKind.EMPTY:
                # An integer may be an index, so it gets the least value that is not zero.
                is_float = tape.values[step.results[0]].continuous and result.element_size() > 1
                result.fill_(fill if is_float else 1)
        return replay.outputs()
    return None


def magnifying_op(decision: Decision) -> str | None:
    """For a pass that proves little, the op where a jittered replay first differs from eager's.

    The note is for a user who wonders why a right kernel's output is far from eager's. Three things
    that every healthy model has do not earn it: a few flipped elements in a large output, a dropout
    mask that differs, and a float32 sum that cancels to nearly zero and is then left that small.
    Nor do outputs that differ by a tie.
    """
    tape, ancestors = decision.tape, 0
    for at in decision.unlike_eager:
        if _differs_visibly(decision.actual[at], decision.eager[at]):
            ancestors |= tape.history(tape.outputs[at]).steps
    is_exact = not tape.rounding_points and all(step.kind in EXACT_KINDS for step in tape.steps)
    if is_exact or not ancestors:
        return None
    signs = Signs(tape)
    for pair in range(3):  # one of each kind of noise
        with ignoring(*FAILURES):
            jittered = Jitter(tape, decision.inputs, torch.float32, signs, pair, 1)
            if found := _first_divergence(jittered, decision.inputs, ancestors):
                return str(found.op)
    return None


def _differs_visibly(first: Tensor, second: Tensor) -> bool:
    first, second = plain(first), plain(second)
    wide = torch.promote_types(second.dtype, torch.float32)
    if second.is_floating_point():  # nearly every output is plainly near, and three passes tell
        first, second = first.to(wide), second.to(wide)
        distance, norm = torch.stack([(first - second).norm(), second.norm()]).tolist()
        if distance < _OF_OUTPUT**0.5 * norm < math.inf:
            return False
    if not (differs := ~same(first, second)).any():
        return False
    if second.dtype in (torch.bool, torch.int32, torch.int64):  # narrower ones are quantised values
        return int(differs.count_nonzero()) >= _OF_OUTPUT * differs.numel()
    first, second = first.to(wide), second.to(wide)
    if (differs & ~(first.isfinite() & second.isfinite())).any():
        return True
    size = rules.finite(torch.maximum(first.abs(), second.abs()))
    peak = size.max()  # dividing by it keeps the squares in range
    size, gap = size / peak, rules.finite(first / peak - second / peak).abs()
    typical = float(size.norm()) / max(1, int(size.count_nonzero())) ** 0.5
    shows = gap > (size * _OF_ELEMENT).clamp(min=typical * _OF_TYPICAL)
    return bool((gap * shows).square().sum() >= _OF_OUTPUT * size.square().sum())


def _first_divergence(jittered: Jitter, inputs: Sequence[Any], ancestors: int) -> TapeStep | None:
    tape, first, diverged = jittered.tape, None, set[int]()
    eager_steps = Replay(tape, inputs, None).steps()
    for (step, _, eager), (_, _, other) in zip(eager_steps, jittered.steps(), strict=True):
        if step.kind is OpKind.VIEW:
            diverged.update(step.results if step.reads[0] in diverged else ())
        elif step.kind is OpKind.DISCRETE and tape.history(step.results[0]).drawn:
            # A dropout mask that differs is one more random mask: go on with eager's.
            for mask, eagers in zip(other, eager, strict=True):
                mask.copy_(eagers)
        elif (
            ancestors >> step.index & 1
            and step.kind is not OpKind.EMPTY
            and any(map(_differs_visibly, other, eager))
        ):
            first = first or step
            overflows = not all(plain(t).isfinite().all() for t in (*other, *eager))
            before = tape.history(step.results[0]).steps
            follows_16_bits = any(before >> index & 1 for index, _ in tape.rounding_points)
            if overflows or follows_16_bits or _magnifies(step, tape, diverged):
                return first
            diverged.update(step.results)
    return None


def _magnifies(step: TapeStep, tape: Tape, diverged: set[int]) -> bool:
    """Whether the step can turn an error of a few units of some terms into a large one."""
    carry = rule_of(step).carry
    if step.kind in (OpKind.MOVE, OpKind.CAST, OpKind.ROUNDED):
        return not tape.values[step.results[0]].continuous or rule_of(step).shows_sign
    if carry is Carry.MULTIPLIES:
        return type(step.args[1]) is NameRef and step.args[1].name in diverged  # a noisy divisor
    is_linear = carry in (Carry.ADDS, Carry.FUSES, Carry.REDUCES, Carry.ACCUMULATES)
    return not is_linear and step.kind not in (OpKind.MOMENTS, OpKind.BOUNDED)
