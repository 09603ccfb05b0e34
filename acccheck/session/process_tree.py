"""A process and all those that it starts, so that it can answer for them when it ends.

The first process names a temporary file in the environment, which its descendants inherit. Whenever
a session's conclusion changes, its process appends a line to that file. So the line is there even
if the process is then killed, and no other job can add one, whatever ACCCHECK_DIR it writes to.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..base.log import logger, printable
from ..report.conclusion import FAILED, UNCHECKED, UNDECIDED, VERIFIED, Conclusion, Gap
from ..report.summary import MISMATCH, NOTHING_CHECKED, capped

# The file's path, then a token for each process from the first one down to this one.
_VARIABLE = "_ACCCHECK_FAMILY"
_SEPARATOR = "|"


@dataclass(frozen=True)
class ProcessResult:
    """Where one session stands."""

    conclusion: Conclusion
    binding: bool  # whether its settings ask for an exit status
    finished: bool = True
    findings: Sequence[str] = ()  # the summary's first lines on what differs from eager
    report: str | None = None
    pid: int = dataclasses.field(default_factory=os.getpid)


class ProcessTree:
    """This process's place among its relatives. Making one passes it on to future children."""

    def __init__(self) -> None:
        path, _, above = os.environ.get(_VARIABLE, "").rpartition(_SEPARATOR)
        self._is_first = not path
        self._path = Path(path) if path else _temporary_folder() / f"acccheck_{token()}{token()}"
        self._lineage = f"{above}{token()}/"
        self._own: dict[str, ProcessResult] = {}
        os.environ[_VARIABLE] = f"{self._path}{_SEPARATOR}{self._lineage}"

    def post(self, session: str, standing: ProcessResult) -> None:
        if self._own.get(session) == standing:
            return
        self._own[session] = standing
        if not self._is_first:
            line = json.dumps([self._lineage, session, dataclasses.asdict(standing)])
            # One write, so that the lines of two processes do not mix. The newline comes first, so
            # that a line cut short by a full disk does not spoil the next.
            try:
                with open(self._path, "ab", buffering=0, opener=_private) as file:
                    file.write(f"\n{line}".encode())
            except OSError as error:
                if standing.conclusion.status():
                    text = f"the job's exit status will not show what this process found: {error}"
                    logger.error(printable(text))

    def own(self) -> list[ProcessResult]:
        return list(self._own.values())

    def descendants(self) -> list[ProcessResult]:
        """The latest word of each of their sessions."""
        latest, lines = {}, []
        with contextlib.suppress(OSError):
            lines = self._path.read_bytes().splitlines()
        for line in lines:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                lineage, session, data = json.loads(line)
                if lineage.startswith(self._lineage) and lineage != self._lineage:
                    name, gaps = data["conclusion"]["name"], data["conclusion"]["gaps"]
                    conclusion = Conclusion(name, tuple(Gap(**gap) for gap in gaps))
                    latest[lineage, session] = ProcessResult(**{**data, "conclusion": conclusion})
        return list(latest.values())

    def close(self) -> None:
        if self._is_first:
            with contextlib.suppress(OSError):
                self._path.unlink()


_family: ProcessTree | None = None


def join() -> ProcessTree:
    global _family
    _family = _family or ProcessTree()
    return _family


def joined() -> ProcessTree | None:
    """None in a process that has no relative to tell, and none to answer for."""
    return join() if _family or _VARIABLE in os.environ else None


def name() -> str | None:
    """The same in every process of a family."""
    return Path(os.environ.get(_VARIABLE, "").rpartition(_SEPARATOR)[0]).name or None


def token() -> str:
    """Not from `random`, whose state belongs to the user's program."""
    return os.urandom(6).hex()


def closing_lines(standings: Sequence[ProcessResult]) -> list[str]:
    """What all the processes found, for after their own summaries: a killed one printed none."""
    whole = Conclusion.together([standing.conclusion for standing in standings])
    counts = Counter(standing.conclusion.name for standing in standings)
    verdict = {
        FAILED: f"{MISMATCH} in this job. ",
        UNDECIDED: "Something in this job differs from eager, and could not be judged. ",
        UNCHECKED: f"{NOTHING_CHECKED} in this job. ",
    }.get(whole.name, "")
    missing = () if whole.name in (FAILED, VERIFIED) else whole.missing
    return [
        f"The whole job, by process: {', '.join(f'{n} {name}' for name, n in counts.items())}",
        *capped(_findings(standings)),
        *capped(f"missing: {text}" for text in missing),
        f"  {verdict}Conclusion: {whole.name}.",
    ]


def _findings(standings: Sequence[ProcessResult]) -> Iterator[str]:
    for standing in standings:
        yield from (f"pid {standing.pid}: {line}" for line in standing.findings)
        if standing.findings and standing.report:
            yield f"pid {standing.pid}: see {standing.report}"


def _temporary_folder() -> Path:
    """`tempfile` would raise if there is none, and would fix its answer for the user's program."""
    folders = [os.environ.get("TMPDIR"), os.environ.get("TEMP"), "/tmp", "/dev/shm"]
    return Path(next((f for f in folders if f and os.access(f, os.W_OK)), ".")).absolute()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _after_fork() -> None:
    global _family
    _family = ProcessTree() if _family else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
