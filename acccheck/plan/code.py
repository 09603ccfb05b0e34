"""Prints the Python functions that make up one check, from its `Unit` in the plan.

The checker runs this text and a dump's `replay.py` contains it, so that a replay does exactly what
the check did.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..base.log import printable
from ..reference import eager, memory, registry
from . import Slice, Unit


def reference_source(part: Slice, *, comments: bool = False) -> str:
    """Prints `reference(*inputs, *symbols)`, which runs the slice and returns its outputs.

    With `comments` the text is for people, and quotes the user's source lines. Without them it
    deletes each intermediate after its last use, to keep the check's memory low.
    """
    body = list(part.subgraphs)
    last_use = {name: op.name for op in part.ops for name in op.uses}
    kept = {*part.inputs, *part.outputs}
    source = ""
    for op in part.ops:
        if comments and op.source not in ("", source):
            source = op.source
            body.append(f"# {printable(f'{op.source}: {op.code}')}")
        body.append(f"{op.name} = {op.call}")
        dead = [name for name in op.uses if last_use[name] == op.name and name not in kept]
        if dead and not comments:
            body.append(f"del {', '.join(dead)}")
    body.append(f"return {_tuple(part.outputs)}")
    return _function("reference", [*part.inputs, *part.symbols], body)


def sizes_source(unit: Unit) -> str:
    """`sizes(**arguments)` gives the symbols that the tensors' own shapes determine."""
    solved = dict(unit.recipes)
    body = [f"{symbol} = {recipe}" for symbol, recipe in solved.items()]
    body.append(f"return dict({', '.join(f'{symbol}={symbol}' for symbol in solved)})")
    names = [variable.name for variable in unit.variables if variable.name not in solved]
    return _function("sizes", [*names, "**_"], body)


def inputs_source(unit: Unit) -> str:
    """`inputs(**arguments)` gives the arguments of `reference`."""
    values = _tuple([*unit.inputs, *unit.slice.symbols])
    return _function("inputs", [*parameters(unit), "**_"], [f"return {values}"])


def launch_source(unit: Unit) -> str:
    """`launch(**arguments)` runs the kernels and gives their outputs.

    `filler`, 0 or 1, chooses what integer outputs hold beforehand.
    """
    outputs = _tuple([output.value for output in unit.outputs])
    names = [*parameters(unit), "filler=1", "**_"]
    return _function("launch", names, [*unit.launch, f"return {outputs}"])


def outputs_source(unit: Unit, results: Sequence[str]) -> str:
    """`outputs` reads what a launch has made, and `store` puts other values in its place."""
    names = list(dict.fromkeys([*results, *parameters(unit)]))
    outputs = _tuple([output.value for output in unit.outputs])
    stores = []
    for index, output in enumerate(unit.outputs):
        stores += [f"value = values[{index}]", *output.store]
    read = _function("outputs", [*names, "**_"], [f"return {outputs}"])
    return read + _function("store", ["values", *names, "**_"], stores or ["pass"])


def parameters(unit: Unit) -> list[str]:
    names = [variable.name for variable in unit.variables]
    return list(dict.fromkeys([*names, *dict(unit.recipes), *unit.slice.symbols]))


def namespace(device: str | torch.device) -> dict[str, Any]:
    """The globals that the printed functions need, other than the wrapper's own kernels."""
    return {
        "torch": torch,
        "aten": torch.ops.aten,
        "prims": torch.ops.prims,
        "math": math,
        "inf": math.inf,
        "nan": math.nan,
        "eager": eager,
        "memory": memory,
        "registry": registry,
        "DEVICE": torch.device(device),
    }


def define(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """Runs function definitions in a copy of `names`, and returns that."""
    scope = dict(names)
    exec(compile(source, "<acccheck>", "exec"), scope)
    return scope


def _function(name: str, names: Iterable[str], body: Iterable[str]) -> str:
    lines = "\n".join(textwrap.indent(statement, "    ") for statement in body)
    return f"def {name}({', '.join(names)}):\n{lines}\n"


def _tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
