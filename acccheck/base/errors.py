"""The errors for input that cannot be used. A wrong result raises `AccuracyError` instead."""

from typing import ClassVar


class InputError(ValueError):
    """Something given to acccheck cannot be used. The message says it all; no traceback is due."""


class SettingError(InputError):
    """An environment variable or keyword has a value that cannot be understood."""


class OutOfBoundsError(RuntimeError):
    """In the interpreter, a load or a store lies outside every tensor of the launch."""

    # The files of kernels whose stray access is in a report. Their stray loads then give zeros, so
    # that the program goes on, as it would on a GPU.
    reported: ClassVar[set[str]] = set()
    file = ""
