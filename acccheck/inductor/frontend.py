"""Dynamo, as `acccheck.check` needs it: switched off, by itself, and with nothing kept quiet."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import counters

# Where Dynamo counts the code that it left to Python.
_LEFT_OUT = ("graph_break", "unimplemented")


def is_compiled(model: Any) -> bool:
    if isinstance(model, torch.nn.Module):
        return isinstance(model, OptimizedModule)
    disabled = getattr(model, "_torchdynamo_disable", False)
    return hasattr(model, "_torchdynamo_orig_callable") and not disabled


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """Inside, parts that the user compiled run eagerly too."""
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


@contextlib.contextmanager
def graphs_only() -> Iterator[None]:
    """Inside, everything is traced afresh, and Dynamo's graphs run as they are."""
    torch.compiler.reset()
    try:
        with torch.compiler.set_stance(force_backend="eager"):
            yield
    finally:
        torch.compiler.reset()


@contextlib.contextmanager
def watching_fallbacks() -> Iterator[list[str]]:
    """A compiler's error is raised. Afterwards, the list has why any code ran uncompiled."""
    before = {kind: Counter(counters[kind]) for kind in _LEFT_OUT}
    reasons: list[str] = []
    with config.patch(suppress_errors=False):
        yield reasons
    new = (text for kind in _LEFT_OUT for text in Counter(counters[kind]) - before[kind])
    reasons += dict.fromkeys(str(text).strip().partition("\n")[0] for text in new)
