"""Parts of a slice, and the same parts in the ops that Inductor was given."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..reference import eager
from . import Op, Slice, code

_STAND_IN = re.compile(r"eager\.(\w+)\(")


def all_values(part: Slice, inputs: Sequence[Any], device: str) -> dict[str, Any]:
    """What the reference computes on its way, and its arguments, by name."""
    names = (*part.inputs, *part.symbols, *(op.name for op in part.ops))
    function = function_of(dataclasses.replace(part, outputs=names), device)
    return dict(zip(names, function(*inputs), strict=True))


def scope_of(part: Slice, device: str) -> dict[str, Any]:
    """What the ops of a slice may name besides each other."""
    return code.define("\n".join(part.subgraphs), code.namespace(device))


def function_of(part: Slice, device: str) -> Callable[..., Any]:
    return code.define(code.reference_source(part), code.namespace(device))["reference"]  # type: ignore[no-any-return]


def statement(op: Op) -> ast.stmt:
    """`name = call`, unless the call is an assignment itself."""
    parsed = ast.parse(op.call).body[0]
    return ast.parse(f"{op.name} = {op.call}").body[0] if isinstance(parsed, ast.Expr) else parsed


def piece(part: Slice, outputs: Iterable[str], is_given: Callable[[str], bool]) -> Slice:
    """The ops from the nearest values that are given to `outputs`."""
    outputs = tuple(outputs)
    needed, kept = dict.fromkeys(outputs), []
    for op in reversed(part.ops):
        if op.name in needed and (op.name in outputs or not is_given(op.name)):
            del needed[op.name]
            needed.update(dict.fromkeys(op.uses))
            kept.append(op)
    return dataclasses.replace(part, inputs=tuple(needed), ops=tuple(kept[::-1]), outputs=outputs)


def can_compile(op: Op) -> bool:
    """Random numbers depend on the kernel around them, and the rest are no single ATen call."""
    stand_in = _STAND_IN.match(op.call)
    if stand_in and (stand_in[1] in eager.NEEDS_GENERATOR or op.target.count(".") != 2):
        return False
    return "registry." not in op.call


def as_lowered(op: Op) -> Op:
    """The op itself, where the reference has a stand-in for it."""
    stand_in = _STAND_IN.match(op.call)
    if not stand_in or eager.REPLACEMENTS.get(op.target) != stand_in[1]:
        return op
    prefix = "" if op.target.startswith(("aten.", "prims.")) else "torch.ops."
    return dataclasses.replace(op, call=f"{prefix}{op.target}({op.call[stand_in.end() :]}")
