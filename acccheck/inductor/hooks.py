"""Where acccheck enters torch: `compile_fx`, which every user of Inductor calls.

With checking off, only that and the start of code generation are patched, and they pass everything
through. The rest go in when checking is first asked for.
"""

from __future__ import annotations

import ast
import contextlib
import contextvars
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._inductor import config

from .. import activation, autoload
from ..errors import SettingError
from ..guard import swallowed
from ..patching import MissingTarget, Patch, PatchSet
from ..report.log import logger, printable
from ..session import Session
from ..skips import Reason

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)

_MARKS = "unsafe_marked_cacheable_functions"
CONFIG_KEY = "acccheck"
# With these, the ranks of a job talk to each other as they compile. Not every torch has them all.
_COLLECTIVE_SETTINGS = (
    (config, "reorder_for_compute_comm_overlap"),
    (config, "distributed_max_autotune_gemm"),
    (config, "aten_distributed_optimizations.enable_overlap_scheduling"),
    (config, "aten_distributed_optimizations.spmd_check"),
    (functorch_config, "_sync_decision_cross_ranks"),
    (functorch_config, "_sync_cache_decision_cross_ranks"),
)

_compiling = contextvars.ContextVar("acccheck_compiling", default=False)


def install(*, interpret: bool) -> None:
    _ENTRY.install()
    if interpret:
        from . import triton_on_cpu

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
    """Installs what checking needs, if this torch has it."""
    if patches := _checking_patches():
        patches.install()
    return patches is not None


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For our own compilations: `compile_fx` is torch's, and waits for no other rank."""
    with _unhooked(), contextlib.ExitStack() as stack:
        for module, name in _COLLECTIVE_SETTINGS:
            if name in module._config:
                stack.enter_context(module.patch(name, False))
        yield


@contextlib.contextmanager
def _unhooked() -> Iterator[None]:
    token = _compiling.set(True)
    try:
        yield
    finally:
        _compiling.reset(token)


@functools.cache
def _checking_patches() -> PatchSet | None:
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    supported = "acccheck supports torch {}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)
    try:
        if version < OLDEST_TORCH:
            raise MissingTarget("it is too old")
        from . import recorder

        call = Patch("torch._inductor.output_code:CompiledFxGraph.__call__", _call_graph)
        patches = PatchSet([*recorder.PATCHES, call])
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
    signature = inspect.signature(original)

    @functools.wraps(original)
    def compile_fx(*args: Any, **kwargs: Any) -> Any:
        if _compiling.get():
            return original(*args, **kwargs)
        session = _session_or_exit()
        # All ranks get the same cache key. If one missed the cache where the others hit it, it
        # would wait alone in the collectives of a compilation.
        if not ((session or activation.is_bystander()) and ready()):
            return original(*args, **kwargs)
        try:
            (_, graph), (_, inputs), *rest = signature.bind(*args, **kwargs).arguments.items()
            options = dict(rest)
            patches = _marked(options.get("config_patches") or {}, graph)
            finish = _prepare(session, graph, inputs, options, patches)
        except Exception as error:
            reason = swallowed("preparing a compilation", error)
            if session:
                session.skip_kernels("that could not be prepared", reason)
            with _unhooked():
                return original(*args, **kwargs)
        with _unhooked():
            compiled = original(graph, inputs, **{**options, "config_patches": patches})
        return finish(compiled)

    return compile_fx


def _prepare(
    session: Session | None, graph: Any, inputs: Any, options: Any, patches: dict[str, Any]
) -> Callable[[Any], Any]:
    """Gives what turns the compiled graph into the one that is returned."""
    if session is None:
        return lambda compiled: compiled
    with config.patch(patches):
        if config.cpp_wrapper or config.fx_wrapper:
            session.skip_kernels("without a Python wrapper", Reason.WRAPPER.text())
    if session.settings.mode == "off" or not session.settings.stages:
        return lambda compiled: compiled
    from . import whole_graph

    return whole_graph.prepare(graph, inputs, options)


def _generate_code(original: Any) -> Any:
    @functools.wraps(original)
    def codegen_and_compile(*args: Any, **kwargs: Any) -> Any:
        # A worker that compiles in a subprocess never sees compile_fx, only the config it left.
        if CONFIG_KEY in getattr(config, _MARKS):
            ready()
        return original(*args, **kwargs)

    return codegen_and_compile


def _session_or_exit() -> Session | None:
    try:
        return activation.refresh()
    except SettingError as error:
        logger.error(printable(str(error)))
        autoload.withdraw_announcement()
    # Dynamo would bury an exception in a traceback, or swallow it and run the program unchecked.
    raise SystemExit(2)


def _marked(patches: dict[str, Any], graph: Any) -> dict[str, Any]:
    """Marks a graph for checking, in a setting that both graph caches key on and kernels do not.

    A plan quotes the user's source lines, which no cache key covers, so the mark does.
    """
    modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    lines = [node.meta.get("stack_trace") for module in modules for node in module.graph.nodes]
    mark = hashlib.sha256(ascii([_planner_version(), lines]).encode()).hexdigest()[:16]
    return {**patches, _MARKS: {**patches.get(_MARKS, getattr(config, _MARKS)), CONFIG_KEY: mark}}


@functools.cache
def _planner_version() -> str:
    """A cached plan is good only for the code that made it."""
    package = Path(__file__).parent.parent
    files = [*package.glob("inductor/*.py"), *package.glob("reference/*.py"), package / "plan.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def _call_graph(original: Any) -> Any:
    from .instrument import PLANNED

    @functools.wraps(original)
    def call(graph: Any, inputs: Any) -> Any:
        if (session := activation.for_call()) is None:
            return original(graph, inputs)
        if not graph.source_code.endswith(PLANNED):
            _skip_unplanned(session, graph)
        outputs = original(graph, inputs)
        session.checkpoint()
        session.raise_pending()
        return outputs

    return call


def _skip_unplanned(session: Session, graph: Any) -> None:
    from .instrument import UNPLANNED

    last_line = graph.source_code[-1000:].rstrip().rpartition("\n")[2]
    if last_line.startswith(UNPLANNED):
        reason = ast.literal_eval(last_line.removeprefix(UNPLANNED))
    elif graph.fx_kwargs.get("cpp_wrapper") or graph.fx_kwargs.get("fx_wrapper"):
        return
    else:
        reason = Reason.NO_PLAN.text()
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
