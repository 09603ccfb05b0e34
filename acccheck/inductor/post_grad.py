"""The post-grad graph behind a compiled function, had without compiling it again.

A `CompiledFxGraph` does not keep its FX graph. All that it has, also in Inductor's caches, is the
printed form. `graph_of` is the one place that reads it, and all else works on the FX graph:
it can be run eagerly in place of the wrapper, and compared with a cached one.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import contextvars
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch._dynamo.compiled_autograd import extract_bw_module
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._dtype_abbrs import dtype_abbrs

from ..base.errors import ignoring
from ..base.skips import Reason, Skip
from ..graphs.call import run_graph
from ..graphs.graph import graphs_of
from ..trace import ops

# The outermost class is named after the traced function, which may be `<lambda>`.
_CLASS_NAME = re.compile(r"\A\s*class [^(]*")
_GLOBALS = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
_EXAMPLES = {short: SimpleNamespace(dtype=dtype) for dtype, short in dtype_abbrs.items()}
# Whether Inductor pads a matmul is decided by timing it, and so differs between fresh compilations.
_LAYOUT = ops.names(
    "constant_pad_nd cat full slice expand reshape view permute clone sym_size sym_stride sym_numel"
)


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


def difference(cached: fx.GraphModule, fresh: fx.GraphModule) -> str | None:
    """Names an op that the graphs do not have equally often, by its constants or by its dtype."""
    nodes = [list(_op_nodes(module)) for module in (cached, fresh)]
    old, new = (Counter(map(_call, own)) for own in nodes)
    parts = [f"has {call}" for call in old - new][:1] + [f"lacks {call}" for call in new - old][:1]
    # A node that a pass has added may have no example value, so both sides must show a dtype.
    was, now = (Counter(filter(None, map(_typed_op, own))) for own in nodes)
    wanted = dict((now - was).keys())
    dtypes = (f"has {op} in {dtype}, not {wanted[op]}" for op, dtype in was - now if op in wanted)
    return " and ".join(parts) or next(dtypes, None)


def difference_of_all(cached: Sequence[str], compiled: Any) -> str | None:
    """How the first of these printed graphs differs from that of `compiled`, if they all do."""
    own = compiled.inductor_post_grad_graph_str
    with ignoring(Skip):
        if cached and own not in cached:
            found = [difference(graph_of(text, {}), graph_of(own, {})) for text in cached]
            return found[0] if all(found) else None
    return None


def _op_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in (node for graph in graphs_of(module).values() for node in graph.nodes):
        op = node.target
        computes = isinstance(op, torch._ops.OpOverload) and ops.base_name(op) not in _LAYOUT
        if computes or isinstance(op, torch._ops.HigherOrderOperator):
            yield node


def _call(node: fx.Node) -> str:
    numbers = (repr(v) for v in (*node.args, *node.kwargs.values()) if type(v) in (int, float))
    return f"{node.target}({', '.join(numbers)})"


def _typed_op(node: fx.Node) -> tuple[Any, str] | None:
    dtype = getattr(node.meta.get("val"), "dtype", None)
    return (node.target, dtype_abbrs[dtype]) if dtype else None


_is_eager = contextvars.ContextVar("acccheck_eager", default=False)
is_eager = _is_eager.get


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Inside, each post-grad graph runs in place of its wrapper, and no kernel is launched.

    AOTAutograd's own runtime code is still around it.
    """
    token = _is_eager.set(True)
    try:
        yield
    finally:
        _is_eager.reset(token)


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
