"""A report in a few lines, as a run ends and as `acccheck report` prints it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from .log import printable
from .results import Failure, GraphRecord, KernelRecord, Report, Tally

NOTHING_CHECKED = "NOTHING WAS CHECKED"
# Of each kind of detail; report.json has them all.
_MAX_LINES = 10


def summary(report: Report) -> list[str]:
    generated = [kernel for kernel in report.kernels if kernel.backend != "extern"]
    library = [kernel for kernel in report.kernels if kernel.backend == "extern"]
    launches = sum(kernel.launches for kernel in generated)
    lines = [f"Summary: {launches} launches of {len(generated)} kernels: {_counts(generated)}"]
    if library:
        lines.append(f"  library calls: {_counts(library)}")
    if any(graph.launches for graph in report.graphs):
        lines.append(f"  whole-graph checks: {_counts(report.graphs)}")
    for details in (_failures, _replaced, _skips, _ill_conditioned, _first_nan, _notes):
        lines += _capped(details(report))
    lines.append(f"  {conclusion(report)}")
    if report.folder:
        lines.append(f"  report: {report.folder / 'report.json'}")
    return [printable(line) for line in lines]


def _counts(tallies: Sequence[Tally]) -> str:
    return ", ".join(
        f"{sum(getattr(tally, outcome) for tally in tallies)} {outcome}"
        for outcome in ("passed", "failed", "skipped")
    )


def _capped(details: Iterator[str]) -> list[str]:
    lines = [f"  {line}" for line in islice(details, _MAX_LINES)]
    rest = sum(1 for _ in details)
    return [*lines, f"  ... and {rest} more"] if rest else lines


def _failures(report: Report) -> Iterator[str]:
    first: dict[tuple[str, str], Failure] = {}
    for failure in report.failures:
        first.setdefault((failure.graph, failure.id or failure.name), failure)
    counts = {
        (kernel.graph, kernel.id): f", {kernel.failed} of {kernel.launches} launches"
        for kernel in report.kernels
    }
    for key, failure in first.items():
        where = f" at {failure.source}" if failure.source else ""
        culprit = f" ({failure.culprit})" if failure.culprit else ""
        what = "CRASHED" if failure.details.get("crashed") else "FAILED"
        yield f"{what} {failure.level} {failure.name}{culprit}{where}{counts.get(key, '')}"


def _replaced(report: Report) -> Iterator[str]:
    for kernel in report.kernels:
        if kernel.replaced:
            share = f"{kernel.replaced} of {kernel.launches} launches"
            yield f"fallback: the reference replaced the outputs of {kernel.name} in {share}"


def _skips(report: Report) -> Iterator[str]:
    reasons: Counter[str] = Counter()
    for kernel in report.kernels:
        reasons.update(kernel.skip_reasons)
    for graph in report.graphs:
        reasons.update({f"whole graph: {why}": n for why, n in graph.skip_reasons.items()})
    for reason, count in reasons.most_common():
        yield f"skipped {count}: {reason}"


def _ill_conditioned(report: Report) -> Iterator[str]:
    records: list[KernelRecord | GraphRecord] = [*report.kernels, *report.graphs]
    for record in records:
        if record.ill_conditioned:
            yield (
                f"ill-conditioned: {record.name} passed, but rounding alone decides some values "
                f"of {', '.join(record.ill_conditioned_ops)}"
            )


def _first_nan(report: Report) -> Iterator[str]:
    if kernel := report.first_nan():
        yield f"first NaN: {describe_nan(kernel)}"


def describe_nan(kernel: KernelRecord) -> str:
    nan = kernel.first_nan or {}
    rank = "" if nan.get("rank") is None else f" on rank {nan['rank']}"
    place = f" at {nan['source']}" if nan.get("source") else ""
    cause = {
        "op": f"made by {nan.get('op')}{place}, as in eager",
        "input": "already in its inputs, from the caller or an unchecked launch",
        "kernel": "made by the kernel, where eager has none",
    }.get(str(nan.get("origin")), "of unknown origin")
    launch = f"launch {nan.get('invocation')} of {kernel.name}{rank}"
    return f"output {nan.get('output')} of {launch}, {cause}"


def _notes(report: Report) -> Iterator[str]:
    for graph in report.graphs:
        for note in graph.notes:
            yield f"graph {graph.name}: {note}"


def found_mismatch(report: Report) -> bool:
    """A launch counts as failed even if the process died while describing it."""
    return bool(report.failures) or any(r.failed for r in (*report.kernels, *report.graphs))


def conclusion(report: Report) -> str:
    if found_mismatch(report):
        return "MISMATCH FOUND: see the failures above."
    if any(kernel.passed for kernel in report.kernels):
        return "Every checked launch agrees with its slice of the graph."
    if any(graph.passed for graph in report.graphs):
        return f"{NOTHING_CHECKED} at the level of kernels; only whole graphs were."
    if report.kernels or report.graphs:
        return f"{NOTHING_CHECKED}: this run says nothing about accuracy."
    return f"{NOTHING_CHECKED}: this process ran no graph compiled by Inductor."
