"""ACCCHECK_BUDGET: which checks a call of a graph can afford. Arithmetic alone; times are seconds.

Every call earns a share of the time that the graph itself takes. A call in credit runs the next few
checks in turn, and pays what they really cost; a call in debt runs none. So the share is kept
however wrong an estimate is, and a costly check is delayed but never starved.

Each graph keeps its own account. A shared one would go to whichever graph is called most.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from ..base.locks import fork_safe_lock

# Checked whatever they cost. They also compile the references, which is no cost of a later check.
FREE_CALLS = 2
# Calls with new sizes are checked whole, and may run up a debt of this many whole calls.
_OVERDRAFT = 8
# Sizes remembered, the oldest going first.
_SHAPES = 1024
# A sample costs something however few checks it has. This keeps that part to about a fifth.
_CHECKS_PER_OVERHEAD = 4


class Budget:
    """Checks go by number."""

    def __init__(self, share: float, checks: int) -> None:
        self._share = share
        self._costs = [0.0] * checks
        self._own = self._overhead = self._credit = self._earned = self._last_call = 0.0
        self._calls = self._next = 0
        self._shapes: dict[Hashable, None] = {}
        self._lock = fork_safe_lock()

    def choose(self, sizes: Hashable, now: float) -> Sequence[int]:
        """The checks for the call that starts now. `pay` or `pay_for_none` must follow."""
        with self._lock:
            self._calls += 1
            # The graph may have been timed at larger sizes, but it cannot outlast the clock. Nor
            # does it earn twice for time in which another thread's call overlaps it.
            elapsed = now - self._last_call
            if elapsed > 0:
                self._earned = self._share * (self._own if self._own < elapsed else elapsed)
                self._credit += self._earned
                self._last_call = now
            else:
                self._earned = 0.0
            if self._calls <= FREE_CALLS or (sizes not in self._shapes and self._may_borrow()):
                self._remember(sizes)
                return range(len(self._costs))
            return self._next_in_turn() if self._credit > 0 else ()

    def pay(self, costs: Mapping[int, float], overhead: float, own: float) -> None:
        """For a call: what each check took, what else we took, and what the graph itself took."""
        with self._lock:
            self._own, self._overhead = own, overhead
            for check, cost in costs.items():
                self._costs[check] = cost
            spent = overhead + sum(costs.values())
            self._last_call += spent
            # Credit that cheap checks leave over is not saved up for a burst.
            self._credit = min(self._credit - spent, spent) if self._calls > FREE_CALLS else 0.0

    def pay_for_none(self, overhead: float) -> None:
        """Half of what a call earns is kept for checks, or a tiny graph would never have one."""
        with self._lock:
            half = self._earned / 2
            self._credit -= overhead if overhead < half else half  # `min` costs as much as the lock

    def _may_borrow(self) -> bool:
        return self._share > 0 and self._credit > -_OVERDRAFT * sum(self._costs)

    def _remember(self, sizes: Hashable) -> None:
        self._shapes[sizes] = None
        if len(self._shapes) > _SHAPES:
            del self._shapes[next(iter(self._shapes))]

    def _next_in_turn(self) -> list[int]:
        """Few at a time: the ranks of a job wait for the slowest, and each samples in its turn."""
        left = max(self._credit, _CHECKS_PER_OVERHEAD * self._overhead)
        chosen: list[int] = []
        while left > 0 and len(chosen) < len(self._costs):
            chosen.append(self._next)
            left -= self._costs[self._next]
            self._next = (self._next + 1) % len(self._costs)
        return chosen
