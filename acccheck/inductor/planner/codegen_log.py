"""Which scheduler nodes each launch of a wrapper stands for, noted during code generation.

Nothing is added to a wrapper until it is complete. Then comments mark its launches, and are
exchanged for our lines in the finished text, where these cannot change memory planning.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch._inductor import scheduler
from torch._inductor.codegen import wrapper as codegen

BEGIN, END = "# acccheck begins ", "# acccheck ends "


@dataclass
class Launch:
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
    """Of one wrapper. Positions are in its list of lines."""

    marked: list[tuple[int, Any]] = field(default_factory=list)
    externs: dict[int, tuple[int, Any]] = field(default_factory=dict)

    def mark(self, position: int, node: Any) -> None:
        if isinstance(node, scheduler.SchedulerNode):
            self.marked.append((position, node))

    def extern(self, start: int, lines: list[Any], node: Any) -> None:
        work = [i for i in range(start, len(lines)) if not _is_bookkeeping(lines[i])]
        if work:
            self.externs[work[0]] = (work[-1], node)

    def insert_markers(self, graph: Any, lines: list[Any], launches: list[Launch]) -> None:
        """Appends to `launches`, whose indices number the markers."""
        marked, result, position, taken = self.marked, [], 0, 0
        previous = Launch(graph, None, [])
        while position < len(lines):
            last = position
            if position in self.externs:
                last, node = self.externs[position]
                calls = [line for line in lines[position : last + 1] if _is_call(line)]
                launch = Launch(graph, calls[0] if calls else None, list(node.get_nodes()))
            elif _is_call(lines[position]):
                first = taken
                while taken < len(marked) and marked[taken][0] <= position:
                    taken += 1
                launch = Launch(graph, lines[position], [node for _, node in marked[first:taken]])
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


def _is_bookkeeping(line: Any) -> bool:
    return isinstance(line, (codegen.MemoryPlanningLine, codegen.FreeLine))
