"""The settings, and how they are read from the environment or from keywords."""

from __future__ import annotations

import dataclasses
import difflib
import importlib.util
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .base.byte_sizes import parse_size
from .base.errors import SettingError
from .base.switches import SWITCH_WORDS, squeeze, switch
from .tolerance import Tolerances

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Globs:
    """Comma-separated name patterns; one that starts with `!` excludes."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Globs:
        patterns = [pattern for pattern in squeeze(text).split(",") if pattern]
        if "!" in patterns:
            raise ValueError("'!' needs a pattern after it")
        return cls(
            tuple(pattern for pattern in patterns if not pattern.startswith("!")),
            tuple(pattern[1:] for pattern in patterns if pattern.startswith("!")),
        )

    def matches(self, *names: str) -> bool:
        def any_of(patterns: tuple[str, ...]) -> bool:
            return any(fnmatchcase(name.lower(), glob) for name in names for glob in patterns)

        return (not self.include or any_of(self.include)) and not any_of(self.exclude)


@dataclass(frozen=True)
class Fallback:
    """Whose outputs the reference replaces: kernels by name, and those that fail."""

    named: Globs | None = None
    failed: bool = False

    @classmethod
    def parse(cls, text: str) -> Fallback:
        words = squeeze(text).split(",")
        names = ",".join(word for word in words if word not in ("", "failed"))
        return cls(Globs.parse(names) if names else None, "failed" in words)

    def names(self, *names: str) -> bool:
        return self.named is not None and self.named.matches(*names)


@dataclass(frozen=True)
class Settings:
    mode: str = "off"  # off, check or dump
    dir: Path = Path("acccheck_debug")
    on_fail: str = "log"
    tolerance: Tolerances | None = None
    kernels: Globs = Globs()
    library: bool = False
    stages: bool = True
    budget: float | None = None
    fallback: Fallback = Fallback()
    log: str = "warning"
    ranks: frozenset[int] | None = None
    max_snapshots: int = 3
    max_disk: int = 4 * 2**30
    max_memory: int | None = None  # None follows the device: see `memory_cap`
    trace_crash: bool = False
    comparator: Callable[[Any, Any], bool] | None = None
    strict: bool = False

    @property
    def active(self) -> bool:
        """Whether compiled graphs need a plan: a fallback does, even with checking off."""
        return self.mode != "off" or self.fallback != Fallback()

    def memory_cap(self, device: torch.device | str) -> int:
        """The bytes that one check may allocate on this device, as things stand now."""
        from .base.memory_cap import default_cap

        return default_cap(device) if self.max_memory is None else self.max_memory

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Settings:
        given = _given(environment)
        # Off changes nothing, so a stale value of another variable must not stop a program.
        switches = {field: item for field, item in given.items() if field in ("mode", "fallback")}
        return cls()._parsed(given) if cls()._parsed(switches).active else cls()

    def with_keywords(self, **keywords: Any) -> Settings:
        """A keyword is a variable's name in lower case, without its prefix."""
        comparator = keywords.pop("comparator", None) or self.comparator
        if comparator is not None and not callable(comparator):
            raise SettingError("comparator takes a function of (actual, expected)")
        for name in keywords.keys() - _VARIABLES.keys():
            raise SettingError(f"unknown setting {name!r}{_suggestion(name, list(_VARIABLES))}")
        given = {
            name: (name, _as_text(value)) for name, value in keywords.items() if value is not None
        }
        return dataclasses.replace(self._parsed(given), comparator=comparator)

    def _parsed(self, given: Mapping[str, tuple[str, str]]) -> Settings:
        values = {}
        for field, (name, text) in given.items():
            parse, takes = _VARIABLES[field]
            try:
                values[field] = parse(text)
            except (KeyError, ValueError) as error:
                why = f" ({error})" if field in ("tolerance", "kernels", "fallback") else ""
                raise SettingError(
                    f"{name}={text!r} is not understood{why}: it takes {takes}"
                ) from None
        return dataclasses.replace(self, **values)


