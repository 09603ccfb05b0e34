"""What `import torch` runs, through the torch.backends entry point.

It must be tiny and never raise: it only waits for Inductor to be imported.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

from .base.switches import SWITCH_WORDS, normalized

_COMPILER = "torch._inductor.compile_fx"
# Inherited by child processes, so that compile workers and data loaders end in silence.
_ANNOUNCED = "_ACCCHECK_ANNOUNCED"
_OUR_COMMAND = "command"


def install() -> None:
    """Patches `compile_fx` now if Inductor has been imported, and else as soon as it is."""
    if _is_on("ACCCHECK_INTERPRET"):
        # Triton reads it as it is imported.
        os.environ["TRITON_INTERPRET"] = "1"
    if _is_on("ACCCHECK", "check", "dump") and os.environ.get(_ANNOUNCED) != _OUR_COMMAND:
        _watch_job()
    if _COMPILER in sys.modules:
        _hook_inductor()
    elif not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def install_now() -> None:
    """For callers that cannot count on the entry point, or that are about to compile."""
    install()
    importlib.import_module(_COMPILER)


@contextlib.contextmanager
def unannounced() -> Iterator[None]:
    """For our own commands, which are not a user's program that forgot to compile."""
    before = os.environ.get(_ANNOUNCED)
    os.environ[_ANNOUNCED] = _OUR_COMMAND
    try:
        yield
    finally:
        os.environ.pop(_ANNOUNCED, None)
        if before is not None:
            os.environ[_ANNOUNCED] = before


class _Watcher:
    """An import finder that calls us when Inductor's compiler has been loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _COMPILER:
            return None
        place = sys.meta_path.index(self)
        del sys.meta_path[place]
        try:
            spec = importlib.util.find_spec(name)
        finally:
            # The caller may only be asking whether the module exists.
            sys.meta_path.insert(place, self)
        if spec is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """The module's own loader, followed by our patches."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # The import system does this too, but only after we return.
        sys.modules["torch._inductor"].compile_fx = module  # type: ignore[attr-defined]
        _hook_inductor()


def _hook_inductor() -> None:
    try:
        from .hooks import compile_fx

        compile_fx.install(interpret=_is_on("ACCCHECK_INTERPRET"))
    except Exception as error:
        from .base.guard import swallowed
        from .base.log import logger

        swallowed("hooking into torch", error)
        if any(name.startswith("ACCCHECK") for name in os.environ):
            logger.error(f"cannot hook into this torch, so nothing is checked: {error!r}")


def _is_on(variable: str, *modes: str) -> bool:
    """A value that cannot be understood counts as off here. The first compilation reports it."""
    word = normalized(os.environ.get(variable, ""))
    return word in modes or SWITCH_WORDS.get(word, False)


def _watch_job() -> None:
    from .base.guard import guard
    from .session import activation

    is_first = _ANNOUNCED not in os.environ
    os.environ[_ANNOUNCED] = "1"
    with guard("watching the job"):
        activation.watch_job(announced=is_first)
