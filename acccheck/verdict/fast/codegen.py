"""A tape as a straight-line Python function, each op in its quickest spelling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...trace.ops import names, results_of
from ...trace.tape import SlotRef, Tape, TapeStep, TensorMeta

# Ops whose public function takes the same arguments, and parses them in a third of the time.
_ARITHMETIC = names("add sub mul div")
_POINTWISE = _ARITHMETIC | names(
    "abs neg exp log sqrt rsqrt tanh sigmoid erf sin cos pow reciprocal nan_to_num"
)
_FUNCTIONS = _POINTWISE | names(
    "where permute unsqueeze select cat amax relu sum mean embedding gather clone"
)
_METHODS = ("view", "expand")
_CASTS = {torch.float32: Tensor.float, torch.bfloat16: Tensor.bfloat16, torch.float16: Tensor.half}

_Call = tuple[Any, Sequence[Any], dict[str, Any]]


class Program(NamedTuple):
    """Arguments of ops enter as objects in the namespace, never as text."""

    parameters: tuple[str, ...]
    lines: tuple[str, ...]
    namespace: dict[str, Any]
    steps: dict[str, int]  # for each argument in the namespace, the step that takes it

    def function(self) -> Callable[..., Sequence[Tensor]]:
        header, namespace = f"def estimate({', '.join(self.parameters)}):", dict(self.namespace)
        source = "\n    ".join([header, *self.lines])
        exec(compile(source, "<acccheck estimate>", "exec"), namespace)
        return namespace.pop("estimate")


def generate(tape: Tape, arity: int) -> Callable[..., Sequence[Tensor]]:
    return program(tape, arity).function()


def program(tape: Tape, arity: int) -> Program:
    namespace: dict[str, Any] = {}
    taken_by: dict[str, int] = {}

    def spell(leaf: Any) -> str:
        if isinstance(leaf, (list, tuple)) and any(type(item) is SlotRef for item in leaf):
            return f"[{', '.join(map(spell_one, leaf))}]"
        return spell_one(leaf)

    def spell_one(leaf: Any) -> str:
        if type(leaf) is SlotRef:
            return f"v{leaf.slot}"
        name = f"k{len(namespace)}"
        namespace[name], taken_by[name] = leaf, step.index
        return name

    steps, kept = tape.steps, {*tape.inputs, *tape.constants, *tape.outputs}
    last = {slot: step.index for step in steps for slot in (*step.reads, *step.results)}
    last_use: dict[int, float] = {
        tape.values[slot].storage: step.index for step in steps for slot in step.reads
    }
    last_use.update((tape.values[slot].storage, math.inf) for slot in kept)
    lines = []
    for step in steps:
        function, args, kwargs = _fastest_call(tape, step, last_use)
        arguments = [*map(spell, args), *(f"{key}={spell(v)}" for key, v in kwargs.items())]
        lines += _assignments(step, f"{spell(function)}({', '.join(arguments)})", spell)
        done = {slot for slot in (*step.reads, *step.results) if last[slot] == step.index} - kept
        lines += [f"del v{slot}" for slot in sorted(done)]
    lines.append(f"return [{', '.join(f'v{slot}' for slot in tape.outputs)}]")
    given = {position: f"v{slot}" for slot, position in tape.inputs.items()}
    namespace |= {f"v{slot}": tensor for slot, tensor in tape.constants.items()}
    parameters = tuple(given.get(at, f"a{at}") for at in range(arity))
    return Program(parameters, tuple(lines), namespace, taken_by)


def _assignments(step: TapeStep, call: str, spell: Callable[[Any], str]) -> list[str]:
    names = ", ".join(f"v{slot}" for slot in step.results)
    returns = step.op._schema.returns if isinstance(step.op, torch._ops.OpOverload) else None
    if not step.writes and (returns is None or [str(r.type) for r in returns] == ["Tensor"]):
        return [f"{names} = {call}"]
    written = ", ".join(f"v{slot}" for slot in step.writes)
    return [f"{names}, = {spell(results_of)}({call}, [{written}])"]


def _fastest_call(tape: Tape, step: TapeStep, last_use: dict[int, float]) -> _Call:
    if getattr(step.op, "namespace", None) != "aten" or not step.args or step.writes:
        return step.op, step.args, step.kwargs
    name, result = step.op.__name__.partition(".")[0], tape.values[step.results[0]]
    if name in _METHODS:
        return getattr(Tensor, name), step.args, step.kwargs
    if name == "_to_copy" and step.kwargs.get("device", result.device) == result.device:
        source = tape.values[step.reads[0]]
        if source.dtype != result.dtype and source[1:4] == result[1:4]:
            cast = _CASTS.get(result.dtype)
            return (cast, step.args, {}) if cast else (Tensor.to, (step.args[0], result.dtype), {})
    if name not in _FUNCTIONS or not (type(step.args[0]) is SlotRef or name == "cat"):
        return step.op, step.args, step.kwargs
    args = step.args
    if name in _ARITHMETIC and not step.kwargs:
        args = (args[0], _ready_scalar(args[1], tape.values[step.reads[0]], result), *args[2:])
    spare = _spare_operand(tape, step, last_use) if name in _POINTWISE else None
    if spare == args[0]:
        return getattr(Tensor, f"{name}_"), args, step.kwargs
    return getattr(torch, name), args, step.kwargs | ({"out": spare} if spare else {})


def _ready_scalar(leaf: Any, other: TensorMeta, result: TensorMeta) -> Any:
    """The tensor that a CPU op would make of a number, which takes longer than a small op does."""
    wide = other.dtype == result.dtype and result.dtype in (torch.float32, torch.float64)
    if type(leaf) in (int, float) and wide and result.device.type == "cpu":
        own = torch.int64 if type(leaf) is int else torch.float64
        return torch.tensor(leaf, dtype=own, device="cpu").to(result.dtype)
    return leaf


def _spare_operand(tape: Tape, step: TapeStep, last_use: dict[int, float]) -> SlotRef | None:
    """An operand that the result can overwrite: fresh memory costs a CPU more than the op."""
    result = tape.values[step.results[0]]
    storages = [tape.values[slot].storage for slot in step.reads]
    for slot, storage in zip(step.reads, storages, strict=True):
        alone = storages.count(storage) == 1 and last_use[storage] == step.index
        if alone and tape.values[slot][:4] == result[:4] and not tape.reads_past_views:
            return SlotRef(slot)
    return None
