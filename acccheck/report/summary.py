"""A report in a few lines, as a run ends and as `acccheck report` prints it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ..base.log import counted, listing, printable
from .conclusion import FAILED, PARTIAL, UNCHECKED, UNDECIDED, VERIFIED, Conclusion
from .findings import where, workaround
from .records import REPORT_FILE, Failure, FailureKind, GraphRecord, KernelRecord, RunRecords, Tally

NOTHING_CHECKED = "NOTHING WAS CHECKED"
MISMATCH = "MISMATCH FOUND"
# Of each kind of detail; report.json has them all.
_MAX_LINES, _MAX_NAMES = 10, 3


def summary(
    report: RunRecords, conclusion: Conclusion | None = None, *, brief: bool = False
) -> list[str]:
    """The lines that sum a report up.

    `conclusion` is for a caller who knows more than the report, such as which ranks are missing.

    With `brief`, a run that leaves nothing to do gets three lines: counts, conclusion and report.
    """
    conclusion = conclusion or Conclusion.of(report)
    generated = [kernel for kernel in report.kernels if kernel.backend != "extern"]
    library = [kernel for kernel in report.kernels if kernel.backend == "extern"]
    graphs = [graph for graph in report.graphs if graph.launches and not graph.is_program]
    launches = counted(sum(kernel.launches for kernel in generated), "launch")
    lines = [f"Summary: {launches} of {counted(len(generated), 'kernel')}: {_counts(generated)}"]
    last = " ".join([in_words(report, conclusion), *_remarks(report, conclusion)])
    is_clean = conclusion.name == VERIFIED and not report.first_nan()
    if brief and (is_clean or _only_replaces(report, conclusion)):
        lines[0] += _calls(graphs)
    else:
        lines += [f"  library calls: {_counts(library)}"] if library else []
        lines += [f"  whole-graph checks: {_counts(graphs)}{_calls(graphs)}"] if graphs else []
        for details in _details(report, conclusion):
            lines += capped(details)
    lines.append(f"  {last} Conclusion: {conclusion.name}.")
    if report.folder:
        lines.append(f"  report: {report.folder / REPORT_FILE}")
    return [printable(line) for line in lines]


def findings(report: RunRecords) -> Iterator[str]:
    """What differs from eager, without the counts, which change at every launch."""
    for failure in report.distinct_failures():
        yield _describe(failure)
    yield from undecided(report, with_counts=False)


def capped(details: Iterable[str]) -> list[str]:
    """The first few of these lines, indented, and how many more there are."""
    lines = [f"  {line}" for line in details]
    rest = len(lines) - _MAX_LINES
    return [*lines[:_MAX_LINES], f"  ... and {rest} more"] if rest > 0 else lines


def _details(report: RunRecords, conclusion: Conclusion) -> Iterator[Iterable[str]]:
    """The lines of each kind of detail, in the summary's order."""
    yield _failures(report)
    yield undecided(report)
    yield (
        f"fallback: the reference replaced the outputs of {k.name} in {_share(k.replaced, k)}"
        for k in report.kernels
        if k.replaced
    )
    skips = skip_counts(report.kernels) + skip_counts(report.graphs, "whole graph: ")
    yield (f"skipped {count}: {reason}" for reason, count in skips.most_common())
    yield (
        f"ill-conditioned: {record.name} passed, but rounding alone decides some values "
        f"of {', '.join(record.ill_conditioned_ops)}"
        for record in report.tallies()
        if record.ill_conditioned
    )
    if kernel := report.first_nan():
        yield [f"first NaN: {describe_nan(kernel)}"]
    yield (f"graph {graph.title}: {note}" for graph in report.graphs for note in graph.notes)
    if conclusion.name != FAILED:
        yield (f"missing: {text}" for text in conclusion.missing)
    if not _is_repaired(report):
        yield _advice(report)


def _advice(report: RunRecords) -> Iterator[str]:
    wrong = [kernel.name for kernel in report.kernels if kernel.failed > kernel.replaced]
    if wrong and any(kernel.replaced for kernel in report.kernels):
        yield f"NOT REPAIRED: the fallback leaves out {', '.join(wrong)}, which failed too"
    # All failures share one line, since one bug can fail several kernels.
    if line := workaround(failures := report.distinct_failures()):
        is_whole = all(workaround([failure]) for failure in failures)
        yield f"Workaround for {'all' if is_whole else 'a part'} of it: {line}"


def _is_repaired(report: RunRecords) -> bool:
    """Whether a fallback that is known to give right results has replaced each failed launch."""
    is_replaced = all(kernel.replaced >= kernel.failed for kernel in report.kernels)
    is_tried = all(failure.details.get("fallback") for failure in report.distinct_failures())
    return bool(report.failures) and is_replaced and is_tried


