"""The mark in Inductor's settings that asks for a graph to be compiled with a plan."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config

_MARKS = "unsafe_marked_cacheable_functions"
_KEY = "acccheck"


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
    return {**patches, _MARKS: {**patches.get(_MARKS, getattr(config, _MARKS)), _KEY: mark}}


def unmarked() -> Any:
    """Inside, Inductor's settings are those of a run without acccheck."""
    return config.patch({_MARKS: {k: v for k, v in getattr(config, _MARKS).items() if k != _KEY}})


@functools.cache
def _planner_version() -> str:
    """A cached plan is good only for the code that made it.

    The whole package is hashed, since any list of what the planner depends on would go stale.
    """
    files = Path(__file__).parent.parent.rglob("*.py")
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
