"""The slice of a unit: back from the values that it wrote to the values that it read."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..plan import Op
from ..skips import Skip
from .formulas import Formula, Formulas
from .held import Binding
from .provenance import origin
from .spelling import target_name
from .values import Value

# Gives a binding through which the unit can have a value, or None.
Lookup = Callable[[Value], Binding | None]


@dataclass
class Cut:
    """A slice whose inputs are still bindings."""

    inputs: dict[Value, Binding] = field(default_factory=dict)
    formulas: dict[Value, Formula] = field(default_factory=dict)  # in order of evaluation

    def name(self, value: Value) -> str:
        return f"{value.node.name}_v{value.epoch}" if value.epoch else value.node.name

    def ops(self) -> list[Op]:
        names = {value: self.name(value) for value in (*self.inputs, *self.formulas)}
        return [
            self.op(value, formula.filled(names), map(names.__getitem__, formula.needs))
            for value, formula in self.formulas.items()
        ]

    def op(self, value: Value, call: str, uses: Iterable[str]) -> Op:
        formula = self.formulas.get(value)
        node = formula.node if formula else value.node
        # Fetching an item of a tuple is plumbing, unless it is all that is left of the op.
        if node.target is operator.getitem and not formula:
            node = node.args[0]  # type: ignore[assignment]
        target = "" if node.target is operator.getitem else target_name(node)
        return Op(self.name(value), call, target, tuple(dict.fromkeys(uses)), *origin(node))


class Slicer:
    """`read` finds what the unit's launches read; `earlier`, whatever memory held before them.

    The reference starts from what the launch really read, so that blame stays local. Where that
    is not enough, the kernel has dropped a dependency, rightly (`x * 0`) or not, and the nearest
    value that was in memory is brought along.
    """

    def __init__(self, formulas: Formulas, read: Lookup, earlier: Lookup) -> None:
        self._formulas, self._read, self._earlier = formulas, read, earlier
        self._follows: dict[Value, bool] = {}

    def cut(self, outputs: Sequence[Value]) -> Cut:
        cut = Cut()

        def needs(value: Value) -> Sequence[Value]:
            binding = self._read(value)
            if binding is None and not self._follows_from_reads(value):
                binding = self._earlier(value)
            if binding is None:
                return self._formulas.of(value).needs
            cut.inputs[value] = binding
            return ()

        for value in _needs_first(outputs, needs):
            if value not in cut.inputs:
                cut.formulas[value] = self._formulas.of(value)
        return cut

    def _follows_from_reads(self, start: Value) -> bool:
        """Depth first, and without recursion: a chain of fused ops can be thousands long."""
        path = [start]
        while path:
            value = path[-1]
            if value not in self._follows:
                needs = self._needs_or_none(value)
                missing = (need for need in needs or () if not self._follows.get(need))
                if (need := next(missing, None)) and need not in self._follows:
                    path.append(need)
                    continue
                self._follows[value] = needs is not None and need is None
            path.pop()
        return self._follows[start]

    def _needs_or_none(self, value: Value) -> Sequence[Value] | None:
        if self._read(value):
            return ()
        if self._formulas.is_opaque(value) and self._earlier(value):
            return None
        try:
            return self._formulas.of(value).needs
        except Skip:
            return None


def _needs_first(
    starts: Sequence[Value], needs: Callable[[Value], Sequence[Value]]
) -> Iterator[Value]:
    seen: set[Value] = set()
    stack: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(starts))]
    while stack:
        value, remaining = stack[-1]
        if (need := next((need for need in remaining if need not in seen), None)) is not None:
            seen.add(need)
            stack.append((need, iter(needs(need))))
            continue
        stack.pop()
        if value is not None:
            yield value
