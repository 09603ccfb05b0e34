"""Telling the user of a failed launch: the log, the dump and the report's entry.

A check's folder: made when first needed, with a snapshot for each launch worth keeping.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..base import devices, dump_files
from ..base.copies import bytes_to_copy
from ..base.errors import InputError, OutOfBoundsError
from ..base.guard import swallowed
from ..base.launch_watch import Race
from ..base.log import logger, printable
from ..base.skips import OUT_OF_TIME
from ..base.sources import shorten
from ..dumps import kernel_dump
from ..dumps.kernel_dump import write_dump
from ..plan import Op, Unit
from ..plan.definitions import Definition, definitions
from ..plan.slicing import ancestors, earliest_output
from ..replay import launcher
from ..replay.launcher import Overrun
from ..report.records import Failure
from ..settings import Settings
from ..verdict import Verdict
from . import culprit, patterns
from .check import KernelCheck, LaunchSchedule, LaunchSite
from .checked_launch import CheckedLaunch
from .checksums import Clobbered
from .culprit import OpFinding, diagnose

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
        precision=devices.changed_flags(),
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


# A kernel may have hundreds of outputs and ops; report.json and replay.py have them all.
_MAX_OUTPUTS, _MAX_OPS = 3, 12
_HEADLINE = "CHECK ACCURACY FAILED! Kernel:"
_ON_COPIES = "That was on copies. The real launch comes next, and may corrupt memory or crash."
_ANY_ORDER = "A GPU runs a launch's programs in any order, so the result will vary there."

Found = TypeVar("Found")


def mismatch(schedule: LaunchSchedule, evidence: CheckedLaunch, verdict: Verdict) -> None:
    blamed_site, invocation = evidence.check.blamed_site, evidence.invocation
    with schedule.session.investigating():
        evidence.check.failures += 1
        earlier = _earlier(schedule, blamed_site)
        if earlier and _is_repeat(schedule, earlier, invocation):
            schedule.session.repeat(earlier[0])
            return
        lines = [f"{_HEADLINE} {blamed_site.name}, {verdict.mismatches[0].describe()}"]
        ops = evidence.check.unit.slice.ops
        bare = _failure(schedule, blamed_site, invocation, lines, ops, _last_with_source(ops))
        with schedule.session.describing(bare, blamed_site.record):
            _describe(schedule, evidence, verdict, earlier)


def _describe(
    schedule: LaunchSchedule, evidence: CheckedLaunch, verdict: Verdict, earlier: list[Failure]
) -> None:
    check, session = evidence.check, schedule.session
    brief = session.has_many_failures
    snapshot = None
    if schedule.settings.max_snapshots:
        snapshot = _attempt("the dump", lambda: dump_failure(schedule, evidence, verdict))
    saved = f"saved input snapshot to {snapshot.name}" if snapshot else "no snapshot saved"
    opening = [
        *(
            f"{_HEADLINE} {check.blamed_site.name}, {wrong.describe()}, dump_path: {check.folder}"
            for wrong in verdict.mismatches[:_MAX_OUTPUTS]
        ),
        f"kernel={check.blamed_site.name} invocation=#{evidence.invocation} FAIL: {saved}",
    ]
    # Ahead of the diagnosis, which runs more code from a compiler that has just been wrong.
    for line in opening[-1:] if earlier else opening[:1] if brief else opening:
        logger.error(printable(line))
    ops = ancestors(
        check.unit.slice.ops, *(check.unit.slice.outputs[m.output] for m in verdict.mismatches)
    )
    finding = _diagnose(schedule, evidence, verdict, earlier)
    guilty = (finding and culprit.place(finding)) or _last_with_source(ops)
    details = _investigate(evidence, verdict, schedule.settings)
    details |= culprit.details(finding) if finding else {}
    advice = [
        f"  {line}"
        for line in (
            *_place(guilty, ops),
            *(culprit.lines(finding) if finding else ()),
            *_for_people(evidence, verdict, details, snapshot),
        )
    ]
    failure = dataclasses.replace(
        _failure(schedule, check.blamed_site, evidence.invocation, opening + advice, ops, guilty),
        culprit=finding.culprit if finding else None,
        snapshot=session.folder.relative(snapshot) if snapshot else None,
        script=session.folder.relative(check.folder / dump_files.SCRIPT) if check.folder else None,
        mismatches=[dataclasses.asdict(wrong) for wrong in verdict.mismatches],
        details=details,
    )
    session.publish(failure, log=() if earlier or brief else advice)


def misplaced_access(
    schedule: LaunchSchedule,
    site: LaunchSite,
    launch: CheckedLaunch,
    found: Sequence[Overrun | OutOfBoundsError | Race],
    *,
    on_copies: bool,
) -> None:
    """What is found `on_copies` is published before the real launch can end the process."""
    check, session = launch.check, schedule.session
    with session.investigating():
        if earlier := _earlier(schedule, site):
            session.repeat(earlier[0])
            return
        snapshot = None
        if schedule.settings.max_snapshots:
            snapshot = _attempt("the dump", lambda: dump_failure(schedule, launch, None))
        ops, saved = check.unit.slice.ops, f"saved input snapshot to {snapshot and snapshot.name}"
        lines = [
            f"{_HEADLINE} {site.name}, {found[0]}, dump_path: {check.folder}",
            f"kernel={site.name} invocation=#{launch.invocation} FAIL: "
            + (saved if snapshot else "no snapshot saved"),
            *(f"  It also {other}" for other in found[1:_MAX_OUTPUTS]),
            *(f"  {line}" for line in _place(_last_with_source(ops), ops)),
        ]
        if on_copies:
            lines.append(f"  {_ON_COPIES}")
        details: dict[str, Any] = {
            "overruns": [
                dataclasses.asdict(x) if isinstance(x, Overrun) else {"error": str(x)}
                for x in found
            ]
        }
        if isinstance(found[0], Race):
            lines.append(f"  {_ANY_ORDER}")
            details = {"race": dataclasses.asdict(found[0])}
        script = snapshot and snapshot.with_name(dump_files.SCRIPT)
        lines += [f"  Replay: {shlex.join(['python', str(script)])}"] if script else []
        failure = dataclasses.replace(
            _failure(schedule, site, launch.invocation, lines, ops, _last_with_source(ops)),
            snapshot=session.folder.relative(snapshot) if snapshot else None,
            script=session.folder.relative(script) if script else None,
            details=details,
        )
        session.publish(failure)


def clobbering(
    schedule: LaunchSchedule, suspects: Sequence[LaunchSite], invocation: int, clobbered: Clobbered
) -> None:
    """The last of `suspects` is named."""
    with schedule.session.investigating():
        if earlier := _earlier(schedule, suspects[-1]):
            schedule.session.repeat(earlier[0])
        else:
            schedule.session.publish(_clobber_failure(schedule, suspects, invocation, clobbered))


def _clobber_failure(
    schedule: LaunchSchedule, suspects: Sequence[LaunchSite], invocation: int, clobbered: Clobbered
) -> Failure:
    *others, blamed_site = suspects
    maker = None if clobbered.maker is None else schedule.sites[clobbered.maker].name
    victim = f"{clobbered.content}, made by {maker}" if maker else clobbered.content
    ops = blamed_site.checks[0].unit.slice.ops if blamed_site.checks else ()
    lines = [
        f"{_HEADLINE} {blamed_site.name}, overwrote {victim}, which is not its output",
        f"kernel={blamed_site.name} invocation=#{invocation} FAIL: clobbered {clobbered.content}",
        *(f"  {line}" for line in _place(_last_with_source(ops), ops)),
        "  Likely a real kernel bug: the value's checksum changed while it waited to be read.",
    ]
    if others:
        names = ", ".join(site.name for site in others[-_MAX_OPS:])
        lines.append(f"  These ran in the same interval, and may be at fault instead: {names}")
    details = {"clobbered": clobbered.content, "made_by": maker}
    failure = _failure(schedule, blamed_site, invocation, lines, ops, _last_with_source(ops))
    return dataclasses.replace(failure, details=details)


def _earlier(schedule: LaunchSchedule, blamed_site: LaunchSite) -> list[Failure]:
    key = (schedule.graph, blamed_site.kernel and blamed_site.kernel.id)
    return [f for f in schedule.session.report.failures if (f.graph, f.id) == key]


def _is_repeat(schedule: LaunchSchedule, earlier: list[Failure], invocation: int) -> bool:
    """Past the caps, failures are only counted. Launches in two threads may share a number."""
    known = any(failure.invocation == invocation for failure in earlier)
    is_full = len(earlier) >= schedule.settings.max_snapshots
    return known or is_full or schedule.session.has_many_failures


def _failure(
    schedule: LaunchSchedule,
    blamed_site: LaunchSite,
    invocation: int,
    lines: list[str],
    ops: Sequence[Op],
    guilty: Op | None,
) -> Failure:
    return Failure(
        level="kernel",
        name=blamed_site.name,
        invocation=invocation,
        message="\n".join(map(printable, lines)),
        id=blamed_site.kernel.id if blamed_site.kernel else "",
        graph=schedule.graph,
        ops=_targets(ops),
        source=shorten(guilty.source) if guilty else None,
    )


def _diagnose(
    schedule: LaunchSchedule, evidence: CheckedLaunch, verdict: Verdict, earlier: Sequence[Failure]
) -> OpFinding | None:
    """Once for each kernel: its later failures repeat what the first one found."""
    check, session = evidence.check, schedule.session
    if earlier:
        return culprit.from_details(earlier[0].details, check.unit.slice)

    def look() -> OpFinding:
        return diagnose(
            check.unit,
            {**check.sizes(evidence.arguments), **evidence.arguments},
            evidence.inputs,
            evidence.snapshot(verdict).worst,
            [said.partition(" ")[0] for said in evidence.overwritten_inputs()],
            compile_options(check),
            schedule.settings,
            session.report.failures,
            functools.partial(announce, check.blamed_site.name),
        )

    with session.diagnosing() as has_time:
        if not has_time():
            logger.warning(f"going without the guilty op: {OUT_OF_TIME}")
            return None
        finding = _attempt("the guilty op", look)
    if finding and check.folder:
        with session.writing(), contextlib.suppress(InputError):
            kernel_dump.name_suspects(check.folder, tuple(op.name for op in finding.suspects))
    return finding


def _pattern(evidence: CheckedLaunch, verdict: Verdict) -> str:
    """Of the wrong output that is nearest to the fault."""
    check, part = evidence.check, evidence.check.unit.slice
    outputs = [wrong.output for wrong in verdict.mismatches]
    at = earliest_output(part, outputs)
    blocks = []
    if (kernel := check.blamed_site.kernel) and kernel.backend == "triton":
        config = launcher.launch_config(check.names[kernel.name])
        blocks = [size for name, size in config.items() if "BLOCK" in name]
    found = patterns.describe_mismatch(verdict, outputs.index(at), evidence.actual[at], blocks)
    return found if len(part.outputs) == 1 else f"in output {at}, {found}"


def _room(evidence: CheckedLaunch, verdict: Verdict, settings: Settings) -> int:
    """What the memory cap leaves beside the tensors that the verdict holds."""
    held = bytes_to_copy([*verdict.expected, *verdict.masks])
    return settings.memory_cap(evidence.check.unit.device) - held


def _repeats(evidence: CheckedLaunch, verdict: Verdict, settings: Settings) -> bool | None:
    """None where the cap has no room for a copy of the arguments."""
    size = evidence.bytes_to_repeat
    if size > _room(evidence, verdict, settings):
        return None
    if size > SLOW_BYTES:
        announce(evidence.check.blamed_site.name, "launching it again, to see whether it repeats")
    return evidence.repeats()


def _investigate(evidence: CheckedLaunch, verdict: Verdict, settings: Settings) -> dict[str, Any]:
    sites = evidence.check.sites
    return {
        "pattern": _attempt("the pattern", lambda: _pattern(evidence, verdict)),
        "size_disagreements": _attempt("the sizes", evidence.size_disagreements) or [],
        "overwritten_inputs": evidence.overwritten_inputs(),
        "repeatable": _attempt("a second launch", lambda: _repeats(evidence, verdict, settings)),
        "checked_with": [s.name for s in sites if s is not evidence.check.blamed_site],
        **({"race": dataclasses.asdict(evidence.race)} if evidence.race else {}),
    }


def _attempt(what: str, action: Callable[[], Found]) -> Found | None:
    """A failure is reported even when looking into it is not possible."""
    try:
        return action()
    except Exception as error:
        reason = swallowed(f"working out {what}", error)
        logger.warning(printable(f"going without {what}: {reason}"))
        return None


def _for_people(
    evidence: CheckedLaunch, verdict: Verdict, details: dict[str, Any], snapshot: Path | None
) -> Iterator[str]:
    if details["pattern"]:
        yield f"Wrong elements: {details['pattern']}."
    yield verdict.mismatches[0].accuracy()
    if others := details["checked_with"]:
        yield f"Checked together with {', '.join(others)}; the fault may be in any of them."
    for overwritten in details["overwritten_inputs"]:
        yield f"Its input {overwritten}."
    yield _assessment(evidence, details["size_disagreements"])
    if evidence.race:
        yield f"The kernel {evidence.race}"
        yield _ANY_ORDER
    elif details["repeatable"]:
        yield "A second launch on the same inputs gave the same bits."
    elif details["repeatable"] is not None:
        yield "A second launch on the same inputs gave OTHER bits: a race, or faulty hardware."
    if snapshot:
        script = str(snapshot.with_name(dump_files.SCRIPT))
        yield f"Replay: {shlex.join(['python', script, snapshot.name])}"
        yield f"Shrink it to a bug report: {shlex.join(['acccheck', 'minimize', str(snapshot)])}"
    if kernel := evidence.check.blamed_site.kernel:
        yield f"Work round it: ACCCHECK_FALLBACK={shlex.quote(kernel.id)}"


def _assessment(evidence: CheckedLaunch, disagreements: list[str]) -> str:
    if disagreements:
        return f"Likely a tool artifact: {'; '.join(disagreements)}."
    sizes = ", ".join(
        f"{symbol} = {recipe} = {evidence.arguments[symbol]}"
        for symbol, recipe in evidence.check.unit.recipes
    )
    agreed = f"they agree on every size ({sizes})" if sizes else "no size had to be worked out"
    return f"Likely a real kernel bug: kernel and reference had the same inputs, and {agreed}."


def _place(guilty: Op | None, ops: Sequence[Op]) -> Iterator[str]:
    if guilty:
        yield f"Source: {shorten(guilty.source)}: {guilty.code}"
        if guilty.module:
            yield f"Module: {guilty.module}"
    if targets := _targets(ops):
        more = f" and {len(targets) - _MAX_OPS} more" if len(targets) > _MAX_OPS else ""
        yield f"Ops: {', '.join(targets[-_MAX_OPS:])}{more}"


def _last_with_source(ops: Sequence[Op]) -> Op | None:
    return next((op for op in reversed(ops) if op.source), None)


def _targets(ops: Sequence[Op]) -> list[str]:
    return list(dict.fromkeys(op.target for op in ops if op.target))
