"""Run a dumped kernel on other values and shapes, and show where it is wrong.

The inputs on which it fails are saved beside the snapshot, for replay and minimize.
This runs the folder's replay.py, which is a program: treat a stranger's like any other.
"""

from __future__ import annotations

import argparse
import shlex
from collections import Counter
from pathlib import Path

from ..base.dump_files import SCRIPT, is_graph_dump
from ..base.errors import InputError
from ..base.log import printable
from .locate import locate

_LISTED = 10  # failures that get a line of their own
_GUARDS = (
    "It fails at other shapes only. Dynamo may compile another kernel for those, and always does "
    "for size 1: confirm with acccheck minimize, which goes through torch.compile."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a data_fail_N.pth, a data.pth or their folder")
    parser.add_argument("--seed", type=int, default=0, help="of the new values (default: 0)")


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.seed < 2**63:
        raise InputError("--seed takes a whole number from 0 to 2**63 - 1")
    folder, given = locate(args.path)
    from tqdm import tqdm

    from ..dumps.kernel_dump import LoadedDump
    from ..workflows.stress import COLUMNS, CRASHED, FAILED, SKIPPED, Stress

    if is_graph_dump(folder):
        raise InputError(f"{folder} holds a graph, and stress runs one kernel")
    dumped = LoadedDump.read(folder, given)
    stress = Stress(dumped, args.seed)
    results = dict(tqdm(stress.results(), total=len(stress.cells()), disable=None, leave=False))
    sizes = "".join(f", {symbol} = {size}" for symbol, size in dumped.sizes.items())
    rows = {"shape": list(COLUMNS)}
    for cell, result in results.items():
        rows.setdefault(cell.shape, []).append(result.status)
    width, widths = max(map(len, rows)), [max(len(name), len(CRASHED)) for name in COLUMNS]
    table = ("  ".join([k.ljust(width), *map(str.ljust, row, widths)]) for k, row in rows.items())
    lines = [
        f"{dumped.dump.kernel}, from {dumped.path.name}{sizes}",
        "",
        *map(str.rstrip, table),
        "",
    ]

    skips = Counter(result.detail for result in results.values() if result.status == SKIPPED)
    failed = [cell for cell, result in results.items() if result.status in (FAILED, CRASHED)]
    lines += (f"{SKIPPED} in {count} cells: {reason}" for reason, count in skips.items())
    lines += (f"{cell.file_name}: {results[cell].detail}" for cell in failed[:_LISTED])
    if len(failed) > _LISTED:
        lines.append(f"and {len(failed) - _LISTED} more files named data_stress_*.pth")
    if failed and all(cell.symbol for cell in failed):
        lines.append(_GUARDS)
    lines.append(f"{len(failed)} of {len(results) - skips.total()} launches were wrong.")
    if why := stress.why_one_shape():
        lines.append(f"No other shapes were tried: {why}.")
    if failed:
        lines.append(f"Replay: {shlex.join(['python', str(folder / SCRIPT), failed[0].file_name])}")
    print("\n".join(map(printable, lines)))
    if skips.total() == len(results):
        raise InputError("no launch could be judged")
    return 1 if failed else 0
