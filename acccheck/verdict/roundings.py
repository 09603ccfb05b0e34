"""Finds which of eager's 16-bit roundings a kernel makes, and the errors that they could hide.

A Triton kernel makes none. A C++ kernel makes one wherever a later loop reloads what an earlier one
stored. Once they are known, a replay gives the kernel's very bits, and half a unit is allowance
enough. There are three tools:

- `drop_impossible_roundings` is for a kernel whose source shows that it computes in float32. It
  rounds only the values that it stores and loads again, which the reference marks with `reloaded`,
  and the constants that the compiler rounded for it.
- `candidates` searches the roundings that are left for those that fit the kernel's outputs.
- Where none fit, `scaled_outputs` finds a common factor, such as 1.001, that is smaller than
  each element's 16-bit allowance.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from ..base.comparing import Band, inside, plain, same
from ..base.errors import ignoring
from ..trace import rules
from ..trace.ops import HALF_TYPES, MATMULS, SCATTERS, OpKind
from ..trace.tape import SCALARS, RoundingPoint, Tape, TapeStep, round_scalar
from .estimate import Estimate
from .replay import FAILURES, JudgedLaunch, Replay, Roundings, Values

# The search may cost about what the full verdict does when it fails, and less on large tensors.
_MOST_TRIALS, _MOST_ELEMENTS = 400, 1 << 31
# A change has to lower one output's error by 2% to count as more than chance.
_PROGRESS = 0.02
# One last bit in 1,000 elements differs by float32 noise alone, and adds about this share.
_NEGLIGIBLE = 5e-5

# A factor is found when this many distinct values are outside this many times the estimate, and
# the factor brings all but this share of them back. These are margins, chosen and not derived: the
# zoo's kernels must pass with them, and `benchmarks.faults --kinds scale` shows what they catch.
_WITNESSES, _WIDENING, _LEFT_OVER = 16, 8, 0.25
# Less than this can be the float32 error of one long sum that all elements are divided by.
_SMALLEST_FACTOR = 2.0**-11
# A rounding shifts an output as a whole if it rounds this few values, or if this share of its
# effect goes one way. All subsets of such roundings are tried, so there may be only a few: 8 make
# 255 replays. Roundings that go either way by chance have a share of one over the root of their
# number, which is 0.25 at 16 values.
_FEW_VALUES, _ONE_WAY, _MOST_SHIFTING = 16, 0.3, 8
_UP_TO_FLOAT32 = (*HALF_TYPES, torch.float32)


def candidates(launch: JudgedLaunch, known: Roundings) -> Iterator[Roundings]:
    """Ever better sets of roundings, by greedy searches that go downstream."""
    tape, distance = launch.tape, functools.cache(functools.partial(_distance, launch))
    work = sum(value.numel for value in tape.values)
    trials = min(_MOST_TRIALS, _MOST_ELEMENTS // max(work, 1))
    scalars = frozenset(point for point in tape.rounding_points if point[1] == SCALARS)
    singles = [frozenset([point]) for point in tape.rounding_points]

    overall = known
    starts = known, Roundings(), scalars, frozenset(tape.rounding_points), _of_outputs(tape)
    for best in sorted(dict.fromkeys(starts), key=distance):
        for changes in ([], singles, _groups(tape) + singles):
            for change in changes:
                if distance.cache_info().currsize >= trials:
                    break
                change = _with_both_sides(tape, change)
                trial = best - change if change <= best else best | change
                if distance(trial) < distance(best) - _PROGRESS:
                    best = trial
            if distance(best) < distance(overall):
                overall = best
                yield best


def _of_outputs(tape: Tape) -> Roundings:
    """The roundings of a kernel that goes on from its 16-bit outputs as it stored them."""
    if tape.in_float32:  # its source has been read, and only the values that it reloads are left
        return frozenset(point for point in tape.rounding_points if point[1] != SCALARS)
    changing = sum(1 << s.index for s in tape.steps if s.may_round)

    def origin(slot: int) -> int:
        return tape.history(slot).steps & changing

    stored = {origin(slot) for slot in tape.outputs if tape.values[slot].dtype in HALF_TYPES}
    return frozenset(e for e in tape.rounding_points if e[1] != SCALARS and origin(e[1]) in stored)


def _with_both_sides(tape: Tape, change: Roundings) -> Roundings:
    """Rounding only one side of `==` is a bug, since `x == x.amax()` then finds no maximum."""
    steps = {index for index, slot in change if slot != SCALARS and index < len(tape.steps)}
    tests = {index for index in steps if tape.steps[index].name in ("eq", "ne")}
    return change.union(p for p in tape.rounding_points if p[0] in tests and p[1] != SCALARS)


def _groups(tape: Tape) -> list[Roundings]:
    """The points at which several steps read one value. `x - max(x)` needs all changed at once."""
    by_origin: dict[int, set[RoundingPoint]] = {}
    for index, slot in tape.rounding_points:
        if slot != SCALARS:
            by_origin.setdefault(tape.history(slot).steps, set()).add((index, slot))
    return [frozenset(group) for group in by_origin.values() if len(group) > 1]


def _distance(launch: JudgedLaunch, roundings: Roundings) -> float:
    """How far the kernel is from the replay with these roundings.

    Roots keep one flipped threshold from outweighing many last bits, and logarithms make each
    output count alike.
    """
    distance = 0.0
    values = Replay(launch.tape, launch.inputs, torch.float32, roundings).run()
    for got, value in zip(launch.actual, values, strict=True):
        got, wanted = plain(got).float(), plain(value.to(got.dtype)).float()
        errors = (got - wanted).abs().sqrt().nan_to_num(1, 1).masked_fill(same(got, wanted), 0)
        size = float(rules.finite(got).abs().sqrt().sum())
        distance += math.log(float(errors.sum()) + _NEGLIGIBLE * size + math.ulp(0))
    return distance


def reloaded(tensor: Tensor) -> Tensor:
    """Inside a reference: marks a value that the kernel stores in 16 bits and loads again."""
    # Not by its class, since a dump's reference has its own copy of this package.
    recorder = _get_current_dispatch_mode()
    if (tape := getattr(recorder, "tape", None)) is not None:
        tape.reloaded.add(tape.values[recorder.slot_of(tensor)].storage)  # type: ignore[union-attr]
    return tensor


def drop_impossible_roundings(tape: Tape, literals: Collection[float]) -> None:
    """`literals` are the magnitudes of the floats in the kernel's source."""
    from_inputs = {tape.values[slot].storage for slot in tape.inputs}
    doubtful_scalars: set[int] = set()
    rounded_ahead = 0  # a bit for each step whose result the compiler may have rounded
    for step in tape.steps:
        is_constant = from_inputs.isdisjoint(tape.values[slot].storage for slot in step.reads)
        if not is_constant:
            from_inputs.update(tape.values[slot].storage for slot in step.results)
        if not _has_exact_scalars(tape, step, literals):
            if (step.index, SCALARS) in tape.rounding_points:
                doubtful_scalars.add(step.index)
            else:
                rounded_ahead |= 1 << step.index
        is_half = any(tape.values[slot].dtype in HALF_TYPES for slot in step.results)
        is_filled = step.kind is OpKind.MOVE and any(type(leaf) is float for leaf in step.args)
        if is_constant and is_half and not is_filled and step.may_round:
            rounded_ahead |= 1 << step.index

    stored = _copies_of(tape, tape.reloaded)

    def is_possible(index: int, slot: int) -> bool:
        if slot == SCALARS:
            return index in doubtful_scalars or tape.rounding_points[index, slot] not in HALF_TYPES
        if tape.values[slot].storage in stored:
            return True
        finds_extremum = index < len(tape.steps) and tape.steps[index].saved_extremum is not None
        return finds_extremum or bool(tape.history(slot).steps & rounded_ahead)

    tape.in_float32 = not rounded_ahead
    tape.rounding_points = {p: to for p, to in tape.rounding_points.items() if is_possible(*p)}


