"""Compiles Dynamo's graph again, up to a stage, into something that runs eagerly.

It has a fake mode and a ShapeEnv of its own and uses no cache, so the real compilation's guards
and artifacts never notice.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.compile_fx as inductor
from torch import Tensor, fx
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from ...graphs.call import GraphCall
from ...graphs.graph import GraphCopy, copy_graph, graphs_of
from ...graphs.interpreter import ORIGIN, run_graph
from ...graphs.placement import Placement
from ...graphs.stage import Build, Stage
from ..options import settings_of
from .sandbox import suspended
from .stage_passes import Gate

# AOTAutograd and the passes hand a node's stack trace on to whatever they make of it.
_MARK = "\n# node of Dynamo's graph: "
_INDUCTOR_OVERRIDES = {
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "cpp_wrapper": False,
    "fx_wrapper": False,
    "freezing": False,  # it makes constants of the parameters, and may discard them
    "triton.cudagraphs": False,
    "trace.enabled": False,
    "trace.log_url_for_graph_xform": None,
}
_FUNCTORCH_OVERRIDES = {
    "enable_autograd_cache": False,
    "enable_remote_autograd_cache": False,
    "force_autograd_cache": False,
    "bundled_autograd_cache": False,
    "donated_buffer": False,
    "force_non_lazy_backward_lowering": True,  # while the gate's patches are in
}
# The caller's thread waits for ours, and may itself be the one that holds the lock.
_LOCK_SECONDS = 120


class StageCompiler:
    """Made before the real compilation, from the arguments of `compile_fx`."""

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
        nodes = original.graph.find_nodes(op="placeholder")
        examples = dict(zip(graph.names, example_inputs, strict=False))
        self.symbolic_dims = {
            name: _symbolic_dims(node.meta.get("example_value", example))
            for (name, example), node in zip(examples.items(), nodes, strict=False)
        }
        self._placement = Placement(
            examples,
            static=not any(self.symbolic_dims.values()),
            by_offset=graph.reads_beyond_views,
        )

    def changed_options(self) -> dict[str, Any]:
        """The plain settings of Inductor that are not at their defaults, for `torch.compile`."""
        return {
            key: value
            for key, value in self._inductor.items()
            if key in config._config
            and _is_plain(value)
            and value != config._config[key].default
            and key != "unsafe_marked_cacheable_functions"
        }

    def overlap_is_new(self, call: GraphCall) -> bool:
        return self._placement.differs(call)

    def build(
        self, call: GraphCall, stage: Stage, limit: int | None = None, *, as_called: bool = False
    ) -> Build:
        if stage is Stage.EAGER:
            return Build(self._graph)
        if stage is Stage.CODE:
            raise ValueError("generated code is not rebuilt")
        values = call.arguments
        if not as_called and self.overlap_is_new(call):
            values = self._placement.stand_ins(call)
        with self._as_compiled(call), call.modes():
            return self._build(call, values, Gate(stage, limit), stage)

    def _build(self, call: GraphCall, values: dict[str, Any], gate: Gate, stage: Stage) -> Build:
        module = self._marked_copy()
        origins = {
            node.meta[ORIGIN].node: node.meta[ORIGIN]
            for graph in graphs_of(module).values()
            for node in graph.nodes
        }
        _give_example_values(module, *self._fakes(call, values))
        mode, inputs = self._fakes(call, values)
        graphs: list[fx.GraphModule] = []

        def runnable(made: fx.GraphModule, backward: bool = False) -> Callable[..., Any]:
            _restore_origins(made, origins)
            graphs.append(made)
            return functools.partial(run_graph, made, backward=backward)

        def inner_compile(made: fx.GraphModule, examples: Any, **kwargs: Any) -> Any:
            _post_grad(made, examples, stage, kwargs.get("is_inference", False))
            return _boxed(runnable(made, kwargs.get("is_backward", False)))

        with gate.patches(), config.patch(gate.partitioner_settings()), suspended():
            if stage is Stage.PRE_GRAD:
                with V.set_fake_mode(mode):
                    function = runnable(inductor._recursive_pre_grad_passes(module, inputs))
            else:
                table = self._decompositions
                table = gate.decompositions(select_decomp_table() if table is None else table)
                function = inductor.compile_fx(
                    module, inputs, inner_compile=inner_compile, decompositions=table
                )
        left = [*_control_flow(graphs), *gate.lowering_patterns]
        if self._inductor["freezing"] and not call.grad_enabled:
            left.append("freezing")
        return Build(function, tuple(gate.rewrites), tuple(dict.fromkeys(left)))

    @contextlib.contextmanager
    def _as_compiled(self, call: GraphCall) -> Iterator[None]:
        if not compile_lock.acquire(timeout=_LOCK_SECONDS):
            raise TimeoutError("another compilation is in progress")
        counted = copy.deepcopy(counters)
        gpus = [device.index for device in call.devices if device.type == "cuda"]
        try:
            with (
                _patched(config, self._inductor | _INDUCTOR_OVERRIDES),
                _patched(functorch_config, self._functorch | _FUNCTORCH_OVERRIDES),
                torch.random.fork_rng(gpus),
            ):
                yield
        finally:
            counters.clear()
            counters.update(counted)
            compile_lock.release()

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


def _patched(module: Any, wanted: Mapping[str, Any]) -> Any:
    known = {key: value for key, value in wanted.items() if key in module._config}
    return module.patch({k: v for k, v in known.items() if getattr(module, k) is not v})


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (int, float, str))


def _symbolic_dims(example: Any) -> tuple[int, ...]:
    """A symbolic int counts as its own dimension 0."""
    sizes = example.shape if isinstance(example, Tensor) and not example.is_nested else [example]
    return tuple(dim for dim, size in enumerate(sizes) if isinstance(size, torch.SymInt))


def _fake(mode: Any, name: str, value: Any, dims: Sequence[int]) -> Any:
    """Equal sizes get one symbol, which ties a size argument to its tensor."""
    source = LocalSource(name)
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

    with contextlib.suppress(Exception), mode, torch.set_grad_enabled(torch.is_grad_enabled()):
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


def _boxed(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(args: list[Any]) -> list[Any]:
        return list(function(*args))

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
