"""Units: a step's outputs beside the slice that they should equal."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from ...base.skips import Reason, Skip
from ...plan import BLOCK, Output, Slice, Unit
from ...plan.slicing import called_subgraphs, drawn_values
from ...reference import rng
from .buffer_views import Binding
from .calls import GENERATOR
from .context import Context
from .reloads import reloaded_values
from .slicer import PendingSlice, Slicer
from .timeline import Event, callee
from .values import FxValue, is_half
from .variables import Variables
from .widths import literals_of, read_widths


class UnitBuilder:
    def __init__(self, context: Context, events: Sequence[Event]) -> None:
        self._context, self._timeline, self._events = context, context.timeline, events
        self._last = events[-1]
        self._variables = Variables(context, events)
        self._slicer = Slicer(self._timeline.binder, context.formulas, self._read, self._earlier)
        # From each content that the unit reads whole to the first step that does.
        self._readers: dict[str, Event] = {}
        for event in reversed(events):
            for content in event.reads:
                if all(writer is not event for writer in self._timeline.writers(content)):
                    self._readers[content] = event

    def build(self, outputs: Sequence[Binding]) -> Unit:
        cut = self._slicer.cut([binding.value for binding in outputs])
        self._require_calls_in(cut)
        launch = tuple(self._variables.launch())
        whole = {value for formula in cut.formulas.values() for value in formula.by_address}
        inputs = tuple(p for value, b in cut.inputs.items() for p in self._input(b, value in whole))
        results = tuple(map(self._output, outputs))
        part = self._slice(cut, outputs)
        texts = [*inputs, *(line for o in results for line in (o.value, *o.store))]
        symbols = self._context.printer.symbols_in(" ".join(texts))
        recipes = self._variables.recipes([*part.symbols, *symbols])
        unit = Unit(
            steps=tuple(event.index for event in self._events),
            slice=part,
            variables=self._variables.taken(),
            recipes=recipes,
            inputs=inputs,
            outputs=results,
            launch=launch,
            device=self._context.device,
            trusts=self._trusted(cut),
        )
        return self._with_roundings(unit, cut)

    def _with_roundings(self, unit: Unit, cut: PendingSlice) -> Unit:
        """Adds what the kernel's source says of its 16-bit roundings, if it leaves no doubt."""
        definition = self._context.definitions.get(callee(self._last))
        if len(self._events) > 1 or self._last.kind != "generated" or definition is None:
            return unit
        if drawn_values(unit.slice.ops):
            unit = dataclasses.replace(unit, literals=literals_of(definition))
        if not any(is_half(value) for value in (*cut.inputs, *cut.formulas)):
            return unit  # there is nothing to gain
        if (widths := read_widths(definition)) is None or self._slicer.may_recompute(cut):
            return unit
        if (reloaded := reloaded_values(self._timeline, self._last, cut, widths)) is None:
            return unit
        return dataclasses.replace(
            unit, in_float32=True, literals=widths.literals, reloaded=reloaded
        )

    def _trusted(self, cut: PendingSlice) -> tuple[int, ...]:
        """The second pass of a variance reads the first's mean, though they are one op."""
        used = {content for binding in cut.inputs.values() for content in binding.contents}
        replayed = {formula.node for formula in cut.formulas.values()}
        trusted: set[int] = set()
        todo = list(self._readers.keys() - used)
        while todo:
            for event in self._timeline.writers(todo.pop()):
                if event.index not in trusted:
                    trusted.add(event.index)
                    todo += (c for c in event.reads if self._timeline.binder.maker(c) in replayed)
        return tuple(sorted(trusted))

    def _require_calls_in(self, cut: PendingSlice) -> None:
        """A call that the slice knows nothing of would pass without having been looked at."""
        replayed = {formula.node for formula in cut.formulas.values()}
        for event in self._events:
            makers = map(self._timeline.binder.maker, event.writes)
            if event.kind != "generated" and replayed.isdisjoint(makers):
                raise Skip(Reason.NO_REFERENCE, callee(event))

    def _stand_ins(self, value: FxValue) -> Iterator[Binding]:
        # An empty tensor stays an op of the slice, which tells the verdict what is undefined.
        if value.epoch == 0 and str(value.node.target).startswith(("aten.empty", "aten.new_empty")):
            return
        for binding in self._timeline.binder.by_value.get(value, ()):
            readable = all(self._context.view(binding, content) for content in binding.contents)
            if readable and not binding.suffix and binding.offset == 0:
                yield binding

    def _read(self, value: FxValue) -> Binding | None:
        read = self._readers.keys()
        return next((b for b in self._stand_ins(value) if read >= set(b.contents)), None)

    def _earlier(self, value: FxValue) -> Binding | None:
        for binding in self._stand_ins(value):
            if all(self._birth(content) is not None for content in binding.contents):
                return binding
        return None

    def _birth(self, content: str) -> int | None:
        """The first point at which a content can be had, if that is before the unit ends."""
        timeline = self._timeline
        if not (writers := timeline.writers(content)):
            unchanged = timeline.binder.buffer_of(content) == content
            return 0 if unchanged and timeline.available(timeline.variable(content, 0), 0) else None
        writer = max(writers, key=lambda event: event.index)
        variable = timeline.variable(content, writer.after)
        there = variable in writer.picked or timeline.available(variable, writer.after)
        return writer.after if there and writer.index < self._last.index else None

    def _input(self, binding: Binding, whole_storage: bool) -> Iterator[str]:
        for content in binding.contents:
            reader, birth = self._readers.get(content), self._birth(content)
            early = reader is None or (birth is not None and self._is_stale(binding, reader))
            point = birth if early else reader.before  # type: ignore[union-attr]
            assert point is not None
            variable = self._timeline.variable(content, point)
            name = self._variables.take(variable, point, (content, early), early=early)
            if whole_storage:
                self._variables.keep_whole_storage(name)
            yield self._viewed(name, variable, binding, content)

    def _is_stale(self, binding: Binding, reader: Event) -> bool:
        """Whether a later value of the same tensor is written before this one is read."""
        node, epoch, _ = binding.value
        overwrites = self._context.overwrites.get(self._timeline.binder.history.root(node), ())
        return any(later > epoch and step < reader.index for later, step in overwrites)

    def _output(self, binding: Binding) -> Output:
        variables = [self._last.writes[content] for content in binding.contents]
        parts = [
            self._viewed(variable, variable, binding, content)
            for variable, content in zip(variables, binding.contents, strict=True)
        ]
        store = (
            f"{part}.copy_({self._format(encode, binding, parts)})"
            for part, encode in zip(parts, binding.encode, strict=True)
            if encode
        )
        return Output(self._format(binding.decode, binding, parts), tuple(store))

    def _format(self, template: str, binding: Binding, parts: Sequence[str]) -> str:
        return template.format(*parts, n=list(map(self._context.printer.literal, binding.numbers)))

    def _viewed(self, name: str, variable: str, binding: Binding, content: str) -> str:
        spell = self._context.printer.literal
        view, layout = self._context.view(binding, content), self._timeline.layout(variable)
        assert view is not None
        size, stride, offset = (
            spell(part) for part in (list(view.size), list(view.stride), view.offset)
        )
        if (size, stride, offset) == (spell(list(layout.size)), spell(list(layout.stride)), "0"):
            return name
        return f"memory.view({name}, {size}, {stride}{'' if offset == '0' else f', {offset}'})"

    def _slice(self, cut: PendingSlice, outputs: Sequence[Binding]) -> Slice:
        inputs, ops, names = [], [], []
        for value, binding in cut.inputs.items():
            parts = [cut.name(value)]
            if binding.is_partial:
                # Finishing a reduction rounds, so it must be where the verdict sees it.
                parts = [f"{cut.name(value)}_part{i}" for i in range(len(binding.contents))]
                ops.append(cut.op(value, self._format(binding.decode, binding, parts), parts))
            inputs += parts
        ops += cut.ops()
        for index, binding in enumerate(outputs):
            name = cut.name(binding.value)
            # A copy does no op of the graph, but it still has a place in the user's code.
            if binding.suffix or name in inputs:
                op, name = (
                    cut.op(binding.value, name + binding.suffix, [name]),
                    f"{name}_out{index}",
                )
                ops.append(dataclasses.replace(op, name=name))
            names.append(name)
        if any(GENERATOR in op.call for op in ops):
            keywords = self._generator()
            ops = [dataclasses.replace(op, call=op.call.replace(GENERATOR, keywords)) for op in ops]
        text = " ".join(op.call for op in ops)
        subgraphs = called_subgraphs(ops, self._context.printer.subgraphs.values())
        symbols = self._context.printer.symbols_in(" ".join([text, *subgraphs]))
        return Slice(
            inputs=tuple(inputs),
            symbols=(*symbols, BLOCK) if f"block={BLOCK}" in text else tuple(symbols),
            ops=tuple(ops),
            outputs=tuple(names),
            subgraphs=subgraphs,
        )

    def _generator(self) -> str:
        found = {
            rng.generator_for(definition.backend, definition.source)
            for event in self._events
            if (definition := self._context.definitions.get(callee(event)))
        } - {None}
        if len(found) != 1:
            raise Skip(Reason.UNKNOWN_RNG)
        (generator,) = found
        if not rng.needs_block(generator):  # type: ignore[arg-type]
            return f"generator={generator!r}"
        if len(self._events) > 1:
            raise Skip(Reason.UNKNOWN_RNG, "it depends on the block sizes of several launches")
        return f"generator={generator!r}, block={BLOCK}"
