"""Asks and sets how the compiler is configured, beyond what `torch.compile` itself offers.

That is Dynamo's state, Inductor's settings, and the lowerings, decompositions and passes that
others have added to Inductor. An eager run imports this too, so Inductor's tables are imported
late.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo import config as dynamo_config
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import counters
from torch._inductor import config

from ..base.sources import Extension, Owner, owner_of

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
        if key in config._config and is_plain_data(value) and value != default(key)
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


def is_plain_data(value: Any) -> bool:
    """Whether JSON and `repr` both give the value back as it is."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain_data(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(is_plain_data, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)


def has_python_wrapper(patches: dict[str, Any]) -> bool:
    """Whether a graph that is compiled with these settings gets the wrapper that we can check."""
    with config.patch(patches):
        return not (config.cpp_wrapper or config.fx_wrapper)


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


def lowering_owner(target: str) -> Owner | None:
    """Who has added or replaced the lowering of an op such as "aten.exp.default", if anyone."""
    return next(filter(None, (owner_of(f) for op, f in _lowerings() if str(op) == target)), None)


def pass_owner(code: Any) -> Owner | None:
    """Whose pass, list of passes or pattern this is; None if it is torch's."""
    if _holds_patterns(code):
        code = [entry for entries in code.patterns.values() for entry in entries]
    if isinstance(code, (list, tuple)):
        return next(filter(None, map(pass_owner, code)), None)
    parts = (code, getattr(code, "handler", None), getattr(code, "extra_check", None))
    return next(filter(None, map(owner_of, parts)), None)


def extensions(settings: Mapping[str, Any] | None = None) -> tuple[Extension, ...]:
    """All that is in force in this process. `settings` stands in for Inductor's config."""
    from torch._inductor import decomposition

    found = [
        Extension(f"the pass {key}", owner, key, _expression(value, owner))
        for key, value in (settings or settings_of(config)).items()
        if (owner := pass_owner(value))
    ]
    tables = {"lowering": _lowerings(), "decomposition": decomposition.decompositions.items()}
    found += [
        Extension(f"the {kind} of {getattr(op, 'overloadpacket', op)}", owner)
        for kind, table in tables.items()
        for op, function in table
        if (owner := owner_of(function))
    ]
    found += [
        Extension(f"a pattern of the {stage} passes", owner)
        for stage in ("joint_graph", "post_grad")
        for value in vars(sys.modules.get(f"torch._inductor.fx_passes.{stage}", sys)).values()
        for table in (value if isinstance(value, list) else [value])
        if _holds_patterns(table) and (owner := pass_owner(table))
    ]
    return tuple(dict.fromkeys(found))


def _holds_patterns(value: Any) -> bool:
    from torch._inductor.pattern_matcher import PatternMatcherPass

    return isinstance(value, PatternMatcherPass)


def _lowerings() -> list[tuple[Any, Any]]:
    from torch._inductor import lowering

    return [*getattr(lowering, "user_lowerings", {}).items(), *lowering.lowerings.items()]


def _expression(value: Any, owner: Owner) -> str:
    """The global of its module that holds a pass, or else a call of its class."""
    names = vars(sys.modules.get(owner.module) or sys.modules["__main__"])
    for name, held in names.items():
        if held is value:
            return name
    kind = type(value)
    is_global = names.get(kind.__name__) is kind
    return f"{kind.__name__}()" if is_global and not inspect.signature(kind).parameters else ""
