"""Compiles Dynamo's graph again, up to any rewrite of any stage.

It has a fake mode and a ShapeEnv of its own and uses no cache, so the real compilation's guards
and artifacts never notice.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from .extensions import pass_owner
from .frontend import changed_options, settings_of
from .sandbox import boxed, sandbox, snapshot_engine_globals, unhooked
from .stale_cache import CacheUse

_COMPILE_FX = "torch._inductor.compile_fx"
_PASSES = "torch._inductor.fx_passes"
_OBSERVER = "torch.fx.passes.graph_transform_observer:GraphTransformObserver"
# Passes that no observer sees, and parts of a pass that have a name of their own.
_UNOBSERVED = (
    "pre_grad:numpy_compat_normalization",
    "pre_grad:sink_cat_after_pointwise",
    "pre_grad:linear_permute_fusion",
    "pre_grad:permute_linear_fusion",
    "pre_grad:permute_matmul_fusion",
    "quantization:quant_lift_up",
    "joint_graph:canonicalize_aten_ir_passes",
    "joint_graph:remove_no_ops",
    "joint_graph:remove_redundant_views",
)
# Passes that lower a higher-order op. Nothing compiles without them, and each runs whole or raises.
_REQUIRED = (
    "decompose_auto_functionalized",
    "decompose_triton_kernel_wrapper_functional",
    "decompose_scan_to_while_loop",
    "decompose_map_to_while_loop",
)
_CONSTANT_FOLDING = "constant_fold_uniform_value"
# Passes that a flag of their own turns off. `disabled_passes` reaches the other observed ones.
_FLAGS = {
    _CONSTANT_FOLDING: "joint_graph_constant_folding",
    "reorder_for_locality": "reorder_for_locality",
    "sink_cat_after_pointwise": "pattern_matcher",
    "numpy_compat_normalization": "pattern_matcher",
    "linear_permute_fusion": "permute_fusion",
    "permute_linear_fusion": "permute_fusion",
    "permute_matmul_fusion": "permute_fusion",
}


class RewriteGate:
    """Lets a compilation run the stages before `stage`, and only the first `limit` rewrites of it.

    A rewrite is a pass, one match of a pattern, or one decomposition. Bisecting over `limit` finds
    the first that changes the result. With no limit, `rewrites` lists them all. The patches are
    the whole process's, so they act only on the thread that made the gate.
    """

    def __init__(self, stage: Stage, limit: int | None, *, needs_min_cut: bool = False) -> None:
        """`needs_min_cut` is for a graph that the default partitioner cannot split."""
        self._needs_min_cut = needs_min_cut
        self.rewrites: list[Rewrite] = []
        self.lowering_patterns: list[str] = []
        # For each outermost pass that changed its graph: the rewrites before it, and after it.
        self.changes: list[tuple[int, int]] = []
        self._noted = 0  # rewrites at the latest look at the graph
        self._contents: list[Any] = []
        self._copied: tuple[Any, list[tuple[int, Any]]] | None = None
        self._stage, self._limit = stage, limit
        self._thread = threading.get_ident()
        self._graph: Any = None  # the one that the stage is working on; patterns trace others
        self._passes: list[Rewrite] = []  # those that are running, outermost first

    def patches(self) -> PatchSet:
        patterns = "torch._inductor.pattern_matcher"
        return PatchSet(
            [
                self._patch(f"{_COMPILE_FX}:pre_grad_passes", self._stage_of(Stage.PRE_GRAD)),
                self._patch(f"{_COMPILE_FX}:joint_graph_passes", self._stage_of(Stage.JOINT)),
                self._patch(f"{_COMPILE_FX}:post_grad_passes", self._stage_of(Stage.POST_GRAD)),
                self._patch(f"{_COMPILE_FX}:min_cut_rematerialization_partition", self._partition),
                self._patch(f"{_OBSERVER}.apply_gm_pass", self._observed),
                self._patch(f"{_OBSERVER}.apply_graph_pass", self._observed),
                self._patch(f"{patterns}:GraphPatternEntry.apply", self._pattern),
                self._patch(f"{patterns}:ReplacementPatternEntry.apply", self._pattern),
                self._patch(f"{patterns}:LoweringPatternEntry.apply", self._lowering_pattern),
                *map(self._unobserved_patch, _UNOBSERVED),
            ]
        )

    @contextlib.contextmanager
    def copying(self, module: Any) -> Iterator[list[tuple[int, Any]]]:
        """Lists copies of the graph, each with the number of rewrites made by then."""
        copies: list[tuple[int, Any]] = []
        if self._stage is Stage.POST_GRAD and self._limit is None:
            self._copied = module, copies
        try:
            yield copies
        finally:
            self._copied = None

    def decompositions(self, table: dict[Any, Callable[..., Any]]) -> dict[Any, Any]:
        """Each entry is a rewrite from when it is first used."""
        if self._stage is not Stage.AOT:
            return table
        allowed: dict[Any, bool] = {}

        def decompose(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            if op not in allowed:
                allowed[op] = self._admit(Rewrite(f"{op} decomposition", (), pass_owner(table[op])))
            return table[op](*args, **kwargs) if allowed[op] else NotImplemented

        return {op: functools.partial(decompose, op) for op in table}

    def partitioner_settings(self) -> dict[str, Any]:
        custom = config.custom_partitioner_fn
        if custom is None or self._stage.position > Stage.PARTITIONER.position:
            return {}
        rewrite = Rewrite(type(custom).__name__, _off("custom_partitioner_fn"), pass_owner(custom))
        if self._stage is Stage.PARTITIONER and self._admit(rewrite):
            return {}
        return {"custom_partitioner_fn": None}

    def _patch(self, target: str, replacement: Callable[..., Any], optional: bool = False) -> Patch:
        def wrap(original: Any) -> Any:
            def patched(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() != self._thread:
                    return original(*args, **kwargs)
                stop_if_abandoned()
                return replacement(original, *args, **kwargs)

            return patched

        return Patch(target, wrap, optional)

    def _admit(self, rewrite: Rewrite) -> bool:
        if self._limit is not None and len(self.rewrites) >= self._limit:
            return False
        self.rewrites.append(rewrite)
        return True

    def _stage_of(self, stage: Stage) -> Callable[..., Any]:
        def passes(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            if stage.position > self._stage.position:
                return module
            outer, self._graph = self._graph, module.graph if stage is self._stage else None
            try:
                return original(module, *args, **kwargs)
            finally:
                self._graph = outer

        return passes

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

    def _unobserved_patch(self, place: str) -> Patch:
        replacement = functools.partial(self._unobserved, place.rpartition(":")[2])
        return self._patch(f"{_PASSES}.{place}", replacement, optional=True)

    def _unobserved(self, name: str, original: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(subject, "graph", subject) is not self._graph:
            return original(subject, *args, **kwargs)
        switches = _off(_FLAGS[name], False) if name in _FLAGS else ()
        with self._running(self._inside(Rewrite(name, switches))) as admitted:
            return original(subject, *args, **kwargs) if admitted else subject

    def _pattern(self, original: Any, entry: Any, match: Any, graph: Any, node: Any) -> None:
        is_required = any(running.name in _REQUIRED for running in self._passes)
        if graph is not self._graph or is_required or self._admit(self._pattern_rewrite(entry)):
            original(entry, match, graph, node)

    def _lowering_pattern(self, _: Any, entry: Any, *__: Any) -> None:
        """Its replacement makes Inductor's IR, and cannot be run."""
        self.lowering_patterns.append(f"{_pattern_names(entry)[1]} (a lowering pattern)")

    @contextlib.contextmanager
    def _running(self, rewrite: Rewrite) -> Iterator[bool]:
        is_watched = not self._passes and self._limit is None
        if is_watched:
            self._note_changes()
        self._passes.append(rewrite)
        try:
            yield self._admit(rewrite)
        finally:
            self._passes.pop()
        if is_watched:
            self._note_changes()

    def _note_changes(self) -> None:
        """Called before and after each outermost pass."""
        count, contents = len(self.rewrites), _contents(self._graph)
        if not _is_same(contents, self._contents):
            if self._contents and self._contents[0].graph is self._graph:
                self.changes.append((self._noted, count))
            if self._copied:
                self._copied[1].append((count, copy_graph(self._copied[0])))
        self._noted, self._contents = count, contents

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


