"""The wrapper's variables that a unit takes, and the statements that launch it from them."""

from __future__ import annotations

import ast
import copy
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ...base.skips import Reason, Skip
from ...plan import BLOCK, Variable, recipe
from .context import Context
from .listing import loaded
from .timeline import Event


class Variables:
    def __init__(self, context: Context, events: Sequence[Event]) -> None:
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
        self, event: Event, variable: str, content: str | None, made: dict[str, str]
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
