"""The slice of a unit: back from the values that it wrote to the values that it read."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch.fx import Node

from ...base.skips import Skip
from ...graphs.user_code import origin
from ...plan import Op
from .binding import Binder
from .buffer_views import Binding
from .calls import target_name
from .effect_calls import generated_draw
from .formulas import Formula, Formulas
from .values import FxValue, is_half, name_of

# Gives a binding through which the unit can have a value, or None.
Lookup = Callable[[FxValue], Binding | None]


@dataclass
class PendingSlice:
    """A slice whose inputs are still bindings."""

    inputs: dict[FxValue, Binding] = field(default_factory=dict)
    formulas: dict[FxValue, Formula] = field(default_factory=dict)  # in order of evaluation

    def name(self, value: FxValue) -> str:
        name = name_of(value.node) + (f"_v{value.epoch}" if value.epoch else "")
        return f"{name}_again" if value.inlined else name

    def ops(self) -> list[Op]:
        names = {value: self.name(value) for value in (*self.inputs, *self.formulas)}
        return [
            self.op(value, formula.filled(names), map(names.__getitem__, formula.needs))
            for value, formula in self.formulas.items()
        ]

    def op(self, value: FxValue, call: str, uses: Iterable[str]) -> Op:
        formula = self.formulas.get(value)
        node = formula.node if formula else value.node
        # Fetching an item of a tuple is plumbing, unless it is all that is left of the op.
        if node.target is operator.getitem and not formula:
            node = node.args[0]  # type: ignore[assignment]
        target = "" if node.target is operator.getitem else target_name(node)
        place = (*origin(node), *generated_draw(node))
        return Op(self.name(value), call, target, tuple(dict.fromkeys(uses)), *place)


class Slicer:
    """`read` finds what the unit's launches read; `earlier`, whatever memory held before them.

    The reference starts from what the launch really read, so that blame stays local. Where that
    is not enough, the kernel has dropped a dependency, rightly (`x * 0`) or not, and the nearest
    value that was in memory is brought along.
    """

    def __init__(self, binder: Binder, formulas: Formulas, read: Lookup, earlier: Lookup) -> None:
        self._binder, self._formulas, self._read, self._earlier = binder, formulas, read, earlier
        self._follows: dict[FxValue, bool] = {}

    def cut(self, outputs: Sequence[FxValue]) -> PendingSlice:
        cut = PendingSlice()
        formulas: dict[FxValue, Formula] = {}

        def needs(value: FxValue) -> Sequence[FxValue]:
            if binding := self._binding(value):
                cut.inputs[value] = binding
                return ()
            formulas[value] = self._formula(value)
            return formulas[value].needs

        cut.formulas = {v: formulas[v] for v in _needs_first(outputs, needs) if v in formulas}
        return cut

    def may_recompute(self, cut: PendingSlice) -> bool:
        """Whether the unit has all that it takes to compute one of its 16-bit inputs afresh."""
        return any(is_half(value) and self._is_recomputable(value) for value in cut.inputs)

    def _binding(self, value: FxValue) -> Binding | None:
        if value.inlined:
            return None
        return self._read(value) or (
            None if self._follows_from_reads(value) else self._earlier(value)
        )

    def _formula(self, value: FxValue) -> Formula:
        formula = self._formulas.of(value._replace(inlined=False))
        is_view = self._binder.history.base(value.node) is not None
        needs = [
            need._replace(inlined=value.inlined if is_view else self._inlines(formula.node, need))
            for need in formula.needs
        ]
        return replace(formula, needs=needs)

    def _inlines(self, user: Node, need: FxValue) -> bool:
        """Whether `user` was lowered before its argument got the buffer that the unit reads.

        It then has the argument unrounded, while later users have it as it was stored.
        """
        history = self._binder.history
        root = FxValue(history.root(need.node), need.epoch)
        binding = self._read(root)
        if need.epoch or binding is None or (need != root and self._read(need)):
            return False
        maker = self._binder.maker(binding.contents[0])
        return maker is not None and history.precedes(user, maker) and self._is_recomputable(root)

    def _is_recomputable(self, value: FxValue) -> bool:
        if self._formulas.is_opaque(value):
            return False
        try:
            return all(map(self._follows_from_reads, self._formulas.of(value).needs))
        except Skip:
            return False

    def _follows_from_reads(self, start: FxValue) -> bool:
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

    def _needs_or_none(self, value: FxValue) -> Sequence[FxValue] | None:
        if self._read(value):
            return ()
        if self._formulas.is_opaque(value) and self._earlier(value):
            return None
        try:
            return self._formulas.of(value).needs
        except Skip:
            return None


def _needs_first(
    starts: Sequence[FxValue], needs: Callable[[FxValue], Sequence[FxValue]]
) -> Iterator[FxValue]:
    seen: set[FxValue] = set()
    stack: list[tuple[FxValue | None, Iterator[FxValue]]] = [(None, iter(starts))]
    while stack:
        value, remaining = stack[-1]
        if (need := next((need for need in remaining if need not in seen), None)) is not None:
            seen.add(need)
            stack.append((need, iter(needs(need))))
            continue
        stack.pop()
        if value is not None:
            yield value
