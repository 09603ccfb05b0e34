"""What a caller can see of one call of a graph."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..base.copies import has_memory, overlap, span, storage_key
from .subclasses import flattened

# A label is one of these, followed by the output's position or the input's name.
OUTPUT, INPUT, GRADIENT = "output ", "input ", "gradient of "


@dataclass(frozen=True)
class GraphOutputs:
    values: dict[str, Tensor]  # by label
    aliases: frozenset[tuple[str, str]] = frozenset()  # an output, and what shares its memory
    with_history: frozenset[str] = frozenset()  # the outputs through which a gradient can flow
    detached: frozenset[str] = frozenset()  # the outputs that do not require grad
    identical: frozenset[tuple[str, str]] = frozenset()  # two outputs that are one Python object
    views: frozenset[str] = frozenset()  # the outputs that are views of another tensor

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> GraphOutputs:
        """Whole numbers count as tensors. A float, whose rounding is unknown, is left out."""
        flat = flattened(values)
        tensors = {k: _as_tensor(v) for k, v in flat.items() if isinstance(v, (Tensor, int))}
        pairs = overlaps({k: v for k, v in tensors.items() if not k.startswith(GRADIENT)})
        outputs = {
            k: v for k, v in values.items() if k.startswith(OUTPUT) and isinstance(v, Tensor)
        }
        return cls(
            tensors,
            frozenset(pair for pair in pairs if pair[0].startswith(OUTPUT)),
            frozenset(
                label
                for label, value in values.items()
                if label.startswith(OUTPUT) and getattr(value, "grad_fn", None) is not None
            ),
            frozenset(k for k, v in values.items() if not getattr(v, "requires_grad", True)),
            frozenset(p for p in pairs if outputs.get(p[0], False) is outputs.get(p[1])),
            frozenset(label for label, value in outputs.items() if value._is_view()),
        )


def _as_tensor(value: Tensor | int) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(value, device="cpu")
    # The recorder knows a sparse tensor by the object itself, which must therefore be kept.
    return value.detach() if has_memory(value) else value


def labelled(result: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """What a call returned, and its tensor inputs as it left them."""
    values = {f"{OUTPUT}{index}": value for index, value in enumerate(tree_leaves(result))}
    return values | {INPUT + name: v for name, v in inputs.items() if isinstance(v, Tensor)}


def sharing_storage(values: Mapping[str, Any]) -> list[list[str]]:
    """The groups of two or more tensors that live in one storage."""
    groups: defaultdict[object, list[str]] = defaultdict(list)
    for name, value in values.items():
        if has_memory(value) and value.numel():
            groups[value.device, storage_key(value)].append(name)
    return [names for names in groups.values() if len(names) > 1]


def overlaps(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The pairs, in order, in which a write to one would change the other."""
    return [
        (first, second)
        for names in sharing_storage(values)
        for first, second in itertools.combinations(names, 2)
        if _share_an_element(values[first], values[second])
    ]


def _share_an_element(a: Tensor, b: Tensor) -> bool:
    if not overlap(a, b):
        return False
    (a_start, a_end), (b_start, b_end) = span(a), span(b)
    if a_start == b_start or (a.is_contiguous() and b.is_contiguous()):
        return True
    # Interleaved, as the chunks of a last dimension are.
    start, unit = min(a_start, b_start), min(a.element_size(), b.element_size())
    marks = torch.zeros((max(a_end, b_end) - start) // unit, dtype=torch.bool, device=a.device)

    def cells(tensor: Tensor) -> Tensor:
        width = tensor.element_size() // unit
        dims = [(n, s * width) for n, s in zip(tensor.shape, tensor.stride(), strict=True) if s]
        size, stride = zip(*dims, (width, 1), strict=True)
        return marks.as_strided(size, stride, (span(tensor)[0] - start) // unit)

    cells(a).fill_(True)
    return bool(cells(b).any())
