"""Tells whether a cached graph is what a fresh compilation would give.

A checked run has cache keys of its own, so it would never meet the stale entry that makes a plain
run wrong. That entry is looked up here too, and is only read: its post-grad graph is compared with
the checked one.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import counters
from torch._inductor.codecache import FxGraphCache
from torch.utils._dtype_abbrs import dtype_abbrs

from ..base.errors import ignoring
from ..base.guard import guard
from ..base.patching import Patch
from ..base.skips import Skip
from ..graphs.graph import graphs_of
from ..trace import ops
from .cache_mark import unmarked
from .post_grad import graph_of

AOT_CACHE, FX_CACHE = "the AOTAutograd cache", "Inductor's FX graph cache"
# Whether Inductor pads a matmul is decided by timing it, and so differs between fresh compilations.
_LAYOUT = ops.names(
    "constant_pad_nd cat full slice expand reshape view permute clone sym_size sym_stride sym_numel"
)


@dataclass
class CacheUse:
    """What the caches had for one compilation."""

    hit: str | None = None  # the cache that served it
    # The guards and the post-grad graph of each forward that a plain run could be served.
    plain_entries: list[tuple[str | None, str]] = field(default_factory=list)

    def take_plain_difference(self, compiled: Any) -> str | None:
        """How the entry for a plain run differs from this compiled forward. It says so once."""
        own = compiled.inductor_post_grad_graph_str
        texts = [text for guards, text in self.plain_entries if guards == compiled.guards_expr]
        self.plain_entries = []
        with ignoring(Skip):
            if texts and own not in texts:
                found = [difference(graph_of(text, {}), graph_of(own, {})) for text in texts]
                return found[0] if all(found) else None
        return None


class _Watching(threading.local):
    use: CacheUse | None = None


_watching = _Watching()


@contextlib.contextmanager
def watching(use: CacheUse) -> Iterator[None]:
    """Goes around one call of `compile_fx`."""
    before, outer, _watching.use = _hits(), _watching.use, use
    try:
        yield
    finally:
        _watching.use = outer
    use.hit = next((name for name, count in _hits().items() if count > before[name]), None)


def difference(cached: fx.GraphModule, fresh: fx.GraphModule) -> str | None:
    """Names an op that the graphs do not have equally often, by its constants or by its dtype."""
    old, new = (Counter(map(_call, _op_nodes(module))) for module in (cached, fresh))
    parts = [f"has {call}" for call in old - new][:1] + [f"lacks {call}" for call in new - old][:1]
    return " and ".join(parts) or _other_dtype(cached, fresh)


def _op_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in (node for graph in graphs_of(module).values() for node in graph.nodes):
        if isinstance(node.target, torch._ops.HigherOrderOperator) or (
            isinstance(node.target, torch._ops.OpOverload)
            and ops.base_name(node.target) not in _LAYOUT
        ):
            yield node


def _call(node: fx.Node) -> str:
    numbers = (repr(v) for v in (*node.args, *node.kwargs.values()) if type(v) in (int, float))
    return f"{node.target}({', '.join(numbers)})"


def _other_dtype(cached: fx.GraphModule, fresh: fx.GraphModule) -> str | None:
    """A node that a pass has added may have no example value, so both sides must show one."""
    old, new = (
        Counter(
            (node.target, dtype_abbrs[dtype])
            for node in _op_nodes(module)
            if (dtype := getattr(node.meta.get("val"), "dtype", None))
        )
        for module in (cached, fresh)
    )
    wanted = dict((new - old).keys())
    found = (f"has {op} in {dtype}, not {wanted[op]}" for op, dtype in old - new if op in wanted)
    return next(found, None)


def _hits() -> dict[str, int]:
    return {
        AOT_CACHE: counters.get("aot_autograd", {}).get("autograd_cache_hit", 0),
        FX_CACHE: counters.get("inductor", {}).get("fxgraph_cache_hit", 0),
    }


def _also_unmarked(original: Any) -> Any:
    @functools.wraps(original)
    def autograd_cache_key(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if (use := _watching.use) is not None:
            with guard("reading the cache of a plain run"):
                with unmarked():
                    key = original(*args, **kwargs)[0]
                use.plain_entries = list(_entries(key))
        return result

    return autograd_cache_key


def _entries(key: str) -> Iterator[tuple[str | None, str]]:
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    for entry, *_ in AOTAutogradCache.iterate_over_candidates(True, None, key):
        forward = entry.compiled_fw
        graphs: list[Any] = [getattr(forward, "result", None)]
        if hasattr(forward, "fx_graph_cache_info"):
            found = FxGraphCache.iterate_over_candidates(True, None, forward.fx_graph_cache_info[0])
            graphs = [graph for graph, *_ in found]
        for graph in graphs:
            if text := getattr(graph, "inductor_post_grad_graph_str", None):
                yield graph.guards_expr, text


PATCH = Patch(
    "torch._functorch._aot_autograd.autograd_cache:autograd_cache_key",
    _also_unmarked,
    optional=True,
)
