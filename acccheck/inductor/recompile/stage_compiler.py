"""Compiles Dynamo's graph again, up to a stage, into something that runs eagerly.

It has a fake mode and a ShapeEnv of its own and uses no cache, so the real compilation's guards
and artifacts never notice.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.compile_fx as inductor
from torch import Tensor, fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import LocalSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config as functorch_config
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from ...base.interrupts import ignoring
from ...base.patching import PatchSet
from ...graphs.call import GraphCall
from ...graphs.graph import GraphCopy, copy_graph, graphs_of
from ...graphs.interpreter import ORIGIN, run_graph
from ...graphs.placement import InputPlacement
from ...graphs.stage import Build, Stage
from ...trace.subclasses import is_wrapper
from ..options import assigned, changed_options, settings_of
from ..stale_cache import CacheUse
from . import engines
from .sandbox import boxed, sandbox
from .stage_passes import RewriteGate

# AOTAutograd and the passes hand a node's stack trace on to whatever they make of it.
_MARK = "\n# node of Dynamo's graph: "
_INDUCTOR_OVERRIDES = {
    "cpp_wrapper": False,
    "fx_wrapper": False,
    "trace.log_url_for_graph_xform": None,
}
_FUNCTORCH_OVERRIDES = {
    "donated_buffer": False,
    "force_non_lazy_backward_lowering": True,  # while the gate's patches are in
}
# How long to wait for a compilation on another thread.
_LOCK_SECONDS = 120


class StageCompiler:
    """Repeats one graph's compilation up to a stage, so that a difference can be traced to a pass.

    It is made before the real compilation, from the arguments of `compile_fx`, and notes the
    settings then in force. It compiles nothing until `build` is called, after a failure.
    """

    def __init__(
        self,
        graph: GraphCopy,
        original: fx.GraphModule,
        example_inputs: Sequence[Any],
        options: Mapping[str, Any],
    ) -> None:
        self._graph = graph
        self._decompositions = options.get("decompositions")
        self._inductor = settings_of(config) | dict(options.get("config_patches") or {})
        self._functorch = settings_of(functorch_config)
        self._engine = engines.as_now()
        self.caches = CacheUse()
        self.freezes = bool(self._inductor["freezing"])
        nodes = original.graph.find_nodes(op="placeholder")
        traced = [
            n.meta.get("example_value", x) for n, x in zip(nodes, example_inputs, strict=False)
        ]
        examples = dict(zip(graph.names, graph.unpacked(example_inputs), strict=False))
        self.symbolic_dims = dict(
            zip(graph.names, map(_symbolic_dims, graph.unpacked(traced)), strict=False)
        )
        self._placement = InputPlacement(
            {name: value for name, value in examples.items() if not is_wrapper(value)},
            static=not any(self.symbolic_dims.values()),
            by_offset=graph.reads_beyond_views,
        )

    def changed_options(self) -> dict[str, Any]:
        """The plain settings of Inductor that are not at their defaults, for `torch.compile`."""
        return changed_options(self._inductor)

    def overlap_is_new(self, call: GraphCall) -> bool:
        return self._placement.differs(call)

    def build(
        self,
        call: GraphCall,
        stage: Stage,
        limit: int | None = None,
        *,
        as_called: bool = False,
        backward_as_called: bool = False,
        setting: str | None = None,
    ) -> Build:
        if stage is Stage.EAGER:
            return Build(self._graph)
        if stage is Stage.CODE:
            raise ValueError("generated code is not rebuilt")
        values = call.arguments
        if not as_called and self.overlap_is_new(call):
            values = self._placement.stand_ins(call)
        settings = self._inductor | _INDUCTOR_OVERRIDES, self._functorch | _FUNCTORCH_OVERRIDES
        for own, module in zip(settings, (config, functorch_config), strict=True):
            own.update(assigned(setting, module))
        if backward_as_called:
            kinds = [{"device_type": k, "dtype": v} for k, v in call.backward_autocast.items()]
            settings[1]["backward_pass_autocast"] = kinds or "off"
        with sandbox(*settings, wait_seconds=_LOCK_SECONDS), PatchSet(self._engine), call.modes():

            def attempt() -> Build:
                # The default partitioner would save a DTensor's mesh as if that were a tensor.
                gate = RewriteGate(stage, limit, needs_min_cut=bool(call.shells))
                return self._build(call, values, gate, stage)

            try:
                return attempt()
            except TensorifyScalarRestartAnalysis:
                return attempt()  # torch has noted which floats to take as constants
            finally:
                TensorifyState.clear()  # or it would do so in the program's next compilation too

    def _build(
        self, call: GraphCall, values: dict[str, Any], gate: RewriteGate, stage: Stage
    ) -> Build:
        module = self._marked_copy()
        origins = {
            node.meta[ORIGIN].node: node.meta[ORIGIN]
            for graph in graphs_of(module).values()
            for node in graph.nodes
        }
        _give_example_values(module, *self._fakes(call, values))
        mode, inputs = self._fakes(call, values)
        graphs: list[fx.GraphModule] = []
        chosen: list[int | None] = [None]

        def runnable(made: fx.GraphModule, backward: bool = False) -> Callable[..., Any]:
            _restore_origins(made, origins)
            return functools.partial(run_graph, made, backward=backward)

        def inner_compile(made: fx.GraphModule, examples: Any, **kwargs: Any) -> Any:
            with gate.copying(made) as copies:
                _post_grad(made, examples, stage, kwargs.get("is_inference", False))
            graphs.append(made)
            backward = kwargs.get("is_backward", False)

            @functools.cache
            def version(count: int | None) -> Callable[..., Any]:
                earlier = (
                    copy for at, copy in reversed(copies) if count is not None and at <= count
                )
                first = made if count is None or not copies else copies[0][1]
                return runnable(next(earlier, first), backward)

            return boxed(lambda args: list(version(chosen[0])(*args)))

        def up_to(count: int | None) -> Callable[..., Any]:
            def run(*args: Any) -> Any:
                chosen[0] = count  # also for the backward pass that follows
                return function(*args)

            return run

        with gate.patches(), config.patch(gate.partitioner_settings()):
            if stage is Stage.PRE_GRAD:
                with V.set_fake_mode(mode):
                    function = runnable(inductor._recursive_pre_grad_passes(module, inputs))
            else:
                table = self._decompositions
                table = gate.decompositions(select_decomp_table() if table is None else table)
                function = inductor.compile_fx(
                    module, inputs, inner_compile=inner_compile, decompositions=table
                )

        def texts() -> list[str]:
            return [] if gate.lowering_patterns else [m.print_readable(False) for m in graphs]

        left = [*_control_flow(graphs), *gate.lowering_patterns]
        if self._inductor["freezing"] and not call.grad_enabled:
            left.append("freezing")
        build = Build(
            up_to(None), tuple(gate.rewrites), tuple(dict.fromkeys(left)), texts, (*gate.changes,)
        )
        if stage is not Stage.POST_GRAD:
            return build
        copied_at = frozenset(count for change in gate.changes for count in change) | {0}
        return dataclasses.replace(build, up_to=up_to, copied_at=copied_at)

    def _marked_copy(self) -> fx.GraphModule:
        module = copy_graph(self._graph.module)
        for graph in graphs_of(module).values():
            for node in graph.nodes:
                trace = node.meta.get("stack_trace") or ""
                node.meta["stack_trace"] = trace + _MARK + node.meta[ORIGIN].node
        return module

    def _fakes(self, call: GraphCall, values: Mapping[str, Any]) -> tuple[Any, list[Any]]:
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        _, inputs = call.with_history(values)
        return mode, [_fake(mode, k, v, self.symbolic_dims.get(k, ())) for k, v in inputs.items()]


def _symbolic_dims(example: Any) -> tuple[int, ...]:
    """A symbolic int counts as its own dimension 0."""
    sizes = example.shape if isinstance(example, Tensor) and not example.is_nested else [example]
    return tuple(dim for dim, size in enumerate(sizes) if isinstance(size, torch.SymInt))


def _fake(mode: Any, name: str, value: Any, dims: Sequence[int]) -> Any:
    """Equal sizes get one symbol, which ties a size argument to its tensor."""
    source = LocalSource(name)
    if is_wrapper(value):
        return mode.from_tensor(value, source=source, static_shapes=True)
    if isinstance(value, Tensor):
        kinds = [DimDynamic.DUCK if d in dims else DimDynamic.STATIC for d in range(value.dim())]
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        return mode.from_tensor(value, source=source, symbolic_context=context)
    if not dims or value < 2:  # Dynamo specializes on 0 and 1
        return value
    symbol = mode.shape_env.create_symbol(value, source, DimDynamic.DUCK)
    return mode.shape_env.create_symintnode(symbol, hint=value, source=source)


def _give_example_values(module: fx.GraphModule, mode: Any, inputs: Sequence[Any]) -> None:
    """Pre-grad passes read Dynamo's example values, and leave a node that has none alone."""

    class Annotator(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            node.meta["example_value"] = super().run_node(node)
            return node.meta["example_value"]

    with ignoring(Exception), mode, torch.set_grad_enabled(torch.is_grad_enabled()):
        Annotator(module).run(*inputs)


def _post_grad(module: fx.GraphModule, examples: Any, stage: Stage, is_inference: bool) -> None:
    """What `compile_fx_inner` does before it lowers."""
    inductor.view_to_reshape(module)
    if stage is not Stage.POST_GRAD:
        return
    with torch.no_grad():
        mode = inductor.fake_tensor_prop(module, examples)
    with V.set_fake_mode(mode), inductor.get_cuda_device_context(module):
        inductor._recursive_post_grad_passes(module, is_inference=is_inference)


def _restore_origins(module: fx.GraphModule, origins: Mapping[str, Any]) -> None:
    """A node that a pass left without a stack trace belongs with its first user."""
    for graph in graphs_of(module).values():
        for node in reversed(graph.nodes):
            name = (node.meta.get("stack_trace") or "").rpartition(_MARK)[2].strip()
            users = (user.meta.get(ORIGIN) for user in node.users if user.op != "output")
            if origin := origins.get(name) or next(filter(None, users), None):
                node.meta[ORIGIN] = origin


def _control_flow(modules: Sequence[fx.GraphModule]) -> list[str]:
    return [
        f"{node.target.name()} lowering"
        for module in modules
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.HigherOrderOperator)
    ]
