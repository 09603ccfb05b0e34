"""What a compiled call really computed: the results of its launches, its effects and its draws."""

from __future__ import annotations

import copy
import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import WORD_TYPES, pieces, plain
from ..base.copies import has_memory
from ..trace import draws
from ..trace.graph_trace import Effect, Form
from ..trace.tape import round_scalar

# Elements that stand for a tensor while its partner is sought.
_SAMPLES = 48
# A log that holds this much, and this many library calls, is compared before the call goes on. Half
# of it stays as lookahead, since Inductor does not launch in eager's order.
_FULL_BYTES, _FULL_CALLS = 64 << 20, 16


class Logged:
    """One tensor of the compiled call. It has a copy until that is dropped to save memory."""

    def __init__(
        self, tensor: Tensor, key: Any = None, *, is_own: bool = False, keep: bool = True
    ) -> None:
        """A tensor that `is_own` never changes, and needs no copy."""
        self.key, self.form = key, Form.of(tensor)
        self.tensor: Tensor | None = None
        if keep:
            self.tensor = tensor if is_own else tensor.detach().clone()
        else:
            self.sample = sample_of(tensor)
        self.number = -1  # the values that its log had before it
        self.position = 0  # the library calls that came before it
        self.is_paired = False
        self.sources: list[Logged] | None = None  # of a library call's result: its logged operands
        self._storage, self._offset = weakref.ref(tensor.untyped_storage()), tensor.storage_offset()

    @functools.cached_property
    def sample(self) -> Tensor:
        assert self.tensor is not None
        return sample_of(self.tensor)

    @functools.cached_property
    def digest(self) -> Hashable:
        assert self.tensor is not None
        return digest(self.tensor)

    @functools.cached_property
    def _marks(self) -> Tensor:
        """A few elements by their places, since the digest is blind to order."""
        assert self.tensor is not None
        return _taken(self.tensor)

    def like(self, form: Form) -> Tensor:
        """Its copy, in another shape or layout."""
        assert self.tensor is not None
        return form.holding(self.tensor)

    def without_copy(self) -> Logged:
        other = copy.copy(self)
        other.drop_copy()
        other.sources = None
        return other

    def drop_copy(self) -> None:
        """From here on it can only be had from the call's own memory, by `revisit`."""
        _ = self._marks, self.digest
        self.tensor = None

    def revisit(self) -> Tensor | None:
        """The call's own tensor, if that is still alive and has not been overwritten."""
        storage, form = self._storage(), self.form
        shape, stride, dtype, device = form.shape, form.stride, form.dtype, form.device
        last = self._offset + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
        if storage is None or storage.nbytes() < (last + 1) * dtype.itemsize:
            return None
        live = torch.empty(0, dtype=dtype, device=device).set_(storage, self._offset, shape, stride)  # type: ignore[call-overload]
        return live if self.matches(live) else None

    def matches(self, tensor: Tensor) -> bool:
        """Whether a tensor of its kind has its elements, which needs no copy."""
        return torch.equal(_taken(tensor), self._marks) and digest(tensor) == self.digest


@dataclass(eq=False)
class LoggedCall:
    """One custom op, collective, user's Triton kernel or library draw."""

    name: str
    operands: list[Logged]
    scalars: dict[str, Any]
    results: list[Logged] = field(default_factory=list)
    written: tuple[int, ...] = ()  # the operands that a Triton kernel is known to write
    overlaps: frozenset[tuple[int, int]] = frozenset()  # between operands
    origin: str = ""  # of a library draw, as `draws.origin_key` gives it


