"""Runs the `graph` and `benign` cases, each in a process that has only ACCCHECK=1, and prints
what was blamed.

    python -m benchmarks.graph_cases [--interpret] [case ...]
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests import cases

_ROOT = Path(__file__).parent.parent
_PROGRAM = """
import sys, torch
from torch.utils._pytree import tree_leaves
from tests import cases

case = cases.load(sys.argv[1])
compiled = torch.compile(case.fn, **case.COMPILE)
for args in case.inputs():
    outputs = tree_leaves(compiled(*args))
    if getattr(case, "BACKWARD", False):
        sum(output.sum() for output in outputs).backward()
"""


def failures_of(name: str, interpret: bool) -> list[dict[str, Any]] | None:
    """None if the case does not run on this torch."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"ACCCHECK": "1", "ACCCHECK_DIR": folder, "ACCCHECK_INTERPRET": str(+interpret)}
        command = [sys.executable, "-c", _PROGRAM, name]
        done = subprocess.run(command, cwd=_ROOT, env=os.environ | settings, capture_output=True)
        if done.returncode:
            return None
        reports = [json.loads(path.read_text()) for path in Path(folder).rglob("report.json")]
    return [failure for report in reports for failure in report["failures"]]


def outcome(failures: list[dict[str, Any]] | None) -> str:
    if failures is None:
        return "does not run"
    return "; ".join(f"{f['level']} {f['name']}: {f['culprit']}" for f in failures) or "no failure"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=cases.names("graph") + cases.names("benign"))
    parser.add_argument("--interpret", action="store_true", help="Triton kernels in place of C++")
    options = parser.parse_args()
    print("| case | its label | reported |\n|---|---|---|")
    for name in options.names:
        case = cases.load(name)
        if ("triton" if options.interpret else "cpp") in case.BACKENDS:
            found = outcome(failures_of(name, options.interpret))
            print(f"| `{name}` | {case.KIND}: {case.CULPRIT} | {found} |", flush=True)


if __name__ == "__main__":
    main()
