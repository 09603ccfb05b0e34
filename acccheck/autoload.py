"""What `import torch` runs, through the torch.backends entry point.

It must be tiny and never raise: it only waits for Inductor to be imported.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

from .base.parsing import SWITCH_WORDS, normalized

_COMPILER, _CONFIG = "torch._inductor.compile_fx", "torch._inductor.config"
_TRITON = "triton"
# Ways to compiled code that do not import the compiler first: a function for each module.
_SIDE_DOORS = {
    "torch._inductor.output_code": "CompiledFxGraph.__call__",
    "torch._inductor.debug": "aot_inductor_minifier_wrapper",
    "torch._inductor.package": "load_package",
}
_watched_doors: list[Any] = []  # each a `PatchSet`
# Inherited by child processes, so that compile workers and data loaders end in silence.
_ANNOUNCED = "_ACCCHECK_ANNOUNCED"
_OUR_COMMAND = "command"
_AGAINST_EAGER = "_ACCCHECK_AGAINST_EAGER"  # as in `program/`, which is not worth importing


def install() -> None:
    """Patches `compile_fx` now if Inductor has been imported, and else as soon as it is."""
    if _is_on("ACCCHECK_INTERPRET"):
        # Triton reads it as it is imported.
        os.environ["TRITON_INTERPRET"] = "1"
        if _TRITON in sys.modules:
            _imported(_TRITON)
    if _is_on("ACCCHECK", "check", "dump") and os.environ.get(_ANNOUNCED) != _OUR_COMMAND:
        _watch_job()
    if _AGAINST_EAGER in os.environ and hasattr(sys.modules.get("torch"), "compile"):
        _record_calls()
    if _CONFIG in sys.modules and not _has_watcher():
        _imported(_CONFIG)
    if _COMPILER in sys.modules:
        _hook_inductor()
    elif not _has_watcher():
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


def _has_watcher() -> bool:
    return any(isinstance(finder, _Watcher) for finder in sys.meta_path)


class _Watcher:
    """An import finder that calls us when Triton or certain modules of Inductor have loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in (_COMPILER, _CONFIG, _TRITON) and name not in _SIDE_DOORS:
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
        parent, _, name = module.__name__.rpartition(".")
        if parent:
            setattr(sys.modules[parent], name, module)
        _imported(module.__name__)


def _imported(name: str) -> None:
    if name == _COMPILER:
        _hook_inductor()
    elif name == _TRITON:
        _hook_triton()
    elif os.environ.get("ACCCHECK") or os.environ.get("ACCCHECK_FALLBACK"):
        from .base.errors import SettingError
        from .base.guard import guard
        from .settings import Settings

        # The first compilation reports a wrong setting.
        with guard("hooking into torch"), contextlib.suppress(SettingError):
            if not (settings := Settings.from_environment(os.environ)).active:
                return
            if name == _CONFIG:
                from .inductor.caches import mark_process

                mark_process(compiles_afresh=settings.compares_graphs)
            elif _COMPILER not in sys.modules:
                _watch_door(f"{name}:{_SIDE_DOORS[name]}")


def _watch_door(target: str) -> None:
    """Its first call imports the compiler, which cannot be done in the middle of this import."""
    from .base.patching import Patch, PatchSet

    def enter(*args: Any, **kwargs: Any) -> Any:
        install_now()  # replaces this function with the real hook
        owner, name = patch.locate()  # type: ignore[misc]
        return getattr(owner, name)(*args, **kwargs)

    patch = Patch(target, lambda _: enter, optional=True)
    _watched_doors.append(PatchSet([patch]))
    _watched_doors[-1].install()


def _hook_triton() -> None:
    if _is_on("ACCCHECK_INTERPRET"):
        from .base.guard import guard

        with guard("starting the interpreter"):
            from .inductor import triton_driver

            triton_driver.install()


def _hook_inductor() -> None:
    while _watched_doors:
        _watched_doors.pop().undo()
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


@functools.cache
def _record_calls() -> None:
    from .base.guard import guard
    from .program import RunRequest
    from .program.recording import CallRecorder

    with guard("preparing to record the program's calls"):
        CallRecorder(RunRequest.parse(os.environ[_AGAINST_EAGER])).install()


def _watch_job() -> None:
    from .base.guard import guard
    from .session import activation

    is_first = _ANNOUNCED not in os.environ
    os.environ[_ANNOUNCED] = "1"
    with guard("watching the job"):
        activation.watch_job(announced=is_first)
