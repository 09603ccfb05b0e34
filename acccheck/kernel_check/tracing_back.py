"""Finds the op that makes a NaN or an infinity, in a repeat of a call. Nothing is counted."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..base.comparing import oddities
from ..plan.slicing import ancestors
from .check import LaunchSite
from .checked_launch import CheckedLaunch
from .launch_loop import Listener, SavedInputs
from .schedule import LaunchSchedule
from .statistics import has_undefined, op_that_made_nan

_HAS_A_DOMAIN = re.compile(
    r"\.(a(cos|sin|tanh|cosh)|r?sqrt|log\w*|div|reciprocal|pow|exp|erfinv)\."
)


class TracingBack(Listener):
    """The hooks of one call. `kind` is "nan" or "inf".

    For each launch that makes such a value from inputs without one, `makers` gets the op's target
    and source line, the latest first.
    """

    def __init__(self, schedule: LaunchSchedule, kind: str, makers: list[tuple[str, str]]) -> None:
        self._kind, self._makers, self.needs = kind, makers, set(schedule.checks)

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        if (check := site.ending) and not check.skip_reason:
            self._look_at(CheckedLaunch.ended(check, 0, saved[check], results))

    def _has_one(self, values: Sequence[Any]) -> bool:
        floats = [v for v in values if isinstance(v, Tensor) and v.is_floating_point()]
        return self._kind in oddities(floats)

    def _look_at(self, launch: CheckedLaunch) -> None:
        output = next((at for at, v in enumerate(launch.actual) if self._has_one([v])), None)
        if output is None or self._has_one(launch.inputs) or has_undefined(launch):
            return
        part, op = launch.check.unit.slice, None
        if self._has_one([launch.check.judge.expected(launch.inputs)[output]]):
            op = op_that_made_nan(launch, output, self._has_one)
        # If only the kernel has it, the likeliest op is the last whose input can leave its domain.
        ops = ancestors(part.ops, part.outputs[output])
        op = op or next((own for own in reversed(ops) if _HAS_A_DOMAIN.search(own.target)), ops[-1])
        self._makers.insert(0, (op.target, op.source))
