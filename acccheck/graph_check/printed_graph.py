"""Writes Dynamo's graph as Python, which `acccheck minimize` can run and shrink."""

from __future__ import annotations

import ast
import inspect
import operator
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._library.custom_ops import OPDEFS
from torch.fx.graph import magic_methods
from torch.fx.node import _get_qualified_name

from ..base.sources import Extension, owner_of
from ..dumps.graph_dump import TRITON_IMPORT, TRITON_LAUNCH
from ..graphs.graph import origin
from ..plan import Op
from ..plan.slicing import statement
from ..trace import printer
from ..trace.printer import Unprintable

# Keywords that Dynamo adds to control flow by itself, and refuses to be given.
_DERIVED = ("mutated_arg_indices",)
_MODULES = ("torch", "math", "operator")
# Dynamo writes `x.data = y` as `set_`, followed by a call of this.
_AFTER_SETTING_DATA = "_lower_version_count_by_1"
_AUTOGRAD_FUNCTION = """\
class {name}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        outputs, ctx.kept = {forward}(*inputs)
        return outputs

    @staticmethod
    def backward(ctx, *gradients):
        return {backward}(*gradients, *ctx.kept)"""
# Higher-order ops that Dynamo writes and cannot trace again. Each stand-in takes the op's
# arguments, and makes the call from which Dynamo had made the op.
_STAND_INS = {
    "scan": """\
def run_scan(body, init, xs, fixed):
    def step(carry, x):
        results = body(*carry, *x, *fixed)
        return list(results[: len(init)]), list(results[len(init) :])

    carry, stacked = torch._higher_order_ops.scan(step, init, xs)
    return *carry, *stacked""",
    "register_hook": """\
def run_register_hook(tensor, hook, *fixed):
    tensor.register_hook(lambda gradient: hook(gradient, *fixed))
    return tensor""",
    "flex_attention": """\
def run_flex_attention(q, k, v, score, mask, scale, options, score_inputs, mask_inputs):
    blocks = (*mask[:-1], lambda b, h, i, j: mask[-1](b, h, i, j, *mask_inputs))
    scores = lambda s, b, h, i, j: score(s, b, h, i, j, *score_inputs)
    return torch.ops.higher_order.flex_attention(q, k, v, scores, blocks, scale, options)""",
}


