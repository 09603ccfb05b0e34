"""Run a dumped kernel on other values and shapes, and show where it is wrong.

The inputs on which it fails are saved beside the snapshot, for replay and minimize.
This runs the folder's replay.py, which is a program: treat a stranger's like any other.
"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from ..base.dump_files import SCRIPT, is_graph_dump
from ..base.errors import InputError
from ..base.log import printable
from .locate import locate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a data_fail_N.pth, a data.pth or their folder")
    parser.add_argument("--seed", type=int, default=0, help="of the new values (default: 0)")


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.seed < 2**63:
        raise InputError("--seed takes a whole number from 0 to 2**63 - 1")
    folder, given = locate(args.path)
    from tqdm import tqdm

    from ..dumps.kernel_dump import LoadedDump
    from ..workflows.stress import cells, driver, table
    from ..workflows.stress.worker import SKIPPED

    if is_graph_dump(folder):
        raise InputError(f"{folder} holds a graph, and stress runs one kernel")
    dumped = LoadedDump.read(folder, given)
    total = len(cells.cells_of(dumped))
    results = dict(tqdm(driver.stress(dumped, args.seed), total=total, disable=None, leave=False))
    sizes = "".join(f", {symbol} = {size}" for symbol, size in dumped.sizes.items())
    lines = [f"{dumped.dump.kernel}, from {dumped.path.name}{sizes}", "", *table.lines(results)]
    if why := cells.why_one_shape(dumped):
        lines.append(f"No other shapes were tried: {why}.")
    if failed := table.failures(results):
        lines.append(f"Replay: {shlex.join(['python', str(folder / SCRIPT), failed[0].file_name])}")
    print("\n".join(map(printable, lines)))
    if all(result.status == SKIPPED for result in results.values()):
        raise InputError("no launch could be judged")
    return 1 if failed else 0
