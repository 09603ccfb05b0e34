"""CUDA graphs, with a stand-in for Inductor's trees. `test_cuda.py` has the real ones."""

import sys
from unittest import mock

import pytest
import torch
import torch._inductor.config

import acccheck
from acccheck import runtime
from acccheck.hooks import cuda_graphs
from acccheck.kernel_check import replays
from tests.harness import generated, relu_bug

X = torch.linspace(-1, 1, 8)


class Tree:
    """Warms a function up, records it at its next call, and from then on runs no Python."""

    device_index, in_warmup = 0, False

    def __init__(self):
        self.compiled, self.is_warm, self.recorded, self.now = (
            torch.compile(torch.relu),
            False,
            None,
            0.0,
        )

    def _run(self, inputs, function):
        self.in_warmup = not self.is_warm or torch._inductor.config.triton.force_cudagraphs_warmup
        self.now += 10.0 if self.in_warmup else 1.0
        if self.in_warmup:
            self.is_warm = True
            return self.compiled(*inputs)
        if self.recorded is None:
            with mock.patch.object(runtime, "is_capturing", return_value=True):
                self.recorded = self.compiled(*inputs)
        return self.recorded

    run = cuda_graphs.PATCH.wrap(_run)


def steps(count, **settings):
    with acccheck.checking(stages=False, **settings) as report:
        tree = Tree()
        with (
            mock.patch.object(cuda_graphs, "wait_for"),
            mock.patch.object(replays, "perf_counter", lambda: tree.now),
        ):
            results = [tree.run([X], 0) for _ in range(count)]
    return report, results


def test_every_step_is_checked_by_default():
    report, _ = steps(6)
    assert [(kernel.passed, kernel.skipped) for kernel in generated(report)] == [(6, 0)]


def test_under_a_budget_real_steps_keep_being_sampled_at_that_cost():
    report, _ = steps(2000, budget="5%")
    # A checked step costs 9 more than a replay, so 5% pays for one in 180.
    assert 10 <= generated(report)[0].passed <= 15
    assert "as replayed" not in str(report)


@pytest.mark.parametrize("budget", [None, "1%"])
def test_the_fallback_applies_to_every_step(budget):
    with relu_bug():
        _, results = steps(8, fallback="failed", budget=budget)
    assert all(torch.equal(result, X.relu()) for result in results)


def test_a_capture_by_the_program_leaves_the_run_partial_and_names_the_switch(capsys):
    with acccheck.checking(fallback="all") as report:
        compiled = torch.compile(torch.relu)
        compiled(X)
        with (
            mock.patch.object(runtime, "is_capturing", return_value=True),
            mock.patch.dict(sys.modules, vllm=mock.Mock()),
        ):
            compiled(X)
    assert report.conclusion == "partial"
    assert "cudagraph_mode=NONE" in str(report)
    assert "ACCCHECK_FALLBACK DOES NOT APPLY" in capsys.readouterr().err
