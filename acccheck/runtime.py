"""What a generated wrapper calls: it loads the plan, and starts the checks of each call.

Saved wrappers import `attach` from here, so its name and signature are fixed.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

from . import plan
from .base import formats
from .base.devices import is_capturing
from .base.guard import guard, swallowed
from .base.parsing import interpreting
from .base.skips import Reason, Skip, SkipReason
from .kernel_check.dumping import CrashTracing
from .kernel_check.launch_loop import LaunchHooks, LaunchLoop, Listener
from .kernel_check.sampling import BudgetedCalls, WholeCalls, note_capture, note_replays
from .kernel_check.schedule import LaunchSchedule
from .session import activation
from .session.state import LaunchChoice, Session

__all__ = ["attach"]


def attach(names: dict[str, Any], literal: str) -> Callable[..., LaunchHooks | None]:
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
        self._functions: dict[int, _FunctionChecks] = {}
        self._entered = False

    def enter(self, function: int, *sizes: int) -> LaunchHooks | None:
        """Begins a call, given the values of its symbolic sizes. None leaves it unchecked."""
        if not self._entered:
            self._entered = True
            _activate()
        if (session := activation.current()) is None:
            return None
        try:
            return self._function(session, function).begin(sizes)
        except Exception as error:
            reason = swallowed("entering a graph", error)
            name = self._names.get("__name__", "").rpartition(".")[2][:8]
            session.skip_kernels(name, reason)
            return None

    def _function(self, session: Session, number: int) -> _FunctionChecks:
        known = self._functions.get(number)
        if known is None or known.session is not session or known.settings is not session.settings:
            schedule = LaunchSchedule(session, self._plan, number, self._names)
            known = self._functions[number] = _FunctionChecks(schedule)
        return known

    @cached_property
    def _plan(self) -> plan.Plan:
        data = json.loads(self._literal)
        if data["format"] > plan.FORMAT:
            raise Skip(Reason.NO_PLAN, "its plan is from a newer acccheck")
        return formats.from_data(plan.Plan, data)


class _FunctionChecks:
    """One function of the wrapper, under one session's settings."""

    def __init__(self, schedule: LaunchSchedule) -> None:
        self.session, self.settings, self._schedule = schedule.session, schedule.settings, schedule
        self._whole = WholeCalls(schedule)
        share = None if self.settings.mode == "dump" else self.settings.budget
        self._budget = None if share is None else BudgetedCalls(schedule, share, self._whole)

    def begin(self, sizes: tuple[int, ...]) -> LaunchHooks | None:
        schedule = self._schedule
        context = self.session.context()
        # Checkpointing runs a forward in the middle of a backward pass.
        is_own = context.is_backward == schedule.is_backward
        if is_own:
            context.wrapper = schedule.record
        if context.launches is LaunchChoice.NONE:
            note_replays(self.session, schedule.graph)
            return None
        if is_capturing():
            has_fallback = self.settings.fallback.failed or any(s.replaced for s in schedule.sites)
            note_capture(self.session, schedule.graph, has_fallback=has_fallback)
            for site in schedule.sites:
                if site.record:
                    self.session.skip(
                        site.record, site.disabled_reason or SkipReason(Reason.CAPTURE)
                    )
            return None
        listeners: list[Listener] = []
        for log in context.logs if is_own else ():
            if not log.is_paused:
                from .kernel_check.value_logging import ValueLogging

                listeners.append(ValueLogging(schedule, log))
        if self.settings.trace_crash:
            listeners.append(CrashTracing(schedule))
        if self._budget is None or context.launches is LaunchChoice.ALL:
            return LaunchLoop(schedule.sites, [self._whole.checking(sizes), *listeners])
        return self._budget.begin(sizes, listeners)


def _activate() -> None:
    """A saved artifact runs without a compilation, which is what reads the environment."""
    if activation.refresh_or_log() is not None:
        with guard("hooking into torch"):
            from .hooks import compile_fx

            compile_fx.install(interpret=interpreting(os.environ))
            compile_fx.ready()
