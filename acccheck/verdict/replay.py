"""Runs a tape again, in a wider type, with only the 16-bit roundings that are asked for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import same
from ..base.copies import same_view, whole_storage
from ..base.errors import reraise_interrupt
from ..base.isolation import stop_if_abandoned
from ..trace import asserts, rules
from ..trace.ops import HALF_TYPES, OpKind, has_tag, map_leaves, names, results_of
from ..trace.tape import SCALARS, RoundingPoint, Tape, TapeStep, TensorMeta, round_scalar

Values = dict[int, Tensor]  # tensors by their slots
Roundings = frozenset[RoundingPoint]  # those that a kernel makes, of the ones that it may

_WIDER: dict[torch.dtype | None, dict[torch.dtype, torch.dtype]] = {
    None: {},
    torch.float32: dict.fromkeys(HALF_TYPES, torch.float32) | {torch.complex32: torch.complex64},
    torch.float64: dict.fromkeys((*HALF_TYPES, torch.float32), torch.float64)
    | dict.fromkeys((torch.complex32, torch.complex64), torch.complex128),
}

# What a replay raises when its values, unlike eager's, break an op: an index out of range, a
# matrix that is no longer positive definite, a mask that selects another number of elements.
FAILURES = (RuntimeError, IndexError, ValueError)
_CUDNN_ATTENTION = names(
    """_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _cudnn_attention_forward _cudnn_attention_backward"""
)
# How far, in units of the row's greatest magnitude, two float32 routines may put one value: a few
# functions, each good to 4 units.
_RECOMPUTED_UNITS = 16


@dataclass
class JudgedLaunch:
    """A launch, or a tile or a window of one, with what the rules have found out so far."""

    tape: Tape
    inputs: Sequence[Any]
    actual: list[Tensor]
    eager: Sequence[Tensor]
    # For each output that has any, a mask of the `plain` elements that no rule has explained.
    suspects: dict[int, Tensor]
    # The elements that are far beyond their estimate, where that is reliable.
    far: dict[int, Tensor] = field(default_factory=dict)
    # The 16-bit roundings that the kernel seems to make.
    roundings: Roundings = frozenset()


class Replay:
    """One run of a tape, which computes in the type ``wide`` wherever eager's is narrower.

    With ``wide=None`` it is eager's own arithmetic. Otherwise it makes only those of eager's 16-bit
    roundings that it is given, as a fused kernel does.

    A tensor is widened only when arithmetic needs it, so a lookup in a large table stays cheap.
    Every result gets the strides that it had on the tape, so views mean what they meant there.
    Subclasses change what a rounding and an op do.
    """

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        wide: torch.dtype | None,
        roundings: Collection[RoundingPoint] = (),
    ) -> None:
        self.tape, self.wide, self.roundings = tape, wide, roundings
        self.alarms: list[Tensor] = []  # true where an operand was out of range
        self._wider = _WIDER[wide]
        self.tensors = {slot: inputs[at] for slot, at in tape.inputs.items()} | tape.constants
        for slot, tensor in self.tensors.items():
            if tape.values[slot].storage in tape.written:
                self.tensors[slot] = _convert_storage(tensor, self._held_as(tape.values[slot]))

    def run(self) -> list[Tensor]:
        for _ in self.steps():
            pass
        return self.outputs()

    def steps(self) -> Iterator[tuple[TapeStep, Values, list[Tensor]]]:
        """Run step by step, giving each with its operands and results."""
        for step in self.tape.steps:
            stop_if_abandoned()
            operands = self._operands(step)
            results = self._store(step, operands, self.compute(step, operands))
            yield step, operands, results
            for slot in self.tape.last_reads[step.index]:
                self.forget(slot)

    def outputs(self) -> list[Tensor]:
        """The outputs, not yet rounded to their own dtypes."""
        return [self._read(len(self.tape.steps), slot) for slot in self.tape.outputs]

    def forget(self, slot: int) -> None:
        del self.tensors[slot]

    def round(self, point: RoundingPoint, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """What a step reads of a value that eager has rounded to ``dtype``."""
        return tensor.to(dtype).to(tensor.dtype) if point in self.roundings else tensor

    def compute(self, step: TapeStep, operands: Values) -> list[Tensor]:
        if step.kind is OpKind.VIEW:
            return self._view(step, operands)
        if step.kind is OpKind.CAST:
            return [self._cast(step, operands[step.reads[0]])]
        if step.kind is OpKind.EMPTY:
            return [self.call(step, operands, widen=False)[0].zero_()]
        try:
            results = self.call(step, operands, widen=self._runs_wide(step))
            if step.kind is OpKind.OPAQUE:
                self._check_shapes(step, results)
        except (RuntimeError, ValueError) as error:
            reraise_interrupt(error)
            if self.wide is None:
                raise
            # The op has no kernel for the wide type (flash attention, most of oneDNN), or one that
            # returns other scratch tensors (embedding_bag).
            own = {slot: t.to(self.tape.values[slot].dtype) for slot, t in operands.items()}
            results = [self.widen(t) for t in self.call(step, own, widen=False)]
        if step.saved_extremum:
            fresh, saved = step.saved_extremum
            rounded_to = self.tape.rounding_points.get((step.index, fresh))
            dtype = rounded_to or self.tape.values[saved].dtype
            return [results[0] | _match_saved_extremum(operands[fresh], operands[saved], dtype)]
        return results

    def call(self, step: TapeStep, operands: Values, widen: bool = True) -> list[Tensor]:
        """The step's op on these operands. Only a plain copy may write to the replay's tensors."""
        if step.kind is not OpKind.MOVE:
            operands = operands | {slot: operands[slot].clone() for slot in step.writes}
        args, kwargs = step.bind(operands)
        if widen and self.wide is not None:
            if step.name in _CUDNN_ATTENTION:
                # It does not refuse a wider type: it reads the bits as float16.
                raise ValueError(f"{step.op} has no wide kernel")
            args, kwargs = self._widen_options(step, args, kwargs)
        if self._needs_guard(step):
            is_noisy = self.wide is not None
            args, kwargs = asserts.guard(step.op, args, kwargs, self.alarms, is_noisy=is_noisy)
        results = results_of(step.op(*args, **kwargs), [operands[slot] for slot in step.writes])
        if len(results) != len(step.results):
            raise ValueError(f"{step.op} gave another number of results")
        return results

    def widen(self, tensor: Tensor) -> Tensor:
        dtype = self._wider.get(tensor.dtype)
        # Eager's sparse ops add in 16 bits, and so does a compiled graph, which calls them too.
        stays = tensor.is_mkldnn if self.tape.in_float32 else tensor.layout != torch.strided
        return tensor if dtype is None or stays else tensor.to(dtype)

    def _needs_guard(self, step: TapeStep) -> bool:
        """A CPU raises for a bad index by itself, which saves the guard's passes."""
        if not asserts.may_assert(step.op):
            return False
        on_cpu = self.tape.values[step.results[0]].device.type == "cpu"
        return not on_cpu or all(self.tape.values[slot].continuous for slot in step.reads)

    def _operands(self, step: TapeStep) -> Values:
        operands = {slot: self._read(step.index, slot) for slot in step.reads}
        if step.kind in (OpKind.VIEW, OpKind.CAST, OpKind.EMPTY) or not self._runs_wide(step):
            return operands
        if step.kind is OpKind.MOVE and self.tape.reads_past_views:
            narrow = [(slot, t) for slot, t in operands.items() if t.dtype in self._wider]
            return operands | {s: _convert_storage(t, self._wider[t.dtype]) for s, t in narrow}
        return {slot: self.widen(tensor) for slot, tensor in operands.items()}

    def _read(self, index: int, slot: int) -> Tensor:
        dtype = self.tape.rounding_points.get((index, slot))
        tensor = self.tensors[slot]
        if dtype is None or self.wide is None or tensor.dtype == dtype or tensor.is_complex():
            return tensor
        return self.round((index, slot), tensor, dtype)

    def _runs_wide(self, step: TapeStep) -> bool:
        if step.kind is not OpKind.MOVE or step.narrows:
            return True
        return any(self.tensors[slot].dtype != self.tape.values[slot].dtype for slot in step.reads)

    def _widen_options(self, step: TapeStep, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Widen dtype arguments, and make Python scalars the constants that a kernel has."""
        point = (step.index, SCALARS)
        narrow = self.tape.rounding_points.get(point) if point in self.roundings else None
        dtypes = {self.tape.values[slot].dtype for slot in (*step.reads, *step.results)}
        is_double = torch.float64 in dtypes or torch.complex128 in dtypes
        is_single = not (is_double or step.kind is OpKind.OPAQUE or step.name == "arange")

        def convert(leaf: Any) -> Any:
            if type(leaf) is torch.dtype:
                return self._wider.get(leaf, leaf)
            if narrow is not None and type(leaf) in (int, float):
                return round_scalar(leaf, narrow)
            return round_scalar(leaf, torch.float32) if is_single and type(leaf) is float else leaf

        return map_leaves(args, convert), map_leaves(kwargs, convert)

    def _view(self, step: TapeStep, operands: Values) -> list[Tensor]:
        slot = step.reads[0]
        source, dtype = operands[slot], self.tape.values[slot].dtype
        if step.option("dtype") is not None and source.dtype != dtype:
            source = _convert_storage(source, dtype)  # a bitcast needs the bits
        elif has_tag(step.op, torch.Tag.inplace_view):
            source = source.detach()
        return self.call(step, operands | {slot: source}, widen=False)

    def _cast(self, step: TapeStep, source: Tensor) -> Tensor:
        old, new = self.tape.values[step.reads[0]], self.tape.values[step.results[0]]
        if new.dtype.itemsize == 1 and source.dtype == torch.float64 != old.dtype:
            source = source.float()  # a kernel makes float8 from float32
        point = (step.index, SCALARS)
        if self.wide and point in self.tape.rounding_points and point not in self.roundings:
            limits = torch.finfo(new.dtype)
            source = source.float().clamp(limits.min, limits.max)
        if source.is_complex() and not new.dtype.is_complex and new.dtype != torch.bool:
            source = source.real
        copy = not self.tape.written.isdisjoint((old.storage, new.storage))
        return source.to(new.device, self._wider.get(new.dtype, new.dtype), copy=copy)

    def _store(self, step: TapeStep, operands: Values, made: list[Tensor]) -> list[Tensor]:
        self._check_shapes(step, made)
        fresh = len(made) - len(step.writes)
        for position, (slot, tensor) in enumerate(zip(step.results, made, strict=True)):
            if position >= fresh:
                target, value = self.tensors[step.writes[position - fresh]], self.tape.values[slot]
                if value.stride is not None and target.shape != value.shape:
                    # The op has resized its `out=`.
                    target = target.detach().resize_(value.shape)
                    target = target.as_strided(value.shape, value.stride)
                tensor = target if tensor is target else target.copy_(tensor)
            elif step.kind is not OpKind.VIEW:
                tensor = self._conform(tensor, self.tape.values[slot])
            self.tensors[slot] = tensor
        return [self.tensors[slot] for slot in step.results]

    def _check_shapes(self, step: TapeStep, results: list[Tensor]) -> None:
        for slot, tensor in zip(step.results, results, strict=True):
            if tensor.shape != self.tape.values[slot].shape:
                raise ValueError(f"the size of {step.op}'s result depends on rounding")

    def _conform(self, tensor: Tensor, value: TensorMeta) -> Tensor:
        if value.stride is None:
            return tensor
        if value.storage in self.tape.written and tensor.dtype != self._held_as(value):
            tensor = _convert_storage(tensor, self._held_as(value))
        strides = zip(value.shape, tensor.stride(), value.stride, strict=True)
        if 0 not in value.stride and any(size > 1 and a != b for size, a, b in strides):
            return tensor.new_empty_strided(value.shape, value.stride).copy_(tensor)
        return tensor

    def _held_as(self, value: TensorMeta) -> torch.dtype:
        """The dtype of a storage that will be written to: wide, unless its bits are read."""
        is_bitcast = value.storage in self.tape.bitcast
        return value.dtype if is_bitcast else self._wider.get(value.dtype, value.dtype)


def is_real_and_dense(tensor: Tensor) -> bool:
    """Whether the rules for errors apply to it. They also need it to have elements."""
    return bool(tensor.numel()) and not tensor.is_complex() and tensor.layout == torch.strided


def _convert_storage(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same view of a converted copy of the whole storage."""
    return same_view(whole_storage(tensor).to(dtype, copy=True), tensor)


def _match_saved_extremum(recomputed: Tensor, saved: Tensor, dtype: torch.dtype) -> Tensor:
    """Where ``eq(recomputed, saved)`` has to be true, whatever the rounding.

    The backward of ``amax`` finds the maximum by comparing a recomputed tensor with the saved
    result. When every row's extremum is the saved value up to rounding, this is that pattern, and
    a row without a match would get no gradient, or a NaN.
    """
    sizes = (1,) * (recomputed.dim() - saved.dim()) + tuple(saved.shape)
    dims = [dim for dim, size in enumerate(sizes) if size == 1]
    greatest = recomputed.abs().nan_to_num(0, 0).amax(dims, True).float()
    slack = greatest * (_RECOMPUTED_UNITS * rules.unit(dtype))
    if dtype in HALF_TYPES:
        slack = slack + saved.abs() * (2 * torch.finfo(dtype).eps)
    low, high = (
        (recomputed == peak) & (((peak - saved).abs() <= slack) | same(peak, saved)).all()
        for peak in (recomputed.amin(dims, True), recomputed.amax(dims, True))
    )
    return low | high
