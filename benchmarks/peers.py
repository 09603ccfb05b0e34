"""CPU time until the guilty op is named: acccheck, PyTorch's minifier, and CompilerBisector.

    python benchmarks/peers.py [--tools acccheck,minifier,bisector] [bug ...]

A bug is `relu` (planted with Inductor's own switch) or a program of tests/cases, in the middle of
a four-layer model, on C++ kernels. Times are of whole processes and their children, as multiples
of one plain compile-and-run. Each starts from a cache that knows the compiler, but no kernel.
"""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

BUGS = ("relu", "argmax_channels_last_mean", "nearest_unchanged_size")
# The minifier's first step: compare each graph with eager, and write a launcher for a wrong one.
MINIFIER = {"TORCHDYNAMO_REPRO_AFTER": "aot", "TORCHDYNAMO_REPRO_LEVEL": "4"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bugs", nargs="*", default=BUGS)
    parser.add_argument("--tools", default=",".join(TOOLS))
    parser.add_argument("--as-child", choices=CHILDREN, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_child:
        return CHILDREN[args.as_child](args.bugs[0])
    print("| bug | tool | CPU seconds | multiple | what it names |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        primed = Job(Path(scratch, "primed"), None)
        primed.child("prime", "none")
        for bug in args.bugs:
            plain = None
            for name in ["plain", *args.tools.split(",")]:
                job = Job(Path(scratch, f"{bug}_{name}"), primed.cache)
                named = TOOLS.get(name, with_nothing)(job, bug)
                plain = plain or job.seconds
                cells = bug, name, f"{job.seconds:.1f}", f"{job.seconds / plain:.2f}x", named
                print(f"| {' | '.join(cells)} |", flush=True)
    return None


class Job:
    """Processes that share a folder and a cache, and add up their CPU time."""

    def __init__(self, folder, cache):
        self.folder, self.cache, self.seconds = folder, folder / "cache", 0.0
        folder.mkdir()
        if cache:
            shutil.copytree(cache, self.cache)

    def child(self, role, bug, **variables):
        return self.python(Path(__file__).resolve(), "--as-child", role, bug, **variables)

    def python(self, *arguments, **variables):
        variables |= {"TORCHINDUCTOR_CACHE_DIR": str(self.cache), "OMP_NUM_THREADS": "1"}
        variables |= {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        self.seconds += after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return done


def with_nothing(job, bug):
    job.child("run", bug).check_returncode()
    return ""


def with_acccheck(job, bug):
    job.child("run", bug, ACCCHECK="1").check_returncode()
    (path,) = job.folder.glob("acccheck_debug/*/report.json")
    failures = json.loads(path.read_text())["failures"]
    return (
        f"{failures[0]['culprit']}, {Path(failures[0]['source']).name}" if failures else "nothing"
    )


def with_minifier(job, bug):
    """In one process, which is its fastest way."""
    job.child("run", bug, **MINIFIER)
    launcher = next(job.folder.rglob("minifier_launcher.py"), None)
    if launcher is None:
        return "nothing"
    done = job.python(launcher, "minify", "--no-isolate")
    if not (job.folder / "repro.py").exists():
        return f"nothing: {done.stderr.strip().splitlines()[-1][:80]}"
    ops = re.findall(r"= torch\.ops\.([\w.]+)\(", (job.folder / "repro.py").read_text())
    return ", ".join(ops)


def with_bisector(job, bug):
    done = job.child("bisect", bug)
    done.check_returncode()
    return re.findall("^Result: (.*)", done.stdout, re.MULTILINE)[-1]


def load(bug):
    import torch._inductor.config

    from tests import cases

    if bug != "relu":
        return cases.load(bug)
    torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"
    return types.SimpleNamespace(
        fn=lambda a, b: torch.relu(a * 2 + b).cos(),
        inputs=lambda: [tuple(torch.linspace(-2, 2, 80).view(2, 5, 8))],
        COMPILE={},
    )


def prime(_):
    import torch

    torch.compile(lambda x: x.exp())(torch.ones(64))


def run(bug):
    import buried

    buried.run(load(bug), "both", compiled=True)


def bisect(bug):
    import buried
    import torch
    from localize import agree
    from torch._inductor.compiler_bisector import CompilerBisector

    case = load(bug)
    expected = buried.run(case, "both", compiled=False)

    def is_right():
        torch.compiler.reset()
        return agree(buried.run(case, "both", compiled=True), expected)

    found = CompilerBisector.do_bisect(is_right)
    parts = (found.backend, found.subsystem, found.debug_info) if found else ["nothing"]
    print("Result:", ", ".join(filter(None, parts)))


TOOLS = {"acccheck": with_acccheck, "minifier": with_minifier, "bisector": with_bisector}
CHILDREN = {"prime": prime, "run": run, "bisect": bisect}

if __name__ == "__main__":
    main()
