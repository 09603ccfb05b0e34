"""Decides what runs beside each call of one compiled graph."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..base.guard import guard, swallowed
from ..session.state import Session
from .beside import CallListener, context_of_call, has_own_generators, may_listen, run_beside
from .call_comparison import CallComparison
from .comparing import CompiledGraph
from .failure import report_redraw
from .not_finite import ResultScan
from .schedule import CallSchedule


class GraphChecker(CompiledGraph):
    """The whole-graph check of one graph that Dynamo gave to Inductor.

    It is made before the compilation, and every call of the compiled function goes through `call`.
    The results of each call are scanned for NaNs, and the calls that the graph's `CallSchedule`
    chooses are compared with an eager run of `graph`.
    """

    def call(self, session: Session, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Returns `compiled(*args)`. The only exception that it may add is AccuracyError."""
        schedule, listeners = None, []
        try:
            if may_listen():
                schedule = session.state_for(self, lambda: CallSchedule(session, self))
                listeners = self._listeners(session, schedule, compiled, args)
        except Exception as error:
            session.skip(session.graph(self.name), swallowed("choosing a call to compare", error))
        started = time.perf_counter()
        if listeners:
            result = run_beside(session, self.graph, compiled, args, listeners)
        else:
            with session.entering(context_of_call(session)):
                result = compiled(*args)
        if schedule and not (listeners and isinstance(listeners[0], CallComparison)):
            schedule.earn(time.perf_counter() - started)
        if torch._C._current_graph_task_id() != -1 and session.settings.mode == "check":
            # Checkpointing has repeated the call, and goes on from what it returns.
            with guard("looking at a repeated call"):
                if has_own_generators(result):
                    report_redraw(session, self.name)
            session.raise_pending()
        return result

    def _listeners(
        self,
        session: Session,
        schedule: CallSchedule,
        compiled: Callable[..., Any],
        args: Sequence[Any],
    ) -> list[CallListener]:
        listeners: list[CallListener] = []
        if session.settings.mode == "check":
            if schedule.waiting.watching:
                schedule.waiting.look_at_merged()
            number, is_compared = schedule.count_call(args)
            comparison = None
            if is_compared:
                comparison = CallComparison(self, session, schedule, number, compiled)
                listeners.append(comparison)
            if is_compared or schedule.takes_a_scan():
                listeners.append(ResultScan(self, session, schedule, number, comparison))
        if session.observer and (recorder := session.observer.listener(self)):
            listeners.append(recorder)
        return listeners
