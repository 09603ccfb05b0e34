"""Telling the user of a failed launch: the log, the dump and the report's entry."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..plan import Op
from ..report import dump
from ..report.log import logger, printable
from ..report.results import Failure
from ..report.sources import shorten
from ..skips import reason_for
from ..verdict import Verdict
from .dumping import dump_failure
from .evidence import Evidence
from .ledger import Clobbered
from .schedule import Schedule, Station

# A kernel may have hundreds of outputs and ops; report.json and replay.py have them all.
_MAX_OUTPUTS, _MAX_OPS = 3, 12
_HEADLINE = "CHECK ACCURACY FAILED! Kernel:"

Found = TypeVar("Found")


def mismatch(schedule: Schedule, evidence: Evidence, verdict: Verdict) -> None:
    check, session = evidence.check, schedule.session
    if (earlier := _earlier(schedule, check.accused)) and _is_repeat(schedule, earlier):
        return
    snapshot = None
    if schedule.settings.max_snapshots:
        snapshot = _attempt("the dump", lambda: dump_failure(schedule, evidence, verdict))
    ops = check.unit.slice.ancestors(
        *(check.unit.slice.outputs[m.output] for m in verdict.mismatches)
    )
    details = _investigate(evidence)
    lines = [
        f"{_HEADLINE} {check.accused.name}, {wrong.describe()}, dump_path: {check.folder}"
        for wrong in verdict.mismatches[:_MAX_OUTPUTS]
    ]
    saved = f"saved input snapshot to {snapshot.name}" if snapshot else "no snapshot saved"
    lines.append(f"kernel={check.accused.name} invocation=#{evidence.invocation} FAIL: {saved}")
    told = len(lines)
    lines += (f"  {line}" for line in _for_people(evidence, verdict, ops, details, snapshot))
    failure = dataclasses.replace(
        _failure(schedule, check.accused, evidence.invocation, lines, ops),
        snapshot=snapshot and session.folder.relative(snapshot),
        script=check.folder and session.folder.relative(check.folder / dump.SCRIPT),
        mismatches=[dataclasses.asdict(wrong) for wrong in verdict.mismatches],
        details=details,
    )
    _publish(schedule, failure, lines[told - 1 : told] if earlier else lines)


def clobbering(
    schedule: Schedule, suspects: Sequence[Station], invocation: int, clobbered: Clobbered
) -> None:
    """The last of `suspects` is named."""
    *others, accused = suspects
    if earlier := _earlier(schedule, accused):
        schedule.session.fail_again(earlier[0])
        return
    maker = None if clobbered.maker is None else schedule.stations[clobbered.maker].name
    victim = f"{clobbered.content}, made by {maker}" if maker else clobbered.content
    ops = accused.checks[0].unit.slice.ops if accused.checks else ()
    lines = [
        f"{_HEADLINE} {accused.name}, overwrote {victim}, which is not its output",
        f"kernel={accused.name} invocation=#{invocation} FAIL: clobbered {clobbered.content}",
        *(f"  {line}" for line in _place(ops)),
        "  Likely a real kernel bug: the value's checksum changed while it waited to be read.",
    ]
    if others:
        names = ", ".join(station.name for station in others[-_MAX_OPS:])
        lines.append(f"  These ran in the same interval, and may be at fault instead: {names}")
    details = {"clobbered": clobbered.content, "made_by": maker}
    failure = _failure(schedule, accused, invocation, lines, ops)
    _publish(schedule, dataclasses.replace(failure, details=details), lines)


def _earlier(schedule: Schedule, accused: Station) -> list[Failure]:
    key = (schedule.graph, accused.kernel and accused.kernel.id)
    return [f for f in schedule.session.report.failures if (f.graph, f.id) == key]


def _is_repeat(schedule: Schedule, earlier: list[Failure]) -> bool:
    """Past the cap on snapshots, failures are only counted."""
    if len(earlier) < schedule.settings.max_snapshots:
        return False
    schedule.session.fail_again(earlier[0])
    return True


def _failure(
    schedule: Schedule, accused: Station, invocation: int, lines: list[str], ops: Sequence[Op]
) -> Failure:
    last = _last_with_source(ops)
    return Failure(
        level="kernel",
        name=accused.name,
        invocation=invocation,
        message="\n".join(map(printable, lines)),
        id=accused.kernel.id if accused.kernel else "",
        graph=schedule.graph,
        ops=_targets(ops),
        source=shorten(last.source) if last else None,
    )


def _publish(schedule: Schedule, failure: Failure, lines: Sequence[str]) -> None:
    for line in lines:
        logger.error(printable(line))
    schedule.session.fail(failure)


def _investigate(evidence: Evidence) -> dict[str, Any]:
    stations = evidence.check.stations
    return {
        "size_disagreements": _attempt("the sizes", evidence.size_disagreements) or [],
        "overwritten_inputs": evidence.overwritten_inputs(),
        "repeatable": _attempt("a second launch", evidence.repeats),
        "checked_with": [s.name for s in stations if s is not evidence.check.accused],
    }


def _attempt(what: str, action: Callable[[], Found]) -> Found | None:
    """A failure is reported even when looking into it is not possible."""
    try:
        return action()
    except Exception as error:
        logger.debug(what, exc_info=True)
        logger.warning(printable(f"going without {what}: {reason_for(error)}"))
        return None


def _for_people(
    evidence: Evidence,
    verdict: Verdict,
    ops: Sequence[Op],
    details: dict[str, Any],
    snapshot: Path | None,
) -> Iterator[str]:
    yield from _place(ops)
    yield verdict.mismatches[0].accuracy()
    if others := details["checked_with"]:
        yield f"Checked together with {', '.join(others)}; the fault may be in any of them."
    for overwritten in details["overwritten_inputs"]:
        yield f"Its input {overwritten}."
    yield _assessment(evidence, details["size_disagreements"])
    if details["repeatable"]:
        yield "A second launch on the same inputs gave the same bits."
    elif details["repeatable"] is not None:
        yield "A second launch on the same inputs gave OTHER bits: a race, or faulty hardware."
    if snapshot:
        yield f"Replay: {shlex.join(['python', str(snapshot.with_name(dump.SCRIPT)), snapshot.name])}"
    if kernel := evidence.check.accused.kernel:
        yield f"Work round it: ACCCHECK_FALLBACK={shlex.quote(kernel.id)}"


def _assessment(evidence: Evidence, disagreements: list[str]) -> str:
    if disagreements:
        return f"Likely a tool artifact: {'; '.join(disagreements)}."
    sizes = ", ".join(
        f"{symbol} = {recipe} = {evidence.arguments[symbol]}"
        for symbol, recipe in evidence.check.unit.recipes
    )
    agreed = f"they agree on every size ({sizes})" if sizes else "no size had to be worked out"
    return f"Likely a real kernel bug: kernel and reference had the same inputs, and {agreed}."


def _place(ops: Sequence[Op]) -> Iterator[str]:
    if last := _last_with_source(ops):
        yield f"Source: {shorten(last.source)}: {last.code}"
    if targets := _targets(ops):
        more = f" and {len(targets) - _MAX_OPS} more" if len(targets) > _MAX_OPS else ""
        yield f"Ops: {', '.join(targets[-_MAX_OPS:])}{more}"


def _last_with_source(ops: Sequence[Op]) -> Op | None:
    return next((op for op in reversed(ops) if op.source), None)


def _targets(ops: Sequence[Op]) -> list[str]:
    return list(dict.fromkeys(op.target for op in ops if op.target))