def unknown_variables(environment: Mapping[str, str]) -> list[str]:
    """A warning for each ACCCHECK_* name that means nothing."""
    known = [*map(_variable, _VARIABLES), "ACCCHECK_INTERPRET"]
    return [
        f"{name} is not a setting and is ignored{_suggestion(name, known)}"
        for name in sorted(environment)
        if name.startswith("ACCCHECK_") and name not in known
    ]


def _given(environment: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """For each field that is set: the variable that set it, and its text."""
    given = _npu_aliases(environment)
    for field in _VARIABLES:
        if (text := environment.get(_variable(field), "")).strip():
            given[field] = (_variable(field), text)
    return given


def _npu_aliases(environment: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    given = {}
    for name, field in _NPU_ALIASES.items():
        text = environment.get(name, "")
        if not text.strip() or (field == "mode" and SWITCH_WORDS.get(squeeze(text)) is False):
            continue
        dumps = name.endswith("DUMP_FX_GRAPH") and SWITCH_WORDS.get(squeeze(text))
        given[field] = (name, "dump" if dumps else text)
    # With torch_npu installed the names are its own.
    return {} if given and importlib.util.find_spec("torch_npu") else given


def _variable(field: str) -> str:
    return "ACCCHECK" if field == "mode" else f"ACCCHECK_{field.upper()}"


def _suggestion(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return f"; did you mean {close[0]}?" if close else ""


def _as_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, (list, tuple, set, frozenset, range)):
        return ",".join(map(str, value))
    return str(value)


def _mode(text: str) -> str:
    if squeeze(text) in ("dump", "check"):
        return squeeze(text)
    return "check" if switch(text) else "off"


def _one_of(*words: str) -> Callable[[str], str]:
    return lambda text: words[words.index(squeeze(text))]


def _budget(text: str) -> float:
    text = squeeze(text)
    share = float(text.removesuffix("%")) / 100 if text.endswith("%") else float(text)
    # A bare 2 could mean 2% or 200%.
    if not math.isfinite(share) or share < 0 or (share >= 1 and not text.endswith("%")):
        raise ValueError(text)
    return share


def _count(text: str) -> int:
    if not squeeze(text).isdigit():
        raise ValueError(text)
    return int(squeeze(text))


def _ranks(text: str) -> frozenset[int] | None:
    if squeeze(text) == "all":
        return None
    ranks: set[int] = set()
    for part in squeeze(text).split(","):
        first, dash, last = part.partition("-")
        span = range(_count(first), _count(last if dash else first) + 1)
        # No job has a million ranks; a typo must not fill the memory.
        if not 0 < len(span) <= 2**20:
            raise ValueError(text)
        ranks.update(span)
    return frozenset(ranks)


_VARIABLES: dict[str, tuple[Callable[[str], Any], str]] = {
    "mode": (_mode, "1 (check), dump or 0 (off)"),
    "dir": (lambda text: Path(text.strip()), "a folder"),
    "on_fail": (_one_of("log", "raise", "exit"), "log, raise or exit"),
    "strict": (switch, "1 or 0"),
    "tolerance": (Tolerances.parse, "rtol=1e-3,atol=1e-5 or bf16:rtol=2e-2;fp32:atol=1e-6"),
    "kernels": (Globs.parse, "comma-separated name globs, such as triton_red_*,!*softmax*"),
    "library": (switch, "1 or 0"),
    "stages": (switch, "1 or 0"),
    "budget": (_budget, "a share of the run time, such as 2%"),
    "fallback": (Fallback.parse, "comma-separated name globs, or failed"),
    "log": (_one_of("warning", "info", "debug"), "warning, info or debug"),
    "ranks": (_ranks, "all, or ranks such as 0,4-7"),
    "max_snapshots": (_count, "a whole number"),
    "max_disk": (parse_size, "a size, such as 500MB"),
    "max_memory": (parse_size, "a size, such as 8GB"),
    "trace_crash": (switch, "1 or 0"),
}

# Checking comes after dumping, and so wins when both are set: it dumps what fails.
_NPU_ALIASES = {
    "INDUCTOR_ASCEND_DUMP_FX_GRAPH": "mode",
    "INDUCTOR_ASCEND_CHECK_ACCURACY": "mode",
    "INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL": "tolerance",
    "INDUCTOR_ASCEND_FX_GRAPH_CACHE": "dir",
}
