"""Runs a reference as it is, and writes the ops that it executes on a `Tape`.

A reference can also speak to the recorder: `draw` marks random numbers that it reproduces, and
`within` a value that is known only roughly.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import any_set, pieces
from ..base.errors import ignoring
from . import ops, plain_ops, rules
from .graph_trace import NameRef
from .ops import OpKind, map_leaves, results_of
from .recorder import OpCall, Recorder, ThreadLocalFakeMode
from .tape import DRAW, Tape, TapeStep, TensorMeta

Reference = Callable[..., Sequence[Tensor]]

# A `torch.tensor(...)` up to this size is kept as a list, so that the tape holds no tensor. The
# size changes no verdict, and is small since every replay makes a tensor of the list again.
_LITERAL_ELEMENTS = 256


class SizeLimits(NamedTuple):
    """In elements: of one tensor that an op makes or computes with, and of all that are made."""

    tensor: float = math.inf
    total: float = math.inf


class TooLarge(Exception):
    """The reference was stopped, since it would have gone over its limits."""


def record(
    reference: Reference,
    inputs: Sequence[Any],
    limits: SizeLimits | None = None,
    *,
    of_graph: bool = False,
) -> tuple[tuple[Tensor, ...], Tape]:
    """The reference's outputs and its tape. Raises IndexError if it used an index out of range.

    `of_graph` is as in `Tape`.
    """
    recorder = _TapeRecorder(inputs, limits, of_graph=of_graph)
    with recorder:
        outputs = tuple(reference(*inputs))
    if any_set(recorder.alarms):
        raise IndexError("the reference uses an index that is out of range")
    recorder.tape.finish(tuple(recorder.slot_of(output) for output in outputs))
    return tuple(output.detach() for output in outputs), recorder.tape


def record_shapes(reference: Reference, inputs: Sequence[Any], *, of_graph: bool = False) -> Tape:
    """The tape alone, from a run on fake tensors, which takes no memory and computes nothing.

    Writes to tensors are taped as ops that return changed copies, so that the tape can be cut. It
    raises for a reference that needs its data: to branch on it, or for the shape of a result. A
    tape that is `random` has the random ops themselves, and must not be replayed.
    """
    mode = ThreadLocalFakeMode(allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(x.detach()) if isinstance(x, Tensor) else x for x in inputs]

    def taped(function: Reference) -> Tape:
        recorder = _TapeRecorder(fakes, is_fake=True, of_graph=of_graph)
        with mode, recorder:
            outputs = tuple(function(*fakes))
        recorder.tape.finish(tuple(recorder.slot_of(output) for output in outputs))
        if any(map(mode.is_our_fake, recorder.tape.constants.values())):
            raise ValueError("the reference computes a tensor out of the tape's sight")
        return recorder.tape

    tape = taped(reference)
    if any(step.writes or ops.has_tag(step.op, torch.Tag.inplace_view) for step in tape.steps):
        with ignoring(RuntimeError):
            return taped(torch.func.functionalize(reference))
    return tape


def draw(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """``function(*args)``, which reproduces a kernel's random numbers, as one exact step.

    Replays call it again and never look inside. Its tensors must be among ``args``.
    """
    recorder = _get_current_dispatch_mode()
    if not isinstance(recorder, _TapeRecorder):
        return function(*args)
    if not recorder.is_fake:
        with _disable_current_modes():
            result = function(*args)
    elif isinstance(function, ByPosition):
        with _pop_mode_temporarily(), torch._C._DisableFuncTorch():
            result = torch.empty(function.shape, dtype=function.dtype, device=function.device)
    else:
        raise ValueError("the shape of a draw is not known without its data")
    recorder.append_draw(functools.partial(draw, function), args, result)
    return result


@dataclass(frozen=True)
class ByPosition:
    """A tensor whose elements are `function(row-major positions, *operands)`.

    Ranges and Inductor's random numbers are such, and any box of them can be computed alone.
    """

    function: Callable[..., Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __call__(self, *operands: object) -> Tensor:
        return self.box(boxes.whole(self.shape), *operands)

    def box(self, box: Box, *operands: object) -> Tensor:
        with _disable_current_modes():  # a replay must not add rounding noise in here
            result = torch.empty(boxes.shape_of(box), dtype=self.dtype, device=self.device)
            steps = [self._steps(box, dim).expand(result.shape) for dim in range(len(box))]
            for part, *terms in pieces(result, *steps) if result.numel() else ():
                first = torch.zeros((), dtype=torch.int64, device=self.device)
                part.copy_(self.function(sum(terms, first), *operands))
            return result

    def _steps(self, box: Box, dim: int) -> Tensor:
        """What the index in one dimension adds to each position."""
        indices = torch.arange(*box[dim], device=self.device) * math.prod(self.shape[dim + 1 :])
        return indices.view(-1, *[1] * (len(box) - dim - 1))


def position_function(step: TapeStep, tape: Tape) -> ByPosition | None:
    """If the step makes such a value. A draw's operands are the step's arguments."""
    if step.name == DRAW:
        function = step.op.args[0]
        return function if isinstance(function, ByPosition) else None
    value = tape.values[step.results[0]]
    if step.name != "arange" or value.continuous or any(type(a) is not int for a in step.args):
        return None
    start, stride = step.option("start") or 0, step.option("step") or 1
    return ByPosition(lambda at, *_: at * stride + start, value.shape, value.dtype, value.device)


def within(center: Tensor, radius: Tensor) -> Tensor:
    """A copy of `center`, which the verdict takes to be known only to within `radius`."""
    recorder = _get_current_dispatch_mode()
    if isinstance(recorder, _TapeRecorder):
        recorder.radius = NameRef(recorder.slot_of(radius))
    return center.clone()


def copy_of_center(center: Tensor, radius: Tensor) -> Tensor:
    """The op of a step of kind BOUNDED."""
    return center.clone()


class _TapeRecorder(Recorder):
    """Makes a `Tape`. It knows a tensor by its memory and layout, so that it keeps none alive.

    Foreach ops are taped as one op for each tensor, so that the usual rules apply to them. With
    `is_fake` the tensors are fake, and the tape is meant to be cut into tiles.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        limits: SizeLimits | None = None,
        *,
        is_fake: bool = False,
        of_graph: bool = False,
    ) -> None:
        super().__init__()
        self.tape, self.is_fake = Tape(of_graph=of_graph), is_fake
        self.radius: NameRef | None = None  # set by `within`, for the next op
        self._limits, self._made = limits, 0
        self._slots: dict[tuple[Any, ...], int] = {}
        self._storages: dict[int, tuple[int, object]] = {}
        for position, given in enumerate(inputs):
            if isinstance(given, Tensor):
                self.tape.inputs[self._add(given)] = position

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:  # how a fake tensor tells its device
            return op(*args)
        if plain_ops.plain_op(op):
            with self:
                return plain_ops.unrolled(op, args, kwargs)
        if self.tape.of_graph:
            if formula := plain_ops.for_graphs(op, args):
                return self._spell_out(formula, op, args, kwargs)
        elif self.is_fake and (formula := plain_ops.for_tiles(op, args)):
            with self:
                return formula(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            self._append_literal(args[0])
            return args[0]
        return super().__torch_dispatch__(op, types, args, kwargs)

    def record(self, call: OpCall) -> Any:
        step = self._describe(call)
        if self._limits and _size_ahead(step, self.tape) > self._limits.tensor:
            raise TooLarge
        result = self._run(call)
        self.tape.random |= call.draws
        if call.draws and not self.is_fake:
            self._append_drawn(result, call)
            return result
        if step.kind is OpKind.EMPTY and not result.is_floating_point():
            result.zero_()  # it may serve as an index
        self._append(step, result, call)
        return result

    def slot_of(self, tensor: Tensor) -> int:
        if torch._is_functional_tensor(tensor):  # handed over from inside `functionalize`
            torch._sync(tensor)
            tensor = torch._from_functional_tensor(tensor)
        slot = self._slots.get(self._identify(tensor)[0])
        if slot is None:
            slot = self._add(tensor)
            self.tape.constants[slot] = tensor
            self.tape.reusable = False
        return slot

    def append_draw(self, function: Any, args: Any, result: Tensor) -> None:
        arguments = self._refer(args)
        self.tape.append(TapeStep(function, arguments, {}, (self._add(result),), name=DRAW))

    def _spell_out(self, formula: plain_ops.Formula, op: Any, args: Any, kwargs: Any) -> Any:
        """Tapes the formula. The op itself runs too, unseen, to show the forms of its results."""
        with self:
            values = ops.leaves(formula(*args, **kwargs))
        written = ops.written_tensors(op, args, kwargs)
        spare = map_leaves(args, lambda a: a.clone() if any(a is w for w in written) else a)
        own = self._run(OpCall(op, spare, kwargs, [], draws=False))
        with self:
            pairs = zip(values, ops.leaves(own), strict=False)
            results = tuple(plain_ops.like(*pair, args[0]) for pair in pairs)
        return results[0] if isinstance(own, Tensor) else results

    def _run(self, call: OpCall) -> Any:
        return call.op(*call.args, **call.kwargs) if self.is_fake else self.execute(call)

    def _describe(self, call: OpCall) -> TapeStep:
        op, (args, kwargs) = call.op, self._refer((call.args, call.kwargs))
        if self.radius and op is torch.ops.aten.clone.default:
            both, self.radius = (args[0], self.radius), None
            return TapeStep(copy_of_center, both, {}, (), (), "within", OpKind.BOUNDED)
        writes, kind = tuple(map(self.slot_of, call.written)), rules.classify(op, args, kwargs)
        return TapeStep(op, args, kwargs, (), writes, ops.base_name(op), kind)

    def _refer(self, args: Any) -> Any:
        return map_leaves(args, lambda a: NameRef(self.slot_of(a)) if isinstance(a, Tensor) else a)

    def _append(self, step: TapeStep, result: Any, call: OpCall) -> None:
        step.results = tuple(self._add(tensor) for tensor in results_of(result, call.written))
        is_opaque = not isinstance(call.op, torch._ops.OpOverload)
        if is_opaque or ops.depends_on_data(call.op, call.args):
            self.tape.reusable = False
        if step.results:
            self.tape.append(step)
        if self._limits and step.kind is not OpKind.VIEW and not step.writes:
            sizes = [self.tape.values[slot].numel for slot in step.results]
            self._made += sum(sizes)
            if self._made > self._limits.total or max(sizes, default=0) > self._limits.tensor:
                raise TooLarge

    def _append_literal(self, tensor: Tensor) -> None:
        make: Callable[[], Tensor]
        with _disable_current_modes():
            if 0 < tensor.numel() <= _LITERAL_ELEMENTS:
                options = {"dtype": tensor.dtype, "device": tensor.device}
                make = functools.partial(torch.tensor, tensor.tolist(), **options)  # type: ignore[arg-type]
            else:
                make, self.tape.reusable = tensor.clone().clone, False
        self.tape.append(TapeStep(make, (), {}, (self._add(tensor),)))

    def _append_drawn(self, result: Any, call: OpCall) -> None:
        """Tapes random results as literals, so that every replay gets the same numbers."""
        self.tape.reusable = False
        for tensor in results_of(result, call.written):
            if any(tensor is target for target in call.written):
                fill = (tensor, tensor.clone())
                copy = OpCall(torch.ops.aten.copy_.default, fill, {}, [tensor], draws=False)
                self._append(self._describe(copy), tensor, copy)
            else:
                self._append_literal(tensor)

    def _add(self, tensor: Tensor) -> int:
        key, storage = self._identify(tensor)
        stride = tensor.stride() if tensor.layout == torch.strided else None
        self.tape.reusable &= stride is not None
        self.tape.sparse |= stride is None
        entries = tensor._values().numel() if tensor.is_sparse else None
        value = TensorMeta(tensor.dtype, tensor.shape, stride, tensor.device, storage, entries)
        self.tape.values.append(value)
        self._slots[key] = len(self.tape.values) - 1
        return self._slots[key]

    def _identify(self, tensor: Tensor) -> tuple[tuple[Any, ...], int]:
        memory = tensor.untyped_storage() if tensor.layout == torch.strided else None
        address = tensor._cdata if memory is None else memory._cdata
        if address not in self._storages:
            # A weak reference frees the data, yet keeps the address from being used again.
            keep = tensor if memory is None else StorageWeakRef(memory)
            self._storages[address] = (len(self._storages), keep)
        storage = self._storages[address][0]
        if memory is None:
            return (storage,), storage
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return (storage, tensor.dtype, layout, tensor.is_conj(), tensor.is_neg()), storage


def _size_ahead(step: TapeStep, tape: Tape) -> int:
    """The elements of the largest tensor that a step works on, as far as is known before it runs.

    It is known for the ops whose result can be far larger than their operands.
    """
    shapes = [tape.values[slot].shape for slot in step.reads]
    if step.kind is OpKind.VIEW:
        return 0
    if isinstance(size := step.option("size"), (list, tuple)):
        return math.prod(size)
    if step.kind is OpKind.MOVE and not ops.has_tag(step.op, torch.Tag.pointwise):
        return 0  # it may be a lookup in a large table
    if ops.has_tag(step.op, torch.Tag.pointwise):
        aligned = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        return math.prod(map(max, aligned))
    if step.name in ("mm", "bmm", "addmm", "baddbmm"):
        left, right = (tape.values[slot].shape for slot in step.uses[-2:])
        shapes.append((*left[:-1], right[-1]))
    return max(map(math.prod, shapes), default=0)
