"""From a finished wrapper to its plan."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.virtualized import V

from ...base.guard import swallowed
from ...base.skips import Reason
from ...plan import Function, Kernel, LaunchStep, Unit
from ...plan.definitions import Definition
from .binding import Binder
from .calls import FxPrinter
from .codegen_log import Launch
from .context import Context, checked_outputs, members
from .effect_calls import hand_over
from .formulas import Formulas
from .listing import Body
from .timeline import Event, Timeline, callee
from .units import UnitBuilder


class Planner:
    """Plans the functions of one wrapper, and collects the kernels that they launch."""

    def __init__(self, launches: Sequence[Launch], definitions: dict[str, Definition]) -> None:
        self.kernels: dict[Kernel, int] = {}
        self._launches, self._definitions = launches, definitions

    def function(self, body: Body, binder: Binder) -> Function:
        with V.set_graph_handler(binder.graph):
            context = self._context(body, binder)
            events = context.timeline.events
            on = functools.cache(functools.partial(_on_device, context))
            units = [unit for e in events if (unit := _unit(on(_device_of(e)), e))]
            covered = _covered(context, units)
            ends = {unit.steps[-1] for unit in units}
            steps = [
                self._step(context, e, _skip(context, e, covered[e.index], e.index in ends))
                for e in events
            ]
        return Function(tuple(steps), tuple(units))

    def _context(self, body: Body, binder: Binder) -> Context:
        timeline, device = Timeline(body, self._launches, binder), _main_device(binder.graph)
        printer = FxPrinter(binder.graph.module, device, binder.graph.sizevars)
        formulas = Formulas(binder, printer)
        context = Context(timeline, printer, formulas, self._definitions, str(device))
        for event in timeline.events:
            context.arguments.append({name: i for i, name in enumerate(event.tensors)})
            context.results.append({name: i for i, name in enumerate(_results(timeline, event))})
            for content in event.writes:
                for binding in binder.by_content.get(content, ()):
                    root, epoch = binder.history.root(binding.value.node), binding.value.epoch
                    context.overwrites.setdefault(root, []).append((epoch, event.index))
        return context

    def _step(self, context: Context, event: Event, skip: str) -> LaunchStep:
        timeline = context.timeline
        arguments, results = context.arguments[event.index], context.results[event.index]
        # A loop may overwrite what it carries, and nobody tells what is in a workspace.
        updated = [
            name
            for name in event.tensors
            if name not in event.fresh
            if (
                name in event.touched or timeline.layout(name) is None or event.site.is_control_flow
            )
        ]
        effect: dict[str, Any] = {}
        if handed := hand_over(timeline, event, self._function_name(event)):
            effect = {"effect": handed.name, "call": context.position(event.before, handed.call)}
            effect["origin"] = handed.origin
            if handed.result:
                effect["returns"] = context.position(event.after, handed.result)
        return LaunchStep(
            kernel=self._kernel(event),
            arguments=tuple(arguments),
            results=tuple((name, event.picked.get(name, name)) for name in results),
            fresh=tuple(sorted(arguments[name] for name in event.fresh)),
            updated=tuple(arguments[name] for name in updated),
            reads=tuple(
                (arguments[name], content, timeline.last_read[content])
                for content, name in event.reads.items()
                if event.kind == "generated" or timeline.writers(content)
                if all(writer is not event for writer in timeline.writers(content))
                if not timeline.in_concat(content)
            ),
            makes=tuple(
                (results[name], content, timeline.last_read[content])
                for content, name in event.writes.items()
                if event.kind == "generated" and name in results
                if content in timeline.last_read and not timeline.in_concat(content)
            ),
            skip=skip,
            **effect,
        )

    def _function_name(self, event: Event) -> str:
        """Of a user's Triton kernel, as the user wrote it. The wrapper adds a number."""
        return callee(event).rpartition("_")[0] if event.kind == "user" else ""

    def _kernel(self, event: Event) -> int | None:
        if event.kind == "nested":
            return None
        name = callee(event)
        if event.launch.call is None:
            kernel = Kernel(name, name, "extern")
        else:
            unknown = Definition("triton" if event.launch.call.triton else "cpp", name)
            definition = self._definitions.get(name, unknown)
            identity = f"{name}-{digest(definition.body)}"
            kernel = Kernel(name, identity, definition.backend, user=event.kind == "user")
        return self.kernels.setdefault(kernel, len(self.kernels))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def _unit(context: Context, event: Event) -> Unit | None:
    steps: tuple[int, ...] = (event.index,)
    try:
        if event.kind == "nested" or not (outputs := checked_outputs(context, event)):
            return None
        events = members(context, event)
        steps = tuple(member.index for member in events)
        if any(member.kind == "nested" for member in events):
            return Unit(steps, skip=Reason.SIDE_EFFECTS.text("a loop or branch"))
        return UnitBuilder(context, events).build(outputs)
    except Exception as error:
        return Unit(steps, skip=swallowed(f"planning step {event.index}", error).text)


def _results(timeline: Timeline, event: Event) -> list[str]:
    names = event.writes.values() if event.kind != "nested" else ()
    return [name for name in names if name in event.picked or timeline.available(name, event.after)]


def _covered(context: Context, units: Sequence[Unit]) -> list[set[str]]:
    """For each step, the contents that it writes and some unit answers for."""
    events = context.timeline.events
    covered: list[set[str]] = [set() for _ in events]
    for unit in units:
        last = events[unit.steps[-1]]
        covered[last.index].update(content for content in last.writes if context.bindings(content))
        reads = [content for step in unit.steps for content in events[step].reads]
        for content in (*reads, *last.completes):
            for writer in context.timeline.writers(content):
                if writer.index in unit.steps:
                    covered[writer.index].update(context.timeline.parts(content))
    return covered


def _skip(context: Context, event: Event, covered: set[str], ends_unit: bool) -> str:
    """A step passes only if every output that anything uses was compared."""
    timeline = context.timeline
    returned = timeline.body.returned
    loose = [
        content
        for content, name in event.writes.items()
        if content not in covered
        and (content in timeline.last_read or name in returned or timeline.in_concat(content))
    ]
    if (covered or ends_unit) and not loose:
        return ""
    return Reason.UNBOUND.text() if event.writes else Reason.SIDE_EFFECTS.text("it has no output")


def _device_of(event: Event) -> torch.device | None:
    """None for a library call, which may be a copy from one device to another."""
    nodes = event.launch.nodes if event.kind == "generated" else ()
    return next((node.get_device() for node in nodes), None)


def _on_device(context: Context, device: torch.device | None) -> Context:
    """The context for the kernels of one device, which their slices then call `DEVICE`."""
    if device is None or str(device) == context.device:
        return context
    binder = context.timeline.binder
    printer = FxPrinter(binder.graph.module, device, binder.graph.sizevars)
    return dataclasses.replace(
        context, printer=printer, formulas=Formulas(binder, printer), device=str(device)
    )


def _main_device(graph: Any) -> torch.device:
    devices = (buffer.get_device() for buffer in graph.buffers)
    return next((d for d in devices if d and d.type not in ("cpu", "meta")), torch.device("cpu"))
