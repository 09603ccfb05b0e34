"""The `acccheck` logger: every record goes to stderr and starts with [ACC-DEBUG]."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import TextIO

from .errors import ignoring

PREFIX = "[ACC-DEBUG]"
# In red, green and yellow.
_OUTCOMES = re.compile(
    r"(CHECK ACCURACY FAILED!|MISMATCH FOUND|\bFAIL(?:ED)?\b|NOT REPAIRED|Conclusion: failed)"
    r"|(Conclusion: verified|The fallback worked)"
    r"|(UNDECIDED|NOTHING WAS CHECKED|NOT VERIFIED|Conclusion: (?:partial|undecided|unchecked))"
)

# A launcher that may be started by another comes before it: torchrun, Open MPI, MPICH, and srun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)

# The summary and the last report come after a program has destroyed its process group.
_rank_in_group: int | None = None


def rank() -> int | None:
    """This process's place in a distributed job, if it is in one."""
    global _rank_in_group
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        _rank_in_group = int(distributed.get_rank())
        return _rank_in_group
    number = from_launcher()[0]
    return _rank_in_group if number is None else number


def from_launcher() -> tuple[int | None, int | None]:
    """The rank and the size of the job, as far as a launcher's variables tell them."""
    for index, names in enumerate(_LAUNCHERS):
        texts = (os.environ.get(name, "") for name in names)
        number, size = (int(text) if text.isdecimal() else None for text in texts)
        is_lone = index > 0 and size == 1  # these launchers give a rank to any program
        if number is not None and not is_lone:
            return number, size
    size_text = os.environ.get("WORLD_SIZE", "")
    return None, int(size_text) if size_text.isdecimal() else None


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(*lines: str, file: TextIO | None = None) -> None:
    """Prints lines of a command's own output, which may quote users' text."""
    for line in lines:
        print(printable(line), file=file, flush=True)


def one_line(error: BaseException, width: int = 200) -> str:
    """An exception's type and message, cut to fit a line. Inductor's can quote a whole kernel."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:width]


def counted(count: int, noun: str) -> str:
    """Such as "1 launch" and "2 launches"."""
    ending = "" if count == 1 else "es" if noun.endswith(("ch", "s", "x")) else "s"
    return f"{count} {noun}{ending}"


def listing(names: Sequence[str], total: int) -> str:
    """These names, and how many more of `total` there are."""
    return ", ".join(names) + (f" and {total - len(names):,} more" if total > len(names) else "")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table, with its columns two spaces apart."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def coloured(text: str, stream: TextIO) -> str:
    """Marks the words that tell the outcome, if the stream is a terminal that wants colour."""
    is_terminal = hasattr(stream, "isatty") and stream.isatty()  # a program's own may lack it
    if not is_terminal or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return _OUTCOMES.sub(
        lambda found: f"\x1b[1;{30 + (found.lastindex or 0)}m{found[0]}\x1b[0m", text
    )


class _Logger(logging.Logger):
    """Writes to stderr whatever the program does to `logging`, then serves the public logger.

    `dictConfig` disables every logger that it does not name, and `logging.disable` all of them.
    Neither is meant to hide a wrong result, so this logger is not registered with `logging`.
    """

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.level and not self.disabled

    def handle(self, record: logging.LogRecord) -> None:
        where = "" if (number := rank()) is None else f" [rank {number}]"
        record.msg, record.args = f"{PREFIX}{where} {record.getMessage()}", None
        # The stream is looked up each time, as test runners and notebooks replace it.
        with ignoring(Exception):
            sys.stderr.write(coloured(_FORMATTER.format(record), sys.stderr) + "\n")
            sys.stderr.flush()
        with ignoring(Exception):  # a handler's stream may be closed, or its folder gone
            if _public.hasHandlers() and _public.filter(record):
                _public.callHandlers(record)


_FORMATTER = logging.Formatter()
# The one that users attach their handlers to.
_public = logging.getLogger("acccheck")
# A handler on the root logger would print each record a second time.
_public.propagate = False

logger = _Logger("acccheck", logging.WARNING)
