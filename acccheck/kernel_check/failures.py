"""Looks into a launch that has failed, dumps it, and publishes what was found."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..base import dump_files
from ..base.copies import bytes_to_copy
from ..base.errors import InputError, OutOfBoundsError
from ..base.guard import swallowed
from ..base.launch_watch import Race
from ..base.log import listing, logger, printable
from ..base.skips import OUT_OF_TIME
from ..base.sources import shorten
from ..dumps import kernel_dump
from ..plan import Op, Slice
from ..plan.slicing import ancestors, earliest_output
from ..reference import registry
from ..replay import launcher
from ..replay.launcher import Overrun
from ..report.findings import Finding, Place
from ..report.records import Failure, FailureKind
from ..verdict import Verdict
from . import dumping, patterns
from .checked_launch import CheckedLaunch
from .culprit import OpFinding, diagnose, with_owners
from .schedule import LaunchSchedule, LaunchSite

_ON_COPIES = "That was on copies. The real launch comes next, and may corrupt memory or crash."
_ANY_ORDER = "A GPU runs a launch's programs in any order, so the result will vary there."
_MAX_LISTED = 12  # launches, or stray writes

Found = TypeVar("Found")


def mismatch(schedule: LaunchSchedule, launch: CheckedLaunch, verdict: Verdict) -> None:
    """For a launch whose outputs are wrong. Past the caps, its failures are only counted."""
    session, site, part = schedule.session, launch.check.blamed_site, launch.check.unit.slice
    with session.investigating():
        earlier = _earlier(schedule, site)
        # Launches in two threads may share a number.
        is_known = any(failure.invocation == launch.invocation for failure in earlier)
        is_full = len(earlier) >= schedule.settings.max_snapshots or session.has_many_failures
        if earlier and (is_known or is_full):
            session.repeat(earlier[0])
            return
        ops = ancestors(part.ops, *(part.outputs[wrong.output] for wrong in verdict.mismatches))
        finding = _finding(schedule, site, launch.invocation, ops, mismatches=verdict.mismatches)
        if launch.check.user_kernels:
            finding = _as_handwritten(finding, part)
        with session.describing(finding.as_failure(), site.record):
            finding = _dumped(finding, schedule, launch, verdict)
            # Ahead of the diagnosis, which runs more code from a compiler that has just been wrong.
            opening, is_brief = finding.opening(), session.has_many_failures
            for line in opening[-1:] if earlier else opening[:1] if is_brief else opening:
                logger.error(printable(line))
            failure = _explained(finding, schedule, launch, verdict, earlier).as_failure()
            rest = failure.message.split("\n")[len(opening) :]
            session.publish(failure, log=() if earlier or is_brief else rest)


def misplaced_access(
    schedule: LaunchSchedule,
    site: LaunchSite,
    launch: CheckedLaunch,
    found: Sequence[Overrun | OutOfBoundsError | Race],
) -> None:
    """An `Overrun` is found on copies, and published before the real launch can end the process."""
    first, ops = found[0], launch.check.unit.slice.ops
    notes = [f"It also {other}" for other in found[1:_MAX_LISTED]]
    notes += [_ON_COPIES] if isinstance(first, Overrun) else []
    stray = [dataclasses.asdict(x) if isinstance(x, Overrun) else {"error": str(x)} for x in found]
    facts: dict[str, Any] = {"kind": FailureKind.STRAY_ACCESS, "details": {"overruns": stray}}
    if isinstance(first, Race):
        notes.append(_ANY_ORDER)
        facts = {"kind": FailureKind.RACE, "details": {"race": dataclasses.asdict(first)}}
    finding = _finding(
        schedule, site, launch.invocation, ops, what=str(first), notes=notes, **facts
    )
    _publish_once(schedule, site, lambda: _dumped(finding, schedule, launch, None))


def clobbering(
    schedule: LaunchSchedule,
    suspects: Sequence[LaunchSite],
    invocation: int,
    value: str,
    maker: str | None,
) -> None:
    """For a value that changed while it waited to be read. The last of `suspects` is named."""
    *others, site = suspects
    notes = ["Likely a real kernel bug: the value's checksum changed while it waited to be read."]
    if others:
        names = listing([other.name for other in others[-_MAX_LISTED:]], len(others))
        notes.append(f"These ran in the same interval, and may be at fault instead: {names}")
    finding = _finding(
        schedule,
        site,
        invocation,
        site.checks[0].unit.slice.ops if site.checks else (),
        kind=FailureKind.STRAY_ACCESS,
        what=f"overwrote {value}{f', made by {maker}' if maker else ''}, which is not its output",
        notes=notes,
        details={"clobbered": value, "made_by": maker},
    )
    _publish_once(schedule, site, lambda: finding)


def _publish_once(schedule: LaunchSchedule, site: LaunchSite, find: Callable[[], Finding]) -> None:
    with schedule.session.investigating():
        if earlier := _earlier(schedule, site):
            schedule.session.repeat(earlier[0])
        else:
            schedule.session.publish(find().as_failure())


def _earlier(schedule: LaunchSchedule, site: LaunchSite) -> list[Failure]:
    key = (schedule.graph, site.kernel and site.kernel.id)
    return [f for f in schedule.session.report.failures if (f.graph, f.id) == key]


def _finding(
    schedule: LaunchSchedule, site: LaunchSite, invocation: int, ops: Sequence[Op], **facts: Any
) -> Finding:
    return Finding(
        name=site.name,
        invocation=invocation,
        graph=schedule.graph,
        id=site.kernel.id if site.kernel else "",
        place=_place(
            schedule,
            max(reversed(ops), key=lambda op: (bool(op.source), bool(op.module)), default=None),
        ),
        ops=list(dict.fromkeys(op.target for op in ops if op.target)),
        **{"kind": FailureKind.KERNEL, **facts},
    )


def _as_handwritten(finding: Finding, part: Slice) -> Finding:
    """A user's kernel has arguments with names, and no ops that Inductor could have got wrong."""
    labels = []
    for wrong in finding.mismatches:
        ops = ancestors(part.ops, part.outputs[wrong.output])
        names = [name for op in ops if (name := registry.written_argument(op.call))]
        labels.append(names[-1] if names else f"output {wrong.output}")
    differences = [f"Wrong in {', '.join(labels)}."]
    return dataclasses.replace(
        finding, kind=FailureKind.HANDWRITTEN, labels=labels, differences=differences, ops=()
    )


