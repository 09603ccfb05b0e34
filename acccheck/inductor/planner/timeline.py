"""What each step of a wrapper's function reads and writes, in contents and in variables."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch._inductor import dependencies, ir, scheduler

from .binding import Binder
from .codegen_log import Launch
from .listing import Body, MarkedLaunch, loaded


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
class Event:
    """One step."""

    index: int
    site: MarkedLaunch
    launch: Launch
    kind: str  # generated, user, library or nested
    tensors: list[str] = field(default_factory=list)  # the variables that its statements use
    reads: dict[str, str] = field(default_factory=dict)  # from content to variable
    writes: dict[str, str] = field(default_factory=dict)  # likewise, the last content of each
    touched: set[str] = field(default_factory=set)  # the variables that it may write to
    fresh: set[str] = field(default_factory=set)  # variables whose old content does not matter
    picked: dict[str, str] = field(default_factory=dict)  # outputs that get their name later
    completes: list[str] = field(default_factory=list)  # concats that can only be checked whole

    @property
    def before(self) -> int:
        return 2 * self.index

    @property
    def after(self) -> int:
        return 2 * self.index + 1


class Timeline:
    def __init__(self, body: Body, launches: Sequence[Launch], binder: Binder) -> None:
        self.body, self.binder, self.graph = body, binder, binder.graph
        self.events: list[Event] = []
        self.last_read: dict[str, int] = {}
        self._writer: dict[str, Event] = {}
        self._picked_from: defaultdict[str, list[str]] = defaultdict(list)
        for name, (base, _) in body.picks.items():
            if isinstance(self.buffer(name), ir.MultiOutput):
                self._picked_from[base].append(name)
        for index, site in enumerate(body.sites):
            launch = launches[site.number]
            self.events.append(event := Event(index, site, launch, _kind(launch, site)))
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

    def writers(self, content: str) -> list[Event]:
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

    def _fill(self, event: Event) -> None:
        used = [n for n in loaded(*event.site.statements) if self.available(n, event.before)]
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

    def _is_overwritten(self, content: str, event: Event) -> bool:
        """Whether it lies in a concat that the same step goes on to write to, as C++ kernels do."""
        mutated = {self.binder.buffer_of(own) for own in event.writes} - event.writes.keys()
        concats = (name for name in mutated if isinstance(self.buffer(name), ir.ConcatKernel))
        parts = {*self.parts(content)}
        return any(parts <= {*self.parts(concat)} for concat in concats)

    def _written(self, event: Event) -> Iterator[tuple[str, str]]:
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

    def _with_picked(self, event: Event, content: str, variable: str) -> Iterator[tuple[str, str]]:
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


def callee(event: Event) -> str:
    """What a step calls, as the wrapper spells it."""
    if event.launch.call is not None:
        return str(event.launch.call.kernel_name)
    calls = [node for s in event.site.statements for node in ast.walk(s)]
    named = [ast.unparse(node.func) for node in calls if isinstance(node, ast.Call)]
    return named[0].removeprefix("torch.ops.") if named else "library call"


def _kind(launch: Launch, site: MarkedLaunch) -> str:
    externs = [n.node for n in launch.nodes if isinstance(n, scheduler.ExternKernelSchedulerNode)]
    if not externs:
        return "generated"
    if isinstance(externs[0], ir.UserDefinedTritonKernel):
        return "user"
    if isinstance(externs[0], (*_NESTED, *_NO_LAUNCH)) or site.is_control_flow:
        return "nested"
    return "library"


def _is_bookkeeping(launch: Launch) -> bool:
    return any(isinstance(node.node, _NO_LAUNCH) for node in launch.nodes)


def _read(launch: Launch) -> Iterator[str]:
    for node in launch.nodes:
        for read in node.read_writes.reads:
            if not isinstance(read, dependencies.WeakDep):
                yield read.name
