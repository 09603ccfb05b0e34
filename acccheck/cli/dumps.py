"""The commands that work on one dump: `acccheck replay`, `minimize` and `stress`."""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

from ..base import dump_files
from ..base.dump_files import CHECKSUMS, FIRST_LAUNCH, SCRIPT, SUPPORT
from ..base.errors import InputError
from ..base.log import aligned, say
from ..report.summary import capped

_LISTED = 10  # failures of `stress` that get a line of their own
_GUARDS = (
    "It fails at other shapes only. Dynamo may compile another kernel for those, and always does "
    "for size 1: confirm with acccheck minimize, which goes through torch.compile."
)


def add_path(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a data_fail_N.pth, a data.pth or their folder")


def replay(args: argparse.Namespace) -> int:
    """Run a dumped kernel or graph again, and compare it with its reference.

    This runs the folder's replay.py, which is a program: treat a stranger's like any other.
    """
    return _replayed(*_locate(args.path))


def _replayed(folder: Path, snapshot: Path | None) -> int:
    """Runs the dump's script, and returns its exit status."""
    if not (folder / SUPPORT / CHECKSUMS).exists():
        # An earlier release wrote it, and its own reader would judge damaged bytes.
        dump_files.require_archive(snapshot or dump_files.find_snapshot(folder))
    paths = [path.absolute() for path in (folder / SCRIPT, snapshot) if path]
    status = subprocess.run([sys.executable, *paths], check=False).returncode
    if status not in (0, 1, 2):
        print(f"acccheck replay: the replay crashed with status {status}", file=sys.stderr)
        return 2
    return status


def add_minimize_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser)
    add = parser.add_argument
    about = "first import this module or file, for its custom ops, lowerings and passes; repeatable"
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help=about)
    about = "stop shrinking after this long, and keep the smallest so far (default: 600)"
    add("--seconds", type=float, default=600, help=about)
    about = "also write test_repro.py, a regression test in the style of Inductor's own"
    add("--emit-test", action="store_true", help=about)


def minimize(args: argparse.Namespace) -> int:
    """Shrink a failure to a few lines of plain PyTorch, and draft the bug report.

    Writes repro.py beside the snapshot, and issue.md if the fault is PyTorch's. Exit status: 1 with
    a confirmed repro.py, as the mismatch is real; 2 without one; 0 for a data.pth whose replay
    passes. This runs code from the dump: treat a stranger's like any other program.
    """
    if not args.seconds >= 0:
        raise InputError("--seconds takes a number that is not negative")
    folder, given = _locate(args.path)
    from ..workflows.minimize import ISSUE, CandidateRunner, FailureCase, NoRepro, minimize

    case = FailureCase(folder, given, args.imports)
    if case.snapshot.name == FIRST_LAUNCH and _replayed(folder, case.snapshot) == 0:
        say("That launch agrees with its reference, so there is nothing to minimize.")
        return 0
    try:
        with CandidateRunner(case.tolerance) as runner:
            minimize(case, runner, args.seconds, args.emit_test)
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    except NoRepro as outcome:
        say(f"acccheck minimize: no repro, and no {ISSUE}: {outcome}.", file=sys.stderr)
        remains = f"The dump remains: {_replay_command(folder, case.snapshot.name)}"
        say(*case.reasons_for_no_repro(), remains, file=sys.stderr)
        return 2
    return 1


def add_stress_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser)
    parser.add_argument("--seed", type=int, default=0, help="of the new values (default: 0)")


def stress(args: argparse.Namespace) -> int:
    """Run a dumped kernel on other values and shapes, and show where it is wrong.

    The inputs on which it fails are saved beside the snapshot, for replay and minimize.
    This runs the folder's replay.py, which is a program: treat a stranger's like any other.
    """
    if not 0 <= args.seed < 2**63:
        raise InputError("--seed takes a whole number from 0 to 2**63 - 1")
    folder, given = _locate(args.path)
    from tqdm import tqdm

    from ..dumps.kernel_dump import LoadedDump
    from ..workflows.stress import COLUMNS, CRASHED, FAILED, SKIPPED, Stress

    if dump_files.is_graph_dump(folder):
        raise InputError(f"{folder} holds a graph, and stress runs one kernel")
    dumped = LoadedDump.read(folder, given)
    stress = Stress(dumped, args.seed)
    results = dict(tqdm(stress.results(), total=len(stress.cells()), disable=None, leave=False))
    sizes = "".join(f", {symbol} = {size}" for symbol, size in dumped.sizes.items())
    rows = {"shape": ["shape", *(name.ljust(len(CRASHED)) for name in COLUMNS)]}
    for cell, result in results.items():
        rows.setdefault(cell.shape, [cell.shape]).append(result.status)
    say(f"{dumped.dump.kernel}, from {dumped.path.name}{sizes}", "", *aligned([*rows.values()]), "")

    skips = Counter(result.detail for result in results.values() if result.status == SKIPPED)
    failed = [cell for cell, result in results.items() if result.status in (FAILED, CRASHED)]
    say(*(f"{SKIPPED} in {count} cells: {reason}" for reason, count in skips.items()))
    say(*(f"{cell.file_name}: {results[cell].detail}" for cell in failed[:_LISTED]))
    if len(failed) > _LISTED:
        say(f"and {len(failed) - _LISTED} more files named data_stress_*.pth")
    if failed and all(cell.symbol for cell in failed):
        say(_GUARDS)
    say(f"{len(failed)} of {len(results) - skips.total()} launches were wrong.")
    if why := stress.why_one_shape():
        say(f"No other shapes were tried: {why}.")
    if failed:
        say(f"Replay: {_replay_command(folder, failed[0].file_name)}")
    if skips.total() == len(results):
        raise InputError("no launch could be judged")
    return 1 if failed else 0


def _replay_command(folder: Path, snapshot: str) -> str:
    return shlex.join(["python", str(folder / SCRIPT), snapshot])


def _locate(path: Path) -> tuple[Path, Path | None]:
    """The dump's folder, and the snapshot if the path is one. A damaged dump is refused."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    folder = path.parent if path.is_file() else path
    if not (folder / SCRIPT).is_file():
        if path.is_file():
            raise InputError(f"{path} is not in a dump's folder: there is no {SCRIPT} beside it")
        folders = sorted(s.parent for s in path.rglob(SCRIPT) if SUPPORT not in s.parts)
        if not folders:
            raise InputError(f"there is no dump in or below {path}")
        folders.sort(key=_priority)
        folder = folders[0]
        if len(folders) > 1:
            say(f"{path} holds {len(folders)} dumps. Taking the first:", file=sys.stderr)
            say(*capped(map(str, folders)), file=sys.stderr)
    dump_files.require_whole(folder)
    return folder, path if path.is_file() and path.name != SCRIPT else None


def _priority(folder: Path) -> tuple[bool, float, float]:
    """Failures come first: those of the latest run, in the order in which they happened."""
    failures = [file.stat().st_mtime for file in folder.glob(dump_files.failure_name("*"))]
    ended = max(file.stat().st_mtime for file in folder.parent.glob(f"*/{SCRIPT}"))
    return not failures, -ended, min(failures, default=0.0)
