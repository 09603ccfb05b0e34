"""Wraps what `compile_fx` returns, so that its calls are compared with eager, or get a twin."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._guards import CompileContext, TracingContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..base.guard import swallowed
from ..base.skips import Reason, Skip
from ..graph_check.checker import GraphChecker
from ..graph_check.packages.twin import Twin, require_no_effects
from ..graph_check.values.recording import Dumper
from ..graphs.graph import GraphCopy
from ..inductor import stale_cache
from ..inductor.aoti import with_python_wrapper
from ..inductor.recompile.stage_compiler import StageCompiler
from ..session import activation
from ..session.state import Session

_direct_calls = itertools.count()
_given_name = contextvars.ContextVar("acccheck_graph_name", default="")


def prepare(
    gm: Any, example_inputs: Sequence[Any], options: Mapping[str, Any]
) -> Callable[[Callable[[], Any]], Any]:
    """Gives a function that runs the compilation of `gm`, and makes the result check itself."""
    name = name_of_graph()

    def finish(compile_graph: Callable[[], Any]) -> Any:
        with stale_cache.watching(checker.compiler.caches):
            compiled = compile_graph()
        try:
            if not inspect.isfunction(compiled):  # the files of AOTInductor, or the graph itself
                raise Skip(Reason.WRAPPER)
            return _checking(checker, compiled)
        except Exception as error:
            _skip(name, error)
            return compiled

    try:
        checker = checker_for(name, gm, example_inputs, options)
    except Exception as error:
        _skip(name, error)
        return lambda compile_graph: compile_graph()
    return finish


def checker_for(
    name: str, gm: Any, example_inputs: Sequence[Any], options: Mapping[str, Any]
) -> GraphChecker:
    """To be made before `gm` is compiled. It holds a copy of the graph, and its stage compiler."""
    graph = GraphCopy.of(gm)
    return GraphChecker(name, graph, StageCompiler(graph, gm, example_inputs, options))


def _checking(checker: GraphChecker, compiled: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            session = None if kwargs else _session_that_compares()
        except Exception as error:
            _skip(checker.name, error)
            session = None
        return checker.call(session, compiled, args) if session else compiled(*args, **kwargs)

    return hidden_from_dynamo(call)


def hidden_from_dynamo(call: Callable[..., Any]) -> Callable[..., Any]:
    """For our wrapper of what `compile_fx` has returned."""
    # With these, Dynamo would unwrap the function down to the one inside `compiled`.
    for name in [name for name in vars(call) if name.startswith("_torchdynamo")]:
        delattr(call, name)
    return torch.compiler.disable(call)  # type: ignore[no-any-return]


def _session_that_compares() -> Session | None:
    session = activation.current()
    if not (session and session.settings.stages) or session.settings.mode == "off":
        return None
    if session.settings.mode == "dump":
        session.observer = session.observer or Dumper(session)
    return None if is_being_traced() else session


def is_being_traced() -> bool:
    """DDP and serving engines run each part of a split graph on fake tensors as they compile."""
    modes = _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else None
    return TracingContext.try_get() is not None or bool(
        modes and any(mode.is_infra_mode() for mode in modes)
    )


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Inside, a graph that is compiled gets this name."""
    token = _given_name.set(name)
    try:
        yield
    finally:
        _given_name.reset(token)


def name_of_graph() -> str:
    """The function's name, and Dynamo's number for this compilation of it."""
    if name := _given_name.get():
        return name
    number = CompileContext.current_compile_id()
    context = TracingContext.try_get()
    if number is None or context is None or not context.traced_code:
        return f"graph#{next(_direct_calls)}"
    return f"{context.traced_code[0].co_name}#{number}"


def _skip(name: str, error: Exception) -> None:
    reason = swallowed("preparing a whole-graph check", error)
    if session := activation.current():
        session.skip(session.graph(name), reason)


def with_twin(
    session: Session,
    compile_shipped: Callable[[], Any],
    compile_fx: Callable[..., Any],
    graph: Any,
    inputs: Any,
    options: Mapping[str, Any],
) -> Any:
    """Compiles both. The result runs the twin on copies, and then the shipped graph."""
    name, duplicate = name_of_graph(), None
    try:
        require_no_effects(graph, inputs, session.settings.pure_ops)
        duplicate, own = copy.deepcopy(graph), GraphCopy.of(graph)
    except Exception as error:
        session.skip_kernels(name, swallowed("copying a graph for its twin", error))
    shipped = compile_shipped()
    if duplicate is None:
        return shipped
    try:
        patches = with_python_wrapper(options.get("config_patches") or {})
        patches["triton.cudagraphs"] = False  # the trees belong to the program's own calls
        with naming(f"twin of {name}"):
            twin = Twin(
                name, own, compile_fx(duplicate, inputs, **{**options, "config_patches": patches})
            )
    except Exception as error:
        session.skip_kernels(name, swallowed("compiling a twin", error))
        return shipped

    @functools.wraps(shipped)
    def call(*args: Any) -> Any:
        if (now := activation.current()) and not is_being_traced():
            twin.run_beside(now, args)
        return shipped(*args)

    return hidden_from_dynamo(call)
