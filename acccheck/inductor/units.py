"""Units: a step's outputs beside their slice, and the wrapper's variables that it takes."""

from __future__ import annotations

import ast
import copy
import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import recipe
from ..definitions import Definition
from ..plan import BLOCK, Output, Slice, Unit, Variable
from ..reference import rng
from ..skips import Reason, Skip
from .formulas import Formulas
from .held import Binding, Strided
from .listing import loaded
from .slicer import Cut, Slicer
from .spelling import GENERATOR, Speller
from .timeline import Event, Timeline, callee
from .values import Value


@dataclass
class Context:
    """What the units of one function share."""

    timeline: Timeline
    speller: Speller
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
                device = context.speller.literal(output.node.get_device())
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


class UnitBuilder:
    def __init__(self, context: Context, events: Sequence[Event]) -> None:
        self._context, self._timeline, self._events = context, context.timeline, events
        self._last = events[-1]
        self._variables: dict[str, Variable] = {}
        self._captured: dict[tuple[str, object], str] = {}
        self._measures: list[tuple[str, Any]] = []
        # From each content that the unit reads whole to the first step that does.
        self._readers: dict[str, Event] = {}
        for event in reversed(events):
            for content in event.reads:
                if all(writer is not event for writer in self._timeline.writers(content)):
                    self._readers[content] = event

    def build(self, outputs: Sequence[Binding]) -> Unit:
        cut = Slicer(self._timeline.binder, self._context.formulas, self._read, self._earlier).cut(
            [binding.value for binding in outputs]
        )
        self._require_calls_in(cut)
        launch = tuple(self._launch())
        whole = {value for formula in cut.formulas.values() for value in formula.by_address}
        inputs = tuple(p for value, b in cut.inputs.items() for p in self._input(b, value in whole))
        results = tuple(map(self._output, outputs))
        part = self._slice(cut, outputs)
        layouts = [n for v in self._variables.values() for n in (*v.size, *v.stride)]
        texts = [*inputs, *(line for o in results for line in (o.value, *o.store))]
        recipes = self._resolve(
            needed=[*part.symbols, *self._context.speller.symbols_in(" ".join(texts))],
            wanted=self._context.speller.symbols_in(" ".join(layouts)),
        )
        return Unit(
            steps=tuple(event.index for event in self._events),
            slice=part,
            variables=tuple(self._variables.values()),
            recipes=recipes,
            inputs=inputs,
            outputs=results,
            launch=launch,
            device=self._context.device,
            trusts=self._trusted(cut),
        )

    def _trusted(self, cut: Cut) -> tuple[int, ...]:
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

    def _require_calls_in(self, cut: Cut) -> None:
        """A call that the slice knows nothing of would pass without having been looked at."""
        replayed = {formula.node for formula in cut.formulas.values()}
        for event in self._events:
            makers = map(self._timeline.binder.maker, event.writes)
            if event.kind != "generated" and replayed.isdisjoint(makers):
                raise Skip(Reason.NO_REFERENCE, callee(event))

    def _stand_ins(self, value: Value) -> Iterator[Binding]:
        # An empty tensor stays an op of the slice, which tells the verdict what is undefined.
        if value.epoch == 0 and str(value.node.target).startswith(("aten.empty", "aten.new_empty")):
            return
        for binding in self._timeline.binder.by_value.get(value, ()):
            readable = all(self._context.view(binding, content) for content in binding.contents)
            if readable and not binding.suffix and binding.offset == 0:
                yield binding

    def _read(self, value: Value) -> Binding | None:
        read = self._readers.keys()
        return next((b for b in self._stand_ins(value) if read >= set(b.contents)), None)

    def _earlier(self, value: Value) -> Binding | None:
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
            name = self._capture(variable, point, (content, early), early=early)
            if whole_storage:
                self._variables[name] = dataclasses.replace(
                    self._variables[name], whole_storage=True
                )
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
        return template.format(*parts, n=list(map(self._context.speller.literal, binding.numbers)))

    def _viewed(self, name: str, variable: str, binding: Binding, content: str) -> str:
        spell = self._context.speller.literal
        view, layout = self._context.view(binding, content), self._timeline.layout(variable)
        assert view is not None
        size, stride, offset = (
            spell(part) for part in (list(view.size), list(view.stride), view.offset)
        )
        if (size, stride, offset) == (spell(list(layout.size)), spell(list(layout.stride)), "0"):
            return name
        return f"memory.view({name}, {size}, {stride}{'' if offset == '0' else f', {offset}'})"

    def _capture(self, variable: str, point: int, state: object, **flags: bool) -> str:
        """Takes a variable of the wrapper; a second state of it gets a name of its own."""
        if (variable, state) not in self._captured:
            name = f"{variable}_at_{point}" if variable in self._variables else variable
            position = self._context.position(point, variable)
            self._captured[variable, state] = name
            self._variables[name] = Variable(
                name, point // 2, position, bool(point % 2), **self._form(name, variable), **flags
            )
        return self._captured[variable, state]

    def _form(self, name: str, variable: str) -> dict[str, Any]:
        layout, speller = self._timeline.layout(variable), self._context.speller
        if layout is None:
            return {} if self._timeline.is_number(variable) else {"dtype": "workspace"}
        for method, numbers in (("size", layout.size), ("stride", layout.stride)):
            for dim, number in enumerate(numbers):
                self._measures.append((f"{name}.{method}({dim})", speller.expression(number)))
        return {
            "dtype": str(layout.dtype),
            "size": tuple(map(speller.literal, layout.size)),
            "stride": tuple(map(speller.literal, layout.stride)),
        }

    def _launch(self) -> Iterator[str]:
        """The wrapper's statements, and what ties those of several steps together."""
        made: dict[str, str] = {}
        for event in self._events:
            states = {variable: content for content, variable in event.reads.items()}
            for variable in event.tensors:
                yield from self._bring(event, variable, states.get(variable), made)
            for content in event.completes:
                self._capture(event.writes[content], event.before, content, fresh=True)
            statements = [_without_stream(statement) for statement in event.site.statements]
            yield from self._numbers(event, statements)
            yield from map(ast.unparse, statements)
            yield from (f"{name} = {text}" for name, text in event.picked.items())
            made.update(event.writes)

    def _bring(
        self, event: Event, variable: str, content: str | None, made: dict[str, str]
    ) -> Iterator[str]:
        if content in made:
            if made[content] != variable:
                layout, spell = self._timeline.layout(variable), self._context.speller.literal
                form = f"{spell(list(layout.size))}, {spell(list(layout.stride))}"
                yield f"{variable} = memory.view({made[content]}, {form})"
            return
        fresh = variable in event.fresh
        state = (content, False) if content else event.index
        if (name := self._capture(variable, event.before, state, fresh=fresh)) != variable:
            yield f"{variable} = {name}"
        if fresh:
            yield f"memory.poison({variable})"

    def _numbers(self, event: Event, statements: Sequence[ast.AST]) -> Iterator[str]:
        """Sizes that the wrapper works out are worked out again, so that they follow the shapes."""
        body = self._timeline.body
        for name in loaded(*statements):
            if not (body.alive(name, event.before) and self._timeline.is_number(name)):
                continue
            definition = event.site.definitions.get(name)
            if definition is not None and not self._is_symbol(name):
                yield from self._numbers(event, [definition.value])
                yield ast.unparse(definition)
            else:
                self._capture(name, event.before, None)

    def _is_symbol(self, name: str) -> bool:
        return bool(re.fullmatch(r"(s|u|zf|zuf)\d+", name)) or name in (
            self._timeline.graph.graph_inputs
        )

    def _slice(self, cut: Cut, outputs: Sequence[Binding]) -> Slice:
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
        subgraphs = _subgraphs_in(text, self._context.speller.subgraphs)
        symbols = self._context.speller.symbols_in(" ".join([text, *subgraphs]))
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

    def _resolve(self, needed: Sequence[str], wanted: Sequence[str]) -> tuple[tuple[str, str], ...]:
        """Every symbol gets the wrapper's own number if there is one, and a recipe if it can."""
        for symbol in (*needed, *wanted):
            if self._timeline.body.alive(symbol, self._last.before):
                self._capture(symbol, self._last.before, None)
        given = [name for name, variable in self._variables.items() if not variable.dtype]
        recipes = recipe.solve(self._measures, given)
        if missing := set(needed).difference(given, dict(recipes), [BLOCK]):
            raise Skip(Reason.UNRESOLVED_SCALAR, ", ".join(sorted(missing)))
        return recipes


def _subgraphs_in(text: str, known: dict[str, str]) -> tuple[str, ...]:
    names = set(re.findall(r"\w+", text))
    # A subgraph is known after those that it calls.
    for name in reversed(known):
        if name in names:
            names.update(re.findall(r"\w+", known[name]))
    return tuple(source for name, source in known.items() if name in names)


def _without_stream(statement: ast.stmt) -> ast.stmt:
    """A launch outside the wrapper goes to whatever stream is current."""
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="run")) as call):
            call = copy.copy(call)
            call.keywords = [keyword for keyword in call.keywords if keyword.arg != "stream"]
            return ast.Expr(call)
    return statement
