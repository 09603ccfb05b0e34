"""Launches acted out in the session that is in force, for tests that need no compiler."""

from acccheck.base.skips import Reason, SkipReason
from acccheck.report.records import Failure, KernelRecord
from acccheck.session import activation

_SKIPS = {
    "undecided": SkipReason(Reason.UNDECIDED, "by up to 0.25"),
    "skipped": SkipReason(Reason.MEMORY),
}


def launch(outcome, name="add"):
    """One call of a graph with one kernel, which has passed, failed, is undecided or skipped."""
    session = activation.refresh()
    record = session.kernel(KernelRecord(name=name, backend="triton", id=name, graph="g"))
    session.graph("g")
    if outcome in _SKIPS:
        session.skip(record, _SKIPS[outcome])
    else:
        setattr(record, outcome, getattr(record, outcome) + 1)
    if outcome == "failed":
        session.publish(Failure("kernel", name, 1, f"{name} is wrong", name, "g"), log=())
    session.checkpoint()
    session.raise_pending()
