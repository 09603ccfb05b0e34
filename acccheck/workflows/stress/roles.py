"""Tells the arguments that may take any values from those that must keep theirs, as indices do."""

from __future__ import annotations

import re

from torch import Tensor

from ...base.copies import has_memory
from ...dumps.kernel_dump import LoadedDump
from ...plan.slicing import ancestors, names_in

# An integer that reaches an op with one of these in its name is an index, a divisor, a shift or
# the place in a pooling window.
_RESTRICTS_INTEGERS = re.compile(
    "index|gather|scatter|embedding|nll_loss|take|put|offsets|bucketize|searchsorted"
    "|div|remainder|fmod|shift|pow|triton"
)


def constrained(dumped: LoadedDump) -> set[str]:
    """The arguments that keep their recorded values, as far as the shape allows."""
    unit = dumped.dump.unit
    restricting = [
        op.name for op in unit.slice.ops if _RESTRICTS_INTEGERS.search(op.target or op.call)
    ]
    reached = {name for op in ancestors(unit.slice.ops, *restricting) for name in op.uses}
    texts = [
        text for name, text in zip(unit.slice.inputs, unit.inputs, strict=True) if name in reached
    ]
    integers = {
        name
        for name in names_in(*texts)
        if isinstance(value := dumped.snapshot.arguments.get(name), Tensor)
        and not (value.is_floating_point() or value.is_complex())
    }
    return integers | tied_to_shape(dumped)


def tied_to_shape(dumped: LoadedDump) -> set[str]:
    """The weights of Welford's partial sums, which must add up to the length of a row."""
    if not any("welford" in source.definition.source for source in dumped.dump.sources):
        return set()
    return {
        name
        for name, value in dumped.snapshot.arguments.items()
        if has_memory(value) and value.is_floating_point() and value.element_size() >= 4
        if bool(((value > 0) & (value == value.round())).all())
    }


def reference_starts_earlier(dumped: LoadedDump) -> bool:
    """Whether the kernel reads a buffer and the reference what that was made from.

    New values for the two would not belong together.
    """
    unit = dumped.dump.unit
    read = names_in(*unit.inputs)
    unread = (v for v in unit.variables if v.dtype and not v.fresh and v.name not in read)
    return any(v.early for v in unit.variables) and any(v.dtype != "workspace" for v in unread)
