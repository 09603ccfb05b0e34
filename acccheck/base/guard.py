"""The one way to swallow a fault of acccheck's own.

Such a fault must never stop the user's job, so it is caught, and at most becomes a skip. That
would hide it from the tests too. So every handler that may catch one calls `swallowed`, which
leaves a mark that the tests look for. A handler for errors that are expected, such as eager
raising or a file being damaged, calls only `reraise_interrupt`.
"""

from __future__ import annotations

import contextlib
import json
import os
import traceback
from collections.abc import Iterator

from .errors import ignoring, reraise_interrupt
from .log import logger
from .skips import Reason, Skip, SkipReason, reason_for

# Names a file that gets one line of JSON for each fault. Only the tests set it. The name avoids
# "ACCCHECK", since our worker processes start without the variables that contain that word.
FAULT_FILE = "_ACC_FAULT_FILE"


def swallowed(doing: str, error: Exception) -> SkipReason:
    """Notes that `error` was caught and goes no further, and returns the skip that it amounts to.

    `doing` says what was under way, as in "planning a graph". Any exception may be passed: a
    `Skip` or a lack of memory is no fault of ours, and is not recorded as one. What one of the
    user's signal handlers raised is not swallowed, but raised again.
    """
    reraise_interrupt(error)
    reason = reason_for(error)
    if isinstance(error, Skip):
        return reason
    logger.debug("%s", doing, exc_info=error)
    if reason.kind is Reason.INTERNAL and (path := os.environ.get(FAULT_FILE)):
        text = f"while {doing}:\n{''.join(traceback.format_exception(error))}"
        # One unbuffered write, so that the lines of several processes do not mix.
        with ignoring(OSError), open(path, "ab", buffering=0) as file:
            file.write(f"{json.dumps(text)}\n".encode())
    return reason


@contextlib.contextmanager
def guard(doing: str) -> Iterator[None]:
    """Swallows any exception of the block, for work that the rest can go on without."""
    try:
        yield
    except Exception as error:
        swallowed(doing, error)
