"""Compiles Dynamo's graph again, up to any rewrite of any stage.

It has a fake mode and a ShapeEnv of its own and uses no cache, so the real compilation's guards
and artifacts never notice.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch._inductor.compile_fx as inductor
from torch import Tensor, fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import LocalSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import default_partition
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from ..base.errors import ignoring
from ..base.isolation import stop_if_abandoned
from ..base.patching import Patch, PatchSet
from ..graphs.call import CLONED, ORIGIN, GraphCall, run_graph
from ..graphs.graph import GraphCopy, InputPlacement, copy_graph, graphs_of
from ..graphs.stage import Build, Rewrite, Setting, Stage
from ..trace.subclasses import is_wrapper
from .aoti import PYTHON_WRAPPER
from .caches import CacheUse
from .frontend import changed_options, pass_owner, settings_of
from .sandbox import boxed, sandbox, snapshot_engine_globals, unhooked

_OBSERVER = "torch.fx.passes.graph_transform_observer:GraphTransformObserver"
# Passes that no observer sees, and parts of a pass that have a name of their own. Each has the
# flag that turns it off, if there is one.
_UNOBSERVED = {
    "pre_grad:numpy_compat_normalization": "pattern_matcher",
    "pre_grad:sink_cat_after_pointwise": "pattern_matcher",
    "pre_grad:linear_permute_fusion": "permute_fusion",
    "pre_grad:permute_linear_fusion": "permute_fusion",
    "pre_grad:permute_matmul_fusion": "permute_fusion",
    "quantization:quant_lift_up": None,
    "joint_graph:canonicalize_aten_ir_passes": None,
    "joint_graph:remove_no_ops": None,
    "joint_graph:remove_redundant_views": None,
}
# Passes that lower a higher-order op. Nothing compiles without them, and each runs whole or raises.
_REQUIRED = (
    "decompose_auto_functionalized",
    "decompose_triton_kernel_wrapper_functional",
    "decompose_scan_to_while_loop",
    "decompose_map_to_while_loop",
)
_CONSTANT_FOLDING = "constant_fold_uniform_value"
# Observed passes that a flag of their own turns off. `disabled_passes` reaches the others.
_FLAGS = {
    _CONSTANT_FOLDING: "joint_graph_constant_folding",
    "reorder_for_locality": "reorder_for_locality",
}


class RewriteGate:
    """Lets a compilation run the stages before `stage`, and only the first `limit` rewrites of it.

    A rewrite is a pass, one match of a pattern, or one decomposition. Bisecting over `limit` finds
    the first that changes the result. With no limit, `rewrites` lists them all. The patches are
    the whole process's, so they act only on the thread that made the gate.
    """

    def __init__(self, stage: Stage, limit: int | None, *, needs_min_cut: bool = False) -> None:
        """`needs_min_cut` is for a graph that the default partitioner cannot split."""
        self._stage, self._limit, self._needs_min_cut = stage, limit, needs_min_cut
        self.rewrites: list[Rewrite] = []
        self.lowering_patterns: list[str] = []
        # For each outermost pass that changed its graph: the rewrites before it, and after it.
        self.changes: list[tuple[int, int]] = []
        # Copies of the post-grad graph that is being compiled, by the number of rewrites by then.
        self.copies: dict[int, fx.GraphModule] = {}
        self.copied_module: fx.GraphModule | None = None
        self._noted = 0  # rewrites at the latest look at the graph
        self._contents: list[Any] = []
        self._thread = threading.get_ident()
        self._graph: Any = None  # the one that the stage is working on; patterns trace others
        self._passes: list[Rewrite] = []  # those that are running, outermost first

    def patches(self) -> PatchSet:
        compile_fx, patterns = "torch._inductor.compile_fx", "torch._inductor.pattern_matcher"
        hooks: dict[str, Callable[..., Any]] = {
            f"{compile_fx}:pre_grad_passes": partial(self._passes_of, Stage.PRE_GRAD),
            f"{compile_fx}:joint_graph_passes": partial(self._passes_of, Stage.JOINT),
            f"{compile_fx}:post_grad_passes": partial(self._passes_of, Stage.POST_GRAD),
            f"{compile_fx}:min_cut_rematerialization_partition": self._partition,
            f"{_OBSERVER}.apply_gm_pass": self._observed,
            f"{_OBSERVER}.apply_graph_pass": self._observed,
            f"{patterns}:GraphPatternEntry.apply": self._pattern,
            f"{patterns}:ReplacementPatternEntry.apply": self._pattern,
            f"{patterns}:LoweringPatternEntry.apply": self._lowering_pattern,
        }
        patches = [Patch.around(k, partial(self._on_own_thread, hook)) for k, hook in hooks.items()]
        for place in _UNOBSERVED:
            hook = partial(self._on_own_thread, partial(self._unobserved, place))
            patches.append(Patch.around(f"torch._inductor.fx_passes.{place}", hook, optional=True))
        return PatchSet(patches)

    def decompositions(self, table: dict[Any, Callable[..., Any]]) -> dict[Any, Any]:
        """Each entry is a rewrite from when it is first used."""
        if self._stage is not Stage.AOT:
            return table
        allowed: dict[Any, bool] = {}

        def decompose(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            if op not in allowed:
                allowed[op] = self._admit(Rewrite(f"{op} decomposition", (), pass_owner(table[op])))
            return table[op](*args, **kwargs) if allowed[op] else NotImplemented

        return {op: partial(decompose, op) for op in table}

    def partitioner_settings(self) -> dict[str, Any]:
        custom = config.custom_partitioner_fn
        if custom is None or self._stage.position > Stage.PARTITIONER.position:
            return {}
        rewrite = Rewrite(type(custom).__name__, _off("custom_partitioner_fn"), pass_owner(custom))
        if self._stage is Stage.PARTITIONER and self._admit(rewrite):
            return {}
        return {"custom_partitioner_fn": None}

    def _on_own_thread(self, hook: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return original(*args, **kwargs)
        stop_if_abandoned()
        return hook(original, *args, **kwargs)

    def _admit(self, rewrite: Rewrite) -> bool:
        if self._limit is not None and len(self.rewrites) >= self._limit:
            return False
        self.rewrites.append(rewrite)
        return True

    def _passes_of(self, stage: Stage, original: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        if stage.position > self._stage.position:
            return gm
        outer, self._graph = self._graph, gm.graph if stage is self._stage else None
        try:
            return original(gm, *args, **kwargs)
        finally:
            self._graph = outer

    def _partition(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._stage.position > Stage.PARTITIONER.position:
            return original(*args, **kwargs)
        min_cut = Rewrite("min-cut partitioner (min_cut_rematerialization_partition)")
        if self._stage is not Stage.PARTITIONER or not self._admit(min_cut):
            if self._needs_min_cut:
                return original(*args, **kwargs)
            known = inspect.signature(default_partition).parameters
            return default_partition(*args, **{k: v for k, v in kwargs.items() if k in known})
        cse = Rewrite("min-cut partitioner (fx_graph_cse)", (Setting.of_functorch("cse", False),))
        with functorch_config.patch(cse=functorch_config.cse and self._admit(cse)):
            return original(*args, **kwargs)

    def _observed(self, original: Any, observer: Any, function: Any) -> Any:
        if observer.gm.graph is not self._graph:
            return original(observer, function)
        with self._running(_observed_rewrite(observer.passname, function)) as admitted:
            return original(observer, function) if admitted else None

    def _unobserved(self, place: str, original: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(first, "graph", first) is not self._graph:
            return original(first, *args, **kwargs)
        switches = _off(flag, False) if (flag := _UNOBSERVED[place]) else ()
        with self._running(self._inside(Rewrite(place.partition(":")[2], switches))) as admitted:
            return original(first, *args, **kwargs) if admitted else first

    def _pattern(self, original: Any, entry: Any, match: Any, graph: Any, node: Any) -> None:
        is_required = any(running.name in _REQUIRED for running in self._passes)
        if graph is not self._graph or is_required or self._admit(self._pattern_rewrite(entry)):
            original(entry, match, graph, node)

    def _lowering_pattern(self, _: Any, entry: Any, *__: Any) -> None:
        """Its replacement makes Inductor's IR, and cannot be run."""
        self.lowering_patterns.append(f"{_pattern_names(entry)[1]} (a lowering pattern)")

    @contextlib.contextmanager
    def _running(self, rewrite: Rewrite) -> Iterator[bool]:
        self._note_changes()
        self._passes.append(rewrite)
        try:
            yield self._admit(rewrite)
        finally:
            self._passes.pop()
        self._note_changes()

    def _note_changes(self) -> None:
        """Looks at the graph before and after each outermost pass, if the whole stage runs."""
        if self._passes or self._limit is not None:
            return
        # Any change to the graph replaces at least one of these objects.
        parts = ((n, n.target, n.args, n.kwargs, n.meta.get(CLONED)) for n in self._graph.nodes)
        count, old, new = len(self.rewrites), self._contents, [*itertools.chain(*parts)]
        if len(old) != len(new) or not all(map(operator.is_, old, new)):
            if old and old[0].graph is self._graph:
                self.changes.append((self._noted, count))
            if self.copied_module:
                self.copies[count] = copy_graph(self.copied_module)
        self._noted, self._contents = count, new

    def _inside(self, part: Rewrite) -> Rewrite:
        if not self._passes:
            return part
        outer = self._passes[0]
        name, owner = f"{outer.name} ({part.name})", part.owner or outer.owner
        return dataclasses.replace(outer, name=name, owner=owner)

    def _pattern_rewrite(self, entry: Any) -> Rewrite:
        (module, name), owner = _pattern_names(entry), pass_owner(entry)
        if self._passes and not self._passes[0].name.startswith("pass_pattern"):
            return self._inside(Rewrite(name, (), owner))
        narrow = self._passes[0].switches if self._passes else ()
        return Rewrite(f"{module} ({name})", narrow + _off("pattern_matcher", False), owner)


