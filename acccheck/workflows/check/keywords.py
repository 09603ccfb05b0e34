"""Sorts the keywords given to `check` into its own, `torch.compile`'s and the model's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from ...base.errors import InputError

_OF_COMPILE = ("fullgraph", "dynamic", "backend", "mode", "options")
_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Options:
    """The keywords of `acccheck.check` itself, which docs/check.md describes."""

    comparator: Callable[[Any, Any], bool] | None = None
    compile: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    backward: bool = True
    earlier: Sequence[tuple[Any, ...]] = ()


def split(function: Any, keywords: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Returns `check`'s options and the model's keywords. An ambiguous keyword is an error."""
    named, takes_any = _parameters(function)
    own = {f.name: keywords[f.name] for f in fields(Options) if f.name in keywords}
    for name in own.keys() & named:
        raise InputError(
            f"{name}= is a keyword of both acccheck.check and the model. Give the model its own "
            f"with functools.partial(model, {name}=...), or wrap it in a function"
        )
    direct = {name: keywords[name] for name in _OF_COMPILE if name in keywords.keys() - named}
    for name in direct if takes_any else ():
        raise InputError(
            f"{name}= may be meant for torch.compile or for the model's **kwargs. Write "
            f"compile={{{name!r}: ...}} for the one, or functools.partial(model, {name}=...)"
        )
    for name in ("compile", "settings"):
        if not isinstance(own.get(name, {}), Mapping):
            raise InputError(f"{name}= takes a dict of keywords")
    for name in direct.keys() & own.get("compile", {}).keys():
        raise InputError(f"{name} is given twice: by itself and in compile=")
    if not all(isinstance(call, tuple) for call in own.get("earlier", ())):
        raise InputError("earlier= takes a list with a tuple of arguments for each call")
    rest = {name: value for name, value in keywords.items() if name not in (*own, *direct)}
    own["compile"] = {**own.get("compile", {}), **direct}
    return Options(**own), rest


def signature(function: Any) -> inspect.Signature | None:
    function = getattr(function, "_orig_mod", function)
    try:
        return inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        )
    except (TypeError, ValueError):  # a builtin
        return None


def _parameters(function: Any) -> tuple[set[str], bool]:
    """The keywords that it names, less those a `partial` has bound; and whether it takes any."""
    found = signature(function)
    kinds = {name: p.kind for name, p in found.parameters.items()} if found else {}
    by_keyword = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
    named = {name for name, kind in kinds.items() if kind in by_keyword}
    return named.difference(getattr(function, "keywords", ())), (
        _Parameter.VAR_KEYWORD in kinds.values()
    )
