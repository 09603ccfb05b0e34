"""The ops that one run of a reference executed, with the facts that decide how it may round.

`record` runs a reference as it is, and writes its ops on a `Tape`. A reference can also speak to
the recorder: `draw` marks random numbers that it reproduces, and `within` a value that is known
only roughly.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _python_dispatch as dispatch

from ..base import boxes
from ..base.boxes import Box
from ..base.comparing import any_set, pieces
from ..base.errors import ignoring
from . import asserts, ops, plain_ops, rules
from .graph_trace import NameRef, Step, dead_after, needed_for
from .ops import EXACT_KINDS, HALF_TYPES, OpKind, has_tag, map_leaves, results_of
from .recorder import Recorder, ThreadLocalFakeMode
from .rules import Carry, rule_of

aten = torch.ops.aten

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
