"""What a user should know about a call's outputs, although it may be harmless."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from ..base.copies import has_memory
from ..trace.graph_outputs import INPUT, GraphOutputs
from ..trace.graph_recorder import Run
from .divergence import maker_of


def notes_on(eager: Run, actual: GraphOutputs) -> Iterator[str]:
    for label in sorted(eager.outcome.with_history & actual.detached):
        yield f"LOSES A GRADIENT: {label} requires grad in eager, but not when compiled"
    # torch.compile does not promise eager's strides, and most programs cannot tell. One that
    # writes through `flatten` or `reshape` of the result can. A fake run has the compiler's.
    for label, expected in () if eager.is_fake else eager.outcome.values.items():
        value = actual.values.get(label)
        if not label.startswith(INPUT) and _has_other_strides(value, expected):
            step = maker_of(eager.trace, label)
            line = f", from {step.origin.source}," if step and step.origin.source else ""
            strides = f"{value.stride()}, and {expected.stride()} in eager"  # type: ignore[union-attr]
            yield f"HAS OTHER STRIDES: {label}{line} has the strides {strides}"


def _has_other_strides(value: Tensor | None, expected: Tensor) -> bool:
    if value is None or not (has_memory(value) and has_memory(expected) and expected.numel()):
        return False
    dims = zip(expected.shape, value.stride(), expected.stride(), strict=False)
    return value.shape == expected.shape and any(n > 1 and a != b for n, a, b in dims)
