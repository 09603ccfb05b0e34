"""A race between a launch's programs fails it, even where the values came out right."""

import re

import pytest
import torch

import acccheck
from tests.backends import on_triton
from tests.harness import assert_all_checked, checked, edited_wrappers, generated, python

pytestmark = pytest.mark.skipif(
    torch.version.cuda and torch.cuda.device_count(), reason="needs the interpreter"
)


def reading_ahead(by):
    """The kernel also loads, and then ignores, the element that lies `by` further on."""
    ahead = rf"\1(\2) + 0 * tl.load(in_out_ptr0 + x0 + {by}, (x0 + {by} >= 0) & (x0 + {by} < 64))"
    return edited_wrappers(
        lambda text: re.sub(r"(tmp0 = tl.load)\((in_out_ptr0 .*)\)", ahead, text)
    )


@on_triton
def test_a_race_with_right_values_names_both_accesses_and_replays(backend):
    x = torch.randn(8, 8, device=backend.device)
    with reading_ahead(1):
        report, result = checked(lambda x: (x @ x).sin(), x)
    torch.testing.assert_close(result, (x @ x).sin())
    (failure,), (kernel,) = report.failures, generated(report)
    said = r"race on element 32 of in_out_ptr0 between a load in program \(0, 0, 0\), at .*tl\.load"
    said += r".*, and a store in program \(1, 0, 0\), at .*tl\.store"
    assert re.search(said, failure.message) and (kernel.failed, kernel.launches) == (1, 1)
    replay = python(report.folder / failure.script)
    assert replay.returncode == 1 and re.search(said, replay.stdout), replay.stderr


@on_triton
def test_a_race_with_wrong_values_is_named_beside_them(backend):
    shifted = edited_wrappers(
        lambda text: text.replace("tl.load(in_out_ptr0 + (x0)", "tl.load(in_out_ptr0 + (x0 // 2)")
    )
    with shifted:
        report, _ = checked(lambda x: (x @ x).cos(), torch.randn(8, 8, device=backend.device))
    (failure,) = report.failures
    assert failure.mismatches and failure.details["race"]["first"]["kind"] == "store"
    assert "The kernel has a race on element" in failure.message


@on_triton
def test_indices_that_repeat_are_no_race(backend):
    def fn(x, index, values):
        return x.index_put((index,), values), x.index_add(0, index, values)

    x, values = torch.randn(2, 8, 4, device=backend.device)
    index = torch.tensor([0, 1, 2, 3, 3, 2, 1, 0], device=backend.device)
    assert_all_checked(checked(fn, x, index, values)[0])


@on_triton
def test_a_race_needs_no_reference(backend):
    import triton
    import triton.language as tl

    @triton.jit
    def total(source, target):
        tl.store(target, tl.load(target) + tl.load(source + tl.program_id(0)))

    def fn(x):
        y = x.new_zeros(1)
        total[(4,)](x, y)
        return y

    with acccheck.checking() as report:
        torch.compile(fn)(torch.randn(4, device=backend.device))
    (failure,) = report.failures
    assert failure.name.startswith("total") and "race on element 0 of target" in failure.message
    replay = python(report.folder / failure.script)
    assert replay.returncode == 1 and "race on element 0" in replay.stdout, replay.stderr
