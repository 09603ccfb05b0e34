"""A check's folder: made when first needed, with a snapshot for each launch worth keeping."""

from __future__ import annotations

import ast
import dataclasses
import functools
from pathlib import Path
from typing import Any

from ..base import dump_files, precision
from ..base.log import logger, printable
from ..dumps import kernel_dump
from ..dumps.kernel_script import write_dump
from ..plan import Unit
from ..plan.definitions import Definition, definitions
from ..replay import launcher
from ..verdict import Verdict
from .check import KernelCheck
from .checked_launch import CheckedLaunch
from .schedule import LaunchSchedule

# Writing or copying this much takes about a second, so the log says so first.
SLOW_BYTES = 512 << 20
# A snapshot's bytes besides its tensors: the zip's headers and the description of each argument.
_OVERHEAD = 1 << 12


def dump_first_launch(schedule: LaunchSchedule, evidence: CheckedLaunch) -> None:
    record = evidence.check.blamed_site.record
    if record and record.backend == "extern" and not schedule.settings.library:
        return
    if (
        record
        and not record.folder
        and (path := _save(schedule, evidence, dump_files.FIRST_LAUNCH, None))
    ):
        logger.info(printable(f"kernel={record.name} dumped to {path.parent}"))


def dump_failure(
    schedule: LaunchSchedule, evidence: CheckedLaunch, verdict: Verdict | None
) -> Path | None:
    return _save(schedule, evidence, dump_files.failure_name(evidence.invocation), verdict)


def announce(kernel: str, text: str) -> None:
    """One line on what is being done about a kernel, ahead of a step that can take seconds."""
    logger.warning(printable(f"kernel={kernel} {text}"))


def _save(
    schedule: LaunchSchedule, evidence: CheckedLaunch, name: str, verdict: Verdict | None
) -> Path | None:
    """None if the folder cannot take it, which the folder has said.

    A replay needs only the arguments, so the results are left out where room is short.
    """
    session, whole = schedule.session, evidence.snapshot(verdict)
    versions = {
        "": whole,
        "eager's results": dataclasses.replace(whole, expected=()),
        "the results": dataclasses.replace(whole, actual=(), expected=()),
    }
    with session.writing():
        path = _folder(schedule, evidence.check) / name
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


def _folder(schedule: LaunchSchedule, check: KernelCheck) -> Path:
    """One for each place that launches a kernel, since each has a slice of its own."""
    if check.folder is None:
        description = describe(schedule, check)
        with schedule.session.folder.new_dump(check.blamed_site.name) as folder:
            write_dump(folder, description)
        check.folder = folder
        if (record := check.blamed_site.record) and not record.folder:
            record.folder = schedule.session.folder.relative(folder)
    return check.folder


def describe(schedule: LaunchSchedule, check: KernelCheck) -> kernel_dump.KernelDump:
    known = _definitions_in(check.names["__file__"])
    sources, unit = [], check.unit
    for name in dict.fromkeys(site.name for site in check.sites):
        if definition := known.get(name):
            config = {}
            if definition.backend == "triton":
                config = launcher.launch_config(check.names[name])
            if definition.members:
                multi = check.names[name]
                picked = multi.picked_kernel or 0
                definition = known[definition.members[picked]]
                unit = _with_arguments(unit, name, multi.arg_index[picked])
            sources.append(kernel_dump.KernelSource(name, definition, config))
    blamed_site, tolerance = check.blamed_site, schedule.settings.tolerance
    return kernel_dump.KernelDump(
        kernel=blamed_site.name,
        id=blamed_site.kernel.id if blamed_site.kernel else blamed_site.name,
        graph=schedule.graph,
        unit=unit,
        sources=tuple(sources),
        tolerance=str(tolerance) if tolerance else "",
        options=compile_options(check),
        precision=precision.changed_flags(),
    )


# A wrapper's file is named after its content. A step has a forward, a backward and an optimizer.
@functools.lru_cache(maxsize=8)
def _definitions_in(path: str) -> dict[str, Definition]:
    return definitions(Path(path).read_text(encoding="utf-8"))


def compile_options(check: KernelCheck) -> dict[str, Any]:
    """Inductor's changed settings, which the wrapper has kept since it was compiled."""
    return dict(check.names.get("_acccheck_options", {}))


def _with_arguments(unit: Unit, kernel: str, parts: list[slice]) -> Unit:
    """A multi-kernel is given the arguments of all its members; the one that ran takes some."""

    def narrowed(line: str) -> str:
        if not line.startswith(f"{kernel}.run("):
            return line
        (call,) = (node for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Expr))
        arguments = [ast.unparse(a) for part in parts for a in call.value.args[part]]  # type: ignore[attr-defined]
        return f"{kernel}.run({', '.join(arguments)})"

    return dataclasses.replace(unit, launch=tuple(map(narrowed, unit.launch)))
