"""Where acccheck enters torch: `compile_fx`, which every user of Inductor calls.

With checking off, only that and the start of code generation are patched, and they pass everything
through. The rest go in when checking is first asked for.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import multiprocessing
import weakref
from typing import Any

import torch

from ..base.errors import SettingError
from ..base.guard import guard, swallowed
from ..base.log import logger, printable
from ..base.patching import MissingTarget, Patch, PatchSet
from ..base.skips import Reason, SkipReason
from ..graph_check.packages.twin import CheckedKernels
from ..inductor import aoti, post_grad
from ..inductor.cache_mark import is_marked, marked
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
        from ..inductor import sandbox, stale_cache
        from ..inductor.planner import planning
        from . import cuda_graphs, packages

        call = Patch("torch._inductor.output_code:CompiledFxGraph.__call__", _call_graph)
        own = [*cuda_graphs.PATCHES, *packages.PATCHES, call]
        patches = PatchSet([*planning.PATCHES, stale_cache.PATCH, sandbox.PATCH, *own])
        patches.install()
    except Exception as error:
        if not isinstance(error, MissingTarget):
            swallowed("patching torch", error)
        logger.error(
            f"torch {torch.__version__} cannot be checked ({error}); {supported}. "
            "The program runs unchecked."
        )
        return None
    if version > NEWEST_TORCH:
        logger.warning(f"torch {torch.__version__} is untested; {supported}.")
    return patches


def _compile_fx(original: Any) -> Any:
    """Reads the settings, marks the graph so that it gets a plan, and wraps what comes back."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def compile_fx(*args: Any, **kwargs: Any) -> Any:
        if is_unhooked():
            return original(*args, **kwargs)
        session = _session_or_exit()
        # All ranks get the same cache key. If one missed the cache where the others hit it, it
        # would wait alone in the collectives of a compilation.
        if not ((session or activation.rank_is_excluded()) and ready()):
            return original(*args, **kwargs)
        try:
            (_, graph), (_, inputs), *rest = signature.bind(*args, **kwargs).arguments.items()
            options = dict(rest)
            patches, needs_twin = _patches(session, graph, options.get("config_patches") or {})
            compilation = None
            if session and (
                needs_twin or (session.settings.stages and session.settings.mode != "off")
            ):
                from .whole_graph import Compilation

                compilation = Compilation(session, inputs, options)
        except Exception as error:
            reason = swallowed("preparing a compilation", error)
            if session:
                session.skip_kernels("that could not be prepared", reason)
            with unhooked():
                return original(*args, **kwargs)

        def compile_graph(module: Any, settings: Any) -> Any:
            with unhooked():
                return original(module, inputs, **{**options, "config_patches": settings})

        if compilation is None:
            return compile_graph(graph, patches)
        if needs_twin:
            return compilation.checked(
                functools.partial(compilation.with_twin, compile_graph), graph, patches
            )
        return compilation.checked(compile_graph, graph, patches)

    return compile_fx


def _patches(session: Session | None, graph: Any, given: Any) -> tuple[dict[str, Any], bool]:
    """Inductor's settings for the graph, and whether only a twin of it can be checked."""
    if has_python_wrapper(given):
        return marked(given, graph), False
    if session and aoti.is_compiling_package():
        why = SkipReason(Reason.WRAPPER, "use aoti_compile_and_package, which is checked")
        session.skip_kernels("without a Python wrapper", why)
        return given, False
    if session and session.settings.fallback != Fallback():
        session.note("with a C++ wrapper", "gets the Python wrapper, which ACCCHECK_FALLBACK needs")
        return marked(aoti.with_python_wrapper(given), graph), False
    return given, True


def _generate_code(original: Any) -> Any:
    @functools.wraps(original)
    def codegen_and_compile(*args: Any, **kwargs: Any) -> Any:
        # A worker that compiles in a subprocess never sees compile_fx, only the config it left.
        if is_marked():
            ready()
        return original(*args, **kwargs)

    return codegen_and_compile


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
        logger.error(
            printable(f"{swallowed('starting a session', error)}. The graph runs unchecked.")
        )
        return None
    # Dynamo would bury an exception in a traceback, or swallow it and run the program unchecked.
    end_program(2)


def _call_graph(original: Any) -> Any:
    """After each call of a compiled graph, saves the report if it is due, and raises failures."""
    from ..inductor.planner.planning import PLANNED

    @functools.wraps(original)
    def call(graph: Any, inputs: Any) -> Any:
        if post_grad.is_eager():
            return post_grad.run(graph, inputs)
        if (session := activation.for_call()) is None or is_unhooked():
            return original(graph, inputs)
        if not graph.source_code.endswith(PLANNED):
            with guard("noting a graph without a plan"):
                _skip_unplanned(session, graph)
        elif session.context().is_twin:
            with guard("noting the kernels of a twin"):
                CheckedKernels.of(session).add(graph.source_code)
        outputs = original(graph, inputs)
        session.context().compiled = weakref.ref(graph)
        session.checkpoint()
        session.raise_pending()
        return outputs

    return call


def _skip_unplanned(session: Session, graph: Any) -> None:
    from ..inductor.planner.planning import UNPLANNED

    seen: set[int] = session.state_for(_skip_unplanned, set)
    if hash(graph.source_code) in seen:
        return
    seen.add(hash(graph.source_code))
    reason: SkipReason | None
    last_line = graph.source_code[-1000:].rstrip().rpartition("\n")[2]
    if last_line.startswith(UNPLANNED):
        reason = SkipReason.parse(ast.literal_eval(last_line.removeprefix(UNPLANNED)))
    elif graph.fx_kwargs.get("cpp_wrapper") or graph.fx_kwargs.get("fx_wrapper"):
        reason = CheckedKernels.of(session).gap(graph.source_code)
    else:
        reason = SkipReason(Reason.NO_PLAN)
    if reason:
        session.skip_kernels(str(graph.cache_key)[:8], reason)


_ENTRY = PatchSet(
    [
        Patch("torch._inductor.compile_fx:compile_fx", _compile_fx),
        Patch(
            "torch._inductor.compile_fx:_InProcessFxCompile.codegen_and_compile",
            _generate_code,
            optional=True,
        ),
    ]
)
