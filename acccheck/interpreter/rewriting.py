"""Rewrites a kernel's Python so that running it means what compiling it would.

Triton's interpreter instead patches the whole language before each call, and leaves `not`, `and`
and `or` with Python's meaning, which is wrong for blocks.
"""

from __future__ import annotations

import ast
import copy
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

# Keeps the helpers apart from the kernel's own names.
_PREFIX = "_interpreter_"


def _call(helper: str, *args: ast.expr) -> ast.expr:
    name = ast.copy_location(ast.Name(_PREFIX + helper, ast.Load()), args[0])
    return ast.copy_location(ast.Call(name, list(args), []), args[0])


def _plain(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant) else _call("plain", node)


def _parameters(names: list[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        helper = "assigned_each" if isinstance(node.targets[0], ast.Tuple) else "assigned"
        node.value = _call(helper, self.visit(node.value))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is not None:
            constant = "constexpr" in ast.unparse(node.annotation)
            node.value = _call("plain" if constant else "assigned", self.visit(node.value))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):
            node.func = _call("member", node.func.value, ast.Constant(node.func.attr))
        else:
            node.func = _call("callee", node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return _call("value", node.value) if node.attr == "value" else node

    def visit_BinOp(self, node: ast.BinOp | ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left = _plain(node.left)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.visit_BinOp(node)
        links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        tests: list[ast.expr] = [
            ast.copy_location(ast.Compare(copy.deepcopy(left), [op], [right]), node)
            for left, op, right in links
        ]
        return self.visit_BoolOp(ast.BoolOp(ast.And(), tests))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("not", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_If(self, node: ast.If | ast.IfExp | ast.While | ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("truth", node.test)
        return node

    visit_IfExp = visit_While = visit_Assert = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        thunks = [ast.copy_location(ast.Lambda(_parameters([]), x), x) for x in node.values]
        return _call("and" if isinstance(node.op, ast.And) else "or", *thunks)


def _definition(function: Any) -> ast.FunctionDef:
    """The function's tree, without what is evaluated where it is defined."""
    lines, first = inspect.getsourcelines(function)
    start = next(i for i, line in enumerate(lines) if line.lstrip().startswith("def "))
    (definition,) = ast.parse(textwrap.dedent("".join(lines[start:]))).body
    assert isinstance(definition, ast.FunctionDef)
    ast.increment_lineno(definition, first + start - 1)
    definition.returns = None
    definition.args.defaults = []
    definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
    for parameter in ast.walk(definition.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    return definition


def rewrite(function: Any, helpers: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """`function`, calling `helpers` where Triton differs from Python. Tracebacks keep its lines."""
    scope = {_PREFIX + name: helper for name, helper in helpers.items()}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    scope.update(zip(function.__code__.co_freevars, cells, strict=True))
    definition = _Rewriter().visit(_definition(function))
    module: Any = ast.parse(f"def enclose({', '.join(scope)}): return {definition.name}")
    module.body[0].body.insert(0, definition)
    code = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec")
    defined: dict[str, Any] = {}
    exec(code, function.__globals__, defined)
    rewritten = defined["enclose"](**scope)
    rewritten.__defaults__ = function.__defaults__
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten
