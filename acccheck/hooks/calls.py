"""Where Inductor calls a graph that it has compiled: directly, or through a CUDA graph tree."""

from __future__ import annotations

import ast
import functools
import weakref
from typing import Any

from ..base.errors import ignoring
from ..base.guard import guard
from ..base.patching import Patch
from ..base.skips import Reason, SkipReason
from ..graph_check.twin import CheckedKernels
from ..inductor import post_grad
from ..inductor.planner.planning import PLANNED, UNPLANNED
from ..inductor.sandbox import is_unhooked
from ..kernel_check.sampling import ReplaySampler, allows_replays
from ..session import activation
from ..session.state import LaunchChoice, Session


def _call_graph(original: Any) -> Any:
    """After each call of a compiled graph, saves the report if it is due, and raises failures."""

    @functools.wraps(original)
    def call(graph: Any, inputs: Any) -> Any:
        if post_grad.is_eager():
            return post_grad.run(graph, inputs)
        if (session := activation.for_call()) is None or is_unhooked():
            return original(graph, inputs)
        if not graph.source_code.endswith(PLANNED):
            with guard("noting a graph without a plan"):
                _skip_unplanned(session, graph)
        elif session.context().is_twin:
            with guard("noting the kernels of a twin"):
                CheckedKernels.of(session).add(graph.source_code)
        outputs = original(graph, inputs)
        session.context().compiled = weakref.ref(graph)
        session.checkpoint()
        session.raise_pending()
        return outputs

    return call


def _skip_unplanned(session: Session, graph: Any) -> None:
    seen: set[int] = session.state_for(_skip_unplanned, set)
    if hash(graph.source_code) in seen:
        return
    seen.add(hash(graph.source_code))
    reason: SkipReason | None = SkipReason(Reason.NO_PLAN)
    last_line = graph.source_code[-1000:].rstrip().rpartition("\n")[2]
    if last_line.startswith(UNPLANNED):
        reason = SkipReason.parse(ast.literal_eval(last_line.removeprefix(UNPLANNED)))
    elif graph.fx_kwargs.get("cpp_wrapper") or graph.fx_kwargs.get("fx_wrapper"):
        reason = CheckedKernels.of(session).gap(graph.source_code)
    if reason:
        session.skip_kernels(str(graph.cache_key)[:8], reason)


def _run_in_tree(original: Any, manager: Any, inputs: Any, function: Any) -> Any:
    """Takes a call past its CUDA graph tree, so that it runs launch by launch.

    A tree calls a function directly when it cannot record it, and so do we. A warm-up would run
    Python too, but inside the tree's memory pool, where none of our copies may outlive the call.
    """
    session = activation.current()
    # The tree calls itself when it starts a new path.
    if session is None or (context := session.context()).launches is LaunchChoice.NONE:
        return original(manager, inputs, function)
    direct = manager.ids_to_funcs[function].model
    if not allows_replays(session.settings):
        return direct(inputs)
    is_direct, outer, share = False, context.launches, session.settings.budget or 0.0
    with guard("sampling a CUDA graph"):
        sampler = session.state_for(manager, lambda: ReplaySampler(share))
        # As in the tree, a forward that awaits its backward goes on into the next generation.
        may_end = manager.user_invoked_mark_step()
        may_end = may_end or not manager.running_forwards_with_pending_backwards
        step = manager.get_curr_generation()
        is_direct = sampler.chooses(function, step, may_end, context.is_compared)
    context.launches = LaunchChoice.ALL if is_direct else LaunchChoice.NONE
    try:
        return sampler.run(direct, inputs) if is_direct else original(manager, inputs, function)
    finally:
        context.launches = outer


def _is_static(original: Any, gradient: Any) -> bool:
    """Dynamo asks this of each gradient as it traces an optimizer, to log a hint about speed.

    It asserts that the tree has run the latest call, which is not so if we took that one past it.
    """
    with ignoring(AssertionError):
        return bool(original(gradient))
    return True


_ASKS_IF_STATIC = "torch._dynamo.variables.optimizer:_is_static_for_cudagraphs"
PATCHES = (
    Patch("torch._inductor.output_code:CompiledFxGraph.__call__", _call_graph),
    Patch.around("torch._inductor.cudagraph_trees:CUDAGraphTreeManager._run", _run_in_tree),
    Patch.around(_ASKS_IF_STATIC, _is_static, optional=True),
)
