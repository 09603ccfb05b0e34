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


class ProbeCompiler:
    """Compiles and runs probes of one launch, at its sizes and strides.

    `arguments` are the launch's, with every symbolic size. `values` are the results of the eager
    reference by name, and feed the probes. `settings` are the options that Inductor had.
    """

    def __init__(
        self,
        unit: Unit,
        arguments: Mapping[str, Any],
        values: Mapping[str, Any],
        settings: Mapping[str, Any],
    ) -> None:
        self._unit, self._arguments, self._values = unit, arguments, values
        self._settings = settings

    def run(self, probes: Sequence[Slice]) -> list[Sequence[Tensor]]:
        """The outputs of each probe. They share one graph, but no input, so none is fused."""
        names = [name for probe in probes for name in probe.inputs]
        # The settings go back to those of the kernel's own compilation.
        defaults = {key: frontend.default(key) for key in frontend.changed_options()}
        passes = dict.fromkeys(extension.option for extension in extensions())
        with sandbox({**defaults, **self._settings, **passes, **_OVERRIDES}, {}):
            mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
            symbols = self._symbols(mode.shape_env)
            with mode:
                forms = self._symbolic_values(symbols) if symbols else {}
                fakes = [_fake(forms.get(n, self._values[n]), self._values[n]) for n in names]
            graph = self._graph(probes, list(symbols))
            compiled = inductor.compile_fx(graph, [*symbols.values(), *fakes], _unwatched)
            given = [self._arguments[name] for name in symbols] + [self._values[n] for n in names]
            flat = iter(compiled(*given))
        return [[next(flat) for _ in probe.outputs] for probe in probes]

    def _symbols(self, shapes: Any) -> dict[str, Any]:
        """Sizes that were dynamic stay so, unless they are 0 or 1, which torch specializes on."""
        symbols = {}
        for name, size in self._arguments.items():
            if type(size) is int and size > 1 and name[0] in "su" and name[1:].isdecimal():
                symbol = shapes.create_symbol(size, LocalSource(name), DimDynamic.DYNAMIC)
                symbols[name] = shapes.create_symintnode(symbol, hint=size)
        return symbols

    def _symbolic_values(self, symbols: Mapping[str, Any]) -> dict[str, Any]:
        unit, arguments = self._unit, {**self._arguments, **symbols}
        names = code.namespace(unit.device)
        for variable in unit.variables:
            if isinstance(real := arguments[variable.name], Tensor):
                form = real.shape, real.stride()
                if variable.size:
                    texts = variable.size, variable.stride
                    form = tuple([eval(n, names, arguments) for n in text] for text in texts)  # type: ignore[assignment]
                arguments[variable.name] = _empty(*form, real)
        inputs = code.define(code.inputs_source(unit), names)["inputs"](**arguments)
        return all_values(_lowered(unit.slice), inputs, unit.device)

    def _graph(self, probes: Sequence[Slice], symbols: Sequence[str]) -> fx.GraphModule:
        graph, outputs = fx.Graph(), []
        sizes = {**self._values, **{name: graph.placeholder(name) for name in symbols}}
        inputs = [[graph.placeholder(f"{n}_{i}") for n in p.inputs] for i, p in enumerate(probes)]
        for probe, given in zip(probes, inputs, strict=True):
            function = function_of(_lowered(probe), self._unit.device)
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
    if real.is_neg():
        torch._C._set_neg(fake, True)
    return fake


def _empty(size: Sequence[Any], stride: Sequence[Any], like: Tensor) -> Tensor:
    return torch.empty_strided(size, stride, dtype=like.dtype, device=like.device)


def _unwatched(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Bypasses the compiled graph's `__call__`, where the report would hear of it."""
    function = inductor.compile_fx_inner(*args, **kwargs)
    return boxed(getattr(function, "current_callable", function))
