"""A loaded wrapper: its plan, and the way into each call of its functions."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from .. import activation, autoload, plan
from ..errors import SettingError
from ..report.log import logger, printable
from ..session import Session
from ..skips import Reason, Skip, reason_for
from .call import Call
from .schedule import Schedule


def attach(names: dict[str, Any], literal: str) -> Callable[..., Call | None]:
    """`names` are the wrapper's globals, and `literal` is its plan."""
    return Wrapper(names, literal).enter


class Wrapper:
    def __init__(self, names: dict[str, Any], literal: str) -> None:
        self._names, self._literal = names, literal
        self._schedules: dict[int, Schedule] = {}
        self._entered = False

    def enter(self, function: int, *sizes: int) -> Call | None:
        """None leaves the call unchecked."""
        if not self._entered:
            self._entered = True
            _activate()
        if (session := activation.current()) is None:
            return None
        try:
            return Call.begin(self._schedule(session, function))
        except Exception as error:
            logger.debug("entering a graph", exc_info=True)
            name = self._names.get("__name__", "").rpartition(".")[2][:8]
            session.note(name, f"skipped: NONE OF ITS KERNELS IS CHECKED: {reason_for(error)}")
            return None

    def _schedule(self, session: Session, function: int) -> Schedule:
        known = self._schedules.get(function)
        if known is None or known.session is not session or known.settings is not session.settings:
            known = self._schedules[function] = Schedule(session, self._plan, function, self._names)
        return known

    @cached_property
    def _plan(self) -> plan.Plan:
        data = json.loads(self._literal)
        if data["format"] > plan.FORMAT:
            raise Skip(Reason.NO_PLAN, "its plan is from a newer acccheck")
        return plan.from_data(plan.Plan, data)


def _activate() -> None:
    """A saved artifact runs without a compilation, which is what reads the environment."""
    try:
        if activation.refresh() is not None:
            autoload.install_now()
            from ..inductor import hooks

            hooks.ready()
    except SettingError as error:
        logger.error(printable(f"{error}. The program runs unchecked."))
