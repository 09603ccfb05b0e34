"""Writes op calls as Python source.

Plans, graph dumps, minimized scripts and the HTML report all show ops as Python. They differ only
in how they name a tensor or a device, so each passes a `special` function for those values and
shares the rest. The text needs `torch` in scope, and `inf` and `nan` from `math`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

# Gives the text of a value that the caller prints in its own way, and None for any other value.
Special = Callable[[Any], "str | None"]

_PRINTED_BY_REPR = (bool, int, float, str, torch.dtype, torch.layout, torch.memory_format)


class Unprintable(ValueError):
    """A graph holds an argument or a function that Python source cannot name."""


def literal(value: Any, special: Special) -> str:
    """Returns an expression for an op's argument. Tuples become lists, which ATen also takes."""
    if (text := special(value)) is not None:
        return text
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(literal(item, special) for item in value)}]"
    if isinstance(value, dict):
        items = (f"{literal(k, special)}: {literal(v, special)}" for k, v in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, complex):  # its repr loses the sign of a zero, and `infj` is no name
        return f"complex({value.real!r}, {value.imag!r})"
    if value is None or isinstance(value, _PRINTED_BY_REPR):
        return repr(value)
    raise Unprintable(f"an argument of type {type(value).__name__}")


def call(function: str, args: Iterable[Any], kwargs: Mapping[str, Any], special: Special) -> str:
    parts = [literal(value, special) for value in args]
    parts += [f"{name}={literal(value, special)}" for name, value in kwargs.items()]
    return f"{function}({', '.join(parts)})"


def definition(name: str, parameters: Iterable[str], body: Iterable[str]) -> str:
    """Returns a `def` whose body has these lines."""
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *(list(body) or ["pass"])])
