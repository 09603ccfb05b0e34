"""What the workflows need of Dynamo and of Inductor's settings, beyond `torch.compile` itself."""

from __future__ import annotations

import ast
import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo import config as dynamo_config
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import counters
from torch._inductor import config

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
    with dynamo_config.patch(suppress_errors=False):
        yield reasons
    new = (text for kind in _LEFT_OUT for text in Counter(counters[kind]) - before[kind])
    reasons += dict.fromkeys(str(text).strip().partition("\n")[0] for text in new)


# Settings with these words in their names decide where and how fast a graph compiles, not to what.
_INCIDENTAL = ("cache", "compile_threads", "worker_", "trace.")


def changed_options(settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Those of `settings`, or else of the ones in force, that differ from their defaults.

    Only plain data is kept, since a custom pass cannot be written into a script.
    """
    return {
        key: value
        for key, value in (settings_of(config) if settings is None else settings).items()
        if key in config._config and _is_plain(value) and value != default(key)
        if not any(word in key for word in _INCIDENTAL)
    }


def settings_of(module: Any) -> dict[str, Any]:
    """The values in a config module, but for the deprecated ones, which warn when read."""
    return {
        key: getattr(module, key)
        for key, entry in module._config.items()
        if not (entry.alias or getattr(entry, "deprecated", False))
    }


def default(key: str) -> Any:
    return config._config[key].default


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_plain, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)


def has_python_wrapper(patches: dict[str, Any]) -> bool:
    """Whether a graph that is compiled with these settings gets the wrapper that we can check."""
    with config.patch(patches):
        return not (config.cpp_wrapper or config.fx_wrapper)


def assigned(statement: str | None, module: Any = config) -> dict[str, Any]:
    """What a statement such as `torch._inductor.config.freezing = False` sets in that module."""
    name, is_assignment, value = (statement or "").partition(" = ")
    key = name.removeprefix(f"{module.__name__}.")
    return {key: ast.literal_eval(value)} if is_assignment and key in module._config else {}


def numerics_options(*, draws: bool, has_halves: bool, on_gpu: bool) -> list[dict[str, Any]]:
    """This torch's options that may bring such a model nearer to eager, the likeliest first."""
    groups: list[dict[str, Any]] = [
        {"fallback_random": True} if draws else {},
        {"emulate_precision_casts": True} if has_halves else {},
        *({key: True} for key in config._config if on_gpu and key.startswith("eager_numerics.")),
        {"numerics": "strict"},  # TORCHINDUCTOR_NUMERICS
    ]
    return [own for own in groups if own and all(_would_change(*item) for item in own.items())]


def _would_change(key: str, value: Any) -> bool:
    return key in config._config and getattr(config, key) != value


def applied(options: Mapping[str, Any]) -> Any:
    """Inside, whatever is compiled gets these options too."""
    return config.patch(dict(options))
