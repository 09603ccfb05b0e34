"""What checking a package needs of AOTInductor."""

from __future__ import annotations

import copy
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor, fx

from ..trace.modes import PrivateDraws
from .recompile.sandbox import unhooked

_PYTHON_WRAPPER = {"cpp_wrapper": False, "fx_wrapper": False}


def is_loaded_package(value: Any) -> bool:
    return type(value).__name__ == "AOTICompiledModel"


def load(path: str | Path) -> Callable[..., Any]:
    with unhooked():
        return torch._inductor.aoti_load_package(str(path))  # type: ignore[no-any-return]


def is_compiling_package() -> bool:
    from torch._inductor.virtualized import V

    return V.aot_compilation is True


def sources(path: Path) -> str:
    """The C++ text in a package, which quotes its Triton kernels too."""
    with zipfile.ZipFile(path) as archive:
        names = (name for name in archive.namelist() if name.endswith(".cpp"))
        return "\n".join(archive.read(name).decode(errors="replace") for name in names)


def with_python_wrapper(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a twin: the same, but for those that ask for C++ or shape a package."""
    own = {k: v for k, v in options.items() if not k.startswith("aot_inductor")}
    return {**own, **_PYTHON_WRAPPER}


def twin_of(
    module: fx.GraphModule, options: Mapping[str, Any], dynamic: Sequence[Sequence[int]]
) -> Callable[[Sequence[Any]], Any]:
    """An exported graph under `torch.compile`. `dynamic` has each input's symbolic dimensions.

    The result takes the flat inputs, and draws its random numbers from generators of its own.
    """

    def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        compiled = compile_fx(graph, inputs, config_patches=with_python_wrapper(options))

        def run(*args: Any) -> Any:
            with PrivateDraws():
                return compiled(*args)

        return run

    flat = copy.copy(module)
    flat.graph = copy.deepcopy(module.graph)
    flat.graph.set_codegen(fx.graph.CodeGen())
    flat.recompile()
    compiled = torch.compile(flat.forward, backend=backend, fullgraph=True, dynamic=False)

    def call(inputs: Sequence[Any]) -> Any:
        for value, dims in zip(inputs, dynamic, strict=False):
            if isinstance(value, Tensor):
                torch._dynamo.maybe_mark_dynamic(value, list(dims))
        return compiled(*inputs)

    return call
