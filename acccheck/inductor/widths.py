"""Whether a Triton kernel's source shows that it computes in float32 throughout.

Most do: they widen what they load, and round only as they store. The verdict then need not allow
for eager's 16-bit roundings in between, which could hide an error of several tenths of a percent.
Any doubt gives None, and the usual allowance.
"""

from __future__ import annotations

import re

from ..definitions import Definition

_HALF_ARGUMENT = re.compile(r"'(\w+)': '(\*?)(?:bf16|fp16)'")
_ACCESS = re.compile(r"tl\.(load|store|atomic_\w+)\((\w+)")
# Casts, matmuls, and accesses that do not name their pointer.
_MAY_ROUND = re.compile(r"float16|tl\.dot|block_ptr|descriptor|inline_asm")
_FLOAT = re.compile(r"(?<![\w.])(?:\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)")


def float32_literals(definition: Definition) -> tuple[float, ...] | None:
    """The floats in such a kernel's source; None for any other kernel."""
    body, arguments = definition.body, _HALF_ARGUMENT.findall(definition.source)
    if definition.backend != "triton" or definition.members or _MAY_ROUND.search(body):
        return None
    if not all(is_pointer for _, is_pointer in arguments):
        return None
    unseen = {name for name, _ in arguments}
    halves, stored = frozenset(unseen), set[str]()
    for line in body.splitlines():
        for access, pointer in _ACCESS.findall(line):
            if pointer not in halves:
                continue
            unseen.discard(pointer)
            if access == "store":
                stored.add(pointer)
            elif access != "load" or pointer in stored or not line.endswith(".to(tl.float32)"):
                return None
    return None if unseen else tuple(sorted({float(text) for text in _FLOAT.findall(body)}))
