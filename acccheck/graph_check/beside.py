"""The one way to run beside a call of a compiled graph, and beside its backward passes.

The compiled code runs exactly once, on the caller's thread and with the caller's arguments.
Whatever wants to look at the call is a `CallListener`, and each of its steps is guarded.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..base.devices import is_capturing
from ..base.guard import guard, swallowed
from ..base.skips import SkipReason
from ..graphs.graph import GraphCopy
from ..session.context import PassContext
from ..session.state import Session
from ..trace.graph_outputs import labelled
from .backward import BackwardNode, BackwardPass, InputHistories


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

    def before(self, inputs: Mapping[str, Any], context: PassContext) -> None:
        """The inputs are by name, and as the caller gave them."""

    def after(
        self, values: Mapping[str, Any], context: PassContext, node: BackwardNode | None
    ) -> None:
        """The values are the outputs and the inputs by label. The node runs the backward."""

    def before_backward(self, backward: BackwardPass, context: PassContext) -> None:
        """The tangents are there, and the compiled backward is about to run."""

    def after_backward(self, backward: BackwardPass, context: PassContext) -> None:
        """The gradients are there too, and autograd has not seen them yet."""

    def end(self, context: PassContext, has_raised: bool) -> None:
        """Every listener has had its look at the pass."""

    def skipped(self, reason: SkipReason) -> None:
        """One of the steps has raised."""


def run_beside(
    session: Session,
    graph: GraphCopy,
    compiled: Callable[..., Any],
    args: Sequence[Any],
    listeners: Sequence[CallListener],
) -> Any:
    """Returns `compiled(*args)`. The only exception that it may add is AccuracyError."""
    context = PassContext(is_twin=session.context().is_twin, started=time.perf_counter())
    inputs: dict[str, Any] = {}
    histories = None
    try:
        if not graph.lists or any(listener.needs_inputs for listener in listeners):
            inputs = graph.bind(args)
        histories = InputHistories(inputs) if torch.is_grad_enabled() else None
    except Exception as error:
        _skip_all(listeners, error)
        listeners = ()
    _tell(listeners, lambda listener: listener.before(inputs, context))
    result = _run(session, context, listeners, compiled, args)
    try:
        values = labelled(result, inputs)
        node = histories.node_of(values) if histories else None
        if node is not None:
            node.route_through(functools.partial(_run_backward, session, listeners))
    except Exception as error:
        _skip_all(listeners, error)
    else:
        _tell(listeners, lambda listener: listener.after(values, context, node))
    _end(session, context, listeners)
    return result


def may_listen() -> bool:
    """Not during a CUDA graph's capture, nor while checkpointing repeats a call.

    A capture would record any op of ours. A repeat has the inputs of a call that we have heard of,
    is cut short by an exception, and never has a backward pass.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    is_repeat = hooks and getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook.")
    return not (is_repeat or is_capturing())


def _run_backward(
    session: Session,
    listeners: Sequence[CallListener],
    node: BackwardNode,
    apply: Callable[..., Any],
    args: Sequence[Any],
) -> Any:
    backward, started = None, time.perf_counter()
    try:
        backward = None if session.is_closed or is_capturing() else BackwardPass(node, args)
    except Exception as error:
        _skip_all(listeners, error)
    if backward is None:
        return apply(*args)
    context = PassContext(is_backward=True, is_twin=session.context().is_twin, started=started)
    _tell(listeners, lambda listener: listener.before_backward(backward, context))
    backward.release_tangents()
    backward.returned = _run(session, context, listeners, apply, args)
    _tell(listeners, lambda listener: listener.after_backward(backward, context))
    _end(session, context, listeners)
    return backward.returned


def _run(
    session: Session,
    context: PassContext,
    listeners: Sequence[CallListener],
    function: Callable[..., Any],
    args: Sequence[Any],
) -> Any:
    entered = time.perf_counter()
    try:
        with session.entering(context):
            result = function(*args)
    except Exception:
        context.own_time = time.perf_counter() - entered
        _tell(listeners, lambda listener: listener.end(context, has_raised=True))
        raise
    context.own_time = time.perf_counter() - entered
    return result


def _end(session: Session, context: PassContext, listeners: Sequence[CallListener]) -> None:
    _tell(listeners, lambda listener: listener.end(context, has_raised=False))
    session.raise_pending()


def _tell(listeners: Sequence[CallListener], step: Callable[[CallListener], None]) -> None:
    for listener in listeners:
        try:
            step(listener)
        except Exception as error:
            _skip_all([listener], error)


def _skip_all(listeners: Sequence[CallListener], error: Exception) -> None:
    reason = swallowed("running beside a call", error)
    for listener in listeners:
        with guard("counting a skip"):
            listener.skipped(reason)
