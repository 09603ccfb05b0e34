"""Derives inputs from one example of a call, within what the call's reference accepts.

`Example` finds out which sizes may change, and has a `Domain` for the values of each tensor.
"""

from __future__ import annotations

import enum
import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from ..base.comparing import is_finite
from ..base.errors import ignoring
from ..trace import ops
from ..trace.asserts import may_assert
from ..trace.ops import OpKind
from ..trace.rules import rule_of
from ..trace.tape import Tape, TapeStep
from ..verdict.handwritten import PlainAttention
from . import repeated
from .call import REFERENCE, PairedCall, Tensors, same_random_numbers

# How one input differs from the example, such as {"x.size(1)": 48, "dtype": "float16"}. The empty
# one is the example itself, and leaving a key out undoes that one change.
Trial = Mapping[str, Any]
# The arguments that are an int, a float or a bool, by name.
Numbers = Mapping[str, Any]
Shapes = Mapping[str, Sequence[int]]
# Each size of the other tensors of a call, as it is in the example and as it is in a trial.
_Sizes = Sequence[tuple[int, int]]
# All that the reference computes from some inputs. None if it does not take them.
_Computed = list[Tensor] | None

# Telling equal sizes apart tries subsets of them, and gives up beyond this many.
_MOST_AXES = 8
_RESTRICTING = ops.SCATTERS | ops.names(
    """_unsafe_index _unsafe_masked_index div floor_divide remainder fmod pow bitwise_left_shift
    bitwise_right_shift __lshift_ __rshift_"""
)

