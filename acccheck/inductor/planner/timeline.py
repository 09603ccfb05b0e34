"""What each step of a wrapper's function reads and writes, in contents and in variables.

During code generation, `CodegenLog` notes which scheduler nodes each launch stands for, and marks
the launch with comments, which cannot change the planning of memory. `WrapperFunction` then reads
the finished wrapper as Python: its text is what runs, and changes less between versions of torch
than the classes behind it. `Timeline` joins the two.

Time is counted in points: 2*n is just before step n, and 2*n + 1 just after.
"""

from __future__ import annotations

import ast
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch._inductor import dependencies, ir, scheduler
from torch._inductor.codegen import wrapper as codegen

from .binding import Binder

BEGIN, END = "# acccheck begins ", "# acccheck ends "


@dataclass
class ScheduledLaunch:
    """One call in a wrapper, with the scheduler nodes that it stands for."""

    graph: Any
    call: Any  # the KernelCallLine; None for a call that Inductor did not generate
    # The nodes marked since the last launch that followed marks. A combo kernel marks all of its
    # nodes before the first of several launches, which then share this list.
    nodes: list[Any]
    shared: bool = False

    @property
    def parameters(self) -> dict[str, str]:
        """The kernel's parameter for each argument, where Triton's signature gives them."""
        signature = (getattr(self.call, "triton_meta", None) or {}).get("signature", {})
        return dict(zip(map(str, self.call.call_args), map(str, signature), strict=False))


@dataclass
class CodegenLog:
    """Notes the launches of one wrapper as it is generated. Positions are in its list of lines."""

    marked: list[tuple[int, Any]] = field(default_factory=list)
    externs: dict[int, tuple[int, Any]] = field(default_factory=dict)

    def mark(self, position: int, node: Any) -> None:
        if isinstance(node, scheduler.SchedulerNode):
            self.marked.append((position, node))

    def extern(self, start: int, lines: list[Any], node: Any) -> None:
        work = [i for i in range(start, len(lines)) if not _plans_memory(lines[i])]
        if work:
            self.externs[work[0]] = (work[-1], node)

    def insert_markers(self, graph: Any, lines: list[Any], launches: list[ScheduledLaunch]) -> None:
        """Appends to `launches`, whose indices number the markers."""
        marked, result, position, taken = self.marked, [], 0, 0
        previous = ScheduledLaunch(graph, None, [])
        while position < len(lines):
            last = position
            if position in self.externs:
                last, node = self.externs[position]
                calls = [line for line in lines[position : last + 1] if _is_call(line)]
                launch = ScheduledLaunch(graph, calls[0] if calls else None, list(node.get_nodes()))
            elif _is_call(lines[position]):
                first = taken
                while taken < len(marked) and marked[taken][0] <= position:
                    taken += 1
                launch = ScheduledLaunch(
                    graph, lines[position], [node for _, node in marked[first:taken]]
                )
                if not launch.nodes:
                    launch.nodes, launch.shared, previous.shared = previous.nodes, True, True
                previous = launch
            else:
                result.append(lines[position])
                position += 1
                continue
            number = len(launches)
            launches.append(launch)
            result += [f"{BEGIN}{number}", *lines[position : last + 1], f"{END}{number}"]
            position = last + 1
        lines[:] = result


def _is_call(line: Any) -> bool:
    return isinstance(line, codegen.KernelCallLine)


def _plans_memory(line: Any) -> bool:
    return isinstance(line, (codegen.MemoryPlanningLine, codegen.FreeLine))


# Calls around a launch that a replay can do without.
_SCAFFOLDING = ("assert_", "get_raw_stream")


@dataclass
class MarkedLaunch:
    """The statements between a launch's two markers in the finished wrapper."""

    number: int
    begin: int  # the line of each marker, from 0
    end: int
    last: int  # the line after which its results exist
    statements: list[ast.stmt] = field(default_factory=list)
    made: set[str] = field(default_factory=set)  # variables that its statements assign
    definitions: dict[str, ast.Assign] = field(default_factory=dict)  # of the names that they use
    rebound: dict[str, ast.expr] = field(default_factory=dict)  # what some of `made` were before

    @property
    def is_control_flow(self) -> bool:
        return any(isinstance(s, (ast.If, ast.While, ast.For)) for s in self.statements)


