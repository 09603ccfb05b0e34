"""Makes a tape shorter to run. Values keep their bits; an error term may change by a rounding."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable

import torch

from ...trace.ops import OpKind, map_leaves, names, results_of
from ...trace.tape import SlotRef, Tape, TapeStep

# A mask or a range of positions up to this size is computed once: at most 128 KB for each.
_FOLDED_ELEMENTS = 1 << 14
_NEVER_NEGATIVE = names("abs sqrt rsqrt exp sigmoid")


def simplified(tape: Tape, values: Collection[int], *, fold: bool = True) -> Tape:
    """`values` are the positions of the outputs that are no error terms.

    Without `fold`, what is computed from sizes alone stays a step.
    """
    if not tape.reads_past_views:
        tape = _without_repeats(_folded(live(tape)) if fold else live(tape), values)
        tape = _with_scaled_adds(live(tape), values)
    return live(tape)


def live(tape: Tape) -> Tape:
    steps = _needed_for(tape, tape.outputs)
    read = {*tape.outputs, *(slot for step in steps for slot in step.reads)}
    constants = {slot: tensor for slot, tensor in tape.constants.items() if slot in read}
    return dataclasses.replace(tape, steps=steps, constants=constants)


def is_pure(tape: Tape, step: TapeStep) -> bool:
    """Whether its results depend on its arguments alone, wherever and however often it runs."""
    return (
        getattr(step.op, "namespace", None) in ("aten", "prims")
        and step.kind is not OpKind.EMPTY
        and not any(tape.values[s].storage in tape.written for s in (*step.reads, *step.results))
        and torch.Tag.inplace_view not in step.op.tags
    )


def _needed_for(tape: Tape, slots: Iterable[int]) -> list[TapeStep]:
    needed, steps = set(slots), []
    for step in reversed(tape.steps):
        if step.writes or needed.intersection(step.results):
            needed.update(step.reads)
            steps.append(step)
    return steps[::-1]


def value_steps(tape: Tape, values: Collection[int]) -> set[int]:
    return {step.index for step in _needed_for(tape, (tape.outputs[at] for at in values))}


def _folded(tape: Tape) -> Tape:
    """Only on the CPU: CUDA graphs refuse a tensor that outlives a call."""
    constants, steps = dict(tape.constants), []
    for step in tape.steps:
        made = [tape.values[slot] for slot in step.results]
        small = all(v.device.type == "cpu" and v.numel <= _FOLDED_ELEMENTS for v in made)
        if small and is_pure(tape, step) and all(slot in constants for slot in step.reads):
            args, kwargs = step.bind(constants)
            results = results_of(step.op(*args, **kwargs), ())
            constants.update(zip(step.results, results, strict=True))
        else:
            steps.append(step)
    return dataclasses.replace(tape, steps=steps, constants=constants)


def _without_repeats(tape: Tape, values: Collection[int]) -> Tape:
    """Drops a step that an earlier one has done, and the magnitude of what is never negative."""
    exact = value_steps(tape, values)
    same: dict[int, int] = {}
    done: dict[str, tuple[int, ...]] = {}
    unsigned: set[int] = set()
    steps = []
    for original in tape.steps:
        step, earlier = _renamed(original, same), None
        if is_pure(tape, step):
            earlier = done.setdefault(repr((step.op, step.args, step.kwargs)), step.results)
            if _is_single(step, "abs") and step.index not in exact and step.reads[0] in unsigned:
                alike = tape.values[step.reads[0]][:4] == tape.values[step.results[0]][:4]
                earlier = step.reads if alike else earlier
        if earlier in (None, step.results):
            steps.append(step)
            unsigned.update(step.results if step.name in _NEVER_NEGATIVE else ())
        else:
            same.update(
                (new, same.get(old, old)) for new, old in zip(step.results, earlier, strict=True)
            )
    storages = {tape.values[new].storage: tape.values[old].storage for new, old in same.items()}
    return dataclasses.replace(
        tape,
        steps=steps,
        values=[v._replace(storage=_root(storages, v.storage)) for v in tape.values],
        outputs=tuple(same.get(slot, slot) for slot in tape.outputs),
    )


def _root(storages: dict[int, int], storage: int) -> int:
    while storages.get(storage, storage) != storage:
        storage = storages[storage]
    return storage


def _renamed(step: TapeStep, same: dict[int, int]) -> TapeStep:
    if same.keys().isdisjoint(step.reads):
        return step
    args, kwargs = map_leaves(
        (step.args, step.kwargs),
        lambda leaf: SlotRef(same.get(leaf.slot, leaf.slot)) if type(leaf) is SlotRef else leaf,
    )
    reads = tuple(dict.fromkeys(same.get(slot, slot) for slot in step.reads))
    return dataclasses.replace(step, args=args, kwargs=kwargs, reads=reads)


def _with_scaled_adds(tape: Tape, values: Collection[int]) -> Tape:
    """In error terms, `a + b * number` becomes one op."""
    exact = value_steps(tape, values)
    readers = Counter([*tape.outputs, *(slot for step in tape.steps for slot in step.reads)])
    scaled: dict[int, TapeStep] = {}
    steps = list(tape.steps)
    for position, step in enumerate(steps):
        if step.index in exact or step.kwargs or not is_pure(tape, step):
            continue
        if _is_single(step, "mul") and type(step.args[1]) is float:
            source, result = tape.values[step.reads[0]], tape.values[step.results[0]]
            if source.dtype == result.dtype and readers[step.results[0]] == 1:
                scaled[step.results[0]] = step
        elif step.op is torch.ops.aten.add.Tensor and len(step.reads) == 2:
            other, term = sorted(step.reads, key=scaled.__contains__)
            if product := scaled.get(term):
                steps[position] = dataclasses.replace(
                    step,
                    args=(SlotRef(other), product.args[0]),
                    kwargs={"alpha": product.args[1]},
                    reads=tuple(dict.fromkeys((other, *product.reads))),
                )
    return dataclasses.replace(tape, steps=steps)


def _is_single(step: TapeStep, name: str) -> bool:
    """Not the foreach op of the same name."""
    return str(step.op).startswith(f"aten.{name}.") and len(step.reads) == 1
