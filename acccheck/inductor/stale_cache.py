"""Tells whether a cached graph is what a fresh compilation would give.

A checked run has cache keys of its own, so it would never meet the stale entry that makes a plain
run wrong. That entry is looked up here too, and is only read: its post-grad graph is compared with
the checked one.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo.utils import counters
from torch._inductor.codecache import FxGraphCache

from ..base.guard import guard
from ..base.patching import Patch
from .cache_mark import unmarked

AOT_CACHE, FX_CACHE = "the AOTAutograd cache", "Inductor's FX graph cache"

_CALL = re.compile(r"= (torch\.ops\.[\w.]+)\((.*?)\)(?:;|$)", re.MULTILINE)
_TYPED_CALL = re.compile(r': "(\w+)\[[^"]*" = torch\.ops\.([\w.]+)\(')
_LIST = re.compile(r"\[.*?]")
_NUMBER = re.compile(r"(?<![\w.])-?\d[\w.+-]*")
# Whether Inductor pads a matmul is decided by timing it, and so differs between fresh compilations.
_LAYOUT = re.compile(
    r"\.(constant_pad_nd|cat|full|slice|expand|reshape|view|permute|clone|sym_\w+)\."
)


@dataclass
class CacheUse:
    """What the caches had for one compilation."""

    hit: str | None = None  # the cache that served it
    # The guards and the post-grad graph of each forward that a plain run could be served.
    plain_entries: list[tuple[str | None, str]] = field(default_factory=list)

    def plain_difference(self, compiled: Any) -> str | None:
        """How the entry for a plain run differs from this compiled forward graph, if it does."""
        texts = [text for guards, text in self.plain_entries if guards == compiled.guards_expr]
        found = [difference(text, compiled.inductor_post_grad_graph_str) for text in texts]
        return found[0] if found and all(found) else None


class _Current(threading.local):
    use: CacheUse | None = None


_current = _Current()


@contextlib.contextmanager
def watching(use: CacheUse) -> Iterator[None]:
    """Goes round one call of `compile_fx`."""
    before, outer, _current.use = _hits(), _current.use, use
    try:
        yield
    finally:
        _current.use = outer
    use.hit = next((name for name, count in _hits().items() if count > before[name]), None)


def difference(cached: str, fresh: str) -> str | None:
    """Names an op that two printed graphs do not have equally often, by constants or by dtype."""
    if not (cached and fresh):
        return None
    old, new = _calls(cached), _calls(fresh)
    if old == new:
        return _other_dtype(cached, fresh)
    parts = [f"has {call}" for call in old - new][:1] + [f"lacks {call}" for call in new - old][:1]
    return " and ".join(parts)


def _calls(text: str) -> Counter[str]:
    return Counter(
        f"{op.removeprefix('torch.ops.')}({', '.join(_NUMBER.findall(_LIST.sub('', args)))})"
        for op, args in _CALL.findall(text)
        if not _LAYOUT.search(op)
    )


def _other_dtype(cached: str, fresh: str) -> str | None:
    """A node that a pass has added may be printed with no dtype, so both sides must show one."""
    old, new = (Counter(_TYPED_CALL.findall(text)) for text in (cached, fresh))
    wanted = {op: dtype for dtype, op in new - old if not _LAYOUT.search(op)}
    found = (f"has {op} in {dtype}, not {wanted[op]}" for dtype, op in old - new if op in wanted)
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
        if (use := _current.use) is not None:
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
