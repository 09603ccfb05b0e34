"""When the machine or the user gets in the way, the job goes on or stops cleanly."""

import ast
import contextlib
import errno
import os
import resource
import runpy
import signal
import sys
import threading
import time
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from acccheck import cli
from acccheck.base import isolation
from acccheck.base.errors import InputError
from acccheck.base.isolation import stop_if_abandoned
from acccheck.base.skips import Reason, SkipReason
from acccheck.dumps import RunFolder, support_bytes
from acccheck.report.records import REPORT_FILE
from acccheck.report.results import MAX_BYTES, Report
from acccheck.session.state import MANY_FAILURES
from acccheck.snapshot import Snapshot
from tests.forks import needs_fork, program
from tests.harness import relu_bug, reports_below

pytestmark = needs_fork

HEADLINE = "CHECK ACCURACY FAILED! Kernel:"
# Above every source file that a dump holds, and below a snapshot of LARGE elements.
FILE_LIMIT, LARGE = 100_000, 20_000


def wrong(x):
    return torch.relu(x.sin())


def only_report(tmp_path):
    ((folder, _),) = reports_below(tmp_path / "out")
    return Report.load(folder / REPORT_FILE)


def bytes_below(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files if path.name != REPORT_FILE)


def limit(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def write_past_the_limit(file_limit, fatal):
    """The kernel refuses a write beyond the limit, as on a full disk, or kills in mid-write."""
    with relu_bug():
        compiled = torch.compile(wrong)
        compiled(torch.full((LARGE,), torch.nan))  # on which the kernel is right
    if fatal:
        limit(resource.RLIMIT_CORE, 0)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    limit(resource.RLIMIT_FSIZE, file_limit)
    with relu_bug():
        for _ in range(5):
            compiled(torch.randn(LARGE))
    print("finished")


def test_a_full_disk_costs_the_snapshots_and_nothing_else(tmp_path):
    run = program(write_past_the_limit, FILE_LIMIT, False, cwd=tmp_path)
    assert (run.returncode, run.stdout) == (0, "finished\n"), run.stderr
    assert run.stderr.count("cannot write below") == run.stderr.count(HEADLINE) == 1
    assert "Traceback" not in run.stderr
    report = only_report(tmp_path)
    assert [(k.passed, k.failed) for k in report.kernels] == [(1, 5)]
    assert [failure.snapshot for failure in report.failures] == [None] * 3
    assert not [path for path in report.folder.rglob("*") if ".pth" in path.name]


def test_a_kill_in_the_middle_of_a_write_leaves_the_failure_and_no_broken_file(tmp_path, capsys):
    run = program(write_past_the_limit, FILE_LIMIT, True, cwd=tmp_path)
    assert run.returncode == -signal.SIGXFSZ, run.stderr
    report = only_report(tmp_path)
    (partial,) = (path for path in report.folder.rglob("*") if ".pth" in path.name)
    assert (partial.suffix, partial.stat().st_size) == (".partial", FILE_LIMIT)
    assert cli.main(["report", str(tmp_path / "out")]) == 1
    assert f"{HEADLINE} {report.kernels[0].name}" in capsys.readouterr().out


def test_a_dump_that_a_full_disk_cuts_short_is_removed(tmp_path, capsys):
    folder = RunFolder(tmp_path, 2**30)
    with folder.writing(), folder.new_dump("kernel") as path:
        (path / "half").write_text("written")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not list(folder.path().iterdir())
    assert "No space left on device" in capsys.readouterr().err


def test_the_disk_cap_counts_what_was_written_and_not_what_was_expected(tmp_path):
    folder = RunFolder(tmp_path, 100)
    for name, size in (("fits", 60), ("too much", 60), ("the rest", 40)):
        with folder.writing(), folder.adding(path := folder.path() / name, at_least=1):
            path.write_bytes(bytes(size))
    assert sorted(path.name for path in folder.path().iterdir()) == ["fits", "the rest"]


def terminated(planted):
    with relu_bug() if planted else contextlib.nullcontext():
        torch.compile(wrong)(torch.randn(8))
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("planted", [False, True])
def test_sigterm_ends_the_job_as_ever_and_the_report_is_there(tmp_path, planted):
    run = program(terminated, planted, cwd=tmp_path)
    assert run.returncode == -signal.SIGTERM, run.stderr
    report = only_report(tmp_path)
    assert [(k.passed, k.failed) for k in report.kernels] == [(not planted, planted)]
    assert len(report.failures) == planted


def short_of_memory():
    """The kernel needs a few kilobytes, and its reference 400 MB, which is not cut into tiles."""
    mock.patch("acccheck.verdict.judge._CPU_ELEMENTS", 1 << 40).start()
    mock.patch("acccheck.verdict.judge._BYTES_PER_ELEMENT", 1).start()
    torch._inductor.config.cpu_backend = "cpp"
    compiled = torch.compile(lambda x: (x[:, None] * x[None, :]).amax(1), dynamic=True)
    x = torch.rand(10_000)
    compiled(x[:5000].clone())
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit(resource.RLIMIT_AS, pages * resource.getpagesize() + 200 * 2**20)
    assert torch.equal(compiled(x), x * x.max())
    limit(resource.RLIMIT_AS, resource.getrlimit(resource.RLIMIT_AS)[1])
    compiled(x[:4500].clone())


def test_out_of_memory_in_the_replay_is_a_skip_and_checking_resumes(tmp_path):
    run = program(short_of_memory, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    report = only_report(tmp_path)
    (kernel,) = report.kernels
    assert (kernel.passed, kernel.skip_reasons) == (2, {"not enough memory for the check": 1})
    assert not report.failures
    assert "please report this bug" not in run.stderr


def ctrl_c(*_, **__):
    """From any thread: goes on working until it is stopped."""
    os.kill(os.getpid(), signal.SIGINT)
    while True:
        stop_if_abandoned()
        time.sleep(0.01)


def interrupted(place):
    """A program that catches Ctrl-C and goes on, as a notebook does."""
    compiled, x = torch.compile(wrong), torch.randn(8)
    with relu_bug(), mock.patch(place, ctrl_c), pytest.raises(KeyboardInterrupt):
        compiled(x)
    assert {t for t in threading.enumerate() if t.name == "acccheck"} == set(isolation._idle)
    assert torch.is_grad_enabled()
    assert torch.equal(torch.compile(torch.neg)(x), -x)


@pytest.mark.parametrize(
    ("place", "failures"),
    [
        ("acccheck.graphs.call.GraphCall.run", 0),
        ("acccheck.verdict.Judge.__call__", 0),
        ("torch.save", 1),
        ("acccheck.inductor.probing._unwatched", 1),
    ],
    ids=["whole graph", "verdict", "snapshot", "diagnosis"],
)
def test_ctrl_c_in_a_check_reaches_the_program_and_loses_no_failure(tmp_path, place, failures):
    run = program(interrupted, place, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    report = only_report(tmp_path)
    assert len(report.failures) == sum(kernel.failed for kernel in report.kernels) == failures
    assert report.kernels[-1].passed == 1
    assert not list(report.folder.rglob("*.partial"))


def always_wrong(kernels, calls):
    def network(inputs):
        return [torch.relu(x) for x in inputs]

    with relu_bug():
        compiled = torch.compile(network)
        for call in range(calls):
            compiled([torch.randn(2 + n) for n in range(kernels)])
            if call == 4:
                print(os.fstat(2).st_size, bytes_below(Path("out")))
    print(os.fstat(2).st_size, bytes_below(Path("out")))


def test_a_kernel_that_fails_on_every_launch_stops_adding_to_disk_and_log(tmp_path):
    run = program(always_wrong, 1, 100, cwd=tmp_path, ACCCHECK_MAX_SNAPSHOTS="2")
    early, late = run.stdout.splitlines()
    assert early == late, run.stderr
    report = only_report(tmp_path)
    (kernel,) = report.kernels
    assert (kernel.launches, kernel.passed, len(report.failures)) == (100, 0, 2)
    assert kernel.skips() == {SkipReason(Reason.REPEATED): 100 - kernel.failed}
    assert len(list(report.folder.rglob("data_fail_*.pth"))) == 2


def test_many_failing_kernels_are_all_named_within_the_caps(tmp_path):
    kernels, cap = MANY_FAILURES + 5, 3 * support_bytes()
    run = program(always_wrong, kernels, 2, cwd=tmp_path, ACCCHECK_MAX_DISK=str(cap))
    assert run.returncode == 0, run.stderr
    report = only_report(tmp_path)
    assert [kernel.failed for kernel in report.kernels] == [2] * kernels
    assert len(report.failures) == run.stderr.count(HEADLINE) == kernels
    assert run.stderr.count("Likely a real kernel bug") == MANY_FAILURES
    assert run.stderr.count("ACCCHECK_MAX_DISK") == 1
    assert cap / 2 < bytes_below(report.folder) <= cap
    for failure in report.failures:
        assert all((report.folder / p).exists() for p in (failure.script, failure.snapshot) if p)


TEXT = "'''\"\"\"\n[FORGED] $(touch ran)\r\x1b[2J\u2028{0} %s\\"
ODD_MODEL = """\
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({NAME: torch.nn.ReLU()})

    def forward(self, x):
        return self.parts[NAME](x.sin())  # ''' \"\"\" \x1b[2J \u2028 open("ran", "w") \\
"""


def oddly_named():
    path = Path(TEXT.replace("\n", ""), "model.py").absolute()
    path.parent.mkdir()
    path.write_text(ODD_MODEL)
    names = {"NAME": TEXT, "__name__": __name__}
    exec(compile(ODD_MODEL, str(path), "exec"), names)
    with relu_bug():
        torch.compile(names["Model"]())(torch.randn(8))


def replay(script):
    sys.argv[:], sys.path[0] = [script], os.path.dirname(script)
    runpy.run_path(script, run_name="__main__")


def test_odd_names_and_paths_stay_text_in_the_log_and_the_script(tmp_path):
    run = program(oddly_named, cwd=tmp_path, ACCCHECK_DIR=f"out/{TEXT}")
    assert run.returncode == 0, run.stderr
    quoting = [line for line in run.stderr.splitlines() if "FORGED" in line or "{0} %s" in line]
    assert {line.split()[0] for line in quoting} == {"[ACC-DEBUG]"}, run.stderr
    assert "\x1b" not in run.stderr
    assert "Module: self.parts." in run.stderr
    report = only_report(tmp_path)
    script = report.folder / report.failures[0].script
    assert "FORGED" in script.read_text()
    assert "FORGED" not in ast.unparse(ast.parse(script.read_text()))
    again = program(replay, str(script), cwd=tmp_path, ACCCHECK="0")
    assert (again.returncode, HEADLINE in again.stdout) == (1, True), again.stderr
    assert not list(tmp_path.rglob("ran"))


def test_an_oversized_report_is_refused_unread(tmp_path, capsys):
    with (tmp_path / REPORT_FILE).open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with mock.patch.object(Path, "read_bytes", side_effect=AssertionError):
        assert cli.main(["report", str(tmp_path)]) == 2
    assert "larger than a report may be (256 MB)" in capsys.readouterr().err


def test_a_snapshot_that_unpacks_to_more_than_its_size_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data/0", bytes(2**20))
    with (
        mock.patch("torch.load", side_effect=SystemExit),
        pytest.raises(InputError, match="unpacks to more than its size"),
    ):
        Snapshot.load(tmp_path / "data.pth")
