"""One generated program for all the sizes along a line, such as every number of tokens.

A server's sizes are always new, so a program for one set of sizes would never be used. We generate
the program at three sizes. If its text is the same each time, and each number in it follows the
sizes linearly, it serves for the other sizes on that line too.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.comparing import Fit
from ...trace.tape import Tape
from .codegen import Program, program
from .generated import Bands, BandSlots, compare, traced
from .simplify import value_steps

# Two sizes make a line, and a third tests it.
SAMPLES = 3
# The estimate may take another course at far larger sizes, and nothing bounds a program's memory.
_GROWTH = 2
# Sizes of 0 and 1 broadcast, and have strides of their own.
_SMALLEST = 2


class Sample(NamedTuple):
    """The program for one launch. It holds no tensor of that launch."""

    fixed: Hashable  # what must be the same at every size
    numbers: list[int]  # sizes, strides and integer inputs
    outputs: list[tuple[torch.dtype, tuple[int, ...]]]
    forms: list[BandSlots]
    program: Program
    exact: set[int]  # the steps that compute values, and not their errors

    @classmethod
    def of(
        cls, reference: Tape, inputs: Sequence[Any], bands: Bands, pinned: Collection[int]
    ) -> Sample:
        tape, forms, _ = traced(bands, inputs, fold=False)
        if tape.reads_past_views:
            raise ValueError("the program depends on where its inputs lie")
        outputs = [
            (reference.values[s].dtype, reference.values[s].shape) for s in reference.outputs
        ]
        errors = {form.slots[1] for form in forms if len(form.slots) == 2}
        values = [at for at, slot in enumerate(tape.outputs) if slot not in errors]
        made = program(tape, len(inputs))
        return cls(*_described(inputs, pinned), outputs, forms, made, value_steps(tape, values))


class AnySizeCheck:
    """All it can do is pass a launch. Making one raises ValueError if the samples do not allow it.

    An allowance that grows with the sizes, as a sum's does, keeps the value that it has in the
    smallest sample, and the program then serves no smaller launch.
    """

    def __init__(self, samples: Sequence[Sample], pinned: Collection[int]) -> None:
        self._pinned = pinned
        if len({(s.fixed, s.program.parameters, s.program.lines) for s in samples}) > 1:
            raise ValueError("the programs differ")
        varying = [
            (max(own) - min(own), at)
            for at, own in enumerate(zip(*(s.numbers for s in samples), strict=True))
            if len(set(own)) == len(samples) and min(own) >= _SMALLEST
        ]
        self._at = min(varying)[1]  # the number that the others follow
        samples = sorted(samples, key=lambda sample: sample.numbers[self._at])
        first, self._sizes = samples[0], [sample.numbers[self._at] for sample in samples]
        self._fixed, self._forms, self._smallest = first.fixed, first.forms, _SMALLEST
        self._numbers = self._linear([sample.numbers for sample in samples])
        self._dtypes = [dtype for dtype, _ in first.outputs]
        self._shapes = self._linear([[list(s) for _, s in sample.outputs] for sample in samples])
        for forms in zip(*(sample.forms for sample in samples), strict=True):
            self._require_growing([form.relative for form in forms])
        rules = {}
        for name in first.program.namespace:
            values = [sample.program.namespace[name] for sample in samples]
            if all(_is_same(values[0], other) for other in values[1:]):
                continue
            step = first.program.steps.get(name)
            if step is not None and step not in first.exact and _is_real(values[0]):
                self._require_growing(list(map(float, values)))
            else:
                rules[name] = self._linear(values)
        self._rules = list(rules.values())
        parameters = (*first.program.parameters, *rules)
        self._run = first.program._replace(parameters=parameters).function()

    def covers(self, inputs: Sequence[Any]) -> int:
        """The number that the sizes of these inputs follow; 0 if the program is not for them."""
        fixed, numbers = _described(inputs, self._pinned)
        if fixed != self._fixed:
            return 0
        size = numbers[self._at]
        is_near = self._smallest <= size <= _GROWTH * self._sizes[-1]
        return size if is_near and numbers == self._numbers(size) else 0

    def passes(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit:
        if not (size := self.covers(inputs)):
            return Fit.OUTSIDE
        if [output.dtype for output in actual] != self._dtypes:
            return Fit.OUTSIDE
        if [list(output.shape) for output in actual] != self._shapes(size):
            return Fit.OUTSIDE
        made = self._run(*inputs, *(rule(size) for rule in self._rules))
        return compare(self._forms, actual, made)

    def _linear(self, values: Sequence[Any]) -> Callable[[int], Any]:
        """A function of the size that gives these values: integers, or lists of them."""
        first, (start, second, *_) = values[0], self._sizes
        if all(_is_same(first, other) for other in values[1:]):
            return lambda size: first
        if isinstance(first, (list, tuple)):
            rules = [self._linear(items) for items in zip(*values, strict=True)]
            return lambda size: [rule(size) for rule in rules]
        if isinstance(first, Tensor) and not first.dim() and first.is_cpu:
            # The code generator has made a tensor of a number.
            values = [int(v) if float(v).is_integer() else None for v in values]
        if any(type(value) is not int for value in values):
            raise ValueError("an argument does not follow the sizes")
        slope = (values[1] - values[0]) // (second - start)
        base = values[0] - slope * start
        if [base + slope * size for size in self._sizes] != list(values):
            raise ValueError("an argument does not follow the sizes")
        return lambda size: base + slope * size

    def _require_growing(self, allowances: Sequence[float]) -> None:
        if sorted(allowances) != list(allowances):
            raise ValueError("an allowance shrinks as the sizes grow")
        if allowances[0] != allowances[-1]:
            self._smallest = self._sizes[0]


def _described(inputs: Sequence[Any], pinned: Collection[int]) -> tuple[Hashable, list[int]]:
    fixed: list[Any] = []
    numbers: list[int] = []
    addresses = set()
    for position, given in enumerate(inputs):
        if isinstance(given, Tensor):
            shape = given.shape
            fixed += (given.dtype, given.get_device(), len(shape), shape.count(1), 0 in shape)
            numbers += (*shape, *given.stride())
            addresses.add(given.data_ptr())
        elif type(given) is int and position not in pinned:
            numbers.append(given)
        else:
            fixed.append(repr(given))
    return (len(addresses), len(numbers), *fixed), numbers


def _is_real(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.dim() and value.is_floating_point()
    return type(value) is float


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    return type(first) is type(second) and bool(first == second or repr(first) == repr(second))
