"""Numbers and sizes as people type them, for the settings and for `replay.py`."""

from __future__ import annotations

import re

from .switches import normalized

_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
# Whoever writes 8 or 16000 for a size means gigabytes or megabytes, and we cannot know which.
_LEAST_WITHOUT_UNIT = 100_000


class Ambiguous(ValueError):
    """A value has two likely meanings. The message says how to write each."""


def parse_number(text: str) -> float:
    """Takes a decimal comma too, unless it could separate thousands. Raises ValueError."""
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        raise Ambiguous("write decimals with a point, and thousands with no separator")
    return float(text.replace(",", "."))


def parse_size(text: str) -> int:
    """Such as `500MB`, `1.5 GiB` or `8Gi`. Raises ValueError."""
    match = re.fullmatch(r"([\d.,_]+(?:e\+?\d\d?)?) ?(([kmgt]?)i?b?)", normalized(text))
    if not match:
        raise ValueError(text)
    number = parse_number(match[1])
    if not match[2] and 0 < number < _LEAST_WITHOUT_UNIT:
        raise Ambiguous(f"it has no unit: write {match[1]}GB, {match[1]}MB or {match[1]}B")
    return int(number * _BYTES[match[3]])


def parse_cap(text: str) -> int | None:
    """A value of ACCCHECK_MAX_MEMORY. None leaves the cap to follow the device's free memory."""
    return None if normalized(text) in ("", "auto", "automatic", "default") else parse_size(text)
