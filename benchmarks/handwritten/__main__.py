"""Measures `assert_matches` in the interpreter, beside `assert_close` and FlashAttention's rule.

    python -m benchmarks.handwritten kinds FOLDER   # files with reference, right, wrong, example()
    python -m benchmarks.handwritten released       # released bugs, and the releases that fix them
    python -m benchmarks.handwritten ops            # the ops of the newest releases
    python -m benchmarks.handwritten faults         # faults planted in those that have passed
    python -m benchmarks.handwritten table

The releases are installed below --wheels by pip, as they are needed. Each result is a line of
--out, and a later run goes on where the last one stopped.
"""

import argparse
import collections
import contextlib
import fnmatch
import json
import os
import runpy
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

NEWEST = ("liger-kernel==0.8.7", "fla-core==0.6.2")
CHECKERS = ("acccheck", "assert_close", "twice")
DTYPES = ("float32", "bfloat16")


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self.rows = {tuple(row["key"]): row for row in map(json.loads, lines)}

    def get(self, *key: Any, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if key not in self.rows:
            row = self.rows[key] = {"key": key, **measure()}
            with self._path.open("a") as file:
                print(json.dumps(row), file=file)
            fails = ", ".join(name for name in CHECKERS if row.get(name)) or "none"
            print(*key, row.get("status", ""), f"failed by {fails}", row.get("seconds", ""))
        return self.rows[key]

    def of(self, part: str, seed: int) -> list[dict[str, Any]]:
        return [row for key, row in self.rows.items() if key[:2] == (part, seed)]


def use_releases(folder: Path, *releases: str) -> None:
    """Makes these the releases that `import` finds, in place of any that it has found so far."""
    from . import catalogue

    for name in [name for name in sys.modules if name.split(".")[0] in ("fla", "liger_kernel")]:
        del sys.modules[name]
    catalogue.find.cache_clear()
    for release in (*releases, "einops"):
        target = folder / release.replace("==", "-")
        if not target.exists():
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
            subprocess.run([*pip, target, release], check=True)
        sys.path.insert(0, str(target))


def check_op(name: str, dtype: str, seed: int) -> dict[str, Any]:
    import torch

    from .catalogue import OPS, Inputs
    from .checkers import all_three

    op = OPS[name]
    args = op.example(Inputs(getattr(torch, dtype), seed=seed))
    options = {"overwrites": op.overwrites, "fixed": op.fixed, "seed": seed}
    return all_three(op.kernel, op.reference, args, **options)


def kinds(args: Any, results: Results) -> None:
    from .checkers import all_three

    for path in sorted(args.folder.glob("*.py")):
        case = runpy.run_path(str(path))
        for side in ("wrong", "right"):
            parts = case[side], case["reference"], case["example"]()
            results.get(
                *("kinds", args.seed, path.stem, side),
                measure=lambda parts=parts: all_three(*parts, seed=args.seed),
            )


def released(args: Any, results: Results) -> None:
    import torch

    from .catalogue import RELEASED

    torch.cpu.device = contextlib.nullcontext  # type: ignore[attr-defined]  # fla-core 0.5.0 asks
    for bug in RELEASED:
        for side, release in (("wrong", bug.wrong), ("right", bug.fixed)):

            def measure(bug: Any = bug, release: str = release) -> dict[str, Any]:
                use_releases(args.wheels, release)
                return check_op(bug.op, bug.dtype, args.seed)

            if fnmatch.fnmatch(bug.op, args.only):
                results.get("released", args.seed, f"{bug.op}: {bug.what}", side, measure=measure)


def ops(args: Any, results: Results) -> None:
    from .catalogue import OPS

    use_releases(args.wheels, *NEWEST)
    for name in fnmatch.filter(OPS, args.only):
        for dtype in DTYPES:
            results.get(
                *("ops", args.seed, name, dtype),
                measure=lambda name=name, dtype=dtype: check_op(name, dtype, args.seed),
            )


def faults(args: Any, results: Results) -> None:
    """The ops take turns, until each type has half of --count wrong mutants."""
    use_releases(args.wheels, *NEWEST)
    rows = [
        row for row in results.of("ops", args.seed) if fnmatch.fnmatch(row["key"][2], args.only)
    ]
    passing = [row["key"][2:] for row in rows if not (row["acccheck"] or row.get("undecided"))]
    queue = collections.deque((own[1], _wrong_mutants(args, results, *own)) for own in passing)
    counts: collections.Counter[str] = collections.Counter()
    while queue:
        dtype, source = queue.popleft()
        if counts[dtype] < args.count // 2 and next(source, None):
            queue.append((dtype, source))
            counts[dtype] += 1


def _wrong_mutants(args: Any, results: Results, name: str, dtype: str) -> Iterator[dict[str, Any]]:
    import torch

    from acccheck.workflows.assert_matches.search import Search

    from .catalogue import OPS
    from .mutants import Witness, mutants

    witness = Witness(OPS[name], getattr(torch, dtype))
    for number, mutant in enumerate(mutants(OPS[name], getattr(torch, dtype), args.seed)):

        def measure(mutant: Any = mutant) -> dict[str, Any]:
            place = f"{mutant.jitted.fn.__name__}:{mutant.line}"
            # Shrinking a failure takes longer than finding it, and changes no outcome.
            with mutant.planted(), mock.patch.object(Search, "shrunk", lambda _, trial: trial):
                status = witness.status()
                row = check_op(name, dtype, args.seed) if status == "wrong" else {}
            edit = f"{place}: {mutant.old} -> {mutant.new}"
            return row | {"status": status, "kind": mutant.kind, "edit": edit}

        row = results.get("faults", args.seed, name, dtype, number, measure=measure)
        if row["status"] == "wrong":
            yield row


def table(args: Any, results: Results) -> None:
    """A checker gets no credit for the mutants of an op that it fails unchanged."""

    def cell(part: str, group: str, checker: str) -> str:
        rows = [r for r in results.of(part, args.seed) if r["key"][3] == group and checker in r]
        if part == "faults":
            rows = [r for r in rows if not results.rows[("ops", *r["key"][1:4])][checker]]
        return f"{sum(row[checker] for row in rows)} of {len(rows)}"

    print("| failed by | acccheck | `assert_close` | twice the baseline's error |")
    print("|---|---|---|---|")
    sides = {"kinds": ("wrong", "right"), "released": ("wrong", "right")}
    for part, groups in (sides | {"ops": DTYPES, "faults": DTYPES}).items():
        for group in groups:
            print(f"| {part}, {group} | {' | '.join(cell(part, group, x) for x in CHECKERS)} |")
    print(dict(collections.Counter(row["status"] for row in results.of("faults", args.seed))))
    if seconds := [row["seconds"] for row in results.of("ops", args.seed) if not row["acccheck"]]:
        print(f"CPU seconds of a pass: median {statistics.median(seconds)}, most {max(seconds)}")


def main() -> None:
    commands = {part.__name__: part for part in (kinds, released, ops, faults, table)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("handwritten.jsonl"))
    parser.add_argument("--wheels", type=Path, default=Path("handwritten_wheels"))
    parser.add_argument("--only", default="*", help="a glob of the ops' names")
    parser.add_argument("--count", type=int, default=300, help="of wrong mutants")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.command == "kinds" and not (args.folder and args.folder.is_dir()):
        parser.error("kinds needs a folder")
    os.environ["ACCCHECK_INTERPRET"] = "1"
    warnings.simplefilter("ignore")
    commands[args.command](args, Results(args.out))


if __name__ == "__main__":
    main()