def _observed_rewrite(name: str, function: Any) -> Rewrite:
    own = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    if own == "group_batch_fusion_passes" or name == "group_batch_fusion_passes":
        # Inductor files the post-grad one under the name of the user's custom pass.
        options = "pre" if name == "group_batch_fusion_passes" else "post"
        return Rewrite("group_batch_fusion_passes", _off(f"{options}_grad_fusion_options", {}))
    if name in (fusions := config.post_grad_fusion_options):
        others = {key: options for key, options in fusions.items() if key != name}
        return Rewrite(name, _off("post_grad_fusion_options", others))
    if "custom" in name and hasattr(config, name):
        return Rewrite(f"{name} ({own})", _off(name), pass_owner(function))
    if name in _REQUIRED:
        return Rewrite(name)
    switches = _off(_FLAGS[name], False) if name in _FLAGS else _off("disabled_passes", name)
    return Rewrite(name, switches, folds_constants=name == _CONSTANT_FOLDING)


def _off(key: str, value: Any = None) -> tuple[Setting, ...]:
    return (Setting.of_inductor(key, value),)


def _pattern_names(entry: Any) -> tuple[str, str]:
    """The module that registered a pattern, and the pattern's name."""
    function = getattr(entry, "handler", None)
    if function is None and inspect.isfunction(entry.extra_check):
        function = inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn")
    function = getattr(function, "func", function)
    module = (getattr(function, "__module__", None) or "pattern_matcher").rpartition(".")[2]
    return module, getattr(entry, "pattern_name", None) or getattr(function, "__name__", "pattern")


