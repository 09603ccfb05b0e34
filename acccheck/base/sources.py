"""Places in the user's code, and whose code a lowering, a pass or a kernel is."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Torch, what its compiler is built from, and our own wrappers around it.
_NOT_FOREIGN = {"torch", "triton", "sympy", "typing_extensions", "acccheck"}


def shorten(source: str) -> str:
    """`file:line`, relative to the current directory if the file is below it."""
    try:
        return source.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:
        return source


@dataclass(frozen=True)
class Owner:
    """Who wrote a piece of code that is not torch's: the user, or a package that they installed.

    A fault in such code must not be sent to PyTorch. As text it reads "your code (model.py:12)" or
    "the package vllm (.../fusion.py:80)".
    """

    module: str  # what `acccheck minimize --import` takes: a module's name, or a script's path
    source: str  # file:line
    package: str = ""  # empty for the user's own code

    @property
    def import_name(self) -> str:
        return Path(self.module).stem if self.module.endswith(".py") else self.module

    def __str__(self) -> str:
        who = f"the package {self.package}" if self.package else "your code"
        return f"{who} ({shorten(self.source)})"


@dataclass(frozen=True)
class Extension:
    """Something that takes part in a compilation and is not torch's. Dumps store these."""

    what: str  # for people, as in "the lowering of aten.exp"
    owner: Owner
    # For a pass: its key in Inductor's config, and an expression for it within its module.
    option: str = ""
    expression: str = ""
    is_called: bool = False  # a custom op or a function in the graph, which eager runs too

    def __str__(self) -> str:
        return f"{self.what}, from {self.owner}"


def owner_of(code: object) -> Owner | None:
    """Whose function, callable object or Triton kernel this is; None if it is all torch's.

    Torch wraps what it is given, so this looks through partials, decorators and closures.
    """
    for function in _functions(code, {}):
        module = function.__globals__.get("__name__") or "torch"
        package = module.partition(".")[0]
        if package not in _NOT_FOREIGN and package not in sys.stdlib_module_names:
            file, line = function.__code__.co_filename, function.__code__.co_firstlineno
            is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
            # A loose file is found only from its own folder, so it goes by its path.
            is_loose = not is_installed and module == Path(file).stem
            is_script = module == "__main__" or is_loose
            package = package if is_installed and not is_script else ""
            return Owner(file if is_script else module, f"{file}:{line}", package)
    return None


def _functions(code: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """The Python functions that a call of `code` may run, the outermost first."""
    if id(code) in seen or inspect.isclass(code) or not callable(code):
        return
    seen[id(code)] = code
    parts: list[Any] = []
    if inspect.isfunction(code):
        yield code
        for cell in code.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                parts.append(cell.cell_contents)
    elif inspect.ismethod(code):
        parts = [code.__func__]
    elif isinstance(code, functools.partial):
        parts = [code.func, *code.args, *code.keywords.values()]
    else:
        # Triton keeps a kernel's function in `fn`, and torch a custom op's in `_init_fn`.
        held = getattr(code, "__dict__", {})
        parts = [type(code).__call__, *map(held.get, ("fn", "_init_fn", "__wrapped__"))]
    for part in parts:
        yield from _functions(part, seen)