class WrapperFunction:
    """One function of the wrapper as Python: its launches, and when each variable is alive."""

    def __init__(
        self, function: ast.FunctionDef, sites: list[MarkedLaunch], lines: Sequence[str]
    ) -> None:
        self.sites = sites
        self.returned: set[str] = set()
        self._definitions: dict[str, ast.Assign] = {}  # the latest plain assignment to each name
        self.picks: dict[str, tuple[str, str]] = {}  # `buf1 = buf0[0]` as buf1: (buf0, "buf0[0]")
        self._reused: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        self._life: dict[str, list[float]] = {a.arg: [0, math.inf] for a in function.args.args}
        step = 0
        for statement in _flat(function.body):
            while step < len(sites) and statement.lineno - 1 > sites[step].end:
                step += 1
            inside = step < len(sites) and statement.lineno - 1 > sites[step].begin
            if inside or (step and _finishes_launch(statement)):
                self._note_in(step if inside else step - 1, statement)
            else:
                self._note(statement, 2 * step, lines[statement.lineno - 1])

    @property
    def symbols(self) -> list[str]:
        """The sizes that are known before the first step."""
        return [name for name in self._life if re.fullmatch(r"s\d+", name) and self.alive(name, 0)]

    def is_local(self, name: str) -> bool:
        return name in self._life

    def alive(self, name: str, point: int) -> bool:
        born, dead = self._life.get(name, (math.inf, math.inf))
        return born <= point < dead

    def variable(self, buffer: str, point: int) -> str:
        """The name that a buffer's memory goes by: reuse hands it from name to name."""
        while heirs := [name for since, name in self._reused.get(buffer, ()) if since <= point]:
            buffer = heirs[-1]
        return buffer

    def _note_in(self, step: int, statement: ast.stmt) -> None:
        site = self.sites[step]
        names = loaded(statement)
        while names:
            if (name := names.pop()) in self._definitions and name not in site.definitions:
                site.definitions[name] = self._definitions[name]
                # The memory of a buffer may have a long history of reuse, which is of no interest.
                names += [] if "buf" in name else loaded(self._definitions[name].value)
        for name in filter(self._definitions.__contains__, _stored(statement)):
            site.rebound.setdefault(name, self._definitions[name].value)
        self._note(statement, 2 * step + 1, "")
        if not isinstance(statement, ast.Delete) and not _is_scaffolding(statement):
            site.statements.append(statement)
            site.made.update(_stored(statement))
            site.last = max(site.last, (statement.end_lineno or 0) - 1)

    def _note(self, statement: ast.stmt, point: int, line: str) -> None:
        if isinstance(statement, ast.Return):
            self.returned.update(loaded(statement))
        if isinstance(statement, ast.Delete):
            for name in (target.id for target in statement.targets if isinstance(target, ast.Name)):
                self._life.setdefault(name, [point, point])[1] = point
            return
        for name in _stored(statement):
            self._life.setdefault(name, [point, math.inf])[1] = math.inf
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            self._note_assignment(statement.targets[0].id, statement, point, line)

    def _note_assignment(self, name: str, statement: ast.Assign, point: int, line: str) -> None:
        self._definitions[name] = statement
        value = statement.value
        if line.rstrip().endswith("# reuse"):
            old = value.args[0] if isinstance(value, ast.Call) else value
            self._reused[ast.unparse(old)].append((point, name))
            return
        while isinstance(value, ast.Subscript):
            value = value.value
        if isinstance(value, ast.Name):
            self.picks[name] = (value.id, ast.unparse(statement.value))


def bodies(module: ast.Module, lines: Sequence[str]) -> list[WrapperFunction]:
    begins: dict[int, int] = {}
    sites = []
    for row, line in enumerate(lines):
        if (text := line.strip()).startswith(BEGIN):
            begins[int(text.removeprefix(BEGIN))] = row
        elif text.startswith(END):
            number = int(text.removeprefix(END))
            sites.append(MarkedLaunch(number, begins[number], row, row))
    classes = [node.body for node in module.body if isinstance(node, ast.ClassDef)]
    functions = [node for body in (module.body, *classes) for node in body]
    return [
        WrapperFunction(function, own, lines)
        for function in functions
        if isinstance(function, ast.FunctionDef)
        if (own := [s for s in sites if function.lineno <= s.begin < (function.end_lineno or 0)])
    ]


def loaded(*nodes: ast.AST) -> list[str]:
    return _names(nodes, ast.Load)


def _stored(statement: ast.stmt) -> list[str]:
    return _names([statement], ast.Store)


def _names(nodes: Sequence[ast.AST], context: type) -> list[str]:
    found = [
        name
        for node in nodes
        for name in ast.walk(node)
        if isinstance(name, ast.Name) and isinstance(name.ctx, context)
    ]
    found.sort(key=lambda name: (name.lineno, name.col_offset))
    return list(dict.fromkeys(name.id for name in found))


