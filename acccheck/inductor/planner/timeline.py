"""What each step of a wrapper's function reads and writes, in contents and in variables.

During code generation, `CodegenLog` notes which scheduler nodes each launch stands for, and marks
the launch with comments, which cannot change the planning of memory. `WrapperFunction` then reads
the finished wrapper as Python: its text is what runs, and changes less between versions of torch
than the classes behind it. `Timeline` joins the two. Each of them fills in a part of `WrapperStep`.

Time is counted in points: 2*n is just before step n, and 2*n + 1 just after.
"""

from __future__ import annotations

import ast
import re
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch._inductor import dependencies, ir, scheduler
from torch._inductor.codegen import wrapper as codegen

from ...plan.definitions import Definition
from .binding import Binder, Binding
from .values import FxValue

BEGIN, END = "# acccheck begins ", "# acccheck ends "
_NEVER = sys.maxsize  # a point after all others
# Calls around a launch that a replay can do without.
_SCAFFOLDING = ("assert_", "get_raw_stream")
_PLANS_MEMORY = (codegen.MemoryPlanningLine, codegen.FreeLine)


def _classes(*names: str) -> tuple[type, ...]:
    """Those of Inductor's classes that this version has."""
    return tuple(getattr(ir, name) for name in names if hasattr(ir, name))


# Scheduled like library calls, but they launch nothing.
_NO_LAUNCH = _classes(
    *("MultiOutput", "AssertScalar", "DynamicScalar", "DynamicSliceSize"),
    *("DynamicSelectStorageOffset", "TMADescriptor", "MemoryCheckKernel"),
)
# Their work is in functions of their own, which have their own steps.
_NESTED = _classes("Conditional", "Switch", "WhileLoop", "InvokeSubgraph", "SubgraphBuffer")


@dataclass(eq=False)
class WrapperStep:
    """One step of a wrapper: a launch, or a loop or branch that may write.

    It gathers all that the planner learns of the step, in the order of the fields.
    """

    # From code generation.
    graph: Any
    call: Any  # the KernelCallLine; None for a call that Inductor did not generate
    nodes: list[Any]  # the scheduler nodes that it stands for
    # A combo kernel marks all of its nodes before the first of several launches, which share them.
    shares_nodes: bool = False

    # From the wrapper's text.
    index: int = 0  # in its function
    begin: int = 0  # the line of its first marker, from 0
    end: int = 0  # the line after which its results exist
    statements: list[ast.stmt] = field(default_factory=list)
    definition: Definition | None = None  # of its kernel

    # From the timeline.
    tensors: list[str] = field(default_factory=list)  # the variables that its statements use
    reads: dict[str, str] = field(default_factory=dict)  # from content to variable
    writes: dict[str, str] = field(default_factory=dict)  # likewise, the last content of each
    fresh: set[str] = field(default_factory=set)  # variables whose old content does not matter
    updated: list[str] = field(default_factory=list)  # the other variables that it may write to
    picked: dict[str, str] = field(default_factory=dict)  # outputs that no variable has just then
    completes: list[str] = field(default_factory=list)  # concats that can only be checked whole

    # From the units: the contents that it writes, and that one of them answers for.
    covered: set[str] = field(default_factory=set)

    @property
    def before(self) -> int:
        return 2 * self.index

    @property
    def after(self) -> int:
        return 2 * self.index + 1

    @property
    def outputs(self) -> list[str]:
        """The contents that its scheduler nodes write."""
        return [output.get_name() for node in self.nodes for output in node.get_outputs()]

    @property
    def dependencies(self) -> list[str]:
        """The contents that its scheduler nodes read. A weak dependency only orders two nodes."""
        reads = (read for node in self.nodes for read in node.read_writes.reads)
        return [read.name for read in reads if not isinstance(read, dependencies.WeakDep)]

    @property
    def is_control_flow(self) -> bool:
        return any(isinstance(s, (ast.If, ast.While, ast.For)) for s in self.statements)

    @cached_property
    def kind(self) -> str:
        """One of generated, user, library and nested."""
        externs = [n.node for n in self.nodes if isinstance(n, scheduler.ExternKernelSchedulerNode)]
        if not externs:
            return "generated"
        if isinstance(externs[0], ir.UserDefinedTritonKernel):
            return "user"
        is_nested = isinstance(externs[0], (*_NESTED, *_NO_LAUNCH)) or self.is_control_flow
        return "nested" if is_nested else "library"

    @cached_property
    def callee(self) -> str:
        """What it calls, as the wrapper spells it."""
        if self.call is not None:
            return str(self.call.kernel_name)
        calls = [node for s in self.statements for node in ast.walk(s) if type(node) is ast.Call]
        return ast.unparse(calls[0].func).removeprefix("torch.ops.") if calls else "library call"


