"""A write past a buffer is found on copies, before the real launch."""

import pytest
import torch

import acccheck
from acccheck.replay.launcher import find_overruns
from acccheck.snapshot import Snapshot
from tests.backends import CUDA, INTERPRETER, on
from tests.harness import edited_wrappers, python, reports_below

PROGRAM = """
import os, torch
from acccheck.kernel_check import failures
from tests.harness import edited_wrappers

# The real launch would corrupt the heap, and might then hang. So the process dies just before it.
report = failures.misplaced_access
failures.misplaced_access = lambda *args, **kwargs: (report(*args, **kwargs), os.abort())
store = "out_ptr0 + static_cast<int64_t>(x0"
with edited_wrappers(lambda text: text.replace(store, store + " + x0")):
    print(torch.compile(torch.sin)(torch.ones(64, 64))[0, 0])
"""


def writes_at(offset):
    def launch(arguments):
        out = arguments["out"]
        out.copy_(arguments["x"]).as_strided((), (), out.storage_offset() + offset).fill_(0)

    return launch


@pytest.mark.parametrize(
    ("offset", "said"),
    [
        (9, []),
        (10, ["wrote up to 4 bytes (1 elements) past the end of out, which has 40 bytes"]),
        (-3, ["wrote up to 12 bytes (3 elements) before the start of out, which has 40 bytes"]),
    ],
)
def test_the_buffer_and_the_distance_are_named_and_nothing_real_changes(offset, said):
    arguments = {"x": torch.ones(10), "out": torch.full((10,), 7.0)}
    assert list(map(str, find_overruns(writes_at(offset), arguments, ["out"], 1 << 20))) == said
    assert arguments["out"].eq(7).all()


def test_the_report_and_the_dump_are_saved_before_the_real_launch(tmp_path):
    python("-c", PROGRAM, ACCCHECK="1", ACCCHECK_DIR=str(tmp_path))
    ((folder, report),) = reports_below(tmp_path)
    failure = report["failures"][0]
    assert (
        failure["name"].startswith("cpp_fused_sin") and "past the end of buf0" in failure["message"]
    )
    replay = python(folder / failure["script"])
    assert replay.returncode == 1 and "past the end" in replay.stdout


@on(INTERPRETER)
@pytest.mark.parametrize(("access", "pointer"), [("load", "in_ptr0"), ("store", "out_ptr0")])
def test_the_interpreter_names_the_line_of_a_stray_access(backend, access, pointer):
    said = rf"a {access} .* 4 bytes past the end of {pointer}, at .*tl\.{access}\({pointer} \+ 2"
    stray = edited_wrappers(lambda text: text.replace(f"({pointer} + ", f"({pointer} + 2 + "))
    with stray, pytest.raises(RuntimeError, match=said):
        torch.compiler.reset()
        torch.compile(torch.sin)(torch.ones(10))


@on(INTERPRETER)
def test_under_checking_a_stray_load_is_a_failure_and_the_program_goes_on(backend):
    with (
        edited_wrappers(lambda text: text.replace("(in_ptr0 + ", "(in_ptr0 + 3 + ")),
        acccheck.checking(stages=False) as report,
    ):
        result = torch.compile(torch.cos)(torch.ones(10))
    assert "bytes past the end of in_ptr0" in report.failures[0].message
    assert result[-3:].eq(1).all()
    assert python(report.folder / report.failures[0].script).returncode == 1


@on(CUDA)
@pytest.mark.simulated
def test_a_kernel_that_draws_is_rehearsed_too(backend):
    with (
        edited_wrappers(
            lambda text: text.replace("store(in_out_ptr0 + ", "store(in_out_ptr0 + 3 + ")
        ),
        acccheck.checking(stages=False) as report,
        pytest.raises(RuntimeError, match="past the end"),
    ):
        torch.compile(lambda x: x + torch.rand_like(x))(torch.ones(64, device=backend.device))
    (failure,) = report.failures
    assert "wrote up to 12 bytes (3 elements) past the end" in failure.message
    assert Snapshot.load(report.folder / failure.snapshot).arguments["XBLOCK"] == 32
