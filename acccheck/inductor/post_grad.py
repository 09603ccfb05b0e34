"""The post-grad graph behind a compiled function, had without compiling it again.

A `CompiledFxGraph` does not keep its FX graph. All that it has, also in Inductor's caches, is the
printed form. `graph_of` is the one place that reads it, and all else works on the FX graph.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import math
import re
import threading
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch._dynamo.compiled_autograd import extract_bw_module
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._dtype_abbrs import dtype_abbrs

from ..base.skips import Reason, Skip
from ..graphs.call import run_graph

# The outermost class is named after the traced function, which may be `<lambda>`.
_CLASS_NAME = re.compile(r"\A\s*class [^(]*")
_GLOBALS = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
_EXAMPLES = {short: SimpleNamespace(dtype=dtype) for dtype, short in dtype_abbrs.items()}


def graph_of(text: str, constants: Mapping[str, Any]) -> fx.GraphModule:
    """The graph that was printed as `text`. Its example values have only a dtype."""
    try:
        return _module(ast.parse(_CLASS_NAME.sub("class Graph", text)).body[0], constants)
    except (SyntaxError, NameError, AttributeError, IndexError) as error:
        raise Skip(Reason.NO_REFERENCE, f"a post-grad graph that cannot be read: {error}") from None


def _module(definition: Any, constants: Mapping[str, Any]) -> fx.GraphModule:
    forward, *inner = definition.body
    graph, attributes = fx.Graph(), {}
    held = {**constants, **{subgraph.name: _module(subgraph, constants) for subgraph in inner}}
    tracer = fx.proxy.GraphAppendingTracer(graph)
    names = {arg.arg: tracer.proxy(graph.placeholder(arg.arg)) for arg in forward.args.args[1:]}

    def value(expression: Any) -> Any:
        return eval(compile(ast.Expression(expression), "<post-grad>", "eval"), _GLOBALS, names)

    for line in forward.body:
        match line.value:
            case ast.Call(function, args, keywords):
                if isinstance(function, ast.Name):
                    target = getattr(builtins, function.id, _lowering)
                else:
                    target = value(function)
                kwargs = {str(keyword.arg): value(keyword.value) for keyword in keywords}
                result = tracer.create_proxy("call_function", target, (*map(value, args),), kwargs)
            case ast.Attribute(ast.Name("self"), name):
                attributes[name], result = held.get(name), tracer.proxy(graph.get_attr(name))
            case ast.Constant(None):  # it frees variables
                continue
            case expression:  # the proxies record arithmetic on sizes, and indexing
                result = value(expression)
        match line:
            case ast.AnnAssign(ast.Name(name), ast.Constant(str(form))):
                names[name] = result
                result.node.meta["val"] = _EXAMPLES.get(form.partition("[")[0])
            case ast.Assign([ast.Name(name)]):
                names[name] = result
            case ast.Return():
                graph.output(tracer.create_arg(result))
    return _LazyGraphModule(attributes, graph)


def _lowering(*args: Any, **kwargs: Any) -> None:
    """Stands for the function of a lowering pattern, which makes Inductor's IR and no tensor."""
    raise Skip(Reason.NO_REFERENCE, "a lowering pattern")


class _EagerSwitch(threading.local):
    is_on = False


_switch = _EagerSwitch()


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Inside, each post-grad graph runs in place of its wrapper, and no kernel is launched.

    AOTAutograd's own runtime code is still around it.
    """
    outer, _switch.is_on = _switch.is_on, True
    try:
        yield
    finally:
        _switch.is_on = outer


def is_eager() -> bool:
    return _switch.is_on


def run(compiled: Any, inputs: list[Any]) -> list[Any]:
    """Stands in for a call of a `CompiledFxGraph`."""
    module = graph_of(compiled.inductor_post_grad_graph_str, compiled.constants or {})
    return list(run_graph(module, *inputs, backward=compiled.fx_kwargs.get("is_backward", False)))


@contextlib.contextmanager
def with_eager_backward(function: Any) -> Iterator[None]:
    """As `eagerly`, for a `CompiledFunction` whose backward only compiled autograd has seen."""
    module, original = extract_bw_module(function), function._backward_impl

    def backward(ctx: Any, inputs: list[Any]) -> Any:
        return list(module(*inputs)) if is_eager() else original(ctx, inputs)

    function._backward_impl = staticmethod(backward)
    try:
        with eagerly():
            yield
    finally:
        function._backward_impl = staticmethod(original)
