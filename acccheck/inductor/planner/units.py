"""Builds a unit: the outputs of one step of a wrapper, beside the slice that they should equal.

`Slicer` walks back from the values that the step wrote to the values that it read. `UnitVariables`
collects the wrapper's variables that the unit takes. `UnitBuilder` puts both into a `plan.Unit`.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch._inductor import dependencies
from torch.fx import Node

from ...base.skips import Reason, Skip
from ...graphs.graph import origin
from ...plan import BLOCK, Op, Output, Slice, Unit, Variable, recipe
from ...plan.definitions import Definition
from ...plan.slicing import called_subgraphs, drawn_values
from ...reference import rng
from ...trace.ops import HALF_TYPES, UNINITIALIZED
from .binding import Binder
from .buffer_views import Binding, Strided
from .formulas import GENERATOR, Formula, Formulas, FxPrinter, target_name
from .timeline import Timeline, WrapperStep, callee, loaded
from .values import FxValue, generated_draw, is_half, name_of, op_name
from .widths import Widths, literals_of, read_widths


@dataclass
class FunctionContext:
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


def checked_outputs(context: FunctionContext, event: WrapperStep) -> list[Binding]:
    """The values of the graph that are in memory when a step is done."""
    outputs: list[Binding] = [] if event.writes else list(_assertions(context, event))
    for content in event.writes:
        whole = [b for b in context.bindings(content) if set(b.contents) <= event.writes.keys()]
        # One binding is enough, unless others see more: a misplaced piece, another moment.
        outputs += [b for b in whole if b is whole[0] or b.offset != 0 or len(b.contents) > 1]
    return list(dict.fromkeys(outputs))


def _assertions(context: FunctionContext, event: WrapperStep) -> Iterator[Binding]:
    """A launch that only asserts has said, by returning, that its conditions hold."""
    binder = context.timeline.binder
    for output in (output for node in event.launch.nodes for output in node.get_outputs()):
        for node in (b.value.node for b in binder.by_content.get(output.get_name(), ())):
            if op_name(node) == "aten._assert_async":
                condition = binder.history.seen_by(node, node.args[0])  # type: ignore[arg-type]
                device = context.printer.literal(output.node.get_device())
                holds = f"torch.tensor(True, device={device})"
                yield Binding(condition, (), suffix=".bool().all()", decode=holds, encode=())


def members(context: FunctionContext, last: WrapperStep) -> list[WrapperStep]:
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
    """Cuts the slice of the FX graph that leads from what a unit read to what it wrote.

    `read` finds a value among those that the unit's launches read, and `earlier` among whatever
    memory held before them.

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


class UnitVariables:
    """The variables of the wrapper that a unit takes, and the statements that launch it again."""

    def __init__(self, context: FunctionContext, events: Sequence[WrapperStep]) -> None:
        self._context, self._timeline, self._events = context, context.timeline, events
        self._last = events[-1]
        self._variables: dict[str, Variable] = {}
        self._captured: dict[tuple[str, object], str] = {}
        self._measures: list[tuple[str, Any]] = []

    def taken(self) -> tuple[Variable, ...]:
        return tuple(self._variables.values())

    def keep_whole_storage(self, name: str) -> None:
        self._variables[name] = dataclasses.replace(self._variables[name], whole_storage=True)

    def take(self, variable: str, point: int, state: object, **flags: Any) -> str:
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
        layout, printer = self._timeline.layout(variable), self._context.printer
        if layout is None:
            return {} if self._timeline.is_number(variable) else {"dtype": "workspace"}
        for method, numbers in (("size", layout.size), ("stride", layout.stride)):
            for dim, number in enumerate(numbers):
                self._measures.append((f"{name}.{method}({dim})", printer.expression(number)))
        return {
            "dtype": str(layout.dtype),
            "size": tuple(map(printer.literal, layout.size)),
            "stride": tuple(map(printer.literal, layout.stride)),
        }

    def launch(self) -> Iterator[str]:
        """The wrapper's statements, and what ties those of several steps together."""
        made: dict[str, str] = {}
        for event in self._events:
            states = {variable: content for content, variable in event.reads.items()}
            for variable in event.tensors:
                yield from self._bring(event, variable, states.get(variable), made)
            for content in event.completes:
                self.take(event.writes[content], event.before, content, fresh=True)
            statements = [_without_stream(statement) for statement in event.site.statements]
            yield from self._numbers(event, statements)
            yield from map(ast.unparse, statements)
            yield from (f"{name} = {text}" for name, text in event.picked.items())
            made.update(event.writes)

    def _bring(
        self, event: WrapperStep, variable: str, content: str | None, made: dict[str, str]
    ) -> Iterator[str]:
        if content in made:
            if made[content] != variable:
                layout, spell = self._timeline.layout(variable), self._context.printer.literal
                form = f"{spell(list(layout.size))}, {spell(list(layout.stride))}"
                yield f"{variable} = memory.view({made[content]}, {form})"
            return
        fresh = variable in event.fresh
        state = (content, False) if content else event.index
        if (name := self.take(variable, event.before, state, fresh=fresh)) != variable:
            yield f"{variable} = {name}"
        if fresh:
            yield f"memory.poison({variable}, filler)"

    def _numbers(self, event: WrapperStep, statements: Sequence[ast.AST]) -> Iterator[str]:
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
                self.take(name, event.before, None)

    def _is_symbol(self, name: str) -> bool:
        return bool(re.fullmatch(r"(s|u|zf|zuf)\d+", name)) or name in (
            self._timeline.graph.graph_inputs
        )

    def recipes(self, needed: Sequence[str]) -> tuple[tuple[str, str], ...]:
        """Every symbol gets the wrapper's own number if there is one, and a recipe if it can."""
        layouts = [n for v in self._variables.values() for n in (*v.size, *v.stride)]
        for symbol in (*needed, *self._context.printer.symbols_in(" ".join(layouts))):
            if self._timeline.body.alive(symbol, self._last.before):
                self.take(symbol, self._last.before, None)
        given = [name for name, variable in self._variables.items() if not variable.dtype]
        recipes = recipe.solve(self._measures, given)
        if missing := set(needed).difference(given, dict(recipes), [BLOCK]):
            raise Skip(Reason.UNRESOLVED_SCALAR, ", ".join(sorted(missing)))
        return recipes


