"""What acccheck does to the compiler's caches: it marks its own entries, and reads a plain run's.

A mark in Inductor's settings asks for a graph to be compiled with a plan, and gives a checked run
cache keys of its own. So that run would never meet the stale entry that makes a plain run wrong.
That entry is looked up here too, and is only read.

This is imported as soon as Inductor's config is, so the rest of the compiler is imported late.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config as config

from ..base.guard import guard
from ..base.patching import Patch

AOT_CACHE, FX_CACHE = "the AOTAutograd cache", "Inductor's FX graph cache"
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
    others = _others(patches.get(_MARKS, getattr(config, _MARKS)))
    return {**patches, _MARKS: {**others, _KEY: mark}}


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


class CacheUse:
    """What the caches had for one compilation, which runs inside `watching`."""

    def __init__(self) -> None:
        self.hit: str | None = None  # the cache that served it
        # The guards and the post-grad graph of each forward that a plain run could be served.
        self.plain_entries: list[tuple[str | None, str]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before, token = _hits(), _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)
        self.hit = next((name for name, count in _hits().items() if count > before[name]), None)

    def take_plain_entries(self, compiled: Any) -> list[str]:
        """The printed graphs that a plain run could get for this compiled forward, only once."""
        entries, self.plain_entries = self.plain_entries, []
        return [text for guards, text in entries if guards == compiled.guards_expr]


_watcher = contextvars.ContextVar[CacheUse | None]("acccheck_cache_use", default=None)


def _hits() -> dict[str, int]:
    from torch._dynamo.utils import counters

    return {
        AOT_CACHE: counters.get("aot_autograd", {}).get("autograd_cache_hit", 0),
        FX_CACHE: counters.get("inductor", {}).get("fxgraph_cache_hit", 0),
    }


def _also_unmarked(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if use := _watcher.get():
        with guard("reading the cache of a plain run"):
            with config.patch({_MARKS: _others(getattr(config, _MARKS))}):
                key = original(*args, **kwargs)[0]
            use.plain_entries = list(_entries(key))
    return result


def _entries(key: str) -> Iterator[tuple[str | None, str]]:
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._inductor.codecache import FxGraphCache

    for entry, *_ in AOTAutogradCache.iterate_over_candidates(True, None, key):
        forward = entry.compiled_fw
        graphs: list[Any] = [getattr(forward, "result", None)]
        if hasattr(forward, "fx_graph_cache_info"):
            found = FxGraphCache.iterate_over_candidates(True, None, forward.fx_graph_cache_info[0])
            graphs = [graph for graph, *_ in found]
        for graph in graphs:
            if text := getattr(graph, "inductor_post_grad_graph_str", None):
                yield graph.guards_expr, text


_KEY_FUNCTION = "torch._functorch._aot_autograd.autograd_cache:autograd_cache_key"
PATCH = Patch.around(_KEY_FUNCTION, _also_unmarked, optional=True)
