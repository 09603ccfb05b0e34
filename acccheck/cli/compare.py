"""Compare the intermediate tensors of two stages of the compiler, or of two dumps.

`DIR --stages A B` compares two stages of one run with ACCCHECK=dump. `DIR DIR2` compares the
generated code of two runs; with --stages, A is taken from the first and B from the second.
"""

from __future__ import annotations

import argparse
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..base.errors import InputError
from ..base.log import printable
from ..dumps.run_folder import new_folder
from ..settings import Globs

if TYPE_CHECKING:
    from ..workflows.compare.dumps import ComparedDump, Side
    from ..workflows.compare.rows import OrderedRows

_DEFAULT_STAGES = ("generated_code", "generated_code")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "an ACCCHECK_DIR, a run's folder or a graph's"
    parser.add_argument("first", metavar="DIR", type=Path, help=about)
    parser.add_argument("second", metavar="DIR2", type=Path, nargs="?")
    parser.add_argument(
        "--stages",
        nargs=2,
        metavar=("A", "B"),
        help="of eager, pre_grad, aot_and_decompositions, joint_graph, partitioner, post_grad "
        "and generated_code",
    )
    parser.add_argument(
        "--rtol", type=float, help="default: half the digits of the graph's narrowest type"
    )
    parser.add_argument(
        "--atol", type=float, help="default: rtol times the root mean square of each tensor"
    )
    parser.add_argument(
        "--topk", type=int, default=10, help="elements to list for each failure (default: 10)"
    )
    parser.add_argument(
        "--graph", metavar="GLOBS", default="", help="names of graphs to compare; !glob excludes"
    )
    parser.add_argument(
        "--output", metavar="FOLDER", type=Path, help="for the CSV files; default: a new one in DIR"
    )


def run(args: argparse.Namespace) -> int:
    wanted = _validated(args)
    from ..workflows.compare.dumps import ComparedDump, stage_named
    from ..workflows.compare.rows import OrderedRows, Thresholds

    stages = [stage_named(text) for text in args.stages or _DEFAULT_STAGES]
    dumps = [ComparedDump.find(path) for path in (args.first, args.second or args.first)]
    if stages[0] == stages[1] and dumps[0].folder.samefile(dumps[1].folder):
        raise InputError(f"both sides are {stages[0]} of {dumps[0].folder}")
    with tempfile.TemporaryDirectory(prefix="acccheck_") as scratch:
        first, second = (
            dump.sides(stage, wanted, Path(scratch))
            for dump, stage in zip(dumps, stages, strict=True)
        )
        _say(
            _describe(*side)
            for side in (("First: ", dumps[0], first), ("Second:", dumps[1], second))
        )
        course = OrderedRows(first, second, Thresholds(args.rtol, args.atol, args.topk))
        if not args.graph:
            course.require_same_inputs()
        return _report(course, args.output, dumps[0].folder)


def _validated(args: argparse.Namespace) -> Globs:
    if args.second is None and args.stages is None:
        raise InputError("give a second dump, or two stages, as in --stages eager generated_code")
    for name in ("rtol", "atol", "topk"):
        if (value := getattr(args, name)) is not None and not 0 <= value < math.inf:
            raise InputError(f"--{name} must be a finite number, zero or more, not {value}")
    try:
        return Globs.parse(args.graph)
    except ValueError as error:
        raise InputError(f"--graph: {error}") from None


def _describe(title: str, dump: ComparedDump, sides: Sequence[Side]) -> str:
    facts = sides[0].environment
    made = f" (torch {facts.get('torch')}, {facts.get('gpu') or 'CPU'})" if facts else ""
    chosen = f", chosen from {dump.others + 1} runs" if dump.others else ""
    return f"{title} {sides[0].stage.stage} of {dump.folder}{made}{chosen}"


def _report(course: OrderedRows, folder: Path | None, beside: Path) -> int:
    from tqdm import tqdm

    from ..workflows.compare import tables

    try:
        folder = folder or new_folder(beside, f"compare_{time.strftime('%Y%m%d_%H%M%S')}")
        folder.mkdir(parents=True, exist_ok=True)
        totals = tables.write(tqdm(course, unit="tensor", disable=None, leave=False), folder)
    except OSError as error:
        raise InputError(
            f"cannot write to {folder or beside}: {error.strerror}. --output names another folder"
        ) from None
    _say(f"Not compared: {reason}" for reason in course.left_out)
    _say(tables.conclusion(totals))
    _say(f"Table: {folder / name}" for name in (tables.RESULTS, tables.TOP))
    return 1 if totals.first_failure else 2 if course.left_out or not totals.computed else 0


def _say(lines: Iterator[str]) -> None:
    for line in lines:
        print(printable(line), flush=True)
