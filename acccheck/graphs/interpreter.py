"""Runs an FX graph of any stage eagerly, telling the recorder which node each op belongs to."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from ..base.isolation import stop_if_abandoned
from ..reference import eager
from ..trace.control import CONTROL
from ..trace.graph_recorder import active_recorder
from ..trace.graph_trace import Origin

ORIGIN = "acccheck_origin"  # the key in a node's meta
# Inductor's key for what a functionalized custom op still has to copy before it writes.
CLONED = "only_clone_these_tensors"


class GraphInterpreter(fx.Interpreter):
    """Runs a graph node by node, with control flow and Inductor's own ops in plain eager.

    Under a recorder, each ATen op is labelled with its node and with the user's line behind it.
    """

    def __init__(self, module: fx.GraphModule, *, backward: bool = False) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._backward = backward
        self._recorder = active_recorder()

    def run_node(self, node: fx.Node) -> Any:
        stop_if_abandoned()
        recorder = self._recorder
        if recorder is None or not node.op.startswith("call"):
            return super().run_node(node)
        outer = recorder.node, recorder.origin
        origin = node.meta.get(ORIGIN, Origin())
        recorder.node = node.name
        recorder.origin = dataclasses.replace(origin, backward=True) if self._backward else origin
        if isinstance(generator := node.kwargs.get("rng_state"), fx.Node):
            recorder.generator = generator.name.partition("_")[2]
        first = torch.autograd._get_sequence_nr()
        try:
            result = self._run_in_place(node) if CLONED in node.meta else super().run_node(node)
        finally:
            recorder.node, recorder.origin = outer
        for number in range(first, torch.autograd._get_sequence_nr()):
            recorder.made_by.setdefault(number, origin)
        return result

    def _run_in_place(self, node: fx.Node) -> Any:
        """The pass that makes such an op in-place only leaves a note, which eager would ignore."""
        target: Any = node.target
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if not target.name().startswith("auto_functionalized"):
            return target(*args, **kwargs)
        dense = target.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]
        return dense(args[0], tuple(node.meta[CLONED]), **kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator) and target.name() in CONTROL:
            return CONTROL[target.name()](*map(self._callable, args))
        if self._recorder and getattr(target, "__name__", "") == "autograd_function_apply":
            args = (_saving_for(self._recorder, args[0]), *args[1:])
        return super().call_function(_executable(target), args, kwargs)

    def _callable(self, value: Any) -> Any:
        if not isinstance(value, fx.GraphModule):
            return value
        return functools.partial(run_graph, value, backward=self._backward)


def run_graph(module: fx.GraphModule, *args: Any, backward: bool = False) -> Any:
    return GraphInterpreter(module, backward=backward).run(*args, enable_io_processing=False)


def _saving_for(recorder: Any, forward: fx.GraphModule) -> fx.GraphModule:
    """The forward of an `autograd.Function`, whose saved tensors are freed with the recorder.

    Torch keeps them in a class that it makes for each call, and only `gc` frees a class.
    """
    saved: list[Any] = []
    weakref.finalize(recorder, saved.clear)

    def run(args: Any) -> Any:
        output, saved[:] = fx.Interpreter(forward).run(*args)
        return output, saved

    graph = fx.Graph()
    graph.output(graph.call_function(run, (graph.placeholder("*args"),)))
    return _LazyGraphModule({}, graph)


def _executable(target: Any) -> Any:
    """Inductor's own ops in plain ATen. The random ones are left to the recorder."""
    if getattr(target, "namespace", None) not in ("prims", "higher_order", "flex_lib"):
        return target
    name = eager.REPLACEMENTS.get(str(target))
    return target if name is None or name in eager.NEEDS_GENERATOR else getattr(eager, name)
