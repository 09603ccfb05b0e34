"""A process and all those that it starts, so that it can answer for them when it ends.

The first process names a temporary file in the environment, which its descendants inherit. Whenever
a session's conclusion changes, its process appends a line to that file. So the line is there even
if the process is then killed, and no other job can add one, whatever ACCCHECK_DIR it writes to.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..base.interrupts import ignoring, reraise_interrupt
from ..base.log import logger, printable
from ..report.conclusion import FAILED, UNCHECKED, UNDECIDED, VERIFIED, Conclusion, Gap
from ..report.summary import MISMATCH, NOTHING_CHECKED, capped

# The file's path, then a token for each process from the first one down to this one.
_VARIABLE = "_ACCCHECK_FAMILY"
_SEPARATOR = "|"


@dataclass(frozen=True)
class ProcessResult:
    """What one session of one process has found so far."""

    conclusion: Conclusion
    binding: bool  # whether its settings ask for an exit status
    finished: bool = True
    findings: Sequence[str] = ()  # the summary's first lines on what differs from eager
    report: str | None = None
    pid: int = dataclasses.field(default_factory=os.getpid)


class ProcessTree:
    """This process's place in the tree, and its way to the file that the tree shares.

    Making one sets an environment variable, so that future children join the tree below it.
    """

    def __init__(self) -> None:
        path, _, above = os.environ.get(_VARIABLE, "").rpartition(_SEPARATOR)
        self._is_first = not path
        self._path = Path(path) if path else _temporary_folder() / f"acccheck_{token()}{token()}"
        self._lineage = f"{above}{token()}/"
        self._own: dict[str, ProcessResult] = {}
        os.environ[_VARIABLE] = f"{self._path}{_SEPARATOR}{self._lineage}"

    def post(self, session: str, result: ProcessResult) -> None:
        """Records a session's result, for this process's own end and for the processes above."""
        if self._own.get(session) == result:
            return
        self._own[session] = result
        if not self._is_first:
            line = json.dumps([self._lineage, session, dataclasses.asdict(result)])
            # One write, so that the lines of two processes do not mix. The newline comes first, so
            # that a line cut short by a full disk does not spoil the next.
            try:
                with open(self._path, "ab", buffering=0, opener=_private) as file:
                    file.write(f"\n{line}".encode())
            except OSError as error:
                reraise_interrupt(error)
                if result.conclusion.status():
                    text = f"the job's exit status will not show what this process found: {error}"
                    logger.error(printable(text))

    def own(self) -> list[ProcessResult]:
        return list(self._own.values())

    def descendants(self) -> list[ProcessResult]:
        """The latest result of each session in the processes below this one."""
        latest, lines = {}, []
        with ignoring(OSError):
            lines = self._path.read_bytes().splitlines()
        for line in lines:
            with ignoring(ValueError, TypeError, KeyError):
                lineage, session, data = json.loads(line)
                if lineage.startswith(self._lineage) and lineage != self._lineage:
                    name, gaps = data["conclusion"]["name"], data["conclusion"]["gaps"]
                    conclusion = Conclusion(name, tuple(Gap(**gap) for gap in gaps))
                    latest[lineage, session] = ProcessResult(**{**data, "conclusion": conclusion})
        return list(latest.values())

    def close(self) -> None:
        if self._is_first:
            with ignoring(OSError):
                self._path.unlink()


_tree: ProcessTree | None = None


def join() -> ProcessTree:
    global _tree
    _tree = _tree or ProcessTree()
    return _tree


def joined() -> ProcessTree | None:
    """None unless this process, or one above it, has started a tree."""
    return join() if _tree or _VARIABLE in os.environ else None


def name() -> str | None:
    """An id that is the same in every process of the tree."""
    return Path(os.environ.get(_VARIABLE, "").rpartition(_SEPARATOR)[0]).name or None


def token() -> str:
    """Not from `random`, whose state belongs to the user's program."""
    return os.urandom(6).hex()


def closing_lines(results: Sequence[ProcessResult]) -> list[str]:
    """What all the processes found, for after their own summaries: a killed one printed none."""
    whole = Conclusion.together([result.conclusion for result in results])
    counts = Counter(result.conclusion.name for result in results)
    verdict = {
        FAILED: f"{MISMATCH} in this job. ",
        UNDECIDED: "Something in this job differs from eager, and could not be judged. ",
        UNCHECKED: f"{NOTHING_CHECKED} in this job. ",
    }.get(whole.name, "")
    missing = () if whole.name in (FAILED, VERIFIED) else whole.missing
    return [
        f"The whole job, by process: {', '.join(f'{n} {name}' for name, n in counts.items())}",
        *capped(_findings(results)),
        *capped(f"missing: {text}" for text in missing),
        f"  {verdict}Conclusion: {whole.name}.",
    ]


def _findings(results: Sequence[ProcessResult]) -> Iterator[str]:
    for result in results:
        yield from (f"pid {result.pid}: {line}" for line in result.findings)
        if result.findings and result.report:
            yield f"pid {result.pid}: see {result.report}"


def _temporary_folder() -> Path:
    """`tempfile` would raise if there is none, and would fix its answer for the user's program."""
    folders = [os.environ.get("TMPDIR"), os.environ.get("TEMP"), "/tmp", "/dev/shm"]
    usable = (f for f in folders if f and os.path.isabs(f) and os.access(f, os.W_OK))
    with ignoring(OSError):  # the working directory may have been deleted
        return Path(next(usable, ".")).absolute()
    return Path()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _after_fork() -> None:
    global _tree
    _tree = ProcessTree() if _tree else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
