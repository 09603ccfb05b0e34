"""The mark in Inductor's settings that asks for a graph to be compiled with a plan."""

from __future__ import annotations

import functools
import hashlib
import uuid
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config as config

_MARKS = "unsafe_marked_cacheable_functions"
_KEY, _PROCESS_KEY = "acccheck", "acccheck.process"


def is_marked() -> bool:
    """Whether the graph that Inductor is compiling now has the mark."""
    return _KEY in getattr(config, _MARKS)


def marked(patches: dict[str, Any], graph: Any) -> dict[str, Any]:
    """Marks a graph for checking, in a setting that both graph caches key on and kernels do not.

    A plan quotes the user's source lines, which no cache key covers, so the mark does.
    """
    modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    lines = [node.meta.get("stack_trace") for module in modules for node in module.graph.nodes]
    mark = hashlib.sha256(ascii([_planner_version(), lines]).encode()).hexdigest()[:16]
    return {
        **patches,
        _MARKS: {**_others(patches.get(_MARKS, getattr(config, _MARKS))), _KEY: mark},
    }


def unmarked() -> Any:
    """Inside, Inductor's settings are those of a run without acccheck."""
    return config.patch({_MARKS: _others(getattr(config, _MARKS))})


def mark_process(*, compiles_afresh: bool) -> None:
    """Changes the key of a framework's own cache, which is made from Inductor's global settings.

    On a hit, vLLM loads its graphs without calling `compile_fx`. Those of an unchecked run have no
    plan. Those of a checked run have, but the whole-graph check needs to see the compilation, so
    with `compiles_afresh` no two processes share a key. Torch's own caches never see this mark.
    """
    mark = uuid.uuid4().hex if compiles_afresh else _planner_version()
    # The default, since a value that is set holds for the setting thread alone.
    config._config[_MARKS].default[_PROCESS_KEY] = mark


def _others(marks: dict[str, str]) -> dict[str, str]:
    return {name: mark for name, mark in marks.items() if name not in (_KEY, _PROCESS_KEY)}


@functools.cache
def _planner_version() -> str:
    """A cached plan is good only for the code that made it.

    The whole package is hashed, since any list of what the planner depends on would go stale.
    """
    files = Path(__file__).parent.parent.rglob("*.py")
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
