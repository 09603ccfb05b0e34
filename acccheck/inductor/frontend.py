"""What the workflows need of Dynamo and Inductor, beyond `torch.compile` itself."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import compiled_autograd, config
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import counters

# Where Dynamo counts the code that it left to Python.
_LEFT_OUT = ("graph_break", "unimplemented")


def is_compiled(model: Any) -> bool:
    if isinstance(model, torch.nn.Module):
        return isinstance(model, OptimizedModule)
    disabled = getattr(model, "_torchdynamo_disable", False)
    return hasattr(model, "_torchdynamo_orig_callable") and not disabled


def has_compiled_autograd() -> bool:
    """Whether a backward pass that starts now, on any thread, is compiled."""
    return bool(compiled_autograd.compiled_autograd_enabled)


def register_prims() -> None:
    """Makes `torch.ops.prims` hold the ops that only Inductor defines."""
    import torch._inductor.inductor_prims  # noqa: F401


def wrapper_sources(compiled: Callable[..., Any], *args: Any) -> list[str]:
    """Calls a compiled function, and returns the text of the wrappers that the call generated."""
    from torch._inductor.utils import run_and_get_code

    return run_and_get_code(compiled, *args)[1]  # type: ignore[no-any-return]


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
