"""Looks into a launch that has failed, dumps it, and publishes what was found."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..base.copies import bytes_to_copy, copy_values
from ..base.dump_files import failure_name
from ..base.errors import InputError, OutOfBoundsError
from ..base.guard import swallowed
from ..base.launch_watch import Race
from ..base.log import listing, logger, printable
from ..base.skips import OUT_OF_TIME
from ..dumps import kernel_dump
from ..plan import Slice
from ..plan.slicing import ancestors, earliest_output
from ..reference import registry
from ..replay.launcher import Overrun
from ..report.findings import Finding
from ..report.records import Failure, FailureKind
from ..session.state import Session
from ..snapshot import MARGIN
from ..verdict import Verdict
from . import dumping, patterns
from .culprit import OpFinding, diagnose, with_owners
from .launch_loop import CheckedLaunch
from .schedule import LaunchSite

_ON_COPIES = "That was on copies. The real launch comes next, and may corrupt memory or crash."
_ANY_ORDER = "A GPU runs a launch's programs in any order, so the result will vary there."
_SECOND_LAUNCH = {
    True: "A second launch on the same inputs gave the same bits.",
    False: "A second launch on the same inputs gave OTHER bits: a race, or faulty hardware.",
}
_MAX_LISTED = 12  # launches, or stray writes

Found = TypeVar("Found")


def mismatch(launch: CheckedLaunch, verdict: Verdict) -> None:
    """For a launch whose outputs are wrong. Past the caps, its failures are only counted."""
    session, site, part = launch.check.session, launch.check.blamed_site, launch.check.unit.slice
    with session.investigating():
        earlier = _earlier(session, site)
        # Launches in two threads may share a number.
        is_known = any(failure.invocation == launch.invocation for failure in earlier)
        is_full = len(earlier) >= session.settings.max_snapshots or session.has_many_failures
        if earlier and (is_known or is_full):
            session.repeat(earlier[0])
            return
        ops = ancestors(part.ops, *(part.outputs[wrong.output] for wrong in verdict.mismatches))
        finding = site.finding(
            FailureKind.KERNEL, launch.invocation, ops, mismatches=verdict.mismatches
        )
        if launch.check.user_kernels:
            finding = _as_handwritten(finding, part)
        with session.describing(finding.as_failure(), site.record):
            finding = _dumped(finding, launch, verdict)
            # Ahead of the diagnosis, which runs more code from a compiler that has just been wrong.
            opening, is_brief = finding.opening(), session.has_many_failures
            for line in opening[-1:] if earlier else opening[:1] if is_brief else opening:
                logger.error(printable(line))
            failure = _explained(finding, launch, verdict, is_first=not earlier).as_failure()
            rest = failure.message.split("\n")[len(opening) :]
            session.publish(failure, log=() if earlier or is_brief else rest)


def misplaced_access(
    site: LaunchSite, launch: CheckedLaunch, found: Sequence[Overrun | OutOfBoundsError | Race]
) -> None:
    """An `Overrun` is found on copies, and published before the real launch can end the process."""
    first, ops = found[0], launch.check.unit.slice.ops
    facts = [
        {"error": str(x)} if isinstance(x, Exception) else dataclasses.asdict(x) for x in found
    ]
    notes = [f"It also {other}" for other in found[1:_MAX_LISTED]]
    notes += [_ON_COPIES] if isinstance(first, Overrun) else []
    details: dict[str, Any]
    kind, details = FailureKind.STRAY_ACCESS, {"overruns": facts}
    if isinstance(first, Race):
        kind, details, notes = FailureKind.RACE, {"race": facts[0]}, [_ANY_ORDER]
    finding = site.finding(
        kind, launch.invocation, ops, what=str(first), notes=notes, details=details
    )
    _publish_once(launch.check.session, site, lambda: _dumped(finding, launch, None))


def clobbering(
    session: Session, suspects: Sequence[LaunchSite], invocation: int, value: str, maker: str | None
) -> None:
    """For a value that changed while it waited to be read. The last of `suspects` is named."""
    *others, site = suspects
    notes = ["Likely a real kernel bug: the value's checksum changed while it waited to be read."]
    if others:
        names = listing([other.name for other in others[-_MAX_LISTED:]], len(others))
        notes.append(f"These ran in the same interval, and may be at fault instead: {names}")
    what = f"overwrote {value}{f', made by {maker}' if maker else ''}, which is not its output"
    details, kind = {"clobbered": value, "made_by": maker}, FailureKind.STRAY_ACCESS
    finding = site.finding(kind, invocation, site.ops, what=what, notes=notes, details=details)
    _publish_once(session, site, lambda: finding)


def _publish_once(session: Session, site: LaunchSite, find: Callable[[], Finding]) -> None:
    with session.investigating():
        if earlier := _earlier(session, site):
            session.repeat(earlier[0])
        else:
            session.publish(find().as_failure())


def _earlier(session: Session, site: LaunchSite) -> list[Failure]:
    key = site.record.graph, site.record.id
    return [failure for failure in session.report.failures if (failure.graph, failure.id) == key]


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


def _dumped(finding: Finding, launch: CheckedLaunch, verdict: Verdict | None) -> Finding:
    if not launch.check.session.settings.max_snapshots:
        return finding
    name = failure_name(launch.invocation)
    path = _attempt("the dump", dumping.save, launch, name, verdict)
    return dataclasses.replace(finding, dump=launch.check.folder, snapshot=name if path else None)


def _explained(
    finding: Finding, launch: CheckedLaunch, verdict: Verdict, is_first: bool
) -> Finding:
    """Adds the guilty op, the pattern of the error, and what a second launch and a fallback do."""
    check = launch.check
    own = {site.name for site in check.sites}
    # For each input that another kernel changed before this one read it, that kernel.
    overwriters = {
        item.variable.name: item.overwriter
        for item in launch.kept
        if item.variable.early and item.overwriter and item.overwriter not in own
    }
    guilty = None if check.user_kernels else _diagnose(launch, verdict, overwriters, is_first)
    room = check.memory_cap - bytes_to_copy([*verdict.expected, *verdict.masks])
    details = {
        "pattern": _attempt("the pattern", _pattern, launch, verdict),
        "size_disagreements": _attempt("the sizes", _size_disagreements, launch) or [],
        "overwritten_inputs": [
            f"{name} was overwritten by {kernel} before it was read"
            for name, kernel in overwriters.items()
        ],
        "repeatable": _attempt("a second launch", _repeats, launch, room),
        "checked_with": [site.name for site in check.sites if site is not check.blamed_site],
        **({"race": dataclasses.asdict(launch.race)} if launch.race else {}),
    }
    op = guilty and guilty.place
    return dataclasses.replace(
        finding,
        place=check.blamed_site.place_of(op) if op else finding.place,
        culprit=guilty.culprit if guilty else None,
        notes=[*(guilty.notes() if guilty else ()), *_notes(launch, verdict, details)],
        has_fallback=bool(_attempt("a fallback", _fallback_works, launch, room)),
        details=details | (guilty.details() if guilty else {}),
    )


def _diagnose(
    launch: CheckedLaunch, verdict: Verdict, overwriters: dict[str, str], is_first: bool
) -> OpFinding | None:
    """Once for each kernel: its later failures repeat what the first one found."""
    check, session, name = launch.check, launch.check.session, launch.check.blamed_site.name
    known: dict[object, OpFinding] = session.state_for(diagnose, dict)
    key = check.schedule.graph, name, check.unit.steps
    if not is_first:
        return known.get(key)

    def look() -> OpFinding:
        known[key] = with_owners(diagnose(launch, verdict, overwriters, list(known.values())))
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
    at, config = earliest_output(part, outputs), check.schedule.launch_config(check.blamed_site)
    blocks = [size for name, size in config.items() if "BLOCK" in name]
    found = patterns.describe_mismatch(verdict, outputs.index(at), launch.actual[at], blocks)
    return found if len(part.outputs) == 1 else f"in output {at}, {found}"


def _size_disagreements(launch: CheckedLaunch) -> list[str]:
    """Where a size worked out from the tensors is not the number that the wrapper had."""
    given, sizes = launch.arguments, launch.check.sizes(launch.arguments)
    return [
        f"{symbol} is {given[symbol]} in the wrapper, but {recipe} is {sizes[symbol]}"
        for symbol, recipe in launch.check.unit.recipes
        if sizes[symbol] != given[symbol]
    ]


def _repeats(launch: CheckedLaunch, room: int) -> bool | None:
    """None where the memory cap has no room for a copy of the arguments."""
    if (size := launch.bytes_to_copy(launch.arguments)) > room:
        return None
    if size > dumping.SLOW_BYTES:
        name = launch.check.blamed_site.name
        dumping.announce(name, "launching it again, to see whether it repeats")
    return launch.repeats()


def _fallback_works(launch: CheckedLaunch, room: int) -> bool:
    """Tries ACCCHECK_FALLBACK on copies of the output buffers, and judges the result.

    It must also reach every output of the kernel, wherever the wrapper launches it.
    """
    check, buffers = launch.check, list(launch.results.values())
    sites = (site for site in check.schedule.sites if site.record is check.blamed_site.record)
    if any(site.standing_skip for site in sites) or bytes_to_copy(buffers) > room:
        return False
    copies = copy_values(buffers, margin=MARGIN)
    variables = launch.arguments | dict(zip(launch.results, copies, strict=True))
    check.replace(launch.inputs, variables)
    return check.judge(launch.inputs, check.outputs(**variables)).passed


def _attempt(what: str, action: Callable[..., Found], *args: Any) -> Found | None:
    """A failure is reported even when looking into it is not possible."""
    try:
        return action(*args)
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
    if disagreements := details["size_disagreements"]:
        yield f"Likely a tool artifact: {'; '.join(disagreements)}."
    else:
        recipes = launch.check.unit.recipes
        sizes = ", ".join(f"{name} = {text} = {launch.arguments[name]}" for name, text in recipes)
        agreed = f"they agree on every size ({sizes})" if sizes else "no size had to be worked out"
        yield f"Likely a real kernel bug: kernel and reference had the same inputs, and {agreed}."
    if launch.race:
        yield from (f"The kernel {launch.race}", _ANY_ORDER)
    elif details["repeatable"] is not None:
        yield _SECOND_LAUNCH[details["repeatable"]]
