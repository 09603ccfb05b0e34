"""Gives each wrapper that Inductor generates a plan, and the lines that call its checks.

The patches at the end of this file watch a graph through lowering and code generation, and change
nothing. When the wrapper's text is complete, `instrument` adds the plan as a literal, and a call
before and after each launch. Those lines do nothing when checking is off or acccheck is absent, so
a saved artifact loads anywhere.

Whether a graph is watched is decided by Inductor's config alone, which is part of the cache key.
The environment would not do: a backward graph compiles later, under the key of its forward.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import hashlib
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._inductor.virtualized import V

from ... import plan
from ...base import formats
from ...base.guard import guard, swallowed
from ...base.patching import Patch
from ...base.skips import Reason
from ...plan import Function, Kernel, LaunchStep, Unit
from ...plan.definitions import Definition, definitions
from ...trace import effects, ops
from ..cache_mark import is_marked
from ..frontend import changed_options
from . import formulas
from .binding import Binder
from .formulas import Formulas, FxPrinter
from .timeline import (
    BEGIN,
    END,
    CodegenLog,
    ScheduledLaunch,
    Timeline,
    WrapperFunction,
    WrapperStep,
    bodies,
    callee,
    loaded,
)
from .units import FunctionContext, UnitBuilder, checked_outputs, members
from .values import draw_origin, is_ordering


class Planner:
    """Plans the functions of one wrapper, and collects the kernels that they launch."""

    def __init__(
        self, launches: Sequence[ScheduledLaunch], definitions: dict[str, Definition]
    ) -> None:
        self.kernels: dict[Kernel, int] = {}
        self._launches, self._definitions = launches, definitions

    def function(self, body: WrapperFunction, binder: Binder) -> Function:
        with V.set_graph_handler(binder.graph):
            context = self._context(body, binder)
            events = context.timeline.events
            on = functools.cache(functools.partial(_on_device, context))
            units = [unit for e in events if (unit := _unit(on(_device_of(e)), e))]
            covered = _covered(context, units)
            ends = {unit.steps[-1] for unit in units}
            steps = [
                self._step(context, e, _skip(context, e, covered[e.index], e.index in ends))
                for e in events
            ]
        return Function(tuple(steps), tuple(units))

    def _context(self, body: WrapperFunction, binder: Binder) -> FunctionContext:
        timeline, device = Timeline(body, self._launches, binder), _main_device(binder.graph)
        printer = FxPrinter(binder.graph.module, device, binder.graph.sizevars)
        formulas = Formulas(binder, printer)
        context = FunctionContext(timeline, printer, formulas, self._definitions, str(device))
        for event in timeline.events:
            context.arguments.append({name: i for i, name in enumerate(event.tensors)})
            context.results.append({name: i for i, name in enumerate(_results(timeline, event))})
            for content in event.writes:
                for binding in binder.by_content.get(content, ()):
                    root, epoch = binder.history.root(binding.value.node), binding.value.epoch
                    context.overwrites.setdefault(root, []).append((epoch, event.index))
        return context

    def _step(self, context: FunctionContext, event: WrapperStep, skip: str) -> LaunchStep:
        timeline = context.timeline
        arguments, results = context.arguments[event.index], context.results[event.index]
        # A loop may overwrite what it carries, and nobody tells what is in a workspace.
        updated = [
            name
            for name in event.tensors
            if name not in event.fresh
            if (
                name in event.touched or timeline.layout(name) is None or event.site.is_control_flow
            )
        ]
        effect: dict[str, Any] = {}
        if handed := hand_over(timeline, event, self._function_name(event)):
            effect = {"effect": handed.name, "call": context.position(event.before, handed.call)}
            effect["origin"] = handed.origin
            if handed.result:
                effect["returns"] = context.position(event.after, handed.result)
        return LaunchStep(
            kernel=self._kernel(event),
            arguments=tuple(arguments),
            results=tuple((name, event.picked.get(name, name)) for name in results),
            fresh=tuple(sorted(arguments[name] for name in event.fresh)),
            updated=tuple(arguments[name] for name in updated),
            reads=tuple(
                (arguments[name], content, timeline.last_read[content])
                for content, name in event.reads.items()
                if event.kind == "generated" or timeline.writers(content)
                if all(writer is not event for writer in timeline.writers(content))
                if not timeline.in_concat(content)
            ),
            makes=tuple(
                (results[name], content, timeline.last_read[content])
                for content, name in event.writes.items()
                if event.kind == "generated" and name in results
                if content in timeline.last_read and not timeline.in_concat(content)
            ),
            skip=skip,
            **effect,
        )

    def _function_name(self, event: WrapperStep) -> str:
        """Of a user's Triton kernel, as the user wrote it. The wrapper adds a number."""
        return callee(event).rpartition("_")[0] if event.kind == "user" else ""

    def _kernel(self, event: WrapperStep) -> int | None:
        if event.kind == "nested":
            return None
        name = callee(event)
        if event.launch.call is None:
            kernel = Kernel(name, name, "extern")
        else:
            unknown = Definition("triton" if event.launch.call.triton else "cpp", name)
            definition = self._definitions.get(name, unknown)
            identity = f"{name}-{digest(definition.body)}"
            kernel = Kernel(name, identity, definition.backend, user=event.kind == "user")
        return self.kernels.setdefault(kernel, len(self.kernels))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


