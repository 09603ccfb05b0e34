"""Decides which session is in force, and closes the sessions as the process ends.

It is that of the innermost `checking()` block, or else the ambient one, which the environment
variables ask for. A forked child gets a session of its own, with its parent's settings.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import dataclasses
import functools
import os
import shlex
import sys
from collections.abc import Iterator

from ..base.errors import SettingError
from ..base.guard import guard
from ..base.locks import fork_safe_lock
from ..base.log import logger, printable, rank
from ..base.parsing import interpreting
from ..report.conclusion import UNCHECKED, Conclusion, Gap
from ..report.merge import world_size
from ..report.summary import NOTHING_CHECKED
from ..settings import Settings, unknown_variables
from . import exit_status
from .exit_status import at_end, is_error
from .state import Session, sets_status

# `os._exit` is how a watchdog ends a job that hangs, so we must not wait for ever ourselves.
_PATIENCE = 5  # seconds, for a session that another thread keeps locked
_OMP_PAUSE_SOFT = 1  # from omp.h
_TOO_LATE = (
    "Checking was switched on after some code had been compiled. That code RUNS UNCHECKED until it "
    "is compiled again: call torch.compiler.reset(), or use acccheck.checking(), which does."
)


@dataclasses.dataclass
class _ProcessState:
    """What is in force in this process, and what decides its exit status.

    It is not per thread, since a backward pass belongs to the block that started it.
    """

    # None is a block that ACCCHECK_RANKS leaves this rank out of.
    blocks: list[Session | None] = dataclasses.field(default_factory=list)
    ambient: Session | None = None  # the environment's, from when it first asked for checking
    ambient_on: bool = False
    rank_is_excluded: bool = False  # other ranks check, and ACCCHECK_RANKS leaves this one out
    has_read: bool = False  # the environment
    had_session: bool = False
    has_unchecked_code: bool = False  # compiled while checking was off, and not yet mentioned
    # How the process ends.
    announced: bool = False  # it is the job's first, and so says if the job compiles nothing
    status_settings: Settings | None = None  # those that ask for an exit status
    supervised: bool = False  # `acccheck run` has the last word on the job
    cut_short: bool = False
    status: int | None = None  # once it has ended


_process = _ProcessState()
# Held to change which session is in force. Two threads may load their first graphs at once.
_lock = fork_safe_lock()


def current() -> Session | None:
    """The session in force, or None if checking is off. Cheap enough for every call of a graph."""
    if _process.blocks:
        return _process.blocks[-1]
    return _process.ambient if _process.ambient_on else None


def for_call() -> Session | None:
    """`current`, for a graph that may have been loaded with no compilation to read the settings."""
    if not (_process.has_read or _process.blocks):
        refresh_or_log()
    return current()


def refresh_or_log() -> Session | None:
    """`read_environment` for a program that is under way, which a wrong setting must not stop."""
    with guard("starting a session"):
        try:
            return read_environment()
        except SettingError as error:
            logger.error(printable(f"{error}. The program runs unchecked."))
    _process.has_read = True
    return None


def rank_is_excluded() -> bool:
    """Whether other ranks check, and ACCCHECK_RANKS leaves this one out."""
    return _process.blocks[-1] is None if _process.blocks else _process.rank_is_excluded


def requested() -> bool:
    """Whether the environment asks for checking. Raises SettingError."""
    return Settings.from_environment(os.environ).active


def refresh() -> Session | None:
    """`read_environment` for a compilation. If checking is off, its code will have no checks."""
    session = read_environment()
    if not (session or rank_is_excluded() or _process.has_unchecked_code):
        _process.has_unchecked_code = True
        # Nothing of ours runs as that code does. So look again after each cell, and at the end.
        atexit.unregister(_notice_late_switch)
        atexit.register(_notice_late_switch)
        ipython = sys.modules.get("IPython")
        if shell := ipython and ipython.get_ipython():
            shell.events.register("post_run_cell", _notice_late_switch)
    return session


def _notice_late_switch(cell: object = None) -> None:
    with contextlib.suppress(SettingError):  # the next compilation will say it
        if _process.has_unchecked_code and requested():
            _process.has_unchecked_code = False
            logger.warning(_TOO_LATE)


def read_environment() -> Session | None:
    """Starts, changes or ends the ambient session, and gives `current`. Raises SettingError."""
    if _process.blocks:
        return current()
    interpreting(os.environ)
    settings = Settings.from_environment(os.environ)
    with _lock:
        _process.rank_is_excluded = _is_left_out(settings)
        if _process.rank_is_excluded:
            settings = dataclasses.replace(settings, mode="off")
            _process.had_session = True
            _post_left_out(settings, is_block=False)
        _warn_of_unknown_variables()
        if settings.active:
            _notice_late_switch()
            _use_for_ambient(settings)
        _process.ambient_on, _process.has_read = settings.active, True
    return current()


@contextlib.contextmanager
def block(settings: Settings, *, quiet: bool = False) -> Iterator[Session]:
    """A session of its own for what is compiled and run inside."""
    session, level = Session(settings), logger.level
    _warn_of_unknown_variables()
    entry = None if rank() is not None and _is_left_out(settings) else session
    if sets_status(settings, is_block=True):
        _watch_end(settings)
    if entry is None:
        _post_left_out(settings, is_block=True)
    _process.blocks.append(entry)
    _process.had_session = True
    logger.setLevel(settings.log.upper())
    finished = True
    try:
        yield session
    except BaseException as error:
        finished = not is_error(error)
        raise
    finally:
        # A forked child has left its parent's blocks, and the parent closes them.
        with _lock:
            if places := [i for i, other in enumerate(_process.blocks) if other is entry]:
                _process.blocks.pop(places[-1])
        if places:
            with guard("closing a session"):
                session.close(quiet=quiet or entry is None, finished=finished)
        logger.setLevel(level)


def watch_job(*, announced: bool) -> None:
    """At `import torch`, since a process that never compiles may start others that do."""
    _process.announced |= announced
    at_end(_end_process)
    with contextlib.suppress(SettingError):  # the first compilation, or the end, will say it
        if (settings := Settings.from_environment(os.environ)).active:
            _watch_end(settings)


def withdraw_announcement() -> None:
    """Drops the closing "nothing was checked", since the user has just been told why."""
    _process.announced = False


def supervised() -> None:
    """Notes that `acccheck run` started this process, and will sum up the job itself."""
    _process.supervised = True


def cut_short() -> None:
    """For a caller who sees the program end with an error, which exit handlers cannot."""
    _process.cut_short = True


def _watch_end(settings: Settings) -> None:
    exit_status.join()
    at_end(_end_process)
    if sets_status(settings, is_block=False):
        _process.status_settings = settings


def _end_process(normally: bool) -> int:
    """Closes what is open, says what the job's other processes found, and gives the exit status."""
    if _process.status is None:
        _process.status = 0
        finished = normally and not _process.cut_short
        tree = exit_status.joined()
        others = tree.descendants() if tree else []
        if _process.announced and not _process.had_session:
            _explain_idleness(others)
        _close_sessions(finished=finished)
        if tree:
            _process.status = _conclude(tree.own(), others)
            tree.close()
    return _process.status


