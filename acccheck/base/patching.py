"""Replacing attributes of other packages, in a way that is verified first and can be undone."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

_INHERITED = object()


class MissingTarget(LookupError):
    """What a patch replaces does not exist in the installed version of its package."""


@dataclass(frozen=True)
class Patch:
    """One attribute to replace.

    `target` is "module:attribute.path", and `wrap` maps the original to its replacement.
    """

    target: str
    wrap: Callable[[Any], Any]
    # For what exists in some supported versions only.
    optional: bool = False

    def locate(self) -> tuple[Any, str] | None:
        module, _, path = self.target.partition(":")
        *parents, name = path.split(".")
        try:
            owner = importlib.import_module(module)
            for parent in parents:
                owner = getattr(owner, parent)
            getattr(owner, name)
        except (ImportError, AttributeError) as error:
            if self.optional:
                return None
            raise MissingTarget(self.target) from error
        return owner, name


class PatchSet:
    """Patches that go in together or not at all, and can be undone. Also a context manager.

    Every target is looked up before any is replaced, so a torch that lacks one is left untouched.
    """

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._patches = tuple(patches)
        self._originals: list[tuple[Any, str, Any]] | None = None

    @property
    def installed(self) -> bool:
        return self._originals is not None

    def install(self) -> None:
        if self.installed:
            return
        located = [(patch, place) for patch in self._patches if (place := patch.locate())]
        self._originals = []
        for patch, (owner, name) in located:
            current = getattr(owner, name)
            # A class must get back its own staticmethod or classmethod, not the bound function.
            original = vars(owner).get(name, _INHERITED) if inspect.isclass(owner) else current
            self._originals.append((owner, name, original))
            setattr(owner, name, patch.wrap(current))

    def undo(self) -> None:
        for owner, name, original in reversed(self._originals or []):
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        self._originals = None

    def __enter__(self) -> PatchSet:
        self.install()
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
