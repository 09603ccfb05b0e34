"""ACCCHECK_TRACE_CRASH leaves the launch that a process died in, and nothing otherwise."""

import contextlib
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import acccheck
from acccheck import cli
from acccheck.kernel_check import dumping
from acccheck.kernel_check.checking import KernelChecking
from acccheck.report.results import Report
from acccheck.snapshot import Snapshot
from tests.backends import CUDA, INTERPRETER, on
from tests.harness import assert_all_checked, checked, python

anywhere = on(INTERPRETER, CUDA)

# With its bounds check off, the kernel reads far outside the address space of the process.
CRASHING = """
import resource, torch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
torch._inductor.config.assert_indirect_indexing = False
fn = torch.compile(lambda x, index: x[index] * 2, dynamic=False)
for index in (0, 1, 2, 2**44):
    fn(torch.arange(3.0), torch.tensor([index]))
"""


def network(x, w):
    return ((x.sin() @ w).relu() @ w).cos()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_segmentation_fault_leaves_its_launch_to_report_and_replay(tmp_path, capsys):
    settings = {"ACCCHECK_TRACE_CRASH": "1", "ACCCHECK_BUDGET": "0%", "ACCCHECK_STAGES": "0"}
    job = python("-c", CRASHING, ACCCHECK="1", ACCCHECK_DIR=str(tmp_path), **settings)
    assert job.returncode in (-signal.SIGSEGV, -signal.SIGBUS), job.stderr
    assert cli.main(["report", str(tmp_path)]) == 1
    said = capsys.readouterr().out
    assert "invocation=#4 CRASHED" in said
    assert "CRASHED kernel cpp_" in said
    (path,) = tmp_path.rglob("data.pth")
    assert [2**44] in [value.tolist() for value in Snapshot.load(path).arguments.values()]
    replay = python(path.with_name("replay.py"), cwd=tmp_path)
    assert replay.returncode == job.returncode, replay.stderr


@contextlib.contextmanager
def copies_in_flight(target):
    """What a crash would have left, for each launch in turn."""
    folders, write = [], dumping._LaunchInFlight.write

    def spy(record, *args):
        write(record, *args)
        (folder,) = record._session.folder.path().glob(dumping.IN_FLIGHT)
        folders.append(Path(shutil.copytree(folder, f"{target}/{len(folders)}")))

    with mock.patch.object(dumping._LaunchInFlight, "write", spy):
        yield folders


@anywhere
def test_each_launch_is_on_disk_with_its_inputs_and_nothing_is_left(backend, tmp_path):
    x, w = torch.randn(5, 8, device=backend.device), torch.randn(8, 8, device=backend.device)
    with copies_in_flight(tmp_path) as folders:
        report, result = checked(network, x, w, trace_crash=True)
    assert_all_checked(report)
    torch.testing.assert_close(result, network(x, w), rtol=1e-4, atol=1e-4)
    assert [path.name for path in report.folder.iterdir()] == ["report.json"]
    failures = [Report.load(folder / "report.json").failures[0] for folder in folders]
    assert [failure.invocation for failure in failures] == [1, 1, 1, 2, 1]
    assert "relu" in failures[2].name
    (before,) = Snapshot.load(folders[2] / failures[2].snapshot).arguments.values()
    torch.testing.assert_close(before, (x.sin() @ w).cpu())


@anywhere
def test_the_first_launch_of_several_that_are_checked_together_replays(backend, tmp_path):
    x = torch.randn(3, 20000, device=backend.device)
    with copies_in_flight(tmp_path) as folders:
        checked(lambda x: x.var(), x, trace_crash=True)
    assert len(folders) > 1
    replay = python(folders[0] / "replay.py")
    assert replay.returncode == 0, replay.stderr


@anywhere
def test_inputs_past_the_cap_on_disk_leave_the_name(backend, tmp_path):
    with copies_in_flight(tmp_path) as folders:
        checked(torch.sin, torch.ones(99, device=backend.device), trace_crash=True, max_disk=10)
    (failure,) = Report.load(folders[0] / "report.json").failures
    assert "sin" in failure.name
    assert failure.snapshot is None


@anywhere
def test_a_device_that_fails_keeps_the_launch_that_broke_it(backend):
    x, w = torch.randn(5, 8, device=backend.device), torch.randn(8, 8, device=backend.device)
    faults = [None, None, RuntimeError("an illegal memory access")]
    with mock.patch.object(dumping, "wait_for", side_effect=faults):
        report, _ = checked(network, x, w, trace_crash=True)
    (failure,) = Report.load(report.folder / dumping.IN_FLIGHT / "report.json").failures
    assert "relu" in failure.name


@anywhere
def test_ctrl_c_in_a_launch_is_no_crash(backend):
    with (
        contextlib.suppress(KeyboardInterrupt),
        mock.patch.object(KernelChecking, "before", side_effect=KeyboardInterrupt),
        acccheck.checking(trace_crash=True, stages=False) as report,
    ):
        torch.compile(torch.sin)(torch.ones(99, device=backend.device))
    assert [path.name for path in report.folder.iterdir()] == ["report.json"]
