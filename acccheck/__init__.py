"""The accuracy checker for torch.compile.

`import torch` imports this package, so nothing here is loaded until it is used. For the same
reason pytest comes too late to rewrite it: PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import checking
    from .checkup import check
    from .errors import AccuracyError, SettingError
    from .reference.registry import register_reference
    from .report.results import Failure, Report

__version__ = "0.1.0"
__all__ = [
    "AccuracyError",
    "Failure",
    "Report",
    "SettingError",
    "check",
    "checking",
    "register_reference",
]

_HOMES = {
    "AccuracyError": "errors",
    "Failure": "report.results",
    "Report": "report.results",
    "SettingError": "errors",
    "check": "checkup",
    "checking": "api",
    "register_reference": "reference.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
