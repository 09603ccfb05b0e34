"""The accuracy checker for torch.compile.

`import torch` imports this package, so nothing here is loaded until it is used. For the same
reason pytest comes too late to rewrite it: PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .base import __version__ as __version__

if TYPE_CHECKING:
    from .api import checking, current_report
    from .base.errors import SettingError
    from .live import register_reference
    from .report.records import AccuracyError, Failure
    from .report.results import Report
    from .workflows.assert_matches import assert_matches
    from .workflows.check import check
    from .workflows.check.explaining import explain

__all__ = [
    "AccuracyError",
    "Failure",
    "Report",
    "SettingError",
    "assert_matches",
    "check",
    "checking",
    "current_report",
    "explain",
    "register_reference",
]

_HOMES = {
    "AccuracyError": "report.records",
    "Failure": "report.records",
    "Report": "report.results",
    "SettingError": "base.errors",
    "assert_matches": "workflows.assert_matches",
    "check": "workflows.check",
    "checking": "api",
    "current_report": "api",
    "explain": "workflows.check.explaining",
    "register_reference": "live",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