def _without_stream(statement: ast.stmt) -> ast.stmt:
    """A launch outside the wrapper goes to whatever stream is current."""
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="run")) as call):
            call = copy.copy(call)
            call.keywords = [keyword for keyword in call.keywords if keyword.arg != "stream"]
            return ast.Expr(call)
    return statement


def reloaded_values(
    timeline: Timeline, event: WrapperStep, cut: PendingSlice, widths: Widths
) -> tuple[str, ...] | None:
    """Names the values of a slice that its kernel stores in 16 bits and then loads again.

    The scheduler knows which buffers a launch both writes and reads. Some of those never leave the
    registers, and so are not rounded; the kernel's source tells which. The result is None if the
    kernel loads a 16-bit value that the slice lacks.
    """
    own = {output.get_name() for node in event.launch.nodes for output in node.get_outputs()}
    inputs = {content for binding in cut.inputs.values() for content in binding.contents}
    for content in event.reads.keys() - inputs:
        if _may_be_half(timeline, content) and not own | inputs >= {*timeline.parts(content)}:
            return None

    pointers: defaultdict[str, set[str]] = defaultdict(set)  # of each variable of the wrapper
    for variable, pointer in zip(event.launch.call.call_args, widths.parameters, strict=False):
        pointers[str(variable)].add(pointer)
    reloaded = {variable for variable in pointers if widths.reloads(pointers[variable])}
    unstored = {*timeline.graph.removed_buffers, *timeline.graph.inplaced_to_remove}
    read = set(_read_parts(timeline, event))

    def may_be_reloaded(content: str, variable: str) -> bool:
        if variable in reloaded or content not in read:
            return variable in reloaded
        # A part of a concat is stored through its own pointer, and loaded through the concat's.
        if widths.has_local_buffer or timeline.in_concat(content):
            return True
        return variable not in pointers and content not in unstored

    names: set[str] = set()
    unexplained = set(reloaded)
    for content in own:
        variable = timeline.variable(content, event.before)
        if not (_may_be_half(timeline, content) and may_be_reloaded(content, variable)):
            continue
        bindings = timeline.binder.by_content.get(content, ())
        held = {binding.value for binding in bindings}
        values = [v for v in (*cut.inputs, *cut.formulas) if v._replace(inlined=False) in held]
        if not values or any(binding.suffix or binding.is_partial for binding in bindings):
            return None
        names.update(cut.name(value) for value in values if value in cut.formulas)
        unexplained.discard(variable)
    return None if unexplained else tuple(sorted(names))


def _read_parts(timeline: Timeline, event: WrapperStep) -> Iterator[str]:
    for node in event.launch.nodes:
        for read in node.read_writes.reads:
            if not isinstance(read, dependencies.WeakDep):
                yield from timeline.parts(read.name)


def _may_be_half(timeline: Timeline, content: str) -> bool:
    layout = timeline.layout(timeline.binder.buffer_of(content))
    return layout is None or layout.dtype in HALF_TYPES


class UnitBuilder:
    """Makes the `Unit` of one launch, or of the few that it takes to reach a value of the graph.

    `build` raises `Skip` if the graph offers no reference for them.
    """

    def __init__(self, context: FunctionContext, events: Sequence[WrapperStep]) -> None:
        self._context, self._timeline, self._events = context, context.timeline, events
        self._last = events[-1]
        self._variables = UnitVariables(context, events)
        self._slicer = Slicer(self._timeline.binder, context.formulas, self._read, self._earlier)
        # From each content that the unit reads whole to the first step that does.
        self._readers: dict[str, WrapperStep] = {}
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
        if value.epoch == 0 and op_name(value.node).removeprefix("aten.") in UNINITIALIZED:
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

    def _is_stale(self, binding: Binding, reader: WrapperStep) -> bool:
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
