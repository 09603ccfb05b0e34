"""Turns a tape into a straight-line Python function that runs as quickly as eager ops can.

Each trick here is kept because it measures. The share after it is how much longer a passing verdict
takes without it, on one CPU thread, for a small GPT-2 unless it says otherwise:

- Values that follow from sizes alone are computed once (26%).
- An op is called by its public function, and not through `torch.ops` (40%, with the next two).
- A Python number is made a tensor ahead of time (10%).
- A result overwrites an operand that is dead (6%, and 17% at half a million elements).
- Steps that treat each row alone run a few rows at a time (28% at half a million elements).
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.comparing import Band
from ..trace.axes import axes_of, scattered_dims
from ..trace.graph_trace import NameRef, dead_after
from ..trace.ops import OpKind, names, results_of
from ..trace.tape import Tape, TapeStep, TensorMeta

# A mask or a range of positions up to this size is computed once: at most 128 KB for each.
_FOLDED_ELEMENTS = 1 << 14
# On a CPU, the four or so float32 tensors that are alive at a time then fit in 1 MB of cache.
_TILE_ELEMENTS = 1 << 16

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
# For each band, its relative part, and whether it has an absolute one.
BandForms = Sequence[tuple[float, bool]]
# From a launch's inputs, a band for each output, and flags that are true if the bands are void.
Bands = Callable[..., tuple[Sequence[Band], Sequence[Tensor]]]


class FunctionText(NamedTuple):
    """The text of a function. Arguments of ops enter as objects in the namespace, never as text."""

    parameters: tuple[str, ...]
    lines: tuple[str, ...]
    namespace: dict[str, Any]
    allowances: set[str]  # the arguments in the namespace that change only the width of a band

    def function(self) -> Bands:
        header, namespace = f"def estimate({', '.join(self.parameters)}):", dict(self.namespace)
        source = "\n    ".join([header, *self.lines])
        exec(compile(source, "<acccheck estimate>", "exec"), namespace)
        return namespace.pop("estimate")


def text_of(tape: Tape, arity: int, forms: BandForms = ()) -> FunctionText:
    """A function of `arity` inputs, which runs the steps that the tape's outputs need.

    It gives bands of these forms, and the other outputs. The tape has each band's value and then
    its absolute part, if it has one.
    """
    namespace: dict[str, Any] = {"Band": Band}
    allowances: set[str] = set()
    left = iter(tape.outputs)
    bands = [(next(left), relative, [next(left)] if has else []) for relative, has in forms]
    others = list(left)
    exact = {step.index for step in tape.needed_for([*(band[0] for band in bands), *others])}

    def name_of(leaf: Any) -> str:
        if type(leaf) is NameRef:
            return f"v{leaf.name}"
        namespace[name := f"k{len(namespace)}"] = leaf
        if not is_exact:
            allowances.add(name)
        return name

    def spell(argument: Any) -> str:
        """It must not call itself: that cycle would keep the tensors in `namespace` alive."""
        if isinstance(argument, (list, tuple)) and any(type(x) is NameRef for x in argument):
            return f"[{', '.join(map(name_of, argument))}]"
        return name_of(argument)

    steps, kept = tape.needed_for(tape.outputs), {*tape.inputs, *tape.constants, *tape.outputs}
    last_use: dict[int, float] = {
        tape.values[slot].storage: step.index for step in steps for slot in step.reads
    }
    last_use.update((tape.values[slot].storage, math.inf) for slot in kept)
    lines = []
    for step, dead in zip(steps, dead_after(steps, kept), strict=True):
        is_exact = step.index in exact
        function, args, kwargs = _fastest_call(tape, step, last_use)
        arguments = [*map(spell, args), *(f"{key}={spell(v)}" for key, v in kwargs.items())]
        lines += _assignments(step, f"{spell(function)}({', '.join(arguments)})", spell)
        lines += [f"del v{slot}" for slot in sorted(dead)]
    is_exact, made = False, []
    for value, relative, absolute in bands:
        made.append(f"Band(v{value}, {name_of(relative)}{''.join(f', v{s}' for s in absolute)})")
    lines.append(f"return [{', '.join(made)}], [{', '.join(f'v{slot}' for slot in others)}]")
    read = {*tape.outputs, *(slot for step in steps for slot in step.reads)}
    namespace |= {f"v{slot}": tensor for slot, tensor in tape.constants.items() if slot in read}
    given = {position: f"v{slot}" for slot, position in tape.inputs.items()}
    parameters = tuple(given.get(at, f"a{at}") for at in range(arity))
    return FunctionText(parameters, tuple(lines), namespace, allowances)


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
    if name not in _FUNCTIONS or not (type(step.args[0]) is NameRef or name == "cat"):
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


def _spare_operand(tape: Tape, step: TapeStep, last_use: dict[int, float]) -> NameRef | None:
    """An operand that the result can overwrite: fresh memory costs a CPU more than the op."""
    result = tape.values[step.results[0]]
    storages = [tape.values[slot].storage for slot in step.reads]
    for slot, storage in zip(step.reads, storages, strict=True):
        alone = storages.count(storage) == 1 and last_use[storage] == step.index
        if alone and tape.values[slot][:4] == result[:4] and not tape.reads_past_views:
            return NameRef(slot)
    return None


def folded(tape: Tape) -> Tape:
    """The tape with constants for small values that no input has a part in.

    Only on the CPU: CUDA graphs refuse a tensor that outlives a call.
    """
    constants, steps = dict(tape.constants), []
    for step in tape.needed_for(tape.outputs):
        made = [tape.values[slot] for slot in step.results]
        small = all(v.device.type == "cpu" and v.numel <= _FOLDED_ELEMENTS for v in made)
        if small and _is_pure(tape, step) and all(slot in constants for slot in step.reads):
            step.run(constants)
        else:
            steps.append(step)
    return dataclasses.replace(tape, steps=steps, constants=constants)


def _is_pure(tape: Tape, step: TapeStep) -> bool:
    """Whether its results depend on its arguments alone, wherever and however often it runs."""
    return (
        getattr(step.op, "namespace", None) in ("aten", "prims")
        and step.kind is not OpKind.EMPTY
        and not tape.reads_past_views
        and not any(tape.values[s].storage in tape.written for s in (*step.reads, *step.results))
        and torch.Tag.inplace_view not in step.op.tags
    )


class RowTiling(NamedTuple):
    """A way to run the end of a tape a few rows at a time, so that a CPU keeps them in its cache.

    The end is the steps that treat each row alone: pointwise ops, and reductions within a row.
    """

    dim: int  # counted from the last, as in broadcasting
    rows: int  # the size of that dimension
    length: int  # rows in a tile

    @classmethod
    def of(cls, tape: Tape, shapes: Sequence[Sequence[int]]) -> RowTiling | None:
        """Of those that cut all these shapes, the one that takes in the most work, if any helps."""
        computed = [step.results[0] for step in tape.steps if step.kind is not OpKind.VIEW]
        values = [tape.values[slot] for slot in (*tape.outputs, *computed)]
        if not values or any(value.device.type != "cpu" for value in values):
            return None
        largest = max(values, key=lambda value: value.numel)
        if not largest.stride or largest.numel < 2 * _TILE_ELEMENTS:
            return None
        candidates = [
            cls(dim - len(largest.shape), rows, max(1, _TILE_ELEMENTS * rows // largest.numel))
            for dim, (rows, stride) in enumerate(zip(largest.shape, largest.stride, strict=True))
            if rows > 1 and (stride > 1 or rows == largest.numel)
        ]

        def merit(tiling: RowTiling) -> tuple[int, int]:
            work = sum(tape.values[step.results[0]].numel for step in tiling.end(tape))
            return work, -max(_TILE_ELEMENTS, largest.numel // tiling.rows)

        return max((c for c in candidates if all(map(c.spans, shapes))), key=merit, default=None)

    def spans(self, shape: Sequence[int]) -> bool:
        return len(shape) >= -self.dim and shape[self.dim] == self.rows

    def tiles(self, tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        """A tensor that is broadcast along the dimension comes whole each time."""
        pieces = [
            t.split(self.length, self.dim) if self.spans(t.shape) else itertools.repeat(t)
            for t in tensors
        ]
        return zip(*pieces, strict=False)

    def cut(self, tape: Tape) -> tuple[Tape, Tape]:
        """A start, which runs whole and gives the inputs of the end; and that end."""
        steps = self.end(tape)
        made = {slot for step in steps for slot in step.results}
        read = dict.fromkeys([*tape.outputs, *(slot for step in steps for slot in step.reads)])
        inputs = {slot: at for at, slot in enumerate(slot for slot in read if slot not in made)}
        return (
            dataclasses.replace(tape, outputs=tuple(inputs)),
            dataclasses.replace(tape, steps=steps, inputs=inputs, constants={}),
        )

    def end(self, tape: Tape) -> list[TapeStep]:
        """The steps that can run by tiles: no other step may need their results."""
        whole, steps = set[int](), []
        for step in reversed(tape.steps):
            if whole.isdisjoint(step.results) and self._is_by_rows(tape, step):
                steps.append(step)
            else:
                whole.update(step.reads)
        return steps[::-1]

    def _is_by_rows(self, tape: Tape, step: TapeStep) -> bool:
        """A view has sizes among its arguments, and a library may round a tile differently."""
        shape = tape.values[step.results[0]].shape
        if step.kind in (OpKind.VIEW, OpKind.OPAQUE) or not _is_pure(tape, step):
            return False
        axes, own = axes_of(tape, step), len(shape) + self.dim
        tensors = zip((*step.uses, *step.results), (*axes.operands, *axes.results), strict=True)
        return (self.spans(shape) and own not in scattered_dims(tape, step)) and all(
            labels[self.dim] == own if self.spans(tape.values[slot].shape) else own not in labels
            for slot, labels in tensors
        )
