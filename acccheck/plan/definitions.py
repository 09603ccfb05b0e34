"""Reads the source of each kernel from the text of the wrapper that Inductor generated."""

from __future__ import annotations

import ast
import itertools
from dataclasses import dataclass

_HEURISTIC, _JIT = "@triton_heuristics.", "@triton.jit"


@dataclass(frozen=True)
class Definition:
    """The source of one kernel, and what it takes to compile it again outside its wrapper."""

    backend: str  # triton or cpp
    source: str
    function: str = ""  # a Triton kernel's name inside its source
    argtypes: tuple[str, ...] = ()  # of a C++ kernel
    members: tuple[str, ...] = ()  # the kernels that a multi-kernel chooses from

    @property
    def body(self) -> str:
        """The source after Inductor's decorator, which names the device and the machine."""
        return self.source.partition(_HEURISTIC)[2].partition(_JIT)[2] or self.source


def definitions(source: str, module: ast.Module | None = None) -> dict[str, Definition]:
    """The wrapper's kernels by name. Pass `module` if the source is parsed already."""
    statements = (module or ast.parse(source)).body
    found = _defined_as_code(statements, source.split("\n"))
    for statement in statements:
        match statement:
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Call(
                    func=ast.Attribute(value=ast.Name(id="async_compile"), attr=kind),
                    args=[first, second, *_],
                ),
            ):
                if kind == "triton":
                    found[name] = Definition("triton", *map(ast.literal_eval, (second, first)))
                elif kind == "cpp_pybinding":
                    argtypes = tuple(ast.literal_eval(first))
                    found[name] = Definition("cpp", ast.literal_eval(second), argtypes=argtypes)
                elif kind.endswith("multi_kernel"):
                    members = tuple(n.id for n in ast.walk(second) if isinstance(n, ast.Name))
                    text = "\n".join(found[member].source for member in members)
                    found[name] = Definition("triton", text, members=members)
    return found


def _defined_as_code(statements: list[ast.stmt], lines: list[str]) -> dict[str, Definition]:
    """Newer torch splices each Triton kernel's module into the wrapper, instead of quoting it.

    Such a module runs from its imports to the next one's, or to the wrapper's own next statement.
    """
    found, start, kernel, in_imports = {}, 0, "", False
    for previous, statement in itertools.pairwise(statements):
        is_import = isinstance(statement, (ast.Import, ast.ImportFrom))
        if kernel and (is_import or _is_wrappers_own(statement, lines)):
            text = "\n".join(["", *lines[start : previous.end_lineno], ""])
            found[kernel], kernel = Definition("triton", text, kernel), ""
        if is_import and not in_imports:
            start = statement.lineno - 1
        # A module's imports may have a call that picks the driver among them.
        in_imports = is_import or (in_imports and isinstance(statement, ast.Expr))
        if isinstance(statement, ast.FunctionDef) and any(
            lines[decorator.lineno - 1].startswith(_HEURISTIC)
            for decorator in statement.decorator_list
        ):
            kernel = statement.name
    return found


def _is_wrappers_own(statement: ast.stmt, lines: list[str]) -> bool:
    if isinstance(statement, ast.FunctionDef):
        return not statement.decorator_list
    is_constant = isinstance(statement, (ast.Assign, ast.AnnAssign))
    return not is_constant or "async_compile." in lines[statement.lineno - 1]
