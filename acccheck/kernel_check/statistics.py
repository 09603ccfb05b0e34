"""What a kernel's outputs looked like, and where NaNs came from. No verdict depends on it.

Measuring costs a second replay and several passes, so few launches are measured. Every judged
launch is watched for a NaN, which the verdict notices at no cost.
"""

from __future__ import annotations

import dataclasses
import math
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..base.boxes import Box, narrowed
from ..base.comparing import has_nan, pieces, plain, same
from ..base.errors import ignoring
from ..base.guard import guard
from ..base.sources import shorten
from ..plan import Op
from ..plan.slicing import ancestors, function_of
from ..session.state import KernelNaN
from ..trace.graph_trace import widened_values
from ..trace.ops import HALF_TYPES, UNINITIALIZED
from ..verdict import Verdict
from .launch_loop import CheckedLaunch

# Judged launches 1, 10, 100...: six measurements of each kernel in a run of 100,000 steps.
MEASURED = frozenset(10**power for power in range(19))
# For each element of a launch's largest tensor: following a NaN holds a few float32 values whole.
_TRACING_BYTES = 16

# An output's position, a box of it (empty for all of it), and eager's values there.
Expected = tuple[int, Box, Tensor]


def observe(launch: CheckedLaunch, verdict: Verdict, is_due: bool) -> None:
    """Adds a launch's output statistics to its kernel's record when due, and notes a first NaN.

    Call it before the launch is counted, and before a fallback overwrites the outputs. A fault in
    it is logged, not raised.
    """
    session, record = launch.check.session, launch.check.blamed_site.record
    with guard(f"measuring {record.name}"):
        due = is_due or not (verdict.passed or record.failed)
        may_have_nan = verdict.maybe_nan or not verdict.passed
        # What `empty` leaves in an output is not the model's, and may be our own poison.
        if not (due or may_have_nan) or launch.check.has_op(UNINITIALIZED):
            return
        with_nan = [at for at, own in enumerate(launch.actual) if may_have_nan and has_nan([own])]
        is_first = bool(with_nan) and record.first_nan is None
        if due or is_first:
            outputs = _measure(launch, verdict)
            with session.lock:
                record.add_outputs(outputs)
        if is_first:
            is_runs_first, at = session.report.first_nan() is None, with_nan[0]
            # It is noted first: if looking into it fails, that is not tried at every launch.
            place = {"time_ns": time.time_ns(), "invocation": launch.invocation, "output": at}
            record.first_nan = place
            record.first_nan = place | _origin(launch, verdict, at)
            if is_runs_first:
                session.save()  # a job seldom outlives its first NaN by long
        if with_nan and verdict.passed and not (context := session.context()).kernel_nan:
            context.kernel_nan = _kernel_nan(launch, verdict)


def describe(actual: Sequence[Tensor], expected: Iterable[Expected]) -> list[dict[str, Any]]:
    """An entry of `KernelRecord.outputs` for each output.

    `error` is the greatest difference from eager over eager's greatest magnitude. It and the
    range are of finite elements, and None where there are none.
    """
    rows = [_Figures(output) for output in actual]
    for at, box, value in expected:
        rows[at].add(box, value)
    return [row.entry() for row in rows]


def _measure(launch: CheckedLaunch, verdict: Verdict) -> list[dict[str, Any]]:
    """Each output's figures, with the op that makes it and one of `OUTPUT_OUTCOMES`."""
    entries = describe(launch.actual, _expected(launch, verdict))
    part, judge = launch.check.unit.slice, launch.check.judge
    targets = {op.name: op.target for op in part.ops}
    wrong = {mismatch.output for mismatch in verdict.mismatches}
    for at, entry in enumerate(entries):
        if at in wrong:
            outcome = "wrong"
        elif not entry["differing"]:
            outcome = "equal"
        elif verdict.undecided:
            outcome = "undecided"
        elif judge.comparator or (judge.tolerances and judge.tolerances.for_dtype(entry["dtype"])):
            outcome = "tolerance"
        else:
            outcome = "rounding"
        entry.update(op=targets.get(part.outputs[at]), outcome=outcome)
    return entries


def _expected(launch: CheckedLaunch, verdict: Verdict) -> Iterable[Expected]:
    if verdict.expected:
        return [(at, (), value) for at, value in enumerate(verdict.expected)]
    return launch.check.judge.expected_boxes(launch.inputs)


