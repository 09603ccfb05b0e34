"""Which calls of a CUDA graph run as Python, where their launches can be checked.

A replay runs no Python. By default every call goes past Inductor's graph trees, and under
ACCCHECK_BUDGET a sample does. A capture by the program itself cannot be avoided.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any

from ..base.copies import has_memory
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
    """Spends the budget of one graph tree on calls that go past it, and run as Python.

    Once a call has, so does the rest of its step. The tree expects the results of one function at
    fixed addresses, and would record the next function anew each time that they were elsewhere.
    """

    def __init__(self, share: float) -> None:
        self._time = TimeSampler(share)
        self._known: set[Hashable] = set()
        self._last_call = perf_counter()
        # Of the step that is going past the tree, if one is.
        self._step: int | None = None
        self._results: list[Callable[[], Any]] = []
        self._spent, self._is_free = 0.0, False

    def chooses(self, function: Hashable, step: int, may_end: bool, is_compared: bool) -> bool:
        """`may_end` says that no backward pass is awaited. A function's first call is free."""
        now = perf_counter()
        if self._step is None:
            self._time.earn(now - self._last_call)
        elif step != self._step and (may_end or all(own() is None for own in self._results)):
            if not self._is_free:
                self._time.pay(self._spent)
            self._step, self._results, self._spent, self._is_free = None, [], 0.0, False
        self._last_call = now
        is_new = function not in self._known
        self._known.add(function)
        if is_new or is_compared or self._step is not None or self._time.affords():
            self._step, self._is_free = step, self._is_free or is_new
        return self._step is not None

    def run(self, function: Callable[[Any], Any], inputs: Any) -> Any:
        started = perf_counter()
        results = function(inputs)
        self._results = [own for own in self._results if own() is not None]
        self._results += (weakref.ref(own.untyped_storage()) for own in results if has_memory(own))
        self._spent += perf_counter() - started
        return results


def note_replays(session: Session, graph: str) -> None:
    session.note(graph, _SAMPLED)


def note_capture(session: Session, graph: str, *, has_fallback: bool) -> None:
    """Says what the replays of a graph that the program is capturing will lack."""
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
