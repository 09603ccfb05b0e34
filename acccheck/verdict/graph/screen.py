"""Cheap ways to pass the values of a large graph, which has too many for a verdict on each.

They never fail a value: what they cannot pass goes to the verdict.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...base.comparing import Band, all_inside, pieces, plain, same
from ...base.interrupts import reraise_interrupt
from ...trace.graph_recorder import Run
from ...trace.record import SizeLimits, TooLarge, record
from ..replay import FAILURES, Replay

# The verdict's replays of a graph below both sizes take a small part of the time to compile it.
_SMALL_STEPS, _SMALL_ELEMENTS = 64, 1 << 22
# In units, for 16-bit types and for wider ones: how far an element may be off after the few ops
# between two anchors, and how far all may be on average. A flipped last bit is 0.5 to 1 unit.
_EACH, _MEAN = {True: 4, False: 32}, {True: 1.25, False: 8}
# A common factor, in units of a 16-bit type. Roundings go up as often as down.
_BIAS = 0.25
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
    """The values that are not as accurate as eager's, going by one replay in a wider type."""
    expected = reference.outcome.values
    floats = [label for label, value in values.items() if plain(value).is_floating_point()]
    truths = wider(reference, arguments, floats, max_bytes) if floats else {}
    return {
        label: value
        for label, value in values.items()
        if label not in truths or not _is_as_accurate(value, expected[label], truths[label])
    }


def is_within_rounding(actual: Tensor, expected: Tensor, unit: float) -> bool:
    """Whether two tensors differ as they would after a few roundings of this size, with no replay.

    Each element is within a few units of its own size plus the mean size, and the mean error is
    smaller still. The means are over the elements that differ, so a mask's huge ones do not count.
    """
    if is_equal(actual, expected):
        return True
    if not (unit and expected.is_floating_point()) or expected.element_size() < 2:
        return False
    wide, is_half = torch.promote_types(expected.dtype, torch.float32), unit > 1e-4
    sums = []
    for got, wanted in pieces(actual, expected):
        differs = ~same(got, wanted)
        error = (got.to(wide) - wanted).masked_fill_(~differs, 0)
        size = wanted.to(wide).abs().masked_fill_(~differs, 0)
        excess = (error.abs() - _EACH[is_half] * unit * size).max()
        signed = (error * wanted.sign().nan_to_num(0)).sum()
        sums.append(torch.stack([differs.sum(), size.sum(), error.abs().sum(), signed, excess]))
    parts = torch.stack(sums).double()
    count, total, errors, bias = parts[:, :4].sum(0).tolist()
    return bool(
        math.isfinite(total)
        and float(parts[:, 4].max()) <= _EACH[is_half] * unit * total / count
        and errors <= _MEAN[is_half] * unit * total
        and (not is_half or abs(bias) <= (_BIAS + 2 / math.sqrt(count)) * unit * total)
    )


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
