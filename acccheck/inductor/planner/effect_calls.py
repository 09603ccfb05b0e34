"""Hands the whole-graph check the calls that it may not make again, with their real arguments."""

from __future__ import annotations

import ast
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...graphs import user_code
from ...trace import draws, effects, ops
from .timeline import Event, Timeline, loaded

# Under a checkpoint, a library's draw is made through one of these. With each, the item of its
# result that is the draw's.
_WITH_STATE = {"run_and_save_rng_state": "[1]", "graphsafe_run_with_rng_state": ""}


class HandOver(NamedTuple):
    name: str  # as `trace/effects.py` gives it
    call: str  # an expression for the callee, its arguments and its keywords
    result: str | None  # an expression for what it returns
    origin: str  # of a draw


def hand_over(timeline: Timeline, event: Event, kernel_name: str) -> HandOver | None:
    """None for a step that only computes."""
    statements = event.site.statements if event.kind in ("library", "user") else ()
    for statement in statements:
        call = getattr(statement, "value", None)
        if not isinstance(call, ast.Call):
            continue
        callee, given, keywords, item = ast.unparse(call.func), call.args, call.keywords, ""
        if (wrapper := callee.rpartition(".")[2]) in _WITH_STATE:
            callee, given, item = ast.unparse(given[0]), given[1:], _WITH_STATE[wrapper]
            keywords = [keyword for keyword in keywords if keyword.arg != "rng_state"]
        origin = ""
        if event.kind == "user" and callee.endswith(".run"):
            name, callee, keywords = effects.TRITON + kernel_name, callee.removesuffix(".run"), []
        elif effects.is_effect(op := _op_named(callee)):
            name = effects.name_of(op)
            if not ops.is_custom(op):
                origin = _draw_origin(event.launch.nodes[0].node.fx_node)
        else:
            continue

        def text(node: ast.expr) -> str:
            local = filter(timeline.body.is_local, loaded(node))
            is_ready = all(timeline.available(variable, event.before) for variable in local)
            return ast.unparse(node) if is_ready else "None"

        args = "".join(f"{text(arg)}, " for arg in given)
        named = ", ".join(f"{keyword.arg!r}: {text(keyword.value)}" for keyword in keywords)
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        result = target.id + item if isinstance(target, ast.Name) else None
        return HandOver(name, f"({callee}, ({args}), {{{named}}})", result, origin)
    return None


def generated_draw(node: Node) -> tuple[str, bool]:
    """The `origin` and `keeps_low` of an `Op`."""
    if not str(node.target).startswith("prims.inductor_rand"):
        return "", False
    user, name = node, "clone"
    while name in draws.PLUMBING and user.users:
        user = next(iter(user.users))
        name = ops.base_name(user.target) if user.op == "call_function" else ""
    return _draw_origin(node), name == "lt"


def _draw_origin(node: Node) -> str:
    """A draw that a checkpoint has wrapped leaves its metadata on the item with its result."""
    if isinstance(node.target, torch._ops.HigherOrderOperator) and "from_node" not in node.meta:
        node = next((user for user in node.users if user.args[1:] == (1,)), node)
    name, sources = "", node.meta.get("from_node")
    while sources:
        name, sources = sources[0].name, sources[0].from_node
    return draws.origin_key(name, user_code.origin(node).source)


def _op_named(callee: str) -> Any:
    path = callee.removeprefix("torch.ops.")
    if path.count(".") != 2 or not (path != callee or path.startswith("aten.")):
        return None
    return operator.attrgetter(path)(torch.ops)
