"""Dynamo's graph and the placement of its inputs, as they were before the compiler ran.

`origin` gives the user's line of code behind a node, of this graph or of one made from it.
"""

from __future__ import annotations

import copy
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_leaves

from ..base.copies import description, has_memory, span, tensor_on
from ..base.skips import Reason, Skip
from ..base.sources import shorten
from ..trace.graph_recorder import active_recorder
from ..trace.graph_trace import OUTPUT, Origin
from ..trace.ops import names as words
from .call import CLONED, ORIGIN, GraphCall, run_graph

_FRAME = re.compile(r'File "(.*)", line (\d+)(?:, in .*)?(?:\n(?!\s*File ")[ \t]*(.*))?')
_TORCH = os.path.dirname(torch.__file__) + os.sep
# What says where a node came from, or steers a pass. The rest holds the real compilation's
# fake tensors, and through them its guards.
_KEPT_META = ("stack_trace", "source_fn_stack", "nn_module_stack", "custom", ORIGIN, CLONED)
# Functions and methods that see or change where a tensor lies in its storage.
_BEYOND_A_VIEW = words(
    "as_strided as_strided_ as_strided_copy as_strided_scatter storage untyped_storage set set_ "
    "storage_offset sym_storage_offset resize resize_ resize_as resize_as_ resize_storage_bytes_"
)
_DROPOUTS = words(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout"
)
# Functions of these packages have no state. Torch itself puts those of einops in its graphs.
_STATELESS = words("torch torchao einops numpy builtins _operator operator math acccheck")


@dataclass(frozen=True)
class GraphCopy:
    """Dynamo's graph as it was given to Inductor, which is what eager is to the whole-graph check.

    Tensors that the graph held as attributes become inputs, so that a run can be given copies of
    everything that it may write to. Each node is labelled with its name and the user's line.
    """

    module: fx.GraphModule  # takes the graph's arguments, then `held`
    names: tuple[str, ...]  # of all these
    held: tuple[Tensor, ...]  # the tensors that were attributes of the graph
    reads_beyond_views: bool  # as `as_strided` does, so that copies must be of whole storages
    user_function: str | None = None  # the first that Dynamo did not look into
    # Compiled autograd passes a list. By the position of such an argument: the items that are used.
    lists: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # If it is compiled autograd's: AOTAutograd's numbers for the graphs whose backward is inside.
    inlined: frozenset[int] = frozenset()

    @classmethod
    def of(cls, module: fx.GraphModule) -> GraphCopy:
        if not isinstance(module, fx.GraphModule):
            raise Skip(Reason.GRAPH_INPUT, "a list of inputs")
        own = copy_graph(module)
        lists = _unpack_lists(own, module)
        held = _lift_tensors(own)
        graphs = graphs_of(own)
        for prefix, graph in graphs.items():
            for node in graph.nodes:
                name = f"{prefix}.{node.name}" if prefix else node.name
                node.meta[ORIGIN] = Origin(name, shorten(origin(node).source) or None)
        nodes = [n for graph in graphs.values() for n in graph.nodes if n.op.startswith("call")]
        names = tuple(node.name for node in own.graph.find_nodes(op="placeholder"))
        beyond = any(_called_name(node) in _BEYOND_A_VIEW for node in nodes)
        user_function = next(filter(None, map(_user_function, nodes)), None)
        # After a graph break, these names are all that tells compiled autograd's graph.
        marks = (re.match(r"aot(\d+)_", node.name) for node in nodes)
        inlined = frozenset(int(mark[1]) for mark in marks if mark)
        return cls(own, names, held, beyond, user_function, lists, inlined)

    @property
    def returned_dropouts(self) -> set[str]:
        """The labels of the outputs that are a dropout's result, or a method's view of one."""
        labels = set()
        for at, node in enumerate(tree_leaves(self.module.graph.output_node().args)):
            while isinstance(node, fx.Node) and node.op == "call_method":
                node = node.args[0]
            if isinstance(node, fx.Node) and _called_name(node) in _DROPOUTS:
                labels.add(f"{OUTPUT}{at}")
        return labels

    def user_code(self, place: Origin) -> UserCode:
        """The user's line and module behind a step of any stage."""
        nodes = (node for graph in graphs_of(self.module).values() for node in graph.nodes)
        return next((origin(n) for n in nodes if n.meta[ORIGIN].node == place.node), UserCode())

    def unpacked(self, args: Sequence[Any]) -> Sequence[Any]:
        """The caller's arguments, with each list replaced by the items that the graph uses."""
        if not self.lists:
            return args
        return [
            item
            for at, arg in enumerate(args)
            for item in ([arg[index] for index in self.lists[at]] if at in self.lists else [arg])
        ]

    def bind(self, args: Sequence[Any]) -> dict[str, Any]:
        args = self.unpacked(args)
        if len(args) + len(self.held) != len(self.names):
            raise Skip(Reason.GRAPH_INPUT, "nested arguments")
        return dict(zip(self.names, (*args, *self.held), strict=True))

    def __call__(self, *values: Any) -> Any:
        """Runs the graph eagerly. The user's own Python runs again only where custom ops may."""
        recorder = active_recorder()
        if self.user_function and recorder and not recorder.custom_ops:
            raise Skip(Reason.GRAPH_EFFECTS, f"{self.user_function}, under allow_in_graph")
        return run_graph(self.module, *values)


