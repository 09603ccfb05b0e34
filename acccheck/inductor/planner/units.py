"""Builds a unit: the outputs of one step of a wrapper, beside the slice that they should equal.

`Slicer` walks back from the values that the step wrote to the values that it read. `UnitVariables`
collects the wrapper's variables that the unit takes. `UnitBuilder` puts both into a `plan.Unit`.
"""

from __future__ import annotations

import ast
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from ...base.guard import swallowed
from ...base.skips import Reason, Skip
from ...graphs.graph import origin
from ...plan import BLOCK, Op, Output, Slice, Unit, Variable
from ...plan.slicing import called_subgraphs, drawn_values
from ...reference import rng
from ...trace.ops import HALF_TYPES, UNINITIALIZED
from .binding import Binding
from .formulas import GENERATOR, Formula, Formulas, FxPrinter, target_name
from .recipes import solve_sizes
from .timeline import Timeline, WrapperStep, variables_in
from .values import FxValue, generated_draw, op_name
from .widths import Widths, literals_of, read_widths


def plan_unit(timeline: Timeline, formulas: Formulas, last: WrapperStep) -> Unit | None:
    """The unit that ends with this step. None if the step leaves no value of the graph."""
    steps = [last]
    try:
        if last.kind == "nested" or not (outputs := _outputs(timeline, formulas.printer, last)):
            return None
        steps = _members(timeline, last)
        if any(step.kind == "nested" for step in steps):
            raise Skip(Reason.SIDE_EFFECTS, "a loop or branch")
        return UnitBuilder(timeline, formulas, steps).build(outputs)
    except Exception as error:
        reason = swallowed(f"planning step {last.index}", error)
        return Unit(tuple(step.index for step in steps), skip=reason.text)


def _outputs(timeline: Timeline, printer: FxPrinter, step: WrapperStep) -> list[Binding]:
    """The values of the graph that are in memory when a step is done."""
    outputs = [] if step.writes else list(_assertions(timeline, printer, step))
    for content in step.writes:
        whole = [b for b in timeline.bindings(content) if set(b.contents) <= step.writes.keys()]
        # One binding is enough, unless others see more: a misplaced piece, another moment.
        outputs += [b for b in whole if b is whole[0] or b.offset != 0 or len(b.contents) > 1]
    return list(dict.fromkeys(outputs))


def _assertions(timeline: Timeline, printer: FxPrinter, step: WrapperStep) -> Iterator[Binding]:
    """A launch that only asserts has said, by returning, that its conditions hold."""
    for content in step.outputs:
        for node in (binding.value.node for binding in timeline.binder.by_content[content]):
            if op_name(node) == "aten._assert_async":
                condition = timeline.binder.history.first_argument(node)
                device = printer.literal(timeline.buffer(content).get_device())
                holds = f"torch.tensor(True, device={device})"
                yield Binding(condition, (), suffix=".bool().all()", decode=holds, encode=())


def _members(timeline: Timeline, last: WrapperStep) -> list[WrapperStep]:
    """A step, after the steps that made whatever it reads that is no value of the graph."""
    members = [last]
    for step in members:  # the list grows meanwhile
        unbound = [content for content in step.reads if not timeline.bindings(content)]
        for content in (*unbound, *step.completes):
            members += set(timeline.writers(content)).difference(members)
    return sorted(members, key=lambda step: step.index)


def _depth_first(
    starts: Iterable[FxValue], visit: Callable[[FxValue], Iterator[FxValue]], done: Container[Any]
) -> None:
    """Recursion without Python's stack, since a chain of fused ops can be thousands long.

    `visit` is a generator. It yields a value to have that visited first, unless it is in `done`.
    """
    stack = [iter(starts)]
    while stack:
        if (value := next(stack[-1], None)) is None:
            stack.pop()
        elif value not in done:
            stack.append(visit(value))


