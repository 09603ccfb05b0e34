"""What the units of one function share, and which steps and outputs make up a unit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...plan.definitions import Definition
from .buffer_views import Binding, Strided
from .calls import FxPrinter
from .formulas import Formulas
from .timeline import Event, Timeline


@dataclass
class Context:
    """What the units of one function share."""

    timeline: Timeline
    printer: FxPrinter
    formulas: Formulas
    definitions: dict[str, Definition]
    device: str
    # For each step, the expressions that the wrapper hands over, by position.
    arguments: list[dict[str, int]] = field(default_factory=list)
    results: list[dict[str, int]] = field(default_factory=list)
    # For a root, the steps that write a later value of it: the epoch, and the step.
    overwrites: dict[Any, list[tuple[int, int]]] = field(default_factory=dict)

    def position(self, point: int, variable: str) -> int:
        handed = (self.results if point % 2 else self.arguments)[point // 2]
        return handed.setdefault(variable, len(handed))

    def view(self, binding: Binding, content: str) -> Strided | None:
        """How a binding lies in a content's buffer."""
        layout = self.timeline.layout(self.timeline.binder.buffer_of(content))
        if layout is None:
            return None
        if binding.held:
            return binding.held.strided(layout, self.timeline.graph.sizevars)
        return Strided(layout.size, layout.stride, layout.offset + binding.offset)

    def bindings(self, content: str) -> list[Binding]:
        found = self.timeline.binder.by_content.get(content, [])
        return [binding for binding in found if self.view(binding, content)]


def checked_outputs(context: Context, event: Event) -> list[Binding]:
    """The values of the graph that are in memory when a step is done."""
    outputs: list[Binding] = [] if event.writes else list(_assertions(context, event))
    for content in event.writes:
        whole = [b for b in context.bindings(content) if set(b.contents) <= event.writes.keys()]
        # One binding is enough, unless others see more: a misplaced piece, another moment.
        outputs += [b for b in whole if b is whole[0] or b.offset != 0 or len(b.contents) > 1]
    return list(dict.fromkeys(outputs))


def _assertions(context: Context, event: Event) -> Iterator[Binding]:
    """A launch that only asserts has said, by returning, that its conditions hold."""
    binder = context.timeline.binder
    for output in (output for node in event.launch.nodes for output in node.get_outputs()):
        for node in (b.value.node for b in binder.by_content.get(output.get_name(), ())):
            if str(node.target).startswith("aten._assert_async"):
                condition = binder.history.seen_by(node, node.args[0])  # type: ignore[arg-type]
                device = context.printer.literal(output.node.get_device())
                holds = f"torch.tensor(True, device={device})"
                yield Binding(condition, (), suffix=".bool().all()", decode=holds, encode=())


def members(context: Context, last: Event) -> list[Event]:
    """A step, after the steps that made whatever it reads that is no value of the graph."""
    found, todo = {last.index: last}, [last]
    while todo:
        event = todo.pop()
        unbound = [content for content in event.reads if not context.bindings(content)]
        for content in (*unbound, *event.completes):
            new = [e for e in context.timeline.writers(content) if e.index not in found]
            found.update((writer.index, writer) for writer in new)
            todo += new
    return [found[index] for index in sorted(found)]
