"""Later calls take a short way, which must find what the long one does."""

from unittest import mock

import torch

import acccheck
from acccheck.kernel_check.call import WrapperCall
from acccheck.snapshot import Snapshot
from tests.backends import CPP, CUDA, INTERPRETER, on
from tests.harness import assert_all_checked, edited_wrappers, generated, relu_bug

anywhere = on(INTERPRETER, CUDA)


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
        with mock.patch.object(WrapperCall, "_prepare", side_effect=AssertionError):
            for scale in (1, 1000, 1):
                compiled(x * scale, w)
    (kernel,), (failure,) = generated(report), report.failures
    assert (kernel.passed, kernel.failed, failure.invocation) == (5, 1, 5)
    (before,) = Snapshot.load(report.folder / failure.snapshot).arguments.values()
    torch.testing.assert_close(before, (x * 1000 @ w).cpu())


@anywhere
def test_inputs_that_begin_to_alias_go_the_long_way(backend):
    def fn(x, y):
        x.add_(y.sin())

    memory = torch.rand(3, 16, device=backend.device)
    with acccheck.checking(stages=False) as report:
        compiled = torch.compile(fn)
        for _ in range(3):
            compiled(memory[0].clone(), memory[1].clone())
        compiled(memory[0], memory[0].view(16))
    assert_all_checked(report)


@on(CPP)
def test_a_kernel_that_reads_the_concat_it_writes_goes_the_short_way(backend):
    def fn(x):
        return torch.cat([x.sum(1, keepdim=True), x * 2], 1).amax(1)

    with acccheck.checking(stages=False) as report:
        compiled = torch.compile(fn)
        for _ in range(3):
            compiled(torch.rand(4, 8))
        with mock.patch.object(WrapperCall, "_prepare", side_effect=AssertionError):
            compiled(torch.rand(4, 8))
    assert_all_checked(report)
