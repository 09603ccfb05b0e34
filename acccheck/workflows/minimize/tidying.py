"""Shortens a function's text without changing the order of its side effects."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

_WIDTH = 100  # columns


def renamed(statements: Sequence[ast.stmt], names: Mapping[str, str]) -> list[ast.stmt]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return list(statements)


def inlined(statements: Sequence[ast.stmt], effects: Collection[str]) -> list[str]:
    """Inlines each value that is read only once, as far as the line has room.

    `effects` names the assignments that have a side effect. No value moves past one of those.
    """
    reads = Counter(node.id for statement in statements for node in _loads(statement))
    done: list[ast.stmt] = []
    movable: dict[str, ast.Assign] = {}
    for statement in statements:
        name = _assigned(statement)
        is_effect = not name or name in effects
        if isinstance(statement, ast.Assign) and name and not reads[name]:
            statement = ast.Expr(statement.value)
        for node in _loads(statement):
            source = movable.get(node.id)
            if source and len(f"    {_text(statement)}{_text(source.value)}") <= _WIDTH:
                _Replace(node, source.value).visit(statement)
                done.remove(source)
        done.append(statement)
        if is_effect:
            movable.clear()
        elif reads[name] == 1 and isinstance(statement, ast.Assign):
            movable[name] = statement
    return [_text(statement) for statement in done]


def _text(node: ast.AST) -> str:
    text = ast.unparse(node)
    bare = (
        isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple) and node.value.elts[1:]
    )
    return f"return {text[8:-1]}" if bare and text.startswith("return (") else text


def _assigned(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return ""


def _loads(statement: ast.stmt) -> list[ast.Name]:
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [name for name in names if isinstance(name.ctx, ast.Load)]


class _Replace(ast.NodeTransformer):
    def __init__(self, old: ast.Name, new: ast.expr) -> None:
        self._old, self._new = old, new

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._new if node is self._old else node
