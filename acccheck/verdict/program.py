"""Turns an estimate into straight-line Python, for launches that repeat with the same sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .compare import Band, Fit, all_inside
from .estimate import Estimate
from .ops import names
from .record import record, results_of
from .tape import Ref, Step, Tape

# Ops whose public function takes the same arguments, and parses them in a third of the time.
_POINTWISE = names(
    "add sub mul div abs neg exp log sqrt rsqrt tanh sigmoid erf sin cos pow reciprocal nan_to_num"
)
_FUNCTIONS = _POINTWISE | names("where permute unsqueeze cat amax relu sum mean")
_METHODS = ("view", "expand")

Estimator = Callable[[Tape, Sequence[Any]], Estimate]


class Program:
    """The estimate of one tape. It holds no tensor, and all it can do is pass a launch."""

    def __init__(self, tape: Tape, inputs: Sequence[Any], estimator: Estimator) -> None:
        dtypes = [tape.values[slot].dtype for slot in tape.outputs]
        forms: list[tuple[float, bool]] = []

        def flat_estimate(*given: Any) -> list[Tensor]:
            estimate = estimator(tape, given)
            flat = []
            for value, relative, absolute in estimate.bands():
                forms.append((relative, absolute is not None))
                flat += [value] if absolute is None else [value, absolute]
            return [*flat, *estimate.alarms]

        self._run = _generate(record(flat_estimate, inputs)[1], len(inputs))
        self._dtypes, self._forms = dtypes, forms

    def passes(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit:
        if [output.dtype for output in actual] != self._dtypes:
            return Fit.OUTSIDE
        flat = iter(self._run(*inputs))
        bands = [
            Band(next(flat), relative, next(flat) if has_absolute else None)
            for relative, has_absolute in self._forms
        ]
        return all_inside(actual, bands, list(flat))


def _generate(tape: Tape, arity: int) -> Callable[..., Sequence[Tensor]]:
    """Python for the live steps of a tape. Arguments enter as objects, never as text."""
    namespace: dict[str, Any] = {}

    def spell(leaf: Any) -> str:
        if type(leaf) is Ref:
            return f"v{leaf.slot}"
        if isinstance(leaf, (list, tuple)) and any(type(item) is Ref for item in leaf):
            return f"[{', '.join(map(spell, leaf))}]"
        name = f"k{len(namespace)}"
        namespace[name] = leaf
        return name

    lines = [f"v{slot} = a{position}" for slot, position in tape.inputs.items()]
    steps = _live_steps(tape)
    last = {slot: step.index for step in steps for slot in (*step.reads, *step.results)}
    last_use = {tape.values[slot].storage: step.index for step in steps for slot in step.reads}
    for slot in (*tape.inputs, *tape.constants, *tape.outputs):
        last_use[tape.values[slot].storage] = len(tape.steps)
    for step in steps:
        function, args, kwargs = _fastest_call(tape, step, last_use)
        arguments = [*map(spell, args), *(f"{key}={spell(v)}" for key, v in kwargs.items())]
        lines += _assignments(step, f"{spell(function)}({', '.join(arguments)})", spell)
        done = {s for s in (*step.reads, *step.results) if last[s] == step.index} - {*tape.outputs}
        lines += [f"del v{slot}" for slot in sorted(done)]
    lines.append(f"return [{', '.join(f'v{slot}' for slot in tape.outputs)}]")
    header = f"def estimate({', '.join(f'a{position}' for position in range(arity))}):"
    namespace |= {f"v{slot}": tensor for slot, tensor in tape.constants.items()}
    exec(compile("\n    ".join([header, *lines]), "<acccheck estimate>", "exec"), namespace)
    return namespace.pop("estimate")


def _assignments(step: Step, call: str, spell: Callable[[Any], str]) -> list[str]:
    names = [f"v{slot}" for slot in step.results]
    returns = step.op._schema.returns if isinstance(step.op, torch._ops.OpOverload) else None
    if not step.writes and (returns is None or [str(r.type) for r in returns] == ["Tensor"]):
        return [f"{names[0]} = {call}"]
    written = ", ".join(f"v{slot}" for slot in step.writes)
    return [f"{', '.join(names)}, = {spell(results_of)}({call}, [{written}])"]


def _fastest_call(
    tape: Tape, step: Step, last_use: dict[int, int]
) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    if getattr(step.op, "namespace", None) != "aten" or not step.args or step.writes:
        return step.op, step.args, step.kwargs
    name, result = step.op.__name__.partition(".")[0], tape.values[step.results[0]]
    if name in _METHODS:
        return getattr(Tensor, name), step.args, step.kwargs
    if name == "_to_copy" and step.kwargs.get("device", result.device) == result.device:
        source = tape.values[step.reads[0]]
        if source.dtype != result.dtype and source[1:4] == result[1:4]:
            return Tensor.to, (step.args[0], result.dtype), {}
    if name not in _FUNCTIONS or not (type(step.args[0]) is Ref or name == "cat"):
        return step.op, step.args, step.kwargs
    spare = _spare_operand(tape, step, last_use) if name in _POINTWISE else None
    return getattr(torch, name), step.args, step.kwargs | ({"out": spare} if spare else {})


def _spare_operand(tape: Tape, step: Step, last_use: dict[int, int]) -> Ref | None:
    """An operand that the result can overwrite: fresh memory costs a CPU more than the op."""
    result = tape.values[step.results[0]]
    storages = [tape.values[slot].storage for slot in step.reads]
    for slot, storage in zip(step.reads, storages, strict=True):
        alone = storages.count(storage) == 1 and last_use[storage] == step.index
        if alone and tape.values[slot][:4] == result[:4] and not tape.reads_past_views:
            return Ref(slot)
    return None


def _live_steps(tape: Tape) -> list[Step]:
    needed, live = set(tape.outputs), []
    for step in reversed(tape.steps):
        if step.writes or needed.intersection(step.results):
            needed.update(step.reads)
            live.append(step)
    return live[::-1]
