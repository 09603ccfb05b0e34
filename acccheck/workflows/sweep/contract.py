"""Checks acccheck itself: each launch in a wrapper must be in its plan and in the report."""

from __future__ import annotations

import ast
import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from ... import plan
from ...base import formats
from ...report.results import Report
from .launches import count_launches


def violations(wrapper_sources: Sequence[str], report: Report) -> list[str]:
    """Describes each kernel whose launches the wrappers, plans and report count differently.

    The report must be of one call of each wrapper. The wrappers must have no branch or loop, so
    that each statement ran once.
    """
    written: Counter[str] = Counter()
    planned: Counter[str] = Counter()
    for source in wrapper_sources:
        written += count_launches(source)
        planned.update(_planned_launches(source))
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
    for found in _plans(source):
        for function in found.functions:
            kernels = (found.kernels[s.kernel] for s in function.steps if s.kernel is not None)
            yield from (k.name for k in kernels if k.backend != "extern" and not k.user)


def _plans(source: str) -> Iterator[plan.Plan]:
    """A plan is a JSON literal of the wrapper."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value[:1] == "{":
            with contextlib.suppress(ValueError, KeyError, TypeError):
                yield formats.from_data(plan.Plan, json.loads(node.value))