def copy_graph(module: fx.GraphModule) -> fx.GraphModule:
    """With its subgraphs, and without copying a tensor or generating code."""
    graph, attributes = fx.Graph(), {}
    copies: dict[fx.Node, fx.Node] = {}
    todo = list(reversed(module.graph.nodes))
    while todo:
        # Between two passes, a node may come before those that it reads.
        if (node := todo.pop()) in copies:
            continue
        if later := [read for read in node.all_input_nodes if read not in copies]:
            todo += [node, *later]
            continue
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        if node.op in ("get_attr", "call_module"):
            value = operator.attrgetter(node.target)(module)
            is_graph = isinstance(value, fx.GraphModule)
            attributes[node.target] = copy_graph(value) if is_graph else value
    return _LazyGraphModule(attributes, graph)


def graphs_of(module: fx.GraphModule) -> dict[str, fx.Graph]:
    """The graph and its subgraphs, by the attribute that holds each."""
    return {k: v.graph for k, v in module.named_modules() if isinstance(v, fx.GraphModule)}


def _called_name(node: fx.Node) -> str:
    """The name of the node's function, method or op, without an overload."""
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _user_function(node: fx.Node) -> str | None:
    """Dynamo calls an `allow_in_graph` function unread. It may count its calls, or use `random`."""
    if node.op != "call_function":
        return None
    function = node.target
    name = getattr(function, "__name__", type(function).__name__)
    package = (getattr(function, "__module__", None) or "torch").partition(".")[0]
    if name.startswith("trampoline_autograd"):  # Dynamo's way to call such an autograd.Function
        return "an autograd.Function"
    return name if package not in _STATELESS else None


def _unpack_lists(own: fx.GraphModule, original: fx.GraphModule) -> dict[int, tuple[int, ...]]:
    """Gives the copy an input for each item that the graph takes out of a list."""
    lists, graph = {}, own.graph
    pairs = zip(*(m.graph.find_nodes(op="placeholder") for m in (own, original)), strict=True)
    for at, (node, given) in enumerate(pairs):
        if not isinstance(given.meta.get("example_value"), list):
            continue
        users = list(node.users)
        if any(user.target is not operator.getitem for user in users):
            raise Skip(Reason.GRAPH_INPUT, "a list of inputs")
        lists[at] = tuple(user.args[1] for user in users)
        for user in users:
            with graph.inserting_before(node):
                item = graph.placeholder(f"{node.name}{user.args[1]}")
            item.target = item.name
            user.replace_all_uses_with(item)
            graph.erase_node(user)
        graph.erase_node(node)
    return lists  # type: ignore[return-value]


def _lift_tensors(module: fx.GraphModule) -> tuple[Tensor, ...]:
    """Makes inputs of the tensors that the graph holds, so that a run can be given copies."""
    graph = module.graph
    lifted: dict[int, tuple[fx.Node, Tensor]] = {}
    last = next(reversed(graph.find_nodes(op="placeholder")), None)

    def input_for(tensor: Tensor, path: str) -> fx.Node:
        nonlocal last
        if id(tensor) not in lifted:
            with graph.inserting_after(last) if last else graph.inserting_before(None):
                last = graph.placeholder("held_" + path.replace(".", "_"))
            last.target = last.name
            lifted[id(tensor)] = last, tensor
        return lifted[id(tensor)][0]

    for node in [*graph.find_nodes(op="get_attr"), *graph.find_nodes(op="call_module")]:
        value = operator.attrgetter(node.target)(module)
        if isinstance(value, Tensor):
            node.replace_all_uses_with(input_for(value, node.target))
            graph.erase_node(node)
        elif node.op == "call_module":
            state = dict(value.named_parameters()) | dict(value.named_buffers())
            inputs = {key: input_for(item, f"{node.target}.{key}") for key, item in state.items()}
            with graph.inserting_before(node):
                call = graph.call_function(
                    _stateless(value, state), (inputs, node.args, node.kwargs)
                )
            call.meta = node.meta
            node.replace_all_uses_with(call)
            graph.erase_node(node)
    for name in [*module._parameters, *module._buffers]:
        delattr(module, name)
    # fx's own `delete_all_unused_submodules` would also delete the subgraphs of a subgraph.
    used = {node.target.partition(".")[0] for node in graph.find_nodes(op="get_attr")}
    for name in module._modules.keys() - used:
        delattr(module, name)
    return tuple(tensor for _, tensor in lifted.values())


