"""The one way to run beside a call of a compiled graph, and beside its backward passes.

The compiled code runs exactly once, on the caller's thread and with the caller's arguments.
Whatever wants to look at the call is a `CallListener`, and each of its steps is guarded.

Running the backward ourselves would compile it early, use up its donated buffers and repeat its
effects. So we find the call's autograd node, and wait for the program to run it.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..base.devices import is_capturing
from ..base.guard import guard, swallowed
from ..base.isolation import unobserved
from ..base.skips import Reason, Skip, SkipReason
from ..graphs.call import BASE, random_tangents
from ..graphs.graph import GraphCopy
from ..session.state import PassContext, Session
from ..trace.graph_trace import GRADIENT, INPUT, labelled
from ..trace.subclasses import flattened, is_wrapper

Values = Mapping[str, Any]  # a call's inputs by name, or its outputs and inputs by label


class InputHistories:
    """Notes where autograd will send the gradient of each input of a call.

    A write to an input changes that, so this is made before the call. It runs no op, so the
    program's dispatch modes see nothing of it.
    """

    def __init__(self, inputs: Values) -> None:
        self._first_number = torch.autograd._get_sequence_nr()
        self._names: list[str] = []
        self._by_edge: dict[Any, str] = {}
        with torch._C.DisableTorchFunction():
            for name, value in inputs.items():
                if isinstance(value, Tensor) and value.requires_grad:
                    maker = value.grad_fn
                    self._names.append(name)
                    self._by_edge[(maker, value.output_nr) if maker else id(value)] = name

    def node_of(self, values: Values) -> tuple[Any, BackwardNode | None]:
        """The autograd node of the call whose labelled values these are, and its description."""
        with torch._C.DisableTorchFunction():
            ends = list(self._ends(values))
        if not ends:
            return None, None
        node = ends[0][0]
        arrivals = {slot: (label, form) for own, slot, label, form in reversed(ends) if own is node}
        names = [self._by_edge.get(_key_of(edge)) for edge in _edges(node)]
        wanted = (at for at, needs in enumerate(node.needs_input_grad) if needs)
        departures = dict(zip(wanted, names, strict=True))
        named = set(names)
        # AOTAutograd cuts off an input that it believes to have no gradient, which eager may deny.
        cut_off = [name for name in self._names if name not in named] if all(names) else []
        is_clear = len(self._by_edge) == len(self._names) and any(names)
        return node, BackwardNode(node._forward_cls, arrivals, departures, cut_off, is_clear)

    def _ends(self, values: Values) -> Iterator[tuple[Any, int, str, dict[str, Any]]]:
        """The compiled function's node, and which of its outputs each label is."""
        for label, value in values.items():
            if not isinstance(value, Tensor) or (maker := value.grad_fn) is None:
                continue
            options: list[Any] = [(maker, value.output_nr, label, value)]
            if (base := value._base) is not None:
                options.append((base.grad_fn, base.output_nr, BASE + label, base))
            elif label.startswith(INPUT) and self._is_new(maker):
                # AOTAutograd copies an input's new value into it, outside its function.
                options += [(*edge, label, value) for edge in maker.next_functions]
            for node, slot, name, tensor in options:
                if self._is_new(node) and _is_compiled(node):
                    form = {"size": tensor.shape, "dtype": tensor.dtype, "device": tensor.device}
                    yield node, slot, name, {} if is_wrapper(tensor) else form
                    break

    def _is_new(self, node: Any) -> bool:
        return node is not None and node._sequence_nr() >= self._first_number


def _is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def _edges(node: Any) -> list[tuple[Any, int]]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _key_of(edge: tuple[Any, int]) -> Any:
    """An edge to a leaf goes by the tensor, which has no node to be known by before the call."""
    is_leaf = isinstance(edge[0], torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]
    return id(edge[0].variable) if is_leaf else edge


@dataclass(frozen=True)
class BackwardNode:
    """Says what the tangents and the gradients of one compiled call's autograd node belong to.

    The node comes to hold this object, so this holds no reference to the node.
    """

    function: Any  # AOTAutograd's `CompiledFunction`
    arrivals: dict[int, tuple[str, dict[str, Any]]]  # by tangent: its label, and its shape and type
    departures: dict[int, str | None]  # for each edge, by its place among the gradients: the input
    cut_off: list[str]  # the inputs that require a gradient and get none
    is_clear: bool  # whether each gradient belongs to one input

    def made_up_tangents(self) -> dict[str, Tensor]:
        """Random ones, for a backward pass that the program does not run through this node."""
        forms = {label: form for label, form in self.arrivals.values() if form}
        ends = [torch.empty(**form) for form in forms.values()]
        return dict(zip(forms, random_tangents(ends), strict=True))