class Slicer:
    """Cuts the slice of the FX graph that leads from what a unit read to what it wrote.

    The reference starts from what the launch really read, so that blame stays local. Where that
    is not enough, the kernel has dropped a dependency, rightly (`x * 0`) or not, and the nearest
    value that was in memory is brought along.
    """

    def __init__(self, timeline: Timeline, formulas: Formulas, steps: list[WrapperStep]) -> None:
        self._timeline, self._binder, self._formulas = timeline, timeline.binder, formulas
        self._last = steps[-1]
        # From each content that the unit reads whole to the first step that does.
        self.readers: dict[str, WrapperStep] = {}
        for step in reversed(steps):
            self.readers.update((c, step) for c in step.reads if step not in timeline.writers(c))
        self.values: set[FxValue] = set()  # all those of the slice: its inputs and what it computes
        self.inputs: dict[FxValue, Binding] = {}
        self.computed: dict[FxValue, Formula] = {}  # in order of evaluation
        self._follows: dict[FxValue, bool] = {}  # whether a value follows from what the unit reads

    def cut(self, outputs: Iterable[FxValue]) -> None:
        _depth_first(outputs, self._include, self.values)

    def is_recomputable(self, value: FxValue) -> bool:
        """Whether the unit reads all that it takes for a kernel to compute this value afresh."""
        if self._formulas.is_opaque(value) or (formula := self._formulas.of(value)).skip:
            return False
        return all(map(self._follows_from_reads, formula.needs))

    def _include(self, value: FxValue) -> Iterator[FxValue]:
        self.values.add(value)
        if not value.inlined and (binding := self._in_memory(value)):
            self.inputs[value] = binding
            return
        if (formula := self._formulas.of(value._replace(inlined=False))).skip:
            raise Skip(formula.skip)
        is_view = self._binder.history.base(value.node) is not None
        needs = [
            need._replace(inlined=value.inlined if is_view else self._inlines(formula.node, need))
            for need in formula.needs
        ]
        yield from needs
        self.computed[value] = replace(formula, needs=needs)

    def _in_memory(self, value: FxValue) -> Binding | None:
        if binding := self._read(value):
            return binding
        return None if self._follows_from_reads(value) else self._earlier(value)

    def _inlines(self, user: Node, need: FxValue) -> bool:
        """Whether `user` was lowered before its argument got the buffer that the unit reads.

        It then has the argument unrounded, while later users have it as it was stored.
        """
        history = self._binder.history
        root = FxValue(history.root(need.node), need.epoch)
        binding = self._read(root)
        if need.epoch or binding is None or (need != root and self._read(need)):
            return False
        maker = self._binder.makers.get(binding.contents[0])
        return maker is not None and history.precedes(user, maker) and self.is_recomputable(root)

    def _follows_from_reads(self, value: FxValue) -> bool:
        _depth_first([value], self._trace_to_reads, self._follows)
        return self._follows[value]

    def _trace_to_reads(self, value: FxValue) -> Iterator[FxValue]:
        self._follows[value] = self._read(value) is not None
        if self._follows[value] or (self._formulas.is_opaque(value) and self._earlier(value)):
            return
        if (formula := self._formulas.of(value)).skip:
            return
        for need in formula.needs:
            yield need
            if not self._follows[need]:
                return
        self._follows[value] = True

    def _read(self, value: FxValue) -> Binding | None:
        """Finds a value among those that the unit's launches read."""
        return self._stand_in(value, self.readers.__contains__)

    def _earlier(self, value: FxValue) -> Binding | None:
        """Finds a value among whatever memory held before the unit's last launch."""
        return self._stand_in(value, lambda c: self._timeline.birth(c) <= self._last.before)

    def _stand_in(self, value: FxValue, can_be_had: Callable[[str], bool]) -> Binding | None:
        # An empty tensor stays an op of the slice, which tells the verdict what is undefined.
        if value.epoch == 0 and op_name(value.node).removeprefix("aten.") in UNINITIALIZED:
            return None
        for binding in self._binder.by_value[value]:
            readable = (can_be_had(c) and self._timeline.view(binding, c) for c in binding.contents)
            if not binding.suffix and binding.offset == 0 and all(readable):
                return binding
        return None


