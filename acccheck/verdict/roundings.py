"""Finds which of eager's 16-bit roundings a kernel makes.

A Triton kernel makes none. A C++ kernel makes one wherever a later loop reloads what an earlier one
stored. Once they are known, a replay gives the kernel's very bits, and half a unit is allowance
enough.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import plain, same
from ..trace import eps
from ..trace.ops import HALF_TYPES
from ..trace.tape import SCALARS, RoundingPoint, Tape
from .replay import Replay

# The search may cost about what the full verdict does when it fails, and less on large tensors.
_MOST_TRIALS, _MOST_ELEMENTS = 400, 1 << 31
# A change has to lower one output's error by 2% to count as more than chance.
_PROGRESS = 0.02
# One last bit in 1,000 elements differs by float32 noise alone, and adds about this share.
_NEGLIGIBLE = 5e-5


def candidates(
    tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor], known: frozenset[RoundingPoint]
) -> Iterator[frozenset[RoundingPoint]]:
    """Ever better sets of roundings, by greedy searches that go downstream."""
    distance = functools.cache(functools.partial(_distance, tape, inputs, actual))
    work = sum(value.numel for value in tape.values)
    trials = min(_MOST_TRIALS, _MOST_ELEMENTS // max(work, 1))
    scalars = frozenset(point for point in tape.rounding_points if point[1] == SCALARS)
    singles = [frozenset([point]) for point in tape.rounding_points]

    overall = known
    starts = dict.fromkeys(
        (known, frozenset(), scalars, frozenset(tape.rounding_points), of_outputs(tape))
    )
    for best in sorted(starts, key=distance):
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


def of_outputs(tape: Tape) -> frozenset[RoundingPoint]:
    """The roundings of a kernel that goes on from its 16-bit outputs as it stored them."""
    if tape.in_float32:  # its source has been read, and only the values that it reloads are left
        return frozenset(point for point in tape.rounding_points if point[1] != SCALARS)
    changing = sum(1 << s.index for s in tape.steps if s.may_round)

    def origin(slot: int) -> int:
        return tape.history(slot).steps & changing

    stored = {origin(slot) for slot in tape.outputs if tape.values[slot].dtype in HALF_TYPES}
    return frozenset(e for e in tape.rounding_points if e[1] != SCALARS and origin(e[1]) in stored)


def _with_both_sides(tape: Tape, change: frozenset[RoundingPoint]) -> frozenset[RoundingPoint]:
    """Rounding one side of `==` parts equal values, as in `x == x.amax()`. That is a bug."""
    steps = {index for index, slot in change if slot != SCALARS and index < len(tape.steps)}
    tests = {index for index in steps if tape.steps[index].name in ("eq", "ne")}
    return change.union(
        point for point in tape.rounding_points if point[0] in tests and point[1] != SCALARS
    )


def _groups(tape: Tape) -> list[frozenset[RoundingPoint]]:
    """The edges by which several steps read one value; `x - max(x)` needs them changed together."""
    by_origin: dict[int, set[RoundingPoint]] = {}
    for index, slot in tape.rounding_points:
        if slot != SCALARS:
            by_origin.setdefault(tape.history(slot).steps, set()).add((index, slot))
    return [frozenset(group) for group in by_origin.values() if len(group) > 1]


def _distance(
    tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor], roundings: frozenset[RoundingPoint]
) -> float:
    """How far the kernel is from the replay with these roundings.

    Roots keep one flipped threshold from outweighing many last bits, and logarithms make each
    output count alike.
    """
    distance = 0.0
    values = Replay(tape, inputs, torch.float32, roundings).run()
    for got, value in zip(actual, values, strict=True):
        got, wanted = plain(got).float(), plain(value.to(got.dtype)).float()
        error = float(
            (got - wanted).abs().sqrt().nan_to_num(1, 1).masked_fill(same(got, wanted), 0).sum()
        )
        size = float(eps.finite(got).abs().sqrt().sum())
        distance += math.log(error + _NEGLIGIBLE * size + math.ulp(0))
    return distance
