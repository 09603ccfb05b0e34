"""False alarms, our own errors and unchecked launches on PyTorch's own test samples.

    python -m benchmarks.samples [--interpreter 1000] [--cpp 500] [--seed 0] [--out FOLDER]
    python -m benchmarks.samples --cpp 0 --only op:nn.functional.gelu:bfloat16:17

Samples are drawn from `op_db`, `module_db` and `optim_db`, compiled, and run forward and backward
with acccheck's default settings, until the given number has run on each backend. Several samples
share a graph, since compiling is most of the cost. If anything goes wrong with such a graph, each
of its samples runs again alone. A run that is given the `--out` of an earlier one resumes it.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import tempfile
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from ..faults.workers import Worker
from . import draw, tables, trial
from .trial import Trial

_CRASH = "the process crashed or hung"


class Runner:
    """Runs batches of samples in a worker, and finds out whose fault each mishap is."""

    def __init__(self, worker, dumps: Path):
        self._worker, self._dumps, self._seconds = worker, dumps, 0.0

    def run(self, batch: list[draw.Sample]) -> list[Trial]:
        self._seconds = 0.0
        refusals = {sample: self._ask(trial.refusal, sample, crash=_CRASH) for sample in batch}
        trials = [Trial([str(sample)], not_run=why) for sample, why in refusals.items() if why]
        if usable := [sample for sample, why in refusals.items() if not why]:
            trials += self._check(usable)
        trials[0].seconds = self._seconds
        return trials

    def _check(self, samples: list[draw.Sample]) -> list[Trial]:
        names = [str(sample) for sample in samples]
        folder = self._dumps / f"{names[0].replace(':', '_')}_of_{len(samples)}"
        found = self._ask(trial.checked, samples, str(folder), crash=Trial(names, raised=_CRASH))
        # A graph that one sample makes uncheckable must not hide the others.
        if not (found.troubles or found.unchecked_graphs):
            return [found]
        if len(samples) == 1:
            return [self._explained(found, samples)]
        alone = [result for sample in samples for result in self._check([sample])]
        repeated = {kind for result in alone for kind in result.troubles}
        # Where a graph raises, its other troubles follow from that.
        if found.troubles <= repeated or (found.raised and "raised" in repeated):
            return alone
        return [*alone, dataclasses.replace(self._explained(found, samples), only_together=True)]

    def _explained(self, found: Trial, samples: list[draw.Sample]) -> Trial:
        if found.raised:
            if why := self._ask(trial.unchecked, samples, crash=_CRASH):
                why = f"torch.compile raises: {why}"
                return Trial(found.samples, not_run=why, raised=found.raised)
            found.errors.append(f"only with checking on: {found.raised}")
        if found.failures and len(samples) == 1:
            found.evidence = self._ask(trial.confirm, samples[0], crash="")
        return found

    def _ask(self, function, *args, crash):
        try:
            result, seconds = self._worker.call(trial.timed, function, *args)
        except BrokenProcessPool:
            return crash
        self._seconds += seconds
        return result


def batches(seed: str, size: int):
    """An optimizer has a graph to itself. The order does not depend on any outcome."""
    batch = []
    for sample in draw.stream(seed):
        if sample.database == "optim":
            yield [sample]
            continue
        batch.append(sample)
        if len(batch) == size:
            yield batch
            batch = []


def run_backend(backend: str, args: argparse.Namespace) -> list[Trial]:
    os.environ["ACCCHECK_INTERPRET"] = str(int(backend == "interpreter"))
    journal = args.out / f"{backend}.jsonl"
    done = _read(journal)
    todo = [[s] for s in args.only] or batches(f"{backend} {args.seed}", args.together)
    trials = []
    with contextlib.closing(Worker(None)) as worker, journal.open("a") as file:
        runner = Runner(worker, args.out / backend)
        for batch in todo:
            if (count := len(tables.samples_run(trials))) >= getattr(args, backend):
                break
            key = " ".join(map(str, batch))
            if key not in done:
                print(f"{backend}, {count} run: {key}", file=sys.stderr, flush=True)
                done[key] = runner.run(batch)
                rows = [dataclasses.asdict(result) for result in done[key]]
                # The newline comes first, to end a line that a killed run left half written.
                print("\n" + json.dumps([key, rows]), end="", file=file, flush=True)
            trials += done[key]
    return trials


def _read(journal: Path) -> dict[str, list[Trial]]:
    done = {}
    for line in journal.read_text().splitlines() if journal.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):
            key, rows = json.loads(line)
            done[key] = [Trial(**row) for row in rows]
    return done


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--interpreter", type=int, default=1000, help="samples to run on Triton")
    parser.add_argument("--cpp", type=int, default=500, help="samples to run on C++")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--together", type=int, default=6, help="samples that share a graph")
    parser.add_argument("--only", nargs="+", type=draw.Sample.parse, default=[], metavar="SAMPLE")
    parser.add_argument("--out", type=Path, help="folder for the journal and the dumps")
    args = parser.parse_args()
    if args.together < 1:
        parser.error("--together must be at least 1")
    args.out = args.out or Path(tempfile.mkdtemp(prefix="acccheck_samples_"))
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"The journal and the dumps are in {args.out}", flush=True)
    # The C++ compiler then runs as the worker's own child, so that its time is counted.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    results = {name: run_backend(name, args) for name in ("interpreter", "cpp")}
    print("\n".join(tables.lines(results)))
    return int(any(tables.is_our_fault(t) for trials in results.values() for t in trials))


if __name__ == "__main__":
    sys.exit(main())
