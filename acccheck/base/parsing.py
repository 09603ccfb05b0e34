"""Reads switches, numbers and sizes as people type them into the environment.

This is apart from `settings.py` because `import torch` and a dump's `replay.py` need it too.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from .errors import SettingError

SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("", "0", "false", "off", "no"), False),
}
# Docker's --env-file and Windows' `set` keep the quotes of a value, and word processors curl them.
QUOTES = "\"'\u2018\u2019\u201c\u201d"


def interpreting(environment: Mapping[str, str]) -> bool:
    """Whether Triton kernels are to run on the CPU. Raises SettingError."""
    return _lone_switch(environment, "ACCCHECK_INTERPRET")


def is_strict(environment: Mapping[str, str]) -> bool:
    """Whether only a `verified` run is accepted. Raises SettingError."""
    return _lone_switch(environment, "ACCCHECK_STRICT")


def _lone_switch(environment: Mapping[str, str], name: str) -> bool:
    text = environment.get(name, "")
    if normalized(text) not in SWITCH_WORDS:
        raise SettingError(f"{name}={text!r} is not understood: it takes 1 or 0")
    return switch(text)


def normalized(text: str) -> str:
    """In lower case, without quotes, and with one space between words."""
    return " ".join(text.translate(dict.fromkeys(map(ord, QUOTES))).lower().split())


def switch(text: str) -> bool:
    """Raises KeyError for a word that is neither on nor off."""
    return SWITCH_WORDS[normalized(text)]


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
