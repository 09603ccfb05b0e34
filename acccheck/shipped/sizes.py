"""Inputs for an exported program at other sizes that it allows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# The inputs grow by no more than this, so that a limit of a million tokens is not tried.
_GROWTH = 4


def examples(program: Any) -> list[Any]:
    """The fake value of each of the user's inputs, with its symbolic sizes."""
    specs = program.graph_signature.input_specs
    nodes = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    return [node.meta.get("val") for node, spec in nodes if spec.kind.name == "USER_INPUT"]


def symbolic_dims(example: Any) -> list[int]:
    shape = example.shape if isinstance(example, Tensor) else ()
    return [dim for dim, size in enumerate(shape) if _symbols(size)]


def other_sizes(program: Any, inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """Smaller and larger inputs, and last the smallest. Their values are those of `inputs`.

    Repeating the values keeps indices and masks valid.
    """
    fakes = examples(program)
    now = _solved(fakes, inputs)
    limits = {symbol: program.range_constraints.get(symbol) for symbol in now}
    tried = [now]
    for choose in (
        lambda size: size + 1,
        lambda size: size * _GROWTH - 1,
        lambda size: max(2, size // 2),
        lambda size: 1,
    ):
        sizes = {symbol: _within(choose(size), limits[symbol]) for symbol, size in now.items()}
        if sizes not in tried and _elements(fakes, sizes) <= _GROWTH**2 * _elements(fakes, now):
            tried.append(sizes)
            yield [_resized(value, fake, sizes) for value, fake in zip(inputs, fakes, strict=True)]


def _symbols(size: Any) -> set[Any]:
    return set(size.node.expr.free_symbols) if isinstance(size, torch.SymInt) else set()


def _solved(fakes: Sequence[Any], inputs: Sequence[Any]) -> dict[Any, int]:
    """The value of each symbol. Export allows only sizes of the form `a * symbol + b`."""
    found, in_numbers = {}, set()
    for fake, value in zip(fakes, inputs, strict=True):
        in_numbers |= _symbols(fake)
        for dim in symbolic_dims(fake):
            if len(symbols := _symbols(fake.shape[dim])) == 1:
                at = [_value(fake.shape[dim], dict.fromkeys(symbols, n)) for n in (0, 1)]
                found[symbols.pop()] = (value.shape[dim] - at[0]) // ((at[1] - at[0]) or 1)
    # An int input keeps its value, and so must the sizes that depend on it.
    return {} if in_numbers & found.keys() else found


def _within(size: int, limits: Any) -> int:
    return size if limits is None else int(min(max(size, limits.lower), limits.upper))


def _value(size: Any, sizes: dict[Any, int]) -> int:
    return int(size.node.expr.subs(sizes)) if isinstance(size, torch.SymInt) else int(size)


def _elements(fakes: Sequence[Any], sizes: dict[Any, int]) -> int:
    return sum(_value(fake.numel(), sizes) for fake in fakes if symbolic_dims(fake))


def _resized(value: Any, fake: Any, sizes: dict[Any, int]) -> Any:
    if not (dims := symbolic_dims(fake)):
        return value
    shape, stride = ([_value(n, sizes) for n in numbers] for numbers in (fake.shape, fake.stride()))
    for dim in dims:
        positions = torch.arange(shape[dim], device=value.device) % value.shape[dim]
        value = value.index_select(dim, positions)
    return value if 0 in stride else value.new_empty_strided(shape, stride).copy_(value)
