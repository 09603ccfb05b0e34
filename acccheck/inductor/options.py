"""The settings of Inductor that someone has changed, as `torch.compile(options=...)` takes them."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from typing import Any

from torch._inductor import config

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
