"""Compiles small parts of a failed kernel's slice, to find the op that Inductor gets wrong.

Such a part is a probe. Dynamo takes no part: the probes go to `compile_fx` as an FX graph, with a
fake mode of their own, inside the sandbox.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.compile_fx as inductor
from torch import Tensor, fx
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ..plan import Slice, Unit, code
from ..plan.slicing import all_values, as_lowered, can_compile, function_of
from . import frontend
from .frontend import extensions
from .sandbox import boxed, sandbox

_OVERRIDES = {
    # A slice has been through the passes already.
    "pattern_matcher": False,
    "joint_graph_constant_folding": False,
    # Timing candidates has no bound.
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "benchmark_fusion": False,
    # Probes must not be fused with each other.
    "aggressive_fusion": False,
    "combo_kernels": False,
}


def run_probes(
    probes: Sequence[Slice],
    unit: Unit,
    arguments: Mapping[str, Any],
    values: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> list[Sequence[Tensor]]:
    """Compiles and runs probes of one launch, at its sizes and strides, and gives their outputs.

    They share one graph, but no input, so none is fused with another. `arguments` are the launch's,
    with every symbolic size. `values` are the results of the eager reference by name, and feed the
    probes. `settings` are the options that Inductor had.
    """
    names = [name for probe in probes for name in probe.inputs]
    # The settings go back to those of the kernel's own compilation.
    defaults = {key: frontend.default(key) for key in frontend.changed_options()}
    passes = dict.fromkeys(extension.option for extension in extensions())
    with sandbox({**defaults, **settings, **passes, **_OVERRIDES}, {}):
        shapes, symbols = ShapeEnv(), {}
        # Sizes that were dynamic stay so, unless they are 0 or 1, which torch specializes on.
        for name, size in arguments.items():
            if type(size) is int and size > 1 and name[0] in "su" and name[1:].isdecimal():
                symbol = shapes.create_symbol(size, LocalSource(name), DimDynamic.DYNAMIC)
                symbols[name] = shapes.create_symintnode(symbol, hint=size)
        with FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True):
            forms = _symbolic_values(unit, {**arguments, **symbols}) if symbols else {}
            fakes = [_fake(forms.get(name, values[name]), values[name]) for name in names]
        graph = _graph(probes, list(symbols), values, unit.device)
        compiled = inductor.compile_fx(graph, [*symbols.values(), *fakes], _unwatched)
        flat = iter(compiled(*(arguments[name] for name in symbols), *(values[n] for n in names)))
    return [[next(flat) for _ in probe.outputs] for probe in probes]


def _symbolic_values(unit: Unit, arguments: dict[str, Any]) -> dict[str, Any]:
    """Runs the slice on fake tensors, whose sizes are in terms of the symbols in `arguments`."""
    names = code.namespace(unit.device)
    for variable in unit.variables:
        if isinstance(real := arguments[variable.name], Tensor):
            size = [eval(text, names, arguments) for text in variable.size] or real.shape
            stride = [eval(text, names, arguments) for text in variable.stride] or real.stride()
            arguments[variable.name] = _empty(size, stride, real)
    inputs = code.define(code.inputs_source(unit), names)["inputs"](**arguments)
    return all_values(_lowered(unit.slice), inputs, unit.device)


def _graph(
    probes: Sequence[Slice], symbols: Sequence[str], values: Mapping[str, Any], device: str
) -> fx.GraphModule:
    graph, outputs = fx.Graph(), []
    sizes = {**values, **{name: graph.placeholder(name) for name in symbols}}
    inputs = [[graph.placeholder(f"{n}_{i}") for n in p.inputs] for i, p in enumerate(probes)]
    for probe, given in zip(probes, inputs, strict=True):
        function = function_of(_lowered(probe), device)
        function.__module__ = __name__  # FX asks where it is from
        call = graph.call_function(function, (*given, *(sizes[s] for s in probe.symbols)))
        positions = range(len(probe.outputs))
        outputs += [graph.call_function(operator.getitem, (call, at)) for at in positions]
    graph.output(tuple(outputs))
    return fx.GraphModule({}, graph)


def _lowered(part: Slice) -> Slice:
    ops = tuple(as_lowered(op) if can_compile(op) else op for op in part.ops)
    return dataclasses.replace(part, ops=ops)


def _fake(form: Tensor, real: Tensor) -> Tensor:
    fake = _empty(form.shape, form.stride(), real)
    fake = fake.conj() if real.is_conj() else fake
    torch._C._set_neg(fake, real.is_neg())
    return fake


def _empty(size: Sequence[Any], stride: Sequence[Any], like: Tensor) -> Tensor:
    return torch.empty_strided(size, stride, dtype=like.dtype, device=like.device)


def _unwatched(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Bypasses the compiled graph's `__call__`, where the report would hear of it."""
    function = inductor.compile_fx_inner(*args, **kwargs)
    return boxed(getattr(function, "current_callable", function))
