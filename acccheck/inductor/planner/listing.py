"""A finished wrapper, read as Python: its marked launches, and its variables at each of them.

The text is what runs, and it changes less between versions of torch than the classes behind it.
Time is counted in points: 2*n just before step n, and 2*n + 1 just after.
"""

from __future__ import annotations

import ast
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .codegen_log import BEGIN, END

# Calls around a launch that a replay can do without.
_SCAFFOLDING = ("assert_", "get_raw_stream")


@dataclass
class MarkedLaunch:
    """One marked launch."""

    number: int
    begin: int  # the line of each marker, from 0
    end: int
    last: int  # the line after which its results exist
    statements: list[ast.stmt] = field(default_factory=list)
    made: set[str] = field(default_factory=set)  # variables that its statements assign
    definitions: dict[str, ast.Assign] = field(default_factory=dict)  # of the names that they use

    @property
    def is_control_flow(self) -> bool:
        return any(isinstance(s, (ast.If, ast.While, ast.For)) for s in self.statements)


class Body:
    """One function of the wrapper."""

    def __init__(
        self, function: ast.FunctionDef, sites: list[MarkedLaunch], lines: Sequence[str]
    ) -> None:
        self.sites = sites
        self.returned: set[str] = set()
        self._definitions: dict[str, ast.Assign] = {}  # the latest plain assignment to each name
        self.picks: dict[str, tuple[str, str]] = {}  # `buf1 = buf0[0]` as buf1: (buf0, "buf0[0]")
        self._reused: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        self._life: dict[str, list[float]] = {a.arg: [0, math.inf] for a in function.args.args}
        step = 0
        for statement in _flat(function.body):
            while step < len(sites) and statement.lineno - 1 > sites[step].end:
                step += 1
            inside = step < len(sites) and statement.lineno - 1 > sites[step].begin
            if inside or (step and _finishes_launch(statement)):
                self._note_in(step if inside else step - 1, statement)
            else:
                self._note(statement, 2 * step, lines[statement.lineno - 1])

    @property
    def symbols(self) -> list[str]:
        """The sizes that are known before the first step."""
        return [name for name in self._life if re.fullmatch(r"s\d+", name) and self.alive(name, 0)]

    def is_local(self, name: str) -> bool:
        return name in self._life

    def alive(self, name: str, point: int) -> bool:
        born, dead = self._life.get(name, (math.inf, math.inf))
        return born <= point < dead

    def variable(self, buffer: str, point: int) -> str:
        """The name that a buffer's memory goes by: reuse hands it from name to name."""
        while heirs := [name for since, name in self._reused.get(buffer, ()) if since <= point]:
            buffer = heirs[-1]
        return buffer

    def _note_in(self, step: int, statement: ast.stmt) -> None:
        site = self.sites[step]
        names = loaded(statement)
        while names:
            if (name := names.pop()) in self._definitions and name not in site.definitions:
                site.definitions[name] = self._definitions[name]
                # The memory of a buffer may have a long history of reuse, which is of no interest.
                names += [] if "buf" in name else loaded(self._definitions[name].value)
        self._note(statement, 2 * step + 1, "")
        if not isinstance(statement, ast.Delete) and not _is_scaffolding(statement):
            site.statements.append(statement)
            site.made.update(_stored(statement))
            site.last = max(site.last, (statement.end_lineno or 0) - 1)

    def _note(self, statement: ast.stmt, point: int, line: str) -> None:
        if isinstance(statement, ast.Return):
            self.returned.update(loaded(statement))
        if isinstance(statement, ast.Delete):
            for name in (target.id for target in statement.targets if isinstance(target, ast.Name)):
                self._life.setdefault(name, [point, point])[1] = point
            return
        for name in _stored(statement):
            self._life.setdefault(name, [point, math.inf])[1] = math.inf
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            self._note_assignment(statement.targets[0].id, statement, point, line)

    def _note_assignment(self, name: str, statement: ast.Assign, point: int, line: str) -> None:
        self._definitions[name] = statement
        value = statement.value
        if line.rstrip().endswith("# reuse"):
            old = value.args[0] if isinstance(value, ast.Call) else value
            self._reused[ast.unparse(old)].append((point, name))
            return
        while isinstance(value, ast.Subscript):
            value = value.value
        if isinstance(value, ast.Name):
            self.picks[name] = (value.id, ast.unparse(statement.value))


def bodies(module: ast.Module, lines: Sequence[str]) -> list[Body]:
    begins: dict[int, int] = {}
    sites = []
    for row, line in enumerate(lines):
        if (text := line.strip()).startswith(BEGIN):
            begins[int(text.removeprefix(BEGIN))] = row
        elif text.startswith(END):
            number = int(text.removeprefix(END))
            sites.append(MarkedLaunch(number, begins[number], row, row))
    classes = [node.body for node in module.body if isinstance(node, ast.ClassDef)]
    functions = [node for body in (module.body, *classes) for node in body]
    return [
        Body(function, own, lines)
        for function in functions
        if isinstance(function, ast.FunctionDef)
        if (own := [s for s in sites if function.lineno <= s.begin < (function.end_lineno or 0)])
    ]


def loaded(*nodes: ast.AST) -> list[str]:
    return _names(nodes, ast.Load)


def _stored(statement: ast.stmt) -> list[str]:
    return _names([statement], ast.Store)


def _names(nodes: Sequence[ast.AST], context: type) -> list[str]:
    found = [
        name
        for node in nodes
        for name in ast.walk(node)
        if isinstance(name, ast.Name) and isinstance(name.ctx, context)
    ]
    found.sort(key=lambda name: (name.lineno, name.col_offset))
    return list(dict.fromkeys(name.id for name in found))


def _flat(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Device guards and stream contexts always run their bodies."""
    for statement in statements:
        if isinstance(statement, ast.With):
            yield from _flat(statement.body)
        else:
            yield statement


def _is_scaffolding(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, (ast.Expr, ast.Assign)) else None
    return isinstance(call, ast.Call) and ast.unparse(call.func).startswith(_SCAFFOLDING)


def _finishes_launch(statement: ast.stmt) -> bool:
    """A mix-order reduction leaves partial sums in a workspace, for plain Python to add up."""
    return isinstance(statement, ast.Assign) and any(
        isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("workspace")
        for node in ast.walk(statement.value)
    )
