"""What acccheck raises. "Your kernel is wrong" and "acccheck could not" never look alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .report.results import Failure


class AccuracyError(AssertionError):
    """Compiled code gave wrong numbers. `failures` holds the evidence."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        super().__init__(tuple(failures))
        self.failures = tuple(failures)

    def __str__(self) -> str:
        return "\n".join(failure.message for failure in self.failures)


class InputError(ValueError):
    """Something given to acccheck cannot be used. The message says it all; no traceback is due."""


class SettingError(InputError):
    """An environment variable or keyword has a value that cannot be understood."""