class CodegenLog:
    """Notes the launches of one wrapper as it is generated. Positions are in its list of lines."""

    def __init__(self) -> None:
        self._marked: defaultdict[int, list[Any]] = defaultdict(list)
        self._externs: dict[int, tuple[int, Any]] = {}  # by first line: the last line, and the node

    def mark(self, position: int, node: Any) -> None:
        if isinstance(node, scheduler.SchedulerNode):
            self._marked[position].append(node)

    def extern(self, start: int, lines: list[Any], node: Any) -> None:
        if work := [i for i in range(start, len(lines)) if not isinstance(lines[i], _PLANS_MEMORY)]:
            self._externs[work[0]] = (work[-1], node)

    def insert_markers(self, graph: Any, lines: list[Any], steps: list[WrapperStep]) -> None:
        """Appends to `steps`, whose indices number the markers.

        A generated kernel stands for the nodes that were marked since the one before it.
        """
        result, marked, last = [], [], -1
        generated = WrapperStep(graph, None, [])
        for position, line in enumerate(lines):
            marked += self._marked.get(position, [])
            if position in self._externs:
                last, node = self._externs[position]
                call = next(filter(_is_call, lines[position : last + 1]), None)
                result.append(f"{BEGIN}{len(steps)}")
                steps.append(WrapperStep(graph, call, list(node.get_nodes())))
            elif position > last and _is_call(line):
                generated.shares_nodes |= not marked
                generated = WrapperStep(graph, line, marked or generated.nodes, not marked)
                result.append(f"{BEGIN}{len(steps)}")
                steps.append(generated)
                marked, last = [], position
            result += [line, f"{END}{len(steps) - 1}"] if position == last else [line]
        lines[:] = result


def _is_call(line: Any) -> bool:
    return isinstance(line, codegen.KernelCallLine)


def wrapper_functions(
    module: ast.Module, lines: Sequence[str], steps: Sequence[WrapperStep]
) -> Iterator[WrapperFunction]:
    """The functions and methods of a finished wrapper that have steps."""
    rows = {line.strip(): row for row, line in enumerate(lines)}
    for number, step in enumerate(steps):
        step.begin, step.end = rows.get(f"{BEGIN}{number}", 0), rows.get(f"{END}{number}", 0)
    steps = sorted(steps, key=lambda step: step.begin)
    methods = [node for top in module.body if isinstance(top, ast.ClassDef) for node in top.body]
    for function in (node for node in (*module.body, *methods) if type(node) is ast.FunctionDef):
        if own := [s for s in steps if function.lineno <= s.begin < (function.end_lineno or 0)]:
            yield WrapperFunction(function, own, lines)


