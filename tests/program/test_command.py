"""The whole command. Each run imports torch anew, so one program tries many things at once."""

import json
import os
import signal
import subprocess
import sys

from tests.harness import python
from tests.program.systems import needs_sandbox

COMMAND = "-m", "acccheck", "run", "--against-eager"
RANKS = """
import os, torch
with open(f"runs{os.environ['RANK']}", "a") as runs: runs.write("x")

def faulty(graph, inputs):
    return lambda x: [graph(x)[0] * (-1 if os.environ["RANK"] == "1" and number == 3 else 1)]

step = torch.compile(lambda x: x * 2, backend=faulty)
for number in range(1, 10**9):
    step(torch.randn(4))
"""
JOB = """
import os, random, sys
random.seed(5)
import numpy, torch, triton, triton.language as tl

@triton.jit
def double(source, target, N: tl.constexpr):
    tl.store(target + tl.arange(0, N), 2 * tl.load(source + tl.arange(0, N)))

@torch.compile
def score(x):
    double[(1,)](x, y := torch.empty_like(x), N=4)
    return y + 1

os.mkdir("checkpoint")
with open("scores", "a") as scores:
    for line in sys.stdin:
        score(torch.randn(4) + numpy.random.rand() + hash(line) % 7)
        scores.write(line)
print(random.random())
"""


@needs_sandbox
def test_the_job_leaves_what_one_plain_run_would(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.setenv("ACCCHECK_INTERPRET", "1")
    words, streams = [sys.executable, *COMMAND, "job.py"], {"capture_output": True, "text": True}
    done = subprocess.run(words, cwd=tmp_path, input="1\n2\n3\n", **streams)
    assert done.returncode == 0, done.stderr
    assert "Against eager: 3 calls of compiled functions agree" in done.stderr
    assert (tmp_path / "scores").read_text() == "1\n2\n3\n"
    assert done.stdout == "0.6229016948897019\n"  # the program's own seed holds


@needs_sandbox
def test_under_torchrun_the_rank_and_the_call_are_named(tmp_path):
    (tmp_path / "job.py").write_text(RANKS)
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    done = python(*COMMAND, "--calls", "4", *launcher, "job.py", cwd=tmp_path, ACCCHECK_DIR="out")
    assert done.returncode == 1, done.stderr
    assert "at call 3 (<lambda>) in rank 1" in done.stderr
    assert (tmp_path / "runs1").read_text() == "x"
    merged = json.loads(python("-m", "acccheck", "report", "--json", tmp_path / "out").stdout)
    assert [(f["level"], f["invocation"]) for f in merged["failures"]] == [("program", 3)]
    (own,) = (tmp_path / "out").glob("*/report.json")
    assert json.loads(own.read_text())["environment"]["script"] == "torch.distributed.run"


@needs_sandbox
def test_where_runs_cannot_be_kept_apart_only_allow_writes_starts_any(tmp_path):
    (tmp_path / "job.py").write_text("open('runs', 'a').write('x')")
    # In a user namespace that maps no user, no further namespace can be made.
    words = ["unshare", "--user", sys.executable, *COMMAND]
    done = subprocess.run([*words, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "--allow-writes" in done.stderr.splitlines()[-1]
    assert not (tmp_path / "runs").exists()
    subprocess.run([*words, "--allow-writes", "job.py"], cwd=tmp_path, capture_output=True)
    assert (tmp_path / "runs").read_text() == "xx"  # it compiles nothing, so one extra run will do


def test_a_named_pipe_is_refused_since_a_run_would_wait_for_ever(tmp_path):
    (tmp_path / "job.py").touch()
    os.mkfifo(tmp_path / "data")
    done = python(*COMMAND, "job.py", "--input=data", cwd=tmp_path)
    assert done.returncode == 2 and "named pipe data" in done.stderr


@needs_sandbox
def test_ctrl_c_in_an_extra_run_ends_it_all(tmp_path):
    (tmp_path / "job.py").write_text("import time; open('file', 'w'); time.sleep(300)")
    words = [sys.executable, *COMMAND, "job.py"]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A shell's background job inherits an ignored SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(words, cwd=tmp_path, **options) as process:
        next(line for line in process.stderr if "Run 1" in line)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.stderr.read() and process.wait() == 2
    assert [path.name for path in tmp_path.iterdir()] == ["job.py"]
