"""What checking a package needs of AOTInductor."""

from __future__ import annotations

import operator
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor, fx
from torch._inductor.virtualized import V

from ..base.copies import copy_values
from ..trace.recorder import PrivateDraws
from .sandbox import unhooked

_ASSIGNED = re.compile(r"^\s+(\w+) = ", re.MULTILINE)
PYTHON_WRAPPER = {"cpp_wrapper": False, "fx_wrapper": False}


def is_loaded_package(value: Any) -> bool:
    return type(value).__name__ == "AOTICompiledModel"


def load(path: str | Path) -> Callable[..., Any]:
    with unhooked():
        return torch._inductor.aoti_load_package(str(path))  # type: ignore[no-any-return]


def is_compiling_package() -> bool:
    return V.aot_compilation is True


def sources(path: Path) -> str:
    """The C++ text in a package, which quotes its Triton kernels too."""
    with zipfile.ZipFile(path) as archive:
        names = (name for name in archive.namelist() if name.endswith(".cpp"))
        return "\n".join(archive.read(name).decode(errors="replace") for name in names)


def with_python_wrapper(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a twin: the same, but for those that ask for C++ or shape a package."""
    own = {k: v for k, v in options.items() if not k.startswith("aot_inductor")}
    return {**own, **PYTHON_WRAPPER}


def flat_copy(module: fx.GraphModule) -> fx.GraphModule:
    """An exported module that takes flat inputs, and has buffers of its own to write to."""
    graph, attributes = fx.Graph(), {}
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            value = operator.attrgetter(node.target)(module)
            attributes[node.target] = value.clone() if type(value) is Tensor else value
    return fx.GraphModule(attributes, graph)


def _inline_small_constants(flat: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """AOTInductor writes a weight of a few elements into its kernels, so the twin must too."""
    from torch._inductor.graph import GraphLowering

    probe = flat_copy(flat)
    with PrivateDraws():
        probe(*copy_values(inputs))
    for node in flat.graph.find_nodes(op="get_attr"):
        value, after = (operator.attrgetter(node.target)(own) for own in (flat, probe))
        if not isinstance(value, Tensor):
            continue
        is_small = not value.dim() or GraphLowering.can_inline_constant(value)
        if is_small and (after is value or (not after._version and torch.equal(value, after))):
            node.op, node.target, node.args = "call_function", torch.tensor, (value.tolist(),)
            node.kwargs = {"dtype": value.dtype, "device": value.device}
    flat.recompile()


def twin_of(
    module: fx.GraphModule,
    options: Mapping[str, Any],
    example: Sequence[Any],
    dynamic: Sequence[Sequence[int]],
) -> Callable[[Sequence[Any]], Any]:
    """An exported graph under `torch.compile`. `dynamic` has each input's symbolic dimensions.

    The result takes the flat inputs, and draws its random numbers from generators of its own.
    """

    def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        # Dynamo has traced the exported graph's code, and the user wants the model's lines.
        for node in graph.graph.nodes:
            names = _ASSIGNED.findall(node.meta.get("stack_trace") or "")
            known = origins.get(names[-1], {}) if names else {}
            node.meta |= {k: known[k] for k in ("stack_trace", "nn_module_stack") if k in known}
        compiled = compile_fx(graph, inputs, config_patches=with_python_wrapper(options))

        def run(*args: Any) -> Any:
            with PrivateDraws():
                return compiled(*args)

        return run

    flat = flat_copy(module)
    _inline_small_constants(flat, example)
    origins = {node.name: node.meta for node in flat.graph.nodes}
    compiled = torch.compile(flat.forward, backend=backend, fullgraph=True, dynamic=False)

    def call(inputs: Sequence[Any]) -> Any:
        for value, dims in zip(inputs, dynamic, strict=False):
            if isinstance(value, Tensor):
                torch._dynamo.maybe_mark_dynamic(value, list(dims))
        return compiled(*inputs)

    return call
