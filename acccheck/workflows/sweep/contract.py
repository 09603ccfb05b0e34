"""Checks acccheck itself: each launch in a wrapper must be in its plan and in the report.

The launches in a wrapper's source are counted here, independently of the planner.
"""

from __future__ import annotations

import ast
import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from ... import plan
from ...base import formats
from ...report.results import Report

# The heuristic that Inductor puts on a user's own Triton kernel.
_USER_KERNEL = "triton_heuristics.user_autotune("


def count_launches(wrapper_source: str) -> Counter[str]:
    """How many statements launch each generated kernel, by name.

    Library calls and users' Triton kernels are left out. A statement in a branch or a loop counts
    once, however often it runs.
    """
    nodes = list(ast.walk(ast.parse(wrapper_source)))
    kernels = set(filter(None, map(_defined_kernel, nodes)))
    # A C++ kernel is called, and a Triton kernel is run.
    called = (ast.unparse(n.func).removesuffix(".run") for n in nodes if isinstance(n, ast.Call))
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


def violations(wrapper_sources: Sequence[str], report: Report) -> list[str]:
    """Describes each kernel whose launches the wrappers, plans and report count differently.

    The report must be of one call of each wrapper. The wrappers must have no branch or loop, so
    that each statement ran once.
    """
    written = sum(map(count_launches, wrapper_sources), Counter[str]())
    planned = Counter(name for source in wrapper_sources for name in _planned_launches(source))
    reported: Counter[str] = Counter()
    for kernel in report.kernels:
        if kernel.backend != "extern":
            reported[kernel.name] += kernel.launches
    return [
        f"launches of {name}: {written[name]} in the wrapper, {planned[name]} in the plan, "
        f"{reported[name]} in the report"
        for name in sorted({*written, *planned, *reported})
        if not written[name] == planned[name] == reported[name]
    ]


def _planned_launches(source: str) -> Iterator[str]:
    """A plan is a JSON literal of the wrapper."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value[:1] == "{":
            with contextlib.suppress(ValueError, KeyError, TypeError):
                found = formats.from_data(plan.Plan, json.loads(node.value))
                steps = (step for function in found.functions for step in function.steps)
                kernels = (found.kernels[step.kernel] for step in steps if step.kernel is not None)
                yield from (k.name for k in kernels if k.backend != "extern" and not k.user)
