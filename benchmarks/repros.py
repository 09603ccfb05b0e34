"""How many real miscompiles get a confirmed repro.py from `acccheck minimize`.

    python benchmarks/repros.py FOLDER [--cases DIRECTORY] [--seconds 5] [--cpp] [case ...]

Each `kernel` and `graph` case runs once with checking on, and its first dump goes to the command.
If that gives no repro, it is given the case's file with --import too. Triton kernels run in the
interpreter, unless --cpp is given or only the C++ is wrong.

FOLDER keeps the dumps and what the command printed. A second run goes on where the first stopped;
delete a case's result.json to minimize it again.
"""

import argparse
import json
import os
import random
import re
import resource
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import importlib, sys, torch
sys.path.insert(0, sys.argv[1])
case = importlib.import_module(sys.argv[2])
compiled = torch.compile(case.fn, **case.COMPILE)
for arguments in case.inputs():
    outputs = torch.utils._pytree.tree_leaves(compiled(*arguments))
    if getattr(case, "BACKWARD", False):
        sum(output.sum() for output in outputs).backward()
"""
COLUMNS = ("case", "backend", "outcome", "--import", "ops", "lines", "issue.md", "CPU s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--cases", type=Path, default=Path(__file__).parents[1] / "tests/cases")
    parser.add_argument("--seconds", default="5")
    parser.add_argument("--cpp", action="store_true")
    args = parser.parse_intermixed_args()
    rows = []
    print(row(COLUMNS), row(["---"] * len(COLUMNS)), sep="\n")
    files = sorted(args.cases.absolute().rglob("*.py"))
    random.Random(0).shuffle(files)  # so that a run that is cut short is a fair sample
    for file in files:
        text = file.read_text()
        if file.stem in args.names or (
            not args.names and re.search('KIND = "(kernel|graph)', text)
        ):
            backends = re.search("^BACKENDS = .*", text, re.MULTILINE)[0]
            is_cpp = "cpp" in backends and (args.cpp or "triton" not in backends)
            backend = "cpp" if is_cpp else "triton"
            folder = args.folder.absolute() / f"{file.stem}_{backend}"
            if not (result := folder / "result.json").exists():
                result.write_text(json.dumps(measured(file, backend, folder, args.seconds)))
            rows.append(json.loads(result.read_text()))
            print(row([file.stem, backend, *rows[-1]]), flush=True)
    failing = [own[0] for own in rows if own[0] != "no failure"]
    print(f"\n{failing.count('repro')} of the {len(failing)} cases that fail have a repro")


def measured(file, backend, folder, seconds):
    if not (folder / "run.log").exists():
        folder.mkdir(parents=True, exist_ok=True)
        is_script = "STANDALONE = True" in file.read_text()
        program = [file] if is_script else ["-c", PROGRAM, file.parent, file.stem]
        variables = {"ACCCHECK": "1", "ACCCHECK_INTERPRET": str(int(backend == "triton"))}
        python(program, folder / "run.log", variables | {"ACCCHECK_DIR": str(folder)})
    reports = list(folder.glob("*/report.json"))
    failures = [own for path in reports for own in json.loads(path.read_text())["failures"]]
    snapshots = [reports[0].parent / own["snapshot"] for own in failures if own.get("snapshot")]
    if not snapshots:
        return ["no dump" if failures else "no failure"]
    before, log = cpu_seconds(), folder / "minimize.log"
    command = ["-m", "acccheck", "minimize", snapshots[0], "--seconds", seconds]
    imports = python(command, log, {}) != 1
    if imports and python([*command, "--import", file], log := folder / "import.log", {}) != 1:
        return ["none"]
    ops = re.findall(r"^confirming (\d+)", log.read_text(), re.MULTILINE)[-1]
    lines = len(snapshots[0].with_name("repro.py").read_text().splitlines())
    has_issue = snapshots[0].with_name("issue.md").exists()
    return ["repro", imports, ops, lines, has_issue, round(cpu_seconds() - before)]


def python(arguments, log, variables):
    command = [sys.executable, *map(str, arguments)]
    with log.open("w") as file:
        done = subprocess.run(command, env=os.environ | variables, stdout=file, stderr=file)
    return done.returncode


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def row(cells):
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    main()
