"""The two ways to choose which calls are checked: by count, and by time."""

from __future__ import annotations

import math
import random
from collections.abc import Hashable

from .locks import fork_safe_lock


class CountSampler:
    """Chooses the first `first` calls, every call that is new, and at least one call in `period`.

    The gaps between chosen calls are irregular, from half of `period` to all of it. A fixed gap
    would never meet a fault that comes at every third step, or only in the last micro-batch. The
    gaps come from a generator of the sampler's own with a fixed seed, so the user's random numbers
    are untouched, and all the ranks of a job choose the same calls. A new call does not move the
    others, since it may be new on one rank only.
    """

    def __init__(self, first: int, period: int) -> None:
        self.calls = 0
        self._first, self._period = first, period
        self._random = random.Random(0)
        self._due = first + self._gap()
        self._lock = fork_safe_lock()

    def takes(self, is_new: bool = False) -> bool:
        """Counts a call, and says whether to check it."""
        with self._lock:
            self.calls += 1
            if self.calls == self._due:
                self._due += self._gap()
                return True
            return is_new or self.calls <= self._first

    def _gap(self) -> int:
        return self._random.randint((self._period + 1) // 2, self._period)


class Novelty:
    """Tells a key that has not been seen before, such as a call's sizes, for up to `limit` keys.

    After that nothing is new, or a job whose sizes never repeat would have every call checked.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seen: set[Hashable] = set()
        self._lock = fork_safe_lock()

    @property
    def is_full(self) -> bool:
        return len(self._seen) >= self._limit

    def is_new(self, key: Hashable) -> bool:
        """True only the first time that it is asked about `key`."""
        if key in self._seen:
            return False
        with self._lock:
            if self.is_full or key in self._seen:
                return False
            self._seen.add(key)
            return True


class TimeSampler:
    """Chooses checks so that they add about `share` to the time of the job's own work.

    The job's work earns credit, and a check is paid for with what it really took. So the share is
    kept however much the costs vary, and a costly check is delayed but never starved. The next
    check is expected to cost as much as the latest one did.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._credit = self._cost = 0.0
        self._lock = fork_safe_lock()

    def earn(self, seconds: float) -> None:
        """Adds time that the job spent on its own work."""
        with self._lock:
            self._credit += self._share * seconds

    def pay(self, seconds: float) -> None:
        """Takes off what a check cost. Credit that is left over is not saved up for a burst."""
        with self._lock:
            self._credit = min(self._credit - seconds, seconds)
            self._cost = seconds

    def affords(self, overdraft: float = 0.0) -> bool:
        """Whether there is credit for another check. With a share of zero there never is."""
        return self._share > 0 and self._credit + overdraft >= self._cost

    def seconds_to_earn(self) -> float:
        """How long the job must work until it `affords` another check."""
        return (self._cost - self._credit) / self._share if self._share else math.inf