def route_backward(node: Any, around: Callable[..., Any]) -> None:
    """Has each backward pass of an `autograd.Function`'s node go through `around`.

    It is called as `around(method, weakref.ref(node), *args)`, and must call `method(node, *args)`.
    The engine looks the method up on the node itself. Compiled autograd never calls it, whereas it
    would trace a hook, and compile again whenever one came or went.
    """
    name = "apply_boxed" if getattr(node._forward_cls, "boxed_grads_call", False) else "apply"
    setattr(node, name, functools.partial(around, getattr(type(node), name), weakref.ref(node)))


class BackwardPass:
    """One backward pass of a compiled call: its tangents until it runs, and then its gradients."""

    def __init__(self, node: BackwardNode, real: Any, args: Sequence[Any]) -> None:
        self._node, self._real = node, real
        self._tangents = list(args[0] if args and isinstance(args[0], list) else args)
        self.returned: Any = ()
        # Whether the program may run it again, as after `retain_graph=True`.
        self.is_retained: bool = torch._C._autograd._get_current_graph_task_keep_graph()

    def release_tangents(self) -> None:
        """The compiled backward frees each tangent after its last use, unless someone holds it."""
        self._tangents = []

    def tangents(self) -> dict[str, Tensor]:
        """The program's own tensors, by the label of the value that each arrives at."""
        arrivals = self._node.arrivals
        given = {at: t for at, t in enumerate(self._tangents) if t is not None}
        if not self._node.is_clear:
            raise Skip(Reason.GRADIENTS, "inputs share their history")
        if any(
            type(tangent) is not Tensor
            or torch._C._functorch.is_functorch_wrapped_tensor(tangent)
            or torch._C._functorch.is_legacy_batchedtensor(tangent)
            for tangent in flattened({str(at): t for at, t in given.items()}).values()
        ):
            raise Skip(Reason.GRADIENTS, "a tangent is not a plain tensor")
        with unobserved():
            # The engine may fill in zeros for an output that nothing used.
            if any(given[at].any() for at in given.keys() - arrivals.keys()):
                raise Skip(Reason.GRADIENTS, "a gradient arrives through a view of a mutated input")
            return {
                label: given[at].detach() if at in given else torch.zeros(**form)
                for at, (label, form) in sorted(arrivals.items())
                if at in given or form
            }

    def gradients(self) -> dict[str, Tensor | None]:
        """By the label of the input's gradient, with the shape and type that autograd gives it."""
        returned = self.returned if isinstance(self.returned, (tuple, list)) else [self.returned]
        pairs = zip(self._node.departures.items(), _edges(self._real), strict=True)
        with unobserved():
            found = {name: _conformed(returned[at], *edge) for (at, name), edge in pairs if name}
        found |= dict.fromkeys(self._node.cut_off)
        return {GRADIENT + name: gradient for name, gradient in found.items()}


def _conformed(gradient: Tensor | None, receiver: Any, slot: int) -> Tensor | None:
    if type(gradient) is not Tensor or gradient.layout != torch.strided:
        return gradient
    wanted = receiver._input_metadata[slot]
    return gradient.sum_to_size(wanted.shape).to(wanted.dtype)


class CallListener:
    """Hears of one call of a compiled graph, and then of each of its backward passes.

    The steps of a pass come in the order `before`, `after`, `end`. If the compiled code raises,
    `after` is left out. An exception in a step never reaches the program: the listener is told
    through `skipped`, and still gets the later steps.

    After the forward pass only the call's autograd node holds the listener. So what it keeps is
    freed with that node, provided that it keeps no tensor with autograd history.
    """

    # If none does, a list of inputs is not unpacked. Compiled autograd frees the items as it goes.
    needs_inputs = True

    def before(self, inputs: Values, context: PassContext) -> None:
        """The inputs are by name, and as the caller gave them."""

    def after(self, values: Values, context: PassContext, node: BackwardNode | None) -> None:
        """The values are the outputs and the inputs by label. The node runs the backward."""

    def before_backward(self, backward: BackwardPass, context: PassContext) -> None:
        """The tangents are there, and the compiled backward is about to run."""

    def after_backward(self, backward: BackwardPass, context: PassContext) -> None:
        """The gradients are there too, and autograd has not seen them yet."""

    def end(self, context: PassContext, has_raised: bool) -> None:
        """Every listener has had its look at the pass."""

    def skipped(self, reason: SkipReason) -> None:
        """One of the steps has raised."""


