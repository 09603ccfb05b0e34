"""Which calls of a CUDA graph run as Python, where their launches can be checked.

A replay runs no Python. Inductor's graph trees can run any call as they run a warm-up, launch by
launch, so we ask for that: at every call by default, and at a sample under ACCCHECK_BUDGET.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..base.log import logger, printable
from ..base.sampling import TimeSampler
from ..base.skips import Reason, SkipReason
from ..session.state import Session
from ..settings import Fallback, Settings

# For a capture that is not Inductor's: the framework's module, and its switch.
_SWITCHES = {
    "vllm": "Run vLLM with -cc.cudagraph_mode=NONE (not --enforce-eager, which stops compiling)",
    "sglang": "Run SGLang with --debug-cuda-graph (turning its graphs off stops compiling)",
    "torchtitan": "Set torchtitan's training.disable_cuda_graphs",
}
_SAMPLED = "runs as a CUDA graph. The replays that ACCCHECK_BUDGET leaves out are not counted."


def allows_replays(settings: Settings) -> bool:
    """A fallback that applied only now and then would let wrong values through."""
    is_sampled = settings.mode == "dump" or settings.budget is not None
    return is_sampled and settings.fallback == Fallback()


class ReplaySampler:
    """Spends the budget of one function of a graph tree on calls that run as Python."""

    def __init__(self, share: float) -> None:
        self._time, self._calls = TimeSampler(share), 0
        self._replay_time = 0.0
        self._replays = 0  # since the last call that ran as Python

    def call(
        self, run: Callable[[bool], Any], is_python: Callable[[], bool], wait: Callable[[], None]
    ) -> Any:
        """`run(True)` makes the call run as Python, and `is_python()` tells whether it did.

        A tree runs the rest of a step as Python once one function has, chosen or not.
        """
        self._calls += 1
        self._time.earn(self._replay_time)
        is_chosen = self._calls <= 2 or (self._replay_time > 0 and self._time.affords())
        # The first call after one in Python may be a recording, so the second is the one timed.
        if not (is_chosen or is_python() or self._replays == 1):
            self._replays += 1
            return run(False)
        wait()
        started = perf_counter()
        result = run(is_chosen)
        wait()
        spent = perf_counter() - started
        if is_chosen or is_python():
            self._replays = 0
            if self._calls > 2:
                self._time.pay(max(0.0, spent - self._replay_time))
        else:
            self._replays += 1
            if self._replays == 2:
                self._replay_time = spent
        return result


def note_capture(session: Session, graph: str, *, has_fallback: bool) -> None:
    """Says what the replays of a graph that is being captured will lack."""
    if session.entered.in_graph_tree:
        session.note(graph, _SAMPLED)
        return
    default = "Run some real steps without that capture"
    switch = next((text for name, text in _SWITCHES.items() if name in sys.modules), default)
    name = f"{graph} (as replayed)"
    if has_fallback and not session.graph(name).notes:
        logger.error(
            printable(
                f"ACCCHECK_FALLBACK DOES NOT APPLY to graph {graph}: the program captures it as a "
                f"CUDA graph, whose replays use the compiled kernels. {switch}."
            )
        )
    session.skip_kernels(name, SkipReason(Reason.CAPTURE, f"its replays run no Python. {switch}"))
