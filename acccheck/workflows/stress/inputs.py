"""Makes the arguments of a launch for one cell. The same seed always gives the same ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from ...base.copies import description, has_memory, raw_bytes, span, tensor_on
from ...dumps.kernel_dump import LoadedDump
from ...plan import Variable, code
from ...plan.slicing import function_of
from ...snapshot import MARGIN, Snapshot
from ...trace.record import record
from .cells import StressCell
from .distributions import RECORDED, draw
from .roles import constrained

# A larger shape may have this many elements in a tensor, or four times the recorded largest.
_MAX_ELEMENTS = 2**22


class Unsuitable(Exception):
    """No valid launch is known for the cell. The text says why."""


def snapshot_for(dumped: LoadedDump, cell: StressCell, seed: int, device: str) -> Snapshot:
    """Returns arguments for the cell, or raises `Unsuitable` if eager accepts none.

    The reference has run on them, so that no index out of range reaches the kernel.
    """
    reference, reason = function_of(dumped.dump.unit.slice, device), ""
    for arguments in _attempts(dumped, cell, seed):
        old = dumped.snapshot
        snapshot = Snapshot(old.name, 0, arguments, (), (), old.whole_storage, old.on_cpu)
        try:
            record(reference, dumped.inputs(snapshot.arguments_on(device)))
        except (IndexError, RuntimeError, ZeroDivisionError, ValueError) as error:
            reason = " ".join(str(error).split())[:100]
        else:
            return snapshot
    raise Unsuitable(f"eager rejects these inputs: {reason}")


def _attempts(dumped: LoadedDump, cell: StressCell, seed: int) -> Iterator[dict[str, Any]]:
    """Yields arguments to try: with indices like the recorded ones, then with smaller ones."""
    generator, recorded = Generator().manual_seed(seed), dumped.arguments("cpu")
    arguments = _resized(dumped, cell, recorded) if cell.symbol else recorded
    fixed = constrained(dumped)
    for variable in dumped.dump.unit.variables:
        tensor = arguments[variable.name]
        if not has_memory(tensor) or variable.dtype == "workspace" or variable.fresh:
            continue
        if cell.distribution != RECORDED and variable.name not in fixed:
            flat = _flat(tensor)
            flat.copy_(draw(cell.distribution, len(flat), tensor.dtype, generator))
        elif cell.symbol:
            _repeat_into(tensor, recorded[variable.name], generator, unique=variable.name in fixed)
    yield arguments
    for limit in (cell.size, 1) if cell.symbol and fixed else ():
        for name in fixed:
            flat = _flat(arguments[name])
            flat.copy_(flat.long() % limit)
        yield arguments


def _resized(dumped: LoadedDump, cell: StressCell, recorded: dict[str, Any]) -> dict[str, Any]:
    numbers = {k: v for k, v in recorded.items() if not isinstance(v, Tensor)}
    numbers[cell.symbol] = cell.size
    largest = max(v.numel() for v in recorded.values() if isinstance(v, Tensor))
    tensors = {
        v.name: _allocated(v, recorded[v.name], numbers, max(_MAX_ELEMENTS, 4 * largest))
        for v in dumped.dump.unit.variables
        if v.name not in numbers
    }
    return numbers | tensors


def _allocated(variable: Variable, old: Tensor, numbers: dict[str, Any], limit: int) -> Tensor:
    """A tensor with a margin on both sides, so that a stray access is wrong but not fatal."""
    names = code.namespace("cpu") | numbers
    size, stride = (
        [int(eval(n, names)) for n in texts] for texts in (variable.size, variable.stride)
    )
    if min([*size, *stride], default=0) < 0:
        raise Unsuitable("a size would be negative")
    reach = 1 + sum(max(0, n - 1) * step for n, step in zip(size, stride, strict=True))
    if max(reach, math.prod(size)) > limit:
        raise Unsuitable("a tensor would be too large")
    memory = torch.zeros(2 * MARGIN + reach * old.element_size(), dtype=torch.uint8)
    form: dict[str, Any] = description(old) | {"size": size, "stride": stride}
    return tensor_on(memory, offset=MARGIN // old.element_size(), **form)


def _repeat_into(tensor: Tensor, recorded: Tensor, generator: Generator, *, unique: bool) -> None:
    """Distinct indices stay distinct: two writes to one place may land in either order."""
    flat, old = _flat(tensor), recorded.flatten()
    if unique and len(flat) > len(old) and len(old.unique()) == len(old) > 2:
        flat.copy_(torch.randperm(len(flat), generator=generator))
    elif len(old):
        flat.copy_(old[torch.arange(len(flat)) % len(old)])
        if unique and len(old.unique()) == len(old) and int(old.max()) == len(old) - 1:
            flat.copy_(flat.argsort().argsort())


def _flat(tensor: Tensor) -> Tensor:
    """A flat view of the memory that the tensor spans, which is writable whatever its strides."""
    return raw_bytes(tensor, *span(tensor)).view(tensor.dtype)
