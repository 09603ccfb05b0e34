"""Finds which of eager's 16-bit roundings a kernel makes.

A Triton kernel makes none. A C++ kernel makes one wherever a later loop reloads what an earlier one
stored. Once they are known, a replay gives the kernel's very bits, and half a unit is allowance
enough.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .replay import Replay
from .tape import SCALARS, Edge, Tape

# The search may cost about what the full verdict does when it fails, and less on large tensors.
_MOST_TRIALS, _MOST_ELEMENTS = 400, 1 << 31
# A change has to lower one output's error by 2% to count as more than chance.
_PROGRESS = 0.02


def candidates(
    tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor], known: frozenset[Edge]
) -> Iterator[frozenset[Edge]]:
    """Ever better sets of roundings, by a greedy search that goes downstream."""
    by_storage: dict[int, frozenset[Edge]] = {}
    for index, slot in tape.edges:
        key = -1 - index if slot == SCALARS else tape.history(slot).steps
        by_storage[key] = by_storage.get(key, frozenset()) | {(index, slot)}
    groups = [group for group in by_storage.values() if len(group) > 1]
    singles = [frozenset([edge]) for edge in tape.edges]
    work = sum(value.numel for value in tape.values)
    trials = min(_MOST_TRIALS, _MOST_ELEMENTS // max(work, 1))

    starts = dict.fromkeys((known, frozenset(), frozenset(tape.edges)))
    least, best = min(((_distance(tape, inputs, actual, s), s) for s in starts), key=lambda p: p[0])
    if best != known:
        yield best
    for changes in (singles, groups + singles):
        start = best
        for change in changes[:trials]:
            trial = best - change if change <= best else best | change
            distance = _distance(tape, inputs, actual, trial)
            if distance < least - _PROGRESS:
                least, best = distance, trial
        trials = max(0, trials - len(changes))
        if best != start:
            yield best


def _distance(
    tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor], roundings: frozenset[Edge]
) -> float:
    """The sum of the logarithms of the outputs' errors, so that each output counts alike."""
    distance = 0.0
    for got, value in zip(
        actual, Replay(tape, inputs, torch.float32, roundings).run(), strict=True
    ):
        if got.is_complex() or got.shape != value.shape:
            continue
        wanted = value.to(got.dtype).float()
        error, size = (
            float(t.abs().nan_to_num(0, 0).clamp(max=1e20).sum())
            for t in (got.float() - wanted, wanted)
        )
        distance += math.log(error + 1e-6 * min(size, 1e6 * error + wanted.numel()) + 1e-30)
    return distance