class WrapperFunction:
    """One function of the wrapper as Python: its steps, and when each variable is alive."""

    def __init__(
        self, function: ast.FunctionDef, steps: list[WrapperStep], lines: Sequence[str]
    ) -> None:
        self.steps = steps
        self.returned: set[str] = set()
        self.picks: dict[str, tuple[str, str]] = {}  # `buf1 = buf0[0]` as buf1: (buf0, "buf0[0]")
        self._assignments: defaultdict[str, list[ast.Assign]] = defaultdict(list)
        self._reused: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        self._life: dict[str, list[int]] = {a.arg: [0, _NEVER] for a in function.args.args}
        for index, step in enumerate(steps):
            step.index = index
        for statement in _flat(function.body):
            row = statement.lineno - 1
            begun = bisect_left(steps, row, key=lambda step: step.begin)
            step = steps[begun - 1]
            if not (begun and (row < step.end or _finishes_launch(statement))):
                self._note(statement, 2 * begun, lines[row].rstrip().endswith("# reuse"))
                continue
            self._note(statement, step.after, is_reuse=False)
            if not isinstance(statement, ast.Delete) and not _is_scaffolding(statement):
                step.statements.append(statement)
                step.end = max(step.end, (statement.end_lineno or 0) - 1)

    @property
    def symbols(self) -> list[str]:
        """The sizes that are known before the first step."""
        return [name for name in self._life if re.fullmatch(r"s\d+", name) and self.alive(name, 0)]

    def is_local(self, name: str) -> bool:
        return name in self._life

    def alive(self, name: str, point: int) -> bool:
        born, dead = self._life.get(name, (_NEVER, _NEVER))
        return born <= point < dead

    def variable(self, buffer: str, point: int) -> str:
        """The name that a buffer's memory goes by: reuse hands it from name to name."""
        while heirs := [name for since, name in self._reused.get(buffer, ()) if since <= point]:
            buffer = heirs[-1]
        return buffer

    def assignment(self, name: str, user: ast.stmt) -> ast.Assign | None:
        """The last plain assignment to a name that comes before the statement `user`."""
        return next((a for a in reversed(self._assignments[name]) if a.lineno < user.lineno), None)

    def _note(self, statement: ast.stmt, point: int, is_reuse: bool) -> None:
        for name in variables_in(statement, use=ast.Store):
            self._life.setdefault(name, [point, _NEVER])[1] = _NEVER
        match statement:
            case ast.Return():
                self.returned.update(variables_in(statement))
            case ast.Delete():
                for name in variables_in(statement, use=ast.Del):
                    self._life.setdefault(name, [point, point])[1] = point
            case ast.Assign(targets=[ast.Name(id=name), *_], value=value):
                self._assignments[name].append(statement)
                while isinstance(value, ast.Subscript):
                    value = value.value
                if is_reuse:
                    old = value.args[0] if isinstance(value, ast.Call) else value
                    self._reused[ast.unparse(old)].append((point, name))
                elif isinstance(value, ast.Name):
                    self.picks[name] = (value.id, ast.unparse(statement.value))


def variables_in(*nodes: ast.AST, use: type = ast.Load) -> list[str]:
    """The names that are loaded, or else stored or deleted, in the order of the text."""
    names = (name for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name))
    in_order = sorted(names, key=lambda name: (name.lineno, name.col_offset))
    return list(dict.fromkeys(name.id for name in in_order if isinstance(name.ctx, use)))