# Under a checkpoint, a library's draw is made through one of these. With each, the item of its
# result that is the draw's.
_WITH_STATE = {"run_and_save_rng_state": "[1]", "graphsafe_run_with_rng_state": ""}


class HandOver(NamedTuple):
    """A call that the whole-graph check may not make again, and so is given with its arguments."""

    name: str  # as `trace/effects.py` gives it
    call: str  # an expression for the callee, its arguments and its keywords
    result: str | None  # an expression for what it returns
    origin: str  # of a draw


def hand_over(timeline: Timeline, event: WrapperStep, kernel_name: str) -> HandOver | None:
    """None for a step that only computes."""
    statements = event.site.statements if event.kind in ("library", "user") else ()
    for statement in statements:
        call = getattr(statement, "value", None)
        if not isinstance(call, ast.Call):
            continue
        callee, given, keywords, item = ast.unparse(call.func), call.args, call.keywords, ""
        if (wrapper := callee.rpartition(".")[2]) in _WITH_STATE:
            callee, given, item = ast.unparse(given[0]), given[1:], _WITH_STATE[wrapper]
            keywords = [keyword for keyword in keywords if keyword.arg != "rng_state"]
        origin = ""
        if event.kind == "user" and callee.endswith(".run"):
            name, callee, keywords = effects.TRITON + kernel_name, callee.removesuffix(".run"), []
        elif effects.is_effect(op := _op_named(callee)):
            name = effects.name_of(op)
            if not ops.is_custom(op):
                origin = draw_origin(event.launch.nodes[0].node.fx_node)
        else:
            continue

        def text(node: ast.expr) -> str:
            local = filter(timeline.body.is_local, loaded(node))
            is_ready = all(timeline.available(variable, event.before) for variable in local)
            return ast.unparse(node) if is_ready else "None"

        args = "".join(f"{text(arg)}, " for arg in given)
        named = ", ".join(f"{keyword.arg!r}: {text(keyword.value)}" for keyword in keywords)
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        result = target.id + item if isinstance(target, ast.Name) else None
        return HandOver(name, f"({callee}, ({args}), {{{named}}})", result, origin)
    return None


def _op_named(callee: str) -> Any:
    path = callee.removeprefix("torch.ops.")
    if path.count(".") != 2 or not (path != callee or path.startswith("aten.")):
        return None
    return operator.attrgetter(path)(torch.ops)


def _unit(context: FunctionContext, event: WrapperStep) -> Unit | None:
    steps: tuple[int, ...] = (event.index,)
    try:
        if event.kind == "nested" or not (outputs := checked_outputs(context, event)):
            return None
        events = members(context, event)
        steps = tuple(member.index for member in events)
        if any(member.kind == "nested" for member in events):
            return Unit(steps, skip=Reason.SIDE_EFFECTS.text("a loop or branch"))
        return UnitBuilder(context, events).build(outputs)
    except Exception as error:
        return Unit(steps, skip=swallowed(f"planning step {event.index}", error).text)


def _results(timeline: Timeline, event: WrapperStep) -> list[str]:
    names = event.writes.values() if event.kind != "nested" else ()
    return [name for name in names if name in event.picked or timeline.available(name, event.after)]


