"""Counts the launches in a wrapper's source, independently of the planner that it checks."""

from __future__ import annotations

import ast
from collections import Counter

# The heuristic that Inductor puts on a user's own Triton kernel.
_USER_KERNEL = "triton_heuristics.user_autotune("


def count_launches(wrapper_source: str) -> Counter[str]:
    """How many statements launch each generated kernel, by name.

    Library calls and users' Triton kernels are left out. A statement in a branch or a loop counts
    once, however often it runs.
    """
    nodes = list(ast.walk(ast.parse(wrapper_source)))
    kernels = {name for node in nodes if (name := _defined_kernel(node))}
    called = (_callee(node.func) for node in nodes if isinstance(node, ast.Call))
    return Counter(name for name in called if name in kernels)


def _defined_kernel(node: ast.AST) -> str:
    """The name in `name = async_compile.<backend>(...)`, or of a decorated `def`."""
    match node:
        case ast.FunctionDef(name=name, decorator_list=[ast.Call(func=decorator), *_]):
            heuristic = f"{ast.unparse(decorator)}("
            is_generated = heuristic.startswith("triton_heuristics.") and heuristic != _USER_KERNEL
            return name if is_generated else ""
        case ast.Assign(
            targets=[ast.Name(id=name)],
            value=ast.Call(func=ast.Attribute(value=ast.Name(id="async_compile")), args=args),
        ):
            texts = (str(arg.value) for arg in args if isinstance(arg, ast.Constant))
            return "" if any(_USER_KERNEL in text for text in texts) else name
    return ""


def _callee(function: ast.expr) -> str:
    """A C++ kernel is called; a Triton kernel is run."""
    match function:
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id=name), attr="run"):
            return name
    return ""