def _copies_of(tape: Tape, storages: set[int]) -> set[int]:
    """These storages, and the copies to which the tape puts their rounding off."""
    found = set(storages)
    for step in tape.steps:
        carried = (slot for slot in step.reads if (step.index, slot) not in tape.rounding_points)
        is_copy = step.kind in (OpKind.MOVE, OpKind.CAST)
        if is_copy and any(tape.values[slot].storage in found for slot in carried):
            found.update(tape.values[slot].storage for slot in step.results)
    return found


def _has_exact_scalars(tape: Tape, step: TapeStep, literals: Collection[float]) -> bool:
    """Whether the source has each of the step's numbers as it is, and none of them rounded."""
    dtypes = {tape.values[slot].dtype for slot in (*step.reads, *step.results)}
    kinds = (int, float) if (step.index, SCALARS) in tape.rounding_points else (float,)
    scalars = [leaf for leaf in (*step.args, *step.kwargs.values()) if type(leaf) in kinds]

    def appears(number: float) -> bool:
        return abs(number) in literals or (number != 0 and abs(1 / number) in literals)

    # Inductor rounds a scalar in order to match eager, which keeps a factor in float32. So AdamW's
    # 1.0 is another constant, though it is also its factor of 0.999 in bfloat16.
    is_factor = step.name in ("mul", "div")
    return all(
        (rounded := round_scalar(scalar, dtype)) == scalar
        or (appears(scalar) and (is_factor or not appears(rounded)))
        for dtype in dtypes.intersection(HALF_TYPES)
        for scalar in scalars
    )


def scaled_outputs(launch: JudgedLaunch, outputs: Sequence[int]) -> dict[int, Tensor]:
    """Masks of those of these outputs that are a replay's values times a factor other than 1."""
    tape, actual = launch.tape, launch.actual
    # A graph's small factors are found by running it in float32.
    has_halves = any(dtype in HALF_TYPES for dtype in tape.rounding_points.values())
    if tape.of_graph or not (has_halves and _knows_every_rounding(tape)):
        return {}
    dense = [at for at in outputs if actual[at].layout == torch.strided]
    # The search for the kernel's roundings may have rounded a constant only to make up for its
    # error. And that error may have kept it from seeing a rounding that the kernel does make.
    unscaled = frozenset(point for point in launch.roundings if point[1] != SCALARS)
    guesses = Roundings(), launch.roundings, unscaled, unscaled | _of_outputs(tape)
    found: dict[int, Tensor] = {}
    for guess in dict.fromkeys(guesses):
        if left := [at for at in dense if at not in found and actual[at].dtype in _UP_TO_FLOAT32]:
            with ignoring(*FAILURES):
                found |= _scaled_under(launch, guess, left)
    return found


def _scaled_under(launch: JudgedLaunch, guess: Roundings, outputs: list[int]) -> dict[int, Tensor]:
    """The same for the replay with one set of roundings.

    Rounding a constant or a broadcast value gives such a factor too, and is legal, so an output
    counts only if no choice of those roundings gives it.
    """
    actual, bands = launch.actual, _wide_bands(launch, guess)
    masks = {at: ~inside(actual[at], bands[at]) for at in outputs}
    masks = {at: m for at, m in masks.items() if _factor_explains(actual[at], bands[at], m)}
    values = {at: bands[at].value for at in masks}
    points = launch.tape.rounding_points if masks else {}
    shifting = [point for point in points if _shifts(launch, guess, point, values)]
    if len(shifting) > _MOST_SHIFTING:
        return {}
    for size in range(len(shifting)):
        for toggled in itertools.combinations(shifting, size + 1):
            bands = _wide_bands(launch, guess.symmetric_difference(toggled))
            masks = {at: m for at, m in masks.items() if not _explains(actual[at], bands[at], m)}
    return masks


def _knows_every_rounding(tape: Tape) -> bool:
    """Whether no op may round to 16 bits inside, as attention and atomics do."""
    return not any(
        (step.kind is OpKind.OPAQUE and step.name not in MATMULS)
        or (step.kind is OpKind.SUM and step.name in SCATTERS)
        or rules.reduced_precision(step, tape.values[step.results[0]].device)
        for step in tape.steps
    )


def _wide_bands(launch: JudgedLaunch, roundings: Roundings) -> list[Band]:
    bands = Estimate(launch.tape, launch.inputs, roundings).bands()
    # A flipped rounding is a whole step already, so only the relative part needs the margin.
    least = rules.FUNCTION * rules.unit(torch.float32)
    return [band._replace(relative=_WIDENING * (band.relative + least)) for band in bands]


def _explains(actual: Tensor, band: Band, outside: Tensor) -> bool:
    return bool((~inside(actual, band)).sum() < _LEFT_OVER * outside.sum())


def _factor_explains(actual: Tensor, band: Band, outside: Tensor) -> bool:
    if len(band.value[outside].float().unique()) < _WITNESSES:
        return False
    ratio = (actual.double() / band.value).flatten()
    ratio = ratio[(ratio - 1).abs() < 0.1]  # without zeros, denormals and cancelled elements
    factor = float(ratio.mean())
    if not abs(factor - 1) > _SMALLEST_FACTOR:
        return False
    return _explains(actual, band._replace(value=band.value.float() * factor), outside)


def _shifts(launch: JudgedLaunch, guess: Roundings, point: RoundingPoint, outputs: Values) -> bool:
    """Whether one rounding more or less moves any of these outputs as a whole."""
    toggled = Replay(launch.tape, launch.inputs, torch.float32, guess ^ {point}).run()
    effects = [rules.finite((toggled[at] - v) * v.sign()).double() for at, v in outputs.items()]
    few = point[1] == SCALARS or launch.tape.values[point[1]].numel <= _FEW_VALUES
    return any(abs(e.sum()) > (0 if few else _ONE_WAY) * e.abs().sum() for e in effects)
