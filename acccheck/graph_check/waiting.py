"""The compared calls that wait for their backward pass, and the memory that they share."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

import torch

from ..base.locks import fork_safe_lock
from ..session.state import Session
from ..settings import EVERY_CALL


class WaitingCall(Protocol):
    def abandon(self) -> None:
        """Frees its copies. Its backward pass then goes uncompared."""


class WaitingCalls:
    """Keeps the memory that comparisons hold while the job runs within one allowance.

    A compared call keeps copies of its inputs and of some of its values until its backward pass.
    With a model that is compiled block by block, many would wait at once, just as the job's own
    memory reaches its peak. So only the latest call of each graph waits, and what all of them hold
    is taken off the allowance of the next comparison. They are held weakly: each belongs to its
    autograd node, and is freed with it.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = fork_safe_lock()
        # For each call, the oldest first: its graph, and the bytes that it holds.
        self._calls: weakref.WeakKeyDictionary[WaitingCall, tuple[object, int]]
        self._calls = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, session: Session) -> WaitingCalls:
        return session.state_for(cls, lambda: cls(session))

    def allowance(self, device: torch.device) -> int:
        """The bytes that a comparison may take now. Old calls give way until it is half the cap."""
        cap = self._session.settings.memory_cap(device, held=True)
        with self._lock:
            calls = list(self._calls.items())
            held = sum(size for _, (_, size) in calls)
            for call, (_, size) in calls:
                if held <= cap // 2:
                    break
                self._abandon(call)
                held -= size
        return cap - held

    def make_way_for(self, graph: object) -> None:
        """Before a call of this graph is compared. ACCCHECK_STAGES=all lets every call wait."""
        with self._lock:
            for call, (own, _) in list(self._calls.items()):
                if own is graph and self._session.settings.stages != EVERY_CALL:
                    self._abandon(call)

    def add(self, call: WaitingCall, graph: object, size: int) -> None:
        with self._lock:
            self._calls[call] = graph, size

    def take(self, call: WaitingCall) -> bool:
        """Whether the call was still waiting. From here on no other thread abandons it."""
        with self._lock:
            return self._calls.pop(call, None) is not None

    def calls_of(self, graph: object) -> list[Any]:
        with self._lock:
            return [call for call, (own, _) in self._calls.items() if own is graph]

    def _abandon(self, call: WaitingCall) -> None:
        del self._calls[call]
        call.abandon()
