"""ACCCHECK_TRACE_CRASH: each launch is on disk while it runs, in case the process dies in it.

A thread's folder holds a dump of the launch, and a report that says it crashed. The report is
written last and removed first, so it exists only beside the whole dump of a running launch.
"""

from __future__ import annotations

import shlex
import shutil
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..base import dump_files
from ..base.devices import wait_for
from ..base.formats import write_text
from ..base.guard import guard
from ..base.log import logger, printable, rank
from ..base.skips import SkipReason
from ..dumps import kernel_dump
from ..dumps.kernel_dump import replay_script
from ..dumps.support import copy_support
from ..report import store
from ..report.records import Failure, KernelRecord
from ..report.results import Report
from ..session.state import Session, environment
from ..snapshot import Snapshot
from .check import LaunchSchedule, LaunchSite
from .checked_launch import CheckedLaunch
from .failures import describe
from .launch_loop import Listener, SavedInputs

FOLDER = "in_flight"


class CrashTracing(Listener):
    """Keeps each launch of one call on disk while it runs, whether or not it is checked."""

    turn = -1  # the kernel check may itself launch the kernel, and runs other code afterwards

    def __init__(self, schedule: LaunchSchedule) -> None:
        """Make it before the call's launches are counted."""
        self._schedule, self.needs = schedule, set(schedule.checks)
        self._launched = {id(s.record): s.record.launches for s in schedule.sites if s.record}
        self._record = _Records.of(schedule.session).mine()

    def before(self, site: LaunchSite, arguments: Sequence[Any], saved: SavedInputs) -> None:
        kernel = site.kernel
        if not (kernel and self._schedule.settings.kernels.matches(kernel.name, kernel.id)):
            return
        self._launched[id(site.record)] += 1
        invocation = self._launched[id(site.record)]
        named = dict(zip(site.step.arguments, arguments, strict=True))
        if site.step.call is not None:
            del named[site.step.arguments[site.step.call]]
        snapshot, description = Snapshot(site.name, invocation, named), None
        if check := next((check for check in site.checks if not check.unit.skip), None):
            with guard(f"describing {site.name} for a replay"):
                description, snapshot = (
                    describe(self._schedule, check),
                    CheckedLaunch.ahead(check, invocation, saved[check]).snapshot(),
                )
        devices = {str(value.device) for value in arguments if torch.is_tensor(value)}
        with self._schedule.session.folder.writing():
            self._record.write(site, snapshot, description, devices)

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        self._record.clear()

    def give_up(self, site: LaunchSite, reason: SkipReason) -> None:
        why = f"has launches that a crash would not be traced to: {reason}"
        self._schedule.session.note(self._schedule.graph, why)


class _Records:
    """Holds a session's launch records, one for each thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._by_thread: dict[int, _LaunchRecord] = {}

    @classmethod
    def of(cls, session: Session) -> _Records:
        return session.state_for(cls, lambda: cls(session))

    def mine(self) -> _LaunchRecord:
        if (thread := threading.get_ident()) not in self._by_thread:
            self._by_thread[thread] = _LaunchRecord(self._session)
            self._session.on_close(self._by_thread[thread].close)
        return self._by_thread[thread]


class _LaunchRecord:
    """The folder that holds the launch which one thread is in."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._folder: Path | None = None
        self._devices: set[str] | None = None  # while a launch is on disk
        self._device_failed = False

    def write(
        self,
        site: LaunchSite,
        snapshot: Snapshot,
        script: kernel_dump.KernelDump | None,
        devices: set[str],
    ) -> None:
        self.clear()  # an earlier launch may have raised
        if self._device_failed:
            return
        if self._folder is None:
            with self._session.writing():
                self._folder = self._session.folder.subfolder(FOLDER)
            if self._folder is None:
                return
            copy_support(self._folder)
        folder, self._devices = self._folder, devices
        fits = snapshot.size <= self._session.settings.max_disk
        # Without room for the inputs, the name is still worth having.
        with self._session.folder.writing():
            if script:
                kernel_dump.describe(folder, script)
                write_text(folder / dump_files.SCRIPT, replay_script(script))
            if fits:
                snapshot.save(folder / dump_files.FIRST_LAUNCH)
        assert site.record is not None
        store.save(_report(site.record, snapshot.invocation, folder), folder)

    def clear(self) -> None:
        """A GPU reports a bad address only when it is waited for, and the launch then stays."""
        if self._devices is None or self._folder is None or self._device_failed:
            return
        try:
            for device in self._devices:
                wait_for(device)
        except RuntimeError as error:
            self._device_failed = True
            logger.error(printable(f"A LAUNCH CRASHED ({error}): acccheck report {self._folder}"))
            return
        self._devices = None
        with self._session.folder.writing():
            for name in (
                store.FILE_NAME,
                dump_files.FIRST_LAUNCH,
                dump_files.SCRIPT,
                dump_files.UNIT,
            ):
                (self._folder / name).unlink(missing_ok=True)

    def close(self) -> None:
        """A launch that raised is kept if the program ends of an error; Ctrl-C is not one."""
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        crashed = self._device_failed or (
            self._devices is not None and isinstance(error, Exception)
        )
        if self._folder and not crashed:
            shutil.rmtree(self._folder, ignore_errors=True)


def _report(record: KernelRecord, invocation: int, folder: Path) -> Report:
    snapshot, script = (
        n if (folder / n).exists() else None for n in (dump_files.FIRST_LAUNCH, dump_files.SCRIPT)
    )
    lines = [
        f"kernel={record.name} invocation=#{invocation} CRASHED: the process ended during this "
        "launch, unless it is still running",
        f"  Its inputs: {folder / snapshot if snapshot else 'too large, or the disk was full'}",
    ]
    if record.source:
        lines.append(f"  Source: {record.source}")
    if snapshot and script:
        lines.append(f"  Replay: {shlex.join(['python', str(folder / script)])}")
    failure = Failure(
        level="kernel",
        name=record.name,
        invocation=invocation,
        message="\n".join(map(printable, lines)),
        id=record.id,
        graph=record.graph,
        ops=record.ops,
        source=record.source,
        snapshot=snapshot,
        script=script,
        details={"crashed": True},
    )
    same = {name: getattr(record, name) for name in ("name", "backend", "id", "graph", "ops")}
    return Report([KernelRecord(failed=1, **same)], [], [failure], environment(), rank())
