"""One call of a graph, kept so that any stage of the compiler can be run eagerly on it."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import _disable_current_modes

from ..base import copies
from ..base.comparing import is_equal
from ..base.copies import bytes_to_copy, has_memory
from ..base.isolation import stop_if_abandoned, unobserved
from ..base.skips import Reason, Skip
from ..reference import eager
from ..trace.graph_recorder import Run, active_recorder, bytes_of, record
from ..trace.graph_trace import GRADIENT, INPUT, OUTPUT, Origin, labelled, sharing_storage
from ..trace.plain_ops import CONTROL
from ..trace.recorder import PrivateDraws
from ..trace.subclasses import Shell, flattened, rebuilt, shell_of

BASE = "base of "  # before a label: the tensor of which that value is a view

# Up to here all storages are copied whole, which keeps offsets and shows a write to a parameter.
_COPY_ALL_BYTES = 32 << 20
# A run that needs more is recorded on fake tensors, and then computed a few ops at a time.
_REAL_RUN_BYTES = 64 << 20


@dataclass(frozen=True)
class GraphCall:
    """The inputs and modes of one call of a compiled graph, captured before the call ran.

    The whole-graph check runs several functions on the same call: Dynamo's graph, then the graph
    after each compiler stage. Each run gets fresh copies of the inputs, with the aliasing and the
    autograd history that the caller's had. Large parameters are shared with the caller ("borrowed")
    for as long as nothing writes to them.
    """

    # As they were before the call, with subclasses taken apart. They are never written to.
    arguments: dict[str, Any]
    borrowed: frozenset[str] = frozenset()  # those that share the caller's memory
    leaves: frozenset[str] = frozenset()  # require grad, and have no history
    interior: frozenset[str] = frozenset()  # require grad, and have one
    written: frozenset[str] = frozenset()  # by the graph, once that is known
    keeps_offsets: bool = False  # whether the copies are of whole storages
    grad_enabled: bool = False
    autocast: dict[str, torch.dtype] = field(default_factory=dict)  # by device type
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    # For a backward pass: the gradient that arrives at each label.
    tangents: dict[str, Tensor] = field(default_factory=dict)
    max_bytes: int = 4 << 30  # for each run
    custom_ops: bool = False  # whether runs may perform them
    # The graph's own inputs, if any is a subclass. `leaves` and `interior` go by these names.
    shells: dict[str, Shell | None] = field(default_factory=dict)
    backward_autocast: dict[str, torch.dtype] = field(default_factory=dict)
    # Borrowed inputs that the graph overwrites, since there was no room to copy them.
    lost: frozenset[str] = frozenset()

    @classmethod
    def capture(cls, live: Mapping[str, Any], max_bytes: int, *, whole: bool = False) -> GraphCall:
        """Copies the arguments and notes the modes, on the caller's thread.

        `whole` is for a graph that reads beyond its arguments' own elements.
        """
        grads = {k for k, v in live.items() if isinstance(v, Tensor) and v.requires_grad}
        leaves = frozenset(name for name in grads if live[name].is_leaf)
        with unobserved():
            shells, flat = {name: shell_of(value) for name, value in live.items()}, flattened(live)
            if others := [value for value in flat.values() if not _is_plain(value)]:
                raise Skip(Reason.GRAPH_INPUT, type(others[0]).__name__)
            tensors = {k: _plain(v) for k, v in flat.items() if isinstance(v, Tensor)}
        parameters = flattened({k: v for k, v in live.items() if isinstance(v, torch.nn.Parameter)})
        is_small = bytes_of(tensors.values()) <= min(_COPY_ALL_BYTES, max_bytes / 4)
        borrowed = frozenset() if is_small else _borrowable(tensors, parameters.keys(), max_bytes)
        with unobserved():
            aliases = {name: _alias(tensors[name]) for name in borrowed}
        call = cls(
            flat | tensors | aliases,
            borrowed,
            shells=shells if any(shells.values()) else {},
            leaves=leaves,
            interior=frozenset(grads - leaves),
            keeps_offsets=whole or is_small,
            grad_enabled=torch.is_grad_enabled(),
            autocast=autocast_now(value.device for value in tensors.values()),
            max_bytes=max_bytes,
        )
        return call._with_copies(tensors.keys() - borrowed)

    @property
    def devices(self) -> set[torch.device]:
        return {value.device for value in self.arguments.values() if isinstance(value, Tensor)}

    @property
    def names(self) -> Collection[str]:
        """Of the graph's inputs, in order."""
        return self.shells or self.arguments

    @property
    def values(self) -> dict[str, Any]:
        """The arguments of the traces of this call."""
        return self.arguments | flattened({_tangent_name(k): v for k, v in self.tangents.items()})

    def writing(self, written: frozenset[str], wanted: Iterable[Set[str]] = ()) -> GraphCall:
        """For a graph that writes to these inputs, which must then be copies.

        If they do not all fit, those are copied that the first of the `wanted` groups need.
        """
        needed = copied = written & self.borrowed
        if 2 * self._size_of(needed) > self.max_bytes:
            chosen: frozenset[str] = frozenset()
            for group in wanted:
                if 2 * self._size_of(more := chosen | (needed & group)) <= self.max_bytes:
                    chosen = more
            copied = chosen or needed
        call = self._with_copies(copied) if copied else self
        return replace(call, written=written, borrowed=self.borrowed - copied, lost=needed - copied)

    def with_tangents(self, tangents: Mapping[str, Tensor]) -> GraphCall:
        """For a backward pass. Large tangents are not copied, since it only reads them."""
        with unobserved():
            is_small = bytes_of(flattened(tangents).values()) <= self.max_bytes / 4
            own = {k: v.clone() if is_small else v for k, v in tangents.items()}
        return replace(self, tangents=own)

    def merged(self, values: Mapping[str, Any]) -> list[list[str]]:
        """The groups of inputs that AOTAutograd takes as views of one base."""
        return [
            names
            for names in sharing_storage({k: values[k] for k in self.arguments if k in self.names})
            if not self.written.isdisjoint(names)
            and self.leaves.isdisjoint(names)
            and len({values[name].dtype for name in names}) == 1
        ]

    def trace(self, function: Callable[..., Any]) -> Run:
        """As `run`, but on fake tensors if those will do and a real run would take much memory."""
        try:
            return replace(self, max_bytes=min(self.max_bytes, _REAL_RUN_BYTES)).run(function)
        except Skip as skip:
            if skip.reason.kind is not Reason.GRAPH_MEMORY:
                raise
        fake = self.run(function, fake=True)
        return self.run(function) if fake.error else fake

    def run(self, function: Callable[..., Any], *, fake: bool = False) -> Run:
        """Calls `function` as the graph was called, and its backward if there are tangents."""
        shells = {label: shell_of(tangent) for label, tangent in self.tangents.items()}

        def observe(values: dict[str, Any]) -> dict[str, Any]:
            with self.modes():
                roots, inputs = self.with_history(values)
                seen = labelled(function(*inputs.values()), inputs)
            tangents = {k: rebuilt(_tangent_name(k), shell, values) for k, shell in shells.items()}
            return seen | self._gradients(seen, tangents, roots)

        run = record(
            observe,
            self.values,
            borrowed=self.borrowed,
            max_bytes=self.max_bytes,
            custom_ops=self.custom_ops,
            stand_ins=True,
            fake=fake,
        )
        if fake:
            return run
        # The run's own copy of an input that it left alone would only double ours. The values
        # are compared too, since an op may write without declaring it.
        kept = {
            label: self.arguments[name]
            for name in self.arguments.keys() - run.trace.written - self.borrowed
            if run.trace.outputs.get(label := INPUT + name) == name
            and is_equal(run.outcome.values[label], self.arguments[name])
        }
        return replace(run, outcome=replace(run.outcome, values=run.outcome.values | kept))

    def perform(
        self, compiled: Callable[..., Any], *, copied: Collection[str], any_backward: bool = False
    ) -> dict[str, Any]:
        """Calls code that we have compiled for real, and gives the labelled values.

        It gets copies of the `copied` inputs. With `any_backward`, its backward runs on random
        tangents.
        """
        roots, inputs = self.with_history(self._with_copies(copied).arguments)
        with self.modes(), PrivateDraws():
            seen = labelled(compiled(*inputs.values()), inputs)
        tangents = _made_up_tangents(seen) if any_backward else self.tangents
        return seen | self._gradients(seen, tangents, roots)

    def with_history(self, values: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The leaves that gradients reach, and inputs that autograd sees as it saw the caller's."""
        fresh = {
            name: values[name].detach() if isinstance(value, Tensor) else value
            for name, value in self.arguments.items()
        }
        inputs = {name: rebuilt(name, self.shells.get(name), fresh) for name in self.names}
        wanted = self.leaves | self.interior
        roots = {name: inputs[name].requires_grad_() for name in inputs if name in wanted}
        with torch.enable_grad():
            interior = {name: Interior.apply(roots[name]) for name in self.interior}
            for names in self.merged(values):
                interior |= _views_of_one_base({n: values[n] for n in names}, self.interior)
        return roots, inputs | interior

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """The grad mode, autocast and default dtype of the caller's forward, on this thread.

        The default dtype is the whole process's, so it is touched only if the program has switched
        it. Lightning's true half precision does that around each forward, and not the backward.
        """
        with autocast(self.autocast), contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            if self.default_dtype != (current := torch.get_default_dtype()):
                stack.callback(torch.set_default_dtype, current)
                torch.set_default_dtype(self.default_dtype)
            yield

    def _gradients(
        self, seen: Mapping[str, Any], tangents: Mapping[str, Tensor], roots: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Runs the backward from the labelled values that have tangents, if any has."""
        if not tangents:
            return {}
        ends, arriving = [], []
        for label, tangent in tangents.items():
            end = seen[label.removeprefix(BASE)]
            if label.startswith(BASE) and end._base is not None:
                end = end._base
            if end.shape != tangent.shape:
                raise Skip(Reason.GRADIENTS, f"the {label} has another shape in eager")
            if end.requires_grad:
                ends.append(end)
                arriving.append(tangent)
        found: Any = [None] * len(roots)
        if ends:
            with autocast(self.backward_autocast):
                found = torch.autograd.grad(ends, list(roots.values()), arriving, allow_unused=True)
        return {
            GRADIENT + name: torch.zeros_like(root) if gradient is None else gradient
            for (name, root), gradient in zip(roots.items(), found, strict=True)
        }

    def _size_of(self, names: Collection[str]) -> int:
        tensors = [self.arguments[name] for name in names]
        return bytes_of(tensors) if self.keeps_offsets else bytes_to_copy(tensors)

    def _with_copies(self, names: Collection[str]) -> GraphCall:
        # Each run takes a second copy, to write to.
        if 2 * (size := self._size_of(names)) > self.max_bytes:
            raise Skip(Reason.GRAPH_MEMORY)
        with unobserved():
            tensors = [self.arguments[name] for name in names]
            own = copies.copy_values(tensors, margin=None if self.keeps_offsets else 0)
        arguments = self.arguments | dict(zip(names, own, strict=True))
        return replace(self, arguments=arguments, max_bytes=self.max_bytes - size)


def autocast_now(devices: Iterable[torch.device]) -> dict[str, torch.dtype]:
    """The dtype of this thread's autocast, for each type of device on which it is enabled."""
    places = {"cpu", *(device.type for device in devices)} - {"meta"}
    return {p: torch.get_autocast_dtype(p) for p in places if torch.is_autocast_enabled(p)}


@contextlib.contextmanager
def autocast(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Turns on what `autocast_now` gave, and neither uses nor clears torch's cache of casts."""
    with contextlib.ExitStack() as stack:
        for place, dtype in dtypes.items():
            stack.callback(torch.set_autocast_enabled, place, torch.is_autocast_enabled(place))
            torch.set_autocast_enabled(place, True)
            stack.callback(torch.set_autocast_dtype, place, torch.get_autocast_dtype(place))
            torch.set_autocast_dtype(place, dtype)
        # A thread that leaves its outermost block clears the caller's cache of casts.
        torch.autocast_increment_nesting()
        stack.callback(torch.autocast_decrement_nesting)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


class Interior(torch.autograd.Function):
    """The same memory, as a tensor that is neither a leaf nor a view, and so may be written to."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)  # a missing gradient stays None
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _views_of_one_base(tensors: Mapping[str, Tensor], tracked: frozenset[str]) -> dict[str, Tensor]:
    base = copies.whole_storage(next(iter(tensors.values())).detach()).detach()
    if not tracked.isdisjoint(tensors):
        base = Interior.apply(base.requires_grad_())
    return {name: copies.same_view(base, tensor) for name, tensor in tensors.items()}


def random_tangents(ends: Sequence[Tensor]) -> list[Tensor]:
    """Random, but the same in every run. With ones, a softmax's gradient would be only noise."""
    with _disable_current_modes():
        generator = torch.Generator().manual_seed(0)
        drawn = (torch.randn(end.shape, generator=generator, device="cpu") for end in ends)
        return [noise.to(end.device, end.dtype) for noise, end in zip(drawn, ends, strict=True)]


def _made_up_tangents(values: Mapping[str, Any]) -> dict[str, Tensor]:
    """Random ones, for each of these labelled outputs that requires a gradient."""
    outputs = {k: v for k, v in values.items() if k.startswith(OUTPUT)}
    ends = {k: v for k, v in outputs.items() if isinstance(v, Tensor) and v.requires_grad}
    return dict(zip(ends, random_tangents(list(ends.values())), strict=True))


def _tangent_name(label: str) -> str:
    return "tangent_" + label.replace(" ", "_")


def _is_plain(value: Any) -> bool:
    if not isinstance(value, Tensor):
        # A graph only reads a device mesh, a placement or a process group.
        shared = type(value).__module__.startswith(("torch.distributed.", "torch._C._distributed"))
        return value is None or isinstance(value, (int, float)) or shared
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    is_special = value.is_nested or value.is_quantized or value.is_meta or value.is_mkldnn
    return not (is_special or torch._C._functorch.is_functorch_wrapped_tensor(value))


def _plain(tensor: Tensor) -> Tensor:
    """Dynamo has traced through a subclass's `__torch_function__`, so its graph needs none."""
    return tensor if type(tensor) is Tensor else tensor.detach().as_subclass(Tensor)


def _borrowable(
    tensors: Mapping[str, Tensor], parameters: Set[str], max_bytes: int
) -> frozenset[str]:
    """None of a small call; the parameters of a large one; and all, if the rest are large too."""
    if bytes_to_copy([*tensors.values()]) <= min(_COPY_ALL_BYTES, max_bytes / 4):
        return frozenset()
    others = [tensor for name, tensor in tensors.items() if name not in parameters]
    is_large = bytes_to_copy(others) > max_bytes / 4
    names = {k for k, v in tensors.items() if (is_large or k in parameters) and has_memory(v)}
    mixed = [group for group in sharing_storage(tensors) if not names.issuperset(group)]
    return frozenset(names.difference(*mixed))


def _alias(tensor: Tensor) -> Tensor:
    """The same memory, with no hooks, history or version counter in common."""
    return copies.tensor_on(
        tensor, offset=int(tensor.storage_offset()), **copies.description(tensor)
    )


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
        recorder.origin = replace(origin, backward=True) if self._backward else origin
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