# How `Domain.draw` changes noise, given its deviation, and the words for each change.
STYLES: dict[str, tuple[str, Callable[[Tensor, float], Tensor]]] = {
    "fresh": ("other values like the example's", lambda x, deviation: x),
    "offset": ("values whose mean is not zero", lambda x, deviation: x + 2 * deviation),
    "negative": ("negative values", lambda x, deviation: x - x.max() - 8 * deviation),
    # Their exponentials overflow float32, and their squares overflow float16.
    "large": ("values in the hundreds", lambda x, deviation: x * (100 / deviation)),
    # Their squares are about the size of a norm's epsilon.
    "tiny": ("values a thousand times smaller", lambda x, deviation: x / 1000),
    # Their exponentials underflow, and mean(x * x) - mean(x) ** 2 has no right digit in float32.
    "far": ("values 4,096 deviations below zero", lambda x, deviation: x - 4096 * deviation),
    "masked": (
        "-inf at the start of each row",
        lambda x, deviation: x.index_fill(-1, torch.arange(x.size(-1) * 7 // 8), -math.inf),
    ),
    "ties": (
        "equal values, and a row of zeros",
        lambda x, deviation: (2 * _without_first_row(x) / deviation).round() * deviation / 2,
    ),
}
MASKS = {
    "left": "a mask that is off at the start of each row",
    "right": "a mask that is off at the end of each row",
    "random": "a random mask",
}
# An example has a property on purpose if random values would have it one time in a hundred.
_LOG_CHANCE = math.log(0.01)
# Each gives rows of one kind from any values, and leaves rows of that kind as they are.
_NORMALIZERS: tuple[Callable[[Tensor, int], Tensor], ...] = (
    lambda x, dim: x.abs() / x.abs().sum(dim, keepdim=True),
    lambda x, dim: x.log_softmax(dim),
    lambda x, dim: x / x.norm(dim=dim, keepdim=True),
)


class ValueKind(enum.Enum):
    NOISE = "floats of both signs with no pattern, which take every style"
    RANGE = "floats of one sign, normalized or sorted, which stay within the example's range"
    CONSTANT = "one number throughout, as in a new module's weight"
    MASK = "two values"
    INDEX = "integers below a size"
    INTEGERS = "other integers: codes, lengths, positions"
    OFFSETS = "integers that rise from zero to a size"
    PATTERN = "anything else, such as a rotary table, whose values are repeated to other sizes"


class ExampleAxis(NamedTuple):
    """One dimension of one of the example's tensors, with the size that it has there."""

    tensor: str
    dim: int
    size: int

    def __str__(self) -> str:
        return f"{self.tensor}.size({self.dim})"


def axes_of(tensors: Tensors) -> list[ExampleAxis]:
    return [ExampleAxis(name, *own) for name, t in tensors.items() for own in enumerate(t.shape)]


class Dimension(NamedTuple):
    """Axes whose sizes change together, each in proportion to the first one's `size`."""

    size: int
    axes: Sequence[ExampleAxis]
    step: int = 1  # its sizes are multiples of this

    def at_least(self, size: int) -> int:
        return -(-size // self.step) * self.step


class Example:
    """The tensors and numbers of one call, and what may change about them.

    Nothing says what a kernel takes, so the reference is asked. It shows which sizes belong
    together, which integers are indices and into what, and which labels it treats specially. Where
    it cannot tell, equal sizes stay equal, and a number that equals a size follows that size.

    Parameters and buffers keep their shapes. `fixed` has names of tensors and of axes, and sizes,
    that the user wants left alone. Each of the `dimensions` has the name of its first axis.
    """

    def __init__(self, call: PairedCall, fixed: Collection[str | int] = (), seed: int = 0) -> None:
        self._call, self._fixed, self._seed = call, set(fixed), seed
        self._tensors = tensors = call.tensors
        if any(tensors[name].requires_grad for name in call.unpaired):
            # It is unknown which of the parameters belong together.
            self._fixed |= tensors.keys() - call.arguments.keys()
        # The name of the first float type of at least 16 bits among the tensors, if there is one.
        floats = (t.dtype for t in tensors.values() if t.is_floating_point() and t.itemsize > 1)
        self.dtype = str(next(floats, "")).removeprefix("torch.")
        self._results, written, tape = self._rehearse(tensors, call.numbers)
        uses = [([*tensors][at], step) for at, step in integer_uses(tape)]
        # By a tensor and a label of it that the reference treats specially: whether that is only
        # torch's default for `ignore_index`, which the user may never have thought of.
        self.labels = {
            (name, label): label == -100 and ops.takes(step.op, "ignore_index")
            for name, step in uses
            if (label := _special_label(step)) is not None and self._is_free(name)
        }
        # The argument that the reference takes a softmax of, in which -inf is a mask.
        softmaxes = (s for s in tape.steps if rule_of(s).normalizes or s.name == "logsumexp")
        shapes = {tape.values[step.reads[0]].shape for step in softmaxes}
        self.logits = next((name for name, t in call.arguments.items() if t.shape in shapes), None)
        self.domains: dict[str, Domain] = {}
        for name, tensor in tensors.items():
            is_distinct = any(_overwrites(step) for own, step in uses if own == name)
            self.domains[name] = Domain(tensor, self._sizes(name), self._bound(name), is_distinct)
            if not self._is_free(name) or self._is_no_data(name, name in written):
                self.domains[name].kind = ValueKind.PATTERN
        # The first tensor is the data, which may be positive only as `torch.rand` made it.
        self.data = [name for name in list(tensors)[:1] if self.domains[name].takes_styles]
        self._products = {name: p for name, n in call.numbers.items() if (p := self._product_of(n))}
        self.dimensions = {str(axes[0]): _dimension(axes, tape) for axes in self._groups()}

    def inputs(self, trial: Trial) -> tuple[dict[str, Tensor], Numbers]:
        """Raises ValueError if there are none. What the trial leaves alone is not copied."""
        shapes = self.shapes(trial)
        numbers = {name: trial.get(f"{name}.value", n) for name, n in self._numbers(shapes).items()}
        return {name: self._tensor(name, trial, shapes) for name in self._tensors}, numbers

    def _tensor(self, name: str, trial: Trial, shapes: Shapes) -> Tensor:
        domain, style = self.domains[name], trial.get(f"{name}.values")
        new = old = domain.example
        if style is None and "values" in trial:
            is_noise = name in self.data or domain.kind is ValueKind.NOISE
            style = trial["values"] if is_noise else "fresh"
            if domain.kind is ValueKind.CONSTANT and trial["values"] == "tiny":
                style = None  # an optimizer's zero state, beside which an epsilon shows
        if domain.kind is ValueKind.MASK:
            style = trial.get("masks", style)
        sizes = list(zip(self._sizes(name), self._sizes(name, shapes), strict=True))
        follows = not old.is_floating_point() and any(was != now for was, now in sizes)
        changes = (follows or style) and domain.kind is not ValueKind.PATTERN
        if changes or shapes[name] != old.shape:
            generator = Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
            new = domain.draw(shapes[name], style or "fresh", generator, sizes)
        if domain.kind is ValueKind.INDEX and "masked" in trial.values():
            # A label must not be one of the masked classes.
            new = torch.full_like(new, min(now for was, now in sizes if was == domain.bound) - 1)
        if (label := trial.get(f"{name}.label")) is not None:
            new = new.clone(memory_format=torch.contiguous_format)
            new.view(-1)[1::3] = label
        dtype = getattr(torch, trial.get("dtype", ""), old.dtype)
        follows_dtype = old.dtype == getattr(torch, self.dtype, None) and name not in self._fixed
        return new.to(old.device, dtype if follows_dtype else old.dtype)

    def options(self) -> Iterator[Trial]:
        """Another value for each float and each flag that makes a difference to the reference."""
        for name, number in self._call.numbers.items():
            if type(number) is not int and name not in self._fixed:
                other = not number if type(number) is bool else 0.75 * number or 0.125
                results = self._probe({}, {name: other}, may_draw=False)
                if results is not None and not self._is_unchanged(results):
                    yield {f"{name}.value": other}

    def shapes(self, trial: Trial) -> Shapes:
        changed = (name for name in self.dimensions if name in trial)
        return self._shapes([(self.dimensions[name], trial[name]) for name in changed])

    def _rehearse(self, tensors: Tensors, numbers: Numbers) -> tuple[list[Tensor], list[str], Tape]:
        """All that the reference computes from these inputs, what it writes to, and its tape."""
        reference = self._call.side(REFERENCE, numbers)
        # Gradients stay on, since the reference of a backward kernel may call autograd itself.
        with warnings.catch_warnings(), same_random_numbers(self._seed), PlainAttention():
            warnings.simplefilter("ignore")
            returned, tape = reference.rehearse(tensors)
        written = [name for name in reference.written if name not in self._call.unpaired]
        computed = ops.tensors_in(list(returned.values(written).values()))
        return [tensor.detach() for tensor in computed], written, tape

    def _probe(self, tensors: Tensors, numbers: Numbers, may_draw: bool = True) -> _Computed:
        """What the reference computes with these in place of the example's. None if it raises."""
        tensors = {**self._tensors, **tensors}
        with ignoring(Exception):
            results, _, tape = self._rehearse(tensors, {**self._call.numbers, **numbers})
            # An `out=` of another size would be resized, and so is no proof, unless it is empty.
            pairs = zip(tensors.values(), tape.outputs, strict=True)
            is_resized = any(t.numel() and t.shape != tape.values[slot].shape for t, slot in pairs)
            if not is_resized and (may_draw or not tape.random):
                return results
        return None

    def _is_unchanged(self, results: Sequence[Tensor]) -> bool:
        return len(results) == len(self._results) and all(map(torch.equal, results, self._results))

    def _is_free(self, name: str) -> bool:
        is_state = not (name in self._call.arguments or self._tensors[name].requires_grad)
        return not (is_state or name in self._fixed)

    def _sizes(self, but: str, shapes: Shapes | None = None) -> list[int]:
        """The sizes of all tensors but one, in the example or else in these shapes."""
        shapes = shapes or self._shapes([])
        return [size for name, shape in shapes.items() if name != but for size in shape]

    def _bound(self, name: str) -> int | None:
        """The size that is one more than the greatest index that the reference takes here."""

        def takes(index: int) -> bool:
            return self._probe({name: torch.full_like(tensor, index)}, {}) is not None

        tensor = self._tensors[name]
        if tensor.dtype in (torch.int32, torch.int64) and tensor.numel():
            for size in sorted({size for size in self._sizes(name) if size > tensor.max()}):
                if not takes(size):
                    return size if takes(size - 1) else None
        return None

    def _is_no_data(self, name: str, is_written: bool) -> bool:
        """Whether it is a mask that hides nothing, or memory for a result, which may need zeros."""
        tensor = self._tensors[name]
        if not is_written:
            is_constant = self.domains[name].kind is ValueKind.CONSTANT
            return is_constant and tensor.dim() > 1 and not tensor.requires_grad
        results = self._probe({name: (tensor == 0).to(tensor.dtype)}, {})
        return results is not None and self._is_unchanged(results)

    def _product_of(self, number: Any) -> tuple[str, slice] | None:
        """The tensor and the shortest run of its axes whose size a number may be, as `n_cols`."""
        runs = [
            (name, slice(start, stop))
            for name, tensor in self._call.arguments.items()
            for start, stop in itertools.combinations(range(tensor.dim() + 1), 2)
            if type(number) is int and 1 < number == math.prod(tensor.shape[start:stop])
        ]
        return min(runs, key=lambda run: run[1].stop - run[1].start, default=None)

    def _numbers(self, shapes: Shapes) -> Numbers:
        sizes = {name: math.prod(shapes[own][dims]) for name, (own, dims) in self._products.items()}
        return {**self._call.numbers, **sizes}

    def _shapes(self, sizes: Sequence[tuple[Dimension, int]]) -> Shapes:
        shapes = {name: list(tensor.shape) for name, tensor in self._tensors.items()}
        for dimension, size in sizes:
            for axis in dimension.axes:
                shapes[axis.tensor][axis.dim], rest = divmod(axis.size * size, dimension.size)
                if rest:
                    raise ValueError(f"{axis} would not be a whole number")
        return {name: tuple(shape) for name, shape in shapes.items()}

    def _groups(self) -> list[list[ExampleAxis]]:
        """The axes that may change, in groups that must change together."""
        by_size: dict[int, list[ExampleAxis]] = {}
        has_one_row = next(iter(self._tensors.values())).shape[:1] == (1,)
        for axis in axes_of(self._call.arguments):
            # Other sizes of one are there to be broadcast.
            is_batch = has_one_row and axis.dim == 0 and self._tensors[axis.tensor].dim() > 1
            if axis.size > 1 or (axis.size == 1 and is_batch):
                by_size.setdefault(axis.size, []).append(axis)
        groups = [group for axes in by_size.values() for group in self._split(axes)]
        stuck = [group for group in groups if not self._may_change(group)]
        groups = [group for group in groups if group not in stuck]
        # Such as a head's width and that of its rotary table, which is half of it.
        for count in (2, 3):
            for parts in itertools.combinations(stuck[:_MOST_AXES], count):
                axes = [axis for part in parts for axis in part]
                if all(part in stuck for part in parts) and self._may_change(axes):
                    groups.append(axes)
                    stuck = [group for group in stuck if group not in parts]
        return [axes for axes in groups if not any(map(self._is_fixed, axes))]

    def _is_fixed(self, axis: ExampleAxis) -> bool:
        marks = {axis.tensor, str(axis), axis.size}
        return self.domains[axis.tensor].is_rigid or bool(marks & self._fixed)

    def _split(self, axes: list[ExampleAxis]) -> list[list[ExampleAxis]]:
        """Tells apart the sizes that are equal by chance, as in a square matrix.

        Among three or more matrices, those at the same place in their tensors stay together even
        so. Attention's reference takes more keys than queries, and most kernels do not.
        """
        if axes[0].size in (1, *self._call.numbers.values()) or len(axes) > _MOST_AXES:
            return [axes]
        rest, found = list(axes), []
        for count in range(1, len(axes)):
            for part in itertools.combinations(rest, count):
                if set(part) < set(rest) and self._doubled(part) is not None:
                    found.append(list(part))
                    rest = [axis for axis in rest if axis not in part]
        ranks = {axis.tensor: self._tensors[axis.tensor].dim() for axis in axes}
        if sum(rank > 1 for rank in ranks.values()) < 3:
            return [*found, rest]
        by_place: dict[int, list[ExampleAxis]] = {}
        for group in (*found, rest):
            by_place.setdefault(group[0].dim - ranks[group[0].tensor], []).extend(group)
        return [sorted(group, key=axes.index) for group in by_place.values()]

    def _may_change(self, axes: Sequence[ExampleAxis]) -> bool:
        """Whether the reference takes these axes at twice their size, and reads the new half."""
        products, numbers, size = self._products, self._call.numbers, axes[0].size
        if self._doubled(axes) is None:
            # A number may equal the size by chance, as `dim=2` does.
            self._products = {name: run for name, run in products.items() if numbers[name] != size}
            if self._products == products or self._doubled(axes) is None:
                self._products = products
                return False
        is_indexed = any(domain.bound == size for domain in self.domains.values())
        if is_indexed or not all(self._tensors[axis.tensor].is_floating_point() for axis in axes):
            return True
        results = self._doubled(axes, with_nan=True)
        pairs = zip(results or (), self._results, strict=False)
        return results is None or any(a.shape != b.shape or not is_finite(a) for a, b in pairs)

    def _doubled(self, axes: Sequence[ExampleAxis], with_nan: bool = False) -> _Computed:
        """What the reference computes if the new half of each axis repeats the old, or is NaN."""
        shapes = self._shapes([(Dimension(1, axes), 2)])
        tensors = {name: repeated(t.detach(), shapes[name]) for name, t in self._tensors.items()}
        for name, domain in self.domains.items():
            if domain.kind is ValueKind.OFFSETS and tensors[name][-1] == axes[0].size:
                tensors[name] = 2 * tensors[name]
        for name, dim, size in axes if with_nan else ():
            tensors[name].narrow(dim, size, size).fill_(math.nan)
        return self._probe(tensors, self._numbers(shapes))


def _dimension(axes: Sequence[ExampleAxis], tape: Tape) -> Dimension:
    """A size that the reference cuts in halves stays even, though it may take an odd one."""
    size = axes[0].size
    step = size // math.gcd(*(axis.size for axis in axes))
    for view in (own for own in tape.steps if own.kind is OpKind.VIEW):
        whole, part = (tape.values[slot].shape for slot in (view.reads[0], view.results[0]))
        cuts = [(was, now) for was, now in zip(whole, part, strict=False) if was != now]
        if len(whole) == len(part) and cuts == [(size, size / 2)]:
            step = math.lcm(step, 2)
    return Dimension(size, axes, step)


def integer_uses(tape: Tape) -> Iterator[tuple[int, TapeStep]]:
    """Each step that reads an integer input or integers made from it, after its position."""
    values = tape.values
    sources = {values[s].storage: {at} for s, at in tape.inputs.items() if not values[s].continuous}
    for step in tape.steps:
        read = {at for slot in step.reads for at in sources.get(values[slot].storage, ())}
        yield from ((at, step) for at in sorted(read))
        for value in (values[slot] for slot in step.results):
            if not value.continuous and value.dtype != torch.bool:
                sources.setdefault(value.storage, set()).update(read)


def restricts_integers(step: TapeStep) -> bool:
    """Whether the step takes only some integers: as indices, divisors, shifts or exponents."""
    is_unknown = step.kind is OpKind.OPAQUE and step.name not in ops.MATMULS
    return may_assert(step.op) or is_unknown or step.name in _RESTRICTING


def _overwrites(step: TapeStep) -> bool:
    """Whether two equal indices would leave it open which value wins."""
    return step.name == "index_copy" or (step.name in ops.SCATTERS and step.kind is OpKind.MOVE)


def _special_label(step: TapeStep) -> int | None:
    if step.name in ("eq", "ne") and type(step.args[1]) is int:
        return step.args[1] if step.name == "ne" or step.args[1] < 0 else None
    if (padding := step.option("padding_idx")) is not None and padding >= 0:
        return padding  # type: ignore[no-any-return]
    return step.option("ignore_index")  # type: ignore[no-any-return]


class Domain:
    """The values that one argument may take, as far as a single example of it shows.

    Probabilities stay probabilities, log gates stay negative, sorted indices stay sorted, and what
    has a pattern that is not understood keeps its values. A kernel may rely on any of that, though
    its reference would accept more.

    `bound` is the size that an integer argument indexes, `is_distinct` says that no index may come
    twice, and `sizes` has those of the other arguments. `is_rigid` tells that the values would lose
    their meaning at another shape, as a triangular matrix or a list of offsets would.
    """

    def __init__(
        self, example: Tensor, sizes: Sequence[int], bound: int | None, is_distinct: bool
    ) -> None:
        self.example, self.bound, self._is_distinct = example, bound, is_distinct
        self.kind, self.is_rigid = ValueKind.PATTERN, False
        wide = torch.float64 if example.is_floating_point() else torch.int64
        self._own = own = example if example.is_complex() else example.detach().cpu().to(wide)
        if example.is_complex() or not own.numel():
            return
        self._levels = own.unique()
        dims = [dim for dim in range(own.dim()) if own.size(dim) > 1]
        self._sorted = next(((d, s) for d in dims for s in (1, -1) if _is_sorted(own * s, d)), None)
        norms = itertools.product(reversed(dims), _NORMALIZERS if own.is_floating_point() else ())
        self._normalized = next((norm for norm in norms if self._is_normalized(*norm)), None)
        is_square = own.dim() > 1 and own.size(-1) == own.size(-2) > 1 and len(self._levels) > 2
        self.is_rigid = is_square and any(map(own.equal, (own.tril(), own.triu(), own.mT)))
        if not self.is_rigid:
            self.kind = self._kind(sizes, dims)
            self.is_rigid = self.kind is ValueKind.OFFSETS

    def _kind(self, sizes: Sequence[int], dims: Sequence[int]) -> ValueKind:
        own, levels = self._own, self._levels.tolist()
        if self.example.dtype == torch.bool:
            return ValueKind.MASK if own.dim() else ValueKind.PATTERN
        if not own.is_floating_point():
            rises = own.dim() == 1 and len(own) > 1 and own[0] == 0 and (own.diff() >= 0).all()
            if rises and levels[-1] in sizes:
                return ValueKind.OFFSETS
            if self.bound:
                return ValueKind.INDEX
            return ValueKind.MASK if own.dim() and levels == [0, 1] else ValueKind.INTEGERS
        # Additive masks use -inf, the least float, or a number such as -10000.
        is_mask = levels == [0, 1] or (levels[0] <= -1e4 and levels[1:] == [0])
        if is_mask and not self._normalized:
            return ValueKind.MASK
        if not own.isfinite().all():
            return ValueKind.PATTERN
        if len(levels) == 1:
            return ValueKind.CONSTANT
        has_zeros = int((own == 0).sum()) > 1 + own.numel() // 20
        if has_zeros or own.equal(own.round()) or any(_has_equal_slices(own, d) for d in dims):
            return ValueKind.PATTERN
        is_plain = not (self._normalized or self._sorted) and self.example.element_size() > 1
        return ValueKind.NOISE if is_plain and levels[0] < 0 < levels[-1] else ValueKind.RANGE

    def draw(self, shape: Sequence[int], style: str, generator: Generator, sizes: _Sizes) -> Tensor:
        """New values on the CPU.

        `style` is one of `STYLES`, or for a mask one of `MASKS`. Raises ValueError if there are no
        such values.
        """
        own = self._own
        if self.kind is ValueKind.PATTERN:
            return _with_equal_halves(own, shape)
        if self.kind is ValueKind.MASK:
            return self._mask(shape, style, generator)
        uniform = torch.rand(tuple(shape), dtype=torch.float64, generator=generator)
        if self.kind is ValueKind.CONSTANT:
            return (1 - uniform / 2) * self._levels[0] if self._levels[0] else uniform / 2
        if not own.is_floating_point():
            values = self._integers(uniform, generator, sizes)
        elif self.kind is ValueKind.NOISE and own.numel() < 32:  # too few to show a distribution
            noise = torch.randn(uniform.shape, dtype=own.dtype, generator=generator)
            values = noise * own.square().mean().sqrt()
        else:
            ordered, places = own.flatten().sort().values, uniform * (own.numel() - 1)
            values = ordered[places.long()].lerp(ordered[places.long() + 1], places.frac())
        if self._sorted:
            values = values.sort(dim=self._sorted[0], descending=self._sorted[1] < 0).values
        elif self._normalized:
            values = self._normalized[1](values, self._normalized[0])
        elif own.is_floating_point():
            values = STYLES[style][1](values, float(own.std()))
        return values

    def _is_normalized(self, dim: int, normalize: Callable[[Tensor, int], Tensor]) -> bool:
        rounding = 8 * torch.finfo(self.example.dtype).eps * self._own.abs().max()
        return bool((normalize(self._own, dim) - self._own).abs().max() <= rounding)

    @property
    def takes_styles(self) -> bool:
        """Whether any of the `STYLES` would give it values that are still of its kind."""
        is_float = self.kind in (ValueKind.NOISE, ValueKind.RANGE)
        return is_float and not (self._sorted or self._normalized or self.example.itemsize == 1)

    def _integers(self, uniform: Tensor, generator: Generator, sizes: _Sizes) -> Tensor:
        own, top = self._own, int(self._levels[-1])
        if self.kind is ValueKind.OFFSETS:
            offsets = own * min(new for old, new in sizes if old == top) // top
            if len(offsets.unique()) < len(self._levels):
                raise ValueError("a segment would be empty")
            return offsets
        # Whatever may limit these integers, they stay within it.
        if self.bound:
            count = min(new for old, new in sizes if old == self.bound)
        else:
            limits = [new + (old == top) for old, new in sizes if 1 < top <= old]
            is_size = self.example.itemsize >= 4 and self._levels[0] >= 0
            count = min(limits) if limits and is_size else 0
        is_all_distinct = self._has_distinct(own.reshape(1, -1))
        if is_all_distinct or self._has_distinct(own.reshape(-1, *own.shape[-1:])):
            width = uniform.numel() if is_all_distinct else uniform.size(-1)
            if 0 < count < width:
                raise ValueError("there would be too few distinct indices")
            rows = uniform.numel() // width, count or max(top + 1, width)
            return torch.rand(rows, generator=generator).argsort()[:, :width].reshape(uniform.shape)
        values = own.flatten()[(uniform * own.numel()).long()]
        if self.bound:
            indices = (uniform * count).long()
            indices.view(-1)[0], indices.view(-1)[-1] = 0, count - 1
            # Negative ones, such as an ignored label, stay as common as they were.
            return indices.where((values >= 0) | (indices == count - 1), values)
        if count:
            before = min(old + (old == top) for old, _ in sizes if top <= old)
            least = min(1, int(self._levels[0]))
            return (values * (count - 1) // (before - 1)).clamp(min=least)
        return values

    def _has_distinct(self, rows: Tensor) -> bool:
        """Whether these rows of the example are indices that, on purpose, do not repeat."""
        if rows.numel() < 2 or self._levels[0] < 0 or not rows.sort().values.diff().all():
            return False
        count = self.bound or int(self._levels[-1]) + 1
        return self._is_distinct or -rows.numel() * (rows.size(1) - 1) / (2 * count) < _LOG_CHANCE

    def _mask(self, shape: Sequence[int], style: str, generator: Generator) -> Tensor:
        """A new row has both values, since either may be the one that masks."""
        values = self._own
        if style not in MASKS or shape[-1] < 2:
            for dim, size in enumerate(shape):
                values = values.index_select(dim, torch.arange(size) * values.size(dim) // size)
            return values
        lengths = torch.randint(1, shape[-1], (*shape[:-1], 1), generator=generator)
        lengths.view(-1)[0] = max(1, shape[-1] // 8)  # so that whole blocks are off
        places = torch.arange(shape[-1])
        if style == "random":
            places = torch.rand(tuple(shape), generator=generator).argsort()
        is_on = (places.flip(0) if style == "left" else places) < lengths
        return self._levels[is_on.long()] if len(self._levels) == 2 else is_on


def _without_first_row(values: Tensor) -> Tensor:
    if values.dim() > 1 and values.numel() > values.size(-1):
        values.view(-1, values.size(-1))[0] = 0
    return values


def _is_sorted(values: Tensor, dim: int) -> bool:
    steps, length = values.diff(dim=dim), values.size(dim)
    log_chance = -math.lgamma(length + 1) * (values.numel() // length)
    return bool((steps >= 0).all() and steps.any()) and log_chance < _LOG_CHANCE


def _has_equal_slices(values: Tensor, dim: int) -> bool:
    """As a broadcast tensor has, or a rotary table whose halves or neighbours are the same."""
    slices = values.movedim(dim, 0).reshape(values.size(dim), -1)
    half = len(slices) // 2
    return slices[:half].equal(slices[half:]) or slices[::2].equal(slices[1::2])


def _with_equal_halves(values: Tensor, shape: Sequence[int]) -> Tensor:
    """The values repeated to this shape, with the halves of each row equal if they were."""
    for dim, size in enumerate(shape[:-1]):
        # Each repetition starts elsewhere, or an index that wraps would find the right value.
        places, length = torch.arange(size, device=values.device), max(values.size(dim), 1)
        values = values.index_select(dim, (places + places // length * 2) % length)
    halves = values.chunk(2, -1) if values.dim() else ()
    if len(halves) < 2 or not halves[0].equal(halves[1]) or shape[-1] % 2:
        return repeated(values, shape)
    return torch.cat([repeated(halves[0], (*shape[:-1], shape[-1] // 2))] * 2, -1)
