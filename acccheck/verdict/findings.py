"""From decisions on a launch, or on its tiles, to what a verdict says of it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..base import boxes
from ..base.boxes import Box
from ..trace.tape import Tape, TensorMeta
from .decide import Decision
from .metrics import MismatchTally, WrongElements, describe_difference, wrong_form
from .result import Verdict

# Eager's outputs and the masks are kept for the dump if they take at most this share of the cap.
_KEPT_SHARE = 0.5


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
