"""Gives each wrapper that Inductor generates a plan, and the lines that call its checks.

The patches at the end of this file watch a graph through lowering and code generation, and change
nothing. When the wrapper's text is complete, `Planner` adds the plan as a literal, and a call
before and after each launch. Those lines do nothing when checking is off or acccheck is absent, so
a saved artifact loads anywhere.

Whether a graph is watched is decided by Inductor's config alone, which is part of the cache key.
The environment would not do: a backward graph compiles later, under the key of its forward.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.virtualized import V

from ...base import formats
from ...base.guard import guard, swallowed
from ...base.patching import Patch
from ...base.skips import Reason
from ...plan import Function, Kernel, LaunchStep, Plan, Unit
from ...plan.definitions import Definition, definitions
from ...trace import effects, ops
from ..caches import is_marked
from ..frontend import changed_options
from .binding import Binder
from .formulas import Formulas, keep
from .timeline import BEGIN, END, CodegenLog, Timeline, WrapperStep, variables_in, wrapper_functions
from .units import plan_unit
from .values import draw_origin, is_ordering

# The last line of a wrapper that has a plan.
PLANNED = "# checked by acccheck\n"
# Starts the last line of a wrapper that should have had one; the reason follows.
UNPLANNED = "# not checked by acccheck: "

_HEADER = """
try:
    from acccheck.runtime import attach as _acccheck_attach
except ImportError:
    _acccheck_attach = lambda *_: lambda *_: None
_acccheck_options = {options!r}
_acccheck_enter = _acccheck_attach(globals(), {literal!r})
"""
_MARKER = re.compile(rf"^ *({BEGIN}|{END})\d+\n", re.MULTILINE)


class Planner:
    """Collects what the patches note of one graph and its subgraphs, and then plans the wrapper.

    A fault of ours must not stop the compilation. It leaves the wrapper without a plan, and with
    the reason in its last line.
    """

    def __init__(self) -> None:
        self.binder = functools.cache(Binder)  # one for each graph
        self.logs: defaultdict[Any, CodegenLog] = defaultdict(CodegenLog)  # by wrapper
        self.steps: list[WrapperStep] = []
        # `invoke_quant` lowers its subgraph's nodes in its own place. It is checked as one node.
        self.is_inlining = False
        self._kernels: dict[Kernel, int] = {}
        self._error: Exception | None = None

    def note(self, action: Callable[..., object], *args: Any) -> None:
        try:
            if self._error is None:
                action(*args)
        except Exception as error:
            swallowed("recording a graph", error)
            self._error = error

    def planned(self, graph: Any, source: str) -> str:
        """The wrapper's text with the plan and the calls of its checks."""
        kind = "backward" if graph.is_backward else "inference" if graph.is_inference else "forward"
        try:
            if self._error:
                raise self._error
            planned = _MARKER.sub("", self._instrument(source, kind)) + PLANNED
            compile(planned, "<wrapper>", "exec")
        except Exception as error:
            reason = swallowed("planning a graph", error)
            return f"{_MARKER.sub('', source)}{UNPLANNED}{reason.text!r}\n"
        return planned

    def _instrument(self, source: str, kind: str) -> str:
        module, lines = ast.parse(source), source.split("\n")
        defined, functions = definitions(source, module), []
        for number, body in enumerate(wrapper_functions(module, lines, self.steps)):
            for step in body.steps:
                step.definition = defined.get(step.callee)
            with V.set_graph_handler(graph := body.steps[0].graph):
                functions.append(self._function(Timeline(body, self.binder(graph))))
            start = f"_acccheck = _acccheck_enter({', '.join([str(number), *body.symbols])})"
            _insert_calls(lines, start, body.steps, functions[-1].steps)
        launched = [unit.launch for function in functions for unit in function.units]
        name = f"{kind}-{_digest(repr([*self._kernels, *launched]))}"
        literal = formats.to_json(Plan(name, tuple(self._kernels), tuple(functions)))
        first = next(n for n in module.body if isinstance(n, (ast.FunctionDef, ast.ClassDef)))
        lines[first.lineno - 2] += _HEADER.format(literal=literal, options=changed_options())
        return "\n".join(lines)

    def _function(self, timeline: Timeline) -> Function:
        devices = (buffer.get_device() for buffer in timeline.graph.buffers)
        accelerators = (d for d in devices if d and d.type not in ("cpu", "meta"))
        main = next(accelerators, torch.device("cpu"))
        # A slice calls its kernel's device `DEVICE`, so each device has formulas of its own.
        formulas_on = functools.cache(functools.partial(Formulas, timeline.binder))
        units: dict[WrapperStep, Unit] = {}
        for step in timeline.steps:
            # A library call has no one device: it may be a copy from one to another.
            device = step.nodes[0].get_device() if step.kind == "generated" and step.nodes else None
            if unit := plan_unit(timeline, formulas_on(device or main), step):
                units[step] = unit
                _note_covered(timeline, unit)
        steps = (self._step(timeline, step, step in units) for step in timeline.steps)
        return Function(tuple(steps), tuple(units.values()))

    def _step(self, timeline: Timeline, step: WrapperStep, ends_unit: bool) -> LaunchStep:
        effect = _effect(timeline, step)  # which adds to what is handed over
        arguments, results = timeline.handed[step.before], timeline.handed[step.after]
        return LaunchStep(
            kernel=None if step.kind == "nested" else self._kernel(step),
            arguments=tuple(arguments),
            results=tuple((name, step.picked.get(name, name)) for name in results),
            fresh=tuple(sorted(arguments[name] for name in step.fresh)),
            updated=tuple(arguments[name] for name in step.updated),
            reads=tuple(
                (arguments[name], content, timeline.last_read[content])
                for content, name in step.reads.items()
                if step.kind == "generated" or timeline.writers(content)
                if step not in timeline.writers(content) and not timeline.in_concat(content)
            ),
            makes=tuple(
                (results[name], content, timeline.last_read[content])
                for content, name in step.writes.items()
                if step.kind == "generated" and name in results
                if content in timeline.last_read and not timeline.in_concat(content)
            ),
            skip=_skip(timeline, step, ends_unit),
            **effect,
        )

    def _kernel(self, step: WrapperStep) -> int:
        name = step.callee
        kernel = Kernel(name, name, "extern")
        if step.call is not None:
            unknown = Definition("triton" if step.call.triton else "cpp", name)
            definition = step.definition or unknown
            identity = f"{name}-{_digest(definition.body)}"
            kernel = Kernel(name, identity, definition.backend, user=step.kind == "user")
        return self._kernels.setdefault(kernel, len(self._kernels))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def _insert_calls(
    lines: list[str], start: str, steps: Sequence[WrapperStep], planned: Sequence[LaunchStep]
) -> None:
    """Adds the statement `start` before the first step, and the checker's calls around each step.

    New lines are appended to items of `lines`, so that the old lines keep their numbers.
    """
    for step, launch in zip(steps, planned, strict=True):
        newline = "\n" + lines[step.begin].partition(BEGIN)[0]  # with the marker's indentation
        if step.index == 0:
            lines[step.begin] += newline + start
        if launch.kernel is not None or launch.arguments or launch.results:
            before = ", ".join([str(step.index), *launch.arguments])
            after = ", ".join([str(step.index), *(text for _, text in launch.results)])
            lines[step.begin] += f"{newline}if _acccheck: _acccheck.before({before})"
            lines[step.end] += f"{newline}if _acccheck: _acccheck.after({after})"


