"""`acccheck demo`."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

from ..base.errors import InputError
from ..report.records import REPORT_FILE
from ..report.results import Report

_PROGRAM = Path(__file__).with_name("demo_model.py")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = Path(os.environ.get("ACCCHECK_DIR") or "acccheck_debug")
    parser.add_argument("--dir", type=Path, default=default, help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    """See acccheck at work, with no download and no GPU.

    Checks a small transformer's Triton kernels, then meets a planted bug and replays its dump.
    """
    _heading("1. A small transformer under torch.compile, on Triton kernels run by the CPU")
    clean = _check(args.dir)
    if not clean.ok or not any(kernel.passed for kernel in clean.kernels):
        print("That run should have been checked and clean.", file=sys.stderr)
        return 1 if clean.failures else 2

    _heading("2. The same with a PLANTED bug: Inductor's own inject_relu_bug_TESTING_ONLY")
    planted = _check(args.dir, "--plant-bug")
    if not (planted.folder and planted.failures and (found := planted.failures[0]).snapshot):
        raise InputError("the planted bug left no dump")

    _heading("3. The dump replays by itself, without the model and without acccheck")
    script, snapshot = planted.folder / str(found.script), Path(found.snapshot).name
    print(f"$ python {script} {snapshot}", flush=True)
    status = subprocess.run([sys.executable, script, snapshot], check=False).returncode
    print(f"(exit status {status})")
    if status != 1:
        raise InputError("the replay did not show the planted bug")

    _heading("That bug was planted; your torch is fine. Now try your own program:")
    print("ACCCHECK=1 python your_program.py")
    return 0


def _heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def _check(root: Path, *flags: str) -> Report:
    print(" ".join(["$ ACCCHECK=1 ACCCHECK_INTERPRET=1 python", _PROGRAM.name, *flags]), flush=True)
    environment = {k: v for k, v in os.environ.items() if "ACCCHECK" not in k}
    environment.update(ACCCHECK="1", ACCCHECK_INTERPRET="1", ACCCHECK_DIR=str(root.absolute()))
    environment.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    before = set(root.glob(f"*/{REPORT_FILE}"))
    command = [sys.executable, "-m", f"{__package__}.{_PROGRAM.stem}", *flags]
    process = subprocess.run(command, env=environment, check=False)
    if process.returncode:
        raise InputError(f"{_PROGRAM.name} ended with status {process.returncode}")
    if not (new := set(root.glob(f"*/{REPORT_FILE}")) - before):
        raise InputError(f"the run left no report below {root}")
    return Report.load(max(new))