@dataclass(eq=False)
class LoggedDraw:
    """Random numbers of the call. Those of a generated kernel are computed again when needed."""

    kind: str
    shape: tuple[int, ...]  # a generated kernel has its dimensions in the order of the memory
    compute: Callable[[], Tensor]
    is_backward: bool
    origin: str = ""  # as `draws.origin_key` gives it; empty if a pass has lost it
    index: int | None = None  # of its seed; None for a library call
    scalars: dict[str, Any] = field(default_factory=dict)
    seed: tuple[int, ...] = ()  # that a generated kernel read
    # Whether a mask keeps the elements whose numbers are low, as `bernoulli` does, and not those
    # whose numbers are high, as dropout does.
    keeps_low: bool = False
    literals: tuple[float, ...] = ()  # the floats in the kernel's source
    threshold: tuple[float, torch.dtype] | None = None  # that eager compares the numbers with
    # Of a library call: its tensor parameters, and its name if `compute` gives its result in place
    # of numbers.
    operands: Sequence[Tensor] = ()
    formula: str = ""

    def numbers(self) -> Tensor:
        """Numbers next to a 16-bit threshold are moved away from it, to the kernel's side.

        A kernel may round the threshold or the numbers, or neither. No mask then depends on that.
        """
        numbers = self.compute()
        if self.threshold is None or self.threshold[1].itemsize > 2 or self.keeps_low:
            return numbers
        exact, dtype = self.threshold
        rounded, margin = round_scalar(exact, dtype), exact * torch.finfo(dtype).eps * 1.5
        is_kept = numbers > (rounded if rounded in self.literals else exact)
        return torch.where(
            is_kept, numbers.clamp(min=exact + margin), numbers.clamp(max=exact - margin)
        )

    def results_for(self, effect: Effect, forms: Mapping[str, Form]) -> list[Tensor]:
        """The values of the effect's results, which `draws.Drawer` describes."""
        own = [forms[name] for name in effect.results]
        if self.formula:
            numbers, result, flag = own
            drawn = result.holding(self.compute().to(result.dtype))
            return [numbers.empty().fill_(0.5), drawn, flag.empty().fill_(True)]
        values = self.numbers()
        if self.keeps_low and "threshold" in effect.scalars:
            values = values < 1 - effect.scalars["threshold"]
        values = self._laid_out(values.to(own[0].dtype), own[0], effect)
        return [values, *(form.empty().zero_() for form in own[1:])]

    def _laid_out(self, numbers: Tensor, form: Form, effect: Effect) -> Tensor:
        if self.index is None:
            return form.holding(numbers)
        sizes, wanted = [size for size in self.shape if size != 1], in_memory_order(form)
        # `normal_` lays out its numbers only after it has drawn them, so their sizes tell nothing.
        if sizes == wanted or sorted(sizes) != sorted(wanted) or effect.formula == "normal":
            return numbers.contiguous().as_strided(form.shape, form.stride)
        # The compiler has traced this tensor with other strides than eager gives it.
        order = []
        for size in (size for size in form.shape if size != 1):
            order.append(sizes.index(size))
            sizes[order[-1]] = -1
        return form.holding(numbers.squeeze().permute(order))


class DrawLog:
    """Collects the draws of one pass, and numbers those of generated kernels by their seeds."""

    def __init__(self) -> None:
        self.draws: list[LoggedDraw] = []
        self.may_lack_some = False  # whether some launch of the pass could draw unseen
        self._seeds: dict[tuple[int, ...], int] = {}
        self._used: set[tuple[int, ...]] = set()  # the seeds that some kernel has read

    @property
    def has_holes(self) -> bool:
        """Whether a kernel that has not run yet has an earlier seed than one that has."""
        is_used = [seed in self._used for seed in self._seeds]
        return is_used != sorted(is_used, reverse=True)

    def follow(self, forward: Iterable[LoggedDraw]) -> None:
        """A backward that computes one of the forward's draws again makes no new draw."""
        self._used.update(draw.seed for draw in forward)

    def add_seeds(self, seeds: Tensor) -> None:
        """Inductor makes all of a graph's seeds at once, in the order of its draws."""
        for seed in seeds.flatten().tolist():
            self._seeds.setdefault((seed,), len(self._seeds))

    def add_generated(self, draw: LoggedDraw) -> None:
        draw.index = self._seeds.setdefault(draw.seed, len(self._seeds))
        if draw.seed not in self._used:
            self._used.add(draw.seed)
            self.draws.append(draw)

    def add_library(self, draw: draws.Draw, result: Tensor, origin: str, is_backward: bool) -> None:
        """`result` is the last that the call gave, which for a dropout is the mask."""
        if draw.scalars.get("low") == torch.iinfo(torch.int64).min:  # Inductor's seeds
            return
        # A mask is kept as the numbers that would have given it.
        is_mask = draw.name in draws.MASKS
        kept = result == 0 if is_mask else result.clone()
        compute = kept.float if is_mask else lambda: kept
        logged = LoggedDraw(draw.kind, tuple(kept.shape), compute, is_backward, origin)
        logged.scalars, logged.keeps_low = draw.scalars, is_mask
        logged.operands = list(draw.tensors.values())
        logged.formula = draw.name if draw.has_formula else ""
        self.draws.append(logged)