def _covered(context: FunctionContext, units: Sequence[Unit]) -> list[set[str]]:
    """For each step, the contents that it writes and some unit answers for."""
    events = context.timeline.events
    covered: list[set[str]] = [set() for _ in events]
    for unit in units:
        last = events[unit.steps[-1]]
        covered[last.index].update(content for content in last.writes if context.bindings(content))
        reads = [content for step in unit.steps for content in events[step].reads]
        for content in (*reads, *last.completes):
            for writer in context.timeline.writers(content):
                if writer.index in unit.steps:
                    covered[writer.index].update(context.timeline.parts(content))
    return covered


def _skip(context: FunctionContext, event: WrapperStep, covered: set[str], ends_unit: bool) -> str:
    """A step passes only if every output that anything uses was compared."""
    timeline = context.timeline
    returned = timeline.body.returned
    loose = [
        content
        for content, name in event.writes.items()
        if content not in covered
        and (content in timeline.last_read or name in returned or timeline.in_concat(content))
    ]
    if (covered or ends_unit) and not loose:
        return ""
    return Reason.UNBOUND.text() if event.writes else Reason.SIDE_EFFECTS.text("it has no output")


def _device_of(event: WrapperStep) -> torch.device | None:
    """None for a library call, which may be a copy from one device to another."""
    nodes = event.launch.nodes if event.kind == "generated" else ()
    return next((node.get_device() for node in nodes), None)


def _on_device(context: FunctionContext, device: torch.device | None) -> FunctionContext:
    """The context for the kernels of one device, which their slices then call `DEVICE`."""
    if device is None or str(device) == context.device:
        return context
    binder = context.timeline.binder
    printer = FxPrinter(binder.graph.module, device, binder.graph.sizevars)
    return dataclasses.replace(
        context, printer=printer, formulas=Formulas(binder, printer), device=str(device)
    )


def _main_device(graph: Any) -> torch.device:
    devices = (buffer.get_device() for buffer in graph.buffers)
    return next((d for d in devices if d and d.type not in ("cpu", "meta")), torch.device("cpu"))


# The last line of a wrapper that has a plan.
PLANNED = "# checked by acccheck\n"
# Starts the last line of a wrapper that should have had one; the reason follows.
UNPLANNED = "# not checked by acccheck: "

_HEADER = """\
try:
    from acccheck.runtime import attach as _acccheck_attach
except ImportError:
    _acccheck_attach = lambda *_: lambda *_: None
_acccheck_options = {options!r}
_acccheck_enter = _acccheck_attach(globals(), {literal!r})
"""


def instrument(
    source: str, kind: str, launches: Sequence[ScheduledLaunch], binder_of: Callable[[Any], Binder]
) -> str:
    module, lines = ast.parse(source), source.split("\n")
    planner = Planner(launches, definitions(source, module))
    inserted: defaultdict[int, list[str]] = defaultdict(list)
    functions = []
    for number, body in enumerate(bodies(module, lines)):
        binder = binder_of(launches[body.sites[0].number].graph)
        functions.append(planner.function(body, binder))
        _insert_calls(inserted, number, body, functions[-1], lines)
    launched = [unit.launch for function in functions for unit in function.units]
    name = f"{kind}-{digest(repr([*planner.kernels, *launched]))}"
    literal = formats.to_json(plan.Plan(name, tuple(planner.kernels), tuple(functions)))
    first = next(n for n in module.body if isinstance(n, (ast.FunctionDef, ast.ClassDef)))
    inserted[first.lineno - 2].append(_HEADER.format(literal=literal, options=changed_options()))
    result = []
    for row, line in enumerate(lines):
        result += inserted.get(row, []) if _is_marker(line) else [line, *inserted.get(row, [])]
    return "\n".join(result) + PLANNED


def abandon(source: str, reason: str) -> str:
    lines = [line for line in source.split("\n") if not _is_marker(line)]
    return "\n".join(lines) + f"{UNPLANNED}{reason!r}\n"


def _insert_calls(
    inserted: defaultdict[int, list[str]],
    number: int,
    body: WrapperFunction,
    function: plan.Function,
    lines: Sequence[str],
) -> None:
    for index, (site, step) in enumerate(zip(body.sites, function.steps, strict=True)):
        indent = lines[site.begin].removesuffix(lines[site.begin].lstrip())
        if index == 0:
            sizes = "".join(f", {name}" for name in body.symbols)
            inserted[site.begin].append(f"{indent}_acccheck = _acccheck_enter({number}{sizes})")
        if step.kernel is None and not (step.updated or step.results or step.arguments):
            continue
        for row, method, values in (
            (site.begin, "before", step.arguments),
            (site.last, "after", [expression for _, expression in step.results]),
        ):
            call = f"_acccheck.{method}({', '.join([str(index), *values])})"
            inserted[row].append(f"{indent}if _acccheck: {call}")


