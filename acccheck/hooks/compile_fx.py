"""Where acccheck enters torch: `compile_fx`, which every user of Inductor calls.

With checking off, only that and the start of code generation are patched, and they pass everything
through. The rest go in when checking is first asked for.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
from inspect import signature
from typing import Any

import torch

from ..base.errors import SettingError
from ..base.guard import swallowed
from ..base.log import logger, printable
from ..base.patching import MissingTarget, Patch, PatchSet
from ..base.skips import Reason, SkipReason
from ..inductor import aoti, caches, sandbox
from ..inductor.frontend import has_python_wrapper
from ..inductor.sandbox import is_unhooked, unhooked
from ..session import activation
from ..session.exit_status import end_program
from ..session.state import Session
from ..settings import Fallback

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)


def install(*, interpret: bool) -> None:
    """Patches `compile_fx`. With `interpret`, CPU tensors get Triton kernels from here on."""
    _ENTRY.install()
    if interpret:
        from ..inductor import triton_on_cpu

        triton_on_cpu.install()
    # A saved artifact runs without a compilation.
    with contextlib.suppress(SettingError):
        if activation.requested():
            ready()


def uninstall() -> None:
    if patches := _checking_patches():
        patches.undo()
    _ENTRY.undo()


def ready() -> bool:
    """Installs the patches that checking needs, and says whether this torch has their targets."""
    if patches := _checking_patches():
        patches.install()
    return patches is not None


@functools.cache
def _checking_patches() -> PatchSet | None:
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    supported = "acccheck supports torch {}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)
    try:
        if version < OLDEST_TORCH:
            raise MissingTarget("it is too old")
        from ..inductor.planner import planning
        from . import calls, packages

        own = [*calls.PATCHES, *packages.PATCHES]
        patches = PatchSet([*planning.PATCHES, caches.PATCH, sandbox.PATCH, *own])
        patches.install()
    except Exception as error:
        if not isinstance(error, MissingTarget):
            swallowed("patching torch", error)
        why = f"torch {torch.__version__} cannot be checked ({error}); {supported}"
        logger.error(f"{why}. The program runs unchecked.")
        return None
    if version > NEWEST_TORCH:
        logger.warning(f"torch {torch.__version__} is untested; {supported}.")
    return patches


def _compile_fx(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Reads the settings, marks the graph so that it gets a plan, and wraps what comes back."""
    if is_unhooked():
        return original(*args, **kwargs)
    session = _session_or_exit()
    # All ranks get the same cache key. If one missed the cache where the others hit it, it would
    # wait alone in the collectives of a compilation.
    if not ((session or activation.rank_is_excluded()) and ready()):
        return original(*args, **kwargs)

    def compile_graph(module: Any, settings: Any) -> Any:
        with unhooked():
            return original(module, inputs, **{**options, "config_patches": settings})

    try:
        (_, graph), (_, inputs), *rest = signature(original).bind(*args, **kwargs).arguments.items()
        options, compilation = dict(rest), None
        patches, needs_twin = _patches(session, graph, options.get("config_patches") or {})
        if session and (needs_twin or session.settings.compares_graphs):
            from .whole_graph import Compilation

            compilation = Compilation(session, compile_graph, inputs, options)
    except Exception as error:
        reason = swallowed("preparing a compilation", error)
        if session:
            session.skip_kernels("that could not be prepared", reason)
        with unhooked():
            return original(*args, **kwargs)
    if compilation is None:
        return compile_graph(graph, patches)
    return compilation.checked(graph, patches, needs_twin=needs_twin)


def _patches(session: Session | None, graph: Any, given: Any) -> tuple[dict[str, Any], bool]:
    """Inductor's settings for the graph, and whether only a twin of it can be checked."""
    if has_python_wrapper(given):
        return caches.marked(given, graph), False
    if session and aoti.is_compiling_package():
        why = SkipReason(Reason.WRAPPER, "use aoti_compile_and_package, which is checked")
        session.skip_kernels("without a Python wrapper", why)
        return given, False
    if session and session.settings.fallback != Fallback():
        session.note("with a C++ wrapper", "gets the Python wrapper, which ACCCHECK_FALLBACK needs")
        return caches.marked(aoti.with_python_wrapper(given), graph), False
    return given, True


def _generate_code(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A worker that compiles in a subprocess never sees compile_fx, only the config it left.
    if caches.is_marked():
        ready()
    return original(*args, **kwargs)


def _session_or_exit() -> Session | None:
    """The session that the settings ask for. A wrong one ends the program, which has just begun."""
    try:
        return activation.refresh()
    except SettingError as error:
        logger.error(printable(str(error)))
        activation.withdraw_announcement()
        if multiprocessing.current_process().daemon:
            raise  # a pool passes an exception on, but waits for ever for a worker that has exited
    except Exception as error:
        reason = swallowed("starting a session", error)
        logger.error(printable(f"{reason}. The graph runs unchecked."))
        return None
    # Dynamo would bury an exception in a traceback, or swallow it and run the program unchecked.
    end_program(2)


_CODEGEN = "torch._inductor.compile_fx:_InProcessFxCompile.codegen_and_compile"
_COMPILE_FX = Patch.around("torch._inductor.compile_fx:compile_fx", _compile_fx)
_ENTRY = PatchSet([_COMPILE_FX, Patch.around(_CODEGEN, _generate_code, optional=True)])