def _flat(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Device guards and stream contexts always run their bodies."""
    for statement in statements:
        yield from _flat(statement.body) if isinstance(statement, ast.With) else [statement]


def _is_scaffolding(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, (ast.Expr, ast.Assign)) else None
    return isinstance(call, ast.Call) and ast.unparse(call.func).startswith(_SCAFFOLDING)


def _finishes_launch(statement: ast.stmt) -> bool:
    """A mix-order reduction leaves partial sums in a workspace, for plain Python to add up."""
    return isinstance(statement, ast.Assign) and any(
        isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("workspace")
        for node in ast.walk(statement.value)
    )


class Timeline:
    """The steps of one function of a wrapper, in order, with what each reads and writes.

    It answers which step makes a content, and under which variable that can be had at a point.
    """

    def __init__(self, body: WrapperFunction, binder: Binder) -> None:
        self.body, self.steps, self.binder, self.graph = body, body.steps, binder, binder.graph
        self.last_read: dict[str, int] = {}
        # A buffer that only one kernel reads may keep its variable and still lose its store.
        self.unstored = {*self.graph.removed_buffers, *self.graph.inplaced_to_remove}
        self._writer: dict[str, WrapperStep] = {}
        self._picked_from: defaultdict[str, list[str]] = defaultdict(list)
        for name, (base, _) in body.picks.items():
            if isinstance(self.buffer(name), ir.MultiOutput):
                self._picked_from[base].append(name)
        for step in self.steps:
            self._fill(step)
        for buffer in self.graph.buffers:
            if isinstance(buffer, ir.ConcatKernel):
                self._complete(buffer.get_name())
        # For each point, the expressions that the wrapper hands to the checker, with their places.
        self.handed: defaultdict[int, dict[str, int]] = defaultdict(dict)
        # For each root, the epochs of it that the steps write, each with the index of its step.
        self._epochs: defaultdict[Any, list[tuple[int, int]]] = defaultdict(list)
        for step in self.steps:
            for name in step.tensors:
                self.position(step.before, name)
            for content, name in step.writes.items():
                if step.kind != "nested" and self._is_left(name, step):
                    self.position(step.after, name)
                for node, epoch, _ in (binding.value for binding in binder.by_content[content]):
                    self._epochs[binder.history.root(node)].append((epoch, step.index))

    def position(self, point: int, expression: str) -> int:
        """Has the wrapper hand an expression to the checker, and returns its place in that call."""
        return self.handed[point].setdefault(expression, len(self.handed[point]))

    def buffer(self, name: str) -> Any:
        found = self.graph.name_to_buffer.get(name) or self.graph.graph_inputs_original.get(name)
        if found is None and name in self.graph.constants:
            return self.graph.try_get_buffer(name)
        return found

    def layout(self, name: str) -> Any:
        """None for what is no tensor."""
        layout = getattr(self.buffer(name), "layout", None)
        return layout if isinstance(layout, ir.Layout) else None

    def view(self, binding: Binding, content: str) -> tuple[Any, Any, Any] | None:
        """The size, stride and offset of a binding's value in a content, if it has such."""
        layout = self.layout(self.binder.buffer_of(content))
        return None if layout is None else binding.strided(layout, self.graph.sizevars)

    def bindings(self, content: str) -> list[Binding]:
        """Those whose values can be read from this content."""
        return [found for found in self.binder.by_content[content] if self.view(found, content)]

    def variable(self, content: str, point: int) -> str:
        return self.body.variable(self.binder.buffer_of(content), point)

    def available(self, variable: str, point: int) -> bool:
        is_constant = variable in self.graph.constants and not self.body.is_local(variable)
        return is_constant or self.body.alive(variable, point)

    def birth(self, content: str) -> int:
        """The first point at which a content can be had. It is `_NEVER` if there is none."""
        if writers := self.writers(content):
            last = max(writers, key=lambda step: step.index)
            is_left = self._is_left(self.variable(content, last.after), last)
            return last.after if is_left else _NEVER
        is_unchanged = self.binder.buffer_of(content) == content
        return 0 if is_unchanged and self.available(self.variable(content, 0), 0) else _NEVER

    def is_stale(self, value: FxValue, reader: WrapperStep) -> bool:
        """Whether a later value of the same tensor is written before `reader` reads this one."""
        epochs = self._epochs[self.binder.history.root(value.node)]
        return any(epoch > value.epoch and index < reader.index for epoch, index in epochs)

    def writers(self, content: str) -> list[WrapperStep]:
        """The steps of this function that make a content. A concat has one for each part."""
        return [self._writer[part] for part in self.parts(content) if part in self._writer]

    def parts(self, content: str) -> list[str]:
        if isinstance(buffer := self.buffer(content), ir.ConcatKernel):
            return [part for piece in buffer.inputs for part in self.parts(piece.get_name())]
        return [content]

    def in_concat(self, content: str) -> bool:
        """Whether it is a part of a concat, whose memory is interleaved with the other parts'."""
        return isinstance(self.layout(self.binder.buffer_of(content)), ir.NonOwningLayout)

    def is_number(self, name: str) -> bool:
        """Sizes and the like, as against buffers and workspaces."""
        return self.layout(name) is None and not name.startswith(("workspace", "semaphores"))

    def _is_left(self, variable: str, step: WrapperStep) -> bool:
        """Whether an output of a step can be had just after it."""
        return variable in step.picked or self.available(variable, step.after)

    def _fill(self, step: WrapperStep) -> None:
        used = variables_in(*step.statements)
        # A part of a concat counts only in the concat's memory, even if the step has given its
        # variable another tensor.
        for statement in step.statements:
            for name in filter(self.in_concat, variables_in(statement, use=ast.Store)):
                if name not in step.picked and (view := self.body.assignment(name, statement)):
                    step.picked[name] = ast.unparse(view.value)
                    used += [name, *variables_in(view.value)]
        used = [name for name in dict.fromkeys(used) if self.available(name, step.before)]
        step.tensors = [name for name in used if not self.is_number(name)]

        written = dict(self._written(step))
        self._writer.update(dict.fromkeys(written, step))
        for content in map(self.binder.content_of, step.dependencies):
            variable = self.variable(content, step.before)
            if content not in written and variable in step.tensors:
                step.reads[content] = variable
                self.last_read[content] = step.index

        stored: defaultdict[str, list[str]] = defaultdict(list)  # the contents of each variable
        for content, variable in written.items():
            if content not in self.unstored:
                stored[variable].append(content)
        step.writes = {contents[-1]: variable for variable, contents in stored.items()}
        step.writes = {c: v for c, v in step.writes.items() if not self._is_overwritten(c, step)}
        unread = (stored.keys() & step.tensors) - {*step.reads.values()}
        step.fresh = {name for name in unread if self._is_written_whole(stored[name][0])}
        # A loop may overwrite what it carries, and nobody tells what is in a workspace.
        step.updated = [
            name
            for name in step.tensors
            if name not in step.fresh
            if name in written.values() or step.is_control_flow or self.layout(name) is None
        ]

    def _complete(self, concat: str) -> None:
        """A concat whose parts are no values counts as an output of the step with the last part."""
        bound, writers = self.binder.by_content.get, self.writers(concat)
        if writers and bound(concat) and not all(map(bound, self.parts(concat))):
            last = max(writers, key=lambda step: step.index)
            variable = self.variable(concat, last.before)
            if self.available(variable, last.before) and not self._is_overwritten(concat, last):
                last.writes[concat] = variable
                last.completes.append(concat)

    def _is_overwritten(self, content: str, step: WrapperStep) -> bool:
        """Whether it lies in a concat that the same step goes on to write to, as C++ kernels do."""
        mutated = {self.binder.buffer_of(own) for own in step.writes} - step.writes.keys()
        concats = (name for name in mutated if isinstance(self.buffer(name), ir.ConcatKernel))
        return any({*self.parts(content)} <= {*self.parts(concat)} for concat in concats)

    def _written(self, step: WrapperStep) -> Iterator[tuple[str, str]]:
        """Contents and their variables, in the order in which they are written."""
        if any(isinstance(node.node, _NO_LAUNCH) for node in step.nodes):
            return
        # Of the outputs of shared nodes, Triton's signature tells which this launch only reads.
        parameters = {}
        if step.shares_nodes and (meta := getattr(step.call, "triton_meta", None)):
            arguments = map(str, step.call.call_args)
            parameters = dict(zip(arguments, map(str, meta.get("signature", ())), strict=False))
        assigned = variables_in(*step.statements, use=ast.Store)
        # A mix-order reduction assigns, in Python, buffers that no marked node stands for.
        for content in step.outputs + (sorted(assigned) if step.kind == "generated" else []):
            variable = self.variable(content, step.before)
            if content in self._writer or parameters.get(variable, "").startswith("in_ptr"):
                continue
            if variable in step.tensors or variable in assigned:
                yield from self._with_picked(step, content, variable)

    def _with_picked(self, step: WrapperStep, content: str, name: str) -> Iterator[tuple[str, str]]:
        if self.layout(name) is not None:
            yield content, name
        for item in self._picked_from.get(content, ()):
            base, text = self.body.picks[item]
            step.picked[item] = step.picked.get(base, base) + text.removeprefix(base)
            yield from self._with_picked(step, item, item)

    def _is_written_whole(self, content: str) -> bool:
        """Not a mutation, a split scan's or a template's partial work, or someone else's memory."""
        whole = (ir.ComputedBuffer, ir.TemplateBuffer, ir.ExternKernelOut)
        return self.binder.buffer_of(content) == content and isinstance(self.buffer(content), whole)
