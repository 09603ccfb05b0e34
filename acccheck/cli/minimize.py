"""Shrink a failure to a few lines of plain PyTorch, and draft the bug report.

Writes repro.py and issue.md beside the snapshot. Exit status: 1 with a confirmed repro.py, as the
mismatch is real; 2 without one; 0 for a data.pth in which nothing is wrong.
This runs code from the dump: treat a stranger's like any other program.
"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from ..base.dump_files import SCRIPT
from ..base.errors import InputError
from ..base.log import printable
from .locate import locate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a data_fail_N.pth, a data.pth or their folder")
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
    from ..workflows.minimize import issue, job
    from ..workflows.minimize.script import as_test
    from ..workflows.minimize.starts import read_case
    from ..workflows.minimize.trials import Trials

    case = read_case(folder, given)
    try:
        with Trials(case.tolerance) as trials:
            repro = job.minimize(case, trials, args.seconds, _say)
        if repro is None and not case.failed:
            _say("Nothing is wrong with these ops, so there is nothing to minimize.")
            return 0
        if repro is None:
            write_text(folder / job.ISSUE, issue.with_replay(case))
        elif args.emit_test:
            write_text(folder / job.TEST, as_test(repro.text, issue.op_name(repro.ops[-1])))
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    if repro is None:
        replay = shlex.join(["python", str(folder / SCRIPT), case.snapshot.name])
        raise InputError(
            "no small function shows this bug: it needs its surroundings, is in that kernel's text "
            f"alone, or is fixed in this torch. The exact replay remains ({replay}), and "
            f"{folder / job.ISSUE} is written around it"
        )
    print(f"\n{repro.text}")
    for note in repro.notes:
        _say(note)
    _say(f"Confirmed in a fresh process: {folder / job.REPRO}")
    if args.emit_test:
        _say(f"As a test for test/inductor: {folder / job.TEST}")
    _say(f"For PyTorch's tracker: {folder / job.ISSUE}")
    _say(issue.REMINDER)
    return 1


def _say(text: str) -> None:
    print(printable(text), flush=True)
