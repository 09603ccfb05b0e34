"""Watches one graph through lowering and code generation, and changes nothing until the end.

Whether a graph is watched is decided by Inductor's config alone, which is part of the cache key.
The environment would not do: a backward graph compiles later, under the key of its forward.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch._inductor.virtualized import V

from ...base.guard import guard, swallowed
from ...base.patching import Patch
from ..cache_mark import is_marked
from . import fragments
from .binding import Binder
from .codegen_log import CodegenLog, Launch
from .instrument import abandon, instrument
from .values import is_ordering


@dataclass
class _Compilation:
    """Shared by a graph and its subgraphs."""

    binders: dict[int, Binder] = field(default_factory=dict)
    traces: dict[int, tuple[Any, CodegenLog]] = field(default_factory=dict)
    launches: list[Launch] = field(default_factory=list)
    error: Exception | None = None
    # `invoke_quant` lowers its subgraph's nodes in its own place. It is checked as one node.
    is_inlining: bool = False

    def binder(self, graph: Any) -> Binder:
        if id(graph) not in self.binders:
            self.binders[id(graph)] = Binder(graph)
        return self.binders[id(graph)]

    def trace(self, wrapper: Any) -> CodegenLog:
        return self.traces.setdefault(id(wrapper), (wrapper, CodegenLog()))[1]

    def note(self, action: Callable[..., object], *args: Any) -> None:
        """A fault of ours must not stop the compilation; it leaves the graph without a plan."""
        if self.error is None:
            try:
                action(*args)
            except Exception as error:
                swallowed("recording a graph", error)
                self.error = error


def _is_marked() -> bool:
    return is_marked()


def _recording(graph: Any) -> _Compilation | None:
    while getattr(graph, "parent", None) is not None:
        graph = graph.parent
    if "_acccheck" not in vars(graph):
        if not hasattr(graph, "buffers"):
            return None
        # Autotuning compiles small graphs of its own, and times them.
        benchmark = (graph.name or "").startswith("benchmark_")
        watched = _is_marked() and not (benchmark or graph.cpp_wrapper or graph.fx_wrapper)
        graph._acccheck = _Compilation() if watched else None
    return graph._acccheck  # type: ignore[no-any-return]


def _run_node(original: Any) -> Any:
    @functools.wraps(original)
    def run_node(graph: Any, node: Any) -> Any:
        if (recording := _recording(graph)) is None or recording.is_inlining:
            return original(graph, node)
        if is_ordering(node):
            recording.note(recording.binder(graph).enter, node)
        recording.is_inlining = str(node.target) == "invoke_quant"
        try:
            result = original(graph, node)
        finally:
            recording.is_inlining = False
        recording.note(recording.binder(graph).lowered, node, result)
        return result

    return run_node


def _copy_input(original: Any) -> Any:
    def copy_input(source: Any) -> Any:
        copy = original(source)
        if recording := _recording(V.graph):
            recording.note(recording.binder(V.graph).copied, source, copy)
        return copy

    return staticmethod(copy_input)


def _to_dtype(original: Any) -> Any:
    @functools.wraps(original)
    def to_dtype(source: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(source, *args, **kwargs)
        if recording := _recording(V.graph):
            recording.note(recording.binder(V.graph).cast, source, result)
        return result

    return to_dtype


def _apply_lowering_pattern(original: Any) -> Any:
    @functools.wraps(original)
    def apply(entry: Any, match: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_marked():
            # Without its fragment the pattern has no reference, which is a skip that says so.
            with guard("keeping the ops of a pattern"), contextlib.suppress(KeyError):
                fragments.keep(match)
        return original(entry, match, *args, **kwargs)

    return apply


def _mark_run(original: Any) -> Any:
    @functools.wraps(original)
    def mark_run(node: Any) -> Any:
        if recording := _recording(V.graph):
            wrapper = V.graph.wrapper_code
            recording.note(recording.trace(wrapper).mark, len(wrapper.lines), node)
        return original(node)

    return mark_run


def _codegen_extern_call(original: Any) -> Any:
    @functools.wraps(original)
    def codegen_extern_call(scheduler: Any, node: Any) -> Any:
        if not (recording := _recording(V.graph)):
            return original(scheduler, node)
        wrapper = V.graph.wrapper_code
        start = len(wrapper.lines)
        result = original(scheduler, node)
        recording.note(recording.trace(wrapper).extern, start, wrapper.lines, node)
        return result

    return codegen_extern_call


def _run_wrapper_ir_passes(original: Any) -> Any:
    @functools.wraps(original)
    def run_wrapper_ir_passes(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        # The markers are comments that hug a launch, so the planning of memory does not see them.
        if recording := _recording(V.graph):
            trace = recording.trace(wrapper)
            recording.note(trace.insert_markers, V.graph, wrapper.lines, recording.launches)
        return original(wrapper, *args, **kwargs)

    return run_wrapper_ir_passes


def _codegen(original: Any) -> Any:
    @functools.wraps(original)
    def codegen(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(graph, *args, **kwargs)
        if recording := vars(graph).get("_acccheck"):
            graph._acccheck = None
            result[0].value = _planned(graph, result[0].value, recording)
        return result

    return codegen


def _planned(graph: Any, source: str, recording: _Compilation) -> str:
    kind = "backward" if graph.is_backward else "inference" if graph.is_inference else "forward"
    try:
        if recording.error:
            raise recording.error
        planned = instrument(source, kind, recording.launches, recording.binder)
        compile(planned, "<wrapper>", "exec")
    except Exception as error:
        return abandon(source, swallowed("planning a graph", error).text)
    return planned


PATCHES = (
    Patch("torch._inductor.graph:GraphLowering.run_node", _run_node),
    Patch("torch._inductor.graph:GraphLowering.codegen", _codegen),
    Patch("torch._inductor.ir:ExternKernel.copy_input", _copy_input),
    Patch("torch._inductor.lowering:to_dtype", _to_dtype),
    Patch("torch._inductor.pattern_matcher:LoweringPatternEntry.apply", _apply_lowering_pattern),
    Patch("torch._inductor.scheduler:BaseSchedulerNode.mark_run", _mark_run),
    Patch("torch._inductor.scheduler:Scheduler.codegen_extern_call", _codegen_extern_call),
    Patch(
        "torch._inductor.codegen.wrapper:PythonWrapperCodegen.run_wrapper_ir_passes",
        _run_wrapper_ir_passes,
    ),
)
