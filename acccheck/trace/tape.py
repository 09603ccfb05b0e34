"""The ops that one run of a reference executed, with the facts that decide how it may round."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from . import ops, rules
from .graph_trace import Step, dead_after, needed_for
from .ops import EXACT_KINDS, HALF_TYPES, OpKind, has_tag, results_of
from .rules import Carry, rule_of

# A place where eager rounds to 16 bits and a kernel may not: (step, slot that the step reads).
# The outputs count as a step after the last, and a step's Python scalars as the slot SCALARS.
RoundingPoint = tuple[int, int]
# For a cast to float8, that slot stands for overflowing as eager does, where Triton saturates.
SCALARS = -1

# The name of a step that reproduces random numbers.
DRAW = "draw"

# A tape with this many library ops is that of a model: a fused attention kernel has only two.
_DEEP = 3

_TAKE_SCALARS = ops.COMPARISONS | ops.names("add sub rsub mul div pow remainder fmod floor_divide")


class TensorMeta(NamedTuple):
    """What the tensor in a slot was like. ``storage`` numbers its memory, shared by its views."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None
    device: torch.device
    storage: int
    entries: int | None = None  # how many numbers a sparse tensor stores

    @property
    def numel(self) -> int:
        return math.prod(self.shape) if self.entries is None else self.entries

    @property
    def continuous(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


@dataclass
class TapeStep(Step):
    """A step whose names are slots. Its results are the tensors that it returned, then those that
    it overwrote. `Tape.append` fills in the last three fields."""

    name: str = ""  # as `base_name` gives it
    kind: OpKind = OpKind.MOVE
    index: int = 0
    # Whether a copy or a fill has to run wide, as its values do not fit its 16-bit result.
    narrows: bool = False
    # For `eq(recomputed, saved)`, the two slots in that order.
    saved_extremum: tuple[int, int] | None = None

    @property
    def may_round(self) -> bool:
        return self.narrows or self.kind not in EXACT_KINDS

    def run(self, values: dict[int, Tensor]) -> None:
        """For a step that writes nothing and cannot assert: adds its results to `values`."""
        args, kwargs = self.bind(values)
        values.update(zip(self.results, results_of(self.op(*args, **kwargs), ()), strict=True))


class StorageHistory(NamedTuple):
    """Where the contents of a storage came from."""

    steps: int = 0  # a bit for each step that had a part in it
    inexact: bool = False
    unrounded: torch.dtype | None = None  # the 16-bit type that eager has rounded it to
    drawn: bool = False  # made of random numbers alone


@dataclass
class Tape:
    """A recorded reference, which every replay of the verdict interprets.

    A tape is flat: autograd, autocast and Python control flow have already happened. Each tensor
    has a *slot*, its place in `values`. Beside the steps, the tape notes where eager rounds to 16
    bits. For `(x * y).sin()` in bfloat16, eager rounds the product and a fused kernel need not, so
    `rounding_points` has the step `sin` with the slot of the product.
    """

    values: list[TensorMeta] = field(default_factory=list)
    steps: list[TapeStep] = field(default_factory=list)
    inputs: dict[int, int] = field(default_factory=dict)  # slot: position among the inputs
    constants: dict[int, Tensor] = field(default_factory=dict)
    outputs: tuple[int, ...] = ()
    rounding_points: dict[RoundingPoint, torch.dtype] = field(default_factory=dict)
    written: set[int] = field(default_factory=set)  # storages
    bitcast: set[int] = field(default_factory=set)  # storages
    # Whether it holds no tensor, and other inputs of the same sizes would give the same tape.
    reusable: bool = True
    random: bool = False
    in_float32: bool = False  # whether the kernel is known to keep 16-bit values in float32
    reloaded: set[int] = field(default_factory=set)  # storages that it rounds and loads again
    is_deep: bool = False  # whether errors pass through several library ops, as in a whole model
    # Whether it is a stretch of Dynamo's graph. The compiler may then have rewritten it, and cut it
    # into kernels that round at places of their own.
    of_graph: bool = False
    sparse: bool = False  # whether any value is not strided
    _histories: dict[int, StorageHistory] = field(default_factory=dict)

    def history(self, slot: int) -> StorageHistory:
        known = self._histories.get(self.values[slot].storage)
        return known or StorageHistory(drawn=slot in self.constants)

    def set_history(self, slot: int, history: StorageHistory) -> None:
        self._histories[self.values[slot].storage] = history

    def ancestors(self, slot: int) -> list[TapeStep]:
        """The steps, views aside, that had a part in the slot's value."""
        steps = self.history(slot).steps
        return [step for step in self.steps if steps >> step.index & 1]

    def append(self, step: TapeStep) -> None:
        step.index, step.kind = len(self.steps), self._refined_kind(step)
        self.steps.append(step)
        self.written.update(self.values[slot].storage for slot in step.writes)
        if step.kind is OpKind.VIEW:
            self._note_view(step)
            return
        step.saved_extremum = self._saved_extremum(step)
        carried = self._note_rounding_points(step)
        pasts = [self.history(slot) for slot in step.reads]
        steps = 1 << step.index
        for past in pasts:
            steps |= past.steps
        inexact = step.kind not in EXACT_KINDS or any(past.inexact for past in pasts)
        drawn = step.name == DRAW or (bool(pasts) and all(past.drawn for past in pasts))
        for slot in step.results:
            value = self.values[slot]
            rounds = value.dtype in HALF_TYPES and (step.kind not in _COPIES or step.narrows)
            unrounded = value.dtype if rounds else carried
            history = StorageHistory(steps, inexact and value.continuous, unrounded, drawn)
            self.set_history(slot, history)

    def finish(self, outputs: tuple[int, ...]) -> None:
        self.outputs = outputs
        self.is_deep = sum(step.kind is OpKind.OPAQUE for step in self.steps) >= _DEEP
        for slot in outputs:
            unrounded = self.history(slot).unrounded
            if unrounded is not None and unrounded != self.values[slot].dtype:
                self.rounding_points[len(self.steps), slot] = unrounded

    @cached_property
    def last_reads(self) -> list[list[int]]:
        """For each step, the slots that nothing needs after it."""
        return dead_after(self.steps, self.outputs)

    def needed_for(self, slots: Iterable[int]) -> list[TapeStep]:
        return needed_for(self.steps, slots, lambda slot: self.values[slot].storage)

    @cached_property
    def reads_past_views(self) -> bool:
        return any(step.name in ops.BY_ADDRESS for step in self.steps)

    def may_vary(self, slot: int) -> bool:
        """Whether rounding, flushing or a tie can have a part in the slot's value."""
        steps = self.history(slot).steps | 1 << len(self.steps)  # with the outputs' own roundings
        return any(steps >> index & 1 for index, _ in self.rounding_points) or any(
            step.kind not in (OpKind.MOVE, OpKind.EMPTY) or rule_of(step).compares
            for step in self.ancestors(slot)
        )

    def may_jump(self, slot: int) -> bool:
        """Whether rounding can move the slot's value by a leap, across a threshold or a tie."""
        return bool(self.bitcast) or any(
            (self._has_threshold(step) and any(map(self._is_computed, step.reads)))
            or (step.kind is OpKind.DISCRETE and self.values[step.results[-1]].dtype == torch.int64)
            for step in self.ancestors(slot)
        )

    def _has_threshold(self, step: TapeStep) -> bool:
        rule, results = rule_of(step), [self.values[slot] for slot in step.results]
        is_coarse = any(not value.continuous or value.dtype.itemsize == 1 for value in results)
        is_stepped = step.kind is OpKind.DISCRETE or rule.shows_sign or rule.carry is Carry.WRAPS
        return is_coarse or is_stepped

    def terms_of(self, step: TapeStep) -> int:
        """How many terms go into one element of the step's result."""
        if not step.reads:
            return 1
        source, result = self.values[step.reads[0]], self.values[step.results[0]]
        if step.name in ops.MATMULS:
            return self.values[step.uses[-2]].shape[-1]
        if step.name == "cumsum":
            return source.shape[step.option("dim")] if source.shape else 1
        if step.name in ("sum", "mean", "var", "var_mean"):
            return source.numel // max(result.numel, 1)
        return min(max(self.values[slot].numel for slot in step.reads), rules.OPAQUE_TERMS)

    def operand_unit(self, step: TapeStep, slot: int) -> float:
        """How coarsely a library op may take this operand, where that is coarser than its unit."""
        value = self.values[slot]
        if value.dtype in HALF_TYPES and not self.in_float32:
            return torch.finfo(value.dtype).eps / 2  # attention rounds its probabilities, and so on
        return rules.reduced_precision(step, value.device) if value.dtype == torch.float32 else 0.0

    def short_accumulator(self, step: TapeStep) -> float:
        """A float8 matmul's accumulator error, relative to its partial sums; 0 for other ops.

        Hopper's tensor cores cut the accumulator to 14 bits after every 32 terms. Unless
        `use_fast_accum` is set, the library moves it to float32 after every 128.
        """
        if step.name not in ops.SCALED_MATMULS:
            return 0.0
        left = self.values[step.args[0].name]
        if step.option("use_fast_accum"):
            return math.ceil(left.shape[-1] / 32) * rules.SHORT_UNIT
        return 0.0 if left.device.type == "cpu" else 4 * rules.SHORT_UNIT

    def peak_elements(self) -> int:
        """The most elements alive in a replay: what it has made, and the operands of one step."""
        alive: dict[int, int] = {}
        total = peak = 0
        for step in self.steps:
            if step.kind is not OpKind.VIEW:
                alive.update((slot, self.values[slot].numel) for slot in step.results)
                total += sum(self.values[slot].numel for slot in step.results)
            widened = () if step.kind in (OpKind.VIEW, OpKind.MOVE) else step.reads
            peak = max(peak, total + sum(self.values[slot].numel for slot in widened))
            total -= sum(alive.pop(slot, 0) for slot in self.last_reads[step.index])
        return peak

    def peak_bytes(self) -> int:
        """The most memory that eager's own replay holds at once."""
        alive: dict[int, int] = {}
        peak = 0
        for step in self.steps:
            if step.kind is not OpKind.VIEW:
                made = (self.values[slot] for slot in step.results)
                alive.update((value.storage, value.numel * value.dtype.itemsize) for value in made)
            peak = max(peak, sum(alive.values()))
            for slot in self.last_reads[step.index]:
                if step.kind is not OpKind.VIEW:
                    alive.pop(self.values[slot].storage, None)
        return peak

    def _refined_kind(self, step: TapeStep) -> OpKind:
        if step.kind in (OpKind.VIEW, OpKind.EMPTY):
            return step.kind
        reads, results = self._continuous(step.reads), self._continuous(step.results)
        if step.kind is OpKind.CAST:
            return step.kind if step.reads else OpKind.MOVE  # a Python number made a tensor
        if not results:
            rounds = reads or rules.rule_named(step.name, OpKind.DISCRETE).fixed_point
            return OpKind.DISCRETE if rounds or step.kind is OpKind.DISCRETE else OpKind.MOVE
        is_modulus = step.name == "abs" and reads[0].dtype.is_complex
        is_complex = step.kind is OpKind.ROUNDED and results[0].dtype.is_complex
        return OpKind.FUNCTION if is_modulus or is_complex else step.kind

    def _continuous(self, slots: tuple[int, ...]) -> list[TensorMeta]:
        return [self.values[slot] for slot in slots if self.values[slot].continuous]

    def _note_view(self, step: TapeStep) -> None:
        if step.name in ("view", "view_of_dtype") and step.option("dtype") is not None:
            self.bitcast.add(self.values[step.reads[0]].storage)
        for slot in step.results:
            self.set_history(slot, self.history(step.reads[0]))

    def _note_rounding_points(self, step: TapeStep) -> torch.dtype | None:
        """Note the roundings due before this step; return the one that a copy carries on."""
        reads = self._continuous(step.reads)
        target = self.values[step.results[0]].dtype
        carried = None
        for slot in step.reads:
            dtype = self.history(slot).unrounded
            if dtype is None:
                continue
            widens = len(reads) == 1 and target in (torch.float32, torch.float64)
            if step.kind in _COPIES and (dtype == target or widens):
                carried = dtype
            else:
                self.rounding_points[step.index, slot] = dtype
        if step.kind is OpKind.CAST and target.is_floating_point and target.itemsize == 1:
            self.rounding_points[step.index, SCALARS] = target
        elif step.kind in _COPIES and target in HALF_TYPES:
            converts = step.name == "copy" or step.kind is OpKind.CAST
            sources = [self.values[slot] for slot in step.reads] if converts else reads
            fills = [leaf for leaf in step.args if type(leaf) is float]
            step.narrows = any(value.dtype not in (target, torch.bool) for value in sources) or any(
                round_scalar(fill, target) != fill for fill in fills
            )
        elif step.name in _TAKE_SCALARS and reads and reads[0].dtype in HALF_TYPES:
            scalars = [leaf for leaf in step.args if type(leaf) in (int, float)]
            if any(round_scalar(scalar, reads[0].dtype) != scalar for scalar in scalars):
                self.rounding_points[step.index, SCALARS] = reads[0].dtype
        self._note_promoted_scalars(step)
        return carried

    def _note_promoted_scalars(self, step: TapeStep) -> None:
        """A wider 0-d operand of a 16-bit op, such as a symbolic float, may be rounded first."""
        halves = [value.dtype for value in self._continuous(step.reads) if value.shape]
        if halves and halves[0] in HALF_TYPES and has_tag(step.op, torch.Tag.pointwise):
            for slot in step.reads:
                value = self.values[slot]
                if not value.shape and value.dtype in (torch.float32, torch.float64):
                    self.rounding_points.setdefault((step.index, slot), halves[0])

    def _saved_extremum(self, step: TapeStep) -> tuple[int, int] | None:
        if step.name != "eq" or step.writes or len(self._continuous(step.reads)) != 2:
            return None
        for fresh, saved in (step.reads, step.reads[::-1]):
            full = self.values[step.results[0]]
            if (
                self._is_computed(fresh)
                and not self._is_computed(saved)
                and self.values[fresh].shape == full.shape
                and self.values[fresh].dtype.is_floating_point
                and self.values[saved].numel < full.numel
            ):
                return fresh, saved
        return None

    def _is_computed(self, slot: int) -> bool:
        history = self.history(slot)
        return history.inexact or history.unrounded is not None


_COPIES = (OpKind.MOVE, OpKind.CAST, OpKind.EMPTY)


def round_scalar(number: float, dtype: torch.dtype) -> float:
    """The nearest float32, float16 or bfloat16; the number itself if it is out of range."""
    try:
        if dtype == torch.float16:
            return struct.unpack("<e", struct.pack("<e", number))[0]
        (bits,) = struct.unpack("<I", struct.pack("<f", number))
        if dtype == torch.bfloat16:
            bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return struct.unpack("<f", struct.pack("<I", bits))[0]
    except OverflowError:
        return number