class PrintedGraph:
    """Dynamo's graph as lines of Python, which eager can run and Dynamo can trace again.

    Where Dynamo has put an op of its own in place of `checkpoint`, `.data`, an `autograd.Function`
    or a Triton launch, the line is the one that a user would write. `definitions` has the top-level
    statements that the lines need, each after those that it needs itself: subgraphs, the source of
    Triton kernels, and imports. `callees` has the custom ops and functions that are not torch's.

    Raises `Unprintable` if the graph holds something that no script could name.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.definitions: dict[str, None] = {}
        self.callees: dict[Extension, None] = {}
        self._subgraphs: dict[fx.GraphModule, str] = {}
        self.ops = tuple(self._ops(module))
        self.outputs = tuple(node.name for node in module.graph.output_node().all_input_nodes)

    def _ops(self, module: fx.GraphModule) -> Iterator[Op]:
        for node in module.graph.nodes:
            if node.op.startswith("call") and _name(node) != _AFTER_SETTING_DATA:
                uses = tuple(used.name for used in node.all_input_nodes if used.op != "get_attr")
                yield Op(node.name, self._call(node), _name(node), uses, *origin(node))

    def _call(self, node: fx.Node) -> str:
        target: Any = node.target
        name, args = _name(node), node.args
        texts = [self._literal(argument) for argument in args]
        kwargs: Any = {key: value for key, value in node.kwargs.items() if key not in _DERIVED}
        if node.op == "call_method":
            return printer.call(f"{texts[0]}.{target}", args[1:], kwargs, self._special)
        if target is operator.getitem or target is operator.setitem:
            place = f"{texts[0]}[{self._subscript(args[1])}]"
            return place if target is operator.getitem else f"{place} = {texts[2]}"
        if target is getattr and str(args[1]).isidentifier():
            return f"{texts[0]}.{args[1]}"
        if getattr(target, "__module__", "") == "_operator" and name in magic_methods:
            return magic_methods[name].format(*(f"({text})" for text in texts))
        if name == "_get_data_attr":
            return f"{texts[0]}.data"
        if any(_name(user) == _AFTER_SETTING_DATA for user in node.users):
            return f"{texts[0]}.data = {texts[1]}"
        if name == TRITON_LAUNCH:
            return self._launch(**kwargs)
        if name == "autograd_function_apply":
            function = texts[0].capitalize()
            source = _AUTOGRAD_FUNCTION.format(name=function, forward=texts[0], backward=texts[1])
            self.definitions[source] = None
            return f"{function}.apply({', '.join(texts[2:])})"
        if name == "invoke_subgraph":
            region = f"{texts[0]}region"
            self.definitions[f"{region} = torch.compiler.nested_compile_region({texts[0]})"] = None
            return f"{region}({', '.join(texts[2:])})"
        return printer.call(self._function(target), args, kwargs, self._special)

    def _function(self, target: Any) -> str:
        if not (name := getattr(target, "__name__", None)):
            raise Unprintable(f"a call of {type(target).__name__}")
        if name in _STAND_INS and isinstance(target, torch._ops.HigherOrderOperator):
            self.definitions[_STAND_INS[name]] = None
            return f"run_{name}"
        if name == "tag_activation_checkpoint":
            return "torch.utils.checkpoint.checkpoint"
        for prefix, module in (("torch", torch), ("torch.nn.functional", torch.nn.functional)):
            if vars(module).get(name) is target:
                return f"{prefix}.{name}"
        if inspect.isfunction(target) and (owner := owner_of(target)):
            if inspect.unwrap(target).__globals__.get(name) is not target:
                raise Unprintable(f"a call of the local function {name}")
            self.callees[Extension(f"the function {name}", owner, is_called=True)] = None
            return f"{owner.import_name}.{name}"
        qualified = _get_qualified_name(target).removeprefix("_")
        root, *path = qualified.split(".")
        if root == "builtins" or not path:
            return qualified.removeprefix("builtins.")
        found = sys.modules[root] if root in _MODULES else None
        for part in path:
            found = getattr(found, part, None)
        if found is None:
            raise Unprintable(f"a call of {qualified}")
        if path[0] == "ops" and (owner := owner_of(OPDEFS.get(op := "::".join(path[1:3])))):
            self.callees[Extension(f"the custom op {op}", owner, is_called=True)] = None
        return qualified

    def _launch(self, kernel_idx: int, constant_args_idx: int, grid: Any, **rest: Any) -> str:
        """An autotuned kernel is launched with its first config."""
        if rest.get("tma_descriptor_metadata"):
            raise Unprintable("a TMA descriptor")
        kernel: Any = kernel_side_table.get_kernel(kernel_idx)
        arguments = kernel_side_table.get_constant_args(constant_args_idx) | rest["kwargs"]
        if hasattr(kernel, "configs"):
            kernel, arguments = kernel.fn, arguments | kernel.configs[0].kwargs
        self._define_for_triton(kernel.fn.__name__, kernel)
        launcher = f"{kernel.fn.__name__}[{self._literal(tuple(grid[0]))}]"
        return printer.call(launcher, (), arguments, self._special)

    def _define_for_triton(self, name: str, value: Any) -> None:
        """Defines a kernel from its source, or a global that a kernel reads."""
        self.definitions[TRITON_IMPORT] = None
        if inspect.ismodule(value):
            source = f"import {value.__name__} as {name}"
        elif inspect.isfunction(value):
            source = f"from {value.__module__} import {value.__name__} as {name}"
        elif hasattr(value, "src"):
            for word in dict.fromkeys(re.findall(r"(?<![.\w])\w+", value.src)):
                is_local = word in value.fn.__code__.co_varnames
                if not is_local and value.fn.__globals__.get(word, value) is not value:
                    self._define_for_triton(word, value.fn.__globals__[word])
            source = "@triton.jit\n" + value.src.rstrip().replace(value.fn.__name__, name, 1)
        elif type(value).__name__ == "constexpr":
            source = f"{name} = triton.language.constexpr({value.value!r})"
        else:
            return  # only a word in a comment can name anything else
        self.definitions[source.removesuffix(f" as {getattr(value, '__name__', '')}")] = None

    def _subgraph(self, node: fx.Node) -> str:
        inner = operator.attrgetter(str(node.target))(node.graph.owning_module)
        if not isinstance(inner, fx.GraphModule):
            raise Unprintable(f"an attribute of type {type(inner).__name__}")
        if inner not in self._subgraphs:
            # Dynamo fails on a global that has the very name that it would give to a subgraph.
            name = re.sub(r"[\W\d_]", "", str(node.target)) + str(len(self._subgraphs))
            self._subgraphs[inner] = name
            parameters = [given.name for given in inner.graph.find_nodes(op="placeholder")]
            body = [ast.unparse(statement(op)) for op in self._ops(inner)]
            body.append(f"return {self._literal(inner.graph.output_node().args[0])}")
            self.definitions[printer.definition(name, parameters, body)] = None
        return self._subgraphs[inner]

    def _subscript(self, index: Any) -> str:
        if isinstance(index, tuple) and len(index) > 1:
            return ", ".join(map(self._subscript, index))
        if not isinstance(index, slice):
            return self._literal(index)
        parts = (index.start, index.stop, index.step)
        return ":".join("" if n is None else self._literal(n) for n in parts).removesuffix(":")

    def _literal(self, value: Any) -> str:
        return printer.literal(value, self._special)

    def _special(self, value: Any) -> str | None:
        """Unlike an ATen op, a Python function may tell a tuple from a list, or take a slice."""
        if isinstance(value, fx.Node):
            return self._subgraph(value) if value.op == "get_attr" else value.name
        if isinstance(value, tuple):
            return f"({''.join(f'{self._literal(item)}, ' for item in value)})"
        if isinstance(value, slice):
            return f"slice{self._literal((value.start, value.stop, value.step))}"
        if isinstance(value, torch.device):
            return repr("cpu") if value.type == "cpu" else "DEVICE"
        if type(value).__module__.startswith("triton.") and hasattr(value, "primitive_bitwidth"):
            return repr(value)  # a dtype
        return "..." if value is Ellipsis else None


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))
