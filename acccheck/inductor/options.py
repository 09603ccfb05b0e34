"""The settings of Inductor that someone has changed, as `torch.compile(options=...)` takes them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch._inductor import config

# Settings with these words in their names decide where and how fast a graph compiles, not to what.
_INCIDENTAL = ("cache", "compile_threads", "worker_", "trace.")


def changed_options() -> dict[str, Any]:
    """Those that are plain data. A custom pass cannot be written down."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # for reading a deprecated setting
        keys = [key for key, entry in config._config.items() if not entry.alias]
        current = {key: getattr(config, key) for key in keys}
    changed = {key: value for key, value in current.items() if value != default(key)}
    return essential({key: value for key, value in changed.items() if _is_plain(value)})


def essential(options: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if not any(word in k for word in _INCIDENTAL)}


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
