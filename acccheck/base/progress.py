"""A verdict that takes long says so, or the user would take the job for hung."""

from __future__ import annotations

import time

from .isolation import stop_if_abandoned
from .log import logger

# Seconds before the first line. The wait then doubles, so a long check prints only a few.
_PATIENCE = 5.0


class Progress:
    def __init__(self, doing: str, steps: int) -> None:
        self._doing, self._steps, self._done = doing, steps, 0
        self._started, self._wait = time.monotonic(), _PATIENCE

    def step(self) -> None:
        """Call it before each step."""
        stop_if_abandoned()
        if (elapsed := time.monotonic() - self._started) >= self._wait:
            self._wait = 2 * elapsed
            logger.warning(
                f"still {self._doing}: {self._done} of {self._steps} done in {elapsed:.0f} s"
            )
        self._done += 1