def _is_marker(line: str) -> bool:
    return line.lstrip().startswith((BEGIN, END))


@dataclass
class _CompilationNotes:
    """What the patches have noted of one graph and its subgraphs, for `instrument` to plan from."""

    binders: dict[int, Binder] = field(default_factory=dict)
    traces: dict[int, tuple[Any, CodegenLog]] = field(default_factory=dict)
    launches: list[ScheduledLaunch] = field(default_factory=list)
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


def _recording(graph: Any) -> _CompilationNotes | None:
    while getattr(graph, "parent", None) is not None:
        graph = graph.parent
    if "_acccheck" not in vars(graph):
        if not hasattr(graph, "buffers"):
            return None
        # Autotuning compiles small graphs of its own, and times them.
        benchmark = (graph.name or "").startswith("benchmark_")
        watched = is_marked() and not (benchmark or graph.cpp_wrapper or graph.fx_wrapper)
        graph._acccheck = _CompilationNotes() if watched else None
    return graph._acccheck  # type: ignore[no-any-return]


def _run_node(original: Any, graph: Any, node: Any) -> Any:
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


def _copy_input(original: Any) -> Any:
    def copy_input(source: Any) -> Any:
        copy = original(source)
        if recording := _recording(V.graph):
            recording.note(recording.binder(V.graph).copied, source, copy)
        return copy

    return staticmethod(copy_input)


def _to_dtype(original: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(source, *args, **kwargs)
    if recording := _recording(V.graph):
        recording.note(recording.binder(V.graph).cast, source, result)
    return result


def _apply_lowering_pattern(
    original: Any, entry: Any, match: Any, *args: Any, **kwargs: Any
) -> Any:
    if is_marked():
        # Without its fragment the pattern has no reference, which is a skip that says so.
        with guard("keeping the ops of a pattern"), contextlib.suppress(KeyError):
            formulas.keep(match)
    return original(entry, match, *args, **kwargs)


def _mark_run(original: Any, node: Any) -> Any:
    if recording := _recording(V.graph):
        wrapper = V.graph.wrapper_code
        recording.note(recording.trace(wrapper).mark, len(wrapper.lines), node)
    return original(node)


def _codegen_extern_call(original: Any, scheduler: Any, node: Any) -> Any:
    if not (recording := _recording(V.graph)):
        return original(scheduler, node)
    wrapper = V.graph.wrapper_code
    start = len(wrapper.lines)
    result = original(scheduler, node)
    recording.note(recording.trace(wrapper).extern, start, wrapper.lines, node)
    return result


def _run_wrapper_ir_passes(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    # The markers are comments that hug a launch, so the planning of memory does not see them.
    if recording := _recording(V.graph):
        trace = recording.trace(wrapper)
        recording.note(trace.insert_markers, V.graph, wrapper.lines, recording.launches)
    return original(wrapper, *args, **kwargs)


def _codegen(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(graph, *args, **kwargs)
    if recording := vars(graph).get("_acccheck"):
        graph._acccheck = None
        result[0].value = _planned(graph, result[0].value, recording)
    return result


def _planned(graph: Any, source: str, recording: _CompilationNotes) -> str:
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
    Patch.around("torch._inductor.graph:GraphLowering.run_node", _run_node),
    Patch.around("torch._inductor.graph:GraphLowering.codegen", _codegen),
    Patch("torch._inductor.ir:ExternKernel.copy_input", _copy_input),
    Patch.around("torch._inductor.lowering:to_dtype", _to_dtype),
    Patch.around(
        "torch._inductor.pattern_matcher:LoweringPatternEntry.apply", _apply_lowering_pattern
    ),
    Patch.around("torch._inductor.scheduler:BaseSchedulerNode.mark_run", _mark_run),
    Patch.around("torch._inductor.scheduler:Scheduler.codegen_extern_call", _codegen_extern_call),
    Patch.around(
        "torch._inductor.codegen.wrapper:PythonWrapperCodegen.run_wrapper_ir_passes",
        _run_wrapper_ir_passes,
    ),
)