def _contents(graph: Any) -> list[Any]:
    """Objects of which at least one is replaced by any change to the graph."""
    parts = ((n, n.target, n.args, n.kwargs, n.meta.get(CLONED)) for n in graph.nodes)
    return [part for own in parts for part in own]


def _is_same(before: Sequence[Any], after: Sequence[Any]) -> bool:
    return len(before) == len(after) and all(map(operator.is_, before, after))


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
_INDUCTOR_OVERRIDES = {
    "cpp_wrapper": False,
    "fx_wrapper": False,
    "trace.log_url_for_graph_xform": None,
}
_FUNCTORCH_OVERRIDES = {
    "donated_buffer": False,
    "force_non_lazy_backward_lowering": True,  # while the gate's patches are in
}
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
        self,
        graph: GraphCopy,
        original: fx.GraphModule,
        example_inputs: Sequence[Any],
        options: Mapping[str, Any],
    ) -> None:
        self._graph = graph
        self._options = {k: options[k] for k in ("decompositions", "inner_compile") if k in options}
        self.settings = settings_of(config) | dict(options.get("config_patches") or {})
        self._functorch = settings_of(functorch_config)
        self._engine = snapshot_engine_globals()
        self.caches = CacheUse()
        self.freezes = bool(self.settings["freezing"])  # whether parameters became constants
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
        settings = (
            {**self.settings, **_INDUCTOR_OVERRIDES, **setting.inductor},
            {**self._functorch, **_FUNCTORCH_OVERRIDES, **setting.functorch},
        )
        with sandbox(*settings, wait_seconds=_LOCK_SECONDS), PatchSet(self._engine), call.modes():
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

    def _build(
        self, call: GraphCall, values: dict[str, Any], stage: Stage, limit: int | None
    ) -> Build:
        module = self._marked_copy()
        origins = {
            node.meta[ORIGIN].node: node.meta[ORIGIN]
            for graph in graphs_of(module).values()
            for node in graph.nodes
        }
        _give_example_values(module, *self._fakes(call, values))
        mode, inputs = self._fakes(call, values)
        if stage is Stage.CODE:
            code = inductor.compile_fx(module, inputs, config_patches=_UNTIMED, **self._options)
            return Build(code)
        # The default partitioner would save a DTensor's mesh as if that were a tensor.
        gate = RewriteGate(stage, limit, needs_min_cut=bool(call.shells))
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
                table = self._options.get("decompositions")
                table = gate.decompositions(select_decomp_table() if table is None else table)
                function = inductor.compile_fx(
                    module, inputs, inner_compile=inner_compile, decompositions=table
                )
        left = [*_control_flow(graphs), *gate.lowering_patterns]
        if self.freezes and not call.grad_enabled:
            left.append("freezing")
        build = Build(
            up_to(None),
            tuple(gate.rewrites),
            tuple(dict.fromkeys(left)),
            (*graphs,),
            (*gate.changes,),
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
        if any(operand.op == "get_attr" for operand in node.all_input_nodes)  # its subgraph
    ]
