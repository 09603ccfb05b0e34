"""The errors for input that cannot be used. A wrong result raises `AccuracyError` instead."""


class InputError(ValueError):
    """Something given to acccheck cannot be used. The message says it all; no traceback is due."""


class SettingError(InputError):
    """An environment variable or keyword has a value that cannot be understood."""
