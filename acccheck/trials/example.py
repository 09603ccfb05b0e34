"""Derives inputs from one example of a call, within what the call's reference accepts."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.comparing import is_finite
from ..trace import ops
from ..trace.asserts import may_assert
from ..trace.ops import OpKind
from ..trace.rules import rule_of
from ..trace.tape import Tape, TapeStep
from .layouts import repeated
from .values import MASKS, Domain, ValueKind

# How one input differs from the example, such as {"x.size(1)": 48, "dtype": "float16"}. The empty
# one is the example itself, and leaving a key out undoes that one change.
Trial = Mapping[str, Any]
# The arguments that are an int, a float or a bool, by name.
Numbers = Mapping[str, Any]
# One dimension of one tensor, both by position.
Axis = tuple[int, int]
# Runs the reference on copies of these tensors, with these numbers. It gives all that the call
# computed, and a tape whose outputs are those copies; or None if the reference raises.
Probe = Callable[[Sequence[Tensor], Numbers], tuple[Sequence[Tensor], Tape] | None]

# Telling equal sizes apart tries subsets of them, and gives up beyond this many.
_MOST_AXES = 8
_RESTRICTING = ops.SCATTERS | ops.names(
    """_unsafe_index _unsafe_masked_index div floor_divide remainder fmod pow bitwise_left_shift
    bitwise_right_shift __lshift_ __rshift_"""
)


class Dimension(NamedTuple):
    """Axes whose sizes change together, each in proportion to the first one's `size`."""

    name: str
    size: int
    axes: tuple[Axis, ...]
    step: int = 1  # its sizes are multiples of this

    def at_least(self, size: int) -> int:
        return -(-size // self.step) * self.step


class Example:
    """The tensors and numbers of one call, and what may change about them.

    Nothing says what a kernel takes, so the reference is asked. It shows which sizes belong
    together, which integers are indices and into what, and which labels it treats specially. Where
    it cannot tell, equal sizes stay equal, and a number that equals a size follows that size.

    The tensors from `arguments` on are parameters and buffers, which keep their shapes. `fixed` has
    names of tensors and of axes, and sizes, that the user wants left alone.
    """

    def __init__(
        self,
        names: Sequence[str],
        tensors: Sequence[Tensor],
        numbers: Numbers,
        arguments: int,
        probe: Probe,
        fixed: Collection[str | int] = (),
    ) -> None:
        self.names, self.tensors, self.numbers = names, tensors, numbers
        self._probe, self._fixed, self._arguments = probe, fixed, arguments
        recorded = probe(tensors, numbers)
        assert recorded is not None
        self._results, tape = recorded
        uses = list(integer_uses(tape))
        # By a tensor and a label of it that the reference treats specially: whether that is only
        # torch's default for `ignore_index`, which the user may never have thought of.
        self.labels = {
            (at, label): label == -100 and ops.takes(step.op, "ignore_index")
            for at, step in uses
            if (label := _special_label(step)) is not None and self._is_free(at)
        }
        # The arguments that the reference takes a softmax of, in which -inf is a mask.
        softmaxes = (s for s in tape.steps if rule_of(s).normalizes or s.name == "logsumexp")
        shapes = {tape.values[step.reads[0]].shape for step in softmaxes}
        self.logits = [names[at] for at in range(arguments) if tensors[at].shape in shapes][:1]
        overwriting = {at for at, step in uses if _overwrites(step)}
        self.domains = [
            Domain(tensor, self._sizes(at), self._bound(at), at in overwriting)
            for at, tensor in enumerate(tensors)
        ]
        for at, domain in enumerate(self.domains):
            if not self._is_free(at) or self._is_no_data(at, tape):
                domain.kind = ValueKind.PATTERN
        self._products = {name: p for name, n in numbers.items() if (p := self._product_of(n))}
        self.dimensions = [self._dimension(axes, tape) for axes in self._groups()]

    def inputs(self, trial: Trial, seed: int) -> tuple[list[Tensor], Numbers]:
        """Raises ValueError if there are none. What the trial leaves alone is not copied."""
        shapes = self._shapes_in(trial)
        main = self.dtype
        tensors = []
        for at, (name, tensor) in enumerate(zip(self.names, self.tensors, strict=True)):
            domain, new = self.domains[at], tensor
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            style = trial.get(f"{name}.values")
            if style is None and "values" in trial:
                # The first tensor is the data, which may be positive only as `torch.rand` made it.
                takes_style = domain.kind is ValueKind.NOISE or (not at and domain.takes_styles)
                style = trial["values"] if takes_style else "fresh"
                if domain.kind is ValueKind.CONSTANT and trial["values"] == "tiny":
                    style = None  # an optimizer's zero state, beside which an epsilon shows
            if domain.kind is ValueKind.MASK and trial.get("masks") in MASKS:
                style = trial["masks"]
            sizes = list(zip(self._sizes(at), self._sizes(at, shapes), strict=True))
            follows = not tensor.is_floating_point() and any(old != now for old, now in sizes)
            changes = follows or style is not None
            if shapes[at] != tensor.shape or (changes and domain.kind is not ValueKind.PATTERN):
                new = domain.draw(shapes[at], style or "fresh", generator, sizes)
            if domain.kind is ValueKind.INDEX and "masked" in trial.values():
                # A label must not be one of the masked classes.
                new = torch.full_like(
                    new, min(now for old, now in sizes if old == domain.bound) - 1
                )
            if (label := trial.get(f"{name}.label")) is not None:
                new = new.clone(memory_format=torch.contiguous_format)
                new.view(-1)[1::3] = label
            dtype = tensor.dtype
            if dtype == main and "dtype" in trial and name not in self._fixed:
                dtype = getattr(torch, trial["dtype"])
            tensors.append(new.to(tensor.device, dtype))
        numbers = self._numbers(shapes)
        return tensors, {name: trial.get(f"{name}.value", n) for name, n in numbers.items()}

    def options(self) -> Iterator[Trial]:
        """Another value for each float and each flag that makes a difference to the reference."""
        for name, number in self.numbers.items():
            if type(number) is not int and name not in self._fixed:
                other = not number if type(number) is bool else 0.75 * number or 0.125
                recorded = self._probe(self.tensors, {**self.numbers, name: other})
                if recorded and not recorded[1].random and not self._is_unchanged(recorded[0]):
                    yield {f"{name}.value": other}

    def _is_unchanged(self, results: Sequence[Tensor]) -> bool:
        return len(results) == len(self._results) and all(map(torch.equal, results, self._results))

    def elements(self, trial: Trial) -> int:
        """Those of its largest argument."""
        return max(map(math.prod, self._shapes_in(trial)[: self._arguments]))

    def _shapes_in(self, trial: Trial) -> list[tuple[int, ...]]:
        return self._shapes([(d, trial[d.name]) for d in self.dimensions if d.name in trial])

    @property
    def dtype(self) -> torch.dtype | None:
        """The float type of the first argument that has one of at least 16 bits."""
        floats = (t.dtype for t in self.tensors if t.is_floating_point() and t.itemsize > 1)
        return next(floats, None)

    def _is_free(self, at: int) -> bool:
        is_state = at >= self._arguments and not self.tensors[at].requires_grad
        return not (is_state or self.names[at] in self._fixed)

    def _sizes(self, but: int, shapes: Sequence[Sequence[int]] = ()) -> list[int]:
        shapes = shapes or [tensor.shape for tensor in self.tensors]
        return [size for at, shape in enumerate(shapes) if at != but for size in shape]

    def _with(self, at: int, tensor: Tensor) -> Sequence[Tensor] | None:
        """The reference's results with this one tensor replaced."""
        recorded = self._probe([*self.tensors[:at], tensor, *self.tensors[at + 1 :]], self.numbers)
        return recorded[0] if recorded else None

    def _bound(self, at: int) -> int | None:
        """The size that is one more than the greatest index that the reference takes here."""
        tensor = self.tensors[at]
        if tensor.dtype not in (torch.int32, torch.int64) or not tensor.numel():
            return None
        for size in sorted({size for size in self._sizes(at) if size > tensor.max()}):
            if self._with(at, torch.full_like(tensor, size)) is None:
                return None if self._with(at, torch.full_like(tensor, size - 1)) is None else size
        return None

    def _is_no_data(self, at: int, tape: Tape) -> bool:
        """Whether it is a mask that hides nothing, or memory for a result, which may need zeros."""
        tensor = self.tensors[at]
        if at not in overwritten(tape):
            is_constant = self.domains[at].kind is ValueKind.CONSTANT
            return is_constant and tensor.dim() > 1 and not tensor.requires_grad
        results = self._with(at, (tensor == 0).to(tensor.dtype))
        return results is not None and self._is_unchanged(results)

    def _product_of(self, number: Any) -> tuple[int, slice] | None:
        """The tensor and the run of its axes whose size a number may be, as `n_cols` or `numel`."""
        for length in range(1, 1 + max(tensor.dim() for tensor in self.tensors)):
            for at, tensor in enumerate(self.tensors[: self._arguments]):
                for dim in range(tensor.dim() - length + 1):
                    if type(number) is int and 1 < number == math.prod(
                        tensor.shape[dim : dim + length]
                    ):
                        return at, slice(dim, dim + length)
        return None

    def _numbers(self, shapes: Sequence[Sequence[int]]) -> Numbers:
        sizes = {name: math.prod(shapes[at][dims]) for name, (at, dims) in self._products.items()}
        return {**self.numbers, **sizes}

    def _size(self, axis: Axis) -> int:
        return self.tensors[axis[0]].size(axis[1])

    def _name(self, axis: Axis) -> str:
        return f"{self.names[axis[0]]}.size({axis[1]})"

    def _shapes(self, sizes: Sequence[tuple[Dimension, int]]) -> list[tuple[int, ...]]:
        shapes = [list(tensor.shape) for tensor in self.tensors]
        for dimension, size in sizes:
            for at, dim in dimension.axes:
                shapes[at][dim], rest = divmod(shapes[at][dim] * size, dimension.size)
                if rest:
                    raise ValueError(f"{self._name((at, dim))} would not be a whole number")
        return [tuple(shape) for shape in shapes]

    def _groups(self) -> list[list[Axis]]:
        by_size: dict[int, list[Axis]] = {}
        for at, tensor in enumerate(self.tensors[: self._arguments]):
            for dim, size in enumerate(tensor.shape):
                # Other sizes of one are there to be broadcast.
                is_batch = dim == 0 and tensor.dim() > 1 and self.tensors[0].shape[:1] == (1,)
                if size > 1 or (size == 1 and is_batch):
                    by_size.setdefault(size, []).append((at, dim))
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

    def _dimension(self, axes: Sequence[Axis], tape: Tape) -> Dimension:
        """A size that the reference cuts in halves stays even, though it may take an odd one."""
        size = self._size(axes[0])
        step = size // math.gcd(*map(self._size, axes))
        for view in (own for own in tape.steps if own.kind is OpKind.VIEW):
            whole, part = (tape.values[slot].shape for slot in (view.reads[0], view.results[0]))
            if [pair for pair in zip(whole, part, strict=False) if pair[0] != pair[1]] == [
                (size, size / 2)
            ]:
                step = math.lcm(step, 2 if len(whole) == len(part) else 1)
        return Dimension(self._name(axes[0]), size, tuple(axes), step)

    def _is_fixed(self, axis: Axis) -> bool:
        marks = self.names[axis[0]], self._name(axis), self._size(axis)
        return self.domains[axis[0]].is_rigid or any(mark in self._fixed for mark in marks)

    def _split(self, axes: list[Axis]) -> list[list[Axis]]:
        """Tells apart the sizes that are equal by chance, as in a square matrix.

        Among three or more matrices, those at the same place in their tensors stay together even
        so. Attention's reference takes more keys than queries, and most kernels do not.
        """
        size = self._size(axes[0])
        if size == 1 or size in self.numbers.values() or len(axes) > _MOST_AXES:
            return [axes]
        rest, found = list(axes), []
        for count in range(1, len(axes)):
            for part in itertools.combinations(rest, count):
                if len(part) < len(rest) and set(part) <= set(rest) and self._accepts(part):
                    found.append(list(part))
                    rest = [axis for axis in rest if axis not in part]
        if len({at for at, _ in axes if self.tensors[at].dim() > 1}) < 3:
            return [*found, rest]
        by_place: dict[int, list[Axis]] = {}
        for group in (*found, rest):
            at, dim = group[0]
            by_place.setdefault(dim - self.tensors[at].dim(), []).extend(group)
        return [sorted(group) for group in by_place.values()]

    def _may_change(self, axes: Sequence[Axis]) -> bool:
        """Whether the reference takes these axes at twice their size, and reads the new half."""
        if not self._accepts(axes):
            # A number may equal the size by chance, as `dim=2` does.
            products, size = self._products, self._size(axes[0])
            self._products = {name: p for name, p in products.items() if self.numbers[name] != size}
            if self._products == products or not self._accepts(axes):
                self._products = products
                return False
        is_indexed = any(domain.bound == self._size(axes[0]) for domain in self.domains)
        if is_indexed or not all(self.tensors[at].is_floating_point() for at, _ in axes):
            return True
        results = self._doubled(axes, fill=torch.nan)
        pairs = zip(results or (), self._results, strict=False)
        return results is None or any(a.shape != b.shape or not is_finite(a) for a, b in pairs)

    def _accepts(self, axes: Sequence[Axis]) -> bool:
        return self._doubled(axes) is not None

    def _doubled(self, axes: Sequence[Axis], fill: float = 0) -> Sequence[Tensor] | None:
        shapes = self._shapes([(Dimension("", 1, tuple(axes)), 2)])
        tensors = [repeated(t.detach(), s) for t, s in zip(self.tensors, shapes, strict=True)]
        for at, domain in enumerate(self.domains):
            if domain.kind is ValueKind.OFFSETS and tensors[at][-1] == self._size(axes[0]):
                tensors[at] = 2 * tensors[at]
        for at, dim in axes if fill else ():
            tensors[at].narrow(dim, self._size((at, dim)), self._size((at, dim))).fill_(fill)
        recorded = self._probe(tensors, self._numbers(shapes))
        return recorded[0] if recorded else None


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


def overwritten(tape: Tape) -> set[int]:
    """The positions of the tensors that a `Probe` wrote to: more happened to them than a copy."""
    return {at for at, slot in enumerate(tape.outputs) if len(tape.ancestors(slot)) > 1}


def _overwrites(step: TapeStep) -> bool:
    """Whether two equal indices would leave it open which value wins."""
    return step.name == "index_copy" or (step.name in ops.SCATTERS and step.kind is OpKind.MOVE)


def _special_label(step: TapeStep) -> int | None:
    if step.name in ("eq", "ne") and type(step.args[1]) is int:
        return step.args[1] if step.name == "ne" or step.args[1] < 0 else None
    if (padding := step.option("padding_idx")) is not None and padding >= 0:
        return padding  # type: ignore[no-any-return]
    return step.option("ignore_index")  # type: ignore[no-any-return]