def _place(schedule: LaunchSchedule, op: Op | None) -> Place:
    if op is None:
        return Place(backward=schedule.is_backward)
    return Place(shorten(op.source) or None, op.code, op.module, schedule.is_backward)


def _dumped(
    finding: Finding, schedule: LaunchSchedule, launch: CheckedLaunch, verdict: Verdict | None
) -> Finding:
    if not schedule.settings.max_snapshots:
        return finding
    name = dump_files.failure_name(launch.invocation)
    path = _attempt("the dump", lambda: dumping.save(schedule, launch, name, verdict))
    return dataclasses.replace(finding, dump=launch.check.folder, snapshot=name if path else None)


def _explained(
    finding: Finding,
    schedule: LaunchSchedule,
    launch: CheckedLaunch,
    verdict: Verdict,
    earlier: Sequence[Failure],
) -> Finding:
    """Adds the guilty op, the pattern of the error, and what a second launch and a fallback do."""
    check = launch.check
    guilty = None if check.user_kernels else _diagnose(schedule, launch, verdict, earlier)
    room = check.memory_cap - bytes_to_copy([*verdict.expected, *verdict.masks])
    details = {
        "pattern": _attempt("the pattern", lambda: _pattern(launch, verdict)),
        "size_disagreements": _attempt("the sizes", launch.size_disagreements) or [],
        "overwritten_inputs": [
            f"{name} was overwritten by {kernel} before it was read"
            for name, kernel in launch.overwriters().items()
        ],
        "repeatable": _attempt("a second launch", lambda: _repeats(launch, room)),
        "checked_with": [site.name for site in check.sites if site is not check.blamed_site],
        **({"race": dataclasses.asdict(launch.race)} if launch.race else {}),
    }
    op = guilty and guilty.place
    return dataclasses.replace(
        finding,
        place=_place(schedule, op) if op else finding.place,
        culprit=guilty.culprit if guilty else None,
        notes=[*(guilty.notes() if guilty else ()), *_notes(launch, verdict, details)],
        has_fallback=bool(_attempt("a fallback", lambda: _fallback_works(schedule, launch, room))),
        details=details | (guilty.details() if guilty else {}),
    )


