"""Writes launches to disk: one that failed, a kernel's first, or the one that is running."""

from __future__ import annotations

import ast
import dataclasses
import functools
import shutil
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..base.devices import changed_flags, wait_for
from ..base.dump_files import FIRST_LAUNCH, SCRIPT, UNIT
from ..base.formats import write_text
from ..base.guard import guard
from ..base.log import logger, printable, rank
from ..base.skips import SkipReason
from ..dumps import copy_support, kernel_dump
from ..dumps.kernel_dump import KernelDump, KernelSource
from ..plan import Unit
from ..plan.definitions import Definition, definitions
from ..report.records import REPORT_FILE, FailureKind, KernelRecord
from ..report.results import Report
from ..session.state import Session, environment
from ..snapshot import Snapshot
from ..verdict import Verdict
from .launch_loop import CheckedLaunch, Listener, SavedInputs
from .schedule import KernelCheck, LaunchSchedule, LaunchSite

# Writing or copying this much takes about a second, so the log says so first.
SLOW_BYTES = 512 << 20
# A snapshot's bytes besides its tensors: the zip's headers and the description of each argument.
_OVERHEAD = 1 << 12
IN_FLIGHT = "in_flight"


def dump_first_launch(launch: CheckedLaunch) -> None:
    record = launch.check.blamed_site.record
    is_wanted = record.backend != "extern" or launch.check.session.settings.library
    if is_wanted and not record.folder and (path := save(launch, FIRST_LAUNCH)):
        logger.info(printable(f"kernel={record.name} dumped to {path.parent}"))


def announce(kernel: str, text: str) -> None:
    """One line on what is being done about a kernel, ahead of a step that can take seconds."""
    logger.warning(printable(f"kernel={kernel} {text}"))


def save(launch: CheckedLaunch, name: str, verdict: Verdict | None = None) -> Path | None:
    """Writes a snapshot to the check's folder. None if that cannot take it, as it has then said.

    A replay needs only the arguments, so the results are left out where room is short.
    """
    session, whole = launch.check.session, launch.snapshot(verdict)
    versions = {
        "": whole,
        "eager's results": dataclasses.replace(whole, expected=()),
        "the results": dataclasses.replace(whole, actual=(), expected=()),
    }
    with session.writing():
        path = _folder(launch.check) / name
        fitting = (k for k, v in versions.items() if session.folder.has_room(v.size + _OVERHEAD))
        left_out = next(fitting, "the results")
        snapshot = versions[left_out]
        with session.folder.adding(path, snapshot.size):
            if snapshot.size > SLOW_BYTES:
                announce(whole.name, f"writing {snapshot.size / 2**20:,.0f} MB to {path}")
            snapshot.save(path)
        if snapshot.size < whole.size:
            announce(whole.name, f"{name} lacks {left_out}, to fit in ACCCHECK_MAX_DISK")
        return path
    return None


def _folder(check: KernelCheck) -> Path:
    """One for each place that launches a kernel, since each has a slice of its own."""
    if check.folder is None:
        record, description = check.blamed_site.record, _description(check)
        with check.session.folder.new_dump(record.name) as folder:
            kernel_dump.write_dump(folder, description)
        check.folder = folder
        record.folder = record.folder or check.session.folder.relative(folder)
    return check.folder


def _description(check: KernelCheck) -> KernelDump:
    schedule, unit, sources = check.schedule, check.unit, []
    known = _definitions_in(schedule.names["__file__"])
    for name, site in {site.name: site for site in check.sites if site.name in known}.items():
        definition = known[name]
        if definition.members:
            multi = schedule.names[name]
            picked = multi.picked_kernel or 0
            definition = known[definition.members[picked]]
            unit = _with_arguments(unit, name, multi.arg_index[picked])
        sources.append(KernelSource(name, definition, schedule.launch_config(site)))
    return KernelDump(
        kernel=check.blamed_site.name,
        id=check.blamed_site.record.id,
        graph=schedule.graph,
        unit=unit,
        sources=tuple(sources),
        tolerance=str(schedule.settings.tolerance) if schedule.settings.tolerance else "",
        options=schedule.options,
        precision=changed_flags(),
    )


# A wrapper's file is named after its content. A step has a forward, a backward and an optimizer.
@functools.lru_cache(maxsize=8)
def _definitions_in(path: str) -> dict[str, Definition]:
    return definitions(Path(path).read_text(encoding="utf-8"))


