"""From a buried miscompile to its source line, a repro.py and a way round it.

    python benchmarks/localize.py [--cpp] [--keep FOLDER] [case ...]

Each `kernel` and `graph` program of tests/cases is put in the middle of a four-layer model. Its
Triton kernels run in the interpreter, unless --cpp is given or only its C++ is wrong.
"""

import argparse
import contextlib
import linecache
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests import cases

# Model-labelled: a piece of the line that holds the guilty op, for cases with several lines.
GUILTY_LINES = {
    "aliased_inputs_no_recompile": ("a.mul_(3)", "a + b"),
    "as_strided_past_slice": ("as_strided(",),
    "attention_key_permute": ("k.permute(", "softmax("),  # one rewrite replaces both lines
    "dtype_view_read_after_write": ("view(torch.int32)",),
    "index_put_self_source": ("index_put(",),
    "index_put_then_flip_add": ("flip(",),
    "mutated_input_recomputed": ("stat.cos()",),
    "negative_zero_plus_zeros": ("zeros_like(",),
    "noop_output_aliases_input": ("ones_like(",),
    "outer_loop_local_buffer": ("s.mean(",),
    "scatter_result_overwritten": ("slice_scatter(",),
    "while_loop_cond_mutation": ("while_loop(", "count.add_(10)"),
}
COLUMNS = ("case", "backend", "burial", "level", "culprit", "line", "repro", "time", "fallback")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=cases.names("kernel") + cases.names("graph"))
    parser.add_argument("--cpp", action="store_true")
    parser.add_argument("--keep", type=Path, help="where the dumps and repros stay")
    parser.add_argument("--as-child", choices=("cpp", "triton"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_child:
        return measure_all(args.names, args.as_child, args.keep)
    print(row(COLUMNS), row(["---"] * len(COLUMNS)), sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for backend in ("triton", "cpp"):
            names = [name for name in args.names if backend_of(name, args.cpp) == backend]
            # The interpreter is chosen for a whole process.
            variables = os.environ | {"ACCCHECK_INTERPRET": str(int(backend == "triton"))}
            options = ["--as-child", backend, "--keep", args.keep or scratch]
            if names:
                subprocess.run([sys.executable, __file__, *options, *names], env=variables)
    return None


def backend_of(name, prefer_cpp):
    text = Path(cases.__file__).with_name(f"{name}.py").read_text()
    line = next(line for line in text.splitlines() if line.startswith("BACKENDS"))
    return "cpp" if "cpp" in line and (prefer_cpp or "triton" not in line) else "triton"


def measure_all(names, backend, folder):
    from acccheck.base.log import logger
    from acccheck.workflows.minimize.runner import CandidateRunner

    logger.disabled = True
    with CandidateRunner() as runner:  # one worker for all, to spare the imports
        for name in names:
            print(row([name, backend, *measure(name, folder / backend / name, runner)]), flush=True)


def measure(name, folder, runner):
    import buried

    import acccheck

    case = cases.load(name)
    # What the model does with the results changes the fusion, which may hide the bug.
    for burial in buried.BURIALS:
        with acccheck.checking(dir=folder) as report:
            results = buried.run(case, burial, compiled=True)
        expected = buried.run(case, burial, compiled=False)
        if report.failures:
            break
        if not agree(results, expected):
            return [burial, "MISSED"]
    else:
        return ["the bug does not show"]
    failure = report.failures[0]
    line = "right" if is_guilty_line(name, failure.source) else f"WRONG: {failure.source}"
    repro = minimized(report.folder / failure.snapshot, runner)
    fallback = ""
    if failure.level == "kernel":
        named = ",".join(f.id for f in report.failures if f.level == "kernel")
        with acccheck.checking(mode="off", fallback=named, dir=folder):
            results = buried.run(case, burial, compiled=True)
        fallback = "right" if agree(results, expected) else "WRONG"
    return [burial, failure.level, failure.culprit or "none", line, *repro, fallback]


def minimized(snapshot, runner):
    from acccheck.workflows.minimize import NoRepro, minimize, starts

    start = time.monotonic()
    try:
        with contextlib.redirect_stdout(None):
            minimize(starts.FailureCase(snapshot.parent, snapshot), runner, 600, emit_test=False)
        lines = f"{len(snapshot.with_name('repro.py').read_text().splitlines())} lines"
    except NoRepro:
        lines = "NONE"
    return lines, f"{time.monotonic() - start:.0f} s"


def is_guilty_line(name, source):
    file, _, number = (source or "").rpartition(":")
    if Path(file).stem != name:
        return False
    line = linecache.getline(file, int(number))
    return any(piece in line for piece in GUILTY_LINES.get(name, ("return",)))


def agree(results, expected):
    """Loosely enough for bfloat16; these bugs are gross."""
    import torch

    try:
        torch.testing.assert_close(results, expected, rtol=2e-2, atol=1e-3, equal_nan=True)
    except AssertionError:
        return False
    return True


def row(cells):
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