def _note_covered(timeline: Timeline, unit: Unit) -> None:
    """A unit answers for the values that it compares, and for what its own steps pass on."""
    steps, last = [timeline.steps[index] for index in unit.steps], timeline.steps[unit.steps[-1]]
    last.covered.update(filter(timeline.bindings, last.writes))
    for content in [content for step in steps for content in step.reads] + last.completes:
        for writer in set(timeline.writers(content)).intersection(steps):
            writer.covered.update(timeline.parts(content))


def _skip(timeline: Timeline, step: WrapperStep, ends_unit: bool) -> str:
    """A step passes only if every output that anything uses was compared."""
    used = {c for c in step.writes if c in timeline.last_read or timeline.in_concat(c)}
    used |= {content for content, name in step.writes.items() if name in timeline.body.returned}
    if (step.covered or ends_unit) and used <= step.covered:
        return ""
    return Reason.UNBOUND.text() if step.writes else Reason.SIDE_EFFECTS.text("it has no output")


# Under a checkpoint, a library's draw is made through one of these. With each, the item of its
# result that is the draw's.
_WITH_STATE = {"run_and_save_rng_state": "[1]", "graphsafe_run_with_rng_state": ""}


def _effect(timeline: Timeline, step: WrapperStep) -> dict[str, Any]:
    """The fields of `LaunchStep` for a call that the whole-graph check may not make again.

    The wrapper hands such a call over, with its arguments and its result. A step that only computes
    has none of these fields.
    """

    def text(node: ast.expr) -> str:
        local = filter(timeline.body.is_local, variables_in(node))
        is_ready = all(timeline.available(variable, step.before) for variable in local)
        return ast.unparse(node) if is_ready else "None"

    for statement in step.statements if step.kind in ("library", "user") else ():
        if not isinstance(call := getattr(statement, "value", None), ast.Call):
            continue
        callee, given, keywords, item = ast.unparse(call.func), call.args, call.keywords, ""
        if (wrapper := callee.rpartition(".")[2]) in _WITH_STATE:
            callee, given, item = ast.unparse(given[0]), given[1:], _WITH_STATE[wrapper]
            keywords = [keyword for keyword in keywords if keyword.arg != "rng_state"]
        if step.kind == "user" and callee.endswith(".run"):
            # The wrapper adds a number to the name that the user gave the kernel.
            fields: dict[str, Any] = {"effect": effects.TRITON + step.callee.rpartition("_")[0]}
            callee, keywords = callee.removesuffix(".run"), []
        elif effects.is_effect(op := _op_named(callee)):
            origin = "" if ops.is_custom(op) else draw_origin(step.nodes[0].node.fx_node)
            fields = {"effect": effects.name_of(op), "origin": origin}
        else:
            continue
        args = "".join(f"{text(arg)}, " for arg in given)
        named = ", ".join(f"{keyword.arg!r}: {text(keyword.value)}" for keyword in keywords)
        fields["call"] = timeline.position(step.before, f"({callee}, ({args}), {{{named}}})")
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            fields["returns"] = timeline.position(step.after, statement.targets[0].id + item)
        return fields
    return {}


