"""Patches that let a compilation make only the first few rewrites of one stage."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch._functorch import config as functorch_config
from torch._functorch.partitioners import default_partition
from torch._inductor import config

from ...base.isolation import stop_if_abandoned
from ...base.patching import Patch, PatchSet
from ...graphs.graph import copy_graph
from ...graphs.interpreter import CLONED
from ...graphs.stage import Rewrite, Stage

_COMPILE_FX = "torch._inductor.compile_fx"
_PASSES = "torch._inductor.fx_passes"
_OBSERVER = "torch.fx.passes.graph_transform_observer:GraphTransformObserver"
_CONFIG = "torch._inductor.config."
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
# Passes that a setting of their own turns off. `disabled_passes` reaches the other observed ones.
_SWITCHES = {
    "constant_fold_uniform_value": "joint_graph_constant_folding = False",
    "reorder_for_locality": "reorder_for_locality = False",
    "sink_cat_after_pointwise": "pattern_matcher = False",
    "numpy_compat_normalization": "pattern_matcher = False",
    "linear_permute_fusion": "permute_fusion = False",
    "permute_linear_fusion": "permute_fusion = False",
    "permute_matmul_fusion": "permute_fusion = False",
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
                allowed[op] = self._admit(Rewrite(f"{op} decomposition"))
            return table[op](*args, **kwargs) if allowed[op] else NotImplemented

        return {op: functools.partial(decompose, op) for op in table}

    def partitioner_settings(self) -> dict[str, Any]:
        custom = config.custom_partitioner_fn
        if custom is None or self._stage.position > Stage.PARTITIONER.position:
            return {}
        rewrite = Rewrite(type(custom).__name__, f"{_CONFIG}custom_partitioner_fn = None")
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
        cse = Rewrite("min-cut partitioner (fx_graph_cse)", "torch._functorch.config.cse = False")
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
        switch = _SWITCHES.get(name)
        with self._running(self._inside(Rewrite(name, switch and _CONFIG + switch))) as admitted:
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
        return Rewrite(f"{self._passes[0].name} ({part.name})", self._passes[0].setting)

    def _pattern_rewrite(self, entry: Any) -> Rewrite:
        module, name = _pattern_names(entry)
        if self._passes and not self._passes[0].name.startswith("pass_pattern"):
            return self._inside(Rewrite(name))
        widest = f"{_CONFIG}pattern_matcher = False"
        narrowest = self._passes[0].setting if self._passes else widest
        return Rewrite(f"{module} ({name})", narrowest, widest)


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
        return Rewrite(
            "group_batch_fusion_passes", f"{_CONFIG}{options}_grad_fusion_options = {{}}"
        )
    if name in config.post_grad_fusion_options:
        return Rewrite(name, f"remove {name!r} from {_CONFIG}post_grad_fusion_options")
    if "custom" in name and hasattr(config, name):
        return Rewrite(f"{name} ({own})", f"{_CONFIG}{name} = None")
    if name in _REQUIRED:
        return Rewrite(name)
    return Rewrite(name, _CONFIG + _SWITCHES.get(name, f"disabled_passes = {name!r}"))


def _pattern_names(entry: Any) -> tuple[str, str]:
    """The module that registered a pattern, and the pattern's name."""
    function = getattr(entry, "handler", None)
    if function is None and inspect.isfunction(entry.extra_check):
        function = inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn")
    function = getattr(function, "func", function)
    module = (getattr(function, "__module__", None) or "pattern_matcher").rpartition(".")[2]
    return module, getattr(entry, "pattern_name", None) or getattr(function, "__name__", "pattern")
