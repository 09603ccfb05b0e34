"""Which session is in force: the innermost `checking()` block's, or else the environment's."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import multiprocessing.util
import os
import shlex
from collections.abc import Iterator

from .errors import SettingError
from .exit_status import LAST, fail_at_exit
from .report.folder import RunFolder
from .report.jobs import placement
from .report.log import logger, printable, rank
from .report.summary import NOTHING_CHECKED
from .session import Session
from .settings import Settings, interpreting, unknown_variables


@dataclasses.dataclass
class _Process:
    """Not per thread: a backward pass belongs to the block that started it."""

    # None is a block that ACCCHECK_RANKS leaves this rank out of.
    blocks: list[Session | None] = dataclasses.field(default_factory=list)
    ambient: Session | None = None  # the environment's, from when it first asked for checking
    ambient_on: bool = False
    bystander: bool = False  # other ranks check, and ACCCHECK_RANKS leaves this one out
    has_read: bool = False  # the environment
    warned: set[str] = dataclasses.field(default_factory=set)
    had_session: bool = False


_process = _Process()


def current() -> Session | None:
    """Cheap enough for every call of every graph."""
    if _process.blocks:
        return _process.blocks[-1]
    return _process.ambient if _process.ambient_on else None


def for_call() -> Session | None:
    """`current`, for a graph that may have been loaded with no compilation to read the settings."""
    if not (_process.has_read or _process.blocks):
        _process.has_read = True
        try:
            refresh()
        except SettingError as error:
            logger.error(printable(f"{error}. The program runs unchecked."))
    return current()


def is_bystander() -> bool:
    return _process.blocks[-1] is None if _process.blocks else _process.bystander


def requested() -> bool:
    """Whether the environment asks for checking. Raises SettingError."""
    return Settings.from_environment(os.environ).active


def refresh() -> Session | None:
    """Reads the environment, as each compilation does. Raises SettingError."""
    if _process.blocks:
        return current()
    interpreting(os.environ)
    settings = Settings.from_environment(os.environ)
    _process.has_read = True
    _process.bystander = _is_left_out(settings)
    if _process.bystander:
        settings = dataclasses.replace(settings, mode="off")
        _process.had_session = True
    _warn_of_unknown_variables()
    _process.ambient_on = settings.active
    if settings.active:
        _use_for_ambient(settings)
    return current()


@contextlib.contextmanager
def block(settings: Settings, *, quiet: bool = False) -> Iterator[Session]:
    """A session of its own for what is compiled and run inside."""
    session, level = Session(settings), logger.level
    _warn_of_unknown_variables()
    entry = None if rank() is not None and _is_left_out(settings) else session
    _process.blocks.append(entry)
    _process.had_session = True
    logger.setLevel(settings.log.upper())
    try:
        yield session
    finally:
        _process.blocks.pop(max(i for i, other in enumerate(_process.blocks) if other is entry))
        _end(session, quiet=quiet or entry is None)
        logger.setLevel(level)


def finish() -> Session | None:
    """Ends the environment's session, with its summary."""
    session, _process.ambient = _process.ambient, None
    if session is not None:
        _end(session, quiet=False)
    return session


def finish_unused(started: float) -> None:
    """For a process that asked for checking and compiled nothing: it must not look clean."""
    settings = Settings.from_environment(os.environ)
    if _process.had_session or not settings.active:
        return
    if RunFolder(settings.dir, 0).others_wrote(started):
        # A launcher such as torchrun, whose workers have had their say.
        command = shlex.join(["acccheck", "report", str(settings.dir)])
        logger.warning(printable(f"This process compiled nothing. For what others did: {command}"))
    else:
        refresh()
        finish()


def _end(session: Session, *, quiet: bool) -> None:
    session.close(quiet=quiet)
    if session.settings.on_fail == "exit" and session.report.failures:
        fail_at_exit()


def _use_for_ambient(settings: Settings) -> None:
    if _process.ambient is not None and _process.ambient.settings.dir != settings.dir:
        finish()
    if _process.ambient is None:
        _start_ambient(settings)
    elif _process.ambient.settings != settings:
        _process.ambient.settings = settings
    logger.setLevel(settings.log.upper())


def _start_ambient(settings: Settings) -> None:
    _process.ambient = Session(settings)
    _process.had_session = True
    atexit.unregister(finish)
    atexit.register(finish)
    _finish_with_worker()


def _finish_with_worker(_: object = None) -> None:
    # A forked multiprocessing worker leaves through os._exit, which runs no atexit handler.
    multiprocessing.util.Finalize(None, _finish_if_used, exitpriority=LAST)


def _finish_if_used() -> None:
    session = _process.ambient
    if session is not None and (session.report.kernels or session.report.graphs):
        finish()


def _after_fork() -> None:
    """A child reports its own launches, in a folder of its own, and is silent if it has none."""
    atexit.unregister(finish)
    atexit.register(_finish_if_used)
    if (parent := current()) is not None:
        _process.blocks, _process.ambient = [], Session(parent.settings)
        _process.ambient_on = True
    else:
        _process.ambient = None


def _warn_of_unknown_variables() -> None:
    for warning in unknown_variables(os.environ):
        _warn_once(warning)


def _is_left_out(settings: Settings) -> bool:
    """By ACCCHECK_RANKS. If every rank is, rank 0 says so."""
    if settings.ranks is None or (rank() or 0) in settings.ranks:
        return False
    size = placement()["world_size"] or 1
    if not rank() and min(settings.ranks) >= size:
        _warn_once(f"{NOTHING_CHECKED}: ACCCHECK_RANKS names no rank of this job, which has {size}")
    return True


def _warn_once(warning: str) -> None:
    if warning not in _process.warned:
        _process.warned.add(warning)
        logger.warning(printable(warning))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
    multiprocessing.util.register_after_fork(_process, _finish_with_worker)
