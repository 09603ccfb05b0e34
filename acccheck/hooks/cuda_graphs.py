"""Takes calls past Inductor's CUDA graph trees, so that they run launch by launch.

A tree calls a function directly when it cannot record it, and so do we. A warm-up would run Python
too, but inside the tree's memory pool, where none of our copies may outlive the call.
"""

from __future__ import annotations

import functools
from typing import Any

from ..base.errors import ignoring
from ..base.guard import guard
from ..base.patching import Patch
from ..kernel_check.sampling import ReplaySampler, allows_replays
from ..session import activation
from ..session.state import LaunchChoice


def _run_in_tree(original: Any) -> Any:
    @functools.wraps(original)
    def run(manager: Any, inputs: Any, function: Any) -> Any:
        session = activation.current()
        # The tree calls itself when it starts a new path.
        if session is None or (context := session.context()).launches is LaunchChoice.NONE:
            return original(manager, inputs, function)
        direct = manager.ids_to_funcs[function].model
        if not allows_replays(session.settings):
            return direct(inputs)
        is_direct, share = False, session.settings.budget or 0.0
        with guard("sampling a CUDA graph"):
            sampler = session.state_for(manager, lambda: ReplaySampler(share))
            # As in the tree, a forward that awaits its backward goes on into the next generation.
            may_end = manager.user_invoked_mark_step()
            may_end = may_end or not manager.running_forwards_with_pending_backwards
            step = manager.get_curr_generation()
            is_direct = sampler.chooses(function, step, may_end, context.is_compared)
        outer, context.launches = (
            context.launches,
            LaunchChoice.ALL if is_direct else LaunchChoice.NONE,
        )
        try:
            return sampler.run(direct, inputs) if is_direct else original(manager, inputs, function)
        finally:
            context.launches = outer

    return run


def _is_static(original: Any) -> Any:
    """Dynamo asks this of each gradient as it traces an optimizer, to log a hint about speed.

    It asserts that the tree has run the latest call, which is not so if we took that one past it.
    """

    @functools.wraps(original)
    def is_static(gradient: Any) -> bool:
        with ignoring(AssertionError):
            return bool(original(gradient))
        return True

    return is_static


PATCHES = (
    Patch("torch._inductor.cudagraph_trees:CUDAGraphTreeManager._run", _run_in_tree),
    Patch("torch._dynamo.variables.optimizer:_is_static_for_cudagraphs", _is_static, optional=True),
)
