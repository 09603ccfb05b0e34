"""Reads words and on/off values as people type them into the environment.

The other settings are in `settings.py`. These are apart because `import torch` reads some of them,
and because two switches mean something without ACCCHECK=1.
"""

from __future__ import annotations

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
