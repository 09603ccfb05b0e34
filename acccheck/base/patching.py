"""Replacing attributes of other packages, in a way that is verified first and can be undone."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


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

    @classmethod
    def around(cls, target: str, hook: Callable[..., Any], *, optional: bool = False) -> Patch:
        """Replaces a function or method by one that calls `hook(original, *args, **kwargs)`."""

        def wrap(original: Any) -> Any:
            return functools.wraps(original)(lambda *a, **k: hook(original, *a, **k))

        return cls(target, wrap, optional)

    def locate(self) -> tuple[Any, str] | None:
        module, _, path = self.target.partition(":")
        parents, _, name = path.rpartition(".")
        try:
            getattr(owner := pkgutil.resolve_name(f"{module}:{parents}"), name)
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
        self._undoing, self.installed = contextlib.ExitStack(), False

    def install(self) -> None:
        if self.installed:
            return
        located = [(patch, place) for patch in self._patches if (place := patch.locate())]
        self.installed = True
        for patch, (owner, name) in located:
            current = getattr(owner, name)
            # A class must get back its own staticmethod or classmethod, not the bound function.
            # `mock.patch` would undo by deleting, which a function's `__code__` does not allow.
            own = dict(vars(owner)) if inspect.isclass(owner) else {name: current}
            setattr(owner, name, patch.wrap(current))
            if name in own:
                self._undoing.callback(setattr, owner, name, own[name])
            else:
                self._undoing.callback(delattr, owner, name)

    def undo(self) -> None:
        self._undoing.close()
        self.installed = False

    def __enter__(self) -> PatchSet:
        self.install()
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