def _flat(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Device guards and stream contexts always run their bodies."""
    for statement in statements:
        if isinstance(statement, ast.With):
            yield from _flat(statement.body)
        else:
            yield statement


def _is_scaffolding(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, (ast.Expr, ast.Assign)) else None
    return isinstance(call, ast.Call) and ast.unparse(call.func).startswith(_SCAFFOLDING)


def _finishes_launch(statement: ast.stmt) -> bool:
    """A mix-order reduction leaves partial sums in a workspace, for plain Python to add up."""
    return isinstance(statement, ast.Assign) and any(
        isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("workspace")
        for node in ast.walk(statement.value)
    )


def _kinds(*names: str) -> tuple[type, ...]:
    """Those of Inductor's classes that this version has."""
    return tuple(getattr(ir, name) for name in names if hasattr(ir, name))


# Scheduled like library calls, but they launch nothing.
_NO_LAUNCH = _kinds(
    *("MultiOutput", "AssertScalar", "DynamicScalar", "DynamicSliceSize"),
    *("DynamicSelectStorageOffset", "TMADescriptor", "MemoryCheckKernel"),
)
# Their work is in functions of their own, which have their own steps.
_NESTED = _kinds("Conditional", "Switch", "WhileLoop", "InvokeSubgraph", "SubgraphBuffer")


@dataclass
class WrapperStep:
    """One step of a wrapper: a launch, or a loop or branch that may write."""

    index: int
    site: MarkedLaunch
    launch: ScheduledLaunch
    kind: str  # generated, user, library or nested
    tensors: list[str] = field(default_factory=list)  # the variables that its statements use
    reads: dict[str, str] = field(default_factory=dict)  # from content to variable
    writes: dict[str, str] = field(default_factory=dict)  # likewise, the last content of each
    touched: set[str] = field(default_factory=set)  # the variables that it may write to
    fresh: set[str] = field(default_factory=set)  # variables whose old content does not matter
    picked: dict[str, str] = field(default_factory=dict)  # outputs that no variable has just then
    completes: list[str] = field(default_factory=list)  # concats that can only be checked whole

    @property
    def before(self) -> int:
        return 2 * self.index

    @property
    def after(self) -> int:
        return 2 * self.index + 1


class Timeline:
    """The steps of one function of a wrapper, in order, with what each reads and writes.

    It answers which step makes a content, and under which variable that can be had at a point.
    """

    def __init__(
        self, body: WrapperFunction, launches: Sequence[ScheduledLaunch], binder: Binder
    ) -> None:
        self.body, self.binder, self.graph = body, binder, binder.graph
        self.events: list[WrapperStep] = []
        self.last_read: dict[str, int] = {}
        self._writer: dict[str, WrapperStep] = {}
        self._picked_from: defaultdict[str, list[str]] = defaultdict(list)
        for name, (base, _) in body.picks.items():
            if isinstance(self.buffer(name), ir.MultiOutput):
                self._picked_from[base].append(name)
        for index, site in enumerate(body.sites):
            launch = launches[site.number]
            self.events.append(event := WrapperStep(index, site, launch, _kind(launch, site)))
            self._fill(event)
        for buffer in self.graph.buffers:
            if isinstance(buffer, ir.ConcatKernel):
                self._complete(buffer.get_name())

    def buffer(self, name: str) -> Any:
        found = self.graph.name_to_buffer.get(name) or self.graph.graph_inputs_original.get(name)
        if found is None and name in self.graph.constants:
            return self.graph.try_get_buffer(name)
        return found

    def layout(self, name: str) -> Any:
        """None for what is no tensor."""
        layout = getattr(self.buffer(name), "layout", None)
        return layout if isinstance(layout, ir.Layout) else None

    def variable(self, content: str, point: int) -> str:
        return self.body.variable(self.binder.buffer_of(content), point)

    def available(self, variable: str, point: int) -> bool:
        return self.body.alive(variable, point) or (
            variable in self.graph.constants and not self.body.is_local(variable)
        )

    def writers(self, content: str) -> list[WrapperStep]:
        """The steps of this function that make a content. A concat has one for each part."""
        return [self._writer[part] for part in self.parts(content) if part in self._writer]

    def parts(self, content: str) -> list[str]:
        buffer = self.buffer(content)
        if isinstance(buffer, ir.ConcatKernel):
            return [part for piece in buffer.inputs for part in self.parts(piece.get_name())]
        return [content]

    def in_concat(self, content: str) -> bool:
        """Whether it is a part of a concat, whose memory is interleaved with the other parts'."""
        return isinstance(self.layout(self.binder.buffer_of(content)), ir.NonOwningLayout)

    def is_number(self, name: str) -> bool:
        """Sizes and the like, as against buffers and workspaces."""
        return self.layout(name) is None and not name.startswith(("workspace", "semaphores"))

    def _fill(self, event: WrapperStep) -> None:
        used = loaded(*event.site.statements)
        # A part of a concat counts only in the concat's memory, even if the step has given its
        # variable another tensor.
        for name, view in event.site.rebound.items():
            if self.in_concat(name):
                event.picked[name] = ast.unparse(view)
                used += [name, *loaded(view)]
        used = [name for name in dict.fromkeys(used) if self.available(name, event.before)]
        event.tensors = [name for name in used if not self.is_number(name)]
        made = list(self._written(event))
        inner = {content for content, _ in made}
        event.touched = {variable for _, variable in made}
        # A buffer that only this kernel reads may keep its variable and still lose its store.
        unstored = (self.graph.removed_buffers, self.graph.inplaced_to_remove)
        made = [pair for pair in made if not any(pair[0] in names for names in unstored)]
        latest = {variable: content for content, variable in made}
        event.writes = {content: variable for variable, content in latest.items()}
        event.writes = {c: v for c, v in event.writes.items() if not self._is_overwritten(c, event)}
        for content in map(self.binder.content_of, _read(event.launch)):
            variable = self.variable(content, event.before)
            if content not in inner and variable in event.tensors:
                event.reads[content] = variable
                self.last_read[content] = event.index
        first = {variable: content for content, variable in reversed(made)}
        event.fresh = {
            variable
            for variable, content in first.items()
            if variable in event.tensors
            and variable not in event.reads.values()
            and self._is_written_whole(content)
        }
        self._writer.update(dict.fromkeys(inner, event))

    def _complete(self, concat: str) -> None:
        """A concat whose parts are no values counts as an output of the step with the last part."""
        bound, writers = self.binder.by_content.get, self.writers(concat)
        if writers and bound(concat) and not all(map(bound, self.parts(concat))):
            last = max(writers, key=lambda event: event.index)
            variable = self.variable(concat, last.before)
            if self.available(variable, last.before) and not self._is_overwritten(concat, last):
                last.writes[concat] = variable
                last.completes.append(concat)

    def _is_overwritten(self, content: str, event: WrapperStep) -> bool:
        """Whether it lies in a concat that the same step goes on to write to, as C++ kernels do."""
        mutated = {self.binder.buffer_of(own) for own in event.writes} - event.writes.keys()
        concats = (name for name in mutated if isinstance(self.buffer(name), ir.ConcatKernel))
        parts = {*self.parts(content)}
        return any(parts <= {*self.parts(concat)} for concat in concats)

    def _written(self, event: WrapperStep) -> Iterator[tuple[str, str]]:
        """Contents and their variables, in the order in which they are written."""
        launch, site = event.launch, event.site
        if _is_bookkeeping(launch):
            return
        parameters = launch.parameters if launch.shared else {}
        outputs = [output.get_name() for node in launch.nodes for output in node.get_outputs()]
        # A mix-order reduction assigns, in Python, buffers that no marked node stands for.
        extra = sorted(site.made.difference(outputs)) if event.kind == "generated" else []
        for content in (*outputs, *extra):
            variable = self.variable(content, event.before)
            if content in self._writer or parameters.get(variable, "").startswith("in_ptr"):
                continue
            if variable in event.tensors or variable in site.made:
                yield from self._with_picked(event, content, variable)

    def _with_picked(
        self, event: WrapperStep, content: str, variable: str
    ) -> Iterator[tuple[str, str]]:
        if self.layout(variable) is not None:
            yield content, variable
        for name in self._picked_from.get(content, ()):
            base, text = self.body.picks[name]
            event.picked[name] = event.picked.get(base, base) + text.removeprefix(base)
            yield from self._with_picked(event, name, name)

    def _is_written_whole(self, content: str) -> bool:
        """Not a mutation, a split scan's or a template's partial work, or someone else's memory."""
        buffer = self.buffer(content)
        if self.binder.buffer_of(content) != content:
            return False
        return isinstance(buffer, (ir.ComputedBuffer, ir.TemplateBuffer, ir.ExternKernelOut))


def callee(event: WrapperStep) -> str:
    """What a step calls, as the wrapper spells it."""
    if event.launch.call is not None:
        return str(event.launch.call.kernel_name)
    calls = [node for s in event.site.statements for node in ast.walk(s)]
    named = [ast.unparse(node.func) for node in calls if isinstance(node, ast.Call)]
    return named[0].removeprefix("torch.ops.") if named else "library call"


def _kind(launch: ScheduledLaunch, site: MarkedLaunch) -> str:
    externs = [n.node for n in launch.nodes if isinstance(n, scheduler.ExternKernelSchedulerNode)]
    if not externs:
        return "generated"
    if isinstance(externs[0], ir.UserDefinedTritonKernel):
        return "user"
    if isinstance(externs[0], (*_NESTED, *_NO_LAUNCH)) or site.is_control_flow:
        return "nested"
    return "library"


def _is_bookkeeping(launch: ScheduledLaunch) -> bool:
    return any(isinstance(node.node, _NO_LAUNCH) for node in launch.nodes)


def _read(launch: ScheduledLaunch) -> Iterator[str]:
    for node in launch.nodes:
        for read in node.read_writes.reads:
            if not isinstance(read, dependencies.WeakDep):
                yield read.name
