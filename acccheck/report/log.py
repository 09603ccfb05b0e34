"""The `acccheck` logger: every record goes to stderr and starts with [ACC-DEBUG]."""

from __future__ import annotations

import logging
import os
import sys

PREFIX = "[ACC-DEBUG]"

# The summary and the last report come after a program has destroyed its process group.
_rank_in_group: int | None = None


def rank() -> int | None:
    """This process's place in a distributed job, if it is in one."""
    global _rank_in_group
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        _rank_in_group = int(distributed.get_rank())
        return _rank_in_group
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else _rank_in_group


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _Stderr(logging.Handler):
    """Looks the stream up each time, as test runners and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def _add_prefix(record: logging.LogRecord) -> bool:
    where = "" if (number := rank()) is None else f" [rank {number}]"
    record.msg, record.args = f"{PREFIX}{where} {record.getMessage()}", None
    return True


logger = logging.getLogger("acccheck")
logger.addHandler(_Stderr())
logger.addFilter(_add_prefix)
logger.setLevel(logging.WARNING)
# A handler on the root logger would print each record a second time.
logger.propagate = False