def _explain_idleness(others: list[exit_status.ProcessResult]) -> None:
    """For a process that asked for checking and compiled nothing: it must not look clean."""
    try:
        settings = Settings.from_environment(os.environ)
        if not others:
            read_environment()  # starts a session, whose summary will say so
        elif settings.active:
            # A launcher such as torchrun, whose workers have had their say.
            command = shlex.join(["acccheck", "report", str(settings.dir)])
            text = f"This process compiled nothing. For what others did: {command}"
            logger.warning(printable(text))
    except SettingError as error:
        logger.error(printable(str(error)))


def _close_sessions(*, finished: bool) -> None:
    """Blocks are still open if the program called `os._exit` in one."""
    sessions = [*reversed(_process.blocks), _process.ambient]
    _process.blocks, _process.ambient = [], None
    for session in filter(None, sessions):
        if (session.is_used or _process.had_session) and session.lock.acquire(timeout=_PATIENCE):
            try:
                with guard("closing a session"):  # what it posted before still sets the status
                    session.close(finished=finished)
            finally:
                session.lock.release()


def _conclude(own: list[exit_status.ProcessResult], others: list[exit_status.ProcessResult]) -> int:
    status_settings, is_idle = _process.status_settings, not (own or others)
    if status_settings:
        own, others = ([s for s in results if s.binding] for results in (own, others))
    if others and not _process.supervised:
        for line in exit_status.closing_lines([*own, *others]):
            logger.warning(printable(line))
    # A data loader or a compile worker has nothing to answer for, even under ACCCHECK_STRICT.
    if not (status_settings and (own or others or (is_idle and _process.announced))):
        return 0
    whole = Conclusion.together([result.conclusion for result in (*own, *others)])
    status = whole.status(strict=status_settings.strict)
    if status != whole.status() and not _process.supervised:
        logger.warning(whole.refusal()[0])
    return status


