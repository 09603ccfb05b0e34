"""Hands the whole-graph check the calls that it may not make again, with their real arguments."""

from __future__ import annotations

import ast
import operator
from typing import Any, NamedTuple

import torch

from ...trace import effects
from .listing import loaded
from .timeline import Event, Timeline


class HandOver(NamedTuple):
    name: str  # as `trace/effects.py` gives it
    call: str  # an expression for the callee, its arguments and its keywords
    result: str | None  # the variable that gets what it returns


def hand_over(timeline: Timeline, event: Event, kernel_name: str) -> HandOver | None:
    """None for a step that only computes."""
    statements = event.site.statements if event.kind in ("library", "user") else ()
    for statement in statements:
        call = getattr(statement, "value", None)
        if not isinstance(call, ast.Call):
            continue
        callee = ast.unparse(call.func)
        if event.kind == "user" and callee.endswith(".run"):
            name, callee, keywords = effects.TRITON + kernel_name, callee.removesuffix(".run"), []
        elif effects.is_effect(op := _op_named(callee)):
            name, keywords = effects.name_of(op), call.keywords
        else:
            continue

        def text(node: ast.expr) -> str:
            local = filter(timeline.body.is_local, loaded(node))
            is_ready = all(timeline.available(variable, event.before) for variable in local)
            return ast.unparse(node) if is_ready else "None"

        args = "".join(f"{text(arg)}, " for arg in call.args)
        named = ", ".join(f"{keyword.arg!r}: {text(keyword.value)}" for keyword in keywords)
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        result = target.id if isinstance(target, ast.Name) else None
        return HandOver(name, f"({callee}, ({args}), {{{named}}})", result)
    return None


def _op_named(callee: str) -> Any:
    path = callee.removeprefix("torch.ops.")
    if path.count(".") != 2 or not (path != callee or path.startswith("aten.")):
        return None
    return operator.attrgetter(path)(torch.ops)
