import json

from tests.harness import python

PROGRAM = """
import os, pathlib, sys, torch
with open(f"runs{os.environ.get('RANK', '')}", "a") as runs: runs.write("x")

@torch.compile
def step(x, number):
    is_wrong = number == 3 and os.environ.get("RANK") == "1" and torch.compiler.is_compiling()
    return x * 2 + is_wrong

noise = float(len(pathlib.Path("runs").read_text())) if sys.argv[1:] else 0
for number in range(1, 10**9):
    step(torch.randn(4) + noise, min(number, 3))
"""


def run(folder, *words):
    (folder / "job.py").write_text(PROGRAM)
    command = "-m", "acccheck", "run", "--against-eager", "--calls", "4", *words
    return python(*command, cwd=folder, ACCCHECK_DIR=str(folder / "out"))


def test_under_torchrun_the_rank_and_the_call_are_named(tmp_path):
    done = run(
        tmp_path, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "job.py"
    )
    assert done.returncode == 1, done.stderr
    assert done.stderr.index("runs the program four times") < done.stderr.index("Summary")
    assert "at call 3 (step) in rank 1" in done.stderr and "Culprit: Dynamo" in done.stderr
    assert (tmp_path / "runs1").read_text() == "xxxx"
    merged = json.loads(python("-m", "acccheck", "report", "--json", tmp_path / "out").stdout)
    assert [(f["level"], f["invocation"]) for f in merged["failures"]] == [("program", 3)]


def test_a_program_that_does_not_repeat_itself_is_undecided(tmp_path):
    done = run(tmp_path, "job.py", "noisy")
    assert done.returncode == 2, done.stderr
    assert (
        "does not repeat itself. Two eager runs part at call 1 (step), at job.py:12" in done.stderr
    )
