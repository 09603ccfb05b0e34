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
from torch.utils import _python_dispatch as dispatch

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import any_set, pieces
from ..base.errors import ignoring
from . import asserts, ops, plain_ops, rules
from .graph_trace import NameRef
from .ops import OpKind, has_tag, map_leaves, results_of
from .recorder import Recorder, ThreadLocalFakeMode
from .tape import DRAW, Tape, TapeStep, TensorMeta

aten = torch.ops.aten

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
    recorder = _TapeRecorder(Tape(of_graph=of_graph), limits)
    return tuple(output.detach() for output in recorder.run(reference, inputs)), recorder.tape


def record_shapes(reference: Reference, inputs: Sequence[Any], *, of_graph: bool = False) -> Tape:
    """The tape alone, from a run on fake tensors, which takes no memory and computes nothing.

    Writes to tensors are taped as ops that return changed copies, so that the tape can be cut. It
    raises for a reference that needs its data: to branch on it, or for the shape of a result. A
    tape that is `random` has the random ops themselves, and must not be replayed.
    """
    mode = ThreadLocalFakeMode(allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(x.detach()) if isinstance(x, Tensor) else x for x in inputs]

    def taped(function: Reference) -> Tape:
        recorder = _TapeRecorder(Tape(of_graph=of_graph), is_fake=True)
        with mode:
            recorder.run(function, fakes)
        if any(map(mode.is_our_fake, recorder.tape.constants.values())):
            raise ValueError("the reference computes a tensor out of the tape's sight")
        return recorder.tape

    tape = taped(reference)
    if any(step.writes or has_tag(step.op, torch.Tag.inplace_view) for step in tape.steps):
        with ignoring(RuntimeError):
            return taped(torch.func.functionalize(reference))
    return tape


