"""The command from its arguments to its files, with workers that compile nothing."""

import argparse
import csv
import json
import signal
import sys
from pathlib import Path

import filelock
import pytest

from acccheck.base.errors import InputError
from acccheck.cli import sweep as command
from acccheck.workflows.sweep import driver

OPS = ["abs", "ceil", "floor", "exp", "sin", "cos"]  # in the catalogue's order


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    fake = (sys.executable, "-S", str(Path(__file__).with_name("fake_worker.py")))
    monkeypatch.setattr(driver, "_WORKER", fake)

    def run(*options, **faults):
        monkeypatch.setenv("FAKE_FAULTS", json.dumps(faults))
        for log in tmp_path.glob("*.log"):
            log.unlink()
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        common = ["--ops", ",".join(OPS), "--dtypes", "fp32", "--layouts", "strided"]
        common += ["--device", "cpu", "--batch", "2", "--out", str(tmp_path)]
        return command.run(parser.parse_args([*common, *options]))

    return run


@pytest.fixture
def ctrl_c():
    """A shell's background job starts with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def rows(folder):
    with (folder / "results.csv").open(newline="") as file:
        return {row["op"]: row for row in csv.DictReader(file)}


def findings(folder):
    return {op: row["status"] for op, row in rows(folder).items() if row["status"] != "pass"}


def compiled(folder):
    return {op for log in folder.glob("*.log") for op in log.read_text().split()} - {"neg"}


def test_a_clean_sweep_exits_0_and_a_repeat_compiles_nothing(sweep, tmp_path, capsys):
    assert sweep() == 0
    assert list(rows(tmp_path)) == OPS and compiled(tmp_path) == set(OPS)
    assert "6 cells: 6 pass" in capsys.readouterr().out
    assert sweep() == 0
    assert not compiled(tmp_path) and not list((tmp_path / "evidence").iterdir())


def test_a_mismatch_and_a_crash_are_pinned_on_their_ops(sweep, tmp_path):
    assert sweep("--jobs", "2", ceil="fail", sin="crash") == 1
    assert findings(tmp_path) == {"ceil": "fail", "sin": "crash"}
    assert "killed by signal 9" in rows(tmp_path)["sin"]["detail"]
    evidence = tmp_path / rows(tmp_path)["ceil"]["evidence"]
    assert list(tmp_path.glob("evidence/*/report.json")) == [evidence / "report.json"]


def test_a_hang_ends_at_the_timeout(sweep, tmp_path):
    assert sweep("--timeout", "2", "--batch", "1", "--ops", "abs,cos", abs="hang") == 2
    assert findings(tmp_path) == {"abs": "crash"}
    assert "no answer in 2 s" in rows(tmp_path)["abs"]["detail"]


def test_an_interrupted_sweep_keeps_what_was_done_and_resumes(sweep, tmp_path, ctrl_c):
    assert sweep(floor="interrupt") == 2
    assert findings(tmp_path) == dict.fromkeys(OPS[2:], "not run")
    assert sweep() == 0
    assert compiled(tmp_path) == set(OPS[2:])


def test_retry_runs_the_findings_again_and_restart_everything(sweep, tmp_path):
    assert sweep(exp="error") == 2
    assert sweep() == 2
    assert sweep("--retry") == 0
    assert compiled(tmp_path) == {"exp"}
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        sweep("--seed", "1")
    assert sweep("--seed", "1", "--restart") == 0
    assert compiled(tmp_path) == set(OPS)


def test_a_sweep_that_checked_nothing_is_not_clean(sweep):
    assert sweep("--ops", "abs", abs="skip") == 2


@pytest.mark.parametrize("fault", ["error", "crash", "unplanned"])
def test_a_broken_installation_is_not_blamed_on_the_ops(sweep, tmp_path, fault):
    with pytest.raises(InputError, match=f"cannot be compiled and checked here .{fault}"):
        sweep(neg=fault)
    assert not compiled(tmp_path)


def test_families_and_exclusions_filter_the_ops(sweep, tmp_path):
    sweep("--ops", "Random, !rand?,!randint,glu")
    assert list(rows(tmp_path)) == ["glu", "rand", "dropout", "dropout_softmax"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ops", "abs,sofmax"], "'sofmax' matches nothing; did you mean softmax"),
        (["--dtypes", "!*"], "excludes everything"),
        (["--layouts", "!"], "needs a pattern"),
        (["--device", "tpu"], "it takes cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "GPUs"),
        (["--device", "cuda", "--interpret"], "runs on the CPU"),
        (["--out", __file__], "cannot work in"),
    ],
)
def test_bad_options_are_named(sweep, options, message):
    with pytest.raises(InputError, match=message):
        sweep(*options)


def test_two_sweeps_cannot_share_a_folder(sweep, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another sweep"):
        sweep()
