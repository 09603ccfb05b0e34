"""Shrink a failure to a few lines of plain PyTorch, and draft the bug report.

Writes repro.py beside the snapshot, and issue.md if the fault is PyTorch's. Exit status: 1 with a
confirmed repro.py, as the mismatch is real; 2 without one; 0 for a data.pth whose replay passes.
This runs code from the dump: treat a stranger's like any other program.
"""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

from ..base.dump_files import FIRST_LAUNCH, SCRIPT
from ..base.errors import InputError
from ..base.log import printable
from . import replay
from .locate import locate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a data_fail_N.pth, a data.pth or their folder")
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module or file, for its custom ops, lowerings and passes; "
        "may be repeated",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=600,
        help="stop shrinking after this long, and keep the smallest so far (default: 600)",
    )
    parser.add_argument(
        "--emit-test",
        action="store_true",
        help="also write test_repro.py, a regression test in the style of Inductor's own",
    )


def run(args: argparse.Namespace) -> int:
    if not args.seconds >= 0:
        raise InputError("--seconds takes a number that is not negative")
    folder, given = locate(args.path)
    from ..base.formats import write_text
    from ..workflows.minimize import ISSUE, TEST, NoRepro, issue, minimize
    from ..workflows.minimize.runner import CandidateRunner
    from ..workflows.minimize.script import REPRO
    from ..workflows.minimize.starts import read_case

    case = read_case(folder, given, args.imports)
    if case.snapshot.name == FIRST_LAUNCH and replay.replayed(folder, case.snapshot) == 0:
        _say("That launch agrees with its reference, so there is nothing to minimize.")
        return 0
    try:
        with CandidateRunner(case.tolerance) as runner:
            repro = minimize(case, runner, args.seconds, _say)
        if args.emit_test:
            write_text(folder / TEST, issue.as_test(repro.text, issue.op_name(repro.ops[-1])))
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    except NoRepro as outcome:
        command = shlex.join(["python", str(folder / SCRIPT), case.snapshot.name])
        lines = [f"acccheck minimize: no repro, and no {ISSUE}: {outcome}."]
        for line in (*lines, *case.reasons_for_no_repro(), f"The dump remains: {command}"):
            print(printable(line), file=sys.stderr)
        return 2
    print(f"\n{repro.text}")
    for note in repro.notes:
        _say(note)
    _say(f"Confirmed in a fresh process: {folder / REPRO}")
    if args.emit_test:
        _say(f"As a test for test/inductor: {folder / TEST}")
    for objection in repro.objections:
        _say(objection)
    if repro.objections:
        _say(f"So this is no report for PyTorch as it stands, and no {ISSUE} is written.")
    else:
        _say(f"For PyTorch's tracker: {folder / ISSUE}")
        _say(issue.REMINDER)
    return 1


def _say(text: str) -> None:
    print(printable(text), flush=True)