def draw(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """``function(*args)``, which reproduces a kernel's random numbers, as one exact step.

    Replays call it again and never look inside. Its tensors must be among ``args``.
    """
    recorder = dispatch._get_current_dispatch_mode()
    if not isinstance(recorder, _TapeRecorder):
        return function(*args)
    if not recorder.is_fake:
        with dispatch._disable_current_modes():
            result = function(*args)
    elif isinstance(function, ByPosition):
        with dispatch._pop_mode_temporarily(), torch._C._DisableFuncTorch():
            result = torch.empty(function.shape, dtype=function.dtype, device=function.device)
    else:
        raise ValueError("the shape of a draw is not known without its data")
    refs = map_leaves(args, lambda a: NameRef(recorder.slot_of(a)) if isinstance(a, Tensor) else a)
    recorder.append(TapeStep(functools.partial(draw, function), refs, {}, name=DRAW), [result])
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
        with dispatch._disable_current_modes():  # a replay must not add rounding noise in here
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
    recorder = dispatch._get_current_dispatch_mode()
    if isinstance(recorder, _TapeRecorder):
        recorder.radius = NameRef(recorder.slot_of(radius))
    return center.clone()


def copy_of_center(center: Tensor, radius: Tensor) -> Tensor:
    """The op of a step of kind BOUNDED."""
    return center.clone()


class _TapeRecorder(Recorder):
    """Writes on a `Tape`, on which a tensor's name is its slot.

    Foreach ops are taped as one op for each tensor, so that the usual rules apply to them. With
    `is_fake` the tensors are fake, and the tape is meant to be cut into tiles.
    """

    def __init__(self, tape: Tape, limits: SizeLimits | None = None, is_fake: bool = False) -> None:
        super().__init__()
        self.tape, self.is_fake = tape, is_fake
        self.radius: NameRef | None = None  # set by `within`, for the next op
        self._limits, self._made = limits, 0
        self._alarms: list[Tensor] = []  # 0-d flags, true where an operand was out of range

    def run(self, reference: Reference, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        self.tape.inputs = {
            self._add(x): at for at, x in enumerate(inputs) if isinstance(x, Tensor)
        }
        outputs = self.call(lambda: tuple(reference(*inputs)))
        if any_set(self._alarms):
            raise IndexError("the reference uses an index that is out of range")
        self.tape.finish(tuple(map(self.slot_of, outputs)))
        return outputs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:  # how a fake tensor tells its device
            return op(*args)
        if op is aten.lift_fresh.default:
            self._append_literal(args[0])
            return args[0]
        if plain_ops.plain_op(op):
            with self:
                return plain_ops.unrolled(op, args, kwargs)
        if self.tape.of_graph:
            if formula := plain_ops.for_graphs(op, args):
                return self._spell_out(formula, op, args, kwargs)
        elif self.is_fake and (formula := plain_ops.for_tiles(op, args)):
            with self:
                return formula(*args, **kwargs)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def record(self, op: Any, args: Any, kwargs: Any) -> Any:
        written, draws = ops.written_tensors(op, args, kwargs), ops.draws(op, args, kwargs)
        step = self._describe(op, *map_leaves((args, kwargs), self._refer))
        step.writes = tuple(map(self.name_of, written))
        if self._limits and _size_ahead(step, self.tape) > self._limits.tensor:
            raise TooLarge
        result = self._execute(op, args, kwargs)
        self.tape.random |= draws
        if draws and not self.is_fake:
            self._append_drawn(results_of(result, written), written)
            return result
        if step.kind is OpKind.EMPTY and not result.is_floating_point():
            result.zero_()  # it may serve as an index
        if not isinstance(op, torch._ops.OpOverload) or ops.depends_on_data(op, args):
            self.tape.reusable = False
        self.append(step, results_of(result, written))
        if self._limits and step.kind is not OpKind.VIEW and not written:
            sizes = [self.tape.values[slot].numel for slot in step.results]
            self._made += sum(sizes)
            if self._made > self._limits.total or max(sizes, default=0) > self._limits.tensor:
                raise TooLarge
        return result

    def _execute(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self.is_fake:
            return op(*args, **kwargs)
        return self._draws.run(op, *asserts.guard(op, args, kwargs, self._alarms))

    def slot_of(self, tensor: Tensor) -> int:
        """For a tensor that the reference hands over, which may be inside `functionalize`."""
        if torch._is_functional_tensor(tensor):
            torch._sync(tensor)
            tensor = torch._from_functional_tensor(tensor)
        return self.name_of(tensor)

    def append(self, step: TapeStep, results: Sequence[Tensor]) -> None:
        step.results = tuple(map(self._add, results))
        if results:
            self.tape.append(step)

    def _spell_out(self, formula: plain_ops.Formula, op: Any, args: Any, kwargs: Any) -> Any:
        """Tapes the formula. The op itself runs too, unseen, to show the forms of its results."""
        with self:
            values = ops.leaves(formula(*args, **kwargs))
        written = ops.written_tensors(op, args, kwargs)
        spare = map_leaves(args, lambda a: a.clone() if any(a is w for w in written) else a)
        own = self._execute(op, spare, kwargs)
        with self:
            pairs = zip(values, ops.leaves(own), strict=False)
            results = tuple(plain_ops.like(*pair, args[0]) for pair in pairs)
        return results[0] if isinstance(own, Tensor) else results

    def _describe(self, op: Any, args: Any, kwargs: Any) -> TapeStep:
        if self.radius and op is aten.clone.default:
            both, self.radius = (args[0], self.radius), None
            return TapeStep(copy_of_center, both, {}, name="within", kind=OpKind.BOUNDED)
        kind = rules.classify(op, args, kwargs)
        return TapeStep(op, args, kwargs, name=ops.base_name(op), kind=kind)

    def _append_literal(self, tensor: Tensor) -> None:
        make: Callable[[], Tensor]
        with dispatch._disable_current_modes():
            if 0 < tensor.numel() <= _LITERAL_ELEMENTS:
                options = {"dtype": tensor.dtype, "device": tensor.device}
                make = functools.partial(torch.tensor, tensor.tolist(), **options)  # type: ignore[arg-type]
            else:
                make, self.tape.reusable = tensor.clone().clone, False
        self.append(TapeStep(make, (), {}), [tensor])

    def _append_drawn(self, results: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """Tapes random results as literals, so that every replay gets the same numbers."""
        self.tape.reusable = False
        for tensor in results:
            if any(tensor is target for target in written):
                self.record(aten.copy_.default, (tensor, tensor.clone()), {})
            else:
                self._append_literal(tensor)

    def _name_unseen(self, tensor: Tensor) -> int:
        slot = self._add(tensor)
        self.tape.constants[slot], self.tape.reusable = tensor, False
        return slot

    def _add(self, tensor: Tensor) -> int:
        slot = len(self.tape.values)
        storage = self._remember(tensor, slot)
        stride = tensor.stride() if tensor.layout == torch.strided else None
        if stride is None:
            self.tape.sparse, self.tape.reusable = True, False
        entries = tensor._values().numel() if tensor.is_sparse else None
        value = TensorMeta(tensor.dtype, tensor.shape, stride, tensor.device, storage, entries)
        self.tape.values.append(value)
        return slot


def _size_ahead(step: TapeStep, tape: Tape) -> int:
    """The elements of the largest tensor that a step works on, as far as is known before it runs.

    It is known for the ops whose result can be far larger than their operands.
    """
    shapes = [tape.values[slot].shape for slot in step.reads]
    if step.kind is OpKind.VIEW:
        return 0
    if isinstance(size := step.option("size"), (list, tuple)):
        return math.prod(size)
    if step.kind is OpKind.MOVE and not has_tag(step.op, torch.Tag.pointwise):
        return 0  # it may be a lookup in a large table
    if has_tag(step.op, torch.Tag.pointwise):
        aligned = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        return math.prod(map(max, aligned))
    if step.name in ("mm", "bmm", "addmm", "baddbmm"):
        left, right = (tape.values[slot].shape for slot in step.uses[-2:])
        shapes.append((*left[:-1], right[-1]))
    return max(map(math.prod, shapes), default=0)