def _kernel_nan(launch: CheckedLaunch, verdict: Verdict) -> KernelNaN | None:
    """Describes a NaN that has passed as rounding, at a place where the slice has a number.

    The op is the one that makes it when the slice, like the kernel, does not round to 16 bits.
    """
    for output, box, expected in _expected(launch, verdict):
        actual = plain(narrowed(launch.actual[output], box))
        if (actual.isnan() & plain(expected).to(actual.device).isfinite()).any():
            break
    else:
        return None
    unit, record, op = launch.check.unit, launch.check.blamed_site.record, None
    if _has_room(launch):
        wide = [*widened_values(dict(zip(unit.slice.inputs, launch.inputs, strict=True))).values()]
        with ignoring(RuntimeError):  # an op may insist on the type that the slice gave it
            if has_nan([function_of(unit.slice, unit.device)(*wide)[output]]):
                op = _op_that_made_nan(launch, wide, output)
    has_halves = any(getattr(own, "dtype", None) in HALF_TYPES for own in launch.inputs)
    source = shorten(op.source) if op else record.source
    return KernelNaN(record.name, op.target if op else None, source or None, has_halves)


class _Figures:
    """Accumulates one output's statistics, with few ops and one host sync for each finite piece.

    It keeps the counts of NaNs, infinities, zeros and elements unlike eager's, and the maxima of
    -actual, actual, the difference from eager, and eager's magnitude.
    """

    def __init__(self, output: Tensor) -> None:
        self._output, self._peaks = output, [-math.inf] * 4
        self._counts = Counter(nan=0, inf=0, zeros=0, differing=0)

    def add(self, box: Box, expected: Tensor) -> None:
        actual = narrowed(self._output, box)
        comparable = actual.shape == expected.shape and actual.is_complex() == expected.is_complex()
        both = plain(actual), plain(expected if comparable else actual).to(actual.device)
        is_narrow = all(t.is_floating_point() and t.element_size() < 4 for t in both)
        for pair in pieces(*both) if actual.numel() else ():
            got, wanted = (t.to(torch.float32 if is_narrow else torch.float64) for t in pair)
            difference = got - wanted
            ranges = [end for own in (got, difference, wanted) for end in own.aminmax()]
            counts = got.count_nonzero(), difference.count_nonzero()
            nonzero, differing, low, high, *ends = torch.stack([*counts, *ranges]).tolist()
            peaks = [-low, high, max(-ends[0], ends[1]), max(-ends[2], ends[3])]
            if not all(map(math.isfinite, (low, high, *ends))):
                self._counts.update(nan=int(got.isnan().sum()), inf=int(got.isinf().sum()))
                differing = (~same(got, wanted)).sum()
                measures = (-got, got, difference.abs(), wanted.abs())
                peaks = [float(m.nan_to_num(*[-math.inf] * 3).max()) for m in measures]
            self._counts.update(zeros=got.numel() - int(nonzero), differing=int(differing))
            if not comparable:
                peaks[2] = -math.inf
            self._peaks = list(map(max, self._peaks, peaks))

    def entry(self) -> dict[str, Any]:
        output, (lowest, highest, difference, scale) = self._output, self._peaks
        # Where eager gives only zeros, any difference is all of the value.
        error = min(abs(difference) / (scale or difference or 1), sys.float_info.max)
        return {
            "dtype": str(output.dtype).removeprefix("torch."),
            "shape": list(output.shape),
            "elements": output.numel() * (2 if output.is_complex() else 1),
            **self._counts,
            "min": -lowest if math.isfinite(highest) else None,
            "max": highest if math.isfinite(highest) else None,
            "error": error if difference >= 0 else None,
        }


def _origin(launch: CheckedLaunch, verdict: Verdict, output: int) -> dict[str, Any]:
    """Where a NaN arose: in the `kernel` if eager has none, else in an `op` or an `input`."""
    if not any(at == output and has_nan([v]) for at, _, v in _expected(launch, verdict)):
        return {"origin": "kernel"}
    if not _has_room(launch):
        return {"origin": "input"} if has_nan(launch.inputs) else {}
    if (op := _op_that_made_nan(launch, launch.inputs, output)) is None:
        return {"origin": "input"}
    return {"origin": "op", "op": op.target, "source": shorten(op.source) or None}


def _has_room(launch: CheckedLaunch) -> bool:
    largest = max(t.numel() for t in (*launch.inputs, *launch.actual) if torch.is_tensor(t))
    return largest * _TRACING_BYTES <= launch.check.memory_cap


def _op_that_made_nan(launch: CheckedLaunch, inputs: Sequence[Any], output: int) -> Op | None:
    """Follows NaNs back from the output, so that one which was masked on the way is not blamed."""
    unit, name = launch.check.unit, launch.check.unit.slice.outputs[output]
    ops = {op.name: op for op in ancestors(unit.slice.ops, name)}
    while name in ops:
        needed = [use for use in ops[name].uses if use in ops or use in unit.slice.inputs]
        # One op's operands at a time: all the values of a slice may not fit in memory.
        earlier = ancestors(unit.slice.ops, *needed)
        part = dataclasses.replace(unit.slice, ops=earlier, outputs=tuple(needed))
        operands = zip(needed, function_of(part, unit.device)(*inputs), strict=True)
        tainted = next((use for use, value in operands if has_nan(tree_leaves(value))), None)
        if tainted is None:
            return ops[name]
        name = tainted
    return None
