"""Wraps what `compile_fx` returns, and decides what runs beside each of its calls."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import itertools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._guards import CompileContext, TracingContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..base.guard import guard, swallowed
from ..base.skips import Reason, Skip
from ..graph_check import beside
from ..graph_check.call_comparison import CallComparison
from ..graph_check.comparing import CompiledGraph
from ..graph_check.failure import report_redraw
from ..graph_check.not_finite import ResultScan
from ..graph_check.schedule import CallSchedule
from ..graph_check.twin import Twin, require_no_effects
from ..graph_check.values.recording import Dumper
from ..graphs.graph import GraphCopy
from ..inductor.aoti import with_python_wrapper
from ..inductor.caches import marked
from ..inductor.stage_compiler import StageCompiler
from ..session import activation
from ..session.state import Session

# Compiles a graph with these settings of Inductor, and with the caller's other arguments.
Compile = Callable[[Any, Mapping[str, Any]], Any]
_direct_calls = itertools.count()


def name_of_graph() -> str:
    """The function's name, and Dynamo's number for this compilation of it."""
    number = CompileContext.current_compile_id()
    context = TracingContext.try_get()
    if number is None or context is None or not context.traced_code:
        return f"graph#{next(_direct_calls)}"
    return f"{context.traced_code[0].co_name}#{number}"


@dataclasses.dataclass
class Compilation:
    """One call of `compile_fx` while checking is on. `options` are its other arguments."""

    session: Session
    compile: Compile
    inputs: Sequence[Any]
    options: Mapping[str, Any]
    name: str = dataclasses.field(default_factory=name_of_graph)

    def checked(self, gm: Any, patches: Any, *, needs_twin: bool = False) -> Any:
        """Compiles the graph, and makes the result compare its calls with eager."""
        compile_fx = self._with_twin if needs_twin else self.compile
        graph = None
        try:
            if self.session.settings.compares_graphs:
                own = GraphCopy.of(gm)  # before the compiler changes it
                compiler = StageCompiler(own, gm, self.inputs, self.options)
                graph = CompiledGraph(self.name, own, compiler)
        except Exception as error:
            _skip(self.name, error)
        if graph is None:
            return compile_fx(gm, patches)
        with graph.compiler.caches.watching():
            compiled = compile_fx(gm, patches)
        try:
            if not inspect.isfunction(compiled):  # the files of AOTInductor, or the graph itself
                raise Skip(Reason.WRAPPER)
            return _checking(graph, compiled)
        except Exception as error:
            _skip(self.name, error)
            return compiled

    def _with_twin(self, gm: Any, patches: Any) -> Any:
        """Compiles the graph and its twin. The result runs the twin on copies first."""
        session, name, duplicate = self.session, self.name, None
        try:
            require_no_effects(gm, self.inputs, session.settings.pure_ops)
            duplicate, own = copy.deepcopy(gm), GraphCopy.of(gm)
        except Exception as error:
            session.skip_kernels(name, swallowed("copying a graph for its twin", error))
        shipped = self.compile(gm, patches)
        if duplicate is None:
            return shipped
        try:
            # The CUDA graph trees belong to the program's own calls.
            patches = marked(with_python_wrapper(patches) | {"triton.cudagraphs": False}, duplicate)
            second = dataclasses.replace(self, name=f"twin of {name}")
            twin = Twin(name, own, second.checked(duplicate, patches))
        except Exception as error:
            session.skip_kernels(name, swallowed("compiling a twin", error))
            return shipped

        @functools.wraps(shipped)
        def call(*args: Any) -> Any:
            if (now := activation.current()) and not is_being_traced():
                twin.run_beside(now, args)
            return shipped(*args)

        return _hidden_from_dynamo(call)


def _checking(graph: CompiledGraph, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The only exception that the result may add to those of `compiled` is AccuracyError."""
    latest: Callable[[], CallSchedule | None] | None = None  # a weak reference

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        if latest and (known := latest()) and known.passes_over(activation.current()):
            started = time.perf_counter()
            result = compiled(*args, **kwargs)
            known.unearned += time.perf_counter() - started
            return result
        session, schedule, listeners = None, None, []
        try:
            if (session := None if kwargs else _session_that_compares()) and beside.may_listen():
                # The schedule holds `graph`, which as a key would therefore never be freed.
                schedule = session.state_for(compiled, lambda: CallSchedule(session, graph))
                latest = weakref.ref(schedule)
                listeners = _listeners(schedule, compiled, args)
        except Exception as error:
            _skip(graph.name, error)
        if session is None:
            return compiled(*args, **kwargs)
        started = time.perf_counter()
        result = beside.CallWatch(session, listeners).forward(graph.graph, compiled, args)
        if schedule and not (listeners and isinstance(listeners[0], CallComparison)):
            schedule.earn(time.perf_counter() - started)
        if torch._C._current_graph_task_id() != -1 and session.settings.mode == "check":
            # Checkpointing has repeated the call, and goes on from what it returns.
            with guard("looking at a repeated call"):
                if beside.has_own_generators(result):
                    report_redraw(session, graph.name)
            session.raise_pending()
        return result

    return _hidden_from_dynamo(call)


def _listeners(schedule: CallSchedule, compiled: Any, args: Any) -> list[beside.CallListener]:
    """The schedule chooses the calls that are compared with eager. All are scanned for NaNs."""
    session = schedule.session
    listeners: list[beside.CallListener] = []
    if session.settings.mode == "check":
        if schedule.waiting.watching:
            schedule.waiting.look_at_merged()
        number, is_compared = schedule.count_call(args)
        comparison = CallComparison(schedule, number, compiled) if is_compared else None
        if comparison:
            listeners.append(comparison)
        if comparison or schedule.takes_a_scan():
            listeners.append(ResultScan(schedule, number, comparison))
    if session.observer and (recorder := session.observer.listener(schedule.subject)):
        listeners.append(recorder)
    return listeners


def _hidden_from_dynamo(call: Callable[..., Any]) -> Callable[..., Any]:
    # With these, Dynamo would unwrap the function down to the one that we have wrapped.
    for name in [name for name in vars(call) if name.startswith("_torchdynamo")]:
        delattr(call, name)
    return torch.compiler.disable(call)  # type: ignore[no-any-return]


def _session_that_compares() -> Session | None:
    session = activation.current()
    if not (session and session.settings.compares_graphs):
        return None
    if session.settings.mode == "dump":
        session.observer = session.observer or Dumper(session)
    return None if is_being_traced() else session


def is_being_traced() -> bool:
    """DDP and serving engines run each part of a split graph on fake tensors as they compile."""
    modes = _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else None
    has_fake_mode = modes and any(mode.is_infra_mode() for mode in modes)
    return bool(has_fake_mode) or TracingContext.try_get() is not None


def _skip(name: str, error: Exception) -> None:
    reason = swallowed("preparing a whole-graph check", error)
    if session := activation.current():
        session.skip(session.graph(name), reason)
