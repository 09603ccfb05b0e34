"""The loop round a wrapper's launches, and the values that it saves."""

from unittest import mock

import pytest
import torch

import acccheck
from acccheck.base.copies import storage_key
from acccheck.kernel_check.launch_loop import SavedInputs
from acccheck.plan import Variable
from acccheck.snapshot import Snapshot
from tests.backends import CUDA, INTERPRETER, on
from tests.harness import assert_all_checked, edited_wrappers, generated, relu_bug

anywhere = on(INTERPRETER, CUDA)


def kept_after_write(written, *values, **flags):
    keeper = SavedInputs()
    for value in values:
        keeper.keep("owner", Variable("x", 0, 0, **flags), value)
    keeper.protect([written], "writer")
    written.fill_(-1)
    return keeper["owner"]


def test_a_value_is_copied_only_when_a_write_would_hit_it():
    memory = torch.arange(8.0)
    apart = memory[:4]
    (kept,) = kept_after_write(memory[4:], apart)
    assert kept.value is apart
    (kept,) = kept_after_write(memory[3:], apart)
    assert (kept.value.tolist(), kept.overwriter) == ([0, 1, 2, 3], "writer")


def test_copies_alias_as_the_originals_do():
    memory = torch.arange(12.0).view(3, 4)
    row, column, last = kept_after_write(memory[0], memory[0], memory[:, 1], memory[2])
    assert column.value.tolist() == [1, 5, 9]
    assert column.value.stride() == (4,)
    assert storage_key(row.value) == storage_key(column.value) != storage_key(memory)
    assert [item.overwriter for item in (row, column, last)] == ["writer", "writer", ""]


def test_a_lone_copy_keeps_its_strides_alignment_and_sign_bit():
    memory = torch.arange(40.0)
    for value in (memory[::2], memory[3:], torch._neg_view(memory), memory[:1].expand(5)):
        expected = value.clone()
        (kept,) = kept_after_write(memory, value)
        assert torch.equal(kept.value, expected)
        assert (kept.value.stride(), kept.value.is_neg()) == (value.stride(), value.is_neg())
        assert kept.value.data_ptr() % 64 == value.data_ptr() % 64
        memory.copy_(torch.arange(40.0))


def test_what_is_read_beyond_its_view_keeps_its_whole_storage():
    memory = torch.arange(8.0)
    (kept,) = kept_after_write(memory[4:], memory[:2], whole_storage=True)
    assert kept.value.as_strided((8,), (1,)).tolist() == list(range(8))


def test_fresh_outputs_and_numbers_are_never_copied():
    output = torch.zeros(4)
    assert kept_after_write(output, output, fresh=True)[0].value is output
    assert kept_after_write(output, 7)[0].value == 7


@anywhere
def test_a_late_failure_in_place_has_its_number_and_its_inputs(backend):
    def fn(x, w):
        return (x @ w).relu() @ w

    def only_when_large(source):
        return source.replace("= tmp0 + 1", "= tl.where(tmp0 > 100, tmp0 + 1, tmp0)")

    x, w = torch.rand(5, 8, device=backend.device), torch.rand(8, 8, device=backend.device)
    with relu_bug(), edited_wrappers(only_when_large), acccheck.checking(stages=False) as report:
        compiled = torch.compile(fn)
        for _ in range(3):
            compiled(x, w)
        for scale in (1, 1000, 1):
            compiled(x * scale, w)
    (kernel,), (failure,) = generated(report), report.failures
    assert (kernel.passed, kernel.failed, failure.invocation) == (5, 1, 5)
    (before,) = Snapshot.load(report.folder / failure.snapshot).arguments.values()
    torch.testing.assert_close(before, (x * 1000 @ w).cpu())


@anywhere
def test_inputs_that_begin_to_alias_are_copied(backend):
    def fn(x, y):
        x.add_(y.sin())

    memory = torch.rand(3, 16, device=backend.device)
    with acccheck.checking(stages=False) as report:
        compiled = torch.compile(fn)
        for _ in range(3):
            compiled(memory[0].clone(), memory[1].clone())
        compiled(memory[0], memory[0].view(16))
    assert_all_checked(report)


@anywhere
@pytest.mark.parametrize("trace_crash", [False, True])
def test_no_memory_for_a_copy_skips_that_launch_alone(backend, trace_crash):
    def fn(x, w):
        return ((x.sin() @ w).relu() @ w).sum(1)

    x, w = torch.rand(5, 8, device=backend.device), torch.rand(8, 8, device=backend.device)
    with (
        mock.patch("acccheck.kernel_check.launch_loop.copy_of", side_effect=MemoryError),
        acccheck.checking(stages=False, trace_crash=trace_crash) as report,
    ):
        torch.testing.assert_close(torch.compile(fn)(x, w), fn(x, w))
    assert [(k.passed, k.skipped) for k in generated(report)] == [(1, 0), (0, 1), (1, 0)]


def test_library_calls_are_counted_once_whether_or_not_the_loop_passes_over_them():
    x = torch.rand(8, 8)
    with acccheck.checking() as report:
        compiled = torch.compile(lambda x: (x @ x).sin() @ x)
        for _ in range(20):
            compiled(x)
    assert [(k.passed, k.skipped) for k in report.kernels] == [(0, 40), (20, 0)]
