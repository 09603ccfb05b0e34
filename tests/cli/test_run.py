from pathlib import Path

import pytest

from acccheck.cli import main
from tests.harness import python, reports_below

PROGRAM = """\
import os, subprocess, sys
print(__name__, sys.argv[1:], flush=True)
if "child" in sys.argv:
    sys.exit(subprocess.run([sys.executable, __file__, "bug"]).returncode)
if "bug" in sys.argv:
    import torch, torch._inductor.config
    torch._inductor.config.triton.inject_relu_bug_TESTING_ONLY = "accuracy"
    torch.compile(lambda x: x.relu())(torch.randn(9))
if "killed" in sys.argv:
    from tests.acting import launch
    launch("failed")
    os.kill(os.getpid(), 9)
if "waits" in sys.argv:
    import signal, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved a checkpoint")))
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(300)
if "crash" in sys.argv:
    raise KeyError("the user's own")
"""


def acccheck(folder, *args, **environment):
    (folder / "program.py").write_text(PROGRAM)
    settings = {"ACCCHECK_DIR": "out", "ACCCHECK_INTERPRET": "1", "ACCCHECK_STAGES": "0"}
    return python("-m", "acccheck", *args, cwd=folder, **settings, **environment)


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_the_program_gets_its_own_arguments(tmp_path, program):
    run = acccheck(tmp_path, "run", *program, "-m", "--help", "a b")
    assert (run.returncode, run.stdout) == (0, "__main__ ['-m', '--help', 'a b']\n")
    assert "NOTHING WAS CHECKED" in run.stderr


def test_a_mismatch_is_status_1_even_without_autoloading_and_replays(tmp_path):
    run = acccheck(tmp_path, "run", "program.py", "bug", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert run.returncode == 1, run.stderr
    assert run.stderr.count("Summary:") == 1
    replay = acccheck(tmp_path, "replay", "out")
    assert replay.returncode == 1, replay.stderr
    assert "Triton's interpreter" in replay.stdout

    ((folder, report),) = reports_below(tmp_path / "out")
    script, snapshot = (folder / report["failures"][0][key] for key in ("script", "snapshot"))
    script.write_text(script.read_text().replace("tmp0 + 1", "tl.maximum(tmp0, 0.0)"))
    assert acccheck(tmp_path, "replay", snapshot).returncode == 0

    snapshot.write_bytes(snapshot.read_bytes()[:300])
    replay = acccheck(tmp_path, "replay", snapshot)
    assert replay.returncode == 2
    assert (
        replay.stderr == f"cannot run: {snapshot} is truncated, or is not a snapshot of acccheck\n"
    )


def test_a_mismatch_in_a_child_process_counts(tmp_path):
    run = acccheck(tmp_path, "run", "program.py", "child")
    assert run.returncode == 1, run.stderr
    assert "NOTHING WAS CHECKED" not in run.stderr


def test_a_crash_of_the_program_is_status_2(tmp_path):
    run = acccheck(tmp_path, "run", "program.py", "crash")
    assert run.returncode == 2
    assert "the user's own" in run.stderr


def test_a_mismatch_is_status_1_even_if_the_program_is_killed(tmp_path):
    run = acccheck(
        tmp_path, "run", "program.py", "killed", PYTHONPATH=str(Path(__file__).parents[2])
    )
    assert run.returncode == 1, run.stderr
    assert "FAILED kernel add" in run.stderr
    assert "the program ended with: signal 9" in run.stderr


def test_a_signal_reaches_the_program(tmp_path):
    run = acccheck(tmp_path, "run", "program.py", "waits")
    assert (run.returncode, run.stdout.splitlines()[-1]) == (0, "saved a checkpoint")


def test_strict_does_not_accept_a_program_that_compiles_nothing(tmp_path):
    run = acccheck(tmp_path, "run", "program.py", ACCCHECK_STRICT="1")
    assert run.returncode == 2
    assert "accepts only a verified run, and this one is unchecked" in run.stderr


@pytest.mark.parametrize(
    ("args", "environment", "message"),
    [
        (["run"], {}, "give a script"),
        (["run", "absent.py"], {}, "absent.py does not exist"),
        (["run", "--allow-writes", "program.py"], {}, "goes with --against-eager"),
        (["run", "-m", "absent"], {}, "no module named absent"),
        (["run", "program.py"], {"ACCCHECK_LOG": "loud"}, "ACCCHECK_LOG='loud' is not understood"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, args, environment, message):
    run = acccheck(tmp_path, *args, **environment)
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr
    assert run.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("path", "message"),
    [("absent", "does not exist"), (".", "there is no dump"), ("model.pth", "no replay.py beside")],
)
def test_replay_needs_a_dump(tmp_path, capsys, path, message):
    (tmp_path / "model.pth").write_text("weights")
    assert main(["replay", str(tmp_path / path)]) == 2
    assert message in capsys.readouterr().err


def test_the_demo(tmp_path):
    run = python("-m", "acccheck", "demo", "--dir", tmp_path)
    assert run.returncode == 0, run.stderr
    assert "PLANTED" in run.stdout
    assert "(exit status 1)" in run.stdout
    clean, planted = (report for _, report in reports_below(tmp_path))
    assert clean["failures"] == []
    assert {kernel["backend"] for kernel in clean["kernels"] if kernel["passed"]} == {"triton"}
    assert ["relu" in failure["name"] for failure in planted["failures"]] == [True]
