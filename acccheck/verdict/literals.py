"""For a kernel that computes in float32 throughout: which of eager's 16-bit roundings it can have.

It rounds an intermediate value only by storing it and loading it again, and the reference marks
such values with `reloaded`. The compiler may also have rounded a constant for it, and the numbers
in its source tell where that did not happen.
"""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from ..trace.ops import HALF_TYPES, OpKind
from ..trace.tape import SCALARS, Tape, TapeStep, round_scalar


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
        saved_extremumes = index < len(tape.steps) and tape.steps[index].saved_extremum is not None
        return saved_extremumes or bool(tape.history(slot).steps & rounded_ahead)

    tape.in_float32 = not rounded_ahead
    tape.rounding_points = {
        point: dtype for point, dtype in tape.rounding_points.items() if is_possible(*point)
    }


def _copies_of(tape: Tape, storages: set[int]) -> set[int]:
    """These storages, and the copies to which the tape puts their rounding off."""
    found = set(storages)
    for step in tape.steps:
        carried = (slot for slot in step.reads if (step.index, slot) not in tape.rounding_points)
        if step.kind in (OpKind.MOVE, OpKind.CAST) and any(
            tape.values[slot].storage in found for slot in carried
        ):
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
