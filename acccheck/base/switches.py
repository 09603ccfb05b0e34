"""The environment variables that are on or off, and that mean something without ACCCHECK=1."""

from __future__ import annotations

from collections.abc import Mapping

from .errors import SettingError

SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("", "0", "false", "off", "no"), False),
}


def interpreting(environment: Mapping[str, str]) -> bool:
    return _lone_switch(environment, "ACCCHECK_INTERPRET")


def is_strict(environment: Mapping[str, str]) -> bool:
    """For reading a report, which needs no ACCCHECK=1."""
    return _lone_switch(environment, "ACCCHECK_STRICT")


def _lone_switch(environment: Mapping[str, str], name: str) -> bool:
    text = environment.get(name, "")
    if squeeze(text) not in SWITCH_WORDS:
        raise SettingError(f"{name}={text!r} is not understood: it takes 1 or 0")
    return switch(text)


def squeeze(text: str) -> str:
    return "".join(text.split()).lower()


def switch(text: str) -> bool:
    return SWITCH_WORDS[squeeze(text)]