@dataclass
class CallWatch:
    """Runs the passes of one call of a compiled graph, and tells its listeners of each step."""

    session: Session
    listeners: Sequence[CallListener]

    def forward(self, graph: GraphCopy, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Returns `compiled(*args)`. The only exception that it may add is AccuracyError."""
        outer = self.session.context()
        # A twin's call also writes to the logs that `Twin` has given it.
        context = PassContext(is_twin=True, logs=[*outer.logs]) if outer.is_twin else PassContext()
        if not self.listeners:
            with self.session.entering(context):
                return compiled(*args)
        context.started = time.perf_counter()
        inputs, histories = {}, None
        try:
            if not graph.lists or any(listener.needs_inputs for listener in self.listeners):
                inputs = graph.bind(args)
            histories = InputHistories(inputs) if torch.is_grad_enabled() else None
        except Exception as error:
            _skip_all(self.listeners, error)
            self.listeners = ()
        self._tell(lambda listener: listener.before(inputs, context))
        result = self._run(context, compiled, *args)
        try:
            values = labelled(result, inputs)
            real, node = histories.node_of(values) if histories else (None, None)
            if node:
                route_backward(real, functools.partial(self._backward, node))
        except Exception as error:
            _skip_all(self.listeners, error)
        else:
            self._tell(lambda listener: listener.after(values, context, node))
        self._end(context)
        return result

    @torch.compiler.disable
    def _backward(self, node: BackwardNode, method: Any, reference: Any, *args: Any) -> Any:
        session, backward, started = self.session, None, time.perf_counter()
        try:
            if not (session.is_closed or is_capturing()):
                backward = BackwardPass(node, reference(), args)
        except Exception as error:
            _skip_all(self.listeners, error)
        if backward is None:
            return method(reference(), *args)
        context = PassContext(is_backward=True, is_twin=session.context().is_twin, started=started)
        self._tell(lambda listener: listener.before_backward(backward, context))
        backward.release_tangents()
        backward.returned = self._run(context, method, reference(), *args)
        self._tell(lambda listener: listener.after_backward(backward, context))
        self._end(context)
        return backward.returned

    def _run(self, context: PassContext, function: Callable[..., Any], *args: Any) -> Any:
        entered = time.perf_counter()
        try:
            with self.session.entering(context):
                result = function(*args)
        except Exception:
            context.own_time = time.perf_counter() - entered
            self._tell(lambda listener: listener.end(context, has_raised=True))
            raise
        context.own_time = time.perf_counter() - entered
        return result

    def _end(self, context: PassContext) -> None:
        self._tell(lambda listener: listener.end(context, has_raised=False))
        self.session.raise_pending()

    def _tell(self, step: Callable[[CallListener], None]) -> None:
        for listener in self.listeners:
            try:
                step(listener)
            except Exception as error:
                _skip_all([listener], error)


def has_own_generators(result: Any) -> bool:
    """Whether the call that returned this drew numbers from generators that only AOTAutograd has.

    On a GPU, that is how a checkpoint inside the graph repeats a library's draw in the backward.
    """
    with torch._C.DisableTorchFunction():
        makers: list[Any] = [
            value.grad_fn for value in tree_leaves(result) if isinstance(value, Tensor)
        ]
    compiled = (maker._forward_cls for maker in makers if _is_compiled(maker))
    return any(function.metadata.num_graphsafe_rng_states for function in compiled)


def may_listen() -> bool:
    """Not during a CUDA graph's capture, nor while checkpointing repeats a call.

    A capture would record any op of ours. A repeat has the inputs of a call that we have heard of,
    is cut short by an exception, and never has a backward pass.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    is_repeat = hooks and getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook.")
    return not (is_repeat or is_capturing())


def _skip_all(listeners: Sequence[CallListener], error: Exception) -> None:
    reason = swallowed("running beside a call", error)
    for listener in listeners:
        with guard("counting a skip"):
            listener.skipped(reason)
