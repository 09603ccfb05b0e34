"""Our lines in a wrapper: its plan as a literal, and a call before and after each launch.

They do nothing when checking is off or acccheck is absent, so a saved artifact loads anywhere.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ... import plan
from ...base import formats
from ...plan.definitions import definitions
from ..options import changed_options
from .binding import Binder
from .codegen_log import BEGIN, END, Launch
from .listing import Body, bodies
from .planning import Planner, digest

# The last line of a wrapper that has a plan.
PLANNED = "# checked by acccheck\n"
# Starts the last line of a wrapper that should have had one; the reason follows.
UNPLANNED = "# not checked by acccheck: "

_HEADER = """\
try:
    from acccheck.runtime import attach as _acccheck_attach
except ImportError:
    _acccheck_attach = lambda *_: lambda *_: None
_acccheck_options = {options!r}
_acccheck_enter = _acccheck_attach(globals(), {literal!r})
"""


def instrument(
    source: str, kind: str, launches: Sequence[Launch], binder_of: Callable[[Any], Binder]
) -> str:
    module, lines = ast.parse(source), source.split("\n")
    planner = Planner(launches, definitions(source, module))
    inserted: defaultdict[int, list[str]] = defaultdict(list)
    functions = []
    for number, body in enumerate(bodies(module, lines)):
        binder = binder_of(launches[body.sites[0].number].graph)
        functions.append(planner.function(body, binder))
        _insert_calls(inserted, number, body, functions[-1], lines)
    launched = [unit.launch for function in functions for unit in function.units]
    name = f"{kind}-{digest(repr([*planner.kernels, *launched]))}"
    literal = formats.to_json(plan.Plan(name, tuple(planner.kernels), tuple(functions)))
    first = next(n for n in module.body if isinstance(n, (ast.FunctionDef, ast.ClassDef)))
    inserted[first.lineno - 2].append(_HEADER.format(literal=literal, options=changed_options()))
    result = []
    for row, line in enumerate(lines):
        result += inserted.get(row, []) if _is_marker(line) else [line, *inserted.get(row, [])]
    return "\n".join(result) + PLANNED


def abandon(source: str, reason: str) -> str:
    lines = [line for line in source.split("\n") if not _is_marker(line)]
    return "\n".join(lines) + f"{UNPLANNED}{reason!r}\n"


def _insert_calls(
    inserted: defaultdict[int, list[str]],
    number: int,
    body: Body,
    function: plan.Function,
    lines: Sequence[str],
) -> None:
    for index, (site, step) in enumerate(zip(body.sites, function.steps, strict=True)):
        indent = lines[site.begin].removesuffix(lines[site.begin].lstrip())
        if index == 0:
            sizes = "".join(f", {name}" for name in body.symbols)
            inserted[site.begin].append(f"{indent}_acccheck = _acccheck_enter({number}{sizes})")
        if step.kernel is None and not (step.updated or step.results or step.arguments):
            continue
        for row, method, values in (
            (site.begin, "before", step.arguments),
            (site.last, "after", [expression for _, expression in step.results]),
        ):
            call = f"_acccheck.{method}({', '.join([str(index), *values])})"
            inserted[row].append(f"{indent}if _acccheck: {call}")


def _is_marker(line: str) -> bool:
    return line.lstrip().startswith((BEGIN, END))