# AOTAutograd and the passes hand a node's stack trace on to whatever they make of it.
_MARK = "\n# node of Dynamo's graph: "
_INDUCTOR_OVERRIDES = {**PYTHON_WRAPPER, "trace.log_url_for_graph_xform": None}
# The backward must be compiled while the gate's patches are in.
_FUNCTORCH_OVERRIDES = {"donated_buffer": False, "force_non_lazy_backward_lowering": True}
# These time candidates on random tensors, which would move the program's generators.
_UNTIMED = dict.fromkeys(
    ("max_autotune", "max_autotune_gemm", "benchmark_fusion", "benchmark_combo_kernel"), False
)
# How long to wait for a compilation on another thread.
_LOCK_SECONDS = 120


class StageCompiler:
    """Repeats one graph's compilation up to a stage, so that a difference can be traced to a pass.

    It is made before the real compilation, from the arguments of `compile_fx`, and notes the
    settings then in force. It compiles nothing until `build` is called, after a failure.
    """

    def __init__(
        self, graph: GraphCopy, original: Any, inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        """`graph` is a copy of the `original` graph module, and `inputs` are its examples."""
        self._graph = graph
        self._options = {k: options[k] for k in ("decompositions", "inner_compile") if k in options}
        self.settings = settings_of(config) | dict(options.get("config_patches") or {})
        self._functorch = settings_of(functorch_config)
        self._engine = snapshot_engine_globals()
        self.caches = CacheUse()
        self.freezes = bool(self.settings["freezing"])  # whether parameters became constants
        nodes = original.graph.find_nodes(op="placeholder")
        traced = [n.meta.get("example_value", x) for n, x in zip(nodes, inputs, strict=False)]
        examples = dict(zip(graph.names, graph.unpacked(inputs), strict=False))
        dims = map(_symbolic_dims, graph.unpacked(traced))
        self.symbolic_dims = dict(zip(graph.names, dims, strict=False))
        self._placement = InputPlacement(
            {name: value for name, value in examples.items() if not is_wrapper(value)},
            static=not any(self.symbolic_dims.values()),
            by_offset=graph.reads_beyond_views,
        )

    def changed_options(self) -> dict[str, Any]:
        """The plain settings of Inductor that are not at their defaults, for `torch.compile`."""
        return changed_options(self.settings)

    def overlap_is_new(self, call: GraphCall) -> bool:
        """Whether inputs share storages, or lie in them, differently from the real compilation."""
        return self._placement.differs(call)

    def build(
        self,
        call: GraphCall,
        stage: Stage,
        limit: int | None = None,
        *,
        as_called: bool = False,
        setting: Setting | None = None,
    ) -> Build:
        """Compiles up to `stage`, making only the first `limit` of that stage's rewrites.

        Inputs share memory as at the real compilation, or, with `as_called`, as in this call. A
        build of `Stage.CODE` launches real kernels, and is only for `run_generated`.
        """
        if stage is Stage.EAGER:
            return Build(self._graph)
        values, setting = call.arguments, setting or Setting("")
        if not as_called and self.overlap_is_new(call):
            values = self._placement.stand_ins(call)
        own = {**self.settings, **_INDUCTOR_OVERRIDES, **setting.inductor}
        aot = {**self._functorch, **_FUNCTORCH_OVERRIDES, **setting.functorch}
        with sandbox(own, aot, wait_seconds=_LOCK_SECONDS), PatchSet(self._engine), call.modes():
            try:
                return self._build(call, values, stage, limit)
            except TensorifyScalarRestartAnalysis:  # torch has noted which floats are constants
                return self._build(call, values, stage, limit)
            finally:
                TensorifyState.clear()  # or it would do so in the program's next compilation too

    def run_generated(self, build: Build, call: GraphCall) -> dict[str, Any]:
        """The labelled values of a build of `Stage.CODE`, which gets copies of all the inputs."""
        tensors = [name for name, value in call.arguments.items() if isinstance(value, Tensor)]
        with unhooked():
            return call.perform(build.function, copied=tensors)

    def _build(self, call: GraphCall, values: Any, stage: Stage, limit: int | None) -> Build:
        module, origins = copy_graph(self._graph.module), {}
        for node in (node for graph in graphs_of(module).values() for node in graph.nodes):
            name = node.meta[ORIGIN].node
            origins[name] = node.meta[ORIGIN]
            node.meta["stack_trace"] = (node.meta.get("stack_trace") or "") + _MARK + name
        _give_example_values(module, *self._fakes(call, values))
        mode, inputs = self._fakes(call, values)
        if stage is Stage.CODE:
            code = inductor.compile_fx(module, inputs, config_patches=_UNTIMED, **self._options)
            return Build(code)
        # The default partitioner would save a DTensor's mesh as if that were a tensor.
        gate = RewriteGate(stage, limit, needs_min_cut=bool(call.shells))
        eager = _EagerBackend(gate, stage, origins)
        with gate.patches(), config.patch(gate.partitioner_settings()):
            if stage is Stage.PRE_GRAD:
                with V.set_fake_mode(mode):
                    made = inductor._recursive_pre_grad_passes(module, inputs)
                function = partial(run_graph, _with_origins(made, origins))
            else:
                table = self._options.get("decompositions")
                table = gate.decompositions(select_decomp_table() if table is None else table)
                function = inductor.compile_fx(module, inputs, eager.compile, decompositions=table)
        left = [*_control_flow(eager.graphs), *gate.lowering_patterns]
        if self.freezes and not call.grad_enabled:
            left.append("freezing")
        counts = {0, *itertools.chain(*gate.changes)} if stage is Stage.POST_GRAD else ()
        return Build(
            partial(eager.call, function, None),
            tuple(gate.rewrites),
            tuple(dict.fromkeys(left)),
            tuple(eager.graphs),
            tuple(gate.changes),
            {count: partial(eager.call, function, count) for count in counts},
        )

    def _fakes(self, call: GraphCall, values: Mapping[str, Any]) -> tuple[Any, list[Any]]:
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        _, inputs = call.with_history(values)
        return mode, [_fake(mode, k, v, self.symbolic_dims.get(k, ())) for k, v in inputs.items()]


class _EagerBackend:
    """Stands in for `compile_fx_inner`: each graph that it gets is run eagerly, and not lowered.

    In the post-grad stage it keeps the gate's copies of each graph, so that one compilation can be
    run as it was after any of its passes.
    """

    def __init__(self, gate: RewriteGate, stage: Stage, origins: Mapping[str, Any]) -> None:
        self.graphs: list[fx.GraphModule] = []  # the forward, and the backward
        self._gate, self._stage, self._origins = gate, stage, origins
        self._count: int | None = None

    def call(self, compiled: Callable[..., Any], count: int | None, *args: Any) -> Any:
        """Runs the graphs as they were after `count` rewrites, in the next backward too."""
        self._count = count
        return compiled(*args)

    def compile(self, module: fx.GraphModule, examples: Any, **kwargs: Any) -> Any:
        """Does what `compile_fx_inner` does before it lowers."""
        gate, copies = self._gate, dict[int, fx.GraphModule]()
        inductor.view_to_reshape(module)
        if self._stage is Stage.POST_GRAD:
            gate.copied_module, gate.copies = module, copies
            with torch.no_grad():
                mode = inductor.fake_tensor_prop(module, examples)
            with V.set_fake_mode(mode), inductor.get_cuda_device_context(module):
                inductor._recursive_post_grad_passes(module, kwargs.get("is_inference", False))
        self.graphs.append(module)

        def run(args: list[Any]) -> list[Any]:
            chosen, count = module, self._count
            if copies and count is not None:
                chosen = copies[max((at for at in copies if at <= count), default=min(copies))]
            graph = _with_origins(chosen, self._origins)
            return list(run_graph(graph, *args, backward=kwargs.get("is_backward", False)))

        return boxed(run)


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


def _with_origins(module: fx.GraphModule, origins: Mapping[str, Any]) -> fx.GraphModule:
    """Labels each node from its stack trace. One that a pass left without belongs with its user."""
    for graph in graphs_of(module).values():
        for node in reversed(graph.nodes):
            name = (node.meta.get("stack_trace") or "").rpartition(_MARK)[2].strip()
            users = (user.meta.get(ORIGIN) for user in node.users if user.op != "output")
            if origin := origins.get(name) or next(filter(None, users), None):
                node.meta[ORIGIN] = origin
    return module


def _control_flow(modules: Sequence[fx.GraphModule]) -> list[str]:
    return [
        f"{node.target.name()} lowering"
        for module in modules
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.HigherOrderOperator)
        if any(operand.op == "get_attr" for operand in node.all_input_nodes)  # its subgraph
    ]