def _post_left_out(settings: Settings, *, is_block: bool) -> None:
    """Such a rank writes no report, but a job that lacks it is not verified."""
    if tree := exit_status.joined():
        gap = Gap("some ranks were left out by ACCCHECK_RANKS. Unset it")
        binding = sets_status(settings, is_block=is_block)
        tree.post("left out", exit_status.ProcessResult(Conclusion(UNCHECKED, (gap,)), binding))


def _use_for_ambient(settings: Settings) -> None:
    _watch_end(settings)
    if _process.ambient is not None and _process.ambient.settings.dir != settings.dir:
        _process.ambient.close()
        _process.ambient = None
    if _process.ambient is None:
        _process.ambient = Session(settings, is_block=False)
    elif _process.ambient.settings != settings:
        _process.ambient.settings = settings
    _process.had_session = True
    logger.setLevel(settings.log.upper())


def _before_fork() -> None:
    """Ends the OpenMP threads that our eager ops may have started. They come back when needed.

    GNU OpenMP hangs in a forked child whose parent has run a parallel op. A program that gets away
    with forking because it has run none must not hang because we have.
    """
    if _process.had_session and (core := sys.modules.get("torch._C")):
        with guard("preparing a fork"):
            # Absent if torch was built without OpenMP, or with a version before 5.0.
            if pause := getattr(ctypes.CDLL(core.__file__), "omp_pause_resource_all", None):
                pause(_OMP_PAUSE_SOFT)


def _after_fork() -> None:
    """A child reports its own launches, in a folder of its own, and is silent if it has none."""
    parent = current()
    _process.had_session = _process.announced = _process.supervised = False
    _process.status = _process.ambient = None
    _process.has_unchecked_code = False  # the parent says so
    if parent is not None:
        _process.ambient = Session(parent.settings, is_block=bool(_process.blocks))
        _process.blocks, _process.ambient_on = [], True
        at_end(_end_process)


def _warn_of_unknown_variables() -> None:
    for warning in unknown_variables(os.environ):
        _warn_once(warning)


def _is_left_out(settings: Settings) -> bool:
    """By ACCCHECK_RANKS. If every rank is, rank 0 says so."""
    if settings.ranks is None or (rank() or 0) in settings.ranks:
        return False
    size = world_size() or 1
    if not rank() and min(settings.ranks) >= size:
        _warn_once(f"{NOTHING_CHECKED}: ACCCHECK_RANKS names no rank of this job, which has {size}")
    return True


@functools.cache
def _warn_once(warning: str) -> None:
    logger.warning(printable(warning))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
