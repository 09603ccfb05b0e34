"""The values that a kernel is tried on.

`draw` gives the distributions that any generated kernel must take. A hand-written kernel has a
contract that nobody wrote down, so a `Domain` gives only values like those of an example.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from .layouts import repeated

# One element in this many is non-zero in a sparse tensor, or is not finite.
_RARITY = 10
# From a count and a generator to float64 numbers that suit a dtype.
_Draw = Callable[[int, torch.dtype, Generator], Tensor]


def draw(name: str, count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Draws `count` values from the named distribution, as a flat tensor on the CPU."""
    if dtype.is_complex:
        parts = draw(name, 2 * count, dtype.to_real(), generator)
        return torch.view_as_complex(parts.view(count, 2))
    numbers = _DRAWS[name](count, dtype, generator)
    if dtype == torch.bool:
        return numbers > 0
    if dtype.is_floating_point:
        return numbers.to(dtype)
    limits = torch.iinfo(dtype)
    low, high = max(limits.min, -(2**53)), min(limits.max, 2**53)  # exact in float64
    return numbers.nan_to_num(0, high, low).round().clamp(low, high).to(dtype)


def _normal(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    scale = 1 if dtype.is_floating_point else _RARITY
    return scale * torch.randn(count, dtype=torch.float64, generator=generator)


def _wide(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Over a quarter of the exponents each way, so that a product of a few does not overflow."""
    info = torch.finfo if dtype.is_floating_point else torch.iinfo
    reach = 0 if dtype == torch.bool else math.log2(info(dtype).max) / 4
    exponents = (2 * torch.rand(count, dtype=torch.float64, generator=generator) - 1) * reach
    return _normal(count, dtype, generator) * exponents.exp2()


def _tiny(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Far below one, yet a square is no subnormal number, which a GPU may flush to zero."""
    scale = torch.finfo(dtype).tiny ** (1 / 4) if dtype.is_floating_point else 1 / _RARITY
    return _normal(count, dtype, generator) * scale


def _sparse(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    return _normal(count, dtype, generator).where(_rare(count, generator), 0)


def _constant(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    return _normal(1, dtype, generator).repeat(count)


def _ties(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """A few values that repeat, among them halves, which rounding must break one way."""
    return torch.randint(-3, 4, (count,), generator=generator).double() / 2


def _moderate(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Integers stay below ten, so that a cast or a product of a few is in range."""
    if dtype.is_floating_point:
        return 2 * _normal(count, dtype, generator)
    low, high = (0, 2) if dtype == torch.bool else (-9 if dtype.is_signed else 0, 10)
    return torch.randint(low, high, (count,), generator=generator).double()


def _unit(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    values = torch.rand(count, dtype=torch.float64, generator=generator) * 0.96 + 0.02
    return values if dtype.is_floating_point else values.round()


def _positive(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    values = _unit(count, torch.float64, generator)
    return 4 * values if dtype.is_floating_point else (6 * values).ceil()


def _nonzero(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    signs = torch.randint(2, (count,), generator=generator) * 2 - 1 if dtype.is_signed else 1
    return _positive(count, dtype, generator) * signs


def _special(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Half of the floats are among those at which ops change their behaviour."""
    specials = math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 1e-3, -40, 100
    picks = torch.randint(2 * len(specials), (count,), generator=generator)
    picked = torch.tensor(specials, dtype=torch.float64)[picks % len(specials)]
    values = _moderate(count, dtype, generator)
    return picked.where(picks < len(specials), values) if dtype.is_floating_point else values


def _with(*specials: float) -> _Draw:
    def mixed(count: int, dtype: torch.dtype, generator: Generator) -> Tensor:
        choices = torch.tensor(specials, dtype=torch.float64)
        picked = choices[torch.randint(len(specials), (count,), generator=generator)]
        normal = _normal(count, dtype, generator)
        return picked.where(_rare(count, generator), normal) if dtype.is_floating_point else normal

    return mixed


def _rare(count: int, generator: Generator) -> Tensor:
    """A mask of one element in `_RARITY`, and of at least one."""
    return torch.randperm(count, generator=generator) < max(1, count // _RARITY)


_DRAWS: dict[str, _Draw] = {
    "normal": _normal,
    "wide": _wide,
    "tiny": _tiny,
    "sparse": _sparse,
    "constant": _constant,
    "ties": _ties,
    "inf": _with(math.inf, -math.inf),
    "nan": _with(math.nan),
}
# Those above suit any kernel. These are for the operands of single ops, each with its own domain.
DISTRIBUTIONS = tuple(_DRAWS)
_DRAWS |= {
    "moderate": _moderate,
    "unit": _unit,
    "positive": _positive,
    "nonzero": _nonzero,
    "special": _special,
}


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
# An example has a property on purpose if random values would have it this rarely.
_CHANCE = 0.01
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


class Domain:
    """The values that one argument may take, as far as a single example of it shows.

    Probabilities stay probabilities, log gates stay negative, sorted indices stay sorted, and what
    has a pattern that is not understood keeps its values. A kernel may rely on any of that, though
    its reference would accept more.

    `bound` is the size that an integer argument indexes, `is_distinct` says that no index may come
    twice, and `sizes` has those of the other arguments.
    """

    def __init__(
        self,
        example: Tensor,
        sizes: Sequence[int] = (),
        bound: int | None = None,
        is_distinct: bool = False,
    ) -> None:
        self.example, self.bound = example, bound
        wide = torch.float64 if example.is_floating_point() else torch.int64
        self._own = own = example if example.is_complex() else example.detach().cpu().to(wide)
        if example.is_complex() or not own.numel():
            self.kind, self.is_rigid = ValueKind.PATTERN, False
            return
        self._levels = own.unique()
        dims = [dim for dim in range(own.dim()) if own.size(dim) > 1]
        self._sorted = next(((d, s) for d in dims for s in (1, -1) if _is_sorted(own * s, d)), None)
        self._normalized = next(
            (
                (dim, normalize)
                for dim in reversed(dims if own.is_floating_point() else [])
                for normalize in _NORMALIZERS
                if _is_normalized(own, normalize(own, dim), example.dtype)
            ),
            None,
        )
        self._distinct = next(
            (
                width
                for width in (
                    () if own.is_floating_point() or not dims else (own.numel(), own.size(-1))
                )
                if _is_distinct(own.reshape(-1, width), bound or int(own.max()) + 1, is_distinct)
            ),
            None,
        )
        self.kind = self._kind(sizes, dims)
        is_square = own.dim() > 1 and own.size(-1) == own.size(-2) > 1 and len(self._levels) > 2
        if is_square and any(own.equal(other) for other in (own.tril(), own.triu(), own.mT)):
            self.kind, self.is_rigid = ValueKind.PATTERN, True
        else:
            # Whether it would lose its meaning at another shape.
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

    def draw(
        self,
        shape: Sequence[int],
        style: str,
        generator: Generator,
        sizes: Sequence[tuple[int, int]] = (),
    ) -> Tensor:
        """New values on the CPU. `sizes` has each size of the other arguments, as (old, new).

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
            noise = _normal(uniform.numel(), own.dtype, generator).view(uniform.shape)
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

    @property
    def takes_styles(self) -> bool:
        """Whether any of the `STYLES` would give it values that are still of its kind."""
        is_float = self.kind in (ValueKind.NOISE, ValueKind.RANGE)
        return is_float and not (self._sorted or self._normalized or self.example.itemsize == 1)

    def _integers(
        self, uniform: Tensor, generator: Generator, sizes: Sequence[tuple[int, int]]
    ) -> Tensor:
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
        if self._distinct and self._levels[0] >= 0:
            width = uniform.numel() if self._distinct == own.numel() else uniform.size(-1)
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
    return bool((steps >= 0).all() and steps.any()) and log_chance < math.log(_CHANCE)


def _is_normalized(values: Tensor, normalized: Tensor, dtype: torch.dtype) -> bool:
    rounding = 8 * torch.finfo(dtype).eps * values.abs().max()
    return bool((normalized - values).abs().max() <= rounding)


def _is_distinct(rows: Tensor, count: int, is_needed: bool) -> bool:
    width = rows.size(1)
    log_chance = -len(rows) * width * (width - 1) / (2 * max(count, 1))
    return bool(rows.sort().values.diff().all()) and (is_needed or log_chance < math.log(_CHANCE))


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