def _diagnose(
    schedule: LaunchSchedule, launch: CheckedLaunch, verdict: Verdict, earlier: Sequence[Failure]
) -> OpFinding | None:
    """Once for each kernel: its later failures repeat what the first one found."""
    check, session = launch.check, schedule.session
    known: dict[object, OpFinding] = session.state_for(diagnose, dict)
    key = schedule.graph, check.blamed_site.name, check.unit.steps
    if earlier:
        return known.get(key)

    def look() -> OpFinding:
        found = diagnose(
            check.unit,
            {**check.sizes(launch.arguments), **launch.arguments},
            launch.inputs,
            launch.snapshot(verdict).worst,
            launch.overwriters(),
            dumping.compile_options(check),
            schedule.settings,
            list(known.values()),
            functools.partial(dumping.announce, check.blamed_site.name),
        )
        known[key] = with_owners(found)
        return known[key]

    with session.diagnosing() as has_time:
        if not has_time():
            logger.warning(f"going without the guilty op: {OUT_OF_TIME}")
            return None
        finding = _attempt("the guilty op", look)
    if finding and check.folder:
        with session.writing(), contextlib.suppress(InputError):
            kernel_dump.name_suspects(check.folder, tuple(op.name for op in finding.suspects))
    return finding


def _pattern(launch: CheckedLaunch, verdict: Verdict) -> str:
    """Of the wrong output that is nearest to the fault."""
    check, part = launch.check, launch.check.unit.slice
    outputs = [wrong.output for wrong in verdict.mismatches]
    at = earliest_output(part, outputs)
    blocks = []
    if (kernel := check.blamed_site.kernel) and kernel.backend == "triton":
        config = launcher.launch_config(check.names[kernel.name])
        blocks = [size for name, size in config.items() if "BLOCK" in name]
    found = patterns.describe_mismatch(verdict, outputs.index(at), launch.actual[at], blocks)
    return found if len(part.outputs) == 1 else f"in output {at}, {found}"


def _repeats(launch: CheckedLaunch, room: int) -> bool | None:
    """None where the memory cap has no room for a copy of the arguments."""
    if (size := launch.bytes_to_repeat) > room:
        return None
    if size > dumping.SLOW_BYTES:
        name = launch.check.blamed_site.name
        dumping.announce(name, "launching it again, to see whether it repeats")
    return launch.repeats()


def _fallback_works(schedule: LaunchSchedule, launch: CheckedLaunch, room: int) -> bool:
    """It must reach every output of the kernel, wherever the wrapper launches it."""
    sites = (site for site in schedule.sites if site.record is launch.check.blamed_site.record)
    if (
        any(site.standing_skip for site in sites)
        or bytes_to_copy([*launch.results.values()]) > room
    ):
        return False
    return launch.is_repaired_by_fallback()


def _attempt(what: str, action: Callable[[], Found]) -> Found | None:
    """A failure is reported even when looking into it is not possible."""
    try:
        return action()
    except Exception as error:
        reason = swallowed(f"working out {what}", error)
        logger.warning(printable(f"going without {what}: {reason}"))
        return None


def _notes(launch: CheckedLaunch, verdict: Verdict, details: dict[str, Any]) -> Iterator[str]:
    if details["pattern"]:
        yield f"Wrong elements: {details['pattern']}."
    yield verdict.mismatches[0].accuracy()
    if others := details["checked_with"]:
        yield f"Checked together with {', '.join(others)}; the fault may be in any of them."
    for overwritten in details["overwritten_inputs"]:
        yield f"Its input {overwritten}."
    yield _assessment(launch, details["size_disagreements"])
    if launch.race:
        yield f"The kernel {launch.race}"
        yield _ANY_ORDER
    elif details["repeatable"]:
        yield "A second launch on the same inputs gave the same bits."
    elif details["repeatable"] is not None:
        yield "A second launch on the same inputs gave OTHER bits: a race, or faulty hardware."


def _assessment(launch: CheckedLaunch, disagreements: list[str]) -> str:
    if disagreements:
        return f"Likely a tool artifact: {'; '.join(disagreements)}."
    sizes = ", ".join(
        f"{symbol} = {recipe} = {launch.arguments[symbol]}"
        for symbol, recipe in launch.check.unit.recipes
    )
    agreed = f"they agree on every size ({sizes})" if sizes else "no size had to be worked out"
    return f"Likely a real kernel bug: kernel and reference had the same inputs, and {agreed}."
