"""The settings, and how they are read from the environment or from keywords."""

from __future__ import annotations

import dataclasses
import difflib
import importlib.util
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .base.errors import SettingError, reraise_interrupt
from .base.parsing import (
    QUOTES,
    SWITCH_WORDS,
    Ambiguous,
    normalized,
    parse_cap,
    parse_number,
    parse_size,
    switch,
)
from .tolerance import Tolerances

if TYPE_CHECKING:
    import torch

# The value of ACCCHECK_STAGES that has every call of every graph compared with eager.
EVERY_CALL = "all"
_NONE = ("none", *(word for word, is_on in SWITCH_WORDS.items() if not is_on))
_TIME_UNITS = {"": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600}


@dataclass(frozen=True)
class Globs:
    """Name patterns, such as `triton_*,!*softmax*`, matched without regard to case.

    One that starts with `!` excludes. With none that includes, every other name matches.
    """

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Globs:
        patterns = _items(text)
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
    """The kernels whose outputs the eager reference overwrites: by name, and those that fail."""

    named: Globs | None = None
    failed: bool = False

    @classmethod
    def parse(cls, text: str) -> Fallback:
        words = _items(text)
        if SWITCH_WORDS.get(normalized(text)):
            raise Ambiguous("say which kernels: all, or those that failed")
        names = ",".join(_glob(word) for word in words if word not in ("failed", *_NONE))
        return cls(Globs.parse(names) if names else None, "failed" in words)

    def spells(self, name: str) -> bool:
        """Whether the name is given in full, and not only matched by a pattern."""
        return self.named is not None and name.lower() in self.named.include

    def names(self, *names: str) -> bool:
        return self.named is not None and self.named.matches(*names)


@dataclass(frozen=True)
class Settings:
    """Everything that a user can choose, parsed. docs/reference.md describes each field.

    A field is set by the variable ACCCHECK_<FIELD> (`mode` by ACCCHECK itself), or by the keyword
    of `checking()` that has its name. Both go through the same parsers, as text.
    """

    mode: str = "off"  # off, check or dump
    dir: Path = Path("acccheck_debug")
    on_fail: str = "log"
    tolerance: Tolerances | None = None
    kernels: Globs = Globs()
    library: bool = False
    stages: bool | str = True  # or EVERY_CALL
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
    pure_ops: tuple[str, ...] = ()
    max_pause: float | None = None  # None follows the job: see `Session.diagnosing`

    @property
    def compares_graphs(self) -> bool:
        """Whether the whole-graph check is on, or under ACCCHECK=dump its recording."""
        return self.mode != "off" and bool(self.stages)

    @property
    def active(self) -> bool:
        """Whether compiled graphs need a plan: a fallback does, even with checking off."""
        return self.mode != "off" or self.fallback != Fallback()

    def memory_cap(self, device: torch.device | str, *, held: bool = False) -> int:
        """The bytes that one check may allocate on this device, as things stand now."""
        from .base.devices import default_cap

        return default_cap(device, held=held) if self.max_memory is None else self.max_memory

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Settings:
        """Raises SettingError, whose message names the variable and says what it takes."""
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
        given = {k: (k, _as_text(k, value)) for k, value in keywords.items() if value is not None}
        return dataclasses.replace(self._parsed(given), comparator=comparator)

    def _parsed(self, given: Mapping[str, tuple[str, str]]) -> Settings:
        values = {}
        for field, (name, text) in given.items():
            parse, takes = _VARIABLES[field]
            try:
                values[field] = parse(text)
            except (KeyError, ValueError) as error:
                reraise_interrupt(error)
                explains = field in ("tolerance", "kernels", "fallback")
                why = f" ({error})" if explains or isinstance(error, Ambiguous) else ""
                message = f"{name}={text!r} is not understood{why}: it takes {takes}"
                raise SettingError(message) from None
        return dataclasses.replace(self, **values)


def unknown_variables(environment: Mapping[str, str]) -> list[str]:
    """A warning for each name that looks like one of ours, such as ACCHECK, and means nothing."""
    known = [*map(_variable, _VARIABLES), "ACCCHECK_INTERPRET"]
    return [
        f"{name} is not a setting and is ignored{_suggestion(name.upper(), known)}"
        for name in sorted(environment)
        if name not in known and _looks_like_ours(name.upper())
    ]


def _looks_like_ours(name: str) -> bool:
    start = name.replace("_", "")[: len("ACCCHECK")]
    return name.startswith("A") and bool(_suggestion(start, ["ACCCHECK"]))


