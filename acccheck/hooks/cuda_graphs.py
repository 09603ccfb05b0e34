"""Has Inductor's CUDA graph trees run real steps as Python, so that they are checked."""

from __future__ import annotations

import functools
from typing import Any

from ..base.devices import wait_for
from ..base.patching import Patch
from ..inductor.options import without_replay
from ..kernel_check.replays import ReplaySampler, allows_replays
from ..session import activation


def _run_in_tree(original: Any) -> Any:
    @functools.wraps(original)
    def run(manager: Any, inputs: Any, function: Any) -> Any:
        if (session := activation.current()) is None:
            return original(manager, inputs, function)
        entered, settings = session.entered, session.settings
        if entered.in_graph_tree:  # the tree calls itself when it starts a new path
            return original(manager, inputs, function)

        def call(as_python: bool) -> Any:
            entered.in_graph_tree, entered.is_sampled = True, as_python or manager.in_warmup
            try:
                if not as_python:
                    return original(manager, inputs, function)
                with without_replay():
                    return original(manager, inputs, function)
            finally:
                entered.in_graph_tree = entered.is_sampled = False

        if not allows_replays(settings):
            if settings.budget is None:
                return call(True)
            with without_replay():  # for the fallback; the wrapper samples its own checks
                return original(manager, inputs, function)
        samplers: dict[Any, ReplaySampler] = session.state_for(manager, dict)
        if function not in samplers:
            samplers[function] = ReplaySampler(settings.budget or 0.0)
        wait = functools.partial(wait_for, f"cuda:{manager.device_index}")
        return samplers[function].call(call, lambda: manager.in_warmup, wait)

    return run


PATCH = Patch("torch._inductor.cudagraph_trees:CUDAGraphTreeManager._run", _run_in_tree)
