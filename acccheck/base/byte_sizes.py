"""A number of bytes as people type it. Apart from the settings, since `replay.py` reads one too."""

from __future__ import annotations

import re

_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def parse_size(text: str) -> int:
    """Such as `500MB` or `1.5 GiB`. Raises ValueError."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt]?)(?:i?b)?", "".join(text.split()).lower())
    if not match:
        raise ValueError(text)
    return int(float(match[1]) * _BYTES[match[2]])
