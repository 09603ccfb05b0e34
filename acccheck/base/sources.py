"""Places in the user's code, as people write them."""

from __future__ import annotations

import os


def shorten(source: str) -> str:
    """`file:line`, relative to the current directory if the file is below it."""
    try:
        return source.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:
        return source
