"""How much of the difference from eager each module of a model adds."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ...base.boxes import narrowed
from ...base.guard import guard
from ...graphs.user_code import module_path
from ...kernel_check.checked_launch import CheckedLaunch
from ...kernel_check.schedule import LaunchSchedule
from ...plan import Op
from ...plan.slicing import ancestors
from ...trace.ops import names
from ...verdict.metrics import finite_norm, relative_error

# Their results are their operands' elements, so they cannot differ from eager.
_MOVES = names(
    "view _unsafe_view reshape permute expand slice slice_scatter squeeze unsqueeze clone cat "
    "embedding relu where amax"
)


class ModuleShares:
    """Listens to the launches of a session.

    Each is compared with eager from its own inputs, so what it shows is added there, and not
    carried in from earlier layers.
    """

    def __init__(self) -> None:
        self._squares: defaultdict[str, float] = defaultdict(float)

    def added(self) -> dict[str, float]:
        """Relative RMS differences by module, the greatest first. They add up as squares."""
        ranked = sorted(self._squares.items(), key=lambda item: -item[1])
        return {name: math.sqrt(square) for name, square in ranked if name and square}

    def listener(self, checker: Any) -> None:
        """It needs nothing of a call but its launches."""

    def wants(self, schedule: LaunchSchedule) -> bool:
        return True

    def launched(
        self, schedule: LaunchSchedule, launch: CheckedLaunch, wrong: Iterable[int] | None
    ) -> None:
        if schedule.graph.startswith("backward") and not wrong:
            return
        part, errors = launch.check.unit.slice, defaultdict[int, float](float)
        with guard("measuring a module's share"):
            for at, box, value in launch.check.judge.expected_boxes(launch.inputs):
                if (got := narrowed(launch.actual[at], box)).shape == value.shape:
                    error = relative_error(got, value) * _left_by_cancelling(value, launch.inputs)
                    errors[at] = max(errors[at], min(1.0, error))
        for at, error in errors.items():
            weights = _weights(ancestors(part.ops, part.outputs[at]))
            for name, weight in weights.items():
                self._squares[name] += error**2 * weight / weights.total()


def _left_by_cancelling(value: Tensor, inputs: Sequence[Any]) -> float:
    """A mean whose terms cancel, as in a layer norm, matters only at the size of those terms."""
    floats = (x for x in inputs if isinstance(x, Tensor) and x.is_floating_point())
    terms = [x for x in floats if x.numel() > value.numel()]
    if not (terms and value.is_floating_point()):
        return 1.0
    own, *others = (finite_norm(x) / math.sqrt(x.numel()) for x in (value, *terms))
    return own / max(others) if own < max(others) else 1.0


def _weights(ops: Sequence[Op]) -> Counter[str]:
    """A fused kernel's difference is shared out among the ops that compute."""
    computing = (op for op in ops if op.target and _MOVES.isdisjoint(op.target.split(".")))
    return Counter(module_path(op.module) for op in computing)