def _only_replaces(report: RunRecords, conclusion: Conclusion) -> bool:
    """Whether checking is off, and ACCCHECK_FALLBACK has reached every launch of its kernels."""
    whole = [kernel.replaced == kernel.launches for kernel in report.kernels if kernel.replaced]
    return conclusion.name == UNCHECKED and not conclusion.status() and bool(whole) and all(whole)


def _remarks(report: RunRecords, conclusion: Conclusion) -> Iterator[str]:
    if count := sum(record.ill_conditioned for record in report.tallies()):
        yield f"Of the passes, {count} {'was' if count == 1 else 'were'} ill-conditioned."
    dtypes = {output.get("dtype") for kernel in report.kernels for output in kernel.outputs}
    if conclusion.name in (VERIFIED, PARTIAL) and dtypes & {"bfloat16", "float16"}:
        yield "16-bit kernels round differently from eager; acccheck.explain shows how."


def _counts(tallies: Sequence[Tally]) -> str:
    outcomes = ("passed", "failed", "skipped")
    counts = ", ".join(f"{sum(getattr(own, name) for own in tallies)} {name}" for name in outcomes)
    unjudged = sum(tally.undecided for tally in tallies)
    return f"{counts}, of which {unjudged} UNDECIDED" if unjudged else counts


def _calls(graphs: Sequence[GraphRecord]) -> str:
    """Says how many calls were compared. An older report has no count of calls."""
    busiest = max(graphs, key=lambda graph: graph.calls, default=None)
    if not (busiest and busiest.last_compared):
        return ""
    compared, calls = sum(g.compared_calls for g in graphs), sum(g.calls for g in graphs)
    last = f"the last was call {busiest.last_compared} of {busiest.name}"
    return f"; {compared} of {counted(calls, 'call')} compared with eager, {last}"


def _share(count: int, kernel: KernelRecord) -> str:
    return f"{count} of {counted(kernel.launches, 'launch')}"


def _failures(report: RunRecords) -> Iterator[str]:
    first: dict[tuple[str, str], Failure] = {}
    for failure in report.failures:
        first.setdefault((failure.graph, failure.id or failure.name), failure)
    counts = {(k.graph, k.id): f", {_share(k.failed, k)}" for k in report.kernels}
    for key, failure in first.items():
        yield f"{_describe(failure)}{counts.get(key, '')}"


def _describe(failure: Failure) -> str:
    source = f" at {failure.source}" if failure.source else ""
    culprit = f" ({failure.culprit})" if failure.culprit else ""
    what = "CRASHED" if failure.kind is FailureKind.CRASH else "FAILED"
    return f"{what} {failure.level} {failure.name}{culprit}{source}{where(failure, ', ')}"


def undecided(report: RunRecords, *, with_counts: bool = True) -> Iterator[str]:
    for kernel in report.kernels:
        if kernel.undecided:
            source = f" at {kernel.source}" if kernel.source else ""
            share = f", {_share(kernel.undecided, kernel)}" if with_counts else ""
            yield f"UNDECIDED kernel {kernel.name}{source}{share}: {kernel.differences[0]}"
    for graph in report.graphs:
        if graph.undecided:
            yield f"UNDECIDED graph {graph.name}: {graph.differences[0]}"


def skip_counts(records: Iterable[Tally], prefix: str = "") -> Counter[str]:
    """How often each reason was given, without the undecided, which have lines of their own."""
    counts: Counter[str] = Counter()
    for record in records:
        skips = record.skips().items()
        counts.update({prefix + why.text: count for why, count in skips if not why.is_undecided})
    return counts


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


def in_words(report: RunRecords, conclusion: Conclusion) -> str:
    """The conclusion as a sentence. Scripts match the beginnings of these sentences."""
    if conclusion.name == FAILED:
        repair = " The fallback worked: eager's results replaced every output that was found wrong."
        return f"{MISMATCH}: see the failures above.{repair * _is_repaired(report)}"
    if _only_replaces(report, conclusion):
        names = [kernel.name for kernel in report.kernels if kernel.replaced]
        return (
            f"The fallback worked: eager's results replaced those of "
            f"{listing(names[:_MAX_NAMES], len(names))} at every launch. Checking is off; "
            "ACCCHECK=1 turns it on."
        )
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
    has_own = any(kernel.passed and kernel.backend == "handwritten" for kernel in report.kernels)
    reference = "reference" if has_own else "slice of the graph"
    caveat = ", but the run is NOT VERIFIED" if conclusion.name == PARTIAL else ""
    return f"Every checked launch agrees with its {reference}{caveat}."
