"""What a generated wrapper calls: it loads the plan, and starts the checks of each call.

Saved wrappers import `attach` from here, so its name and signature are fixed.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

from . import plan
from .base import formats
from .base.devices import is_capturing
from .base.guard import guard, swallowed
from .base.log import logger, printable
from .base.parsing import interpreting
from .base.skips import Reason, Skip, SkipReason
from .kernel_check.dumping import CrashTracing
from .kernel_check.launch_loop import LaunchLoop, Listener
from .kernel_check.sampling import CallSampler
from .kernel_check.schedule import LaunchSchedule
from .session import activation
from .session.state import LaunchChoice, Session

__all__ = ["attach"]

# For a capture that is not Inductor's: the framework's module, and its switch.
_SWITCHES = {
    "vllm": "Run vLLM with -cc.cudagraph_mode=NONE (not --enforce-eager, which stops compiling)",
    "sglang": "Run SGLang with --debug-cuda-graph (turning its graphs off stops compiling)",
    "torchtitan": "Set torchtitan's training.disable_cuda_graphs",
}
_SAMPLED = "runs as a CUDA graph. The replays that ACCCHECK_BUDGET leaves out are not counted."


def attach(names: dict[str, Any], literal: str) -> Callable[..., LaunchLoop | None]:
    """Called once, as a wrapper is loaded, with its globals and its plan as JSON.

    The wrapper calls the result at the start of each of its functions. What that returns has
    `before` and `after`, which the wrapper calls around each launch.
    """
    return Wrapper(names, literal).enter


class Wrapper:
    """One module that Inductor generated, with the checks of each function in it.

    The plan is parsed at the first checked call, so a wrapper costs little while checking is off.
    Its checks are built again whenever the session or its settings change.
    """

    def __init__(self, names: dict[str, Any], literal: str) -> None:
        self._names, self._literal = names, literal
        self._functions: dict[int, CallSampler] = {}
        self._entered = False

    def enter(self, function: int, *sizes: int) -> LaunchLoop | None:
        """Begins a call, given the values of its symbolic sizes. None leaves it unchecked."""
        if not self._entered:
            self._entered = True
            _activate()
        if (session := activation.current()) is None:
            return None
        try:
            return _begin(self._sampler(session, function), sizes)
        except Exception as error:
            reason = swallowed("entering a graph", error)
            name = self._names.get("__name__", "").rpartition(".")[2][:8]
            session.skip_kernels(name, reason)
            return None

    def _sampler(self, session: Session, function: int) -> CallSampler:
        known = self._functions.get(function)
        if (
            known
            and known.schedule.session is session
            and known.schedule.settings is session.settings
        ):
            return known
        schedule = LaunchSchedule(session, self._plan, function, self._names)
        known = self._functions[function] = CallSampler(schedule)
        return known

    @cached_property
    def _plan(self) -> plan.Plan:
        data = json.loads(self._literal)
        if data["format"] > plan.FORMAT:
            raise Skip(Reason.NO_PLAN, "its plan is from a newer acccheck")
        return formats.from_data(plan.Plan, data)


def _begin(sampler: CallSampler, sizes: tuple[int, ...]) -> LaunchLoop | None:
    schedule = sampler.schedule
    context = schedule.session.context()
    # Checkpointing runs a forward in the middle of a backward pass.
    is_own = context.is_backward == schedule.is_backward
    if is_own:
        context.wrapper = schedule.record
    if context.launches is LaunchChoice.NONE:
        schedule.session.note(schedule.graph, _SAMPLED)
        return None
    if is_capturing():
        _skip_capture(schedule.session, schedule)
        return None
    listeners: list[Listener] = []
    for log in context.logs if is_own else ():
        if not log.is_paused:
            from .kernel_check.value_logging import ValueLogging

            listeners.append(ValueLogging(schedule, log))
    if schedule.settings.trace_crash:
        listeners.append(CrashTracing(schedule))
    return sampler.begin(sizes, listeners, is_paid=context.launches is LaunchChoice.ALL)


def _skip_capture(session: Session, schedule: LaunchSchedule) -> None:
    """Says what the replays of a graph that the program is capturing will lack."""
    default = "Run some real steps without that capture"
    switch = next((text for name, text in _SWITCHES.items() if name in sys.modules), default)
    name = f"{schedule.graph} (as replayed)"
    if schedule.has_fallback and not session.graph(name).notes:
        text = (
            f"ACCCHECK_FALLBACK DOES NOT APPLY to graph {schedule.graph}: the program captures it "
            f"as a CUDA graph, whose replays use the compiled kernels. {switch}."
        )
        logger.error(printable(text))
    session.skip_kernels(name, SkipReason(Reason.CAPTURE, f"its replays run no Python. {switch}"))
    for site in schedule.sites:
        if site.kernel:
            session.skip(site.record, site.disabled_reason or SkipReason(Reason.CAPTURE))


def _activate() -> None:
    """A saved artifact runs without a compilation, which is what reads the environment."""
    if activation.refresh_or_log() is not None:
        with guard("hooking into torch"):
            from .hooks import compile_fx

            compile_fx.install(interpret=interpreting(os.environ))
            compile_fx.ready()
