"""The kernels that a wrapper defines, read from its text."""

from __future__ import annotations

import ast
from dataclasses import dataclass


@dataclass(frozen=True)
class Definition:
    backend: str  # triton or cpp
    source: str
    function: str = ""  # a Triton kernel's name inside its source
    argtypes: tuple[str, ...] = ()  # of a C++ kernel
    members: tuple[str, ...] = ()  # the kernels that a multi-kernel chooses from

    @property
    def body(self) -> str:
        """The source without Inductor's decorator, which names the device and the machine."""
        return self.source.rpartition("@triton.jit")[2]


def definitions(module: ast.Module) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for statement in module.body:
        match statement:
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Call(
                    func=ast.Attribute(value=ast.Name(id="async_compile"), attr=kind),
                    args=[first, second, *_],
                ),
            ):
                if kind == "triton":
                    found[name] = Definition("triton", *map(ast.literal_eval, (second, first)))
                elif kind == "cpp_pybinding":
                    argtypes = tuple(ast.literal_eval(first))
                    found[name] = Definition("cpp", ast.literal_eval(second), argtypes=argtypes)
                elif kind.endswith("multi_kernel"):
                    members = tuple(n.id for n in ast.walk(second) if isinstance(n, ast.Name))
                    source = "\n".join(found[member].source for member in members)
                    found[name] = Definition("triton", source, members=members)
    return found
