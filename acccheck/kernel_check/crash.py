"""ACCCHECK_TRACE_CRASH: each launch is on disk while it runs, in case the process dies in it.

A thread's folder holds a dump of the launch, and a report that says it crashed. The report is
written last and removed first, so it exists only beside the whole dump of a running launch.
"""

from __future__ import annotations

import shlex
import shutil
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..base import dump_files
from ..base.devices import wait_for
from ..base.files import write_text
from ..base.guard import guard, swallowed
from ..base.isolation import plain_modes
from ..base.log import logger, printable, rank
from ..dumps import kernel_dump
from ..dumps.kernel_script import replay_script
from ..dumps.support import copy_support
from ..report import store
from ..report.records import Failure, KernelRecord
from ..report.results import Report
from ..session.state import Session, environment
from ..snapshot import Snapshot
from .call import LaunchHooks
from .check import LaunchSite
from .checked_launch import CheckedLaunch
from .dumping import describe
from .saved_inputs import SavedInputs
from .schedule import LaunchSchedule

FOLDER = "in_flight"


class TracedCall:
    """Goes round the call's own hooks, which are None if the budget leaves it unchecked."""

    def __init__(
        self, schedule: LaunchSchedule, launched: Mapping[int, int], call: LaunchHooks | None
    ) -> None:
        """`launched` has each kernel's launches before this call, by the `id` of its record."""
        self._schedule, self._call = schedule, call
        self._launched, self._saved = Counter(launched), SavedInputs()
        self._flight = _Flights.of(schedule.session).mine()

    def before(self, index: int, *arguments: Any) -> None:
        site, settings = self._schedule.sites[index], self._schedule.settings
        try:
            with plain_modes():
                for check, variable in site.before:
                    self._saved.keep(check, variable, arguments[variable.position])
                self._saved.protect([arguments[i] for i in site.written], site.name)
                if (kernel := site.kernel) and settings.kernels.matches(kernel.name, kernel.id):
                    self._write(site, arguments)
        except Exception as error:
            reason = swallowed(f"tracing {site.name}", error)
            why = f"has launches that a crash would not be traced to: {reason}"
            self._schedule.session.note(self._schedule.graph, why)
        if self._call:
            self._call.before(index, *arguments)

    def after(self, index: int, *results: Any) -> None:
        site = self._schedule.sites[index]
        self._flight.land()
        with guard("keeping results"):  # the launch that needs them will go without a script
            for check, variable in site.after:
                self._saved.keep(check, variable, results[variable.position])
        self._saved.release(site.ending)
        if self._call:
            self._call.after(index, *results)

    def _write(self, site: LaunchSite, arguments: Sequence[Any]) -> None:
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
                    CheckedLaunch.ahead(check, invocation, self._saved.peek(check)).snapshot(),
                )
        devices = {str(value.device) for value in arguments if torch.is_tensor(value)}
        with self._schedule.session.folder.writing():
            self._flight.take_off(site, snapshot, description, devices)


class _Flights:
    """A session's, one for each thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._by_thread: dict[int, _Flight] = {}

    @classmethod
    def of(cls, session: Session) -> _Flights:
        return session.state_for(cls, lambda: cls(session))

    def mine(self) -> _Flight:
        if (thread := threading.get_ident()) not in self._by_thread:
            self._by_thread[thread] = _Flight(self._session)
            self._session.on_close(self._by_thread[thread].close)
        return self._by_thread[thread]


class _Flight:
    """The launch that one thread is in."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._folder: Path | None = None
        self._devices: set[str] | None = None  # while a launch is on disk
        self._device_failed = False

    def take_off(
        self,
        site: LaunchSite,
        snapshot: Snapshot,
        script: kernel_dump.KernelDump | None,
        devices: set[str],
    ) -> None:
        self.land()  # an earlier launch may have raised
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

    def land(self) -> None:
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
