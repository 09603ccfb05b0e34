"""Which values of a slice its kernel stores in 16 bits and then loads again.

The scheduler knows which buffers a launch both writes and reads. Some of those never leave the
registers, and so are not rounded; the kernel's source tells which.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torch._inductor import dependencies

from ...trace.ops import HALF_TYPES
from .slicer import PendingSlice
from .timeline import Event, Timeline
from .widths import Widths


def reloaded_values(
    timeline: Timeline, event: Event, cut: PendingSlice, widths: Widths
) -> tuple[str, ...] | None:
    """Their names in the slice. None if the kernel loads a 16-bit value that the slice lacks."""
    own = {output.get_name() for node in event.launch.nodes for output in node.get_outputs()}
    inputs = {content for binding in cut.inputs.values() for content in binding.contents}
    for content in event.reads.keys() - inputs:
        if _may_be_half(timeline, content) and not own | inputs >= {*timeline.parts(content)}:
            return None

    pointers: defaultdict[str, set[str]] = defaultdict(set)  # of each variable of the wrapper
    for variable, pointer in zip(event.launch.call.call_args, widths.parameters, strict=False):
        pointers[str(variable)].add(pointer)
    reloaded = {variable for variable in pointers if widths.reloads(pointers[variable])}
    unstored = {*timeline.graph.removed_buffers, *timeline.graph.inplaced_to_remove}
    read = set(_read_parts(timeline, event))

    def may_be_reloaded(content: str, variable: str) -> bool:
        if variable in reloaded or content not in read:
            return variable in reloaded
        # A part of a concat is stored through its own pointer, and loaded through the concat's.
        if widths.has_local_buffer or timeline.in_concat(content):
            return True
        return variable not in pointers and content not in unstored

    names: set[str] = set()
    unexplained = set(reloaded)
    for content in own:
        variable = timeline.variable(content, event.before)
        if not (_may_be_half(timeline, content) and may_be_reloaded(content, variable)):
            continue
        bindings = timeline.binder.by_content.get(content, ())
        held = {binding.value for binding in bindings}
        values = [v for v in (*cut.inputs, *cut.formulas) if v._replace(inlined=False) in held]
        if not values or any(binding.suffix or binding.is_partial for binding in bindings):
            return None
        names.update(cut.name(value) for value in values if value in cut.formulas)
        unexplained.discard(variable)
    return None if unexplained else tuple(sorted(names))


def _read_parts(timeline: Timeline, event: Event) -> Iterator[str]:
    for node in event.launch.nodes:
        for read in node.read_writes.reads:
            if not isinstance(read, dependencies.WeakDep):
                yield from timeline.parts(read.name)


def _may_be_half(timeline: Timeline, content: str) -> bool:
    layout = timeline.layout(timeline.binder.buffer_of(content))
    return layout is None or layout.dtype in HALF_TYPES
