"""A report in a few lines, as a run ends and as `acccheck report` prints it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from ..base.log import printable
from .conclusion import FAILED, PARTIAL, UNCHECKED, UNDECIDED, VERIFIED, Conclusion
from .findings import workaround as tried_workarounds
from .records import Failure, GraphRecord, KernelRecord, RunRecords, Tally

NOTHING_CHECKED = "NOTHING WAS CHECKED"
MISMATCH = "MISMATCH FOUND"
_AGREES = "Every checked launch agrees with its slice of the graph"
# Of each kind of detail; report.json has them all.
_MAX_LINES = 10


def summary(report: RunRecords, conclusion: Conclusion | None = None) -> list[str]:
    """`conclusion` is for a caller who knows more than the report, such as of missing ranks."""
    conclusion = conclusion or Conclusion.of(report)
    generated = [kernel for kernel in report.kernels if kernel.backend != "extern"]
    library = [kernel for kernel in report.kernels if kernel.backend == "extern"]
    launches = sum(kernel.launches for kernel in generated)
    lines = [f"Summary: {launches} launches of {len(generated)} kernels: {_counts(generated)}"]
    if library:
        lines.append(f"  library calls: {_counts(library)}")
    if any(graph.launches for graph in report.graphs):
        lines.append(f"  whole-graph checks: {_counts(report.graphs)}{_calls(report.graphs)}")
    for details in (_failures, undecided, _replaced, _skips, _ill_conditioned, _first_nan, _notes):
        lines += capped(details(report))
    if conclusion.name != FAILED:
        lines += capped(f"missing: {text}" for text in conclusion.missing)
    lines += (f"  {line}" for line in _advice(report, conclusion))
    lines.append(f"  {in_words(report, conclusion)}{_weak(report)} Conclusion: {conclusion.name}.")
    if report.folder:
        lines.append(f"  report: {report.folder / 'report.json'}")
    return [printable(line) for line in lines]


def findings(report: RunRecords) -> Iterator[str]:
    """What differs from eager, without the counts, which change at every launch."""
    for failure in report.distinct_failures():
        yield _describe(failure)
    yield from undecided(report, counted=False)


def capped(details: Iterable[str]) -> list[str]:
    details = iter(details)
    lines = [f"  {line}" for line in islice(details, _MAX_LINES)]
    rest = sum(1 for _ in details)
    return [*lines, f"  ... and {rest} more"] if rest else lines


def workaround(report: RunRecords) -> str:
    """One line for all failures, since one bug can fail several kernels. Empty if there is none."""
    return tried_workarounds(report.distinct_failures())


def _advice(report: RunRecords, conclusion: Conclusion) -> Iterator[str]:
    generated = [kernel for kernel in report.kernels if kernel.backend != "extern"]
    if any(kernel.replaced for kernel in generated):
        if wrong := [kernel.name for kernel in generated if kernel.failed > kernel.replaced]:
            yield f"NOT REPAIRED: the fallback leaves out {', '.join(wrong)}, which failed too"
        elif unseen := sum(not (kernel.replaced or kernel.checked) for kernel in generated):
            yield (
                f"NOT KNOWN TO BE REPAIRED: {unseen} other kernels were neither replaced nor "
                "checked, and one bug can fail several. ACCCHECK=1 checks them"
            )
    if line := workaround(report):
        yield f"Workaround for all of it: {line}"
    in_16_bits = (o.get("dtype") in ("bfloat16", "float16") for k in generated for o in k.outputs)
    if conclusion.name in (VERIFIED, PARTIAL) and any(in_16_bits):
        yield "16-bit kernels round otherwise than eager; acccheck.explain(model, *args) shows how"


def _counts(tallies: Sequence[Tally]) -> str:
    counts = ", ".join(
        f"{sum(getattr(tally, outcome) for tally in tallies)} {outcome}"
        for outcome in ("passed", "failed", "skipped")
    )
    unjudged = sum(tally.undecided for tally in tallies)
    return f"{counts}, of which {unjudged} UNDECIDED" if unjudged else counts


def _calls(graphs: Sequence[GraphRecord]) -> str:
    """A report from an earlier release has no count of calls."""
    busiest = max(graphs, key=lambda graph: graph.calls)
    if not busiest.last_compared:
        return ""
    compared, calls = (
        sum(getattr(g, name) for g in graphs) for name in ("compared_calls", "calls")
    )
    last = f"the last was call {busiest.last_compared} of {busiest.name}"
    return f"; {compared} of {calls} calls compared with eager, {last}"


def _weak(report: RunRecords) -> str:
    if count := sum(record.ill_conditioned for record in (*report.kernels, *report.graphs)):
        return f" Of the passes, {count} {'was' if count == 1 else 'were'} ill-conditioned."
    return ""


def _failures(report: RunRecords) -> Iterator[str]:
    first: dict[tuple[str, str], Failure] = {}
    for failure in report.failures:
        first.setdefault((failure.graph, failure.id or failure.name), failure)
    counts = {
        (kernel.graph, kernel.id): f", {kernel.failed} of {kernel.launches} launches"
        for kernel in report.kernels
    }
    for key, failure in first.items():
        yield f"{_describe(failure)}{counts.get(key, '')}"


def _describe(failure: Failure) -> str:
    where = f" at {failure.source}" if failure.source else ""
    culprit = f" ({failure.culprit})" if failure.culprit else ""
    what = "CRASHED" if failure.details.get("crashed") else "FAILED"
    return f"{what} {failure.level} {failure.name}{culprit}{where}"


def undecided(report: RunRecords, *, counted: bool = True) -> Iterator[str]:
    for kernel in report.kernels:
        if kernel.undecided:
            where = f" at {kernel.source}" if kernel.source else ""
            share = f", {kernel.undecided} of {kernel.launches} launches" if counted else ""
            yield f"UNDECIDED kernel {kernel.name}{where}{share}: {kernel.differences[0]}"
    for graph in report.graphs:
        if graph.undecided:
            yield f"UNDECIDED graph {graph.name}: {graph.differences[0]}"


def _replaced(report: RunRecords) -> Iterator[str]:
    for kernel in report.kernels:
        if kernel.replaced:
            share = f"{kernel.replaced} of {kernel.launches} launches"
            yield f"fallback: the reference replaced the outputs of {kernel.name} in {share}"


def skip_reasons(record: Tally) -> dict[str, int]:
    """Without the undecided, which have lines of their own."""
    return {why.text: count for why, count in record.skips().items() if not why.is_undecided}


def _skips(report: RunRecords) -> Iterator[str]:
    reasons: Counter[str] = Counter()
    for kernel in report.kernels:
        reasons.update(skip_reasons(kernel))
    for graph in report.graphs:
        reasons.update({f"whole graph: {why}": n for why, n in skip_reasons(graph).items()})
    for reason, count in reasons.most_common():
        yield f"skipped {count}: {reason}"


def _ill_conditioned(report: RunRecords) -> Iterator[str]:
    records: list[KernelRecord | GraphRecord] = [*report.kernels, *report.graphs]
    for record in records:
        if record.ill_conditioned:
            yield (
                f"ill-conditioned: {record.name} passed, but rounding alone decides some values "
                f"of {', '.join(record.ill_conditioned_ops)}"
            )


def _first_nan(report: RunRecords) -> Iterator[str]:
    if kernel := report.first_nan():
        yield f"first NaN: {describe_nan(kernel)}"


def describe_nan(kernel: KernelRecord) -> str:
    nan = kernel.first_nan or {}
    rank = "" if nan.get("rank") is None else f" on rank {nan['rank']}"
    place = f" at {nan['source']}" if nan.get("source") else ""
    cause = {
        "op": f"made by {nan.get('op')}{place}" + (", as in eager" if nan.get("in_eager") else ""),
        "input": "already in its inputs, from the caller or an unchecked launch",
        "kernel": "made by the kernel, where eager has none",
    }.get(str(nan.get("origin")), "of unknown origin")
    launch = f"launch {nan.get('invocation')} of {kernel.name}{rank}"
    return f"output {nan.get('output')} of {launch}, {cause}"


def _notes(report: RunRecords) -> Iterator[str]:
    for graph in report.graphs:
        for note in graph.notes:
            yield f"graph {report.title_of(graph.name)}: {note}"


def in_words(report: RunRecords, conclusion: Conclusion) -> str:
    """Scripts match the beginnings of these sentences."""
    if conclusion.name == FAILED:
        return f"{MISMATCH}: see the failures above."
    if conclusion.name == UNDECIDED:
        return "Something DIFFERS FROM EAGER, and could not be judged: it may be a bug."
    if conclusion.name == UNCHECKED:
        if report.kernels or report.graphs:
            return f"{NOTHING_CHECKED}: this run says nothing about accuracy."
        return f"{NOTHING_CHECKED}: this process ran no graph compiled by Inductor."
    if report.finished is False:
        return "No mismatch so far, but the process DID NOT FINISH."
    if not any(kernel.passed for kernel in report.kernels):
        return f"{NOTHING_CHECKED} at the level of kernels; only whole graphs were."
    if conclusion.name == PARTIAL:
        return f"{_AGREES}, but the run is NOT VERIFIED."
    return f"{_AGREES}."
