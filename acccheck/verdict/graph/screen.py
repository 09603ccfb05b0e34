"""Cheap ways to pass the values of a large graph, whose jittered replays would cost too much.

They never fail a value: what they cannot pass goes to the verdict.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...base.comparing import Band, all_inside, pieces, plain
from ...base.interrupts import reraise_interrupt
from ...trace.graph_recorder import Run
from ...trace.record import SizeLimits, TooLarge, record
from ..replay import FAILURES, Replay

# The verdict's replays of a graph below both sizes take a small part of the time to compile it.
_SMALL_STEPS, _SMALL_ELEMENTS = 64, 1 << 22
# Units of float32 or float64 for each square root of the steps: errors add up as a random walk.
_UNITS = 2
# Two roundings of one computation have errors of like size, though not the same ones. The largest
# of a tensor's errors varies more from run to run than their norm does.
_TIMES_EAGERS_NORM, _TIMES_EAGERS_PEAK = 2, 4


def is_large(run: Run) -> bool:
    return len(run.trace.steps) >= _SMALL_STEPS or run.elements >= _SMALL_ELEMENTS


def is_equal(actual: Tensor, expected: Tensor) -> bool:
    return bool(all_inside([actual], [Band(expected)]))


def screened(
    reference: Run, arguments: Mapping[str, Any], values: dict[str, Tensor], max_bytes: int
) -> dict[str, Tensor]:
    """The values that are neither very near eager's, nor as accurate as eager's."""
    expected = reference.outcome.values
    units = _UNITS * math.sqrt(len(reference.trace.steps))
    left = {k: v for k, v in values.items() if not _is_near(v, expected[k], units)}
    floats = [label for label, value in left.items() if plain(value).is_floating_point()]
    truths = wider(reference, arguments, floats, max_bytes) if floats else {}
    return {
        label: value
        for label, value in left.items()
        if label not in truths or not _is_as_accurate(value, expected[label], truths[label])
    }


def _is_near(actual: Tensor, expected: Tensor, units: float) -> bool:
    """Whether each element is within `units` of its own size plus the tensor's mean size."""
    got, wanted = plain(actual), plain(expected)
    if not wanted.is_floating_point() or wanted.element_size() < 4:
        return False
    relative = units * torch.finfo(wanted.dtype).eps
    floor = (relative * wanted.abs().mean()).nan_to_num(0, 0, 0)
    return bool(all_inside([got], [Band(wanted, relative, floor)]))


def wider(
    reference: Run, arguments: Mapping[str, Any], labels: list[str], max_bytes: int
) -> dict[str, Tensor]:
    """One replay in the next wider type, if there is room for it."""
    function, inputs = reference.trace.only(labels).as_function(arguments)
    try:
        # An op holds its operands and its result, and each takes four bytes or more an element.
        _, tape = record(function, inputs, SizeLimits(tensor=max_bytes / 16))
    except TooLarge:
        return {}
    narrow = any(v.dtype in (torch.float16, torch.bfloat16) for v in tape.values)
    wide = torch.float32 if narrow else torch.float64
    if tape.peak_elements() * wide.itemsize > max_bytes:
        return {}
    try:
        return dict(zip(labels, Replay(tape, inputs, wide).run(), strict=True))
    except FAILURES as error:
        reraise_interrupt(error)
        return {}


def _is_as_accurate(actual: Tensor, eager: Tensor, truth: Tensor) -> bool:
    if truth.shape != eager.shape:
        return False
    if not actual.numel():
        return True
    sizes = torch.stack([_errors(*part) for part in pieces(*map(plain, (actual, eager, truth)))])
    own_norm, eagers_norm = sizes[:, 0].norm(dim=0)
    own_peak, eagers_peak = sizes[:, 1].amax(0)
    return bool(
        (own_norm <= _TIMES_EAGERS_NORM * eagers_norm)
        & (own_peak <= _TIMES_EAGERS_PEAK * eagers_peak)
    )


def _errors(got: Tensor, wanted: Tensor, exact: Tensor) -> Tensor:
    """The norms of the result's and eager's errors, and then their peaks."""
    own, eagers = ((value.to(exact.dtype) - exact).abs() for value in (got, wanted))
    own, eagers = own.masked_fill(got == wanted, 0), eagers.nan_to_num(0, 0, 0)  # infinities too
    return torch.stack([own.norm(), eagers.norm(), own.max(), eagers.max()]).view(2, 2)
