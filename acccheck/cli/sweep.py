"""Check a matrix of ops, dtypes and layouts on this torch and device."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..api import block_settings
from ..base import formats
from ..base.errors import InputError
from ..base.parsing import interpreting
from ..workflows.sweep import results
from ..workflows.sweep.results import DEFAULT_DTYPES, DTYPES, LAYOUTS, Cell, CellResult, Status

if TYPE_CHECKING:  # the driver imports torch, which other commands do without
    from ..workflows.sweep.driver import Target

_STATE, _TABLE, _CSV = "state.jsonl", "table.txt", "results.csv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--ops",
        default="*",
        help="ops or families, such as 'reduction,*norm*,!var*'",
        metavar="GLOBS",
    )
    add("--dtypes", default=",".join(DEFAULT_DTYPES), help="default: %(default)s", metavar="GLOBS")
    add("--layouts", default=",".join(LAYOUTS), help="default: %(default)s", metavar="GLOBS")
    add("--list", action="store_true", help="print the ops, dtypes and layouts, and stop")
    add("--device", help="cpu, cuda or cuda:N; default: cuda if there is one")
    add("--interpret", action="store_true", help="Triton kernels in the interpreter, on the CPU")
    add("--jobs", "-j", type=_positive, default=1, metavar="N", help="worker processes")
    add("--out", type=Path, metavar="FOLDER", help="default: sweep_<backend> in ACCCHECK_DIR")
    add("--retry", action="store_true", help="also run again the cells that were not clean")
    add("--restart", action="store_true", help="set earlier results aside instead of resuming")
    add("--seed", type=int, default=0, help="of the inputs; default: %(default)s")
    add("--batch", type=_positive, default=16, metavar="N", help="ops to a graph; default: 16")
    add("--timeout", type=_positive, default=600, metavar="S", help="for a graph; default: 600")


def run(args: argparse.Namespace) -> int:
    from ..workflows.sweep import catalogue, driver

    if args.list:
        print(_listing())
        return 0
    cells = catalogue.cells(args.ops, args.dtypes, args.layouts)
    settings = block_settings()
    interpret = args.interpret or interpreting(os.environ)
    device = driver.choose_device(args.device, interpret)
    folder = args.out or settings.dir / f"sweep_{driver.backend(device, interpret)}"
    folder = folder.expanduser().absolute()
    environment = driver.worker_environment(interpret, args.jobs)
    target = driver.Target(str(device), args.seed % 2**63, args.timeout, environment)
    setup = {**driver.describe(device, interpret), "seed": args.seed}

    with _exclusive(folder):
        if args.restart:
            results.set_aside(folder / _STATE)
        progress = results.SweepState(folder / _STATE, setup)
        try:
            _sweep(cells, progress, target, folder, args)
        except KeyboardInterrupt:
            print("Interrupted. The same command resumes from here.", file=sys.stderr)
        heading = ", ".join(f"{key} {value}" for key, value in setup.items() if value is not None)
        _write(cells, progress.outcomes, folder, heading)
    return exit_status([progress.outcomes.get(cell) for cell in cells])


def exit_status(outcomes: Sequence[CellResult | None]) -> int:
    """1 for a mismatch; 2 if a cell was not run or broke, or none was checked; else 0."""
    statuses = {outcome and outcome.status for outcome in outcomes}
    if Status.FAIL in statuses:
        return 1
    finished = statuses <= {Status.PASS, Status.SKIP, Status.UNSUPPORTED}
    return 0 if finished and Status.PASS in statuses else 2


def _sweep(
    cells: list[Cell],
    progress: results.SweepState,
    target: Target,
    folder: Path,
    args: argparse.Namespace,
) -> None:
    from tqdm import tqdm

    from ..workflows.sweep import driver

    done = {c for c, outcome in progress.outcomes.items() if outcome.status.clean or not args.retry}
    todo = [cell for cell in cells if cell not in done]
    with tqdm(total=len(cells), initial=len(cells) - len(todo), unit="cell", smoothing=0) as bar:

        def record(outcomes: Mapping[Cell, CellResult]) -> None:
            progress.record(outcomes)
            for cell, outcome in outcomes.items():
                if not outcome.status.clean:
                    bar.write(f"{outcome.status.value.upper()} {' '.join(cell)}", file=sys.stderr)
            bar.update(len(outcomes))

        driver.sweep(driver.batched(todo, args.batch), target, folder, args.jobs, record)


def _write(
    cells: list[Cell], outcomes: Mapping[Cell, CellResult], folder: Path, heading: str
) -> None:
    formats.write_text(folder / _TABLE, f"{heading}\n\n{results.as_table(cells, outcomes)}")
    formats.write_text(folder / _CSV, results.as_csv(cells, outcomes))
    print(f"{heading}\n\n{results.as_table(cells, outcomes, findings_only=True)}")
    print(f"Every cell is in {_TABLE} and {_CSV}, in {folder}")


@contextlib.contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other sweeps out of it."""
    import filelock

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock", timeout=0):
            yield
    except filelock.Timeout:
        raise InputError(f"another sweep is running in {folder}; use --out") from None
    except OSError as error:
        raise InputError(f"cannot work in {folder}: {error}") from None


def _listing() -> str:
    from ..workflows.sweep.catalogue import FAMILIES

    groups = {**FAMILIES, "--dtypes": DTYPES, "--layouts": LAYOUTS}
    lines = (f"{name}: {' '.join(members)}" for name, members in groups.items())
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="    ") for line in lines)


def _positive(text: str) -> int:
    # Above a million, a timer overflows long before the number means anything.
    if not text.isdecimal() or not 0 < int(text) <= 10**6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to a million")
    return int(text)
