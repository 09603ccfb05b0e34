"""`acccheck compare`."""

from __future__ import annotations

import argparse
import math
import tempfile
import time
from pathlib import Path

from ..base.errors import InputError
from ..base.log import say
from ..dumps import new_folder
from ..settings import Globs

_STAGES = (
    "of eager, pre_grad, aot_and_decompositions, joint_graph, partitioner, post_grad and "
    "generated_code; with two dumps, A is of the first and B of the second"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", metavar="DIR", type=Path, help="an ACCCHECK_DIR, a run's folder or a graph's")
    add("second", metavar="DIR2", type=Path, nargs="?", help="the same of another run")
    add("--stages", nargs=2, metavar=("A", "B"), help=_STAGES)
    add("--rtol", type=float, help="default: half the digits of the graph's narrowest type")
    add("--atol", type=float, help="default: rtol times the root mean square of each tensor")
    add("--topk", type=int, default=10, help="elements to list for each failure (default: 10)")
    add("--graph", metavar="GLOBS", default="", help="names of graphs to compare; !glob excludes")
    add("--output", metavar="FOLDER", type=Path, help="for the CSVs; default: a new one in DIR")


def run(args: argparse.Namespace) -> int:
    """Say where the tensors of two dumps or two stages first differ, and whether by rounding.

    `DIR DIR2` compares the generated code of two runs with ACCCHECK=dump, as of two batch sizes,
    options or versions of torch. `DIR --stages A B` compares two stages of one run.
    """
    wanted = _validated(args)
    from ..workflows.compare import RESULTS, TOP, Causes, Outcome
    from ..workflows.compare.dumps import ComparedDump, stage_named
    from ..workflows.compare.rows import OrderedRows, Thresholds

    stages = [stage_named(text) for text in args.stages or ["generated_code"] * 2]
    dumps = [ComparedDump(path) for path in (args.first, args.second or args.first)]
    if stages[0] == stages[1] and dumps[0].folder.samefile(dumps[1].folder):
        raise InputError(f"both sides are {stages[0]} of {dumps[0].folder}")
    with tempfile.TemporaryDirectory(prefix="acccheck_") as scratch:
        sides = [d.sides(s, wanted, Path(scratch)) for d, s in zip(dumps, stages, strict=True)]
        say(f"First:  {dumps[0].describe(sides[0][0])}")
        say(f"Second: {dumps[1].describe(sides[1][0])}")
        rows = OrderedRows(sides[0], sides[1], Thresholds(args.rtol, args.atol, args.topk))
        rows.require_comparable(same_inputs=not args.graph)
        folder, beside = args.output, dumps[0].folder
        try:
            folder = folder or new_folder(beside, f"compare_{time.strftime('%Y%m%d_%H%M%S')}")
            folder.mkdir(parents=True, exist_ok=True)
            outcome = Outcome(rows, Causes(*sides), folder)
        except OSError as error:
            why = f"{error.strerror}. --output names another folder"
            raise InputError(f"cannot write to {folder or beside}: {why}") from None
    say(*outcome.lines(), f"Table: {folder / RESULTS}", f"Table: {folder / TOP}")
    return outcome.status(by_tolerance_alone=(args.rtol, args.atol) != (None, None))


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
