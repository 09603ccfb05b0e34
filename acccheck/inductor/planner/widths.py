"""Reads from a kernel's source where it rounds to 16 bits.

Most kernels widen what they load, compute in float32, and round only as they store. They can then
round an intermediate value in one way alone: by storing it and loading it again. The verdict need
not allow for eager's other roundings, which could hide an error of several tenths of a percent.

Any doubt about the source gives None, and with it the usual, wider allowance.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from ...plan.definitions import Definition
from . import cpp_widths
from .cpp_widths import Access

_HALF_ARGUMENT = re.compile(r"'(\w+)': '(\*?)(?:bf16|fp16)'")
_PARAMETERS = re.compile(r"^def \w+\((.*)\):$", re.MULTILINE)
_ACCESS = re.compile(r"tl\.(load|store|atomic_\w+)\((\w+)")
# Casts, matmuls, and accesses that do not name their pointer.
_MAY_ROUND = re.compile(r"float16|tl\.dot|block_ptr|descriptor|inline_asm")
_FLOAT = re.compile(r"(?<![\w.])(?:\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)")


@dataclass(frozen=True)
class Widths:
    """What the source says of a kernel that rounds to 16 bits only as it stores."""

    parameters: tuple[str, ...]
    # Its loads and stores of 16-bit memory, in the order of the source.
    accesses: tuple[Access, ...]
    # The magnitudes of its floats, which tell whether the compiler rounded a constant.
    literals: tuple[float, ...]

    @property
    def has_local_buffer(self) -> bool:
        """Whether it keeps 16-bit values in memory of its own, as fused C++ loops do."""
        return any(access.pointer not in self.parameters for access in self.accesses)

    def reloads(self, pointers: Collection[str]) -> bool:
        """Whether it loads through one of these pointers after it has stored through one."""
        stores = [access.is_store for access in self.accesses if access.pointer in pointers]
        return True in stores and not all(stores[stores.index(True) :])


def read_widths(definition: Definition) -> Widths | None:
    """None if the kernel may round to 16 bits anywhere but at a store."""
    if definition.members:
        return None
    found = _triton(definition) if definition.backend == "triton" else _cpp(definition)
    if found is None:
        return None
    parameters, accesses = found
    return Widths(tuple(parameters), tuple(accesses), literals_of(definition))


def literals_of(definition: Definition) -> tuple[float, ...]:
    return tuple(sorted({float(text) for text in _FLOAT.findall(definition.body)}))


def _cpp(definition: Definition) -> tuple[list[str], list[Access]] | None:
    try:
        return cpp_widths.read(definition.source)
    except cpp_widths.MayRound:
        return None


def _triton(definition: Definition) -> tuple[list[str], list[Access]] | None:
    body, arguments = definition.body, _HALF_ARGUMENT.findall(definition.source)
    header = _PARAMETERS.search(body)
    if not header or _MAY_ROUND.search(body) or not all(is_pointer for _, is_pointer in arguments):
        return None
    halves, accesses = {name for name, _ in arguments}, []
    for line in body.splitlines():
        for kind, pointer in _ACCESS.findall(line):
            if pointer not in halves:
                continue
            if kind != "store" and (kind != "load" or not line.endswith(".to(tl.float32)")):
                return None
            accesses.append(Access(pointer, is_store=kind == "store"))
    if halves != {access.pointer for access in accesses}:
        return None
    return [text.partition(":")[0].strip() for text in header[1].split(",")], accesses