class UnitVariables:
    """The variables of the wrapper that a unit takes, and the statements that launch it again."""

    def __init__(self, timeline: Timeline, printer: FxPrinter) -> None:
        self._timeline, self._printer = timeline, printer
        self.taken: dict[str, Variable] = {}
        self._names: dict[tuple[str, object], str] = {}  # of each state of a wrapper's variable
        self._measures: list[tuple[str, Any]] = []

    def take(self, variable: str, point: int, state: object = None, **fields: Any) -> str:
        """Takes a variable of the wrapper; a second state of it gets a name of its own."""
        if (variable, state) in self._names:
            return self._names[variable, state]
        name = f"{variable}_at_{point}" if variable in self.taken else variable
        if (layout := self._timeline.layout(variable)) is not None:
            fields["dtype"] = str(layout.dtype)
            for method, numbers in (("size", layout.size), ("stride", layout.stride)):
                fields[method] = tuple(map(self._printer.literal, numbers))
                for dim, number in enumerate(map(self._printer.expression, numbers)):
                    self._measures.append((f"{name}.{method}({dim})", number))
        elif not self._timeline.is_number(variable):
            fields["dtype"] = "workspace"
        position = self._timeline.position(point, variable)
        self.taken[name] = Variable(name, point // 2, position, bool(point % 2), **fields)
        self._names[variable, state] = name
        return name

    def launch(self, steps: Sequence[WrapperStep]) -> Iterator[str]:
        """The wrapper's statements, and what ties those of several steps together."""
        made: dict[str, str] = {}
        for step in steps:
            contents = {variable: content for content, variable in step.reads.items()}
            for variable in step.tensors:
                yield from self._bring(step, variable, contents.get(variable), made)
            for content in step.completes:
                self.take(step.writes[content], step.before, content, fresh=True)
            statements = [_without_stream(statement) for statement in step.statements]
            yield from self._numbers(step, statements)
            yield from map(ast.unparse, statements)
            yield from (f"{name} = {text}" for name, text in step.picked.items())
            made.update(step.writes)

    def _bring(
        self, step: WrapperStep, variable: str, content: str | None, made: dict[str, str]
    ) -> Iterator[str]:
        if content not in made:
            fresh, state = variable in step.fresh, (content, False) if content else step.index
            if (name := self.take(variable, step.before, state, fresh=fresh)) != variable:
                yield f"{variable} = {name}"
            if fresh:
                yield f"memory.poison({variable}, filler)"
        elif made[content] != variable:
            layout = self._timeline.layout(variable)
            size, stride = map(self._printer.literal, (layout.size, layout.stride))
            yield f"{variable} = memory.view({made[content]}, {size}, {stride})"

    def _numbers(self, step: WrapperStep, statements: Sequence[ast.stmt]) -> Iterator[str]:
        """Sizes that the wrapper works out are worked out again, so that they follow the shapes."""
        body, graph_inputs = self._timeline.body, self._timeline.graph.graph_inputs
        for name in filter(self._timeline.is_number, variables_in(*statements)):
            if not body.alive(name, step.before):
                continue
            is_symbol = re.fullmatch(r"(s|u|zf|zuf)\d+", name) or name in graph_inputs
            if not is_symbol and (assignment := body.assignment(name, statements[-1])):
                yield from self._numbers(step, [assignment])
                yield ast.unparse(assignment)
            else:
                self.take(name, step.before)

    def recipes(self, needed: Sequence[str], point: int) -> tuple[tuple[str, str], ...]:
        """Every symbol gets the wrapper's own number if there is one, and a recipe if it can."""
        layouts = [n for variable in self.taken.values() for n in variable.size + variable.stride]
        for symbol in (*needed, *self._printer.symbols_in(*layouts)):
            if self._timeline.body.alive(symbol, point):
                self.take(symbol, point)
        given = [name for name, variable in self.taken.items() if not variable.dtype]
        recipes = solve_sizes(self._measures, given)
        if missing := set(needed).difference(given, dict(recipes), [BLOCK]):
            raise Skip(Reason.UNRESOLVED_SCALAR, ", ".join(sorted(missing)))
        return recipes


def _without_stream(statement: ast.stmt) -> ast.stmt:
    """A launch outside the wrapper goes to whatever stream is current."""
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="run")) as call):
            keywords = [keyword for keyword in call.keywords if keyword.arg != "stream"]
            return ast.copy_location(ast.Expr(ast.Call(call.func, call.args, keywords)), statement)
    return statement