class ValueLog:
    """Collects one forward or backward pass of a compiled call, for `Anchoring` to read.

    A wrapper fills it as its launches end. When it has grown large it calls `on_full`, which
    compares what it can and then lets it `forget`. So a pass of any size takes bounded memory.
    """

    def __init__(self, max_bytes: int, *, only_effects: bool = False) -> None:
        self.max_bytes, self._only_effects = max_bytes, only_effects
        self.calls: list[LoggedCall] = []
        self.draws = DrawLog()
        self.expected_calls: Counter[str] = Counter()  # by name, in the functions entered so far
        # Whatever the plan may call that does more than compute, in any branch.
        self.planned: set[str] = set()
        self.is_entered = False  # whether any wrapper wrote to it
        self.is_whole = True  # whether it has forgotten nothing
        self.is_paused = False
        self.is_from_twin = False  # whether it has a twin's draws and effects, for a C++ wrapper
        self.library_calls = 0
        self.on_full: Callable[[], None] | None = None
        # Hears of the tensors that a launch is about to overwrite.
        self.on_write: Callable[[Sequence[Any]], None] | None = None
        self.error: Exception | None = None  # that stopped the logging
        self._values: defaultdict[Hashable, list[Logged]] = defaultdict(list)
        self._samples: dict[Hashable, Tensor] = {}
        self._numbered: dict[int, Logged] = {}
        self._bytes = self._first_position = self._count = 0

    @classmethod
    def joined(cls, logs: Sequence[ValueLog]) -> ValueLog:
        """A forward pass and its backward as one log, in which nothing is paired yet."""
        whole = cls(logs[0].max_bytes)
        for log in logs:
            whole.extend(log)
        return whole

    def extend(self, other: ValueLog) -> None:
        self.calls += other.calls
        self.draws.draws += other.draws.draws
        self.draws.may_lack_some |= other.draws.may_lack_some
        self.expected_calls += other.expected_calls
        self.planned |= other.planned
        self.is_entered |= other.is_entered
        for value in other.values():
            value.is_paired = False
            self.add(value)

    def accepts(self, value: Any) -> bool:
        is_wanted = has_memory(value) and not self._only_effects
        return is_wanted and 0 < Form.of(value).nbytes <= self.max_bytes / 4

    def add(self, logged: Logged) -> None:
        logged.position, logged.number = self.library_calls, self._count
        self._numbered[self._count] = logged
        self._count += 1
        self._values[logged.form.kind].append(logged)
        self._samples.pop(logged.form.kind, None)
        self._bytes += logged.form.nbytes

    def add_call(self, call: LoggedCall) -> None:
        self.calls.append(call)
        kept = (value for value in (*call.operands, *call.results) if value.tensor is not None)
        self._bytes += sum(value.form.nbytes for value in kept)

    def end_launch(self, *, is_library: bool) -> None:
        self.library_calls += is_library
        calls = self.library_calls - self._first_position
        is_full = self._bytes > _FULL_BYTES and calls >= _FULL_CALLS
        if self.on_full and (is_full or self._bytes > self.max_bytes / 3):
            self.on_full()

    @property
    def middle(self) -> int:
        """The position up to which eager should catch up."""
        return (self._first_position + self.library_calls) // 2

    def forget(self, position: int) -> None:
        """Drops what is paired and what came before `position`, or more if it is still full."""
        self.is_whole, self._first_position = False, max(position, self._first_position)
        kept = [v for v in self.values() if not v.is_paired and v.position >= position]
        kept.sort(key=lambda value: value.position)
        self._values.clear()
        self._samples.clear()
        self._bytes = 0
        for value in reversed(kept):
            if self._bytes + value.form.nbytes <= self.max_bytes / 4:
                self._values[value.form.kind].insert(0, value)
                self._bytes += value.form.nbytes
        self._numbered = {value.number: value for value in self.values()}

    @property
    def tensors(self) -> list[Tensor]:
        """The copies that it holds."""
        of_calls = (value for call in self.calls for value in (*call.operands, *call.results))
        return [v.tensor for v in (*self.values(), *of_calls) if v.tensor is not None]

    def numbered(self, number: int) -> Logged | None:
        return self._numbered.get(number)

    def values(self, kind: Hashable | None = None) -> Iterable[Logged]:
        if kind is not None:
            return self._values.get(kind, ())
        return [value for alike in self._values.values() for value in alike]

    def nearest(self, tensor: Tensor, within: float) -> list[Logged]:
        """The values that may be this tensor, going by their samples. The likeliest come first."""
        kind = Form.of(tensor).kind
        if not (alike := self._values.get(kind)):
            return []
        if kind not in self._samples:
            self._samples[kind] = torch.stack([value.sample for value in alike])
        gaps = distance(self._samples[kind], sample_of(tensor)).tolist()
        ranked = sorted(
            (gap, v.is_paired, at)
            for at, (gap, v) in enumerate(zip(gaps, alike, strict=True))
            if gap <= within
        )
        return [alike[at] for *_, at in ranked]