def _given(environment: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """For each field that is set: the variable that set it, and its text."""
    given = _npu_aliases(environment)
    for field in _VARIABLES:
        if normalized(text := environment.get(_variable(field), "")):
            given[field] = (_variable(field), text)
    return given


def _npu_aliases(environment: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    given = {}
    for name, field in _NPU_ALIASES.items():
        text = environment.get(name, "")
        is_on = SWITCH_WORDS.get(normalized(text))  # None if it is no such word
        if normalized(text) and not (field == "mode" and is_on is False):
            given[field] = (name, "dump" if is_on and name == _NPU_DUMP else text)
    # With torch_npu installed the names are its own.
    return {} if given and importlib.util.find_spec("torch_npu") else given


def _variable(field: str) -> str:
    return "ACCCHECK" if field == "mode" else f"ACCCHECK_{field.upper()}"


def _suggestion(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return f"; did you mean {close[0]}?" if close else ""


def _as_text(field: str, value: Any) -> str:
    if field in ("max_disk", "max_memory") and type(value) is int:
        return f"{value}B"
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, (list, tuple, set, frozenset, range)):
        return ",".join(map(str, value))
    return str(value)


def _mode(text: str) -> str:
    if normalized(text) in ("dump", "check"):
        return normalized(text)
    return "check" if switch(text) else "off"


def _stages(text: str) -> bool | str:
    return EVERY_CALL if normalized(text) == EVERY_CALL else switch(text)


def _one_of(*words: str) -> Callable[[str], str]:
    return lambda text: words[words.index(normalized(text))]


def _or_default(parse: Callable[[str], Any], *words: str) -> Callable[[str], Any]:
    """For a setting whose default is None, which these words ask for too."""
    return lambda text: None if normalized(text) in ("default", *words) else parse(text)


def _items(text: str) -> list[str]:
    """The items of a list, whether commas, semicolons or spaces separate them."""
    return re.findall(r"[^,; ]+", normalized(text).replace("! ", "!"))


def _glob(word: str) -> str:
    return "*" if word == "all" else word


def _kernels(text: str) -> Globs:
    if SWITCH_WORDS.get(normalized(text)) or normalized(text) == "all":
        return Globs()
    return Globs.parse(",".join(map(_glob, _items(text))))


def _op_names(text: str) -> tuple[str, ...]:
    """Takes `mylib::op`, `mylib.op` and `torch.ops.mylib.op.default` alike."""
    words = (word.removeprefix("torch.ops.") for word in _items(text) if word not in _NONE)
    parts = [_glob(word).replace("::", ".").split(".") for word in words]
    if any(len(part) < 2 and part != ["*"] for part in parts):
        raise Ambiguous("give each op with its namespace")
    return tuple("::".join(part[:2]) for part in parts)


def _folder(text: str) -> Path:
    """Does what a shell would have done, for a value from an env file or a job's YAML."""
    text = text.strip()
    if len(text) > 1 and text[0] in QUOTES and text[-1] in QUOTES:
        text = text[1:-1]
    return Path(os.path.expanduser(os.path.expandvars(text)))


def _tolerances(text: str) -> Tolerances:
    return Tolerances.parse(normalized(text))


def _budget(text: str) -> float:
    text = normalized(text)
    share = parse_number(text.removesuffix("%").strip()) / (100 if text.endswith("%") else 1)
    # A bare 2 could mean 2% or 200%.
    if not math.isfinite(share) or share < 0 or (share >= 1 and not text.endswith("%")):
        raise ValueError(text)
    return share


def _seconds(text: str) -> float:
    if normalized(text) in ("none", "inf", "unlimited"):
        return math.inf
    number, unit = re.split(r"(?=[a-z]|$)", normalized(text), maxsplit=1)
    if (seconds := parse_number(number.strip()) * _TIME_UNITS[unit.removesuffix("s")]) < 0:
        raise ValueError(text)
    return seconds


def _count(text: str) -> int:
    if not normalized(text).isdigit():
        raise ValueError(text)
    return int(normalized(text))


def _ranks(text: str) -> frozenset[int]:
    ranks: set[int] = set()
    for part in _items(re.sub(r" ?[-\u2013] ?", "-", normalized(text).strip("[]()"))) or [""]:
        first, dash, last = part.partition("-")
        span = range(_count(first), _count(last if dash else first) + 1)
        # No job has a million ranks; a typo must not fill the memory.
        if not 0 < len(span) <= 2**20:
            raise ValueError(text)
        ranks.update(span)
    return frozenset(ranks)


# For each field: its parser, which raises KeyError or ValueError, and what to say that it takes.
_VARIABLES: dict[str, tuple[Callable[[str], Any], str]] = {
    "mode": (_mode, "1 (check), dump or 0 (off)"),
    "dir": (_folder, "a folder"),
    "on_fail": (_one_of("log", "raise", "exit"), "log, raise or exit"),
    "strict": (switch, "1 or 0"),
    "tolerance": (
        _or_default(_tolerances, "auto", "automatic", "none"),
        "rtol=1e-3,atol=1e-5 or bf16:rtol=2e-2;fp32:atol=1e-6",
    ),
    "kernels": (_kernels, "comma-separated name globs, such as triton_red_*,!*softmax*"),
    "library": (switch, "1 or 0"),
    "stages": (_stages, "1, all or 0"),
    "pure_ops": (_op_names, "comma-separated globs of custom ops, such as mylib::rms_*"),
    "budget": (
        _or_default(_budget, "none", "off", "every launch"),
        "a share of the run time, such as 2%",
    ),
    "fallback": (Fallback.parse, "comma-separated name globs, or failed"),
    "log": (_one_of("warning", "info", "debug"), "warning, info or debug"),
    "ranks": (_or_default(_ranks, "all", "*"), "all, or ranks such as 0,4-7"),
    "max_snapshots": (_count, "a whole number"),
    "max_disk": (parse_size, "a size, such as 500MB"),
    "max_memory": (parse_cap, "a size, such as 8GB"),
    "max_pause": (_or_default(_seconds), "seconds, such as 30, or none for no limit"),
    "trace_crash": (switch, "1 or 0"),
}

# Checking comes after dumping, and so wins when both are set: it dumps what fails.
_NPU_DUMP = "INDUCTOR_ASCEND_DUMP_FX_GRAPH"
_NPU_ALIASES = {
    _NPU_DUMP: "mode",
    "INDUCTOR_ASCEND_CHECK_ACCURACY": "mode",
    "INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL": "tolerance",
    "INDUCTOR_ASCEND_FX_GRAPH_CACHE": "dir",
}