def _stateless(module: torch.nn.Module, state: dict[str, Tensor]) -> Callable[..., Any]:
    if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules()):
        raise Skip(Reason.GRAPH_EFFECTS, "a module with hooks")
    own = copy.deepcopy(module, {id(tensor): tensor for tensor in state.values()})

    def call_module(state: Any, args: Any, kwargs: Any) -> Any:
        return torch.func.functional_call(own, dict(state), tuple(args), dict(kwargs))

    return call_module


class InputPlacement:
    """Which inputs shared a storage at the real compilation, and at what offsets.

    AOTAutograd compiles differently for inputs that overlap. To repeat its compilation we must
    place the inputs as they were then, and a call that places them otherwise may itself be the bug.
    """

    def __init__(self, examples: Mapping[str, Any], *, static: bool, by_offset: bool) -> None:
        """`static` says that no size is symbolic; `by_offset`, that the graph can see offsets."""
        self._storages = _storages(examples)
        sharers = Counter(self._storages.values())
        self._offsets = {
            name: offset
            for name, storage in self._storages.items()
            if static
            and (by_offset or sharers[storage] > 1)
            and isinstance(offset := examples[name].storage_offset(), int)
        }

    def differs(self, call: GraphCall) -> bool:
        """Whether this call has inputs that newly share a storage, or lie at another offset."""
        now = _storages(call.arguments)
        pairs = {(now[name], self._storages.get(name, name)) for name in now}
        return len(pairs) > len(set(now.values())) or any(
            call.arguments[name].storage_offset() != offset
            for name, offset in self._offsets.items()
            if call.keeps_offsets
        )

    def stand_ins(self, call: GraphCall) -> dict[str, Any]:
        """Arguments to trace with: this call's sizes, placed as at the compilation, and no data."""
        groups: dict[object, list[str]] = {}
        for name in _storages(call.arguments):
            groups.setdefault(self._storages.get(name, name), []).append(name)
        values = dict(call.arguments)
        offsets = self._offsets if call.keeps_offsets else {}
        for names in groups.values():
            values |= _placed({name: values[name] for name in names}, offsets)
        return values


def _storages(values: Mapping[str, Any]) -> dict[str, int]:
    return {name: v.untyped_storage()._cdata for name, v in values.items() if has_memory(v)}


def _placed(tensors: Mapping[str, Tensor], offsets: Mapping[str, int]) -> dict[str, Tensor]:
    starts = {name: offsets.get(name, int(v.storage_offset())) for name, v in tensors.items()}
    size = max(
        max(v.untyped_storage().nbytes(), starts[name] * v.element_size() + span(v)[1] - span(v)[0])
        for name, v in tensors.items()
    )
    memory = torch.empty(size, dtype=torch.uint8, device=next(iter(tensors.values())).device)
    return {k: tensor_on(memory, offset=starts[k], **description(v)) for k, v in tensors.items()}


class UserCode(NamedTuple):
    """Where a node came from. A field is empty if Dynamo did not record it."""

    source: str = ""  # file:line
    code: str = ""  # the text of that line
    module: str = ""  # such as "self.layers.0 (Linear)"


def origin(node: fx.Node) -> UserCode:
    source, code = _innermost(node.meta.get("stack_trace") or "")
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return UserCode(source, code, _module(*list(stack.values())[-1]) if stack else "")


@lru_cache(maxsize=1024)
def _innermost(trace: str) -> tuple[str, str]:
    """The innermost frame outside torch; inside it, if torch's own module was compiled."""
    frames = _FRAME.findall(trace)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    if not frames:
        return "", ""
    file, line, code = frames[-1]
    return f"{file}:{line}", code.strip()


def module_path(text: str) -> str:
    """From `UserCode.module`, the name that `named_modules` gives; empty for the model itself."""
    return re.sub(r"^(self\b|fn\b|args\[0])\.?(_orig_mod\.?)?", "", text.rpartition(" (")[0])


def _module(path: str, kind: type | str) -> str:
    path = re.sub(r"\._modules\['(.*?)'\]", r".\1", path)
    path = re.sub(r"^[LG]\['(.*?)'\]", r"\1", path)
    # Dynamo calls one of torch's own modules, such as a Sequential, from a function of its own.
    path = re.sub(r"^fn\.__self__\b", "self", path)
    return f"{path} ({getattr(kind, '__name__', kind)})"
