"""What acccheck raises. "Your kernel is wrong" and "acccheck could not" never look alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .report.results import Failure


class AccuracyError(AssertionError):
    """Compiled code gave wrong numbers, or ones that differ from eager and could not be judged.

    `failures` holds the evidence. ACCCHECK_STRICT also raises it for a run that is not verified:
    then there is no failure, and `remarks` say what is missing.
    """

    def __init__(self, failures: Sequence[Failure], remarks: Sequence[str] = ()) -> None:
        super().__init__(tuple(failures))
        self.failures, self.remarks = tuple(failures), tuple(remarks)

    def __str__(self) -> str:
        return "\n".join([*(failure.message for failure in self.failures), *self.remarks])


class InputError(ValueError):
    """Something given to acccheck cannot be used. The message says it all; no traceback is due."""


class SettingError(InputError):
    """An environment variable or keyword has a value that cannot be understood."""
