"""`acccheck sweep`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from ..api import block_settings
from ..base.errors import InputError
from ..base.formats import write_text
from ..base.parsing import interpreting
from ..workflows import sweep
from ..workflows.sweep import DEFAULT_DTYPES, DTYPES, LAYOUTS, CellResult, Outcomes, Status

_STATE, _TABLE, _CSV = "state.jsonl", "table.txt", "results.csv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ops", default="*", help="ops or families, as 'reduction,*norm*,!var*'", metavar="GLOBS")
    add("--dtypes", default=",".join(DEFAULT_DTYPES), help="default: %(default)s", metavar="GLOBS")
    add("--layouts", default=",".join(LAYOUTS), help="default: %(default)s", metavar="GLOBS")
    add("--list", action="store_true", help="print the ops, dtypes and layouts, and stop")
    add("--device", help="cpu, cuda or cuda:N; default: cuda if there is one")
    add("--interpret", action="store_true", help="Triton kernels in the interpreter, on the CPU")
    add("--jobs", "-j", type=_positive, default=1, metavar="N", help="worker processes; default: 1")
    add("--out", type=Path, metavar="FOLDER", help="default: sweep_<backend> in ACCCHECK_DIR")
    add("--retry", action="store_true", help="also run again the cells that were not clean")
    add("--restart", action="store_true", help="set earlier results aside instead of resuming")
    add("--seed", type=int, default=0, help="of the inputs; default: %(default)s")
    add("--batch", type=_positive, default=16, metavar="N", help="ops to a graph; default: 16")
    about = "seconds that one graph may take; default: 600"
    add("--timeout", type=_positive, default=600, metavar="S", help=about)


def run(args: argparse.Namespace) -> int:
    """Check a matrix of ops, dtypes and layouts on this torch and device.

    After an interruption, the same command resumes. Exit status: 1 if a cell gave wrong numbers;
    2 if one broke or was not run, or if none passed; else 0.
    """
    from tqdm import tqdm

    from ..workflows.sweep import catalogue, driver

    if args.list:
        groups = {**catalogue.FAMILIES, "--dtypes": DTYPES, "--layouts": LAYOUTS}
        for name, members in groups.items():
            print(textwrap.fill(f"{name}: {' '.join(members)}", 100, subsequent_indent="    "))
        return 0
    cells = catalogue.cells(args.ops, args.dtypes, args.layouts)
    settings, interpret = block_settings(), args.interpret or interpreting(os.environ)
    device = driver.choose_device(args.device, interpret)
    setup = driver.setup(device, interpret) | {"seed": args.seed}
    folder = (args.out or settings.dir / f"sweep_{setup['backend']}").expanduser().absolute()
    workers = driver.Sweep(folder, device, interpret, args.seed % 2**63, args.timeout)

    def record(outcomes: Outcomes) -> None:
        state.record(outcomes)
        for cell, outcome in outcomes.items():
            if outcome.status.is_finding:
                bar.write(f"{outcome.status.value.upper()} {' '.join(cell)}", file=sys.stderr)
        bar.update(len(outcomes))

    with _exclusive(folder):
        if args.restart:
            sweep.set_aside(folder / _STATE)
        state = sweep.SweepState(folder / _STATE, setup)
        done = {c for c, o in state.outcomes.items() if not (args.retry and o.status.is_finding)}
        todo = [cell for cell in cells if cell not in done]
        try:
            with tqdm(cells, initial=len(cells) - len(todo), unit="cell", smoothing=0) as bar:
                workers.run(driver.batched(todo, args.batch), args.jobs, record)
        except KeyboardInterrupt:
            print("Interrupted. The same command resumes from here.", file=sys.stderr)
        results = {cell: state.outcomes.get(cell, CellResult(Status.NOT_RUN)) for cell in cells}
        heading = ", ".join(f"{key} {value}" for key, value in setup.items() if value is not None)
        write_text(folder / _TABLE, f"{heading}\n\n{sweep.as_table(results)}")
        write_text(folder / _CSV, sweep.as_csv(results))
    print(f"{heading}\n\n{sweep.as_table(results, findings_only=True)}")
    print(f"Every cell is in {_TABLE} and {_CSV}, in {folder}")
    return sweep.exit_status(results)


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


def _positive(text: str) -> int:
    # Above a million, a timer overflows long before the number means anything.
    if not text.isdecimal() or not 0 < int(text) <= 10**6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to a million")
    return int(text)