def _with_arguments(unit: Unit, kernel: str, parts: list[slice]) -> Unit:
    """A multi-kernel is given the arguments of all its members; the one that ran takes some."""

    def narrowed(line: str) -> str:
        if not line.startswith(f"{kernel}.run("):
            return line
        (call,) = (node for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Expr))
        arguments = [ast.unparse(a) for part in parts for a in call.value.args[part]]  # type: ignore[attr-defined]
        return f"{kernel}.run({', '.join(arguments)})"

    return dataclasses.replace(unit, launch=tuple(map(narrowed, unit.launch)))


class CrashTracing(Listener):
    """ACCCHECK_TRACE_CRASH: keeps each launch of one call on disk while it runs, checked or not.

    A thread's folder holds a dump of the launch, and a report that says it crashed. The report is
    written last and removed first, so it exists only beside the whole dump of a running launch.
    """

    turn = -1  # the kernel check may itself launch the kernel, and runs other code afterwards

    def __init__(self, schedule: LaunchSchedule) -> None:
        """Make it before the call's launches are counted."""
        self._schedule, self.needs = schedule, set(schedule.checks)
        self._launched = {site.record.id: site.record.launches for site in schedule.sites}
        session, thread = schedule.session, threading.get_ident()
        by_thread: dict[int, _LaunchInFlight] = session.state_for(CrashTracing, dict)
        self._on_disk = by_thread[thread] = by_thread.get(thread) or _LaunchInFlight(session)

    def before(self, site: LaunchSite, arguments: Sequence[Any], saved: SavedInputs) -> None:
        if not (site.kernel and self._schedule.settings.kernels.matches(site.name, site.record.id)):
            return
        invocation = self._launched[site.record.id] = self._launched[site.record.id] + 1
        named = dict(zip(site.step.arguments, arguments, strict=True))
        if site.step.call is not None:
            del named[site.step.arguments[site.step.call]]
        snapshot, dump = Snapshot(site.name, invocation, named), None
        if check := next((check for check in site.checks if not check.unit.skip), None):
            with guard(f"describing {site.name} for a replay"):
                launch = CheckedLaunch.ahead(check, invocation, saved)
                dump, snapshot = _description(check), launch.snapshot()
        devices = {str(value.device) for value in arguments if torch.is_tensor(value)}
        with self._schedule.session.folder.writing():
            self._on_disk.write(site, snapshot, dump, devices)

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        self._on_disk.clear()

    def give_up(self, site: LaunchSite, reason: SkipReason) -> None:
        why = f"has launches that a crash would not be traced to: {reason}"
        self._schedule.session.note(self._schedule.graph, why)


class _LaunchInFlight:
    """The folder that holds the launch which one thread is in."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._folder: Path | None = None
        self._devices: set[str] | None = None  # while a launch is on disk
        self._device_failed = False
        session.on_close(self.close)

    def write(
        self, site: LaunchSite, snapshot: Snapshot, dump: KernelDump | None, devices: set[str]
    ) -> None:
        """Call it within `RunFolder.writing`."""
        self.clear()  # an earlier launch may have raised
        if self._device_failed:
            return
        if self._folder is None:
            with self._session.lock:
                self._folder = self._session.folder.subfolder(IN_FLIGHT)
            copy_support(self._folder)
        folder, self._devices = self._folder, devices
        # Without room for the inputs, the name is still worth having.
        with self._session.folder.writing():
            if dump:
                kernel_dump.describe(folder, dump)
                write_text(folder / SCRIPT, kernel_dump.replay_script(dump))
            if snapshot.size <= self._session.settings.max_disk:
                snapshot.save(folder / FIRST_LAUNCH)
        _crash_report(site, snapshot.invocation, folder).save(folder)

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
            for name in (REPORT_FILE, FIRST_LAUNCH, SCRIPT, UNIT):
                (self._folder / name).unlink(missing_ok=True)

    def close(self) -> None:
        """A launch that raised is kept if the program ends of an error; Ctrl-C is not one."""
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        has_raised = self._devices is not None and isinstance(error, Exception)
        if self._folder and not (has_raised or self._device_failed):
            shutil.rmtree(self._folder, ignore_errors=True)


def _crash_report(site: LaunchSite, invocation: int, folder: Path) -> Report:
    inputs, record = folder / FIRST_LAUNCH, site.record
    finding = site.finding(
        FailureKind.CRASH,
        invocation,
        site.ops,
        what="the process ended during this launch, unless it is still running",
        notes=[f"Its inputs: {inputs if inputs.exists() else 'too large, or the disk was full'}"],
        dump=folder,
        snapshot=FIRST_LAUNCH if inputs.exists() else None,
        has_script=(folder / SCRIPT).exists(),
        details={"crashed": True},
    )
    same = {name: getattr(record, name) for name in ("name", "backend", "id", "graph", "ops")}
    kernel = KernelRecord(failed=1, **same)
    return Report([kernel], [], [finding.as_failure()], environment(), rank())