class UnitBuilder:
    """Makes the `Unit` of one launch, or of the few that it takes to reach a value of the graph.

    `build` raises `Skip` if the graph offers no reference for them.
    """

    def __init__(self, timeline: Timeline, formulas: Formulas, steps: list[WrapperStep]) -> None:
        self._timeline, self._printer = timeline, formulas.printer
        self._steps, self._last = steps, steps[-1]
        self._variables = UnitVariables(timeline, formulas.printer)
        self._slicer = Slicer(timeline, formulas, steps)

    def build(self, outputs: Sequence[Binding]) -> Unit:
        self._slicer.cut(binding.value for binding in outputs)
        replayed = {formula.node for formula in self._slicer.computed.values()}
        for step in self._steps:
            # A call that the slice knows nothing of would pass without having been looked at.
            makers = map(self._timeline.binder.makers.get, step.writes)
            if step.kind != "generated" and replayed.isdisjoint(makers):
                raise Skip(Reason.NO_REFERENCE, step.callee)
        launch = tuple(self._variables.launch(self._steps))
        inputs = tuple(self._inputs())
        results = tuple(map(self._output, outputs))
        part = self._slice(outputs)
        texts = [line for result in results for line in (result.value, *result.store)]
        symbols = [*part.symbols, *self._printer.symbols_in(*inputs, *texts)]
        recipes = self._variables.recipes(symbols, self._last.before)
        used = {content for binding in self._slicer.inputs.values() for content in binding.contents}
        unit = Unit(
            steps=tuple(step.index for step in self._steps),
            slice=part,
            variables=tuple(self._variables.taken.values()),
            recipes=recipes,
            inputs=inputs,
            outputs=results,
            launch=launch,
            device=str(self._printer.device),
            trusts=self._trusted(used, replayed),
        )
        return self._with_roundings(unit, used)

    def _inputs(self) -> Iterator[str]:
        """Takes the slice's inputs from the wrapper, and gives an expression for each."""
        timeline, slicer, taken = self._timeline, self._slicer, self._variables.taken
        by_address = {value for formula in slicer.computed.values() for value in formula.by_address}
        for value, binding in slicer.inputs.items():
            for content in binding.contents:
                # It is taken at its birth, unless a launch reads it before it is overwritten.
                point, reader, early = timeline.birth(content), slicer.readers.get(content), True
                if reader and (point > self._last.before or not timeline.is_stale(value, reader)):
                    point, early = reader.before, False
                variable = timeline.variable(content, point)
                name = self._variables.take(variable, point, (content, early), early=early)
                if value in by_address:
                    taken[name] = replace(taken[name], whole_storage=True)
                yield self._viewed(name, variable, binding, content)

    def _output(self, binding: Binding) -> Output:
        writes = self._last.writes
        parts = [self._viewed(writes[c], writes[c], binding, c) for c in binding.contents]
        encoded = zip(parts, binding.encode, strict=True)
        store = (f"{part}.copy_({self._fill(e, binding, parts)})" for part, e in encoded if e)
        return Output(self._fill(binding.decode, binding, parts), tuple(store))

    def _fill(self, template: str, binding: Binding, parts: Sequence[str]) -> str:
        return template.format(*parts, n=list(map(self._printer.literal, binding.numbers)))

    def _viewed(self, name: str, variable: str, binding: Binding, content: str) -> str:
        """An expression for a binding's value, where `name` holds the wrapper's `variable`."""
        spell, layout = self._printer.literal, self._timeline.layout(variable)
        size, stride, offset = map(spell, self._timeline.view(binding, content) or ())
        if (size, stride, offset) == (spell(layout.size), spell(layout.stride), "0"):
            return name
        return f"memory.view({name}, {size}, {stride}{'' if offset == '0' else f', {offset}'})"

    def _slice(self, outputs: Sequence[Binding]) -> Slice:
        inputs, ops, names = [], [], []
        for value, binding in self._slicer.inputs.items():
            parts = [value.name]
            if binding.is_partial:
                # Finishing a reduction rounds, so it must be where the verdict sees it.
                parts = [f"{value.name}_part{i}" for i in range(len(binding.contents))]
                ops.append(self._op(value, self._fill(binding.decode, binding, parts), parts))
            inputs += parts
        for value, formula in self._slicer.computed.items():
            ops.append(self._op(value, formula.call(), [need.name for need in formula.needs]))
        for index, binding in enumerate(outputs):
            name = binding.value.name
            # A copy does no op of the graph, but it still has a place in the user's code.
            if binding.suffix or name in inputs:
                op = self._op(binding.value, name + binding.suffix, [name])
                name += f"_out{index}"
                ops.append(replace(op, name=name))
            names.append(name)
        subgraphs = called_subgraphs(ops, self._printer.subgraphs.values())
        symbols = self._printer.symbols_in(*(op.call for op in ops), *subgraphs)
        if any(GENERATOR in op.call for op in ops):
            keywords = f"generator={(generator := self._generator())!r}"
            if rng.needs_block(generator):
                keywords, symbols = f"{keywords}, block={BLOCK}", [*symbols, BLOCK]
            ops = [replace(op, call=op.call.replace(GENERATOR, keywords)) for op in ops]
        return Slice(tuple(inputs), tuple(symbols), tuple(ops), tuple(names), subgraphs)

    def _op(self, value: FxValue, call: str, uses: Iterable[str]) -> Op:
        formula = self._slicer.computed.get(value)
        node: Any = formula.node if formula else value.node
        # Fetching an item of a tuple is plumbing, unless it is all that is left of the op.
        if node.target is operator.getitem and not formula:
            node = node.args[0]
        target = "" if node.target is operator.getitem else target_name(node)
        place = (*origin(node), *generated_draw(node))
        return Op(value.name, call, target, tuple(dict.fromkeys(uses)), *place)

    def _generator(self) -> str:
        """Which one the kernels' sources draw their random numbers from."""
        definitions = (step.definition for step in self._steps if step.definition)
        found = {name for d in definitions if (name := rng.generator_for(d.backend, d.source))}
        if len(found) != 1:
            raise Skip(Reason.UNKNOWN_RNG)
        if rng.needs_block(generator := found.pop()) and len(self._steps) > 1:
            raise Skip(Reason.UNKNOWN_RNG, "it depends on the block sizes of several launches")
        return generator

    def _trusted(self, used: set[str], replayed: set[Node]) -> tuple[int, ...]:
        """The steps behind what the unit reads, but has not `used` as an input of its slice.

        The second pass of a variance reads the first's mean, though they are one op.
        """
        trusted: set[int] = set()
        todo, makers = list(self._slicer.readers.keys() - used), self._timeline.binder.makers
        while todo:
            for step in self._timeline.writers(todo.pop()):
                if step.index not in trusted:
                    trusted.add(step.index)
                    todo += (content for content in step.reads if makers.get(content) in replayed)
        return tuple(sorted(trusted))

    def _with_roundings(self, unit: Unit, used: set[str]) -> Unit:
        """Adds what the kernel's source says of its 16-bit roundings, if it leaves no doubt."""
        definition, slicer = self._last.definition, self._slicer
        if len(self._steps) > 1 or self._last.kind != "generated" or definition is None:
            return unit
        if drawn_values(unit.slice.ops):
            unit = replace(unit, literals=literals_of(definition))
        halves = [value for value in slicer.values if value.is_half]
        widths = read_widths(definition) if halves else None  # else there is nothing to gain
        # A kernel that has all it takes to compute a 16-bit input afresh may have it unrounded.
        if widths is None or any(slicer.is_recomputable(v) for v in halves if v in slicer.inputs):
            return unit
        if (reloaded := self._reloaded(widths, used)) is None:
            return unit
        return replace(unit, in_float32=True, literals=widths.literals, reloaded=reloaded)

    def _reloaded(self, widths: Widths, used: set[str]) -> tuple[str, ...] | None:
        """Names the values of the slice that its kernel stores in 16 bits and then loads again.

        The scheduler knows which buffers a launch both writes and reads. Some of those never leave
        the registers, and so are not rounded; the kernel's source tells which. The result is None
        if the kernel loads a 16-bit value that the slice lacks.
        """
        timeline, step, own = self._timeline, self._last, set(self._last.outputs)
        for content in filter(self._may_be_half, step.reads.keys() - used):
            if not own | used >= {*timeline.parts(content)}:
                return None

        pointers: defaultdict[str, set[str]] = defaultdict(set)  # of each variable of the wrapper
        for variable, pointer in zip(step.call.call_args, widths.parameters, strict=False):
            pointers[str(variable)].add(pointer)
        reloaded = {variable for variable in pointers if widths.reloads(pointers[variable])}
        read = {part for content in step.dependencies for part in timeline.parts(content)}

        names: set[str] = set()
        unexplained = set(reloaded)
        for content in filter(self._may_be_half, own):
            variable = timeline.variable(content, step.before)
            # A part of a concat is stored through its own pointer, and loaded through the concat's.
            is_hidden = widths.has_local_buffer or timeline.in_concat(content)
            is_hidden |= variable not in pointers and content not in timeline.unstored
            if variable not in reloaded and not (content in read and is_hidden):
                continue
            bindings = timeline.binder.by_content[content]
            held = {binding.value for binding in bindings}
            values = [v for v in self._slicer.values if v._replace(inlined=False) in held]
            if not values or any(binding.suffix or binding.is_partial for binding in bindings):
                return None
            names.update(value.name for value in values if value in self._slicer.computed)
            unexplained.discard(variable)
        return None if unexplained else tuple(sorted(names))

    def _may_be_half(self, content: str) -> bool:
        layout = self._timeline.layout(self._timeline.binder.buffer_of(content))
        return layout is None or layout.dtype in HALF_TYPES