def _op_named(callee: str) -> Any:
    path = callee.removeprefix("torch.ops.")
    if path.count(".") != 2 or not (path != callee or path.startswith("aten.")):
        return None
    return operator.attrgetter(path)(torch.ops)


def _planner(graph: Any) -> Planner | None:
    """None for a graph that is not watched. A subgraph has the planner of its outermost graph."""
    while getattr(graph, "parent", None) is not None:
        graph = graph.parent
    if "_acccheck" not in vars(graph) and hasattr(graph, "buffers"):
        # Autotuning compiles small graphs of its own, and times them.
        benchmark = (graph.name or "").startswith("benchmark_")
        watched = is_marked() and not (benchmark or graph.cpp_wrapper or graph.fx_wrapper)
        graph._acccheck = Planner() if watched else None
    return vars(graph).get("_acccheck")


def _run_node(original: Any, graph: Any, node: Any) -> Any:
    if (planner := _planner(graph)) is None or planner.is_inlining:
        return original(graph, node)
    if is_ordering(node):
        planner.note(planner.binder(graph).enter, node)
    planner.is_inlining = str(node.target) == "invoke_quant"
    try:
        result = original(graph, node)
    finally:
        planner.is_inlining = False
    planner.note(planner.binder(graph).lowered, node, result)
    return result


def _copy_input(original: Any) -> Any:
    def copy_input(source: Any) -> Any:
        copy = original(source)
        if planner := _planner(V.graph):
            planner.note(planner.binder(V.graph).copied, source, copy)
        return copy

    return staticmethod(copy_input)


def _to_dtype(original: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(source, *args, **kwargs)
    if planner := _planner(V.graph):
        planner.note(planner.binder(V.graph).cast, source, result)
    return result


def _apply_pattern(original: Any, entry: Any, match: Any, *args: Any, **kwargs: Any) -> Any:
    if is_marked():
        # Without its fragment the pattern has no reference, which is a skip that says so.
        with guard("keeping the ops of a pattern"), contextlib.suppress(KeyError):
            keep(match)
    return original(entry, match, *args, **kwargs)


def _mark_run(original: Any, node: Any) -> Any:
    if planner := _planner(V.graph):
        wrapper = V.graph.wrapper_code
        planner.note(planner.logs[wrapper].mark, len(wrapper.lines), node)
    return original(node)


def _codegen_extern_call(original: Any, scheduler: Any, node: Any) -> Any:
    if (planner := _planner(V.graph)) is None:
        return original(scheduler, node)
    wrapper = V.graph.wrapper_code
    start = len(wrapper.lines)
    result = original(scheduler, node)
    planner.note(planner.logs[wrapper].extern, start, wrapper.lines, node)
    return result


def _run_passes(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    # The markers are comments that hug a launch, so the planning of memory does not see them.
    if planner := _planner(V.graph):
        planner.note(planner.logs[wrapper].insert_markers, V.graph, wrapper.lines, planner.steps)
    return original(wrapper, *args, **kwargs)


def _codegen(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(graph, *args, **kwargs)
    if planner := vars(graph).get("_acccheck"):
        graph._acccheck = None
        result[0].value = planner.planned(graph, result[0].value)
    return result


PATCHES = (
    Patch.around("torch._inductor.graph:GraphLowering.run_node", _run_node),
    Patch.around("torch._inductor.graph:GraphLowering.codegen", _codegen),
    Patch("torch._inductor.ir:ExternKernel.copy_input", _copy_input),
    Patch.around("torch._inductor.lowering:to_dtype", _to_dtype),
    Patch.around("torch._inductor.pattern_matcher:LoweringPatternEntry.apply", _apply_pattern),
    Patch.around("torch._inductor.scheduler:BaseSchedulerNode.mark_run", _mark_run),
    Patch.around("torch._inductor.scheduler:Scheduler.codegen_extern_call", _codegen_extern_call),
    Patch.around(
        "torch._inductor.codegen.wrapper:PythonWrapperCodegen.run_wrapper_ir_passes", _run_passes
    ),
)
