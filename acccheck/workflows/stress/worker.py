"""The process that runs the kernel, as at another shape it may take its process down.

    python -m acccheck.workflows.stress.worker SNAPSHOT SEED FIRST_CELL

It runs the folder's own replay.py, edits included, and prints a line of JSON for each cell.
"""

from __future__ import annotations

import dataclasses
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import torch

from ...base.dump_files import SCRIPT
from ...dumps.kernel_dump import LoadedDump
from ...kernel_check.patterns import describe_mismatch
from ...snapshot import Snapshot
from ...tolerance import Tolerances
from ...verdict import Judge
from .cells import StressCell, cells_of
from .inputs import Unsuitable, snapshot_for

PASSED, FAILED, SKIPPED, CRASHED = "ok", "FAIL", "-", "CRASH"


@dataclasses.dataclass(frozen=True)
class Result:
    status: str
    detail: str = ""


def try_cell(dumped: LoadedDump, script: dict[str, Any], cell: StressCell, seed: int) -> Result:
    """Saves the inputs on which the kernel is wrong."""
    device = str(script["DEVICE"])
    try:
        snapshot = snapshot_for(dumped, cell, seed, device)
    except Unsuitable as why:
        return Result(SKIPPED, str(why))
    tolerances = Tolerances.parse(script["TOLERANCE"]) if script["TOLERANCE"] else None
    inputs = script["inputs"](**snapshot.arguments_on(device))
    actual = script["launch"](**snapshot.arguments_on(device))
    verdict = Judge(script["reference"], tolerances, literals=script.get("LITERALS"))(
        inputs, actual
    )
    if verdict.passed or verdict.undecided:
        return Result(PASSED) if verdict.passed else Result(SKIPPED, str(verdict.undecided))
    wrong = verdict.mismatches[0]
    pattern = describe_mismatch(verdict, 0, actual[wrong.output])
    failing = snapshot.with_results(actual, verdict)
    return Result(FAILED, f"output {wrong.output}: {pattern}{save(dumped, cell, failing)}")


def save(dumped: LoadedDump, cell: StressCell, snapshot: Snapshot) -> str:
    """Gives the end of a sentence, if it was not possible."""
    try:
        snapshot.save(dumped.path.with_name(cell.file_name))
    except OSError as error:
        return f" (NOT SAVED: {error.strerror})"
    return ""


def main(path: Path, seed: int, first: int) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def answer(result: Result) -> None:
        print(json.dumps(dataclasses.asdict(result)), file=answers, flush=True)

    dumped = LoadedDump.read(path.parent, path)
    sys.path.insert(0, str(path.parent))
    try:
        script = runpy.run_path(str(path.with_name(SCRIPT)))
    except Exception as error:
        return answer(Result(SKIPPED, f"{type(error).__name__}: {error}"))
    answer(Result(PASSED))
    for cell in cells_of(dumped)[first:]:
        try:
            with torch.no_grad():
                answer(try_cell(dumped, script, cell, seed))
        except Exception as error:
            # On a GPU, nothing can be launched after a failed assert.
            return answer(
                Result(CRASHED, " ".join(f"{type(error).__name__}: {error}".split())[:200])
            )
    return None


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
