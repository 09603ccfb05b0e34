"""Compiled graphs under a budget, on a clock that ticks each time it is read."""

import itertools
from unittest import mock

import torch

import acccheck
from acccheck.base.skips import Reason
from acccheck.kernel_check import sampling
from tests.backends import CUDA, INTERPRETER, on
from tests.harness import generated, relu_bug

anywhere = on(INTERPRETER, CUDA)


def ticking():
    return mock.patch.object(sampling, "perf_counter", itertools.count().__next__)


def network(x, w):
    return ((x.sin() @ w).relu() @ w).cos()


def arguments(backend, rows=5):
    torch.manual_seed(0)
    return torch.randn(rows, 8, device=backend.device), torch.randn(8, 8, device=backend.device)


@anywhere
def test_every_launch_is_counted_and_every_kernel_sampled_again(backend):
    x, w = arguments(backend)
    with ticking(), acccheck.checking(budget="100%", stages=False) as report:
        fn = torch.compile(network)
        for _ in range(80):
            fn(x, w)
        assert {kernel.launches for kernel in generated(report)} == {80}
    for kernel in generated(report):
        assert 4 <= kernel.passed < 30
        assert kernel.skip_reasons == {Reason.BUDGET.text(): 80 - kernel.passed}
    (library,) = (kernel for kernel in report.kernels if kernel.backend == "extern")
    assert library.skip_reasons == {Reason.LIBRARY.text(): 160}


@anywhere
def test_a_late_failure_has_the_number_of_its_launch(backend):
    x, w = arguments(backend)
    calls = 0

    def comparator(actual, expected):
        return calls < 30

    with ticking(), acccheck.checking(budget="100%", stages=False, comparator=comparator) as report:
        fn = torch.compile(network)
        while not report.failures and calls < 100:
            calls += 1
            fn(x, w)
    assert {failure.invocation for failure in report.failures} == {calls}
    assert 30 <= calls < 45


@anywhere
def test_a_new_shape_is_checked_at_once(backend):
    with ticking(), acccheck.checking(budget="0.01%", stages=False) as report:
        fn = torch.compile(network, dynamic=True)
        for _ in range(5):
            fn(*arguments(backend))
        before = [kernel.passed for kernel in generated(report)]
        for rows in (6, 6, 7, 5):
            fn(*arguments(backend, rows))
    assert [kernel.passed for kernel in generated(report)] == [n + 2 for n in before]


@anywhere
def test_a_fallback_applies_to_launches_that_are_not_sampled(backend):
    x, w = arguments(backend)
    for fallback in ("failed", "*relu*"):
        with relu_bug(), acccheck.checking(budget="0%", stages=False, fallback=fallback) as report:
            fn = torch.compile(network)
            for _ in range(5):
                torch.testing.assert_close(fn(x, w), network(x, w), rtol=1e-4, atol=1e-4)
        assert [kernel.checked for kernel in generated(report)] == [2, 5, 2]


def test_checks_that_share_a_launch_are_sampled_together():
    steps = [(0,), (1, 3), (2,), (4,), (2, 5), (3, 5), (6,)]
    groups = sampling._groups(mock.Mock(unit=mock.Mock(steps=own)) for own in steps)
    assert [sorted(check.unit.steps for check in group) for group in groups] == [
        [(0,)],
        [(1, 3), (2,), (2, 5), (3, 5)],
        [(4,)],
        [(6,)],
    ]