def sample_of(tensor: Tensor) -> Tensor:
    """The same few elements of every tensor of this many, whatever its shape and layout."""
    if not tensor.numel():
        return torch.zeros(1, dtype=torch.float64, device="cpu")
    taken = _taken(tensor).view(tensor.dtype)
    return plain(taken.cpu()).double().flatten().nan_to_num_(1e300, 1e300, -1e300)


def _taken(tensor: Tensor) -> Tensor:
    return _words(tensor).take(_places(tensor.numel(), tensor.device))


def _words(tensor: Tensor) -> Tensor:
    """The bits of its elements as integers, which every op takes. A complex128 fits in none."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor.view(WORD_TYPES.get(tensor.element_size(), tensor.dtype))


def distance(samples: Tensor, other: Tensor) -> Tensor:
    """From 0 to 1: the mean relative difference. Unrelated tensors are about 0.7 apart.

    Each element counts alike, so that a few huge ones, such as those of a mask, hide nothing.
    """
    sizes = samples.abs() + other.abs()
    gaps = ((samples - other).abs() / sizes).nan_to_num_(0)
    return gaps.sum(-1) / sizes.count_nonzero(-1).clamp(min=1)


def digest(tensor: Tensor) -> Hashable:
    """The sum of a tensor's bits, which is the same for any order of its elements."""
    return tensor.numel(), int(sum(part.sum() for (part,) in pieces(_words(plain(tensor)))))


@functools.lru_cache(maxsize=256)
def _places(count: int, device: torch.device) -> Tensor:
    golden = 0.6180339887498949  # its multiples spread evenly, and follow no row or column
    spread = [int(count * (n * golden % 1)) for n in range(1, _SAMPLES + 1)]
    places = spread if count > _SAMPLES else range(count)
    with torch.inference_mode(False):
        return torch.tensor(places, dtype=torch.int64, device=device)


def in_memory_order(form: Form) -> list[int]:
    """The sizes other than 1, from the largest stride to the smallest."""
    ranked = sorted(zip(form.stride, form.shape, strict=True), reverse=True)
    return [size for _, size in ranked if size != 1]
