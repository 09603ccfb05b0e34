"""The benchmark's figures, and a line for each sample that needs a look."""

import collections
from collections.abc import Iterator

from . import evidence
from .draw import Sample
from .trial import Trial


def samples_run(trials: list[Trial]) -> list[Sample]:
    counted = (trial for trial in trials if not (trial.not_run or trial.only_together))
    return [Sample.parse(name) for trial in counted for name in trial.samples]


def refusals(trials: list[Trial]) -> list[str]:
    """For each sample that torch itself cannot run, the reason."""
    return [trial.not_run for trial in trials if trial.not_run and not trial.only_together]


def miscompile(trial: Trial) -> str:
    """The cause, if the trial's failure is a real miscompile."""
    return evidence.cause(Sample.parse(trial.samples[0])) if trial.evidence else ""


def is_false_alarm(trial: Trial) -> bool:
    """A failure counts as one until it is shown to be real."""
    return bool(trial.failures) and not miscompile(trial)


def is_our_fault(trial: Trial) -> bool:
    return is_false_alarm(trial) or bool(trial.errors)


def figures(trials: list[Trial]) -> dict[str, int]:
    return {
        "samples run": len(samples_run(trials)),
        "samples that torch cannot run": len(refusals(trials)),
        "launches checked": sum(t.launches for t in trials),
        "whole-graph checks": sum(t.graphs for t in trials),
        "false alarms": sum(map(is_false_alarm, trials)),
        "our own errors": sum(bool(t.errors) for t in trials),
        "undecided": sum(bool(t.undecided) for t in trials),
        "real miscompiles": sum(bool(miscompile(t)) for t in trials),
        "CPU seconds": round(sum(t.seconds for t in trials)),
    }


def lines(results: dict[str, list[Trial]]) -> Iterator[str]:
    everything = [trial for trials in results.values() for trial in trials]
    columns = {name: figures(trials) for name, trials in {**results, "all": everything}.items()}
    yield f"{'':32}" + "".join(f"{name:>12}" for name in columns)
    for row in columns["all"]:
        yield f"{row:32}" + "".join(f"{column[row]:12,}" for column in columns.values())
    ran = samples_run(everything)
    yield from _counts("Samples run, by database", [{sample.database: 1} for sample in ran])
    yield from _counts("Samples run, by dtype", [{sample.dtype: 1} for sample in ran])
    yield from _counts("Not run", [{reason: 1} for reason in refusals(everything)])
    yield from _counts("Unchecked launches", [t.unchecked_launches for t in everything])
    yield from _counts("Skipped whole-graph checks", [t.unchecked_graphs for t in everything])
    details = {
        "False alarms": lambda t: is_false_alarm(t) and _unexplained(t),
        "Our own errors": lambda t: "; ".join(t.errors),
        "Undecided": lambda t: "; ".join(t.undecided),
        "Real miscompiles": lambda t: miscompile(t) and f"{miscompile(t)} ({t.evidence})",
    }
    for title, describe in details.items():
        found = [
            f"  {backend} {' '.join(trial.samples)}: {text}"
            for backend, trials in results.items()
            for trial in trials
            if (text := describe(trial))
        ]
        yield from ["", f"{title}:", *found] if found else ()


def _unexplained(trial: Trial) -> str:
    differs = f"; it differs from eager for no known cause ({trial.evidence})"
    return ", ".join(trial.failures) + (differs if trial.evidence else "")


def _counts(title: str, parts: list[dict[str, int]]) -> Iterator[str]:
    total = collections.Counter()
    for part in parts:
        for text, count in part.items():
            total[text.partition(": ")[0]] += count
    if total:
        yield from ["", f"{title}:"]
        yield from (f"{count:8,}  {text}" for text, count in total.most_common())
